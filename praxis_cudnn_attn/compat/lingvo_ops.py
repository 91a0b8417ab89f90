"""Lingvo's compiled ops need glibc 2.38, and importing any stock experiment loads them."""

import functools
import importlib.util
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from praxis_cudnn_attn.compat import changes

# Lingvo tries this module first, and loads its library only if there is none.
_STATIC_OPS = "lingvo.core.ops.gen_x_ops"


class _DeferredOps(types.ModuleType):
    """Loads the library when an op is called. Pax's language models call none."""

    def __init__(self, library: Path) -> None:
        super().__init__(_STATIC_OPS)
        self._library = library

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)

        def op(*args: Any, **kwargs: Any) -> Any:
            return getattr(_load(self._library), name)(*args, **kwargs)

        return op


@functools.cache
def _load(library: Path) -> Any:
    tensorflow = importlib.import_module("tensorflow")
    try:
        return tensorflow.load_op_library(str(library))
    except tensorflow.errors.NotFoundError as error:
        raise RuntimeError(
            f"This input pipeline needs Lingvo's compiled ops, which do not load here ({error}). "
            "Use a system with glibc 2.38 or newer, or another pipeline."
        ) from error


def defer() -> None:
    spec = importlib.util.find_spec("lingvo")
    assert spec is not None and spec.submodule_search_locations
    folder = Path(spec.submodule_search_locations[0], "core", "ops")
    if "lingvo.core.ops" not in sys.modules and not (folder / "gen_x_ops.py").exists():
        sys.modules[_STATIC_OPS] = _DeferredOps(folder / "x_ops.so")
        changes.record(_STATIC_OPS)
