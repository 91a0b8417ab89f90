"""Compiles `handler.cc` once, keeps the library in the user's cache, and registers it with XLA.

The *handler* is that library: the C++ side of our custom call, which runs a graph on cuDNN.
"""

import ctypes
import errno
import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import jaxlib.version

from praxis_cudnn_attn.attention.backends import base
from praxis_cudnn_attn.attention.common import disk_cache, hosts
from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.target import Target
from praxis_cudnn_attn.attention.types import Refusal

type CudnnVersion = tuple[int, int]  # major and minor

TARGET = "praxis_cudnn_attention_graph"  # the custom call's name
SETTING = "PRAXIS_CUDNN_ATTN_HANDLER_DIR"  # the environment variable that names the cache folder

_SOURCE = Path(__file__).with_suffix(".cc")
_FRONTEND = "nvidia-cudnn-frontend"
_CUDNN = "libcudnn.so.9"
_FLAGS = ("-std=c++17", "-O1", "-w", "-Wfatal-errors", "-shared", "-fPIC", "-fvisibility=hidden")

# Older versions are reported to give NaN with a score function, or refuse one at some lengths.
_OLDEST_CUDNN = 91600

_INSTALL = "install the cuda12 or cuda13 extra"
_ANOTHER_COMPILER = "set CXX to a compiler for C++17"

# What to look for in the compiler's errors.
_DISK_FULL_MESSAGES = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
_WRONG_HEADERS_MESSAGE = "the cuDNN headers are of"  # as handler.cc words it


class UnavailableError(RuntimeError):
    """The handler cannot be built or loaded. `refusal` says the same, for choosing a backend."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(f"The handler for cuDNN {reason}; {remedy}.")
        self.refusal = base.not_installed(f"the handler for a cap or packed rows {reason}", remedy)


def refusal(target: Target) -> Refusal | None:
    """Returns why the handler cannot be used on this target, or None if it can.

    On a real GPU, asking also builds the handler and registers it with XLA.
    """
    if (target.cudnn_version or 0) < _OLDEST_CUDNN:
        return base.not_installed("a cap needs cuDNN 9.16 or newer", "install that")
    return why_unavailable(target)


def why_unavailable(target: Target) -> Refusal | None:
    """Returns why the handler cannot be built or loaded here, or None if it can.

    On a real GPU this builds and loads it. Otherwise it is enough that the handler has been built,
    or that the tools to build it are here.
    """
    if jax.default_backend() == "gpu" and not target.is_emulated:
        return _refusal_to_load()
    try:
        _find_frontend_headers()
        _find_compiler()
        _check_folder_is_writable()
    except UnavailableError as error:
        return None if is_built() else error.refusal
    return None


@functools.cache
def _refusal_to_load() -> Refusal | None:
    """Loads the handler, and returns a refusal if that fails in any process of the job.

    A failure is remembered, since each try to compile can take a minute.
    """
    local_refusal = None
    try:
        load_cudnn_handler()
    except UnavailableError as error:
        local_refusal = error.refusal

    # Every process takes part, since all of them must compile the same program.
    first_fault = hosts.agree_on_fault(
        "cuDNN's handler", local_refusal.reason if local_refusal else ""
    )
    if local_refusal:
        return local_refusal
    if first_fault:
        return base.not_installed(first_fault, "give all hosts one image")
    return None


@functools.cache
def load_cudnn_handler() -> None:
    """Builds and loads the handler that runs cuDNN with a cap or packed rows, and registers it.

    Call it before running such a program from `jax.export`. A process that traces the attention
    itself does not need to.
    """
    jax.devices()  # loads the CUDA plugin, and with it JAX's own copy of cuDNN
    library = open_library(_CUDNN)
    stages = {name: jax.ffi.pycapsule(library[name]) for name in ("initialize", "execute")}
    jax.ffi.register_ffi_target(TARGET, stages, platform="CUDA")


def open_library(cudnn: str) -> ctypes.CDLL:
    """Builds the handler if need be, loads it, and points it at the cuDNN of this name or path."""
    cudnn_library = _load_cudnn(cudnn)
    path = build_if_missing(_cudnn_version(cudnn_library))
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise UnavailableError(
            f"does not load ({error})", f"delete {path}, or {_INSTALL}"
        ) from error
    library.use_cudnn(ctypes.c_void_p(cudnn_library._handle))
    return library


def _load_cudnn(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise UnavailableError(f"needs cuDNN, which does not load ({error})", _INSTALL) from error


def _cudnn_version(cudnn: ctypes.CDLL) -> CudnnVersion:
    number = cudnn.cudnnGetVersion()  # 92900 for 9.29.0
    return number // 10000, number // 100 % 100


def _version_that_jax_loads() -> CudnnVersion:
    """Returns the version of the cuDNN that JAX would load. It needs no GPU.

    As in JAX's plugin, a wheel's copy comes before the system's.
    """
    for library in _find_in_nvidia_wheels(f"cudnn/lib/{_CUDNN}"):
        _load_cudnn(str(library))
    return _cudnn_version(_load_cudnn(_CUDNN))  # by name, this is the copy that was loaded first


def library_path(cudnn: CudnnVersion | None = None) -> Path:
    """Returns where the built handler is kept, whether or not it is there yet.

    The file's name changes with all that goes into it, and with the version of cuDNN that it is to
    call. That is by default the one that JAX loads.
    """
    frontend_version = _frontend_distribution().version
    cudnn = cudnn or _version_that_jax_loads()
    versions = (jaxlib.version.__version__, frontend_version, cudnn)
    settings = repr((versions, platform.machine(), platform.libc_ver(), _FLAGS))
    digest = hashlib.sha256(_SOURCE.read_bytes() + settings.encode()).hexdigest()
    return _folder() / f"handler-{digest[:16]}.so"


def _folder() -> Path:
    """Returns the folder in which built handlers are kept."""
    setting = os.environ.get(SETTING)
    return disk_cache.absolute_path(setting) if setting else disk_cache.folder("handler")


def _check_folder_is_writable() -> None:
    try:
        disk_cache.check_writable(_folder())
    except OSError as error:
        raise _unwritable_folder_error(error) from error


def _unwritable_folder_error(error: OSError) -> UnavailableError:
    remedy = f"set {SETTING} to a folder that can be written"
    return UnavailableError(f"cannot be built in {_folder()} ({error.strerror})", remedy)


def is_built() -> bool:
    """Whether the cache holds an undamaged handler for the cuDNN that JAX loads."""
    try:
        return _is_intact(library_path())
    except UnavailableError:
        return False


def _is_intact(path: Path) -> bool:
    """Whether the library exists and matches its checksum. A truncated one would crash on load."""
    try:
        return _checksum(path) == path.with_suffix(".sha256").read_bytes()
    except OSError:
        return False


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def build_if_missing(cudnn: CudnnVersion | None = None) -> Path:
    """Returns the library's path, after compiling it if it is missing or damaged.

    Of the processes that start together, one compiles and the others wait for it.
    """
    cudnn = cudnn or _version_that_jax_loads()
    path = library_path(cudnn)
    if _is_intact(path):
        return path

    major, minor = cudnn
    command = [*_find_compiler(), *_FLAGS, f"-DLOADED_MAJOR={major}", f"-DLOADED_MINOR={minor}"]
    command += [f"-I{folder}" for folder in _header_folders()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the system frees it if its holder dies
            if not _is_intact(path):  # another process may have built it while we waited
                _compile(command, path)
    except OSError as error:
        raise _unwritable_folder_error(error) from error
    return path


def _compile(command: list[str], path: Path) -> None:
    """Compiles in a scratch folder, and then moves the library and its checksum into place."""
    log_once(logging.WARNING, f"Compiling cuDNN's handler into {path}, once. It takes a minute.")
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        library = Path(scratch, path.name)
        _run_the_compiler([*command, str(_SOURCE), "-o", str(library), "-ldl"])
        checksum = library.with_suffix(".sha256")
        checksum.write_bytes(_checksum(library))
        for file in (library, checksum):
            file.chmod(0o755)  # an image's user may not be the one who built it
            file.replace(path.with_name(file.name))


def _run_the_compiler(command: list[str]) -> None:
    """Runs the command, and raises `UnavailableError` if it fails."""
    in_english = os.environ | {"LC_ALL": "C"}  # so that its messages can be recognised
    try:
        process = subprocess.run(command, env=in_english, capture_output=True, errors="replace")
    except OSError as error:
        raise UnavailableError(f"did not compile ({error})", _ANOTHER_COMPILER) from error
    if process.returncode != 0:
        cause, remedy = _diagnose_compiler(process.stderr, process.returncode)
        raise UnavailableError(f"did not compile ({cause})", remedy)


def _diagnose_compiler(stderr: str, exit_status: int) -> tuple[str, str]:
    """Returns the most telling line of a failed compiler's output, and a remedy."""
    lines = [line.strip() for line in stderr.splitlines()]
    for line in lines:
        if any(message in line for message in _DISK_FULL_MESSAGES):
            return line, f"free some space in {_folder()} and in {tempfile.gettempdir()}"
        if _WRONG_HEADERS_MESSAGE in line:
            return line, f"{_INSTALL}, and take any other cuDNN off LD_LIBRARY_PATH"

    errors = [line for line in lines if "error" in line]
    if errors:
        cause = errors[0]
    elif lines:
        cause = lines[-1]
    else:
        cause = f"exit status {exit_status}"
    return cause, f"{_INSTALL}, or {_ANOTHER_COMPILER}"


def _find_compiler() -> list[str]:
    """Returns the command in `CXX`, or if that is unset, the first usual compiler on the path."""
    setting = os.environ.get("CXX", "")
    try:
        users_command = shlex.split(setting)
    except ValueError as error:
        reason = f"needs a C++ compiler, and CXX={setting} is not a command ({error})"
        raise UnavailableError(reason, "correct CXX, or unset it") from error

    candidates = [users_command] if users_command else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command

    missing = f"CXX={users_command[0]}" if users_command else "c++"
    raise UnavailableError(
        f"needs a C++ compiler, and {missing} was not found",
        "install g++, or run `praxis-cudnn-attn build-handler` when the image is built",
    )


def _frontend_distribution() -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution(_FRONTEND)
    except importlib.metadata.PackageNotFoundError:
        raise UnavailableError(f"needs {_FRONTEND}, which is not installed", _INSTALL) from None


def _find_frontend_headers() -> Path:
    """Returns the folder of the frontend's headers, which its wheel puts beside its package."""
    package = importlib.util.find_spec("cudnn")
    if package and package.origin:
        folder = Path(package.origin).parents[1] / "include"
        if (folder / "cudnn_frontend.h").exists():
            return folder
    raise UnavailableError(f"needs {_FRONTEND}, which is not installed", _INSTALL)


def _header_folders() -> list[Path]:
    """Returns the compiler's include path.

    The headers of CUDA and cuDNN come from NVIDIA's wheels, or else from the system's toolkit.
    """
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    wheels = _find_in_nvidia_wheels("cu*/include")
    return [_find_frontend_headers(), Path(jax.ffi.include_dir()), *wheels, toolkit]


def _find_in_nvidia_wheels(pattern: str) -> list[Path]:
    """Returns the paths that match a glob pattern within the installed `nvidia` package."""
    nvidia = importlib.util.find_spec("nvidia")
    if nvidia is None or not nvidia.submodule_search_locations:
        return []
    paths = []
    for root in nvidia.submodule_search_locations:
        paths += sorted(Path(root).glob(pattern))
    return paths
