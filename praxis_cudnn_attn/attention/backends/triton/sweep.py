"""Triton source: the loops over tiles that every pass shares.

A program holds a tile of its *own* side, which is the queries or the keys, and steps over the
*other* side. It visits the full tiles in a loop that knows of no mask and no end of the row, and
the edge tiles in a second one. Neither has a branch, so both load ahead. `schedule` says what
those kinds of tile are.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from praxis_cudnn_attn.attention.backends.triton import spec as constants
from praxis_cudnn_attn.attention.backends.triton.addressing import (
    Arrays,
    Span,
    key_span,
    load_by_position,
    load_keys,
    load_rows,
    query_span,
)
from praxis_cudnn_attn.attention.backends.triton.logits import (
    load_ranges_and_labels,
    tile_scores,
    visible,
)
from praxis_cudnn_attn.attention.backends.triton.operations import warp_uniform
from praxis_cudnn_attn.attention.masks.analysis import LABEL_GROUP
from praxis_cudnn_attn.attention.masks.mask import PADDED_KEY

# A Triton function may read a global number only if it is a constexpr.
_EMPTY = tl.constexpr(constants.EMPTY)
_FULL = tl.constexpr(constants.FULL)
_PADDED_KEY = tl.constexpr(PADDED_KEY)
_LABEL_GROUP = tl.constexpr(LABEL_GROUP)
_INT32_MAX = tl.constexpr(2**31 - 1)


class Work(NamedTuple):
    """What one program works on."""

    row: Any
    head: Any  # the first query head of its stack
    tile: Any  # the number of its own tile in the row, or in a mixed batch among all places
    split: Any  # which share of that tile's sweep it takes
    span: Span  # of its own tile


class Tile(NamedTuple):
    """What a pass gets of each tile that it visits."""

    raw_scores: Any  # before the score function and the cap
    scores: Any
    seen: Any  # the mask
    other_rows: Any  # the other side's queries or keys
    q: Span
    kv: Span


class _Limits(NamedTuple):
    """What a program needs to mask an edge tile."""

    ranges_and_labels: Any  # of its own positions
    hull: Any  # from `hull_of_ranges`


@triton.jit
def assigned_work(inputs: Arrays, spec: tl.constexpr) -> Work:
    """Works out, from the running program's id, which tile it holds."""
    split = tl.program_id(0) % spec.splits
    number = tl.program_id(0) // spec.splits
    if spec.is_mixed:
        work = _work_in_mixed_batch(inputs, number, split, spec)
    else:
        work = _work_in_whole_rows(number, split, spec)
    return work


@triton.jit
def _work_in_whole_rows(number: tl.tensor, split: tl.tensor, spec: tl.constexpr) -> Work:
    """Assigns the tile with this number, in a batch whose rows all have the same length.

    Programs start in the order of their ids. So the numbers go to `side_by_side` stacks at a time,
    and among those, first to the tiles whose causal sweeps are the longest.
    """
    member = number % spec.side_by_side
    turn = number // spec.side_by_side
    stack = (turn // spec.own_tiles * spec.side_by_side + member).to(tl.int64)
    if spec.by_keys:
        tile = turn % spec.own_tiles
        span = key_span(tile, may_overrun=True, spec=spec)
    else:
        tile = spec.own_tiles - 1 - turn % spec.own_tiles
        span = query_span(tile, may_overrun=True, spec=spec)
    row = stack // spec.stacks
    head = stack % spec.stacks * spec.stacked
    return Work(row, head, tile, split, span)


@triton.jit
def _work_in_mixed_batch(
    inputs: Arrays, number: tl.tensor, split: tl.tensor, spec: tl.constexpr
) -> Work:
    """Assigns the tile with this number, in a mixed batch, by looking it up in `Arrays.places`.

    A place that no row needs lies past the end of the last row, and so has no queries.
    """
    place = number // spec.stacks
    row_and_tile = inputs.places + place * 2
    row = tl.load(row_and_tile).to(tl.int64)
    tile_in_row = tl.load(row_and_tile + 1)

    # The row's length is data, so the span's `inside` is worked out here.
    length = tl.load(inputs.query_starts + row + 1) - tl.load(inputs.query_starts + row)
    span = query_span(tile_in_row, may_overrun=False, spec=spec)
    span = Span(span.first, span.offset, span.head, span.offset < length - span.first)
    head = (number % spec.stacks * spec.stacked).to(tl.int64)
    return Work(row, head, place, split, span)


@triton.jit
def sweep(
    add_tile: tl.constexpr,
    state: tl.tuple,
    held: tl.tuple,
    arrays: Arrays,
    work: Work,
    spec: tl.constexpr,
) -> tl.tuple:
    """Folds `add_tile` over the program's tiles that are not empty, and returns the last state.

    Args:
      add_tile: A Triton function from `(state, held, tile, arrays, spec)` to the new state, where
        `tile` is a `Tile`.
      state: The sums so far.
      held: What the program has loaded of its own side. The queries or keys come first.
      arrays: The inputs, at the program's row and head.
      work: Which tile the program holds.
      spec: The program's constants.
    """
    hull = hull_of_ranges(arrays, work.span)
    first, end = reached_tiles(hull, spec)
    first_full, end_full = _covered_tiles(arrays, work.span, spec)
    if spec.splits > 1:
        share = (end - first + spec.splits - 1) // spec.splits
        first += work.split * share
        end = tl.minimum(end, first + share)
    if spec.splits > 1 or spec.is_mixed:
        first_full = tl.maximum(first_full, first)
        end_full = tl.minimum(end_full, end)

    # If the ranges alone tell the kinds, the full tiles form one run.
    if spec.kinds_batch == 0:
        for other in range(first_full, end_full):
            state = _visit(add_tile, state, held, None, arrays, work, other, spec)

    start, stop, labels = load_ranges_and_labels(arrays, work.span, spec)
    limits = _Limits((start, stop, labels), hull)
    lowest_label = tl.min(tl.where(stop > start, labels, _INT32_MAX))
    highest_label = tl.max(tl.where(stop > start, labels, -_INT32_MAX))

    # The remaining tiles are sorted into their kinds 32 at a time.
    for base in range(first, end, 32):
        others = base + tl.arange(0, 32)
        is_covered = (others >= first_full) & (others < end_full)
        if spec.kinds_batch > 0:
            kind_pointers = arrays.kinds + work.tile.to(tl.int64) * spec.other_tiles + others
            kind = tl.load(kind_pointers, others < end, _EMPTY)
            is_full = is_covered & (kind == _FULL)
            state = _visit_each(add_tile, state, held, None, arrays, work, base, is_full, spec)
            is_edge = (kind != _EMPTY) & ~is_full
        else:
            is_edge = (others < end) & ~is_covered
            if spec.has_labels:  # this skips what lies between the pieces of a document
                is_edge &= _may_have_labels(
                    lowest_label, highest_label, others, is_edge, arrays, spec
                )
        state = _visit_each(add_tile, state, held, limits, arrays, work, base, is_edge, spec)
    return state


@triton.jit
def hull_of_ranges(arrays: Arrays, own: Span) -> tl.tuple:
    """Returns the first position that any range of the own tile holds, and one past the last."""
    start = load_by_position(arrays.start, own)
    end = load_by_position(arrays.end, own)
    first_start = warp_uniform(tl.min(tl.where(end > start, start, _INT32_MAX)))
    last_end = warp_uniform(tl.max(end))
    return first_start, last_end


@triton.jit
def reached_tiles(hull: tl.tuple, spec: tl.constexpr) -> tl.tuple:
    """Returns the first of the other side's tiles that a hull reaches, and one past the last."""
    first_start, last_end = hull
    # If every range is empty, `first_start` is huge.
    start = tl.minimum(first_start, last_end) * spec.other_stacked
    end = last_end * spec.other_stacked
    return start // spec.step, (end + spec.step - 1) // spec.step


@triton.jit
def _covered_tiles(arrays: Arrays, own: Span, spec: tl.constexpr) -> tl.tuple:
    """Returns the first of the other side's tiles that every range covers, and one past the last.

    A range with holes covers nothing, unless there is an array of kinds to say where they are.
    """
    start = load_by_position(arrays.start, own)
    end = load_by_position(arrays.end, own)
    if spec.kinds_batch == 0:
        end = tl.where(load_by_position(arrays.exact, own) != 0, end, 0)
    last_start = warp_uniform(tl.max(start)) * spec.other_stacked
    first_end = warp_uniform(tl.min(tl.where(own.inside, end, _INT32_MAX))) * spec.other_stacked
    return (last_start + spec.step - 1) // spec.step, first_end // spec.step


@triton.jit
def _may_have_labels(
    lowest: tl.tensor,
    highest: tl.tensor,
    tiles: tl.tensor,
    is_wanted: tl.tensor,
    arrays: Arrays,
    spec: tl.constexpr,
) -> tl.tensor:
    """Returns whether each of the other side's `tiles` may hold a label within these bounds.

    The answer means nothing where `is_wanted` is False, and nothing is loaded there.
    """
    group_size: tl.constexpr = spec.other_stacked * _LABEL_GROUP
    last_entry = tiles * spec.step + spec.step - 1
    last_group = tl.minimum(last_entry // group_size, spec.label_groups - 1)
    first_group = tiles * spec.step // group_size
    groups = first_group[:, None] + tl.arange(0, spec.label_groups_per_tile)[None, :]
    groups = tl.minimum(groups, last_group[:, None])

    their_lowest = tl.min(tl.load(arrays.lowest_labels + groups, is_wanted[:, None], 0), 1)
    their_highest = tl.max(tl.load(arrays.highest_labels + groups, is_wanted[:, None], 0), 1)
    return (their_lowest <= highest) & (their_highest >= lowest)


@triton.jit
def _visit_each(
    add_tile: tl.constexpr,
    state: tl.tuple,
    held: tl.tuple,
    limits: _Limits,
    arrays: Arrays,
    work: Work,
    base: tl.tensor,
    is_chosen: tl.tensor,
    spec: tl.constexpr,
) -> tl.tuple:
    """Visits the chosen ones among the 32 tiles from `base` on.

    They are kept as the bits of one word, so they need no list in memory.
    """
    waiting = tl.sum(is_chosen.to(tl.int32) << tl.arange(0, 32))
    for _ in range(tl.sum(is_chosen.to(tl.int32))):
        lowest_bit = waiting & -waiting
        waiting ^= lowest_bit
        # As a float32, bit n has the exponent n + 127.
        exponent = (lowest_bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 0xFF
        other = base + exponent - 127
        state = _visit(add_tile, state, held, limits, arrays, work, other, spec)
    return state


@triton.jit
def _visit(
    add_tile: tl.constexpr,
    state: tl.tuple,
    held: tl.tuple,
    limits: _Limits,
    arrays: Arrays,
    work: Work,
    other: tl.tensor,
    spec: tl.constexpr,
) -> tl.tuple:
    """Computes the mask and scores of the tile numbered `other`, and passes them to `add_tile`.

    `limits` is None for a full tile, which needs no mask.
    """
    is_edge: tl.constexpr = limits is not None
    if spec.by_keys:
        q = query_span(other, may_overrun=is_edge, spec=spec)
        kv = work.span
    else:
        q = work.span
        kv = key_span(other, may_overrun=is_edge, spec=spec)

    seen = tl.full((spec.own, spec.step), True, tl.int1)
    used_kv = kv
    if is_edge:
        seen = visible(limits.ranges_and_labels, arrays, q, kv, spec)
        if not spec.by_keys:
            used_kv = _without_unused_keys(kv, seen, limits.hull, arrays, spec)

    if spec.by_keys:
        other_rows = load_rows(arrays.query, q, spec.heads, spec.head_dim, spec.head_width)
    else:
        other_rows = load_keys(arrays, used_kv, spec)

    scored_kv = used_kv if spec.loads_more_of_a_key else kv
    raw_scores, scores = tile_scores(held, other_rows, arrays, q, scored_kv, spec)
    tile = Tile(raw_scores, scores, seen, other_rows, q, used_kv)
    return add_tile(state, held, tile, arrays, spec)


@triton.jit
def _without_unused_keys(
    kv: Span, seen: tl.tensor, hull: tl.tuple, arrays: Arrays, spec: tl.constexpr
) -> Span:
    """Returns the span with `inside` False for the keys that no query sees, so they load as 0.

    An unused slot may hold NaN, which a weight of 0 would not hide.
    """
    if spec.unused_from == "queries":
        is_used = tl.max(seen.to(tl.int32), 0) > 0
    else:
        first_key, end_of_keys = hull
        is_used = (kv.offset >= first_key - kv.first) & (kv.offset < end_of_keys - kv.first)
        if spec.unused_from == "labels":
            is_used &= load_by_position(arrays.other_labels, kv) != _PADDED_KEY
        if spec.unused_from == "flags":
            is_used &= load_by_position(arrays.unused, kv) == 0
    return Span(kv.first, kv.offset, kv.head, is_used)
