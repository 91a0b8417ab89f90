"""Calls a layer a second time, if a user's code cannot take what stands in for a T×S array."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from praxis_cudnn_attn.attention.log import not_linear


def or_with_arrays[T](
    layer: Any,
    usual: Callable[[Any], T],
    with_arrays: Callable[[Any], T],
    reason: str,
    on: type[Exception] = Exception,
    **changed_fields: Any,
) -> T:
    """`usual(layer)`, or if that raises, `with_arrays` of a copy that has the same variables."""
    before = jax.tree.map(lambda leaf: leaf, layer.variables)
    try:
        return usual(layer)
    except on as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:100]}"
    if not layer.is_initializing():
        _rewind(layer.variables, before)
    # Flax lets a scope claim each name only once.
    result = with_arrays(layer.clone(parent=layer.scope.rewound(), **changed_fields))
    not_linear(f"{reason} ({cause}). Results are exact. For linear memory, hand it on untouched.")
    return result


def _rewind(variables: Any, before: Mapping[str, Any]) -> None:
    """Undoes a failed call's changes, so that no auxiliary loss or running mean counts twice."""
    for name, value in list(variables.items()):
        if isinstance(value, Mapping):
            _rewind(value, before.get(name, {}))
        elif name not in before:
            del variables[name]
        elif isinstance(variables, dict):  # a frozen collection has not changed
            variables[name] = before[name]
