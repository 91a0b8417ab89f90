"""The `explain` command, which prints each part of an `Explanation` as soon as it is known."""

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

_SMALL_GAIN = 1.2  # below this speed-up, the user is told that fusing mainly saves memory


def run(options: argparse.Namespace) -> int:
    """Explains the experiment that the flags name. Returns 1 if the report lists a failure."""
    # Before JAX loads: claim no accelerator, and keep the CUDA plugin from looking for one.
    os.environ["JAX_PLATFORMS"] = "cpu"
    real_stdout = sys.stdout  # `logs.quiet` redirects it, to keep out what Paxml prints
    with display.progress() as say, logs.quiet():
        say("Loading Paxml and the experiment")
        from praxis_cudnn_attn.tools.cli import experiments

        experiment = experiments.from_flags(options.pax_flags)
        # This needs Pax, so it follows `from_flags`, which gives the remedy if Pax does not load.
        from praxis_cudnn_attn.tools.preflight.explain import explain

        def show(field: str, report: "Explanation") -> None:
            if options.json:
                return
            say("")  # stops the spinner
            with contextlib.redirect_stdout(real_stdout):
                _SHOW_FIELD[field](report)
            real_stdout.flush()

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
        _show_verdict(report, options.require)
    return 1 if report.failures else 0


def _show_verdict(report: "Explanation", required_backends: Sequence[str] | None) -> None:
    for note in report.notes:
        print(f"Note: {note}")
    for failure in report.failures:
        print(f"FAIL: {failure}")
    if required_backends and not report.failures:
        print(f"PASS: every layer gets {' or '.join(required_backends)}.")


def _show_main_step(report: "Explanation") -> None:
    """Prints the heading, and the layers of the training or evaluation step."""
    mesh = " × ".join(f"{axis} {size}" for axis, size in report.mesh.items())
    where = f"mesh {mesh}, global batch" if mesh else "one device of a pmap, batch"
    print(
        f"{report.experiment} on {report.target}: {where} of {report.batch_size} rows "
        f"of {report.seq_len} tokens\n"
    )
    _show_layers("Attention" if report.trains else "Evaluation", report.layers)
    _show_declined_backends(report.layers)
    if report.linear:
        print("Attention's memory is linear in length.")
    else:
        print("Attention's memory is not linear in length:", *report.not_linear, sep="\n  - ")


def _show_decoding(report: "Explanation") -> None:
    """Prints the layers of decoding, with reasons only for those that stay on stock attention."""
    if report.decoding:
        _show_layers("Decoding", report.decoding)
        _show_declined_backends([group for group in report.decoding if group.backend == "stock"])


def _show_layers(title: str, groups: Sequence["Layers"]) -> None:
    rows = []
    for group in groups:
        layers = display.first_and_count(group.paths)
        mask_form = "; ".join(part for part in (group.form, group.route) if part)
        rows.append((layers, group.layer_class, group.shape, group.backend, mask_form))
    display.table(title, ("Layers", "Class", "On each device", "Backend", "Mask form"), rows)


def _show_declined_backends(groups: Sequence["Layers"]) -> None:
    """Prints each backend that these layers passed over, with the reason and the remedy."""
    rows = []
    for group in groups:
        layers = display.first_and_count(group.paths)
        for obstacle in group.declined:
            remedy = obstacle.remedy
            if obstacle.changes_maths:
                remedy += " (CHANGES THE MATHS)"
            rows.append((layers, obstacle.backend, obstacle.reason, remedy))
    if rows:
        display.table("Backends passed over", ("Layers", "Not", "Because", "To unlock it"), rows)


def _show_gain(report: "Explanation") -> None:
    """Prints a step's work, the best speed-up, and how far the batch could grow."""
    gain = report.gain
    assert gain is not None
    work_by_part = {
        "stock's attention": gain.stock_attention,
        "fused attention, at best": gain.fused_attention,
        "the rest of the step": gain.rest,
    }
    rows = [
        (part, f"{work.flops / 1e9:,.1f}", f"{work.bytes / 1e9:,.2f}")
        for part, work in work_by_part.items()
    ]
    title = "\nWork of a training step, on each device (counted)"
    display.table(title, ("", "GFLOPs", "GB read and written"), rows)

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
        print("So the gain in speed would be small.")

    if report.room and not report.room["stock"]:
        print(
            "On rows this short, stock's logits do not set the step's memory. To see what fusing "
            "saves, explain a config with longer rows."
        )
    for name, room in (report.room or {}).items():
        if room:
            print(
                f"By extrapolation, the {name} step would fit a batch of up to about "
                f"{room.batch_size:,} rows, or else rows of about {room.seq_len:,} tokens."
            )


def _show_main_memory(report: "Explanation") -> None:
    _show_memory("Training step" if report.trains else "Evaluation step", report.memory)


def _show_decoding_memory(report: "Explanation") -> None:
    _show_memory("Decoding step", report.decoding_memory)


def _show_memory(title: str, memory: "StepMemory | None") -> None:
    assert memory is not None
    columns = (
        "",
        "State and batch",
        "Temporary",
        "Total",
        "Of which cuDNN's workspace",
        f"Fits JAX's default {memory.capacity_gib:g} GiB",
    )
    rows = []
    for name, step in (("stock", memory.stock), ("fused", memory.fused)):
        sizes = (step.state_gib, step.temporary_gib, step.total_gib, step.workspace_gib)
        fits = "yes" if step.fits else "no"
        rows.append((name, *map(_format_size, sizes), step.error or fits))
    display.table(f"{title}, on each device (compiled, not run)", columns, rows)
    print("These figures leave out:", *memory.leaves_out, sep="\n  - ")


def _format_size(gib: float | None) -> str:
    """Writes a size in GiB, MiB or KiB, or as a dash if it is zero or unknown."""
    if not gib:
        return "-"
    size = gib
    unit = "GiB"
    for smaller_unit in ("MiB", "KiB"):
        if size < 1:
            size *= 1024
            unit = smaller_unit
    return f"{size:,.0f} {unit}" if size >= 100 else f"{size:.3g} {unit}"


# What to print once each field of the `Explanation` has been filled in.
_SHOW_FIELD: dict[str, Callable[["Explanation"], None]] = {
    "layers": _show_main_step,
    "decoding": _show_decoding,
    "memory": _show_main_memory,
    "gain": _show_gain,
    "decoding_memory": _show_decoding_memory,
}
