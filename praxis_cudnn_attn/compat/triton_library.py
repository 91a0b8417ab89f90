"""Mends how jax-triton uses Triton: it imports it carelessly, and goes round its cache on disk."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from praxis_cudnn_attn.compat import changes
from praxis_cudnn_attn.compat.private import Private, first_missing

_CACHE = "TRITON_CACHE_DIR"
_PROGRAM_FILE = "jax-triton.json"

_COMPILE = Private("jax_triton.triton_lib", "compile_ttir_to_ptx_inplace")
_PROGRAM = Private("jax_triton.triton_lib", "CompilationResult")
_CACHE_MANAGER = Private("triton.runtime.cache", "get_cache_manager")
_COMPILER_SETTINGS = Private("triton._C.libtriton", "get_cache_invalidating_env_vars")


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Wrap this around any import of jax-triton.

    jax-triton empties or deletes the variable that names Triton's cache. It has no need to, and
    Triton's other users, such as PyTorch, then lose the user's folder or cannot compile at all.
    """
    load()
    cache = os.environ.get(_CACHE)
    try:
        yield
    finally:
        if cache is None:
            os.environ.pop(_CACHE, None)
        else:
            os.environ[_CACHE] = cache


@functools.cache
def load() -> None:
    """Loads Triton's compiled library so that it can share a process with TensorFlow.

    Both hold a copy of LLVM, and TensorFlow makes its symbols global. A Triton that is imported
    later binds to those, and the process ends with a segmentation fault.

    Does nothing if Triton is not installed. If it is broken, importing it will say how.
    """
    spec = importlib.util.find_spec("triton")
    # RTLD_DEEPBIND makes Triton use its own LLVM. It also bypasses a preloaded allocator, so it is
    # used only if TensorFlow has loaded already.
    deeply = getattr(os, "RTLD_DEEPBIND", 0) if "tensorflow" in sys.modules else 0
    for folder in (spec and spec.submodule_search_locations) or ():
        for library in Path(folder, "_C").glob("libtriton*.so"):
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(library), os.RTLD_NOW | os.RTLD_LOCAL | deeply)


def caching_on_disk() -> contextlib.AbstractContextManager[None]:
    """Inside, jax-triton keeps the PTX that it makes in Triton's cache, and looks there first."""
    if first_missing((_COMPILE, _PROGRAM, _CACHE_MANAGER, _COMPILER_SETTINGS)):
        return contextlib.nullcontext()
    return changes.replaced(str(_COMPILE), functools.partial(_cached, _COMPILE.get()))


def _cached(
    compile_to_ptx: Callable[..., Any], source: Any, backend: Any, options: Any, capability: int
) -> Any:
    """`source` is Triton's whole intermediate code. A cache that fails costs only the compiling."""
    versions = [sys.modules[name].__version__ for name in ("triton", "jax_triton")]
    settings = sorted(_COMPILER_SETTINGS.get()().items())
    facts = str(source), options.hash(), capability, versions, settings
    key = hashlib.sha256(repr(facts).encode()).hexdigest()

    with contextlib.suppress(Exception):  # a user may have given Triton a cache of any kind
        if path := _CACHE_MANAGER.get()(key).get_file(_PROGRAM_FILE):
            return _PROGRAM.get()(**json.loads(Path(path).read_bytes()))
    program = compile_to_ptx(source, backend, options, capability)
    with contextlib.suppress(Exception):
        _CACHE_MANAGER.get()(key).put(json.dumps(dataclasses.asdict(program)), _PROGRAM_FILE)
    return program
