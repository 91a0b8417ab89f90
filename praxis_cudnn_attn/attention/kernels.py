"""A form is one way to run both passes. These combine forms, for any backend."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from praxis_cudnn_attn.attention.types import EMPTY_ROW_LSE, Grads, Operands, Result, Saved
from praxis_cudnn_attn.compat import private as _jax

type Launches = dict[str, Array | int]


class Kernel(Protocol):
    def forward(self, operands: Operands) -> Result: ...

    def backward(self, operands: Operands, saved: Saved) -> Grads: ...

    def launches(self) -> Launches:
        """How often a pass calls each kernel, by name, on this mask's data."""


@dataclasses.dataclass
class RuntimeBranch:
    """Runs `preferred` if the data fits it. The other form is worked out only if it is needed."""

    fits: Array
    preferred: Kernel
    otherwise: Callable[[], Kernel]

    def forward(self, operands: Operands) -> Result:
        return lax.cond(
            self.fits,
            lambda: self.preferred.forward(operands),
            lambda: self.otherwise().forward(operands),
        )

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return lax.cond(
            self.fits,
            lambda: self.preferred.backward(operands, saved),
            lambda: self.otherwise().backward(operands, saved),
        )

    def launches(self) -> Launches:
        return _combined(lambda a, b: jnp.where(self.fits, a, b), self.preferred, self.otherwise())


@dataclasses.dataclass
class MergeKeySets:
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

    def launches(self) -> Launches:
        return _combined(jnp.add, self.first, self.second)


@dataclasses.dataclass
class PadToTiles:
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
        return jax.tree.map(
            _crop, grads, Grads(operands.query, operands.key, operands.value, operands.bias)
        )

    def launches(self) -> Launches:
        return self.inner.launches()

    def _pad(self, operands: Operands) -> Operands:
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
class ZeroUnused:
    """Discards what `inner` leaves, written or not, for queries and keys that take no part."""

    inner: Kernel
    queries: Array  # [B or 1,N or 1,T] booleans
    keys: Array | None = None  # [B,S] booleans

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

    def launches(self) -> Launches:
        return self.inner.launches()

    def _keep_queries(self, rows: Array) -> Array:
        return jnp.where(per_row(self.queries), rows, 0)


@dataclasses.dataclass
class Pallas:
    """Lets a Pallas kernel run inside a caller's `shard_map`."""

    build: Callable[[Any], Kernel]
    arrays: Any  # all that `build` needs

    def forward(self, operands: Operands) -> Result:
        return _jax.without_variance(
            lambda own, operands: self.build(own).forward(operands), self.arrays, operands
        )

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return _jax.without_variance(
            lambda own, operands, saved: self.build(own).backward(operands, saved),
            self.arrays,
            operands,
            saved,
        )

    def launches(self) -> Launches:
        return self.build(self.arrays).launches()


def _combined(combine: Callable[[Any, Any], Array], first: Kernel, second: Kernel) -> Launches:
    a, b = first.launches(), second.launches()
    return {name: combine(a.get(name, 0), b.get(name, 0)) for name in a | b}


def merge(a: Result, b: Result) -> Result:
    """Joins the results for two sets of keys. The output is float32."""
    lse = jnp.logaddexp(a.lse, b.lse)
    # From the difference, so that the shares sum to 1 even where `lse` is too large to be precise.
    lead = per_row(jnp.where(jnp.isneginf(lse), 0, a.lse - b.lse))
    return Result(jax.nn.sigmoid(lead) * a.out + jax.nn.sigmoid(-lead) * b.out, lse)


def per_row(statistic: Array) -> Array:
    """`[B,N,T]` to `[B,T,N,1]`, to meet an output."""
    return statistic.swapaxes(1, 2)[..., None]


def sum_like(gradient: Array, bias: Array) -> Array:
    """Sums over the batch and head axes along which `bias` is shared."""
    shared = [axis for axis in (0, 1) if bias.shape[axis] == 1]
    return jnp.sum(gradient, axis=shared, keepdims=True, dtype=jnp.float32).astype(bias.dtype)


def pad_to(array: Array, sizes: dict[int, int], fill: float = 0) -> Array:
    widths = [(0, sizes.get(axis, size) - size) for axis, size in enumerate(array.shape)]
    return jnp.pad(array, widths, constant_values=fill) if any(w for _, w in widths) else array


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _crop(array: Array, like: Array) -> Array:
    return array[tuple(slice(size) for size in like.shape)]
