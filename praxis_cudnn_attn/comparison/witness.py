"""Records which kernels really run in a parity check, and gives the check's verdict.

A check that passes says little if its data took another kernel than the job's will. The kernel can
depend on the data, so the compiled program itself reports it.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.checks import store
from praxis_cudnn_attn.attention.common.log import logger
from praxis_cudnn_attn.attention.common.strictness import usual_promotion
from praxis_cudnn_attn.attention.plan import AttentionPlan
from praxis_cudnn_attn.attention.selection import Caller, Choice
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.attention.types import Problem

_GPU_KERNELS = frozenset({"cudnn", "triton"})
# With this many rows a cache is large, so a step of decoding gets its kernel, and is compared.
_ROWS_OF_A_SERVER = 2**16

_one_check_at_a_time = threading.RLock()  # so that each restores the functions that it wrapped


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
    """Watches the attention calls of one parity check.

    Args:
      require_gpu: Whether the check fails unless cuDNN or Triton runs on a real GPU, and no kernel
        has failed its self-check.
      job_seq_len: If set, short rows get the route and the tiles that rows of this length would.

    Attributes:
      choices: The choice of backend for each call that has been traced, in order.
    """

    def __init__(self, require_gpu: bool, job_seq_len: int | None = None) -> None:
        if job_seq_len is not None and not (isinstance(job_seq_len, int) and job_seq_len > 0):
            raise ValueError(f"Expected job_seq_len to be a positive integer, got {job_seq_len!r}.")
        self.choices: list[Choice] = []
        self.job_seq_len = job_seq_len
        self._require_gpu = require_gpu
        self._target = current_target()
        # The names of the backends that have run, outside and inside steps of decoding.
        self._ran: set[str] = set()
        self._ran_in_steps: set[str] = set()

        if require_gpu and (self._target.platform != "cuda" or self._target.surroundings):
            raise AssertionError(
                f"Expected a real NVIDIA GPU, since require_gpu is set, got {self._target}. Run "
                "this where `praxis-cudnn-attn doctor` finds one, and outside any emulation."
            )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Makes the attention that is traced inside report to this witness whenever it runs.

        Every call passes through the two functions that are wrapped meanwhile, whether a fused
        layer makes it or a user's own code. So the attention itself knows nothing of a check.
        """
        with (
            _one_check_at_a_time,
            _wrapped(selection, "choose", self._choose_as_in_the_job),
            _wrapped(AttentionPlan, "result", self._result_with_a_report),
            selection.watching(lambda _caller, choice, _mask: self.choices.append(choice)),
        ):
            yield

    def _choose_as_in_the_job(self, choose: Any, problem: Problem, caller: Caller) -> Choice:
        """Wraps `selection.choose`, to give a call the route that the job's sizes would get."""
        length = self.job_seq_len
        if length is None:
            job = problem
        elif problem.is_decoding:
            job = problem.resized(batch=_ROWS_OF_A_SERVER, kv_len=max(length, problem.kv_len))
        else:
            job = problem.resized(q_len=length, kv_len=length)
        choice: Choice = choose(job, caller)
        route = choice.route.with_problem(choice.route.first_backend.as_received(problem))
        return dataclasses.replace(choice, route=route)

    @usual_promotion()
    def _result_with_a_report(
        self, compute: Any, plan: AttentionPlan, *args: Any, **kwargs: Any
    ) -> Any:
        """Wraps `AttentionPlan.result`, so that the program reports which backends it runs."""
        result = compute(plan, *args, **kwargs)
        if not plan.choice.is_fused:
            return result
        listener = functools.partial(self._note_backends, plan.choice)
        return result._replace(out=attach_report(result.out, listener, plan.backend_fractions()))

    def verdict(self, failures: list[str], reference: str) -> Checked:
        """Ends the check, and logs and returns what ran.

        Args:
          failures: A sentence for each thing that the check found wrong.
          reference: What the attention was compared with, in words.

        Raises:
          AssertionError: If there are failures, or if `require_gpu` is set and is not met.
        """
        for choice in self.choices:
            if not choice.is_fused:  # stock attention sends no report
                self._note_backends(choice, {choice.backend: 1})
        backends = frozenset(self._ran or self._ran_in_steps)
        checked = Checked(backends, str(self._target), store.versions(self._target))

        if failures:
            with_steps = dataclasses.replace(checked, backends=backends | self._ran_in_steps)
            heading = (
                f"The attention of {with_steps} ({checked.versions}) differs from {reference}."
            )
            raise AssertionError("\n".join([heading, *failures]))
        if self._require_gpu:
            self._assert_a_gpu_kernel_ran(checked)

        forms = [f"{choice.expected_backend}: {choice.form}" for choice in self.choices]
        distinct_forms = "; ".join(dict.fromkeys(forms))
        logger().info(f"Matches {reference}: {checked} ({distinct_forms}).")
        return checked

    def _assert_a_gpu_kernel_ran(self, checked: Checked) -> None:
        """Raises if no GPU kernel ran, or if a better one was passed over by its self-check."""
        demoted = [choice for choice in self.choices if _failed_a_self_check(choice)]
        if checked.backends & _GPU_KERNELS and not demoted:
            return
        suspects = demoted or self.choices
        explanation = suspects[0] if suspects else "No call reached the fused attention."
        raise AssertionError(
            f"Expected the GPU's own kernel, since require_gpu is set, got {checked}. {explanation}"
        )

    def _note_backends(self, choice: Choice, shares: Mapping[str, Any]) -> None:
        """Records the backends that ran some share of a call."""
        names = self._ran_in_steps if choice.problem.is_decoding else self._ran
        names.update(name for name, share in shares.items() if share > 0)


def _failed_a_self_check(choice: Choice) -> bool:
    """Returns whether any backend was declined for this call because it failed its self-check."""
    return any(refusal.about == "self-check" for _, refusal in choice.declined)


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends this thread's calls of `owner.name` to `wrapper(original, *args, **kwargs)`."""
    original = getattr(owner, name)
    thread = threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, call)
    try:
        yield
    finally:
        setattr(owner, name, original)


def attach_report(array: Array, listener: Callable[[Any], None], report: Any) -> Array:
    """Returns the array unchanged, but a program that computes it also calls `listener(report)`.

    `jax.debug.callback` would be simpler, but Flax's `scan` refuses one that reads its carry.
    """

    def listen(report: Any) -> np.bool_:
        listener(report)
        return np.True_

    answer = jax.ShapeDtypeStruct((), bool)
    report = jax.lax.stop_gradient(report)
    was_heard = jax.pure_callback(listen, answer, report, vmap_method="sequential")
    # The array must depend on the callback, or the compiler would remove that.
    return jnp.where(was_heard, array, jnp.nan)
