"""Looks up a call's tiles and `auto`'s order: in the user's tuning file, then in the built-in ones.

`file` is the format, with the conditions by which an entry applies. `built_in/` holds the defaults.
"""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable
from pathlib import Path

import jax

from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.target import Target
from praxis_cudnn_attn.attention.tuning import file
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
    # What to blame if the tilings do not fit the chip. Built-in ones have none, and shrink to fit.
    origin: str = dataclasses.field(default="the tiles that were asked for", repr=False)
    # For the log and `explain`: what the user's file did. It is no part of any cache's key.
    notice: str = dataclasses.field(default="", compare=False, repr=False)


def for_problem(problem: Problem) -> Tuned:
    defaults = dataclasses.replace(set_by(built_in(problem.target), problem), origin="")
    if (own := users_file(problem.target)) is None:
        return defaults
    found = set_by([own], problem)
    tuned = dataclasses.replace(
        defaults, order=found.order or defaults.order, notice=_notice(own, found)
    )
    if found.tilings is None:
        return tuned
    place = next(at for at, entry in enumerate(own.tiles) if entry.value is found.tilings)
    origin = f"tiles[{place}] of the tuning file {os.environ[SETTING]}"
    return dataclasses.replace(tuned, tilings=found.tilings, origin=origin)


def _notice(own: TuningFile, tuned: Tuned) -> str:
    sets = []
    if tuned.tilings:
        sets.append("sets the Triton kernel's tiles")
    if tuned.order:
        sets.append(f"makes `auto` try {', then '.join(tuned.order)} first")
    effect = " and ".join(sets) or "has no entry for this attention, so the defaults apply"
    caveat = " Emulated times chose its entries, so they say nothing of speed." * own.emulated
    return f"The tuning file {os.environ[SETTING]} {effect}.{caveat}"


def users_file(target: Target) -> TuningFile | None:
    """The file that the environment names. One that is not for this GPU is an error."""
    if not (path := os.environ.get(SETTING)):
        return None
    found = _read_once(Path(os.path.expanduser(path)))
    if found.emulated and target.platform == "cuda" and target.surroundings is None:
        raise ValueError(
            f"The tuning file {path}, which {SETTING} names, comes from an emulated run, so its "
            f"tiles may not even fit {target}. Run `tune` on this chip, or unset the variable."
        )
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


def set_by(files: list[TuningFile], problem: Problem) -> Tuned:
    """The first entry whose conditions hold decides."""
    sizes = problem.q_len, problem.kv_len, problem.heads, problem.head_dim, problem.value_size
    if not files or any(map(jax.export.is_symbolic_dim, sizes)):
        return Tuned()
    facts = file.facts(problem)

    def first[T](entries: Iterable[Entry[T]]) -> T | None:
        return next((one.value for one in entries if file.hold(one.when, facts)), None)

    return Tuned(
        first(entry for one in files for entry in one.tiles),
        first(entry for one in files for entry in one.orders) or (),
    )
