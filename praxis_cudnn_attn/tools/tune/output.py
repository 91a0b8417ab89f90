"""What `tune` leaves its user: a tuning file, and one recommendation."""

import dataclasses
import datetime
import os
from collections.abc import Sequence
from pathlib import Path

from praxis_cudnn_attn.attention.checks import store
from praxis_cudnn_attn.attention.target import Target
from praxis_cudnn_attn.attention.tuning import SETTING, Tuned, file
from praxis_cudnn_attn.attention.tuning.file import Entry, Tilings, TuningFile
from praxis_cudnn_attn.tools.tune.findings import Finding, fastest
from praxis_cudnn_attn.tools.tune.tuner import NOISE

# Tiles that were found on rows this long also serve the lengths that have no entry of their own.
_LONG_ROWS = 1024


class Output:
    """A tuning file, which keeps those of its earlier entries that are for other calls."""

    def __init__(self, path: Path, target: Target) -> None:
        """Reads the file, if it exists. Raises `ValueError` if this run could not add to it."""
        self.path = path
        self._target = target
        emulated = target.surroundings is not None
        self.earlier = TuningFile(str(target), (file.capability(target),), emulated)
        if path.is_dir() or not os.access(path.resolve().parent, os.W_OK):
            raise ValueError(
                f"Cannot write --out={path}. Name a file in a folder that is writable."
            )
        if path.exists() and path.stat().st_size:
            try:
                existing = file.read(path)
            except ValueError as error:
                raise ValueError(
                    f"--out={path} exists, and is not a tuning file that this release can read. "
                    "Delete it, or name another."
                ) from error
            if existing.capabilities != self.earlier.capabilities or existing.emulated != emulated:
                raise ValueError(
                    f"--out={path} holds results for {existing.chip}, and this run is on {target}. "
                    "Delete it, or name another."
                )
            self.earlier = existing

    def write(self, findings: Sequence[Finding], data_name: str) -> None:
        """Writes the earlier entries and the findings so far. A reader never sees half of a file.

        `data_name` names the experiment or the workloads.
        """
        tiles = self.earlier.tiles
        orders = self.earlier.orders
        for finding in findings:
            source = self._describe_source(finding, data_name)
            tiles = _with_tilings(tiles, finding, source)
            if finding.order:
                order = Entry(finding.when, finding.order, source + self._describe_times(finding))
                orders = (order, *_others(orders, order))

        text = file.as_text(dataclasses.replace(self.earlier, tiles=tiles, orders=orders))
        path = self.path.resolve()
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)

    def _describe_source(self, finding: Finding, data_name: str) -> str:
        """Says where, when and on what an entry was measured."""
        problem = finding.calls[0].choice.problem
        how = "Emulated on a CPU, which gives no speeds, for" if self.earlier.emulated else "Run on"
        shape = (
            f"B={problem.batch} T={problem.q_len} S={problem.kv_len} "
            f"N={problem.heads}/{problem.kv_heads} H={problem.head_dim} {problem.dtype}"
        )
        return (
            f"{how} {self._target.name} by `tune` on {datetime.date.today()}, with {data_name} "
            f"({shape}). Versions: {store.versions(self._target)}."
        )

    def _describe_times(self, finding: Finding) -> str:
        """Lists each backend's mean time for one layer, unless the times are the emulator's."""
        if self.earlier.emulated:
            return ""
        times = [
            f"{backend} {total / len(finding.layers):.3g}"
            for backend, total in finding.milliseconds().items()
        ]
        return f" In ms: {', '.join(times)}."


def _with_tilings(
    entries: tuple[Entry[Tilings], ...], finding: Finding, source: str
) -> tuple[Entry[Tilings], ...]:
    """Adds a finding's tilings to the entries.

    They replace an earlier entry for the same calls only once they have been compared with it.
    """
    has_earlier = any(entry.when == finding.when for entry in entries)
    if not finding.tilings or (has_earlier and not _has_compared(finding)):
        return entries

    timed = sum(row.milliseconds is not None for row in finding.tiling_rows)
    exact = Entry(finding.when, finding.tilings, f"{source} Tilings timed: {timed}.")
    entries = (exact, *_others(entries, exact))
    if int(finding.when["length"]) >= _LONG_ROWS:
        when = {name: fact for name, fact in finding.when.items() if name != "length"}
        any_length = dataclasses.replace(exact, when=when)
        entries = (*_others(entries, any_length), any_length)  # last, since the first match wins
    return entries


def _has_compared(finding: Finding) -> bool:
    """Whether each program is past its first two trials: the built-in tiles and the file's own."""
    programs = [row.program for row in finding.tiling_rows]
    tuned = ["forward"] if finding.when["decoding"] else Tilings._fields
    return all(programs.count(program) >= 2 for program in tuned)


def _others[T](entries: Sequence[Entry[T]], new: Entry[T]) -> list[Entry[T]]:
    """Returns the entries that `new` does not replace."""
    return [entry for entry in entries if entry.when != new.when]


def config_line(backend: str) -> str:
    """Returns the line with which an experiment names a backend."""
    return f"CUDNN_ATTENTION_BACKEND = {backend!r}"


def advice_after_emulation(out: Path | None) -> str:
    """Returns the recommendation after an emulated run, whose tuning file is `out`, if any."""
    use = f" {SETTING}={out} works only under emulation, and for `explain`." if out else ""
    return f"Run this on the GPU, since emulated times say nothing of its speed.{use}"


def advice_after_timing(findings: Sequence[Finding], out: Path | None) -> str:
    """Recommends naming a backend, using the tuning file `out`, or changing nothing."""
    measured = [finding for finding in findings if _current_ms(finding) is not None]
    if not measured:
        return "Change nothing: what runs today could not be timed, and the rows above say why."
    current_ms = sum(_current_ms(finding) or 0 for finding in measured)
    with_file_ms = sum(map(_ms_with_the_file, measured))
    # A named backend applies to every layer, so all of them must have been timed.
    backend, named_ms = fastest(findings) or ("auto", current_ms)

    if out:
        use_file = f"Set {SETTING}={out}"
    else:
        use_file = f"Run again with --out=FILE, and set {SETTING}=FILE"
    has_new_tiles = any(row.tuned for finding in measured for row in finding.backend_rows)

    if named_ms < (1 - NOISE) * min(with_file_ms, current_ms):
        new_ms = named_ms
        action = f"Put `{config_line(backend)}` in the experiment"
        if backend == "triton" and has_new_tiles:
            action = f"{use_file}. Also put `{config_line(backend)}` in the experiment"
        if backend == "stock":
            action += ", if it has the memory for T×S logits"
    elif with_file_ms < (1 - NOISE) * current_ms:
        new_ms = with_file_ms
        action = use_file
    else:
        return f"Change nothing: no trial beat what `auto` does today by {NOISE:.0%}."
    return (
        f"{action}. The attention that was timed then takes {new_ms:.3g} ms, "
        f"down from {current_ms:.3g}."
    )


def _current_ms(finding: Finding) -> float | None:
    """Returns the time under `auto`, or under stock for a layer that can have nothing else."""
    times = finding.milliseconds()
    only_stock = {row.backend for row in finding.backend_rows} == {"stock"}
    return times.get("stock" if only_stock else "auto")


def _ms_with_the_file(finding: Finding) -> float:
    """Returns the time of the backend that `auto` would choose with the tuning file.

    That may not be the first of the file's order, which `auto` can pass over to save memory.
    """
    current_ms = _current_ms(finding) or 0
    if not finding.order:
        return current_ms
    tuned = Tuned(finding.tilings, finding.order)
    times = finding.milliseconds()
    backends = [calls.choice_for("auto", tuned).expected_backend for calls in finding.calls]
    return max(times.get(backend, current_ms) for backend in backends)
