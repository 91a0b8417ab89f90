"""Runs a forward or backward pass on one device's share of the arrays."""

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
from praxis_cudnn_attn.attention.common.meshes import without_varying_marks
from praxis_cudnn_attn.attention.common.strictness import usual_promotion
from praxis_cudnn_attn.attention.kernels import BranchName, Kernel
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import Analysis
from praxis_cudnn_attn.attention.parallel import ring
from praxis_cudnn_attn.attention.parallel.layout import Layout
from praxis_cudnn_attn.attention.parallel.ring import Ring
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.types import Grads, LogSumExp, Operands, Problem, Result, Saved


class PassInputs(NamedTuple):
    """The arguments of either pass. It is the backward pass if `saved` is set."""

    operands: Operands
    mask: Mask
    analysis: Analysis | None = None  # of the mask, if the caller has made it
    saved: Saved | None = None


type Outcome = Result | Grads  # of a forward pass, or of a backward pass


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(route: Route, ring_axes: tuple[str, ...], inputs: PassInputs) -> Outcome:
    """Builds the route's kernel for one device's share of a call, and runs one of its passes.

    Args:
      route: The branches to choose from, and the problem for which they were chosen.
      ring_axes: The mesh axes round which the keys travel. Empty if there is no ring.
      inputs: This device's arrays.

    Returns:
      The forward pass's result, or the gradients if `inputs.saved` is set.
    """
    with _settings_of(route.problem):
        kernel = _build_kernel(route, ring_axes, inputs)
        if inputs.saved is None:
            return kernel.forward(inputs.operands)
        return kernel.backward(inputs.operands, inputs.saved)


def run_in_layout(route: Route, layout: Layout, out_specs: Any, inputs: PassInputs) -> Outcome:
    """Runs one device's pass, and sums the gradient of each array that several devices share.

    Args:
      route: As for `run`.
      layout: How the call is divided. The mesh axes that it uses must be manual here.
      out_specs: The `PartitionSpec` of each array of the outcome, from `partition_specs`.
      inputs: This device's arrays.
    """
    inputs = without_varying_marks(inputs)
    if layout.sharing and inputs.operands.kv_heads > 1:
        outcome = _run_on_needed_key_heads(route, layout, inputs)
    else:
        outcome = run(route, layout.sequence, inputs)
    if isinstance(outcome, Result):
        return outcome

    def sum_over_copies(grad: Array, spec: PartitionSpec) -> Array:
        sharded_axes = jax.tree.leaves(tuple(spec))
        layout_axes = layout.batch + layout.heads + layout.sequence
        replicated_axes = tuple(axis for axis in layout_axes if axis not in sharded_axes)
        return lax.psum(grad, replicated_axes) if replicated_axes else grad

    summed: Grads = jax.tree.map(sum_over_copies, outcome, out_specs)
    return summed


def _run_on_needed_key_heads(route: Route, layout: Layout, inputs: PassInputs) -> Outcome:
    """Runs a pass on a device that holds more key heads than its query heads read."""
    operands = inputs.operands
    shards = layout.size(layout.sharing)
    head_count = max(operands.kv_heads // shards, 1)
    first_head = lax.axis_index(layout.sharing) * operands.kv_heads // shards

    if inputs.saved is None and route.reads_cache_in_place:
        # A slice would copy the cache, so the kernel is told which heads to read.
        cache = dataclasses.replace(
            operands.cache, first_head=first_head[None], head_count=head_count
        )
        result: Result = run(route, (), inputs._replace(operands=operands._replace(cache=cache)))
        return result

    def slice_heads(rows: Array) -> Array:
        return lax.dynamic_slice_in_dim(rows, first_head, head_count, axis=2)

    def pad_to_all_heads(grad: Array, rows: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(jnp.zeros_like(rows), grad, first_head, axis=2)

    sliced = operands._replace(key=slice_heads(operands.key), value=slice_heads(operands.value))
    outcome: Outcome = run(route, (), inputs._replace(operands=sliced))
    if isinstance(outcome, Result):
        return outcome
    return outcome._replace(
        key=pad_to_all_heads(outcome.key, operands.key),
        value=pad_to_all_heads(outcome.value, operands.value),
    )


def describe_arrays(
    inputs: PassInputs, describe: Callable[[str, tuple[int, ...]], Any]
) -> tuple[Any, Any]:
    """Returns two trees, one like a pass's arguments and one like its outcome.

    In the place of each array they hold `describe(its axis letters, its shape)`.
    """
    operands = inputs.operands

    def describe_array(array: Any, letters: str) -> Any:
        return describe(letters, array.shape)

    analysis = None if inputs.analysis is None else inputs.analysis.map(describe_array)
    arguments = PassInputs(
        operands=operands.map(describe_array),
        mask=masks.map_arrays(inputs.mask, describe_array),
        analysis=analysis,
    )
    if inputs.saved is not None:
        arguments = arguments._replace(saved=inputs.saved.map(describe_array))
        return arguments, operands.differentiable.map(describe_array)

    # A forward pass's result does not exist yet, so its shapes come from the operands.
    batch, q_len, heads, _ = operands.query.shape
    sizes = {"b": batch, "t": q_len, "n": heads, "v": operands.value_size}

    def describe_result(_: Any, letters: str) -> Any:
        return describe(letters, tuple(sizes[letter] for letter in letters))

    blank: Any = None
    return arguments, Result(blank, LogSumExp(blank, blank)).map(describe_result)


def partition_specs(layout: Layout, inputs: PassInputs) -> tuple[Any, Any]:
    """Returns the `PartitionSpec`s of a pass's arguments, and those of its outcome."""
    return describe_arrays(inputs, layout.spec)


def backend_fractions(
    route: Route, ring_axes: tuple[str, ...], inputs: PassInputs
) -> dict[str, Array]:
    """Returns each backend's fraction of the kernels that a pass would launch on this device."""
    with _settings_of(route.problem):
        launches = _build_kernel(route, ring_axes, inputs).launches(BranchName())
    counts: dict[str, Array] = {}
    for (backend, _), count in launches.items():
        counts[backend] = counts.get(backend, 0) + jnp.asarray(count, jnp.float32)
    return {name: count / jnp.maximum(sum(counts.values()), 1) for name, count in counts.items()}


def _build_kernel(route: Route, ring_axes: tuple[str, ...], inputs: PassInputs) -> Kernel:
    """Returns the route's kernel, wrapped in a ring if there are ring axes."""
    operands, mask, analysis, _ = inputs
    if not ring_axes:
        return route.prepare(mask, operands, analysis)
    ring_class = ring.Zigzag if ring.suits_zigzag(mask, operands) else Ring
    return ring_class(ring_axes, mask, route.with_idle_steps().prepare, operands)


@contextlib.contextmanager
def _settings_of(problem: Problem) -> Iterator[None]:
    """Restores the target and the JAX settings under which the backend was chosen.

    JAX may trace a backward pass, or a device's share, long after the choice.
    """
    with (
        problem.target.in_force(),
        usual_promotion(),
        jax.default_matmul_precision(problem.precision),
    ):
        yield
