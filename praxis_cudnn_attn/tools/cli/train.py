"""`paxml.main`, with a demo, `--fuse`, `--emulate`, and a report of each layer's kernel."""

import argparse
import collections
import contextlib
import functools
import logging
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.common import log
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.compat.changes import replaced
from praxis_cudnn_attn.tools.cli import display, experiments

_DEMO = "praxis_cudnn_attn.demo.TinyLm"
_DEMO_FLAGS = ("--job_log_dir=runs/demo", "--eval_on_test")


def run(options: argparse.Namespace) -> int:
    main = experiments.import_paxml()
    from absl import app
    from fiddle import absl_flags

    from praxis_cudnn_attn.tools.preflight import job

    flags = options.pax_flags
    if not experiments.names_experiment(flags):
        flags = [f"--exp={_DEMO}", *flags]
    demo = any(_DEMO in flag for flag in flags)
    if demo:
        flags = [*_DEMO_FLAGS, *flags]  # the user's come later, and win

    def launch(experiment_config: Any, **settings: Any) -> None:
        # By now Paxml has set up JAX, which in a multi-host job must come before any use of it.
        experiments.check_overrides(experiment_config, main.FLAGS)
        if options.fuse:
            job.fuse_as_it_launches(experiment_config)
        with experiments.emulating(options.emulate), reporting_kernels(experiment_config):
            try:
                stock_run(experiment_config=experiment_config, **settings)
            except Exception as error:
                _explain_a_failed_restore(error, main.FLAGS.job_log_dir)
                raise

    def start(argv: list[str]) -> None:
        if main.FLAGS.job_log_dir is None:
            raise ValueError("Set --job_log_dir to the folder for checkpoints and summaries.")
        try:
            main.FLAGS.job_log_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(
                f"Cannot make --job_log_dir={main.FLAGS.job_log_dir}: {error.strerror}. "
                "Choose another folder."
            ) from error
        if demo and not main.FLAGS["verbosity"].present:
            _show_only_our_log()
        main.main(argv)

    stock_run = main.run
    jax.config.config_with_absl()
    sys.argv[1:] = flags  # JAX reads its flags from here
    with (
        replaced("paxml.main.run", launch),
        replaced("paxml.main.get_experiment", experiments.find),
    ):
        app.run(start, flags_parser=absl_flags.flags_parser)
    return 0


def _explain_a_failed_restore(error: Exception, folder: Any) -> None:
    frames = traceback.extract_tb(error.__traceback__)
    if any("checkpoint" in frame.filename and "restore" in frame.name for frame in frames):
        cause = " ".join(str(error).split())[:200]
        raise ValueError(
            f"The newest checkpoint in {folder} does not open ({type(error).__name__}: {cause}). "
            "If it is damaged, move it away to resume from the one before. If it is another "
            "model's, use another --job_log_dir."
        ) from error


def _show_only_our_log() -> None:
    """Paxml logs thousands of lines, among which the demo's few would be lost."""
    for handler in (*logging.getLogger().handlers, *logging.getLogger("jax").handlers):
        handler.addFilter(lambda record: record.levelno >= logging.ERROR)
    ours = log.logger()
    ours.addHandler(logging.StreamHandler(sys.stdout))
    ours.propagate = False


@contextlib.contextmanager
def reporting_kernels(experiment: Any) -> Iterator[None]:
    """Prints each layer's kernel, which in Paxml's long log would go unseen.

    It waits for the experiment's first training step, when all layers have been traced.
    """
    make_programs = experiment.train_programs
    with selection.recording(also_log=True) as choices:

        @functools.cache
        def report_once() -> None:
            if jax.process_index() == 0:
                print(_kernels_by_layer(choices), flush=True)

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


def _kernels_by_layer(choices: Mapping[str, Choice]) -> str:
    if not choices:
        return "Start-up is done. No attention layer is fused; --fuse would convert them."
    layers = collections.defaultdict(list)
    for path, choice in choices.items():
        layers[f"{choice.expected_backend} ({choice.form})"].append(path)
    lines = (f"  {display.first_and_count(paths)}: {kernel}" for kernel, paths in layers.items())
    return "\n".join(["Start-up is done. The attention layers got these kernels:", *lines])
