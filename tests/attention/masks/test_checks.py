"""The checks of a caller's mask, and its canonical form."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from praxis_cudnn_attn import Mask, dot_product_attention
from praxis_cudnn_attn.attention import masks
from tests.support import plain
from tests.support.small_masks import ROWS, allowed, random_mask

QUERIES, KEYS = 4, 6
WINDOWS = list(itertools.product([None, *range(KEYS + 1), 2**29], repeat=2))


def test_an_offset_that_is_set_after_or_needs_the_whole_sequence():
    last_two = Mask(segment_ids=[[1, 2]], kv_segment_ids=[[1, 1, 2, 2, 3, 3]])
    moved = dataclasses.replace(last_two | Mask(window=(0, 0)), q_offset=4)
    with pytest.raises(ValueError, match=r"\(1, 6\), got \(1, 2\)"):
        dot_product_attention(*plain.operands(1, 2, 1, 8, kv_len=6), mask=moved)


def canonical(mask):
    return masks.canonical(mask, ROWS, 2, QUERIES, KEYS)


def assert_means_the_same(got, wanted):
    assert_array_equal(*np.broadcast_arrays(*(allowed(m, QUERIES, KEYS) for m in (got, wanted))))


@pytest.mark.parametrize("fields", ["", "causal", "prefix", "causal prefix", "causal q_offset"])
def test_every_window_keeps_its_meaning(fields):
    for window in WINDOWS:
        mask = random_mask(fields, QUERIES, KEYS, window=window)
        assert_means_the_same(canonical(mask), mask)


@pytest.mark.parametrize("causal", [False, True])
def test_a_window_keeps_only_the_sides_that_hide_a_key(causal):
    for window in WINDOWS:
        mask = canonical(Mask(causal=causal, window=window))
        assert mask.window != (None, None)
        left, right = mask.window or (None, None)
        for side, without_it in ((left, (None, right)), (right, (left, None))):
            if side is not None:
                wider = dataclasses.replace(mask, window=without_it)
                assert allowed(wider, QUERIES, KEYS).sum() > allowed(mask, QUERIES, KEYS).sum()


def test_a_window_with_nothing_on_its_right_becomes_causality():
    mask = canonical(random_mask("causal prefix", QUERIES, KEYS, window=(None, 0)))
    assert mask.causal
    assert mask.window is None
    assert mask.prefix is None
    assert canonical(Mask(window=(None, 0))).causal


@pytest.mark.parametrize("window", [(2, 1), (None, 3), (0, None)], ids=str)
def test_offsets_far_outside_the_keys_are_clipped_and_keep_their_meaning(window):
    offsets = np.arange(ROWS) - ROWS // 2
    offsets[[0, -1]] = -(2**31 - 3), 2**31 - 3
    mask = Mask(window=window, q_offset=offsets)
    clipped = canonical(mask)
    assert abs(np.asarray(clipped.q_offset)).max() < ROWS // 2
    assert_means_the_same(clipped, mask)


def test_lengths_are_clipped_to_the_keys():
    lengths = np.arange(ROWS) - 2
    assert_array_equal(canonical(Mask(kv_lengths=lengths)).kv_lengths, lengths.clip(0, KEYS))


def test_every_array_gets_all_the_rows_and_integers_become_int32():
    mask = Mask(
        segment_ids=np.uint32([[2**32 - 1, 2**32 - 1, 2**31, 0]]),
        kv_segment_ids=np.uint32([[0, 2**31, 2**32 - 2, 2**32 - 1, 2**31, 7]]),
        kv_lengths=np.uint8([5]),
        q_offset=np.int8([1]),
        q_padding=np.array([[False, True, False, False]]),
    )
    got = canonical(mask)
    assert {len(array) for array in jax.tree.leaves(got)} == {ROWS}
    assert {array.dtype.name for array in jax.tree.leaves(got)} == {"int32", "bool"}
    assert_means_the_same(got, mask)


@pytest.mark.parametrize(
    ("shape", "kept"),
    [
        ((ROWS, 1, 1, KEYS), None),  # which is only padding
        ((1, 2, 1, KEYS), (1, 2, QUERIES, KEYS)),
        ((ROWS, 1, QUERIES, 1), (ROWS, 1, QUERIES, KEYS)),
    ],
    ids=str,
)
def test_an_array_becomes_padding_or_full_along_the_queries_and_keys(shape, kept):
    dense = np.random.default_rng(1).random(shape) < 0.6
    mask = dataclasses.replace(random_mask("kv_padding", QUERIES, KEYS), dense=dense)
    got = canonical(mask)
    assert getattr(got.dense, "shape", None) == kept
    assert_means_the_same(got, mask)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_padding": np.ones((1, 1), bool)}, r"kv_padding of shape \[B,S\] = \(64, 6\)"),
        ({"q_padding": np.ones((2, QUERIES), bool)}, r"got \(2, 4\)"),
        ({"dense": np.ones((QUERIES, KEYS), bool)}, r"dense of shape \[B,N,T,S\]"),
        ({"kv_lengths": np.ones(1)}, "kv_lengths to hold integers"),
        ({"q_offset": np.int64([2**31 - 2])}, "q_offset to lie between"),
        ({"q_offset": np.int64([2 - 2**31])}, "q_offset to lie between"),
    ],
)
def test_a_field_that_does_not_fit_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        canonical(Mask(**fields))


@pytest.mark.parametrize(
    ("size", "window"), [(None, None), (0, (0, 0)), (3, (3, 3)), ([2, None], (2, None))], ids=str
)
def test_jax_s_local_window_size(size, window):
    assert masks.local_window(size) == window
