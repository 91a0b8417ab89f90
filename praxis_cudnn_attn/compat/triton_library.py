"""Imports Triton, and the libraries on top of it, without harm to the rest of the process."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_CACHE = "TRITON_CACHE_DIR"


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
