"""Reads key ranges as a list of documents, which is the form that cuDNN and Splash take."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from praxis_cudnn_attn.attention.masks.ranges import Ranges

_FEW_ROWS = 8


class Spans(NamedTuple):
    """The queries, or the keys, of each row's documents.

    A row's list has room for T documents, so none can overflow it. Spare entries are empty.
    """

    start: Int32[Array, "*B T"]
    length: Int32[Array, "*B T"]
    owner: Int32[Array, "*B L"]  # for each position, its document's place in the list, or -1


class Documents(NamedTuple):
    """Runs of queries, in order, each of which attends to a run of keys of its own."""

    queries: Spans
    keys: Spans
    count: Int32[Array, "*B 1"]  # type: ignore[assignment]
    exact: Bool[Array, "*B 1"]  # whether the list says all that the ranges do
    on_diagonal: Bool[Array, "*B 1"]  # whether each one's queries and keys are the same positions
    is_gapless: Bool[Array, "*B 1"]  # whether every query and every key is in one

    @property
    def total(self) -> Int32[Array, ""]:
        return over_rows(jnp.add, self.count)[0]

    @property
    def before(self) -> Int32[Array, " B"]:
        """How many documents the earlier rows hold."""
        counts, rows = self.count[:, 0], self.count.shape[0]
        if rows > _FEW_ROWS:
            return jnp.cumsum(counts, dtype=jnp.int32) - counts
        return over_rows(jnp.add, jnp.triu(jnp.broadcast_to(self.count, (rows, rows)), 1))

    def one_for_each_row(self) -> Bool[Array, ""]:
        """Whether each row is at most one document, which starts at position 0."""
        from_zero = (self.queries.start[:, :1] == 0) & (self.keys.start[:, :1] == 0)
        return in_all_rows(self.exact & (self.count <= 1) & from_zero)

    def fill_their_rows(self, *, causal: bool) -> Bool[Array, ""]:
        """Whether each row is one document with no padding."""
        q_len, kv_len = self.queries.owner.shape[1], self.keys.owner.shape[1]
        seen = min(q_len, kv_len) if causal else kv_len
        full = (self.queries.length[:, :1] == q_len) & (self.keys.length[:, :1] == seen)
        return self.one_for_each_row() & in_all_rows(full)


def over_rows(join: Any, by_row: Array) -> Array:
    """Reduces the batch axis with a ufunc.

    Each layer asks these questions anew, since only it knows its device's rows. XLA gives each
    reduction a launch of its own, but fuses a few rows that are written out with all around them.
    """
    if len(by_row) > _FEW_ROWS:
        return join.reduce(by_row, axis=0).astype(by_row.dtype)
    return functools.reduce(join, (by_row[row] for row in range(len(by_row))))


def in_all_rows(holds: Bool[Array, "B 1"]) -> Bool[Array, ""]:
    return over_rows(jnp.logical_and, holds)[0]


def read(ranges: Ranges, kv_len: int, *, causal: bool) -> Documents:
    """The documents are all causal, or all bidirectional."""
    return jax.vmap(functools.partial(_read_row, kv_len=kv_len, causal=causal))(ranges)


def _read_row(ranges: Ranges, kv_len: int, causal: bool) -> Documents:
    start, end, exact = ranges
    live, q_len = ranges.live, start.size
    index = jnp.arange(q_len, dtype=jnp.int32)

    def repeats(values: Array) -> Array:
        return (values == jnp.roll(values, 1)) & (index > 0)

    continues = live & repeats(live) & repeats(start) & (causal | repeats(end))
    opens, closes = live & ~continues, live & ~jnp.roll(continues, -1)
    number = jnp.cumsum(opens, dtype=jnp.int32) - 1

    def listed(values: Array, where: Array) -> Array:
        return jnp.zeros_like(start).at[jnp.where(where, number, q_len)].max(values, mode="drop")

    q_start, kv_start = listed(index, opens), listed(start, opens)
    q_end, kv_end = listed(index + 1, closes), listed(end, closes)
    used = q_end > 0
    if causal:
        triangle = jnp.minimum(start + index - q_start[number] + 1, kv_end[number])
        exact &= ~live | (end == triangle)
    overlaps = used[1:] & (kv_start[1:] < kv_end[:-1])

    marks = jnp.full_like(start, -1, shape=kv_len)
    latest = lax.cummax(marks.at[jnp.where(used, kv_start, kv_len)].max(index, mode="drop"))
    key_owner = jnp.where(jnp.arange(kv_len, dtype=jnp.int32) < kv_end[latest], latest, -1)
    return Documents(
        Spans(q_start, q_end - q_start, jnp.where(live, number, -1)),
        Spans(kv_start, kv_end - kv_start, key_owner),
        count=number[-1:] + 1,
        exact=(jnp.all(exact) & ~jnp.any(overlaps))[None],
        on_diagonal=jnp.all((q_start == kv_start) & (q_end == kv_end), keepdims=True),
        is_gapless=(jnp.all(live) & jnp.all(key_owner >= 0))[None],
    )
