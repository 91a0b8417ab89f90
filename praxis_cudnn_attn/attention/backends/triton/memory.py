"""Triton source: where a program's arrays lie, and how it loads and stores their tiles."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from praxis_cudnn_attn.attention.backends.triton import spec as constants

_FACTS = tl.constexpr(constants.FACTS)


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
    runs: Any  # this and the next two are the fields of a `schedule.Schedule`
    label_bounds: Any
    kinds: Any
    q_noise: Any  # [B,N,T]: random words, for dropout
    kv_noise: Any  # [B,N,S]
    d_out: Any  # [B,T,N,V]
    level: Any  # [B,N,T]: the log-sum-exp, as a score
    delta: Any  # [B,N,T]: the sum over V of out · d_out


class Span(NamedTuple):
    """A tile's queries, or its keys.

    From one tile of a sweep to the next only `first` changes, so an address costs one addition.
    """

    first: Any  # a position
    offset: Any  # each one's position, counted from `first`
    head: Any  # each one's head, counted from the first of the stack
    inside: Any  # False past the end of the row


@triton.jit
def at_head(arrays: Arrays, row: tl.tensor, head: tl.tensor, spec: tl.constexpr) -> Arrays:
    """Moves each pointer to one row and query head. Both are int64, so no offset overflows."""
    queries = row * spec.q_len * spec.heads + head
    keys = row * spec.kv_len * spec.kv_heads + head // spec.group
    row_and_head = row * spec.heads + head
    bias = _square(row, head, spec.bias_batch, spec.bias_heads)
    dense = _square(row, head, spec.dense_batch, spec.dense_heads)
    stacks_in_dense: tl.constexpr = spec.stacks if spec.dense_heads > 1 else 1
    kinds = _square(row, head // spec.stacked, spec.dense_batch, stacks_in_dense)
    return Arrays(
        arrays.query + queries * spec.head_dim,
        arrays.key + keys * spec.head_dim,
        arrays.value + keys * spec.value_dim,
        arrays.bias + bias * spec.q_len * spec.kv_len,
        arrays.dense.to(tl.pointer_type(tl.int32)) + dense * spec.q_len * spec.dense_words,
        arrays.table + row_and_head * (spec.distances + 1),
        arrays.buckets + row * spec.distances,
        arrays.q_facts + row * _FACTS * spec.q_len,
        arrays.kv_facts + row * _FACTS * spec.kv_len,
        arrays.runs + row * spec.own_tiles * 4,
        arrays.label_bounds + row * spec.other_tiles * 2,
        arrays.kinds + kinds * spec.own_tiles * spec.other_tiles,
        arrays.q_noise + row_and_head * spec.q_len,
        arrays.kv_noise + row_and_head * spec.kv_len,
        arrays.d_out + queries * spec.value_dim,
        arrays.level + row_and_head * spec.q_len,
        arrays.delta + row_and_head * spec.q_len,
    )


@triton.jit
def _square(row: tl.tensor, head: tl.tensor, batch: tl.constexpr, heads: tl.constexpr) -> tl.tensor:
    """A head's place among the T×S squares of an array that rows or heads may share."""
    return row * (heads * (batch > 1)) + head * (1 * (heads > 1))


@triton.jit
def query_span(tile: tl.tensor, may_overrun: tl.constexpr, spec: tl.constexpr) -> Span:
    return _span(tile, spec.q_tile, spec.q_len, spec.stacked, may_overrun)


@triton.jit
def key_span(tile: tl.tensor, may_overrun: tl.constexpr, spec: tl.constexpr) -> Span:
    return _span(tile, spec.kv_tile, spec.kv_len, 1, may_overrun)


@triton.jit
def _span(
    tile: tl.tensor, size: tl.constexpr, length: tl.constexpr, stacked: tl.constexpr,
    may_overrun: tl.constexpr,
) -> Span:  # fmt: skip
    index = tl.arange(0, size)
    if size % stacked == 0:
        first = tile * (size // stacked)
    else:
        first = tile * size // stacked
        index += tile * size % stacked
    offset, head = index, tl.full((size,), 0, tl.int32)
    if stacked > 1:
        offset, head = index // stacked, index % stacked
    inside = tl.full((size,), True, tl.int1)  # the compiler drops a constant mask
    if may_overrun and length * stacked % size > 0:
        inside = offset < length - first
    return Span(first, offset, head, inside)


@triton.jit
def load_rows(
    array: tl.tensor, span: Span, heads: tl.constexpr, size: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """A `[span, width]` tile of a `[L, heads, size]` array, with 0 outside that."""
    pointers, inside = _row_pointers(array, span, heads, size, width)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_rows(
    array: tl.tensor, span: Span, tile: tl.tensor, heads: tl.constexpr, size: tl.constexpr
) -> None:
    pointers, inside = _row_pointers(array, span, heads, size, tile.shape[1])
    tl.store(pointers, tile.to(array.dtype.element_ty), inside)


@triton.jit
def _row_pointers(
    array: tl.tensor, span: Span, heads: tl.constexpr, size: tl.constexpr, width: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    column, inside = tl.arange(0, width)[None, :], span.inside[:, None]
    if size < width:
        inside &= column < size
    array += span.first.to(tl.int64) * (heads * size)
    return array + ((span.offset * heads + span.head)[:, None] * size + column), inside


@triton.jit
def by_head(array: tl.tensor, span: Span, length: tl.constexpr) -> tl.tensor:
    """Pointers into a `[heads, length]` array."""
    return array + span.first + (span.head * length + span.offset)


@triton.jit
def fact(facts: tl.tensor, name: tl.constexpr, span: Span, length: tl.constexpr) -> tl.tensor:
    """Past the end of the row all facts are 0, which is an empty range."""
    return tl.load(facts + name * length + span.first + span.offset, span.inside, 0)


@triton.jit
def square_rows(
    array: tl.tensor, q: Span, heads: tl.constexpr, row_size: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """Pointers to the queries' rows in a `[heads, T, row_size]` array, where `heads` may be 1."""
    rows = q.offset + q.head * (spec.q_len * (heads > 1))
    return array + q.first.to(tl.int64) * row_size + rows.to(tl.int64) * row_size
