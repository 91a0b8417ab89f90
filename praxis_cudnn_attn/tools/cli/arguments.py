"""Parses the command line. It imports nothing from JAX, so that `--help` answers at once."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from praxis_cudnn_attn import __version__
from praxis_cudnn_attn.attention import backend_list
from praxis_cudnn_attn.simulation.chips import CHIPS, GPUS

_EXPERIMENT = (
    "Name the experiment as for paxml.main: --exp=module.Class, or --fdl_config=module.Class "
    "with overrides such as --fdl.NUM_LAYERS=4."
)

# For each command, how the flags that it passes on to Paxml may begin. The others pass on none.
_PAX_FLAG_PREFIXES = {
    "train": ("",),  # any flag
    "explain": ("--exp", "--fdl"),
    "verify": ("--exp", "--fdl", "--tfds_data_dir"),
    "tune": ("--exp", "--fdl", "--tfds_data_dir"),
}


class _Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Returns the options. Their `pax_flags` holds the arguments that are left for Paxml."""
    parser = _Parser(prog="praxis-cudnn-attn", description="Fused attention for Praxis and Paxml.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, details: str = "") -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=f"{summary} {details}", allow_abbrev=False
        )

    train = add_command(
        "train",
        "Run paxml.main, and print the kernel that each layer got.",
        "It takes all of that program's flags, which --helpfull lists. With no experiment it "
        "trains a small language model, and goes on from its checkpoint when run again.",
    )
    add_command(
        "install-pax", "Install Praxis, Paxml and the other packages that pip cannot resolve."
    )
    add_command(
        "build-handler",
        "Compile the native code that runs cuDNN with a cap or packed rows, and print its path.",
        "A job does this by itself on first use, if it finds a C++ compiler. Set "
        "PRAXIS_CUDNN_ATTN_HANDLER_DIR, here and for the job, to keep it outside the user's cache.",
    )
    explain = add_command(
        "explain",
        "Show each layer's backend, the memory and the gain, without the chip.",
        _EXPERIMENT,
    )
    verify = add_command(
        "verify", "Compare fused and stock gradients with float32's, on real batches.", _EXPERIMENT
    )
    tune = add_command(
        "tune",
        "Time the backends and the Triton kernel's tiles on an experiment's own batches.",
        f"{_EXPERIMENT} Or name a workload, which needs no Pax.",
    )
    doctor = add_command("doctor", "Check this installation, and give the remedy for each problem.")
    bench = add_command("bench", "Measure speed and memory beside stock Praxis and other kernels.")

    _add_explain_flags(explain)
    _add_verify_flags(verify)
    _add_tune_flags(tune)
    _add_bench_flags(bench)
    for command in (train, explain):
        command.add_argument(
            "--fuse", action="store_true", help="fuse the experiment, as the mixin would"
        )
    for command in (train, verify, tune):
        command.add_argument(
            "--emulate", choices=GPUS, help="take this GPU's code paths on the CPU"
        )
    for command in (explain, verify):
        command.add_argument(
            "--backend", choices=("auto", *backend_list.NAMES), help="force this backend"
        )
        command.add_argument("--batch-size", type=_positive, help="rows in the global batch")
    for command in (explain, verify, tune, doctor, bench):
        command.add_argument("--json", action="store_true", help="print JSON in place of tables")

    options, pax_flags = parser.parse_known_args(argv)
    options.pax_flags = pax_flags
    prefixes = _PAX_FLAG_PREFIXES.get(options.command, ())
    for flag in pax_flags:
        # An argument with no dash may be the value of the flag before it.
        if not prefixes or (flag.startswith("-") and not flag.startswith(prefixes)):
            commands.choices[options.command].error(f"unknown flag {flag}")
    return options


def _add_explain_flags(explain: argparse.ArgumentParser) -> None:
    explain.add_argument("--target", choices=CHIPS, default="h100", help="the chip (default: h100)")
    explain.add_argument(
        "--require",
        type=_backends,
        metavar="BACKEND[,…]",
        help="fail unless every layer of the job, as it would run, gets one of these",
    )
    explain.add_argument(
        "--require-linear", action="store_true", help="fail unless memory is linear in length"
    )
    explain.add_argument(
        "--seq-len", type=_positive, help="tokens a row, if the config does not say"
    )
    explain.add_argument(
        "--document-length",
        type=_positive,
        default=430,
        help="tokens in each document of a packed row, for the gain (default: 430, as in web text)",
    )
    explain.add_argument(
        "--no-memory", action="store_true", help="skip compiling, which takes minutes"
    )


def _add_verify_flags(verify: argparse.ArgumentParser) -> None:
    verify.add_argument(
        "--checkpoint", help="a checkpoint, or a folder of them (default: new weights)"
    )
    verify.add_argument(
        "--batches", type=_positive, default=2, help="how many to compare (default: 2)"
    )


def _add_tune_flags(tune: argparse.ArgumentParser) -> None:
    tune.add_argument("--workload", help="names, patterns or sets from `bench --list`, with commas")
    tune.add_argument(
        "--out", type=Path, metavar="FILE", help="the tuning file to write, or to add to"
    )
    tune.add_argument(
        "--seconds", type=_positive, default=600, help="start no trial after this (default: 600)"
    )
    tune.add_argument("--batches", type=_positive, default=4, help="how many to use (default: 4)")
    tune.add_argument("--batch-size", type=_positive, help="rows in the global batch")
    tune.add_argument(
        "--target", choices=GPUS, default="h100", help="the GPU to count for, if there is none here"
    )


def _add_bench_flags(bench: argparse.ArgumentParser) -> None:
    bench.add_argument(
        "--workloads", help="names, patterns or sets, with commas (default: the set `default`)"
    )
    bench.add_argument(
        "--peers", help="which implementations, with commas (default: all that apply)"
    )
    bench.add_argument(
        "--target",
        choices=(*CHIPS, "cpu"),
        help="compile for this chip, or run on the CPU (default: run on the GPU, else h100)",
    )
    bench.add_argument(
        "--out", type=Path, default=Path("runs/bench"), help="where to write (default: runs/bench)"
    )
    bench.add_argument("--list", action="store_true", help="list the workloads, sets and peers")


def _positive(text: str) -> int:
    """Parses a positive integer."""
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _backends(text: str) -> list[str]:
    """Parses the names of backends, with commas between them."""
    names = text.split(",")
    unknown = [name for name in names if name not in backend_list.NAMES]
    if unknown:
        raise argparse.ArgumentTypeError(
            f"unknown backend {unknown[0]!r} (choose from {', '.join(backend_list.NAMES)})"
        )
    return names
