"""Ring attention: each device keeps its queries, while the keys and values go round."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from praxis_cudnn_attn.attention.kernels import Form, merge
from praxis_cudnn_attn.attention.masks import mask as masks
from praxis_cudnn_attn.attention.masks.mask import Mask
from praxis_cudnn_attn.attention.types import Grads, Operands, Result, Upstream

type _Keys = tuple[Array, Array]  # and values


def needs_offsets(mask: Mask, q_len: int, kv_len: int) -> bool:
    """Whether a step can be other than the diagonal, wholly earlier or wholly later."""
    return mask.window is not None or mask.q_offset is not None or (mask.causal and q_len != kv_len)


@dataclasses.dataclass
class Ring:
    """`mask` and the bias cover this device's queries and all the keys."""

    axes: tuple[str, ...]
    mask: Mask
    prepare: Callable[[Mask, Operands], Form]

    def forward(self, x: Operands) -> Result:
        def step(hop: Array, state: tuple[_Keys, Result]) -> tuple[_Keys, Result]:
            keys = self._pass_on(state[0])
            form, operands = self._step(x, keys, hop)
            return keys, merge(state[1], form.forward(operands))

        form, operands = self._step(x, (x.key, x.value), 0)
        out, lse = form.forward(operands)
        start = (x.key, x.value), Result(out.astype(jnp.float32), lse)
        _, (out, lse) = lax.fori_loop(1, lax.axis_size(self.axes), step, start)
        return Result(out.astype(x.query.dtype), lse)

    def backward(self, x: Operands, up: Upstream) -> Grads:
        def add(total: Grads, keys: _Keys, hop: Array | int) -> Grads:
            form, operands = self._step(x, keys, hop)
            part = form.backward(operands, up)
            d_bias = total.bias
            if d_bias is not None and part.bias is not None:
                d_bias = lax.dynamic_update_slice_in_dim(
                    d_bias, part.bias, self._first_key(x, hop), 3
                )
            # The key gradients travel with their keys, and the last hop takes them home.
            d_key, d_value = self._pass_on((total.key + part.key, total.value + part.value))
            return Grads(total.query + part.query, d_key, d_value, d_bias)

        def step(hop: Array, state: tuple[_Keys, Grads]) -> tuple[_Keys, Grads]:
            keys = self._pass_on(state[0])
            return keys, add(state[1], keys, hop)

        own = x.key, x.value
        given = Grads(x.query, x.key, x.value, x.bias)
        blank = Grads(*(jnp.zeros_like(rows, jnp.float32) for rows in given[:3]))
        blank = blank._replace(bias=None if x.bias is None else jnp.zeros_like(x.bias))
        _, total = lax.fori_loop(1, lax.axis_size(self.axes), step, (own, add(blank, own, 0)))
        return jax.tree.map(lambda grad, like: grad.astype(like.dtype), total, given)

    def _pass_on[T](self, arrays: T) -> T:
        size = lax.axis_size(self.axes)
        return lax.ppermute(arrays, self.axes, [(i, (i + 1) % size) for i in range(size)])

    def _first_key(self, x: Operands, hop: Array | int) -> Array:
        return (lax.axis_index(self.axes) - hop) % lax.axis_size(self.axes) * x.lengths[1]

    def _step(self, x: Operands, keys: _Keys, hop: Array | int) -> tuple[Form, Operands]:
        """The form and operands for the keys that have made `hop` hops."""
        q_len, kv_len = x.lengths
        first_query, first_key = lax.axis_index(self.axes) * q_len, self._first_key(x, hop)
        mask = masks.shifted(masks.tile(self.mask, 0, q_len, first_key, kv_len), first_query)
        if not needs_offsets(self.mask, q_len, kv_len):
            mask = dataclasses.replace(mask, q_offset=None)
            if mask.causal and not isinstance(hop, int):
                exempt = jnp.zeros((1, kv_len), bool) if mask.prefix is None else mask.prefix
                mask = masks.hide_keys(mask, (first_key > first_query) & ~exempt)
                mask = dataclasses.replace(mask, causal=False, prefix=None)
        bias, seeds = x.bias, x.seeds
        if bias is not None:
            bias = lax.dynamic_slice_in_dim(bias, first_key, kv_len, 3)
        if seeds is not None:
            seeds += jnp.stack([first_query, first_key]).astype(seeds.dtype)
        operands = Operands(x.query, *keys, bias, seeds)
        mask = masks.with_batch(mask, x.query.shape[0])
        return self.prepare(mask, operands), operands
