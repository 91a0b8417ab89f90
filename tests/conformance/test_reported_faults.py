"""Faults that have been met with fused attention. For meshes, see tests/attention/parallel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention
from praxis_cudnn_attn.attention import backends
from tests.support import plain
from tests.support.backends import each, only
from tests.support.parity import noise
from tests.support.samples import LENGTH, PACKED, SEGMENTS


@pytest.mark.long(but=["cudnn-bfloat16-h100", "triton-bfloat16", "blockwise-float32"])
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


@pytest.mark.long(
    but=["cudnn-bfloat16-h100-causal and padding", "triton-float32-h100-causal and dense"]
)
@only("cudnn", "triton")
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


@only("splash", "blockwise", "stock")
@pytest.mark.parametrize("window", [(3, 2), (3, None), (None, 2)], ids=str)
def test_a_window_with_a_right_side(backend, window):
    plain.check_backend(backend, plain.operands(2, LENGTH, 2, 16), Mask(window=window))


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
def test_a_boolean_mask_costs_no_bias_gradient(backend):
    x = [rows.astype(backend.dtype) for rows in plain.operands(2, LENGTH, 2, 16)]
    mask = Mask(dense=np.random.default_rng(0).random((2, 1, LENGTH, LENGTH)) < 0.5)

    def loss(query):
        return dot_product_attention(query, *x[1:], mask=mask, backend="cudnn").sum()

    program = str(jax.make_jaxpr(jax.grad(loss))(x[0]))
    assert "variadic_args=(True, False)" in program
    assert "variadic_args=(True, True)" not in program


@pytest.mark.long(but=["cudnn-bfloat16-h100"])
@only("cudnn", "triton")
def test_a_left_padded_prompt_equals_the_prompt_alone(backend):
    x, pads = plain.operands(1, LENGTH, 2, 16), 13
    mask = Mask(causal=True, segment_ids=SEGMENTS["left padded"][:1])
    out = plain.fused(backend.dtype, backend=backend.name)(x, mask)["out"]
    alone, causal = [rows[:, pads:] for rows in x], np.tri(LENGTH - pads, dtype=bool)[None, None]
    reference, stock = (
        plain.stock(dtype)(alone, causal)["out"] for dtype in (jnp.float32, backend.dtype)
    )
    plain.assert_matches(out[:, pads:], reference, stock)


@pytest.mark.long(but=["cudnn-bfloat16-h100-True"])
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
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_large_float32_bias_is_not_rounded_to_16_bits(backend, dtype):
    """ALiBi is often written as a slope times the key's position."""
    x, size = plain.operands(1, 1024, 1, 32), 1024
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
    bias, ones = np.full(LENGTH, -1e9, np.float32), jnp.ones_like(key)
    for name in (backend.name, "stock"):
        out = dot_product_attention(query, key, ones, bias, mask, backend=name)
        np.testing.assert_allclose(out.astype(np.float32), 1, atol=2**-7)


@pytest.mark.long(but=["cudnn-bfloat16-h100", "blockwise-float32", "stock-float32"])
@each()
def test_what_a_padded_key_holds_never_matters(backend):
    padding = SEGMENTS["right padded"] == 0
    bias = (1, 1, LENGTH, LENGTH) if "bias" in backends.get(backend.name).features else None
    x, mask = plain.operands(2, LENGTH, 2, 16, bias=bias), Mask(kv_padding=padding)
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


@only("blockwise")
@pytest.mark.parametrize(
    ("window", "offset"),
    [((None, 2**31 - 1), 5), ((2**40, 3), -9), ((4, None), 2**31 - 1), ((None, 2), 2**31 - 9)],
    ids=str,
)
def test_windows_and_offsets_do_not_overflow(backend, window, offset):
    mask = Mask(window=window, q_offset=np.array([offset, 0], np.int32))
    plain.check_backend(backend, plain.operands(2, LENGTH, 2, 16), mask)


@pytest.mark.long(but=["blockwise-float32"])
@only("cudnn", "blockwise")
def test_ids_at_the_ends_of_their_dtype(backend):
    x, padding = plain.operands(2, LENGTH, 2, 16), SEGMENTS["right padded"] == 0
    for ids in (
        np.int32(2**31 - 1) - PACKED % 2 * PACKED,
        np.uint32(2**32 - 1) - PACKED.astype(np.uint32),
    ):
        plain.check_backend(backend, x, Mask(segment_ids=ids, kv_padding=padding))


@only("blockwise")
def test_traced_64_bit_ids_are_not_merged(backend):
    x, ids = plain.operands(2, LENGTH, 2, 16), PACKED.astype(np.int64) << 32
    with jax.enable_x64():
        got = plain.fused(backend.dtype, backend=backend.name)(x, Mask(segment_ids=ids))
    plain.check(got, x, Mask(segment_ids=PACKED), dtype=backend.dtype)


@only("cudnn")
def test_a_very_negative_bias_does_not_reveal_hidden_keys(backend):
    x = [rows.astype(backend.dtype) for rows in plain.operands(2, LENGTH, 2, 16)]
    bias, mask = jnp.where(jnp.arange(LENGTH) >= 30, -1e30, 0), Mask(segment_ids=PACKED)
    attend = jax.jit(
        lambda value: dot_product_attention(*x[:2], value, bias, mask, backend="cudnn")
    )
    changed = x[2] + 3 * (np.arange(LENGTH) < 30)[:, None, None].astype(backend.dtype)
    np.testing.assert_array_equal(attend(x[2])[1, 30:], attend(changed)[1, 30:])
