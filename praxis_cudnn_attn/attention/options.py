"""The options that say how attention runs, as opposed to what it computes.

A field of `Options` is all that a new option needs. It becomes a keyword of the function and of
`fuse_attention`, a field of every layer and an attribute of the mixin, and a backend reads it from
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
    """Options of the function, and of every fused layer.

    Attributes:
      backend: "auto" takes the first backend that gives the exact result. A backend's name runs
        that one, or raises a ValueError with the reason and the remedy.
      attention_dtype: If set, queries, keys and values are cast to it for the kernel. With
        `jnp.bfloat16`, a float32 model reaches cuDNN, and loses precision in attention.
      max_segments: A cuDNN call takes this many documents for each row, pooled over the batch.
        An empty slot costs a little time. By default it follows the length.
    """

    backend: str = "auto"
    attention_dtype: Any = None
    max_segments: int | None = None

    def __post_init__(self) -> None:
        if successors := backend_list.REMOVED.get(str(self.backend)):
            raise ValueError(
                f"The backend {self.backend!r} has been removed. Use backend='auto', which gives "
                f"the same results on {' or '.join(successors)}."
            )
        if self.backend not in (choices := ("auto", *backend_list.NAMES)):
            raise ValueError(
                f"Unknown backend {self.backend!r}. Choose one of: {', '.join(choices)}."
            )
        dtype, count = self.attention_dtype, self.max_segments
        if dtype is not None and jnp.dtype(dtype).name not in _DTYPES:
            raise ValueError(
                f"Expected attention_dtype to be None or one of {', '.join(_DTYPES)}, "
                f"got {jnp.dtype(dtype)}."
            )
        if count is not None and (isinstance(count, str) or count < 1 or count % 1 != 0):
            raise ValueError(
                f"Expected max_segments to be an integer of at least 1, or None, got {count!r}."
            )

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := keywords.keys() - names:
            raise TypeError(
                f"Unknown argument {min(unknown)!r}. The options are {', '.join(names)}, and "
                "`help(dot_product_attention)` lists the other arguments."
            )
        return cls(**keywords)


FIELDS = dataclasses.fields(Options)


def shown_in_signature[F: Callable[..., Any]](function: F) -> F:
    """Makes `help` list each option in the place of the function's `**options`."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    added = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
        for field in FIELDS
        if field.name not in signature.parameters
    ]
    function.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
    return function
