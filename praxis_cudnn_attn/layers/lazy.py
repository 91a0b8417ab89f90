"""Stands in for one of Praxis's T×S arrays, and builds it only if some code reads it.

A fused layer takes the structure out of the stand-in. So a user's class that only hands it on keeps
memory linear, and one that computes with it gets Praxis's own array.
"""

import abc
import functools
import inspect
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from praxis import base_layer

from praxis_cudnn_attn.attention.log import not_linear

_OPERATORS = (
    "abs add and eq floordiv ge getitem gt invert iter le lt matmul mod mul ne neg or pos pow radd "
    "rand rfloordiv rmatmul rmod rmul ror rpow rsub rtruediv sub truediv"
)


class LazyArray(abc.ABC):
    what: str  # for the log
    dtype: Any
    __array_priority__ = 1000  # so that `numpy_array + self` comes here
    __hash__ = object.__hash__

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def build(self) -> Array:
        """Praxis's array."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def __len__(self) -> int:
        return self.shape[0]

    def __jax_array__(self) -> Array:
        not_linear(
            f"{_reader()} reads {self.what}, so it is built as a T×S array. Results are exact. "
            "For linear memory, hand it on untouched."
        )
        return self.build()

    def __getattr__(self, name: str) -> Any:
        """An array's methods."""
        if name not in {*_ARRAY_METHODS, "at", "T", "mT"}:
            raise AttributeError(name)
        return getattr(self.__jax_array__(), name)


_ARRAY_METHODS = frozenset(
    name for name, member in vars(np.ndarray).items() if callable(member) and name[0] != "_"
)


def _on_the_array(name: str, lazy: LazyArray, *others: Any) -> Any:
    return getattr(lazy.__jax_array__(), name)(*map(_read, others))


def _read(value: Any) -> Any:
    return jnp.asarray(value) if isinstance(value, LazyArray) else value


for _name in _OPERATORS.split():
    _method = functools.partial(_on_the_array, f"__{_name}__")
    setattr(LazyArray, f"__{_name}__", lambda *args, method=_method: method(*args))


def _reader() -> str:
    """The innermost method of a Praxis layer that is running."""
    frame = inspect.currentframe()
    while frame:
        layer, module = frame.f_locals.get("self"), frame.f_globals.get("__name__", "")
        if isinstance(layer, base_layer.BaseLayer) and not module.startswith(("flax.", "jax.")):
            return f"{type(layer).__name__}.{frame.f_code.co_name}"
        frame = frame.f_back
    return "code outside any layer"


def built(value: Any) -> Any:
    """For Praxis's own attention, which is known to read it."""
    return value.build() if isinstance(value, LazyArray) else value
