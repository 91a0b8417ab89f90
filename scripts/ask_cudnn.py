"""Asks cuDNN whether it supports each form that the package sends it. Needs gcc, and no GPU.

The graphs follow XLA's (`stream_executor/cuda/cuda_dnn.cc`) as far as `check_support`. The step
after that, which compiles the kernel, needs a driver.
"""

import ctypes
import dataclasses
import importlib.metadata
import json
import math
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cudnn
import jax

from praxis_cudnn_attn.simulation.chips import GPUS, Gpu
from praxis_cudnn_attn.tools.cli import display
from scripts.cudnn_forms import OPTIONS, SIZES, Form, Sizes, collect

# If cuDNN accepts this, its answers mean nothing.
_CONTROL = Form(backward=True, sizes=Sizes(2, 512, 512, 4, 4, 512))
_DRIVER_USERS = ("libcudnn_graph.so.9", "libcudnn_engines_runtime_compiled.so.9")
_CUDA_ERROR_STUB_LIBRARY = 34


def load_stub_driver() -> None:
    """cuDNN looks up the driver's functions even when it is given the device's properties."""
    if not shutil.which("gcc"):
        sys.exit(
            "Expected gcc, to build a stand-in for the CUDA driver, and found none. Install it."
        )
    names = {
        name.decode()
        for file in importlib.metadata.files("nvidia-cudnn-cu12") or ()
        if file.name in _DRIVER_USERS
        for name in re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", file.read_binary())
    }
    source = "".join(
        f"int {name}(void) {{ return {_CUDA_ERROR_STUB_LIBRARY}; }}\n" for name in names
    )
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", str(library)]
        subprocess.run([*command, "-x", "c", "-"], input=source, text=True, check=True)
        ctypes.CDLL(str(library))  # later requests for this name get the copy that is loaded


def refusal(gpu: Gpu, form: Form) -> str | None:
    """cuDNN's reason for refusing `form`, or None if it has an engine for it."""
    graph = cudnn.pygraph(
        io_data_type={"bfloat16": cudnn.data_type.BFLOAT16, "float16": cudnn.data_type.HALF}[
            form.sizes.dtype
        ],
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        sm_version=10 * gpu.capability[0] + gpu.capability[1],
        device_property=cudnn.create_device_properties(json.dumps(_properties(gpu))),
    )
    _add_attention(graph, form)
    try:
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A])
        graph.check_support()
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
        return " ".join(str(error).split())
    return None


def _properties(gpu: Gpu) -> dict[str, Any]:
    """The chip, in cuDNN's own terms."""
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


@dataclasses.dataclass
class _Rows:
    """Tensors laid out as the queries or the keys are: `[B,T,N,H]` in memory, N before T here."""

    dim: list[int]
    offsets: Any  # None unless packed

    def shape(self, tensor: Any) -> Any:
        _, heads, length, head_dim = self.dim
        tensor.set_dim(self.dim)
        tensor.set_stride([length * heads * head_dim, head_dim, heads * head_dim, 1])
        return tensor if self.offsets is None else tensor.set_ragged_offset(self.offsets)

    def input(self, graph: Any) -> Any:
        return self.shape(_dense(graph, self.dim))


def _add_attention(graph: Any, form: Form) -> None:
    batch, q_len, kv_len, heads, kv_heads, head_dim, _ = form.sizes
    sequences, packed = batch * form.slots, form.slots > 1

    def integers(count: int) -> Any:
        return _dense(graph, [count, 1, 1, 1]).set_data_type(cudnn.data_type.INT32)

    queries, keys = (
        _Rows([sequences, count, length, head_dim], integers(sequences + 1) if packed else None)
        for count, length in ((heads, q_len), (kv_heads, kv_len))
    )
    inputs = queries.input(graph), keys.input(graph), keys.input(graph)
    settings = {
        "attn_scale": 1 / math.sqrt(head_dim),
        "use_causal_mask": form.causal,
        "sliding_window_length": form.window,
    }
    if form.padded or packed:  # XLA gives the packed layout a padding mask, whatever JAX asks for
        settings |= {
            "use_padding_mask": True,
            "seq_len_q": integers(sequences),
            "seq_len_kv": integers(sequences),
        }
    if form.bias:
        settings["bias"] = _dense(graph, form.bias)
        if form.bias_gradient:
            settings["dBias"] = _dense(graph, form.bias)

    stats_dim = [sequences, heads, q_len, 1]  # not ragged, even if packed
    if form.backward:
        stats = _dense(graph, stats_dim).set_data_type(cudnn.data_type.FLOAT)
        out, d_out = queries.input(graph), queries.input(graph)
        grads = graph.sdpa_backward(*inputs, out, d_out, stats, **settings)
        for rows, grad in zip((queries, keys, keys), grads, strict=True):
            rows.shape(grad).set_output(True)
    else:
        out, stats = graph.sdpa(*inputs, generate_stats=True, **settings)
        queries.shape(out).set_output(True)
        stats.set_dim(stats_dim).set_stride(_row_major(stats_dim))
        stats.set_data_type(cudnn.data_type.FLOAT).set_output(True)


def _dense(graph: Any, dim: Sequence[int]) -> Any:
    return graph.tensor(list(dim), _row_major(dim))


def _row_major(dim: Sequence[int]) -> list[int]:
    return [math.prod(dim[axis + 1 :]) for axis in range(len(dim))]


def _report(answers: dict[str, dict[Form, bool]]) -> None:
    def tally(chip: str, kind: str) -> str:
        accepted = [ok for form, ok in answers[chip].items() if kind in (form.kind, "all")]
        return f"{sum(accepted)} of {len(accepted)}" if accepted else "not sent"

    kinds = sorted({form.kind for forms in answers.values() for form in forms})
    display.table(
        f"Calls that cuDNN {cudnn.backend_version_string()} accepts, forward and backward",
        ["Form", *answers],
        [[kind, *(tally(chip, kind) for chip in answers)] for kind in [*kinds, "all"]],
    )


def main() -> int:
    jax.config.update("jax_platforms", "cpu")
    load_stub_driver()
    answers: dict[str, dict[Form, bool]] = {chip: {} for chip in GPUS}
    faults = []
    with display.progress() as say:
        for chip, gpu in GPUS.items():
            say(f"{chip}: tracing {len(SIZES) * len(OPTIONS)} inputs")
            if not refusal(gpu, _CONTROL):
                faults.append(f"{chip}: expected cuDNN to refuse {_CONTROL}, and it accepted it.")
            for sizes in SIZES:
                for form, options in collect(chip, sizes).items():
                    reason = refusal(gpu, form)
                    answers[chip][form] = reason is None
                    if reason:
                        faults.append(f"{chip}: {form}\n  from {sizes} {options}\n  {reason}")
            if {form.backward for form in answers[chip]} != {False, True}:
                faults.append(f"{chip}: expected the traces to hold cuDNN calls in both passes.")
    _report(answers)
    print("\n".join(faults) or "Head size 512, the control, was refused on every chip.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
