"""The one place that picks a backend. `choose` filters the table of forms in `dispatch`."""

import contextlib
import contextvars
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

from praxis_cudnn_attn.attention import backends, masks, self_check, tuning
from praxis_cudnn_attn.attention.backends.base import Backend
from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.dispatch import table
from praxis_cudnn_attn.attention.dispatch.form import Contest, Form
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
        return self._expected_forms[0].backend

    @property
    def form(self) -> str:
        """How the mask reaches the expected backend's kernel, and where other data goes."""
        words = [
            form.describe(self.problem)
            if form.backend == self.expected_backend
            else f"{form.backend} for any other batch"
            for form in self._expected_forms
        ]
        if self.expected_backend != self.backend:
            most = self.route.forms[-2].most_documents(self.problem)
            few = "each row is one document" if most == 1 else f"rows have up to {most} documents"
            words.append(f"{self.backend} if {few}")
        return "; ".join(dict.fromkeys("; ".join(words).split("; ")))

    @property
    def _expected_forms(self) -> tuple[Form, ...]:
        """The expected backend's forms for ordinary rows, and those after them."""
        problem, forms = self.problem, self.route.forms
        if not _may_be_packed(problem):
            return forms
        usual = problem.options.max_segments or problem.q_len // _USUAL_DOCUMENT + 1
        limits = {form: form.most_documents(problem) for form in forms}
        enough = max(min(usual, problem.q_len), 2)
        reached = next(form for form, most in limits.items() if most is None or most >= enough)
        return tuple(
            itertools.dropwhile(
                lambda form: form.backend != reached.backend or limits[form] == 1, forms
            )
        )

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
        route = Route(problem, tuple(table.of("stock")), tuned)
        return Choice(route, tuple(("fused", refusal) for refusal in caller.needs_stock))
    declined: _Declined = []
    for backend in _candidates(problem, tuned):
        route_or_none, reasons = _tried(backend, problem, tuned)
        declined += [(name, caller.reworded(refusal)) for name, refusal in reasons]
        if route_or_none:
            return Choice(route_or_none, tuple(declined))
    raise AssertionError("The stock backend refuses nothing.")


def _named(backend: Backend, problem: Problem, caller: Caller, tuned: Tuned) -> Choice:
    refusals = caller.needs_stock if backend.is_fused else ()
    if not refusals:
        route, declined = _tried(backend, problem, tuned)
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
    in_order = [backends.get(name) for name in dict.fromkeys([*tuned.order, *table.AUTO_ORDER])]
    usable = [backend for backend in in_order if backend.platform in (here, None)]
    if any(backend.platform == here for backend in usable):
        return usable
    return [backends.get(table.AUTO_ORDER[0]), *usable]


def _tried(backend: Backend, asked: Problem, tuned: Tuned) -> tuple[Route | None, _Declined]:
    """The route that starts with this backend, if there is one, and what it had to leave out."""

    def declined(*refusals: Refusal) -> tuple[None, _Declined]:
        return None, [(backend.name, refusal) for refusal in refusals]

    is_auto, is_measured = asked.options.backend == "auto", backend.name in tuned.order
    # A tuning file's order was measured, and so outranks the rules of thumb.
    if is_auto and not is_measured and (unsuited := _why_unsuited(backend, asked)):
        return declined(unsuited)
    problem = backend.as_received(asked)
    refusals = backend.refusals(problem)
    if any(one.about in ("device", "installation", "export") for one in refusals):
        return declined(*refusals)
    offered = [form for form in table.of(backend.name) if form.is_for(problem)]
    lead = offered[0]
    if refusals := refusals + list(lead.refusals(problem)):
        return declined(*refusals)

    needs_no_fallback = lead in table.FALLBACKS or not backend.is_fused
    fallback, missed = (None, []) if needs_no_fallback else _fallback(problem, tuned)
    rival = fallback.backend if fallback and backends.get(fallback.backend).platform else None
    contest = Contest(rival, is_measured) if is_auto else None
    if contest and rival and asked.has_compact_bias and problem.has_bias:
        return declined(lead.passed_over("it would need the bias as a T×S array"))
    if contest and (drawback := lead.why_auto_skips(problem, contest)):
        return declined(drawback)

    handler_fault = None
    while True:
        forms, left_out = _needed(offered, problem, contest, handler_fault)
        if not forms[-1].takes_any_data(problem):
            if fallback is None:
                return declined(Refusal("no other kernel here can take the masks that it cannot"))
            forms.append(fallback)
        if is_auto and _has_short_rows(backend, problem):
            too_much = "on rows this short it could need more memory than stock"
            return declined(lead.passed_over(too_much))
        route = Route(problem, tuple(forms), tuned)
        # This runs the kernels, so it comes after every other question.
        if not (fault := backend.is_fused and self_check.refusal(route)):
            return route, _worth_telling(route, left_out) + missed
        if lead.needs_the_handler(problem) or not any(f.needs_the_handler(problem) for f in forms):
            return declined(fault)
        handler_fault = fault


def _has_short_rows(backend: Backend, problem: Problem) -> bool:
    """Whether the backend's copies of the inputs could outweigh stock's logits."""
    if backend.platform != "cuda" or problem.on_ring or problem.has_cache:
        return False
    if backend.name == "cudnn":
        head_sizes = 16 if problem.has_bias else 4
    else:
        is_tf32 = not problem.target.multiplies_full_float32(problem.precision)
        head_sizes = 2 if problem.dtype == "float32" and is_tf32 else 0
    q_len, kv_len = problem.lengths
    numbers = problem.batch * problem.heads * (q_len + kv_len) * problem.head_dim
    length = 2 * q_len * kv_len / (q_len + kv_len)
    return numbers > 2**19 and length < head_sizes * problem.head_dim


def _why_unsuited(backend: Backend, problem: Problem) -> Refusal | None:
    if problem.has_cache and "cache" not in backend.features:
        return Refusal("it is not made for decoding", about="decoding")
    return table.of(backend.name)[0].why_unsuited(problem)


def _needed(
    offered: list[Form], problem: Problem, contest: Contest | None, handler_fault: Refusal | None
) -> tuple[list[Form], dict[Form, Refusal]]:
    """The leading form, the later ones that some data needs, and why any others are left out."""
    kept, left_out = offered[:1], {}
    for form in offered[1:]:
        if kept[-1].takes_any_data(problem):
            break
        refusal = handler_fault if form.needs_the_handler(problem) else None
        refusal = refusal or next(iter(form.refusals(problem)), None)
        if refusal := refusal or (form.why_auto_skips(problem, contest) if contest else None):
            left_out[form] = refusal
        else:
            kept.append(form)
    return kept, left_out


def _worth_telling(route: Route, left_out: dict[Form, Refusal]) -> _Declined:
    """Why packed rows leave the first backend, or else why they miss its best form."""
    for form, refusal in left_out.items():
        if Choice(route).expected_backend != form.backend:
            return [(form.backend, refusal)]
        if refusal.about != "choice" and _may_be_packed(route.problem):
            return [(str(form), refusal)]
    if Choice(route).expected_backend != route.first.name:
        slots = route.forms[-2].most_documents(route.problem)
        reason = (
            f"a call has slots for {slots} documents a row, and rows this long usually hold more"
        )
        return [(route.first.name, Refusal(reason, "set max_segments", about="choice"))]
    return []


def _fallback(problem: Problem, tuned: Tuned) -> tuple[Form | None, _Declined]:
    """The first sound form that takes any data, and the better ones that should have run."""
    passed_over: _Declined = []
    may_run = masks.arrays(problem.mask) or problem.has_bias
    for form in table.FALLBACKS:
        refusals = backends.get(form.backend).refusals(problem)
        if (
            may_run
            and not refusals
            and (fault := self_check.refusal(Route(problem, (form,), tuned)))
        ):
            refusals = [fault]
        if not refusals:
            return form, passed_over
        if may_run and all(one.about in ("installation", "self-check") for one in refusals):
            passed_over.append((form.backend, refusals[0]))
    return None, passed_over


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
