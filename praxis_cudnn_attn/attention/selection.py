"""The one place that picks a backend."""

import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Iterator, Mapping

from praxis_cudnn_attn.attention import backends, masks
from praxis_cudnn_attn.attention.backends.base import FusedBackend, by_choice
from praxis_cudnn_attn.attention.kernels import Kernel
from praxis_cudnn_attn.attention.log import log_once
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import BY_CHOICE, Operands, Problem, Refusal

_recorded: contextvars.ContextVar["dict[str, Choice] | None"] = contextvars.ContextVar(
    "recorded", default=None
)


class BackendError(ValueError):
    """The backend that was asked for by name cannot give the exact result."""


@dataclasses.dataclass(frozen=True)
class Caller:
    """Who asks for attention.

    Attributes:
      name: A layer's path, or the function's name.
      remedies: By `Refusal.about`, the remedy in terms of this caller's own settings.
      needs_stock: The caller's own reason, if it has one, why no fused backend will do.
    """

    name: str = "dot_product_attention"
    remedies: Mapping[str, str] = dataclasses.field(default_factory=dict)
    needs_stock: Refusal | None = None

    def reworded(self, refusal: Refusal) -> Refusal:
        return dataclasses.replace(refusal, remedy=self.remedies.get(refusal.about, refusal.remedy))


@dataclasses.dataclass(frozen=True)
class Choice:
    """The backend for a call.

    Attributes:
      backend: The one that ordinary data reaches.
      declined: Every refusal of each earlier backend.
      route: How a sharded sequence reaches the kernel.
      shortcut: An earlier backend that still takes batches of one document a row. It prepares the
        kernel, with `backend` as its fallback.
    """

    problem: Problem
    backend: str
    declined: tuple[tuple[str, Refusal], ...] = ()
    route: str = ""
    shortcut: str | None = None

    @property
    def is_fused(self) -> bool:
        return isinstance(backends.get(self.backend), FusedBackend)

    @property
    def form(self) -> str:
        """How the mask reaches the kernel."""
        form = backends.get(self.backend).describe(self.problem)
        return f"{form}; {self.shortcut} if each row is one document" if self.shortcut else form

    def prepare(self, mask: Mask, operands: Operands) -> Kernel:
        backend = backends.get(self.shortcut or self.backend)
        assert isinstance(backend, FusedBackend)
        return backend.prepare(self.problem, mask, operands)

    def __str__(self) -> str:
        route = f"; {self.route}" if self.route else ""
        reasons = "".join(f" Not {name}: {refusal}." for name, refusal in self.declined)
        chosen = f"{self.backend} on {self.problem.target} ({self.form}{route})"
        return f"Attention backend: {chosen}.{reasons}"


def choose(problem: Problem, caller: Caller) -> Choice:
    """The backend that the options name, or for "auto" the first that has no objection."""
    name = problem.options.backend
    if name == "auto":
        return _first_willing(problem, caller)
    problem = _as_served(problem, name)
    refusals = backends.get(name).refusals(problem)
    if caller.needs_stock and isinstance(backends.get(name), FusedBackend):
        refusals = [caller.needs_stock]
    if refusals:
        reasons = ". Also, ".join(str(caller.reworded(refusal)) for refusal in refusals)
        raise BackendError(f"backend={name!r} cannot run this attention: {reasons}.")
    return Choice(problem, name)


def _first_willing(problem: Problem, caller: Caller) -> Choice:
    if caller.needs_stock or problem.q_len == 1:
        single = Refusal("a single query has no matrix to save", "nothing needs changing")
        return Choice(
            _as_served(problem, "stock"), "stock", (("fused", caller.needs_stock or single),)
        )
    declined: list[tuple[str, Refusal]] = []
    for name in _candidates(problem):
        backend, served = backends.get(name), _as_served(problem, name)
        preference = backend.why_auto_passes(served)
        if served.hands_over and problem.distance_terms and not served.distance_terms:
            preference = by_choice("it would need the bias as a T×S array", name)
        refusals = backend.refusals(served) or filter(None, [preference])
        if objections := [(name, caller.reworded(refusal)) for refusal in refusals]:
            declined += objections
            continue
        may_be_packed = problem.mask.segment_ids is not None or problem.mask.dense is not None
        if served.hands_over and may_be_packed and (why := backend.why_packed_rows_leave(served)):
            assert served.fallback is not None
            return Choice(served, served.fallback, (*declined, (name, why)), shortcut=name)
        if served.fallback and masks.arrays(problem.mask):
            declined += _missing_fallback(problem)
        return Choice(served, name, tuple(declined))
    raise AssertionError("The stock backend refuses nothing.")


def _candidates(problem: Problem) -> list[str]:
    """The backends for this device. If none is made for it, the first too, to say why not."""
    platforms = {name: backend.platform for name, backend in backends.every().items()}
    here = problem.target.platform
    names = [name for name, platform in platforms.items() if platform in (here, None)]
    return names if here in platforms.values() else [backends.names()[0], *names]


def _as_served(problem: Problem, chosen: str) -> Problem:
    """The problem as `chosen` would get it, with a fallback for data that it has no kernel for."""
    backend = backends.get(chosen)
    if problem.distance_terms and "distance_bias" not in backend.features:
        problem = dataclasses.replace(problem, has_bias=True, distance_terms=None)
    if not isinstance(backend, FusedBackend) or backend.takes_any_data:
        return problem
    for name, other in backends.every().items():
        if isinstance(other, FusedBackend) and other.takes_any_data and not other.refusals(problem):
            hands_over = problem.options.backend == "auto" and other.platform is not None
            return dataclasses.replace(problem, fallback=name, hands_over=hands_over)
    return problem


def _missing_fallback(problem: Problem) -> Iterator[tuple[str, Refusal]]:
    """A kernel for any data that this device would have, if it were installed."""
    for name, backend in backends.every().items():
        if isinstance(backend, FusedBackend) and backend.takes_any_data:
            refusals = backend.refusals(problem)
            if refusals and all(refusal.about == "installation" for refusal in refusals):
                yield name, refusals[0]


def report(choice: Choice, caller: Caller) -> None:
    """Logs each distinct choice once. It is a warning if a better backend could not run."""
    if (recorded := _recorded.get()) is not None:
        recorded[caller.name] = choice
    else:
        is_forced = any(refusal.about != BY_CHOICE for _, refusal in choice.declined)
        log_once(logging.WARNING if is_forced else logging.INFO, str(choice))


@contextlib.contextmanager
def recording() -> Iterator[dict[str, Choice]]:
    """Collects, by caller, the choices made while tracing, in place of logging them."""
    choices: dict[str, Choice] = {}
    token = _recorded.set(choices)
    try:
        yield choices
    finally:
        _recorded.reset(token)
