"""What we run on, or compile for."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any, Literal
from unittest import mock

import jax
import jax.extend.backend
from jax.experimental import topologies

from praxis_cudnn_attn.compat import private as _jax

type Mode = Literal["real", "emulated", "compiled"]


@dataclasses.dataclass(frozen=True, order=True)
class Target:
    """The device for which backends are chosen."""

    platform: str  # "cpu", "cuda", "tpu", or another name of JAX's
    name: str
    capability: tuple[int, int] = (0, 0)
    mode: Mode = "real"
    cudnn_version: int | None = None  # as 92900 for 9.29.0

    def __str__(self) -> str:
        return self.name if self.mode == "real" else f"{self.name} ({self.mode})"


@dataclasses.dataclass(frozen=True)
class Gpu:
    """The data sheet figures that XLA needs to compile for a GPU."""

    product: str
    capability: tuple[int, int]
    multiprocessors: int
    lanes: int
    shared_kib: int
    l2_mib: int
    clock_ghz: float
    bandwidth_gb: int
    memory_gib: int  # what CUDA reports, rounded down, which is a little less than the name says


GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 64, 164, 40, 1.41, 2039, 79),
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 228, 50, 1.98, 3352, 79),
    "b200": Gpu("NVIDIA B200", (10, 0), 148, 128, 228, 126, 1.965, 7672, 178),
}
CHIPS = (*GPUS, "v6e")

_CUDNN_VERSION = 92900  # the pinned one, assumed for a GPU that is not here
_GPUS_PER_HOST = 8
_JAX_SHARE_OF_A_GPU = 0.75  # the default of XLA_PYTHON_CLIENT_MEM_FRACTION
_TPU_MEMORY_GIB = {"v6e": 31.25}
_TPU_SLICES = {4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}

# A JAX context is part of jit's cache key, so a function is traced anew for each target.
_chosen = jax.make_user_context(None)


def version_parts(cudnn_version: int) -> tuple[int, int, int]:
    return cudnn_version // 10_000, cudnn_version // 100 % 100, cudnn_version % 100


def chip_target(chip: str, mode: Mode) -> Target:
    if chip not in CHIPS:
        raise ValueError(f"Unknown target {chip!r}. Choose one of: {', '.join(CHIPS)}.")
    if chip in GPUS:
        return Target("cuda", chip, GPUS[chip].capability, mode, _CUDNN_VERSION)
    return Target("tpu", chip, mode=mode)


def memory_limit_gib(chip: str) -> float:
    """How much of the chip's memory JAX will use by default."""
    return _JAX_SHARE_OF_A_GPU * GPUS[chip].memory_gib if chip in GPUS else _TPU_MEMORY_GIB[chip]


def current_target() -> Target:
    target: Target = _chosen.value or _default_device()
    if target.platform != "cuda":
        return target
    return dataclasses.replace(target, cudnn_version=_jax.cudnn_version())


def _default_device() -> Target:
    device = jax.config.jax_default_device
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    if device.platform == "gpu" and "cuda" in device.client.platform_version.lower():
        major, minor = (int(part) for part in device.compute_capability.split("."))
        return Target("cuda", device.device_kind, (major, minor))
    return Target(device.platform, device.device_kind)


@contextlib.contextmanager
def acting_as(target: Target) -> Iterator[None]:
    """Chooses backends for `target`, and answers JAX's checks in its place if it is absent."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_chosen(target))
        if target.platform == "cuda" and target.mode != "real":
            version = target.cudnn_version or _CUDNN_VERSION
            stack.enter_context(_jax.answer_gpu_checks(target.capability, version))
        if target.platform == "cuda" and target.mode == "compiled":
            stack.enter_context(_jax.compile_without_cudnn())
            # tokamax and Mosaic GPU pick their kernels and instructions by the default device.
            device = _AbsentGpu(GPUS[target.name])
            stack.enter_context(
                mock.patch.object(jax.extend.backend, "get_default_device", lambda: device)
            )
        yield


class _AbsentGpu:
    platform = "gpu"

    def __init__(self, gpu: Gpu) -> None:
        self.device_kind = gpu.product
        self.compute_capability = "{}.{}".format(*gpu.capability)
        self.core_count = gpu.multiprocessors


@contextlib.contextmanager
def compile_target(chip: str, devices: int = 1) -> Iterator[list[Any]]:
    """Yields compile-only devices, and chooses backends for them.

    With arguments placed on these devices, `jit(f).lower(...).compile()` gives the chip's real
    program and its memory, on a machine that lacks the chip. Lower and compile inside the
    block, and run no attention there. With no GPU at all, set JAX_PLATFORMS=cpu, or JAX does not
    load its CUDA plugin. jaxlib compiles Mosaic kernels for only one kind of GPU in a process: the
    first.

    Args:
      chip: "a100", "h100" or "b200", which need a CUDA extra; or "v6e", which needs `tpu`.
      devices: How many devices to yield.
    """
    target = chip_target(chip, "compiled")
    if devices < 1:
        raise ValueError(f"Expected at least 1 device, got devices={devices}.")
    try:
        found = _gpu_devices(GPUS[chip], devices) if chip in GPUS else _tpu_devices(chip, devices)
    except (RuntimeError, NotImplementedError) as error:
        extra = "cuda12" if chip in GPUS else "tpu"
        raise RuntimeError(
            f"JAX cannot compile for {chip} here ({str(error).splitlines()[0]}). "
            f"Install this package's `{extra}` extra, and set JAX_PLATFORMS=cpu before JAX starts. "
            "The chip itself is not needed."
        ) from error
    with acting_as(target):
        yield found[:devices]


def _gpu_devices(gpu: Gpu, count: int) -> list[Any]:
    jax.devices()  # loads the CUDA plugin
    hosts = -(-count // _GPUS_PER_HOST)
    shape = f"1x{hosts}x{min(count, _GPUS_PER_HOST)}"
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_target_config(gpu), topology=shape
    )
    return list(topology.devices)


def _target_config(gpu: Gpu) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    major, minor = gpu.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    cudnn_major, cudnn_minor, cudnn_patch = version_parts(_CUDNN_VERSION)
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.product}"
        dnn_version_info {{ major: {cudnn_major} minor: {cudnn_minor} patch: {cudnn_patch} }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          core_count: {gpu.multiprocessors}
          fpus_per_core: {gpu.lanes}
          clock_rate_ghz: {gpu.clock_ghz}
          device_memory_size: {gpu.memory_gib * 2**30}
          memory_bandwidth: {gpu.bandwidth_gb * 10**9}
          l2_cache_size: {gpu.l2_mib * 2**20}
          shared_memory_per_core: {gpu.shared_kib * 1024}
          shared_memory_per_block_optin: {(gpu.shared_kib - 1) * 1024}
          shared_memory_per_block: {48 * 1024}
          registers_per_core_limit: 65536  registers_per_block_limit: 65536
          threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
          block_dim_limit_x: {2**31 - 1}  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        }}
    """


def _tpu_devices(chip: str, count: int) -> list[Any]:
    size = next((size for size in _TPU_SLICES if size >= count), None)
    if size is None:
        raise ValueError(f"A {chip} slice has at most {max(_TPU_SLICES)} devices, got {count}.")
    # Without these, libtpu asks a cloud metadata server where it is.
    offline = {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": f"{chip}-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    with mock.patch.dict(os.environ, offline | dict(os.environ)):
        topology = topologies.get_topology_desc(f"{chip}:{_TPU_SLICES[size]}", platform="tpu")
    return list(topology.devices)
