"""The one place that picks a backend."""

import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

from praxis_cudnn_attn.attention import backends, masks, self_check, tuning
from praxis_cudnn_attn.attention.backends import memory
from praxis_cudnn_attn.attention.backends.base import ANOTHER_BACKEND, FusedBackend, by_choice
from praxis_cudnn_attn.attention.kernels import Kernel
from praxis_cudnn_attn.attention.log import log_once
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import BY_CHOICE, Operands, Problem, Refusal

type _Watcher = Callable[[str, "Choice", Mask], None]
_watcher: contextvars.ContextVar[_Watcher | None] = contextvars.ContextVar("watcher", default=None)


class BackendError(ValueError):
    """The backend that was asked for by name cannot give the exact result."""


@dataclasses.dataclass(frozen=True)
class Caller:
    """Who asks for attention.

    Attributes:
      name: A layer's path, or the function's name.
      remedies: By `Refusal.about`, the remedy in terms of this caller's own settings.
      needs_stock: The caller's own reasons, if it has any, why no fused backend will do.
    """

    name: str = "dot_product_attention"
    remedies: Mapping[str, str] = dataclasses.field(default_factory=dict)
    needs_stock: Sequence[Refusal] = ()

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

    @property
    def tuning_notice(self) -> str:
        """What the user's tuning file did. Empty if there is none."""
        return self.problem.tuned.notice if self.problem.tuned else ""

    def prepare(self, mask: Mask, operands: Operands) -> Kernel:
        backend = backends.get(self.shortcut or self.backend)
        assert isinstance(backend, FusedBackend)
        return backend.prepare(self.problem, mask, operands)

    def __str__(self) -> str:
        route = f"; {self.route}" if self.route else ""
        reasons = "".join(f" Not {name}: {refusal}." for name, refusal in self.declined)
        chosen = f"{self.backend} on {self.problem.target} ({self.form}{route})"
        return f"Attention backend: {chosen}.{reasons} {self.tuning_notice}".rstrip()


def choose(problem: Problem, caller: Caller) -> Choice:
    """The backend that the options name, or for "auto" the first that has no objection."""
    problem = dataclasses.replace(problem, tuned=problem.tuned or tuning.for_problem(problem))
    name = problem.options.backend
    if name == "auto":
        return _first_willing(problem, caller)
    choice = Choice(_as_served(problem, name), name)
    refusals = backends.get(name).refusals(choice.problem)
    if caller.needs_stock and choice.is_fused:
        refusals = list(caller.needs_stock)
    if refusals := refusals or _faults(choice):
        reasons = ". Also, ".join(str(caller.reworded(refusal)) for refusal in refusals)
        raise BackendError(f"backend={name!r} cannot run this attention: {reasons}.")
    return choice


def _first_willing(problem: Problem, caller: Caller) -> Choice:
    if caller.needs_stock or problem.q_len == 1:
        single = Refusal("a single query has no matrix to save", "nothing needs changing")
        reasons = tuple(("fused", refusal) for refusal in caller.needs_stock or [single])
        return Choice(_as_served(problem, "stock"), "stock", reasons)
    declined: list[tuple[str, Refusal]] = []
    for name in _candidates(problem):
        backend, served = backends.get(name), _as_served(problem, name)
        refusals = backend.refusals(served) or _preferences(problem, served, name)
        if refusals := refusals or _faults(Choice(served, name)):
            declined += [(name, _for_auto(caller.reworded(refusal))) for refusal in refusals]
            continue
        may_be_packed = problem.mask.segment_ids is not None or problem.mask.dense is not None
        if served.hands_over and may_be_packed and (why := backend.why_packed_rows_leave(served)):
            assert served.fallback is not None
            return Choice(served, served.fallback, (*declined, (name, why)), shortcut=name)
        if served.fallback and masks.arrays(problem.mask):
            declined += _missing_fallback(problem)
        return Choice(served, name, tuple(declined))
    raise AssertionError("The stock backend refuses nothing.")


def _preferences(problem: Problem, served: Problem, name: str) -> list[Refusal]:
    if served.hands_over and problem.distance_terms and not served.distance_terms:
        return [by_choice("it would need the bias as a T×S array", name)]
    if reason := backends.get(name).why_auto_passes(served):
        return [reason]
    if memory.exceeds_stock(served, name):
        return [by_choice("on rows this short it could need more memory than stock", name)]
    return []


def _for_auto(refusal: Refusal) -> Refusal:
    """Leaves out the remedy of using `auto`, which this caller does already."""
    others = [one for one in refusal.remedy.split(", or ") if one != ANOTHER_BACKEND]
    return dataclasses.replace(refusal, remedy=", or ".join(others) or "no setting changes that")


def _faults(choice: Choice) -> list[Refusal]:
    """From running the kernel, so this comes after every other question."""
    backend = backends.get(choice.backend)
    if not isinstance(backend, FusedBackend):
        return []
    if not (backend.takes_any_data or choice.problem.fallback) and _may_fall_back(choice.problem):
        return [Refusal("no other kernel here can take the masks that it cannot", ANOTHER_BACKEND)]
    return [refusal] if (refusal := self_check.refusal(choice)) else []


def _may_fall_back(problem: Problem) -> bool:
    return bool(masks.arrays(problem.mask)) or problem.has_bias


def _candidates(problem: Problem) -> list[str]:
    """The backends for this device. If none is made for it, the first too, to say why not."""
    platforms = {name: backend.platform for name, backend in backends.every().items()}
    here = problem.target.platform
    in_order = dict.fromkeys([*(problem.tuned.order if problem.tuned else ()), *platforms])
    names = [name for name in in_order if platforms[name] in (here, None)]
    return names if here in platforms.values() else [backends.names()[0], *names]


def _as_served(problem: Problem, chosen: str) -> Problem:
    """The problem as `chosen` would get it, with a fallback for data that it has no kernel for."""
    backend, served = backends.get(chosen), problem
    if problem.distance_terms and "distance_bias" not in backend.features:
        served = dataclasses.replace(problem, has_bias=True, distance_terms=None)
    if problem.value_dim and "value_size" not in backend.features:
        size = max(problem.head_dim, problem.value_dim)
        served = dataclasses.replace(served, head_dim=size, value_dim=None)
    if not isinstance(backend, FusedBackend) or backend.takes_any_data or backend.refusals(served):
        return served
    for name, other in _general_backends():
        if not other.refusals(served) and not (
            _may_fall_back(served) and _faults(Choice(served, name))
        ):
            hands_over = problem.options.backend == "auto" and other.platform is not None
            return dataclasses.replace(served, fallback=name, hands_over=hands_over)
    return served


def _missing_fallback(problem: Problem) -> Iterator[tuple[str, Refusal]]:
    """A kernel for any data that this device would have, if it were installed."""
    for name, backend in _general_backends():
        refusals = backend.refusals(problem)
        if refusals and all(refusal.about == "installation" for refusal in refusals):
            yield name, refusals[0]


def _general_backends() -> Iterator[tuple[str, FusedBackend]]:
    for name, backend in backends.every().items():
        if isinstance(backend, FusedBackend) and backend.takes_any_data:
            yield name, backend


def report(choice: Choice, caller: Caller, mask: Mask) -> None:
    """Logs each distinct choice once. It is a warning if a better backend could not run."""
    if (watch := _watcher.get()) is not None:
        watch(caller.name, choice, mask)
    else:
        is_forced = any(refusal.about != BY_CHOICE for _, refusal in choice.declined)
        log_once(logging.WARNING if is_forced else logging.INFO, str(choice))


@contextlib.contextmanager
def watching(watch: _Watcher) -> Iterator[None]:
    """Gives `watch` each caller's name, choice and mask while tracing, in place of logging."""
    token = _watcher.set(watch)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextlib.contextmanager
def recording() -> Iterator[dict[str, Choice]]:
    """Collects the choices by caller."""
    choices: dict[str, Choice] = {}
    with watching(lambda name, choice, _: choices.update({name: choice})):
        yield choices
