"""Chooses the route for a call, and tells the user which it is and why.

`choose` tries the backends in order, and `_route_from` puts the questions to each. `report` logs
the `Choice`, or hands it to a tool that is `watching`.
"""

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

# Each is a backend's name, and a reason why it is not used.
type _Declined = list[tuple[str, Refusal]]

# A refusal on these topics leaves the call on the kernel that is meant for it, so it is no warning.
_EXPECTED_TOPICS = ("choice", "decoding", "functions")

_USUAL_DOCUMENT_LENGTH = 430  # the mean in web text, in tokens


class BackendError(ValueError):
    """Raised when a backend that was asked for by name cannot give the exact result."""


@dataclasses.dataclass(frozen=True)
class Caller:
    """The layer or function that asks for attention, as far as choosing and logging need to know.

    Attributes:
      name: A layer's path, or the function's name.
      remedies: For a refusal's topic, the remedy in terms of this caller's own settings.
      needs_stock: The caller's own reasons, if it has any, why no fused backend will do.
    """

    name: str = "dot_product_attention"
    remedies: Mapping[Topic, str] = dataclasses.field(default_factory=dict)
    needs_stock: Sequence[Refusal] = ()

    def reworded(self, refusal: Refusal) -> Refusal:
        """Returns the refusal with this caller's wording of the remedy, if it has one."""
        if refusal.about is None or refusal.about not in self.remedies:
            return refusal
        return dataclasses.replace(refusal, remedy=self.remedies[refusal.about])


@dataclasses.dataclass(frozen=True)
class Choice:
    """A call's route, and what the user is told about it.

    Attributes:
      route: The branches that the program will hold.
      declined: Pairs of a backend's name and a reason why ordinary data does not reach it. The
        name "fused" stands for all fused backends, when the caller itself needs stock.
      across_devices: How a sharded sequence reaches the kernel, in words. Empty if there is none.
    """

    route: Route
    declined: tuple[tuple[str, Refusal], ...] = ()
    across_devices: str = ""

    @property
    def problem(self) -> Problem:
        """One device's share of the call, as the route's first backend gets it."""
        return self.route.problem

    @property
    def backend(self) -> str:
        """The name of the route's first backend."""
        return self.route.first_backend.name

    @property
    def is_fused(self) -> bool:
        """Whether the route is any but `stock`."""
        return self.route.is_fused

    @property
    def expected_backend(self) -> str:
        """The backend that ordinary data will reach, which the log and the reports name.

        It is not `backend` if packed web text would fit only the fallback.
        """
        return _branch_for_ordinary_rows(self.route).backend

    @property
    def form(self) -> str:
        """In words, how the mask reaches the expected backend, and where other data goes."""
        branches = self.route.branches
        expected = _branch_for_ordinary_rows(self.route)
        phrases: list[str] = []
        for branch in branches[branches.index(expected) :]:
            if branch.backend == expected.backend:
                phrases += branch.words
            else:
                phrases.append(f"{branch.backend} for any other batch")

        if expected.backend != self.backend:
            limit = _documents_before_fallback(self.route)
            if limit == 1:
                phrases.append(f"{self.backend} if each row is one document")
            else:
                phrases.append(f"{self.backend} if rows have up to {limit} documents")
        return "; ".join(dict.fromkeys(phrases))

    def __str__(self) -> str:
        details = "; ".join(part for part in (self.form, self.across_devices) if part)
        chosen = f"{self.expected_backend} on {self.problem.target} ({details})"
        reasons = "".join(f" Not {name}: {refusal}." for name, refusal in self.declined)
        return f"Attention backend: {chosen}.{reasons} {self.route.tuned.notice}".rstrip()


def choose(problem: Problem, caller: Caller, tuned: Tuned | None = None) -> Choice:
    """Chooses the backend that the options name, or for "auto" the first that passes every test.

    This may run a kernel's self-check on the device.

    Args:
      problem: One device's share of the call.
      caller: Who is asking.
      tuned: Settings to use in the place of those that the tuning files have for this problem.

    Raises:
      BackendError: If the backend that the options name cannot run the call.
    """
    tuned = tuned or tuning.for_problem(problem)
    if problem.options.backend != "auto":
        return _choose_by_name(backends.get(problem.options.backend), problem, caller, tuned)
    if caller.needs_stock:
        stock_route = Route(problem, tuple(backends.get("stock").branches(problem)), tuned)
        return Choice(stock_route, tuple(("fused", refusal) for refusal in caller.needs_stock))

    declined: _Declined = []
    for backend in _candidates(problem, tuned):
        route, reasons = _route_from(backend, problem, tuned)
        declined += [(name, caller.reworded(refusal)) for name, refusal in reasons]
        if route is not None:
            return Choice(route, tuple(declined))
    raise AssertionError("The stock backend refuses nothing.")


def _choose_by_name(backend: Backend, problem: Problem, caller: Caller, tuned: Tuned) -> Choice:
    """Chooses this backend, or raises `BackendError` with the reasons why it cannot run."""
    if backend.is_fused and caller.needs_stock:
        refusals = caller.needs_stock
    else:
        route, declined = _route_from(backend, problem, tuned)
        if route is not None:
            return Choice(route, tuple(declined))
        refusals = [refusal for _, refusal in declined]
    reasons = ". Also, ".join(str(caller.reworded(refusal)) for refusal in refusals)
    raise BackendError(
        f"backend={backend.name!r} cannot run this attention: {reasons}. "
        "To let another backend run it, use backend='auto'."
    )


def _candidates(problem: Problem, tuned: Tuned) -> list[Backend]:
    """Returns the backends that `auto` tries on this device, with a tuning file's favourites first.

    If none is made for this platform in particular, cuDNN is tried too, so that the log says why
    it is not used.
    """
    platform = problem.target.platform
    names = dict.fromkeys([*tuned.order, *backend_list.NAMES])
    in_order = [backends.get(name) for name in names]
    usable = [backend for backend in in_order if backend.platform in (platform, None)]
    if any(backend.platform == platform for backend in usable):
        return usable
    return [backends.get(backend_list.NAMES[0]), *usable]


def _route_from(backend: Backend, asked: Problem, tuned: Tuned) -> tuple[Route | None, _Declined]:
    """Builds the route that starts with this backend.

    Args:
      backend: The backend to try.
      asked: The call as the caller made it, before `Backend.as_received`.
      tuned: What the tuning files set for the call.

    Returns:
      None and the reasons, if the backend is declined. Otherwise the route, and the reasons for
      anything that it lacks and that the user should hear of.
    """
    is_auto = asked.options.backend == "auto"
    is_measured = backend.name in tuned.order  # a timing outranks the rules of thumb

    def decline(*refusals: Refusal) -> tuple[None, _Declined]:
        return None, [(backend.name, refusal) for refusal in refusals]

    # On a cache, is the backend made for this size and device?
    if is_auto and not is_measured:
        objection = preferences.objection_while_decoding(backend, asked)
        if objection is not None:
            return decline(objection)

    # Can it give the exact result?
    problem = backend.as_received(asked)
    refusals = backend.refusals(problem)
    if refusals:
        return decline(*refusals)

    # For each of its branches, would another kernel do better? That depends on the fallback.
    fallback, failed_fallbacks = _find_fallback(backend, problem, tuned)
    has_triton = fallback is not None and fallback.backend == "triton"
    slots = preferences.slots_a_row(asked, has_triton=has_triton, is_measured=is_measured)
    problem = dataclasses.replace(problem, preferred_slots=slots if is_auto else None)

    kept: list[Branch] = []
    left_out: list[tuple[Branch, Refusal]] = []
    for branch in backend.branches(problem):
        refusal = branch.refusal
        if is_auto and refusal is None:
            refusal = preferences.objection(
                branch, asked, has_triton=has_triton, is_measured=is_measured
            )
        if refusal is None:
            kept.append(branch)
        elif is_auto and not kept:  # an objection to the first branch is one to the backend
            return decline(refusal)
        else:
            left_out.append((branch, refusal))

    # The last branch must take any data.
    if not kept or kept[-1].fits is not None:
        if fallback is None:
            return decline(Refusal("no other kernel here can take the masks that it cannot"))
        kept.append(fallback)
    route = Route(problem, tuple(kept), tuned)

    # Is it right on this device? This runs its kernels, so it is the last question.
    # `_find_fallback` has checked the fallback already.
    if backend.is_fused:
        fault = self_check.refusal(route)
        if fault is not None:
            return decline(fault)
    return route, _reasons_to_report(backend, route, left_out) + failed_fallbacks


def _find_fallback(
    backend: Backend, problem: Problem, tuned: Tuned
) -> tuple[Branch | None, _Declined]:
    """Finds the first fused backend after `backend` whose first branch takes any data.

    If some data may need that fallback, it must pass its self-check too.

    Returns:
      That branch, or None. Also the backends before it that would have served, but for their
      installation or their self-check.
    """
    may_be_needed = any(branch.fits is not None for branch in backend.branches(problem))
    later_names = backend_list.NAMES[backend_list.NAMES.index(backend.name) + 1 :]
    failed: _Declined = []
    for name in later_names:
        candidate = backends.get(name)
        if not candidate.is_fused or candidate.platform not in (problem.target.platform, None):
            continue

        refusals = candidate.refusals(problem)
        if not refusals:
            branch, *_ = candidate.branches(problem)
            if branch.fits is not None:
                continue
            fault = self_check.refusal(Route(problem, (branch,), tuned)) if may_be_needed else None
            if fault is None:
                return branch, failed
            refusals = [fault]

        is_broken = all(refusal.about in ("installation", "self-check") for refusal in refusals)
        if may_be_needed and is_broken:
            failed.append((name, refusals[0]))
    return None, failed


def _reasons_to_report(
    backend: Backend, route: Route, left_out: list[tuple[Branch, Refusal]]
) -> _Declined:
    """Returns what the user should hear about the limits of a backend that was chosen.

    If ordinary rows go to the fallback, that is the reason why. If they stay on the backend, it is
    the reason for the first branch that had to be left out, provided that rows may be packed.
    """
    if _branch_for_ordinary_rows(route).backend == backend.name:
        if _may_be_packed(route.problem):
            for branch, refusal in left_out:
                if refusal.about != "choice":
                    return [(str(branch), refusal)]
        return []

    # The branch for packed rows was left out, or else it has too few slots.
    if left_out:
        branch, refusal = left_out[0]
        if branch.most_documents is not None:
            return [(backend.name, refusal)]
    slots = _documents_before_fallback(route)
    reason = f"a call has slots for {slots} documents a row, and rows this long usually hold more"
    return [(backend.name, Refusal(reason, "set max_segments", about="choice"))]


def _branch_for_ordinary_rows(route: Route) -> Branch:
    """Returns the branch that packed web text would take, or the first if rows cannot be packed.

    A row is taken to hold `max_segments` documents, if the user has set that.
    """
    problem = route.problem
    if not _may_be_packed(problem):
        return route.branches[0]
    usual = problem.options.max_segments or (problem.q_len // _USUAL_DOCUMENT_LENGTH + 1)
    documents = max(min(usual, problem.q_len), 2)
    return next(
        branch
        for branch in route.branches
        if branch.most_documents is None or branch.most_documents >= documents
    )


def _documents_before_fallback(route: Route) -> int | None:
    """Returns how many documents a row may hold in the branch just before the route's fallback."""
    return route.branches[-2].most_documents


def _may_be_packed(problem: Problem) -> bool:
    """Returns whether the mask can put several documents in a row."""
    return problem.mask.segment_ids is not None or problem.mask.dense is not None


def report(choice: Choice, caller: Caller, mask: Mask) -> None:
    """Logs the choice, or inside `watching` hands it to the watcher."""
    watch = _watcher.get()
    if watch is None:
        _log(choice)
    else:
        watch(caller.name, choice, mask)


def _log(choice: Choice) -> None:
    """Logs each distinct choice once. It is a warning if a better backend could not run."""
    is_forced = any(refusal.about not in _EXPECTED_TOPICS for _, refusal in choice.declined)
    log_once(logging.WARNING if is_forced else logging.INFO, str(choice))


@contextlib.contextmanager
def watching(watch: _Watcher) -> Iterator[None]:
    """Calls `watch(caller's name, choice, mask)` for each call that is traced, and logs none."""
    token = _watcher.set(watch)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextlib.contextmanager
def recording(*, also_log: bool = False) -> Iterator[dict[str, Choice]]:
    """Yields a dict that collects the latest choice of each caller, by the caller's name.

    The choices are not logged, unless `also_log` is set.
    """
    choices: dict[str, Choice] = {}

    def record(name: str, choice: Choice, _: Mask) -> None:
        choices[name] = choice
        if also_log:
            _log(choice)

    with watching(record):
        yield choices
