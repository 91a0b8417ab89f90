"""Attention in plain JAX. Nothing here imports Praxis, Flax or Pax.

A call passes through `api`, `plan`, `selection`, `vjp`, `parallel` and `route` to one of the
`backends`. docs/design.md follows it there, and explains the terms.
"""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """Loads `dot_product_attention` on first use, since older saved configs look for it here.

    Importing it at the top would make even `--help` load JAX.
    """
    if name != "dot_product_attention":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.api").dot_product_attention
