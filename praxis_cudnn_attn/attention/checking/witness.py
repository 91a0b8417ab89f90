"""Watches a parity check: which kernels really run in it, and on what."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jax import Array

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.checking import trial
from praxis_cudnn_attn.attention.common.log import logger
from praxis_cudnn_attn.attention.common.reporting import reporting
from praxis_cudnn_attn.attention.selection import Caller, Choice
from praxis_cudnn_attn.attention.self_check import store
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.attention.types import Problem

_GPU_KERNELS = frozenset({"cudnn", "triton"})
# With this many rows a cache is large, so a step of decoding gets its kernel, and is compared.
_ROWS_OF_A_SERVER = 2**16

_current: contextvars.ContextVar["Witness | None"] = contextvars.ContextVar("witness", default=None)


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
    """With `job_seq_len`, short rows get the forms and tiles that rows of that length would."""

    def __init__(self, require_gpu: bool, job_seq_len: int | None = None) -> None:
        if job_seq_len is not None and not (isinstance(job_seq_len, int) and job_seq_len > 0):
            raise ValueError(f"Expected job_seq_len to be a positive integer, got {job_seq_len!r}.")
        self.choices: list[Choice] = []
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

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The attention that is traced inside reports to this witness whenever it runs."""
        token = _current.set(self)
        try:
            with selection.watching(lambda _, choice, __: self.choices.append(choice)):
                yield
        finally:
            _current.reset(token)

    def verdict(self, failures: list[str], reference: str) -> Checked:
        """Raises `AssertionError` if there are failures, or if the GPU's kernel did not run."""
        for choice in self.choices:
            if not choice.is_fused:
                self._note(choice.problem, {choice.backend: 1})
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

    def _as_in_the_job(self, problem: Problem) -> Problem:
        length = self.job_seq_len
        if length is None:
            return problem
        if problem.is_decoding:
            length = max(length, problem.kv_len)
            return trial.resized(problem, batch=_ROWS_OF_A_SERVER, kv_len=length)
        return trial.resized(problem, q_len=length, kv_len=length)

    def _note(self, problem: Problem, shares: Mapping[str, Any]) -> None:
        names = self._ran_in_steps if problem.is_decoding else self._ran
        names.update(name for name, share in shares.items() if share > 0)


def choose(problem: Problem, caller: Caller) -> Choice:
    """As `selection.choose`, unless a witness asks for the choice of a longer job."""
    witness = _current.get()
    choice = selection.choose(witness._as_in_the_job(problem) if witness else problem, caller)
    route = choice.route.with_problem(choice.route.first.as_received(problem))
    return dataclasses.replace(choice, route=route)


def noted(out: Array, problem: Problem, shares: Callable[[], Mapping[str, Any]]) -> Array:
    """The same output. Which backend runs may depend on the data, so the program has to say."""
    witness = _current.get()
    if witness is None:
        return out
    return reporting(out, functools.partial(witness._note, problem), shares())
