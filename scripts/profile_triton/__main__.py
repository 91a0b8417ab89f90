"""Prints what the Triton kernel's machine code does for each logit, beside a bare loop.

These are counts from programs that were compiled for each chip. They are not speeds.
"""

import argparse
import itertools

from praxis_cudnn_attn.simulation.chips import GPUS
from scripts.profile_triton import counts, tables
from scripts.profile_triton.counts import Case, Cost

_COLUMNS = (
    "Call",
    "Program",
    "Tile, warps, stages",
    "Bare",
    "Full tile",
    "Edge tile",
    "Registers",
    "Spilled bytes",
    "Shared KiB",
    "Fit",
)
_LEGEND = """
A loop has three figures for each logit: instructions / matrix products / bytes loaded.
"spills" marks one that keeps values in memory for want of registers. The bare loop has no cap.
"Fit" is how many programs a multiprocessor has the registers and shared memory for."""


def main() -> None:
    """Prints a Markdown table for the calls that the flags select."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", nargs="+", choices=GPUS, default=list(GPUS))
    dtypes = ["bfloat16", "float16", "float32"]
    parser.add_argument("--dtype", nargs="+", choices=dtypes, default=["bfloat16", "float32"])
    parser.add_argument(
        "--head", nargs="+", type=int, choices=[64, 128, 256], default=[64, 128, 256]
    )
    parser.add_argument("--cap", nargs="+", choices=["off", "on"], default=["off", "on"])
    parser.add_argument(
        "--group", type=int, choices=[1, 2, 4, 8, 16], default=1, help="query heads to a key head"
    )
    parser.add_argument("--tables", action="store_true", help="count a bias by distance instead")
    flags = parser.parse_args()

    calls = list(itertools.product(flags.chip, flags.dtype, flags.head))
    if flags.tables:
        _print_bias_tables([Case(*call) for call in calls])
        return

    _print_header(*_COLUMNS)
    for (chip, dtype, head_dim), cap in itertools.product(calls, flags.cap):
        _print_programs(Case(chip, dtype, head_dim, is_capped=cap == "on", group=flags.group))
    print(_LEGEND)


def _print_programs(case: Case) -> None:
    """Prints a row for each of the kernel's programs."""
    call = f"{case.chip} {case.dtype} {case.head_dim}"
    if case.is_capped:
        call += " capped"
    for profile in counts.of_the_kernel(case):
        program = profile.program
        own, step, warps, stages = profile.tiling
        bare = counts.of_the_bare_loop(case, program.name, profile.tiling)
        _print_row(
            call,
            program.name,
            f"{own}×{step}, {warps}, {stages}",
            _format_cost(bare),
            _format_cost(profile.full),
            _format_cost(profile.edge),
            program.registers,
            program.spilled_bytes,
            round(program.shared_bytes / 1024),
            profile.fitting,
        )


def _print_bias_tables(cases: list[Case]) -> None:
    """Prints the counts of each case with each size of a table by distance."""
    _print_header("Call", "Table", "Program", "Full tile", "Edge tile", "Atomics")
    for case, table in itertools.product(cases, tables.TABLES):
        for program, *figures in tables.of_a_table(case, table):
            call = f"{case.chip} {case.dtype} {case.head_dim}"
            _print_row(call, table, program, *(f"{figure:.3g}" for figure in figures))


def _format_cost(cost: Cost) -> str:
    figures = f"{cost.instructions:.1f} / {cost.products:g} / {cost.loaded_bytes:.1f}"
    return f"{figures} spills" if cost.spills else figures


def _print_header(*columns: str) -> None:
    _print_row(*columns)
    _print_row(*["---"] * len(columns))


def _print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
