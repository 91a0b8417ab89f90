"""The run's last lines, for a host that returns only the end of a command's output."""

from collections.abc import Iterator
from typing import Any

from scripts import goals
from scripts.gpu_run.stages import STAGES

_FAILURES_NAMED = 8


def verdicts(results: dict[str, Any]) -> list[goals.Verdict]:
    """Judges the timings by the goals. An emulated time meets none, and misses none."""
    rows = [row["facts"] for row in results.get("timings", ()) if row["facts"]]
    if results["emulated"]:
        rows = [row | {"seconds": None} for row in rows]
    return list(goals.verdicts(rows))


def lines(results: dict[str, Any]) -> Iterator[str]:
    """Yields the summary: the card, the goals, and each stage's count of failures."""
    yield f"== summary, {results['method']}"
    yield from (row["text"] for row in results["card"])

    judged = verdicts(results)
    yield from (str(verdict) for verdict in judged if verdict.value is not None)
    unmeasured = sum(verdict.value is None for verdict in judged)
    if unmeasured:
        yield f"Goals not measured: {unmeasured}"

    for stage in STAGES:
        if stage in results:
            yield _stage_line(stage, results[stage])


def _stage_line(stage: str, rows: list[dict[str, Any]]) -> str:
    failed = [row for row in rows if row["failed"]]
    line = f"{stage}: {len(rows) - len(failed)} done, {len(failed)} failed"
    if not failed:
        return line
    tasks = list(dict.fromkeys(row["task"] for row in failed))
    if len(tasks) > _FAILURES_NAMED:
        tasks = [*tasks[:_FAILURES_NAMED], "…"]
    return f"{line} ({', '.join(tasks)})"
