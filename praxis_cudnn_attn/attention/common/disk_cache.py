"""What the package keeps between processes: where it lies, and the versions in its keys."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import tempfile
from pathlib import Path

NAME = "praxis-cudnn-attn"

_LIBRARIES = ("jax", "jaxlib", "triton", "jax-triton", "nvidia-cudnn-frontend", "libtpu")


def folder(part: str) -> Path:
    return absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / NAME / part


def absolute(setting: str) -> Path:
    """Reads a path from a variable. In a Dockerfile, for one, no shell has expanded `~`."""
    return Path(os.path.abspath(os.path.expanduser(setting)))


def check_writable(path: Path) -> None:
    """Raises `OSError` unless this folder could be made and written to. It makes nothing."""
    nearest = next(one for one in (path, *path.parents) if os.path.exists(one))
    with tempfile.TemporaryFile(dir=nearest):
        pass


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
