"""The figures that this package aims for, and how a run's rows compare with them.

`python -m scripts.goals FILE` judges the `results.json` that `bench` wrote.
"""

import argparse
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from praxis_cudnn_attn.tools.bench.row import Row

# The rows on which FlexAttention is the peer to beat.
_PACKED = ("chat-8k", "web-8k", "web-32k", "code-32k")
_CAPS = ("", "capped")


@dataclasses.dataclass(frozen=True)
class Goal:
    """A peer of ours may have a figure of at most `limit` times that of another."""

    workload: str
    figure: str  # a field of `Row`
    other: str
    limit: float
    peer: str = "fused"


GOALS = (
    Goal("kernel-causal-8k", "seconds", "cudnn-causal", 1.03),
    Goal("kernel-causal-8k", "seconds", "cudnn-causal", 1 / 0.75, "triton"),
    *(
        Goal(f"kernel-{cap}{rows}", "seconds", "flex", 1, peer)
        for rows in _PACKED
        for cap in _CAPS
        for peer in ("fused", "triton")
    ),
    *(
        Goal(f"kernel-{cap}web-{tokens}", "seconds", "cudnn-causal", 1 / times_as_fast)
        for tokens, times_as_fast in (("8k", 3), ("32k", 10))
        for cap in _CAPS
    ),
    Goal("kernel-float32-2k", "seconds", "stock", 1 / 2),
    Goal("step-web-2k", "seconds", "stock", 1 / 1.3),
    Goal("step-web-8k", "seconds", "stock", 1 / 2),
    Goal("layer-web-32k", "temporary_bytes", "cudnn-causal", 1.15),
    Goal("step-web-8k", "compile_seconds", "stock", 1.5),
    Goal("step-web-8k-x8", "compile_seconds", "stock", 1.5),
)
_WORDS = {"seconds": "time", "temporary_bytes": "memory", "compile_seconds": "compile time"}


@dataclasses.dataclass(frozen=True)
class Verdict:
    workload: str
    what: str
    limit: float
    value: float | None  # None if it was not measured

    @property
    def word(self) -> str:
        if self.value is None:
            return "not measured"
        return "met" if self.value <= self.limit else "MISSED"

    def __str__(self) -> str:
        found = "" if self.value is None else f"{self.value:.3g}, "
        return f"{self.word}: {self.workload}, {self.what}: {found}at most {self.limit:.3g}"


def verdicts(rows: Sequence[Row]) -> Iterator[Verdict]:
    """For each goal that concerns a workload of these rows."""
    by_name = {(row.workload, row.peer): row for row in rows}
    for goal in GOALS:
        if (goal.workload, goal.peer) in by_name:
            ours, theirs = (
                getattr(by_name.get((goal.workload, peer)), goal.figure, None)
                for peer in (goal.peer, goal.other)
            )
            what = f"{goal.peer}'s {_WORDS[goal.figure]} ÷ {goal.other}'s"
            yield Verdict(
                goal.workload, what, goal.limit, ours / theirs if ours and theirs else None
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the results.json of a benchmark")
    results = json.loads(parser.parse_args().results.read_bytes())
    print(f"Every figure was {results['method']}.")
    for verdict in verdicts([Row(**row) for row in results["rows"]]):
        print(verdict)


if __name__ == "__main__":
    main()
