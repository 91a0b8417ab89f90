"""Checks a kernel on the user's own accelerator, before its first use there.

No test of ours can cover every card, driver and library. `hard_case` runs the check, and `store`
keeps verdicts on disk. All processes of a job act on the same verdict.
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

# Of the device's main memory. A kernel that asks for too much on-chip memory is at fault itself.
_OUT_OF_MEMORY = re.compile(
    r"Out of memory|_OUT_OF_MEMORY|CUDNN_STATUS_\w*ALLOC|Error allocating device buffer"
)
_PAUSES_SECONDS = (1, 4)


def refusal(route: Route) -> Refusal | None:
    """Why this fused backend must not be used, if it fails its check."""
    target = route.problem.target
    cases = hard_case.like(route) if _is_wanted(target) else ()
    if not (fault := next(filter(None, map(_fault, cases)), "")):
        return None
    reason = f"it failed its self-check on {target}: {fault} ({store.versions(target)})"
    log_once(logging.WARNING, f"{_names(route)} is not used, since {reason}.")
    remedy = "update the driver, or install the versions in docs/versions.md"
    if target.surroundings is None:
        remedy += f", or delete {store.FOLDER} in the user's cache to check again"
    return Refusal(reason, remedy, about="self-check")


def _names(route: Route) -> str:
    """The branches that were checked together. A fallback has passed a check of its own."""
    names = (str(branch) for branch in route.branches if branch.backend == route.first.name)
    return " or ".join(dict.fromkeys(names))


def forget() -> None:
    """Drops the verdicts that this process holds in memory."""
    _fault.cache_clear()


def _is_wanted(target: Target) -> bool:
    setting = os.environ.get(SETTING, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"Expected {SETTING} to be 0, 1 or unset, got {setting!r}.")
    if target.surroundings:
        return setting == "1" and target.is_emulated
    return setting != "0" and target.platform != "cpu"


@functools.cache
def _fault(case: Route) -> str:
    """Empty if the kernel is right. An error that it raises is no verdict, and is not kept."""
    target, name = case.problem.target, hard_case.describe(case)
    is_real = target.surroundings is None
    fault = store.load(target, name) if is_real else None
    if fault is None:
        # A kernel can hang the process, and this line is then the only trace of the cause.
        logger().log(
            logging.WARNING if is_real else logging.DEBUG,
            f"Checking {case.first} on {target} before its first use ({case.problem.dtype}, "
            f"heads of {case.problem.head_dim}). If the process hangs here, name another backend.",
        )
        noting = store.noting_a_crash(target, name) if is_real else contextlib.nullcontext()
        # A new thread is outside the caller's trace, mesh and other JAX contexts.
        with noting, concurrent.futures.ThreadPoolExecutor(1) as thread:
            fault = thread.submit(_check, case).result()
    return hosts.agree(name, fault)


def _check(case: Route) -> str:
    def kept(fault: str) -> str:
        if case.problem.target.surroundings is None:
            store.save(case.problem.target, hard_case.describe(case), fault)
        return fault

    hard_case.use_the_device()  # if it is lost already, the kernel is not to blame
    try:
        return kept(_run_when_there_is_memory(case))
    except (MemoryError, TooLargeError):
        raise
    except Exception as error:
        # Its cause may pass, so the next process checks again.
        fault = f"it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    try:
        hard_case.use_the_device()
    except RuntimeError as error:  # as after an illegal address, which CUDA never forgives
        raise RuntimeError(
            f"{case.first} failed its self-check, and this process can no longer use "
            f"{case.problem.target}: {kept(fault)}. Start it again, and backend='auto' will "
            "pass over that kernel."
        ) from error
    return fault


def _run_when_there_is_memory(case: Route) -> str:
    """A lack of memory says nothing about the kernel. Steps in flight may soon free some."""
    pauses = iter(_PAUSES_SECONDS)
    while True:
        try:
            return hard_case.run(case)
        except RuntimeError as error:
            if not _OUT_OF_MEMORY.search(str(error)):
                raise
            if (pause := next(pauses, None)) is None:
                raise MemoryError(
                    f"{case.problem.target} has no memory left for the self-check of "
                    f"{case.first}. Free some, or set {SETTING}=0."
                ) from error
        time.sleep(pause)
