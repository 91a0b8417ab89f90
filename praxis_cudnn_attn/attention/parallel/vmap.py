"""Makes `vmap` of a pass lengthen its batch.

Left to JAX, `vmap` would run every branch of a kernel's conditional, and some kernels have no
batching rule at all. Pax's pipeline maps over its stages, so this is not a rare case.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from praxis_cudnn_attn.attention.kernels import sum_like
from praxis_cudnn_attn.attention.parallel.per_device import Outcome, PassInputs

type Pass = Callable[[PassInputs], Outcome]


def folded_into_batch(run_pass: Pass) -> Pass:
    wrapped = custom_vmap(run_pass)

    @wrapped.def_vmap
    def fold(count: int, is_mapped: list[Any], inputs: PassInputs) -> tuple[Outcome, Any]:
        (mapped,) = is_mapped
        batch = inputs.operands.query.shape[int(mapped.operands.query)]

        def merge_axes(array: Array, has_axis: bool) -> Array:
            array = array if has_axis else array[None]
            if count == 1:  # one stage a device: whatever the batch shares can stay shared
                return array[0]
            rest = array.shape[2:]
            return jnp.broadcast_to(array, (count, batch, *rest)).reshape(-1, *rest)

        def without_axis(array: Array, has_axis: bool) -> Array:
            return array[0] if has_axis else array

        outcome = wrapped(jax.tree.map(merge_axes, inputs, mapped))
        outcome = jax.tree.map(lambda array: array.reshape(count, -1, *array.shape[1:]), outcome)
        if inputs.saved is not None:  # the gradient of what a batch shares is summed over it
            one_call = jax.tree.map(without_axis, inputs.operands, mapped.operands).differentiable
            outcome = jax.vmap(lambda grads: jax.tree.map(sum_like, grads, one_call))(outcome)
        return outcome, jax.tree.map(lambda _: True, outcome)

    return wrapped
