"""Ring attention: each device keeps its queries, while the keys and values go round."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.kernels import Kernel, Launches, merge
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import Grads, Operands, Result, Saved

type _Keys = tuple[Array, Array]  # and values


def needs_offsets(mask: Mask, q_len: int, kv_len: int) -> bool:
    """Whether a step can be other than the diagonal, wholly earlier or wholly later."""
    return mask.window is not None or mask.q_offset is not None or (mask.causal and q_len != kv_len)


@dataclasses.dataclass
class Ring(Kernel):
    """A kernel over all devices of the ring. At each step, a device runs its own on one share.

    `mask` and the bias cover this device's queries and all the keys.
    """

    axes: tuple[str, ...]
    mask: Mask
    prepare: Callable[[Mask, Operands], Kernel]

    def forward(self, operands: Operands) -> Result:
        def step(hop: Array, state: tuple[_Keys, Result]) -> tuple[_Keys, Result]:
            keys = self._pass_on(state[0])
            kernel, share = self._step(operands, keys, hop)
            return keys, merge(state[1], kernel.forward(share))

        kernel, share = self._step(operands, (operands.key, operands.value), 0)
        out, lse = kernel.forward(share)
        start = (operands.key, operands.value), Result(out.astype(jnp.float32), lse)
        _, (out, lse) = lax.fori_loop(1, lax.axis_size(self.axes), step, start)
        return Result(out.astype(operands.query.dtype), lse)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        def add(total: Grads, keys: _Keys, hop: Array | int) -> Grads:
            kernel, share = self._step(operands, keys, hop)
            part = kernel.backward(share, saved)
            d_bias = total.bias
            if d_bias is not None and part.bias is not None:
                d_bias = lax.dynamic_update_slice_in_dim(
                    d_bias, part.bias, self._first_key(operands, hop), 3
                )
            # The key gradients travel with their keys, and the last hop takes them home.
            d_key, d_value = self._pass_on((total.key + part.key, total.value + part.value))
            by_distance = jax.tree.map(jnp.add, total.by_distance, part.by_distance)
            return Grads(total.query + part.query, d_key, d_value, d_bias, by_distance)

        def step(hop: Array, state: tuple[_Keys, Grads]) -> tuple[_Keys, Grads]:
            keys = self._pass_on(state[0])
            return keys, add(state[1], keys, hop)

        own = operands.key, operands.value
        given = operands.differentiable
        blank = jax.tree.map(lambda array: jnp.zeros_like(array, jnp.float32), given)
        blank = blank._replace(bias=jax.tree.map(jnp.zeros_like, operands.bias))
        _, total = lax.fori_loop(1, lax.axis_size(self.axes), step, (own, add(blank, own, 0)))
        return jax.tree.map(lambda grad, like: grad.astype(like.dtype), total, given)

    def launches_for(self, operands: Operands) -> Launches:
        raise NotImplementedError

    def _pass_on[T](self, arrays: T) -> T:
        size = lax.axis_size(self.axes)
        return lax.ppermute(arrays, self.axes, [(i, (i + 1) % size) for i in range(size)])

    def _first_key(self, operands: Operands, hop: Array | int) -> Array:
        return (lax.axis_index(self.axes) - hop) % lax.axis_size(self.axes) * operands.lengths[1]

    def _step(self, operands: Operands, keys: _Keys, hop: Array | int) -> tuple[Kernel, Operands]:
        """The kernel and operands for the keys that have made `hop` hops."""
        q_len, kv_len = operands.lengths
        first_query, first_key = lax.axis_index(self.axes) * q_len, self._first_key(operands, hop)
        mask = masks.shifted(masks.tile(self.mask, 0, q_len, first_key, kv_len), first_query)
        if not needs_offsets(self.mask, q_len, kv_len):
            # A step's keys are then the queries' own, or all earlier, or all later. Saying so with
            # the causal flag or with padding lets backends serve that cannot offset the queries.
            mask = dataclasses.replace(mask, q_offset=None)
            if mask.causal and not isinstance(hop, int):
                exempt = jnp.zeros((1, kv_len), bool) if mask.prefix is None else mask.prefix
                mask = masks.hide_keys(mask, (first_key > first_query) & ~exempt)
                mask = dataclasses.replace(mask, causal=False, prefix=None)
        bias, seeds = operands.bias, operands.seeds
        if bias is not None:
            bias = lax.dynamic_slice_in_dim(bias, first_key, kv_len, 3)
        if seeds is not None:
            seeds += jnp.stack([first_query, first_key]).astype(seeds.dtype)
        distances = operands.distances and operands.distances.of_tile(0, q_len, first_key, kv_len)
        share = Operands(operands.query, *keys, bias, operands.by_distance, distances, seeds)
        mask = masks.with_batch(mask, operands.query.shape[0])
        return self.prepare(mask, share), share
