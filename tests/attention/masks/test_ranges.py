"""Each query's range of keys and each key's range of queries, against the dense mask in NumPy."""

import functools
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from praxis_cudnn_attn.attention.masks import ranges
from praxis_cudnn_attn.attention.masks.ranges import Ranges
from tests.support.small_masks import ROWS, allowed, inside, random_mask

KEYS = 17  # they fill two bytes and one bit
MANY_QUERIES = 19  # for more than 16 queries, ids are sorted and not compared

# Each case has a mask's fields and its number of queries.
WITHOUT_HOLES = "causal q_offset kv_lengths", 5
# In these, each query's range is as narrow as can be, and is exact wherever it has no hole.
NARROWEST = [
    WITHOUT_HOLES,
    ("kv_padding q_padding", 5),
    ("causal dense", 5),
    ("causal segment_ids kv_segment_ids", 5),
    ("segment_ids kv_segment_ids kv_padding", MANY_QUERIES),
]
EVERY_CASE = [
    *NARROWEST,
    ("causal prefix q_offset", 5),
    ("causal prefix segment_ids kv_padding kv_lengths q_offset", KEYS),
]


@functools.cache
def mask_and_ranges(fields, q_len):
    """Returns a random mask, the ranges of its queries, and those of its keys."""

    @jax.jit
    def both_sides(mask):
        queries = ranges.for_each_query(mask, ROWS, q_len, KEYS)
        return queries, ranges.for_each_key(mask, queries, KEYS)

    mask = random_mask(fields, q_len, KEYS)
    return mask, *jax.device_get(both_sides(mask))


def narrowest_ranges(meets):
    """Returns the start, end and exactness for `[B,N,L,M]` booleans, one position at a time."""
    rows, _, length, _ = meets.shape
    start, end = np.zeros((2, rows, length), int)
    exact = np.ones((rows, length), bool)
    for row, position in np.ndindex(rows, length):
        (met,) = meets[row, :, position].any(axis=0).nonzero()
        if met.size:
            start[row, position] = met[0]
            end[row, position] = met[-1] + 1
            exact[row, position] = meets[row, :, position, met[0] : met[-1] + 1].all()
    return start, end, exact


def assert_is_narrowest(got, meets):
    start, end, exact = narrowest_ranges(meets)
    assert_array_equal(got.start, start)
    assert_array_equal(got.end, end)
    assert_array_equal(got.exact, exact)


def assert_is_sound(got, meets):
    """Nothing is met outside a range, and all is met inside an exact one."""
    in_range = inside(got, meets.shape[3])
    assert not (meets.any(axis=1) & ~in_range).any()
    assert meets.all(axis=1)[in_range & got.exact[..., None]].all()
    is_empty = got.end <= got.start
    assert not got.start[is_empty].any()
    assert not got.end[is_empty].any()
    assert got.exact[is_empty].all()


@pytest.mark.parametrize(("fields", "q_len"), EVERY_CASE)
def test_the_ranges_of_both_sides_are_sound(fields, q_len):
    mask, queries, keys = mask_and_ranges(fields, q_len)
    sees = allowed(mask, q_len, KEYS)
    assert_is_sound(queries, sees)
    assert_is_sound(keys, sees.mT)


@pytest.mark.parametrize(("fields", "q_len"), NARROWEST)
def test_a_query_s_range_runs_from_its_first_key_to_its_last(fields, q_len):
    mask, queries, _ = mask_and_ranges(fields, q_len)
    assert_is_narrowest(queries, allowed(mask, q_len, KEYS))


def test_a_key_s_range_runs_from_its_first_query_to_its_last():
    mask, _, keys = mask_and_ranges(*WITHOUT_HOLES)
    assert_is_narrowest(keys, allowed(mask, 5, KEYS).mT)


def test_the_keys_of_packed_documents_have_narrow_and_exact_ranges():
    mask = random_mask("causal segment_ids", 7, 7)
    mask.segment_ids.sort(axis=1)  # so that no id comes back
    keys = jax.jit(
        lambda mask: ranges.for_each_key(mask, ranges.for_each_query(mask, ROWS, 7, 7), 7)
    )(mask)
    assert_is_narrowest(keys, allowed(mask, 7, 7).mT)


@pytest.mark.parametrize(("fields", "q_len"), EVERY_CASE)
def test_the_two_sides_stand_for_every_field_but_the_ids_and_the_array(fields, q_len):
    mask, queries, keys = mask_and_ranges(fields, q_len)
    sees = (inside(queries, KEYS) & inside(keys, q_len).mT)[:, None]
    others = {"segment_ids", "kv_segment_ids", "dense"} & set(fields.split())
    sees = sees & allowed(random_mask(" ".join(others), q_len, KEYS), q_len, KEYS)
    assert_array_equal(sees, allowed(mask, q_len, KEYS))


@pytest.mark.parametrize("window", [(0, 0), (2, None), (None, 1), (3, 1)], ids=str)
def test_a_window_narrows_both_sides(window):
    mask = random_mask("q_offset kv_lengths", 5, KEYS, window=window)
    _, queries, keys = mask_and_ranges("q_offset kv_lengths", 5)
    sees = allowed(mask, 5, KEYS)
    assert_is_narrowest(ranges.key_ranges_in_window(queries, mask), sees)
    assert_is_narrowest(ranges.query_ranges_in_window(keys, mask), sees.mT)


def test_ranges_by_position_read_no_other_field():
    mask = random_mask("causal prefix q_offset kv_padding dense", 5, KEYS, window=(3, 1))
    by_position = random_mask("causal prefix q_offset", 5, KEYS, window=(3, 1))
    keys = ranges.for_each_key_by_position(mask, ROWS, 5, KEYS)
    assert_is_narrowest(keys, allowed(by_position, 5, KEYS).mT)


def test_clip_keeps_what_two_ranges_have_in_common():
    start, end, lowest, highest = np.int32(list(itertools.product(range(4), repeat=4))).T
    whole = Ranges(start, end, np.zeros(start.shape, bool))
    part = whole.clip(lowest, highest)
    common = inside(whole, 4) & inside(Ranges(lowest, highest, whole.exact), 4)
    assert_array_equal(inside(part, 4), common)
    assert_array_equal(part.live, common.any(axis=1))
    assert_array_equal(part.exact, ~common.any(axis=1))


def test_the_bits_start_with_the_lowest_and_leave_out_the_window():
    mask = random_mask("causal dense", 5, KEYS, window=(1, 0))
    bits = jax.jit(ranges.as_bits, static_argnums=(1, 2))(mask, 5, KEYS)
    wanted = allowed(random_mask("causal dense", 5, KEYS), 5, KEYS)
    assert_array_equal(bits, np.packbits(wanted, axis=-1, bitorder="little"))
