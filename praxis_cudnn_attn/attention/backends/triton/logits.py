"""Triton source: the scores, the mask and the dropout of one tile.

A tile is `[own, other]`: `[queries, keys]`, or transposed in a program that holds keys. `q` and
`kv` are the spans of its queries and keys.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from praxis_cudnn_attn.attention.backends.triton.addressing import (
    Arrays,
    Span,
    by_head,
    by_position,
    load_rest_of_keys,
    load_scales,
    square_rows,
)
from praxis_cudnn_attn.attention.backends.triton.operations import LOG2_E, load_each, tanh


@triton.jit
def for_queries(vector: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Shapes a number for each query so that it broadcasts over a tile."""
    return tl.expand_dims(vector, 0 if spec.by_keys else 1)


@triton.jit
def for_keys(vector: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(vector, 1 if spec.by_keys else 0)


@triton.jit
def tile_scores(
    held: tl.tuple, other_rows: tl.tensor, at: Arrays, q: Span, kv: Span, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What the score function is given, and the logits divided by `spec.gain`."""
    given = tl.dot(held[0], tl.trans(other_rows), input_precision=spec.precision)
    if spec.key_dim < spec.head_dim:
        rest = tl.trans(load_rest_of_keys(at, kv, spec))
        given = tl.dot(held[1], rest, given, input_precision=spec.precision)
    if spec.key_scale is not None:
        strides: tl.constexpr = spec.key_scale
        given *= load_scales(at.key_scale, strides, at, kv, spec)[None, :]
    unit: tl.constexpr = spec.gain if spec.score_function is None else 1.0
    if spec.scale == 0:  # as for a mean of the values, which then loads no key
        given = tl.full((spec.own, spec.step), 0, tl.float32)
    elif spec.scale != unit and spec.score_function is not None:
        given = libdevice.mul_rn(given, tl.full((1, 1), spec.scale, tl.float32))  # never fused
    elif spec.scale != unit:
        given *= spec.scale / unit
    if spec.bias_batch > 0:
        rows = square_rows(at.bias + kv.first, q, spec.bias_heads, spec.kv_len, spec)
        inside = for_queries(q.inside, spec) & for_keys(kv.inside, spec)
        bias = tl.load(for_queries(rows, spec) + for_keys(kv.offset, spec), inside, 0)
        given += bias.to(tl.float32) * (1 / unit)
    scores = given
    if spec.score_function is not None:
        scores = whole(spec.score_function(given, given, at, q, kv, spec), spec) * (1 / spec.gain)
    if spec.logit_cap > 0:
        scores = tanh(scores, other_rows.dtype == tl.bfloat16)
    return given, scores


@triton.jit
def whole(values: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A pairwise function's result lacks an axis if it does not depend on that side."""
    return tl.broadcast_to(values, (spec.own, spec.step))


@triton.jit
def look_up(
    at: Arrays, number: tl.constexpr, index: tl.tensor, q: Span, kv: Span, spec: tl.constexpr
) -> tl.tensor:
    table, inside = term_pointers(at.terms[number], number, q, kv, spec)
    return tl.load(table + index, inside, 0)


@triton.jit
def look_up_anywhere(
    at: Arrays, number: tl.constexpr, index: tl.tensor, q: Span, kv: Span, spec: tl.constexpr
) -> tl.tensor:
    """In a table that all queries and keys share, so that no entry lies past the end of a row."""
    return load_each(term_pointers(at.terms[number], number, q, kv, spec)[0], index)


@triton.jit
def term_pointers(
    term: tl.tensor, number: tl.constexpr, q: Span, kv: Span, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For each logit, the start of its table. An axis that it lacks keeps size 1."""
    strides: tl.constexpr = spec.strides[number]
    pointers, inside = term + tl.full((1, 1), 0, tl.int32), tl.full((1, 1), True, tl.int1)
    if strides.head > 0 and spec.stacked > 1:
        pointers += for_queries(q.head.to(tl.int64) * strides.head, spec)
    if strides.query > 0:
        pointers += q.first.to(tl.int64) * strides.query
        pointers += for_queries(_times(q.offset, strides.query), spec)
        inside &= for_queries(q.inside, spec)
    if strides.key > 0:
        pointers += kv.first.to(tl.int64) * strides.key
        pointers += for_keys(_times(kv.offset, strides.key), spec)
        inside &= for_keys(kv.inside, spec)
    return pointers, inside


@triton.jit
def _times(offset: tl.tensor, stride: tl.constexpr) -> tl.tensor:
    """In 64 bits only if a tile's offsets, which are under 2⁹, could overflow 32."""
    return (offset.to(tl.int64) if stride >= 2**22 else offset) * stride


@triton.jit
def weights_below(scores: tl.tensor, top: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """exp(logit - the logit of `top`).

    One fused multiply-add would save an instruction, but it would not cancel a large score with an
    equal top, and above 2³⁰ what is left of them overflows.
    """
    return tl.exp2((scores - top) * (spec.gain * LOG2_E))


@triton.jit
def probabilities(
    scores: tl.tensor, level: tl.tensor, rest: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """exp(logit - lse), where the log-sum-exp is given as in `Arrays`.

    A score counts as no higher than `level`, so that rounding cannot make this overflow. A
    multiply-add can limit its result to between 0 and 1 for nothing, so the distance is measured in
    a unit so large that at 1 the probability is 0.
    """
    unit: tl.constexpr = spec.weightless_gap
    below = tl.inline_asm_elementwise(
        "fma.rn.sat.f32 $0, $1, $2, $3;", "=f,f,f,f",
        [scores, tl.full((1, 1), -1 / unit, tl.float32), level * (1 / unit)],
        tl.float32, True, 1,
    )  # fmt: skip
    return tl.exp2(below * (-unit * spec.gain * LOG2_E) - rest)


@triton.jit
def own_facts(at: Arrays, own: Span, spec: tl.constexpr) -> tl.tuple:
    """Each position's range and label, which `visible` needs for all of a program's tiles."""
    start, end = by_position(at.start, own), by_position(at.end, own)
    labels = start
    if spec.has_labels:
        labels = by_position(at.own_labels, own)
    return start, end, labels


@triton.jit
def visible(facts: tl.tuple, at: Arrays, q: Span, kv: Span, spec: tl.constexpr) -> tl.tensor:
    """The mask of one tile. Ranges hold causality, the window and the ends of the rows."""
    start, end, own_labels = facts
    other = q if spec.by_keys else kv
    # As an unsigned number, a place before the start is huge, so one comparison tests both ends.
    place = other.offset[None, :] + (other.first - start)[:, None]
    seen = place.to(tl.uint32) < (end - start).to(tl.uint32)[:, None]
    if spec.dense_batch > 0:  # its bits hold the ids, the padding and the prefix too
        seen &= _dense_bits(at, q, kv, spec)
    else:
        if spec.has_labels:
            seen &= own_labels[:, None] == by_position(at.other_labels, other)[None, :]
        if spec.has_prefix and not spec.by_keys:  # only a key's range says if it is causal
            seen &= (q.first + q.offset)[:, None] >= by_position(at.first_query, kv)[None, :]
    if spec.mask_function is not None:
        unused = tl.full((1, 1), 0, tl.float32)
        seen &= spec.mask_function(unused, unused, at, q, kv, spec)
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
    """Dropout hashes the query's random word with a fixed word for the key's position.

    Only the first belongs to a row and a head. So every program drops the same, however it tiles
    the logits or stacks the heads.
    """
    q_words = tl.load(by_head(at.q_noise, q, spec.q_len), q.inside, 0)
    kv_words = by_position(at.kv_noise, kv)
    bits = for_queries(q_words, spec) ^ for_keys(kv_words, spec)
    # Two rounds of multiply and shift, with the constants of MurmurHash3's finaliser.
    bits *= 0x85EBCA6B
    bits = (bits ^ (bits >> 15)) * 0xC2B2AE35
    return bits >= spec.dropout_threshold
