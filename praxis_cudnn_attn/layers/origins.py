"""Remembers the structure from which each of our T×S arrays was built.

A user's code gets Praxis's real masks and biases. If the very same array comes back to a fused
layer, the layer uses its structure, nothing reads the array, and `jit` never builds it. JAX's
arrays cannot be changed in place, so any edit makes another array, which has no structure here.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

from jax import Array

from praxis_cudnn_attn.compat import changes
from praxis_cudnn_attn.compat.private import Private

# By the array's id. Each entry holds its array, so that the id cannot be reused.
_known: contextvars.ContextVar[dict[int, tuple[Array, Any]] | None] = contextvars.ContextVar(
    "origins", default=None
)
_CHECKPOINT = Private("flax.core.lift", "checkpoint").get()


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Opens a scope in which arrays can be recorded, and those of outer scopes are still known.

    What is recorded inside is forgotten at the end, so that no tracer outlives its trace.
    """
    token = _known.set(dict(_known.get() or {}))
    try:
        yield
    finally:
        _known.reset(token)


def record(array: Array, structure: Any) -> Array:
    """Remembers the structure of an array, if a `scope` is open, and returns the array."""
    known = _known.get()
    if known is not None:
        known[id(array)] = array, structure
    return array


def structure_of(value: Any) -> Any:
    """Returns the structure that was recorded for this very object, or None."""
    known = _known.get()
    if known is None or id(value) not in known:
        return None
    _, structure = known[id(value)]
    return structure


@contextlib.contextmanager
def kept_across_remat() -> Iterator[None]:
    """Patches Flax's remat, inside this context, so that recorded arrays keep their identity."""
    with changes.temporarily("flax.core.lift.checkpoint", _closing_over_known_arrays(_CHECKPOINT)):
        yield


def _closing_over_known_arrays(checkpoint: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps Flax's `lift.checkpoint`, so that its function closes over the recorded arguments.

    Remat makes a new tracer for each argument, but not for what its function closes over. So each
    recorded argument is replaced by None on the way in, and is put back inside.
    """

    @functools.wraps(checkpoint)
    def transform(function: Callable[..., Any], *settings: Any, **options: Any) -> Any:
        @functools.wraps(function)
        def call(flax_scope: Any, *args: Any, **kwargs: Any) -> Any:
            arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
            known = {
                position_or_name: value
                for position_or_name, value in arguments.items()
                if structure_of(value) is not None
            }

            @functools.wraps(function)
            def body(flax_scope: Any, *args: Any, **kwargs: Any) -> Any:
                return _call_substituting(known, function, flax_scope, args, kwargs)

            rematerialised = checkpoint(body, *settings, **options)
            blanks = dict.fromkeys(known, None)
            return _call_substituting(blanks, rematerialised, flax_scope, args, kwargs)

        return call

    return transform


def _call_substituting(
    substitutes: dict[Any, Any], function: Any, flax_scope: Any, args: Any, kwargs: Any
) -> Any:
    """Calls `function`, with `substitutes` in the place of some arguments, by position or name."""
    args = [substitutes.get(position, value) for position, value in enumerate(args)]
    kwargs = {name: substitutes.get(name, value) for name, value in kwargs.items()}
    return function(flax_scope, *args, **kwargs)
