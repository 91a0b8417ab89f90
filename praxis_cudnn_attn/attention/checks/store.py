"""Keeps the self-check's verdicts on disk, one in each file.

A file that cannot be read or written raises nothing, and only costs another check. Throughout,
`case` is the text from `hard_case.describe`.
"""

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
# The environment variables that can change a kernel's machine code.
_SETTINGS = re.compile(
    r"XLA_FLAGS|LIBTPU_INIT_ARGS|NVIDIA_TF32|CUDNN_|(JAX_)?TRITON_(?!CACHE|HOME)"
)

_one_report_at_a_time = threading.Lock()


@functools.cache
def versions(target: Target) -> str:
    """Returns one line with the versions of this package, and of all that its kernels run on."""
    entries = [f"praxis-cudnn-attn {__version__}", *disk_cache.library_versions()]
    if target.cudnn_version:
        entries.append(f"cuDNN {target.cudnn_version}")
    entries.append(jax.local_devices()[0].client.platform_version)
    with contextlib.suppress(OSError):
        entries.append(_DRIVER.read_text().partition("\n")[0])
    return ", ".join(" ".join(entry.split()) for entry in entries)


def load(target: Target, case: str) -> str | None:
    """Returns the stored fault, which is "" for a kernel that passed, or None if none is stored."""
    key = _key(target, case)
    with contextlib.suppress(OSError, ValueError):
        match json.loads(_path(key).read_bytes()):
            case {"key": stored_key, "fault": str(fault)} if stored_key == key:
                return fault

    # A crash may have come from other code, so it counts only if no check has finished.
    with contextlib.suppress(OSError):
        path = _path(key)
        for report in path.parent.glob(f"{path.stem}.*.crash"):
            cause = report.read_text(errors="replace").partition("\n")[0]
            if cause:
                return f"it crashed an earlier process ({cause}, as {report} shows)"
    return None


def save(target: Target, case: str, fault: str) -> None:
    """Stores a verdict. The file appears whole, so another process never reads a part of it."""
    key = _key(target, case)
    with contextlib.suppress(OSError):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as partial:
            json.dump({"key": key, "fault": fault}, partial)
        os.replace(partial.name, path)


@contextlib.contextmanager
def noting_a_crash(target: Target, case: str) -> Iterator[None]:
    """Sends Python's report of a native crash inside the block to a file that `load` will find.

    The file is deleted when the block ends. A process that is only killed leaves it empty, so
    nothing is held against the kernel.
    """
    path = _path(_key(target, case))
    with _one_report_at_a_time, contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            report = stack.enter_context(
                tempfile.NamedTemporaryFile(
                    dir=path.parent, prefix=f"{path.stem}.", suffix=".crash"
                )
            )
            stack.callback(_report_to_stderr if faulthandler.is_enabled() else faulthandler.disable)
            changes.record("faulthandler.enable")
            faulthandler.enable(report)
        yield


def _report_to_stderr() -> None:
    faulthandler.enable(2)


def _key(target: Target, case: str) -> str:
    """Returns the text under which a verdict is stored.

    It holds all that a user might change to cure a kernel, or that might break a correct one.
    """
    settings = sorted((name, value) for name, value in os.environ.items() if _SETTINGS.match(name))
    source = disk_cache.source_digest()
    parts = target.name, versions(target), source, _assembler_versions(), settings, case
    return "; ".join(map(str, parts))


def _assembler_versions() -> list[str]:
    """Returns the version of each `ptxas` that XLA may use: JAX's, and the first on the path."""
    programs = []
    cuda_folder = _CUDA_FOLDER.get() if _CUDA_FOLDER.exists() else None
    if cuda_folder:
        programs.append(shutil.which("ptxas", path=Path(cuda_folder, "bin")))
    programs.append(shutil.which("ptxas"))
    return [_version_of(program) for program in programs if program]


def _version_of(program: str) -> str:
    try:
        return subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    except OSError as error:
        return str(error)


def _path(key: str) -> Path:
    digest = hashlib.sha256(key.encode()).hexdigest()[:32]
    return disk_cache.folder("self-check") / f"{digest}.json"
