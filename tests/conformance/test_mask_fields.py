"""The plain function honours each field of a `Mask`, up to the limits of its integers."""

import jax
import numpy as np
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention
from tests.support import plain
from tests.support.backends import only
from tests.support.samples import LENGTH, PACKED, SEGMENTS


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


@only("cudnn")
def test_a_boolean_mask_costs_no_bias_gradient(backend):
    x = [rows.astype(backend.dtype) for rows in plain.operands(2, LENGTH, 2, 16)]
    mask = Mask(dense=np.random.default_rng(0).random((2, 1, LENGTH, LENGTH)) < 0.5)

    def loss(query):
        return dot_product_attention(query, *x[1:], mask=mask, backend="cudnn").sum()

    program = str(jax.make_jaxpr(jax.grad(loss))(x[0]))
    assert "variadic_args=(True, False)" in program
    assert "variadic_args=(True, True)" not in program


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
    x = plain.operands(2, LENGTH, 2, 16)
    padding = SEGMENTS["right padded"] == 0
    for ids in (
        np.int32(2**31 - 1) - PACKED % 2 * PACKED,
        np.uint32(2**32 - 1) - PACKED.astype(np.uint32),
    ):
        plain.check_backend(backend, x, Mask(segment_ids=ids, kv_padding=padding))


@only("blockwise")
def test_traced_64_bit_ids_are_not_merged(backend):
    x = plain.operands(2, LENGTH, 2, 16)
    ids = PACKED.astype(np.int64) << 32
    with jax.enable_x64():
        got = plain.fused(backend.dtype, backend=backend.name)(x, Mask(segment_ids=ids))
    plain.check(got, x, Mask(segment_ids=PACKED), dtype=backend.dtype)
