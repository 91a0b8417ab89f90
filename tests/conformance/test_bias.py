"""A bias that is given as an array: its shapes, its gradient and its precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention
from tests.support import plain
from tests.support.backends import each, only
from tests.support.samples import LENGTH, PACKED


@each("bias")
@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (8, 1), (8, 4)], ids=str)
@pytest.mark.long(
    but=[
        "cudnn-bfloat16-h100-(1, 1)",
        "blockwise-float32-(8, 1)",
        "stock-float32-(8, 4)",
    ]
)
def test_a_float32_bias_of_each_shape_gets_its_gradient(backend, shape):
    x = plain.operands(8, 128, 4, 32, bias=(*shape, 128, 128))

    def attend(x):
        return dot_product_attention(*x[:3], x[3].astype(jnp.float32), backend=backend.name)

    plain.check(plain.with_gradients(attend, backend.dtype)(x), x, dtype=backend.dtype)


@only("cudnn")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_large_float32_bias_is_not_rounded_to_16_bits(backend, dtype):
    """ALiBi is often written as a slope times the key's position."""
    x = plain.operands(1, 1024, 1, 32)
    size = 1024
    position = np.arange(size, dtype=np.float32)

    def attend(x):
        mask = Mask(causal=True)
        return dot_product_attention(*x, 0.5 * position, mask, extra_logit=200.0, backend="cudnn")

    def by_hand(x):
        logits = jnp.einsum("btnh,bsnh->bnts", x[0], x[1]) / 32**0.5 + 0.5 * position
        logits = jnp.where(np.tri(size, dtype=bool), logits, -np.inf)
        probs = jax.nn.softmax(jnp.pad(logits, [(0, 0)] * 3 + [(0, 1)], constant_values=200))
        return jnp.einsum("bnts,bsnh->btnh", probs[..., :-1].astype(x[2].dtype), x[2])

    runs = (attend, dtype), (by_hand, jnp.float32), (by_hand, dtype)
    plain.assert_matches(*(plain.with_gradients(*run)(x) for run in runs))


@only("cudnn", "blockwise")
@pytest.mark.parametrize(
    "mask", [Mask(), Mask(causal=True, prefix=PACKED == 1)], ids=["", "prefix"]
)
def test_probabilities_sum_to_1_under_a_huge_bias(backend, mask):
    query, key, _ = (rows.astype(backend.dtype) for rows in plain.operands(2, LENGTH, 2, 16))
    bias = np.full(LENGTH, -1e9, np.float32)
    ones = jnp.ones_like(key)
    for name in (backend.name, "stock"):
        out = dot_product_attention(query, key, ones, bias, mask, backend=name)
        np.testing.assert_allclose(out.astype(np.float32), 1, atol=2**-7)
