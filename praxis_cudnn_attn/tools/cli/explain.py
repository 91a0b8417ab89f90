"""Prints each layer's backend, and the training step's memory, for a chip that is not here."""

import argparse
import dataclasses
import os
from typing import TYPE_CHECKING

from praxis_cudnn_attn.tools import logs
from praxis_cudnn_attn.tools.cli import display

if TYPE_CHECKING:
    from praxis_cudnn_attn.tools.preflight.explain import Explanation, StepMemory


def run(options: argparse.Namespace) -> int:
    # Before JAX loads: claim no accelerator, and keep the CUDA plugin from looking for one.
    os.environ["JAX_PLATFORMS"] = "cpu"
    with display.progress() as say, logs.quiet():
        say("Loading Paxml and the experiment")
        from praxis_cudnn_attn.tools.cli import experiments

        experiment = experiments.from_flags(options.pax_flags)
        from praxis_cudnn_attn.tools.preflight.explain import explain

        report = explain(
            experiment,
            options.target,
            backend=options.backend,
            require=options.require,
            require_linear=options.require_linear,
            batch_size=options.batch_size,
            seq_len=options.seq_len,
            with_memory=not options.no_memory,
            say=say,
        )
    if options.json:
        display.print_json({"passed": not report.failures, **dataclasses.asdict(report)})
    else:
        _show(report)
        if options.require and not report.failures:
            print(f"PASS: every layer gets {' or '.join(options.require)}, or could.")
    return 1 if report.failures else 0


def _show(report: "Explanation") -> None:
    mesh = " × ".join(f"{axis} {size}" for axis, size in report.mesh.items())
    where = f"mesh {mesh}, global batch" if mesh else "one device of a pmap, batch"
    print(
        f"{report.experiment} on {report.target}: {where} of {report.batch_size} rows "
        f"of {report.seq_len} tokens\n"
    )
    for title, groups in (("Attention", report.layers), ("Decoding", report.decoding)):
        rows = [
            (
                display.first_and_count(group.paths),
                group.layer_class,
                group.shape,
                group.backend,
                "; ".join(filter(None, (group.form, group.route))),
            )
            for group in groups
        ]
        if rows:
            display.table(
                title, ("Layers", "Class", "On each device", "Backend", "Mask form"), rows
            )
    declined = [
        (
            display.first_and_count(group.paths),
            obstacle.backend,
            obstacle.reason,
            obstacle.remedy + (" (CHANGES THE MATHS)" if obstacle.changes_maths else ""),
        )
        for group in report.layers
        for obstacle in group.declined
    ]
    declined += [
        (
            f"{display.first_and_count(group.paths)}, decoding",
            obstacle.backend,
            obstacle.reason,
            obstacle.remedy,
        )
        for group in report.decoding
        if group.backend == "stock"
        for obstacle in group.declined
    ]
    if declined:
        display.table(
            "Backends passed over", ("Layers", "Not", "Because", "To unlock it"), declined
        )
    if report.linear:
        print("Attention's memory is linear in length.")
    else:
        print("Attention's memory is not linear in length:", *report.not_linear, sep="\n  - ")
    if report.memory:
        _show_memory("Training step", report.memory)
    if report.decoding_memory:
        _show_memory("Decoding step", report.decoding_memory)
    for label, lines in (("Note", report.notes), ("FAIL", report.failures)):
        for line in lines:
            print(f"{label}: {line}")


def _show_memory(title: str, memory: "StepMemory") -> None:
    steps = {"stock": memory.stock, "fused": memory.fused}
    display.table(
        f"{title}, on each device (compiled, not run)",
        (
            "",
            "State and batch",
            "Temporary",
            "Total",
            "Of which cuDNN's workspace",
            f"Fits JAX's default {memory.capacity_gib:g} GiB",
        ),
        (
            (
                name,
                *(
                    _with_unit(size)
                    for size in (
                        step.state_gib,
                        step.temporary_gib,
                        step.total_gib,
                        step.workspace_gib,
                    )
                ),
                step.error or ("yes" if step.fits else "no"),
            )
            for name, step in steps.items()
        ),
    )
    print("These figures leave out:", *memory.leaves_out, sep="\n  - ")


def _with_unit(gib: float | None) -> str:
    if not gib:
        return "-"
    size, unit = gib, "GiB"
    for smaller in ("MiB", "KiB"):
        if size < 1:
            size, unit = size * 1024, smaller
    return f"{size:,.0f} {unit}" if size >= 100 else f"{size:.3g} {unit}"
