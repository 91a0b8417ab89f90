"""`praxis-cudnn-attn bench`."""

import argparse
import contextlib
import os
from typing import Any

import jax

from praxis_cudnn_attn.simulation import chips
from praxis_cudnn_attn.simulation.compile_only import compile_target, may_have_gpu
from praxis_cudnn_attn.tools.bench import peers, workloads
from praxis_cudnn_attn.tools.bench.measure import Bench
from praxis_cudnn_attn.tools.bench.report import Report, line
from praxis_cudnn_attn.tools.cli import display


def run(options: argparse.Namespace) -> int:
    if options.list:
        _list()
        return 0
    default = "cpu" if options.target == "cpu" else "default"
    chosen = workloads.select(options.workloads or default)
    names = options.peers.split(",") if options.peers else []
    if unknown := [name for name in names if name not in peers.PEERS]:
        raise ValueError(f"Unknown peer {unknown[0]!r}. Choose from: {', '.join(peers.PEERS)}.")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"Cannot write to --out={options.out}: {error.strerror}.") from error

    if not jax.config.jax_platforms and (options.target or not may_have_gpu()):
        # Otherwise the CUDA plugin looks for a GPU, and without one cannot even compile.
        jax.config.update("jax_platforms", "cpu")
    target = options.target or (None if jax.default_backend() == "gpu" else "h100")
    compiles = target in chips.CHIPS
    with contextlib.ExitStack() as stack:
        say = stack.enter_context(display.progress())
        found: list[Any]
        if compiles:
            count = max(workload.devices for workload in chosen)
            found = stack.enter_context(compile_target(str(target), count))
            report = Report(f"compiled for {target}, not run")
        else:
            found = jax.local_devices(backend=target)
            stack.enter_context(jax.default_device(found[0]))
            where = f"{os.cpu_count()} CPU cores" if target else found[0].device_kind
            report = Report(f"run on {where}")
        bench = Bench(found, runs=not compiles, say=say)
        for workload in chosen:
            for row in bench.measure(workload, names or peers.usual_peers(workload)):
                report.rows.append(row)
                say(line(row))
            report.write(options.out)

    if options.json:
        display.print_json(report.as_json())
    else:
        display.table(f"Every figure was {report.method}.", *report.table())
        print(f"Wrote results.json, results.md and results.png to {options.out}.")
    ours = [row for row in report.rows if row.peer in peers.OURS]
    return int(any(row.problem not in (None, "out of memory") for row in ours))


def _list() -> None:
    print("A workload is named scope-pattern-tokens, with 1k, 2k, 4k, 8k, 16k or 32k tokens.\n")
    others = [name for name in workloads.WORKLOADS if name.startswith("cpu") or "-x" in name]
    display.table("", ["scope", "measures"], workloads.SCOPES.items())
    display.table("", ["pattern", "batches"], workloads.PATTERNS.items())
    display.table("", ["pattern, for the scope decode", "step"], workloads.CACHES.items())
    display.table("", ["other workloads (xN: on N devices)"], ([name] for name in others))
    display.table("", ["set", "workloads"], workloads.SETS.items())
    display.table("", ["peer", "what it is"], peers.PEERS.items())
