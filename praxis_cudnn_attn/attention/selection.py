"""The one place that picks a route, and that tells the user which and why."""

import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

from praxis_cudnn_attn.attention import backend_list, backends, preferences, tuning
from praxis_cudnn_attn.attention.backends.base import Backend, Branch
from praxis_cudnn_attn.attention.checks import self_check
from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.tuning import Tuned
from praxis_cudnn_attn.attention.types import Problem, Refusal, Topic

type _Watcher = Callable[[str, "Choice", Mask], None]
_watcher: contextvars.ContextVar[_Watcher | None] = contextvars.ContextVar("watcher", default=None)

# Refusals that leave the call on the kernel that is meant for it, so that no warning is due.
_EXPECTED = "choice", "decoding", "functions"

_USUAL_DOCUMENT = 430  # the mean length in web text, in tokens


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
    remedies: Mapping[Topic, str] = dataclasses.field(default_factory=dict)
    needs_stock: Sequence[Refusal] = ()

    def reworded(self, refusal: Refusal) -> Refusal:
        if refusal.about is None or refusal.about not in self.remedies:
            return refusal
        return dataclasses.replace(refusal, remedy=self.remedies[refusal.about])


@dataclasses.dataclass(frozen=True)
class Choice:
    """A call's route, and what the user is told about it.

    Attributes:
      declined: By a backend's name, each reason why ordinary data does not reach it. The name
        "fused" stands for all fused backends, when the caller itself needs stock.
      across_devices: How a sharded sequence reaches the kernel.
    """

    route: Route
    declined: tuple[tuple[str, Refusal], ...] = ()
    across_devices: str = ""

    @property
    def problem(self) -> Problem:
        return self.route.problem

    @property
    def backend(self) -> str:
        """The name of the route's first backend."""
        return self.route.first.name

    @property
    def is_fused(self) -> bool:
        return self.route.is_fused

    @property
    def expected_backend(self) -> str:
        """The one that ordinary packed rows will reach, which the log and the reports name."""
        return _branch_for_ordinary_rows(self.route).backend

    @property
    def form(self) -> str:
        """How the mask reaches the expected backend's kernel, and where other data goes."""
        branches = self.route.branches
        expected = _branch_for_ordinary_rows(self.route)
        words: list[str] = []
        for branch in branches[branches.index(expected) :]:
            if branch.backend == expected.backend:
                words += branch.words
            else:
                words.append(f"{branch.backend} for any other batch")
        if expected.backend != self.backend:
            most = branches[-2].most_documents
            few = "each row is one document" if most == 1 else f"rows have up to {most} documents"
            words.append(f"{self.backend} if {few}")
        return "; ".join(dict.fromkeys(words))

    def __str__(self) -> str:
        form = "; ".join(filter(None, (self.form, self.across_devices)))
        chosen = f"{self.expected_backend} on {self.problem.target} ({form})"
        reasons = "".join(f" Not {name}: {refusal}." for name, refusal in self.declined)
        return f"Attention backend: {chosen}.{reasons} {self.route.tuned.notice}".rstrip()


type _Declined = list[tuple[str, Refusal]]


def choose(problem: Problem, caller: Caller, tuned: Tuned | None = None) -> Choice:
    """The backend that the options name, or for "auto" the first that has no objection."""
    tuned = tuned or tuning.for_problem(problem)
    if problem.options.backend != "auto":
        return _named(backends.get(problem.options.backend), problem, caller, tuned)
    if caller.needs_stock:
        route = Route(problem, tuple(backends.get("stock").branches(problem)), tuned)
        return Choice(route, tuple(("fused", refusal) for refusal in caller.needs_stock))
    declined: _Declined = []
    for backend in _candidates(problem, tuned):
        route_or_none, reasons = _route_from(backend, problem, tuned)
        declined += [(name, caller.reworded(refusal)) for name, refusal in reasons]
        if route_or_none:
            return Choice(route_or_none, tuple(declined))
    raise AssertionError("The stock backend refuses nothing.")


def _named(backend: Backend, problem: Problem, caller: Caller, tuned: Tuned) -> Choice:
    refusals = caller.needs_stock if backend.is_fused else ()
    if not refusals:
        route, declined = _route_from(backend, problem, tuned)
        if route:
            return Choice(route, tuple(declined))
        refusals = [refusal for _, refusal in declined]
    reasons = ". Also, ".join(str(caller.reworded(refusal)) for refusal in refusals)
    raise BackendError(
        f"backend={backend.name!r} cannot run this attention: {reasons}. "
        "To let another backend run it, use backend='auto'."
    )


def _candidates(problem: Problem, tuned: Tuned) -> list[Backend]:
    """The backends for this device. If none is made for it, the first too, to say why not."""
    here = problem.target.platform
    in_order = [backends.get(name) for name in dict.fromkeys([*tuned.order, *backend_list.NAMES])]
    usable = [backend for backend in in_order if backend.platform in (here, None)]
    if any(backend.platform == here for backend in usable):
        return usable
    return [backends.get(backend_list.NAMES[0]), *usable]


def _route_from(backend: Backend, asked: Problem, tuned: Tuned) -> tuple[Route | None, _Declined]:
    """The route that starts with this backend, if it has one, and what the user should be told."""
    is_auto = asked.options.backend == "auto"
    is_measured = backend.name in tuned.order  # which outranks the rules of thumb

    def decline(*refusals: Refusal) -> tuple[None, _Declined]:
        return None, [(backend.name, refusal) for refusal in refusals]

    if (
        is_auto
        and not is_measured
        and (why := preferences.objection_while_decoding(backend, asked))
    ):
        return decline(why)
    problem = backend.as_received(asked)
    if refusals := backend.refusals(problem):
        return decline(*refusals)

    fallback, failed_fallbacks = _fallback(backend, problem, tuned)
    has_triton = fallback is not None and fallback.backend == "triton"
    slots = preferences.slots_a_row(asked, has_triton=has_triton, is_measured=is_measured)
    problem = dataclasses.replace(problem, preferred_slots=slots if is_auto else None)

    kept, left_out = [], []
    for branch in backend.branches(problem):
        why = branch.refusal
        if is_auto and why is None:
            why = preferences.objection(
                branch, asked, has_triton=has_triton, is_measured=is_measured
            )
        if why is None:
            kept.append(branch)
        elif is_auto and not kept:
            return decline(why)
        else:
            left_out.append((branch, why))

    if not kept or kept[-1].fits is not None:
        if fallback is None:
            return decline(Refusal("no other kernel here can take the masks that it cannot"))
        kept.append(fallback)
    route = Route(problem, tuple(kept), tuned)
    # This runs the kernels, so it comes after every other question.
    if backend.is_fused and (fault := self_check.refusal(route)):
        return decline(fault)
    return route, _worth_telling(backend, route, left_out) + failed_fallbacks


def _fallback(backend: Backend, problem: Problem, tuned: Tuned) -> tuple[Branch | None, _Declined]:
    """The first sound kernel after `backend` that takes any data, and why better ones cannot."""
    may_run = any(branch.fits is not None for branch in backend.branches(problem))
    failed: _Declined = []
    for name in backend_list.NAMES[backend_list.NAMES.index(backend.name) + 1 :]:
        other = backends.get(name)
        if not other.is_fused or other.platform not in (problem.target.platform, None):
            continue
        refusals = other.refusals(problem)
        if not refusals:
            branch, *_ = other.branches(problem)
            if branch.fits is not None:
                continue
            fault = self_check.refusal(Route(problem, (branch,), tuned)) if may_run else None
            if fault is None:
                return branch, failed
            refusals = [fault]
        if may_run and all(one.about in ("installation", "self-check") for one in refusals):
            failed.append((name, refusals[0]))
    return None, failed


def _worth_telling(
    backend: Backend, route: Route, left_out: list[tuple[Branch, Refusal]]
) -> _Declined:
    """Says why ordinary rows do not reach this backend, or else why they miss its best branch."""
    if _branch_for_ordinary_rows(route).backend == backend.name:
        forced = [(str(branch), why) for branch, why in left_out if why.about != "choice"]
        return forced[:1] if _may_be_packed(route.problem) else []
    if left_out and left_out[0][0].most_documents is not None:
        return [(backend.name, left_out[0][1])]
    slots = route.branches[-2].most_documents
    reason = f"a call has slots for {slots} documents a row, and rows this long usually hold more"
    return [(backend.name, Refusal(reason, "set max_segments", about="choice"))]


def _branch_for_ordinary_rows(route: Route) -> Branch:
    """The one that web text would take, if the mask can pack documents."""
    problem = route.problem
    if not _may_be_packed(problem):
        return route.branches[0]
    usual = problem.options.max_segments or problem.q_len // _USUAL_DOCUMENT + 1
    documents = max(min(usual, problem.q_len), 2)
    return next(
        branch
        for branch in route.branches
        if branch.most_documents is None or branch.most_documents >= documents
    )


def _may_be_packed(problem: Problem) -> bool:
    return problem.mask.segment_ids is not None or problem.mask.dense is not None


def report(choice: Choice, caller: Caller, mask: Mask) -> None:
    """Logs each distinct choice once. It is a warning if a better backend could not run."""
    if (watch := _watcher.get()) is not None:
        watch(caller.name, choice, mask)
    else:
        _log(choice)


def _log(choice: Choice) -> None:
    is_forced = any(one.about not in _EXPECTED for _, one in choice.declined)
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
def recording(*, also_log: bool = False) -> Iterator[dict[str, Choice]]:
    """Collects the choices by caller."""
    choices: dict[str, Choice] = {}

    def keep(name: str, choice: Choice, _: Mask) -> None:
        choices[name] = choice
        if also_log:
            _log(choice)

    with watching(keep):
        yield choices
