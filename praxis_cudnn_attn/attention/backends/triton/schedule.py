"""Works out, in JAX, which tiles of logits the mask leaves alive.

A tile is *empty* if the mask hides all of it, *full* if it hides none, and otherwise an *edge*.
Each program works out that *kind* for itself from the mask's analysis, in `sweep`, so a layer
launches nothing for it. Only a dense mask or a mask function needs more: a byte for each tile,
which is made here.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int8, Int32, Shaped, UInt8

from praxis_cudnn_attn.attention.backends.triton.spec import EDGE, EMPTY, Spec, ceil_div
from praxis_cudnn_attn.attention.kernels import pad_to
from praxis_cudnn_attn.attention.kv_cache import count_up_to
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import LABEL_GROUP, Analysis, Labels
from praxis_cudnn_attn.attention.masks.mask import PADDED_KEY

_INT32_MAX = jnp.iinfo(jnp.int32).max


class Cells(NamedTuple):
    """The kind of each small rectangle of logits. The tiles of every program are made of them."""

    kinds: Int8[Array, "#B #N query_cells key_cells"]
    queries: int  # how many queries a cell has
    keys: int  # how many keys a cell has

    @classmethod
    def from_dense_bits(cls, bits: UInt8[Array, "#B #N T key_bytes"]) -> "Cells":
        """Makes a cell of each byte of a packed dense mask."""
        shows_any = (bits > 0).astype(jnp.int8)
        shows_all = (bits == 255).astype(jnp.int8)
        return cls(shows_any + shows_all, queries=1, keys=8)  # EMPTY, EDGE and FULL are 0, 1 and 2


def tile_kinds(cells: Cells, spec: Spec) -> Int8[Array, "#B #stacks own_tiles other_tiles"]:
    """Returns the kind of each tile of a program.

    A tile whose cells are all of one kind is of that kind too, and any other is an edge.
    """
    tiles_per_cell = cells.keys // spec.kv_tile
    if tiles_per_cell > 1:  # the tile was shrunk to fit the chip
        repeated = jnp.repeat(cells.kinds, tiles_per_cell, axis=3)[..., : spec.kv_tiles]
        cells = Cells(repeated, cells.queries, spec.kv_tile)

    # First reduce over the heads of each stack, and the cells of each tile of keys.
    batch, heads, query_cells, _ = cells.kinds.shape
    stacked = min(heads, spec.stacked)
    cells_per_tile = spec.kv_tile // cells.keys
    padded = pad_to(cells.kinds, {3: spec.kv_tiles * cells_per_tile}, EMPTY)
    grouped = padded.reshape(
        batch, heads // stacked, stacked, query_cells, spec.kv_tiles, cells_per_tile
    )
    lowest = grouped.min(axis=(2, 5))
    highest = grouped.max(axis=(2, 5))

    # Then reduce over the cells of each tile of queries.
    def by_query_tile(bound: Array) -> Array:
        tiled = _split_axis(bound, 2, spec.q_tile, spec.stacked * cells.queries)
        return tiled[:, :, : spec.q_tiles]

    lowest = by_query_tile(lowest)
    highest = by_query_tile(highest)
    lowest = lowest.min(axis=3)
    highest = highest.max(axis=3)

    kinds = jnp.where(lowest == highest, lowest, jnp.int8(EDGE))
    return kinds.swapaxes(2, 3) if spec.by_keys else kinds


def mixed_batch_places(query_starts: Array, spec: Spec) -> Int32[Array, "places 2"]:
    """Lists the tiles of queries of a mixed batch in order, each as its row and its number there.

    The list always has `spec.places` entries. The spare ones lie past the end of the last row.
    """
    lengths = jnp.diff(query_starts)
    tiles_per_row = -(-lengths * spec.stacked // spec.own)  # rounded up
    row_ends = jnp.cumsum(tiles_per_row)
    place = jnp.arange(spec.places, dtype=jnp.int32)
    row = count_up_to(row_ends[:-1], place)
    row_start = jnp.pad(row_ends, (1, 0))[row]
    return jnp.stack([row, place - row_start], axis=1).astype(jnp.int32)


def visited_tiles(
    mask: Mask, analysis: Analysis, spec: Spec, cells: Cells | None
) -> Bool[Array, "#B #stacks own_tiles other_tiles"]:
    """Returns True for each tile that the programs will visit, without running them.

    It repeats the choices that `sweep.sweep` makes, and serves only to count the work.
    """
    ranges = analysis.query_ranges(mask) if spec.by_keys else analysis.key_ranges(mask)
    start = _by_tile(ranges.start, spec, is_keys=spec.by_keys)
    end = _by_tile(ranges.end, spec, is_keys=spec.by_keys)

    # A range counts positions, and a tile counts each stacked head too.
    start_tile = start * spec.other_stacked // spec.step
    first_tile = jnp.min(start_tile, axis=2, where=end > start, initial=_INT32_MAX)
    end_tile = -(-jnp.max(end, axis=2) * spec.other_stacked // spec.step)  # rounded up
    other_tile = jnp.arange(spec.other_tiles, dtype=jnp.int32)[None, None]
    is_visited = (first_tile[..., None] <= other_tile) & (other_tile < end_tile[..., None])

    if cells is not None:
        return is_visited[:, None] & (tile_kinds(cells, spec) != EMPTY)
    if analysis.labels is not None:
        own_labels, other_labels = own_and_other_labels(analysis.labels, spec)
        is_visited &= _may_share_a_label(own_labels, other_labels, spec)
    return is_visited[:, None]


def own_and_other_labels(labels: tuple[Labels, Labels], spec: Spec) -> tuple[Labels, Labels]:
    """Reorders the labels of the queries and of the keys, so that the own side's come first."""
    q_labels, kv_labels = labels
    return (kv_labels, q_labels) if spec.by_keys else (q_labels, kv_labels)


def _may_share_a_label(
    own_labels: Labels, other_labels: Labels, spec: Spec
) -> Bool[Array, "B own_tiles other_tiles"]:
    """Returns whether the lowest-to-highest spans of two tiles' labels overlap, for every pair."""

    def by_other_tile(group_bounds: Array) -> Array:
        by_position = jnp.repeat(group_bounds, LABEL_GROUP, axis=1)[:, : spec.other_len]
        return _by_tile(by_position, spec, is_keys=not spec.by_keys)[:, None]

    held = _by_tile(own_labels.each, spec, is_keys=spec.by_keys)
    own_lowest = jnp.min(held, axis=2, keepdims=True, where=held > PADDED_KEY, initial=_INT32_MAX)
    other_highest = by_other_tile(other_labels.highest).max(axis=3)
    starts_before_other_ends = own_lowest <= other_highest

    other_lowest = by_other_tile(other_labels.lowest).min(axis=3)
    own_highest = held.max(axis=2, keepdims=True)
    return starts_before_other_ends & (other_lowest <= own_highest)


def _by_tile(array: Array, spec: Spec, *, is_keys: bool) -> Array:
    """Turns a `[B, positions]` array of the keys or queries into `[B, tiles, positions]`."""
    if is_keys:
        return _split_axis(array, 1, spec.kv_tile)
    return _split_axis(array, 1, spec.q_tile, spec.stacked)


def _split_axis(array: Shaped[Array, "..."], axis: int, tile_size: int, stacked: int = 1) -> Array:
    """Splits an axis of positions into an axis of tiles, and an axis of each tile's positions.

    A position takes up `stacked` of a tile's `tile_size` entries. If the sizes do not divide, some
    positions are repeated, which changes no minimum or maximum.
    """
    entries = array.shape[axis] * stacked
    if tile_size % stacked == 0 and entries % tile_size == 0:
        shape = *array.shape[:axis], -1, tile_size // stacked, *array.shape[axis + 1 :]
        return array.reshape(*shape)

    most_positions = ceil_div(tile_size, stacked) + 1
    first_entry = jnp.arange(0, entries, tile_size, dtype=jnp.int32)[:, None]
    positions = first_entry // stacked + jnp.arange(most_positions, dtype=jnp.int32)[None]
    last_position = (first_entry + tile_size - 1) // stacked
    return jnp.take(array, jnp.minimum(positions, last_position), axis, mode="clip")
