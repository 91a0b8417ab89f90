"""Makes the processes of one job agree on a verdict, since they must compile the same program."""

import contextlib
import hashlib
import time

import jax

from praxis_cudnn_attn.compat.private import Private

# A collective would hang for ever if one process alone traced a model. This store has a time limit.
_STATE = Private("jax._src.distributed", "global_state")
_PATIENCE_SECONDS = 120


def agree(case: str, fault: str) -> str:
    """The first fault that any process found. `fault` is this one's, and is empty for none."""
    if not jax.distributed.is_initialized() or jax.process_count() == 1:
        return fault
    store = _STATE.get().client
    folder = f"praxis-cudnn-attn/self-check/{hashlib.sha256(case.encode()).hexdigest()}"
    own = fault and f"on process {jax.process_index()}, {fault}"
    store.key_value_set(f"{folder}/{jax.process_index()}", own, allow_overwrite=True)

    deadline, faults = time.monotonic() + _PATIENCE_SECONDS, []
    for process in range(jax.process_count()):
        milliseconds = max(int(1000 * (deadline - time.monotonic())), 100)
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # it has not reached this kernel
            faults.append(store.blocking_key_value_get(f"{folder}/{process}", milliseconds))
    # The first process to decide does so for all.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        store.key_value_set(f"{folder}/agreed", next(filter(None, faults), ""))
    agreed: str = store.blocking_key_value_get(f"{folder}/agreed", 1000 * _PATIENCE_SECONDS)
    if fault and not agreed:
        raise RuntimeError(
            f"A kernel failed its self-check after the other processes had chosen it: {own}. "
            "Name another backend, or replace this host."
        )
    return agreed
