"""Reads each query's range of keys as a list of documents, the form that cuDNN and Splash take."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from praxis_cudnn_attn.attention.masks.ranges import Ranges

# Up to this many rows, a reduction over the batch is written out row by row. See `over_rows`.
_FEW_ROWS = 8


class Spans(NamedTuple):
    """The queries, or the keys, of each row's documents.

    A row's list has room for T documents, so it cannot overflow. Spare entries have length 0.

    Attributes:
      start: Each document's first position.
      length: Each document's number of positions.
      owner: For each position, the index of its document in the list, or -1 if it is in none.
    """

    start: Int32[Array, "*B T"]
    length: Int32[Array, "*B T"]
    owner: Int32[Array, "*B L"]


class Documents(NamedTuple):
    """A list of each row's documents: runs of queries, each of which sees a run of keys of its own.

    Attributes:
      queries: The documents' queries, in order.
      keys: The documents' keys.
      count: The number of documents in each row.
      exact: Whether the row's list describes its mask exactly. If not, no kernel may rely on it.
      on_diagonal: Whether each of the row's documents has its queries and its keys at the same
        positions.
      is_gapless: Whether every query and every key of the row is in a document.
    """

    queries: Spans
    keys: Spans
    count: Int32[Array, "*B 1"]  # type: ignore[assignment]
    exact: Bool[Array, "*B 1"]
    on_diagonal: Bool[Array, "*B 1"]
    is_gapless: Bool[Array, "*B 1"]

    @property
    def total(self) -> Int32[Array, ""]:
        """The number of documents in the whole batch."""
        return over_rows(jnp.add, self.count)[0]

    @property
    def in_earlier_rows(self) -> Int32[Array, " B"]:
        """For each row, the number of documents in the rows before it."""
        counts = self.count[:, 0]
        rows = self.count.shape[0]
        if rows > _FEW_ROWS:
            return jnp.cumsum(counts, dtype=jnp.int32) - counts
        # Column j holds the counts of the rows before row j.
        earlier_counts = jnp.triu(jnp.broadcast_to(self.count, (rows, rows)), 1)
        return over_rows(jnp.add, earlier_counts)

    def one_for_each_row(self) -> Bool[Array, ""]:
        """Whether each row is exactly one document that starts at position 0, or is empty."""
        from_zero = (self.queries.start[:, :1] == 0) & (self.keys.start[:, :1] == 0)
        return in_all_rows(self.exact & (self.count <= 1) & from_zero)

    def fill_their_rows(self, *, causal: bool) -> Bool[Array, ""]:
        """Whether each row is one document with no padding."""
        q_len, kv_len = self.queries.owner.shape[1], self.keys.owner.shape[1]
        visible_keys = min(q_len, kv_len) if causal else kv_len
        has_all_queries = self.queries.length[:, :1] == q_len
        has_all_keys = self.keys.length[:, :1] == visible_keys
        is_full = has_all_queries & has_all_keys
        return self.one_for_each_row() & in_all_rows(is_full)


def over_rows(ufunc: Any, by_row: Array) -> Array:
    """Reduces the batch axis with a ufunc, such as `jnp.add`.

    Every layer repeats these reductions, since only it knows its device's rows. XLA launches a
    kernel for each true reduction. So a few rows are combined one by one instead, which XLA fuses
    with the operations around them.
    """
    if len(by_row) > _FEW_ROWS:
        return ufunc.reduce(by_row, axis=0).astype(by_row.dtype)
    return functools.reduce(ufunc, (by_row[row] for row in range(len(by_row))))


def in_all_rows(holds: Bool[Array, "B 1"]) -> Bool[Array, ""]:
    """Whether a condition holds in every row."""
    return over_rows(jnp.logical_and, holds)[0]


def from_ranges(ranges: Ranges, kv_len: int, *, causal: bool) -> Documents:
    """Reads each query's range of keys as documents, which are all causal or all bidirectional.

    Any ranges give a list. Its `exact` says in which rows the list is the same mask.
    """
    return jax.vmap(functools.partial(_read_row, kv_len=kv_len, causal=causal))(ranges)


def _read_row(ranges: Ranges, kv_len: int, causal: bool) -> Documents:
    """Does the work of `from_ranges` for one row."""
    start, end, exact = ranges
    live = ranges.live
    q_len = start.size
    index = jnp.arange(q_len, dtype=jnp.int32)

    def equals_previous(values: Array) -> Array:
        return (values == jnp.roll(values, 1)) & (index > 0)

    # A query continues the previous one's document if their keys start at the same place. In a
    # bidirectional document they must also end at the same place.
    continues = (
        live & equals_previous(live) & equals_previous(start) & (causal | equals_previous(end))
    )
    is_first = live & ~continues
    is_last = live & ~jnp.roll(continues, -1)
    document = jnp.cumsum(is_first, dtype=jnp.int32) - 1  # each live query's index in the list

    def by_document(values: Array, is_chosen: Array) -> Array:
        """Lists the value of each document's chosen query. The others go out of bounds."""
        zeros = jnp.zeros_like(start)
        return zeros.at[jnp.where(is_chosen, document, q_len)].max(values, mode="drop")

    q_start = by_document(index, is_first)
    kv_start = by_document(start, is_first)
    q_end = by_document(index + 1, is_last)
    kv_end = by_document(end, is_last)
    is_used = q_end > 0

    if causal:  # a document's query number i must see its first i + 1 keys, or all of them
        causal_end = jnp.minimum(start + index - q_start[document] + 1, kv_end[document])
        exact &= ~live | (end == causal_end)
    overlaps = is_used[1:] & (kv_start[1:] < kv_end[:-1])

    # A key belongs to the last document that starts at or before it, unless that has ended.
    marks = jnp.full_like(start, -1, shape=kv_len)
    marks = marks.at[jnp.where(is_used, kv_start, kv_len)].max(index, mode="drop")
    last_started = lax.cummax(marks)
    is_inside = jnp.arange(kv_len, dtype=jnp.int32) < kv_end[last_started]
    key_owner = jnp.where(is_inside, last_started, -1)

    return Documents(
        queries=Spans(q_start, q_end - q_start, owner=jnp.where(live, document, -1)),
        keys=Spans(kv_start, kv_end - kv_start, owner=key_owner),
        count=document[-1:] + 1,
        exact=(jnp.all(exact) & ~jnp.any(overlaps))[None],
        on_diagonal=jnp.all((q_start == kv_start) & (q_end == kv_end), keepdims=True),
        is_gapless=(jnp.all(live) & jnp.all(key_owner >= 0))[None],
    )
