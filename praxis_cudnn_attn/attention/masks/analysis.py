"""Finds in a mask's data the shapes that kernels have native forms for.

This runs on the device, since the data is not known when tracing. Each finding comes with a
scalar that says whether it describes the mask exactly; a kernel branches on that.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.masks.mask import Mask

# Padded keys take this id, and sort after any real key that has it too.
_LAST_ID = jnp.iinfo(jnp.int32).max


class KeyRanges(NamedTuple):
    """Each query sees no key outside `[start, end)`; if `exact`, it sees all those inside."""

    start: Array  # [B,T]
    end: Array  # [B,T]
    exact: Array

    @property
    def live(self) -> Array:
        return self.end > self.start


class Spans(NamedTuple):
    """One run of positions for each document of the batch, in order. Spare entries are empty."""

    row: Array  # [D]
    start: Array  # [D]
    length: Array  # [D]

    def owners(self, batch: int, size: int) -> Array:
        """`[B,size]`: the number of the document that holds each position, or -1."""
        number = jnp.arange(self.row.size, dtype=jnp.int32)
        # The empty entries go to distinct places outside the array, where they are dropped.
        first = jnp.where(self.length > 0, self.row * size + self.start, batch * size + number)
        marks = jnp.full(batch * size, -1, jnp.int32)
        marks = marks.at[first].set(number, mode="drop", unique_indices=True)
        latest = lax.cummax(marks.reshape(batch, size), axis=1)
        return jnp.where(jnp.arange(size) < (self.start + self.length)[latest], latest, -1)


class Documents(NamedTuple):
    """Runs of queries, each of which attends to a run of keys of its own.

    The list has room for B·T documents, one for each query, so no batch can overflow it.
    """

    queries: Spans
    keys: Spans
    exact: Array

    @property
    def total(self) -> Array:
        return jnp.sum(self.queries.length > 0, dtype=jnp.int32)

    @property
    def on_diagonal(self) -> Array:
        """Whether each document's queries and keys are the same positions."""
        q, kv = self.queries, self.keys
        return jnp.all((q.length == 0) | ((q.start == kv.start) & (q.length == kv.length)))


class RowLengths(NamedTuple):
    """If `exact`, each row is one document that starts at position 0."""

    queries: Array  # [B]
    keys: Array  # [B]
    exact: Array


def key_ranges(mask: Mask, batch: int, q_len: int, kv_len: int) -> KeyRanges:
    if mask.dense is not None:
        allowed = mask.to_dense(q_len, kv_len)
        start, end, exact = _hull(allowed.any(axis=1))
        ranges = KeyRanges(start, end, exact & (allowed.shape[1] == 1))
    elif mask.prefix is not None:
        parts = masks.split_prefix(mask)[0], dataclasses.replace(mask, prefix=None)
        ranges = _union(*(key_ranges(part, batch, q_len, kv_len) for part in parts))
    else:
        ranges = clipped(_segment_ranges(mask, kv_len), mask, q_len)
    start, end = (
        jnp.broadcast_to(jnp.where(ranges.live, edge, 0), (batch, q_len)).astype(jnp.int32)
        for edge in (ranges.start, ranges.end)
    )
    return KeyRanges(start, end, ranges.exact)


def _hull(allowed: Array) -> KeyRanges:
    """The range that holds the True entries of the last axis."""
    size = allowed.shape[-1]
    index = jnp.arange(size, dtype=jnp.int32)
    start = jnp.min(jnp.where(allowed, index, size), axis=-1)
    end = jnp.max(jnp.where(allowed, index + 1, 0), axis=-1)
    count = jnp.sum(allowed, axis=-1, dtype=jnp.int32)
    return KeyRanges(start, end, jnp.all((count == 0) | (count == end - start)))


def _segment_ranges(mask: Mask, kv_len: int) -> KeyRanges:
    """For each query, the range of the unpadded keys that share its id."""
    padding = jnp.zeros((1, kv_len), bool) if mask.kv_padding is None else mask.kv_padding
    if mask.segment_ids is None:
        return _hull(~padding[:, None, :])
    if mask.kv_segment_ids is None and mask.kv_padding is None:
        return _runs(mask.segment_ids)
    q_ids, ids = mask.segment_ids, jnp.where(padding, _LAST_ID, masks.key_ids(mask))
    padding, index = (
        jnp.broadcast_to(padding, ids.shape),
        lax.broadcasted_iota("int32", ids.shape, 1),
    )
    ids, _, order = lax.sort((ids, padding, index), num_keys=2)
    unpadded = jnp.sum(~padding, axis=1, keepdims=True, dtype=jnp.int32)

    def place(side: str) -> Array:
        search = functools.partial(jnp.searchsorted, side=side)
        return jnp.minimum(jax.vmap(search)(ids, q_ids), unpadded)

    first, stop = place("left"), place("right")
    start = jnp.take_along_axis(order, first, axis=1, mode="clip")
    end = jnp.take_along_axis(order, jnp.maximum(stop - 1, 0), axis=1, mode="clip") + 1
    end = jnp.where(stop > first, end, start)
    return KeyRanges(start, end, jnp.all(end - start == stop - first))


def _runs(ids: Array) -> KeyRanges:
    """Self attention needs no search: a query's keys are its run of equal ids, if no id recurs."""
    size = ids.shape[1]
    index = jnp.arange(size, dtype=jnp.int32)
    changes = ids[:, 1:] != ids[:, :-1]
    start = lax.cummax(jnp.where(jnp.pad(changes, ((0, 0), (1, 0))), index, 0), axis=1)
    end = lax.cummin(
        jnp.where(jnp.pad(changes, ((0, 0), (0, 1))), index + 1, size), axis=1, reverse=True
    )
    ordered = jnp.sort(ids, stable=False)
    exact = jnp.sum(changes) == jnp.sum(ordered[:, 1:] != ordered[:, :-1])
    return KeyRanges(jnp.where(exact, start, 0), jnp.where(exact, end, size), exact)


def clipped(ranges: KeyRanges, mask: Mask, q_len: int) -> KeyRanges:
    """Applies the limits that depend on the query alone."""
    start, end, exact = ranges
    position = masks.positions(mask, q_len)
    left, right = mask.window or (None, None)
    if left is not None:
        start = jnp.maximum(start, position - left)
    if mask.causal or right is not None:
        end = jnp.minimum(end, position + 1 + (0 if mask.causal or right is None else right))
    if mask.q_padding is not None:
        end = jnp.where(mask.q_padding, 0, end)
    return KeyRanges(start, end, exact)


def _union(a: KeyRanges, b: KeyRanges) -> KeyRanges:
    both = a.live & b.live
    start = jnp.where(both, jnp.minimum(a.start, b.start), jnp.maximum(a.start, b.start))
    touch = jnp.maximum(a.start, b.start) <= jnp.minimum(a.end, b.end)
    return KeyRanges(start, jnp.maximum(a.end, b.end), a.exact & b.exact & jnp.all(touch | ~both))


def documents(ranges: KeyRanges, *, causal: bool) -> Documents:
    """Reads key ranges as a list of documents, all causal or all bidirectional."""
    start, end, exact = ranges
    live, size, q_len = ranges.live, start.size, start.shape[1]
    index = jnp.arange(q_len, dtype=jnp.int32)

    def repeats(values: Array) -> Array:
        return (values == jnp.roll(values, 1, axis=1)) & (index > 0)

    continues = live & repeats(live) & repeats(start) & (causal | repeats(end))
    opens = live & ~continues
    # For each query, the bounds of its document.
    q_start = lax.cummax(jnp.where(continues, 0, index), axis=1)
    is_last = ~jnp.roll(continues, -1, axis=1)
    q_end = lax.cummin(jnp.where(is_last, index + 1, q_len), axis=1, reverse=True)
    kv_end = jnp.take_along_axis(end, q_end - 1, axis=1, mode="clip")
    if causal:
        exact &= jnp.all(~live | (end == jnp.minimum(start + index - q_start + 1, kv_end)))

    token = jnp.arange(size, dtype=jnp.int32)
    number = jnp.where(opens.ravel(), jnp.cumsum(opens.ravel(), dtype=jnp.int32) - 1, size + token)
    first = jnp.full(size, size, jnp.int32).at[number].set(token, mode="drop", unique_indices=True)
    used, row = first < size, first // q_len

    def listed(starts: Array, ends: Array) -> Spans:
        starts, ends = (edge.ravel().at[first].get(mode="clip") for edge in (starts, ends))
        return Spans(row, jnp.where(used, starts, 0), jnp.where(used, ends - starts, 0))

    keys = listed(start, kv_end)
    overlaps = used[1:] & (row[1:] == row[:-1]) & (keys.start[1:] < (keys.start + keys.length)[:-1])
    return Documents(listed(q_start, q_end), keys, exact & ~jnp.any(overlaps))


def right_padded(mask: Mask, batch: int, q_len: int, kv_len: int) -> RowLengths:
    """Reads a mask without `dense` as one document a row, from position 0. Far cheaper."""
    exact = jnp.array(True)
    if mask.segment_ids is not None:
        first = mask.segment_ids[:, :1]
        exact = jnp.all(mask.segment_ids == first) & jnp.all(masks.key_ids(mask) == first)
    lengths = []
    for padding, size in ((mask.q_padding, q_len), (mask.kv_padding, kv_len)):
        length = jnp.full(batch, size, jnp.int32)
        if padding is not None:
            length = jnp.sum(~padding, axis=1, dtype=jnp.int32)
            exact &= jnp.all(padding == (jnp.arange(size) >= length[:, None]))
        lengths.append(length)
    return RowLengths(lengths[0], lengths[1], exact)
