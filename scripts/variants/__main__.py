"""Draws the pictures of docs/variants.md, or prints their figures. Only `gpu` needs a GPU.

The Triton program that classifies tiles is too slow to interpret at 32k, so `counted` has XLA
evaluate the same traced function. At 1k, a test checks that the real program gives the same counts.
In `gpu`, our time includes classifying the tiles, and FlexAttention's leaves out its block mask.
"""

import argparse
import functools
import importlib.util
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn.tools import hlo, timing
from scripts.profile_triton import machine_code
from scripts.variants import passes, peer, pictures, tiles
from scripts.variants.cases import VARIANTS, Shape, sinks_with_a_window

_MIB = 2**20
_LARGEST_DIFFERENCE = 0.03  # between two results in bfloat16, relative to the norm


def compiled() -> None:
    """Both passes at 128k, compiled for H100."""
    shape = Shape(2**17, heads=16)
    _print_header(
        "Variant", "Temporary MiB", "Total MiB", "Shared KiB", "Spilled bytes", "In a tile loop"
    )
    on_triton = [(variant, "triton") for variant in (passes.plain_causal, *VARIANTS)]
    for variant, backend in [(passes.plain_causal, "auto"), *on_triton]:
        case = variant(shape)
        lowered = passes.lowered_for_h100(case, shape, backend)
        memory = hlo.memory(lowered.compile())
        programs = hlo.triton_programs(lowered)
        spilling = [
            program.name
            for program in programs
            if any(turn.spill_instructions for turn in machine_code.tile_loops(program))
        ]
        _print_row(
            f"{case.name} on {backend}",
            round(memory.temporary / _MIB),
            round(memory.total / _MIB),
            round(max((program.shared_bytes for program in programs), default=0) / 1024),
            max((program.spilled_bytes for program in programs), default=0),
            ", ".join(spilling) or "none",
        )


def counted() -> None:
    """The tiles of both passes at 32k."""
    _print_header(
        "Variant", "Heads a key head", "Tiles", "Visited", "Empty, visited", "Needed, skipped"
    )
    for variant in VARIANTS:
        for shape in (Shape(2**15, heads=1), Shape(2**15, heads=4)):
            case = variant(shape)
            counts = tiles.count(case, shape, interpreted=False).values()
            totals = [sum(column) for column in zip(*counts, strict=True)]
            _print_row(case.name, shape.heads, *totals)


def cpu() -> None:
    """Sinks with a 1k window at 16k against dense attention, in the process's CPU time."""
    shape = Shape(2**14)
    case = sinks_with_a_window(shape)
    *inputs, d_out = passes.random_rows(case, shape, jnp.float32, head_dim=64)
    _print_header("Passes", "stock, ms", "auto, ms", "Ratio")
    for name, results in (("Forward", slice(1)), ("Both", slice(None))):
        dense = _cpu_seconds(_jit_keeping(results, passes.both(case, "stock")), inputs, (), d_out)
        fused = _cpu_seconds(_jit_keeping(results, passes.both(case, "auto")), inputs, (), d_out)
        _print_row(name, round(1000 * dense), round(1000 * fused), f"{dense / fused:.1f}")


def gpu() -> None:
    """Both passes at 32k on this GPU, beside FlexAttention. Neither gives the gates a gradient."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card
    if jax.default_backend() != "gpu" or not importlib.util.find_spec("torch"):
        raise SystemExit("`gpu` needs an NVIDIA GPU and PyTorch. The other reports need neither.")
    shape = Shape(2**15, heads=16)
    print(jax.devices()[0].device_kind)
    _print_header("Variant", "Triton, ms", "FlexAttention, ms", "Ratio", "Difference")
    for variant in VARIANTS:
        case = variant(shape)
        rows = passes.random_rows(case, shape, jnp.bfloat16)
        *inputs, d_out = rows
        arguments = inputs, tuple(map(jnp.asarray, case.arrays)), d_out
        run = _jit_keeping(slice(4), passes.both(case, "triton"))
        ours = [np.asarray(result, np.float32) for result in run(*arguments)]
        seconds = timing.median_seconds(functools.partial(run, *arguments))
        theirs, their_seconds = peer.run(case, rows)
        pairs = zip(ours, theirs, strict=True)
        difference = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])
        agrees = difference <= _LARGEST_DIFFERENCE
        ratio = f"{seconds / their_seconds:.2f}" if agrees else "they disagree"
        times = f"{1000 * seconds:.2f}", f"{1000 * their_seconds:.2f}"
        _print_row(case.name, *times, ratio, f"{difference:.1e}")


def _jit_keeping(results: slice, run: Callable[..., Any]) -> Callable[..., Any]:
    """Jits `run`, and keeps only a slice of its results. The compiler drops the others' work."""
    return jax.jit(lambda *arguments: run(*arguments)[results])


def _cpu_seconds(run: Callable[..., Any], *arguments: Any) -> float:
    """Returns the median CPU time of a call, over all of the process's threads."""

    def once() -> float:
        start = time.process_time()
        jax.block_until_ready(run(*arguments))
        return time.process_time() - start

    once()  # it compiles
    return statistics.median(once() for _ in range(5))


def _print_header(*names: str) -> None:
    _print_row(*names)
    _print_row(*["---"] * len(names))


def _print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main() -> None:
    """Runs the jobs that the command line names. Each one's docstring is printed as its heading."""
    jobs = {
        "pictures": pictures.draw,
        "compiled": compiled,
        "counted": counted,
        "cpu": cpu,
        "gpu": gpu,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=jobs)
    for name in parser.parse_args().jobs:
        print(f"\n{jobs[name].__doc__}\n")
        jobs[name]()


if __name__ == "__main__":
    main()
