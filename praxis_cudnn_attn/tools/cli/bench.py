"""The `bench` command, which measures peers on workloads, and prints and writes the results."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax

from praxis_cudnn_attn.simulation import chips
from praxis_cudnn_attn.simulation.compile_only import compile_target, may_have_gpu
from praxis_cudnn_attn.tools.bench import peers, workloads
from praxis_cudnn_attn.tools.bench.measure import Bench
from praxis_cudnn_attn.tools.bench.report import Report, summary_line
from praxis_cudnn_attn.tools.cli import display


def run(options: argparse.Namespace) -> int:
    """Runs the benchmark. Returns 1 if our own layer failed, other than for lack of memory."""
    if options.list:
        _print_catalogue()
        return 0

    default_set = "cpu" if options.target == "cpu" else "default"
    chosen = workloads.select(options.workloads or default_set)
    peer_names = options.peers.split(",") if options.peers else []
    unknown = [name for name in peer_names if name not in peers.PEERS]
    if unknown:
        raise ValueError(f"Unknown peer {unknown[0]!r}. Choose from: {', '.join(peers.PEERS)}.")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"Cannot write to --out={options.out}: {error.strerror}.") from error

    if not jax.config.jax_platforms and (options.target or not may_have_gpu()):
        # Otherwise the CUDA plugin looks for a GPU, and without one cannot even compile.
        jax.config.update("jax_platforms", "cpu")
    target = options.target  # None stands for this machine's GPU
    if not target and jax.default_backend() != "gpu":
        target = "h100"

    device_count = max(workload.devices for workload in chosen)
    with display.progress() as say, _using_devices(target, device_count) as (devices, method):
        report = Report(method)
        bench = Bench(devices, runs=target not in chips.CHIPS, say=say)
        for workload in chosen:
            for row in bench.measure(workload, peer_names or peers.usual_peers(workload)):
                report.rows.append(row)
                say(summary_line(row))
            report.write(options.out)

    if options.json:
        display.print_json(report.as_json())
    else:
        display.table(f"Every figure was {report.method}.", *report.table())
        print(f"Wrote results.json, results.md and results.png to {options.out}.")
    our_rows = [row for row in report.rows if row.peer in peers.OURS]
    has_failed = any(row.problem not in (None, "out of memory") for row in our_rows)
    return 1 if has_failed else 0


@contextlib.contextmanager
def _using_devices(target: str | None, device_count: int) -> Iterator[tuple[list[Any], str]]:
    """Yields the devices to measure on, and words that say how the figures are obtained.

    Args:
      target: A chip to compile for, "cpu" to run on the CPU, or None to run on the GPU.
      device_count: How many devices to compile for. A run gets all that the machine has.
    """
    if target in chips.CHIPS:
        with compile_target(str(target), device_count) as devices:
            yield devices, f"compiled for {target}, not run"
    else:
        devices = jax.local_devices(backend=target)
        with jax.default_device(devices[0]):
            where = f"{os.cpu_count()} CPU cores" if target else devices[0].device_kind
            yield devices, f"run on {where}"


def _print_catalogue() -> None:
    """Prints the workloads, sets and peers that can be named."""
    print("A workload is named scope-pattern-tokens, with 1k, 2k, 4k, 8k, 16k or 32k tokens.\n")
    others = [name for name in workloads.WORKLOADS if name.startswith("cpu") or "-x" in name]
    display.table("", ["scope", "measures"], workloads.SCOPES.items())
    display.table("", ["pattern", "batches"], workloads.PATTERNS.items())
    display.table("", ["pattern, for the scope decode", "step"], workloads.CACHES.items())
    display.table("", ["other workloads (xN: on N devices)"], ([name] for name in others))
    display.table("", ["set", "workloads"], workloads.SETS.items())
    display.table("", ["peer", "what it is"], peers.PEERS.items())
