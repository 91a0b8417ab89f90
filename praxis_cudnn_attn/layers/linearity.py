"""Reports why a model's memory is not linear in length: to the log, or as records to `explain`."""

import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Iterator
from typing import Literal, get_args

import jax
from jax import Array

from praxis_cudnn_attn.attention.common.log import log_once

ArrayKind = Literal["attention_mask", "relative_bias", "attention_probabilities"]


@dataclasses.dataclass(frozen=True)
class NotLinear:
    """One reason why a model builds a T×S array."""

    reason: str  # with its remedy
    # True if it was found in a config, which may hold a template from which no layer is built.
    is_about_a_template: bool = False

    def __str__(self) -> str:
        return f"Memory is not linear in length: {self.reason}"


_findings: contextvars.ContextVar[list[NotLinear] | None] = contextvars.ContextVar(
    "findings", default=None
)


def report(reason: str, *, is_about_a_template: bool = False) -> None:
    """Logs a reason once, or inside `recording` adds it to the list."""
    finding = NotLinear(reason, is_about_a_template)
    findings = _findings.get()
    if findings is None:
        log_once(logging.WARNING, str(finding))
    elif finding not in findings:
        findings.append(finding)


@contextlib.contextmanager
def recording() -> Iterator[list[NotLinear]]:
    """Collects what is reported, in place of logging it."""
    findings: list[NotLinear] = []
    token = _findings.set(findings)
    try:
        yield findings
    finally:
        _findings.reset(token)


def mark_array(array: Array, kind: ArrayKind) -> Array:
    """Passes an array through a named operation, which `jit` keeps only if the result is read."""
    with jax.named_scope(f"reads_{kind}"):
        return array * 1


def arrays_read(program: jax.stages.Lowered) -> list[ArrayKind]:
    """Returns the kinds of array, of those that `mark_array` has marked, that a program builds."""
    text = program.as_text(debug_info=True)
    return [kind for kind in get_args(ArrayKind) if f"reads_{kind}" in text]
