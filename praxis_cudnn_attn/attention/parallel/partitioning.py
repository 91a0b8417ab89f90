"""Runs a pass on each device's share, so that the compiler never gathers the arrays for it."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.common import disk_cache
from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.common.meshes import unmarked, vary, varying_axes
from praxis_cudnn_attn.attention.parallel import per_device
from praxis_cudnn_attn.attention.parallel.per_device import Outcome, PassInputs
from praxis_cudnn_attn.attention.parallel.sharding_plan import Layout, ShardingPlan
from praxis_cudnn_attn.attention.parallel.vmap import folded_into_batch
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.types import Grads, LogSumExp, Operands, Result

type Fingerprint = tuple[np.uint32, ...]

# JAX's settings that change what a body computes. Its matmul precision is part of the route.
_SETTINGS = "jax_enable_x64", "jax_threefry_partitionable"
_IGNORES_ADDRESSES = "jax_remove_custom_partitioning_ptr_from_cache_key"


def arranged(plan: ShardingPlan, inputs: PassInputs) -> PassInputs:
    """The arrays as the plan wants them. JAX differentiates this, and `restored`, by itself."""
    inputs = _grown(plan, inputs)
    if plan.for_kernel == plan.given:
        return inputs
    operands = inputs.operands.map_rows(lambda rows: _exchange(rows, plan.given))
    return inputs._replace(operands=operands)


def restored(plan: ShardingPlan, result: Result, batch: int, heads: int) -> Result:
    """Undoes `arranged` for the result of a call that has so many rows and heads."""
    out, lse = result
    if plan.for_kernel != plan.given:
        out = _exchange(out, plan.given, back=True)
    return Result(out[:batch, :, :heads], LogSumExp(*(part[:batch, :heads] for part in lse)))


def _grown(plan: ShardingPlan, inputs: PassInputs) -> PassInputs:
    """With the sizes that the mesh divides, and for a ring, a mask that its steps can cut."""
    operands, mask = plan.grown(inputs.operands, inputs.mask)
    if plan.for_kernel.sequence:
        mask = masks.with_key_ids(masks.lengths_as_padding(mask, operands.lengths[1]))
        return PassInputs(operands, mask)
    before, after = (jax.tree.map(jnp.shape, masks.arrays(one)) for one in (inputs.mask, mask))
    is_as_analysed = before == after and operands.extent == inputs.operands.extent
    return PassInputs(operands, mask, inputs.analysis if is_as_analysed else None)


def run_pass(route: Route, layout: Layout | None, inputs: PassInputs) -> Outcome:
    """Runs a pass where `layout` says, or if that is None, wherever the arrays turn out to be."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.empty and mesh.are_all_axes_manual:
        return folded_into_batch(functools.partial(per_device.run, route, ()))(inputs)
    if layout is None and mesh.manual_axes:
        # Inside a `shard_map` over some of the axes, the compiler cannot be asked.
        others = NamedSharding(mesh, PartitionSpec(mesh.auto_axes))
        layout = _whole_rows(others, inputs.operands)
    if layout is None:
        return folded_into_batch(_placed_by_compiler(route))(inputs)
    in_specs, out_specs = _specs(layout, inputs)
    on_device = folded_into_batch(functools.partial(_on_device, route, layout, out_specs))
    outcome: Outcome = _shard_map(on_device, layout, (in_specs,), out_specs, check_vma=False)(
        inputs
    )
    return vary(outcome, varying_axes(inputs.operands.query))


@functools.partial(jax.jit, static_argnums=(0, 1))
def shares(route: Route, plan: ShardingPlan | None, inputs: PassInputs) -> dict[str, Array]:
    """Each device asks its kernel which branch it would take. No plan means a single device."""
    if plan is None:
        return per_device.shares(route, (), inputs)
    layout, inputs = plan.for_kernel, _grown(plan, inputs)

    def on_device(inputs: PassInputs) -> dict[str, Array]:
        axes = layout.batch + layout.sequence + layout.heads
        found: dict[str, Array] = lax.pmean(per_device.shares(route, layout.sequence, inputs), axes)
        return found

    specs = _specs(layout, inputs)[:1], PartitionSpec()
    found: dict[str, Array] = _shard_map(on_device, layout, *specs, check_vma=False)(inputs)
    return found


def _exchange(rows: Array, layout: Layout, *, back: bool = False) -> Array:
    """Trades the sequence shards of a `[B,T,N,H]` array for head shards, or back."""
    specs = [side.spec("btnv", rows.shape) for side in (layout, layout.exchanged())]
    source, destination = reversed(specs) if back else specs
    split, join = (1, 2) if back else (2, 1)

    def trade(share: Array) -> Array:
        return lax.all_to_all(share, layout.sequence, split, join, tiled=True)

    traded: Array = _shard_map(trade, layout, source, destination, check_vma=True)(rows)
    return traded


def _shard_map(
    function: Any, layout: Layout, in_specs: Any, out_specs: Any, *, check_vma: bool
) -> Any:
    context = jax.sharding.get_abstract_mesh()
    return jax.shard_map(
        function,
        mesh=layout.mesh if context.empty else context,
        axis_names=set(layout.mesh.axis_names) - set(context.manual_axes),
        in_specs=in_specs,
        out_specs=out_specs,
        check_vma=check_vma,
    )


def _on_device(route: Route, layout: Layout, out_specs: Any, inputs: PassInputs) -> Outcome:
    """One device's pass. The gradient of an array that several devices share is summed."""
    outcome = per_device.run(route, layout.sequence, unmarked(inputs))
    if isinstance(outcome, Result):
        return outcome

    def sum_over_copies(grad: Array, spec: PartitionSpec) -> Array:
        divided = jax.tree.leaves(tuple(spec))
        axes = layout.batch + layout.heads + layout.sequence
        copies = tuple(axis for axis in axes if axis not in divided)
        return lax.psum(grad, copies) if copies else grad

    summed: Grads = jax.tree.map(sum_over_copies, outcome, out_specs)
    return summed


def _by_axes(
    inputs: PassInputs, function: Callable[[str, tuple[int, ...]], Any]
) -> tuple[Any, Any]:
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


def _specs(layout: Layout, inputs: PassInputs) -> tuple[Any, Any]:
    return _by_axes(inputs, layout.spec)


def _placed_by_compiler(route: Route) -> Callable[[PassInputs], Outcome]:
    """For a caller who stated no sharding: the compiler reports it, once it has worked it out."""

    def on_one_device(inputs: PassInputs, _: Fingerprint) -> Outcome:
        outcome: Outcome = per_device.run(route, (), inputs)
        return outcome

    def partition(mesh: Any, arguments: tuple[PassInputs, Fingerprint], _: Any) -> Any:
        _report_a_miss()
        inputs, fingerprint = arguments
        layout = _whole_rows(inputs.operands.query.sharding, inputs.operands)
        in_specs, out_specs = _specs(layout, inputs)

        def on_each_device(inputs: PassInputs, _: Fingerprint) -> Outcome:
            return _on_device(route, layout, out_specs, inputs)

        whole = tuple(PartitionSpec() for _ in fingerprint)
        specs = out_specs, (in_specs, whole)
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
        return mesh, on_each_device, *shardings

    def call(inputs: PassInputs) -> Outcome:
        fingerprint = _fingerprint_of(route, inputs)
        # A new function for each call, since the rule depends on which arrays there are.
        function = custom_partitioning(on_one_device)
        function.def_partition(
            partition,
            infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
            sharding_rule=_propagation_rule(inputs, fingerprint),
        )
        outcome: Outcome = function(inputs, fingerprint)
        return outcome

    return call


def _propagation_rule(inputs: PassInputs, fingerprint: Fingerprint) -> str:
    """Tells Shardy which axes belong together: those with the same letter and the same size."""
    same_heads = inputs.operands.query.shape[2] == inputs.operands.key.shape[2]

    def factors(letters: str, shape: tuple[int, ...]) -> str:
        letters = letters.replace("k", "n") if same_heads else letters
        return " ".join(f"{letter}{size}" for letter, size in zip(letters, shape, strict=True))

    arguments, results = map(jax.tree.leaves, _by_axes(inputs, factors))
    arguments += ["" for _ in fingerprint]  # single numbers have no axes
    return f"{', '.join(arguments)} -> {', '.join(results)}"


def _whole_rows(sharding: Any, operands: Operands) -> Layout:
    """The layout nearest to `sharding` in which each device holds whole rows."""
    if not isinstance(sharding, NamedSharding):
        raise ValueError(
            f"Attention on several devices needs a NamedSharding on its inputs, got {sharding}."
        )
    found = Layout.of(sharding)
    batch, _, heads, _ = operands.query.shape
    kv_heads = operands.key.shape[2]
    layout = Layout(found.mesh)
    for axis in found.batch + found.heads + found.sequence:
        by_batch = dataclasses.replace(layout, batch=(*layout.batch, axis))
        by_heads = dataclasses.replace(layout, heads=(*layout.heads, axis))
        fitting = [
            option
            for option in ((by_batch, by_heads) if axis in found.batch else (by_heads, by_batch))
            if batch % option.size(option.batch) == 0
            and (heads if kv_heads == 1 else kv_heads) % option.size(option.heads) == 0
        ]
        if fitting:
            layout = fitting[0]
        else:
            log_once(
                logging.WARNING,
                f"Attention is repeated along mesh axis {found.describe((axis,))}, which divides "
                f"neither {batch} rows nor {kv_heads} heads. To divide the work, state the "
                "sharding: `blnh` on a layer, or `sharding=` on the function.",
            )
    return layout


def _fingerprint_of(route: Route, inputs: PassInputs) -> Fingerprint:
    """Hashes all that decides what a pass computes, beside the types of its arrays.

    On several devices, JAX lowers a call that the compiler partitions with no body. All that stands
    for the body is the address of a Python object. Another object can have that address later, and
    a user can tell JAX to leave addresses out of the cache's key. So such a call also takes a
    fingerprint of its body as an operand, which no cache can ignore.

    The hash is the same in every process of a job. It comes as single numbers, since JAX writes
    those into the program, and may turn an array into an argument.
    """
    settings = jax.config.values
    parts = (
        route,
        jax.tree.structure(inputs),  # which holds the static fields of the mask and the cache
        [settings.get(name) for name in _SETTINGS],
        disk_cache.library_versions(),
        disk_cache.source_digest(),
    )
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return tuple(np.frombuffer(digest, np.uint32, count=4))


def _report_a_miss() -> None:
    """Says why the cache will not have the program that is being partitioned, if it is on."""
    settings = jax.config.values
    is_on = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    if is_on and not settings.get(_IGNORES_ADDRESSES):
        log_once(
            logging.WARNING,
            "JAX's compilation cache will miss this program at every start, since its attention "
            "runs on several devices with no stated sharding. State it: `blnh` on a layer, or "
            "`sharding=` on the function.",
        )
