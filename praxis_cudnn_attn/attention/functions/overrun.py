"""Finds a lookup past the end of an array in a mask or score function. JAX would clamp it."""

import concurrent.futures
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from praxis_cudnn_attn.attention.functions import retrace


class Overrun(NamedTuple):
    shape: tuple[int, ...]
    axis: int
    read_at: int


def first(
    function: Callable[..., Any], arguments: Sequence[np.generic | jax.ShapeDtypeStruct]
) -> Overrun | None:
    """Follows `function` as far as its known arguments allow, and checks each index on the way.

    An argument is a number if it is known, and otherwise its type.
    """
    with jax.disable_jit():  # so that `jax.numpy` leaves plain operations
        jaxpr: Any = jax.make_jaxpr(lambda *given: function(*given))(*arguments).jaxpr
    pairs = zip(jaxpr.invars, arguments, strict=True)
    known = {variable: value for variable, value in pairs if isinstance(value, np.generic)}
    # The numbers must be computed now, and a new thread is outside the caller's trace and mesh.
    follow = jax.enable_x64(jax.config.jax_enable_x64)(_follow)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        found: Overrun | None = thread.submit(follow, jaxpr, known).result()
    return found


def _follow(jaxpr: Any, known: dict[Any, Any]) -> Overrun | None:
    for equation in jaxpr.eqns:
        inputs = [
            retrace.number(one) if isinstance(one, core.Literal) else known.get(one)
            for one in equation.invars
        ]
        for axis, index in _known_indices(equation, inputs):
            shape = equation.invars[0].aval.shape
            if index >= shape[axis]:
                return Overrun(shape, axis, index)
        if not equation.effects and all(one is not None for one in inputs):
            outputs = retrace.apply(equation, *inputs)
            known |= zip(equation.outvars, outputs, strict=True)
    return None


def _known_indices(equation: Any, inputs: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """If the equation is a lookup, each axis whose index is known, and its largest index."""
    if equation.primitive.name == "dynamic_slice":
        for axis, start in enumerate(inputs[1:]):
            if start is not None:
                yield axis, int(start)
    if equation.primitive.name == "gather" and inputs[1] is not None:
        axes = equation.params["dimension_numbers"].start_index_map
        for column, axis in enumerate(axes):
            yield axis, int(np.asarray(inputs[1])[..., column].max(initial=0))
