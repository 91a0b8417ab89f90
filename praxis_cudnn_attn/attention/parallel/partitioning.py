"""Runs a pass on each device's share, so that the compiler never gathers the arrays for it."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.common.meshes import (
    MeshAxes,
    mark_varying,
    varying_axes,
    with_mapped_axes_free,
)
from praxis_cudnn_attn.attention.parallel import by_compiler, per_device
from praxis_cudnn_attn.attention.parallel.layout import Layout, divide_rows_or_heads
from praxis_cudnn_attn.attention.parallel.per_device import Outcome, PassInputs
from praxis_cudnn_attn.attention.parallel.sharding_plan import ShardingPlan
from praxis_cudnn_attn.attention.parallel.vmap import (
    fold_vmap_into_batch,
    replace_under_vmap,
    shard_vmap_along,
)
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.types import LogSumExp, Operands, Result


def run_pass(route: Route, layout: Layout | None, inputs: PassInputs) -> Outcome:
    """Runs a forward or backward pass, with each device working on its own share.

    Args:
      route: The branches to choose from on each device.
      layout: What is known of how the arrays are sharded, or None if nothing is. Along the mesh
        axes that it leaves open, the work follows the arrays.
      inputs: The pass's arguments. Inside a caller's `shard_map` they are already shares, along
        the axes that it spans.
    """
    mesh = jax.sharding.get_abstract_mesh()
    axes = MeshAxes.from_mesh(mesh)
    if axes.are_all_manual:
        return fold_vmap_into_batch(route, functools.partial(per_device.run, route, ()))(inputs)

    if axes.manual:
        # JAX gives the compiler's callback no mesh here, and a sum over devices then goes wrong.
        # So the layout is guessed, and the compiler is not asked.
        known = layout or Layout(mesh, unknown=axes.automatic)
        guessed = _guess_unknown_axes(route, known, inputs.operands)
        return _run_in_shard_map(route, guessed, inputs)

    if layout is None or layout.unknown:
        return _run_as_the_compiler_says(route, layout, inputs)

    run = functools.partial(_run_in_shard_map, route, layout)
    # A `shard_map` would gather any examples that lie along an axis which is left out. The compiler
    # can be asked about those only in a program that has devices, which an abstract mesh may not.
    if layout.left_out and isinstance(layout.mesh, Mesh):
        return replace_under_vmap(run, functools.partial(_run_one_example, route, layout))(inputs)
    return run(inputs)


def _run_as_the_compiler_says(route: Route, layout: Layout | None, inputs: PassInputs) -> Outcome:
    """Runs a pass that is divided once the compiler has worked out how its arrays lie."""
    if_exported = functools.partial(_run_exported, route, layout)
    return by_compiler.partitioned_pass(route, if_exported)(inputs)


def _run_one_example(route: Route, layout: Layout, inputs: PassInputs) -> Outcome:
    """Runs a pass under a `vmap`. Each example lies as stated, and the compiler places them."""
    in_specs, _ = per_device.partition_specs(layout, inputs)
    return _run_as_the_compiler_says(route, layout, _constrain(inputs, layout, in_specs))


def _constrain[T](arrays: T, layout: Layout, specs: Any) -> T:
    """Tells the compiler to shard each array by its `PartitionSpec`."""
    mesh = _current_mesh(layout)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    constrained: T = lax.with_sharding_constraint(arrays, shardings)
    return constrained


def _run_in_shard_map(route: Route, layout: Layout, inputs: PassInputs) -> Outcome:
    """Runs a pass in a `shard_map` of our own, which divides the arrays as `layout` says."""
    in_specs, out_specs = per_device.partition_specs(layout, inputs)
    on_device = functools.partial(per_device.run_in_layout, route, layout, out_specs)
    on_device_folded = fold_vmap_into_batch(route, on_device)
    on_mesh = _wrap_in_shard_map(on_device_folded, layout, in_specs, out_specs)
    if layout.mapped:
        on_mesh = shard_vmap_along(layout.mapped, layout.size(layout.mapped), on_mesh)
    outcome: Outcome = on_mesh(inputs)
    return mark_varying(outcome, varying_axes(inputs.operands.query))


def _guess_unknown_axes(route: Route, layout: Layout, operands: Operands) -> Layout:
    """Returns a layout that divides the rows, or else the heads, along each unknown mesh axis."""
    unknown = tuple(name for name in layout.unknown if layout.mesh.shape[name] > 1)
    if unknown and route.problem.has_cache:
        log_once(
            logging.WARNING,
            "Inside a `shard_map` over only some axes, attention cannot see how its cache lies "
            f"along mesh axis {layout.describe(unknown)}, and each step may move it. Let the "
            "`shard_map` span every axis, as in docs/serving.md.",
        )
    in_use = layout.batch + layout.heads + layout.mapped
    wanted = Layout(layout.mesh, batch=unknown).without_axes(in_use)
    return divide_rows_or_heads(layout, wanted, operands)


def _guesses_beyond_the_stated(layout: Layout) -> bool:
    """Whether a pass is divided, by a guess, along an axis that the caller's sharding leaves out.

    That suits a cache that lies along such an axis, but the output must still lie as stated.
    """
    is_guessed = bool(MeshAxes.from_mesh(layout.mesh).manual)
    return is_guessed and not set(layout.left_out).isdisjoint(layout.unknown)


def _run_exported(route: Route, layout: Layout | None, inputs: PassInputs) -> Outcome:
    """Runs a pass in an exported program, which cannot ask the compiler about shardings."""
    if layout is not None and route.problem.has_cache:
        remedy = "Use `shard_map`"
    elif layout is not None and layout.left_out:
        remedy = "If a mesh axis divides the examples of a `vmap`, name it in `spmd_axis_name`"
    else:
        remedy = "Pass `sharding=`, or use `shard_map`"
    log_once(
        logging.WARNING,
        "An exported program cannot ask the compiler how attention's arrays lie, so it may gather "
        f"them, and any cache, on every device. {remedy}.",
    )
    if layout is None:
        return fold_vmap_into_batch(route, functools.partial(per_device.run, route, ()))(inputs)
    return _run_in_shard_map(route, layout, inputs)


def arrange_inputs(sharding_plan: ShardingPlan, inputs: PassInputs) -> PassInputs:
    """Returns the inputs with the sizes and the layout in which the plan's kernel takes them.

    This and `restore_result` lie outside the custom VJP, so JAX differentiates them by itself.
    """
    inputs = _grow_inputs(sharding_plan, inputs)
    if sharding_plan.for_kernel == sharding_plan.incoming:
        return inputs
    operands = inputs.operands.map_rows(lambda rows: _all_to_all(rows, sharding_plan.incoming))
    return inputs._replace(operands=operands)


def restore_result(sharding_plan: ShardingPlan, result: Result, batch: int, heads: int) -> Result:
    """Undoes `arrange_inputs` for a result. `batch` and `heads` are the call's original sizes."""
    incoming = sharding_plan.incoming
    if _guesses_beyond_the_stated(incoming):
        specs = result.map(lambda array, letters: incoming.spec(letters, array.shape))
        result = _constrain(result, incoming, specs)
    out, lse = result
    if sharding_plan.for_kernel != incoming:
        out = _all_to_all(out, incoming, back=True)
    return Result(out[:batch, :, :heads], LogSumExp(*(part[:batch, :heads] for part in lse)))


def _grow_inputs(sharding_plan: ShardingPlan, inputs: PassInputs) -> PassInputs:
    """Grows the inputs to sizes that the mesh divides, and drops an analysis that no longer fits.

    On a ring, it also rewrites the mask so that each step can cut out its own keys.
    """
    operands, mask = sharding_plan.grow_to_fit(inputs.operands, inputs.mask)
    if sharding_plan.for_kernel.sequence:
        mask = masks.with_key_ids(masks.lengths_as_padding(mask, operands.lengths[1]))
        return PassInputs(operands, mask)
    old_shapes = jax.tree.map(jnp.shape, masks.arrays(inputs.mask))
    new_shapes = jax.tree.map(jnp.shape, masks.arrays(mask))
    analysis_fits = old_shapes == new_shapes and operands.extent == inputs.operands.extent
    return PassInputs(operands, mask, inputs.analysis if analysis_fits else None)


@functools.partial(jax.jit, static_argnums=(0, 1))
def backend_fractions(
    route: Route, sharding_plan: ShardingPlan | None, inputs: PassInputs
) -> dict[str, Array]:
    """Returns each backend's fraction of the kernels that a pass would launch on this data.

    Each device asks its kernel which branch it would take, and the answers are averaged. With no
    sharding plan, the whole call counts as one device's.
    """
    if sharding_plan is None:
        return per_device.backend_fractions(route, (), inputs)
    layout = sharding_plan.for_kernel
    inputs = _grow_inputs(sharding_plan, inputs)

    def on_device(inputs: PassInputs) -> dict[str, Array]:
        axes = layout.batch + layout.sequence + layout.heads
        return lax.pmean(per_device.backend_fractions(route, layout.sequence, inputs), axes)

    in_specs, _ = per_device.partition_specs(layout, inputs)
    return _wrap_in_shard_map(on_device, layout, in_specs, PartitionSpec())(inputs)


def _all_to_all(rows: Array, layout: Layout, *, back: bool = False) -> Array:
    """Trades the sequence shards of a `[B,T,N,H]` array for head shards.

    With `back` it does the reverse. Either way, `layout` is the one that shards the sequence.
    """
    by_sequence = layout.spec("btnv", rows.shape)
    by_heads = layout.after_all_to_all().spec("btnv", rows.shape)
    if back:
        source, destination = by_heads, by_sequence
        split_axis, concat_axis = 1, 2
    else:
        source, destination = by_sequence, by_heads
        split_axis, concat_axis = 2, 1

    def trade(share: Array) -> Array:
        return lax.all_to_all(share, layout.sequence, split_axis, concat_axis, tiled=True)

    mesh = _current_mesh(layout)
    traded: Array = jax.shard_map(
        trade,
        mesh=mesh,
        axis_names=set(MeshAxes.from_mesh(mesh).ours) - set(layout.mapped),
        in_specs=source,
        out_specs=destination,
    )(rows)
    return traded


def _wrap_in_shard_map(function: Any, layout: Layout, in_specs: Any, out_specs: Any) -> Any:
    """Wraps a function of `PassInputs` in a `shard_map` over every axis that is not yet manual."""

    def run(inputs: PassInputs) -> Any:
        mesh = _current_mesh(layout)
        with with_mapped_axes_free():
            return jax.shard_map(
                function,
                mesh=mesh,
                axis_names=set(MeshAxes.from_mesh(mesh).ours),
                in_specs=(in_specs,),
                out_specs=out_specs,
                check_vma=False,
            )(inputs)

    return run


def _current_mesh(layout: Layout) -> Any:
    """Returns the mesh that is in force, or the layout's if there is none.

    The layout's own mesh does not show which axes have since become automatic or manual.
    """
    current = jax.sharding.get_abstract_mesh()
    return layout.mesh if current.empty else current
