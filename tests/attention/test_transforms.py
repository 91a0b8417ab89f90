"""The function under JAX's transforms. Those that take a mesh are in parallel/."""

import jax
import jax.numpy as jnp
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention
from tests.support import plain
from tests.support.backends import each, only
from tests.support.parity import with_gradients
from tests.support.samples import LENGTH, PACKED

MASK = Mask(causal=True, segment_ids=PACKED)


def scanned(function):
    return lambda *args: jax.lax.map(lambda row: jax.checkpoint(function)(*row), args)


@only("cudnn", "triton", "blockwise")
@pytest.mark.parametrize("over_rows", [jax.vmap, jax.pmap, scanned], ids=["vmap", "pmap", "scan"])
def test_row_by_row(backend, over_rows):
    def one_row(x, ids):
        mask = Mask(causal=True, segment_ids=ids[None])
        return dot_product_attention(*(a[None] for a in x), mask=mask, backend=backend.name)[0]

    x = plain.operands(2, LENGTH, 2, 8)
    got = with_gradients(over_rows(one_row), backend.dtype, jit=False)(x, PACKED)
    plain.check(got, x, MASK, dtype=backend.dtype)


@each("bias", fused=True)
@pytest.mark.long(but=["cudnn-bfloat16-h100"])
def test_vmap_over_some_arguments_only(backend):
    """Each query head is mapped; the keys, the mask and the bias are shared."""
    x = plain.operands(2, LENGTH, 3, 8, kv_heads=1, bias=(1, 1, LENGTH, LENGTH))

    def attend(x):
        def one_head(query):
            return dot_product_attention(query[:, :, None], *x[1:], MASK, backend=backend.name)

        return jax.vmap(one_head, 2, 2)(x[0])[:, :, :, 0]

    plain.check(with_gradients(attend, backend.dtype)(x), x, MASK, dtype=backend.dtype)


@only("blockwise")
def test_gradients_of_each_example(backend):
    x = plain.operands(2, LENGTH, 2, 8)

    def gradient(name):
        def loss(x, ids):
            mask = Mask(causal=True, segment_ids=ids[None])
            return jnp.sum(
                dot_product_attention(*(a[None] for a in x), mask=mask, backend=name) ** 2
            )

        return jax.jit(jax.vmap(jax.grad(loss)))(x, PACKED)

    plain.assert_matches(gradient(backend.name), gradient("stock"))
