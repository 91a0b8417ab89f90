"""Identifies the installed code, for the keys of caches that outlive a process."""

import contextlib
import functools
import hashlib
import importlib.metadata
from pathlib import Path

_LIBRARIES = ("jax", "jaxlib", "triton", "jax-triton", "nvidia-cudnn-frontend", "libtpu")


@functools.cache
def library_versions() -> tuple[str, ...]:
    """The name and version of each installed library that a kernel is made with."""
    found = []
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    return tuple(found)


@functools.cache
def source_digest() -> str:
    """A hash of the attention's source, which can change while the version number does not."""
    folder = Path(__file__).parents[1]
    files = sorted([*folder.rglob("*.py"), *folder.rglob("*.cc")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
