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

# A derivative rule. It takes an equation's inputs, and tangents or cotangents.
type Rule = Callable[[Any, Any], Any]


@contextlib.contextmanager
def on_no_mesh() -> Iterator[None]:
    """Hides the mesh that is in force.

    Under a mesh, JAX would add operations that move a function's numbers between devices.
    """
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


def evaluate(
    equations: Sequence[Any],
    inputs: dict[Any, Any],
    results: Sequence[Any],
    apply_equation: Callable[..., list[Any]] | None = None,
) -> list[Any]:
    """Evaluates the equations of a jaxpr in order, and returns the values of `results`.

    Args:
      equations: The equations.
      inputs: The value of each variable that they start from.
      results: The variables, or literals, whose values are wanted.
      apply_equation: Evaluates one equation, in the place of `repeat_operation`.
    """
    apply_equation = apply_equation or repeat_operation
    values = dict(inputs)

    def read(variable: Any) -> Any:
        return literal_value(variable) if isinstance(variable, core.Literal) else values[variable]

    for equation in equations:
        outputs = apply_equation(equation, *map(read, equation.invars))
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, results))


def literal_value(literal: Any) -> Any:
    """Returns a literal's value in NumPy, since `literal.val` remembers the mesh of its trace."""
    return np.array(literal.val, literal.aval.dtype)


def repeat_operation(equation: Any, *inputs: Any) -> list[Any]:
    """Repeats one traced operation on new inputs, and returns a list of its outputs."""
    name = equation.primitive.name
    parameters = equation.params
    if name in ("pvary", "reshard"):  # these change only where a value lies
        return list(inputs)
    # Inside a `shard_map`, all inputs of an operation must vary along the same mesh axes.
    inputs = meshes.mark_varying(inputs, meshes.varying_axes(inputs))
    with source_info_util.user_context(equation.source_info.traceback):
        if name == "jit":
            return _run(parameters["jaxpr"], *inputs)
        if name == "cond":
            branches = [functools.partial(_run, branch) for branch in parameters["branches"]]
            return list(jax.lax.switch(inputs[0], branches, *inputs[1:]))
        if name == "custom_jvp_call":
            return _apply_custom_jvp(equation, inputs)
        if name == "custom_vjp_call":
            return _apply_custom_vjp(equation, inputs)
        no_shardings = {key: None for key in ("sharding", "out_sharding") if key in parameters}
        return _bind(equation, inputs, no_shardings)


def _bind(equation: Any, inputs: Sequence[Any], changes: dict[str, Any]) -> list[Any]:
    """Calls the equation's primitive, with these changes to its parameters."""
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params | changes))
    return list(outputs) if primitive.multiple_results else [outputs]


def _run(closed_jaxpr: Any, *inputs: Any) -> list[Any]:
    """Evaluates a whole jaxpr. Its outputs vary along every mesh axis along which an input does."""
    jaxpr = closed_jaxpr.jaxpr
    variables = *jaxpr.constvars, *jaxpr.invars
    values = dict(zip(variables, (*closed_jaxpr.consts, *inputs), strict=True))
    outputs = evaluate(jaxpr.eqns, values, jaxpr.outvars)
    return meshes.mark_varying(outputs, meshes.varying_axes(inputs))


def _apply_custom_jvp(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    """Repeats a call of a `custom_jvp` function, which keeps its derivative."""
    function = jax.custom_jvp(functools.partial(_run, equation.params["call_jaxpr"]))

    def push_forward(primals: Any, tangents: Any) -> Any:
        return jax.jvp(lambda *values: _bind(equation, values, {}), primals, tangents)

    function.defjvp(_rule_for_any_mesh(push_forward, equation, equation.invars))
    return list(function(*inputs))


def _apply_custom_vjp(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    """Repeats a call of a `custom_vjp` function, which keeps its derivative."""
    function = jax.custom_vjp(functools.partial(_run, equation.params["call_jaxpr"]))

    def pull_back(primals: Any, cotangents: Any) -> Any:
        _, original_pull_back = jax.vjp(lambda *values: _bind(equation, values, {}), *primals)
        return original_pull_back(list(cotangents))

    function.defvjp(
        lambda *primals: (function(*primals), primals),
        _rule_for_any_mesh(pull_back, equation, equation.outvars),
    )
    return list(function(*inputs))


def _rule_for_any_mesh(rule: Rule, equation: Any, perturbed: Sequence[Any]) -> Rule:
    """Returns a rule that traces `rule` once, on the equation's own mesh, and repeats it anywhere.

    `rule` takes the equation's inputs, and a tangent or cotangent for each of `perturbed`.
    """

    @functools.cache  # the first use is inside the function's `shard_map`, and others may not be
    def trace_on_its_own_mesh() -> tuple[Any, Any]:
        primal_types = tuple(variable.aval for variable in equation.invars)
        tangent_types = tuple(variable.aval.to_tangent_aval() for variable in perturbed)
        with jax.sharding.use_abstract_mesh(equation.outvars[0].aval.sharding.mesh):
            return jax.make_jaxpr(rule, return_shape=True)(primal_types, tangent_types)

    def anywhere(primals: Any, tangents: Any) -> Any:
        traced, shapes = trace_on_its_own_mesh()
        return jax.tree.unflatten(jax.tree.structure(shapes), _run(traced, *primals, *tangents))

    return anywhere


def merge_chained_lookups(equations: Sequence[Any], copies: Callable[[Any], int]) -> list[Any]:
    """Rewrites `table[group[q]][kv]` as `table[group[q], kv]`.

    The row depends on the query alone, so it would become a term: a whole row for each query. Two
    lookups stay apart only if that term is no larger than the table's would be.

    Args:
      equations: The equations of a jaxpr. Those that become unused are not removed.
      copies: Returns how many copies of a variable a term would hold.
    """
    producers: dict[int, Any] = {}  # by a variable's id, the equation that computes it
    rewritten = []
    for original in equations:
        replacements = _as_one_lookup(original, producers, copies) or [original]
        for equation in replacements:
            rewritten.append(equation)
            for variable in equation.outvars:
                producers[id(variable)] = equation
    return rewritten


def _as_one_lookup(
    second: Any, producers: dict[int, Any], copies: Callable[[Any], int]
) -> list[Any] | None:
    """Returns the equations that replace the second of two chained lookups, or None if it stays.

    JAX writes an index as a slice of length 1 and then a squeeze. So the pattern is a slice, a
    squeeze, and a second slice.
    """
    if second.primitive.name != "dynamic_slice":
        return None
    squeeze = producers.get(id(second.invars[0]))
    if squeeze is None or squeeze.primitive.name != "squeeze":
        return None
    first = producers.get(id(squeeze.invars[0]))
    if first is None or first.primitive.name != "dynamic_slice":
        return None

    table, *starts = first.invars
    row, *row_starts = second.invars
    sizes = list(first.params["slice_sizes"])
    row_axes = [axis for axis in range(len(sizes)) if axis not in squeeze.params["dimensions"]]
    if copies(row) * row.aval.size <= copies(table) * table.aval.size:
        return None  # the rows make no larger a term than the table
    if any(sizes[axis] != table.aval.shape[axis] for axis in row_axes):
        return None  # the first slice is not a whole row
    if starts[0].aval.dtype != row_starts[0].aval.dtype:
        return None  # the indices of one slice must have one dtype

    for axis, start, size in zip(row_axes, row_starts, second.params["slice_sizes"], strict=True):
        starts[axis] = start
        sizes[axis] = size
    entry = core.Var(first.outvars[0].aval.update(shape=tuple(sizes)))
    parameters = {"slice_sizes": tuple(sizes)}
    return [
        second.replace(invars=[table, *starts], outvars=[entry], params=parameters),
        squeeze.replace(invars=[entry], outvars=second.outvars),
    ]
