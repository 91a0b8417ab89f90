"""What `tune` has learnt so far."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from praxis_cudnn_attn.attention.tuning import file
from praxis_cudnn_attn.attention.tuning.file import Fact, Order, Tiling, Tilings
from praxis_cudnn_attn.tools.tune.calls import Calls


@dataclasses.dataclass
class BackendRow:
    layers: list[str]
    backend: str
    reaches: list[str] = dataclasses.field(default_factory=list)  # the kernels, for each batch
    logits_over_need: float | None = None  # counted, in its costliest sweep, if its tiles are known
    milliseconds: float | None = None  # of both passes of one layer, the mean over the batches
    problem: str | None = None
    tuned: bool = False  # whether the Triton kernel had the tiles that were found


@dataclasses.dataclass
class TilingRow:
    layers: list[str]
    program: str
    tiling: Tiling
    milliseconds: float | None = None  # of one layer, the mean over the layers and the batches
    problem: str | None = None
    is_best: bool = False  # so far


@dataclasses.dataclass
class Finding:
    """For calls that a tuning file cannot tell apart, and that therefore share its entries."""

    when: dict[str, Fact]
    calls: list[Calls]
    backend_rows: list[BackendRow] = dataclasses.field(default_factory=list)
    tiling_rows: list[TilingRow] = dataclasses.field(default_factory=list)
    tilings: Tilings | None = None  # the fastest that gave right results
    order: Order = ()

    @property
    def layers(self) -> list[str]:
        return [path for calls in self.calls for path in calls.paths]

    def milliseconds(self) -> dict[str, float]:
        """Over all of the layers, for each backend that was timed on all. Later rows count."""
        times: dict[str, dict[str, float]] = collections.defaultdict(dict)
        for row in self.backend_rows:
            if row.milliseconds is not None:
                times[row.backend] |= dict.fromkeys(row.layers, row.milliseconds)
        count = len(self.layers)
        return {name: sum(one.values()) for name, one in times.items() if len(one) == count}


def grouped(every: Iterable[Calls]) -> list[Finding]:
    findings: dict[object, Finding] = {}
    for calls in every:
        when = file.facts(calls.choice.problem)
        findings.setdefault(tuple(when.values()), Finding(when, [])).calls.append(calls)
    return list(findings.values())


def fastest(findings: Sequence[Finding]) -> tuple[str, float] | None:
    """The backend that every layer can have with the least time over all of them, and that time."""
    times = [finding.milliseconds() for finding in findings]
    common = [name for name in times[0] if all(name in one for one in times)]
    totals = [(name, sum(one[name] for one in times)) for name in common]
    return min(totals, key=lambda total: total[1], default=None)
