"""Checks a kernel on the user's own accelerator, before its first use there.

No test of ours can cover every card, driver and library. `hard_case` runs the check, `store` keeps
verdicts on disk, and `hosts` makes all processes of a job act on the same one.
"""

import concurrent.futures
import functools
import logging
import os
from typing import TYPE_CHECKING

from praxis_cudnn_attn.attention.log import log_once
from praxis_cudnn_attn.attention.self_check import hard_case, hosts, store
from praxis_cudnn_attn.attention.target import Target
from praxis_cudnn_attn.attention.types import Refusal

if TYPE_CHECKING:
    from praxis_cudnn_attn.attention.selection import Choice

SETTING = "PRAXIS_CUDNN_ATTN_SELF_CHECK"


def refusal(choice: "Choice") -> Refusal | None:
    """Why this fused backend must not be used, if it fails its check."""
    target = choice.problem.target
    if not _is_wanted(target) or not (fault := _fault(hard_case.like(choice))):
        return None
    reason = f"it failed its self-check on {target}: {fault} ({store.versions(target)})"
    log_once(logging.WARNING, f"{choice.backend} is not used, since {reason}.")
    remedy = "update the driver, or install the versions in docs/versions.md"
    return Refusal(reason, remedy, about="self-check")


def forget() -> None:
    """Drops the verdicts that this process holds in memory."""
    _fault.cache_clear()


def _is_wanted(target: Target) -> bool:
    setting = os.environ.get(SETTING, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"Expected {SETTING} to be 0, 1 or unset, got {setting!r}.")
    if target.surroundings:
        return setting == "1" and target.surroundings.label == "emulated"
    return setting != "0" and target.platform != "cpu"


@functools.cache
def _fault(case: "Choice") -> str:
    """Empty if the kernel is right."""
    target, name = case.problem.target, hard_case.describe(case)
    is_real = target.surroundings is None
    fault = store.load(target, name) if is_real else None
    if fault is None:
        # A new thread is outside the caller's trace, mesh and other JAX contexts.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            run = thread.submit(hard_case.run, case)
        if error := run.exception():  # it may pass, as a lack of memory does, so it is not kept
            fault = f"it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        else:
            fault = run.result()
            if is_real:
                store.save(target, name, fault)
    return hosts.agree(name, fault)
