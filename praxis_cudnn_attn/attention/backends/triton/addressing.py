"""Triton source: where a program's arrays lie, and how it loads and stores their tiles.

Keys and values are loaded from any `kv_cache.Cache`. Numbers of 8 bits are widened in registers.
Their scales multiply a tile's logits and weights, which are far fewer than its numbers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from praxis_cudnn_attn.attention.backends.triton.operations import from_fp8, rounded_for_tf32


class Arrays(NamedTuple):
    """The inputs of every pass, as pointers. A program never reads one that its call lacks.

    In a mixed batch, whatever has an entry for each query has them by token, with no axis B.
    """

    query: Any  # [B,T,N,H]
    key: Any  # [B,S,K,H], or [pages,page_size,K,H]
    value: Any  # likewise, with heads of size V
    page_table: Any  # [B,S/page_size]
    first_head: Any  # [1]: the key head of the first query head, if not all are read
    key_scale: Any  # [#B,#S,#K], or likewise by page
    value_scale: Any
    query_starts: Any  # [B+1], in a mixed batch
    places: Any  # [places,2]: the row, and the tile of that row, that each program takes
    bias: Any  # [#B,#N,T,S]
    dense: Any  # [#B,#N,T,S/8]: a bit for each key
    start: Any  # [B,own side]: a position meets nothing outside the range from start to end
    end: Any
    exact: Any  # whether it meets all of that range
    own_labels: Any  # it meets nothing that has another label
    other_labels: Any  # [B,other side]
    first_query: Any  # [B,S]: the start of each key's range, for a prefix
    unused: Any  # [B,#K,S]: whether no query sees the key
    lowest_labels: Any  # [B,other side/16]: the bounds of `other_labels`, in groups
    highest_labels: Any
    kinds: Any  # [#B,#stacks,own tiles,other tiles]
    q_noise: Any  # [B,N,T]: random words, for dropout
    kv_noise: Any  # [S]
    d_out: Any  # [B,T,N,V]
    level: Any  # [B,N,T]: the peak of the log-sum-exp, as a score,
    rest: Any  # and its rest, in base 2
    delta: Any  # [B,N,T]: the sum over V of out · d_out
    terms: Any  # a tuple, in the order of `Spec.strides`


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
    first = first_query(arrays, row, spec)
    queries = first * spec.heads + head
    own = first if spec.is_mixed else row * spec.own_len
    key_head = head // spec.group
    if spec.stored_heads > spec.kv_heads:
        key_head += tl.load(arrays.first_head)
    keys = key_head
    if spec.page_size == 0:
        keys += row * spec.kv_len * spec.stored_heads
    by_query = (row * spec.heads + head) * spec.q_len
    bias = _square(row, head, spec.bias_batch, spec.bias_heads)
    dense = _square(row, head, spec.dense_batch, spec.dense_heads)
    kinds = _square(row, head // spec.stacked, spec.kinds_batch, spec.kinds_stacks)
    key_strides: tl.constexpr = spec.key_scale
    value_strides: tl.constexpr = spec.value_scale
    return Arrays(
        arrays.query + queries * spec.head_dim,
        arrays.key + keys * spec.head_dim,
        arrays.value + keys * spec.value_dim,
        arrays.page_table + row * spec.pages_a_row,
        arrays.first_head,
        _scale_at_head(arrays.key_scale, row, key_head, key_strides, spec),
        _scale_at_head(arrays.value_scale, row, key_head, value_strides, spec),
        arrays.query_starts,
        arrays.places,
        arrays.bias + bias * spec.q_len * spec.kv_len,
        arrays.dense.to(tl.pointer_type(tl.int32)) + dense * spec.q_len * spec.dense_words,
        arrays.start + own,
        arrays.end + own,
        arrays.exact + own,
        arrays.own_labels + own,
        arrays.other_labels + row * spec.other_len,
        arrays.first_query + row * spec.kv_len,
        arrays.unused
        + _square(row, head // spec.group, spec.batch, spec.unused_heads) * spec.kv_len,
        arrays.lowest_labels + row * spec.label_groups,
        arrays.highest_labels + row * spec.label_groups,
        arrays.kinds + kinds * spec.kinds_tiles * spec.other_tiles,
        arrays.q_noise + by_query,
        arrays.kv_noise,
        arrays.d_out + queries * spec.value_dim,
        arrays.level + by_query,
        arrays.rest + by_query,
        arrays.delta + by_query,
        _terms_at_head(arrays.terms, row, head, first, spec),
    )


@triton.jit
def first_query(arrays: Arrays, row: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The number of a row's first query, among those of all rows."""
    return tl.load(arrays.query_starts + row).to(tl.int64) if spec.is_mixed else row * spec.q_len


@triton.jit
def _scale_at_head(
    scale: tl.tensor, row: tl.tensor, key_head: tl.tensor, strides: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if strides is not None:
        scale += key_head * strides.head
        if spec.page_size == 0:
            scale += row * strides.row
    return scale


@triton.jit
def _terms_at_head(
    terms: tl.tuple, row: tl.tensor, head: tl.tensor, first: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    moved = ()
    for number in tl.static_range(len(terms)):
        term = term_at_head(terms[number], number, row, head, spec)
        if spec.is_mixed:
            term += first * spec.strides[number].query
        moved += (term,)  # type: ignore[assignment]
    return moved


@triton.jit
def term_at_head(
    term: tl.tensor, number: tl.constexpr, row: tl.tensor, head: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    return term + (row * spec.strides[number].row + head * spec.strides[number].head)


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
    return load_part(array, span, heads, size, size, width)


@triton.jit
def load_part(
    array: tl.tensor, span: Span, heads: tl.constexpr, size: tl.constexpr, wanted: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The same, of only the first `wanted` numbers of each head."""
    pointers, inside = _row_pointers(array, span, heads, size, wanted, width)
    return tl.load(pointers, inside, 0)


@triton.jit
def store_rows(
    array: tl.tensor, span: Span, tile: tl.tensor, heads: tl.constexpr, size: tl.constexpr
) -> None:
    pointers, inside = _row_pointers(array, span, heads, size, size, tile.shape[1])
    tl.store(pointers, tile.to(array.dtype.element_ty), inside)


@triton.jit
def _row_pointers(
    array: tl.tensor, span: Span, heads: tl.constexpr, size: tl.constexpr, wanted: tl.constexpr,
    width: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    column, inside = tl.arange(0, width)[None, :], span.inside[:, None]
    if wanted < width:
        inside &= column < wanted
    array += span.first.to(tl.int64) * (heads * size)
    return array + ((span.offset * heads + span.head)[:, None] * size + column), inside


@triton.jit
def by_head(array: tl.tensor, span: Span, length: tl.constexpr) -> tl.tensor:
    """Pointers into a `[heads, length]` array."""
    return array + span.first + (span.head * length + span.offset)


@triton.jit
def by_position(array: tl.tensor, span: Span) -> tl.tensor:
    """One integer for each position. Past the end of the row it is 0, as in an empty range."""
    return tl.load(array + span.first + span.offset, span.inside, 0)


@triton.jit
def square_rows(
    array: tl.tensor, q: Span, heads: tl.constexpr, row_size: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """Pointers to the queries' rows in a `[heads, T, row_size]` array, where `heads` may be 1."""
    rows = q.offset + q.head * (spec.q_len * (heads > 1))
    return array + q.first.to(tl.int64) * row_size + rows.to(tl.int64) * row_size


@triton.jit
def load_keys(at: Arrays, kv: Span, spec: tl.constexpr) -> tl.tensor:
    """Without their scale. In a latent cache, only the part that is also the values."""
    rows = load_part(
        at.key,
        _slots(at, kv, spec),
        spec.stored_heads,
        spec.head_dim,
        spec.key_dim,
        spec.head_width,
    )
    fp8: tl.constexpr = spec.key_format  # Triton 3.6 passes on only a number, or a constexpr
    return _widened(rows, fp8, at, spec)


@triton.jit
def load_rest_of_keys(at: Arrays, kv: Span, spec: tl.constexpr) -> tl.tensor:
    rest: tl.constexpr = spec.head_dim - spec.key_dim
    slots = _slots(at, kv, spec)
    rows = load_part(
        at.key + spec.key_dim, slots, spec.stored_heads, spec.head_dim, rest, spec.rest_width
    )
    fp8: tl.constexpr = spec.key_format
    return _widened(rows, fp8, at, spec)


@triton.jit
def load_values(at: Arrays, kv: Span, spec: tl.constexpr) -> tl.tensor:
    size: tl.constexpr = spec.value_dim
    rows = load_part(
        at.value, _slots(at, kv, spec), spec.stored_heads, size, size, spec.value_width
    )
    fp8: tl.constexpr = spec.value_format
    return _widened(rows, fp8, at, spec)


@triton.jit
def load_scales(
    scale: tl.tensor, strides: tl.constexpr, at: Arrays, kv: Span, spec: tl.constexpr
) -> tl.tensor:
    """One for each key."""
    position = (kv.first + kv.offset).to(tl.int64)
    if spec.page_size > 0:
        scale += _pages(at, kv, spec) * strides.row
        position %= spec.page_size
    return tl.load(scale + position * strides.key, kv.inside, 0)


@triton.jit
def _slots(at: Arrays, kv: Span, spec: tl.constexpr) -> Span:
    """Where these keys lie in the array."""
    if spec.page_size > 0:
        slot = _pages(at, kv, spec) * spec.page_size + (kv.first + kv.offset) % spec.page_size
        slots = Span(kv.first * 0, slot, kv.head, kv.inside)
    else:
        slots = kv
    return slots


@triton.jit
def _pages(at: Arrays, kv: Span, spec: tl.constexpr) -> tl.tensor:
    page = tl.load(at.page_table + (kv.first + kv.offset) // spec.page_size, kv.inside, 0)
    return tl.minimum(tl.maximum(page, 0), spec.pages - 1).to(tl.int64)


@triton.jit
def _widened(rows: tl.tensor, fp8: tl.constexpr, at: Arrays, spec: tl.constexpr) -> tl.tensor:
    """A cache keeps a dtype of its own."""
    if fp8 != "":
        rows = from_fp8(rows, fp8)
    rows = rows.to(at.query.dtype.element_ty)
    if spec.rounds_keys:
        rows = rounded_for_tf32(rows)
    return rows
