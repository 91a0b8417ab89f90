"""Checks a kernel on the user's own accelerator, before its first use there.

No test of ours can cover every card, driver and library. `hard_case` runs the check, and `store`
keeps verdicts on disk. All processes of a job act on the same verdict.

A verdict is a *fault*: a phrase that says what is wrong, or "" if the kernel passed.
"""

import concurrent.futures
import contextlib
import functools
import logging
import os
import re
import time

from praxis_cudnn_attn.attention.backends.triton.launch import TooLargeError
from praxis_cudnn_attn.attention.checks import hard_case, store
from praxis_cudnn_attn.attention.common import hosts
from praxis_cudnn_attn.attention.common.log import log_once, logger
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.target import Target
from praxis_cudnn_attn.attention.types import Refusal

SETTING = "PRAXIS_CUDNN_ATTN_SELF_CHECK"

# These are about the device's main memory. A kernel that asks for too much on-chip memory is at
# fault itself.
_OUT_OF_MEMORY = re.compile(
    r"Out of memory|_OUT_OF_MEMORY|CUDNN_STATUS_\w*ALLOC|Error allocating device buffer"
)
_PAUSES_SECONDS = (1, 4)  # before each further attempt, when memory has run out


def refusal(route: Route) -> Refusal | None:
    """Checks a fused route, and returns why it must not be used. None if it passes or is exempt."""
    target = route.problem.target
    if not _is_wanted(target):
        return None
    fault = _first_fault(route)
    if not fault:
        return None

    reason = f"it failed its self-check on {target}: {fault} ({store.versions(target)})"
    log_once(logging.WARNING, f"{_branch_names(route)} is not used, since {reason}.")
    remedy = "update the driver, or install the versions in docs/versions.md"
    if _is_real(target):
        remedy += f", or delete {store.FOLDER} in the user's cache to check again"
    return Refusal(reason, remedy, about="self-check")


def forget() -> None:
    """Drops the verdicts that this process holds in memory."""
    _verdict.cache_clear()


def _is_wanted(target: Target) -> bool:
    """Returns whether to check: by default on a real accelerator, and on request in emulation."""
    setting = os.environ.get(SETTING, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"Expected {SETTING} to be 0, 1 or unset, got {setting!r}.")
    if _is_real(target):
        return setting != "0" and target.platform != "cpu"
    return setting == "1" and target.is_emulated


def _is_real(target: Target) -> bool:
    """Returns whether the device is present, and not emulated or only compiled for."""
    return target.surroundings is None


def _branch_names(route: Route) -> str:
    """Names the first backend's branches. A fallback is left out, since it has its own check."""
    names = (str(branch) for branch in route.branches if branch.backend == route.first_backend.name)
    return " or ".join(dict.fromkeys(names))


def _first_fault(route: Route) -> str:
    for case in hard_case.cases_for_route(route):
        fault = _verdict(case)
        if fault:
            return fault
    return ""


@functools.cache
def _verdict(case: Route) -> str:
    """Returns the fault on which the job's processes agree, from the disk or from a new check.

    If this raises, nothing is cached, and the next call tries again.
    """
    target = case.problem.target
    description = hard_case.describe(case)
    is_real = _is_real(target)
    fault = store.load(target, description) if is_real else None
    if fault is None:
        # A kernel can hang the process, and this line is then the only trace of the cause.
        logger().log(
            logging.WARNING if is_real else logging.DEBUG,
            f"Checking {case.first_backend} on {target} before its first use "
            f"({case.problem.dtype}, heads of {case.problem.head_dim}). "
            "If the process hangs here, name another backend.",
        )
        noting = store.noting_a_crash(target, description) if is_real else contextlib.nullcontext()
        # A new thread is outside the caller's trace, mesh and other JAX contexts.
        with noting, concurrent.futures.ThreadPoolExecutor(1) as thread:
            fault = thread.submit(_check, case).result()
    return hosts.agree_on_fault(description, fault)


def _check(case: Route) -> str:
    """Runs a case and returns its fault, which is saved unless its cause may be temporary.

    An error from the kernel counts as a fault, except a lack of memory or a `TooLargeError`. If
    the error leaves the device unusable, this saves the fault and raises.
    """
    hard_case.use_the_device()  # if it is lost already, the kernel is not to blame
    try:
        fault = _run_when_there_is_memory(case)
        _save(case, fault)
        return fault
    except (MemoryError, TooLargeError):
        raise
    except Exception as error:
        # This is not saved: its cause may pass, so the next process checks again.
        first_line = str(error).strip().partition("\n")[0]
        fault = f"it raised {type(error).__name__}: {first_line}"

    try:
        hard_case.use_the_device()
    except RuntimeError as error:  # as after an illegal address, from which CUDA never recovers
        _save(case, fault)
        raise RuntimeError(
            f"{case.first_backend} failed its self-check, and this process can no longer use "
            f"{case.problem.target}: {fault}. Start it again, and backend='auto' will "
            "pass over that kernel."
        ) from error
    return fault


def _save(case: Route, fault: str) -> None:
    """Writes a verdict to disk, unless it is an emulator's, which says nothing about a chip."""
    target = case.problem.target
    if _is_real(target):
        store.save(target, hard_case.describe(case), fault)


def _run_when_there_is_memory(case: Route) -> str:
    """Runs a case. If the device is out of memory, it retries, and at last raises `MemoryError`.

    A lack of memory says nothing about the kernel, and steps in flight may soon free some.
    """
    pauses = list(_PAUSES_SECONDS)
    while True:
        try:
            return hard_case.run(case)
        except RuntimeError as error:
            if not _OUT_OF_MEMORY.search(str(error)):
                raise
            if not pauses:
                raise MemoryError(
                    f"{case.problem.target} has no memory left for the self-check of "
                    f"{case.first_backend}. Free some, or set {SETTING}=0."
                ) from error
        time.sleep(pauses.pop(0))
