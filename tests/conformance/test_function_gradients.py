"""The gradients of the arrays that a score function closes over."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention
from tests.support import plain
from tests.support.backends import each, only
from tests.support.dense import dense_attention
from tests.support.parity import assert_matches, errors, noise, with_gradients


def beside_dense(backend, weights, make, *, reference=None, sizes=(20, 20), mask=None, heads=2):
    """Returns the results for the score function `make(weights)`, and dense attention's."""
    arrays = {"x": plain.operands(2, sizes[0], heads, 16, kv_len=sizes[1]), "weights": weights}

    def fused(arrays):
        score_mod = make(arrays["weights"])
        return dot_product_attention(
            *arrays["x"], mask=mask, score_mod=score_mod, backend=backend.name
        )

    def dense(arrays):
        score_mod = jnp.vectorize((reference or make)(arrays["weights"]))
        return dense_attention(*arrays["x"], mask, None, score_mod)

    return [with_gradients(attend, jnp.float32)(arrays) for attend in (fused, dense)]


@each("functions")
def test_the_logarithm_of_a_hidden_key_s_zero(backend):
    lengths = np.int32([13, 20])
    weights = (1 + abs(noise(4, 2, 20))) * (np.arange(20) < lengths[:, None])
    got, wanted = beside_dense(
        backend,
        weights,
        lambda w: lambda s, b, h, q, kv: s + jnp.log(w[b, kv]),
        reference=lambda w: lambda s, b, h, q, kv: s + jnp.log(jnp.maximum(w[b, kv], 0.5)),
        mask=Mask(kv_lengths=lengths),
    )
    assert_matches(got, wanted)
    assert not got["grad"]["weights"][0, 13:].any()


@each("functions")
@pytest.mark.parametrize("join", [lambda w, x: (w * x).sum(), lambda w, x: w @ jnp.stack([x] * 3)])
def test_a_vector_that_meets_a_hidden_nan(backend, join):
    results = beside_dense(
        backend,
        noise(4, 3),
        lambda w: lambda s, b, h, q, kv: s + join(w, jnp.log(1.0 + q - kv)),
        reference=lambda w: lambda s, b, h, q, kv: s + w.sum() * jnp.log(1.0 + abs(q - kv)),
        mask=Mask(causal=True),
    )
    assert_matches(*results)


@only("stock")
def test_stock_keeps_its_forward_mode_through_a_guarded_term(backend):
    x = plain.operands(1, 8, 1, 8)
    weights = 1 + abs(noise(4, 8))

    def loss(w):
        def score_mod(s, b, h, q, kv):
            return s + jnp.log(w[kv])

        return dot_product_attention(*x, score_mod=score_mod, backend="stock").sum()

    assert_matches(jax.jacfwd(loss)(weights), jax.grad(loss)(weights))


@each("functions")
@pytest.mark.long(but=["blockwise", "stock"])
def test_a_16_bit_table_s_gradient_is_summed_in_float32(backend):
    def by_distance(dtype):
        return lambda w: lambda s, b, h, q, kv: s + w.astype(dtype)[h, abs(q - kv) // 512]

    def rounded_outside(w):
        table = w.astype(jnp.bfloat16)
        return lambda s, b, h, q, kv: s + table[h, abs(q - kv) // 512]

    options = {"reference": by_distance(jnp.float32), "sizes": (16, 1024), "heads": 1}
    for make in (rounded_outside, by_distance(jnp.bfloat16)):
        got, wanted = beside_dense(backend, noise(4, 1, 2), make, **options)
        assert errors(got["grad"]["weights"], wanted["grad"]["weights"])[""] < 0.02


@only("triton-bfloat16-h100", "blockwise-bfloat16")
def test_a_table_of_slopes_does_not_magnify_the_output_s_rounding(backend):
    rows = plain.operands(2, 64, 2, 16)
    slopes = noise(4, 2, 2) / 16  # for each head, looking back and ahead
    mask = Mask(causal=True)

    def score_mod_for(slopes):
        return lambda s, b, h, q, kv: s - slopes[h, jnp.int32(kv > q)] * (1000 + kv - q)

    def fused(slopes):
        rounded = (array.astype(backend.dtype) for array in rows)
        score_mod = score_mod_for(slopes)
        return dot_product_attention(*rounded, mask=mask, score_mod=score_mod, backend=backend.name)

    def dense(slopes):
        return dense_attention(*rows, mask, None, jnp.vectorize(score_mod_for(slopes)))

    got, wanted = (with_gradients(attend, jnp.float32)(slopes) for attend in (fused, dense))
    assert_matches(got["grad"], wanted["grad"], rounding=2**-8)


@only("triton")
@pytest.mark.parametrize(
    "make",
    [
        lambda w: lambda s, b, h, q, kv: s + w[jnp.array([q - kv, kv - q + 1])].sum(),
        lambda w: lambda s, b, h, q, kv: s * jnp.arctan(2.0) + w[kv % 7],
        lambda w: lambda s, b, h, q, kv: s + jnp.stack([w, -w, 2 * w])[q % 3][kv % 7],
        lambda w: lambda s, b, h, q, kv: s + w[(q * kv) % 7],
    ],
    ids=["out of range", "a constant", "a row and then an entry", "no pattern along a diagonal"],
)
def test_functions_that_triton_once_mistook(backend, make):
    assert_matches(*beside_dense(backend, noise(4, 7), make))


@only("triton")
@pytest.mark.parametrize("shape", [(1023,), (1025,), (64, 64)], ids=str)
def test_the_gradient_of_a_table_of_each_size(backend, shape):
    def make(w):
        return lambda s, b, h, q, kv: s + w[*(13 * (q - kv) % n for n in shape)]

    assert_matches(*beside_dense(backend, noise(4, *shape), make, sizes=(70, 70), heads=1))
