"""Lets a program on the CPU call a Python function on its own buffers.

JAX's callbacks would do, but inside a call that the compiler partitions they crash the process.
So this is a handler for XLA's foreign function interface: see `xla/ffi/api/c_api.h`.
"""

import ctypes
import traceback
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import jax

_METADATA_EXTENSION, _INTERNAL_ERROR = 1, 13


def _struct(**fields: Any) -> Any:
    head = [("struct_size", c_size_t)]
    return type("Struct", (ctypes.Structure,), {"_fields_": head + list(fields.items())})


_Version = _struct(extension=c_void_p, major=c_int, minor=c_int)
_Error = _struct(extension=c_void_p, message=c_char_p, code=c_int)
_Api = _struct(
    extension=c_void_p,
    version=_Version,
    internal=c_void_p,
    create_error=ctypes.CFUNCTYPE(c_void_p, POINTER(_Error)),
)
_Extension = _struct(kind=c_int, next=c_void_p, metadata=POINTER(_struct(version=_Version)))
_Buffer = _struct(extension=c_void_p, dtype=c_int, data=c_void_p)
_Buffers = _struct(
    extension=c_void_p, size=c_int64, types=c_void_p, buffers=POINTER(POINTER(_Buffer))
)
_Frame = _struct(
    extension=POINTER(_Extension),
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    arguments=_Buffers,
    results=_Buffers,
)

_handlers: dict[str, Any] = {}  # XLA holds only their addresses


def register(name: str, function: Callable[[list[int]], None]) -> None:
    """`jax.ffi.ffi_call(name, …)` then calls `function` with the address of each buffer.

    The arguments come first, and then the results. A second function of the same name is ignored.
    """

    def handle(pointer: Any) -> int | None:
        frame = pointer.contents
        api = frame.api.contents
        if frame.extension and frame.extension.contents.kind == _METADATA_EXTENSION:
            frame.extension.contents.metadata.contents.version = api.version
            return None
        sides = frame.arguments, frame.results
        try:
            function([side.buffers[i].contents.data for side in sides for i in range(side.size)])
        except BaseException:  # nothing can be raised through XLA's own frames
            error = _Error(
                ctypes.sizeof(_Error), None, traceback.format_exc().encode(), _INTERNAL_ERROR
            )
            created: int = api.create_error(error)
            return created
        return None

    handler = ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))(handle)
    if _handlers.setdefault(name, handler) is handler:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
