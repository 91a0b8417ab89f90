"""What a row of the table of forms says."""

import abc
import dataclasses
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from jax import Array

from praxis_cudnn_attn.attention.kernels import Kernel, Prepare
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.tuning import Tuned
from praxis_cudnn_attn.attention.types import Operands, Problem, Refusal


class Share(NamedTuple):
    """What one kernel is built for: a device's share of a call, or a part of that share.

    Read sizes from `operands`, and the mask's parts from `mask`. Under `vmap`, on a ring, and where
    the compiler divides the work, they are not those of `problem`.
    """

    problem: Problem
    tuned: Tuned
    mask: Mask
    operands: Operands
    prepare: Prepare  # dispatches again, for a form that cuts its share into parts
    is_a_branch: bool  # whether the program holds other forms too
    ahead: Kernel | None = None  # for `build`, from the same form's `ahead`


class Contest(NamedTuple):
    """What `auto` weighs a form against."""

    rival: str | None  # the backend that is made for this device and takes any data, if one can run
    is_measured: bool  # whether a tuning file puts this form's backend first


@dataclasses.dataclass(frozen=True)
class Form(abc.ABC):
    """One way to run a call. Its methods are in the order in which they are asked.

    The first of a backend's forms that `is_for` a problem *leads*. If it cannot run, or `auto`
    passes over it, the whole backend is declined. Any later form is only left out.

    Attributes:
      backend: The backend whose kernel it builds. That says which calls it can be given at all.
      label: Tells it from its backend's other forms, in reports.
      skips_hidden_tiles: Whether a mask that hides everything costs it next to nothing.
    """

    backend: ClassVar[str]
    label: ClassVar[str] = ""
    skips_hidden_tiles: ClassVar[bool] = True

    def __str__(self) -> str:
        return f"{self.backend} {self.label}".rstrip()

    def why_unsuited(self, problem: Problem) -> Refusal | None:
        """Why it is not made for this kind of call. A tuning file's order overrules this."""
        return None

    def is_for(self, problem: Problem) -> bool:
        """Whether any data of this problem could need it."""
        return True

    def needs_the_handler(self, problem: Problem) -> bool:
        """Whether it runs native code of ours. If a self-check fails, the rest are tried alone."""
        return False

    def refusals(self, problem: Problem) -> Iterable[Refusal]:
        """Why it cannot run, beyond what its backend says."""
        return ()

    def why_auto_skips(self, problem: Problem, contest: Contest) -> Refusal | None:
        """Why `auto` prefers another form, although this one would be exact."""
        return None

    def takes_any_data(self, problem: Problem) -> bool:
        """Whether it fits whatever the arrays hold, so that no later form is needed."""
        return True

    def most_documents(self, problem: Problem) -> int | None:
        """For each row, on average, if there is a limit."""
        return None

    @abc.abstractmethod
    def describe(self, problem: Problem) -> str:
        """How the mask reaches the kernel, in a few words for the log."""

    def fits(self, share: Share) -> Array | bool:
        """Whether it is exact on this data. A plain bool settles that while tracing."""
        return True

    def ahead(self, share: Share) -> Kernel | None:
        """What to build before the switch, where XLA can share one pass's work with the next."""
        return None

    @abc.abstractmethod
    def build(self, share: Share) -> Kernel:
        """Called once for each pass, inside this form's branch of the switch."""

    def logits_computed(self, share: Share) -> dict[str, Array]:
        """For one head, by the name of each sweep. Empty if its tiles are not known."""
        return {}

    def passed_over(self, reason: str) -> Refusal:
        return Refusal(reason, f"use backend={self.backend!r} to run on it anyway", about="choice")
