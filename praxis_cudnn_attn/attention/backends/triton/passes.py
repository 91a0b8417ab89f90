"""Triton source: flash attention's forward pass, and a program for each of its gradients.

`kernels.Kernel` states the maths. Each element of a result is written by one program, which sums in
a fixed order, so results are the same from run to run.

A program's arguments are the fields of `Arrays`, and then its results.
"""

import triton
import triton.language as tl

from praxis_cudnn_attn.attention.backends.triton.logits import (
    LOG2_E,
    distance,
    for_queries,
    own_facts,
    survives,
    table_place,
    tile_scores,
    visible,
    weights_below,
)
from praxis_cudnn_attn.attention.backends.triton.memory import (
    Arrays,
    Span,
    at_head,
    by_head,
    key_span,
    load_rows,
    query_span,
    square_rows,
    store_rows,
)
from praxis_cudnn_attn.attention.backends.triton.sweep import Tile, own_place, sweep

_LARGEST = tl.constexpr(3.4028234663852886e38)  # in float32


@triton.jit
def forward(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, bias: tl.tensor, dense: tl.tensor,
    table: tl.tensor, buckets: tl.tensor, q_facts: tl.tensor, kv_facts: tl.tensor,
    runs: tl.tensor, label_bounds: tl.tensor, kinds: tl.tensor, q_noise: tl.tensor,
    kv_noise: tl.tensor, d_out: tl.tensor, level: tl.tensor, delta: tl.tensor,
    out: tl.tensor, lse: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    arrays = Arrays(
        query, key, value, bias, dense, table, buckets, q_facts, kv_facts,
        runs, label_bounds, kinds, q_noise, kv_noise, d_out, level, delta,
    )  # fmt: skip
    own = own_place(spec)
    at, q = at_head(arrays, own.row, own.head, spec), own.span
    queries = load_rows(at.query, q, spec.heads, spec.head_dim, spec.head_width)

    weighted = tl.full((spec.own, spec.value_width), 0, tl.float32)
    top, total = tl.full((spec.own,), -_LARGEST, tl.float32), tl.full((spec.own,), 0, tl.float32)
    weighted, top, total = sweep(_add_keys, (weighted, top, total), (queries,), at, own, spec)

    weighted *= (1 / (1 - spec.dropout_rate) / tl.where(total == 0, 1, total))[:, None]
    out += (own.row * spec.q_len * spec.heads + own.head) * spec.value_dim
    store_rows(out, q, weighted, spec.heads, spec.value_dim)
    lse = by_head(lse + (own.row * spec.heads + own.head) * spec.q_len, q, spec.q_len)
    tl.store(lse, top * spec.gain + tl.log2(total) * (1 / LOG2_E), q.inside)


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
    values = load_rows(at.value, tile.kv, spec.kv_heads, spec.value_dim, spec.value_width)
    return _add_product(weighted * decay[:, None], weights, values, spec), new_top, total


@triton.jit
def query_gradient(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, bias: tl.tensor, dense: tl.tensor,
    table: tl.tensor, buckets: tl.tensor, q_facts: tl.tensor, kv_facts: tl.tensor,
    runs: tl.tensor, label_bounds: tl.tensor, kinds: tl.tensor, q_noise: tl.tensor,
    kv_noise: tl.tensor, d_out: tl.tensor, level: tl.tensor, delta: tl.tensor,
    d_query: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    arrays = Arrays(
        query, key, value, bias, dense, table, buckets, q_facts, kv_facts,
        runs, label_bounds, kinds, q_noise, kv_noise, d_out, level, delta,
    )  # fmt: skip
    own = own_place(spec)
    at = at_head(arrays, own.row, own.head, spec)
    blank = tl.full((spec.own, spec.head_width), 0, tl.float32)
    (total,) = sweep(_add_to_queries, (blank,), _held_by_queries(at, own.span, spec), at, own, spec)
    d_query += (own.row * spec.q_len * spec.heads + own.head) * spec.head_dim
    store_rows(d_query, own.span, total * spec.scale, spec.heads, spec.head_dim)


@triton.jit
def _held_by_queries(at: Arrays, q: Span, spec: tl.constexpr) -> tl.tuple:
    queries = load_rows(at.query, q, spec.heads, spec.head_dim, spec.head_width)
    d_out = load_rows(at.d_out, q, spec.heads, spec.value_dim, spec.value_width)
    level, delta = _statistics(at, q, spec)
    return queries, d_out, level, delta


@triton.jit
def _d_logits_by_queries(held: tl.tuple, tile: Tile, at: Arrays, spec: tl.constexpr) -> tl.tensor:
    _, d_out, level, delta = held
    values = load_rows(at.value, tile.kv, spec.kv_heads, spec.value_dim, spec.value_width)
    d_probs = tl.dot(d_out, tl.trans(values), input_precision=spec.precision)
    return _probs_and_d_logits(tile, d_probs, level, delta, at, spec)[1]


@triton.jit
def _add_to_queries(
    state: tl.tuple, held: tl.tuple, tile: Tile, at: Arrays, spec: tl.constexpr
) -> tl.tuple:
    return (_add_product(state[0], _d_logits_by_queries(held, tile, at, spec), tile.rows, spec),)


@triton.jit
def key_gradients(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, bias: tl.tensor, dense: tl.tensor,
    table: tl.tensor, buckets: tl.tensor, q_facts: tl.tensor, kv_facts: tl.tensor,
    runs: tl.tensor, label_bounds: tl.tensor, kinds: tl.tensor, q_noise: tl.tensor,
    kv_noise: tl.tensor, d_out: tl.tensor, level: tl.tensor, delta: tl.tensor,
    d_key: tl.tensor, d_value: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """Sums over all query heads that share the keys. Each split has results of its own."""
    arrays = Arrays(
        query, key, value, bias, dense, table, buckets, q_facts, kv_facts,
        runs, label_bounds, kinds, q_noise, kv_noise, d_out, level, delta,
    )  # fmt: skip
    own = own_place(spec)
    at, kv = at_head(arrays, own.row, own.head, spec), own.span
    keys = load_rows(at.key, kv, spec.kv_heads, spec.head_dim, spec.head_width)
    values = load_rows(at.value, kv, spec.kv_heads, spec.value_dim, spec.value_width)

    blank = tl.full(keys.shape, 0, tl.float32), tl.full(values.shape, 0, tl.float32)
    d_keys, d_values = sweep(_add_to_keys, blank, (keys, values), at, own, spec)
    row = own.split * spec.batch + own.row
    start = row * spec.kv_len * spec.kv_heads + own.head // spec.group
    store_rows(d_key + start * spec.head_dim, kv, d_keys * spec.scale, spec.kv_heads, spec.head_dim)
    store_rows(d_value + start * spec.value_dim, kv, d_values, spec.kv_heads, spec.value_dim)


@triton.jit
def _add_to_keys(
    state: tl.tuple, held: tl.tuple, tile: Tile, at: Arrays, spec: tl.constexpr
) -> tl.tuple:
    d_keys, d_values = state
    d_out = load_rows(at.d_out, tile.q, spec.heads, spec.value_dim, spec.value_width)
    level, delta = _statistics(at, tile.q, spec)
    d_probs = tl.dot(held[1], tl.trans(d_out), input_precision=spec.precision)
    probs, d_logits = _probs_and_d_logits(tile, d_probs, level, delta, at, spec)
    d_values = _add_product(d_values, probs, d_out, spec)
    return _add_product(d_keys, d_logits, tile.rows, spec), d_values


@triton.jit
def bias_gradient(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, bias: tl.tensor, dense: tl.tensor,
    table: tl.tensor, buckets: tl.tensor, q_facts: tl.tensor, kv_facts: tl.tensor,
    runs: tl.tensor, label_bounds: tl.tensor, kinds: tl.tensor, q_noise: tl.tensor,
    kv_noise: tl.tensor, d_out: tl.tensor, level: tl.tensor, delta: tl.tensor,
    d_bias: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile of the bias, and sums over the rows and heads that share it."""
    arrays = Arrays(
        query, key, value, bias, dense, table, buckets, q_facts, kv_facts,
        runs, label_bounds, kinds, q_noise, kv_noise, d_out, level, delta,
    )  # fmt: skip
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
            held = _held_by_queries(at, q, spec)
            keys = load_rows(at.key, kv, spec.kv_heads, spec.head_dim, spec.head_width)
            tile = Tile(tile_scores(held[0], keys, at, q, kv, spec), seen, keys, q, kv)
            total += _d_logits_by_queries(held, tile, at, spec)

    d_bias += square * spec.q_len * spec.kv_len + kv.first
    pointers = square_rows(d_bias, q, 1, spec.kv_len, spec)[:, None] + kv.offset[None, :]
    tl.store(pointers, total.to(bias.dtype.element_ty), q.inside[:, None] & kv.inside[None, :])


@triton.jit
def distance_gradient(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, bias: tl.tensor, dense: tl.tensor,
    table: tl.tensor, buckets: tl.tensor, q_facts: tl.tensor, kv_facts: tl.tensor,
    runs: tl.tensor, label_bounds: tl.tensor, kinds: tl.tensor, q_noise: tl.tensor,
    kv_noise: tl.tensor, d_out: tl.tensor, level: tl.tensor, delta: tl.tensor,
    d_weights: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """For each tile of queries, its share of the gradient of each bucket, and of the slope."""
    arrays = Arrays(
        query, key, value, bias, dense, table, buckets, q_facts, kv_facts,
        runs, label_bounds, kinds, q_noise, kv_noise, d_out, level, delta,
    )  # fmt: skip
    own = own_place(spec)
    at = at_head(arrays, own.row, own.head, spec)
    blank = tl.full((spec.bucket_width,), 0, tl.float32)
    (sums,) = sweep(_add_to_buckets, (blank,), _held_by_queries(at, own.span, spec), at, own, spec)
    column = tl.arange(0, spec.bucket_width)
    share = (own.row * spec.heads + own.head) * spec.own_tiles + own.tile
    tl.store(d_weights + share * (spec.buckets + 1) + column, sums, column <= spec.buckets)


@triton.jit
def _add_to_buckets(
    state: tl.tuple, held: tl.tuple, tile: Tile, at: Arrays, spec: tl.constexpr
) -> tl.tuple:
    sums, column = state[0], tl.arange(0, spec.bucket_width)
    seen = tile.seen & tile.q.inside[:, None]
    d_logits = tl.where(seen, _d_logits_by_queries(held, tile, at, spec), 0)
    distances = distance(at, tile.q, tile.kv, spec)
    if spec.has_slopes:
        d_slope = -_total(d_logits * tl.abs(distances).to(tl.float32))
        sums += tl.where(column == spec.buckets, d_slope, 0)
    if spec.distances > 0:
        # A turn for each bucket in the tile. Far from the diagonal there is only one.
        buckets = tl.load(at.buckets + table_place(distances, spec))
        lowest = tl.min(tl.min(tl.where(seen, buckets, spec.buckets), 1))
        highest = tl.max(tl.max(tl.where(seen, buckets, -1), 1))
        for bucket in range(lowest, highest + 1):
            sums += tl.where(column == bucket, _total(tl.where(buckets == bucket, d_logits, 0)), 0)
    return (sums,)


@triton.jit
def _total(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 1))


@triton.jit
def _statistics(at: Arrays, q: Span, spec: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    level = tl.load(by_head(at.level, q, spec.q_len), q.inside, 0.0)
    delta = tl.load(by_head(at.delta, q, spec.q_len), q.inside, 0.0)
    return for_queries(level, spec), for_queries(delta, spec)


@triton.jit
def _probs_and_d_logits(
    tile: Tile, d_probs: tl.tensor, level: tl.tensor, delta: tl.tensor, at: Arrays,
    spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The probabilities after dropout, and the gradient of the logits before the cap."""
    probs = tl.where(tile.seen, weights_below(tile.scores, level, spec), 0)
    kept = probs
    if spec.dropout_rate > 0:
        factor = tl.where(survives(at, tile.q, tile.kv, spec), 1 / (1 - spec.dropout_rate), 0.0)
        kept, d_probs = probs * factor, d_probs * factor
    if spec.logit_cap > 0:
        probs *= 1 - tile.scores * tile.scores
    return kept, probs * (d_probs - delta)


@triton.jit
def _add_product(
    total: tl.tensor, weights: tl.tensor, rows: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    if rows.dtype == tl.float32 and spec.precision == "tf32":
        # Tensor cores cut off the last 13 bits. Adding half of their unit makes that a rounding.
        bits = tl.minimum(weights.to(tl.int32, bitcast=True), 0x7FC00000)  # a NaN stays one
        weights = (bits + 0x1000).to(tl.float32, bitcast=True)
    return tl.dot(weights.to(rows.dtype), rows, total, input_precision=spec.precision)
