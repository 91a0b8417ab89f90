"""Guards our use of the names that other packages do not promise to keep.

Each is declared beside the code that needs it, and looked up only on use. So a name that has moved
turns off one feature, with a message that names it.
"""

import dataclasses
import importlib
from collections.abc import Iterable
from typing import Any

SUPPORTED_VERSIONS = "install the versions in docs/versions.md"

# What a library raises when it cannot be used here. Beside another JAX it may lack an attribute,
# and JAX's CUDA plugin raises `SystemError` when it finds no cuDNN.
LOAD_ERRORS = (ImportError, AttributeError, OSError, RuntimeError, SystemError)


@dataclasses.dataclass(frozen=True)
class Private:
    """An attribute of another package's module, which is not imported until it is asked for."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    def get(self) -> Any:
        """Returns the attribute, or raises an `ImportError` that says what to install."""
        try:
            return getattr(importlib.import_module(self.module), self.name)
        except (ImportError, AttributeError) as error:
            raise ImportError(
                f"{self} cannot be imported ({error}); {SUPPORTED_VERSIONS}."
            ) from error

    def exists(self) -> bool:
        """Returns whether `get` succeeds."""
        try:
            self.get()
        except ImportError:
            return False
        return True


def first_missing(names: Iterable[Private]) -> Private | None:
    """Returns the first name that cannot be imported, or None if all can."""
    return next((name for name in names if not name.exists()), None)
