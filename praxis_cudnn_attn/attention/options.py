"""The options that say how attention runs, as opposed to what it computes.

To add an option, add a field to `Options`. It becomes a keyword of `dot_product_attention` and of
`fuse_attention`, a field of every layer and an attribute of the mixin. A backend reads it from
`problem.options`.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from praxis_cudnn_attn.attention import backend_list

_DTYPES = ("bfloat16", "float16", "float32", "float64")


@dataclasses.dataclass(frozen=True)
class Options:
    """The options that `dot_product_attention` and every fused layer take.

    Attributes:
      backend: "auto" chooses a backend that gives the exact result. A backend's name runs that
        backend, or raises a ValueError with the reason and the remedy.
      attention_dtype: If set, queries, keys and values are cast to it for the kernel. With
        `jnp.bfloat16`, a float32 model can run on cuDNN, and loses precision in attention.
      max_segments: How many documents a packed call of cuDNN has room for in each row. The rows
        on a device pool their room, and an unused slot costs a little time. By default the number
        grows with the length of a row.
    """

    backend: str = "auto"
    attention_dtype: Any = None
    max_segments: int | None = None

    def __post_init__(self) -> None:
        successors = backend_list.REMOVED.get(str(self.backend))
        if successors:
            raise ValueError(
                f"The backend {self.backend!r} has been removed. Use backend='auto', which gives "
                f"the same results on {' or '.join(successors)}."
            )
        choices = ("auto", *backend_list.NAMES)
        if self.backend not in choices:
            raise ValueError(
                f"Unknown backend {self.backend!r}. Choose one of: {', '.join(choices)}."
            )

        dtype = self.attention_dtype
        if dtype is not None and jnp.dtype(dtype).name not in _DTYPES:
            raise ValueError(
                f"Expected attention_dtype to be None or one of {', '.join(_DTYPES)}, "
                f"got {jnp.dtype(dtype)}."
            )

        count = self.max_segments
        if count is not None and (isinstance(count, str) or count < 1 or count % 1 != 0):
            raise ValueError(
                f"Expected max_segments to be an integer of at least 1, or None, got {count!r}."
            )

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        """Builds the options from a function's `**options`, and raises if one is unknown."""
        names = [field.name for field in dataclasses.fields(cls)]
        unknown = keywords.keys() - names
        if unknown:
            raise TypeError(
                f"Unknown argument {min(unknown)!r}. The options are {', '.join(names)}, and "
                "`help(dot_product_attention)` lists the other arguments."
            )
        return cls(**keywords)


FIELDS = dataclasses.fields(Options)


def shown_in_signature[F: Callable[..., Any]](function: F) -> F:
    """Decorates a function, so that `help` lists each option in the place of its `**options`."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    options = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
        for field in FIELDS
        if field.name not in signature.parameters
    ]
    function.__signature__ = signature.replace(parameters=named + options)  # type: ignore[attr-defined]
    return function
