"""The backends that `backend_list` names. Each is imported when it is first asked for.

`base.py` says what a backend is. Every other file or folder here is one backend.
"""

import importlib

from praxis_cudnn_attn.attention import backend_list
from praxis_cudnn_attn.attention.backends.base import Backend


def get(name: str) -> Backend:
    """Returns the backend of this name."""
    module = importlib.import_module(f"{__name__}.{backend_list.MODULES[name]}")
    backend: Backend = module.BACKEND
    return backend


def every() -> dict[str, Backend]:
    """Returns all of the backends by name, in the order in which `auto` tries them by default."""
    return {name: get(name) for name in backend_list.NAMES}
