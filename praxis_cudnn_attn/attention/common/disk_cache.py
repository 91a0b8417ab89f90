"""Helpers for what the package caches on disk: the folders, and the versions in its keys."""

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
    """Returns the folder for one part of the package's cache. It may not exist yet."""
    users_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return absolute_path(users_cache) / NAME / part


def absolute_path(setting: str) -> Path:
    """Turns the value of an environment variable into an absolute path.

    It expands `~`, since no shell has done so if the variable was set in a Dockerfile, say.
    """
    return Path(os.path.abspath(os.path.expanduser(setting)))


def check_writable(path: Path) -> None:
    """Raises `OSError` unless this folder could be made and written to. It creates no folder."""
    nearest_existing = next(place for place in (path, *path.parents) if os.path.exists(place))
    with tempfile.TemporaryFile(dir=nearest_existing):
        pass


@functools.cache
def library_versions() -> tuple[str, ...]:
    """Returns the name and version of each installed library that kernels are made with."""
    versions = []
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    return tuple(versions)


@functools.cache
def source_digest() -> str:
    """Returns a hash of the source in `attention/`, which can change within one version."""
    root = Path(__file__).parents[1]
    files = sorted([*root.rglob("*.py"), *root.rglob("*.cc")])
    source = b"".join(file.read_bytes() for file in files)
    return hashlib.sha256(source).hexdigest()[:16]
