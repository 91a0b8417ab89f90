"""Compiles each peer, checks its results, and only then times it."""

import concurrent.futures
import dataclasses
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.simulation import chips
from praxis_cudnn_attn.tools import hlo
from praxis_cudnn_attn.tools.bench import jobs, peers, reached
from praxis_cudnn_attn.tools.bench.workloads import Workload, short

_SECONDS_OF_TIMING, _FEWEST_SAMPLES, _SHORTEST_SAMPLE = 0.5, 5, 0.02
# What a peer raises when it cannot take a workload, or runs out of memory.
_FAILURES = (RuntimeError, ValueError, TypeError, ImportError, ExceptionGroup, MemoryError)


@dataclasses.dataclass
class Row:
    """One peer on one workload. Memory is for each device, in bytes."""

    workload: str
    peer: str
    tokens: int
    problem: str | None = None  # why figures are missing
    backend: str | None = None
    launches: dict[str, int] = dataclasses.field(default_factory=dict)  # in a pass, on its data
    temporary_bytes: int | None = None  # with the workspace
    total_bytes: int | None = None
    workspace_bytes: int | None = None  # cuDNN's, where no GPU is here to count it
    kernels: dict[str, int] = dataclasses.field(default_factory=dict)
    collectives: dict[str, int] = dataclasses.field(default_factory=dict)
    compile_seconds: float | None = None
    error: float | None = None  # the worst array's relative distance from the reference
    seconds: float | None = None


@dataclasses.dataclass
class _Entry:
    row: Row
    job: jobs.Job | None = None
    choices: tuple[selection.Choice, ...] = ()
    lowered: jax.stages.Lowered | None = None
    compiled: jax.stages.Compiled | None = None


@dataclasses.dataclass
class Bench:
    devices: Sequence[Any]
    runs: bool  # False for devices that only compile
    say: Callable[[str], None]

    def measure(self, workload: Workload, names: Sequence[str]) -> list[Row]:
        if workload.devices > len(self.devices):
            problem = f"needs {workload.devices} devices; --target=h100 compiles for them"
            return [Row(workload.name, name, workload.tokens, problem) for name in names]
        if workload.scope == "longest":
            return [self._longest(workload, name) for name in names]
        if not self.runs:
            return [self._compiled(workload, name) for name in names]
        reference, *entries = (self._lower(workload, name) for name in (peers.REFERENCE, *names))
        self.say(f"{workload.name}: compiling")
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            capability = itertools.repeat(current_target().capability)
            list(pool.map(_compile, (reference, *entries), capability))
        wanted = self._run(workload, reference, None)
        for entry in entries:
            if wanted is None:
                entry.row.problem = f"not run: the reference failed ({reference.row.problem})"
            else:
                self._run(workload, entry, wanted)
        return [_with_launches(entry, workload) for entry in entries]

    def _lower(self, workload: Workload, peer: str) -> _Entry:
        self.say(f"{workload.name}: tracing {peer} at {short(workload.tokens)} tokens")
        entry = _Entry(Row(workload.name, peer, workload.tokens))
        try:
            entry.job = jobs.build(workload, peer, self.devices)
            with selection.recording() as choices:
                entry.lowered = entry.job.lower()
            entry.row.backend = ", ".join(sorted({c.backend for c in choices.values()})) or None
            entry.choices = tuple(choices.values())
        except _FAILURES as error:
            entry.row.problem = _describe(error)
        return entry

    def _compiled(self, workload: Workload, peer: str) -> Row:
        start = time.perf_counter()
        entry = self._lower(workload, peer)
        _compile(entry, current_target().capability)
        if entry.compiled:
            entry.row.compile_seconds = time.perf_counter() - start
        return _with_launches(entry, workload)

    def _longest(self, workload: Workload, peer: str) -> Row:
        def attempt(tokens: int) -> tuple[Row, bool]:
            row = self._compiled(dataclasses.replace(workload, tokens=tokens), peer)
            return row, row.total_bytes is not None and row.total_bytes <= self._limit()

        # Where the search starts decides only how long it takes.
        row, fits = attempt(
            workload.tokens if peer in peers.OURS else 2**14 * workload.devices // 2
        )
        if fits:
            while (longer := attempt(2 * row.tokens))[1]:
                row = longer[0]
            return row
        while not fits and row.tokens > 1024:
            row, fits = attempt(row.tokens // 2)
        return row if fits else dataclasses.replace(row, problem=row.problem or "never fits")

    def _limit(self) -> float:
        """The bytes that JAX may use on one device."""
        if not self.runs:
            return chips.memory_limit_gib(current_target().name) * hlo.GIB
        limit: int | None = (self.devices[0].memory_stats() or {}).get("bytes_limit")
        return limit or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def _run(self, workload: Workload, entry: _Entry, wanted: Any) -> Any:
        """Returns the results. Given those that are `wanted`, it checks and times too."""
        row = entry.row
        if entry.job is None or entry.compiled is None:
            return None
        if (row.total_bytes or 0) > self._limit():
            row.problem = "out of memory"  # a CPU would not raise: the process would be killed
            return None
        self.say(f"{workload.name}: running {row.peer}")
        try:
            state, data = entry.job.arguments()
            state, got = entry.compiled(state, data)
            got = jax.device_get(got)
            if wanted is None:
                return got
            if peers.computes_the_workload(row.peer, workload):
                row.error = float(np.max(list(_errors(got, wanted))))
                if not row.error <= _tolerance(workload):
                    row.problem = "wrong result"
                    return got
            row.seconds = _median_seconds(entry.compiled, state, data)
        except _FAILURES as error:
            row.problem = _describe(error)
            return None
        return got


def _with_launches(entry: _Entry, workload: Workload) -> Row:
    for choice in entry.choices:
        entry.row.launches |= reached.launches(choice, workload)
    return entry.row


def _compile(entry: _Entry, capability: tuple[int, int]) -> None:
    if entry.lowered is None:
        return
    row = entry.row
    try:
        entry.compiled = compiled = entry.lowered.compile()
    except _FAILURES as error:
        row.problem = _describe(error)
        return
    row.temporary_bytes, row.total_bytes, row.workspace_bytes = hlo.memory(compiled, capability)
    row.kernels, row.collectives = hlo.kernels(compiled), hlo.collectives(compiled)


def _errors(got: Any, wanted: Any) -> Iterator[float]:
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        array, reference = (np.asarray(one, np.float32) for one in pair)
        yield float(np.linalg.norm(array - reference) / np.linalg.norm(reference))


def _tolerance(workload: Workload) -> float:
    """Above the rounding, which a deep model compounds; far below the 0.5 of a dropped mask."""
    if workload.dtype == jnp.float32:
        return 5e-3  # a GPU multiplies float32 to three digits
    return 0.15 if workload.scope == "step" else 0.05


def _median_seconds(compiled: jax.stages.Compiled, state: Any, data: Any) -> float:
    """Short calls are queued several at a time, as in training, so that dispatch is hidden."""

    def sample(calls: int) -> float:
        nonlocal state
        start = time.perf_counter()
        for _ in range(calls):
            state, results = compiled(state, data)
        jax.block_until_ready((state, results))
        return (time.perf_counter() - start) / calls

    once = sample(1)
    calls = max(int(_SHORTEST_SAMPLE / once), 1)
    count = max(int(_SECONDS_OF_TIMING / (once * calls)), _FEWEST_SAMPLES)
    return statistics.median(sample(calls) for _ in range(count))


def _describe(error: BaseException) -> str:
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return "out of memory"
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
