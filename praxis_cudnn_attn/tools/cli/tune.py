"""The `tune` command, which prints each time as it is measured, and then a recommendation."""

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
from praxis_cudnn_attn.tools.tune.output import (
    Output,
    advice_after_emulation,
    advice_after_timing,
    config_line,
)


def run(options: argparse.Namespace) -> int:
    """Times the backends and tilings. With no device to time on, it only counts their work.

    Returns 128 plus the number of a signal that stopped the run, or 1 if every timing failed.
    """
    deadline = time.monotonic() + options.seconds
    if bool(options.workload) == bool(options.pax_flags):
        raise ValueError("Name either an experiment, with --exp=module.Class, or a --workload.")
    if not jax.config.jax_platforms and not may_have_gpu():
        jax.config.update("jax_platforms", "cpu")  # or the CUDA plugin looks for one, and complains
    emulated = bool(options.emulate)
    stream = sys.stderr if options.json else sys.stdout

    with logs.quiet(), _without_tuning_file_or_self_check(), contextlib.ExitStack() as stack:
        # An experiment is loaded before JAX starts, since it may set JAX's flags.
        experiment = None if options.workload else _load_experiment(options)
        target, method = _target_and_method(options)
        is_real_device = target.surroundings is None
        timed = emulated or is_real_device
        if options.out and not (timed and target.platform == "cuda"):
            raise ValueError(
                "--out needs an NVIDIA GPU, and JAX found none. To rehearse, add --emulate=h100."
            )
        stack.enter_context(target.in_force())
        output = Output(options.out, target) if options.out else None
        data_name, results = _read_calls(options, experiment)
        print(f"{data_name}: {method}.", file=stream, flush=True)

        # Either way, `results` is filled in as the rows are drawn.
        if timed:
            signals = stack.enter_context(_recording_signals())
            earlier = output.earlier if output else None
            timer = tuner.Tuner(deadline, emulated, earlier, is_stopped=lambda: bool(signals))
            rows = timer.run(results)
        else:
            signals = []
            rows = tuner.count_without_timing(results)

        current_layers = None
        for row in rows:
            if output:
                output.write(results, data_name)
            if row.layers != current_layers:
                current_layers = row.layers
                print(f"\n{display.first_and_count(current_layers)}", file=stream)
            print(f"  {_format_row(row, emulated)}", file=stream, flush=True)
        advice = _advice(options, results, timed)

    notes = list(_notes(options, results, signals))
    if options.json:
        _print_json(options, results, method=method, timed=timed, notes=notes, advice=advice)
    else:
        print("", *notes, advice, sep="\n")

    if signals:
        return 128 + signals[0]
    if timed and not any(finding.milliseconds() for finding in results):
        return 1
    return 0


def _load_experiment(options: argparse.Namespace) -> object:
    with display.progress() as say:
        say("Loading Paxml and the experiment")
        return experiments.from_flags(options.pax_flags)


def _target_and_method(options: argparse.Namespace) -> tuple[Target, str]:
    """Returns the device to tune for, and words that say how the figures will be obtained."""
    if options.emulate:
        method = (
            f"{options.emulate} emulated on a CPU, on at most {calls.EMULATED_TOKENS} tokens of "
            "one row. The times are the emulator's, and are not speeds"
        )
        return targets.simulated(options.emulate, "emulated"), method
    target = current_target()
    if target.platform != "cpu":
        return target, f"run on {target}"
    method = f"counted for {options.target}. There is no GPU here, so nothing was timed"
    return targets.simulated(options.target, "compiled"), method


def _read_calls(options: argparse.Namespace, experiment: object) -> tuple[str, list[Finding]]:
    """Returns the name of the workloads or the experiment, and its calls in empty findings."""
    if options.workload:
        chosen = workloads.select(options.workload)
        return options.workload, findings.group_calls(map(calls.from_workload, chosen))

    # These need Pax, which a workload does not.
    from praxis_cudnn_attn.tools.preflight import batches, job
    from praxis_cudnn_attn.tools.tune import capture

    with display.progress() as say:
        say("Reading the batches")
        pax_job = job.read(experiment)
        data = batches.read_first(pax_job, options.batches, options.batch_size)
        fused_task = job.task_variants(pax_job, backend="auto").fused
        captured = capture.attention_calls(pax_job, fused_task, data)
    if not captured:
        raise ValueError(f"{pax_job.name} has no attention that can be fused. `explain` says why.")
    return pax_job.name, findings.group_calls(captured)


@contextlib.contextmanager
def _without_tuning_file_or_self_check() -> Iterator[None]:
    """Turns off the user's tuning file and the self-check, through their environment variables.

    Trials start from the built-in defaults, and each has a check of its own.
    """
    settings = {tuning.SETTING: "", self_check.SETTING: "0"}
    previous = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(previous)


@contextlib.contextmanager
def _recording_signals() -> Iterator[list[int]]:
    """Yields a list to which the first SIGINT or SIGTERM is added, so that a trial can finish.

    A second signal ends the process at once.
    """
    received: list[int] = []
    stop_signals = (signal.SIGINT, signal.SIGTERM)

    def record(number: int, _: object) -> None:
        received.append(number)
        for stop_signal in stop_signals:
            signal.signal(stop_signal, signal.SIG_DFL)

    previous_handlers = {number: signal.signal(number, record) for number in stop_signals}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _format_row(row: tuner.Row, emulated: bool) -> str:
    """Returns a row as one line: what was tried, its time, and its problem or else remarks."""
    remarks = []
    if isinstance(row, BackendRow):
        label = f"{row.backend}, with the best tiles" if row.tuned else row.backend
        if row.reaches:
            distinct_kernels = dict.fromkeys(row.reaches)
            remarks.append(f"reaches {', '.join(distinct_kernels)}")
        if row.logits_over_need is not None:
            remarks.append(f"computes {row.logits_over_need:.2f} times the logits needed")
    else:
        tiling = row.tiling
        label = (
            f"{row.program:14} {tiling.own:3}×{tiling.step:<3} "
            f"warps {tiling.warps}, stages {tiling.stages}"
        )
        if row.is_best:
            remarks.append("best so far")

    unit = "emulated ms" if emulated else "ms"
    duration = "" if row.milliseconds is None else f"{row.milliseconds:8.3f} {unit}"
    comment = row.problem or "; ".join(remarks)
    return f"{label:42}{duration}  {comment}".rstrip()


def _notes(
    options: argparse.Namespace, results: list[Finding], signals: list[int]
) -> Iterator[str]:
    """Yields sentences on how the run ended, and on what it wrote."""
    if signals:
        yield f"Stopped by {signal.Signals(signals[0]).name}. The best so far is kept."
    for finding in results:
        if not finding.backend_rows:
            yield f"The run ended before it reached {display.first_and_count(finding.layers)}."
    if options.out:
        yield f"Wrote {options.out}."


def _advice(options: argparse.Namespace, results: list[Finding], timed: bool) -> str:
    """Returns what the user should do next."""
    if options.emulate:
        return advice_after_emulation(options.out)
    if timed:
        return advice_after_timing(results, options.out)
    return "Run this on the GPU, to learn which backend and tiles are fastest."


def _print_json(options: argparse.Namespace, results: list[Finding], **fields: object) -> None:
    """Prints `fields`, every row, and the line of config that names the fastest backend."""
    fastest = None if options.emulate else findings.fastest(results)
    backend_rows = [row for finding in results for row in finding.backend_rows]
    tiling_rows = [row for finding in results for row in finding.tiling_rows]
    display.print_json(
        {
            **fields,
            "emulated": bool(options.emulate),
            "rows": [dataclasses.asdict(row) for row in backend_rows],
            "tilings": [vars(row) | {"tiling": row.tiling._asdict()} for row in tiling_rows],
            "config_line": config_line(fastest[0]) if fastest else None,
        }
    )
