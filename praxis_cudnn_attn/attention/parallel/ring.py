"""Ring attention: each device keeps its queries, while the keys and values go round.

No transfer waits for the kernel beside it. A step sends on the keys that it is using, and the key
gradients that the step before it made.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.kernels import (
    Kernel,
    Launch,
    Launches,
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
