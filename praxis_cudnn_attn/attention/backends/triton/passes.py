"""Triton source: flash attention's forward pass, and a program for each field of `Grads`.

`kernels.Kernel` states the maths. Each public function here is a program, and most of them give
`sweep` an `_add_…` function, which adds one tile to their sums.

Each element of a result is written by one program, which sums in a fixed order, so results are the
same from run to run. The exception is a score function's table whose gradient needs atomics.
"""

import triton
import triton.language as tl

from praxis_cudnn_attn.attention.backends.triton.addressing import (
    Arrays,
    Span,
    entry_pointers,
    first_token_of_row,
    key_span,
    load_by_position,
    load_keys,
    load_part_of_rows,
    load_rows,
    load_scales,
    load_values,
    matrix_row_pointers,
    move_to_head,
    query_span,
    store_rows,
    term_at_head,
)
from praxis_cudnn_attn.attention.backends.triton.logits import (
    along_keys,
    along_queries,
    broadcast_to_tile,
    load_ranges_and_labels,
    probabilities,
    relative_weights,
    survives_dropout,
    term_pointers,
    tile_scores,
    visible,
)
from praxis_cudnn_attn.attention.backends.triton.operations import rounded_for_tf32
from praxis_cudnn_attn.attention.backends.triton.sweep import (
    Tile,
    assigned_work,
    hull_of_ranges,
    reached_tiles,
    sweep,
)

_FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)


@triton.jit
def forward(
    inputs: Arrays, out: tl.tensor, peak: tl.tensor, rest: tl.tensor, spec: tl.constexpr
) -> None:
    """Writes the output and the log-sum-exp of one tile of queries.

    Each split writes results of its own, which the caller merges.

    Args:
      inputs: The call's arrays.
      out: The `[splits·B,T,N,V]` output. In a mixed batch, B is 1 in all three results.
      peak: The `[splits·B,N,T]` largest logits, which are the first part of the log-sum-exp.
      rest: The second part of the log-sum-exp, in the same shape.
      spec: The program's constants.
    """
    work = assigned_work(inputs, spec)
    arrays = move_to_head(inputs, work.row, work.head, spec)
    q = work.span
    held = _load_queries_in_parts(arrays, q, spec)

    weighted = tl.full((spec.own, spec.value_width), 0, tl.float32)
    top = tl.full((spec.own,), -_FLOAT32_MAX, tl.float32)
    total = tl.full((spec.own,), 0, tl.float32)
    weighted, top, total = sweep(_add_to_softmax, (weighted, top, total), held, arrays, work, spec)

    # The maximum ignores a NaN and the sum does not, so the peak takes its NaN from the sum.
    top = tl.where((total != total) & (top <= _FLOAT32_MAX), total, top)
    sees_nothing = total == 0
    top = tl.where(sees_nothing, float("-inf"), top)
    total = tl.where(sees_nothing, 1, total)
    weighted *= (1 / (1 - spec.dropout_rate) / total)[:, None]

    result_row = work.split * spec.batch + work.row
    first_token = 0
    if spec.is_mixed:  # each split's results have one row, which holds all the tokens
        result_row = work.split.to(tl.int64)
        first_token = first_token_of_row(inputs, work.row, spec)
    out += ((result_row * spec.q_len + first_token) * spec.heads + work.head) * spec.value_dim
    store_rows(out, q, weighted, spec.heads, spec.value_dim)
    lse_offset = (result_row * spec.heads + work.head) * spec.q_len + first_token
    tl.store(entry_pointers(peak + lse_offset, q, spec.q_len), top * spec.gain, q.inside)
    tl.store(entry_pointers(rest + lse_offset, q, spec.q_len), tl.log(total), q.inside)


@triton.jit
def _load_queries_in_parts(arrays: Arrays, q: Span, spec: tl.constexpr) -> tl.tuple:
    """Loads a tile of queries as a tuple of one part, or of two to match a latent cache's keys."""
    main = load_part_of_rows(
        arrays.query, q, spec.heads, spec.head_dim, spec.key_dim, spec.head_width
    )
    parts = (main,)
    if spec.key_dim < spec.head_dim:
        rest_dim: tl.constexpr = spec.head_dim - spec.key_dim
        rest = load_part_of_rows(
            arrays.query + spec.key_dim, q, spec.heads, spec.head_dim, rest_dim, spec.rest_width
        )
        parts += (rest,)  # type: ignore[assignment]
    return parts


@triton.jit
def _add_to_softmax(
    state: tl.tuple, held: tl.tuple, tile: Tile, arrays: Arrays, spec: tl.constexpr
) -> tl.tuple:
    """Takes one step of the online softmax.

    For each query, the state is the weighted sum of the values, the largest score so far, and the
    sum of the weights. Both sums are kept relative to that largest score.
    """
    weighted, top, total = state
    scores = tl.where(tile.seen, tile.scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = relative_weights(scores, new_top[:, None], spec)
    decay = relative_weights(top, new_top, spec)
    total = total * decay + tl.sum(weights, 1)
    if spec.dropout_rate > 0:
        weights = tl.where(survives_dropout(arrays, tile.q, tile.kv, spec), weights, 0)

    values = tile.other_rows if spec.is_latent else load_values(arrays, tile.kv, spec)
    if spec.value_scale is not None:
        strides: tl.constexpr = spec.value_scale
        scales = load_scales(arrays.value_scale, strides, arrays, tile.kv, spec)
        if values.dtype == tl.float16:  # its range is too small for a weight times a scale
            values = (values.to(tl.float32) * scales[:, None]).to(tl.float16)
        else:
            weights *= scales[None, :]
    weighted = _add_product(weighted * decay[:, None], weights, values, spec)
    return weighted, new_top, total


@triton.jit
def query_gradient(inputs: Arrays, d_query: tl.tensor, spec: tl.constexpr) -> None:
    """Writes the gradient of one tile of queries."""
    work = assigned_work(inputs, spec)
    arrays = move_to_head(inputs, work.row, work.head, spec)
    zeros = tl.full((spec.own, spec.head_width), 0, tl.float32)
    held = _load_own_side(arrays, work.span, spec)
    (total,) = sweep(_add_to_query_gradient, (zeros,), held, arrays, work, spec)

    d_query += (work.row * spec.q_len * spec.heads + work.head) * spec.head_dim
    store_rows(d_query, work.span, total * spec.scale, spec.heads, spec.head_dim)


@triton.jit
def _add_to_query_gradient(
    state: tl.tuple, held: tl.tuple, tile: Tile, arrays: Arrays, spec: tl.constexpr
) -> tl.tuple:
    (total,) = state
    _, d_logits, _ = _tile_gradients(held, tile, arrays, spec)
    d_products = _through_score_function(d_logits, tile, arrays, spec)
    return (_add_product(total, d_products, tile.other_rows, spec),)


@triton.jit
def key_gradients(inputs: Arrays, d_key: tl.tensor, d_value: tl.tensor, spec: tl.constexpr) -> None:
    """Writes the gradients of one tile of keys and of their values.

    They are summed over all the query heads that share the keys. Each split writes results of its
    own, along an extra first axis, and the caller adds them up.
    """
    work = assigned_work(inputs, spec)
    arrays = move_to_head(inputs, work.row, work.head, spec)
    kv = work.span
    held = _load_own_side(arrays, kv, spec)
    d_keys = tl.full(held[0].shape, 0, tl.float32)
    d_values = tl.full(held[1].shape, 0, tl.float32)
    d_keys, d_values = sweep(_add_to_key_gradients, (d_keys, d_values), held, arrays, work, spec)

    result_row = work.split * spec.batch + work.row
    key_index = result_row * spec.kv_len * spec.kv_heads + work.head // spec.group
    d_key += key_index * spec.head_dim
    store_rows(d_key, kv, d_keys * spec.scale, spec.kv_heads, spec.head_dim)
    d_value += key_index * spec.value_dim
    store_rows(d_value, kv, d_values, spec.kv_heads, spec.value_dim)


@triton.jit
def _add_to_key_gradients(
    state: tl.tuple, held: tl.tuple, tile: Tile, arrays: Arrays, spec: tl.constexpr
) -> tl.tuple:
    d_keys, d_values = state
    probs, d_logits, d_out = _tile_gradients(held, tile, arrays, spec)
    d_values = _add_product(d_values, probs, d_out, spec)
    d_products = _through_score_function(d_logits, tile, arrays, spec)
    d_keys = _add_product(d_keys, d_products, tile.other_rows, spec)
    return d_keys, d_values


@triton.jit
def bias_gradient(inputs: Arrays, d_bias: tl.tensor, spec: tl.constexpr) -> None:
    """Writes the gradient of one tile of the bias, summed over the rows and heads that share it."""
    number = tl.program_id(0)
    kv = key_span(number % spec.kv_tiles, may_overrun=True, spec=spec)
    q = query_span(number // spec.kv_tiles % spec.q_tiles, may_overrun=True, spec=spec)
    matrix = (number // spec.kv_tiles // spec.q_tiles).to(tl.int64)  # among the bias's T×S matrices
    sharing_rows: tl.constexpr = spec.batch // spec.bias_batch
    sharing_heads: tl.constexpr = spec.heads // spec.bias_heads

    total = tl.full((spec.own, spec.step), 0, tl.float32)
    for sharer in tl.range(sharing_rows * sharing_heads, num_stages=1):
        # In each sum one part is 0, since the bias either has that axis or is shared along it.
        row = matrix // spec.bias_heads + sharer // sharing_heads
        head = matrix % spec.bias_heads + sharer % sharing_heads
        arrays = move_to_head(inputs, row, head, spec)
        seen = visible(load_ranges_and_labels(arrays, q, spec), arrays, q, kv, spec)
        if tl.max(seen.to(tl.int32)) > 0:
            held = _load_own_side(arrays, q, spec)
            keys = load_keys(arrays, kv, spec)
            raw_scores, scores = tile_scores(held, keys, arrays, q, kv, spec)
            tile = Tile(raw_scores, scores, seen, keys, q, kv)
            d_logits = _tile_gradients(held, tile, arrays, spec)[1]
            total += tl.where(seen, _through_score_function(d_logits, tile, arrays, spec), 0)

    d_bias += matrix * spec.q_len * spec.kv_len + kv.first
    pointers = matrix_row_pointers(d_bias, q, 1, spec.kv_len, spec)[:, None] + kv.offset[None, :]
    tl.store(pointers, total.to(d_bias.dtype.element_ty), q.inside[:, None] & kv.inside[None, :])


@triton.jit
def exact_delta(inputs: Arrays, delta: tl.tensor, spec: tl.constexpr) -> None:
    """Writes one tile of queries' `Grads.delta`, which is a sum over this call's keys."""
    work = assigned_work(inputs, spec)
    arrays = move_to_head(inputs, work.row, work.head, spec)
    held = _load_own_side(arrays, work.span, spec)
    zeros = tl.full((spec.own,), 0, tl.float32)
    (total,) = sweep(_add_to_delta, (zeros,), held, arrays, work, spec)

    delta += (work.row * spec.heads + work.head) * spec.q_len
    tl.store(entry_pointers(delta, work.span, spec.q_len), total, work.span.inside)


@triton.jit
def _add_to_delta(
    state: tl.tuple, held: tl.tuple, tile: Tile, arrays: Arrays, spec: tl.constexpr
) -> tl.tuple:
    (total,) = state
    kept_probs, _, d_out = _tile_gradients(held, tile, arrays, spec)
    values = load_values(arrays, tile.kv, spec)
    d_probs = tl.dot(d_out, tl.trans(values), input_precision=spec.precision)
    return (total + tl.sum(kept_probs * d_probs, 1),)


@triton.jit
def term_gradient(inputs: Arrays, result: tl.tensor, spec: tl.constexpr) -> None:
    """Sums one own tile's part of the gradient at one `translate.Site` of the score function.

    `Spec.sums_by` says how the sums are made, and so which shape `result` has:

        "position"  For lookups at fixed indices. Each own position has a sum for each lookup, and
                    `result` is `[B,N,lookups,own side]`.
        "program"   For a small table. Each program sums into a table of its own, and `result` is
                    `[B,N,own tiles,entries]`.
        "diagonal"  For a larger table. `result` has the term's shape and starts as zeros. It gets
                    an atomic sum for each diagonal of a tile.
        "logit"     The same, if few logits share an entry. It gets an atomic sum for each logit.
    """
    work = assigned_work(inputs, spec)
    arrays = move_to_head(inputs, work.row, work.head, spec)
    held = _load_own_side(arrays, work.span, spec)
    head_index = work.row * spec.heads + work.head

    if spec.sums_by == "position":
        lookups: tl.constexpr = spec.table_size
        zeros = ()
        for _ in tl.static_range(lookups):
            zeros += (tl.full((spec.own,), 0, tl.float32),)  # type: ignore[assignment]
        sums = sweep(_add_to_position_sums, zeros, held, arrays, work, spec)
        for lookup in tl.static_range(lookups):
            first = result + (head_index * lookups + lookup) * spec.own_len
            tl.store(entry_pointers(first, work.span, spec.own_len), sums[lookup], work.span.inside)
    elif spec.sums_by == "program":
        table = tl.full((spec.table_rows, spec.table_columns), 0, tl.float32)
        (table,) = sweep(_add_to_table, (table,), held, arrays, work, spec)
        result += (head_index * spec.own_tiles + work.tile) * table.numel
        row_starts = tl.arange(0, spec.table_rows)[:, None] * spec.table_columns
        tl.store(result + row_starts + tl.arange(0, spec.table_columns)[None, :], table)
    else:
        result = term_at_head(result, spec.term, work.row, work.head, spec)
        sweep(_add_to_table, (result,), held, arrays, work, spec)


@triton.jit
def _add_to_position_sums(
    state: tl.tuple, held: tl.tuple, tile: Tile, arrays: Arrays, spec: tl.constexpr
) -> tl.tuple:
    """Adds a tile to the state, which has a vector over the own positions for each lookup."""
    d_lookups, is_counted = _site_gradients(held, tile, arrays, spec)
    sums = ()
    for lookup in tl.static_range(len(state)):
        of_this_tile = tl.sum(tl.where(is_counted, d_lookups[lookup], 0), 1)
        sums += (state[lookup] + of_this_tile,)  # type: ignore[assignment]
    return sums


@triton.jit
def _add_to_table(
    state: tl.tuple, held: tl.tuple, tile: Tile, arrays: Arrays, spec: tl.constexpr
) -> tl.tuple:
    """Adds a tile to a table's gradient. The state is that gradient, or else a pointer to it."""
    (table,) = state
    gradient_and_index, is_counted = _site_gradients(held, tile, arrays, spec)
    d_lookup = broadcast_to_tile(gradient_and_index[0], spec)
    index = broadcast_to_tile(gradient_and_index[1], spec)
    if spec.sums_by == "logit":
        pointers, _ = term_pointers(table, spec.term, tile.q, tile.kv, spec)
        tl.atomic_add(pointers + index, d_lookup, is_counted, sem="relaxed")
    else:
        table = _add_by_diagonals(table, d_lookup, tl.where(is_counted, index, -1), spec)
    return (table,)


@triton.jit
def _site_gradients(held: tl.tuple, tile: Tile, arrays: Arrays, spec: tl.constexpr) -> tl.tuple:
    """Returns the results of the site's function in `Translation.sites`, and which logits count."""
    _, d_logits, _ = _tile_gradients(held, tile, arrays, spec)
    results = spec.term_pull_back(tile.raw_scores, d_logits, arrays, tile.q, tile.kv, spec)
    is_counted = tile.seen & along_queries(tile.q.inside, spec) & along_keys(tile.kv.inside, spec)
    return results, is_counted


@triton.jit
def classify(inputs: Arrays, kinds: tl.tensor, spec: tl.constexpr) -> None:
    """Writes the kind of each tile in the sweep of one tile of queries, for a mask function.

    The mask is evaluated on each tile that the ranges reach. The others are empty.
    """
    work = assigned_work(inputs, spec)
    arrays = move_to_head(inputs, work.row, work.head, spec)
    ranges_and_labels = load_ranges_and_labels(arrays, work.span, spec)
    stack = work.head // spec.stacked if spec.is_mixed else work.row * spec.heads + work.head
    kinds += (stack * spec.kinds_tiles + work.tile) * spec.other_tiles
    first, end = reached_tiles(hull_of_ranges(arrays, work.span), spec)

    # The tiles out of reach are marked as empty, 128 at a time. The splits take turns.
    for base in range(128 * work.split, spec.other_tiles, 128 * spec.splits):
        others = base + tl.arange(0, 128)
        is_out_of_reach = (others < first) | ((others >= end) & (others < spec.other_tiles))
        tl.store(kinds + others, tl.full((128,), 0, tl.int8), is_out_of_reach)

    for other in range(first + work.split, end, spec.splits):
        heads_seeing = tl.full((spec.own, spec.step), 0, tl.int32)
        kv = key_span(other, may_overrun=True, spec=spec)
        for head in range(spec.heads_per_kind):
            at_head = move_to_head(inputs, work.row, work.head + head, spec)
            heads_seeing += visible(ranges_and_labels, at_head, work.span, kv, spec).to(tl.int32)
        count = tl.sum(tl.sum(heads_seeing, 1))
        is_full = count == spec.own * spec.step * spec.heads_per_kind
        kind = (count > 0).to(tl.int8) + is_full.to(tl.int8)  # EMPTY, EDGE and FULL are 0, 1 and 2
        tl.store(kinds + other, kind)


@triton.jit
def _load_own_side(arrays: Arrays, own: Span, spec: tl.constexpr) -> tl.tuple:
    """Loads what a backward program holds throughout its sweep.

    That is its keys and its values, or else its queries and the tuple from `_load_saved`.
    """
    if spec.by_keys:
        # A key that no query sees may hold NaN, so it is loaded as 0.
        is_used = load_by_position(arrays.end, own) > 0
        if spec.unused_from == "flags":
            is_used &= load_by_position(arrays.unused, own) == 0
        used = Span(own.first, own.offset, own.head, is_used)
        held = load_keys(arrays, used, spec), load_values(arrays, used, spec)
    else:
        queries = load_rows(arrays.query, own, spec.heads, spec.head_dim, spec.head_width)
        held = queries, _load_saved(arrays, own, spec)
    return held


@triton.jit
def _load_saved(arrays: Arrays, q: Span, spec: tl.constexpr) -> tl.tuple:
    """Loads the `d_out`, `level`, `rest` and `delta` of a tile of queries."""
    d_out = load_rows(arrays.d_out, q, spec.heads, spec.value_dim, spec.value_width)
    level = _load_per_query(arrays.level, q, spec)
    rest = _load_per_query(arrays.rest, q, spec)
    delta = _load_per_query(arrays.delta, q, spec)
    return d_out, level, rest, delta


@triton.jit
def _load_per_query(array: tl.tensor, q: Span, spec: tl.constexpr) -> tl.tensor:
    """Loads a float for each query from a `[heads, T]` array, shaped to broadcast over a tile."""
    return along_queries(tl.load(entry_pointers(array, q, spec.q_len), q.inside, 0.0), spec)


@triton.jit
def _tile_gradients(held: tl.tuple, tile: Tile, arrays: Arrays, spec: tl.constexpr) -> tl.tuple:
    """Returns the probabilities after dropout, the logits' gradient before the cap, and `d_out`."""
    if spec.by_keys:
        d_out, level, rest, delta = _load_saved(arrays, tile.q, spec)
        values = held[1]
        d_probs = tl.dot(values, tl.trans(d_out), input_precision=spec.precision)
    else:
        d_out, level, rest, delta = held[1]
        values = load_values(arrays, tile.kv, spec)
        d_probs = tl.dot(d_out, tl.trans(values), input_precision=spec.precision)

    probs = tl.where(tile.seen, probabilities(tile.scores, level, rest, spec), 0)
    kept_probs = probs
    if spec.dropout_rate > 0:
        survives = survives_dropout(arrays, tile.q, tile.kv, spec)
        factor = tl.where(survives, 1 / (1 - spec.dropout_rate), 0.0)
        kept_probs = probs * factor
        d_probs = d_probs * factor

    if spec.logit_cap > 0:  # the score is a tanh, and this is its derivative
        probs *= 1 - tile.scores * tile.scores
    d_logits = probs * (d_probs - delta)
    if spec.by_keys and spec.unused_from == "queries":
        # Only the tiles' masks tell which keys are unused, so the held values may include NaN.
        d_logits = tl.where(tile.seen, d_logits, 0)
    return kept_probs, d_logits, d_out


@triton.jit
def _through_score_function(
    d_logits: tl.tensor, tile: Tile, arrays: Arrays, spec: tl.constexpr
) -> tl.tensor:
    """Carries the logits' gradient back through the score function, if there is one."""
    if spec.score_function is not None:
        d_logits = spec.score_pull_back(tile.raw_scores, d_logits, arrays, tile.q, tile.kv, spec)
        d_logits = tl.where(tile.seen, d_logits, 0)  # the function may be NaN on hidden logits
    return d_logits


@triton.jit
def _add_product(
    total: tl.tensor, weights: tl.tensor, rows: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Returns `total + weights @ rows`, with the weights rounded to the precision of the rows."""
    if rows.dtype == tl.float32 and spec.precision == "tf32":
        weights = rounded_for_tf32(weights)
    return tl.dot(weights.to(rows.dtype), rows, total, input_precision=spec.precision)


@triton.jit
def _add_by_diagonals(
    table: tl.tensor, values: tl.tensor, index: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Adds a tile's `values` to the entries of the table at `index`, and returns the table.

    A bias by distance reads one entry all along a diagonal. So the tile is skewed, until each row
    holds two of its diagonals, and the table gets a row's two sums rather than each of its values.
    Any other pattern of indices only takes more turns of the loop.

    `index` is -1 for a logit that does not count.
    """
    skew = (tl.arange(0, spec.own)[:, None] + tl.arange(0, spec.step)[None, :]) % spec.own
    values = tl.gather(values, skew, 0)
    index = tl.gather(index, skew, 0)

    # Each turn adds the values at each row's highest and lowest index, and marks them as done.
    highest = tl.max(index, 1)
    while tl.max(highest) >= 0:
        lowest = tl.min(index.to(tl.uint32), 1).to(tl.int32)  # when unsigned, -1 is the largest
        is_high = index == highest[:, None]
        is_low = index == lowest[:, None]
        lowest = tl.where(lowest == highest, -1, lowest)  # so that nothing is added twice
        table = _add_at_entries(table, highest, tl.sum(tl.where(is_high, values, 0), 1), spec)
        table = _add_at_entries(table, lowest, tl.sum(tl.where(is_low, values, 0), 1), spec)
        index = tl.where(is_high | is_low, -1, index)
        highest = tl.max(index, 1)
    return table


@triton.jit
def _add_at_entries(
    table: tl.tensor, entries: tl.tensor, sums: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Adds each of `sums` to its entry of the table, unless that is -1, and returns the table.

    A table in memory gets atomic sums. A program's own table is a matrix, to which the tensor cores
    add in a fixed order, as the product of a matrix that picks rows and one that picks columns.
    """
    if spec.sums_by == "diagonal":
        tl.atomic_add(table + entries, sums, entries >= 0, sem="relaxed")
    else:
        row = entries >> spec.table_column_bits  # for the entry -1 it is -1, which matches no row
        column = entries & (spec.table_columns - 1)
        in_row = tl.arange(0, spec.table_rows)[:, None] == row[None, :]
        in_column = (column[:, None] == tl.arange(0, spec.table_columns)[None, :]).to(tl.float32)

        # Tensor cores multiply only 11 bits of each sum. Where that is not enough, a second
        # product adds what the first left out.
        coarse_bits = rounded_for_tf32(sums).to(tl.int32, bitcast=True) & -0x2000
        coarse = coarse_bits.to(tl.float32, bitcast=True)
        weights = tl.where(in_row, coarse[None, :], 0)
        table = tl.dot(weights, in_column, table, input_precision="tf32")
        if spec.sums_finely:
            fine = sums - coarse
            weights = tl.where(in_row, fine[None, :], 0)
            table = tl.dot(weights, in_column, table, input_precision="tf32")
    return table
