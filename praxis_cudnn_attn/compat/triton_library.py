"""Works around three problems in how Triton and jax-triton load and compile.

Triton's library clashes with TensorFlow's, importing jax-triton loses the setting of Triton's cache
folder, and jax-triton does not use that cache.
"""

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

_CACHE_VARIABLE = "TRITON_CACHE_DIR"
_PROGRAM_FILE = "jax-triton.json"

_COMPILE = Private("jax_triton.triton_lib", "compile_ttir_to_ptx_inplace")
_PROGRAM = Private("jax_triton.triton_lib", "CompilationResult")
_CACHE_MANAGER = Private("triton.runtime.cache", "get_cache_manager")
_COMPILER_SETTINGS = Private("triton._C.libtriton", "get_cache_invalidating_env_vars")


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Makes an import of jax-triton safe. Wrap this around every one.

    It calls `load` first, and afterwards restores the variable that names Triton's cache, which
    jax-triton needlessly empties or deletes. Triton's other users, such as PyTorch, would otherwise
    lose the user's folder, or could not compile at all.
    """
    load()
    cache_folder = os.environ.get(_CACHE_VARIABLE)
    try:
        yield
    finally:
        if cache_folder is None:
            os.environ.pop(_CACHE_VARIABLE, None)
        else:
            os.environ[_CACHE_VARIABLE] = cache_folder


@functools.cache
def load() -> None:
    """Loads Triton's compiled library so that it can share a process with TensorFlow.

    Both hold a copy of LLVM, and TensorFlow makes its symbols global. A Triton that is imported
    later binds to those, and the process ends with a segmentation fault.

    Does nothing if Triton is not installed. If it is broken, importing it will say how.
    """
    spec = importlib.util.find_spec("triton")
    if spec is None:
        return

    # RTLD_DEEPBIND makes Triton use its own LLVM. It also bypasses a preloaded allocator, so it is
    # used only if TensorFlow has loaded already.
    deep_bind = getattr(os, "RTLD_DEEPBIND", 0) if "tensorflow" in sys.modules else 0
    for folder in spec.submodule_search_locations or ():
        for library in Path(folder, "_C").glob("libtriton*.so"):
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(library), os.RTLD_NOW | os.RTLD_LOCAL | deep_bind)


def caching_on_disk() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which jax-triton keeps its PTX in Triton's cache, and looks there first.

    The context does nothing if a private name that this needs has moved.
    """
    if first_missing((_COMPILE, _PROGRAM, _CACHE_MANAGER, _COMPILER_SETTINGS)):
        return contextlib.nullcontext()
    return changes.temporarily(str(_COMPILE), functools.partial(_load_or_compile, _COMPILE.get()))


def _load_or_compile(
    compile_to_ptx: Callable[..., Any], source: Any, backend: Any, options: Any, capability: int
) -> Any:
    """Returns a program from the cache, or else compiles it and stores it there.

    `source` is the program's whole intermediate code. An error from the cache is ignored, and only
    costs a compilation.
    """
    versions = [sys.modules[name].__version__ for name in ("triton", "jax_triton")]
    settings = sorted(_COMPILER_SETTINGS.get()().items())
    facts = str(source), options.hash(), capability, versions, settings
    key = hashlib.sha256(repr(facts).encode()).hexdigest()

    with contextlib.suppress(Exception):  # a user may have given Triton a cache of any kind
        cache = _CACHE_MANAGER.get()(key)
        path = cache.get_file(_PROGRAM_FILE)
        if path:
            fields = json.loads(Path(path).read_bytes())
            return _PROGRAM.get()(**fields)

    program = compile_to_ptx(source, backend, options, capability)
    with contextlib.suppress(Exception):
        cache = _CACHE_MANAGER.get()(key)
        cache.put(json.dumps(dataclasses.asdict(program)), _PROGRAM_FILE)
    return program
