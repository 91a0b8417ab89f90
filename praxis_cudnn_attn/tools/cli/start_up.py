"""Ends a job's start-up with each layer's kernel, which in Paxml's long log would go unseen."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.tools.cli import display


@contextlib.contextmanager
def reporting_kernels(experiment: Any) -> Iterator[None]:
    """Prints them after the experiment's first training step, when all have been traced."""
    make_programs = experiment.train_programs
    with selection.recording(also_log=True) as choices:

        @functools.cache
        def report_once() -> None:
            if jax.process_index() == 0:
                print(summary(choices), flush=True)

        def reporting(program: Any) -> Any:
            run_a_step = program.run

            def run(*args: Any, **kwargs: Any) -> Any:
                output = run_a_step(*args, **kwargs)
                report_once()
                return output

            program.run = run
            return program

        experiment.train_programs = lambda: [reporting(one) for one in make_programs()]
        yield


def summary(choices: Mapping[str, Choice]) -> str:
    if not choices:
        return "Start-up is done. No attention layer is fused; --fuse would convert them."
    layers = collections.defaultdict(list)
    for path, choice in choices.items():
        layers[f"{choice.expected_backend} ({choice.form})"].append(path)
    lines = (f"  {display.first_and_count(paths)}: {kernel}" for kernel, paths in layers.items())
    return "\n".join(["Start-up is done. The attention layers got these kernels:", *lines])
