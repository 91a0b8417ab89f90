"""One layer, handed each mask that Praxis can make, with no hint."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from praxis.layers import attentions, transformers

from praxis_cudnn_attn import dot_product_attention
from tests.support import plain, samples
from tests.support.backends import each, only
from tests.support.parity import assert_matches
from tests.support.samples import LENGTH, PACKED, SEGMENTS, additive


def stack_mask(segment_ids, *, causal, packed):
    """Returns the mask that a stack builds outside a language model. It has fully masked rows."""
    segments = attentions.segment_mask(jnp.asarray(segment_ids)) if packed else None
    inputs = jnp.zeros((*segment_ids.shape, 1))
    paddings = jnp.asarray(segment_ids == 0, float)
    return transformers.compute_attention_masks_for_fprop(inputs, paddings, causal, segments)[0]


def square_masks():
    """Yields a name and a mask, for each kind that self attention may be handed."""
    random = np.random.default_rng(0).random((2, 1, LENGTH, LENGTH))
    behind = np.arange(LENGTH)[:, None] - np.arange(LENGTH)
    follows = jnp.asarray(samples.positions(PACKED) >= 5, float)
    for name, segment_ids in SEGMENTS.items():
        yield f"causal, {name}", samples.packed_mask(segment_ids)
        yield f"bidirectional, {name}", attentions.segment_mask(jnp.asarray(segment_ids))
        yield f"causal with padding, {name}", stack_mask(segment_ids, causal=True, packed=False)
        yield f"segments with padding, {name}", stack_mask(segment_ids, causal=False, packed=True)
    yield "prefix", attentions.causal_segment_mask(jnp.asarray(PACKED), jnp.float32, follows)
    yield "arbitrary", additive(random < 0.3)
    yield "arbitrary, with empty rows", additive(random < 0.02)
    yield "all hidden", additive(random < 0)
    yield "small values do not hide", (-1e30 * random).astype(np.float32)
    yield "causal but for one entry", additive((behind >= 0) & (random != random[1, 0, 30, 7]))
    yield "causal without the diagonal", additive((behind > 0) & (random >= 0))
    yield "anticausal", additive((behind <= 0) & (random >= 0))
    yield "banded", additive((abs(behind) < 4) & (random >= 0))


@functools.cache
def pair(**fields):
    return samples.attention_pair(**fields)


@pytest.mark.long(but=["cudnn-bfloat16-h100", "splash", "blockwise-float32", "stock-float32"])
def test_square_masks(backend, subtests):
    for name, mask in square_masks():
        with subtests.test(name):
            pair(jit=True).check(backend, samples.sequences(), mask)


@each()
@pytest.mark.long(but=["stock-float32"])
def test_key_padding(backend, subtests):
    for name, segment_ids in SEGMENTS.items():
        with subtests.test(name):
            mask = additive(segment_ids != 0)[:, None, None, :]
            pair().check(backend, samples.sequences(LENGTH + 3, LENGTH), mask)


@each(also=["cudnn-bfloat16-a100"])
@pytest.mark.long(but=["blockwise-float32"])
def test_cross_attention_at_odd_sizes(backend, subtests):
    target = samples.ids([(1, 4), (2, 9), (4, 3), (0, 5)], [(2, 11), (1, 10)])
    source = samples.ids([(1, 20), (2, 2), (3, 6), (0, 9)], [(1, 30), (2, 7)])
    same = target[:, None, :, None] == source[:, None, None, :]
    causal = np.broadcast_to(np.tri(21, 37, dtype=bool), same.shape)
    cases = {
        "packed": same & (source != 0)[:, None, None, :],
        "in order": np.concatenate([same[:1], same[:1]]),
        "causal": causal,
        "causal, from the last key": np.broadcast_to(np.tri(21, 37, 16, dtype=bool), same.shape),
    }
    for name, allowed in cases.items():
        with subtests.test(name):
            pair(dim_per_head=28).check(backend, samples.sequences(21, 37), additive(allowed))


@only("cudnn", "triton")
@pytest.mark.parametrize("lengths", [(1, 1), (1, 9), (9, 1)], ids=str)
@pytest.mark.long(but=["triton-float32-h100-(1, 9)"])
def test_length_one(backend, lengths):
    pair().check(backend, samples.sequences(*lengths), additive(np.ones((1, 1, *lengths), bool)))


@each(also=["blockwise-bfloat16"])
@pytest.mark.long
def test_rows_of_several_tiles(backend):
    segment_ids = samples.ids([(1, 129), (2, 390), (3, 2), (0, 119)], [(1, 511), (2, 129)])
    pair().check(backend, samples.sequences(640), samples.packed_mask(segment_ids))


@only("cudnn", "triton")
@pytest.mark.long
def test_float16_masks_are_honoured(backend):
    """Stock Praxis ignores them, so the reference gets the same mask in float32."""
    layer = pair(internal_enable_per_dim_scale=False)
    inputs = samples.sequences()
    mask = samples.packed_mask()
    narrow = attentions.causal_segment_mask(jnp.asarray(PACKED), jnp.float16)
    reference, stock = (
        layer.run(None, dtype, inputs, mask) for dtype in (jnp.float32, jnp.float16)
    )
    for name in (backend.name, "stock"):
        assert_matches(layer.run(name, jnp.float16, inputs, narrow), reference, stock)


@only("cudnn")
def test_a_fully_masked_query_s_mean_is_of_the_values_before_their_cast(backend):
    query, key, value = plain.operands(1, LENGTH, 2, 8)
    value = value.copy()
    value[0, -1] = 1e5  # which float16 cannot hold
    allowed = np.tri(LENGTH, dtype=bool) & (np.arange(LENGTH) < LENGTH - 1)[:, None]
    out = dot_product_attention(
        query, key, value, mask=allowed, backend=backend.name, attention_dtype=jnp.float16
    )
    np.testing.assert_allclose(out[0, -1], value[0].mean(axis=0), rtol=1e-3)
