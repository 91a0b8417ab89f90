"""Helpers for your own tests: parity checks, and emulators of a GPU and a TPU on a CPU."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import jax

from praxis_cudnn_attn.attention.checks import self_check
from praxis_cudnn_attn.comparison import call_check
from praxis_cudnn_attn.comparison.witness import Checked, Witness
from praxis_cudnn_attn.compat import make_pax_importable
from praxis_cudnn_attn.simulation import chips, targets

__all__ = ["assert_matches_reference", "assert_matches_stock", "emulated_cudnn", "emulated_tpu"]


def assert_matches_stock(
    config: Any,
    *,
    backend: str | None = None,
    batch_size: int | None = None,
    seq_len: int = 320,
    require_gpu: bool = False,
    job_seq_len: int | None = None,
) -> Checked:
    """Checks a config's outputs and all gradients against stock Praxis, on this machine's kernel.

    It runs causal, padded and packed batches, each of which would show a wrong mask, on weights
    that give a trained model's logits. Each kind of layer that can decode also runs a prefill and
    steps, which are compared with its whole forward pass. The reference keeps your subclasses'
    overrides and variables. The limits are those of the `verify` command.

    Args:
      config: A `pax_fiddle.Config` of an attention layer, a `Transformer`, a stack, a language or
        sequence model, or a task. If it is not fused, `fuse_attention` converts it first.
      backend: Forces a backend.
      batch_size: By default 2, or what a pipeline's microbatches need.
      seq_len: The default is a few tiles long, and long enough for `auto` to fuse on a CPU.
      require_gpu: Whether to fail unless the kernel runs on a real GPU, and no self-check has
        passed over a better one.
      job_seq_len: The length of your job's rows. The short rows of the check then get the kernel
        and the tiles that those would, and a mask function is also checked on such a row.

    Returns:
      What ran, which is also logged. Its `backends` is a set of names.

    Raises:
      AssertionError: It names the kernel, the versions, the batch, the variable and the error.
    """
    witness = Witness(require_gpu, job_seq_len)
    # Loaded late, so that the rest of this module needs no Praxis.
    make_pax_importable()
    configs = importlib.import_module("praxis_cudnn_attn.comparison.configs")
    checked: Checked = configs.assert_matches_stock(
        config, backend=backend, batch_size=batch_size, seq_len=seq_len, witness=witness
    )
    return checked


def assert_matches_reference(
    query: Any, key: Any, value: Any, *, require_gpu: bool = False, **arguments: Any
) -> Checked:
    """Checks a call of `dot_product_attention` against plain attention in float32.

    It compares every result, and if the call has gradients, those of the queries, keys, values,
    bias and sinks. An error may be 0.03 of its array's size, or 0.005 in float32. The reference
    holds only a few queries' logits at a time, so the rows may have your job's length. If
    the logits are smaller than a trained model's, or too small for the cap to bend them, the call
    is checked again with larger queries. With dropout, its kernel runs, and drops nothing.

    Args:
      query: Your arrays. Random ones will do.
      key: See `query`.
      value: See `query`.
      require_gpu: As in `assert_matches_stock`.
      **arguments: The call's other arguments.

    Returns:
      As `assert_matches_stock`.

    Raises:
      AssertionError: It names the kernel, the versions, the array and the error.
    """
    return call_check.check({"query": query, "key": key, "value": value} | arguments, require_gpu)


@contextlib.contextmanager
def emulated_cudnn(gpu: str = "h100") -> Iterator[None]:
    """Chooses backends as on `gpu` ("a100", "h100" or "b200"), and runs them on the CPU.

    Only the kernels are replaced, so all that this package and JAX do around them is real.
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
    platform = jax.default_backend()
    if platform != "cpu":
        raise RuntimeError(
            f"Emulation runs on the CPU, but JAX is using the {platform}. Set JAX_PLATFORMS=cpu."
        )
    self_check.forget()  # a test may have changed the emulator
    with targets.simulated(chip, "emulated").in_force():
        yield
