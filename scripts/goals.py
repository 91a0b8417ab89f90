"""The figures that this package aims for. `python -m scripts.goals RESULTS.json` judges a `bench`.

Those for speed are for an H100, with all peers timed in one run, and in training cover both passes.
It imports no JAX, since the GPU run's supervisor reads it.
"""

import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

type Row = dict[str, Any]  # the fields of the benchmark's `Row`

# The rows on which FlexAttention is the peer to beat.
_PACKED = ("chat-8k", "web-8k", "code-8k", "web-32k", "code-32k")
_CAPS = ("", "capped")
_CACHES = ("full", "eight", "short", "ragged", "paged", "window")


@dataclasses.dataclass(frozen=True)
class Goal:
    """A goal that `peer`'s figure on a workload be at most `limit` times that of `other`."""

    workload: str
    figure: str  # a field of `Row`
    other: str
    limit: float
    peer: str = "fused"


GOALS = (
    Goal("kernel-causal-8k", "seconds", "cudnn-causal", 1.03),
    Goal("kernel-causal-8k", "seconds", "cudnn-causal", 1 / 0.75, "triton"),
    Goal("kernel-capped-8k", "seconds", "cudnn-causal", 1 / 0.8),
    Goal("kernel-capped-8k", "seconds", "triton", 1),
    *(
        Goal(f"kernel-{cap}{rows}", "seconds", "flex", 1, peer)
        for rows in _PACKED
        for cap in _CAPS
        for peer in ("fused", "triton")
    ),
    *(Goal(f"kernel-{cap}{rows}", "seconds", "triton", 1) for rows in _PACKED for cap in _CAPS),
    *(
        Goal(f"kernel-{cap}web-{tokens}", "seconds", "cudnn-causal", 1 / times_as_fast)
        for tokens, times_as_fast in (("8k", 3), ("32k", 10))
        for cap in _CAPS
    ),
    Goal("kernel-float32-2k", "seconds", "stock", 1 / 2),
    Goal("step-web-2k", "seconds", "stock", 1 / 1.3),
    Goal("step-web-8k", "seconds", "stock", 1 / 2),
    Goal("step-cappedweb-2k", "seconds", "cudnn-causal", 1),
    Goal("step-cappedweb-8k", "seconds", "cudnn-causal", 1),
    Goal("decode-full-32k", "seconds", "copy", 1 / 0.8),
    *(Goal(f"decode-{cache}-32k", "seconds", "stock", 1) for cache in _CACHES),
    Goal("decode-fp8-32k", "seconds", "16-bit", 1 / 1.6),
    Goal("decode-mixed-32k", "seconds", "two-calls", 1),
    Goal("cpu-decode-mixed-2k", "seconds", "two-calls", 1.5),
    Goal("cpu-generate-32k", "seconds", "stock", 1 / 5),
    Goal("layer-web-32k", "temporary_bytes", "cudnn-causal", 1.15),
    Goal("step-web-8k", "compile_seconds", "stock", 1.5),
    Goal("step-web-8k-x8", "compile_seconds", "stock", 1.5),
)
# For each of our peers: the next leaner one, and how many more launches and MiB a layer may take.
_LAYER_ALLOWANCES = {"fused": ("cudnn-causal", 8, 4), "drop-in": ("fused", 30, 200)}
_FIGURE_NAMES = {"seconds": "time", "temporary_bytes": "memory", "compile_seconds": "compile time"}


@dataclasses.dataclass(frozen=True)
class Verdict:
    """A measured value, beside the most that a goal allows."""

    workload: str
    what: str
    limit: float
    value: float | None  # None if it was not measured

    @property
    def word(self) -> str:
        """Whether the goal was met, missed or not measured."""
        if self.value is None:
            return "not measured"
        return "met" if self.value <= self.limit else "MISSED"

    def __str__(self) -> str:
        measured = "" if self.value is None else f"{self.value:.3g}, "
        return f"{self.word}: {self.workload}, {self.what}: {measured}at most {self.limit:.3g}"


def verdicts(rows: Sequence[Row]) -> Iterator[Verdict]:
    """Judges each goal that concerns a workload of these rows."""
    by_name = {(row["workload"], row["peer"]): row for row in rows}
    for goal in GOALS:
        ours = by_name.get((goal.workload, goal.peer))
        if ours:
            yield _judge_goal(goal, ours, by_name.get((goal.workload, goal.other), {}))
    for row in rows:
        yield from _judge_row(row)
        if row["workload"].startswith("step-cappedweb-2k") and row["peer"] in _LAYER_ALLOWANCES:
            yield from _judge_layer(row, by_name)

    short = by_name.get(("cpu-decode-short-32k", "fused"))
    if short:
        full = by_name.get(("cpu-decode-full-32k", "fused"), {})
        ratio = _ratio(short["seconds"], full.get("seconds"))
        yield Verdict(short["workload"], "time ÷ a full cache's", 0.1, ratio)


def _judge_goal(goal: Goal, ours: Row, theirs: Row) -> Verdict:
    whose = "" if goal.peer == "fused" else f"{goal.peer}'s "
    what = f"{whose}{_FIGURE_NAMES[goal.figure]} ÷ {goal.other}'s"
    if ours["launches"] and ours["launches"] == theirs.get("launches"):
        what += f", though both ran {' and '.join(ours['launches'])}"
    ratio = _ratio(ours[goal.figure], theirs.get(goal.figure))
    return Verdict(goal.workload, what, goal.limit, ratio)


def _judge_row(row: Row) -> Iterator[Verdict]:
    """Judges the limits that need no other peer."""
    workload = row["workload"]
    if row["peer"] == "triton" and workload in ("kernel-web-8k", "kernel-web-32k"):
        yield Verdict(workload, "Triton's spilled bytes", 0, row["spilled_bytes"])
    if row["peer"] == "fused" and workload.startswith("decode-"):
        yield Verdict(workload, "temporary MiB", 32, _ratio(row["temporary_bytes"], 2**20))
        if row["backend"] != "stock" and row["logits_over_need"]:
            keys_read = max(row["logits_over_need"].values())
            yield Verdict(workload, "keys read ÷ live keys", 1.1, keys_read)


def _judge_layer(row: Row, by_name: dict[tuple[str, str], Row]) -> Iterator[Verdict]:
    """Judges what one layer of a training step costs, beyond that of a leaner peer."""
    workload, peer = row["workload"], row["peer"]
    if row["layer_waits"] is None:  # only a step that is compiled for an absent GPU is counted
        return
    yield Verdict(workload, f"{peer}'s host waits a layer", 0, row["layer_waits"])
    other, most_launches, most_mib = _LAYER_ALLOWANCES[peer]
    theirs = by_name.get((workload, other), {})
    launches = mib = None
    if theirs.get("layer_waits") is not None:
        launches = row["layer_launches"] - theirs["layer_launches"]
        mib = (row["layer_bytes"] - theirs["layer_bytes"]) / 2**20
    yield Verdict(workload, f"{peer}'s launches a layer beyond {other}'s", most_launches, launches)
    yield Verdict(workload, f"{peer}'s MiB a layer beyond {other}'s", most_mib, mib)


def _ratio(ours: float | None, theirs: float | None) -> float | None:
    return None if ours is None or not theirs else ours / theirs


if __name__ == "__main__":
    (path,) = sys.argv[1:]
    results = json.loads(Path(path).read_bytes())
    for verdict in verdicts(results["rows"]):
        print(verdict)
