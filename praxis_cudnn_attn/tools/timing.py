"""Times a call that returns before its device has finished."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

_FEWEST_SAMPLES = 5
_SHORTEST_SAMPLE_SECONDS = 0.02


def median_seconds(
    launch: Callable[[], Any],
    wait: Callable[[Any], Any] = jax.block_until_ready,
    budget_seconds: float = 0.5,
) -> float:
    """Returns the median time of a call of `launch`, which should already be compiled.

    Short calls are queued several at a time, as in training, so that dispatch is hidden.

    Args:
      launch: Starts the work, and returns its result without waiting for it.
      wait: Takes that result, and returns when the device has finished.
      budget_seconds: About how long to measure. A slow call takes longer, to give enough samples.
    """

    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = launch()
        wait(result)
        return (time.perf_counter() - start) / calls

    estimate = sample(1)
    calls_per_sample = max(int(_SHORTEST_SAMPLE_SECONDS / estimate), 1)
    sample_count = max(int(budget_seconds / (estimate * calls_per_sample)), _FEWEST_SAMPLES)
    return statistics.median(sample(calls_per_sample) for _ in range(sample_count))
