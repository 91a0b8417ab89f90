"""Triton source: flash attention's forward pass, and a program for each of its gradients.

`kernels.Kernel` states the maths. Each element of a result is written by one program, which sums in
a fixed order, so results are the same from run to run. Only the gradient of a score function's
large table is not.
"""

import triton
import triton.language as tl

from praxis_cudnn_attn.attention.backends.triton.addressing import (
    Arrays,
    Span,
    at_head,
    by_head,
    by_position,
    first_query,
    key_span,
    load_keys,
    load_part,
    load_rows,
    load_scales,
    load_values,
    query_span,
    square_rows,
    store_rows,
    term_at_head,
)
from praxis_cudnn_attn.attention.backends.triton.logits import (
    for_keys,
    for_queries,
    own_facts,
    probabilities,
    survives,
    term_pointers,
    tile_scores,
    visible,
    weights_below,
    whole,
)
from praxis_cudnn_attn.attention.backends.triton.operations import rounded_for_tf32
from praxis_cudnn_attn.attention.backends.triton.sweep import (
    Tile,
    hull_of_ranges,
    own_place,
    reached_tiles,
    sweep,
)

_LARGEST = tl.constexpr(3.4028234663852886e38)  # in float32


@triton.jit
def forward(
    arrays: Arrays, out: tl.tensor, peak: tl.tensor, rest: tl.tensor, spec: tl.constexpr
) -> None:
    """Each split has results of its own."""
    own = own_place(arrays, spec)
    at, q = at_head(arrays, own.row, own.head, spec), own.span
    held = (load_part(at.query, q, spec.heads, spec.head_dim, spec.key_dim, spec.head_width),)
    if spec.key_dim < spec.head_dim:
        size: tl.constexpr = spec.head_dim - spec.key_dim
        held += (
            load_part(at.query + spec.key_dim, q, spec.heads, spec.head_dim, size, spec.rest_width),
        )  # type: ignore[assignment]

    weighted = tl.full((spec.own, spec.value_width), 0, tl.float32)
    top, total = tl.full((spec.own,), -_LARGEST, tl.float32), tl.full((spec.own,), 0, tl.float32)
    weighted, top, total = sweep(_add_keys, (weighted, top, total), held, at, own, spec)

    # The maximum passes over a NaN, and the sum does not.
    top = tl.where((total != total) & (top <= _LARGEST), total, top)
    top, total = tl.where(total == 0, float("-inf"), top), tl.where(total == 0, 1, total)
    weighted *= (1 / (1 - spec.dropout_rate) / total)[:, None]
    row, start = own.split * spec.batch + own.row, 0
    if spec.is_mixed:  # the results have one row
        row, start = own.split.to(tl.int64), first_query(arrays, own.row, spec)
    out += ((row * spec.q_len + start) * spec.heads + own.head) * spec.value_dim
    store_rows(out, q, weighted, spec.heads, spec.value_dim)
    first = (row * spec.heads + own.head) * spec.q_len + start
    tl.store(by_head(peak + first, q, spec.q_len), top * spec.gain, q.inside)
    tl.store(by_head(rest + first, q, spec.q_len), tl.log(total), q.inside)


@triton.jit
def _add_keys(
    state: tl.tuple, held: tl.tuple, tile: Tile, at: Arrays, spec: tl.constexpr
) -> tl.tuple:
    """The online softmax: sums are kept relative to the largest score so far."""
    weighted, top, total = state
    scores = tl.where(tile.seen, tile.scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = weights_below(scores, new_top[:, None], spec)
    decay = weights_below(top, new_top, spec)
    total = total * decay + tl.sum(weights, 1)
    if spec.dropout_rate > 0:
        weights = tl.where(survives(at, tile.q, tile.kv, spec), weights, 0)
    values = tile.rows if spec.is_latent else load_values(at, tile.kv, spec)
    if spec.value_scale is not None:
        strides: tl.constexpr = spec.value_scale
        scales = load_scales(at.value_scale, strides, at, tile.kv, spec)
        if values.dtype == tl.float16:  # whose range is too small for a weight times a scale
            values = (values.to(tl.float32) * scales[:, None]).to(tl.float16)
        else:
            weights *= scales[None, :]
    return _add_product(weighted * decay[:, None], weights, values, spec), new_top, total


@triton.jit
def query_gradient(arrays: Arrays, d_query: tl.tensor, spec: tl.constexpr) -> None:
    own = own_place(arrays, spec)
    at = at_head(arrays, own.row, own.head, spec)
    blank = tl.full((spec.own, spec.head_width), 0, tl.float32)
    (total,) = sweep(_add_to_queries, (blank,), _held(at, own.span, spec), at, own, spec)
    d_query += (own.row * spec.q_len * spec.heads + own.head) * spec.head_dim
    store_rows(d_query, own.span, total * spec.scale, spec.heads, spec.head_dim)


@triton.jit
def _add_to_queries(
    state: tl.tuple, held: tl.tuple, tile: Tile, at: Arrays, spec: tl.constexpr
) -> tl.tuple:
    _, d_logits, _ = _tile_gradients(held, tile, at, spec)
    return (_add_product(state[0], _d_products(d_logits, tile, at, spec), tile.rows, spec),)


@triton.jit
def key_gradients(arrays: Arrays, d_key: tl.tensor, d_value: tl.tensor, spec: tl.constexpr) -> None:
    """Sums over all query heads that share the keys. Each split has results of its own."""
    own = own_place(arrays, spec)
    at, kv = at_head(arrays, own.row, own.head, spec), own.span
    held = _held(at, kv, spec)
    blank = tl.full(held[0].shape, 0, tl.float32), tl.full(held[1].shape, 0, tl.float32)
    d_keys, d_values = sweep(_add_to_keys, blank, held, at, own, spec)
    row = own.split * spec.batch + own.row
    start = row * spec.kv_len * spec.kv_heads + own.head // spec.group
    store_rows(d_key + start * spec.head_dim, kv, d_keys * spec.scale, spec.kv_heads, spec.head_dim)
    store_rows(d_value + start * spec.value_dim, kv, d_values, spec.kv_heads, spec.value_dim)


@triton.jit
def _add_to_keys(
    state: tl.tuple, held: tl.tuple, tile: Tile, at: Arrays, spec: tl.constexpr
) -> tl.tuple:
    d_keys, d_values = state
    probs, d_logits, d_out = _tile_gradients(held, tile, at, spec)
    d_values = _add_product(d_values, probs, d_out, spec)
    return _add_product(d_keys, _d_products(d_logits, tile, at, spec), tile.rows, spec), d_values


@triton.jit
def bias_gradient(arrays: Arrays, d_bias: tl.tensor, spec: tl.constexpr) -> None:
    """A program takes one tile of the bias, and sums over the rows and heads that share it."""
    number = tl.program_id(0)
    kv = key_span(number % spec.kv_tiles, True, spec)
    q = query_span(number // spec.kv_tiles % spec.q_tiles, True, spec)
    square = (number // spec.kv_tiles // spec.q_tiles).to(tl.int64)
    sharing_heads: tl.constexpr = spec.heads // spec.bias_heads

    total = tl.full((spec.own, spec.step), 0, tl.float32)
    for sharer in tl.range(spec.batch // spec.bias_batch * sharing_heads, num_stages=1):
        row = square // spec.bias_heads + sharer // sharing_heads
        at = at_head(arrays, row, square % spec.bias_heads + sharer % sharing_heads, spec)
        seen = visible(own_facts(at, q, spec), at, q, kv, spec)
        if tl.max(seen.to(tl.int32)) > 0:
            held, keys = _held(at, q, spec), load_keys(at, kv, spec)
            given, scores = tile_scores(held, keys, at, q, kv, spec)
            tile = Tile(given, scores, seen, keys, q, kv)
            d_logits = _tile_gradients(held, tile, at, spec)[1]
            total += tl.where(seen, _d_products(d_logits, tile, at, spec), 0)

    d_bias += square * spec.q_len * spec.kv_len + kv.first
    pointers = square_rows(d_bias, q, 1, spec.kv_len, spec)[:, None] + kv.offset[None, :]
    tl.store(pointers, total.to(d_bias.dtype.element_ty), q.inside[:, None] & kv.inside[None, :])


@triton.jit
def term_gradient(arrays: Arrays, result: tl.tensor, spec: tl.constexpr) -> None:
    """The gradient at one `translate.Site`. `Spec.sums_by` says which form `result` has."""
    own = own_place(arrays, spec)
    at = at_head(arrays, own.row, own.head, spec)
    held, head = _held(at, own.span, spec), own.row * spec.heads + own.head
    if spec.sums_by == "position":
        places: tl.constexpr = spec.table_size
        blank = ()
        for _ in tl.static_range(places):
            blank += (tl.full((spec.own,), 0, tl.float32),)  # type: ignore[assignment]
        sums = sweep(_add_to_positions, blank, held, at, own, spec)
        for place in tl.static_range(places):
            first = result + (head * spec.table_size + place) * spec.own_len
            tl.store(by_head(first, own.span, spec.own_len), sums[place], own.span.inside)
    elif spec.sums_by == "program":
        shape: tl.constexpr = spec.table_rows, spec.table_columns
        (table,) = sweep(_add_to_table, (tl.full(shape, 0, tl.float32),), held, at, own, spec)
        result += (head * spec.own_tiles + own.tile) * table.numel
        rows = tl.arange(0, spec.table_rows)[:, None] * spec.table_columns
        tl.store(result + rows + tl.arange(0, spec.table_columns)[None, :], table)
    else:
        result = term_at_head(result, spec.term, own.row, own.head, spec)
        sweep(_add_to_table, (result,), held, at, own, spec)


@triton.jit
def _add_to_positions(
    state: tl.tuple, held: tl.tuple, tile: Tile, at: Arrays, spec: tl.constexpr
) -> tl.tuple:
    found, seen = _d_lookups(held, tile, at, spec)
    sums = ()
    for place in tl.static_range(len(state)):
        sums += (state[place] + tl.sum(tl.where(seen, found[place], 0), 1),)  # type: ignore[assignment]
    return sums


@triton.jit
def _add_to_table(
    state: tl.tuple, held: tl.tuple, tile: Tile, at: Arrays, spec: tl.constexpr
) -> tl.tuple:
    found, seen = _d_lookups(held, tile, at, spec)
    d_lookup, index = whole(found[0], spec), whole(found[1], spec)
    if spec.sums_by == "logit":
        pointers, _ = term_pointers(state[0], spec.term, tile.q, tile.kv, spec)
        tl.atomic_add(pointers + index, d_lookup, seen, sem="relaxed")
    else:
        state = (_added_by_diagonals(state[0], d_lookup, tl.where(seen, index, -1), spec),)
    return state


@triton.jit
def _d_lookups(held: tl.tuple, tile: Tile, at: Arrays, spec: tl.constexpr) -> tl.tuple:
    """For each logit: what `Translation.sites` gives, and whether it counts."""
    d_logits = _tile_gradients(held, tile, at, spec)[1]
    found = spec.term_pull_back(tile.given, d_logits, at, tile.q, tile.kv, spec)
    return found, tile.seen & for_queries(tile.q.inside, spec) & for_keys(tile.kv.inside, spec)


@triton.jit
def classify(arrays: Arrays, kinds: tl.tensor, spec: tl.constexpr) -> None:
    """Evaluates the mask on each tile that the ranges reach, and writes every tile's kind."""
    own = own_place(arrays, spec)
    at = at_head(arrays, own.row, own.head, spec)
    facts = own_facts(at, own.span, spec)
    stack = own.head // spec.stacked if spec.is_mixed else own.row * spec.heads + own.head
    kinds += (stack * spec.kinds_tiles + own.tile) * spec.other_tiles
    first, end = reached_tiles(hull_of_ranges(at, own.span), spec)
    for base in range(128 * own.split, spec.other_tiles, 128 * spec.splits):
        others = base + tl.arange(0, 128)
        is_beyond = (others < first) | ((others >= end) & (others < spec.other_tiles))
        tl.store(kinds + others, tl.full((128,), 0, tl.int8), is_beyond)
    for other in range(first + own.split, end, spec.splits):
        seen, kv = tl.full((spec.own, spec.step), 0, tl.int32), key_span(other, True, spec)
        for head in range(spec.heads_a_kind):
            of_head = at_head(arrays, own.row, own.head + head, spec)
            seen += visible(facts, of_head, own.span, kv, spec).to(tl.int32)
        count = tl.sum(tl.sum(seen, 1))
        is_full = count == spec.own * spec.step * spec.heads_a_kind
        kind = (count > 0).to(tl.int8) + is_full.to(tl.int8)
        tl.store(kinds + other, kind)  # EMPTY, EDGE and FULL are 0, 1 and 2


@triton.jit
def _held(at: Arrays, own: Span, spec: tl.constexpr) -> tl.tuple:
    """What a backward program loads once: its keys and values, or its queries' side of the pass."""
    if spec.by_keys:  # a key that no query sees may hold NaN
        is_used = by_position(at.end, own) > 0
        if spec.unused_from == "flags":
            is_used &= by_position(at.unused, own) == 0
        used = Span(own.first, own.offset, own.head, is_used)
        held = load_keys(at, used, spec), load_values(at, used, spec)
    else:
        queries = load_rows(at.query, own, spec.heads, spec.head_dim, spec.head_width)
        held = queries, _for_each_query(at, own, spec)
    return held


@triton.jit
def _for_each_query(at: Arrays, q: Span, spec: tl.constexpr) -> tl.tuple:
    d_out = load_rows(at.d_out, q, spec.heads, spec.value_dim, spec.value_width)
    level = for_queries(tl.load(by_head(at.level, q, spec.q_len), q.inside, 0.0), spec)
    rest = for_queries(tl.load(by_head(at.rest, q, spec.q_len), q.inside, 0.0), spec)
    delta = for_queries(tl.load(by_head(at.delta, q, spec.q_len), q.inside, 0.0), spec)
    return d_out, level, rest, delta


@triton.jit
def _tile_gradients(held: tl.tuple, tile: Tile, at: Arrays, spec: tl.constexpr) -> tl.tuple:
    """The probabilities after dropout, the gradient of the logits before the cap, and `d_out`."""
    if spec.by_keys:
        d_out, level, rest, delta = _for_each_query(at, tile.q, spec)
        d_probs = tl.dot(held[1], tl.trans(d_out), input_precision=spec.precision)
    else:
        d_out, level, rest, delta = held[1]
        values = load_values(at, tile.kv, spec)
        d_probs = tl.dot(d_out, tl.trans(values), input_precision=spec.precision)
    probs = tl.where(tile.seen, probabilities(tile.scores, level, rest, spec), 0)
    kept = probs
    if spec.dropout_rate > 0:
        factor = tl.where(survives(at, tile.q, tile.kv, spec), 1 / (1 - spec.dropout_rate), 0.0)
        kept, d_probs = probs * factor, d_probs * factor
    if spec.logit_cap > 0:
        probs *= 1 - tile.scores * tile.scores
    d_logits = probs * (d_probs - delta)
    if spec.by_keys and spec.unused_from == "queries":  # the held keys could not ask them
        d_logits = tl.where(tile.seen, d_logits, 0)
    return kept, d_logits, d_out


@triton.jit
def _d_products(d_logits: tl.tensor, tile: Tile, at: Arrays, spec: tl.constexpr) -> tl.tensor:
    """Carries the gradient back through the score function, which may be NaN on hidden logits."""
    if spec.score_function is not None:
        d_logits = spec.score_pull_back(tile.given, d_logits, at, tile.q, tile.kv, spec)
        d_logits = tl.where(tile.seen, d_logits, 0)
    return d_logits


@triton.jit
def _add_product(
    total: tl.tensor, weights: tl.tensor, rows: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    if rows.dtype == tl.float32 and spec.precision == "tf32":
        weights = rounded_for_tf32(weights)
    return tl.dot(weights.to(rows.dtype), rows, total, input_precision=spec.precision)


@triton.jit
def _added_by_diagonals(
    table: tl.tensor, values: tl.tensor, index: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Adds a tile's gradients to the entries of the table that its logits read.

    A bias by distance reads one entry all along a diagonal. So the tile is skewed, until each row
    holds two of its diagonals, and a row's sums go to the table in the place of its logits.

    `index` is -1 for a logit that does not count. Any other pattern only takes more turns.
    """
    rows = (tl.arange(0, spec.own)[:, None] + tl.arange(0, spec.step)[None, :]) % spec.own
    values, index = tl.gather(values, rows, 0), tl.gather(index, rows, 0)
    highest = tl.max(index, 1)
    while tl.max(highest) >= 0:
        lowest = tl.min(index.to(tl.uint32), 1).to(tl.int32)  # where -1 is the largest
        is_high, is_low = index == highest[:, None], index == lowest[:, None]
        lowest = tl.where(lowest == highest, -1, lowest)
        table = _with_sums(table, highest, tl.sum(tl.where(is_high, values, 0), 1), spec)
        table = _with_sums(table, lowest, tl.sum(tl.where(is_low, values, 0), 1), spec)
        index = tl.where(is_high | is_low, -1, index)
        highest = tl.max(index, 1)
    return table


@triton.jit
def _with_sums(
    table: tl.tensor, entries: tl.tensor, sums: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """A program's own table is a matrix, to which the tensor cores add in a fixed order."""
    if spec.sums_by == "diagonal":
        tl.atomic_add(table + entries, sums, entries >= 0, sem="relaxed")
    else:
        # The row of entry -1 is -1, which is none.
        row, column = entries >> spec.table_column_bits, entries & (spec.table_columns - 1)
        in_row = tl.arange(0, spec.table_rows)[:, None] == row[None, :]
        in_column = (column[:, None] == tl.arange(0, spec.table_columns)[None, :]).to(tl.float32)
        # They multiply only 11 bits. That is more than 16-bit inputs have, and float32 takes two.
        coarse = (rounded_for_tf32(sums).to(tl.int32, bitcast=True) & -0x2000).to(
            tl.float32, bitcast=True
        )
        for part in tl.static_range(2 if spec.is_float32 else 1):
            weights = tl.where(in_row, (sums - coarse if part else coarse)[None, :], 0)
            table = tl.dot(weights, in_column, table, input_precision="tf32")
    return table
