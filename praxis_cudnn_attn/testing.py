"""Runs the accelerators' code paths on a CPU, for tests."""

import contextlib
from collections.abc import Iterator

import jax

from praxis_cudnn_attn.simulation import chips, targets

__all__ = ["emulated_cudnn", "emulated_tpu"]


@contextlib.contextmanager
def emulated_cudnn(gpu: str = "h100") -> Iterator[None]:
    """Chooses backends as on `gpu` ("a100", "h100" or "b200"), and runs them on the CPU.

    Only the kernels are replaced, so all that this package, JAX and tokamax do around them is real.
    This checks results, and says nothing about speed.
    """
    if gpu not in chips.GPUS:
        raise ValueError(f"Unknown GPU {gpu!r}. Choose one of: {', '.join(chips.GPUS)}.")
    with _emulating(gpu):
        yield


def emulated_tpu() -> contextlib.AbstractContextManager[None]:
    """Chooses backends as on a v6e, and runs Splash in Pallas's interpreter."""
    return _emulating("v6e")


@contextlib.contextmanager
def _emulating(chip: str) -> Iterator[None]:
    if (platform := jax.default_backend()) != "cpu":
        raise RuntimeError(
            f"Emulation runs on the CPU, but JAX is using the {platform}. Set JAX_PLATFORMS=cpu."
        )
    with targets.simulated(chip, "emulated").in_force():
        yield
