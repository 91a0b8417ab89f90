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
    by_position,
    key_span,
    load_keys,
    load_rows,
    query_span,
)
from praxis_cudnn_attn.attention.backends.triton.logits import own_facts, tile_scores, visible
from praxis_cudnn_attn.attention.backends.triton.operations import uniform
from praxis_cudnn_attn.attention.masks.analysis import LABEL_GROUP
from praxis_cudnn_attn.attention.masks.mask import PADDED_KEY

_EMPTY, _EDGE = tl.constexpr(constants.EMPTY), tl.constexpr(constants.EDGE)
_FULL, _FAR = tl.constexpr(constants.FULL), tl.constexpr(2**31 - 1)
_PADDED_KEY, _LABEL_GROUP = tl.constexpr(PADDED_KEY), tl.constexpr(LABEL_GROUP)


class Place(NamedTuple):
    """What one program works on."""

    row: Any
    head: Any  # the first query head of its stack
    tile: Any  # its number in the row, or in a mixed batch among all places
    split: Any
    span: Span


class Tile(NamedTuple):
    """What a pass gets of each tile that it visits."""

    given: Any  # to the score function
    scores: Any
    seen: Any  # the mask
    rows: Any  # the other side's queries or keys
    q: Span
    kv: Span


@triton.jit
def own_place(arrays: Arrays, spec: tl.constexpr) -> Place:
    split, number = tl.program_id(0) % spec.splits, tl.program_id(0) // spec.splits
    if spec.is_mixed:
        place = _in_a_mixed_batch(arrays, number, split, spec)
    else:
        place = _in_whole_rows(number, split, spec)
    return place


@triton.jit
def _in_whole_rows(number: tl.tensor, split: tl.tensor, spec: tl.constexpr) -> Place:
    """Programs start in order, so the longest causal sweeps of several stacks come first."""
    member, number = number % spec.side_by_side, number // spec.side_by_side
    stack = (number // spec.own_tiles * spec.side_by_side + member).to(tl.int64)
    if spec.by_keys:
        tile = number % spec.own_tiles
        span = key_span(tile, True, spec)
    else:
        tile = spec.own_tiles - 1 - number % spec.own_tiles
        span = query_span(tile, True, spec)
    return Place(stack // spec.stacks, stack % spec.stacks * spec.stacked, tile, split, span)


@triton.jit
def _in_a_mixed_batch(
    arrays: Arrays, number: tl.tensor, split: tl.tensor, spec: tl.constexpr
) -> Place:
    """A place that no row needs lies past the end of the last row, and so has no queries."""
    place = arrays.places + number // spec.stacks * 2
    row, tile = tl.load(place).to(tl.int64), tl.load(place + 1)
    length = tl.load(arrays.query_starts + row + 1) - tl.load(arrays.query_starts + row)
    span = query_span(tile, False, spec)
    span = Span(span.first, span.offset, span.head, span.offset < length - span.first)
    head = (number % spec.stacks * spec.stacked).to(tl.int64)
    return Place(row, head, number // spec.stacks, split, span)


@triton.jit
def sweep(
    absorb: tl.constexpr, state: tl.tuple, held: tl.tuple, at: Arrays, own: Place,
    spec: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Folds `absorb` over the tiles that are not empty. `held[0]` is the own queries or keys."""
    hull = hull_of_ranges(at, own.span)
    first, end = reached_tiles(hull, spec)
    first_full, end_full = _covered_tiles(at, own.span, spec)
    if spec.splits > 1:
        share = (end - first + spec.splits - 1) // spec.splits
        first += own.split * share
        end = tl.minimum(end, first + share)
    if spec.splits > 1 or spec.is_mixed:
        first_full, end_full = tl.maximum(first_full, first), tl.minimum(end_full, end)

    if spec.kinds_batch == 0:
        for other in range(first_full, end_full):
            state = _visit(absorb, state, held, None, at, own, other, spec)

    start, stop, labels = own_facts(at, own.span, spec)
    facts = (start, stop, labels), hull[0], hull[1]
    lowest = tl.min(tl.where(stop > start, labels, _FAR))
    highest = tl.max(tl.where(stop > start, labels, -_FAR))
    for base in range(first, end, 32):
        others = base + tl.arange(0, 32)
        in_full_run = (others >= first_full) & (others < end_full)
        if spec.kinds_batch > 0:
            kinds = at.kinds + own.tile.to(tl.int64) * spec.other_tiles + others
            kind = tl.load(kinds, others < end, _EMPTY)
            is_full = in_full_run & (kind == _FULL)
            state = _visit_each(absorb, state, held, None, at, own, base, is_full, spec)
            is_edge = (kind != _EMPTY) & ~is_full
        else:
            is_edge = (others < end) & ~in_full_run
            if spec.has_labels:  # skips what lies between the pieces of a document
                is_edge &= _may_have_labels(lowest, highest, others, is_edge, at, spec)
        state = _visit_each(absorb, state, held, facts, at, own, base, is_edge, spec)
    return state


@triton.jit
def hull_of_ranges(at: Arrays, own: Span) -> tl.tuple:
    """The first position that any of the own side meets, and the one after the last."""
    start, end = by_position(at.start, own), by_position(at.end, own)
    return uniform(tl.min(tl.where(end > start, start, _FAR))), uniform(tl.max(end))


@triton.jit
def reached_tiles(hull: tl.tuple, spec: tl.constexpr) -> tl.tuple:
    """The run of the other side's tiles that any range reaches, as a first and an end."""
    start, end = tl.minimum(hull[0], hull[1]) * spec.other_stacked, hull[1] * spec.other_stacked
    return start // spec.step, (end + spec.step - 1) // spec.step


@triton.jit
def _covered_tiles(at: Arrays, own: Span, spec: tl.constexpr) -> tl.tuple:
    """The run that every range covers with no hole. Any `kinds` know where the holes are."""
    start, end = by_position(at.start, own), by_position(at.end, own)
    if spec.kinds_batch == 0:
        end = tl.where(by_position(at.exact, own) != 0, end, 0)
    last_start = uniform(tl.max(start)) * spec.other_stacked
    first_end = uniform(tl.min(tl.where(own.inside, end, _FAR))) * spec.other_stacked
    return (last_start + spec.step - 1) // spec.step, first_end // spec.step


@triton.jit
def _may_have_labels(
    lowest: tl.tensor, highest: tl.tensor, tiles: tl.tensor, wanted: tl.tensor, at: Arrays,
    spec: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whether each of the other side's `tiles` may hold a label between these two."""
    each: tl.constexpr = spec.other_stacked * _LABEL_GROUP
    last = tl.minimum((tiles * spec.step + spec.step - 1) // each, spec.label_groups - 1)
    groups = (tiles * spec.step // each)[:, None] + tl.arange(0, spec.label_groups_a_tile)[None, :]
    groups = tl.minimum(groups, last[:, None])
    their_lowest = tl.min(tl.load(at.lowest_labels + groups, wanted[:, None], 0), 1)
    their_highest = tl.max(tl.load(at.highest_labels + groups, wanted[:, None], 0), 1)
    return (their_lowest <= highest) & (their_highest >= lowest)


@triton.jit
def _visit_each(
    absorb: tl.constexpr, state: tl.tuple, held: tl.tuple, facts: tl.tuple, at: Arrays, own: Place,
    base: tl.tensor, chosen: tl.tensor, spec: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Visits the `chosen` among 32 tiles. As bits of a word, they need no list in memory."""
    waiting = tl.sum(chosen.to(tl.int32) << tl.arange(0, 32))
    for _ in range(tl.sum(chosen.to(tl.int32))):
        lowest = waiting & -waiting
        waiting ^= lowest
        exponent = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 0xFF
        state = _visit(absorb, state, held, facts, at, own, base + exponent - 127, spec)
    return state


@triton.jit
def _visit(
    absorb: tl.constexpr, state: tl.tuple, held: tl.tuple, facts: tl.tuple, at: Arrays, own: Place,
    other: tl.tensor, spec: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`facts` holds `own_facts` and the hull of those ranges. It is None for a full tile."""
    if spec.by_keys:
        q, kv = query_span(other, facts is not None, spec), own.span
    else:
        q, kv = own.span, key_span(other, facts is not None, spec)
    seen, wanted = tl.full((spec.own, spec.step), True, tl.int1), kv
    if facts is not None:
        seen = visible(facts[0], at, q, kv, spec)
        if not spec.by_keys:
            wanted = _without_unused_keys(kv, seen, facts, at, spec)
    if spec.by_keys:
        rows = load_rows(at.query, q, spec.heads, spec.head_dim, spec.head_width)
    else:
        rows = load_keys(at, wanted, spec)
    given, scores = tile_scores(held, rows, at, q, wanted if spec.loads_more_of_a_key else kv, spec)
    return absorb(state, held, Tile(given, scores, seen, rows, q, wanted), at, spec)


@triton.jit
def _without_unused_keys(
    kv: Span, seen: tl.tensor, facts: tl.tuple, at: Arrays, spec: tl.constexpr
) -> Span:
    """They load as 0, since an unused slot may hold NaN, which a weight of 0 would not hide."""
    if spec.unused_from == "queries":
        used = tl.max(seen.to(tl.int32), 0) > 0
    else:
        _, first_key, end_of_keys = facts
        used = (kv.offset >= first_key - kv.first) & (kv.offset < end_of_keys - kv.first)
        if spec.unused_from == "labels":
            used &= by_position(at.other_labels, kv) != _PADDED_KEY
        if spec.unused_from == "flags":
            used &= by_position(at.unused, kv) == 0
    return Span(kv.first, kv.offset, kv.head, used)
