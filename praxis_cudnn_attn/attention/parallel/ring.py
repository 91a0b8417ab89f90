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
    BranchName,
    Kernel,
    Launches,
    MergeKeySets,
    Prepare,
    Span,
    add_part,
    axis_slicer,
    merge,
)
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import Grads, Operands, Result, Saved

type _KeysAndValues = tuple[Array, Array]
# How many devices the keys have travelled. None is the first step, on a device's own keys.
type Hop = Array | None


def needs_offsets(mask: Mask, q_len: int, kv_len: int) -> bool:
    """Whether the mask of a ring's step must say where its queries lie among its keys.

    If not, it is enough to know if the keys are the device's own, all earlier, or all later.
    """
    return mask.window is not None or mask.q_offset is not None or (mask.causal and q_len != kv_len)


@dataclasses.dataclass
class Ring(Kernel):
    """A kernel over all the devices of a ring. At each step, each attends to one share of the keys.

    The keys and values are this device's share. The mask, the bias and the terms cover this
    device's queries and the keys of all devices.

    Attributes:
      axes: The mesh axes that form the ring.
      mask: The mask of this device's queries.
      prepare: Builds the kernel for one step.
      example: Operands with the shapes of those that the passes get. Their values do not matter.
    """

    axes: tuple[str, ...]
    mask: Mask
    prepare: Prepare
    example: Operands

    def forward(self, operands: Operands) -> Result:
        def step(hop: Array, state: tuple[_KeysAndValues, Result]) -> tuple[_KeysAndValues, Result]:
            keys, total = state
            kernel, share = self._prepare_step(operands, keys, hop)
            return self._pass_on(keys), merge(total, kernel.forward(share))

        own_keys = operands.key, operands.value
        kernel, share = self._prepare_step(operands, own_keys, None)
        out, lse = kernel.forward(share)
        start = self._pass_on(own_keys), Result(out.astype(jnp.float32), lse)
        _, (out, lse) = lax.fori_loop(1, self._size, step, start)
        return Result(out.astype(operands.query.dtype), lse)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        def add_step_grads(total: Grads, keys: _KeysAndValues, hop: Hop) -> Grads:
            kernel, share = self._prepare_step(operands, keys, hop)
            part = kernel.backward(share, saved)
            d_key, d_value = total.key + part.key, total.value + part.value
            others = add_part(_without_keys(total), _without_keys(part), self._key_span(hop))
            return others._replace(key=d_key, value=d_value)

        def pass_on_key_grads(total: Grads) -> Grads:
            d_key, d_value = self._pass_on((total.key, total.value))
            return total._replace(key=d_key, value=d_value)

        def step(hop: Array, state: tuple[_KeysAndValues, Grads]) -> tuple[_KeysAndValues, Grads]:
            keys, total = state
            return self._pass_on(keys), add_step_grads(pass_on_key_grads(total), keys, hop)

        differentiable = operands.differentiable
        zeros = jax.tree.map(lambda array: jnp.zeros_like(array, jnp.float32), differentiable)
        # Each step writes its own part of the bias's gradient, so that needs no wider dtype.
        zeros = zeros._replace(bias=jax.tree.map(jnp.zeros_like, operands.bias))

        own_keys = operands.key, operands.value
        start = self._pass_on(own_keys), add_step_grads(zeros, own_keys, None)
        _, total = lax.fori_loop(1, self._size, step, start)
        # The key gradients travel one step behind their keys, so one more takes them home.
        total = pass_on_key_grads(total)
        return jax.tree.map(lambda grad, array: grad.astype(array.dtype), total, differentiable)

    def launches(self, name: BranchName) -> Launches:
        def launches_at(hop: Hop) -> Launches:
            keys = self.example.key, self.example.value
            kernel, _ = self._prepare_step(self.example, keys, hop)
            return kernel.launches(name)

        first = launches_at(None)
        later = jax.vmap(launches_at)(jnp.arange(1, self._size, dtype=jnp.int32))
        return {
            launch: first.get(launch, 0) + jnp.sum(later.get(launch, 0)) for launch in first | later
        }

    @property
    def _size(self) -> int:
        return lax.axis_size(self.axes)

    def _pass_on[T](self, arrays: T) -> T:
        """Sends these arrays to the next device, and returns those of the previous one."""
        pairs = [(device, (device + 1) % self._size) for device in range(self._size)]
        return lax.ppermute(arrays, self.axes, pairs)

    def _source_device(self, hop: Hop) -> Array:
        """Returns the index of the device from which this step's keys set out."""
        here = lax.axis_index(self.axes)
        return here if hop is None else (here - hop) % self._size

    def _key_span(self, hop: Hop) -> dict[str, Span]:
        """Returns where this step's keys lie among all the keys, as `axis_slicer` takes it."""
        kv_len = self.example.lengths[1]
        return {"s": (self._source_device(hop) * kv_len, kv_len)}

    def _prepare_step(
        self, operands: Operands, keys: _KeysAndValues, hop: Hop
    ) -> tuple[Kernel, Operands]:
        """Returns the kernel and the operands with which this device attends to `keys`."""
        q_len, kv_len = operands.lengths
        first_query = lax.axis_index(self.axes) * q_len
        first_key = self._source_device(hop) * kv_len

        mask = masks.tile(self.mask, q_start=0, q_len=q_len, kv_start=first_key, kv_len=kv_len)
        mask = masks.shift_queries(mask, first_query)
        if not needs_offsets(self.mask, q_len, kv_len):
            mask = dataclasses.replace(mask, q_offset=None)

        key, value = keys
        share = _without_keys(operands).map(axis_slicer(self._key_span(hop)))
        share = share._replace(key=key, value=value).reseeded(first_query, first_key)

        mask = masks.with_batch(mask, operands.query.shape[0])
        if hop is None or not mask.causal or mask.q_offset is not None:
            return self.prepare(mask, share), share
        return self._off_diagonal_kernel(mask, share, is_earlier=first_key < first_query), share

    def _off_diagonal_kernel(self, mask: Mask, share: Operands, is_earlier: Array) -> Kernel:
        """Returns the kernel for another device's keys, under a causal mask with no offset.

        Those keys are all earlier than the queries, or all later. Later ones are hidden as
        padding, so that a backend that cannot offset the queries can still run the step.
        """
        batch, _, kv_len = share.extent
        exempt = jnp.zeros((batch, kv_len), bool) if mask.prefix is None else mask.prefix
        mask = masks.hide_keys(mask, ~is_earlier & ~exempt)
        return self.prepare(dataclasses.replace(mask, causal=False, prefix=None), share)


def _without_keys(operands: Operands) -> Operands:
    """Removes the keys and values. Any other array's key axis covers the keys of all devices."""
    return operands._replace(key=None, value=None)  # type: ignore[arg-type]


def suits_zigzag(mask: Mask, operands: Operands) -> bool:
    """Whether this call should use `Zigzag`, and not a plain `Ring`.

    The mask must be a causal triangle, since a window spreads the work by itself. There must be no
    T×S array, which is too large to move, and each device's share must split into two halves.
    """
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
    whole. The arguments are those of `Ring`.
    """

    def __init__(
        self, axes: tuple[str, ...], mask: Mask, prepare: Prepare, example: Operands
    ) -> None:
        self._axes = axes
        self._size = lax.axis_size(axes)
        self._ring = _BalancedRing(
            axes=axes,
            mask=masks.map_arrays(mask, self._to_zigzag),
            prepare=prepare,
            example=example.map(self._to_zigzag),
        )

    def forward(self, operands: Operands) -> Result:
        return self._ring.forward(operands.map(self._to_zigzag)).map(self._from_zigzag)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        grads = self._ring.backward(operands.map(self._to_zigzag), saved.map(self._to_zigzag))
        return grads.map(self._from_zigzag)

    def launches(self, name: BranchName) -> Launches:
        return self._ring.launches(name)

    def _to_zigzag(self, array: Array, letters: str) -> Array:
        return self._reorder(array, letters, self._deal_chunks, self._chunk_order)

    def _from_zigzag(self, array: Array, letters: str) -> Array:
        return self._reorder(array, letters, self._collect_chunks, np.argsort(self._chunk_order))

    def _reorder(
        self, array: Array, letters: str, trade: Callable[[Array, int], Array], order: Any
    ) -> Array:
        """Moves an array's chunks between the two orders.

        Devices `trade` the chunks of a sharded array. An array that covers all the keys is put
        into `order` on each device.
        """
        if "t" in letters:
            return trade(array, letters.index("t"))
        if "k" in letters:
            return trade(array, letters.index("s"))
        if "s" not in letters:
            return array
        axis = letters.index("s")
        chunks = array.reshape(*array.shape[:axis], len(order), -1, *array.shape[axis + 1 :])
        return jnp.take(chunks, order.astype(np.int32), axis, mode="clip").reshape(array.shape)

    @property
    def _chunk_order(self) -> Any:
        """The chunks' numbers, in the order in which the devices hold them within attention."""
        early = np.arange(self._size)
        late = 2 * self._size - 1 - early
        return np.stack([early, late], axis=1).ravel()

    def _transfers(self, parity: int) -> list[tuple[int, int]]:
        """Returns the source and the destination device of each even chunk, or each odd one."""
        chunks = range(parity, 2 * self._size, 2)
        return [(chunk // 2, min(chunk, 2 * self._size - 1 - chunk)) for chunk in chunks]

    def _swap_on_odd_devices(self, halves: list[Array]) -> list[Array]:
        """Turns the even and the odd chunk into the early and the late one, or back.

        An odd device's early chunk is its odd one.
        """
        first, second = halves
        is_odd = lax.axis_index(self._axes) % 2 == 1
        return [jnp.where(is_odd, second, first), jnp.where(is_odd, first, second)]

    def _deal_chunks(self, array: Array, axis: int) -> Array:
        """Trades a device's two neighbouring chunks for its early and its late one."""
        arrived = []
        for parity, half in enumerate(jnp.split(array, 2, axis)):
            arrived.append(lax.ppermute(half, self._axes, self._transfers(parity)))
        return jnp.concatenate(self._swap_on_odd_devices(arrived), axis)

    def _collect_chunks(self, array: Array, axis: int) -> Array:
        """Undoes `_deal_chunks`."""
        halves = self._swap_on_odd_devices(jnp.split(array, 2, axis))
        arrived = []
        for parity, half in enumerate(halves):
            back = [(destination, source) for source, destination in self._transfers(parity)]
            arrived.append(lax.ppermute(half, self._axes, back))
        return jnp.concatenate(arrived, axis)


@dataclasses.dataclass
class _BalancedRing(Ring):
    """The ring inside `Zigzag`, on which each share is an early chunk followed by a late one."""

    def _off_diagonal_kernel(self, mask: Mask, share: Operands, is_earlier: Array) -> Kernel:
        half = share.lengths[0] // 2
        early, late = (0, half), (half, half)
        # The late queries see the early keys. From an earlier device the early queries see them
        # too, and from a later one the late queries also see the late keys.
        early_or_late = jnp.where(is_earlier, 0, half).astype(jnp.int32), half
        return MergeKeySets(
            Block(self.prepare, mask, share, late, early, causal=False),
            Block(self.prepare, mask, share, early_or_late, early_or_late, causal=False),
        )
