"""What a kernel is, and the kernels that are made of other kernels, for any backend."""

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
from praxis_cudnn_attn.attention.common.meshes import CHECK_VARIANCE, unmarked, vary, varying_axes
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import (
    EMPTY_ROW_LSE,
    ByAxes,
    Grads,
    LogSumExp,
    Operands,
    Result,
    Saved,
)


class Launch(NamedTuple):
    """A branch, as reports name it."""

    backend: str = ""
    label: str = ""

    def __str__(self) -> str:
        return f"{self.backend} {self.label}".rstrip()


type Launches = dict[Launch, Array | int]


class Kernel(abc.ABC):
    """Both passes of attention, for one mask, on one device.

    With `logit` as in `dot_product_attention`, and j running over the keys that query i sees:

        forward:   lse[i] = log Σⱼ exp(logit[i,j])
                   out[i] = Σⱼ prob[i,j] · value[j],   where prob[i,j] = exp(logit[i,j] - lse[i])

        backward:  d_value[j]   = Σᵢ prob[i,j] · d_out[i]
                   d_logit[i,j] = prob[i,j] · (d_out[i]·value[j] - d_out[i]·out[i])

    The backward pass must take `lse` and `out` from `saved`, and not work them out again. They may
    cover more keys than it is given, and it then returns its own keys' share of the gradients.
    The extra logit, a prefix and the ring all rest on that.
    """

    @abc.abstractmethod
    def forward(self, operands: Operands) -> Result: ...

    @abc.abstractmethod
    def backward(self, operands: Operands, saved: Saved) -> Grads:
        """Each gradient has the shape and dtype of its operand."""

    def launches(self, name: Launch) -> Launches:
        """How often a pass takes each branch, on this data. `name` is the one that built this."""
        return {name: 1}

    def visited_logits(self, operands: Operands) -> dict[str, Array]:
        """How many logits each of its sweeps computes for one head. Empty if that is not known."""
        return {}


type Prepare = Callable[[Mask, Operands], Kernel]
type Span = tuple[Array | int, int]  # a start and a length


@dataclasses.dataclass
class MergeKeySets(Kernel):
    """One softmax over two sets of keys that have none in common."""

    first: Kernel
    second: Kernel

    def forward(self, operands: Operands) -> Result:
        out, lse = merge(self.first.forward(operands), self.second.forward(operands))
        return Result(out.astype(operands.query.dtype), lse)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return jax.tree.map(
            jnp.add, self.first.backward(operands, saved), self.second.backward(operands, saved)
        )

    def launches(self, name: Launch) -> Launches:
        a, b = self.first.launches(name), self.second.launches(name)
        return {one: a.get(one, 0) + b.get(one, 0) for one in a | b}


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
        """Of `mask`, only the ids and paddings apply. `causal` is by the rectangle's own corner."""
        self._spans = {"t": queries, "s": keys}
        inside = masks.tile(mask, *queries, *keys)
        inside = dataclasses.replace(inside, causal=causal, q_offset=None)
        self._inner = prepare(inside, self._cut(operands))

    def forward(self, operands: Operands) -> Result:
        part = self._inner.forward(self._cut(operands))
        return _put(Nothing().forward(operands), part, self._spans)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        part = self._inner.backward(self._cut(operands), saved.map(cutting(self._spans)))
        return _put(jax.tree.map(jnp.zeros_like, operands.differentiable), part, self._spans)

    def launches(self, name: Launch) -> Launches:
        return self._inner.launches(name)

    def _cut(self, operands: Operands) -> Operands:
        first_query, first_key = (self._spans[letter][0] for letter in "ts")
        return operands.map(cutting(self._spans)).reseeded(first_query, first_key)


def cutting(spans: dict[str, Span]) -> ByAxes:
    """Cuts each axis whose letter has a span."""

    def cut(array: Array, letters: str) -> Array:
        for axis, letter in enumerate(letters):
            if letter in spans:
                array = lax.dynamic_slice_in_dim(array, *spans[letter], axis)
        return array

    return cut


def _put[T: (Result, Operands)](whole: T, part: T, spans: dict[str, Span]) -> T:
    """The inverse of `cutting`."""

    def put(letters: str, array: Array, piece: Array) -> Array:
        corner = [jnp.int32(spans[letter][0] if letter in spans else 0) for letter in letters]
        return lax.dynamic_update_slice(array, piece.astype(array.dtype), corner)

    updated: T = jax.tree.map(put, whole.map(lambda _, letters: letters), whole, part)
    return updated


def add_part(total: Grads, part: Grads, spans: dict[str, Span]) -> Grads:
    """Adds the gradients of operands that were cut to `spans`."""
    return _put(total, jax.tree.map(jnp.add, total.map(cutting(spans)), part), spans)


class Nothing(Kernel):
    """For a mask that hides everything."""

    def forward(self, operands: Operands) -> Result:
        shape = *operands.query.shape[:3], operands.value_size
        out = jnp.zeros_like(operands.query, shape=shape)
        lse = jnp.full_like(out[..., 0], -jnp.inf, jnp.float32).swapaxes(1, 2)
        return Result(out, LogSumExp.of(lse))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        grads: Grads = jax.tree.map(jnp.zeros_like, operands.differentiable)
        return grads

    def launches(self, name: Launch) -> Launches:
        return {}


@dataclasses.dataclass
class PadToTiles(Kernel):
    """Pads with zeros to the sizes that `inner` needs. `inner` must hide the added keys."""

    inner: Kernel
    q_len: int
    kv_len: int
    head_dim: int

    def forward(self, operands: Operands) -> Result:
        out, lse = self.inner.forward(operands.map(self._pad))
        lse = LogSumExp(*(part[..., : operands.lengths[0]] for part in lse))
        return Result(_crop(out, operands.query), lse)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        padded = saved.map(self._pad)
        peak = pad_to(saved.lse.peak, {2: self.q_len}, EMPTY_ROW_LSE)
        padded = padded._replace(lse=padded.lse._replace(peak=peak))
        grads = self.inner.backward(operands.map(self._pad), padded)
        return jax.tree.map(_crop, grads, operands.differentiable)

    def _pad(self, array: Array, letters: str) -> Array:
        sizes = {"t": self.q_len, "s": self.kv_len, "h": self.head_dim, "v": self.head_dim}
        return pad_to(array, {axis: sizes[one] for axis, one in enumerate(letters) if one in sizes})


@dataclasses.dataclass
class ZeroUnused(Kernel):
    """Discards what `inner` leaves, written or not, for queries and keys that take no part."""

    inner: Kernel
    queries: Bool[Array, "#B #N T"]  # True for those that take part
    keys: Bool[Array, "B S"] | None = None

    def forward(self, operands: Operands) -> Result:
        out, lse = self.inner.forward(operands)
        return Result(self._keep_queries(out), lse.only(self.queries, -jnp.inf))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        grads = self.inner.backward(
            operands, saved._replace(lse=saved.lse.only(self.queries, EMPTY_ROW_LSE))
        )
        grads = grads._replace(query=self._keep_queries(grads.query))
        if self.keys is None:
            return grads
        keys = self.keys[:, :, None, None]
        return grads._replace(
            key=jnp.where(keys, grads.key, 0), value=jnp.where(keys, grads.value, 0)
        )

    def _keep_queries(self, rows: Array) -> Array:
        return jnp.where(per_row(self.queries), rows, 0)


@dataclasses.dataclass
class MeanIfEmpty(Kernel):
    """Gives a query that sees nothing the mean of all values, as Praxis does, and not 0."""

    inner: Kernel

    def forward(self, operands: Operands) -> Result:
        out, lse = self.inner.forward(operands)
        return Result(self._filled(out, lse.is_empty, operands.value), lse)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        filled = functools.partial(self._filled, saved.out, saved.lse.peak == EMPTY_ROW_LSE)
        _, pull_back = jax.vjp(filled, operands.value)
        (through_the_mean,) = pull_back(saved.d_out)
        grads = self.inner.backward(operands, saved)
        return grads._replace(value=grads.value + through_the_mean)

    def launches(self, name: Launch) -> Launches:
        return self.inner.launches(name)

    @staticmethod
    def _filled(out: Array, is_empty: Array, value: Array) -> Array:
        mean = jnp.repeat(mean_of_values(value), out.shape[2] // value.shape[2], axis=2)
        return jnp.where(per_row(is_empty), mean, out.astype(mean.dtype)).astype(out.dtype)


def mean_of_values(value: Float[Array, "B S K V"]) -> Float[Array, "B 1 K V"]:
    """In float32 at least."""
    wide = value.astype(jnp.promote_types(value.dtype, jnp.float32))
    return finite_or_zero(wide.mean(axis=1, keepdims=True))


def finite_or_zero(mean: Array) -> Array:
    """The mean takes in unused slots, which may hold NaN."""
    return jnp.where(jnp.isfinite(mean), mean, 0)


@dataclasses.dataclass
class _ZeroedKeys(Kernel):
    inner: Kernel
    unused: Bool[Array, "#B #N S"]

    def forward(self, operands: Operands) -> Result:
        return self.inner.forward(operands.without_keys(self.unused))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self.inner.backward(operands.without_keys(self.unused), saved)


def on_zeroed_keys(kernel: Kernel, unused: Bool[Array, "#B #N S"] | None) -> Kernel:
    """For a library whose tiles take in unused keys, where a NaN would spread. It costs a copy."""
    return kernel if unused is None else _ZeroedKeys(kernel, unused)


def merge(*parts: Result) -> Result:
    """Joins the results for several sets of keys. The output is float32."""
    peak = functools.reduce(jnp.maximum, (part.lse.peak for part in parts))
    is_empty = jnp.isneginf(peak)
    level = jnp.where(is_empty, 0, peak)
    weights = [jnp.exp(part.lse.peak - level + part.lse.rest) for part in parts]
    total = jnp.where(is_empty, 1, functools.reduce(jnp.add, weights))
    shares = (per_row(one / total) * part.out for one, part in zip(weights, parts, strict=True))
    return Result(functools.reduce(jnp.add, shares), LogSumExp(peak, jnp.log(total)))


def scaled(products: Array, scale: float) -> Array:
    """The limit stops a compiler from fusing this product with a later subtraction of its maximum.

    That would leave the product's rounding error, which in a huge logit is enough to overflow.
    """
    if scale == 0:  # as for a mean of the values, to which a key that holds NaN must not matter
        return jnp.zeros_like(products)
    return jnp.minimum(scale * products, jnp.finfo(products.dtype).max)


def per_row(statistic: Shaped[Array, "B N T"]) -> Shaped[Array, "B T N 1"]:
    """Lines one number for each query up with the output."""
    return statistic.swapaxes(1, 2)[..., None]


def sum_like(gradient: Array, operand: Array) -> Array:
    """Sums over the axes along which a bias or a term is shared."""
    if gradient.shape == operand.shape:
        return gradient.astype(operand.dtype)
    shared = [axis for axis, size in enumerate(operand.shape) if size == 1]
    return jnp.sum(gradient, axis=shared, keepdims=True, dtype=jnp.float32).astype(operand.dtype)


def pad_to(array: Array, sizes: dict[int, int], fill: float | None = 0) -> Array:
    """Lengthens each axis in `sizes` to the size given for it. None repeats the last entry."""
    if all(array.shape[axis] == size for axis, size in sizes.items()):
        return array
    widths = [
        (0, sizes[axis] - size if axis in sizes else 0) for axis, size in enumerate(array.shape)
    ]
    if fill is None:
        return jnp.pad(array, widths, mode="edge")
    return jnp.pad(array, widths, constant_values=fill)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _crop(array: Array, like: Array) -> Array:
    return array[tuple(slice(size) for size in like.shape)]


@dataclasses.dataclass
class OutsideVarianceChecks(Kernel):
    """Lets a Pallas kernel, which cannot follow how arrays vary, run in a caller's `shard_map`.

    A backend that uses this lists `CHECK_VARIANCE` among its private imports.
    """

    build: Callable[[Any], Kernel]
    arrays: Any  # every array that `build` needs

    def forward(self, operands: Operands) -> Result:
        return self._unchecked(lambda kernel, *rest: kernel.forward(*rest), operands)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self._unchecked(lambda kernel, *rest: kernel.backward(*rest), operands, saved)

    def visited_logits(self, operands: Operands) -> dict[str, Array]:
        return self.build(self.arrays).visited_logits(operands)

    def _unchecked[T](self, run: Callable[..., T], *arguments: Any) -> T:
        axes = varying_axes((self.arrays, arguments))
        if not axes:
            return run(self.build(self.arrays), *arguments)
        with CHECK_VARIANCE.get()(False):
            own, arguments = unmarked((self.arrays, arguments))
            results = run(self.build(own), *arguments)
        return vary(results, axes)
