"""For your own tests: parity with stock Praxis, and the accelerators' code paths on a CPU."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import jax

from praxis_cudnn_attn.attention import self_check
from praxis_cudnn_attn.simulation import chips, targets

__all__ = ["assert_matches_stock", "emulated_cudnn", "emulated_tpu"]


def assert_matches_stock(
    config: Any, *, backend: str | None = None, batch_size: int | None = None, seq_len: int = 320
) -> None:
    """Checks a config's outputs and all gradients against stock Praxis, on this machine's kernel.

    It runs causal, padded and packed batches, each of which would show a wrong mask. The reference
    keeps your subclasses' overrides and variables. The limits are those of the `verify` command.

    Args:
      config: A `pax_fiddle.Config` of an attention layer, a `Transformer`, a stack, a language or
        sequence model, or a task. If it is not fused, `fuse_attention` converts it first.
      backend: Forces a backend.
      batch_size: By default 2, or what a pipeline's microbatches need.
      seq_len: The default is a few tiles long, and long enough for `auto` to fuse on a CPU.

    Raises:
      AssertionError: It names the batch and the variable.
    """
    # Loaded late, so that emulation needs no Praxis.
    checks = importlib.import_module("praxis_cudnn_attn.comparison.configs")
    checks.assert_matches_stock(config, backend, batch_size, seq_len)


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
    self_check.forget()  # a test may have changed the emulator
    with targets.simulated(chip, "emulated").in_force():
        yield
