"""Calls `make_pax_importable()` when Praxis, Paxml or Lingvo is first imported.

`setup.py` writes this source into `praxis_cudnn_attn.pth`, which Python runs at every start. So it
imports nothing at the top but `sys`, and the rest of the package never imports it.
"""

import sys

TYPE_CHECKING = False  # as in `typing`, which would be slow to import
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

PACKAGES = ("praxis", "paxml", "lingvo")

# Praxis 1.4.0 cannot run without these names, which JAX has dropped. Its git head uses neither.
DROPPED_NAMES = ("jax.tree_map(", "from jax.lib import xla_client")


class PaxFinder:
    """Finds those packages as the later finders do, and gives them a loader that mends them."""

    has_run = False

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if self.has_run or name not in PACKAGES:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = MendingLoader(self, spec.loader)  # type: ignore[assignment]
                return spec
        return None


class MendingLoader:
    """Imports a package in the usual way, and then mends Praxis if it needs that.

    The finder cannot do this itself, since a program may look for a package and not import it.
    """

    def __init__(self, finder: PaxFinder, usual_loader: "Any") -> None:
        self._finder = finder
        self._usual_loader = usual_loader

    def __getattr__(self, name: str) -> "Any":
        # A copy starts with no fields, and `self._usual_loader` would then recurse for ever.
        return getattr(vars(self).get("_usual_loader"), name)

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, placeholder: "ModuleType") -> None:
        # Python's import returns whatever is in `sys.modules` afterwards. So the package is
        # imported again in the usual way, and keeps no trace of this loader.
        self._finder.has_run = True
        sys.modules.pop(placeholder.__name__, None)
        try:
            __import__(placeholder.__name__)
            if praxis_needs_mending():
                import praxis_cudnn_attn

                praxis_cudnn_attn.make_pax_importable()
        except BaseException:
            self._finder.has_run = False  # so that the next import raises the same error
            raise


def praxis_needs_mending() -> bool:
    """Returns whether the source of the installed Praxis uses any of `DROPPED_NAMES`."""
    import importlib.util
    from pathlib import Path

    spec = importlib.util.find_spec("praxis")
    if spec is None:
        return False
    for folder in spec.submodule_search_locations or ():
        for file in Path(folder).glob("*.py"):
            source = file.read_bytes()
            if any(name.encode() in source for name in DROPPED_NAMES):
                return True
    return False


def install() -> None:
    """Puts a `PaxFinder` before Python's own finders, unless one is there already."""
    # In a virtual environment, Python runs a `.pth` file twice.
    if not any(type(finder).__module__ == __name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, PaxFinder())
