"""The data sheets of the chips that can be simulated. This file does not import JAX."""

import dataclasses

CUDNN_VERSION = 92900  # 9.29.0, the pinned one, which is assumed for a GPU that is not here

_JAX_SHARE_OF_A_GPU = 0.75  # the default of XLA_PYTHON_CLIENT_MEM_FRACTION
_TPU_MEMORY_GIB = {"v6e": 31.25}


@dataclasses.dataclass(frozen=True)
class Gpu:
    """The figures from a GPU's data sheet, for compiling and for estimating times."""

    product: str
    capability: tuple[int, int]  # CUDA's compute capability
    multiprocessors: int
    lanes: int  # floating-point units in each multiprocessor
    shared_kib: int  # shared memory in each multiprocessor
    l2_mib: int
    clock_ghz: float
    bandwidth_gb: int  # of the memory, per second
    memory_gib: int  # what CUDA reports, rounded down, which is a little less than the name says
    teraflops: int = 0  # of dense products in 16 bits

    def flops_a_second(self, bits: int) -> float:
        """Returns the peak rate of matrix products, for numbers of this many bits.

        TF32, which counts as 32 bits, has half the rate of 16 bits, and 8 bits have twice.
        """
        return self.teraflops * 1e12 * 16 / bits


GPUS = {
    "a100": Gpu(
        product="NVIDIA A100-SXM4-80GB",
        capability=(8, 0),
        multiprocessors=108,
        lanes=64,
        shared_kib=164,
        l2_mib=40,
        clock_ghz=1.41,
        bandwidth_gb=2039,
        memory_gib=79,
        teraflops=312,
    ),
    "h100": Gpu(
        product="NVIDIA H100 80GB HBM3",
        capability=(9, 0),
        multiprocessors=132,
        lanes=128,
        shared_kib=228,
        l2_mib=50,
        clock_ghz=1.98,
        bandwidth_gb=3352,
        memory_gib=79,
        teraflops=989,
    ),
    "b200": Gpu(
        product="NVIDIA B200",
        capability=(10, 0),
        multiprocessors=148,
        lanes=128,
        shared_kib=228,
        l2_mib=126,
        clock_ghz=1.965,
        bandwidth_gb=7672,
        memory_gib=178,
        teraflops=2250,
    ),
}
CHIPS = (*GPUS, *_TPU_MEMORY_GIB)


def memory_limit_gib(chip: str) -> float:
    """Returns how much of the chip's memory JAX will use by default."""
    if chip in GPUS:
        return _JAX_SHARE_OF_A_GPU * GPUS[chip].memory_gib
    return _TPU_MEMORY_GIB[chip]
