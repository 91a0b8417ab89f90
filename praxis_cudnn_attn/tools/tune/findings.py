"""What `tune` has learnt so far."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from praxis_cudnn_attn.attention.tuning import file
from praxis_cudnn_attn.attention.tuning.file import Fact, Order, Tiling, Tilings
from praxis_cudnn_attn.tools.tune.calls import Calls


@dataclasses.dataclass
class BackendRow:
    """The result of trying one backend on a group of layers."""

    layers: list[str]
    backend: str
    reaches: list[str] = dataclasses.field(default_factory=list)  # the kernels, for each batch
    logits_over_need: float | None = None  # counted, in its costliest sweep, if its tiles are known
    milliseconds: float | None = None  # of both passes of one layer, the mean over the batches
    problem: str | None = None
    tuned: bool = False  # whether the Triton kernel had the tiles that were found


@dataclasses.dataclass
class TilingRow:
    """The result of trying one tiling for one of the Triton kernel's programs."""

    layers: list[str]
    program: str
    tiling: Tiling
    milliseconds: float | None = None  # of one layer, the mean over the layers and the batches
    problem: str | None = None
    is_best: bool = False  # so far


@dataclasses.dataclass
class Finding:
    """The results for calls that a tuning file cannot tell apart, and which share its entries."""

    when: dict[str, Fact]  # the facts by which a tuning file knows these calls
    calls: list[Calls]
    backend_rows: list[BackendRow] = dataclasses.field(default_factory=list)
    tiling_rows: list[TilingRow] = dataclasses.field(default_factory=list)
    tilings: Tilings | None = None  # the fastest that gave right results
    order: Order = ()  # of the backends, the fastest first

    @property
    def layers(self) -> list[str]:
        """The paths of all of its layers."""
        return [path for calls in self.calls for path in calls.paths]

    def milliseconds(self) -> dict[str, float]:
        """Returns the total time over the layers, for each backend that was timed on all of them.

        If a layer was timed twice on a backend, the later row counts.
        """
        times: dict[str, dict[str, float]] = collections.defaultdict(dict)
        for row in self.backend_rows:
            if row.milliseconds is not None:
                times[row.backend] |= dict.fromkeys(row.layers, row.milliseconds)
        return {
            backend: sum(by_layer.values())
            for backend, by_layer in times.items()
            if len(by_layer) == len(self.layers)
        }


def group_calls(all_calls: Iterable[Calls]) -> list[Finding]:
    """Groups the calls that a tuning file cannot tell apart, into findings with no results yet."""
    findings: dict[object, Finding] = {}
    for calls in all_calls:
        when = file.facts(calls.choice.problem)
        finding = findings.setdefault(tuple(when.values()), Finding(when, calls=[]))
        finding.calls.append(calls)
    return list(findings.values())


def fastest(findings: Sequence[Finding]) -> tuple[str, float] | None:
    """Returns the fastest backend of those timed on every layer, if any, and its total time."""
    all_times = [finding.milliseconds() for finding in findings]
    common = [name for name in all_times[0] if all(name in times for times in all_times)]
    totals = [(name, sum(times[name] for times in all_times)) for name in common]
    return min(totals, key=lambda total: total[1], default=None)
