"""Checks, times and tunes the kernels on a GPU, under one deadline, into one archive."""

import argparse
import datetime
import fnmatch
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from praxis_cudnn_attn.simulation.chips import GPUS
from scripts.gpu_run import stages, summary
from scripts.gpu_run.archive import Archive
from scripts.gpu_run.processes import Supervisor
from scripts.gpu_run.stages import STAGES, Setting

# The offline bundle's launcher sets it to the time at which it began to install.
STARTED = "OFFLINE_BUNDLE_STARTED"


def parse(arguments: list[str]) -> argparse.Namespace:
    """Parses and checks the command line."""
    parser = argparse.ArgumentParser("python -m scripts.gpu_run", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)} (default: all)")
    add("--out", type=Path, default=Path("runs/gpu"), help="a folder (default: %(default)s)")
    add("--seconds", type=float, default=570, help="the deadline (default: %(default)s)")
    add("--only", default="*", help="shell patterns, with commas, for the tasks to run")
    add("--list", action="store_true", help="list the tasks")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="processes at once")
    add(
        "--patience",
        type=float,
        default=60,
        help="the seconds after which a kernel counts as hung (default: %(default)s)",
    )
    add("--emulate", choices=GPUS, help="rehearse on the CPU, at small sizes")
    add("--cudnn", type=int, help="the emulated cuDNN's version, as 91900 for 9.19")
    options = parser.parse_intermixed_args(arguments)
    unknown = [name for name in options.stages if name not in STAGES]
    if unknown:
        parser.error(f"Unknown stage {unknown[0]!r}. Choose from: {', '.join(STAGES)}.")
    if min(options.seconds, options.jobs, options.patience) <= 0:
        parser.error("Expected --seconds, --jobs and --patience to be positive.")
    if options.cudnn and not options.emulate:
        parser.error("--cudnn is for a rehearsal. Add --emulate=h100, or leave it out.")
    return options


def run(options: argparse.Namespace, names: list[str], setting: Setting, archive: Archive) -> None:
    """Describes the card, and then runs the named stages, each in its share of the time left."""
    install_seconds = time.time() - float(os.environ.get(STARTED, time.time()))
    deadline = time.monotonic() + options.seconds - install_seconds
    supervisor = Supervisor("card", archive, jobs=1, patience=options.patience)
    card_rows = supervisor.run([stages.card_task(setting)], deadline)
    if card_rows[0]["failed"]:
        return

    for index, name in enumerate(names):
        stage = STAGES[name]
        now = time.monotonic()
        shares_left = sum(STAGES[later].share for later in names[index:])
        seconds = (deadline - now) * stage.share / shares_left
        archive.say(f"== {name}, within {seconds:.0f} s")
        jobs = options.jobs if stage.side_by_side else 1
        supervisor = Supervisor(name, archive, jobs, options.patience)
        supervisor.run(stage.tasks(setting, seconds), now + seconds)


def open_archive(options: argparse.Namespace, scratch: Path) -> Archive:
    """Creates the archive, with the date and the method. Exits if it cannot be written."""
    now = datetime.datetime.now(datetime.UTC)
    archive = Archive(options.out / f"gpu-run-{now:%Y%m%d-%H%M%S}.zip", scratch)
    rehearsal = "emulated on a CPU at small sizes, so no time is a speed"
    archive.results |= {
        "date": now.isoformat(timespec="seconds"),
        "emulated": bool(options.emulate),
        "method": rehearsal if options.emulate else "run on a GPU",
        "card": [],
    }
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        archive.save()
    except OSError as error:
        sys.exit(f"Cannot write to --out={options.out}: {error.strerror}.")
    return archive


def main(arguments: list[str]) -> int:
    """Does the whole run. Returns 1 if it was interrupted, or if any row failed."""
    options = parse(arguments)

    def wants(task: str) -> bool:
        return any(fnmatch.fnmatch(task, pattern) for pattern in options.only.split(","))

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        setting = Setting(options.emulate, options.cudnn, Path(scratch), wants)
        asked = [name for name in STAGES if name in options.stages or not options.stages]
        tasks = {name: [task.name for task in STAGES[name].tasks(setting, 0)] for name in asked}
        names = [name for name in asked if tasks[name]]
        if not names:
            sys.exit(f"No task matches --only={options.only}. Leave it out, and pass --list.")
        if options.list:
            for name in names:
                print(f"{name}: {' '.join(tasks[name])}")
            return 0

        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share one card
        os.environ["JAX_TRACEBACK_FILTERING"] = "off"  # or a note would follow the error itself
        if options.emulate:
            os.environ["JAX_PLATFORMS"] = "cpu"
        archive = open_archive(options, Path(scratch))
        results = archive.results
        was_stopped = False
        try:
            run(options, names, setting, archive)
        except KeyboardInterrupt:
            was_stopped = True
        results["goals"] = [str(verdict) for verdict in summary.verdicts(results)]
        archive.say("\n".join([*summary.lines(results), f"All of it is in {archive.path}."]))
    rows = (row for name in ("card", *names) for row in results.get(name, ()))
    return int(was_stopped or any(row["failed"] for row in rows))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main(sys.argv[1:]))
