"""Ring attention: each device keeps its queries, while the keys and values go round.

No transfer waits for the kernel beside it. A step sends on the keys that it is using, and the key
gradients that the step before it made.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.kernels import (
    Block,
    Kernel,
    Launch,
    Launches,
    MergeKeySets,
    Prepare,
    Span,
    add_part,
    cutting,
    merge,
)
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import Grads, Operands, Result, Saved

type _Keys = tuple[Array, Array]  # and values
type Hop = Array | None  # how far the keys have come. None is the first step, on a device's own


def needs_offsets(mask: Mask, q_len: int, kv_len: int) -> bool:
    """Whether a step can be other than the diagonal, wholly earlier or wholly later."""
    return mask.window is not None or mask.q_offset is not None or (mask.causal and q_len != kv_len)


@dataclasses.dataclass
class Ring(Kernel):
    """A kernel over all devices of the ring. At each step, a device runs its own on one share.

    `mask`, the bias and the terms cover this device's queries and all the keys. Only the shapes of
    `like` are read.
    """

    axes: tuple[str, ...]
    mask: Mask
    prepare: Prepare
    like: Operands

    def forward(self, operands: Operands) -> Result:
        def step(hop: Array, state: tuple[_Keys, Result]) -> tuple[_Keys, Result]:
            keys, total = state
            kernel, share = self._step(operands, keys, hop)
            return self._pass_on(keys), merge(total, kernel.forward(share))

        kernel, share = self._step(operands, own := (operands.key, operands.value), None)
        out, lse = kernel.forward(share)
        start = self._pass_on(own), Result(out.astype(jnp.float32), lse)
        _, (out, lse) = lax.fori_loop(1, self._size, step, start)
        return Result(out.astype(operands.query.dtype), lse)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        def add(total: Grads, keys: _Keys, hop: Hop) -> Grads:
            kernel, share = self._step(operands, keys, hop)
            part = kernel.backward(share, saved)
            key, value = total.key + part.key, total.value + part.value
            others = add_part(_without_keys(total), _without_keys(part), self._keys_at(hop))
            return others._replace(key=key, value=value)

        def followed(total: Grads) -> Grads:
            """The key gradients travel one step behind their keys, and the last takes them home."""
            d_key, d_value = self._pass_on((total.key, total.value))
            return total._replace(key=d_key, value=d_value)

        def step(hop: Array, state: tuple[_Keys, Grads]) -> tuple[_Keys, Grads]:
            keys, total = state
            return self._pass_on(keys), add(followed(total), keys, hop)

        own, given = (operands.key, operands.value), operands.differentiable
        blank = jax.tree.map(lambda array: jnp.zeros_like(array, jnp.float32), given)
        blank = blank._replace(bias=jax.tree.map(jnp.zeros_like, operands.bias))
        _, total = lax.fori_loop(1, self._size, step, (self._pass_on(own), add(blank, own, None)))
        return jax.tree.map(lambda grad, like: grad.astype(like.dtype), followed(total), given)

    def launches(self, name: Launch) -> Launches:
        def of_step(hop: Hop) -> Launches:
            return self._step(self.like, (self.like.key, self.like.value), hop)[0].launches(name)

        first, later = of_step(None), jax.vmap(of_step)(jnp.arange(1, self._size, dtype=jnp.int32))
        return {one: first.get(one, 0) + jnp.sum(later.get(one, 0)) for one in first | later}

    @property
    def _size(self) -> int:
        return lax.axis_size(self.axes)

    def _pass_on[T](self, arrays: T) -> T:
        return lax.ppermute(
            arrays, self.axes, [(i, (i + 1) % self._size) for i in range(self._size)]
        )

    def _source(self, hop: Hop) -> Array:
        """The device from which these keys set out."""
        here = lax.axis_index(self.axes)
        return here if hop is None else (here - hop) % self._size

    def _keys_at(self, hop: Hop) -> dict[str, Span]:
        kv_len = self.like.lengths[1]
        return {"s": (self._source(hop) * kv_len, kv_len)}

    def _step(self, operands: Operands, keys: _Keys, hop: Hop) -> tuple[Kernel, Operands]:
        q_len, kv_len = operands.lengths
        first_query, first_key = lax.axis_index(self.axes) * q_len, self._source(hop) * kv_len
        mask = masks.shifted(masks.tile(self.mask, 0, q_len, first_key, kv_len), first_query)
        if not needs_offsets(self.mask, q_len, kv_len):
            mask = dataclasses.replace(mask, q_offset=None)
        share = _without_keys(operands).map(cutting(self._keys_at(hop)))
        share = share._replace(key=keys[0], value=keys[1]).reseeded(first_query, first_key)
        mask = masks.with_batch(mask, operands.query.shape[0])
        if hop is None or not mask.causal or mask.q_offset is not None:
            return self.prepare(mask, share), share
        return self._off_the_diagonal(mask, share, first_key < first_query), share

    def _off_the_diagonal(self, mask: Mask, share: Operands, is_earlier: Array) -> Kernel:
        """Another device's keys, under a causal mask, are all earlier or all later.

        Saying so with padding lets backends serve that cannot offset the queries.
        """
        batch, _, kv_len = share.extent
        exempt = jnp.zeros((batch, kv_len), bool) if mask.prefix is None else mask.prefix
        mask = masks.hide_keys(mask, ~is_earlier & ~exempt)
        return self.prepare(dataclasses.replace(mask, causal=False, prefix=None), share)


def _without_keys(operands: Operands) -> Operands:
    """Every other array covers the keys of all devices."""
    return operands._replace(key=None, value=None)  # type: ignore[arg-type]


def suits_zigzag(mask: Mask, operands: Operands) -> bool:
    """A window spreads the work by itself, and a T×S array is too large to move."""
    is_triangle = mask.causal and mask.prefix is None and not needs_offsets(mask, *operands.lengths)
    has_square = mask.dense is not None or operands.bias is not None
    return is_triangle and not has_square and operands.lengths[0] % 2 == 0


class Zigzag(Kernel):
    """Balances a causal ring, on which the last device would have twice the mean work.

    The row is cut into two chunks for each of the n devices, and within attention device i holds
    chunks i and 2n-1-i: an early one and a late one. With four devices:

        chunk    0 1 2 3 4 5 6 7
        outside  0 0 1 1 2 2 3 3
        within   0 1 2 3 3 2 1 0

    Of the four pairs of its own chunks with another device's, a device then sees exactly two,
    whole.
    """

    def __init__(self, axes: tuple[str, ...], mask: Mask, prepare: Prepare, like: Operands) -> None:
        self._axes, self._size = axes, lax.axis_size(axes)
        self._ring = _BalancedRing(
            axes, masks.map_arrays(mask, self._inward), prepare, like.map(self._inward)
        )

    def forward(self, operands: Operands) -> Result:
        return self._ring.forward(operands.map(self._inward)).map(self._outward)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        grads = self._ring.backward(operands.map(self._inward), saved.map(self._inward))
        return grads.map(self._outward)

    def launches(self, name: Launch) -> Launches:
        return self._ring.launches(name)

    def _inward(self, array: Array, letters: str) -> Array:
        return self._moved(array, letters, self._deal, self._order)

    def _outward(self, array: Array, letters: str) -> Array:
        return self._moved(array, letters, self._collect, np.argsort(self._order))

    def _moved(
        self, array: Array, letters: str, trade: Callable[[Array, int], Array], order: Any
    ) -> Array:
        """Devices trade their shares of the queries or keys. What covers all keys is reordered."""
        if "t" in letters or "k" in letters:
            return trade(array, letters.index("t" if "t" in letters else "s"))
        if "s" not in letters:
            return array
        axis = letters.index("s")
        chunks = array.reshape(*array.shape[:axis], len(order), -1, *array.shape[axis + 1 :])
        return jnp.take(chunks, order.astype(np.int32), axis, mode="clip").reshape(array.shape)

    @property
    def _order(self) -> Any:
        """The chunks, as the devices hold them within attention."""
        early = np.arange(self._size)
        return np.stack([early, 2 * self._size - 1 - early], axis=1).ravel()

    def _routes(self, parity: int) -> list[tuple[int, int]]:
        """Where each device's even, or odd, chunk goes."""
        chunks = range(parity, 2 * self._size, 2)
        return [(chunk // 2, min(chunk, 2 * self._size - 1 - chunk)) for chunk in chunks]

    def _swapped_if_odd(self, halves: list[Array]) -> list[Array]:
        """An odd device's early chunk is its odd one."""
        is_odd = lax.axis_index(self._axes) % 2 == 1
        return [jnp.where(is_odd, b, a) for a, b in (halves, halves[::-1])]

    def _deal(self, array: Array, axis: int) -> Array:
        halves = enumerate(jnp.split(array, 2, axis))
        arrived = [lax.ppermute(half, self._axes, self._routes(parity)) for parity, half in halves]
        return jnp.concatenate(self._swapped_if_odd(arrived), axis)

    def _collect(self, array: Array, axis: int) -> Array:
        halves = self._swapped_if_odd(jnp.split(array, 2, axis))
        routes = ([(to, start) for start, to in self._routes(parity)] for parity in (0, 1))
        pairs = zip(halves, routes, strict=True)
        return jnp.concatenate([lax.ppermute(half, self._axes, back) for half, back in pairs], axis)


@dataclasses.dataclass
class _BalancedRing(Ring):
    def _off_the_diagonal(self, mask: Mask, share: Operands, is_earlier: Array) -> Kernel:
        half = share.lengths[0] // 2
        # The late queries see the early keys. From an earlier device the early queries see them
        # too, and from a later one the late queries also see the late keys.
        corner = jnp.where(is_earlier, 0, half).astype(jnp.int32), half
        always = Block(self.prepare, mask, share, (half, half), (0, half), causal=False)
        return MergeKeySets(always, Block(self.prepare, mask, share, corner, corner, causal=False))
