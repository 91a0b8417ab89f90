"""Runs one backend's two passes on made-up data of a problem's shape, outside any model.

It also gives the reference's results for the same data.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends import stock
from praxis_cudnn_attn.attention.checks import reference
from praxis_cudnn_attn.attention.functions.pairwise import Pairwise
from praxis_cudnn_attn.attention.kernels import pad_to
from praxis_cudnn_attn.attention.kv_cache import Cache
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import Analysis
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.types import Grads, Operands, Problem

type Results = dict[str, Any]  # "out", and the gradients by the fields of `Sample`

_UNITS = 32  # in a standard deviation of a cache that has a scale
_WHAT = {
    "out": "the output",
    "residual": "the residual",
    "largest_logit": "the largest logit",
    **{name: f"the gradient of the {name}" for name in ("query", "key", "value", "bias")},
    "extra_logit": "the gradient of the extra logit",
    "closed_over": "the gradient of what the score function closes over",
}


class Sample(NamedTuple):
    """A call's arrays as its user has them."""

    query: Any
    key: Any
    value: Any
    bias: Any
    closed_over: tuple[Any, ...]  # by the score function
    mask_closed_over: tuple[Any, ...]
    seeds: Any
    d_out: Any
    key_scale: Any = None  # as for rows, even if the keys go into pages
    value_scale: Any = None

    @property
    def floats(self) -> Results:
        named = {name: getattr(self, name) for name in ("query", "key", "value", "bias")}
        named["closed_over"] = {
            at: one
            for at, one in enumerate(self.closed_over)
            if jnp.issubdtype(one.dtype, jnp.floating)
        }
        return {name: one for name, one in named.items() if jax.tree.leaves(one)}

    def with_floats(self, floats: Results) -> "Sample":
        given = floats.get("closed_over", {})
        arrays = (given.get(at, one).astype(one.dtype) for at, one in enumerate(self.closed_over))
        return self._replace(**floats | {"closed_over": tuple(arrays)})

    def operands(self, problem: Problem) -> Operands:
        """As a kernel gets them. Any pages lie in reverse order."""
        shape, formula = (problem.batch, problem.heads, *problem.lengths), problem.formula
        score_terms, mask_terms = (
            function.terms(arrays, shape) if function else ()
            for function, arrays in (
                (formula.score_function, self.closed_over),
                (formula.mask_function, self.mask_closed_over),
            )
        )
        query, table, starts = self.query, None, None
        cached = self.key, self.value, self.key_scale, self.value_scale
        if size := problem.page_size:

            def in_pages(rows: Array) -> Array:
                return (
                    rows
                    if rows.shape[:2] == (1, 1)
                    else rows.reshape(-1, size, *rows.shape[2:])[::-1]
                )

            cached = jax.tree.map(in_pages, cached)
            table = jnp.arange(len(cached[0]), dtype=jnp.int32)[::-1].reshape(problem.batch, -1)
        if problem.serving.is_mixed:
            lengths = _mixed_lengths(problem)
            query, starts = (
                _end_to_end(query, lengths),
                jnp.asarray(np.cumsum([0, *lengths]), jnp.int32),
            )
        key, value, *scales = cached
        cache = Cache(table, *scales, starts, problem.value_size if value is None else None)  # type: ignore[call-arg]
        return Operands(query, key, value, self.bias, score_terms, mask_terms, self.seeds, cache)

    def widened(self, value_size: int) -> tuple[Array, Array]:
        """The keys and values that the reference gets."""
        key, value = (
            rows if scale is None else rows.astype(jnp.float32) * scale
            for rows, scale in ((self.key, self.key_scale), (self.value, self.value_scale))
        )
        return key, key[..., :value_size] if value is None else value


def _mixed_lengths(problem: Problem) -> list[int]:
    """Single tokens, and then a prompt that leaves a token unused."""
    singles = min(problem.batch - 1, problem.q_len)
    return (
        [1] * singles + [0] * (problem.batch - 1 - singles) + [max(problem.q_len - singles - 1, 0)]
    )


def _end_to_end(rows: Array, lengths: list[int]) -> Array:
    joined = jnp.concatenate([rows[row, :length] for row, length in enumerate(lengths)])
    return pad_to(joined, {0: rows.shape[1]})[None]


def both_passes(
    route: Route,
    sample: Sample,
    mask: Mask,
    analysis: Analysis | None = None,
    *,
    denominator_gradient: float = 1.0,
) -> Results:
    """`denominator_gradient` is as in `reference.attend`, and only for a fused backend."""
    problem = route.problem
    if problem.is_served:  # it has no backward pass
        return forward_pass(route, sample, mask, analysis)

    def operands_of(floats: Results) -> tuple[Grads, Operands]:
        operands = sample.with_floats(floats).operands(problem)
        return operands.differentiable, operands

    if not route.is_fused:
        key = None if sample.seeds is None else jax.random.key(0)
        out, pull_back = jax.vjp(
            lambda floats: stock.attend(problem, mask, operands_of(floats)[1], None, key).out,
            sample.floats,
        )
        return {"out": out, **pull_back(sample.d_out)[0]}
    _, pull_back, operands = jax.vjp(operands_of, sample.floats, has_aux=True)
    with problem.target.in_force():
        kernel = route.prepare(mask, operands, analysis)
        result = kernel.forward(operands)
        saved = result._replace(out=result.out * denominator_gradient).saved(sample.d_out)
        return {"out": result.out, **pull_back(kernel.backward(operands, saved))[0]}


def forward_pass(
    route: Route, sample: Sample, mask: Mask, analysis: Analysis | None = None
) -> Results:
    operands = sample.operands(route.problem)
    if not route.is_fused:
        return {"out": stock.attend(route.problem, mask, operands, None, None).out}
    with route.problem.target.in_force():
        return {"out": route.prepare(mask, operands, analysis).forward(operands).out}


def expected(problem: Problem, **options: Any) -> Callable[[Sample, Mask, Array | None], Results]:
    """Gives what `both_passes` should. It calls each function whole, and knows nothing of terms.

    `options`, and the last argument, which is `dropout`, are those of `reference.attend`.
    """
    formula = problem.formula

    def attend(floats: Results, sample: Sample, mask: Mask, dropout: Array | None) -> Array:
        given, score_mod = sample.with_floats(floats), None
        if of_mask := formula.mask_function:
            mask = dataclasses.replace(
                mask, mask_mod=functools.partial(_whole, of_mask, mask, given.mask_closed_over, 0.0)
            )
        if of_score := formula.score_function:
            score_mod = functools.partial(_whole, of_score, mask, given.closed_over)
        return reference.attend(
            given.query, *given.widened(problem.value_size), mask,
            scale=formula.scale, bias=given.bias, score_mod=score_mod, logit_cap=formula.logit_cap,
            dropout=dropout, zero_fully_masked=True, **options,
        )  # fmt: skip

    def run(sample: Sample, mask: Mask, dropout: Array | None) -> Results:
        wide = jax.tree.map(lambda array: array.astype(jnp.float32), sample.floats)
        if problem.is_served:
            out = attend(wide, sample, mask, dropout)
            return {
                "out": _end_to_end(out, _mixed_lengths(problem))
                if problem.serving.is_mixed
                else out
            }
        out, pull_back = jax.vjp(lambda floats: attend(floats, sample, mask, dropout), wide)
        d_out = sample.d_out[:, :, options.get("heads", slice(None))]
        return {"out": out, **pull_back(d_out.astype(jnp.float32))[0]}

    return jax.jit(run, compiler_options=reference.UNTUNED)


def _whole(
    function: Pairwise,
    mask: Mask,
    closed_over: Any,
    score: Any,
    row: Array,
    head: Array,
    position: Array,
    key: Array,
) -> Array:
    """A traced function adds the offset for itself, from among the arrays that it closes over."""
    offset = 0 if mask.q_offset is None else jnp.take(mask.q_offset, row, mode="clip")
    return function.whole(jnp.float32(score), (row, head, position - offset, key), closed_over)


def fault(got: Results, wanted: Results, tolerance: float = reference.TOLERANCE) -> str:
    """What is wrong with the first result that is too far from the reference's, or nothing."""
    for name in (name for name in _WHAT if name in got):
        if not (error := reference.error(got[name], wanted[name])) <= tolerance:
            what = _WHAT[name]
            return (
                f"{what} is off by {error:.0e}" if np.isfinite(error) else f"{what} is not finite"
            )
    return ""


def sample_for(problem: Problem) -> Sample:
    """In NumPy. The logits have a standard deviation of 1.5."""
    random, p = np.random.default_rng(0), problem

    def normal(*shape: int, size: float = 1, dtype: Any = p.dtype) -> Any:
        numbers = size * random.standard_normal(shape, np.float32)
        # A score function may magnify the rounding to TF32. A cache is cast to the queries' dtype.
        rounding = jnp.bfloat16 if p.formula.score_function else p.dtype
        return numbers.astype(rounding).astype(dtype)

    size = (1.5 / (abs(p.formula.scale or 1) * p.head_dim**0.5)) ** 0.5

    def cached(
        width: int, size: float, dtype: Any, varies: tuple[bool, ...] | None
    ) -> tuple[Any, Any]:
        shape = p.batch, p.kv_len, p.kv_heads
        if varies is None:
            return normal(*shape, width, size=size, dtype=dtype), None
        if p.page_size and any(varies[:2]):
            varies = True, True, varies[2]
        scale = random.uniform(0.5, 1.5, [*np.where(varies, shape, 1), 1]) * size / _UNITS
        stored = np.clip(normal(*shape, width, size=_UNITS, dtype=np.float32), -127, 127)
        return stored.astype(dtype), scale.astype(np.float32)

    key_dtype, value_dtype = p.cache_dtypes or (p.dtype, p.dtype)
    query = normal(p.batch, p.q_len, p.heads, p.head_dim, size=size)
    key, key_scale = cached(p.head_dim, size, key_dtype, p.serving.key_scale)
    value, value_scale = None, None
    if not p.serving.is_latent:
        value, value_scale = cached(p.value_size, 1, value_dtype, p.serving.value_scale)
    seeds = random.integers(2**32, size=(p.batch, p.heads, 2), dtype=np.uint32)
    return Sample(
        query,
        key,
        value,
        normal(1, p.heads, *p.lengths, dtype=p.bias_dtype or p.dtype) if p.has_bias else None,
        tuple(_closed_over_by(p.formula.score_function, random)),
        tuple(_closed_over_by(p.formula.mask_function, random)),
        seeds if p.formula.dropout_rate else None,
        normal(p.batch, p.q_len, p.heads, p.value_size),
        key_scale,
        value_scale,
    )


def _closed_over_by(function: Pairwise | None, random: Any) -> Iterator[Any]:
    """The real arrays may be traced. These hold floats near 1, and small integers."""
    for variable in function.whole.closed_over if function else ():
        shape, dtype = variable.aval.shape, variable.aval.dtype
        if jnp.issubdtype(dtype, jax.dtypes.prng_key):
            yield jnp.broadcast_to(jax.random.key(0, dtype=dtype), shape)
        elif jnp.issubdtype(dtype, jnp.floating):
            yield np.asarray(random.uniform(0.5, 1.5, shape), dtype)
        elif jnp.issubdtype(dtype, jnp.bool):
            yield np.asarray(random.random(shape) < 0.8)
        else:
            yield np.asarray(random.integers(1, 8, shape), dtype)


def masks_for(problem: Problem) -> Iterator[tuple[str, Mask]]:
    """Masks with the problem's own parts, whose data between them reaches each of its kernels."""
    two_rows, crowded = ([0.07, 0.08, 0.55, 0.9], [0.66]), list(np.linspace(0, 1, 30)[1:-1])
    yield "one document a row", _mask(problem, ([], []))
    if masks.arrays(problem.mask):
        yield "packed rows", _mask(problem, two_rows)
        yield "ids that recur", _mask(problem, ([0.2, 0.5, 0.8], [0.35, 0.7]), recurs=True)
    if problem.mask.segment_ids is not None or problem.mask.dense is not None:
        # At each end of the buffers, where a kernel could read or write past them.
        token = 1 / problem.kv_len
        lone_ends = tuple([token / 2, gap, gap + token, 1 - 1.5 * token] for gap in (0.5, 0.3))
        yield "documents of one token", _mask(problem, lone_ends, pads=2)
        yield "many documents", _mask(problem, (crowded, crowded[1:]))
    if problem.mask.dense is not None:
        yield "bidirectional documents", _mask(problem, two_rows, looks_ahead=True, pads=1)


def _mask(
    problem: Problem,
    edges: tuple[list[float], ...],
    recurs: bool = False,
    looks_ahead: bool = False,
    pads: int | None = None,
) -> Mask:
    """`edges` are where documents end, as shares of a row. The id `pads` marks padding."""

    def ids(size: int) -> Any:
        place = np.arange(size) / size
        rows = [np.searchsorted(edges[row % 2], place, "right") for row in range(problem.batch)]
        return np.array(rows, np.int32) % (2 if recurs else size)

    q_ids, kv_ids, rows = ids(problem.q_len), ids(problem.kv_len), np.arange(problem.batch)
    is_in_the_array = kv_ids != pads  # so that most arrays have no gaps, and some have
    if pads is None:
        pads = len(edges[0]) or -1  # the first row's last document
    offsets = rows * 29 + 11
    if problem.is_decoding:  # the queries stand two thirds of the way along the cache
        offsets = rows * 29 % max(problem.kv_len // 6, 1) + problem.kv_len * 2 // 3
        q_ids = np.broadcast_to(kv_ids[rows, offsets][:, None], q_ids.shape)
    data = {
        "segment_ids": lambda: q_ids,
        "kv_segment_ids": lambda: kv_ids,
        "q_padding": lambda: q_ids == pads,
        "kv_padding": lambda: kv_ids == (1 if recurs else pads),
        "prefix": lambda: np.arange(problem.kv_len) + 0 * kv_ids < problem.kv_len // 3,
        "q_offset": lambda: np.int32(problem.known_offset or offsets),
        "kv_lengths": lambda: np.int32(problem.kv_len * (0.9 - rows % 2 * 0.3) + 1),
        "dense": lambda: np.tril(
            (q_ids[:, None, :, None] == kv_ids[:, None, None, :]) & is_in_the_array[:, None, None],
            problem.kv_len if looks_ahead else offsets[0] * problem.is_decoding,
        ),
    }
    given: dict[str, Any] = {
        name: np.broadcast_to(data[name](), like.shape).copy()
        for name, like in masks.arrays(problem.resized().mask).items()
    }
    return dataclasses.replace(problem.mask, **given)
