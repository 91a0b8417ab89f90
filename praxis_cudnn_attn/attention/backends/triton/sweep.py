"""Triton source: the loop over tiles that every pass shares, and the logits of one tile.

A program holds a tile of its *own* side, which is the queries or the keys, and steps over the
*other* side. Every tile of logits is `[own, other]`, so by keys it is transposed.

The mask arrives as each position's range on the other side, its id, and perhaps a dense array: see
`masks.ranges.of_keys`. Nothing here knows about causality, windows, prefixes or padding.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from praxis_cudnn_attn.attention.backends.triton import spec as constants

_START, _END = tl.constexpr(constants.START), tl.constexpr(constants.END)
_EXACT, _ID = tl.constexpr(constants.EXACT), tl.constexpr(constants.ID)
_POSITION = tl.constexpr(constants.POSITION)
_FACTS, _ALIGNMENT = tl.constexpr(constants.FACTS), tl.constexpr(constants.ALIGNMENT)
LOG2_E, HIDDEN = tl.constexpr(constants.LOG2_E), tl.constexpr(float("-inf"))


class Arrays(NamedTuple):
    """The inputs of every pass: as JAX arrays, or in a program as pointers."""

    query: Any  # [B,T,N,H]
    key: Any  # [B,S,K,H]
    value: Any  # [B,S,K,V]
    bias: Any  # [#B,#N,T,S]
    dense: Any  # [#B,#N,T,S/8]: a bit for each key
    table: Any  # [B,N,distances+1]: the bias at each distance, and then the slope
    buckets: Any  # [B,distances]
    q_facts: Any  # [B,FACTS,T]
    kv_facts: Any  # [B,FACTS,S]
    q_noise: Any  # [B,N,T]: random words, for dropout
    kv_noise: Any  # [B,N,S]
    d_out: Any  # [B,T,N,V]
    lse: Any  # [B,N,T]
    delta: Any  # [B,N,T]: the sum over V of out · d_out


@triton.jit
def at_head(arrays: Arrays, row: tl.tensor, head: tl.tensor, spec: tl.constexpr) -> Arrays:
    """Moves each pointer to one row and query head. Both are int64, so no offset overflows."""
    queries = row * spec.q_len * spec.heads + head
    keys = row * spec.kv_len * spec.kv_heads + head // spec.group
    statistics = (row * spec.heads + head) * spec.q_len
    return Arrays(
        arrays.query + queries * spec.head_dim,
        arrays.key + keys * spec.head_dim,
        arrays.value + keys * spec.value_dim,
        arrays.bias + _first_row(row, head, spec.bias_batch, spec.bias_heads, spec) * spec.kv_len,
        arrays.dense
        + _first_row(row, head, spec.dense_batch, spec.dense_heads, spec) * spec.dense_bytes,
        arrays.table + (row * spec.heads + head) * (spec.distances + 1),
        arrays.buckets + row * spec.distances,
        arrays.q_facts + row * _FACTS * spec.q_len,
        arrays.kv_facts + row * _FACTS * spec.kv_len,
        arrays.q_noise + statistics,
        arrays.kv_noise + (row * spec.heads + head) * spec.kv_len,
        arrays.d_out + queries * spec.value_dim,
        arrays.lse + statistics,
        arrays.delta + statistics,
    )


@triton.jit
def _first_row(
    row: tl.tensor, head: tl.tensor, batch: tl.constexpr, heads: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """Where a head's T rows start, in an array that rows or heads may share."""
    return (row * (heads * (batch > 1)) + head * (1 * (heads > 1))) * spec.q_len


@triton.jit
def sweep(
    absorb: tl.constexpr, state: tl.tuple, held: tl.tuple,
    arrays: Arrays, row: tl.tensor, head: tl.tensor, own: tl.tensor, spec: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Folds `absorb` over the tiles in which some position of `own` meets the other side.

    `held[0]` is the own side's queries or keys. `absorb` gets logits that are `HIDDEN` where the
    mask hides them. Keys visit each tile once for each query head of their group, from `head` on.
    """
    heads: tl.constexpr = spec.group if spec.by_keys else 1
    first_head = at_head(arrays, row, head, spec)
    facts = first_head.kv_facts if spec.by_keys else first_head.q_facts
    start = _fact(facts, _START, own, spec.own_len)
    end = _fact(facts, _END, own, spec.own_len)
    first = tl.min(tl.where(end > start, start, spec.other_len)) // _ALIGNMENT * _ALIGNMENT
    span = tl.maximum(tl.max(end) - first, 0)
    # Between these, every position of `own` meets the other side, so there is nothing to hide.
    shared_start, shared_end = tl.max(start), tl.min(end)

    exact_span = span
    if spec.may_be_inexact:
        is_inexact = (_fact(facts, _EXACT, own, spec.own_len) == 0) & (own < spec.own_len)
        exact_span = tl.where(tl.max(is_inexact.to(tl.int32)) == 0, span, 0)

    for turn in range((exact_span + spec.step - 1) // spec.step * heads):
        at = at_head(arrays, row, head + turn % heads, spec) if heads > 1 else first_head
        edge = tl.multiple_of(first + turn // heads * spec.step, _ALIGNMENT)
        other = edge + tl.arange(0, spec.step)
        rows = other_rows(at, other, spec)
        logits = tile_logits(held[0], rows, at, own, other, spec)
        if (edge < shared_start) | (edge + spec.step > shared_end):
            in_range = (other[None, :] >= start[:, None]) & (other[None, :] < end[:, None])
            logits = tl.where(in_range, logits, HIDDEN)
        state = absorb(state, held, logits, rows, at, own, other, spec)

    if spec.may_be_inexact:
        # Ids that recur, and arbitrary arrays. Loads cannot run ahead of a loop that skips tiles.
        turns = (span - exact_span + spec.short_step - 1) // spec.short_step * heads
        for turn in tl.range(turns, num_stages=1):
            at = at_head(arrays, row, head + turn % heads, spec) if heads > 1 else first_head
            edge = tl.multiple_of(first + turn // heads * spec.short_step, _ALIGNMENT)
            other = edge + tl.arange(0, spec.short_step)
            seen = allowed(at, own, other, spec)
            if tl.max(seen.to(tl.int32)) > 0:
                rows = other_rows(at, other, spec)
                logits = tl.where(seen, tile_logits(held[0], rows, at, own, other, spec), HIDDEN)
                state = absorb(state, held, logits, rows, at, own, other, spec)
    return state


@triton.jit
def allowed(at: Arrays, own: tl.tensor, other: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The whole mask, for one tile."""
    t, s = queries_and_keys(own, other, spec)
    seen = _fact(at.q_facts, _ID, t, spec.q_len) == _fact(at.kv_facts, _ID, s, spec.kv_len)
    seen &= s >= _fact(at.q_facts, _START, t, spec.q_len)
    seen &= s < _fact(at.q_facts, _END, t, spec.q_len)
    seen &= t >= _fact(at.kv_facts, _START, s, spec.kv_len)
    seen &= t < _fact(at.kv_facts, _END, s, spec.kv_len)
    if spec.dense_batch > 0:
        offsets = t.to(tl.int64) * spec.dense_bytes + (s >> 3)
        seen &= (tl.load(at.dense + offsets, _inside(t, s, spec), 0) >> (s & 7)) & 1 != 0
    return seen


@triton.jit
def tile_logits(
    own_rows: tl.tensor, rows: tl.tensor, at: Arrays, own: tl.tensor, other: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`cap(scale · query·key + bias)`, times `spec.unit`."""
    factor: tl.constexpr = 1 / spec.logit_cap if spec.logit_cap > 0 else spec.unit
    logits = tl.dot(own_rows, tl.trans(rows), input_precision=spec.precision)
    logits *= spec.scale * factor
    t, s = queries_and_keys(own, other, spec)
    if spec.bias_batch > 0:
        offsets = t.to(tl.int64) * spec.kv_len + s
        logits += tl.load(at.bias + offsets, _inside(t, s, spec), 0).to(tl.float32) * factor
    if spec.distances > 0:
        logits += tl.load(at.table + table_place(distance(at, t, s, spec), spec)) * factor
    if spec.has_slopes:
        slope = tl.load(at.table + spec.distances) * factor
        logits -= slope * tl.abs(distance(at, t, s, spec)).to(tl.float32)
    if spec.logit_cap > 0:
        logits = _tanh(logits, rows.dtype == tl.bfloat16) * (spec.logit_cap * spec.unit)
    return logits


@triton.jit
def distance(at: Arrays, t: tl.tensor, s: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    keys = _fact(at.kv_facts, _POSITION, s, spec.kv_len)
    return keys - _fact(at.q_facts, _POSITION, t, spec.q_len)


@triton.jit
def table_place(distances: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(distances + spec.distances // 2, 0), spec.distances - 1)


@triton.jit
def _tanh(x: tl.tensor, roughly: tl.constexpr) -> tl.tensor:
    if roughly:  # one instruction, good to 11 bits, where bfloat16 has 8
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
        far = (1 - decay) / (1 + decay)
        # Near 0 that difference cancels, and the series is exact to float32.
        square = x * x
        near = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        y = tl.where(square < 0.0225, near, tl.where(x < 0, -far, far))
    return y


@triton.jit
def queries_and_keys(
    own: tl.tensor, other: tl.tensor, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The indices t and s, shaped to broadcast over a tile."""
    if spec.by_keys:
        t, s = other[None, :], own[:, None]
    else:
        t, s = own[:, None], other[None, :]
    return t, s


@triton.jit
def other_rows(at: Arrays, other: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if spec.by_keys:
        rows = load_rows(at.query, other, spec.q_len, spec.heads, spec.head_dim, spec.head_width)
    else:
        rows = load_rows(at.key, other, spec.kv_len, spec.kv_heads, spec.head_dim, spec.head_width)
    return rows


@triton.jit
def _fact(facts: tl.tensor, name: tl.constexpr, index: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Past the end of the row all facts are 0, which is an empty range."""
    return tl.load(facts + name * size + index, index < size, 0)


@triton.jit
def _inside(t: tl.tensor, s: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return (t < spec.q_len) & (s < spec.kv_len)


@triton.jit
def load_rows(
    head: tl.tensor, index: tl.tensor,
    length: tl.constexpr, heads: tl.constexpr, size: tl.constexpr, width: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One head's `[index, width]` tile of a `[length, heads, size]` array, with 0 outside that."""
    offsets, inside = _row_offsets(index, length, heads, size, width)
    return tl.load(head + offsets, inside, 0.0)


@triton.jit
def store_rows(
    head: tl.tensor, index: tl.tensor, tile: tl.tensor,
    length: tl.constexpr, heads: tl.constexpr, size: tl.constexpr,
) -> None:  # fmt: skip
    offsets, inside = _row_offsets(index, length, heads, size, tile.shape[1])
    tl.store(head + offsets, tile.to(head.dtype.element_ty), inside)


@triton.jit
def _row_offsets(
    index: tl.tensor,
    length: tl.constexpr, heads: tl.constexpr, size: tl.constexpr, width: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    column, inside = tl.arange(0, width)[None, :], index[:, None] < length
    if size < width:
        inside &= column < size
    if length * heads * size >= 2**30:  # 32-bit offsets take half the registers
        index = index.to(tl.int64)
    return index[:, None] * (heads * size) + column, inside
