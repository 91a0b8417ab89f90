"""Repeats a mask or score function's traced operations, on another mesh or on none.

A trace remembers its mesh and its `shard_map`, and so do the functions that its operations hold,
such as a `cond`'s branches. JAX's own evaluation fails elsewhere, so these are traced anew.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from praxis_cudnn_attn.attention.common import meshes

type Rule = Callable[[Any, Any], Any]


@contextlib.contextmanager
def on_no_mesh() -> Iterator[None]:
    """Under a mesh, JAX would add operations that move a function's numbers between devices."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


def evaluated(
    equations: Sequence[Any],
    given: dict[Any, Any],
    results: Sequence[Any],
    step: Callable[..., list[Any]] | None = None,
) -> list[Any]:
    """`step` takes the place of `apply`."""
    values = dict(given)

    def read(value: Any) -> Any:
        return number(value) if isinstance(value, core.Literal) else values[value]

    for equation in equations:
        outputs = (step or apply)(equation, *map(read, equation.invars))
        values |= zip(equation.outvars, outputs, strict=True)
    return list(map(read, results))


def number(literal: Any) -> Any:
    """Its own value remembers the mesh that it was traced on."""
    return np.array(literal.val, literal.aval.dtype)


def apply(equation: Any, *inputs: Any) -> list[Any]:
    """Repeats one operation."""
    name, parameters = equation.primitive.name, equation.params
    if name in ("pvary", "reshard"):  # these change only where a value lies
        return list(inputs)
    inputs = meshes.vary(inputs, meshes.varying_axes(inputs))
    with source_info_util.user_context(equation.source_info.traceback):
        if name == "jit":
            return _run(parameters["jaxpr"], *inputs)
        if name == "cond":
            branches = [functools.partial(_run, one) for one in parameters["branches"]]
            return list(jax.lax.switch(inputs[0], branches, *inputs[1:]))
        if name == "custom_jvp_call":
            return _with_custom_jvp(equation, inputs)
        if name == "custom_vjp_call":
            return _with_custom_vjp(equation, inputs)
        no_mesh = dict.fromkeys(parameters.keys() & {"sharding", "out_sharding"})
        return _bind(equation, inputs, no_mesh)


def _bind(equation: Any, inputs: Sequence[Any], changes: dict[str, Any]) -> list[Any]:
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params | changes))
    return list(outputs) if primitive.multiple_results else [outputs]


def _run(traced: Any, *inputs: Any) -> list[Any]:
    jaxpr = traced.jaxpr
    variables = *jaxpr.constvars, *jaxpr.invars
    given = dict(zip(variables, (*traced.consts, *inputs), strict=True))
    outputs = evaluated(jaxpr.eqns, given, jaxpr.outvars)
    return meshes.vary(outputs, meshes.varying_axes(inputs))


def _with_custom_jvp(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    function = jax.custom_jvp(functools.partial(_run, equation.params["call_jaxpr"]))

    def push_forward(primals: Any, tangents: Any) -> Any:
        return jax.jvp(lambda *given: _bind(equation, given, {}), primals, tangents)

    function.defjvp(_derivative(push_forward, equation, equation.invars))
    return list(function(*inputs))


def _with_custom_vjp(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    function = jax.custom_vjp(functools.partial(_run, equation.params["call_jaxpr"]))

    def pull_back(primals: Any, cotangents: Any) -> Any:
        return jax.vjp(lambda *given: _bind(equation, given, {}), *primals)[1](list(cotangents))

    function.defvjp(
        lambda *primals: (function(*primals), primals),
        _derivative(pull_back, equation, equation.outvars),
    )
    return list(function(*inputs))


def _derivative(rule: Rule, equation: Any, changed: Sequence[Any]) -> Rule:
    """`rule` takes the equation's inputs, and a tangent or cotangent for each of `changed`."""

    @functools.cache  # the first use is inside the function's `shard_map`, and others may not be
    def on_its_own_mesh() -> tuple[Any, Any]:
        types = tuple(one.aval for one in equation.invars)
        change_types = tuple(one.aval.to_tangent_aval() for one in changed)
        with jax.sharding.use_abstract_mesh(equation.outvars[0].aval.sharding.mesh):
            return jax.make_jaxpr(rule, return_shape=True)(types, change_types)

    def anywhere(primals: Any, changes: Any) -> Any:
        traced, shapes = on_its_own_mesh()
        return jax.tree.unflatten(jax.tree.structure(shapes), _run(traced, *primals, *changes))

    return anywhere


def looked_up_at_once(equations: Sequence[Any], copies: Callable[[Any], int]) -> list[Any]:
    """Rewrites `table[group[q]][kv]` as `table[group[q], kv]`.

    The row depends on the query alone, so it would become a term: a whole row for each query.

    `copies` says how many of a value a term would hold. A row stays if that is no larger.
    """
    made_by: dict[int, Any] = {}
    found = []
    for equation in equations:
        for one in _joined(equation, made_by, copies) or [equation]:
            found.append(one)
            made_by |= dict.fromkeys(map(id, one.outvars), one)
    return found


def _joined(second: Any, made_by: dict[int, Any], copies: Callable[[Any], int]) -> list[Any]:
    """JAX writes an index as a slice of length 1, and a squeeze. Empty unless two follow so."""
    if second.primitive.name != "dynamic_slice":
        return []
    squeeze = made_by.get(id(second.invars[0]))
    if squeeze is None or squeeze.primitive.name != "squeeze":
        return []
    first = made_by.get(id(squeeze.invars[0]))
    if first is None or first.primitive.name != "dynamic_slice":
        return []
    (table, *starts), (row, *later_starts) = first.invars, second.invars
    sizes = list(first.params["slice_sizes"])
    kept = [axis for axis in range(len(sizes)) if axis not in squeeze.params["dimensions"]]
    if (
        copies(row) * row.aval.size <= copies(table) * table.aval.size
        or any(sizes[axis] != table.aval.shape[axis] for axis in kept)
        or starts[0].aval.dtype != later_starts[0].aval.dtype
    ):
        return []
    for axis, start, size in zip(kept, later_starts, second.params["slice_sizes"], strict=True):
        starts[axis], sizes[axis] = start, size
    entry = core.Var(first.outvars[0].aval.update(shape=tuple(sizes)))
    parameters = {"slice_sizes": tuple(sizes)}
    return [
        second.replace(invars=[table, *starts], outvars=[entry], params=parameters),
        squeeze.replace(invars=[entry], outvars=second.outvars),
    ]
