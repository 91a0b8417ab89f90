"""Which tiles of logits the mask leaves alive.

A tile is *empty* if the mask hides all of it, *full* if it hides none, and otherwise an *edge*.
Each program works that out for itself from the mask's analysis, in `sweep`, so a layer launches
nothing for it. Only a dense mask or a mask function needs more: a byte for each tile, made here.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int8, Int32, Shaped, UInt8

from praxis_cudnn_attn.attention.backends.triton.spec import EDGE, EMPTY, Spec
from praxis_cudnn_attn.attention.kernels import pad_to
from praxis_cudnn_attn.attention.kv_cache import count_up_to
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import LABEL_GROUP, Analysis, Labels
from praxis_cudnn_attn.attention.masks.mask import PADDED_KEY

_FAR = jnp.iinfo(jnp.int32).max


class Cells(NamedTuple):
    """The kind of each small rectangle of logits. The tiles of every program are made of them."""

    kinds: Int8[Array, "#B #N query_cells key_cells"]
    queries: int  # in each
    keys: int

    @classmethod
    def of_dense(cls, bits: UInt8[Array, "#B #N T key_bytes"]) -> "Cells":
        return cls((bits > 0).astype(jnp.int8) + (bits == 255).astype(jnp.int8), 1, 8)


def kinds(cells: Cells, spec: Spec) -> Int8[Array, "#B #stacks own_tiles other_tiles"]:
    if (parts := cells.keys // spec.kv_tile) > 1:  # the tile was shrunk to fit the chip
        cells = Cells(
            jnp.repeat(cells.kinds, parts, axis=3)[..., : spec.kv_tiles],
            cells.queries,
            spec.kv_tile,
        )
    batch, heads, query_cells, _ = cells.kinds.shape
    stacked, keys = min(heads, spec.stacked), spec.kv_tile // cells.keys
    by_key_tile = pad_to(cells.kinds, {3: spec.kv_tiles * keys}, EMPTY).reshape(
        batch, heads // stacked, stacked, query_cells, spec.kv_tiles, keys
    )
    lowest, highest = (
        _by_tile(bound, 2, spec.q_tile, spec.stacked * cells.queries)[:, :, : spec.q_tiles]
        for bound in (by_key_tile.min(axis=(2, 5)), by_key_tile.max(axis=(2, 5)))
    )
    lowest, highest = lowest.min(axis=3), highest.max(axis=3)
    found = jnp.where(lowest == highest, lowest, jnp.int8(EDGE))
    return found.swapaxes(2, 3) if spec.by_keys else found


def places(starts: Array, spec: Spec) -> Int32[Array, "places 2"]:
    """For a mixed batch: each row's tiles of queries, in order, as the row and the tile."""
    ends = jnp.cumsum(-(-jnp.diff(starts) * spec.stacked // spec.own))
    place = jnp.arange(spec.places, dtype=jnp.int32)
    row = count_up_to(ends[:-1], place)
    first_of_the_row = jnp.pad(ends, (1, 0))[row]
    return jnp.stack([row, place - first_of_the_row], axis=1).astype(jnp.int32)


def visited(
    mask: Mask, analysis: Analysis, spec: Spec, cells: Cells | None
) -> Bool[Array, "#B #stacks own_tiles other_tiles"]:
    """The tiles that the sweeps will visit, counted without running them."""
    own = analysis.query_ranges(mask) if spec.by_keys else analysis.key_ranges(mask)
    start, end = (_tiled(edge, spec, keys=spec.by_keys) for edge in (own.start, own.end))
    each = spec.stacked if spec.by_keys else 1  # a key's range counts positions, not heads
    first = jnp.min(start * each // spec.step, axis=2, where=end > start, initial=_FAR)
    after_last = -(-jnp.max(end, axis=2) * each // spec.step)
    other = jnp.arange(spec.other_tiles, dtype=jnp.int32)[None, None]
    tiles = (first[..., None] <= other) & (other < after_last[..., None])
    if cells is not None:
        return tiles[:, None] & (kinds(cells, spec) != EMPTY)
    if labels := analysis.labels:
        tiles &= _share_a_label(labels[spec.by_keys], labels[not spec.by_keys], spec)
    return tiles[:, None]


def _share_a_label(own: Labels, other: Labels, spec: Spec) -> Array:
    def of_other_tiles(bounds: Array) -> Array:
        by_position = jnp.repeat(bounds, LABEL_GROUP, axis=1)[:, : spec.other_len]
        return _tiled(by_position, spec, keys=not spec.by_keys)[:, None]

    held = _tiled(own.each, spec, keys=spec.by_keys)
    lowest = jnp.min(held, axis=2, keepdims=True, where=held > PADDED_KEY, initial=_FAR)
    return (lowest <= of_other_tiles(other.highest).max(axis=3)) & (
        of_other_tiles(other.lowest).min(axis=3) <= held.max(axis=2, keepdims=True)
    )


def _tiled(array: Array, spec: Spec, *, keys: bool) -> Array:
    """From `[B, positions]` to `[B, tiles, positions]`."""
    return (
        _by_tile(array, 1, spec.kv_tile) if keys else _by_tile(array, 1, spec.q_tile, spec.stacked)
    )


def _by_tile(array: Shaped[Array, "..."], axis: int, size: int, stacked: int = 1) -> Array:
    """Splits an axis of positions into tiles, and each tile's positions. Some may be repeated."""
    length = array.shape[axis]
    if size % stacked == 0 and length * stacked % size == 0:
        return array.reshape(*array.shape[:axis], -1, size // stacked, *array.shape[axis + 1 :])
    first = jnp.arange(0, length * stacked, size, dtype=jnp.int32)[:, None]
    places = first // stacked + jnp.arange(-(-size // stacked) + 1, dtype=jnp.int32)[None]
    return jnp.take(array, jnp.minimum(places, (first + size - 1) // stacked), axis, mode="clip")
