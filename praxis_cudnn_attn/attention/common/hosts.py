"""Makes the processes of one job agree on whether a kernel works.

They must all compile the same program, so a kernel that fails on one host must be used on none.
They talk through JAX's distributed key-value store, where a wait can have a time limit. A
collective would hang for ever if one process alone traced a model.
"""

import contextlib
import hashlib
import logging
import time
from typing import Any

import jax

from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.compat.private import Private

_STATE = Private("jax._src.distributed", "global_state")
_PATIENCE_SECONDS = 120  # how long to wait for the other processes
_QUIET_SECONDS = 5  # how long to wait before saying so in the log

# The processes that missed a deadline. They are probably not tracing, so later cases do not wait.
_absent: set[int] = set()


def agree_on_fault(case: str, fault: str) -> str:
    """Returns a fault that some process found, or "" if none did. All get the same answer.

    Args:
      case: What was checked, in the same words on every process.
      fault: What this process found to be wrong, or "" for nothing.

    Raises:
      RuntimeError: If this process found a fault after the others had agreed that there is none.
    """
    if not jax.distributed.is_initialized() or jax.process_count() == 1:
        return fault
    store = _STATE.get().client
    folder = f"praxis-cudnn-attn/self-check/{hashlib.sha256(case.encode()).hexdigest()}"

    local_verdict = f"on process {jax.process_index()}, {fault}" if fault else ""
    store.key_value_set(
        f"{folder}/found/{jax.process_index()}", local_verdict, allow_overwrite=True
    )
    verdicts = _wait_for_verdicts(store, f"{folder}/found")
    first_fault = next((verdict for verdict in verdicts if verdict), "")

    # This key can be set only once, so the first process to decide does so for all.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        store.key_value_set(f"{folder}/agreed", first_fault)
    agreed: str = store.blocking_key_value_get(f"{folder}/agreed", 1000 * _PATIENCE_SECONDS)
    if fault and not agreed:
        raise RuntimeError(
            f"A kernel failed here after the other processes had chosen it: {local_verdict}. "
            "Name another backend, or replace this host."
        )
    return agreed


def _wait_for_verdicts(store: Any, folder: str) -> list[str]:
    """Returns the verdicts of the processes that give one in time, and notes the rest as absent."""
    start = time.monotonic()
    while True:
        verdicts = dict(store.key_value_dir_get(folder))
        processes = range(jax.process_count())
        late = {process for process in processes if f"{folder}/{process}" not in verdicts}
        waited = time.monotonic() - start
        if late <= _absent or waited > _PATIENCE_SECONDS:
            break
        if waited > _QUIET_SECONDS:
            log_once(
                logging.WARNING,
                f"Waiting up to {_PATIENCE_SECONDS} s for the job's other processes to check the "
                "same kernel. If this one traces the model alone, it waits only once.",
            )
        time.sleep(0.2)
    _absent.clear()
    _absent.update(late)
    return list(verdicts.values())
