"""A pass as one device runs it, on its share of the arrays."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.attention.kernels import Kernel
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.parallel.ring import Ring
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.attention.types import Grads, Operands, Result, Saved


class PassInputs(NamedTuple):
    """The arguments of either pass. With `saved`, it is the backward one."""

    operands: Operands
    mask: Mask
    saved: Saved | None = None


type Outcome = Result | Grads


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(choice: Choice, ring_axes: tuple[str, ...], inputs: PassInputs) -> Outcome:
    operands, _, saved = inputs
    # JAX may trace a backward pass, or a device's share, long after the backend was chosen.
    with choice.problem.target.in_force():
        kernel = _kernel(choice, ring_axes, inputs)
        return kernel.forward(operands) if saved is None else kernel.backward(operands, saved)


def shares(choice: Choice, ring_axes: tuple[str, ...], inputs: PassInputs) -> dict[str, Array]:
    """Each backend's share of the kernels that a pass launches."""
    with choice.problem.target.in_force():
        kernel = _kernel(choice, ring_axes, inputs)
        launches = (
            kernel.launches_for(inputs.operands) if isinstance(kernel, Ring) else kernel.launches()
        )
    calls: dict[str, Array] = {}
    for name, count in launches.items():
        backend = name.split()[0]
        calls[backend] = calls.get(backend, 0) + jnp.asarray(count, jnp.float32)
    return {name: count / jnp.maximum(sum(calls.values()), 1) for name, count in calls.items()}


def _kernel(choice: Choice, ring_axes: tuple[str, ...], inputs: PassInputs) -> Kernel:
    if ring_axes:
        return Ring(ring_axes, inputs.mask, choice.prepare)
    return choice.prepare(inputs.mask, inputs.operands)
