"""Triton source: where a program's arrays lie, and how it loads and stores their tiles.

Keys and values are loaded from any `kv_cache.Cache`. Numbers of 8 bits are widened in registers.
Their scales multiply a tile's logits and weights, which are far fewer than its numbers.

Here and in the other modules of Triton source, `inputs` is the `Arrays` as a program gets them, and
`arrays` is the same after `move_to_head`. `q` and `kv` are the spans of a tile's queries and keys.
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

    # For a cache.
    page_table: Any  # [B,S/page_size]
    first_head: Any  # [1]: the key head of the first query head, if not all are read
    key_scale: Any  # [#B,#S,#K], or likewise by page
    value_scale: Any
    query_starts: Any  # [B+1], in a mixed batch
    places: Any  # [places,2]: the row, and the tile of that row, that each program takes

    bias: Any  # [#B,#N,T,S]
    dense: Any  # [#B,#N,T,S/8]: a bit for each key

    # From the mask's analysis. A position of the own side meets only those of the other side that
    # lie in its range, from `start` up to `end`, and that have its label.
    start: Any  # [B,own side]
    end: Any  # [B,own side]
    exact: Any  # [B,own side]: whether the position meets all of its range
    own_labels: Any  # [B,own side]
    other_labels: Any  # [B,other side]
    first_query: Any  # [B,S]: the start of each key's range, for a prefix
    unused: Any  # [B,#K,S]: whether no query sees the key
    lowest_labels: Any  # [B,other side/16]: the bounds of `other_labels`, in groups
    highest_labels: Any
    kinds: Any  # [#B,#stacks,own tiles,other tiles]: whether each tile is empty, an edge or full

    # Random words, for dropout.
    q_noise: Any  # [B,N,T]
    kv_noise: Any  # [S]

    # For the backward pass.
    d_out: Any  # [B,T,N,V]
    level: Any  # [B,N,T]: the `peak` of the log-sum-exp, as a score
    rest: Any  # [B,N,T]: the `rest` of the log-sum-exp, in base 2
    delta: Any  # [B,N,T]: as in `kernels.Kernel`

    terms: Any  # a tuple, in the order of `Spec.strides`


class Span(NamedTuple):
    """The positions and heads of a tile's queries, or of its keys.

    From one tile of a sweep to the next only `first` changes, so an address costs one addition.
    The other fields are vectors, with an entry for each query or key.
    """

    first: Any  # the first position
    offset: Any  # the position, counted from `first`
    head: Any  # the head, counted from the first of the stack
    inside: Any  # False past the end of the row


@triton.jit
def move_to_head(inputs: Arrays, row: tl.tensor, head: tl.tensor, spec: tl.constexpr) -> Arrays:
    """Moves each pointer to the entries of one row and query head.

    `row` and `head` must be int64, so that no offset overflows.
    """
    first_token = first_token_of_row(inputs, row, spec)
    query_index = first_token * spec.heads + head
    own_offset = first_token if spec.is_mixed else row * spec.own_len

    key_head = head // spec.group
    if spec.stored_heads > spec.kv_heads:
        key_head += tl.load(inputs.first_head)
    key_index = key_head
    if spec.page_size == 0:  # otherwise the page table says where the row's keys lie
        key_index += row * spec.kv_len * spec.stored_heads

    per_query_offset = (row * spec.heads + head) * spec.q_len
    bias_index = _flat_index(row, head, spec.bias_batch, spec.bias_heads)
    dense_index = _flat_index(row, head, spec.dense_batch, spec.dense_heads)
    kinds_index = _flat_index(row, head // spec.stacked, spec.kinds_batch, spec.kinds_stacks)
    # Triton 3.6 can pass a function only a number or a constexpr, and no other field of `spec`.
    key_strides: tl.constexpr = spec.key_scale
    value_strides: tl.constexpr = spec.value_scale

    return Arrays(
        query=inputs.query + query_index * spec.head_dim,
        key=inputs.key + key_index * spec.head_dim,
        value=inputs.value + key_index * spec.value_dim,
        page_table=inputs.page_table + row * spec.pages_per_row,
        first_head=inputs.first_head,
        key_scale=_scale_at_head(inputs.key_scale, row, key_head, key_strides, spec),
        value_scale=_scale_at_head(inputs.value_scale, row, key_head, value_strides, spec),
        query_starts=inputs.query_starts,
        places=inputs.places,
        bias=inputs.bias + bias_index * spec.q_len * spec.kv_len,
        dense=(
            inputs.dense.to(tl.pointer_type(tl.int32)) + dense_index * spec.q_len * spec.dense_words
        ),
        start=inputs.start + own_offset,
        end=inputs.end + own_offset,
        exact=inputs.exact + own_offset,
        own_labels=inputs.own_labels + own_offset,
        other_labels=inputs.other_labels + row * spec.other_len,
        first_query=inputs.first_query + row * spec.kv_len,
        unused=(
            inputs.unused
            + _flat_index(row, head // spec.group, spec.batch, spec.unused_heads) * spec.kv_len
        ),
        lowest_labels=inputs.lowest_labels + row * spec.label_groups,
        highest_labels=inputs.highest_labels + row * spec.label_groups,
        kinds=inputs.kinds + kinds_index * spec.kinds_tiles * spec.other_tiles,
        q_noise=inputs.q_noise + per_query_offset,
        kv_noise=inputs.kv_noise,
        d_out=inputs.d_out + query_index * spec.value_dim,
        level=inputs.level + per_query_offset,
        rest=inputs.rest + per_query_offset,
        delta=inputs.delta + per_query_offset,
        terms=_terms_at_head(inputs.terms, row, head, first_token, spec),
    )


@triton.jit
def first_token_of_row(inputs: Arrays, row: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Returns the number of a row's first query, counted through the queries of all rows."""
    return tl.load(inputs.query_starts + row).to(tl.int64) if spec.is_mixed else row * spec.q_len


@triton.jit
def _scale_at_head(
    scale: tl.tensor, row: tl.tensor, key_head: tl.tensor, strides: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """Moves the pointer to a cache's scale to one key head, and without pages to one row too."""
    if strides is not None:
        scale += key_head * strides.head
        if spec.page_size == 0:
            scale += row * strides.row
    return scale


@triton.jit
def _terms_at_head(
    terms: tl.tuple, row: tl.tensor, head: tl.tensor, first_token: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """Moves the pointer to each term to one row and query head."""
    moved = ()
    for number in tl.static_range(len(terms)):
        term = term_at_head(terms[number], number, row, head, spec)
        if spec.is_mixed:
            term += first_token * spec.strides[number].query
        moved += (term,)  # type: ignore[assignment]
    return moved


@triton.jit
def term_at_head(
    term: tl.tensor, number: tl.constexpr, row: tl.tensor, head: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Moves a pointer to the term with this number, or to its gradient, to one row and head."""
    return term + (row * spec.strides[number].row + head * spec.strides[number].head)


@triton.jit
def _flat_index(
    row: tl.tensor, head: tl.tensor, batch: tl.constexpr, heads: tl.constexpr
) -> tl.tensor:
    """Returns the flat index into the axes `[batch, heads]`, where an axis of 1 is broadcast."""
    row_stride: tl.constexpr = heads if batch > 1 else 0
    head_stride: tl.constexpr = 1 if heads > 1 else 0
    return row * row_stride + head * head_stride


@triton.jit
def query_span(tile: tl.tensor, may_overrun: tl.constexpr, spec: tl.constexpr) -> Span:
    """Returns the span of the tile of queries with this number.

    `may_overrun` says whether the tile can reach past the end of the row.
    """
    return _span(tile, spec.q_tile, spec.q_len, spec.stacked, may_overrun)


@triton.jit
def key_span(tile: tl.tensor, may_overrun: tl.constexpr, spec: tl.constexpr) -> Span:
    """Returns the span of the tile of keys with this number, as `query_span` does for queries."""
    return _span(tile, spec.kv_tile, spec.kv_len, 1, may_overrun)


@triton.jit
def _span(
    tile: tl.tensor,
    size: tl.constexpr,
    length: tl.constexpr,
    stacked: tl.constexpr,
    may_overrun: tl.constexpr,
) -> Span:
    """Returns a tile of `size` entries, from a list of `length` positions × `stacked` heads."""
    index = tl.arange(0, size)
    if size % stacked == 0:
        first = tile * (size // stacked)
    else:  # the tile may start part of the way through a position's heads
        first = tile * size // stacked
        index += tile * size % stacked

    offset = index
    head = tl.full((size,), 0, tl.int32)
    if stacked > 1:
        offset = index // stacked
        head = index % stacked

    inside = tl.full((size,), True, tl.int1)  # the compiler drops a constant mask
    if may_overrun and length * stacked % size > 0:
        inside = offset < length - first
    return Span(first, offset, head, inside)


@triton.jit
def load_rows(
    array: tl.tensor, span: Span, heads: tl.constexpr, size: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """Loads a `[span, width]` tile of a `[length, heads, size]` array, with 0 outside the array."""
    return load_part_of_rows(array, span, heads, size, size, width)


@triton.jit
def load_part_of_rows(
    array: tl.tensor,
    span: Span,
    heads: tl.constexpr,
    size: tl.constexpr,
    wanted: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """Loads a tile as `load_rows` does, but only the first `wanted` numbers of each head."""
    pointers, inside = _row_pointers(array, span, heads, size, wanted, width)
    return tl.load(pointers, inside, 0)


@triton.jit
def store_rows(
    array: tl.tensor, span: Span, tile: tl.tensor, heads: tl.constexpr, size: tl.constexpr
) -> None:
    """Stores a tile in a `[length, heads, size]` array, in the array's dtype."""
    pointers, inside = _row_pointers(array, span, heads, size, size, tile.shape[1])
    tl.store(pointers, tile.to(array.dtype.element_ty), inside)


@triton.jit
def _row_pointers(
    array: tl.tensor,
    span: Span,
    heads: tl.constexpr,
    size: tl.constexpr,
    wanted: tl.constexpr,
    width: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the pointers of the tile that `load_part_of_rows` describes, and which are valid."""
    column = tl.arange(0, width)[None, :]
    inside = span.inside[:, None]
    if wanted < width:
        inside &= column < wanted
    array += span.first.to(tl.int64) * (heads * size)
    row_start = (span.offset * heads + span.head)[:, None] * size
    return array + (row_start + column), inside


@triton.jit
def entry_pointers(array: tl.tensor, span: Span, length: tl.constexpr) -> tl.tensor:
    """Returns pointers to a span's entries in a `[heads, length]` array."""
    return array + span.first + (span.head * length + span.offset)


@triton.jit
def load_by_position(array: tl.tensor, span: Span) -> tl.tensor:
    """Loads a span's entries from an array that has one integer for each position.

    Past the end of the row they are 0, so a range that is loaded there is empty.
    """
    return tl.load(array + span.first + span.offset, span.inside, 0)


@triton.jit
def matrix_row_pointers(
    array: tl.tensor, q: Span, heads: tl.constexpr, row_size: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """Returns pointers to the queries' rows in a `[heads, T, row_size]` array. `heads` may be 1."""
    head_stride: tl.constexpr = spec.q_len if heads > 1 else 0
    rows = q.offset + q.head * head_stride
    return array + q.first.to(tl.int64) * row_size + rows.to(tl.int64) * row_size


@triton.jit
def load_keys(arrays: Arrays, kv: Span, spec: tl.constexpr) -> tl.tensor:
    """Loads a tile of keys, without their scale.

    From a latent cache it loads only the part that is also the values.
    """
    slots = _storage_slots(arrays, kv, spec)
    rows = load_part_of_rows(
        arrays.key, slots, spec.stored_heads, spec.head_dim, spec.key_dim, spec.head_width
    )
    fp8_format: tl.constexpr = spec.key_format  # Triton 3.6 can pass a string only as a constexpr
    return _to_query_dtype(rows, fp8_format, arrays, spec)


@triton.jit
def load_rest_of_keys(arrays: Arrays, kv: Span, spec: tl.constexpr) -> tl.tensor:
    """Loads the part of a latent cache's keys that `load_keys` leaves out."""
    rest_dim: tl.constexpr = spec.head_dim - spec.key_dim
    slots = _storage_slots(arrays, kv, spec)
    rest = arrays.key + spec.key_dim
    rows = load_part_of_rows(
        rest, slots, spec.stored_heads, spec.head_dim, rest_dim, spec.rest_width
    )
    fp8_format: tl.constexpr = spec.key_format
    return _to_query_dtype(rows, fp8_format, arrays, spec)


@triton.jit
def load_values(arrays: Arrays, kv: Span, spec: tl.constexpr) -> tl.tensor:
    """Loads a tile of values, without their scale."""
    slots = _storage_slots(arrays, kv, spec)
    rows = load_rows(arrays.value, slots, spec.stored_heads, spec.value_dim, spec.value_width)
    fp8_format: tl.constexpr = spec.value_format
    return _to_query_dtype(rows, fp8_format, arrays, spec)


@triton.jit
def load_scales(
    scale: tl.tensor, strides: tl.constexpr, arrays: Arrays, kv: Span, spec: tl.constexpr
) -> tl.tensor:
    """Loads a vector with the scale of each key, or of each value, in a span."""
    position = (kv.first + kv.offset).to(tl.int64)
    if spec.page_size > 0:
        scale += _load_pages(arrays, kv, spec) * strides.row
        position %= spec.page_size
    return tl.load(scale + position * strides.key, kv.inside, 0)


@triton.jit
def _storage_slots(arrays: Arrays, kv: Span, spec: tl.constexpr) -> Span:
    """Returns where a span's keys lie in their array. Without pages, that is the span itself."""
    if spec.page_size > 0:
        page_start = _load_pages(arrays, kv, spec) * spec.page_size
        slot = page_start + (kv.first + kv.offset) % spec.page_size
        slots = Span(kv.first * 0, slot, kv.head, kv.inside)
    else:
        slots = kv
    return slots


@triton.jit
def _load_pages(arrays: Arrays, kv: Span, spec: tl.constexpr) -> tl.tensor:
    """Loads the number of each key's page. An unused entry may be anything, so it is clipped."""
    page = tl.load(arrays.page_table + (kv.first + kv.offset) // spec.page_size, kv.inside, 0)
    return tl.minimum(tl.maximum(page, 0), spec.pages - 1).to(tl.int64)


@triton.jit
def _to_query_dtype(
    rows: tl.tensor, fp8_format: tl.constexpr, arrays: Arrays, spec: tl.constexpr
) -> tl.tensor:
    """Converts keys or values to the queries' dtype, since a cache may have a dtype of its own."""
    if fp8_format != "":
        rows = from_fp8(rows, fp8_format)
    rows = rows.to(arrays.query.dtype.element_ty)
    if spec.rounds_keys:
        rows = rounded_for_tf32(rows)
    return rows
