"""Triton source: the scores, the mask and the dropout of one tile.

A tile is `[own, other]`: `[queries, keys]`, or transposed in a program that holds keys. `q` and
`kv` are the spans of its queries and keys. A *score* is a logit divided by `Spec.gain`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from praxis_cudnn_attn.attention.backends.triton.addressing import (
    Arrays,
    Span,
    entry_pointers,
    load_by_position,
    load_rest_of_keys,
    load_scales,
    matrix_row_pointers,
)
from praxis_cudnn_attn.attention.backends.triton.operations import LOG2_E, load_each, tanh


@triton.jit
def along_queries(vector: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Shapes a number for each query so that it broadcasts over a tile."""
    return tl.expand_dims(vector, 0 if spec.by_keys else 1)


@triton.jit
def along_keys(vector: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Shapes a number for each key so that it broadcasts over a tile."""
    return tl.expand_dims(vector, 1 if spec.by_keys else 0)


@triton.jit
def broadcast_to_tile(values: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Gives a pairwise function's result a tile's shape. It lacks any axis that it does not use."""
    return tl.broadcast_to(values, (spec.own, spec.step))


@triton.jit
def tile_scores(
    held: tl.tuple, other_rows: tl.tensor, arrays: Arrays, q: Span, kv: Span, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's scores before the score function and the cap, and after them.

    Args:
      held: The program's own queries or keys come first. With a latent cache, the rest of the
        queries comes second.
      other_rows: The tile's keys or queries, whichever the program does not hold.
      arrays: The inputs, at the program's row and head.
      q: The tile's queries.
      kv: The tile's keys.
      spec: The program's constants.
    """
    raw = tl.dot(held[0], tl.trans(other_rows), input_precision=spec.precision)
    if spec.key_dim < spec.head_dim:
        rest_of_keys = tl.trans(load_rest_of_keys(arrays, kv, spec))
        raw = tl.dot(held[1], rest_of_keys, raw, input_precision=spec.precision)
    if spec.key_scale is not None:
        strides: tl.constexpr = spec.key_scale
        raw *= load_scales(arrays.key_scale, strides, arrays, kv, spec)[None, :]

    # A score function must get true logits. Without one, the gain is divided out right here.
    unit: tl.constexpr = spec.gain if spec.score_function is None else 1.0
    if spec.scale == 0:  # as for a mean of the values, which then loads no key
        raw = tl.full((spec.own, spec.step), 0, tl.float32)
    elif spec.scale != unit and spec.score_function is not None:
        # Unlike `*`, this is never fused with a sum in the score function.
        raw = libdevice.mul_rn(raw, tl.full((1, 1), spec.scale, tl.float32))
    elif spec.scale != unit:
        raw *= spec.scale / unit
    if spec.bias_batch > 0:
        raw += _load_bias(arrays, q, kv, spec).to(tl.float32) * (1 / unit)

    scores = raw
    if spec.score_function is not None:
        # It ignores its second argument, which is for a gradient.
        logits = spec.score_function(raw, raw, arrays, q, kv, spec)
        scores = broadcast_to_tile(logits, spec) * (1 / spec.gain)
    if spec.logit_cap > 0:
        scores = tanh(scores, roughly=other_rows.dtype == tl.bfloat16)
    return raw, scores


@triton.jit
def _load_bias(arrays: Arrays, q: Span, kv: Span, spec: tl.constexpr) -> tl.tensor:
    rows = matrix_row_pointers(arrays.bias + kv.first, q, spec.bias_heads, spec.kv_len, spec)
    inside = along_queries(q.inside, spec) & along_keys(kv.inside, spec)
    return tl.load(along_queries(rows, spec) + along_keys(kv.offset, spec), inside, 0)


@triton.jit
def look_up(
    arrays: Arrays, number: tl.constexpr, index: tl.tensor, q: Span, kv: Span, spec: tl.constexpr
) -> tl.tensor:
    """Loads, for each logit, the entry at `index` in the table of the term with this number.

    The source that `translate` writes calls this, and `look_up_anywhere`.
    """
    table, inside = term_pointers(arrays.terms[number], number, q, kv, spec)
    return tl.load(table + index, inside, 0)


@triton.jit
def look_up_anywhere(
    arrays: Arrays, number: tl.constexpr, index: tl.tensor, q: Span, kv: Span, spec: tl.constexpr
) -> tl.tensor:
    """Loads as `look_up` does, but without shared memory, and without testing for a row's end.

    It is only for a table that all queries and keys share, so that no entry lies past that end.
    """
    table, _ = term_pointers(arrays.terms[number], number, q, kv, spec)
    return load_each(table, index)


@triton.jit
def term_pointers(
    term: tl.tensor, number: tl.constexpr, q: Span, kv: Span, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a pointer to the start of each logit's table in a term, and whether it is valid.

    Both keep the size 1 along an axis of the tile that the term does not depend on.
    """
    strides: tl.constexpr = spec.strides[number]
    pointers = term + tl.full((1, 1), 0, tl.int32)
    inside = tl.full((1, 1), True, tl.int1)
    if strides.head > 0 and spec.stacked > 1:
        pointers += along_queries(q.head.to(tl.int64) * strides.head, spec)
    if strides.query > 0:
        pointers += q.first.to(tl.int64) * strides.query
        pointers += along_queries(_times_stride(q.offset, strides.query), spec)
        inside &= along_queries(q.inside, spec)
    if strides.key > 0:
        pointers += kv.first.to(tl.int64) * strides.key
        pointers += along_keys(_times_stride(kv.offset, strides.key), spec)
        inside &= along_keys(kv.inside, spec)
    return pointers, inside


@triton.jit
def _times_stride(offset: tl.tensor, stride: tl.constexpr) -> tl.tensor:
    """Multiplies a span's offsets by a stride, in 64 bits only if 32 could overflow."""
    if stride >= 2**22:  # the offsets are under 2⁹
        offset = offset.to(tl.int64)
    return offset * stride


@triton.jit
def relative_weights(scores: tl.tensor, top: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Returns exp(logit - top logit), where both are given as scores.

    One fused multiply-add would save an instruction, but it would not cancel a large score with an
    equal top, and above 2³⁰ what is left of them overflows.
    """
    return tl.exp2((scores - top) * (spec.gain * LOG2_E))


@triton.jit
def probabilities(
    scores: tl.tensor, level: tl.tensor, rest: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Returns exp(logit - lse), where the log-sum-exp is `Arrays.level` and `Arrays.rest`.

    A score counts as no higher than `level`, so that rounding cannot make this overflow. A
    multiply-add can clip its result to between 0 and 1 at no cost, so the distance below `level` is
    measured in a unit so large that at 1 the probability is 0.
    """
    unit: tl.constexpr = spec.weightless_gap
    factor = tl.full((1, 1), -1 / unit, tl.float32)
    distance = tl.inline_asm_elementwise(  # clip((level - scores) / unit, 0, 1)
        "fma.rn.sat.f32 $0, $1, $2, $3;",
        "=f,f,f,f",
        [scores, factor, level * (1 / unit)],
        dtype=tl.float32,
        is_pure=True,
        pack=1,
    )
    return tl.exp2(distance * (-unit * spec.gain * LOG2_E) - rest)


@triton.jit
def load_ranges_and_labels(arrays: Arrays, own: Span, spec: tl.constexpr) -> tl.tuple:
    """Loads the start, end and label of each own position, which `visible` needs for every tile."""
    start = load_by_position(arrays.start, own)
    end = load_by_position(arrays.end, own)
    labels = start  # a placeholder, if the call has no labels
    if spec.has_labels:
        labels = load_by_position(arrays.own_labels, own)
    return start, end, labels


@triton.jit
def visible(
    ranges_and_labels: tl.tuple, arrays: Arrays, q: Span, kv: Span, spec: tl.constexpr
) -> tl.tensor:
    """Returns the mask of one tile, which is True where the query sees the key.

    The ranges account for causality, the window and the ends of the rows.
    """
    start, end, own_labels = ranges_and_labels
    other = q if spec.by_keys else kv
    # As an unsigned number, a position before the start is huge, so one comparison tests both ends.
    from_start = other.offset[None, :] + (other.first - start)[:, None]
    seen = from_start.to(tl.uint32) < (end - start).to(tl.uint32)[:, None]

    if spec.dense_batch > 0:  # its bits hold the ids, the padding and the prefix too
        seen &= _load_dense_mask(arrays, q, kv, spec)
    else:
        if spec.has_labels:
            seen &= own_labels[:, None] == load_by_position(arrays.other_labels, other)[None, :]
        if spec.has_prefix and not spec.by_keys:  # only a key's range says whether it is causal
            q_position = (q.first + q.offset)[:, None]
            seen &= q_position >= load_by_position(arrays.first_query, kv)[None, :]

    if spec.mask_function is not None:
        ignored = tl.full((1, 1), 0, tl.float32)  # a mask function has no score and no gradient
        seen &= spec.mask_function(ignored, ignored, arrays, q, kv, spec)
    return seen


@triton.jit
def _load_dense_mask(arrays: Arrays, q: Span, kv: Span, spec: tl.constexpr) -> tl.tensor:
    """Loads a tile of the dense mask as one word for each 32 keys, and unpacks the bits."""
    word_count: tl.constexpr = (spec.kv_tile + 31) // 32
    keys_per_word: tl.constexpr = spec.kv_tile // word_count
    word_index = kv.first // 32 + tl.arange(0, word_count)
    rows = matrix_row_pointers(arrays.dense, q, spec.dense_heads, spec.dense_words, spec)
    inside = along_queries(q.inside, spec) & along_keys(word_index < spec.dense_words, spec)
    words = tl.load(along_queries(rows, spec) + along_keys(word_index, spec), inside, 0)

    # Each key gets a copy of its word, and tests its own bit.
    if spec.by_keys:
        words = tl.broadcast_to(words[:, None, :], (word_count, keys_per_word, spec.step))
    else:
        words = tl.broadcast_to(words[:, :, None], (spec.own, word_count, keys_per_word))
    bit = kv.offset & 31
    if spec.kv_tile < 32:  # the tile may start in the middle of a word
        bit += kv.first & 31
    words = tl.reshape(words, (spec.own, spec.step))
    return (words & along_keys(1 << bit, spec)) != 0


@triton.jit
def survives_dropout(arrays: Arrays, q: Span, kv: Span, spec: tl.constexpr) -> tl.tensor:
    """Returns True for each probability of a tile that dropout keeps.

    It hashes the query's random word with a fixed word for the key's position. Only the query's
    word belongs to a row and a head. So every program drops the same probabilities, however it
    tiles the logits or stacks the heads.
    """
    q_words = tl.load(entry_pointers(arrays.q_noise, q, spec.q_len), q.inside, 0)
    kv_words = load_by_position(arrays.kv_noise, kv)
    bits = along_queries(q_words, spec) ^ along_keys(kv_words, spec)
    # Two rounds of multiply and shift, with the constants of MurmurHash3's finaliser.
    bits *= 0x85EBCA6B
    bits = (bits ^ (bits >> 15)) * 0xC2B2AE35
    return bits >= spec.dropout_threshold
