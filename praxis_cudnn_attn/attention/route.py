"""The branches that a call's program holds, and the one switch between them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from praxis_cudnn_attn.attention import backends, masks
from praxis_cudnn_attn.attention.backends.base import Backend, Branch, Share
from praxis_cudnn_attn.attention.kernels import Kernel, Launch, Launches, MeanIfEmpty, Nothing
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import Analysis, analyse
from praxis_cudnn_attn.attention.tuning import Tuned
from praxis_cudnn_attn.attention.types import Grads, Operands, Problem, Result, Saved


@dataclasses.dataclass(frozen=True)
class Route:
    """At each step and on each device, the first of `branches` that fits the data runs.

    Attributes:
      problem: As the first branch's backend gets it.
      branches: Those of one backend, and then perhaps a *fallback* of another. The last fits any
        data.
      tuned: What the tuning files set for this call.
      gives_the_mean: Whether a query that sees nothing gets the mean of the values, and not 0.
    """

    problem: Problem
    branches: tuple[Branch, ...]
    tuned: Tuned
    gives_the_mean: bool = False

    @property
    def backends(self) -> tuple[Backend, ...]:
        names = dict.fromkeys(branch.backend for branch in self.branches)
        return tuple(backends.get(name) for name in names)

    @property
    def first(self) -> Backend:
        return self.backends[0]

    @property
    def is_fused(self) -> bool:
        return self.first.is_fused

    @property
    def reads_cache_in_place(self) -> bool:
        return self.problem.cache_dtypes is not None

    @property
    def can_skip_the_mean(self) -> bool:
        """Whether `gives_the_mean` would cost some batches nothing."""
        has_a_gapless_branch = any(branch.is_gapless for branch in self.branches)
        return has_a_gapless_branch and not self.problem.on_ring  # which holds some of the values

    def with_problem(self, problem: Problem) -> "Route":
        """The same branches, for a problem of another size."""
        return dataclasses.replace(self, problem=problem)

    def with_idle_steps(self) -> "Route":
        """Lets a step of a ring that has nothing to see skip a kernel that would run anyway."""
        if all(backend.skips_hidden_tiles for backend in self.backends):
            return self
        idle = Branch(self.first.name, kernel=lambda _: Nothing(), fits=_hides_everything)
        return dataclasses.replace(self, branches=(idle, *self.branches))

    def share(self, mask: Mask, operands: Operands, analysis: Analysis | None = None) -> Share:
        """Analyses the mask, once for all the branches, unless the caller has done so."""
        if analysis is None:
            analysis = analyse(mask, operands.extent)
        is_one_of_several = len(self.branches) > 1
        prepare_a_part = dataclasses.replace(self, gives_the_mean=False).prepare
        return Share(
            self.problem, self.tuned, mask, analysis, operands, prepare_a_part, is_one_of_several
        )

    def prepare(self, mask: Mask, operands: Operands, analysis: Analysis | None = None) -> Kernel:
        """The kernel for one device's share of the call."""
        share = self.share(mask, operands, analysis)
        cases = []
        for branch in self.branches:
            fits = True if branch.fits is None else branch.fits(share)
            if fits is False:
                continue
            build = functools.partial(branch.kernel, share)
            kernel = build() if branch.is_built_early else _BuiltLate(build)
            if self.gives_the_mean and not branch.is_gapless:
                kernel = MeanIfEmpty(kernel)
            cases.append(_Case(Launch(branch.backend, branch.label), fits, kernel))
            if fits is True:
                return _Switch(cases)
        raise AssertionError(f"The last of {self.branches} should fit any data.")


class _Case(NamedTuple):
    name: Launch
    fits: Array | bool
    kernel: Kernel


@dataclasses.dataclass
class _Switch(Kernel):
    """Runs the first case that fits. A GPU's host may wait at each conditional, so there is one."""

    cases: Sequence[_Case]

    def forward(self, operands: Operands) -> Result:
        passes = [functools.partial(case.kernel.forward, operands) for case in self.cases]
        return passes[0]() if len(passes) == 1 else lax.switch(self._index(), passes)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        passes = [functools.partial(case.kernel.backward, operands, saved) for case in self.cases]
        return passes[0]() if len(passes) == 1 else lax.switch(self._index(), passes)

    def launches(self, name: Launch) -> Launches:
        total: Launches = {}
        for place, case in enumerate(self.cases):
            is_taken = self._index() == place
            for launch, calls in case.kernel.launches(case.name).items():
                total[launch] = total.get(launch, 0) + jnp.where(is_taken, calls, 0)
        return total

    def _index(self) -> Array:
        index = jnp.int32(len(self.cases) - 1)
        for place in reversed(range(len(self.cases) - 1)):
            index = jnp.where(self.cases[place].fits, jnp.int32(place), index)
        return index


@dataclasses.dataclass
class _BuiltLate(Kernel):
    """Builds a kernel inside its branch, so that a batch that takes another pays nothing for it."""

    build: Callable[[], Kernel]

    def forward(self, operands: Operands) -> Result:
        return self.build().forward(operands)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self.build().backward(operands, saved)

    def launches(self, name: Launch) -> Launches:
        return self.build().launches(name)


def _hides_everything(share: Share) -> Array | bool:
    if not masks.arrays(share.mask):
        return False
    return ~jnp.any(share.analysis.key_ranges(share.mask).live)
