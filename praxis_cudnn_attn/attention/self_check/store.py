"""Verdicts on disk, one file each. Whatever goes wrong here costs only another check."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import tempfile
from pathlib import Path

import jax

from praxis_cudnn_attn import __version__
from praxis_cudnn_attn.attention.target import Target

_LIBRARIES = ("jax", "jaxlib", "triton", "jax-triton", "tokamax", "libtpu")
_DRIVER = Path("/proc/driver/nvidia/version")


@functools.cache
def versions(target: Target) -> str:
    """Of this package, and all that its kernels run on."""
    found = [f"praxis-cudnn-attn {__version__}"]
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    if target.cudnn_version:
        found.append(f"cuDNN {target.cudnn_version}")
    found.append(jax.local_devices()[0].client.platform_version)
    with contextlib.suppress(OSError):
        found.append(_DRIVER.read_text().partition("\n")[0])
    return ", ".join(" ".join(entry.split()) for entry in found)


def load(target: Target, case: str) -> str | None:
    """The fault, which is empty for a kernel that passed. None if there is no verdict."""
    key = _key(target, case)
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        match json.loads(_path(key).read_bytes()):
            case {"key": stored, "fault": str(fault)} if stored == key:
                return fault
    return None


def save(target: Target, case: str, fault: str) -> None:
    key = _key(target, case)
    with contextlib.suppress(OSError, RuntimeError):  # the second, if there is no home
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as partial:
            json.dump({"key": key, "fault": fault}, partial)
        os.replace(partial.name, path)


def _key(target: Target, case: str) -> str:
    flags = os.environ.get("XLA_FLAGS", "")
    return f"{target.name}; {versions(target)}; source {_source_digest()}; {flags}; {case}"


def _path(key: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    name = hashlib.sha256(key.encode()).hexdigest()[:32]
    return cache / "praxis-cudnn-attn" / "self-check" / f"{name}.json"


@functools.cache
def _source_digest() -> str:
    """An installation from git can change while its version number does not."""
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
