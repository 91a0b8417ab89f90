"""Triton source: the scores, the mask and the dropout of one tile.

A tile is `[own, other]`: `[queries, keys]`, or transposed in a program that holds keys. `q` and
`kv` are the spans of its queries and keys.
"""

import triton
import triton.language as tl

from praxis_cudnn_attn.attention.backends.triton import spec as constants
from praxis_cudnn_attn.attention.backends.triton.memory import (
    Arrays,
    Span,
    by_head,
    fact,
    square_rows,
)

_START, _END = tl.constexpr(constants.START), tl.constexpr(constants.END)
_LABEL, _POSITION = tl.constexpr(constants.LABEL), tl.constexpr(constants.POSITION)
LOG2_E = tl.constexpr(constants.LOG2_E)


@triton.jit
def for_queries(vector: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Shapes a number for each query so that it broadcasts over a tile."""
    return tl.expand_dims(vector, 0 if spec.by_keys else 1)


@triton.jit
def for_keys(vector: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(vector, 1 if spec.by_keys else 0)


@triton.jit
def tile_scores(
    own_rows: tl.tensor, other_rows: tl.tensor, at: Arrays, q: Span, kv: Span, spec: tl.constexpr
) -> tl.tensor:
    """`cap(scale · query·key + bias)`, divided by `spec.gain`."""
    scores = tl.dot(own_rows, tl.trans(other_rows), input_precision=spec.precision)
    if spec.scale != spec.gain:
        scores *= spec.scale / spec.gain
    if spec.bias_batch > 0:
        rows = square_rows(at.bias + kv.first, q, spec.bias_heads, spec.kv_len, spec)
        inside = for_queries(q.inside, spec) & for_keys(kv.inside, spec)
        bias = tl.load(for_queries(rows, spec) + for_keys(kv.offset, spec), inside, 0)
        scores += bias.to(tl.float32) * (1 / spec.gain)
    tables = at.table + q.head * (spec.distances + 1)
    if spec.distances > 0:
        places = table_place(distance(at, q, kv, spec), spec)
        scores += tl.load(for_queries(tables, spec) + places) * (1 / spec.gain)
    if spec.has_slopes:
        slopes = for_queries(tl.load(tables + spec.distances) * (1 / spec.gain), spec)
        scores -= slopes * tl.abs(distance(at, q, kv, spec)).to(tl.float32)
    if spec.logit_cap > 0:
        scores = _tanh(scores, own_rows.dtype == tl.bfloat16)
    return scores


@triton.jit
def weights_below(scores: tl.tensor, level: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """exp(logit - the logit of `level`).

    One fused multiply-add would save an instruction, but it would not cancel a large score with an
    equal level, and above 2³⁰ what is left of them overflows.
    """
    return tl.exp2((scores - level) * (spec.gain * LOG2_E))


@triton.jit
def distance(at: Arrays, q: Span, kv: Span, spec: tl.constexpr) -> tl.tensor:
    keys = for_keys(fact(at.kv_facts, _POSITION, kv, spec.kv_len), spec)
    return keys - for_queries(fact(at.q_facts, _POSITION, q, spec.q_len), spec)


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
def own_facts(at: Arrays, own: Span, spec: tl.constexpr) -> tl.tuple:
    """What `visible` needs of a program's own side, which is the same for all of its tiles."""
    facts = at.kv_facts if spec.by_keys else at.q_facts
    length: tl.constexpr = spec.kv_len if spec.by_keys else spec.q_len
    start, end = fact(facts, _START, own, length), fact(facts, _END, own, length)
    return start, end, fact(facts, _LABEL, own, length)


@triton.jit
def visible(facts: tl.tuple, at: Arrays, q: Span, kv: Span, spec: tl.constexpr) -> tl.tensor:
    """The mask of one tile. Ranges hold causality, the window and the ends of the rows."""
    start, end, own_labels = facts
    other = q if spec.by_keys else kv
    # As an unsigned number, a place before the start is huge, so one comparison tests both ends.
    place = other.offset[None, :] + (other.first - start)[:, None]
    seen = place.to(tl.uint32) < (end - start).to(tl.uint32)[:, None]
    if spec.dense_batch > 0:  # its bits hold every other part of the mask too
        seen &= _dense_bits(at, q, kv, spec)
    else:
        if spec.has_labels:
            other_facts = at.q_facts if spec.by_keys else at.kv_facts
            labels = fact(other_facts, _LABEL, other, spec.q_len if spec.by_keys else spec.kv_len)
            seen &= own_labels[:, None] == labels[None, :]
        if spec.has_prefix and not spec.by_keys:  # only a key's range says if it is causal
            first_query = fact(at.kv_facts, _START, kv, spec.kv_len)
            seen &= (q.first + q.offset)[:, None] >= first_query[None, :]
    return seen


@triton.jit
def _dense_bits(at: Arrays, q: Span, kv: Span, spec: tl.constexpr) -> tl.tensor:
    """Loads one word for each 32 keys."""
    count: tl.constexpr = (spec.kv_tile + 31) // 32
    keys_a_word: tl.constexpr = spec.kv_tile // count
    word = kv.first // 32 + tl.arange(0, count)
    rows = square_rows(at.dense, q, spec.dense_heads, spec.dense_words, spec)
    inside = for_queries(q.inside, spec) & for_keys(word < spec.dense_words, spec)
    words = tl.load(for_queries(rows, spec) + for_keys(word, spec), inside, 0)
    if spec.by_keys:
        words = tl.broadcast_to(words[:, None, :], (count, keys_a_word, spec.step))
    else:
        words = tl.broadcast_to(words[:, :, None], (spec.own, count, keys_a_word))
    bit = kv.offset & 31
    if spec.kv_tile < 32:
        bit += kv.first & 31
    return tl.reshape(words, (spec.own, spec.step)) & for_keys(1 << bit, spec) != 0


@triton.jit
def survives(at: Arrays, q: Span, kv: Span, spec: tl.constexpr) -> tl.tensor:
    """Dropout hashes the query's random word with the key's, so every tiling drops the same."""
    q_words = tl.load(by_head(at.q_noise, q, spec.q_len), q.inside, 0)
    kv_words = tl.load(by_head(at.kv_noise, kv, spec.kv_len), kv.inside, 0)
    bits = for_queries(q_words, spec) ^ for_keys(kv_words, spec)
    # Two rounds of multiply and shift, with the constants of MurmurHash3's finaliser.
    bits *= 0x85EBCA6B
    bits = (bits ^ (bits >> 15)) * 0xC2B2AE35
    return bits >= spec.dropout_threshold
