"""A pass as one device runs it, on its share of the arrays."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.common.meshes import unmarked
from praxis_cudnn_attn.attention.common.strictness import usual_promotion
from praxis_cudnn_attn.attention.kernels import Kernel, Launch
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import Analysis
from praxis_cudnn_attn.attention.parallel import ring
from praxis_cudnn_attn.attention.parallel.layout import Layout
from praxis_cudnn_attn.attention.parallel.ring import Ring
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.types import Grads, LogSumExp, Operands, Problem, Result, Saved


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


def run_in_layout(route: Route, layout: Layout, out_specs: Any, inputs: PassInputs) -> Outcome:
    """One device's pass. The gradient of an array that several devices share is summed."""
    inputs = unmarked(inputs)
    if layout.sharing and inputs.operands.kv_heads > 1:
        outcome = _on_its_own_key_heads(route, layout, inputs)
    else:
        outcome = run(route, layout.sequence, inputs)
    if isinstance(outcome, Result):
        return outcome

    def sum_over_copies(grad: Array, spec: PartitionSpec) -> Array:
        divided = jax.tree.leaves(tuple(spec))
        axes = layout.batch + layout.heads + layout.sequence
        copies = tuple(axis for axis in axes if axis not in divided)
        return lax.psum(grad, copies) if copies else grad

    summed: Grads = jax.tree.map(sum_over_copies, outcome, out_specs)
    return summed


def _on_its_own_key_heads(route: Route, layout: Layout, inputs: PassInputs) -> Outcome:
    """The device holds key heads that its queries do not need."""
    operands, shards = inputs.operands, layout.size(layout.sharing)
    count = max(operands.kv_heads // shards, 1)
    first = lax.axis_index(layout.sharing) * operands.kv_heads // shards
    if inputs.saved is None and route.reads_cache_in_place:
        cache = dataclasses.replace(operands.cache, first_head=first[None], head_count=count)
        result: Result = run(route, (), inputs._replace(operands=operands._replace(cache=cache)))
        return result

    def cut(rows: Array) -> Array:
        return lax.dynamic_slice_in_dim(rows, first, count, axis=2)

    def put_back(grad: Array, rows: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(jnp.zeros_like(rows), grad, first, axis=2)

    own = operands._replace(key=cut(operands.key), value=cut(operands.value))
    outcome: Outcome = run(route, (), inputs._replace(operands=own))
    if isinstance(outcome, Result):
        return outcome
    d_key, d_value = put_back(outcome.key, operands.key), put_back(outcome.value, operands.value)
    return outcome._replace(key=d_key, value=d_value)


def by_axes(inputs: PassInputs, function: Callable[[str, tuple[int, ...]], Any]) -> tuple[Any, Any]:
    """`function(axis letters, shape)` for each array of a pass's arguments, and of its outcome."""

    def of(array: Any, letters: str) -> Any:
        return function(letters, array.shape)

    analysis = None if inputs.analysis is None else inputs.analysis.map(of)
    arguments = PassInputs(inputs.operands.map(of), masks.map_arrays(inputs.mask, of), analysis)
    if inputs.saved is None:
        batch, q_len, heads, _ = inputs.operands.query.shape
        sizes = {"b": batch, "t": q_len, "n": heads, "v": inputs.operands.value_size}
        blank: Any = None
        result = Result(blank, LogSumExp(blank, blank))
        shaped = result.map(
            lambda _, letters: function(letters, tuple(sizes[one] for one in letters))
        )
        return arguments, shaped
    return arguments._replace(saved=inputs.saved.map(of)), inputs.operands.differentiable.map(of)


def specs(layout: Layout, inputs: PassInputs) -> tuple[Any, Any]:
    return by_axes(inputs, layout.spec)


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
