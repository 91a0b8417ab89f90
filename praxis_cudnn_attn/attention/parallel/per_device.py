"""Both passes as one device runs them, on its share of the arrays."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from praxis_cudnn_attn.attention.backends import KERNELS
from praxis_cudnn_attn.attention.kernels import sum_like
from praxis_cudnn_attn.attention.masks.mask import Mask
from praxis_cudnn_attn.attention.parallel import ring
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.attention.types import Grads, Operands, Result, Saved
from praxis_cudnn_attn.simulation import compile_only as devices


class PassInputs(NamedTuple):
    """A pass's arguments. With `up` it is the backward pass."""

    operands: Operands
    mask: Mask
    saved: Saved | None = None


type Outcome = Result | Grads


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(choice: Choice, ring_axes: tuple[str, ...], inputs: PassInputs) -> Outcome:
    prepare = functools.partial(KERNELS[choice.backend].prepare, choice.problem)
    # The compiler may ask for this trace long after the backend was chosen.
    with devices.acting_as(choice.problem.target):
        kernel = (
            ring.Ring(ring_axes, inputs.mask, prepare)
            if ring_axes
            else prepare(inputs.mask, inputs.operands)
        )
        return (
            kernel.forward(inputs.operands)
            if inputs.saved is None
            else kernel.backward(inputs.operands, inputs.saved)
        )


def folding_vmap(function: Callable[[PassInputs], Outcome]) -> Callable[[PassInputs], Outcome]:
    """Makes `vmap` lengthen the batch.

    Left to JAX, it would run every branch of the kernels' conditionals, and cuDNN's batching rule
    would fail on the packed layout. Pax's pipeline maps over its stages.
    """
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def fold(count: int, is_mapped: list[Any], inputs: PassInputs) -> tuple[Outcome, Any]:
        (mapped,) = is_mapped
        batch = inputs.operands.query.shape[int(mapped.operands.query)]

        def spread(array: Array, has_axis: bool) -> Array:
            array = array if has_axis else array[None]
            return jnp.broadcast_to(array, (count, batch, *array.shape[2:])).reshape(
                -1, *array.shape[2:]
            )

        if count == 1:  # one stage a device: whatever the batch shares can stay shared
            outcome = wrapped(
                jax.tree.map(lambda array, axis: array[0] if axis else array, inputs, mapped)
            )
        else:
            outcome = wrapped(jax.tree.map(spread, inputs, mapped))
        outcome = jax.tree.map(lambda array: array.reshape(count, -1, *array.shape[1:]), outcome)
        if (
            isinstance(outcome, Grads)
            and outcome.bias is not None
            and inputs.operands.bias is not None
        ):
            summed = jax.vmap(sum_like, (0, 0 if mapped.operands.bias else None))(
                outcome.bias, inputs.operands.bias
            )
            outcome = outcome._replace(bias=summed)
        return outcome, jax.tree.map(lambda _: True, outcome)

    return wrapped
