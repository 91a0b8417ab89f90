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
from praxis_cudnn_attn.tools.tune.calls import Calls, shrunk
from praxis_cudnn_attn.tools.tune.findings import BackendRow, Finding, TilingRow
from praxis_cudnn_attn.tools.tune.trials import Trial

_TOO_LARGE = "skipped: it needs more shared memory than the chip has"
_NO_TIME = "not timed: the time ran out"
# The backends for any device rarely win, so they are timed only within this share of the time.
_SHARE_FOR_GENERAL_BACKENDS = 1 / 3

type Row = BackendRow | TilingRow

NOISE = 0.02  # a gain smaller than this share of the time changes nothing

# A warp computes at least this many rows of a product, and tensor cores take warps in fours.
_ROWS_A_WARP, _WARP_GROUP = 16, 4
_MOST_WARPS, _MOST_STAGES = 8, 5
_MOST_LOGITS_A_WARP = 4096  # 128 registers for each thread, of its 255


def count(findings: Sequence[Finding]) -> Iterator[Row]:
    """What can be said with no device."""
    for finding in findings:
        for calls in finding.calls:
            for name, choice in _eligible(calls).items():
                finding.backend_rows.append(row := BackendRow(calls.paths, name))
                _add_counts(row, choice, calls)
                yield row


@dataclasses.dataclass
class Tuner:
    deadline: float  # on the clock of `time.monotonic`
    emulated: bool = False
    earlier: TuningFile | None = None  # its tiles are tried straight after the built-in ones
    is_stopped: Callable[[], bool] = lambda: False

    def run(self, findings: Sequence[Finding]) -> Iterator[Row]:
        """Fills in the findings. Whenever it yields a row, they hold the best so far."""
        for done, finding in enumerate(findings):
            if done and self._is_past(self.deadline):
                return
            start = time.monotonic()
            share = (self.deadline - start) / (len(findings) - done)
            trials = [Trial(shrunk(one) if self.emulated else one) for one in finding.calls]
            yield from self._backends(finding, trials, start + share * _SHARE_FOR_GENERAL_BACKENDS)
            if finding.tilings is not None:
                built_in = finding.tilings
                yield from self._tiles(finding, trials, start + share)
                if finding.tilings != built_in and not self.is_stopped():
                    yield from self._confirm(finding, trials, built_in)

    def _is_past(self, deadline: float) -> bool:
        return self.is_stopped() or time.monotonic() > deadline

    def _backends(self, finding: Finding, trials: list[Trial], early: float) -> Iterator[Row]:
        choices = [_eligible(trial.calls) for trial in trials]
        names = dict.fromkeys(name for eligible in choices for name in eligible)
        # Triton comes first, whatever the time, so that even the shortest run has a result.
        for place, name in enumerate(sorted(names, key=lambda name: name != "triton")):
            is_late = place > 0 and self._is_past(early if _is_general(name) else self.deadline)
            for trial, eligible in zip(trials, choices, strict=True):
                if name not in eligible:
                    continue
                row = BackendRow(trial.calls.paths, name, problem=_NO_TIME if is_late else None)
                if not is_late:
                    _measure(row, eligible[name], trial)
                finding.backend_rows.append(row)
                if name == "triton" and name in finding.milliseconds():
                    finding.tilings = tuning.for_problem(finding.calls[0].choice.problem).tilings
                finding.order = _order(finding, list(names))
                yield row

    def _tiles(self, finding: Finding, trials: list[Trial], deadline: float) -> Iterator[Row]:
        """The programs take turns, so each gets its likeliest tilings tried."""
        built_in, problem = finding.tilings, finding.calls[0].choice.problem
        assert built_in is not None
        earlier = tuning.set_by([self.earlier] if self.earlier else [], problem).tilings or built_in
        programs = ["forward"] if problem.has_cache else Tilings._fields
        lists = [candidate_tilings(getattr(built_in, x), getattr(earlier, x)) for x in programs]
        best, least = built_in, dict.fromkeys(programs, math.inf)
        for turn, tilings in enumerate(itertools.zip_longest(*lists)):
            for program, tiling in zip(programs, tilings, strict=True):
                if self._is_past(deadline):
                    return
                # If the built-in tiling failed, there is nothing to compare another with.
                if tiling is None or (turn and least[program] == math.inf):
                    continue
                row = TilingRow(finding.layers, program, tiling)
                with _noting_failure(row):
                    seconds = _program_seconds(trials, built_in, program, tiling)
                    row.milliseconds = 1000 * seconds
                    row.is_best = seconds < (1 - NOISE) * least[program]
                if row.is_best:
                    least[program] = seconds
                    finding.tilings = best = best._replace(**{program: tiling})
                finding.tiling_rows.append(row)
                yield row

    def _confirm(self, finding: Finding, trials: list[Trial], built_in: Tilings) -> Iterator[Row]:
        """Both passes with the new tiles together, which may change Triton's place in the order."""
        assert finding.tilings is not None
        rows = [BackendRow(trial.calls.paths, "triton", tuned=True) for trial in trials]
        for row, trial in zip(rows, trials, strict=True):
            _measure(row, trial.calls.on("triton", tuned=Tuned(finding.tilings)), trial)
        if any(row.problem for row in rows):
            finding.tilings = built_in
            rows = [row for row in rows if row.problem]
        finding.backend_rows += rows
        finding.order = _order(finding, [row.backend for row in finding.backend_rows])
        yield from rows


def _eligible(calls: Calls) -> dict[str, Choice]:
    if any(name == "fused" for name, _ in calls.choice.declined):  # the layer itself needs stock
        return {"stock": calls.choice}
    choices = {}
    for name in ("auto", *backend_list.NAMES):
        with contextlib.suppress(selection.BackendError):
            choices[name] = calls.on(name)
    return choices


def _is_general(name: str) -> bool:
    return name != "auto" and backends.get(name).platform is None


def _order(finding: Finding, names: Sequence[str]) -> Order:
    """Empty until all of the device's own kernels have been tried.

    Unless it decodes, stock is left out, so that no tuning file makes a job's memory quadratic.
    """
    tried = {row.backend for row in finding.backend_rows if row.problem != _NO_TIME}
    if any(name not in tried and not _is_general(name) for name in names):
        return ()
    times, present = finding.milliseconds(), finding.calls[0].choice
    if present.expected_backend in times:
        times[present.expected_backend] *= 1 - NOISE
    left_out = {"auto"} if present.problem.is_decoding else {"auto", "stock"}
    if (
        present.problem.target.surroundings
    ):  # they would beat each emulator, and none would then run
        left_out |= {"blockwise", "stock"}
    return tuple(sorted((name for name in times if name not in left_out), key=times.__getitem__))


def _measure(row: BackendRow, choice: Choice, trial: Trial) -> None:
    with _noting_failure(row):
        _add_counts(row, choice, trial.calls)
        row.milliseconds = 1000 * trial.backend_seconds(choice.route)


def _add_counts(row: BackendRow, choice: Choice, calls: Calls) -> None:
    counts = [reached.count(choice.route, mask) for mask in calls.masks]
    row.reaches = [" + ".join(one.launches) or choice.expected_backend for one in counts]
    if all(one.logits_over_need for one in counts):
        row.logits_over_need = statistics.mean(max(one.logits_over_need.values()) for one in counts)


def _program_seconds(trials: list[Trial], others: Tilings, program: str, tiling: Tiling) -> float:
    tuned = Tuned(others._replace(**{program: tiling}))
    times = [one.program_seconds(one.calls.on("triton", tuned).route, program) for one in trials]
    return statistics.fmean(times, weights=[len(one.calls.paths) for one in trials])


@contextlib.contextmanager
def _noting_failure(row: Row) -> Iterator[None]:
    """Compilers and drivers raise errors of many kinds, and each should cost only its own row."""
    try:
        yield
    except Exception as error:
        text = str(error).strip() or type(error).__name__
        if "shared memory" in text.lower():
            row.problem = _TOO_LARGE
        else:
            row.problem = "out of memory" if "RESOURCE_EXHAUSTED" in text else text.splitlines()[0]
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
    return list(dict.fromkeys([built_in, earlier, *filter(_is_sensible, _neighbours(earlier))]))


def _neighbours(tiling: Tiling) -> Iterator[Tiling]:
    """The likeliest first: a tile's shape matters more than its warps or stages."""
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
    return (
        all(getattr(tiling, name) in values for name, values in TILING_VALUES.items())
        and _WARP_GROUP <= tiling.warps <= _MOST_WARPS
        and tiling.warps <= max(tiling.own // _ROWS_A_WARP, _WARP_GROUP)
        and tiling.own * tiling.step <= tiling.warps * _MOST_LOGITS_A_WARP
        and tiling.stages <= _MOST_STAGES
    )
