"""What the GPU run does, in order of importance."""

import dataclasses
import importlib.util
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from scripts.goals import GOALS
from scripts.gpu_run.cases import CASES
from scripts.gpu_run.processes import Task

_TUNED_WORKLOADS = ("kernel-web-8k", "kernel-cappedweb-8k", "kernel-causal-8k", "kernel-float32-2k")
# `tune` counts its seconds from when it has started, and finishes the trial that it is in.
_TUNE_OVERHEAD_SECONDS = 20
# It first compiles and times every backend, so with less than this it would try no tiles.
_SECONDS_A_WORKLOAD = 100
# `bench` and `tune` check each result themselves.
_WITHOUT_SELF_CHECK = {"PRAXIS_CUDNN_ATTN_SELF_CHECK": "0"}


@dataclasses.dataclass(frozen=True)
class Setting:
    """How this run was asked for.

    Attributes:
      emulate: The GPU that the emulator stands in for, or None on a real card.
      cudnn: The emulated cuDNN's version, if it is not the pinned one.
      folder: Whatever a task writes here goes into the archive.
      wants: Whether the task with this name is to run.
    """

    emulate: str | None
    cudnn: int | None
    folder: Path
    wants: Callable[[str], bool]

    @property
    def emulation(self) -> tuple[str, ...]:
        """The flag that turns the emulator on, if this is a rehearsal."""
        return (f"--emulate={self.emulate}",) if self.emulate else ()

    def worker(self, module: str) -> tuple[str, ...]:
        """Returns Python's arguments for running one of this package's workers."""
        cudnn = (f"--cudnn={self.cudnn}",) if self.cudnn else ()
        return "-m", f"scripts.gpu_run.{module}", *self.emulation, *cudnn


@dataclasses.dataclass(frozen=True)
class Stage:
    """One kind of work in the run."""

    tasks: Callable[[Setting, float], Iterator[Task]]  # given the stage's seconds
    share: int  # of the time that is left, beside the shares of the later stages
    side_by_side: bool = True


def card_task(setting: Setting) -> Task:
    """Returns the task that describes the card."""
    return Task("card", setting.worker("describe_card"), ("card",))


def timed_peers() -> dict[str, list[str]]:
    """Returns each workload's peers: those that a goal compares, and those that `auto` may pick."""
    peers: dict[str, list[str]] = {}
    for goal in GOALS:
        if goal.figure == "seconds" and not goal.workload.startswith("cpu"):
            peers.setdefault(goal.workload, []).extend((goal.peer, goal.other))
    peers["decode-latent-32k"] = ["fused", "copy"]
    for names in peers.values():
        if "flex" in names:
            names.append("cudnn-packed")
    return {workload: list(dict.fromkeys(names)) for workload, names in peers.items()}


def _kernels(setting: Setting, seconds: float) -> Iterator[Task]:
    for name in filter(setting.wants, CASES):
        yield Task(name, setting.worker("check_kernel"), (name,))


def _timings(setting: Setting, seconds: float) -> Iterator[Task]:
    has_torch = importlib.util.find_spec("torch") is not None
    # The other workers have the other cores.
    environment = _WITHOUT_SELF_CHECK | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    for workload, names in timed_peers().items():
        if setting.wants(workload):
            peers = tuple(name for name in names if name != "flex" or has_torch)
            arguments = *setting.worker("time_workload"), workload
            yield Task(workload, arguments, peers, alone=True, environment=environment)


def _tuning(setting: Setting, seconds: float) -> Iterator[Task]:
    most_workloads = max(int(seconds // _SECONDS_A_WORKLOAD), 1)
    workloads = list(filter(setting.wants, _TUNED_WORKLOADS))[:most_workloads]
    for workload in workloads:
        share = seconds / len(workloads)
        search_seconds = max(int(share) - _TUNE_OVERHEAD_SECONDS, 1)
        out = setting.folder / "tuning" / f"{workload}.json"
        flags = (
            f"--workload={workload}",
            f"--out={out}",
            f"--seconds={search_seconds}",
            *setting.emulation,
        )
        command = "-m", "praxis_cudnn_attn", "tune", *flags
        yield Task(workload, command, seconds=share, environment=_WITHOUT_SELF_CHECK)


def _tests(setting: Setting, seconds: float) -> Iterator[Task]:
    quick = "-m", "pytest", "-q", "--tb=line", "-m", "not long"
    if setting.emulate:
        where: tuple[str, ...] = ("tests/conformance/test_options.py", "-k", "cap and triton")
    else:
        workers = min(os.cpu_count() or 1, 8)
        where = "--gpu", f"--record={setting.folder / 'tests'}", f"--numprocesses={workers}"
        where += "tests/conformance/test_combinations.py", "-k", "every_two and not mesh"
    if setting.wants("conformance"):
        yield Task("conformance", (*quick, *where))


STAGES = {
    "kernels": Stage(_kernels, share=2),
    "timings": Stage(_timings, share=4),
    "tuning": Stage(_tuning, share=3, side_by_side=False),
    "tests": Stage(_tests, share=1),
}
