"""Runs a pass on each device's share, so that the compiler never gathers the arrays for it."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.common.meshes import (
    MeshAxes,
    vary,
    varying_axes,
    with_mapped_axes_free,
)
from praxis_cudnn_attn.attention.parallel import by_compiler, per_device
from praxis_cudnn_attn.attention.parallel.layout import Layout, with_whole_rows
from praxis_cudnn_attn.attention.parallel.per_device import Outcome, PassInputs
from praxis_cudnn_attn.attention.parallel.sharding_plan import ShardingPlan
from praxis_cudnn_attn.attention.parallel.vmap import divided_along, folded_into_batch
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.types import LogSumExp, Operands, Result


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
    """Runs a pass where `layout` says, and wherever it does not say, where the arrays lie."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = MeshAxes.of(mesh)
    if axes.are_all_manual:
        return folded_into_batch(route, functools.partial(per_device.run, route, ()))(inputs)
    if axes.manual:
        # JAX gives the compiler's callback no mesh here, and a sum over devices then goes wrong.
        known = layout or Layout(mesh, unknown=axes.automatic)
        return _in_layout(route, _with_a_guess(route, known, inputs.operands), inputs)
    if layout is not None and not layout.unknown:
        return _in_layout(route, layout, inputs)
    if_exported = functools.partial(_without_the_compiler, route, layout)
    return by_compiler.placed(route, if_exported)(inputs)


def _in_layout(route: Route, layout: Layout, inputs: PassInputs) -> Outcome:
    in_specs, out_specs = per_device.specs(layout, inputs)
    on_device = functools.partial(per_device.run_in_layout, route, layout, out_specs)
    on_mesh = _on_each_device(folded_into_batch(route, on_device), layout, in_specs, out_specs)
    if layout.mapped:
        on_mesh = divided_along(layout.mapped, layout.size(layout.mapped), on_mesh)
    outcome: Outcome = on_mesh(inputs)
    return vary(outcome, varying_axes(inputs.operands.query))


def _with_a_guess(route: Route, layout: Layout, operands: Operands) -> Layout:
    """Divides the rows, or else the heads, along the axes of which nothing is known."""
    unknown = tuple(name for name in layout.unknown if layout.mesh.shape[name] > 1)
    if unknown and route.problem.has_cache:
        log_once(
            logging.WARNING,
            "Inside a `shard_map` over only some axes, attention cannot see how its cache lies "
            f"along mesh axis {layout.describe(unknown)}, and each step may move it. Let the "
            "`shard_map` span every axis, as in docs/serving.md.",
        )
    wanted = Layout(layout.mesh, batch=unknown).without(layout.batch + layout.heads + layout.mapped)
    return with_whole_rows(layout, wanted, operands)


def _without_the_compiler(route: Route, layout: Layout | None, inputs: PassInputs) -> Outcome:
    remedy = "Use `shard_map`"
    if layout is None or not route.problem.has_cache:
        remedy = "Pass `sharding=`, or use `shard_map`"
    log_once(
        logging.WARNING,
        "An exported program cannot ask the compiler how attention's arrays lie, so it may gather "
        f"them, and any cache, on every device. {remedy}.",
    )
    if layout is None:
        return folded_into_batch(route, functools.partial(per_device.run, route, ()))(inputs)
    return _in_layout(route, layout, inputs)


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

    in_specs, _ = per_device.specs(layout, inputs)
    found: dict[str, Array] = _on_each_device(on_device, layout, in_specs, PartitionSpec())(inputs)
    return found


def _exchange(rows: Array, layout: Layout, *, back: bool = False) -> Array:
    """Trades the sequence shards of a `[B,T,N,H]` array for head shards, or back."""
    specs = [side.spec("btnv", rows.shape) for side in (layout, layout.exchanged())]
    source, destination = reversed(specs) if back else specs
    split, join = (1, 2) if back else (2, 1)

    def trade(share: Array) -> Array:
        return lax.all_to_all(share, layout.sequence, split, join, tiled=True)

    mesh = _mesh_in_force(layout)
    traded: Array = jax.shard_map(
        trade,
        mesh=mesh,
        axis_names=set(MeshAxes.of(mesh).ours) - set(layout.mapped),
        in_specs=source,
        out_specs=destination,
    )(rows)
    return traded


def _on_each_device(function: Any, layout: Layout, in_specs: Any, out_specs: Any) -> Any:
    """A `shard_map` over every axis that is not manual already."""

    def run(inputs: PassInputs) -> Any:
        mesh = _mesh_in_force(layout)
        with with_mapped_axes_free():
            return jax.shard_map(
                function,
                mesh=mesh,
                axis_names=set(MeshAxes.of(mesh).ours),
                in_specs=(in_specs,),
                out_specs=out_specs,
                check_vma=False,
            )(inputs)

    return run


def _mesh_in_force(layout: Layout) -> Any:
    """The layout's own mesh does not show which axes have since become automatic or manual."""
    current = jax.sharding.get_abstract_mesh()
    return layout.mesh if current.empty else current
