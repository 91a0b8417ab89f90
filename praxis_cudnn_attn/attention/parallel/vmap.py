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
from praxis_cudnn_attn.attention.types import Grads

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

        outcome = wrapped(jax.tree.map(merge_axes, inputs, mapped))
        outcome = jax.tree.map(lambda array: array.reshape(count, -1, *array.shape[1:]), outcome)
        if isinstance(outcome, Grads) and (bias := inputs.operands.bias) is not None:
            sum_each = jax.vmap(sum_like, (0, 0 if mapped.operands.bias else None))
            outcome = outcome._replace(bias=sum_each(outcome.bias, bias))  # type: ignore[arg-type]
        return outcome, jax.tree.map(lambda _: True, outcome)

    return wrapped
