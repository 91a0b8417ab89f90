"""Lets the real cuDNN compile its kernels for a chip that is not here."""

import ctypes
import functools
import importlib.metadata
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from praxis_cudnn_attn.attention.backends.cudnn import handler
from praxis_cudnn_attn.simulation.chips import Gpu

_DRIVER_USERS = ("libcudnn_graph.so.9", "libcudnn_engines_runtime_compiled.so.9")
_CUDA_ERROR_STUB_LIBRARY = 34
# cuDNN loads each kernel that it has compiled. The stub driver's functions for that pretend to
# succeed, and all its others fail.
_GIVES_A_HANDLE = re.compile("cuLibraryLoadData|cuLibraryGetKernel|cuKernelGetFunction")
_SUCCEEDS = re.compile("cuLibraryUnload|cu(Func|Kernel)[GS]etAttribute")


class RefusedError(Exception):
    """cuDNN has no plan for a graph."""


@functools.cache
def load_stub_driver() -> None:
    """Compiles and loads a stand-in for the CUDA driver, with each function that cuDNN names.

    cuDNN looks up the driver's functions even when it is given the device's properties.
    """
    names: set[str] = set()
    for file in _cudnn_files():
        if file.name in _DRIVER_USERS:
            symbols = re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", file.read_bytes())
            names.update(symbol.decode() for symbol in symbols)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", str(library)]
        source = "\n".join(map(_stub, names))
        subprocess.run([*command, "-x", "c", "-"], input=source, text=True, check=True)
        ctypes.CDLL(str(library))  # later requests for this name get the copy that is loaded


def _stub(name: str) -> str:
    """Returns the C source of one of the stub driver's functions."""
    if _GIVES_A_HANDLE.fullmatch(name):
        return f"int {name}(void **handle) {{ *handle = handle; return 0; }}"
    status = 0 if _SUCCEEDS.fullmatch(name) else _CUDA_ERROR_STUB_LIBRARY
    return f"int {name}(void) {{ return {status}; }}"


def _cudnn_files() -> list[Path]:
    return [Path(file.locate()) for file in importlib.metadata.files("nvidia-cudnn-cu12") or ()]


@functools.cache
def _handler() -> ctypes.CDLL:
    """Loads our native handler, on the real cuDNN and the stub driver."""
    load_stub_driver()
    cudnn_path = next(file for file in _cudnn_files() if file.name == "libcudnn.so.9")
    library = handler.open_library(str(cudnn_path))
    library.build_for.restype = ctypes.c_int64
    return library


class Plan(NamedTuple):
    """How cuDNN would run a graph."""

    workspace: int  # in bytes
    engine: str  # such as eng1
    knobs: str  # such as k24=7_k27=0


@functools.cache
def plan_for(description: str, gpu: Gpu) -> Plan:
    """Has the real handler build the plan of a graph, given as JSON. May raise `RefusedError`."""
    answer = ctypes.create_string_buffer(1000)  # gets the plan's name, or else the error
    chip = json.dumps(properties(gpu))
    workspace = _handler().build_for(
        description.encode(), chip.encode(), sm_version(gpu), answer, ctypes.c_size_t(len(answer))
    )
    if workspace < 0:
        raise RefusedError(answer.value.decode())
    engine, _, knobs = answer.value.decode().partition("_")
    return Plan(workspace, engine, knobs)


def sm_version(gpu: Gpu) -> int:
    """Returns the compute capability as one number, such as 90."""
    return 10 * gpu.capability[0] + gpu.capability[1]


def properties(gpu: Gpu) -> dict[str, Any]:
    """Describes the chip in the form of cuDNN's device properties."""
    major, minor = gpu.capability
    bus_bits = 5120  # cuDNN wants the bandwidth as a width and a clock
    return {
        "deviceName": gpu.product,
        "deviceVer": 100 * major + 10 * minor,
        "multiProcessorCount": gpu.multiprocessors,
        "smClockRateKHz": round(gpu.clock_ghz * 10**6),
        "memoryBusWidth": bus_bits,
        "memClockRateKHz": gpu.bandwidth_gb * 10**6 * 8 // (2 * bus_bits),
        "totalGlobalMem": gpu.memory_gib * 2**30,
        "l2CacheSize": gpu.l2_mib * 2**20,
        "maxSharedMemoryPerBlockOptin": (gpu.shared_kib - 1) * 1024,
        "maxSharedMemoryPerBlock": 48 * 1024,
        "reservedSharedMemoryPerBlock": 1024,
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "maxBlockSize": [1024, 1024, 64],
        "maxThreadsPerBlock": 1024,
        "maxThreadsPerSM": 2048,
        "maxCtasPerSM": 32,
        "maxRegistersPerSM": 65536,
        "regsPerBlock": 65536,
        "warpSize": 32,
        "supportCoopLaunch": 1,
        "driverVer": 12090,
        "cudaDeviceId": 0,
        "pciDeviceId": 0,
        "isTccDriver": 0,
    }
