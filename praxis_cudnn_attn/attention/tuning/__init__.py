"""Looks up a call's tiles and `auto`'s order: in the user's tuning file, then in the built-in ones.

`file.py` defines the format, and the conditions under which an entry applies. `built_in/` holds the
defaults.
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

SETTING = "PRAXIS_CUDNN_ATTN_TUNING"  # the environment variable that names the user's file
BUILT_IN = Path(__file__).parent / "built_in"

# A job keeps what it first read, so that all of its traces agree while `tune` rewrites the file.
_read_once = functools.cache(file.read)


@dataclasses.dataclass(frozen=True)
class Tuned:
    """What the tuning files set for one call.

    Attributes:
      tilings: The Triton kernel's tiles, or None if no entry sets them.
      order: The backends that `auto` tries first.
      origin: Where the tilings came from, for the error if they do not fit the chip. It is empty
        for built-in ones, which shrink to fit instead.
      notice: A sentence for the log and for `explain` about what the user's file did. It is no
        part of any cache's key.
    """

    tilings: Tilings | None = None
    order: Order = ()
    origin: str = dataclasses.field(default="the tiles that were asked for", repr=False)
    notice: str = dataclasses.field(default="", compare=False, repr=False)


def for_problem(problem: Problem) -> Tuned:
    """Returns a call's tiles and order. Each is the user's if set, and otherwise the built-in."""
    defaults = dataclasses.replace(set_by(_built_in_for(problem.target), problem), origin="")
    user_file = users_file(problem.target)
    if user_file is None:
        return defaults

    by_user = set_by([user_file], problem)
    tuned = dataclasses.replace(
        defaults, order=by_user.order or defaults.order, notice=_notice(user_file, by_user)
    )
    if by_user.tilings is None:
        return tuned
    index = next(i for i, entry in enumerate(user_file.tiles) if entry.value is by_user.tilings)
    origin = f"tiles[{index}] of the tuning file {os.environ[SETTING]}"
    return dataclasses.replace(tuned, tilings=by_user.tilings, origin=origin)


def _notice(user_file: TuningFile, by_user: Tuned) -> str:
    """Says in words what the user's file sets for a call."""
    effects = []
    if by_user.tilings:
        effects.append("sets the Triton kernel's tiles")
    if by_user.order:
        effects.append(f"makes `auto` try {', then '.join(by_user.order)} first")
    if not effects:
        effects.append("has no entry for this attention, so the defaults apply")
    notice = f"The tuning file {os.environ[SETTING]} {' and '.join(effects)}."
    if user_file.emulated:
        notice += " Emulated times chose its entries, so they say nothing of speed."
    return notice


def users_file(target: Target) -> TuningFile | None:
    """Returns the tuning file that the environment names, or None if it names none.

    A file for another GPU is an error, and so is one from an emulated run on a real GPU. On a
    device that is no GPU, a valid file is ignored with a warning.
    """
    path = os.environ.get(SETTING)
    if not path:
        return None
    user_file = _read_once(Path(os.path.expanduser(path)))
    is_real_gpu = target.platform == "cuda" and target.surroundings is None
    if user_file.emulated and is_real_gpu:
        raise ValueError(
            f"The tuning file {path}, which {SETTING} names, comes from an emulated run, so its "
            f"tiles may not even fit {target}. Run `tune` on this chip, or unset the variable."
        )
    if user_file.is_for(target):
        return user_file

    mismatch = f"The tuning file {path}, which {SETTING} names, is for {user_file.chip}"
    if target.platform != "cuda":  # a GPU job may also trace its model for the CPU
        log_once(logging.WARNING, f"{mismatch}, so it is not used on {target}.")
        return None
    raise ValueError(
        f"{mismatch} (compute capability {' or '.join(user_file.capabilities)}), and the device is "
        f"{target} ({file.capability(target)}). Run `tune` on this chip, or unset the variable."
    )


def _built_in_for(target: Target) -> list[TuningFile]:
    """Returns the chip's own files in the order of their names, and then the one for any GPU."""
    suitable = [built_in for built_in in _read_built_in_files() if built_in.is_for(target)]
    return sorted(suitable, key=lambda built_in: not built_in.capabilities)


@functools.cache
def _read_built_in_files() -> list[TuningFile]:
    return [file.read(path) for path in sorted(BUILT_IN.glob("*.json"))]


def set_by(files: list[TuningFile], problem: Problem) -> Tuned:
    """Returns the tiles and the order that these files set for a call.

    For each of the two, the first entry whose conditions hold decides. No entry applies to a call
    whose lengths, heads or head sizes are symbolic.
    """
    sizes = problem.q_len, problem.kv_len, problem.heads, problem.head_dim, problem.value_size
    if not files or any(map(jax.export.is_symbolic_dim, sizes)):
        return Tuned()
    facts = file.facts(problem)

    def first_that_applies[T](entries: Iterable[Entry[T]]) -> T | None:
        for entry in entries:
            if file.conditions_hold(entry.when, facts):
                return entry.value
        return None

    tilings = first_that_applies(entry for each in files for entry in each.tiles)
    order = first_that_applies(entry for each in files for entry in each.orders)
    return Tuned(tilings, order or ())
