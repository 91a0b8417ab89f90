"""`Route`, the branches that a call's program holds, and the switch that picks one from the data.

`selection.py` chooses a route while the call is traced. Which of its branches runs can depend on
the mask's arrays, and so is decided on the device, at each step.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from praxis_cudnn_attn.attention import backends, masks
from praxis_cudnn_attn.attention.backends.base import Backend, Branch, Share
from praxis_cudnn_attn.attention.kernels import BranchName, Kernel, Launches, MeanIfEmpty, Nothing
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import Analysis, analyse
from praxis_cudnn_attn.attention.tuning import Tuned
from praxis_cudnn_attn.attention.types import Grads, Operands, Problem, Result, Saved


@dataclasses.dataclass(frozen=True)
class Route:
    """The ways to run one call. At each step and on each device, the first that fits the data runs.

    Attributes:
      problem: The call, in the form in which the first branch's backend gets it.
      branches: The branches of one backend, and then perhaps a *fallback* from another. The last
        one fits any data.
      tuned: What the tuning files set for this call.
      gives_the_mean: Whether a query that sees nothing gets the mean of the values, and not 0.
    """

    problem: Problem
    branches: tuple[Branch, ...]
    tuned: Tuned
    gives_the_mean: bool = False

    @property
    def backends(self) -> tuple[Backend, ...]:
        """The backends of the branches, in order and without repeats."""
        names = dict.fromkeys(branch.backend for branch in self.branches)
        return tuple(backends.get(name) for name in names)

    @property
    def first_backend(self) -> Backend:
        """The backend of the first branch."""
        return self.backends[0]

    @property
    def is_fused(self) -> bool:
        """Whether the route avoids the T×S matrix of logits. Only `stock` does not."""
        return self.first_backend.is_fused

    @property
    def reads_cache_in_place(self) -> bool:
        """Whether the backend gets the keys and values as they are stored, with no cast."""
        return self.problem.cache_dtypes is not None

    @property
    def suits_giving_the_mean(self) -> bool:
        """Whether `gives_the_mean` is possible, and would cost some batches nothing."""
        if self.problem.on_ring:  # a device then holds only some of the values
            return False
        return any(branch.has_no_empty_query for branch in self.branches)

    def with_problem(self, problem: Problem) -> "Route":
        """Returns a route with the same branches, for a similar problem."""
        return dataclasses.replace(self, problem=problem)

    def with_idle_steps(self) -> "Route":
        """Returns the route with a first branch that does nothing if the mask hides everything.

        That is so at some steps of a ring. Backends that skip hidden tiles need no such branch.
        """
        if all(backend.skips_hidden_tiles for backend in self.backends):
            return self
        idle = Branch(self.first_backend.name, kernel=lambda _: Nothing(), fits=_hides_everything)
        return dataclasses.replace(self, branches=(idle, *self.branches))

    def make_share(self, mask: Mask, operands: Operands, analysis: Analysis | None = None) -> Share:
        """Collects all that a branch needs to test the data and to build its kernel.

        The mask is analysed here, once for all the branches, unless `analysis` is given.
        """
        if analysis is None:
            analysis = analyse(mask, operands.extent)
        # The mean is over all the values, so a kernel for a part of the call must not give it.
        route_for_a_part = dataclasses.replace(self, gives_the_mean=False)
        return Share(
            problem=self.problem,
            tuned=self.tuned,
            mask=mask,
            analysis=analysis,
            operands=operands,
            prepare=route_for_a_part.prepare,
            is_one_of_several=len(self.branches) > 1,
        )

    def prepare(self, mask: Mask, operands: Operands, analysis: Analysis | None = None) -> Kernel:
        """Returns the kernel for one device's share of the call, which switches between branches.

        A branch's test gives a traced boolean, or a Python one if its answer is known already. The
        program leaves out a branch that is known not to fit, and all after one that is known to.
        """
        share = self.make_share(mask, operands, analysis)
        cases = []
        for branch in self.branches:
            fits = True if branch.fits is None else branch.fits(share)
            if fits is False:
                continue
            build = functools.partial(branch.kernel, share)
            kernel = build() if branch.is_built_early else _BuiltLate(build)
            if self.gives_the_mean and not branch.has_no_empty_query:
                kernel = MeanIfEmpty(kernel)
            cases.append(_Case(BranchName(branch.backend, branch.label), fits, kernel))
            if fits is True:
                return _Switch(cases)
        raise AssertionError(f"The last of {self.branches} should fit any data.")


class _Case(NamedTuple):
    """A branch that is in the program: its name, whether it fits the data, and its kernel."""

    name: BranchName
    fits: Array | bool
    kernel: Kernel


@dataclasses.dataclass
class _Switch(Kernel):
    """Runs the first case that fits the data.

    It is a single switch, and not a chain of conditionals, since a GPU's host may wait at each.
    """

    cases: Sequence[_Case]

    def forward(self, operands: Operands) -> Result:
        passes = [functools.partial(case.kernel.forward, operands) for case in self.cases]
        return passes[0]() if len(passes) == 1 else lax.switch(self._index(), passes)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        passes = [functools.partial(case.kernel.backward, operands, saved) for case in self.cases]
        return passes[0]() if len(passes) == 1 else lax.switch(self._index(), passes)

    def launches(self, name: BranchName) -> Launches:
        total: Launches = {}
        for index, case in enumerate(self.cases):
            is_taken = self._index() == index
            for launch, calls in case.kernel.launches(case.name).items():
                total[launch] = total.get(launch, 0) + jnp.where(is_taken, calls, 0)
        return total

    def _index(self) -> Array:
        """Returns the index of the first case that fits. The last one always does."""
        last = len(self.cases) - 1
        chosen = jnp.int32(last)
        for index in reversed(range(last)):
            chosen = jnp.where(self.cases[index].fits, jnp.int32(index), chosen)
        return chosen


@dataclasses.dataclass
class _BuiltLate(Kernel):
    """Builds a kernel inside its branch, so that a batch that takes another pays nothing for it."""

    build: Callable[[], Kernel]

    def forward(self, operands: Operands) -> Result:
        return self.build().forward(operands)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self.build().backward(operands, saved)

    def launches(self, name: BranchName) -> Launches:
        return self.build().launches(name)


def _hides_everything(share: Share) -> Array | bool:
    """Returns whether no query sees a key. A mask without arrays is not tested."""
    if not masks.arrays(share.mask):
        return False
    return ~jnp.any(share.analysis.key_ranges(share.mask).live)
