"""`Kernel`, the contract that every backend implements, and the parts that backends share.

Most classes here wrap another kernel, to pad its operands, say, or to run it on a part of the call.
The functions at the end do arithmetic on results and arrays.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.common.meshes import (
    CHECK_VARIANCE,
    mark_varying,
    varying_axes,
    without_varying_marks,
)
from praxis_cudnn_attn.attention.functions.pairwise import is_table
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import (
    EMPTY_QUERY_LSE,
    ByAxes,
    Grads,
    LogSumExp,
    Operands,
    Problem,
    Result,
    Saved,
)


class BranchName(NamedTuple):
    """The name of a branch in reports: its backend, and its label within that backend."""

    backend: str = ""
    label: str = ""

    def __str__(self) -> str:
        return f"{self.backend} {self.label}".rstrip()


# How many times a pass runs each branch.
type Launches = dict[BranchName, Array | int]


class Kernel(abc.ABC):
    """Both passes of attention, for one mask, on one device.

    With `logit` as in `dot_product_attention`, and j running over the keys that query i sees:

        forward:   lse[i] = log Σⱼ exp(logit[i,j])
                   out[i] = Σⱼ prob[i,j] · value[j],   where prob[i,j] = exp(logit[i,j] - lse[i])

        backward:  d_value[j]   = Σᵢ prob[i,j] · d_out[i]
                   d_logit[i,j] = prob[i,j] · (d_out[i]·value[j] - delta[i])
                   delta[i]     = d_out[i]·out[i]

    The backward pass must take `lse` and `out` from `saved`, and not work them out again. They may
    cover more keys than it is given, and it then returns its own keys' share of the gradients.
    The extra logit, a prefix and the ring all rest on that.

    A kernel that takes score functions may be given `operands.delta`. It must then use that as
    delta, and return in `Grads.delta` this sum over its own keys, in float32:

        Σⱼ prob[i,j] · d_out[i]·value[j]

    Over all the keys, that is `d_out[i]·out[i]` for an output that was never rounded.
    """

    @abc.abstractmethod
    def forward(self, operands: Operands) -> Result:
        """Returns the output and the log-sum-exp."""

    @abc.abstractmethod
    def backward(self, operands: Operands, saved: Saved) -> Grads:
        """Returns the gradients. Each has the shape and dtype of its operand."""

    def launches(self, name: BranchName) -> Launches:
        """Returns how often a pass takes each branch on this data, and runs no attention.

        `name` is that of the branch that built this kernel.
        """
        return {name: 1}

    def visited_logits(self, operands: Operands) -> dict[str, Array]:
        """Returns how many logits each sweep over the tiles computes for one head, if known."""
        return {}


# Builds the kernel for a mask and its operands, as `Route.prepare` does.
type Prepare = Callable[[Mask, Operands], Kernel]
type Span = tuple[Array | int, int]  # a start and a length


def with_exact_term_grads(
    problem: Problem, backward: Callable[[Operands, Saved], Grads], operands: Operands, saved: Saved
) -> Grads:
    """Runs a backward pass, and keeps the output's rounding out of the score terms' gradients.

    `saved.delta` comes from the rounded output, so a query's `d_logit` do not quite sum to 0. In
    the gradient of a term such as ALiBi's slope, a distance of thousands multiplies that error.

    So a second pass sums delta without that rounding, as `Kernel` describes, and a third takes the
    terms' gradients from it. The compiler keeps only what is used of each pass, and drops both if
    nothing needs those gradients.
    """
    grads = backward(operands, saved)

    # A `DistanceBias` only adds its table to the logits, so there nothing magnifies the error.
    term_grads = jax.tree.leaves(grads.score_terms)
    only_adds_tables = problem.has_compact_bias and all(map(is_table, term_grads))
    if only_adds_tables or not term_grads:
        return grads

    any_delta = jnp.zeros_like(saved.lse.peak)  # the sum does not depend on it
    exact_delta = backward(operands._replace(delta=any_delta), saved).delta
    exact = backward(operands._replace(delta=exact_delta), saved)
    return grads._replace(score_terms=exact.score_terms)


@dataclasses.dataclass
class MergeKeySets(Kernel):
    """Joins two kernels into one softmax. No query may see the same key in both."""

    first: Kernel
    second: Kernel

    def forward(self, operands: Operands) -> Result:
        out, lse = merge(self.first.forward(operands), self.second.forward(operands))
        return Result(out.astype(operands.query.dtype), lse)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        first = self.first.backward(operands, saved)
        second = self.second.backward(operands, saved)
        grads: Grads = jax.tree.map(jnp.add, first, second)
        return grads

    def launches(self, name: BranchName) -> Launches:
        first = self.first.launches(name)
        second = self.second.launches(name)
        return {launch: first.get(launch, 0) + second.get(launch, 0) for launch in first | second}


class Block(Kernel):
    """Attention within a rectangle of the queries and keys. Outside it, nothing sees anything."""

    def __init__(
        self,
        prepare: Prepare,
        mask: Mask,
        operands: Operands,
        queries: Span,
        keys: Span,
        *,
        causal: bool,
    ) -> None:
        """Builds the kernel for the rectangle.

        Args:
          prepare: Builds a kernel from the rectangle's mask and operands.
          mask: The mask of the whole call. Its arrays are cut to the rectangle, and its own
            `causal` and `q_offset` are ignored.
          operands: The operands of the whole call.
          queries: The rectangle's first query, and how many it has.
          keys: Its first key, and how many it has.
          causal: Whether the rectangle is causal, counting queries and keys from its own corner.
        """
        self._spans = {"t": queries, "s": keys}
        inside = masks.tile(mask, *queries, *keys)
        inside = dataclasses.replace(inside, causal=causal, q_offset=None)
        self._inner = prepare(inside, self._cut(operands))

    def forward(self, operands: Operands) -> Result:
        part = self._inner.forward(self._cut(operands))
        return _paste(Nothing().forward(operands), part, self._spans)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        part = self._inner.backward(self._cut(operands), saved.map(axis_slicer(self._spans)))
        zeros: Grads = jax.tree.map(jnp.zeros_like, operands.differentiable)
        return _paste(zeros, part, self._spans)

    def launches(self, name: BranchName) -> Launches:
        return self._inner.launches(name)

    def _cut(self, operands: Operands) -> Operands:
        """Returns the rectangle's operands, with dropout seeds of its own."""
        first_query, _ = self._spans["t"]
        first_key, _ = self._spans["s"]
        return operands.map(axis_slicer(self._spans)).reseeded(first_query, first_key)


def axis_slicer(spans: dict[str, Span]) -> ByAxes:
    """Returns a function for the `map` methods, which slices each axis whose letter has a span."""

    def cut(array: Array, letters: str) -> Array:
        for axis, letter in enumerate(letters):
            if letter in spans:
                start, length = spans[letter]
                array = lax.dynamic_slice_in_dim(array, start, length, axis)
        return array

    return cut


def _paste[T: (Result, Operands)](whole: T, part: T, spans: dict[str, Span]) -> T:
    """Writes the arrays of `part` into those of `whole`, where `axis_slicer` would read."""

    def paste(letters: str, array: Array, piece: Array) -> Array:
        corner = [jnp.int32(spans[letter][0] if letter in spans else 0) for letter in letters]
        return lax.dynamic_update_slice(array, piece.astype(array.dtype), corner)

    axis_letters = whole.map(lambda _, letters: letters)
    updated: T = jax.tree.map(paste, axis_letters, whole, part)
    return updated


def add_part(total: Grads, part: Grads, spans: dict[str, Span]) -> Grads:
    """Adds to `total` the gradients `part`, of operands that were cut to `spans`."""
    sums = jax.tree.map(jnp.add, total.map(axis_slicer(spans)), part)
    return _paste(total, sums, spans)


class Nothing(Kernel):
    """The kernel for a mask that hides everything. Its output and gradients are 0."""

    def forward(self, operands: Operands) -> Result:
        shape = *operands.query.shape[:3], operands.value_size
        out = jnp.zeros_like(operands.query, shape=shape)
        lse = jnp.full_like(out[..., 0], -jnp.inf, jnp.float32).swapaxes(1, 2)
        return Result(out, LogSumExp.from_total(lse))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        grads: Grads = jax.tree.map(jnp.zeros_like, operands.differentiable)
        return grads

    def launches(self, name: BranchName) -> Launches:
        return {}


@dataclasses.dataclass
class PadToSizes(Kernel):
    """Pads the operands with zeros to the sizes that `inner` needs, and crops its results.

    `inner` must hide the added keys.
    """

    inner: Kernel
    q_len: int
    kv_len: int
    head_dim: int

    def forward(self, operands: Operands) -> Result:
        out, lse = self.inner.forward(operands.map(self._pad))
        q_len, _ = operands.lengths
        lse = LogSumExp(lse.peak[..., :q_len], lse.rest[..., :q_len])
        return Result(_crop(out, operands.query), lse)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        padded = saved.map(self._pad)
        # The added queries are marked as seeing nothing, so that all their probabilities are 0.
        peak = pad_to(saved.lse.peak, {2: self.q_len}, EMPTY_QUERY_LSE)
        padded = padded._replace(lse=padded.lse._replace(peak=peak))
        grads = self.inner.backward(operands.map(self._pad), padded)
        return jax.tree.map(_crop, grads, operands.differentiable)

    def _pad(self, array: Array, letters: str) -> Array:
        sizes = {"t": self.q_len, "s": self.kv_len, "h": self.head_dim, "v": self.head_dim}
        by_axis = {axis: sizes[letter] for axis, letter in enumerate(letters) if letter in sizes}
        return pad_to(array, by_axis)


@dataclasses.dataclass
class ZeroUnused(Kernel):
    """Zeroes the results for queries and keys that take no part in the attention.

    `inner` may leave anything in those places, even memory that it never wrote.

    Attributes:
      inner: The kernel that does the attention.
      queries: True for the queries that take part.
      keys: True for the keys that take part. None leaves all the keys' gradients as they are.
    """

    inner: Kernel
    queries: Bool[Array, "#B #N T"]
    keys: Bool[Array, "B S"] | None = None

    def forward(self, operands: Operands) -> Result:
        out, lse = self.inner.forward(operands)
        return Result(self._zero_unused_queries(out), lse.keep_where(self.queries, -jnp.inf))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        saved = saved._replace(lse=saved.lse.keep_where(self.queries, EMPTY_QUERY_LSE))
        grads = self.inner.backward(operands, saved)
        grads = grads._replace(query=self._zero_unused_queries(grads.query))
        if self.keys is None:
            return grads
        is_used = self.keys[:, :, None, None]
        d_key = jnp.where(is_used, grads.key, 0)
        d_value = jnp.where(is_used, grads.value, 0)
        return grads._replace(key=d_key, value=d_value)

    def _zero_unused_queries(self, array: Array) -> Array:
        return jnp.where(per_query(self.queries), array, 0)


@dataclasses.dataclass
class MeanIfEmpty(Kernel):
    """Gives a query that sees nothing the mean of all values, as Praxis does, and not 0."""

    inner: Kernel

    def forward(self, operands: Operands) -> Result:
        out, lse = self.inner.forward(operands)
        return Result(self._fill_with_mean(out, lse.is_empty, operands.value), lse)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        fill = functools.partial(self._fill_with_mean, saved.out, saved.is_empty)
        _, pull_back = jax.vjp(fill, operands.value)
        (through_the_mean,) = pull_back(saved.d_out)
        grads = self.inner.backward(operands, saved)
        return grads._replace(value=grads.value + through_the_mean)

    def launches(self, name: BranchName) -> Launches:
        return self.inner.launches(name)

    @staticmethod
    def _fill_with_mean(out: Array, is_empty: Array, value: Array) -> Array:
        group_size = out.shape[2] // value.shape[2]
        mean = jnp.repeat(mean_of_values(value), group_size, axis=2)
        return jnp.where(per_query(is_empty), mean, out.astype(mean.dtype)).astype(out.dtype)


@dataclasses.dataclass
class _ZeroedKeys(Kernel):
    """Runs `inner` on a copy of the keys and values in which the unused ones are 0."""

    inner: Kernel
    unused: Bool[Array, "#B #N S"]

    def forward(self, operands: Operands) -> Result:
        return self.inner.forward(operands.without_keys(self.unused))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self.inner.backward(operands.without_keys(self.unused), saved)


def on_zeroed_keys(kernel: Kernel, unused: Bool[Array, "#B #N S"] | None) -> Kernel:
    """Wraps `kernel`, so that it gets zeros for the `unused` keys and their values, if any.

    This costs a copy. It is for a library that loads those keys, so that a NaN there would spread.
    """
    return kernel if unused is None else _ZeroedKeys(kernel, unused)


@dataclasses.dataclass
class OutsideVarianceChecks(Kernel):
    """Runs a kernel with the variance checks of a caller's `shard_map` turned off.

    Those checks follow along which mesh axes each array varies, and a Pallas kernel cannot. Its
    results are marked as varying wherever any of its inputs does. A backend that uses this lists
    `CHECK_VARIANCE` among its private imports.

    Attributes:
      build: Builds the kernel from `arrays`.
      arrays: Every array that `build` needs, so that their marks can be removed too.
    """

    build: Callable[[Any], Kernel]
    arrays: Any

    def forward(self, operands: Operands) -> Result:
        return self._unchecked(lambda kernel, *rest: kernel.forward(*rest), operands)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self._unchecked(lambda kernel, *rest: kernel.backward(*rest), operands, saved)

    def visited_logits(self, operands: Operands) -> dict[str, Array]:
        return self.build(self.arrays).visited_logits(operands)

    def _unchecked[T](self, run: Callable[..., T], *arguments: Any) -> T:
        """Builds the kernel, and returns `run(kernel, *arguments)`, with the checks off."""
        axes = varying_axes((self.arrays, arguments))
        if not axes:
            return run(self.build(self.arrays), *arguments)
        with CHECK_VARIANCE.get()(False):
            arrays, arguments = without_varying_marks((self.arrays, arguments))
            results = run(self.build(arrays), *arguments)
        return mark_varying(results, axes)


def mean_of_values(value: Float[Array, "B S K V"]) -> Float[Array, "B 1 K V"]:
    """Returns the mean of each row's values, in float32 or wider, or 0 where it is not finite."""
    wide = value.astype(jnp.promote_types(value.dtype, jnp.float32))
    return finite_or_zero(wide.mean(axis=1, keepdims=True))


def finite_or_zero(mean: Array) -> Array:
    """Replaces NaN and infinity by 0. A mean includes the unused values, which may hold either."""
    return jnp.where(jnp.isfinite(mean), mean, 0)


def merge(*parts: Result) -> Result:
    """Joins the results for several sets of keys into that of one softmax over them all.

    The output is float32 or wider.
    """
    peak = functools.reduce(jnp.maximum, (part.lse.peak for part in parts))
    is_empty = jnp.isneginf(peak)
    finite_peak = jnp.where(is_empty, 0, peak)

    # A part's weight is its softmax denominator, divided by exp(peak).
    weights = [jnp.exp(part.lse.peak - finite_peak + part.lse.rest) for part in parts]
    total = jnp.where(is_empty, 1, functools.reduce(jnp.add, weights))
    weighted_outputs = (
        per_query(weight / total) * part.out for weight, part in zip(weights, parts, strict=True)
    )
    out = functools.reduce(jnp.add, weighted_outputs)
    return Result(out, LogSumExp(peak, jnp.log(total)))


def scale_products(products: Array, scale: float) -> Array:
    """Multiplies the products of queries and keys by `scale`, up to the largest finite number.

    That limit stops a compiler from fusing the multiplication with the later subtraction of the
    largest logit. Fusing would leave a rounding error, which for a huge logit overflows `exp`.
    """
    if scale == 0:  # as for a mean of the values, to which a key that holds NaN must not matter
        return jnp.zeros_like(products)
    return jnp.minimum(scale * products, jnp.finfo(products.dtype).max)


def per_query(statistic: Shaped[Array, "B N T"]) -> Shaped[Array, "B T N 1"]:
    """Transposes an array with one number for each query, to broadcast against the output."""
    return statistic.swapaxes(1, 2)[..., None]


def sum_like(gradient: Array, operand: Array) -> Array:
    """Sums a gradient over the axes along which `operand` is broadcast, and gives it that dtype."""
    if gradient.shape == operand.shape:
        return gradient.astype(operand.dtype)
    shared = [axis for axis, size in enumerate(operand.shape) if size == 1]
    return jnp.sum(gradient, axis=shared, keepdims=True, dtype=jnp.float32).astype(operand.dtype)


def pad_to(array: Array, sizes: dict[int, int], fill: float | None = 0) -> Array:
    """Pads the end of each axis in `sizes` with `fill`, up to the size given for that axis.

    A `fill` of None repeats the last entry.
    """
    if all(array.shape[axis] == size for axis, size in sizes.items()):
        return array
    widths = [
        (0, sizes[axis] - size if axis in sizes else 0) for axis, size in enumerate(array.shape)
    ]
    if fill is None:
        return jnp.pad(array, widths, mode="edge")
    return jnp.pad(array, widths, constant_values=fill)


def round_up(size: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `size`."""
    return -(-size // multiple) * multiple


def _crop(padded: Array, original: Array) -> Array:
    """Cuts `padded` back to the shape of `original`."""
    return padded[tuple(slice(size) for size in original.shape)]
