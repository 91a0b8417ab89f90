"""The `verify` command, which prints how far the fused and the stock model are from float32."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from praxis_cudnn_attn.tools import logs
from praxis_cudnn_attn.tools.cli import display, experiments

if TYPE_CHECKING:
    from praxis_cudnn_attn.tools.preflight.verify import Verification

_GRADIENTS_SHOWN = 8


def run(options: argparse.Namespace) -> int:
    """Verifies the experiment that the flags name. Returns 1 if it does not pass."""
    with display.progress() as say, logs.quiet():
        say("Loading Paxml and the experiment")
        experiment = experiments.from_flags(options.pax_flags)
        # This needs Pax, so it follows `from_flags`, which gives the remedy if Pax does not load.
        from praxis_cudnn_attn.tools.preflight.verify import verify

        with experiments.emulating(options.emulate):
            report = verify(
                experiment,
                backend=options.backend,
                checkpoint_path=options.checkpoint,
                batch_count=options.batches,
                batch_size=options.batch_size,
                say=say,
            )
    if options.json:
        display.print_json(dataclasses.asdict(report))
    else:
        _show_heading(report)
        _show_errors(report)
        _show_repeats(report)
        _show_verdict(report)
    return 0 if report.passed else 1


def _show_heading(report: "Verification") -> None:
    backends = ", ".join(dict.fromkeys(group.backend for group in report.layers))
    losses = ", ".join(f"{name} {_format(loss, '.5f')}" for name, loss in report.losses.items())
    print(
        f"{report.experiment} in {report.dtype} on {report.target}, with backend {backends}\n"
        f"Batches: {report.batches} of {report.batch_size} rows of {report.seq_len} tokens\n"
        f"Weights: {report.weights}\n"
        f"Loss: {losses}\n"
    )


def _show_errors(report: "Verification") -> None:
    """Prints the errors of the loss and of the worst gradients, beside those that are allowed."""
    worst_gradients = report.gradients[:_GRADIENTS_SHOWN]
    rows = []
    for comparison in (report.loss, *worst_gradients):
        errors = (comparison.stock_error, comparison.fused_error, comparison.allowed_error)
        cells = [_format(error, ".1e") for error in errors]
        verdict = "ok" if comparison.excess <= 1 else "FAIL"
        rows.append((comparison.name, *cells, verdict))
    title = (
        f"Relative error against float32: the loss, and the worst {len(worst_gradients)} "
        f"of {len(report.gradients)} gradients"
    )
    display.table(title, ("", "Stock", "Fused", "Allowed", ""), rows)


def _show_repeats(report: "Verification") -> None:
    """Prints how much each backend's results vary from run to run."""
    for repeat in report.repeats:
        line = (
            f"{repeat.runs} runs of {repeat.backend}'s two passes, on {repeat.tokens} tokens, "
            f"vary by {_format(repeat.variation, '.1e')}."
        )
        if not repeat.passed:
            line += " FAIL: that is more than rounding, as a race would give."
        print(line)


def _show_verdict(report: "Verification") -> None:
    for note in report.notes:
        print(f"Note: {note}")
    for warning in report.warnings:
        print(f"Warning: {warning}")
    if report.passed and all(group.backend == "stock" for group in report.layers):
        verdict = "PASS, but no fused kernel ran: see the warning."
    elif report.passed:
        verdict = "PASS: fused agrees with stock to within rounding."
    else:
        verdict = "FAIL: fused differs from stock by more than rounding."
    print(f"{verdict} The worst variable is {report.worst}.")


def _format(number: float | None, format_spec: str) -> str:
    """Formats a number of the report, in which None stands for one that is not finite."""
    return "not finite" if number is None else format(number, format_spec)
