"""What users write in a score function means the same in the Triton kernel as it does in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from praxis_cudnn_attn import compile_target, dot_product_attention
from praxis_cudnn_attn.tools import hlo
from tests.support import meshes, plain
from tests.support.backends import only
from tests.support.dense import dense_attention
from tests.support.parity import assert_matches, noise, with_gradients

LENGTH = 16


def functions_of_a_number(score, q, kv, points):
    gelu = jnp.log(jax.nn.gelu(score, approximate=False) + 1)
    far_tail = jnp.log(lax.erfc(4 + jnp.tan(jnp.tanh(score)))) / 16
    hyperbolic = jnp.sinh(score / 4) * jnp.log2(1 + jnp.cosh(score))
    return gelu + far_tail + hyperbolic + jax.nn.soft_sign(score) + jnp.hypot(score, q + 1) / 8


def choices(score, q, kv, points):
    branch = lax.switch(q - kv, [jnp.sin, jnp.square, jnp.negative], score)
    first_true = jnp.select([q > kv + 3, q > kv], [score / 2, -score], 0.5)
    picked = jnp.array([score, 0.0, score / 3])[(q + kv) % 3]
    is_listed = jnp.isin(q - kv, jnp.array([-2, 1, 5]))
    # A logarithm of a negative number, in the branch that is not taken.
    guarded = lax.cond(score > 0, lambda: jnp.log(1 + score), lambda: score)
    return branch + first_true + picked + is_listed + guarded


def shifts(score, q, kv, points):
    signed = lax.shift_right_logical(q - kv, 3 * kv - 4) % 7
    unsigned = ((q - kv).astype(jnp.uint32) >> (3 * q).astype(jnp.uint32)) % 5
    return score + signed / 4 + unsigned / 4


def short_vectors(score, q, kv, points):
    x, _, z = apart = points[q] - points[kv]
    outer = (apart[:, None] * apart[None, ::-1]).T
    product = points[q] @ points[kv] + jnp.tanh(apart @ outer)[1]
    return score + product / 4 + jnp.tanh(x * z) + jnp.argmin(apart) / 2


def ties(score, q, kv, points):
    return score + jnp.max(points[q] - points[kv])  # all three are equal on the diagonal


FUNCTIONS = functions_of_a_number, choices, shifts, short_vectors, ties


def attention(function, attend, **options):
    """Returns a function of the arrays, which runs `attend` with `function` on its scores."""

    def run(arrays):
        def score_mod(score, b, h, q, kv):
            return function(score, q, kv, arrays["points"])

        if attend is dense_attention:
            score_mod = jnp.vectorize(score_mod)
        return attend(*arrays["x"], score_mod=score_mod, **options)

    return run


@only("triton")
@pytest.mark.parametrize("function", FUNCTIONS)
def test_outputs_and_gradients(backend, function):
    arrays = {"x": plain.operands(1, LENGTH, 1, 16), "points": noise(7, LENGTH, 3)}
    fused = attention(function, dot_product_attention, backend=backend.name)
    got = with_gradients(fused, jnp.float32)(arrays)
    assert_matches(got, with_gradients(attention(function, dense_attention), jnp.float32)(arrays))


@pytest.mark.long
@pytest.mark.parametrize("function", FUNCTIONS)
def test_they_compile_for_a_gpu(function):
    with compile_target("h100") as devices:
        x = [jax.ShapeDtypeStruct((1, 64, 1, 16), "bfloat16", sharding=meshes.rows_on(devices))] * 3
        run = attention(function, dot_product_attention, backend="triton")
        lowered = jax.jit(run).lower({"x": x, "points": np.zeros((64, 3), np.float32)})
    (forward,) = hlo.triton_programs(lowered)
    assert forward.cubin
