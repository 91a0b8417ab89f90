"""The command line. It imports nothing from JAX, so that `--help` answers at once."""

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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The options. `pax_flags` holds those that are Paxml's to read."""
    parser = _Parser(prog="praxis-cudnn-attn", description="Fused attention for Praxis and Paxml.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, more: str = "") -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=f"{summary} {more}", allow_abbrev=False
        )

    train = command(
        "train",
        "Run paxml.main, and print the kernel that each layer got.",
        "It takes all of that program's flags, which --helpfull lists. With no experiment it "
        "trains a small language model, and goes on from its checkpoint when run again.",
    )
    command("install-pax", "Install Praxis, Paxml and the other packages that pip cannot resolve.")
    command(
        "build-handler",
        "Compile the native code that runs cuDNN with a cap or packed rows, and print its path.",
        "A job does this by itself on first use, if it finds a C++ compiler. Set "
        "PRAXIS_CUDNN_ATTN_HANDLER_DIR, here and for the job, to keep it outside the user's cache.",
    )

    explain = command(
        "explain",
        "Show each layer's backend, the memory and the gain, without the chip.",
        _EXPERIMENT,
    )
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

    verify = command(
        "verify", "Compare fused and stock gradients with float32's, on real batches.", _EXPERIMENT
    )
    verify.add_argument(
        "--checkpoint", help="a checkpoint, or a folder of them (default: new weights)"
    )
    verify.add_argument(
        "--batches", type=_positive, default=2, help="how many to compare (default: 2)"
    )

    tune = command(
        "tune",
        "Time the backends and the Triton kernel's tiles on an experiment's own batches.",
        f"{_EXPERIMENT} Or name a workload, which needs no Pax.",
    )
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

    doctor = command("doctor", "Check this installation, and give the remedy for each problem.")

    bench = command("bench", "Measure speed and memory beside stock Praxis and other kernels.")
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

    for launches in (train, explain):
        launches.add_argument(
            "--fuse", action="store_true", help="fuse the experiment, as the mixin would"
        )
    for runs in (train, verify, tune):
        runs.add_argument("--emulate", choices=GPUS, help="take this GPU's code paths on the CPU")
    for reads in (explain, verify):
        reads.add_argument(
            "--backend", choices=("auto", *backend_list.NAMES), help="force this backend"
        )
        reads.add_argument("--batch-size", type=_positive, help="rows in the global batch")
    for reports in (explain, verify, tune, doctor, bench):
        reports.add_argument("--json", action="store_true", help="print JSON in place of tables")

    options, pax_flags = parser.parse_known_args(argv)
    options.pax_flags = pax_flags
    takes = {
        "train": ("",),
        "explain": ("--exp", "--fdl"),
        "verify": ("--exp", "--fdl", "--tfds_data_dir"),
        "tune": ("--exp", "--fdl", "--tfds_data_dir"),
    }
    for flag in options.pax_flags:
        allowed = takes.get(options.command, ())
        if not allowed or (flag.startswith("-") and not flag.startswith(allowed)):
            commands.choices[options.command].error(f"unknown flag {flag}")
    return options


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _backends(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in backend_list.NAMES]:
        raise argparse.ArgumentTypeError(
            f"unknown backend {unknown[0]!r} (choose from {', '.join(backend_list.NAMES)})"
        )
    return names
