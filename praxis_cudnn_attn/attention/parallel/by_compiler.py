"""Runs a pass on arrays whose sharding only the compiler knows, once it has worked that out."""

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
from jax.sharding import NamedSharding

from praxis_cudnn_attn.attention.common import disk_cache
from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.functions.retrace import on_no_mesh
from praxis_cudnn_attn.attention.parallel import cache_layout, per_device
from praxis_cudnn_attn.attention.parallel.layout import Layout, with_whole_rows
from praxis_cudnn_attn.attention.parallel.per_device import Outcome, PassInputs
from praxis_cudnn_attn.attention.parallel.vmap import Pass, folded_into_batch
from praxis_cudnn_attn.attention.route import Route

type Fingerprint = tuple[np.uint32, ...]
# For each `vmap`, from the outermost: the arguments, with True for each array that it maps.
type Levels = tuple[Any, ...]


# JAX's settings that change what a body computes. Its matmul precision is part of the route.
_SETTINGS = "jax_enable_x64", "jax_threefry_partitionable"
_IGNORES_ADDRESSES = "jax_remove_custom_partitioning_ptr_from_cache_key"


def placed(route: Route, if_exported: Pass, levels: Levels = ()) -> Pass:
    """The pass, for arrays that have a leading axis for each of the `vmap`s that map them.

    Those axes join the batch only on each device, since that would move any that a mesh divides.
    The compiler calls back into Python, which an exported program cannot, so it runs `if_exported`.
    """

    def on_one_device(inputs: PassInputs, _: Fingerprint) -> Outcome:
        whole = folded_into_batch(route, functools.partial(per_device.run, route, ()))
        return _mapped(whole, levels)(inputs)

    @custom_vmap
    def run(inputs: PassInputs) -> Outcome:
        fingerprint = _fingerprint_of(route, inputs, levels)
        partition = functools.partial(_partition, route, levels)
        # A new function for each call, since the rule depends on which arrays there are.
        function = custom_partitioning(on_one_device)
        function.def_partition(
            partition,
            infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
            sharding_rule=_propagation_rule(inputs, levels, fingerprint),
        )
        trace = jax.make_jaxpr(functools.partial(function, _=fingerprint), return_shape=True)
        jaxpr, shapes = trace(inputs)
        arrays, tree = jax.tree.flatten(inputs)
        exported = _mapped(if_exported, levels)
        results = _unless_exported.bind(*arrays, jaxpr=jaxpr, tree=tree, if_exported=exported)
        outcome: Outcome = jax.tree.unflatten(jax.tree.structure(shapes), results)
        return outcome

    @run.def_vmap
    def one_more_level(count: int, is_mapped: list[Any], inputs: PassInputs) -> tuple[Outcome, Any]:
        outcome = placed(route, if_exported, (*is_mapped, *levels))(inputs)
        return outcome, jax.tree.map(lambda _: True, outcome)

    return run


def _mapped(run: Pass, levels: Levels) -> Pass:
    for is_mapped in reversed(levels):
        run = jax.vmap(run, (jax.tree.map(lambda has_axis: 0 if has_axis else None, is_mapped),))
    return run


def _partition(
    route: Route, levels: Levels, mesh: Any, arguments: tuple[PassInputs, Fingerprint], _: Any
) -> Any:
    """Tells the compiler how each array must lie, and what each device then runs."""
    _report_a_miss()
    inputs, fingerprint = arguments
    if not isinstance(sharding := inputs.operands.query.sharding, NamedSharding):
        raise ValueError(
            f"Attention on several devices needs a NamedSharding on its inputs, got {sharding}."
        )
    by_level = _axes_of_the_examples(inputs, levels)
    taken = jax.tree.leaves(by_level)
    example = _one_example(inputs, levels)
    queries = Layout.of(example.operands.query.sharding).without(taken)
    if route.problem.has_cache:
        layout = cache_layout.as_the_compiler_found_it(queries, example.operands)
    else:
        layout = with_whole_rows(Layout(mesh), queries, example.operands)
    in_specs, out_specs = per_device.specs(layout, example)
    on_device = functools.partial(per_device.run_in_layout, route, layout, out_specs)

    def on_each_device(inputs: PassInputs, _: Fingerprint) -> Outcome:
        with on_no_mesh():  # the compiler calls this under whatever mesh the user has set
            return _mapped(folded_into_batch(route, on_device), levels)(inputs)

    def with_examples(spec: jax.P, *is_mapped: bool) -> NamedSharding:
        return NamedSharding(mesh, jax.P(*itertools.compress(by_level, is_mapped), *spec))

    results = jax.tree.map(lambda spec: with_examples(spec, *[True] * len(levels)), out_specs)
    whole = tuple(NamedSharding(mesh, jax.P()) for _ in fingerprint)
    shardings = jax.tree.map(with_examples, in_specs, *levels), whole
    return mesh, on_each_device, results, shardings


def _one_example(inputs: PassInputs, levels: Levels) -> Any:
    """The arrays' shapes and any shardings, without the axes of the `vmap`s."""

    def without_them(array: Any, *is_mapped: bool) -> jax.ShapeDtypeStruct:
        count, sharding = sum(is_mapped), None
        if isinstance(array, jax.ShapeDtypeStruct):  # as the compiler describes it
            sharding = array.sharding.update(spec=jax.P(*array.sharding.spec[count:]))
        return jax.ShapeDtypeStruct(array.shape[count:], array.dtype, sharding=sharding)

    return jax.tree.map(without_them, inputs, *levels)


def _axes_of_the_examples(inputs: Any, levels: Levels) -> list[Any]:
    """For each `vmap`, the mesh axes that divide it in the keys, or else in the queries."""
    key_entries = list(inputs.operands.key.sharding.spec)
    query_entries = list(inputs.operands.query.sharding.spec)
    divide_the_keys = set(jax.tree.leaves(key_entries))
    found = []
    for is_mapped in levels:
        in_queries = query_entries.pop(0) if is_mapped.operands.query else None
        if is_mapped.operands.key:
            found.append(key_entries.pop(0))
        elif divide_the_keys.isdisjoint(jax.tree.leaves(in_queries)):
            found.append(in_queries)
        else:
            found.append(None)
    return found


def _propagation_rule(inputs: PassInputs, levels: Levels, fingerprint: Fingerprint) -> str:
    """Tells Shardy which axes belong together: those with the same letter and the same size."""
    example = _one_example(inputs, levels)
    same_heads = example.operands.query.shape[2] == example.operands.kv_heads
    by_level = [f"e{level}" for level in range(len(levels))]

    is_mixed = example.operands.cache.serving.is_mixed
    size_numbers: dict[Any, int] = {}  # a symbolic size, such as `2*b`, cannot be part of a name

    def factors(letters: str, shape: tuple[int, ...]) -> str:
        if is_mixed and "k" in letters:  # a divided mask must not divide such a cache's rows
            letters = letters.replace("b", "c")
        if same_heads:
            letters = letters.replace("k", "n")
        numbers = [size_numbers.setdefault(size, len(size_numbers)) for size in shape]
        return " ".join(f"{letter}{n}" for letter, n in zip(letters, numbers, strict=True))

    def with_examples(own: str, *is_mapped: bool) -> str:
        return " ".join([*itertools.compress(by_level, is_mapped), own])

    arguments, results = per_device.by_axes(example, factors)
    arguments = jax.tree.leaves(jax.tree.map(with_examples, arguments, *levels))
    arguments += ["" for _ in fingerprint]  # single numbers have no axes
    results = [" ".join([*by_level, own]) for own in jax.tree.leaves(results)]
    return f"{', '.join(arguments)} -> {', '.join(results)}"


def _fingerprint_of(route: Route, inputs: PassInputs, levels: Levels) -> Fingerprint:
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


def _report_a_miss() -> None:
    """Says why the cache will not have the program that is being partitioned, if it is on."""
    settings = jax.config.values
    is_on = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    if is_on and not settings.get(_IGNORES_ADDRESSES):
        log_once(
            logging.WARNING,
            "JAX's compilation cache will miss this program at every start, since only the "
            "compiler knows how its attention lies on several devices. State it: `blnh` on a "
            "layer, or `sharding=` on the function. If a step of decoding leaves a mesh axis out "
            "of that, or divides the rows of a paged call, use `shard_map`.",
        )


def _as_traced(*arrays: Any, jaxpr: Any, **_: Any) -> Any:
    return core.jaxpr_as_fun(jaxpr)(*arrays)


def _lowering(context: Any, *arrays: Any, jaxpr: Any, tree: Any, if_exported: Pass) -> Any:
    def exported(*arrays: Any) -> list[Any]:
        return jax.tree.leaves(if_exported(jax.tree.unflatten(tree, arrays)))

    module = context.module_context
    has_several_devices = getattr(module.axis_context, "num_devices", 1) > 1
    if module.lowering_parameters.for_export and has_several_devices:
        return mlir.lower_fun(exported)(context, *arrays)
    return mlir.lower_fun(_as_traced)(context, *arrays, jaxpr=jaxpr)


# A trace is the same whether or not it is exported, so only a lowering can tell.
_unless_exported = core.Primitive("attention_placed_by_the_compiler")
_unless_exported.multiple_results = True
_unless_exported.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)
# Lowering it traces it again, which takes apart any of JAX's higher operations that it holds.
_unless_exported.is_high = lambda *_, **__: False  # type: ignore[method-assign]
_unless_exported.def_impl(_as_traced)
mlir.register_lowering(_unless_exported, _lowering)
