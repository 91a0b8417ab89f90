"""A pass as one device runs it, on its share of the arrays."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.attention.common.strictness import usual_promotion
from praxis_cudnn_attn.attention.kernels import Kernel, Launch
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import Analysis
from praxis_cudnn_attn.attention.parallel import ring
from praxis_cudnn_attn.attention.parallel.ring import Ring
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.types import Grads, Operands, Problem, Result, Saved


class PassInputs(NamedTuple):
    """The arguments of either pass. With `saved`, it is the backward one."""

    operands: Operands
    mask: Mask
    analysis: Analysis | None = None  # of the mask, if the caller has made it
    saved: Saved | None = None


type Outcome = Result | Grads


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(route: Route, ring_axes: tuple[str, ...], inputs: PassInputs) -> Outcome:
    operands, saved = inputs.operands, inputs.saved
    with _as_when_chosen(route.problem):
        kernel = _kernel(route, ring_axes, inputs)
        return kernel.forward(operands) if saved is None else kernel.backward(operands, saved)


def shares(route: Route, ring_axes: tuple[str, ...], inputs: PassInputs) -> dict[str, Array]:
    """Each backend's share of the kernels that a pass launches."""
    with _as_when_chosen(route.problem):
        launches = _kernel(route, ring_axes, inputs).launches(Launch())
    calls: dict[str, Array] = {}
    for (backend, _), count in launches.items():
        calls[backend] = calls.get(backend, 0) + jnp.asarray(count, jnp.float32)
    return {name: count / jnp.maximum(sum(calls.values()), 1) for name, count in calls.items()}


def _kernel(route: Route, ring_axes: tuple[str, ...], inputs: PassInputs) -> Kernel:
    operands, mask, analysis, _ = inputs
    if not ring_axes:
        return route.prepare(mask, operands, analysis)
    kind = ring.Zigzag if ring.suits_zigzag(mask, operands) else Ring
    return kind(ring_axes, mask, route.with_idle_steps().prepare, operands)


@contextlib.contextmanager
def _as_when_chosen(problem: Problem) -> Iterator[None]:
    """JAX may trace a backward pass, or a device's share, long after the backend was chosen."""
    with (
        problem.target.in_force(),
        usual_promotion(),
        jax.default_matmul_precision(problem.precision),
    ):
        yield
