"""Runs a route's two passes on made-up data of a problem's shape, outside any model.

`sample_for` and `masks_for` make up the data. `both_passes` runs the route on it,
`reference_passes` runs the reference on the same data, and `describe_fault` compares the two.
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
from praxis_cudnn_attn.attention.kernels import pad_to, with_exact_term_grads
from praxis_cudnn_attn.attention.kv_cache import Cache
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import Analysis
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.types import Grads, Operands, Problem, Saved

# The output under "out", and each gradient under the name of its array.
type Results = dict[str, Any]

_QUANTISED_STD = 32  # the standard deviation of the numbers in a cache that has a scale

# What a message calls each result, in the order in which they are compared.
_RESULT_DESCRIPTIONS = {
    "out": "the output",
    "residual": "the residual",
    "largest_logit": "the largest logit",
    "query": "the gradient of the query",
    "key": "the gradient of the key",
    "value": "the gradient of the value",
    "bias": "the gradient of the bias",
    "extra_logit": "the gradient of the extra logit",
    "closed_over": "the gradient of what the score function closes over",
}


class Sample(NamedTuple):
    """The arrays of a made-up call, as plain rows. `operands` lays them out for a kernel."""

    query: Any
    key: Any
    value: Any  # None for a latent cache
    bias: Any
    closed_over: tuple[Any, ...]  # by the score function
    mask_closed_over: tuple[Any, ...]  # by the mask function
    seeds: Any  # for dropout
    d_out: Any  # the gradient of the output
    key_scale: Any = None  # laid out as for rows, even if the keys go into pages
    value_scale: Any = None

    @property
    def differentiable(self) -> Results:
        """The arrays that get gradients, by name. "closed_over" holds its floats by index."""
        arrays = {"query": self.query, "key": self.key, "value": self.value, "bias": self.bias}
        arrays["closed_over"] = {
            index: array
            for index, array in enumerate(self.closed_over)
            if jnp.issubdtype(array.dtype, jnp.floating)
        }
        return {name: tree for name, tree in arrays.items() if jax.tree.leaves(tree)}

    def with_differentiable(self, arrays: Results) -> "Sample":
        """Returns the sample with new arrays in the place of those of `differentiable`.

        Closed-over arrays are cast back to the dtypes with which their function was traced.
        """
        replacements = arrays.get("closed_over", {})
        closed_over = tuple(
            replacements.get(index, array).astype(array.dtype)
            for index, array in enumerate(self.closed_over)
        )
        return self._replace(**(arrays | {"closed_over": closed_over}))

    def operands(self, problem: Problem) -> Operands:
        """Lays the arrays out as this problem's kernel takes them. Pages lie in reverse order."""
        shape = problem.batch, problem.heads, *problem.lengths
        score_terms = _terms(problem.formula.score_function, self.closed_over, shape)
        mask_terms = _terms(problem.formula.mask_function, self.mask_closed_over, shape)

        cached = self.key, self.value, self.key_scale, self.value_scale
        page_table = None
        if problem.page_size:
            cached = jax.tree.map(lambda rows: _as_reversed_pages(rows, problem.page_size), cached)
            page_count = len(cached[0])
            page_table = jnp.arange(page_count, dtype=jnp.int32)[::-1].reshape(problem.batch, -1)
        key, value, key_scale, value_scale = cached

        query = self.query
        query_starts = None
        if problem.serving.is_mixed:
            lengths = _mixed_lengths(problem)
            query = _end_to_end(query, lengths)
            query_starts = jnp.asarray(np.cumsum([0, *lengths]), jnp.int32)

        cache = Cache(
            page_table=page_table,
            key_scale=key_scale,
            value_scale=value_scale,
            query_starts=query_starts,
            value_size=problem.value_size if value is None else None,
        )
        return Operands(
            query=query,
            key=key,
            value=value,
            bias=self.bias,
            score_terms=score_terms,
            mask_terms=mask_terms,
            seeds=self.seeds,
            cache=cache,
        )

    def plain_keys_and_values(self, value_size: int) -> tuple[Array, Array]:
        """Returns the reference's keys and values: scaled, and split out of a latent cache."""
        key, value = self.key, self.value
        if self.key_scale is not None:
            key = key.astype(jnp.float32) * self.key_scale
        if self.value_scale is not None:
            value = value.astype(jnp.float32) * self.value_scale
        if value is None:
            value = key[..., :value_size]
        return key, value


def _terms(
    function: Pairwise | None, closed_over: tuple[Any, ...], shape: tuple[int, int, int, int]
) -> tuple[Any, ...]:
    return () if function is None else function.terms(closed_over, shape)


def _as_reversed_pages(rows: Array, page_size: int) -> Array:
    """Cuts rows into pages, with the last page first. A scale that all keys share is not cut."""
    if rows.shape[:2] == (1, 1):
        return rows
    return rows.reshape(-1, page_size, *rows.shape[2:])[::-1]


def _mixed_lengths(problem: Problem) -> list[int]:
    """Returns how many queries each row of a mixed batch has.

    The last row is a prompt that leaves one token unused. Each other row has a single token, or
    none if the tokens have run out.
    """
    single_tokens = min(problem.batch - 1, problem.q_len)
    empty_rows = problem.batch - 1 - single_tokens
    prompt_length = max(problem.q_len - single_tokens - 1, 0)
    return [1] * single_tokens + [0] * empty_rows + [prompt_length]


def _end_to_end(rows: Array, lengths: list[int]) -> Array:
    """Joins the first `lengths` tokens of each row into one row, padded to the rows' length."""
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
    """Runs a route on a sample, and returns the output and the gradients.

    A problem with a server's cache has no backward pass, and gives only the output.

    Args:
      route: What to run, and the problem that it is for.
      sample: From `sample_for`.
      mask: One with the parts and shapes of the problem's, as from `masks_for`.
      analysis: The mask's analysis, if the caller has it already.
      denominator_gradient: As in `reference.attend_with_statistics`. Only a fused route follows it.
    """
    problem = route.problem
    if problem.is_served:
        return forward_pass(route, sample, mask, analysis)
    if not route.is_fused:
        return _both_passes_on_stock(problem, sample, mask)

    def to_operands(arrays: Results) -> tuple[Grads, Operands]:
        operands = sample.with_differentiable(arrays).operands(problem)
        return operands.differentiable, operands

    def backward(operands: Operands, saved: Saved) -> Grads:
        # A backward pass reads these two only for the gradient through the denominator.
        out, delta = jax.tree.map(lambda x: x * denominator_gradient, (saved.out, operands.delta))
        return kernel.backward(operands._replace(delta=delta), saved._replace(out=out))

    # The kernel gives the gradients of its operands, and JAX carries those back to the sample.
    _, pull_back, operands = jax.vjp(to_operands, sample.differentiable, has_aux=True)
    with problem.target.in_force():
        kernel = route.prepare(mask, operands, analysis)
        result = kernel.forward(operands)
        saved = result.for_backward(sample.d_out)
        (gradients,) = pull_back(with_exact_term_grads(problem, backward, operands, saved))
        return {"out": result.out, **gradients}


def _both_passes_on_stock(problem: Problem, sample: Sample, mask: Mask) -> Results:
    dropout_key = None if sample.seeds is None else jax.random.key(0)

    def attend(arrays: Results) -> Array:
        operands = sample.with_differentiable(arrays).operands(problem)
        return stock.attend(problem, mask, operands, None, dropout_key).out

    out, pull_back = jax.vjp(attend, sample.differentiable)
    (gradients,) = pull_back(sample.d_out)
    return {"out": out, **gradients}


def forward_pass(
    route: Route, sample: Sample, mask: Mask, analysis: Analysis | None = None
) -> Results:
    """Runs only the forward pass of `both_passes`, and returns the output under "out"."""
    operands = sample.operands(route.problem)
    if not route.is_fused:
        return {"out": stock.attend(route.problem, mask, operands, None, None).out}
    with route.problem.target.in_force():
        kernel = route.prepare(mask, operands, analysis)
        return {"out": kernel.forward(operands).out}


def reference_passes(
    problem: Problem, **options: Any
) -> Callable[[Sample, Mask, Array | None], Results]:
    """Returns a jitted function that computes, with the reference, what `both_passes` should.

    That function takes a sample, a mask, and the factors of any dropout. `options` go to
    `reference.attend`.
    """

    def run(sample: Sample, mask: Mask, dropout: Array | None) -> Results:
        def attend(arrays: Results) -> Array:
            changed = sample.with_differentiable(arrays)
            return _reference_output(problem, changed, mask, dropout=dropout, **options)

        in_float32 = jax.tree.map(lambda array: array.astype(jnp.float32), sample.differentiable)
        if problem.is_served:
            out = attend(in_float32)
            if problem.serving.is_mixed:
                out = _end_to_end(out, _mixed_lengths(problem))
            return {"out": out}

        out, pull_back = jax.vjp(attend, in_float32)
        d_out = sample.d_out[:, :, options.get("heads", slice(None))]
        (gradients,) = pull_back(d_out.astype(jnp.float32))
        return {"out": out, **gradients}

    return jax.jit(run, compiler_options=reference.UNTUNED)


def _reference_output(problem: Problem, sample: Sample, mask: Mask, **options: Any) -> Array:
    """Calls the reference. It gets each function whole, so the split into terms is checked too."""
    formula = problem.formula
    if formula.mask_function:
        unused_score = 0.0
        mask_mod = functools.partial(
            _call_whole_function, formula.mask_function, mask, sample.mask_closed_over, unused_score
        )
        mask = dataclasses.replace(mask, mask_mod=mask_mod)
    score_mod = None
    if formula.score_function:
        score_mod = functools.partial(
            _call_whole_function, formula.score_function, mask, sample.closed_over
        )

    key, value = sample.plain_keys_and_values(problem.value_size)
    return reference.attend(
        sample.query,
        key,
        value,
        mask,
        scale=formula.scale,
        bias=sample.bias,
        score_mod=score_mod,
        logit_cap=formula.logit_cap,
        zero_fully_masked=True,
        **options,
    )


def _call_whole_function(
    function: Pairwise,
    mask: Mask,
    closed_over: Any,
    score: Any,
    row: Array,
    head: Array,
    position: Array,
    key: Array,
) -> Array:
    """Calls a traced function for one logit, with the arguments that the reference passes.

    The reference's `position` includes the mask's `q_offset`. That is taken off again, since a
    traced function adds the offset for itself, from among the arrays that it closes over.
    """
    offset = 0 if mask.q_offset is None else jnp.take(mask.q_offset, row, mode="clip")
    return function.whole(jnp.float32(score), (row, head, position - offset, key), closed_over)


def describe_fault(got: Results, wanted: Results, tolerance: float = reference.TOLERANCE) -> str:
    """Describes the first result that is too far from the reference's. Returns "" if none is."""
    for name, description in _RESULT_DESCRIPTIONS.items():
        if name not in got:
            continue
        error = reference.error(got[name], wanted[name])
        if error <= tolerance:
            continue
        if np.isfinite(error):
            return f"{description} is off by {error:.0e}"
        return f"{description} is not finite"
    return ""


def sample_for(problem: Problem) -> Sample:
    """Makes up a problem's arrays, in NumPy and from a fixed seed.

    The scaled products of the queries and keys have a standard deviation of 1.5.
    """
    random = np.random.default_rng(0)
    normal = functools.partial(_draw_normal, random, problem)
    cached = functools.partial(_draw_cached, random, problem)
    formula = problem.formula
    serving = problem.serving

    logit_std_for_unit_inputs = abs(formula.scale or 1) * problem.head_dim**0.5
    std = (1.5 / logit_std_for_unit_inputs) ** 0.5
    key_dtype, value_dtype = problem.cache_dtypes or (problem.dtype, problem.dtype)
    by_query = problem.batch, problem.q_len, problem.heads

    query = normal((*by_query, problem.head_dim), problem.dtype, std=std)
    key, key_scale = cached(problem.head_dim, key_dtype, std=std, scale_varies=serving.key_scale)
    value = value_scale = None
    if not serving.is_latent:
        value, value_scale = cached(
            problem.value_size, value_dtype, std=1, scale_varies=serving.value_scale
        )
    seeds = random.integers(2**32, size=(problem.batch, problem.heads, 2), dtype=np.uint32)
    bias = None
    if problem.has_bias:
        bias = normal((1, problem.heads, *problem.lengths), problem.bias_dtype or problem.dtype)
    closed_over = tuple(_draw_closed_over(random, formula.score_function))
    mask_closed_over = tuple(_draw_closed_over(random, formula.mask_function))
    d_out = normal((*by_query, problem.value_size), problem.dtype)

    return Sample(
        query=query,
        key=key,
        value=value,
        bias=bias,
        closed_over=closed_over,
        mask_closed_over=mask_closed_over,
        seeds=seeds if formula.dropout_rate else None,
        d_out=d_out,
        key_scale=key_scale,
        value_scale=value_scale,
    )


def _draw_normal(
    random: np.random.Generator,
    problem: Problem,
    shape: tuple[int, ...],
    dtype: Any,
    *,
    std: float = 1,
) -> Any:
    """Draws normal numbers, and rounds them first so that the kernel's own casts lose nothing.

    A kernel casts a cache to the queries' dtype. With a score function the numbers are rounded to
    bfloat16, since the function may magnify a kernel's rounding to TF32.
    """
    numbers = std * random.standard_normal(shape, np.float32)
    rounding_dtype = jnp.bfloat16 if problem.formula.score_function else problem.dtype
    return numbers.astype(rounding_dtype).astype(dtype)


def _draw_cached(
    random: np.random.Generator,
    problem: Problem,
    head_size: int,
    dtype: Any,
    *,
    std: float,
    scale_varies: tuple[bool, ...] | None,
) -> tuple[Any, Any]:
    """Draws the keys or the values, and returns them with their scale, or with None.

    `scale_varies` says whether the scale differs by row, by key and by head. It is None if there
    is no scale.
    """
    by_key = problem.batch, problem.kv_len, problem.kv_heads
    shape = *by_key, head_size
    if scale_varies is None:
        return _draw_normal(random, problem, shape, dtype, std=std), None

    if problem.page_size and any(scale_varies[:2]):
        # It will be cut into pages as the keys are, so it needs an entry for each of them.
        scale_varies = True, True, scale_varies[2]
    scale_shape = [*np.where(scale_varies, by_key, 1), 1]
    scale = random.uniform(0.5, 1.5, scale_shape) * std / _QUANTISED_STD
    stored = _draw_normal(random, problem, shape, np.float32, std=_QUANTISED_STD)
    return np.clip(stored, -127, 127).astype(dtype), scale.astype(np.float32)


def _draw_closed_over(random: np.random.Generator, function: Pairwise | None) -> Iterator[Any]:
    """Yields a stand-in for each array that a function closes over, as the real one may be traced.

    Floats are near 1, integers are small, and most booleans are True.
    """
    if function is None:
        return
    for variable in function.whole.closed_over:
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
    """Yields named masks that have the parts of the problem's mask, and made-up data.

    The data varies, so that between them the masks reach each branch of the problem's route.
    """
    few_documents = [0.07, 0.08, 0.55, 0.9], [0.66]
    yield "one document a row", _make_mask(problem, ([], []))

    if masks.arrays(problem.mask):
        yield "packed rows", _make_mask(problem, few_documents)
        yield "ids that recur", _make_mask(problem, ([0.2, 0.5, 0.8], [0.35, 0.7]), ids_recur=True)

    if problem.mask.segment_ids is not None or problem.mask.dense is not None:
        # A lone token lies at each end of the buffers, where a kernel could read or write past
        # them. A third one, whose id is 2, is a gap in the middle.
        token = 1 / problem.kv_len
        lone_tokens = tuple([token / 2, gap, gap + token, 1 - 1.5 * token] for gap in (0.5, 0.3))
        yield "documents of one token", _make_mask(problem, lone_tokens, padding_id=2)
        crowded = list(np.linspace(0, 1, 30)[1:-1])
        yield "many documents", _make_mask(problem, (crowded, crowded[1:]))

    if problem.mask.dense is not None:
        mask = _make_mask(problem, few_documents, looks_ahead=True, padding_id=1)
        yield "bidirectional documents", mask


def _make_mask(
    problem: Problem,
    document_ends: tuple[list[float], ...],
    *,
    ids_recur: bool = False,
    looks_ahead: bool = False,
    padding_id: int | None = None,
) -> Mask:
    """Fills the arrays of the problem's mask with data for these documents.

    Args:
      problem: Gives the mask's parts and their shapes.
      document_ends: Where documents end, as fractions of a row: one list for the even rows, and
        one for the odd rows.
      ids_recur: Whether the documents' ids are 0 and 1 in turn. Keys with id 1 are then padding.
      looks_ahead: Whether the dense array lets a query see later keys.
      padding_id: The id of the document that is padding. By default it is that of the first row's
        last document, if that row has several, and the dense array then has no padding.
    """
    rows = np.arange(problem.batch)
    q_ids = _document_ids(problem.batch, problem.q_len, document_ends, ids_recur)
    kv_ids = _document_ids(problem.batch, problem.kv_len, document_ends, ids_recur)

    if padding_id is None:
        # So most dense arrays have no gaps, and some have.
        is_in_dense = np.ones(kv_ids.shape, bool)
        padding_id = len(document_ends[0]) if document_ends[0] else -1
    else:
        is_in_dense = kv_ids != padding_id

    if problem.is_decoding:  # the queries stand about two thirds of the way along the cache
        offsets = rows * 29 % max(problem.kv_len // 6, 1) + problem.kv_len * 2 // 3
        q_ids = np.broadcast_to(kv_ids[rows, offsets][:, None], q_ids.shape)
    else:
        offsets = rows * 29 + 11

    def dense() -> Any:
        in_same_document = q_ids[:, None, :, None] == kv_ids[:, None, None, :]
        visible = in_same_document & is_in_dense[:, None, None]
        if looks_ahead:
            return visible
        return np.tril(visible, offsets[0] if problem.is_decoding else 0)

    # Only the parts that the mask has are made, since a dense array may not fit in memory.
    makers = {
        "segment_ids": lambda: q_ids,
        "kv_segment_ids": lambda: kv_ids,
        "q_padding": lambda: q_ids == padding_id,
        "kv_padding": lambda: kv_ids == (1 if ids_recur else padding_id),
        "prefix": lambda: np.arange(problem.kv_len) < problem.kv_len // 3,
        "q_offset": lambda: np.int32(problem.known_offset or offsets),
        "kv_lengths": lambda: np.int32(problem.kv_len * (0.9 - rows % 2 * 0.3) + 1),
        "dense": dense,
    }
    full_shapes = masks.arrays(problem.resized().mask)  # with no row, query or key shared
    arrays: dict[str, Any] = {
        name: np.broadcast_to(makers[name](), spec.shape).copy()
        for name, spec in full_shapes.items()
    }
    return dataclasses.replace(problem.mask, **arrays)


def _document_ids(
    batch: int, length: int, document_ends: tuple[list[float], ...], ids_recur: bool
) -> Any:
    """Returns the `[batch, length]` segment ids for `_make_mask`. They count from 0 in each row."""
    fractions = np.arange(length) / length
    rows = [np.searchsorted(document_ends[row % 2], fractions, "right") for row in range(batch)]
    distinct_ids = 2 if ids_recur else length
    return np.array(rows, np.int32) % distinct_ids
