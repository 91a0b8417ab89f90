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

# In every floating-point dtype that a kernel returns, a number made of this byte is NaN.
NAN_BYTE = 0xFF

# Constants of XLA's interface.
_METADATA_EXTENSION = 1
_INTERNAL_ERROR = 13
_FITS_COMMAND_BUFFERS = 1  # a handler's trait, which cuDNN's real calls have

# The size of an element, by XLA's number for its dtype. Those that are not here have one byte.
_ITEM_BYTES = {
    3: 2,  # int16
    4: 4,  # int32
    5: 8,  # int64
    7: 2,  # uint16
    8: 4,  # uint32
    9: 8,  # uint64
    10: 2,  # float16
    11: 4,  # float32
    12: 8,  # float64
    16: 2,  # bfloat16
}


class Buffer(NamedTuple):
    """The memory of one of a call's arguments or results."""

    address: int
    size: int  # in bytes

    def fill(self, byte: int) -> None:
        """Sets every byte of the memory."""
        ctypes.memset(self.address, byte, self.size)


class Call(NamedTuple):
    """What a registered function gets each time that a program calls it."""

    buffers: list[Buffer]  # the arguments, and then the results
    texts: dict[str, str]  # the attributes, all of which must be strings


def _struct(**fields: Any) -> Any:
    """Returns a ctypes structure that starts with its own size, as most of XLA's do."""
    all_fields = [("struct_size", c_size_t), *fields.items()]
    return type("Struct", (ctypes.Structure,), {"_fields_": all_fields})


class _Text(ctypes.Structure):
    _fields_ = [("start", c_void_p), ("size", c_size_t)]


# The structures of `c_api.h`, each only as far as the last field that we use.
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

# By name and platform. XLA holds only their addresses, so this keeps them alive.
_handlers: dict[tuple[str, str], Any] = {}


def register(name: str, function: Callable[[Call], None], platform: str = "cpu") -> None:
    """Makes `jax.ffi.ffi_call(name, …)` call `function` on this platform.

    If the name is already registered there, the first function stays.
    """

    def handle(frame_pointer: Any) -> int | None:
        """Returns the address of an error, or None for success."""
        frame = frame_pointer.contents
        api = frame.api.contents
        if frame.extension and frame.extension.contents.kind == _METADATA_EXTENSION:
            # XLA is only asking about the handler, and has nothing to run.
            metadata = frame.extension.contents.metadata.contents
            metadata.version = api.version
            metadata.traits = _FITS_COMMAND_BUFFERS
            return None

        try:
            function(read(frame))
        except BaseException:  # nothing can be raised through XLA's own frames
            error = _Error(
                struct_size=ctypes.sizeof(_Error),
                extension=None,
                message=traceback.format_exc().encode(),
                code=_INTERNAL_ERROR,
            )
            error_address: int = api.create_error(error)
            return error_address
        return None

    handler = ctypes.CFUNCTYPE(c_void_p, POINTER(Frame))(handle)
    is_first = _handlers.setdefault((name, platform), handler) is handler
    if is_first:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform=platform)


def read(frame: Any) -> Call:
    """Reads a call's buffers and attributes from the `Frame` that XLA gives to a handler."""
    buffers = _read_buffers(frame.arguments) + _read_buffers(frame.results)
    attributes = frame.attributes
    texts = {}
    for index in range(attributes.size):
        name = _read_text(attributes.names[index].contents)
        texts[name] = _read_text(attributes.values[index].contents)
    return Call(buffers, texts)


def _read_buffers(arguments_or_results: Any) -> list[Buffer]:
    buffers = []
    for index in range(arguments_or_results.size):
        array = arguments_or_results.buffers[index].contents
        element_count = math.prod(array.dims[: array.rank])
        buffers.append(Buffer(array.data, element_count * _ITEM_BYTES.get(array.dtype, 1)))
    return buffers


def _read_text(text: _Text) -> str:
    return ctypes.string_at(text.start, text.size).decode()
