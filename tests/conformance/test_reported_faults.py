"""Faults that people have met with fused attention. Those on a mesh are in test_sharding.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention
from tests import plain
from tests.backends import only
from tests.parity import noise
from tests.samples import LENGTH, PACKED, SEGMENTS


def test_documents_and_the_future_have_no_effect_at_all(backend):
    """On grouped heads, whose packed keys JAX once misplaced."""
    x, mask = plain.operands(2, LENGTH, 4, 16, kv_heads=2), Mask(causal=True, segment_ids=PACKED)
    run = plain.fused(backend.dtype, backend=backend.name)
    before = run(x, mask)
    plain.check(before, x, mask, dtype=backend.dtype)

    changed = [rows.copy() for rows in x]
    for rows in changed:
        rows[1, 20] += 3  # in the first of this row's documents, which ends at 30
    after = run(changed, mask)
    assert not np.array_equal(before["out"][1, 20:30], after["out"][1, 20:30])
    np.testing.assert_array_equal(before["out"][1, :20], after["out"][1, :20])
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        np.testing.assert_array_equal(old[1, 30:], new[1, 30:])
        np.testing.assert_array_equal(old[0], new[0])


@only("cudnn", "mosaic")
@pytest.mark.parametrize(
    "mask",
    [
        Mask(causal=True, kv_padding=SEGMENTS["right padded"] == 0),
        Mask(causal=True, dense=np.random.default_rng(0).random((1, 1, LENGTH, LENGTH)) < 0.5),
        Mask(window=(3, 0)),
        Mask(kv_padding=SEGMENTS["a row of padding"] == 0),
    ],
    ids=["causal and padding", "causal and dense", "window", "only keys padded, one row wholly"],
)
def test_every_part_of_a_mask_applies(backend, mask):
    plain.check_backend(backend, plain.operands(2, LENGTH, 2, 16), mask)


@only("mosaic", "splash", "blockwise")
@pytest.mark.parametrize("window", [(3, 2), (3, None), (None, 2)], ids=str)
def test_a_window_with_a_right_side(backend, window):
    plain.check_backend(backend, plain.operands(2, LENGTH, 2, 16), Mask(window=window))


@only("cudnn", "mosaic", "blockwise")
@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (8, 1), (8, 4)], ids=str)
def test_a_float32_bias_of_each_shape_gets_its_gradient(backend, shape):
    x = plain.operands(8, 128, 4, 32, bias=(*shape, 128, 128))

    def attend(x):
        return dot_product_attention(*x[:3], x[3].astype(jnp.float32), backend=backend.name)

    plain.check(plain.with_gradients(attend, backend.dtype)(x), x, dtype=backend.dtype)


@only("cudnn")
def test_a_boolean_mask_costs_no_bias_gradient(backend):
    x = [rows.astype(backend.dtype) for rows in plain.operands(2, LENGTH, 2, 16)]
    mask = Mask(dense=np.random.default_rng(0).random((2, 1, LENGTH, LENGTH)) < 0.5)

    def loss(query):
        return dot_product_attention(query, *x[1:], mask=mask, backend="cudnn").sum()

    program = str(jax.make_jaxpr(jax.grad(loss))(x[0]))
    assert "variadic_args=(True, False)" in program
    assert "variadic_args=(True, True)" not in program


@only("cudnn", "mosaic")
def test_a_left_padded_prompt_equals_the_prompt_alone(backend):
    x, pads = plain.operands(1, LENGTH, 2, 16), 13
    mask = Mask(causal=True, segment_ids=SEGMENTS["left padded"][:1])
    out = plain.fused(backend.dtype, backend=backend.name)(x, mask)["out"]
    alone, causal = [rows[:, pads:] for rows in x], np.tri(LENGTH - pads, dtype=bool)[None, None]
    reference, stock = (
        plain.stock(dtype)(alone, causal)["out"] for dtype in (jnp.float32, backend.dtype)
    )
    plain.assert_matches(out[:, pads:], reference, stock)


@only("cudnn")
@pytest.mark.parametrize("masked", [False, True])
def test_very_negative_logits_where_the_keys_end_inside_a_tile(backend, masked):
    """The fault is inside cuDNN on Hopper, so only a run on a GPU can show it."""
    query, key, value = plain.operands(1, 192, 2, 64)
    key[..., 0], query[..., 0] = 8, 0
    query[:, 5] = 0
    query[:, 5, :, 0] = -100  # every logit of this row is -100
    mask = Mask(dense=noise(4, 1, 1, 192, 192) > -1) if masked else Mask()
    got = plain.check_backend(backend, [query, key, value], mask)
    assert np.isfinite(got["grad"][0]).all()


@only("cudnn")
def test_a_very_negative_bias_does_not_reveal_hidden_keys(backend):
    x = [rows.astype(backend.dtype) for rows in plain.operands(2, LENGTH, 2, 16)]
    bias, mask = jnp.where(jnp.arange(LENGTH) >= 30, -1e30, 0), Mask(segment_ids=PACKED)
    attend = jax.jit(
        lambda value: dot_product_attention(*x[:2], value, bias, mask, backend="cudnn")
    )
    changed = x[2] + 3 * (np.arange(LENGTH) < 30)[:, None, None].astype(backend.dtype)
    np.testing.assert_array_equal(attend(x[2])[1, 30:], attend(changed)[1, 30:])


@only("mosaic", "mosaic-b200")
def test_gradients_are_written_where_the_causal_flag_skips(backend):
    x = plain.operands(1, 128, 2, 16, kv_len=384, bias=(1, 2, 128, 384))
    plain.check_backend(backend, x, Mask(causal=True), logit_cap=5.0)
