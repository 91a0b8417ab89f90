"""A key that a query may not see has no effect on it, whatever the key holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention
from praxis_cudnn_attn.attention import backends
from tests.support import plain
from tests.support.backends import each, only
from tests.support.samples import LENGTH, PACKED, SEGMENTS


@pytest.mark.long(but=["cudnn-bfloat16-h100", "triton-bfloat16", "blockwise-float32"])
def test_documents_and_the_future_have_no_effect_at_all(backend):
    """On grouped heads, whose packed keys JAX once misplaced."""
    x = plain.operands(2, LENGTH, 4, 16, kv_heads=2)
    mask = Mask(causal=True, segment_ids=PACKED)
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


@pytest.mark.long(but=["cudnn-bfloat16-h100"])
@only("cudnn", "triton")
def test_a_left_padded_prompt_equals_the_prompt_alone(backend):
    x = plain.operands(1, LENGTH, 2, 16)
    pads = 13
    mask = Mask(causal=True, segment_ids=SEGMENTS["left padded"][:1])
    out = plain.fused(backend.dtype, backend=backend.name)(x, mask)["out"]
    alone = [rows[:, pads:] for rows in x]
    causal = np.tri(LENGTH - pads, dtype=bool)[None, None]
    reference, stock = (
        plain.stock(dtype)(alone, causal)["out"] for dtype in (jnp.float32, backend.dtype)
    )
    plain.assert_matches(out[:, pads:], reference, stock)


@pytest.mark.long(but=["cudnn-bfloat16-h100", "blockwise-float32", "stock-float32"])
@each()
def test_what_a_padded_key_holds_never_matters(backend):
    padding = SEGMENTS["right padded"] == 0
    bias = (1, 1, LENGTH, LENGTH) if "bias" in backends.get(backend.name).features else None
    x = plain.operands(2, LENGTH, 2, 16, bias=bias)
    mask = Mask(kv_padding=padding)
    run = plain.fused(backend.dtype, backend=backend.name)
    for junk in (3e4, 1e30, np.nan):
        dirty = [np.where(padding[..., None, None], np.float32(junk), rows) for rows in x[1:3]]
        jax.tree.map(np.testing.assert_array_equal, run([x[0], *dirty, *x[3:]], mask), run(x, mask))


@pytest.mark.long(but=["cudnn-bfloat16-h100-one document"])
@only("cudnn")
@pytest.mark.parametrize("hidden_from", ["every query", "one document"])
def test_a_huge_key_does_not_leak_through_a_float16_bias(backend, hidden_from):
    x = plain.operands(1, LENGTH, 2, 16, bias=(1, 1, LENGTH, LENGTH))
    x[1][:, 30:], x[3][:] = 3e4, 0
    ids = PACKED[1:]  # the second document starts at 30
    seen = np.broadcast_to(ids == 1, (1, 1, LENGTH, LENGTH))
    mask = Mask(dense=seen) if hidden_from == "every query" else Mask(segment_ids=ids)
    out = plain.fused(jnp.float16, backend="cudnn")(x, mask)["out"][:, :30]
    alone = [rows[:, :30] for rows in x[:3]]
    reference, stock = (
        plain.stock(dtype)(alone, seen[..., :30, :30])["out"]
        for dtype in (jnp.float32, jnp.float16)
    )
    plain.assert_matches(out, reference, stock)


@only("cudnn")
def test_a_very_negative_bias_does_not_reveal_hidden_keys(backend):
    x = [rows.astype(backend.dtype) for rows in plain.operands(2, LENGTH, 2, 16)]
    bias = jnp.where(jnp.arange(LENGTH) >= 30, -1e30, 0)
    mask = Mask(segment_ids=PACKED)
    attend = jax.jit(
        lambda value: dot_product_attention(*x[:2], value, bias, mask, backend="cudnn")
    )
    changed = x[2] + 3 * (np.arange(LENGTH) < 30)[:, None, None].astype(backend.dtype)
    np.testing.assert_array_equal(attend(x[2])[1, 30:], attend(changed)[1, 30:])
