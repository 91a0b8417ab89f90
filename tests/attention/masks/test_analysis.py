"""What kernels read from a mask's data, against the dense mask in NumPy."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from praxis_cudnn_attn import Mask
from praxis_cudnn_attn.attention.masks import analysis
from tests.support import plain
from tests.support.small_masks import ROWS, allowed, inside, random_mask

KEYS = 17  # one more than a group of labels, and more than count as few queries
LABELLED = "segment_ids kv_segment_ids q_padding kv_padding q_offset"


@pytest.mark.parametrize("seed", range(4))
def test_the_unused_keys_of_any_fields(seed):
    random = np.random.default_rng(seed)
    for q_len in (5, 20, 31):
        for _ in range(8):
            fields = {
                "window": (int(random.integers(6)), 2),
                "q_padding": random.random((2, q_len)) < 0.6,
                "kv_padding": random.random((2, 20)) < 0.2,
                "prefix": random.random((2, 20)) < 0.2,
                "q_offset": random.integers(-3, 9, 2, np.int32),
                "segment_ids": random.integers(3, size=(2, q_len), dtype=np.int32),
            }
            fields = {name: value for name, value in fields.items() if random.random() < 0.6}
            if "segment_ids" in fields:
                fields["kv_segment_ids"] = random.integers(4, size=(2, 20), dtype=np.int32)
            mask = Mask(causal=bool(seed % 2), **fields)
            unused = analysis.find_unused_keys(mask, 2, q_len, 20)
            wanted = ~plain.allowed_by(mask, 2, q_len, 20).any(axis=2)
            assert (wanted == (False if unused is None else unused)).all(), mask


# Each case takes another way through `find_unused_keys`.
@pytest.mark.parametrize(
    ("fields", "q_len", "window"),
    [
        ("causal segment_ids prefix kv_padding kv_lengths", KEYS, (1, None)),
        ("causal", KEYS - 1, None),
        ("causal dense", 5, None),
        ("segment_ids kv_segment_ids q_offset", 5, (2, 1)),
        ("causal segment_ids q_offset q_padding kv_lengths", KEYS, (2, None)),
        ("q_padding q_offset kv_padding", 5, (1, 0)),
        ("causal prefix q_offset kv_lengths", 5, (2, 3)),
    ],
)
def test_the_unused_keys_are_those_that_no_query_of_a_head_sees(fields, q_len, window):
    mask = random_mask(fields, q_len, KEYS, window=window)
    unused = jax.jit(lambda mask: analysis.find_unused_keys(mask, ROWS, q_len, KEYS))(mask)
    assert_array_equal(unused, ~allowed(mask, q_len, KEYS).any(axis=2))


def test_no_key_is_unused_if_each_has_a_query_of_its_own():
    mask = random_mask("causal segment_ids prefix", KEYS, KEYS, window=(0, 0))
    assert analysis.find_unused_keys(mask, ROWS, KEYS, KEYS) is None


@functools.cache
def analysed():
    """Returns a mask with a window, and its analysis."""
    mask = random_mask(LABELLED, 5, KEYS, window=(1, 2))
    return mask, analysis.analyse(mask, (ROWS, 5, KEYS))


def test_an_analysis_leaves_the_window_to_its_methods():
    mask, result = analysed()
    assert result.extent == (ROWS, 5, KEYS)
    q_labels, kv_labels = (np.asarray(side.each) for side in result.labels)
    same_label = q_labels[:, :, None] == kv_labels[:, None]
    for in_use in (mask, dataclasses.replace(mask, window=None)):
        sees = allowed(in_use, 5, KEYS)
        assert_array_equal(inside(result.key_ranges(in_use), KEYS) & same_label, sees[:, 0])
        assert_array_equal(inside(result.query_ranges(in_use), 5).mT & same_label, sees[:, 0])
        assert_array_equal(result.unused_keys(in_use), ~sees.any(axis=2))


def test_each_group_of_keys_is_bounded_by_its_ids_without_the_padding():
    mask, result = analysed()
    _, keys = jax.device_get(result.labels)
    assert keys.lowest.shape == keys.highest.shape == (ROWS, 2)
    for row, group in np.ndindex(ROWS, 2):
        span = slice(group * analysis.LABEL_GROUP, (group + 1) * analysis.LABEL_GROUP)
        ids = mask.kv_segment_ids[row, span][~mask.kv_padding[row, span]]
        if ids.size:
            assert keys.lowest[row, group] == ids.min()
            assert keys.highest[row, group] == ids.max()
        else:
            assert keys.lowest[row, group] > keys.highest[row, group]


def test_an_array_is_read_as_causal_documents_and_as_bidirectional_ones():
    ids = np.array([1, 1, 1, 2, 2])
    bidirectional = ids[:, None] == ids
    mask = Mask(dense=np.stack([bidirectional, np.tril(bidirectional)])[:, None])
    result = analysis.analyse(mask, (2, 5, 5))
    for row, causal in enumerate([False, True]):
        listed = jax.device_get(result.as_documents(mask, causal=causal))
        assert listed.exact[row]
        assert listed.queries.length[row].tolist() == [3, 2, 0, 0, 0]
    assert not result.as_documents(mask, causal=True).exact[0]


def test_map_gives_each_array_the_letters_of_its_axes():
    _, result = analysed()
    sizes = {"b": ROWS, "t": 5, "s": KEYS, "w": 1, "x": 1, "y": 2}

    def check_shape(array, letters):
        assert array.shape == tuple(sizes[letter] for letter in letters)
        return array

    result.map(check_shape)
