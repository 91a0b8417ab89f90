"""Prints each backend's time on an experiment's own batches, and the line for its config."""

import argparse
import contextlib
import dataclasses
from typing import TYPE_CHECKING

import jax

from praxis_cudnn_attn.tools import logs
from praxis_cudnn_attn.tools.cli import display, experiments
from praxis_cudnn_attn.tools.cli.devices import may_have_gpu

if TYPE_CHECKING:
    from praxis_cudnn_attn.tools.tune.trials import Row


def run(options: argparse.Namespace) -> int:
    if not jax.config.jax_platforms and not may_have_gpu():
        jax.config.update("jax_platforms", "cpu")  # or the CUDA plugin looks for one, and complains
    with display.progress() as say, logs.quiet(), contextlib.ExitStack() as stack:
        say("Loading Paxml and the experiment")
        experiment = experiments.from_flags(options.pax_flags)
        from praxis_cudnn_attn.attention.target import current_target
        from praxis_cudnn_attn.simulation import targets
        from praxis_cudnn_attn.tools.preflight import batches, job, variants
        from praxis_cudnn_attn.tools.tune import capture, trials

        config, timed = job.read(experiment), current_target().platform != "cpu"
        method = f"run on {current_target()}"
        if not timed:
            stack.enter_context(targets.simulated(options.target, "compiled").in_force())
            method = f"counted for {options.target}. There is no GPU here, so nothing was timed"
        say("Reading the batches")
        data = batches.first(config, options.batches, options.batch_size)
        groups = capture.of(config, variants.of(config, "auto").fused, data)
        if not groups:
            raise ValueError(
                f"{config.name} has no attention that can be fused. `explain` says why."
            )
        table = [row for calls in groups for row in trials.rows(calls, timed=timed, say=say)]
        best = trials.fastest(table)
    line = best and f"CUDNN_ATTENTION_BACKEND = {best!r}"
    if options.json:
        rows = [dataclasses.asdict(row) for row in table]
        display.print_json({"method": method, "timed": timed, "rows": rows, "config_line": line})
    else:
        columns = ("Layers", "Backend", "The batches reach", "Logits ÷ need", "ms a layer", "")
        display.table(f"{config.name}: {method}.", columns, map(_cells, table))
        if line:
            print(
                f"Put this in the experiment, or pass backend={best!r} to fuse_attention:\n  {line}"
            )
    return int(timed and not best)


def _cells(row: "Row") -> tuple[str, ...]:
    more = f" and {len(row.layers) - 1} more" if row.layers[1:] else ""
    return (
        row.layers[0] + more,
        row.backend,
        ", ".join(row.reaches),
        "not known" if row.logits_over_need is None else f"{row.logits_over_need:.2f}",
        "" if row.milliseconds is None else f"{row.milliseconds:.3g}",
        row.problem or "",
    )
