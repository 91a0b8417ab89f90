"""The forms that a call's program holds, and the one switch between them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from praxis_cudnn_attn.attention import backends, masks
from praxis_cudnn_attn.attention.backends.base import Backend
from praxis_cudnn_attn.attention.dispatch.form import Form, Share
from praxis_cudnn_attn.attention.kernels import Kernel, Launch, Launches, Nothing
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.attention.tuning import Tuned
from praxis_cudnn_attn.attention.types import Grads, Operands, Problem, Result, Saved


@dataclasses.dataclass(frozen=True)
class Route:
    """At each step and on each device, the first of `forms` that fits the data runs.

    Attributes:
      problem: As the first form's backend gets it.
      forms: Those of one backend, and then perhaps a *fallback* of another. The last fits any data.
      tuned: What the tuning files set for this call.
    """

    problem: Problem
    forms: tuple[Form, ...]
    tuned: Tuned

    @property
    def backends(self) -> tuple[Backend, ...]:
        return tuple(map(backends.get, dict.fromkeys(form.backend for form in self.forms)))

    @property
    def first(self) -> Backend:
        return self.backends[0]

    @property
    def is_fused(self) -> bool:
        return self.first.is_fused

    @property
    def reads_cache_in_place(self) -> bool:
        return self.problem.cache_dtypes is not None

    def with_problem(self, problem: Problem) -> "Route":
        """The same forms, for a problem of another size."""
        return dataclasses.replace(self, problem=problem)

    def with_idle_steps(self) -> "Route":
        """A step of a ring may have nothing to see, and some forms would visit its tiles anyway."""
        if all(form.skips_hidden_tiles for form in self.forms):
            return self
        return dataclasses.replace(self, forms=(_Idle(), *self.forms))

    def share(self, mask: Mask, operands: Operands) -> Share:
        is_a_branch = len(self.forms) > 1
        if is_a_branch and masks.arrays(mask):  # once, for all the forms that ask about it
            mask = analysis.analysed(mask, operands.extent)
        return Share(self.problem, self.tuned, mask, operands, self.prepare, is_a_branch)

    def prepare(self, mask: Mask, operands: Operands) -> Kernel:
        """The kernel for one device's share of the call."""
        share, cases = self.share(mask, operands), []
        for form in self.forms:
            if (fits := form.fits(share)) is not False:
                cases.append(_Case(form, fits, share._replace(ahead=form.ahead(share))))
            if fits is True:
                return _Switch(cases)
        raise AssertionError(f"The last of {self.forms} should fit any data.")


class _Case(NamedTuple):
    form: Form
    fits: Array | bool
    share: Share


@dataclasses.dataclass
class _Switch(Kernel):
    """A GPU's host waits at every conditional, so however many forms there are, this is one."""

    cases: Sequence[_Case]

    def forward(self, operands: Operands) -> Result:
        return self._run(lambda kernel: kernel.forward(operands))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self._run(lambda kernel: kernel.backward(operands, saved))

    def launches(self, name: Launch) -> Launches:
        total: Launches = {}
        for place, (form, _, share) in enumerate(self.cases):
            own = form.build(share).launches(Launch(form.backend, form.label))
            for launch, calls in own.items():
                total[launch] = total.get(launch, 0) + jnp.where(self._index() == place, calls, 0)
        return total

    def _index(self) -> Array:
        index = jnp.int32(len(self.cases) - 1)
        for place, case in reversed(list(enumerate(self.cases[:-1]))):
            index = jnp.where(case.fits, jnp.int32(place), index)
        return index

    def _run[T](self, run: Callable[[Kernel], T]) -> T:
        def branch(case: _Case) -> T:
            return run(case.form.build(case.share))

        branches = [functools.partial(branch, case) for case in self.cases]
        outcome: T = branches[0]() if len(branches) == 1 else lax.switch(self._index(), branches)
        return outcome


class _Idle(Form):
    backend = ""

    def describe(self, problem: Problem) -> str:
        return "no kernel"

    def fits(self, share: Share) -> Array | bool:
        if not masks.arrays(share.mask):
            return False
        return ~jnp.any(analysis.key_ranges(share.mask, share.operands.extent).live)

    def build(self, share: Share) -> Kernel:
        return Nothing()
