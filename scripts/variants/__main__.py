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
    _header(
        "Variant", "Temporary MiB", "Total MiB", "Shared KiB", "Spilled bytes", "In a tile loop"
    )
    on_triton = [(one, "triton") for one in (passes.plain_causal, *VARIANTS)]
    for variant, backend in [(passes.plain_causal, "auto"), *on_triton]:
        case = variant(shape)
        lowered = passes.lowered_for_h100(case, shape, backend)
        memory, programs = hlo.memory(lowered.compile()), hlo.triton_programs(lowered)
        spilling = [
            one.name
            for one in programs
            if any(turn.spill_instructions for turn in machine_code.tile_loops(one))
        ]
        _row(
            f"{case.name} on {backend}",
            round(memory.temporary / _MIB),
            round(memory.total / _MIB),
            round(max((one.shared_bytes for one in programs), default=0) / 1024),
            max((one.spilled_bytes for one in programs), default=0),
            ", ".join(spilling) or "none",
        )


def counted() -> None:
    """The tiles of both passes at 32k."""
    _header("Variant", "Heads a key head", "Tiles", "Visited", "Empty, visited", "Needed, skipped")
    for variant in VARIANTS:
        for shape in (Shape(2**15, heads=1), Shape(2**15, heads=4)):
            case = variant(shape)
            counts = tiles.count(case, shape, interpreted=False).values()
            _row(case.name, shape.heads, *map(sum, zip(*counts, strict=True)))


def cpu() -> None:
    """Sinks with a 1k window at 16k against dense attention, in the process's CPU time."""
    shape = Shape(2**14)
    case = sinks_with_a_window(shape)
    *x, d_out = passes.random_rows(case, shape, jnp.float32, head_dim=64)
    _header("Passes", "stock, ms", "auto, ms", "Ratio")
    for name, results in (("Forward", slice(1)), ("Both", slice(None))):
        dense, fused = (
            _cpu_seconds(_keeping(results, passes.both(case, backend)), x, (), d_out)
            for backend in ("stock", "auto")
        )
        _row(name, round(1000 * dense), round(1000 * fused), f"{dense / fused:.1f}")


def gpu() -> None:
    """Both passes at 32k on this GPU, beside FlexAttention. Neither gives the gates a gradient."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card
    if jax.default_backend() != "gpu" or not importlib.util.find_spec("torch"):
        raise SystemExit("`gpu` needs an NVIDIA GPU and PyTorch. The other reports need neither.")
    shape = Shape(2**15, heads=16)
    print(jax.devices()[0].device_kind)
    _header("Variant", "Triton, ms", "FlexAttention, ms", "Ratio", "Difference")
    for variant in VARIANTS:
        case = variant(shape)
        *x, d_out = rows = passes.random_rows(case, shape, jnp.bfloat16)
        arguments = x, tuple(map(jnp.asarray, case.arrays)), d_out
        run = _keeping(slice(4), passes.both(case, "triton"))
        ours = [np.asarray(one, np.float32) for one in run(*arguments)]
        seconds = timing.median_seconds(functools.partial(run, *arguments))
        theirs, their_seconds = peer.run(case, rows)
        pairs = zip(ours, theirs, strict=True)
        difference = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])
        ratio = (
            f"{seconds / their_seconds:.2f}"
            if difference <= _LARGEST_DIFFERENCE
            else "they disagree"
        )
        times = (f"{1000 * one:.2f}" for one in (seconds, their_seconds))
        _row(case.name, *times, ratio, f"{difference:.1e}")


def _keeping(results: slice, run: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler drops the work for the other results."""
    return jax.jit(lambda *arguments: run(*arguments)[results])


def _cpu_seconds(run: Callable[..., Any], *arguments: Any) -> float:
    def once() -> float:
        start = time.process_time()
        jax.block_until_ready(run(*arguments))
        return time.process_time() - start

    once()  # it compiles
    return statistics.median(once() for _ in range(5))


def _header(*names: str) -> None:
    _row(*names)
    _row(*["---"] * len(names))


def _row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main() -> None:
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
