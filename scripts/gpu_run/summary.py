"""The run's last lines, for a host that returns only the end of a command's output."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from praxis_cudnn_attn.tools.bench import goals
from praxis_cudnn_attn.tools.bench.row import Row
from scripts.gpu_run.stages import STAGES

_FAILURES_NAMED = 8


def verdicts(results: dict[str, Any]) -> list[dict[str, Any]]:
    """The benchmark's goals. An emulated time meets none, and misses none."""
    rows = [Row(**row["facts"]) for row in results.get("timings", ()) if row["facts"]]
    if results["emulated"]:
        rows = [dataclasses.replace(row, seconds=None) for row in rows]
    return [dataclasses.asdict(one) | {"word": one.word} for one in goals.verdicts(rows)]


def lines(results: dict[str, Any]) -> Iterator[str]:
    yield f"== summary, {results['method']}"
    yield from (row["text"] for row in results["card"])
    for goal in results["goals"]:
        if goal["value"] is not None:
            figures = f"{goal['value']:.3g}, at most {goal['limit']:.3g}"
            yield f"{goal['word']}: {goal['workload']}, {goal['what']}: {figures}"
    if unmeasured := sum(goal["value"] is None for goal in results["goals"]):
        yield f"Goals not measured: {unmeasured}"
    for stage in filter(results.__contains__, STAGES):
        failed = [row for row in results[stage] if row["failed"]]
        names = list(dict.fromkeys(row["task"] for row in failed))
        more = ", …" if names[_FAILURES_NAMED:] else ""
        which = f" ({', '.join(names[:_FAILURES_NAMED])}{more})" if failed else ""
        yield f"{stage}: {len(results[stage]) - len(failed)} done, {len(failed)} failed{which}"
