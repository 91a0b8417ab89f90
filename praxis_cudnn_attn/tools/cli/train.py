"""The `train` command, which runs `paxml.main` with a few additions.

They are a demo job, the flags `--fuse` and `--emulate`, and a report of each layer's kernel.
"""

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
from praxis_cudnn_attn.compat.changes import temporarily
from praxis_cudnn_attn.tools.cli import display, experiments

_DEMO = "praxis_cudnn_attn.demo.TinyLm"
_DEMO_FLAGS = ("--job_log_dir=runs/demo", "--eval_on_test")


def run(options: argparse.Namespace) -> int:
    """Runs Paxml on the experiment that the flags name, or on the demo if they name none.

    `paxml.main.main` sets JAX up, builds the experiment, and passes it to `paxml.main.run`. The
    last of these is wrapped, since that is where the experiment can be checked and fused.
    """
    # This comes before the imports that need Pax, since it gives the remedy if Pax does not load.
    paxml_main = experiments.import_paxml()
    from absl import app
    from fiddle import absl_flags

    from praxis_cudnn_attn.tools.preflight import job

    flags = options.pax_flags
    if not experiments.names_experiment(flags):
        flags = [f"--exp={_DEMO}", *flags]
    is_demo = any(_DEMO in flag for flag in flags)
    if is_demo:
        flags = [*_DEMO_FLAGS, *flags]  # the user's flags come later, and so override these

    def start_paxml(argv: list[str]) -> None:
        _make_log_dir(paxml_main.FLAGS.job_log_dir)
        if is_demo and not paxml_main.FLAGS["verbosity"].present:
            _show_only_our_log()
        paxml_main.main(argv)

    paxml_run = paxml_main.run

    def run_experiment(experiment_config: Any, **settings: Any) -> None:
        # By now Paxml has set up JAX, which in a multi-host job must come before any use of it.
        experiments.check_overrides(experiment_config, paxml_main.FLAGS)
        if options.fuse:
            job.fuse_experiment(experiment_config)
        with experiments.emulating(options.emulate), _reporting_kernels(experiment_config):
            try:
                paxml_run(experiment_config=experiment_config, **settings)
            except Exception as error:
                _raise_if_restore_failed(error, paxml_main.FLAGS.job_log_dir)
                raise

    jax.config.config_with_absl()
    sys.argv[1:] = flags  # JAX reads its flags from here
    with (
        temporarily("paxml.main.run", run_experiment),
        temporarily("paxml.main.get_experiment", experiments.find),
    ):
        app.run(start_paxml, flags_parser=absl_flags.flags_parser)
    return 0


def _make_log_dir(job_log_dir: Any) -> None:
    """Creates the job's folder, or raises an error that says what to do."""
    if job_log_dir is None:
        raise ValueError("Set --job_log_dir to the folder for checkpoints and summaries.")
    try:
        job_log_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"Cannot make --job_log_dir={job_log_dir}: {error.strerror}. Choose another folder."
        ) from error


def _raise_if_restore_failed(error: Exception, job_log_dir: Any) -> None:
    """Raises an error with a remedy, if `error` arose while a checkpoint was being restored."""
    frames = traceback.extract_tb(error.__traceback__)
    if any("checkpoint" in frame.filename and "restore" in frame.name for frame in frames):
        cause = " ".join(str(error).split())[:200]
        raise ValueError(
            f"The newest checkpoint in {job_log_dir} does not open "
            f"({type(error).__name__}: {cause}). "
            "If it is damaged, move it away to resume from the one before. If it is another "
            "model's, use another --job_log_dir."
        ) from error


def _show_only_our_log() -> None:
    """Sends this package's log to standard output, and keeps only the errors of other libraries.

    Paxml logs thousands of lines, among which the demo's few would be lost.
    """
    for handler in (*logging.getLogger().handlers, *logging.getLogger("jax").handlers):
        handler.addFilter(lambda record: record.levelno >= logging.ERROR)
    our_logger = log.logger()
    our_logger.addHandler(logging.StreamHandler(sys.stdout))
    our_logger.propagate = False


@contextlib.contextmanager
def _reporting_kernels(experiment: Any) -> Iterator[None]:
    """Prints each layer's kernel, which in Paxml's long log would go unseen.

    The report follows the experiment's first training step, when all layers have been traced.
    """
    make_programs = experiment.train_programs
    with selection.recording(also_log=True) as choices:

        @functools.cache
        def report_once() -> None:
            if jax.process_index() == 0:
                print(_describe_kernels(choices), flush=True)

        def with_report(program: Any) -> Any:
            run_step = program.run

            def run_step_and_report(*args: Any, **kwargs: Any) -> Any:
                output = run_step(*args, **kwargs)
                report_once()
                return output

            program.run = run_step_and_report
            return program

        experiment.train_programs = lambda: [with_report(program) for program in make_programs()]
        yield


def _describe_kernels(choices: Mapping[str, Choice]) -> str:
    """Returns the report, with a line for each kernel and the layers that got it."""
    if not choices:
        return "Start-up is done. No attention layer is fused; --fuse would convert them."
    paths_by_kernel = collections.defaultdict(list)
    for path, choice in choices.items():
        kernel = f"{choice.expected_backend} ({choice.form})"
        paths_by_kernel[kernel].append(path)

    lines = ["Start-up is done. The attention layers got these kernels:"]
    for kernel, paths in paths_by_kernel.items():
        lines.append(f"  {display.first_and_count(paths)}: {kernel}")
    return "\n".join(lines)
