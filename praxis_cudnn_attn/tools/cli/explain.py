"""Prints each part of an explanation as soon as it is known."""

import argparse
import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from praxis_cudnn_attn.tools import logs
from praxis_cudnn_attn.tools.cli import display

if TYPE_CHECKING:
    from praxis_cudnn_attn.tools.preflight.census import Layers
    from praxis_cudnn_attn.tools.preflight.explain import Explanation, StepMemory

_SMALL_GAIN = 1.2


def run(options: argparse.Namespace) -> int:
    # Before JAX loads: claim no accelerator, and keep the CUDA plugin from looking for one.
    os.environ["JAX_PLATFORMS"] = "cpu"
    results = sys.stdout  # what Paxml prints goes elsewhere
    with display.progress() as say, logs.quiet():
        say("Loading Paxml and the experiment")
        from praxis_cudnn_attn.tools.cli import experiments

        experiment = experiments.from_flags(options.pax_flags)
        from praxis_cudnn_attn.tools.preflight.explain import explain

        def show(part: str, report: "Explanation") -> None:
            if not options.json:
                say("")
                with contextlib.redirect_stdout(results):
                    _PARTS[part](report)
                results.flush()

        report = explain(
            experiment,
            options.target,
            fuse=options.fuse,
            backend=options.backend,
            require=options.require,
            require_linear=options.require_linear,
            batch_size=options.batch_size,
            seq_len=options.seq_len,
            with_memory=not options.no_memory,
            document_length=options.document_length,
            say=say,
            show=show,
        )
    if options.json:
        display.print_json({"passed": not report.failures, **dataclasses.asdict(report)})
    else:
        for label, lines in (("Note", report.notes), ("FAIL", report.failures)):
            for line in lines:
                print(f"{label}: {line}")
        if options.require and not report.failures:
            print(f"PASS: every layer gets {' or '.join(options.require)}.")
    return 1 if report.failures else 0


def _show_main_step(report: "Explanation") -> None:
    mesh = " × ".join(f"{axis} {size}" for axis, size in report.mesh.items())
    where = f"mesh {mesh}, global batch" if mesh else "one device of a pmap, batch"
    print(
        f"{report.experiment} on {report.target}: {where} of {report.batch_size} rows "
        f"of {report.seq_len} tokens\n"
    )
    _show_layers("Attention" if report.trains else "Evaluation", report.layers, report.layers)
    if report.linear:
        print("Attention's memory is linear in length.")
    else:
        print("Attention's memory is not linear in length:", *report.not_linear, sep="\n  - ")


def _show_decoding(report: "Explanation") -> None:
    if report.decoding:
        left_stock = [group for group in report.decoding if group.backend == "stock"]
        _show_layers("Decoding", report.decoding, left_stock)


def _show_layers(title: str, groups: Sequence["Layers"], with_reasons: Sequence["Layers"]) -> None:
    rows = (
        (
            display.first_and_count(group.paths),
            group.layer_class,
            group.shape,
            group.backend,
            "; ".join(filter(None, (group.form, group.route))),
        )
        for group in groups
    )
    display.table(title, ("Layers", "Class", "On each device", "Backend", "Mask form"), rows)
    declined = [
        (
            display.first_and_count(group.paths),
            obstacle.backend,
            obstacle.reason,
            obstacle.remedy + (" (CHANGES THE MATHS)" if obstacle.changes_maths else ""),
        )
        for group in with_reasons
        for obstacle in group.declined
    ]
    if declined:
        display.table(
            "Backends passed over", ("Layers", "Not", "Because", "To unlock it"), declined
        )


def _show_gain(report: "Explanation") -> None:
    gain = report.gain
    assert gain is not None
    parts = {
        "stock's attention": gain.stock_attention,
        "fused attention, at best": gain.fused_attention,
        "the rest of the step": gain.rest,
    }
    display.table(
        "\nWork of a training step, on each device (counted)",
        ("", "GFLOPs", "GB read and written"),
        (
            (name, f"{one.flops / 1e9:,.1f}", f"{one.bytes / 1e9:,.2f}")
            for name, one in parts.items()
        ),
    )
    length = gain.document_length
    documents = f", on documents of {length:,} tokens (--document-length)" if length else ""
    print(
        f"At the {report.target}'s peak rates, attention is up to {gain.attention_share:.0%} "
        f"of stock's step. Fused, the step is at best {gain.best_case_speedup:.2f} times as "
        f"fast{documents}.\n"
        "This is a counted bound, and not a timing. On the GPU, `praxis-cudnn-attn tune` times "
        "your own layers, and `praxis-cudnn-attn bench` a whole step."
    )
    if gain.best_case_speedup < _SMALL_GAIN:
        print("So the gain in speed would be small. What fusing buys this model is memory.")
    for name, room in (report.room or {}).items():
        if room:
            print(
                f"By extrapolation, the {name} step would fit a batch of up to about "
                f"{room.batch_size:,} rows, or else rows of about {room.seq_len:,} tokens."
            )


def _show_memory(title: str, memory: "StepMemory | None") -> None:
    assert memory is not None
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


_PARTS: dict[str, Callable[["Explanation"], None]] = {
    "layers": _show_main_step,
    "decoding": _show_decoding,
    "memory": lambda report: _show_memory(
        "Training step" if report.trains else "Evaluation step", report.memory
    ),
    "gain": _show_gain,
    "decoding_memory": lambda report: _show_memory("Decoding step", report.decoding_memory),
}
