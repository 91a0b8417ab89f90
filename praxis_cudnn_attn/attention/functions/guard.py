"""Keeps what a score function does on hidden logits out of every gradient that XLA computes.

A hidden logit's gradient is 0, but 0 times the derivative of `log(0)` is NaN. So each float enters
the function through a guard, which lets a gradient back only if the logit is seen.

A narrower float is also widened to float32 before the guard, and cast back after it. Otherwise its
gradient would be summed over the logits in the narrow dtype.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.attention.functions import retrace

_LOOKUPS = "gather", "dynamic_slice"
# A gradient of 0 stays 0 through these primitives, whatever their inputs were.
_SAFE = frozenset(
    {*_LOOKUPS, "add", "sub", "neg", "select_n", "convert_element_type", "stop_gradient"}
    | {"squeeze", "reshape", "slice", "broadcast_in_dim", "pvary", "reshard"}
)


def is_needed(equations: Sequence[Any]) -> bool:
    """Whether these equations end in a float, and could turn its gradient of 0 into NaN."""

    def is_unsafe(equation: Any) -> bool:
        return equation.primitive.name not in _SAFE and _any_is_float(equation.invars)

    return any(map(is_unsafe, equations)) and _any_is_float(equations[-1].outvars)


def widen(array: Array) -> Array:
    """Casts a float of fewer than 32 bits to float32, and returns any other array as it is."""
    return array.astype(jnp.float32) if _is_float(array) and array.dtype.itemsize < 4 else array


def evaluate(
    equations: Sequence[Any], values: dict[Any, Any], result: Any, seen: Array | None
) -> Array:
    """Evaluates equations for one logit, or one entry of a term, with a guard on each float.

    Args:
      equations: The equations of a jaxpr.
      values: The value of each variable that they start from. A float may have been through
        `widen`, and gets its variable's dtype back after the guard.
      result: The variable whose value is returned.
      seen: A single boolean. If it is False, no gradient flows back. None lets every one through.
    """

    def guard(value: Any, variable: Any) -> Any:
        if not _is_float(variable.aval):
            return value
        if seen is not None:
            value = jnp.where(seen, value, jax.lax.stop_gradient(value))
        return value.astype(variable.aval.dtype)

    # A table is a float array with axes. Guarding all of it would copy it for each logit, so the
    # guard goes round each equation that reads it.
    table_ids = {
        id(variable) for variable in values if variable.aval.shape and _is_float(variable.aval)
    }

    def apply_with_guards(equation: Any, *inputs: Any) -> list[Any]:
        tables = [variable for variable in equation.invars if id(variable) in table_ids]
        if not tables:
            return retrace.repeat_operation(equation, *inputs)
        if equation.primitive.name in _LOOKUPS:
            outputs = retrace.repeat_operation(equation, *inputs)
            return list(map(guard, outputs, equation.outvars))

        # An equation that shrinks a table, as a product with a matrix does, gets no guard on the
        # table. The table's gradient has the other inputs as factors, so those are made finite.
        shrinks_table = _largest_size(tables) > _largest_size(equation.outvars)
        safe_inputs = []
        for value, variable in zip(inputs, equation.invars, strict=True):
            if id(variable) in table_ids:
                value = (
                    value.astype(variable.aval.dtype) if shrinks_table else guard(value, variable)
                )
            elif shrinks_table:
                value = _one_if_hidden(value, seen)
            safe_inputs.append(value)
        outputs = retrace.repeat_operation(equation, *safe_inputs)
        return list(map(guard, outputs, equation.outvars))

    guarded_scalars_and_tables = {
        variable: value if variable.aval.shape else guard(value, variable)
        for variable, value in values.items()
    }
    (output,) = retrace.evaluate(equations, guarded_scalars_and_tables, [result], apply_with_guards)
    return jnp.asarray(output)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def compute_without_mask(compute: Callable[..., Array], closed_over: tuple[Array, ...]) -> Array:
    """Computes a term, and guards its gradient without knowing which logits are seen.

    `compute(closed_over, seen)` returns the term. In the backward pass, an entry counts as seen if
    its gradient is not 0.
    """
    return compute(closed_over, None)


def _forward(compute: Callable[..., Array], closed_over: Any) -> tuple[Array, Any]:
    return compute(closed_over, None), closed_over


def _backward(compute: Callable[..., Array], closed_over: Any, gradient: Array) -> Any:
    table_axes = range(4, gradient.ndim)
    seen = jnp.any(gradient != 0, axis=table_axes)
    _, pull_back = jax.vjp(lambda arrays: compute(arrays, seen), closed_over)
    return pull_back(gradient)


compute_without_mask.defvjp(_forward, _backward)


def _one_if_hidden(value: Any, seen: Array | None) -> Any:
    """Replaces a float by 1 if its logit is hidden."""
    return jnp.where(seen, value, 1) if seen is not None and _is_float(value) else value


def _largest_size(variables: Sequence[Any]) -> Any:
    return max(variable.aval.size for variable in variables)


def _any_is_float(variables: Sequence[Any]) -> bool:
    return any(_is_float(variable.aval) for variable in variables)


def _is_float(array_or_type: Any) -> bool:
    return bool(jnp.issubdtype(array_or_type.dtype, jnp.floating))
