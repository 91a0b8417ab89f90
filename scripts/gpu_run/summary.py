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
    yield f"== summary, {results['method']}"
    yield from (row["text"] for row in results["card"])
    judged = verdicts(results)
    yield from (str(one) for one in judged if one.value is not None)
    if unmeasured := sum(one.value is None for one in judged):
        yield f"Goals not measured: {unmeasured}"
    for stage in filter(results.__contains__, STAGES):
        failed = [row for row in results[stage] if row["failed"]]
        names = list(dict.fromkeys(row["task"] for row in failed))
        more = ", …" if names[_FAILURES_NAMED:] else ""
        which = f" ({', '.join(names[:_FAILURES_NAMED])}{more})" if failed else ""
        yield f"{stage}: {len(results[stage]) - len(failed)} done, {len(failed)} failed{which}"
