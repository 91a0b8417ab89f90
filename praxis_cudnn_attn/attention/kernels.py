"""What a kernel is, and the kernels that are made of other kernels, for any backend."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import EMPTY_ROW_LSE, Bias, Grads, Operands, Result, Saved


class Launch(NamedTuple):
    """One of a backend's kernels, as reports name it."""

    backend: str
    form: str = ""

    def __str__(self) -> str:
        return f"{self.backend} {self.form}".rstrip()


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

    def launches(self, backend: str) -> Launches:
        """How often a pass calls each kernel, on this data.

        A kernel is one call of the `backend` that prepared it, unless it branches, joins several
        kernels, or is `Counted`.
        """
        return {Launch(backend): 1}


type Prepare = Callable[[Mask, Operands], Kernel]
type Span = tuple[Array | int, int]  # a start and a length
# Whether the mask's data fits a kernel, and how to build that kernel.
type Case = tuple[Bool[Array, ""], Callable[[], Kernel]]


@dataclasses.dataclass
class Counted(Kernel):
    """Records what a branch runs, where that is not one plain call of the route's first backend."""

    inner: Kernel
    launch: Launch
    calls: Array | int = 1

    def forward(self, operands: Operands) -> Result:
        return self.inner.forward(operands)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self.inner.backward(operands, saved)

    def launches(self, backend: str) -> Launches:
        return {self.launch: self.calls}


@dataclasses.dataclass
class RuntimeBranch(Kernel):
    """Runs the first kernel that the data fits. Each is built inside its own branch.

    A GPU's host waits at every conditional, so however many cases there are, this is one.
    """

    cases: Sequence[Case]
    otherwise: Callable[[], Kernel]

    def forward(self, operands: Operands) -> Result:
        return self._switch(lambda kernel: kernel.forward(operands))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self._switch(lambda kernel: kernel.backward(operands, saved))

    def launches(self, backend: str) -> Launches:
        total: Launches = {}
        for place, build in enumerate(self._builders()):
            for name, count in build().launches(backend).items():
                total[name] = total.get(name, 0) + jnp.where(self._chosen() == place, count, 0)
        return total

    def _builders(self) -> list[Callable[[], Kernel]]:
        return [*(build for _, build in self.cases), self.otherwise]

    def _chosen(self) -> Array:
        return jnp.argmax(jnp.array([*(fits for fits, _ in self.cases), True]))

    def _switch[T](self, run: Callable[[Kernel], T]) -> T:
        branches = [lambda build=build: run(build()) for build in self._builders()]
        outcome: T = lax.switch(self._chosen(), branches)
        return outcome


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

    def launches(self, backend: str) -> Launches:
        a, b = self.first.launches(backend), self.second.launches(backend)
        return {name: a.get(name, 0) + b.get(name, 0) for name in a | b}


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
        self._queries, self._keys = queries, keys
        inside = masks.tile(mask, *queries, *keys)
        inside = dataclasses.replace(inside, causal=causal, q_offset=None)
        self._inner = prepare(inside, self._cut(operands))

    def forward(self, operands: Operands) -> Result:
        out, lse = self._inner.forward(self._cut(operands))
        start, q_len = self._queries[0], operands.lengths[0]
        return Result(_placed(out, start, q_len, 1), _placed(lse, start, q_len, 2, -jnp.inf))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        pairs = zip(saved, (1, 2, 1), strict=True)
        saved = Saved(*(lax.dynamic_slice_in_dim(one, *self._queries, axis) for one, axis in pairs))
        grads, (q_len, kv_len) = self._inner.backward(self._cut(operands), saved), operands.lengths
        d_key, d_value = (
            _placed(rows, self._keys[0], kv_len, 1) for rows in (grads.key, grads.value)
        )
        d_query = _placed(grads.query, self._queries[0], q_len, 1)
        return grads._replace(query=d_query, key=d_key, value=d_value)

    def launches(self, backend: str) -> Launches:
        return self._inner.launches(backend)

    def _cut(self, operands: Operands) -> Operands:
        assert operands.bias is None
        key, value = (lax.dynamic_slice_in_dim(rows, *self._keys, 1) for rows in operands[1:3])
        return operands._replace(
            query=lax.dynamic_slice_in_dim(operands.query, *self._queries, 1),
            key=key,
            value=value,
            distances=operands.distances
            and operands.distances.of_tile(*self._queries, *self._keys),
        ).reseeded(self._queries[0], self._keys[0])


def _placed(part: Array, start: Array | int, size: int, axis: int, fill: float = 0) -> Array:
    whole = jnp.full_like(part, fill, shape=(*part.shape[:axis], size, *part.shape[axis + 1 :]))
    return lax.dynamic_update_slice_in_dim(whole, part, start, axis)


class Nothing(Kernel):
    """For a mask that hides everything."""

    def forward(self, operands: Operands) -> Result:
        shape = *operands.query.shape[:3], operands.value.shape[3]
        out = jnp.zeros_like(operands.query, shape=shape)
        return Result(out, jnp.full_like(out[..., 0], -jnp.inf, jnp.float32).swapaxes(1, 2))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        grads: Grads = jax.tree.map(jnp.zeros_like, operands.differentiable)
        return grads

    def launches(self, backend: str) -> Launches:
        return {}


@dataclasses.dataclass
class PadToTiles(Kernel):
    """Pads with zeros to the sizes that `inner` needs. `inner` must hide the added keys."""

    inner: Kernel
    q_len: int
    kv_len: int
    head_dim: int

    def forward(self, operands: Operands) -> Result:
        out, lse = self.inner.forward(self._pad(operands))
        return Result(_crop(out, operands.query), lse[..., : operands.lengths[0]])

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        out, d_out = (self._pad_rows(rows, self.q_len) for rows in (saved.out, saved.d_out))
        lse = pad_to(saved.lse, {2: self.q_len}, EMPTY_ROW_LSE)
        grads = self.inner.backward(self._pad(operands), Saved(out, lse, d_out))
        return jax.tree.map(_crop, grads, operands.differentiable)

    def _pad(self, operands: Operands) -> Operands:
        if (distances := operands.distances) is not None:
            queries, keys = (
                pad_to(distances.queries, {1: self.q_len}),
                pad_to(distances.keys, {1: self.kv_len}),
            )
            operands = operands._replace(distances=distances._replace(queries=queries, keys=keys))
        return operands._replace(
            query=self._pad_rows(operands.query, self.q_len),
            key=self._pad_rows(operands.key, self.kv_len),
            value=self._pad_rows(operands.value, self.kv_len),
            bias=None
            if operands.bias is None
            else pad_to(operands.bias, {2: self.q_len, 3: self.kv_len}),
        )

    def _pad_rows(self, rows: Array, length: int) -> Array:
        return pad_to(rows, {1: length, 3: self.head_dim})


@dataclasses.dataclass
class ZeroUnused(Kernel):
    """Discards what `inner` leaves, written or not, for queries and keys that take no part."""

    inner: Kernel
    queries: Bool[Array, "#B #N T"]  # True for those that take part
    keys: Bool[Array, "B S"] | None = None

    def forward(self, operands: Operands) -> Result:
        out, lse = self.inner.forward(operands)
        return Result(self._keep_queries(out), jnp.where(self.queries, lse, -jnp.inf))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        grads = self.inner.backward(
            operands, saved._replace(lse=jnp.where(self.queries, saved.lse, EMPTY_ROW_LSE))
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


def merge(a: Result, b: Result) -> Result:
    """Joins the results for two sets of keys. The output is float32."""
    lse = jnp.logaddexp(a.lse, b.lse)
    # From the difference, so that the shares sum to 1 even where `lse` is too large to be precise.
    lead = per_row(jnp.where(jnp.isneginf(lse), 0, a.lse - b.lse))
    return Result(jax.nn.sigmoid(lead) * a.out + jax.nn.sigmoid(-lead) * b.out, lse)


def per_row(statistic: Shaped[Array, "B N T"]) -> Shaped[Array, "B T N 1"]:
    """Lines one number for each query up with the output."""
    return statistic.swapaxes(1, 2)[..., None]


def sum_like(gradient: Float[Array, "#B #N T S"], bias: Bias) -> Bias:
    """Sums over the batch and head axes along which `bias` is shared."""
    shared = [axis for axis in (0, 1) if bias.shape[axis] == 1]
    return jnp.sum(gradient, axis=shared, keepdims=True, dtype=jnp.float32).astype(bias.dtype)


def pad_to(array: Array, sizes: dict[int, int], fill: float = 0) -> Array:
    """Lengthens each axis in `sizes` to the size given for it."""
    if all(array.shape[axis] == size for axis, size in sizes.items()):
        return array
    widths = [
        (0, sizes[axis] - size if axis in sizes else 0) for axis, size in enumerate(array.shape)
    ]
    return jnp.pad(array, widths, constant_values=fill)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _crop(array: Array, like: Array) -> Array:
    return array[tuple(slice(size) for size in like.shape)]
