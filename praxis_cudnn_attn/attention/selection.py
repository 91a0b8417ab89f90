"""The one place that picks a backend."""

import contextlib
import contextvars
import dataclasses
import functools
import logging
from collections.abc import Iterator

from praxis_cudnn_attn.attention.backends import KERNELS
from praxis_cudnn_attn.attention.types import Problem, Refusal

BACKENDS = ("auto", *KERNELS, "stock")

# Up to this many logits a head, one dense product beats blockwise's loop.
_SHORT_ON_CPU = 256**2
_SHORT_ON_ACCELERATOR = 1024**2

_recorded: contextvars.ContextVar["dict[str, Choice] | None"] = contextvars.ContextVar(
    "recorded", default=None
)


class BackendError(ValueError):
    """The backend that was asked for by name cannot give the exact result."""


@dataclasses.dataclass(frozen=True)
class Choice:
    problem: Problem
    backend: str
    declined: tuple[tuple[str, Refusal], ...] = ()  # the faster backends for this device
    route: str = ""  # how a sharded sequence reaches the kernel

    @property
    def form(self) -> str:
        if self.backend == "stock":
            return "dense T×S logits"
        return KERNELS[self.backend].describe(self.problem)

    def __str__(self) -> str:
        route = f"; {self.route}" if self.route else ""
        reasons = "".join(f" Not {name}: {refusal}." for name, refusal in self.declined)
        chosen = f"{self.backend} on {self.problem.target} ({self.form}{route})"
        return f"Attention backend: {chosen}.{reasons}"


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"Unknown backend {backend!r}. Choose one of: {', '.join(BACKENDS)}.")


def choose(problem: Problem, backend: str, needs_stock: Refusal | None = None) -> Choice:
    """Picks the backend. `needs_stock` is the caller's own reason that no fused one will do."""
    check_backend(backend)
    if backend == "stock":
        return Choice(problem, backend)
    if backend != "auto":
        if refusal := needs_stock or KERNELS[backend].why_not(problem):
            raise BackendError(f"backend={backend!r} cannot run this attention: {refusal}.")
        return Choice(problem, backend)
    if refusal := needs_stock or _single_query(problem):
        return Choice(problem, "stock", (("fused", refusal),))
    declined: list[tuple[str, Refusal]] = []
    for name in _candidates(problem):
        refusal = KERNELS[name].why_not(problem) or (
            _short(problem) if name == "blockwise" else None
        )
        if refusal is None:
            return Choice(problem, name, tuple(declined))
        declined.append((name, refusal))
    return Choice(problem, "stock", tuple(declined))


def _candidates(problem: Problem) -> tuple[str, ...]:
    """The backends worth naming on this device. A CPU user is told why cuDNN is not in use."""
    by_platform = {"cuda": ("cudnn", "mosaic"), "tpu": ("splash",)}
    return *by_platform.get(problem.target.platform, ("cudnn",)), "blockwise"


def _single_query(problem: Problem) -> Refusal | None:
    if problem.q_len > 1:
        return None
    return Refusal("one query has no matrix to save", "nothing needs changing")


def _short(problem: Problem) -> Refusal | None:
    limit = _SHORT_ON_CPU if problem.target.platform == "cpu" else _SHORT_ON_ACCELERATOR
    if problem.q_len * problem.kv_len > limit or problem.sequence_is_sharded:
        return None
    return Refusal("stock is faster at this length", "set backend='blockwise' to save memory")


def report(choice: Choice, where: str) -> None:
    """Logs each distinct choice once; a fallback is a warning."""
    if (recorded := _recorded.get()) is not None:
        recorded[where] = choice
    else:
        log_once(logging.WARNING if choice.declined else logging.INFO, str(choice))


@functools.cache
def log_once(level: int, message: str) -> None:
    logging.getLogger("praxis_cudnn_attn").log(level, message)


@contextlib.contextmanager
def recording() -> Iterator[dict[str, Choice]]:
    """Collects, by layer, the choices made while tracing, in place of logging them."""
    choices: dict[str, Choice] = {}
    token = _recorded.set(choices)
    try:
        yield choices
    finally:
        _recorded.reset(token)
