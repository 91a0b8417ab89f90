"""Prints each trial's time as it is measured, and then what to do."""

import argparse
import contextlib
import dataclasses
import os
import signal
import sys
import time
from collections.abc import Iterator

import jax

from praxis_cudnn_attn.attention import tuning
from praxis_cudnn_attn.attention.checks import self_check
from praxis_cudnn_attn.attention.target import Target, current_target
from praxis_cudnn_attn.simulation import targets
from praxis_cudnn_attn.simulation.compile_only import may_have_gpu
from praxis_cudnn_attn.tools import logs
from praxis_cudnn_attn.tools.bench import workloads
from praxis_cudnn_attn.tools.cli import display, experiments
from praxis_cudnn_attn.tools.tune import calls, findings, tuner
from praxis_cudnn_attn.tools.tune.findings import BackendRow, Finding
from praxis_cudnn_attn.tools.tune.output import Output, after_a_rehearsal, after_timing, config_line


def run(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + options.seconds
    if bool(options.workload) == bool(options.pax_flags):
        raise ValueError("Name either an experiment, with --exp=module.Class, or a --workload.")
    if not jax.config.jax_platforms and not may_have_gpu():
        jax.config.update("jax_platforms", "cpu")  # or the CUDA plugin looks for one, and complains
    stream = sys.stderr if options.json else sys.stdout
    with logs.quiet(), _own_settings(), contextlib.ExitStack() as stack:
        # An experiment is loaded before JAX starts, since it may set JAX's flags.
        experiment = None if options.workload else _load(options)
        target, method = _target(options)
        timed = bool(options.emulate) or target.surroundings is None
        if options.out and not (timed and target.platform == "cuda"):
            raise ValueError(
                "--out needs an NVIDIA GPU, and JAX found none. To rehearse, add --emulate=h100."
            )
        stack.enter_context(target.in_force())
        output = Output(options.out, target) if options.out else None
        name, found = _read(options, experiment)

        print(f"{name}: {method}.", file=stream, flush=True)
        signals = stack.enter_context(_noting_signals()) if timed else []
        earlier = output.earlier if output else None
        timer = tuner.Tuner(deadline, bool(options.emulate), earlier, lambda: bool(signals))
        layers = None
        for row in timer.run(found) if timed else tuner.count(found):
            if output:
                output.write(found, name)
            if row.layers != layers:
                print(f"\n{display.first_and_count(layers := row.layers)}", file=stream)
            print(f"  {_line(row, bool(options.emulate))}", file=stream, flush=True)
        recommendation = _recommendation(options, found, timed)

    notes = list(_notes(options, found, signals))
    if options.json:
        _print_json(options, found, method=method, timed=timed, notes=notes, advice=recommendation)
    else:
        print("", *notes, recommendation, sep="\n")
    if signals:
        return 128 + signals[0]
    return int(timed and not any(finding.milliseconds() for finding in found))


def _load(options: argparse.Namespace) -> object:
    with display.progress() as say:
        say("Loading Paxml and the experiment")
        return experiments.from_flags(options.pax_flags)


def _target(options: argparse.Namespace) -> tuple[Target, str]:
    """The device, and how the figures will be obtained."""
    if chip := options.emulate:
        return targets.simulated(chip, "emulated"), (
            f"{chip} emulated on a CPU, on at most {calls.EMULATED_TOKENS} tokens of one row. "
            "The times are the emulator's, and are not speeds"
        )
    if (target := current_target()).platform != "cpu":
        return target, f"run on {target}"
    method = f"counted for {options.target}. There is no GPU here, so nothing was timed"
    return targets.simulated(options.target, "compiled"), method


def _read(options: argparse.Namespace, experiment: object) -> tuple[str, list[Finding]]:
    """The name of the data, and its calls."""
    if options.workload:
        chosen = workloads.select(options.workload)
        return options.workload, findings.grouped(map(calls.of_workload, chosen))
    from praxis_cudnn_attn.tools.preflight import batches, job
    from praxis_cudnn_attn.tools.tune import capture

    with display.progress() as say:
        say("Reading the batches")
        config = job.read(experiment)
        data = batches.first(config, options.batches, options.batch_size)
        captured = capture.of(config, job.variants_of(config, "auto").fused, data)
    if not captured:
        raise ValueError(f"{config.name} has no attention that can be fused. `explain` says why.")
    return config.name, findings.grouped(captured)


@contextlib.contextmanager
def _own_settings() -> Iterator[None]:
    """Trials start from the built-in defaults, and each has a check of its own."""
    ours = {tuning.SETTING: "", self_check.SETTING: "0"}
    before = {name: os.environ[name] for name in ours if name in os.environ}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """The first signal lets the trial in hand finish. A second ends the process at once."""
    received: list[int] = []
    numbers = signal.SIGINT, signal.SIGTERM

    def note(number: int, _: object) -> None:
        received.append(number)
        for one in numbers:
            signal.signal(one, signal.SIG_DFL)

    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _line(row: tuner.Row, emulated: bool) -> str:
    if isinstance(row, BackendRow):
        what = row.backend + (", with the best tiles" if row.tuned else "")
        remarks = [f"reaches {', '.join(dict.fromkeys(row.reaches))}"] if row.reaches else []
        if row.logits_over_need is not None:
            remarks.append(f"computes {row.logits_over_need:.2f} times the logits needed")
    else:
        tiling = row.tiling
        what = f"{row.program:14} {tiling.own:3}×{tiling.step:<3} "
        what += f"warps {tiling.warps}, stages {tiling.stages}"
        remarks = ["best so far"] if row.is_best else []
    unit = "emulated ms" if emulated else "ms"
    taken = "" if row.milliseconds is None else f"{row.milliseconds:8.3f} {unit}"
    return f"{what:42}{taken}  {row.problem or '; '.join(remarks)}".rstrip()


def _notes(options: argparse.Namespace, found: list[Finding], signals: list[int]) -> Iterator[str]:
    if signals:
        yield f"Stopped by {signal.Signals(signals[0]).name}. The best so far is kept."
    for finding in found:
        if not finding.backend_rows:
            yield f"The run ended before it reached {display.first_and_count(finding.layers)}."
    if options.out:
        yield f"Wrote {options.out}."


def _recommendation(options: argparse.Namespace, found: list[Finding], timed: bool) -> str:
    if options.emulate:
        return after_a_rehearsal(options.out)
    if timed:
        return after_timing(found, options.out)
    return "Run this on the GPU, to learn which backend and tiles are fastest."


def _print_json(options: argparse.Namespace, found: list[Finding], **fields: object) -> None:
    best = None if options.emulate else findings.fastest(found)
    tilings = [row for finding in found for row in finding.tiling_rows]
    display.print_json(
        {
            **fields,
            "emulated": bool(options.emulate),
            "rows": [dataclasses.asdict(row) for one in found for row in one.backend_rows],
            "tilings": [vars(row) | {"tiling": row.tiling._asdict()} for row in tilings],
            "config_line": best and config_line(best[0]),
        }
    )
