"""Looks up a call's tiles and `auto`'s order: in the user's tuning file, then in the built-in ones.

`file` is the format, `conditions` says which entries apply to a call, and `built_in/` holds the
defaults.
"""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable
from pathlib import Path

import jax

from praxis_cudnn_attn.attention.log import log_once
from praxis_cudnn_attn.attention.target import Target
from praxis_cudnn_attn.attention.tuning import conditions, file
from praxis_cudnn_attn.attention.tuning.file import Entry, Order, Tilings, TuningFile
from praxis_cudnn_attn.attention.types import Problem

SETTING = "PRAXIS_CUDNN_ATTN_TUNING"
BUILT_IN = Path(__file__).parent / "built_in"

# A job keeps what it first read, so that all of its traces agree while `tune` rewrites the file.
_read_once = functools.cache(file.read)


@dataclasses.dataclass(frozen=True)
class Tuned:
    """What the files set for one call."""

    tilings: Tilings | None = None
    order: Order = ()


def for_problem(problem: Problem) -> Tuned:
    own = users_file(problem.target)
    return _set_by([*([own] if own else []), *built_in(problem.target)], problem)


def users_file(target: Target) -> TuningFile | None:
    """The file that the environment names. One that is for another GPU is an error."""
    if not (path := os.environ.get(SETTING)):
        return None
    found = _read_once(Path(path))
    if found.is_for(target):
        return found
    mismatch = f"The tuning file {path}, which {SETTING} names, is for {found.chip}"
    if target.platform != "cuda":  # a GPU job may also trace its model for the CPU
        log_once(logging.WARNING, f"{mismatch}, so it is not used on {target}.")
        return None
    raise ValueError(
        f"{mismatch} (compute capability {' or '.join(found.capabilities)}), and the device is "
        f"{target} ({file.capability(target)}). Run `tune` on this chip, or unset the variable."
    )


def built_in(target: Target) -> list[TuningFile]:
    """The chip's own files in the order of their names, and then the one for any GPU."""
    files = (one for one in _built_in_files() if one.is_for(target))
    return sorted(files, key=lambda one: not one.capabilities)


@functools.cache
def _built_in_files() -> list[TuningFile]:
    return [file.read(path) for path in sorted(BUILT_IN.glob("*.json"))]


def _set_by(files: list[TuningFile], problem: Problem) -> Tuned:
    sizes = problem.q_len, problem.kv_len, problem.heads, problem.head_dim, problem.value_size
    if not files or any(map(jax.export.is_symbolic_dim, sizes)):
        return Tuned()
    facts = conditions.facts(problem)

    def first[T](entries: Iterable[Entry[T]]) -> T | None:
        return next((one.value for one in entries if conditions.hold(one.when, facts)), None)

    return Tuned(
        first(entry for one in files for entry in one.tiles),
        first(entry for one in files for entry in one.orders) or (),
    )
