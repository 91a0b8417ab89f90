"""Times a call that returns before its device has finished."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

_FEWEST_SAMPLES, _SHORTEST_SAMPLE = 5, 0.02


def median_seconds(
    launch: Callable[[], Any],
    wait: Callable[[Any], Any] = jax.block_until_ready,
    budget_seconds: float = 0.5,
) -> float:
    """Short calls are queued several at a time, as in training, so that dispatch is hidden."""

    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = launch()
        wait(result)
        return (time.perf_counter() - start) / calls

    once = sample(1)
    calls = max(int(_SHORTEST_SAMPLE / once), 1)
    count = max(int(budget_seconds / (once * calls)), _FEWEST_SAMPLES)
    return statistics.median(sample(calls) for _ in range(count))
