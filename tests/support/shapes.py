"""Checks the package's jaxtyping annotations while the tests run, so that they cannot go stale.

jaxtyping's import hook gives each function to `checked`. A general type checker would not do: it
would not look inside the named tuples that hold most of the arrays, and it would refuse the NumPy
arrays and sharding specs that stand in those fields at times. `JAXTYPING_DISABLE=1` turns it off.
"""

import functools
import inspect
import types
import typing
from pathlib import Path

import jax
import jaxtyping
import numpy as np

_ROOT = Path(__file__).parents[2]
_FOLDERS = ("attention", "simulation")
_EXEMPT_MODULES = {
    "praxis_cudnn_attn.attention.backends.blockwise",  # its sums put heads before positions
    # In these, each array has more leading axes.
    "praxis_cudnn_attn.attention.parallel.vmap",
    "praxis_cudnn_attn.attention.parallel.by_compiler",
}
# These hold a caller's arguments as they came. The package checks them, with errors of its own.
_UNCHECKED_INPUT = {"dot_product_attention", "Mask", "DistanceBias", "Inputs", "Cache"}


def install():
    """Turns the checks on, and must run before the package's modules are imported."""
    files = (
        path for name in _FOLDERS for path in (_ROOT / "praxis_cudnn_attn" / name).rglob("*.py")
    )
    modules = {
        ".".join(path.relative_to(_ROOT).with_suffix("").parts)
        for path in files
        if _has_shapes_to_check(path.read_text())
    }
    jaxtyping.install_import_hook(sorted(modules - _EXEMPT_MODULES), f"{__name__}.checked")


def _has_shapes_to_check(source):
    """Whether a module annotates shapes, or handles the records of `types.py`, which do.

    To wrap the others too would slow the emulators by a quarter, and check nothing.
    """
    if "@triton.jit" in source:  # Triton's source must stay as it is
        return False
    return "jaxtyping" in source or "attention.types" in source


def checked(function):
    """Returns a function that checks the arguments and the result against their annotations.

    jaxtyping passes a `function` with an empty body, and the signature of the one being called.
    """
    signature = inspect.signature(function)
    if function.__qualname__.partition(".__init__")[0] in _UNCHECKED_INPUT:
        return function

    def check(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            _check(name, value, signature.parameters[name].annotation)
        _check("the result", function(*args, **kwargs), signature.return_annotation)

    return check


def _check(name, value, hint):
    if not isinstance(value, (tuple, jax.Array, np.ndarray)):
        return
    while isinstance(hint, typing.TypeAliasType):
        hint = hint.__value__
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        _check_record(value)
    elif isinstance(hint, types.UnionType) or typing.get_origin(hint) is typing.Union:
        for option in typing.get_args(hint):
            _check(name, value, option)
    elif isinstance(value, tuple) and typing.get_origin(hint) is tuple:
        for part, part_hint in zip(value, typing.get_args(hint), strict=False):
            _check(name, part, part_hint)
    elif isinstance(value, (jax.Array, np.ndarray)) and hasattr(hint, "dim_str"):
        assert isinstance(value, _for_any_array(hint)), (
            f"{name} is {value.dtype}{list(value.shape)}, and is annotated as {hint.__name__}"
        )


def _check_record(record):
    """Checks that a named tuple's fields agree on each axis's size. Two tuples need not agree."""
    kind = type(record)
    if kind.__name__ not in _UNCHECKED_INPUT:
        with jaxtyping.jaxtyped("context"):
            for field, hint in _annotations(kind).items():
                _check(f"{kind.__name__}.{field}", getattr(record, field), hint)


_annotations = functools.cache(inspect.get_annotations)


@functools.cache
def _for_any_array(hint):
    return hint.dtype[typing.Any, hint.dim_str]
