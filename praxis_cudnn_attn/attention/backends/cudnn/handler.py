"""Compiles `handler.cc` once, keeps the library in the user's cache, and gives it to XLA."""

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

TARGET = "praxis_cudnn_attention_graph"
SETTING = "PRAXIS_CUDNN_ATTN_HANDLER_DIR"

_SOURCE = Path(__file__).with_suffix(".cc")
_FRONTEND = "nvidia-cudnn-frontend"
_CUDNN = "libcudnn.so.9"
_FLAGS = ("-std=c++17", "-O1", "-w", "-Wfatal-errors", "-shared", "-fPIC", "-fvisibility=hidden")
# Older ones are reported to give NaN with a score function, or refuse one at some lengths.
_OLDEST_CUDNN = 91600
_INSTALL = "install the cuda12 or cuda13 extra"
_NO_ROOM = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
_OTHER_HEADERS = "the cuDNN headers are of"  # as handler.cc words it


class UnavailableError(RuntimeError):
    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(f"The handler for cuDNN {reason}; {remedy}.")
        self.refusal = base.not_installed(f"the handler for a cap or packed rows {reason}", remedy)


def refusal(target: Target) -> Refusal | None:
    """Why the graph call cannot be made."""
    if (target.cudnn_version or 0) < _OLDEST_CUDNN:
        return base.not_installed("a cap needs cuDNN 9.16 or newer", "install that")
    return why_unavailable(target)


def why_unavailable(target: Target) -> Refusal | None:
    """With no GPU here, it is enough that the handler could be built."""
    if jax.default_backend() == "gpu" and not target.is_emulated:
        return _refusal_to_load()
    try:
        _frontend_headers()
        _compiler()
        _check_the_folder()
    except UnavailableError as error:
        return None if is_built() else error.refusal
    return None


@functools.cache
def _refusal_to_load() -> Refusal | None:
    """A failure is remembered, since each try to compile can take a minute."""
    own = None
    try:
        load_cudnn_handler()
    except UnavailableError as error:
        own = error.refusal
    fault = hosts.agree("cuDNN's handler", own.reason if own else "")
    return own or (base.not_installed(fault, "give all hosts one image") if fault else None)


@functools.cache
def load_cudnn_handler() -> None:
    """Lets this process run a program from `jax.export` that calls cuDNN with a cap or packed rows.

    A process that traces such attention itself does not need to call this.
    """
    jax.devices()  # loads the CUDA plugin, and with it JAX's own copy of cuDNN
    library = opened(_CUDNN)
    stages = {name: jax.ffi.pycapsule(library[name]) for name in ("initialize", "execute")}
    jax.ffi.register_ffi_target(TARGET, stages, platform="CUDA")


def opened(cudnn: str) -> ctypes.CDLL:
    """The handler, set to call the copy of cuDNN that has this name or path."""
    cudnn_library = _load_cudnn(cudnn)
    path = built(_version_of(cudnn_library))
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


def _version_of(cudnn: ctypes.CDLL) -> CudnnVersion:
    number = cudnn.cudnnGetVersion()  # 92900 for 9.29.0
    return number // 10000, number // 100 % 100


def _version_that_jax_loads() -> CudnnVersion:
    """It needs no GPU. As in JAX's plugin, a wheel's copy comes before the system's."""
    for library in _in_nvidia_wheels(f"cudnn/lib/{_CUDNN}"):
        _load_cudnn(str(library))
    return _version_of(_load_cudnn(_CUDNN))  # by name, this is the copy that was loaded first


def library_path(cudnn: CudnnVersion | None = None) -> Path:
    """Its name changes with all that goes into it, and with the cuDNN that it is to call."""
    versions = jaxlib.version.__version__, _frontend().version, cudnn or _version_that_jax_loads()
    settings = repr((versions, platform.machine(), platform.libc_ver(), _FLAGS))
    digest = hashlib.sha256(_SOURCE.read_bytes() + settings.encode()).hexdigest()
    return _folder() / f"handler-{digest[:16]}.so"


def _folder() -> Path:
    named = os.environ.get(SETTING)
    return disk_cache.absolute(named) if named else disk_cache.folder("handler")


def _check_the_folder() -> None:
    try:
        disk_cache.check_writable(_folder())
    except OSError as error:
        raise _cannot_write(error) from error


def _cannot_write(error: OSError) -> UnavailableError:
    remedy = f"set {SETTING} to a folder that can be written"
    return UnavailableError(f"cannot be built in {_folder()} ({error.strerror})", remedy)


def is_built() -> bool:
    try:
        return _is_whole(library_path())
    except UnavailableError:
        return False


def _is_whole(path: Path) -> bool:
    """Compares the library with its checksum. One that was cut short would crash as it loads."""
    try:
        return _checksum(path) == path.with_suffix(".sha256").read_bytes()
    except OSError:
        return False


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def built(cudnn: CudnnVersion | None = None) -> Path:
    """Returns the library's path, after compiling it if it is missing or damaged.

    Of the processes that start together, one compiles and the others wait for it.
    """
    major, minor = cudnn = cudnn or _version_that_jax_loads()
    path = library_path(cudnn)
    if _is_whole(path):
        return path
    command = [*_compiler(), *_FLAGS, f"-DLOADED_MAJOR={major}", f"-DLOADED_MINOR={minor}"]
    command += [f"-I{folder}" for folder in _headers()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the system frees it if its holder dies
            if not _is_whole(path):
                _compile(command, path)
    except OSError as error:
        raise _cannot_write(error) from error
    return path


def _compile(command: list[str], path: Path) -> None:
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
    another_compiler = "set CXX to a compiler for C++17"
    in_english = os.environ | {"LC_ALL": "C"}
    try:
        done = subprocess.run(command, env=in_english, capture_output=True, errors="replace")
    except OSError as error:
        raise UnavailableError(f"did not compile ({error})", another_compiler) from error
    if done.returncode == 0:
        return
    lines = [line.strip() for line in done.stderr.splitlines()]
    for line in lines:
        if any(words in line for words in _NO_ROOM):
            remedy = f"free some space in {_folder()} and in {tempfile.gettempdir()}"
            raise UnavailableError(f"did not compile ({line})", remedy)
        if _OTHER_HEADERS in line:
            remedy = f"{_INSTALL}, and take any other cuDNN off LD_LIBRARY_PATH"
            raise UnavailableError(f"did not compile ({line})", remedy)
    errors = [line for line in lines if "error" in line]
    cause = (errors or lines[-1:] or [f"exit status {done.returncode}"])[0]
    raise UnavailableError(f"did not compile ({cause})", f"{_INSTALL}, or {another_compiler}")


def _compiler() -> list[str]:
    setting = os.environ.get("CXX", "")
    try:
        named = shlex.split(setting)
    except ValueError as error:
        reason = f"needs a C++ compiler, and CXX={setting} is not a command ({error})"
        raise UnavailableError(reason, "correct CXX, or unset it") from error
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise UnavailableError(
        f"needs a C++ compiler, and {f'CXX={named[0]}' if named else 'c++'} was not found",
        "install g++, or run `praxis-cudnn-attn build-handler` when the image is built",
    )


def _frontend() -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution(_FRONTEND)
    except importlib.metadata.PackageNotFoundError:
        raise UnavailableError(f"needs {_FRONTEND}, which is not installed", _INSTALL) from None


def _frontend_headers() -> Path:
    """The wheel puts them beside its Python package."""
    package = importlib.util.find_spec("cudnn")
    folder = Path(package.origin).parents[1] / "include" if package and package.origin else None
    if folder is None or not (folder / "cudnn_frontend.h").exists():
        raise UnavailableError(f"needs {_FRONTEND}, which is not installed", _INSTALL)
    return folder


def _headers() -> list[Path]:
    """Those of CUDA and cuDNN come from NVIDIA's wheels, or else from the system's toolkit."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    wheels = _in_nvidia_wheels("cu*/include")
    return [_frontend_headers(), Path(jax.ffi.include_dir()), *wheels, toolkit]


def _in_nvidia_wheels(pattern: str) -> list[Path]:
    nvidia = importlib.util.find_spec("nvidia")
    roots = nvidia.submodule_search_locations or () if nvidia else ()
    return [path for root in roots for path in sorted(Path(root).glob(pattern))]
