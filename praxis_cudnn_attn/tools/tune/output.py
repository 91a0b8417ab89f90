"""What `tune` leaves its user: a tuning file, and one recommendation."""

import dataclasses
import datetime
import os
from collections.abc import Sequence
from pathlib import Path

from praxis_cudnn_attn.attention.checks import store
from praxis_cudnn_attn.attention.target import Target
from praxis_cudnn_attn.attention.tuning import SETTING, Tuned, file
from praxis_cudnn_attn.attention.tuning.file import Entry, TuningFile
from praxis_cudnn_attn.tools.tune.findings import Finding, fastest
from praxis_cudnn_attn.tools.tune.tuner import NOISE

# Tiles that were found on rows this long also serve the lengths that have no entry of their own.
_LONG_ROWS = 1024


class Output:
    """A tuning file, which keeps those of its earlier entries that are for other calls."""

    def __init__(self, path: Path, target: Target) -> None:
        self.path, self._target = path, target
        emulated = target.surroundings is not None
        self.earlier = TuningFile(str(target), (file.capability(target),), emulated)
        if path.is_dir() or not os.access(path.resolve().parent, os.W_OK):
            raise ValueError(
                f"Cannot write --out={path}. Name a file in a folder that is writable."
            )
        if path.exists() and path.stat().st_size:
            try:
                found = file.read(path)
            except ValueError as error:
                raise ValueError(
                    f"--out={path} exists, and is not a tuning file that this release can read. "
                    "Delete it, or name another."
                ) from error
            if (found.capabilities, found.emulated) != (self.earlier.capabilities, emulated):
                raise ValueError(
                    f"--out={path} holds results for {found.chip}, and this run is on {target}. "
                    "Delete it, or name another."
                )
            self.earlier = found

    def write(self, findings: Sequence[Finding], data: str) -> None:
        """`data` names the experiment or the workloads. A reader never sees half of a file."""
        tiles, orders = self.earlier.tiles, self.earlier.orders
        for finding in findings:
            when, source = finding.when, self._source(finding, data)
            has_earlier = any(entry.when == when for entry in tiles)
            if finding.tilings and (_has_compared(finding) or not has_earlier):
                timed = sum(row.milliseconds is not None for row in finding.tiling_rows)
                entry = Entry(when, finding.tilings, f"{source} Tilings timed: {timed}.")
                tiles = (entry, *_others(tiles, entry))
                if int(when["length"]) >= _LONG_ROWS:
                    any_length = {name: fact for name, fact in when.items() if name != "length"}
                    entry = dataclasses.replace(entry, when=any_length)
                    tiles = (*_others(tiles, entry), entry)
            if finding.order:
                order = Entry(when, finding.order, source + self._times(finding))
                orders = (order, *_others(orders, order))
        text = file.as_text(dataclasses.replace(self.earlier, tiles=tiles, orders=orders))
        path = self.path.resolve()
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)

    def _source(self, finding: Finding, data: str) -> str:
        p, where = finding.calls[0].choice.problem, self._target
        how = "Emulated on a CPU, which gives no speeds, for" if self.earlier.emulated else "Run on"
        shape = f"B={p.batch} T={p.q_len} S={p.kv_len} N={p.heads}/{p.kv_heads} H={p.head_dim}"
        return (
            f"{how} {where.name} by `tune` on {datetime.date.today()}, with {data} "
            f"({shape} {p.dtype}). Versions: {store.versions(where)}."
        )

    def _times(self, finding: Finding) -> str:
        if self.earlier.emulated:
            return ""
        times, count = finding.milliseconds().items(), len(finding.layers)
        return f" In ms: {', '.join(f'{n} {ms / count:.3g}' for n, ms in times)}."


def _has_compared(finding: Finding) -> bool:
    """Whether each program is past its first two trials: the built-in tiles and the file's own."""
    programs = [row.program for row in finding.tiling_rows]
    tuned = ["forward"] if finding.when["decoding"] else file.Tilings._fields
    return all(programs.count(program) >= 2 for program in tuned)


def _others[T](entries: Sequence[Entry[T]], new: Entry[T]) -> list[Entry[T]]:
    return [entry for entry in entries if entry.when != new.when]


def config_line(backend: str) -> str:
    return f"CUDNN_ATTENTION_BACKEND = {backend!r}"


def after_a_rehearsal(out: Path | None) -> str:
    use = f" {SETTING}={out} works only under emulation, and for `explain`." if out else ""
    return f"Run this on the GPU, since emulated times say nothing of its speed.{use}"


def after_timing(findings: Sequence[Finding], out: Path | None) -> str:
    measured = [finding for finding in findings if _present(finding) is not None]
    if not measured:
        return "Change nothing: what runs today could not be timed, and the rows above say why."
    now = sum(_present(finding) or 0 for finding in measured)
    with_file = sum(map(_with_the_file, measured))
    use_file = (
        f"Set {SETTING}={out}" if out else f"Run again with --out=FILE, and set {SETTING}=FILE"
    )
    # A named backend applies to every layer, so all of them must have been timed.
    backend, named = fastest(findings) or ("auto", now)
    has_new_tiles = any(row.tuned for finding in measured for row in finding.backend_rows)
    if named < (1 - NOISE) * min(with_file, now):
        action, then = f"Put `{config_line(backend)}` in the experiment", named
        if backend == "triton" and has_new_tiles:
            action = f"{use_file}. Also put `{config_line(backend)}` in the experiment"
        if backend == "stock":
            action += ", if it has the memory for T×S logits"
    elif with_file < (1 - NOISE) * now:
        action, then = use_file, with_file
    else:
        return f"Change nothing: no trial beat what `auto` does today by {NOISE:.0%}."
    return f"{action}. The attention that was timed then takes {then:.3g} ms, down from {now:.3g}."


def _present(finding: Finding) -> float | None:
    """The milliseconds under `auto`, which is stock for a layer that can have nothing else."""
    times = finding.milliseconds()
    only_stock = {row.backend for row in finding.backend_rows} == {"stock"}
    return times.get("stock" if only_stock else "auto")


def _with_the_file(finding: Finding) -> float:
    """`auto` may still pass over the first of the order, as it does to save memory."""
    present = _present(finding) or 0
    if not finding.order:
        return present
    tuned, times = Tuned(finding.tilings, finding.order), finding.milliseconds()
    return max(times.get(one.on("auto", tuned).expected_backend, present) for one in finding.calls)
