"""Devices that compile for a chip that is not here, and cannot run."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import topologies

from praxis_cudnn_attn.compat.private import Private
from praxis_cudnn_attn.simulation import targets
from praxis_cudnn_attn.simulation.chips import CUDNN_VERSION, GPUS, Gpu

_GPUS_PER_HOST = 8
_CUDA_VERSION = "12.9.0"  # with none, XLA keeps calls and conditionals out of command buffers

# The shape of the TPU slice that has each number of devices.
_TPU_SLICES = {4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}

# JAX's public ways to ask about a GPU start its backends, and it is then too late to choose them.
_HAS_GPU = Private("jax._src.hardware_utils", "has_visible_nvidia_gpu")


@contextlib.contextmanager
def compile_target(chip: str, devices: int = 1) -> Iterator[list[Any]]:
    """Yields compile-only devices, and chooses backends for them.

    With arguments placed on these devices, `jit(f).lower(...).compile()` gives the chip's real
    program and its memory, cuDNN's workspace included, on a machine that lacks the chip. Lower
    and compile inside the block, and run no attention there. With no GPU at all, set
    JAX_PLATFORMS=cpu, or JAX does not load its CUDA plugin. It raises while another thread
    simulates a GPU in another way.

    Args:
      chip: "a100", "h100" or "b200", which need a CUDA extra; or "v6e", which needs `tpu`.
      devices: How many devices to yield.
    """
    target = targets.simulated(chip, "compiled")
    if devices < 1:
        raise ValueError(f"Expected at least 1 device, got devices={devices}.")

    try:
        if chip in GPUS:
            all_devices = _gpu_devices(GPUS[chip], devices)
        else:
            all_devices = _tpu_devices(chip, devices)
    except (RuntimeError, NotImplementedError) as error:
        extra = "cuda12" if chip in GPUS else "tpu"
        raise RuntimeError(
            f"JAX cannot compile for {chip} here ({str(error).splitlines()[0]}). "
            f"Install this package's `{extra}` extra, and set JAX_PLATFORMS=cpu before JAX starts. "
            "The chip itself is not needed."
        ) from error

    with target.in_force():
        yield all_devices[:devices]


def _gpu_devices(gpu: Gpu, count: int) -> list[Any]:
    """Returns at least `count` compile-only GPUs. Beyond one host, they come in whole hosts."""
    jax.devices()  # loads the CUDA plugin
    hosts = math.ceil(count / _GPUS_PER_HOST)
    shape = f"1x{hosts}x{min(count, _GPUS_PER_HOST)}"
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_target_config(gpu), topology=shape
    )
    return list(topology.devices)


def _target_config(gpu: Gpu) -> str:
    """Describes the GPU to XLA, as the text of a `GpuTargetConfigProto`."""
    major, minor = gpu.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    cudnn_major = CUDNN_VERSION // 10_000
    cudnn_minor = CUDNN_VERSION // 100 % 100
    cudnn_patch = CUDNN_VERSION % 100
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.product}"
        dnn_version_info {{ major: {cudnn_major} minor: {cudnn_minor} patch: {cudnn_patch} }}
        gpu_device_info {{
          driver_version: "{_CUDA_VERSION}"  runtime_version: "{_CUDA_VERSION}"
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
    """Returns the compile-only devices of the smallest TPU slice that has `count` or more."""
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
    added = {name: value for name, value in offline.items() if name not in os.environ}
    os.environ.update(added)
    try:
        topology = topologies.get_topology_desc(f"{chip}:{_TPU_SLICES[size]}", platform="tpu")
    finally:
        for name in added:
            del os.environ[name]
    return list(topology.devices)


def may_have_gpu() -> bool:
    """Whether this machine has an NVIDIA GPU, or JAX cannot tell. Asking does not start JAX."""
    return not _HAS_GPU.exists() or bool(_HAS_GPU.get()())
