"""Runs one backend's two passes on made-up data of a problem's shape, outside any model.

It also gives the reference's results for the same data.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from praxis_cudnn_attn.attention import masks, reference
from praxis_cudnn_attn.attention.backends import stock
from praxis_cudnn_attn.attention.backends.base import Route
from praxis_cudnn_attn.attention.distance import Distances
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import (
    EMPTY_ROW_LSE,
    Formula,
    Grads,
    Operands,
    Problem,
    Saved,
)

_REACH, _BUCKETS = 20, 7


type Results = dict[str, Array]  # "out", and the gradients by the fields of `Grads`


def both_passes(route: Route, operands: Operands, mask: Mask, d_out: Array) -> Results:
    if not route.is_fused:
        key = None if operands.seeds is None else jax.random.key(0)

        def dense(floats: Grads) -> Array:
            return stock.attend(route.problem, mask, Operands(*floats), None, key).out

        out, pull_back = jax.vjp(dense, operands.differentiable)
        return _by_name(out, *pull_back(d_out))
    with route.problem.target.in_force():
        kernel = route.prepare(mask, operands)
        out, lse = kernel.forward(operands)
        saved = Saved(out, jnp.where(jnp.isneginf(lse), EMPTY_ROW_LSE, lse), d_out)
        return _by_name(out, kernel.backward(operands, saved))


@functools.partial(jax.jit, static_argnums=(0, 4), compiler_options=reference.UNTUNED)
def expected(
    formula: Formula, operands: Operands, mask: Mask, d_out: Array, first_head: int = 0
) -> Results:
    """What `both_passes` should give with no dropout, from the query heads at `first_head` on."""

    def attend(floats: Grads) -> Array:
        return reference.attend(
            mask=mask,
            scale=formula.scale,
            distances=operands.distances,
            logit_cap=formula.logit_cap,
            zero_fully_masked=True,
            heads=slice(first_head, None),
            **floats._asdict(),
        )

    wide = jax.tree.map(lambda array: array.astype(jnp.float32), operands.differentiable)
    out, pull_back = jax.vjp(attend, wide)
    return _by_name(out, *pull_back(d_out[:, :, first_head:].astype(jnp.float32)))


def fault(got: Results, wanted: Results) -> str:
    """What is wrong with the first result that is too far from the reference's, or nothing."""
    for name in ("out", *Grads._fields):
        if (
            name in got
            and (error := reference.error(got[name], wanted[name])) > reference.TOLERANCE
        ):
            what = "the output" if name == "out" else f"the gradient of the {name}"
            return (
                f"{what} is off by {error:.0e}" if np.isfinite(error) else f"{what} is not finite"
            )
    return ""


def _by_name(out: Array, grads: Grads) -> Results:
    return {"out": out} | {name: one for name, one in grads._asdict().items() if one is not None}


def resized(problem: Problem, **sizes: int) -> Problem:
    """The problem with other sizes, in its mask too."""
    problem = dataclasses.replace(problem, **sizes)  # type: ignore[arg-type]
    by_letter = {"b": problem.batch, "t": problem.q_len, "s": problem.kv_len}

    def shape(array: Any, axes: str) -> jax.ShapeDtypeStruct:
        heads = problem.heads if axes == "bnts" and array.shape[1] > 1 else 1
        return jax.ShapeDtypeStruct([by_letter.get(axis, heads) for axis in axes], array.dtype)

    return dataclasses.replace(problem, mask=masks.map_arrays(problem.mask, shape))


def operands_for(problem: Problem) -> tuple[Operands, Any]:
    """In NumPy, and the output's gradient. The logits have a standard deviation of 1.5."""
    random, p = np.random.default_rng(0), problem

    def normal(*shape: int, size: float = 1, dtype: Any = p.dtype) -> Any:
        return (size * random.standard_normal(shape, np.float32)).astype(dtype)

    size = (1.5 / (abs(p.formula.scale or 1) * p.head_dim**0.5)) ** 0.5
    operands = Operands(
        normal(p.batch, p.q_len, p.heads, p.head_dim, size=size),
        normal(p.batch, p.kv_len, p.kv_heads, p.head_dim, size=size),
        normal(p.batch, p.kv_len, p.kv_heads, p.value_size),
        normal(1, p.heads, p.q_len, p.kv_len) if p.has_bias else None,
    )
    if terms := p.distance_terms:
        used = np.array([terms.table] * _BUCKETS + [terms.slopes / 32], np.float32)
        rows = (
            np.arange(2 * _REACH + 1) * _BUCKETS // (2 * _REACH + 1),
            np.arange(p.q_len),
            np.arange(p.kv_len),
        )
        operands = operands._replace(
            by_distance=used * abs(normal(p.batch, p.heads, _BUCKETS + 1, dtype=np.float32)),
            distances=Distances._make(np.tile(np.int32(row), (p.batch, 1)) for row in rows),
        )
    if p.formula.dropout_rate:
        seeds: Any = random.integers(2**32, size=(p.batch, p.heads, 2), dtype=np.uint32)
        operands = operands._replace(seeds=seeds)
    return operands, normal(p.batch, p.q_len, p.heads, p.value_size)


def masks_for(problem: Problem) -> Iterator[tuple[str, Mask]]:
    """Masks with the problem's own parts, whose data between them reaches each of its kernels."""
    kinds = {
        "one document a row": ([], []),
        "packed rows": ([0.07, 0.08, 0.55, 0.9], [0.66]),
        "ids that recur": ([0.2, 0.5, 0.8], [0.35, 0.7]),
    }
    for name, edges in list(kinds.items())[: 3 if masks.arrays(problem.mask) else 1]:
        yield name, _mask(problem, edges, recurs=name == "ids that recur")


def _mask(problem: Problem, edges: tuple[list[float], ...], *, recurs: bool) -> Mask:
    def ids(size: int) -> Any:
        place = np.arange(size) / size
        rows = [np.searchsorted(edges[row % 2], place, "right") for row in range(problem.batch)]
        return np.array(rows, np.int32) % (2 if recurs else size)

    q_ids, kv_ids = ids(problem.q_len), ids(problem.kv_len)
    last = len(edges[0]) or -1  # the first row's last document is its padding
    data = {
        "segment_ids": lambda: q_ids,
        "kv_segment_ids": lambda: kv_ids,
        "q_padding": lambda: q_ids == last,
        "kv_padding": lambda: kv_ids == (1 if recurs else last),
        "prefix": lambda: np.arange(problem.kv_len) + 0 * kv_ids < problem.kv_len // 3,
        "q_offset": lambda: np.int32(problem.known_offset or np.arange(problem.batch) * 29 + 11),
        "dense": lambda: np.tril(q_ids[:, None, :, None] == kv_ids[:, None, None, :]),
    }
    given: dict[str, Any] = {
        name: np.broadcast_to(data[name](), like.shape).copy()
        for name, like in masks.arrays(resized(problem).mask).items()
    }
    return dataclasses.replace(problem.mask, **given)
