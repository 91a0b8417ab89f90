"""Watches a parity check: which kernels really run in it, and on what."""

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

_one_check_at_a_time = threading.RLock()  # so that each puts back what it found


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
    """With `job_seq_len`, short rows get the route and the tiles that rows of that length would."""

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
        """The attention that is traced inside reports to this witness whenever it runs.

        Every call passes through the two functions that are wrapped meanwhile, whether a fused
        layer makes it or a user's own code. So the attention itself knows nothing of a check.
        """
        with (
            _one_check_at_a_time,
            _wrapped(selection, "choose", self._choose_as_in_the_job),
            _wrapped(AttentionPlan, "result", self._reported_result),
            selection.watching(lambda _, choice, __: self.choices.append(choice)),
        ):
            yield

    def _choose_as_in_the_job(self, choose: Any, problem: Problem, caller: Caller) -> Choice:
        length, job = self.job_seq_len, problem
        if length is not None and problem.is_decoding:
            job = problem.resized(batch=_ROWS_OF_A_SERVER, kv_len=max(length, problem.kv_len))
        elif length is not None:
            job = problem.resized(q_len=length, kv_len=length)
        choice: Choice = choose(job, caller)
        route = choice.route.with_problem(choice.route.first.as_received(problem))
        return dataclasses.replace(choice, route=route)

    @usual_promotion()
    def _reported_result(self, compute: Any, plan: AttentionPlan, *args: Any, **kwargs: Any) -> Any:
        """Which backend runs may depend on the data, so the program has to say."""
        result = compute(plan, *args, **kwargs)
        if not plan.choice.is_fused:
            return result
        listener = functools.partial(self._note, plan.choice)
        return result._replace(out=reporting(result.out, listener, plan.shares()))

    def verdict(self, failures: list[str], reference: str) -> Checked:
        """Raises `AssertionError` if there are failures, or if the GPU's kernel did not run."""
        for choice in self.choices:
            if not choice.is_fused:
                self._note(choice, {choice.backend: 1})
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

    def _note(self, choice: Choice, shares: Mapping[str, Any]) -> None:
        names = self._ran_in_steps if choice.problem.is_decoding else self._ran
        names.update(name for name, share in shares.items() if share > 0)


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In this thread, calls of `owner.name` go to `wrapper`, which gets the original first."""
    original, thread = getattr(owner, name), threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, call)
    try:
        yield
    finally:
        setattr(owner, name, original)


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
