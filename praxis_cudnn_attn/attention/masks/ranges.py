"""The range of keys that each query sees, and of queries that see each key.

All of it runs on the device, since the data is not known when tracing, and none of it loops.
Scatters take a maximum where they could assign, since XLA's determinism flags turn a scatter that
assigns into a loop.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32, UInt8

from praxis_cudnn_attn.attention.masks.mask import (
    Mask,
    key_ids,
    key_padding,
    parts,
    positions,
    split_prefix,
    window_sides,
)

# The parts of a mask that leave each position one unbroken range, whatever their data.
WITHOUT_HOLES = frozenset({"causal", "window", "q_offset", "kv_lengths"})
# Up to this many queries, comparing each one's id with every key's is less work than sorting.
FEW_QUERIES = 16


class Ranges(NamedTuple):
    """A position meets none outside `[start, end)`. If it is `exact`, it meets all inside.

    A position that meets nothing has the exact range `[0, 0)`. The positions are usually
    `[B,L]`, but may be one row, or cut into tiles.
    """

    start: Int32[Array, "*positions"]
    end: Int32[Array, "*positions"]
    exact: Bool[Array, "*positions"]

    @property
    def live(self) -> Bool[Array, "*positions"]:
        return self.end > self.start

    def between(self, start: Array | int | None, end: Array | int | None) -> "Ranges":
        """The part of each range that lies between these limits. None is no limit."""
        start = self.start if start is None else jnp.maximum(self.start, start)
        end = self.end if end is None else jnp.minimum(self.end, end)
        live = end > start
        return Ranges(jnp.where(live, start, 0), jnp.where(live, end, 0), self.exact | ~live)

    def without(self, padding: Bool[Array, "*positions"] | None) -> "Ranges":
        return self if padding is None else self.between(None, self.end * (~padding).astype("i4"))


def of_queries(mask: Mask, batch: int, q_len: int, kv_len: int) -> Ranges:
    """Each query's keys, if the mask had no window."""
    mask = dataclasses.replace(mask, window=None)
    if mask.dense is not None or (mask.segment_ids is not None and q_len <= FEW_QUERIES):
        bits = as_bits(mask, q_len, kv_len)
        found = _hull(jnp.bitwise_or.reduce(bits, axis=1), jnp.bitwise_and.reduce(bits, axis=1))
    elif mask.prefix is not None:
        halves = split_prefix(mask)[0], dataclasses.replace(mask, prefix=None)
        found = _union(*(of_queries(half, batch, q_len, kv_len) for half in halves))
    elif mask.segment_ids is not None:
        found = _with_the_same_id(mask)
    elif mask.kv_padding is not None:
        bits = jnp.packbits(~mask.kv_padding[:, None], axis=-1, bitorder="little")
        found = _hull(bits, bits)
    else:
        found = _everything((batch, q_len), kv_len)
    found = Ranges(*(jnp.broadcast_to(part, (batch, q_len)) for part in found))
    is_causal = mask.causal and mask.prefix is None
    after_last = positions(mask, q_len) + 1 if is_causal else None
    if mask.kv_lengths is not None:
        found = found.between(None, mask.kv_lengths[:, None])
    return found.between(None, after_last).without(mask.q_padding)


def as_bits(mask: Mask, q_len: int, kv_len: int) -> UInt8[Array, "#B #N T key_bytes"]:
    """The mask without its window, eight keys to a byte and the first in the lowest bit.

    All else is read from this, so the compiler need never store a byte for each key.
    """
    allowed = dataclasses.replace(mask, window=None).to_dense(q_len, kv_len)
    return jnp.packbits(allowed, axis=-1, bitorder="little")


def of_keys(mask: Mask, queries: Ranges, kv_len: int) -> Ranges:
    """Each key's queries, if the mask had no window. `queries` is from `of_queries`.

    Query t sees key s just when each is in the other's range, their ids are equal, and
    `mask.dense` allows it. So the two sides' ranges stand for every other part of a mask.
    """
    batch, q_len = queries.start.shape
    if parts(mask) <= WITHOUT_HOLES:
        found = _everything((batch, kv_len), q_len)
    else:
        found = jax.vmap(lambda row: _transposed(row, kv_len))(queries)
    return _causal_keys(found, mask).without(key_padding(mask, kv_len))


def _causal_keys(keys: Ranges, mask: Mask) -> Ranges:
    if not mask.causal:
        return keys
    first = _diagonal_query(mask, keys.start.shape[1])
    return keys.between(first if mask.prefix is None else jnp.where(mask.prefix, 0, first), None)


def by_position(mask: Mask, batch: int, q_len: int, kv_len: int) -> Ranges:
    """Each key's queries, if the mask had only causality, a prefix, a window and an offset."""
    return keys_in_window(_causal_keys(_everything((batch, kv_len), q_len), mask), mask)


def queries_in_window(queries: Ranges, mask: Mask) -> Ranges:
    return _around(queries, positions(mask, queries.start.shape[1]), *window_sides(mask))


def keys_in_window(keys: Ranges, mask: Mask) -> Ranges:
    left, right = window_sides(mask)
    return _around(keys, _diagonal_query(mask, keys.start.shape[1]), right, left)


def _around(ranges: Ranges, centre: Array, before: int | None, after: int | None) -> Ranges:
    if before is None and after is None:
        return ranges
    return ranges.between(
        None if before is None else centre - before, None if after is None else centre + after + 1
    )


def _diagonal_query(mask: Mask, kv_len: int) -> Int32[Array, "#B S"]:
    """For each key, the index of the query that has the same position."""
    index = jnp.arange(kv_len, dtype=jnp.int32)[None]
    return index if mask.q_offset is None else index - mask.q_offset[:, None]


def _everything(shape: tuple[int, int], size: int) -> Ranges:
    return Ranges(
        jnp.zeros(shape, jnp.int32), jnp.full(shape, size, jnp.int32), jnp.ones(shape, bool)
    )


def _hull(
    by_any_head: UInt8[Array, "B T key_bytes"], by_every_head: UInt8[Array, "B T key_bytes"]
) -> Ranges:
    bits, place = (
        by_any_head.astype(jnp.int32),
        8 * lax.broadcasted_iota(jnp.int32, by_any_head.shape, 2),
    )
    lowest, after_highest = 31 - lax.clz(bits & -bits), 32 - lax.clz(bits)
    start = jnp.min(jnp.where(bits > 0, place + lowest, 8 * bits.shape[2]), axis=-1)
    end = jnp.max(jnp.where(bits > 0, place + after_highest, 0), axis=-1)
    count = jnp.sum(lax.population_count(by_every_head), axis=-1, dtype=jnp.int32)
    return Ranges(start, end, count == end - start)


def _with_the_same_id(mask: Mask) -> Ranges:
    """Sorts the keys and queries together by id, so that each query follows its own keys."""
    assert mask.segment_ids is not None
    kv_len = key_ids(mask).shape[1]
    ids = jnp.concatenate([key_ids(mask), mask.segment_ids], axis=1)
    index = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    size = ids.shape[1]
    # Within an id, the order is: keys, queries, and last the padded keys.
    rank = index
    if mask.kv_padding is not None:
        rank = jnp.where(jnp.pad(mask.kv_padding, ((0, 0), (0, size - kv_len))), size, index)
    ids, rank = lax.sort((ids, rank), num_keys=2, is_stable=False)
    first = lax.cummax(jnp.where(ids != jnp.roll(ids, 1, axis=1), index, 0), axis=1)
    last = lax.cummax(jnp.where(rank < kv_len, index, -1), axis=1)
    start, final = (jnp.take_along_axis(rank, at, axis=1, mode="clip") for at in (first, last))
    found = Ranges(start, jnp.where(last >= first, final + 1, 0), final - start == last - first)

    @jax.vmap
    def in_query_order(values: Array, query: Array) -> Array:
        blank = jnp.zeros_like(values, shape=size - kv_len)
        return blank.at[query].max(values, mode="drop", wrap_negative_indices=False)

    return Ranges(*(in_query_order(part, rank - kv_len) for part in found))


def _union(a: Ranges, b: Ranges) -> Ranges:
    both = a.live & b.live
    start = jnp.where(both, jnp.minimum(a.start, b.start), jnp.maximum(a.start, b.start))
    touch = jnp.maximum(a.start, b.start) <= jnp.minimum(a.end, b.end)
    return Ranges(start, jnp.maximum(a.end, b.end), a.exact & b.exact & (touch | ~both))


def _transposed(queries: Ranges, kv_len: int) -> Ranges:
    """For one row. A key's first query ends after it, and its last query starts before it."""
    start, end, exact = queries
    index = jnp.arange(start.size, dtype=jnp.int32)
    # A query that sees nothing goes to a place beyond the keys, where it is dropped.
    first_key, last_key = (jnp.where(queries.live, key, kv_len) for key in (start, end - 1))
    zeros = jnp.zeros_like(start, shape=kv_len)
    first = lax.cummin((zeros + start.size).at[last_key].min(index, mode="drop"), reverse=True)
    after_last = lax.cummax(zeros.at[first_key].max(index + 1, mode="drop"))
    certain = exact.astype(jnp.int32)
    changes = zeros.at[start].add(certain, mode="drop").at[end].subtract(certain, mode="drop")
    return Ranges(first, after_last, jnp.cumsum(changes, dtype=jnp.int32) == after_last - first)
