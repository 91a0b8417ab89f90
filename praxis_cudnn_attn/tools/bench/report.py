"""The benchmark's results as JSON, a table and a plot."""

import dataclasses
import importlib.metadata
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from praxis_cudnn_attn.tools.bench import peers
from praxis_cudnn_attn.tools.bench.measure import Row
from praxis_cudnn_attn.tools.bench.workloads import WORKLOADS, short
from praxis_cudnn_attn.tools.hlo import GIB

_PACKAGES = (
    "praxis-cudnn-attn", "jax", "praxis", "triton", "jax-triton", "torch",
    "nvidia-cudnn-cu12", "nvidia-cudnn-cu13",
)  # fmt: skip


@dataclasses.dataclass
class Report:
    method: str  # "run on …" or "compiled for …"
    rows: list[Row] = dataclasses.field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        installed = {one.name: one.version for one in importlib.metadata.distributions()}
        versions = {name: installed[name] for name in _PACKAGES if name in installed}
        return {"versions": versions, **dataclasses.asdict(self)}

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The columns that some row fills, and the rows."""
        stock = {row.workload: row.seconds for row in self.rows if row.peer == "stock"}
        cells = [_cells(row, stock.get(row.workload)) for row in self.rows]
        columns = [name for name in (cells[0] if cells else ()) if any(row[name] for row in cells)]
        return columns, [[row[name] for name in columns] for row in cells]

    def write(self, folder: Path) -> None:
        markdown = f"Every figure was {self.method}.\n\n{_markdown(*self.table())}\n"
        text = json.dumps(self.as_json(), indent=1) + "\n"
        _replace(folder / "results.json", lambda path: path.write_text(text))
        _replace(folder / "results.md", lambda path: path.write_text(markdown, encoding="utf-8"))
        _replace(folder / "results.png", self._plot)

    def _plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        panels: dict[str, Callable[[Row], float]] = {
            "temporary memory on each device, GiB": lambda row: (row.temporary_bytes or 0) / GIB
        }
        if any(row.seconds for row in self.rows):
            panels["time, ms"] = lambda row: (row.seconds or 0) * 1000
        labels = list(dict.fromkeys(map(_label, self.rows)))
        names = [peer for peer in peers.PEERS if any(row.peer == peer for row in self.rows)]
        height = 1.6 + len(labels) * (0.15 + 0.13 * len(names))
        figure = Figure((2 + 6 * len(panels), height), layout="constrained")
        figure.suptitle(self.method)
        all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, value) in zip(all_axes, panels.items(), strict=True):
            for place, peer in enumerate(names):
                rows = [row for row in self.rows if row.peer == peer and value(row)]
                shift = 0.8 * (place + 0.5) / len(names) - 0.4
                bars = axes.barh(
                    [labels.index(_label(row)) + shift for row in rows],
                    [value(row) for row in rows],
                    0.8 / len(names),
                    color=f"C{list(peers.PEERS).index(peer)}",
                    label=peer,
                    log=bool(rows),
                )
                axes.bar_label(bars, fmt=_figure, fontsize=7, padding=2)
            axes.set(xlabel=title, yticks=range(len(labels)), yticklabels=labels, xmargin=0.1)
            axes.tick_params(which="minor", labelbottom=False)
        all_axes[0].invert_yaxis()
        figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
        figure.savefig(path, format="png", dpi=90)


def line(row: Row, unit: str = "ms") -> str:
    """The row in brief, to print as soon as it is measured."""
    cells = _cells(row, None)
    facts = (
        cells["ms"] and f"{cells['ms']} {unit}",
        cells["error"] and f"error {cells['error']}",
        cells["its data reaches"],
        row.cudnn_call and f"cuDNN's call: {row.cudnn_call}",
        cells["temporary GiB"] and f"{cells['temporary GiB']} GiB",
        cells["note"],
    )
    return f"{cells['workload']} {row.peer}: {'; '.join(fact for fact in facts if fact)}"


def _markdown(columns: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows))


def _label(row: Row) -> str:
    searched = WORKLOADS[row.workload].scope == "longest"
    return f"{row.workload}: {short(row.tokens)}" if searched else row.workload


def _cells(row: Row, stock_seconds: float | None) -> dict[str, str]:
    def counts(found: dict[str, int], times: str = " ") -> str:
        return ", ".join(f"{count}{times}{name}" for name, count in sorted(found.items()))

    floor = not peers.computes_the_workload(row.peer, WORKLOADS[row.workload])
    speed_up = stock_seconds / row.seconds if stock_seconds and row.seconds else None
    uncounted = row.uncounted and f"not counted: {row.uncounted}"
    return {
        "workload": _label(row),
        "peer": f"{row.peer} ({row.backend})" if row.backend else row.peer,
        "its data reaches": counts(row.launches, " × "),
        "cuDNN's call": row.cudnn_call or "",
        "logits ÷ need": " ".join(f"{ratio:.2f}" for ratio in row.logits_over_need.values()),
        "ms": _figure(row.seconds and row.seconds * 1000),
        "× stock": _figure(speed_up),
        "error": "" if row.error is None else f"{row.error:.0e}",
        "temporary GiB": _figure(row.temporary_bytes and row.temporary_bytes / GIB),
        "total GiB": _figure(row.total_bytes and row.total_bytes / GIB),
        "of which workspace": _figure((row.workspace_bytes or 0) / GIB or None),
        "kernels": str(sum(row.kernels.values()) or ""),
        "collectives": counts(row.collectives),
        "launches a layer": _figure(row.layer_launches),
        "MiB a layer": _figure(row.layer_bytes and row.layer_bytes / 2**20),
        "host waits a layer": _figure(row.layer_waits),
        "spilled bytes": _figure(row.spilled_bytes),
        "shared KiB": _figure(row.shared_bytes and row.shared_bytes / 1024),
        "compile s": _figure(row.compile_seconds),
        "note": row.problem or uncounted or ("another computation" if floor else ""),
    }


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _replace(path: Path, write: Callable[[Path], object]) -> None:
    """An interrupted run keeps the last whole file."""
    partial = path.with_name(f".{path.name}.partial")
    write(partial)
    os.replace(partial, path)
