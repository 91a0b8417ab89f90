"""Finds the range of keys that each query sees, and of queries that see each key.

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
_FEW_QUERIES = 16


class Ranges(NamedTuple):
    """For each query the range of keys that it sees, or for each key the queries that see it.

    The arrays are usually `[B,L]`, but may be one row, or be cut into tiles. A position for which
    the mask allows nothing has the exact range `[0, 0)`.

    Attributes:
      start: The mask allows nothing before this position of the other side.
      end: The mask allows nothing at or after this position.
      exact: Whether it allows all of `[start, end)`. If not, the range may have holes.
    """

    start: Int32[Array, "*positions"]
    end: Int32[Array, "*positions"]
    exact: Bool[Array, "*positions"]

    @property
    def live(self) -> Bool[Array, "*positions"]:
        """True where the range is not empty."""
        return self.end > self.start

    def clip(self, start: Array | int | None = None, end: Array | int | None = None) -> "Ranges":
        """Returns the part of each range that lies between these limits. None is no limit."""
        start = self.start if start is None else jnp.maximum(self.start, start)
        end = self.end if end is None else jnp.minimum(self.end, end)
        live = end > start
        return Ranges(jnp.where(live, start, 0), jnp.where(live, end, 0), self.exact | ~live)

    def without_padding(self, padding: Bool[Array, "*positions"] | None) -> "Ranges":
        """Empties the range of each position that is padding."""
        if padding is None:
            return self
        return self.clip(end=self.end * (~padding).astype(jnp.int32))


def for_each_query(mask: Mask, batch: int, q_len: int, kv_len: int) -> Ranges:
    """Returns each query's range of keys, as if the mask had no window."""
    mask = dataclasses.replace(mask, window=None)
    if is_read_from_bits(mask, q_len):
        bits = as_bits(mask, q_len, kv_len)
        ranges = _from_bits(
            by_any_head=jnp.bitwise_or.reduce(bits, axis=1),
            by_every_head=jnp.bitwise_and.reduce(bits, axis=1),
        )
    elif mask.prefix is not None:
        only_prefix, _ = split_prefix(mask)
        without_prefix = dataclasses.replace(mask, prefix=None)
        ranges = _union(
            for_each_query(only_prefix, batch, q_len, kv_len),
            for_each_query(without_prefix, batch, q_len, kv_len),
        )
    elif mask.segment_ids is not None:
        ranges = _keys_with_the_same_id(mask)
    elif mask.kv_padding is not None:
        bits = jnp.packbits(~mask.kv_padding[:, None], axis=-1, bitorder="little")
        ranges = _from_bits(by_any_head=bits, by_every_head=bits)
    else:
        ranges = _full_ranges((batch, q_len), kv_len)
    ranges = Ranges(*(jnp.broadcast_to(part, (batch, q_len)) for part in ranges))

    # The remaining parts of the mask only shorten a range.
    is_causal = mask.causal and mask.prefix is None
    causal_end = positions(mask, q_len) + 1 if is_causal else None
    if mask.kv_lengths is not None:
        ranges = ranges.clip(end=mask.kv_lengths[:, None])
    return ranges.clip(end=causal_end).without_padding(mask.q_padding)


def is_read_from_bits(mask: Mask, q_len: int) -> bool:
    """Whether this mask is analysed by evaluating it for every logit."""
    return mask.dense is not None or (mask.segment_ids is not None and q_len <= _FEW_QUERIES)


def as_bits(mask: Mask, q_len: int, kv_len: int) -> UInt8[Array, "#B #N T key_bytes"]:
    """Returns the mask without its window, eight keys to a byte and the first in the lowest bit.

    All else is read from this, so the compiler need never store a byte for each key.
    """
    allowed = dataclasses.replace(mask, window=None).to_dense(q_len, kv_len)
    return jnp.packbits(allowed, axis=-1, bitorder="little")


def for_each_key(mask: Mask, queries: Ranges, kv_len: int) -> Ranges:
    """Returns each key's range of queries, as if the mask had no window.

    `queries` is the result of `for_each_query`. Query t sees key s exactly when each is in the
    other's range, their ids are equal, and `mask.dense` allows it. So the two sides' ranges stand
    for every other part of a mask.
    """
    batch, q_len = queries.start.shape
    if parts(mask) <= WITHOUT_HOLES:
        keys = _full_ranges((batch, kv_len), q_len)
    else:
        keys = jax.vmap(lambda row: _transpose_row(row, kv_len))(queries)
    return _without_earlier_queries(keys, mask).without_padding(key_padding(mask, kv_len))


def for_each_key_by_position(mask: Mask, batch: int, q_len: int, kv_len: int) -> Ranges:
    """Returns each key's range of queries under `causal`, `prefix` and `window` alone."""
    keys = _full_ranges((batch, kv_len), q_len)
    return query_ranges_in_window(_without_earlier_queries(keys, mask), mask)


def _without_earlier_queries(keys: Ranges, mask: Mask) -> Ranges:
    """Applies `causal` to each key's range of queries. The keys of a prefix are exempt."""
    if not mask.causal:
        return keys
    first_query = _diagonal_query(mask, keys.start.shape[1])
    if mask.prefix is not None:
        first_query = jnp.where(mask.prefix, 0, first_query)
    return keys.clip(start=first_query)


def key_ranges_in_window(queries: Ranges, mask: Mask) -> Ranges:
    """Limits each query's range of keys to the mask's window."""
    left, right = window_sides(mask)
    centre = positions(mask, queries.start.shape[1])
    return _clip_around(queries, centre, before=left, after=right)


def query_ranges_in_window(keys: Ranges, mask: Mask) -> Ranges:
    """Limits each key's range of queries to the mask's window, which a key sees mirrored."""
    left, right = window_sides(mask)
    centre = _diagonal_query(mask, keys.start.shape[1])
    return _clip_around(keys, centre, before=right, after=left)


def _clip_around(ranges: Ranges, centre: Array, before: int | None, after: int | None) -> Ranges:
    """Keeps so many positions before and after `centre`. None keeps all of them on that side."""
    if before is None and after is None:
        return ranges
    start = None if before is None else centre - before
    end = None if after is None else centre + after + 1
    return ranges.clip(start, end)


def _diagonal_query(mask: Mask, kv_len: int) -> Int32[Array, "#B S"]:
    """Returns, for each key, the index of the query that has the same position."""
    index = jnp.arange(kv_len, dtype=jnp.int32)[None]
    return index if mask.q_offset is None else index - mask.q_offset[:, None]


def _full_ranges(shape: tuple[int, int], size: int) -> Ranges:
    """Returns the exact range `[0, size)` for every position."""
    return Ranges(
        start=jnp.zeros(shape, jnp.int32),
        end=jnp.full(shape, size, jnp.int32),
        exact=jnp.ones(shape, bool),
    )


def _from_bits(
    by_any_head: UInt8[Array, "B T key_bytes"], by_every_head: UInt8[Array, "B T key_bytes"]
) -> Ranges:
    """Returns, for each query, the shortest range that holds the keys which any head sees.

    The range is exact if every head sees all of it. The bits are packed as by `as_bits`.
    """
    bits = by_any_head.astype(jnp.int32)
    first_key_of_byte = 8 * lax.broadcasted_iota(jnp.int32, by_any_head.shape, 2)
    lowest_bit = 31 - lax.clz(bits & -bits)  # `bits & -bits` keeps only the lowest bit that is set
    after_highest_bit = 32 - lax.clz(bits)
    start = jnp.min(jnp.where(bits > 0, first_key_of_byte + lowest_bit, 8 * bits.shape[2]), axis=-1)
    end = jnp.max(jnp.where(bits > 0, first_key_of_byte + after_highest_bit, 0), axis=-1)
    count = jnp.sum(lax.population_count(by_every_head), axis=-1, dtype=jnp.int32)
    return Ranges(start, end, exact=count == end - start)


def _keys_with_the_same_id(mask: Mask) -> Ranges:
    """Returns, for each query, the range from the first to the last unpadded key with its id.

    It sorts the keys and the queries together by id, so that each query follows its own keys.
    """
    assert mask.segment_ids is not None
    kv_len = key_ids(mask).shape[1]
    ids = jnp.concatenate([key_ids(mask), mask.segment_ids], axis=1)
    index = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    size = ids.shape[1]
    q_len = size - kv_len

    # A key's rank is its position, and a query's is `kv_len` more than its own. So within an id,
    # the order is: keys, queries, and last the padded keys.
    rank = index
    if mask.kv_padding is not None:
        is_padded_key = jnp.pad(mask.kv_padding, ((0, 0), (0, q_len)))
        rank = jnp.where(is_padded_key, size, index)
    ids, rank = lax.sort((ids, rank), num_keys=2, is_stable=False)

    # In the sorted order: where each entry's id begins, and where the latest key so far is.
    first = lax.cummax(jnp.where(ids != jnp.roll(ids, 1, axis=1), index, 0), axis=1)
    last = lax.cummax(jnp.where(rank < kv_len, index, -1), axis=1)
    first_key = jnp.take_along_axis(rank, first, axis=1, mode="clip")
    last_key = jnp.take_along_axis(rank, last, axis=1, mode="clip")
    has_keys = last >= first
    sorted_ranges = Ranges(
        start=first_key,
        end=jnp.where(has_keys, last_key + 1, 0),
        exact=last_key - first_key == last - first,
    )

    @jax.vmap
    def in_query_order(values: Array, query: Array) -> Array:
        # The entries of keys have indices that are out of bounds, and are dropped.
        zeros = jnp.zeros_like(values, shape=q_len)
        return zeros.at[query].max(values, mode="drop", wrap_negative_indices=False)

    return Ranges(*(in_query_order(part, rank - kv_len) for part in sorted_ranges))


def _union(a: Ranges, b: Ranges) -> Ranges:
    """Returns the shortest ranges that hold both. They are not exact if there is a gap between."""
    both_live = a.live & b.live
    # An empty range starts at 0, so the larger start is that of the other one.
    start = jnp.where(both_live, jnp.minimum(a.start, b.start), jnp.maximum(a.start, b.start))
    touch = jnp.maximum(a.start, b.start) <= jnp.minimum(a.end, b.end)
    end = jnp.maximum(a.end, b.end)
    return Ranges(start, end, exact=a.exact & b.exact & (touch | ~both_live))


def _transpose_row(queries: Ranges, kv_len: int) -> Ranges:
    """Turns each query's range of keys into each key's range of queries, for one row.

    A key's range runs from the first query whose range ends after the key, to the last query whose
    range starts at or before it.
    """
    start, end, exact = queries
    q_len = start.size
    index = jnp.arange(q_len, dtype=jnp.int32)
    last_key = end - 1
    # A query that sees nothing goes to a place beyond the keys, where it is dropped.
    first_key = jnp.where(queries.live, start, kv_len)
    last_key = jnp.where(queries.live, last_key, kv_len)

    zeros = jnp.zeros_like(start, shape=kv_len)
    first_ending_here = (zeros + q_len).at[last_key].min(index, mode="drop")
    first_query = lax.cummin(first_ending_here, reverse=True)
    after_last_starting_here = zeros.at[first_key].max(index + 1, mode="drop")
    after_last_query = lax.cummax(after_last_starting_here)

    # A key's range is exact if as many exact ranges hold the key as its own range has queries.
    is_exact = exact.astype(jnp.int32)
    changes = zeros.at[start].add(is_exact, mode="drop").at[end].subtract(is_exact, mode="drop")
    count = jnp.cumsum(changes, dtype=jnp.int32)
    return Ranges(first_query, after_last_query, exact=count == after_last_query - first_query)
