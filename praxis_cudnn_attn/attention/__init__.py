"""Attention in plain JAX. Nothing here imports Praxis, Flax or Pax.

A call passes through `api`, `plan`, `selection`, `vjp`, `parallel` and `route` to one of the
`backends`. docs/design.md follows it there, and explains the terms.
"""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    # Older saved configs name the function here. It loads late, so that `--help` needs no JAX.
    if name != "dot_product_attention":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.api").dot_product_attention
