"""`Mask`, and the ways to make one mask from others, against dense masks in NumPy."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from praxis_cudnn_attn import Mask
from praxis_cudnn_attn.attention import masks
from tests.support import plain
from tests.support.small_masks import ROWS, allowed, random_mask

QUERIES, KEYS = 5, 7
# Between them they have every array of a mask. One mask with all of them would hide nearly all.
HALVES = [
    "causal prefix q_offset kv_lengths dense",
    "segment_ids kv_segment_ids q_padding kv_padding",
]

to_dense = jax.jit(Mask.to_dense, static_argnums=(1, 2))


def cells(mask):
    return allowed(mask, QUERIES, KEYS)


def test_and_and_or_of_any_two_masks():
    random = np.random.default_rng(0)
    ids = random.integers(2, size=(2, 2, 9))
    flags = random.random((3, 2, 9)) < 0.3
    choices = [
        {"causal": True},
        {"causal": True, "prefix": flags[0], "segment_ids": ids[0]},
        {"causal": True, "prefix": flags[1], "q_offset": np.array([2, -1]), "window": (4, None)},
        {"window": (2, 1), "segment_ids": ids[0], "kv_segment_ids": ids[1], "q_padding": flags[2]},
        {
            "kv_padding": flags[0],
            "kv_lengths": np.array([7, 4]),
            "dense": random.random((1, 3, 9, 9)) < 0.8,
        },
        {
            "q_offset": np.array([3, 3]),
            "kv_lengths": np.array([5, 8]),
            "mask_mod": lambda b, h, q, kv: (q + kv) % 3 > 0,
        },
    ]

    def wanted(fields):
        sees = plain.allowed_by(Mask(**fields), 2, 9, 9)
        if "mask_mod" in fields:
            sees &= fields["mask_mod"](0, 0, np.arange(9)[:, None] + 3, np.arange(9))
        return np.broadcast_to(sees, (2, 3, 9, 9))

    dense = jax.jit(lambda mask: jnp.broadcast_to(mask.to_dense(9, 9), (2, 3, 9, 9)))
    for first, second in itertools.combinations(choices, 2):
        left, right = Mask(**first), Mask(**second)
        assert_array_equal(dense(left & right), wanted(first) & wanted(second))
        assert_array_equal(dense(right | left), wanted(first) | wanted(second))


def test_and_keeps_to_fields_that_every_backend_reads():
    ids = np.searchsorted([40, 41, 120], np.arange(150) + np.array([[0], [25]])).astype(np.int32)
    joined = Mask(causal=True) & Mask(window=(5, None)) & Mask(segment_ids=ids)
    assert (joined.causal, joined.window, joined.mask_mod) == (True, (5, None), None)


def test_to_dense_asks_for_the_sizes_that_a_function_needs():
    mask = Mask(mask_mod=lambda b, h, q, kv: kv < h)
    with pytest.raises(ValueError, match="Pass heads="):
        mask.to_dense(4, 4)
    assert mask.to_dense(4, 4, heads=3).sum(axis=(0, 2, 3)).tolist() == [0, 4, 8]


def test_and_and_or_refuse_a_field_that_they_do_not_know(monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class WithAStride(Mask):
        stride: int | None = None

    monkeypatch.setattr("praxis_cudnn_attn.attention.masks.mask.Mask", WithAStride)
    for join in (Mask.__and__, Mask.__or__):
        with pytest.raises(TypeError, match="its own stride"):
            join(WithAStride(stride=2), WithAStride())


def test_to_dense_gives_the_picture_in_the_docstring():
    mask = Mask(causal=True, window=(2, None), segment_ids=np.array([[1, 1, 1, 1, 2, 2]]))
    picture = ["x.....", "xx....", "xxx...", ".xxx..", "....x.", "....xx"]
    wanted = [[cell == "x" for cell in row] for row in picture]
    assert_array_equal(to_dense(mask, 6, 6)[0, 0], wanted)


@pytest.mark.parametrize("fields", HALVES)
def test_to_dense_applies_every_field(fields):
    mask = random_mask(fields, QUERIES, KEYS, window=(3, 2))
    assert_array_equal(to_dense(mask, QUERIES, KEYS), cells(mask))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("causal prefix", "causal prefix"),
        ("causal prefix kv_lengths", "causal"),
        ("causal", "causal q_offset"),
        ("causal q_offset", "causal q_offset prefix"),
        ("segment_ids kv_segment_ids", "segment_ids kv_segment_ids"),
        ("q_padding kv_padding kv_lengths dense", "q_padding kv_padding kv_lengths dense"),
    ],
)
def test_and_and_or_of_masks_that_set_the_same_fields(first, second):
    first = random_mask(first, QUERIES, KEYS, seed=1, window=(3, 1))
    second = random_mask(second, QUERIES, KEYS, seed=2, window=(2, 4))
    assert_array_equal(to_dense(first & second, QUERIES, KEYS), cells(first) & cells(second))
    assert_array_equal(to_dense(first | second, QUERIES, KEYS), cells(first) | cells(second))


def test_or_stays_causal_only_if_both_sides_are():
    causal = Mask(causal=True)
    assert (causal | Mask(causal=True, window=(1, 0))).causal
    assert not (causal | Mask(window=(1, 1))).causal


@pytest.mark.parametrize("fields", HALVES)
def test_a_tile_is_a_rectangle_of_the_mask(fields):
    mask = random_mask(fields, QUERIES, KEYS, window=(3, 2))
    cut = jax.jit(lambda mask, query, key: masks.tile(mask, query, 2, key, 3))
    for query, key in np.ndindex(QUERIES - 1, KEYS - 2):
        wanted = cells(mask)[:, :, query : query + 2, key : key + 3]
        assert_array_equal(allowed(cut(mask, query, key), 2, 3), wanted)


def test_a_tile_cuts_shared_ids_apart():
    mask = random_mask("segment_ids", KEYS, KEYS)
    tile = masks.tile(mask, 1, 2, 4, 3)
    assert_array_equal(allowed(tile, 2, 3), allowed(mask, KEYS, KEYS)[:, :, 1:3, 4:7])


@pytest.mark.parametrize("fields", ["causal", "causal q_offset"])
def test_a_shifted_mask_is_that_of_later_queries(fields):
    mask = random_mask(fields, QUERIES, KEYS, window=(3, None))
    assert_array_equal(
        cells(masks.shift_queries(mask, 2)), allowed(mask, QUERIES + 2, KEYS)[:, :, 2:]
    )


@pytest.mark.parametrize(
    ("fields", "q_len"), [*((f, QUERIES) for f in HALVES), ("segment_ids", KEYS)]
)
def test_an_extended_mask_hides_the_new_keys_and_keeps_the_rest(fields, q_len):
    mask = random_mask(fields, q_len, KEYS)
    longer = jax.jit(lambda mask: masks.pad_to_lengths(mask, (q_len, KEYS), (8, 9)))(mask)
    sees = allowed(longer, 8, 9)
    assert_array_equal(sees[:, :, :q_len, :KEYS], allowed(mask, q_len, KEYS))
    assert not sees[..., KEYS:].any()


@pytest.mark.parametrize("is_set", [False, True], ids=["a new field", "a field that is set"])
@pytest.mark.parametrize(
    ("edit", "field"),
    [
        (masks.hide_keys, "kv_padding"),
        (masks.hide_queries, "q_padding"),
        (masks.limit_to_lengths, "kv_lengths"),
        (masks.limit_to_array, "dense"),
    ],
    ids=["keys", "queries", "lengths", "array"],
)
def test_an_edit_hides_more_and_reveals_nothing(edit, field, is_set):
    mask = random_mask(f"causal {field}" if is_set else "causal", QUERIES, KEYS)
    other = random_mask(field, QUERIES, KEYS, seed=1)
    assert_array_equal(cells(edit(mask, getattr(other, field))), cells(mask) & cells(other))


def test_within_takes_the_narrower_of_each_side():
    windows = [None, *itertools.product([None, 0, 2], repeat=2)]
    for first, second in itertools.product(windows, repeat=2):
        wanted = cells(Mask(window=first)) & cells(Mask(window=second))
        assert_array_equal(cells(masks.limit_to_window(Mask(window=first), second)), wanted)


@pytest.mark.parametrize("fields", ["kv_lengths", "kv_lengths kv_padding"])
def test_lengths_become_padding(fields):
    mask = random_mask(fields, QUERIES, KEYS)
    padded = masks.lengths_as_padding(mask, KEYS)
    assert padded.kv_lengths is None
    assert_array_equal(cells(padded), cells(mask))


def test_the_halves_of_a_split_prefix_share_out_the_keys():
    mask = random_mask("causal prefix q_offset kv_padding", QUERIES, KEYS, window=(3, 2))
    of_the_prefix, of_the_rest = masks.split_prefix(mask)
    assert of_the_prefix.prefix is None
    assert of_the_rest.prefix is None
    in_prefix = mask.prefix[:, None, None]
    assert_array_equal(cells(of_the_prefix), cells(mask) & in_prefix)
    assert_array_equal(cells(of_the_rest), cells(mask) & ~in_prefix)


@pytest.mark.parametrize("ids", ["", "segment_ids kv_segment_ids"], ids=["no ids", "ids"])
def test_labels_are_equal_just_where_ids_and_padding_allow(ids):
    mask = random_mask(f"{ids} q_padding kv_padding kv_lengths", QUERIES, KEYS)
    queries, keys = jax.device_get(masks.labels(mask, ROWS, QUERIES, KEYS))
    assert_array_equal(queries[:, None, :, None] == keys[:, None, None], cells(mask))


def test_sees_itself_holds_just_for_the_fields_that_never_hide_the_diagonal():
    for field in " ".join(HALVES).split():
        mask = random_mask(f"causal segment_ids {field}", KEYS, KEYS, window=(0, 0))
        diagonal = allowed(mask, KEYS, KEYS).diagonal(axis1=2, axis2=3)
        assert masks.sees_itself(mask, KEYS, KEYS) == diagonal.all(), field
    assert not masks.sees_itself(Mask(causal=True), QUERIES, KEYS)


def test_fractional_ids_stay_apart_as_int32():
    whole = random_mask("segment_ids kv_segment_ids", QUERIES, KEYS)
    mask = jax.jit(masks.with_int32_ids)(jax.tree.map(lambda ids: np.float32(ids / 8), whole))
    assert mask.segment_ids.dtype == mask.kv_segment_ids.dtype == np.int32
    assert_array_equal(cells(mask), cells(whole))
