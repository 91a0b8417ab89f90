"""Triton source: flash attention's forward pass, and a program for each of its gradients.

`kernels.Kernel` states the maths. Each element of a result is written by one program, which sums in
a fixed order, so results are the same from run to run.

A program's arguments are the fields of `Arrays`, and then its results.
"""

import triton
import triton.language as tl

from praxis_cudnn_attn.attention.backends.triton.sweep import (
    HIDDEN,
    LOG2_E,
    Arrays,
    allowed,
    at_head,
    distance,
    load_rows,
    other_rows,
    queries_and_keys,
    store_rows,
    sweep,
    table_place,
    tile_logits,
)


@triton.jit
def forward(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, bias: tl.tensor, dense: tl.tensor,
    table: tl.tensor, buckets: tl.tensor, q_facts: tl.tensor, kv_facts: tl.tensor,
    q_noise: tl.tensor, kv_noise: tl.tensor, d_out: tl.tensor, lse: tl.tensor, delta: tl.tensor,
    out: tl.tensor, new_lse: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    arrays = Arrays(
        query, key, value, bias, dense, table, buckets,
        q_facts, kv_facts, q_noise, kv_noise, d_out, lse, delta,
    )  # fmt: skip
    row, head, t = _own_tile(spec.heads, spec)
    at = at_head(arrays, row, head, spec)
    queries = load_rows(at.query, t, spec.q_len, spec.heads, spec.head_dim, spec.head_width)

    weighted = tl.full((spec.own, spec.value_width), 0, tl.float32)
    top, total = tl.full((spec.own,), HIDDEN, tl.float32), tl.full((spec.own,), 0, tl.float32)
    blank = weighted, top, total
    weighted, top, total = sweep(_add_keys, blank, (queries,), arrays, row, head, t, spec)

    total = tl.where(total == 0, 1, total)  # a query that sees nothing keeps its `top` of HIDDEN
    weighted *= (1 / (1 - spec.dropout_rate) / total)[:, None]
    out += (row * spec.q_len * spec.heads + head) * spec.value_dim
    store_rows(out, t, weighted, spec.q_len, spec.heads, spec.value_dim)
    new_lse += (row * spec.heads + head) * spec.q_len
    tl.store(new_lse + t, top * (1 / spec.unit) + tl.log2(total) * (1 / LOG2_E), t < spec.q_len)


@triton.jit
def _add_keys(
    state: tl.tuple, held: tl.tuple, logits: tl.tensor, keys: tl.tensor,
    at: Arrays, t: tl.tensor, s: tl.tensor, spec: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The online softmax: sums are kept relative to the largest logit so far."""
    weighted, top, total = state
    new_top = tl.maximum(top, tl.max(logits, 1))
    level = tl.where(new_top == HIDDEN, 0, new_top)
    weights, decay = _exp(logits - level[:, None], spec), _exp(top - level, spec)
    total = total * decay + tl.sum(weights, 1)
    if spec.dropout_rate > 0:
        weights = tl.where(_survives(at, t, s, spec), weights, 0)
    values = load_rows(at.value, s, spec.kv_len, spec.kv_heads, spec.value_dim, spec.value_width)
    return _add_product(weighted * decay[:, None], weights, values, spec), new_top, total


@triton.jit
def query_gradient(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, bias: tl.tensor, dense: tl.tensor,
    table: tl.tensor, buckets: tl.tensor, q_facts: tl.tensor, kv_facts: tl.tensor,
    q_noise: tl.tensor, kv_noise: tl.tensor, d_out: tl.tensor, lse: tl.tensor, delta: tl.tensor,
    d_query: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    arrays = Arrays(
        query, key, value, bias, dense, table, buckets,
        q_facts, kv_facts, q_noise, kv_noise, d_out, lse, delta,
    )  # fmt: skip
    row, head, t = _own_tile(spec.heads, spec)
    held = _held_by_queries(at_head(arrays, row, head, spec), t, spec)
    blank = tl.full((spec.own, spec.head_width), 0, tl.float32)
    (total,) = sweep(_add_to_queries, (blank,), held, arrays, row, head, t, spec)
    d_query += (row * spec.q_len * spec.heads + head) * spec.head_dim
    store_rows(d_query, t, total * spec.scale, spec.q_len, spec.heads, spec.head_dim)


@triton.jit
def _held_by_queries(at: Arrays, t: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    queries = load_rows(at.query, t, spec.q_len, spec.heads, spec.head_dim, spec.head_width)
    d_out = load_rows(at.d_out, t, spec.q_len, spec.heads, spec.value_dim, spec.value_width)
    lse, delta = _statistics(at, t, spec)
    return queries, d_out, lse[:, None], delta[:, None]


@triton.jit
def _d_logits_by_queries(
    held: tl.tuple, logits: tl.tensor, at: Arrays, t: tl.tensor, s: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    values = load_rows(at.value, s, spec.kv_len, spec.kv_heads, spec.value_dim, spec.value_width)
    d_probs = tl.dot(held[1], tl.trans(values), input_precision=spec.precision)
    return _probs_and_d_logits(logits, d_probs, held[2], held[3], at, t, s, spec)[1]


@triton.jit
def _add_to_queries(
    state: tl.tuple, held: tl.tuple, logits: tl.tensor, keys: tl.tensor,
    at: Arrays, t: tl.tensor, s: tl.tensor, spec: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    d_logits = _d_logits_by_queries(held, logits, at, t, s, spec)
    return (_add_product(state[0], d_logits, keys, spec),)


@triton.jit
def key_gradients(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, bias: tl.tensor, dense: tl.tensor,
    table: tl.tensor, buckets: tl.tensor, q_facts: tl.tensor, kv_facts: tl.tensor,
    q_noise: tl.tensor, kv_noise: tl.tensor, d_out: tl.tensor, lse: tl.tensor, delta: tl.tensor,
    d_key: tl.tensor, d_value: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums over all query heads that share its keys."""
    arrays = Arrays(
        query, key, value, bias, dense, table, buckets,
        q_facts, kv_facts, q_noise, kv_noise, d_out, lse, delta,
    )  # fmt: skip
    row, kv_head, s = _own_tile(spec.kv_heads, spec)
    head = kv_head * spec.group
    at = at_head(arrays, row, head, spec)
    keys = load_rows(at.key, s, spec.kv_len, spec.kv_heads, spec.head_dim, spec.head_width)
    values = load_rows(at.value, s, spec.kv_len, spec.kv_heads, spec.value_dim, spec.value_width)

    blank = tl.full(keys.shape, 0, tl.float32), tl.full(values.shape, 0, tl.float32)
    place = row * spec.kv_len * spec.kv_heads + kv_head
    totals = sweep(_add_to_keys, blank, (keys, values), arrays, row, head, s, spec)
    d_key += place * spec.head_dim
    store_rows(d_key, s, totals[0] * spec.scale, spec.kv_len, spec.kv_heads, spec.head_dim)
    if spec.sweeps_twice:  # the compiler drops the half of each sweep that is not stored
        totals = sweep(_add_to_keys, blank, (keys, values), arrays, row, head, s, spec)
    d_value += place * spec.value_dim
    store_rows(d_value, s, totals[1], spec.kv_len, spec.kv_heads, spec.value_dim)


@triton.jit
def _add_to_keys(
    totals: tl.tuple, held: tl.tuple, logits: tl.tensor, queries: tl.tensor,
    at: Arrays, s: tl.tensor, t: tl.tensor, spec: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    d_out = load_rows(at.d_out, t, spec.q_len, spec.heads, spec.value_dim, spec.value_width)
    lse, delta = _statistics(at, t, spec)
    d_probs = tl.dot(held[1], tl.trans(d_out), input_precision=spec.precision)
    probs, d_logits = _probs_and_d_logits(
        logits, d_probs, lse[None, :], delta[None, :], at, s, t, spec
    )
    d_values = _add_product(totals[1], probs, d_out, spec)
    return _add_product(totals[0], d_logits, queries, spec), d_values


@triton.jit
def bias_gradient(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, bias: tl.tensor, dense: tl.tensor,
    table: tl.tensor, buckets: tl.tensor, q_facts: tl.tensor, kv_facts: tl.tensor,
    q_noise: tl.tensor, kv_noise: tl.tensor, d_out: tl.tensor, lse: tl.tensor, delta: tl.tensor,
    d_bias: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile of the bias, and sums over the rows and heads that share it."""
    arrays = Arrays(
        query, key, value, bias, dense, table, buckets,
        q_facts, kv_facts, q_noise, kv_noise, d_out, lse, delta,
    )  # fmt: skip
    tile = tl.program_id(0)
    s = tile % spec.other_tiles * spec.step + tl.arange(0, spec.step)
    t = tile // spec.other_tiles % spec.own_tiles * spec.own + tl.arange(0, spec.own)
    square = (tile // spec.other_tiles // spec.own_tiles).to(tl.int64)
    sharing_heads: tl.constexpr = spec.heads // spec.bias_heads

    total = tl.full((spec.own, spec.step), 0, tl.float32)
    for sharer in tl.range(spec.batch // spec.bias_batch * sharing_heads, num_stages=1):
        row = square // spec.bias_heads + sharer // sharing_heads
        at = at_head(arrays, row, square % spec.bias_heads + sharer % sharing_heads, spec)
        seen = allowed(at, t, s, spec)
        if tl.max(seen.to(tl.int32)) > 0:
            held = _held_by_queries(at, t, spec)
            logits = tile_logits(held[0], other_rows(at, s, spec), at, t, s, spec)
            total += _d_logits_by_queries(held, tl.where(seen, logits, HIDDEN), at, t, s, spec)

    d_bias += (square * spec.q_len + t[:, None]) * spec.kv_len + s[None, :]
    inside = (t[:, None] < spec.q_len) & (s[None, :] < spec.kv_len)
    tl.store(d_bias, total.to(bias.dtype.element_ty), inside)


@triton.jit
def distance_gradient(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, bias: tl.tensor, dense: tl.tensor,
    table: tl.tensor, buckets: tl.tensor, q_facts: tl.tensor, kv_facts: tl.tensor,
    q_noise: tl.tensor, kv_noise: tl.tensor, d_out: tl.tensor, lse: tl.tensor, delta: tl.tensor,
    d_weights: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """For each tile of queries, its share of the gradient of each bucket, and of the slope."""
    arrays = Arrays(
        query, key, value, bias, dense, table, buckets,
        q_facts, kv_facts, q_noise, kv_noise, d_out, lse, delta,
    )  # fmt: skip
    row, head, t = _own_tile(spec.heads, spec)
    held = _held_by_queries(at_head(arrays, row, head, spec), t, spec)
    blank = tl.full((spec.bucket_width,), 0, tl.float32)
    (sums,) = sweep(_add_to_buckets, (blank,), held, arrays, row, head, t, spec)
    column = tl.arange(0, spec.bucket_width)
    d_weights += tl.program_id(0).to(tl.int64) * (spec.buckets + 1)
    tl.store(d_weights + column, sums, column <= spec.buckets)


@triton.jit
def _add_to_buckets(
    state: tl.tuple, held: tl.tuple, logits: tl.tensor, keys: tl.tensor,
    at: Arrays, t: tl.tensor, s: tl.tensor, spec: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    sums, column = state[0], tl.arange(0, spec.bucket_width)
    d_logits = _d_logits_by_queries(held, logits, at, t, s, spec)
    distances = distance(at, t[:, None], s[None, :], spec)
    if spec.has_slopes:
        d_slope = -_total(d_logits * tl.abs(distances).to(tl.float32))
        sums += tl.where(column == spec.buckets, d_slope, 0)
    if spec.distances > 0:
        # A turn for each bucket in the tile. Far from the diagonal there is only one.
        buckets = tl.load(at.buckets + table_place(distances, spec))
        lowest = tl.min(tl.min(tl.where(logits == HIDDEN, spec.buckets, buckets), 1))
        highest = tl.max(tl.max(tl.where(logits == HIDDEN, -1, buckets), 1))
        for bucket in range(lowest, highest + 1):
            sums += tl.where(column == bucket, _total(tl.where(buckets == bucket, d_logits, 0)), 0)
    return (sums,)


@triton.jit
def _total(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 1))


@triton.jit
def _own_tile(heads: tl.constexpr, spec: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row, head and positions. Long causal sweeps start first."""
    tile = tl.program_id(0) % spec.own_tiles
    if not spec.by_keys:
        tile = spec.own_tiles - 1 - tile
    row_and_head = (tl.program_id(0) // spec.own_tiles).to(tl.int64)
    return row_and_head // heads, row_and_head % heads, tile * spec.own + tl.arange(0, spec.own)


@triton.jit
def _statistics(at: Arrays, t: tl.tensor, spec: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    lse = tl.load(at.lse + t, t < spec.q_len, 0.0)
    return lse * spec.unit, tl.load(at.delta + t, t < spec.q_len, 0.0)


@triton.jit
def _probs_and_d_logits(
    logits: tl.tensor, d_probs: tl.tensor, lse: tl.tensor, delta: tl.tensor,
    at: Arrays, own: tl.tensor, other: tl.tensor, spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The probabilities after dropout, and the gradient of the logits before the cap."""
    probs = _exp(logits - lse, spec)
    kept = probs
    if spec.dropout_rate > 0:
        factor = tl.where(_survives(at, own, other, spec), 1 / (1 - spec.dropout_rate), 0.0)
        kept, d_probs = probs * factor, d_probs * factor
    d_logits = probs * (d_probs - delta)
    if spec.logit_cap > 0:
        tanh = logits * (1 / (spec.logit_cap * spec.unit))
        d_logits *= tl.maximum(1 - tanh * tanh, 0)  # the floor is for hidden logits
    return kept, d_logits


@triton.jit
def _survives(at: Arrays, own: tl.tensor, other: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Dropout hashes the query's random word with the key's, so every tiling drops the same."""
    t, s = queries_and_keys(own, other, spec)
    bits = tl.load(at.q_noise + t, t < spec.q_len, 0) ^ tl.load(at.kv_noise + s, s < spec.kv_len, 0)
    # Two rounds of multiply and shift, with the constants of MurmurHash3's finaliser.
    bits *= 0x85EBCA6B
    bits = (bits ^ (bits >> 15)) * 0xC2B2AE35
    return bits >= spec.dropout_threshold


@triton.jit
def _exp(logits: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return tl.exp2(logits * (LOG2_E / spec.unit))


@triton.jit
def _add_product(
    total: tl.tensor, weights: tl.tensor, rows: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    if rows.dtype == tl.float32 and spec.precision == "tf32":
        # Tensor cores cut off the last 13 bits. Adding half of their unit makes that a rounding.
        bits = tl.minimum(weights.to(tl.int32, bitcast=True), 0x7FC00000)  # a NaN stays one
        weights = (bits + 0x1000).to(tl.float32, bitcast=True)
    return tl.dot(weights.to(rows.dtype), rows, total, input_precision=spec.precision)
