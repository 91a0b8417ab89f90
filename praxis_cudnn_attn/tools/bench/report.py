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
from praxis_cudnn_attn.tools.bench.workloads import WORKLOADS, short_length
from praxis_cudnn_attn.tools.hlo import GIB

_PACKAGES = (
    "praxis-cudnn-attn",
    "jax",
    "praxis",
    "triton",
    "jax-triton",
    "torch",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
)


@dataclasses.dataclass
class Report:
    """The rows of one run of the benchmark."""

    method: str  # "run on …" or "compiled for …"
    rows: list[Row] = dataclasses.field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        """Returns the contents of results.json, which also has the main packages' versions."""
        packages = importlib.metadata.distributions()
        installed = {package.name: package.version for package in packages}
        versions = {name: installed[name] for name in _PACKAGES if name in installed}
        return {"versions": versions, **dataclasses.asdict(self)}

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Returns the columns' names and the rows' cells. An empty column is left out."""
        if not self.rows:
            return [], []
        stock_seconds = {row.workload: row.seconds for row in self.rows if row.peer == "stock"}
        rows = [_cells(row, stock_seconds.get(row.workload)) for row in self.rows]
        columns = [name for name in rows[0] if any(cells[name] for cells in rows)]
        return columns, [[cells[name] for name in columns] for cells in rows]

    def write(self, folder: Path) -> None:
        """Writes results.json, results.md and results.png into the folder."""
        markdown = f"Every figure was {self.method}.\n\n{_markdown(*self.table())}\n"
        text = json.dumps(self.as_json(), indent=1) + "\n"
        _write_atomically(folder / "results.json", lambda path: path.write_text(text))
        _write_atomically(
            folder / "results.md", lambda path: path.write_text(markdown, encoding="utf-8")
        )
        _write_atomically(folder / "results.png", self._plot)

    def _plot(self, path: Path) -> None:
        """Draws a bar chart of the memory, and another of the times if there are any."""
        from matplotlib.figure import Figure

        panels: dict[str, Callable[[Row], float]] = {
            "temporary memory on each device, GiB": lambda row: (row.temporary_bytes or 0) / GIB
        }
        if any(row.seconds for row in self.rows):
            panels["time, ms"] = lambda row: (row.seconds or 0) * 1000
        labels = list(dict.fromkeys(map(_label, self.rows)))
        peer_names = [peer for peer in peers.PEERS if any(row.peer == peer for row in self.rows)]

        width = 2 + 6 * len(panels)
        height = 1.6 + len(labels) * (0.15 + 0.13 * len(peer_names))
        figure = Figure((width, height), layout="constrained")
        figure.suptitle(self.method)
        all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, value_of) in zip(all_axes, panels.items(), strict=True):
            self._draw_bars(axes, value_of, labels, peer_names)
            axes.set(xlabel=title, yticks=range(len(labels)), yticklabels=labels, xmargin=0.1)
            axes.tick_params(which="minor", labelbottom=False)
        all_axes[0].invert_yaxis()
        figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
        figure.savefig(path, format="png", dpi=90)

    def _draw_bars(
        self, axes: Any, value_of: Callable[[Row], float], labels: list[str], peer_names: list[str]
    ) -> None:
        """Draws a bar for each row that has a value, with a workload's peers around its label."""
        group_height = 0.8
        for index, peer in enumerate(peer_names):
            rows = [row for row in self.rows if row.peer == peer and value_of(row)]
            shift = group_height * (index + 0.5) / len(peer_names) - group_height / 2
            bars = axes.barh(
                y=[labels.index(_label(row)) + shift for row in rows],
                width=[value_of(row) for row in rows],
                height=group_height / len(peer_names),
                color=f"C{list(peers.PEERS).index(peer)}",
                label=peer,
                log=bool(rows),
            )
            axes.bar_label(bars, fmt=_format_number, fontsize=7, padding=2)


def summary_line(row: Row, unit: str = "ms") -> str:
    """Sums a row up in one line, to print as soon as it is measured."""
    cells = _cells(row, stock_seconds=None)
    templates = {
        "ms": "{} " + unit,
        "error": "error {}",
        "its data reaches": "{}",
        "cuDNN's call": "cuDNN's call: {}",
        "temporary GiB": "{} GiB",
        "note": "{}",
    }
    facts = [text.format(cells[column]) for column, text in templates.items() if cells[column]]
    return f"{cells['workload']} {row.peer}: {'; '.join(facts)}"


def _markdown(columns: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] * len(columns)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (columns, rule, *rows))


def _label(row: Row) -> str:
    """Returns the workload's name, followed by the length if that was searched for."""
    searched = WORKLOADS[row.workload].scope == "longest"
    return f"{row.workload}: {short_length(row.tokens)}" if searched else row.workload


def _cells(row: Row, stock_seconds: float | None) -> dict[str, str]:
    """Returns the text of each column of a row, which is empty where there is no figure."""
    speed_up = stock_seconds / row.seconds if stock_seconds and row.seconds else None
    kernel_count = sum(row.kernels.values())
    return {
        "workload": _label(row),
        "peer": f"{row.peer} ({row.backend})" if row.backend else row.peer,
        "its data reaches": _format_counts(row.launches, separator=" × "),
        "cuDNN's call": row.cudnn_call or "",
        "logits ÷ need": " ".join(f"{ratio:.2f}" for ratio in row.logits_over_need.values()),
        "ms": _format_number(row.seconds, scale=1000),
        "× stock": _format_number(speed_up),
        "error": "" if row.error is None else f"{row.error:.0e}",
        "temporary GiB": _format_number(row.temporary_bytes, scale=1 / GIB),
        "total GiB": _format_number(row.total_bytes, scale=1 / GIB),
        "of which workspace": _format_number(row.workspace_bytes / GIB)
        if row.workspace_bytes
        else "",
        "kernels": str(kernel_count) if kernel_count else "",
        "collectives": _format_counts(row.collectives, separator=" "),
        "launches a layer": _format_number(row.layer_launches),
        "MiB a layer": _format_number(row.layer_bytes, scale=1 / 2**20),
        "host waits a layer": _format_number(row.layer_waits),
        "spilled bytes": _format_number(row.spilled_bytes),
        "shared KiB": _format_number(row.shared_bytes, scale=1 / 1024),
        "compile s": _format_number(row.compile_seconds),
        "note": _note(row),
    }


def _note(row: Row) -> str:
    """Says why a row lacks figures, or that its peer does not compute the workload."""
    if row.problem:
        return row.problem
    if row.uncounted:
        return f"not counted: {row.uncounted}"
    if not peers.computes_the_workload(row.peer, WORKLOADS[row.workload]):
        return "another computation"
    return ""


def _format_counts(counts: dict[str, int], separator: str) -> str:
    return ", ".join(f"{count}{separator}{name}" for name, count in sorted(counts.items()))


def _format_number(value: float | None, scale: float = 1) -> str:
    """Writes `value * scale` with three significant digits, or from 100 up as a whole number."""
    if value is None:
        return ""
    value = value * scale
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Writes a file under another name and renames it, so that it is never seen half written."""
    partial = path.with_name(f".{path.name}.partial")
    write(partial)
    os.replace(partial, path)
