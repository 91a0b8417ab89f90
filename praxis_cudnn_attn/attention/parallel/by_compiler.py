"""Runs a pass on arrays whose sharding only the compiler knows.

The pass is a `custom_partitioning`, so the compiler calls `_partition` once it has worked out the
shardings, and gets back the function that each device runs.
"""

import functools
import hashlib
import itertools
import logging
from typing import Any

import jax
import numpy as np
from jax.custom_batching import custom_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from praxis_cudnn_attn.attention.common import disk_cache
from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.common.meshes import nearest_named_sharding
from praxis_cudnn_attn.attention.functions.retrace import on_no_mesh
from praxis_cudnn_attn.attention.parallel import cache_layout, per_device
from praxis_cudnn_attn.attention.parallel.layout import Layout, divide_rows_or_heads
from praxis_cudnn_attn.attention.parallel.per_device import Outcome, PassInputs
from praxis_cudnn_attn.attention.parallel.vmap import Pass, fold_vmap_into_batch, in_axes_of
from praxis_cudnn_attn.attention.route import Route

type Fingerprint = tuple[np.uint32, ...]
# For each `vmap` around a pass, from the outermost: a tree like its arguments, with True for each
# array that this `vmap` maps.
type Levels = tuple[Any, ...]


# JAX's settings that change what a pass computes. Its matmul precision is part of the route.
_SETTINGS = "jax_enable_x64", "jax_threefry_partitionable"
_IGNORES_ADDRESSES = "jax_remove_custom_partitioning_ptr_from_cache_key"


def partitioned_pass(route: Route, if_exported: Pass, levels: Levels = ()) -> Pass:
    """Returns a pass that is divided among the devices once the compiler knows the shardings.

    Args:
      route: The branches to choose from on each device.
      if_exported: Runs instead in a program that is exported for several devices. The compiler
        calls back into Python to partition a pass, which an exported program cannot do.
      levels: The `vmap`s around the pass. An array has a leading axis for each one that maps it.
        Those axes join the batch only on each device, since joining them earlier would move any
        that the mesh divides.
    """

    def on_one_device(inputs: PassInputs, fingerprint: Fingerprint) -> Outcome:
        del fingerprint  # it is only there for the compilation cache's key
        folded = fold_vmap_into_batch(route, functools.partial(per_device.run, route, ()))
        return _apply_vmaps(folded, levels)(inputs)

    @custom_vmap
    def run(inputs: PassInputs) -> Outcome:
        fingerprint = _fingerprint(route, inputs, levels)
        partition = functools.partial(_partition, route, levels, jax.sharding.get_abstract_mesh())

        def infer_result_shardings(*arguments: Any) -> Any:
            _, _, result_shardings, _ = partition(*arguments)
            return result_shardings

        rule, factor_sizes = _propagation_rule(inputs, levels, fingerprint)
        # A new function for each call, since the rule depends on which arrays there are.
        function = custom_partitioning(on_one_device)
        function.def_partition(
            partition,
            infer_sharding_from_operands=infer_result_shardings,
            decode_shardings=False,  # JAX's decoding fails where the compiler splits a mesh axis
            sharding_rule=rule,
            **factor_sizes,
        )
        with_fingerprint = functools.partial(function, fingerprint=fingerprint)
        jaxpr, shapes = jax.make_jaxpr(with_fingerprint, return_shape=True)(inputs)

        arrays, tree = jax.tree.flatten(inputs)
        exported = _apply_vmaps(if_exported, levels)
        results = _unless_exported.bind(*arrays, jaxpr=jaxpr, tree=tree, if_exported=exported)
        outcome: Outcome = jax.tree.unflatten(jax.tree.structure(shapes), results)
        return outcome

    @run.def_vmap
    def add_a_level(count: int, is_mapped: list[Any], inputs: PassInputs) -> tuple[Outcome, Any]:
        outcome = partitioned_pass(route, if_exported, (*is_mapped, *levels))(inputs)
        return outcome, jax.tree.map(lambda _: True, outcome)

    return run


def _apply_vmaps(run: Pass, levels: Levels) -> Pass:
    """Wraps a pass in one `vmap` for each level."""
    for is_mapped in reversed(levels):
        run = jax.vmap(run, (in_axes_of(is_mapped),))
    return run


def _partition(
    route: Route,
    levels: Levels,
    traced_mesh: AbstractMesh,
    mesh: Mesh,
    arguments: tuple[PassInputs, Fingerprint],
    _: Any,
) -> Any:
    """Tells the compiler how each array must be sharded, and what each device then runs.

    This is `custom_partitioning`'s callback. In the place of each array, `arguments` holds its
    shape and the sharding that the compiler has found for it. `mesh` is empty if none of the
    program's arrays was placed on one, and `traced_mesh` is the one that was then in force.

    Returns:
      The mesh, the function for each device, the results' shardings and the arguments' shardings.
    """
    _warn_of_a_cache_miss()
    as_compiled, fingerprint = arguments
    if mesh.empty:
        mesh = _with_devices(traced_mesh, as_compiled)
    inputs = jax.tree.map(functools.partial(_with_named_sharding, mesh), as_compiled)
    if route.problem.has_cache:
        _warn_of_a_split_axis(as_compiled.operands, inputs.operands)

    axes_by_level = _mesh_axes_of_vmaps(inputs, levels)
    vmap_axes = jax.tree.leaves(axes_by_level)
    example = _shapes_of_one_example(inputs, levels)
    queries = Layout.from_sharding(example.operands.query.sharding).without_axes(vmap_axes)
    if route.problem.has_cache:
        layout = cache_layout.from_compiled_shardings(queries, example.operands)
    else:
        layout = divide_rows_or_heads(Layout(mesh), queries, example.operands)
    in_specs, out_specs = per_device.partition_specs(layout, example)
    on_device = functools.partial(per_device.run_in_layout, route, layout, out_specs)

    def on_each_device(inputs: PassInputs, _: Fingerprint) -> Outcome:
        with on_no_mesh():  # the compiler calls this under whatever mesh the user has set
            return _apply_vmaps(fold_vmap_into_batch(route, on_device), levels)(inputs)

    def argument_sharding(spec: jax.P, *is_mapped: bool) -> NamedSharding:
        return NamedSharding(mesh, jax.P(*itertools.compress(axes_by_level, is_mapped), *spec))

    def result_sharding(spec: jax.P) -> NamedSharding:
        return NamedSharding(mesh, jax.P(*axes_by_level, *spec))

    result_shardings = jax.tree.map(result_sharding, out_specs)
    fingerprint_shardings = tuple(NamedSharding(mesh, jax.P()) for _ in fingerprint)
    input_shardings = jax.tree.map(argument_sharding, in_specs, *levels)
    return mesh, on_each_device, result_shardings, (input_shardings, fingerprint_shardings)


def _with_devices(traced_mesh: AbstractMesh, inputs: Any) -> Mesh:
    """Returns the mesh with the program's devices, which any array's sharding lists in order."""
    array = next(array for array in jax.tree.leaves(inputs) if array.sharding is not None)
    if traced_mesh.empty:
        raise ValueError(
            "Attention on several devices needs a NamedSharding on its inputs, got "
            f"{array.sharding}."
        )
    devices = list(array.sharding.devices_indices_map((traced_mesh.size,) * array.ndim))
    return Mesh(np.array(devices).reshape(traced_mesh.axis_sizes), traced_mesh.axis_names)


def _with_named_sharding(mesh: Mesh, array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Returns the compiler's description of an array, with a sharding that names mesh axes."""
    if array.sharding is None:  # GSPMD, the older partitioner, has not reached this array yet
        sharding = NamedSharding(mesh, jax.P(*[None] * array.ndim))
    else:
        sharding = nearest_named_sharding(array.sharding, array.ndim, mesh)
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def _warn_of_a_split_axis(as_compiled: Any, named: Any) -> None:
    """Warns if no `PartitionSpec` says how a cache lies, so that it cannot be read there."""
    for array, nearest in ((as_compiled.key, named.key), (as_compiled.value, named.value)):
        if array is None or array.sharding is None:
            continue
        shape = (nearest.sharding.mesh.size,) * array.ndim  # any mesh axes divide this one
        if array.sharding.devices_indices_map(shape) != nearest.sharding.devices_indices_map(shape):
            log_once(
                logging.WARNING,
                "Each step moves the cache, since a reshape has split a mesh axis between two of "
                "its axes. Store the cache in the shape in which attention reads it.",
            )


def _shapes_of_one_example(inputs: PassInputs, levels: Levels) -> Any:
    """Returns the arrays' shapes, and any shardings, without the axes of the `vmap`s."""

    def without_vmap_axes(array: Any, *is_mapped: bool) -> jax.ShapeDtypeStruct:
        count = sum(is_mapped)
        sharding = None
        if isinstance(array, jax.ShapeDtypeStruct):  # as the compiler describes it
            sharding = array.sharding.update(spec=jax.P(*array.sharding.spec[count:]))
        return jax.ShapeDtypeStruct(array.shape[count:], array.dtype, sharding=sharding)

    return jax.tree.map(without_vmap_axes, inputs, *levels)


def _mesh_axes_of_vmaps(inputs: Any, levels: Levels) -> list[Any]:
    """Returns, for each `vmap`, the entry of a `PartitionSpec` that shards its examples.

    The keys decide if the `vmap` maps them. Otherwise the first array that it maps does, unless
    that one uses a mesh axis that already divides the keys.
    """
    key_entries = list(inputs.operands.key.sharding.spec)
    key_axes = set(jax.tree.leaves(key_entries))
    # Each array's entries. Those of the `vmap`s come first, and are removed level by level.
    remaining = [list(array.sharding.spec) for array in jax.tree.leaves(inputs)]
    entries = []
    for is_mapped in levels:
        of_mapped_arrays = itertools.compress(remaining, jax.tree.leaves(is_mapped))
        first_entry, *_ = [array_entries.pop(0) for array_entries in of_mapped_arrays]
        if is_mapped.operands.key:
            entries.append(key_entries.pop(0))
        elif key_axes.isdisjoint(jax.tree.leaves(first_entry)):
            entries.append(first_entry)
        else:
            entries.append(None)
    return entries


def _propagation_rule(
    inputs: PassInputs, levels: Levels, fingerprint: Fingerprint
) -> tuple[str, dict[str, int]]:
    """Returns the einsum-like rule by which Shardy carries shardings from array to array.

    Axes with the same letter and the same size get the same name, and so are sharded alike. In a
    backward pass, grouped query heads get two names: that of the key heads, and that of a place in
    a group. The second result gives the size of a group, which no array shows.
    """
    example = _shapes_of_one_example(inputs, levels)
    heads, kv_heads = example.operands.query.shape[2], example.operands.kv_heads
    # A forward pass must not pass the queries' sharding on to the keys, which may be a cache.
    is_grouped = 1 < kv_heads < heads and inputs.saved is not None
    is_mixed = example.operands.cache.serving.is_mixed
    vmap_names = [f"e{level}" for level in range(len(levels))]
    size_numbers: dict[Any, int] = {}  # a symbolic size, such as `2*b`, cannot be part of a name

    def name_axis(letter: str, size: int) -> str:
        if letter == "n" and size == kv_heads:
            return name_axis("k", kv_heads)
        if letter == "n" and size == heads and is_grouped:
            return f"({name_axis('k', kv_heads)} group)"
        number = size_numbers.setdefault(size, len(size_numbers))
        return f"{letter}{number}"

    def name_axes(letters: str, shape: tuple[int, ...]) -> str:
        if is_mixed and "k" in letters:  # a divided mask must not divide such a cache's rows
            letters = letters.replace("b", "c")
        return " ".join(
            name_axis(letter, size) for letter, size in zip(letters, shape, strict=True)
        )

    def with_vmap_axes(names: str, *is_mapped: bool) -> str:
        return " ".join([*itertools.compress(vmap_names, is_mapped), names])

    argument_names, result_names = per_device.describe_arrays(example, name_axes)
    arguments = jax.tree.leaves(jax.tree.map(with_vmap_axes, argument_names, *levels))
    arguments += ["" for _ in fingerprint]  # single numbers have no axes
    results = [" ".join([*vmap_names, names]) for names in jax.tree.leaves(result_names)]
    rule = f"{', '.join(arguments)} -> {', '.join(results)}"
    return rule, {"group": heads // kv_heads} if is_grouped else {}


def _fingerprint(route: Route, inputs: PassInputs, levels: Levels) -> Fingerprint:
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
        jax.tree.leaves(levels),
        [settings.get(name) for name in _SETTINGS],
        disk_cache.library_versions(),
        disk_cache.source_digest(),
    )
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return tuple(np.frombuffer(digest, np.uint32, count=4))


def _warn_of_a_cache_miss() -> None:
    """Warns if JAX's compilation cache is on, and will miss the program being partitioned."""
    settings = jax.config.values
    if not (settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]):
        return
    if not settings.get(_IGNORES_ADDRESSES):
        log_once(
            logging.WARNING,
            "JAX's compilation cache will miss this program at every start, since only the "
            "compiler knows how its attention lies on several devices. State it: `blnh` on a "
            "layer, or `sharding=` on the function. If that leaves a mesh axis out, give a `vmap` "
            "an `spmd_axis_name`. If a step of decoding leaves one out, or divides the rows of a "
            "paged call, use `shard_map`.",
        )


def _run_jaxpr(*arrays: Any, jaxpr: Any, **_: Any) -> Any:
    return core.jaxpr_as_fun(jaxpr)(*arrays)


def _lowering(context: Any, *arrays: Any, jaxpr: Any, tree: Any, if_exported: Pass) -> Any:
    """Lowers `if_exported` in an export for several devices, and otherwise `jaxpr`."""

    def exported(*arrays: Any) -> list[Any]:
        return jax.tree.leaves(if_exported(jax.tree.unflatten(tree, arrays)))

    module = context.module_context
    has_several_devices = getattr(module.axis_context, "num_devices", 1) > 1
    if module.lowering_parameters.for_export and has_several_devices:
        return mlir.lower_fun(exported)(context, *arrays)
    return mlir.lower_fun(_run_jaxpr)(context, *arrays, jaxpr=jaxpr)


# This primitive runs its `jaxpr`, unless the program is exported. A trace is the same either way,
# so only a lowering can tell.
_unless_exported = core.Primitive("attention_placed_by_the_compiler")
_unless_exported.multiple_results = True
_unless_exported.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)
# JAX need not expand the "high" primitives inside the jaxpr, since the lowering traces it again.
_unless_exported.is_high = lambda *_, **__: False  # type: ignore[method-assign]
_unless_exported.def_impl(_run_jaxpr)
mlir.register_lowering(_unless_exported, _lowering)
