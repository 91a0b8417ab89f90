"""Prints how far the fused and the stock model are from float32, and the verdict."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from praxis_cudnn_attn.tools import logs
from praxis_cudnn_attn.tools.cli import display, experiments

if TYPE_CHECKING:
    from praxis_cudnn_attn.tools.preflight.verify import Verification

_ROWS_SHOWN = 8


def run(options: argparse.Namespace) -> int:
    with display.progress() as say, logs.quiet():
        say("Loading Paxml and the experiment")
        experiment = experiments.from_flags(options.pax_flags)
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
        _show(report)
    return 0 if report.passed else 1


def _show(report: "Verification") -> None:
    backends = ", ".join(dict.fromkeys(group.backend for group in report.layers))
    losses = ", ".join(f"{name} {_number(loss, '.5f')}" for name, loss in report.losses.items())
    print(
        f"{report.experiment} in {report.dtype} on {report.target}, with backend {backends}\n"
        f"Batches: {report.batches} of {report.batch_size} rows of {report.seq_len} tokens\n"
        f"Weights: {report.weights}\n"
        f"Loss: {losses}\n"
    )
    shown = report.gradients[:_ROWS_SHOWN]
    display.table(
        f"Relative error against float32: the loss, and the worst {len(shown)} "
        f"of {len(report.gradients)} gradients",
        ("", "Stock", "Fused", "Allowed", ""),
        (
            (
                one.name,
                *(_number(e, ".1e") for e in (one.stock_error, one.fused_error, one.allowed_error)),
                "ok" if one.excess <= 1 else "FAIL",
            )
            for one in (report.loss, *shown)
        ),
    )
    for one in report.repeats:
        verdict = "" if one.passed else " FAIL: that is more than rounding, as a race would give."
        print(
            f"{one.runs} runs of {one.backend}'s two passes, on {one.tokens} tokens, vary by "
            f"{_number(one.variation, '.1e')}.{verdict}"
        )
    for label, lines in (("Note", report.notes), ("Warning", report.warnings)):
        for line in lines:
            print(f"{label}: {line}")
    print(
        "PASS: fused agrees with stock to within rounding."
        if report.passed
        else "FAIL: fused differs from stock by more than rounding.",
        f"The worst variable is {report.worst}.",
    )


def _number(value: float | None, style: str) -> str:
    return "not finite" if value is None else format(value, style)
