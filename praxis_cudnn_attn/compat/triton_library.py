"""Loads Triton's compiled library so that it can share a process with TensorFlow.

Both hold a copy of LLVM, and TensorFlow makes its symbols global. A Triton that is imported later
binds to those, and the process ends with a segmentation fault. tokamax imports Triton too.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
from pathlib import Path


@functools.cache
def load() -> None:
    """Does nothing if Triton is not installed. If it is broken, importing it will say how."""
    spec = importlib.util.find_spec("triton")
    # Binding deeply also bypasses a preloaded allocator, so it is used only when it is too late
    # to come first.
    deeply = getattr(os, "RTLD_DEEPBIND", 0) if "tensorflow" in sys.modules else 0
    for folder in (spec and spec.submodule_search_locations) or ():
        for library in Path(folder, "_C").glob("libtriton*.so"):
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(library), os.RTLD_NOW | os.RTLD_LOCAL | deeply)
