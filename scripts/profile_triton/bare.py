"""Triton source: the textbook's flash attention loops, with no mask, no bounds and no options.

They are only compiled and counted, as the least that the package's own loops could cost. Each
array holds one head, as `[length, width]`.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Shape(NamedTuple):
    """The sizes that a program is compiled for."""

    length: int
    width: int  # the size of a head
    own: int  # the positions in the tile that a program holds
    step: int  # the positions of the other side that it takes in each turn of its loop


@triton.jit
def _rows(array: tl.tensor, first: tl.tensor, count: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """Returns the pointers to `count` rows of the array, from row `first`."""
    places = tl.arange(0, count)[:, None] * spec.width + tl.arange(0, spec.width)[None, :]
    return array + first * spec.width + places


@triton.jit
def forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    d_out: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    out: tl.tensor,
    new_lse: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """Computes the output and the log-sum-exp for one tile of queries.

    It does not read `d_out`, `lse` or `delta`. They give all three programs the same inputs.
    """
    first = tl.program_id(0) * spec.own
    queries = tl.load(_rows(query, first, spec.own, spec))
    weighted = tl.full((spec.own, spec.width), 0, tl.float32)
    top = tl.full((spec.own,), -1e30, tl.float32)
    total = tl.full((spec.own,), 0, tl.float32)
    for other in range(0, first + spec.own, spec.step):
        scores = tl.dot(queries, tl.trans(tl.load(_rows(key, other, spec.step, spec))))
        new_top = tl.maximum(top, tl.max(scores, 1) * 0.125)
        weights = tl.exp2(scores * 0.125 - new_top[:, None])
        decay = tl.exp2(top - new_top)
        values = tl.load(_rows(value, other, spec.step, spec))
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None])
        top = new_top
        total = total * decay + tl.sum(weights, 1)
    tl.store(_rows(out, first, spec.own, spec), weighted / total[:, None])
    tl.store(new_lse + first + tl.arange(0, spec.own), top + tl.log2(total))


@triton.jit
def query_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    d_out: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    d_query: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """Computes the gradient of one tile of queries."""
    first = tl.program_id(0) * spec.own
    queries = tl.load(_rows(query, first, spec.own, spec))
    d_outs = tl.load(_rows(d_out, first, spec.own, spec))
    positions = first + tl.arange(0, spec.own)
    lses = tl.load(lse + positions)[:, None]
    deltas = tl.load(delta + positions)[:, None]
    total = tl.full((spec.own, spec.width), 0, tl.float32)
    for other in range(0, first + spec.own, spec.step):
        keys = tl.load(_rows(key, other, spec.step, spec))
        probs = tl.exp2(tl.dot(queries, tl.trans(keys)) * 0.125 - lses)
        d_probs = tl.dot(d_outs, tl.trans(tl.load(_rows(value, other, spec.step, spec))))
        total = tl.dot((probs * (d_probs - deltas)).to(keys.dtype), keys, total)
    tl.store(_rows(d_query, first, spec.own, spec), total)


@triton.jit
def key_gradients(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    d_out: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    d_key: tl.tensor,
    d_value: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """Computes the gradients of one tile of keys and values."""
    first = tl.program_id(0) * spec.own
    keys = tl.load(_rows(key, first, spec.own, spec))
    values = tl.load(_rows(value, first, spec.own, spec))
    d_keys = tl.full((spec.own, spec.width), 0, tl.float32)
    d_values = tl.full((spec.own, spec.width), 0, tl.float32)
    for other in range(first, spec.length, spec.step):
        queries = tl.load(_rows(query, other, spec.step, spec))
        d_outs = tl.load(_rows(d_out, other, spec.step, spec))
        theirs = other + tl.arange(0, spec.step)
        probs = tl.exp2(tl.dot(keys, tl.trans(queries)) * 0.125 - tl.load(lse + theirs)[None, :])
        d_values = tl.dot(probs.to(d_outs.dtype), d_outs, d_values)
        d_logits = probs * (tl.dot(values, tl.trans(d_outs)) - tl.load(delta + theirs)[None, :])
        d_keys = tl.dot(d_logits.to(queries.dtype), queries, d_keys)
    tl.store(_rows(d_key, first, spec.own, spec), d_keys)
    tl.store(_rows(d_value, first, spec.own, spec), d_values)
