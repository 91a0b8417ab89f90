"""Watches a parity check: which kernels really run in it, and on what."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from praxis_cudnn_attn.attention.checks import store
from praxis_cudnn_attn.attention.common.log import logger
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.attention.target import current_target

_GPU_KERNELS = frozenset({"cudnn", "triton"})


@dataclasses.dataclass(frozen=True)
class Checked:
    """What a parity check ran.

    Attributes:
      backends: The names of the backends that ran on its data. Beside other calls, steps of
        decoding do not count.
      device: Such as "NVIDIA H100 80GB HBM3", or "h100 (emulated)".
      versions: Of this package, and of all that its kernels run on.
    """

    backends: frozenset[str]
    device: str
    versions: str

    def __str__(self) -> str:
        return f"{' and '.join(sorted(self.backends)) or 'no kernel'} on {self.device}"


class Witness:
    """Is told of each call in a check, and gives the verdict. `job_seq_len` is the user's."""

    def __init__(self, require_gpu: bool, job_seq_len: int | None = None) -> None:
        if job_seq_len is not None and not (isinstance(job_seq_len, int) and job_seq_len > 0):
            raise ValueError(f"Expected job_seq_len to be a positive integer, got {job_seq_len!r}.")
        self.choices: list[Choice] = []
        self._followed: set[Choice] = set()
        self._ran: set[str] = set()
        self._ran_in_steps: set[str] = set()
        self.job_seq_len = job_seq_len
        self._require_gpu = require_gpu
        self._target = current_target()
        if require_gpu and (self._target.platform != "cuda" or self._target.surroundings):
            raise AssertionError(
                f"Expected a real NVIDIA GPU, since require_gpu is set, got {self._target}. Run "
                "this where `praxis-cudnn-attn doctor` finds one, and outside any emulation."
            )

    def note_choice(self, choice: Choice) -> None:
        self.choices.append(choice)

    def listener(self, choice: Choice) -> Callable[[Mapping[str, Any]], None]:
        """Takes each backend's share of a call. That depends on the data, so only a run can say."""
        self._followed.add(choice)

        def note(shares: Mapping[str, Any]) -> None:
            self._note(choice, [name for name, share in shares.items() if share > 0])

        return note

    def verdict(self, failures: list[str], reference: str) -> Checked:
        """Raises `AssertionError` if there are failures, or if the GPU's kernel did not run."""
        for choice in self.choices:
            if choice not in self._followed:  # as a step of decoding, which has no switch
                self._note(choice, [choice.expected_backend])
        ran = frozenset(self._ran or self._ran_in_steps)
        checked = Checked(ran, str(self._target), store.versions(self._target))
        if failures:
            in_all = dataclasses.replace(checked, backends=ran | self._ran_in_steps)
            heading = f"{in_all} ({checked.versions}) differs from {reference}."
            raise AssertionError("\n".join([f"The attention of {heading}", *failures]))
        demoted = [
            c for c in self.choices if any(why.about == "self-check" for _, why in c.declined)
        ]
        if self._require_gpu and (demoted or not ran & _GPU_KERNELS):
            why = next(iter(demoted or self.choices), "No call reached the fused attention.")
            raise AssertionError(
                f"Expected the GPU's own kernel, since require_gpu is set, got {checked}. {why}"
            )
        forms = "; ".join(
            dict.fromkeys(f"{one.expected_backend}: {one.form}" for one in self.choices)
        )
        logger().info(f"Matches {reference}: {checked} ({forms}).")
        return checked

    def _note(self, choice: Choice, backends: list[str]) -> None:
        names = self._ran_in_steps if choice.problem.is_decoding else self._ran
        names.update(backends)


def reporting(array: Array, listener: Callable[[Any], None], report: Any) -> Array:
    """The same array. A program that computes it also gives `report` to `listener`.

    `jax.debug.callback` would be simpler, but Flax's `scan` refuses one that reads its carry.
    """

    def listen(report: Any) -> np.bool_:
        listener(report)
        return np.True_

    answer = jax.ShapeDtypeStruct((), bool)
    report = jax.lax.stop_gradient(report)
    was_heard = jax.pure_callback(listen, answer, report, vmap_method="sequential")
    return jnp.where(was_heard, array, jnp.nan)
