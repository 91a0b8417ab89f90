"""Stands in for cuDNN's library and CUDA's driver, so that the real handler runs on a CPU.

XLA makes the calls, with its own frames. Only the stream is made up, since a CPU has none. Use it
in a process of its own: it takes the name of the driver's library.
"""

import collections
import ctypes
import importlib.metadata
import itertools
import json
import re
import subprocess
import tempfile
import threading
from ctypes import POINTER, c_int, c_int64, c_void_p
from pathlib import Path

import jax

from praxis_cudnn_attn.attention.backends.cudnn import handler
from praxis_cudnn_attn.simulation import cudnn_graph, ffi

_FUNCTION = ctypes.CFUNCTYPE(c_int64, *[c_int64] * 6)
_HANDLER = ctypes.CFUNCTYPE(c_void_p, POINTER(ffi.Frame))
_STREAM_GET_IN_THE_API, _STREAM_IN_ITS_ARGUMENTS = 10, 3  # in words: see xla/ffi/api/c_api.h
_INITIALIZE = 2
_NOT_SUPPORTED = 3000
_OWN_STREAM = 99
_CAPTURING = 200  # more than the device's own stream
_UNREADABLE = 2**55  # a host that reads at an address this much higher crashes


def _enum_names(prefix):
    """Returns cuDNN's own names for the numbers of one of its enumerations."""
    files = importlib.metadata.files("nvidia-cudnn-cu12")
    header = next(file for file in files if file.name == "cudnn_graph_v9.h").read_text()
    entries = re.findall(rf"\b{prefix}(\w+)\s+(?:CUDNN_DEPRECATED_ENUM\s+)?= (\d+)", header)
    return {int(number): name for name, number in entries}


_ATTRIBUTES, _MODES = _enum_names("CUDNN_ATTR_"), _enum_names("CUDNN_POINTWISE_")
_FOUR_BYTES = re.compile("DATA_TYPE|_MODE|MATH_PREC")


def _store(address, value, kind=c_int64):
    kind.from_address(address).value = value


def _move_buffers(frame, distance):
    for side in (frame.arguments, frame.results):
        for place in range(side.size):
            side.buffers[place].contents.data += distance


class StandIn:
    """A fake of both libraries, whose functions are the methods that start with `cu`.

    The first element of the queries picks the device: 0 if it is zero, and otherwise 1. A device's
    stream is 100 plus its number, and its context is 200 plus its number.

    With `recorded` set to a dictionary, it acts as XLA does in a command buffer. The handler is
    called only for new addresses, on a stream that records. The emulator then runs that recording.
    """

    def __init__(self):
        self.needs_workspace = 0
        self.fails = None
        self.recorded = None
        self.handles = {}
        self.plans = []
        self.calls = []
        self._descriptors = collections.defaultdict(dict)
        self._numbers = itertools.count(1000)
        self._thread = threading.local()
        self._streams = {}
        self._message = ctypes.create_string_buffer(b"the stand-in was told to fail")
        self._handler = handler.open_library(str(self._build_library()))
        self._forwarder = _HANDLER(self._forward)
        jax.ffi.register_ffi_target(handler.TARGET, jax.ffi.pycapsule(self._forwarder), "cpu")
        cudnn_graph.register = lambda: None

    @property
    def contexts(self):
        """This thread's stack of CUDA contexts."""
        return self._thread.__dict__.setdefault("contexts", [])

    def _build_library(self):
        """Compiles a library whose functions call our methods, and returns its path."""
        names = [name for name in dir(self) if name.startswith("cu")]
        words = ", ".join(f"long {letter}" for letter in "abcdef")
        source = "".join(
            f"long (*to_{name})({words});"
            f"long {name}({words}) {{ return to_{name}(a, b, c, d, e, f); }}"
            for name in names
        )
        self._folder = tempfile.TemporaryDirectory()
        path = Path(self._folder.name, "libcuda.so.1")
        command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        library = ctypes.CDLL(str(path))
        self._functions = [_FUNCTION(self._as_c_function(name)) for name in names]
        for name, function in zip(names, self._functions, strict=True):
            c_void_p.in_dll(library, f"to_{name}").value = ctypes.cast(function, c_void_p).value
        return path

    def _as_c_function(self, name):
        """Wraps a method so that it returns a status, which is an error if `fails` names it."""
        method = getattr(self, name)

        def function(*words):
            getattr(self._thread, "call", {}).get("while recording", set()).add(name)
            if self.fails == name:
                return _NOT_SUPPORTED
            return method(*words) or 0  # a method that returns nothing has succeeded

        return function

    def _forward(self, pointer):
        """Passes one of XLA's calls on to the real handler, and notes it in `calls`."""
        frame = pointer.contents
        initialize = _HANDLER(("initialize", self._handler))
        execute = _HANDLER(("execute", self._handler))
        if frame.extension:  # XLA asks for the handler's version and traits
            error = execute(pointer)
            self.traits = frame.extension.contents.metadata.contents.traits
            return error
        call = ffi.read(frame)
        graph = json.loads(call.texts["graph"])
        query = next(tensor["buffer"] for tensor in graph["tensors"] if tensor["name"] == "query")
        device = ctypes.c_uint16.from_address(call.buffers[query].address).value > 0

        stream = 100 + device
        if self.recorded is not None and str(call) in self.recorded:
            return self._replay(call)

        @ctypes.CFUNCTYPE(c_void_p, POINTER(c_int64))
        def get_stream(arguments):
            arguments[_STREAM_IN_ITS_ARGUMENTS] = stream

        # The handler gets a copy of XLA's frame, whose API answers with that stream.
        size = frame.api.contents.struct_size
        api = (c_void_p * 64).from_buffer_copy(ctypes.string_at(frame.api, size).ljust(512, b"\0"))
        api[_STREAM_GET_IN_THE_API] = ctypes.cast(get_stream, c_void_p).value
        copy = ctypes.create_string_buffer(ctypes.string_at(pointer, frame.struct_size), 512)
        our_frame = ctypes.cast(copy, POINTER(ffi.Frame))
        our_frame.contents.api = ctypes.cast(api, type(frame.api))
        self._thread.call = {"graph": graph, "buffers": call.buffers, "device": int(device)}
        self.calls.append(self._thread.call)
        our_frame.contents.stage = _INITIALIZE
        error = initialize(our_frame)
        self._thread.call["was_built_early"] = len(self.plans)
        our_frame.contents.stage = frame.stage
        if self.recorded is None:
            error = error or execute(our_frame)
            self._thread.call["contexts_left"] = list(self.contexts)
            return error

        stream += _CAPTURING
        self._thread.call["while recording"] = set()
        _move_buffers(frame, _UNREADABLE)
        error = error or execute(our_frame)
        _move_buffers(frame, -_UNREADABLE)
        self.recorded[str(call)] = self._thread.call
        return error or self._replay(call)

    def _replay(self, call):
        """Runs the graph on the pointers that cuDNN was given when the call was recorded."""
        recording = self.recorded[str(call)]
        recording["replays"] = recording.get("replays", 0) + 1
        buffers = {}
        for number, tensor in enumerate(recording["graph"]["tensors"], 1):
            address = recording["pointers"][number] - tensor["byte"] - _UNREADABLE
            buffers[tensor["buffer"]] = call.buffers[tensor["buffer"]]._replace(address=address)
        cudnn_graph.run(recording["graph"], buffers)

    def cuStreamGetCtx(self, stream, context, *_):
        _store(context, stream % _CAPTURING + 100)

    def cuCtxPushCurrent_v2(self, context, *_):
        self.contexts.append(context)

    def cuCtxPopCurrent_v2(self, context, *_):
        _store(context, self.contexts.pop())

    def cuCtxGetDevice(self, device, *_):
        _store(device, self.contexts[-1] - 200, c_int)

    def cuDeviceGetAttribute(self, value, attribute, *_):
        _store(value, {75: 9, 76: 0}[attribute & 0xFFFF], c_int)  # the compute capability

    def cuStreamCreate(self, stream, *_):
        _store(stream, _OWN_STREAM)

    def cuStreamBeginCapture_v2(self, stream, *_):
        self._thread.call["capturing"] = stream

    def cuStreamEndCapture(self, stream, recorded, *_):
        del self._thread.call["capturing"]
        _store(recorded, 1)

    def cuGraphDestroy(self, *_):
        pass

    def cuStreamDestroy_v2(self, *_):
        pass

    def cudnnGetVersion(self, *_):
        return 92900

    def cudnnGetCudartVersion(self, *_):
        return 12090

    def cudnnGetErrorString(self, *_):
        return ctypes.addressof(self._message)

    def cudnnGetLastErrorString(self, text, *_):
        ctypes.memmove(text, self._message, len(self._message))

    def cudnnCreate(self, handle, *_):
        number = next(self._numbers)
        self.handles[number] = self.contexts[-1]
        _store(handle, number)

    def cudnnSetStream(self, handle, stream, *_):
        self._streams[handle] = stream

    def cudnnGetStream(self, handle, stream, *_):
        _store(stream, self._streams.get(handle, 0))

    def cudnnBackendCreateDescriptor(self, kind, descriptor, *_):
        _store(descriptor, next(self._numbers))

    def cudnnBackendDestroyDescriptor(self, *_):
        pass

    def cudnnBackendSetAttribute(self, descriptor, attribute, kind, count, values, *_):
        name = _ATTRIBUTES[attribute & 0xFFFF]
        element = c_int if _FOUR_BYTES.search(name) else c_int64
        self._descriptors[descriptor][name] = (element * count).from_address(values)[:count]

    def cudnnBackendFinalize(self, descriptor, *_):
        if "EXECUTION_PLAN_ENGINE_CONFIG" in self._descriptors[descriptor]:
            self.plans.append(descriptor)
        elif "OPERATIONGRAPH_OPS" in self._descriptors[descriptor]:
            self._thread.call["told"] = self._describe_graph(descriptor)

    def cudnnBackendGetAttribute(self, descriptor, attribute, kind, room, count, values):
        name = _ATTRIBUTES[attribute & 0xFFFF]
        if count:
            _store(count, name in ("ENGINEHEUR_RESULTS", "ENGINECFG_ENGINE"))
        if name.endswith("WORKSPACE_SIZE"):
            _store(values, self.needs_workspace)
        elif name.endswith("SHARED_MEMORY_USED"):
            _store(values, 0, c_int)

    def cudnnBackendExecute(self, handle, plan, pack, *_):
        if self._streams[handle] == self._thread.call.get("capturing"):
            self._thread.call["rehearsed"] = plan
            return
        attributes = self._descriptors[pack]
        pointers = zip(
            attributes["VARIANT_PACK_UNIQUE_IDS"],
            attributes["VARIANT_PACK_DATA_POINTERS"],
            strict=True,
        )
        self._thread.call |= {
            "pointers": dict(pointers),
            "workspace": attributes["VARIANT_PACK_WORKSPACE"][0],
            "stream": self._streams[handle],
            "context": self.contexts[-1],
            "handle's context": self.handles[handle],
            "plan": plan,
        }

    def _describe_graph(self, graph):
        """Returns each tensor's axes and offsets by its number, and the operations on logits."""
        tensors = {}
        modes = []
        for operation in self._descriptors[graph]["OPERATIONGRAPH_OPS"]:
            if "OPERATION_DIAGONAL_BAND_MASK_XDESC" in self._descriptors[operation]:
                modes.append("BAND")
            for name, (number, *_) in list(self._descriptors[operation].items()):
                part = self._descriptors.get(number, {}) if "DESC" in name else {}
                modes += [_MODES[mode] for mode in part.get("POINTWISE_MODE", ())]
                if "TENSOR_UNIQUE_ID" in part:
                    offsets = part.get("TENSOR_RAGGED_OFFSET_DESC")
                    if offsets:
                        offsets = self._descriptors[offsets[0]]["TENSOR_UNIQUE_ID"][0]
                    axes = zip(part["TENSOR_DIMENSIONS"], part["TENSOR_STRIDES"], strict=True)
                    tensors[part["TENSOR_UNIQUE_ID"][0]] = sorted(axes), offsets
        return {"tensors": tensors, "modes": modes}
