"""`attention_fn` in Linen's and NNX's multi-head attention, beside Flax's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

from praxis_cudnn_attn import Mask, attention_fn
from tests.support.backends import only
from tests.support.parity import assert_matches, noise, with_gradients
from tests.support.samples import LENGTH, PACKED, WIDTH

DENSE = nn.combine_masks(
    nn.make_causal_mask(PACKED), nn.make_attention_mask(PACKED, PACKED, jnp.equal)
)
INPUTS = noise(0, 2, LENGTH, WIDTH)
BLOCKWISE = functools.partial(attention_fn, backend="blockwise")


def linen(function, dtype, mask, inputs=INPUTS):
    def layer(**fields):
        return nn.MultiHeadDotProductAttention(num_heads=4, dtype=dtype, **fields)

    variables = layer().init(jax.random.key(0), inputs)
    return with_gradients(lambda x: layer(attention_fn=function).apply(*x, mask=mask), dtype)(
        (variables, inputs)
    )


def in_nnx(function, dtype, mask):
    layer = nnx.MultiHeadAttention(
        4, WIDTH, dtype=dtype, decode=False, attention_fn=function, rngs=nnx.Rngs(0)
    )
    graph, state = nnx.split(layer)
    return with_gradients(lambda x: nnx.merge(graph, x[0])(x[1], mask=mask), dtype)((state, INPUTS))


@only("cudnn")
@pytest.mark.parametrize(
    ("run", "stock", "mask"),
    [
        (linen, nn.dot_product_attention, DENSE),
        (linen, nn.dot_product_attention, Mask(causal=True, segment_ids=PACKED)),
        (in_nnx, nnx.dot_product_attention, Mask(causal=True, segment_ids=PACKED)),
    ],
    ids=["linen, array", "linen, Mask", "nnx"],
)
def test_same_results(backend, run, stock, mask):
    got = run(functools.partial(attention_fn, backend=backend.name), backend.dtype, mask)
    rounded = None if backend.dtype == jnp.float32 else run(stock, backend.dtype, DENSE)
    assert_matches(got, run(stock, jnp.float32, DENSE), rounded)


@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
def test_any_number_of_batch_axes(batch):
    inputs = noise(1, *batch, 8, WIDTH)
    mask = noise(2, *batch[1:], 1, 8, 8)[(None,) * len(batch[:1])] > -0.5
    got, wanted = (
        linen(f, jnp.float32, mask, inputs) for f in (BLOCKWISE, nn.dot_product_attention)
    )
    assert_matches(got, wanted)


def test_dropout_reaches_the_kernel():
    def run(**fields):
        layer = nn.MultiHeadDotProductAttention(
            num_heads=4, attention_fn=BLOCKWISE, dropout_rate=0.5, **fields
        )
        return layer.init_with_output(
            {"params": jax.random.key(0), "dropout": jax.random.key(1)}, INPUTS
        )[0]

    assert not np.allclose(
        run(deterministic=False, broadcast_dropout=False), run(deterministic=True)
    )
    with pytest.raises(ValueError, match="set broadcast_dropout=False"):
        run(deterministic=False)


def test_weights_cannot_be_sown():
    layer = nn.MultiHeadDotProductAttention(num_heads=4, attention_fn=attention_fn)
    with pytest.raises(ValueError, match="never builds the weights"):
        layer.init(jax.random.key(0), INPUTS, sow_weights=True)
