"""Lets a program on the CPU call a Python function on its own buffers.

JAX's callbacks would do, but inside a call that the compiler partitions they crash the process.
So this is a handler for XLA's foreign function interface: see `xla/ffi/api/c_api.h`.
"""

import ctypes
import math
import traceback
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any, NamedTuple

import jax

_METADATA_EXTENSION, _INTERNAL_ERROR = 1, 13
_FITS_COMMAND_BUFFERS = 1  # a trait, which cuDNN's real calls have
# By XLA's number for a dtype. Those that are not here have one byte.
_ITEM_BYTES = {3: 2, 4: 4, 5: 8, 7: 2, 8: 4, 9: 8, 10: 2, 11: 4, 12: 8, 16: 2}


class Buffer(NamedTuple):
    address: int
    size: int  # in bytes


class Call(NamedTuple):
    buffers: list[Buffer]  # the arguments, and then the results
    texts: dict[str, str]  # the attributes, all of which must be strings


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
_Metadata = _struct(version=_Version, traits=c_uint32)
_Extension = _struct(kind=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_Buffer = _struct(
    extension=c_void_p, dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64)
)
_Buffers = _struct(
    extension=c_void_p, size=c_int64, types=c_void_p, buffers=POINTER(POINTER(_Buffer))
)
_Text = type("Text", (ctypes.Structure,), {"_fields_": [("start", c_void_p), ("size", c_size_t)]})
_Attributes = _struct(
    extension=c_void_p,
    size=c_int64,
    types=c_void_p,
    names=POINTER(POINTER(_Text)),
    values=POINTER(POINTER(_Text)),
)
Frame = _struct(
    extension=POINTER(_Extension),
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    arguments=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)

_handlers: dict[tuple[str, str], Any] = {}  # XLA holds only their addresses


def register(name: str, function: Callable[[Call], None], platform: str = "cpu") -> None:
    """`jax.ffi.ffi_call(name, …)` then calls `function`. A second of the same name is ignored."""

    def handle(pointer: Any) -> int | None:
        frame = pointer.contents
        api = frame.api.contents
        if frame.extension and frame.extension.contents.kind == _METADATA_EXTENSION:
            metadata = frame.extension.contents.metadata.contents
            metadata.version, metadata.traits = api.version, _FITS_COMMAND_BUFFERS
            return None
        try:
            function(read(frame))
        except BaseException:  # nothing can be raised through XLA's own frames
            error = _Error(
                ctypes.sizeof(_Error), None, traceback.format_exc().encode(), _INTERNAL_ERROR
            )
            created: int = api.create_error(error)
            return created
        return None

    handler = ctypes.CFUNCTYPE(c_void_p, POINTER(Frame))(handle)
    if _handlers.setdefault((name, platform), handler) is handler:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform=platform)


def read(frame: Any) -> Call:
    def buffer(one: Any) -> Buffer:
        return Buffer(one.data, math.prod(one.dims[: one.rank]) * _ITEM_BYTES.get(one.dtype, 1))

    def text(pointer: Any) -> str:
        return ctypes.string_at(pointer.contents.start, pointer.contents.size).decode()

    sides, given = (frame.arguments, frame.results), frame.attributes
    return Call(
        [buffer(side.buffers[i].contents) for side in sides for i in range(side.size)],
        {text(given.names[i]): text(given.values[i]) for i in range(given.size)},
    )
