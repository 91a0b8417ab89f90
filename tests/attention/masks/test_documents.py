"""Reading ranges as documents, against a list of every way to lay documents out in a small row."""

import functools
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from praxis_cudnn_attn.attention.masks import documents
from praxis_cudnn_attn.attention.masks.ranges import Ranges

read = jax.jit(documents.from_ranges, static_argnums=1, static_argnames="causal")
every_kind = pytest.mark.parametrize(
    ("q_len", "kv_len", "causal"), [(4, 3, False), (4, 3, True), (3, 4, False), (3, 4, True)]
)


def runs(first, size):
    """Returns every range of positions that is not empty, from `first` up to `size`."""
    return [range(start, end) for start, end in itertools.combinations(range(first, size + 1), 2)]


def layouts(q_len, kv_len, causal, first_query=0, first_key=0):
    """Yields every list of documents. Each document is a range of queries and a range of keys."""
    yield []
    for queries, keys in itertools.product(runs(first_query, q_len), runs(first_key, kv_len)):
        if causal and len(keys) > len(queries):  # no query would see its last key
            continue
        for later in layouts(q_len, kv_len, causal, queries.stop, keys.stop):
            yield [(queries, keys), *later]


def keys_of_each_query(layout, q_len, causal):
    seen = [range(0)] * q_len
    for queries, keys in layout:
        for place, query in enumerate(queries):
            seen[query] = keys[: place + 1] if causal else keys
    return tuple(seen)


def as_ranges(rows):
    start = np.int32([[keys.start for keys in row] for row in rows])
    end = np.int32([[keys.stop for keys in row] for row in rows])
    return Ranges(start, end, np.ones(start.shape, bool))


@functools.cache
def every_row(q_len, kv_len, causal):
    """Reads every row of exact ranges. Returns the result, and each row's layout or None."""
    known = {
        keys_of_each_query(layout, q_len, causal): layout
        for layout in layouts(q_len, kv_len, causal)
    }
    rows = list(itertools.product([range(0), *runs(0, kv_len)], repeat=q_len))
    got = jax.device_get(read(as_ranges(rows), kv_len, causal=causal))
    return got, [known.get(row) for row in rows]


def pick_rows(got, rows):
    return jax.tree.map(lambda array: array[rows], got)


def assert_lists(spans, wanted, size):
    """`spans`, of one row of `size` positions, has these ranges and then only empty entries."""
    spare = [0] * (len(spans.start) - len(wanted))
    assert spans.start.tolist() == [run.start for run in wanted] + spare
    assert spans.length.tolist() == [len(run) for run in wanted] + spare
    owners = {position: place for place, run in enumerate(wanted) for position in run}
    assert spans.owner.tolist() == [owners.get(position, -1) for position in range(size)]


@every_kind
def test_a_row_is_exact_just_when_some_documents_give_its_ranges(q_len, kv_len, causal):
    got, wanted = every_row(q_len, kv_len, causal)
    assert_array_equal(got.exact[:, 0], [layout is not None for layout in wanted])


@every_kind
def test_an_exact_row_lists_its_documents(q_len, kv_len, causal):
    got, wanted = every_row(q_len, kv_len, causal)
    for row, layout in enumerate(wanted):
        if layout is None:
            continue
        listed = pick_rows(got, row)
        queries = [queries for queries, _ in layout]
        keys = [keys for _, keys in layout]
        assert_lists(listed.queries, queries, q_len)
        assert_lists(listed.keys, keys, kv_len)
        assert listed.count == len(layout)
        assert listed.on_diagonal == (queries == keys)
        is_gapless = sum(map(len, queries)) == q_len and sum(map(len, keys)) == kv_len
        assert listed.is_gapless == is_gapless


def test_a_range_with_holes_is_no_document():
    whole_rows = as_ranges([[range(3)] * 2] * 2)
    whole_rows.exact[1, 1] = False
    assert read(whole_rows, 3, causal=False).exact.tolist() == [[True], [False]]


@pytest.mark.parametrize("rows", [8, 9], ids=["written out", "reduced"])
def test_the_documents_of_earlier_rows_are_counted(rows):
    got, wanted = every_row(4, 3, False)
    exact_rows = [row for row, layout in enumerate(wanted) if layout is not None]
    chosen = np.random.default_rng(0).choice(exact_rows, rows)
    counts = [len(wanted[row]) for row in chosen]
    before, total = jax.jit(lambda batch: (batch.in_earlier_rows, batch.total))(
        pick_rows(got, chosen)
    )
    assert before.tolist() == [sum(counts[:row]) for row in range(rows)]
    assert total == sum(counts)


@every_kind
def test_whole_rows_are_recognised_only_if_every_row_is_one(q_len, kv_len, causal):
    def is_one_from_the_start(layout):
        if layout is None or len(layout) > 1:
            return False
        return all(queries.start == keys.start == 0 for queries, keys in layout)

    @jax.jit
    @jax.vmap
    def questions(batch):
        return batch.one_for_each_row(), batch.fill_their_rows(causal=causal)

    got, wanted = every_row(q_len, kv_len, causal)
    full = [(range(q_len), range(min(q_len, kv_len) if causal else kv_len))]
    # Each batch has a full row, and then the row in question.
    batches = np.array([[wanted.index(full), row] for row in range(len(wanted))])
    one_for_each_row, fill_their_rows = questions(pick_rows(got, batches))
    assert_array_equal(one_for_each_row, [is_one_from_the_start(layout) for layout in wanted])
    assert_array_equal(fill_their_rows, [layout == full for layout in wanted])
