"""Verdicts on disk, one file each. Whatever goes wrong here costs only another check."""

import contextlib
import faulthandler
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import jax

from praxis_cudnn_attn import __version__
from praxis_cudnn_attn.attention.common import disk_cache
from praxis_cudnn_attn.attention.target import Target
from praxis_cudnn_attn.compat import changes
from praxis_cudnn_attn.compat.private import Private

FOLDER = f"{disk_cache.NAME}/self-check"

_DRIVER = Path("/proc/driver/nvidia/version")
_CUDA_FOLDER = Private("jax._src.lib", "cuda_path")
# The variables that can change a kernel's machine code.
_SETTINGS = re.compile(
    r"XLA_FLAGS|LIBTPU_INIT_ARGS|NVIDIA_TF32|CUDNN_|(JAX_)?TRITON_(?!CACHE|HOME)"
)

_one_report_at_a_time = threading.Lock()


@functools.cache
def versions(target: Target) -> str:
    """Of this package, and all that its kernels run on."""
    found = [f"praxis-cudnn-attn {__version__}", *disk_cache.library_versions()]
    if target.cudnn_version:
        found.append(f"cuDNN {target.cudnn_version}")
    found.append(jax.local_devices()[0].client.platform_version)
    with contextlib.suppress(OSError):
        found.append(_DRIVER.read_text().partition("\n")[0])
    return ", ".join(" ".join(entry.split()) for entry in found)


def load(target: Target, case: str) -> str | None:
    """The fault, which is empty for a kernel that passed. None if there is no verdict."""
    key = _key(target, case)
    with contextlib.suppress(OSError, ValueError):
        match json.loads(_path(key).read_bytes()):
            case {"key": stored, "fault": str(fault)} if stored == key:
                return fault
    # A crash may have come from other code, so any check that finished outranks it.
    with contextlib.suppress(OSError):
        for report in _path(key).parent.glob(f"{_path(key).stem}.*.crash"):
            if cause := report.read_text(errors="replace").partition("\n")[0]:
                return f"it crashed an earlier process ({cause}, as {report} shows)"
    return None


def save(target: Target, case: str, fault: str) -> None:
    key = _key(target, case)
    with contextlib.suppress(OSError):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as partial:
            json.dump({"key": key, "fault": fault}, partial)
        os.replace(partial.name, path)


@contextlib.contextmanager
def noting_a_crash(target: Target, case: str) -> Iterator[None]:
    """If native code crashes the process in here, Python's report of that becomes the verdict.

    A process that is only killed leaves the file empty, so nothing is held against the kernel.
    """
    path = _path(_key(target, case))
    with _one_report_at_a_time, contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            names = {"dir": path.parent, "prefix": f"{path.stem}.", "suffix": ".crash"}
            report = stack.enter_context(tempfile.NamedTemporaryFile(**names))  # type: ignore[call-overload]
            stack.callback(_report_to_stderr if faulthandler.is_enabled() else faulthandler.disable)
            changes.record("faulthandler.enable")
            faulthandler.enable(report)
        yield


def _report_to_stderr() -> None:
    faulthandler.enable(2)


def _key(target: Target, case: str) -> str:
    """It holds all that a user might change to cure a kernel, or that might break a sound one."""
    settings = sorted(item for item in os.environ.items() if _SETTINGS.match(item[0]))
    source = disk_cache.source_digest()
    parts = target.name, versions(target), source, _assemblers(), settings, case
    return "; ".join(map(str, parts))


def _assemblers() -> list[str]:
    """The version of each `ptxas` that XLA may take: JAX's own, and the first on the path."""
    own = _CUDA_FOLDER.get() if _CUDA_FOLDER.exists() else None
    found = own and shutil.which("ptxas", path=Path(own, "bin")), shutil.which("ptxas")
    return [_version_of(program) for program in found if program]


def _version_of(program: str) -> str:
    try:
        return subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    except OSError as error:
        return str(error)


def _path(key: str) -> Path:
    return disk_cache.folder("self-check") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
