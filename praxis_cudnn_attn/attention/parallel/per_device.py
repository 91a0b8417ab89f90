"""A pass as one device runs it, on its share of the arrays."""

import functools
from typing import NamedTuple

import jax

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
    operands, mask, saved = inputs
    # JAX may trace a backward pass, or a device's share, long after the backend was chosen.
    with choice.problem.target.in_force():
        kernel = (
            Ring(ring_axes, mask, choice.prepare) if ring_axes else choice.prepare(mask, operands)
        )
        return kernel.forward(operands) if saved is None else kernel.backward(operands, saved)
