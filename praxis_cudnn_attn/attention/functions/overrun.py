"""Finds a lookup past the end of an array in a mask or score function. JAX would clamp it."""

import concurrent.futures
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from praxis_cudnn_attn.attention.functions import retrace


class Overrun(NamedTuple):
    """A lookup past the end of an array: the array's shape, the axis, and the index."""

    shape: tuple[int, ...]
    axis: int
    read_at: int


def find_first(
    function: Callable[..., Any], arguments: Sequence[np.generic | jax.ShapeDtypeStruct]
) -> Overrun | None:
    """Returns the first lookup that `function` makes past the end of an array, or None.

    Only an index that can be computed from the known arguments is checked.

    Args:
      function: A mask or score function.
      arguments: For each of its arguments, a NumPy number if it is known, and otherwise its type.
    """
    with jax.disable_jit():  # so that `jax.numpy` traces to plain operations, with no inner `jit`
        jaxpr: Any = jax.make_jaxpr(lambda *values: function(*values))(*arguments).jaxpr
    pairs = zip(jaxpr.invars, arguments, strict=True)
    known = {variable: value for variable, value in pairs if isinstance(value, np.generic)}

    # The numbers must be computed now, and a new thread is outside the caller's trace and mesh.
    search = jax.enable_x64(jax.config.jax_enable_x64)(_search)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        overrun: Overrun | None = thread.submit(search, jaxpr, known).result()
    return overrun


def _search(jaxpr: Any, known: dict[Any, Any]) -> Overrun | None:
    """Evaluates each equation whose inputs are known, until it meets an index that is too large."""
    for equation in jaxpr.eqns:
        inputs = [  # None stands for one that is not known
            retrace.literal_value(variable)
            if isinstance(variable, core.Literal)
            else known.get(variable)
            for variable in equation.invars
        ]
        for axis, index in _known_indices(equation, inputs):
            shape = equation.invars[0].aval.shape
            if index >= shape[axis]:
                return Overrun(shape, axis, index)
        if not equation.effects and all(value is not None for value in inputs):
            outputs = retrace.repeat_operation(equation, *inputs)
            known.update(zip(equation.outvars, outputs, strict=True))
    return None


def _known_indices(equation: Any, inputs: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """Yields each axis of a lookup whose index is known, with the largest index along it.

    It yields nothing for an equation that is no lookup.
    """
    if equation.primitive.name == "dynamic_slice":
        for axis, start in enumerate(inputs[1:]):
            if start is not None:
                yield axis, int(start)
    if equation.primitive.name == "gather" and inputs[1] is not None:
        axes = equation.params["dimension_numbers"].start_index_map
        for column, axis in enumerate(axes):
            indices = np.asarray(inputs[1])[..., column]
            yield axis, int(indices.max(initial=0))
