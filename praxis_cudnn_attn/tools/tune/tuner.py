"""Decides what to measure next, within a budget of time."""

import contextlib
import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

from praxis_cudnn_attn.attention import backend_list, backends, selection, tuning
from praxis_cudnn_attn.attention.checks import hard_case
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.attention.tuning import Tuned
from praxis_cudnn_attn.attention.tuning.file import (
    TILING_VALUES,
    Order,
    Tiling,
    Tilings,
    TuningFile,
)
from praxis_cudnn_attn.tools import reached
from praxis_cudnn_attn.tools.tune.calls import Calls, shrink_for_emulator
from praxis_cudnn_attn.tools.tune.findings import BackendRow, Finding, TilingRow
from praxis_cudnn_attn.tools.tune.trials import Trial

_TOO_LARGE = "skipped: it needs more shared memory than the chip has"
_NO_TIME = "not timed: the time ran out"
# The backends for any device rarely win, so they are timed only within this share of the time.
_SHARE_FOR_GENERAL_BACKENDS = 1 / 3

type Row = BackendRow | TilingRow

NOISE = 0.02  # a gain smaller than this share of the time changes nothing

# A warp computes at least this many rows of a product, and tensor cores take warps in fours.
_ROWS_A_WARP = 16
_WARP_GROUP = 4
_MOST_WARPS = 8
_MOST_STAGES = 5
_MOST_LOGITS_A_WARP = 4096  # 128 registers for each thread, of its 255


def count_without_timing(findings: Sequence[Finding]) -> Iterator[Row]:
    """Adds and yields a row for each eligible backend, with the counts that need no device."""
    for finding in findings:
        for calls in finding.calls:
            for name, choice in _eligible_choices(calls).items():
                row = BackendRow(calls.paths, name)
                finding.backend_rows.append(row)
                _add_counts(row, choice, calls)
                yield row


@dataclasses.dataclass
class Tuner:
    """Times the backends, and then tilings for the Triton kernel.

    Attributes:
      deadline: When to stop starting trials, on the clock of `time.monotonic`.
      emulated: Whether to shrink the calls for the emulator.
      earlier: A tuning file, whose tiles are tried straight after the built-in ones.
      is_stopped: Returns whether the user has asked to stop.
    """

    deadline: float
    emulated: bool = False
    earlier: TuningFile | None = None
    is_stopped: Callable[[], bool] = lambda: False

    def run(self, findings: Sequence[Finding]) -> Iterator[Row]:
        """Fills in the findings. Whenever it yields a row, they hold the best so far."""
        for index, finding in enumerate(findings):
            if index > 0 and self._is_past(self.deadline):
                return
            start = time.monotonic()
            seconds = (self.deadline - start) / (len(findings) - index)
            trials = [
                Trial(shrink_for_emulator(calls) if self.emulated else calls)
                for calls in finding.calls
            ]
            general_deadline = start + seconds * _SHARE_FOR_GENERAL_BACKENDS
            yield from self._time_backends(finding, trials, general_deadline)
            if finding.tilings is not None:
                built_in = finding.tilings
                yield from self._time_tilings(finding, trials, deadline=start + seconds)
                if finding.tilings != built_in and not self.is_stopped():
                    yield from self._confirm_tilings(finding, trials, built_in)

    def _is_past(self, deadline: float) -> bool:
        return self.is_stopped() or time.monotonic() > deadline

    def _time_backends(
        self, finding: Finding, trials: list[Trial], general_deadline: float
    ) -> Iterator[Row]:
        """Times each eligible backend. Those for any device must start by `general_deadline`.

        Once Triton has been timed on every layer, the finding gets its built-in tilings.
        """
        choices_by_trial = [_eligible_choices(trial.calls) for trial in trials]
        names = list(dict.fromkeys(name for choices in choices_by_trial for name in choices))
        # Triton comes first, whatever the time, so that even the shortest run has a result.
        for index, name in enumerate(sorted(names, key=lambda name: name != "triton")):
            deadline = general_deadline if _is_general(name) else self.deadline
            is_late = index > 0 and self._is_past(deadline)
            for trial, choices in zip(trials, choices_by_trial, strict=True):
                if name not in choices:
                    continue
                row = BackendRow(trial.calls.paths, name)
                if is_late:
                    row.problem = _NO_TIME
                else:
                    _measure(row, choices[name], trial)
                finding.backend_rows.append(row)
                if name == "triton" and name in finding.milliseconds():
                    finding.tilings = tuning.for_problem(finding.calls[0].choice.problem).tilings
                finding.order = _rank_backends(finding, names)
                yield row

    def _time_tilings(
        self, finding: Finding, trials: list[Trial], deadline: float
    ) -> Iterator[Row]:
        """Times candidate tilings for each Triton program, and keeps the best in the finding.

        The programs take turns, so that each gets its likeliest tilings tried before the deadline.
        """
        built_in = finding.tilings
        assert built_in is not None
        problem = finding.calls[0].choice.problem
        earlier_files = [self.earlier] if self.earlier else []
        earlier = tuning.set_by(earlier_files, problem).tilings or built_in
        programs = ["forward"] if problem.has_cache else Tilings._fields
        candidates = [
            candidate_tilings(getattr(built_in, program), getattr(earlier, program))
            for program in programs
        ]

        best = built_in
        best_seconds = dict.fromkeys(programs, math.inf)
        for turn, tilings in enumerate(itertools.zip_longest(*candidates)):
            for program, tiling in zip(programs, tilings, strict=True):
                if self._is_past(deadline):
                    return
                # If the built-in tiling failed, there is nothing to compare another with.
                if tiling is None or (turn > 0 and best_seconds[program] == math.inf):
                    continue
                row = TilingRow(finding.layers, program, tiling)
                with _noting_failure(row):
                    seconds = _program_seconds(trials, built_in, program, tiling)
                    row.milliseconds = 1000 * seconds
                    row.is_best = seconds < (1 - NOISE) * best_seconds[program]
                if row.is_best:
                    best_seconds[program] = seconds
                    best = best._replace(**{program: tiling})
                    finding.tilings = best
                finding.tiling_rows.append(row)
                yield row

    def _confirm_tilings(
        self, finding: Finding, trials: list[Trial], built_in: Tilings
    ) -> Iterator[Row]:
        """Times Triton with all the new tilings together, and ranks the backends again.

        If that fails on any layer, the finding goes back to the built-in tilings.
        """
        assert finding.tilings is not None
        rows = [BackendRow(trial.calls.paths, "triton", tuned=True) for trial in trials]
        for row, trial in zip(rows, trials, strict=True):
            _measure(row, trial.calls.choice_for("triton", tuned=Tuned(finding.tilings)), trial)
        if any(row.problem for row in rows):
            finding.tilings = built_in
            rows = [row for row in rows if row.problem]
        finding.backend_rows += rows
        finding.order = _rank_backends(finding, [row.backend for row in finding.backend_rows])
        yield from rows


def _eligible_choices(calls: Calls) -> dict[str, Choice]:
    """Returns the choice under "auto", and under the name of each backend that takes the calls."""
    if any(name == "fused" for name, _ in calls.choice.declined):  # the layer itself needs stock
        return {"stock": calls.choice}
    choices = {}
    for name in ("auto", *backend_list.NAMES):
        with contextlib.suppress(selection.BackendError):
            choices[name] = calls.choice_for(name)
    return choices


def _is_general(name: str) -> bool:
    """Returns whether this is a backend that runs on any device."""
    return name != "auto" and backends.get(name).platform is None


def _rank_backends(finding: Finding, names: Sequence[str]) -> Order:
    """Returns the timed backends, the fastest first, as a tuning file orders them.

    It is empty until all of the device's own kernels among `names` have been tried. Unless the
    call decodes, stock is left out, so that no tuning file makes a job's memory quadratic.
    """
    tried = {row.backend for row in finding.backend_rows if row.problem != _NO_TIME}
    if any(name not in tried and not _is_general(name) for name in names):
        return ()

    times = finding.milliseconds()
    current = finding.calls[0].choice
    if current.expected_backend in times:  # another must beat it by more than noise
        times[current.expected_backend] *= 1 - NOISE

    left_out = {"auto"} if current.problem.is_decoding else {"auto", "stock"}
    if current.problem.target.surroundings:
        # These would beat the emulated kernels, none of which would then run.
        left_out |= {"blockwise", "stock"}
    ranked = [name for name in times if name not in left_out]
    return tuple(sorted(ranked, key=lambda name: times[name]))


def _measure(row: BackendRow, choice: Choice, trial: Trial) -> None:
    """Fills in a row's counts and its time, or else its problem."""
    with _noting_failure(row):
        _add_counts(row, choice, trial.calls)
        row.milliseconds = 1000 * trial.backend_seconds(choice.route)


def _add_counts(row: BackendRow, choice: Choice, calls: Calls) -> None:
    """Fills in the kernels that each batch reaches, and the logits that they compute."""
    counts = [reached.count(choice.route, mask) for mask in calls.masks]
    row.reaches = [" + ".join(count.launches) or choice.expected_backend for count in counts]
    if all(count.logits_over_need for count in counts):
        costliest_sweeps = [max(count.logits_over_need.values()) for count in counts]
        row.logits_over_need = statistics.mean(costliest_sweeps)


def _program_seconds(trials: list[Trial], others: Tilings, program: str, tiling: Tiling) -> float:
    """Returns a program's time with this tiling, as a mean over the layers."""
    tuned = Tuned(others._replace(**{program: tiling}))
    times = []
    for trial in trials:
        route = trial.calls.choice_for("triton", tuned).route
        times.append(trial.program_seconds(route, program))
    return statistics.fmean(times, weights=[len(trial.calls.paths) for trial in trials])


@contextlib.contextmanager
def _noting_failure(row: Row) -> Iterator[None]:
    """Records any exception as the row's problem, and raises only if the device has been lost.

    Compilers and drivers raise errors of many kinds, and each should cost only its own row.
    """
    try:
        yield
    except Exception as error:
        text = str(error).strip() or type(error).__name__
        if "shared memory" in text.lower():
            row.problem = _TOO_LARGE
        elif "RESOURCE_EXHAUSTED" in text:
            row.problem = "out of memory"
        else:
            row.problem = text.splitlines()[0]
        try:
            hard_case.use_the_device()
        except RuntimeError:  # as after an illegal address, which would fail every later row
            what = row.backend if isinstance(row, BackendRow) else f"{row.program}, {row.tiling}"
            raise RuntimeError(
                f"The device was lost while running {what}: {row.problem}"
            ) from error


def candidate_tilings(built_in: Tiling, earlier: Tiling) -> list[Tiling]:
    """Lists the tilings to time for one program.

    These two come first, and then those one step from `earlier`, so a second run goes further.
    """
    neighbours = filter(_is_sensible, _neighbours(earlier))
    return list(dict.fromkeys([built_in, earlier, *neighbours]))


def _neighbours(tiling: Tiling) -> Iterator[Tiling]:
    """Yields the tilings one step from this one, with those likeliest to be faster first.

    A tile's shape matters more than its warps or stages.
    """
    own, step, warps, stages = tiling.own, tiling.step, tiling.warps, tiling.stages
    # Halving or doubling the warps with `own` leaves each thread the same registers.
    yield tiling._replace(own=own // 2, warps=max(warps // 2, min(warps, _WARP_GROUP)))
    yield tiling._replace(own=own * 2, warps=min(warps * 2, _MOST_WARPS))
    yield tiling._replace(step=step * 2)
    yield tiling._replace(step=step // 2)
    yield tiling._replace(stages=stages - 1)
    yield tiling._replace(stages=stages + 1)
    yield tiling._replace(warps=warps // 2)
    yield tiling._replace(warps=warps * 2)


def _is_sensible(tiling: Tiling) -> bool:
    """Returns whether a tuning file can hold this tiling, and its warps suit its tile."""
    return (
        all(getattr(tiling, name) in values for name, values in TILING_VALUES.items())
        and _WARP_GROUP <= tiling.warps <= _MOST_WARPS
        and tiling.warps <= max(tiling.own // _ROWS_A_WARP, _WARP_GROUP)
        and tiling.own * tiling.step <= tiling.warps * _MOST_LOGITS_A_WARP
        and tiling.stages <= _MOST_STAGES
    )
