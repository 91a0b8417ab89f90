"""The log-sum-exp and the largest logit, which a call can return beside its output."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

from praxis_cudnn_attn import Mask, dot_product_attention
from tests.support import meshes, plain
from tests.support.backends import each, only
from tests.support.parity import assert_matches, precision

ROWS, HEADS = 2, 4


@each("max_logit")
def test_the_largest_visible_logit(backend):
    query, key, value = plain.operands(ROWS, 70, HEADS, 16, kv_heads=2)
    mask = Mask(causal=True, kv_lengths=np.array([50, 0]))

    def attend(query):
        return dot_product_attention(
            query,
            key,
            value,
            mask=mask,
            scale=-0.5,
            logit_cap=9.0,
            extra_logit=20.0,
            return_residual=True,
            return_max_logit=True,
            backend=backend.name,
        )

    with precision(jnp.float32):
        (_, lse, largest), pull_back = jax.vjp(attend, query)
    logits = 9 * np.tanh(-0.5 * np.einsum("btnh,bsnh->bnts", query, key.repeat(2, axis=2)) / 9)
    visible = np.where(plain.allowed_by(mask, ROWS, 70, 70), logits, -np.inf)
    np.testing.assert_allclose(largest, visible.max(axis=(2, 3)), rtol=1e-5)
    cotangents = jnp.zeros_like(query), jnp.zeros_like(lse), jnp.ones_like(largest)
    assert not pull_back(cotangents)[0].any()


@each("max_logit")
def test_a_visible_nan_is_the_largest_logit(backend):
    query, key, value = plain.operands(1, 20, 2, 16)
    key[0, 3, 1] = np.nan
    _, largest = dot_product_attention(
        query, key, value, return_max_logit=True, backend=backend.name
    )
    assert np.isnan(largest).tolist() == [[False, True]]


@only("blockwise")
def test_the_residual_when_an_explicit_mesh_divides_the_head_size(backend):
    meshes.mesh(model=2)
    x = plain.operands(1, 8, 2, 8)
    grid = jax.make_mesh((2,), ("model",), (AxisType.Explicit,))
    options = {"return_residual": True, "return_max_logit": True, "backend": backend.name}
    wanted = dot_product_attention(*x, **options)
    with jax.set_mesh(grid):
        placed = jax.device_put(x, jax.P(None, None, None, "model"))
        assert_matches(dot_product_attention(*placed, **options), wanted)
