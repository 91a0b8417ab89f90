"""Which tiles each Triton program visits, worked out from the mask by XLA.

A tile of logits is *empty* if the mask hides all of it, *full* if it hides none, and otherwise an
*edge*. The ranges tell which, in memory linear in length. A dense mask or a mask function adds a
byte for each tile.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int8, Int32, Shaped, UInt8

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends.triton.spec import EDGE, EMPTY, Spec
from praxis_cudnn_attn.attention.kernels import pad_to
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.attention.masks.mask import PADDED_KEY
from praxis_cudnn_attn.attention.masks.ranges import Ranges

_FAR = jnp.iinfo(jnp.int32).max


class Schedule(NamedTuple):
    # For each own tile, two runs of the other side's tiles, each as a first and an end: those that
    # any of its ranges reaches, and those that all of them cover.
    runs: Int32[Array, "B own_tiles 4"]
    # The lowest and highest label in each of the other side's tiles, if ranges can have holes.
    label_bounds: Int32[Array, "B other_tiles 2"] | None
    kinds: Int8[Array, "#B #stacks own_tiles other_tiles"] | None  # from the cells


class Cells(NamedTuple):
    """The kind of each small rectangle of logits. The tiles of every program are made of them."""

    kinds: Int8[Array, "#B #N query_cells key_cells"]
    queries: int  # in each
    keys: int

    @classmethod
    def of_dense(cls, bits: UInt8[Array, "#B #N T key_bytes"]) -> "Cells":
        return cls((bits > 0).astype(jnp.int8) + (bits == 255).astype(jnp.int8), 1, 8)


def of(mask: Mask, spec: Spec, cells: Cells | None) -> Schedule:
    own = _own_ranges(mask, spec)
    if cells is not None:  # they know where the holes are
        everywhere = own._replace(exact=jnp.ones_like(own.exact))
        return Schedule(_runs(everywhere, spec.step), None, _kinds(cells, spec))
    bounds = _label_bounds(mask, spec, keys=not spec.by_keys) if spec.has_labels else None
    return Schedule(_runs(own, spec.step), bounds, None)


def visited(
    mask: Mask, spec: Spec, cells: Cells | None
) -> Bool[Array, "#B #stacks own_tiles other_tiles"]:
    """The tiles that the sweeps visit."""
    runs, theirs, kinds = of(mask, spec, cells)
    other = jnp.arange(spec.other_tiles, dtype=jnp.int32)[None, None]
    tiles = (runs[..., :1] <= other) & (other < runs[..., 1:2])
    if theirs is not None:
        own = _label_bounds(mask, spec, keys=spec.by_keys)
        tiles &= (own[..., :1] <= theirs[:, None, :, 1]) & (theirs[:, None, :, 0] <= own[..., 1:])
    return tiles[:, None] if kinds is None else tiles[:, None] & (kinds != EMPTY)


def _own_ranges(mask: Mask, spec: Spec) -> Ranges:
    """By tile. A key's range counts the stacked queries."""
    if spec.by_keys:
        start, end, exact = analysis.query_ranges(mask, spec.extent)
        ranges = Ranges(start * spec.stacked, end * spec.stacked, exact)
    else:
        ranges = analysis.key_ranges(mask, spec.extent)
    return Ranges(*(_tiled(part, spec, keys=spec.by_keys) for part in ranges))


def _label_bounds(mask: Mask, spec: Spec, *, keys: bool) -> Array:
    """Padding has labels below any id, and is left out."""
    labels = _tiled(masks.labels(mask, *spec.extent)[keys], spec, keys=keys)
    lowest = jnp.min(labels, axis=2, where=labels > PADDED_KEY, initial=_FAR)
    return jnp.stack([lowest, jnp.max(labels, axis=2, initial=-_FAR)], axis=2)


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


def _runs(ranges: Ranges, other_size: int) -> Array:
    """`ranges` are by tile. One reduction finds all four numbers, so that it is one kernel."""
    start, end, exact = ranges
    candidates = (
        jnp.where(ranges.live, start // other_size, _FAR),
        -end // other_size,
        -start // other_size,
        jnp.where(exact, end // other_size, 0),
    )
    least = jnp.min(jnp.stack(candidates, axis=2), axis=3)
    return lax.select(least == _FAR, jnp.zeros_like(least), jnp.abs(least))


def _kinds(cells: Cells, spec: Spec) -> Array:
    batch, heads, query_cells, _ = cells.kinds.shape
    stacked, keys = min(heads, spec.stacked), spec.kv_tile // cells.keys
    by_key_tile = pad_to(cells.kinds, {3: spec.kv_tiles * keys}, EMPTY).reshape(
        batch, heads // stacked, stacked, query_cells, spec.kv_tiles, keys
    )
    lowest, highest = (
        _by_tile(found, 2, spec.q_tile, spec.stacked * cells.queries)[:, :, : spec.q_tiles]
        for found in (by_key_tile.min(axis=(2, 5)), by_key_tile.max(axis=(2, 5)))
    )
    lowest, highest = lowest.min(axis=3), highest.max(axis=3)
    kinds = jnp.where(lowest == highest, lowest, jnp.int8(EDGE))
    return kinds.swapaxes(2, 3) if spec.by_keys else kinds
