"""Compiles each peer, checks its results, and only then times it."""

import concurrent.futures
import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.simulation import chips
from praxis_cudnn_attn.tools import hlo, reached, timing, triton_programs
from praxis_cudnn_attn.tools.bench import flex, jobs, peers
from praxis_cudnn_attn.tools.bench.workloads import Workload, short

# What a peer raises when it cannot take a workload, or runs out of memory.
_FAILURES = (RuntimeError, ValueError, TypeError, ImportError, OSError, ExceptionGroup, MemoryError)


@dataclasses.dataclass
class Row:
    """One peer on one workload. Memory is for each device, in bytes."""

    workload: str
    peer: str
    tokens: int
    problem: str | None = None  # why figures are missing
    backend: str | None = None
    launches: dict[str, int] = dataclasses.field(default_factory=dict)  # in a pass, on its data
    logits_over_need: dict[str, float] = dataclasses.field(default_factory=dict)  # counted
    temporary_bytes: int | None = None  # with the workspace
    total_bytes: int | None = None
    workspace_bytes: int | None = None  # cuDNN's, where no GPU is here to count it
    kernels: dict[str, int] = dataclasses.field(default_factory=dict)
    collectives: dict[str, int] = dataclasses.field(default_factory=dict)
    spilled_bytes: int | None = None  # this and the next: the most of any Triton program
    shared_bytes: int | None = None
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
        in_jax = [name for name in names if name != flex.NAME]
        if not self.runs:
            return [self._compiled(workload, name) for name in in_jax]
        reference, *entries = (self._lower(workload, name) for name in (peers.REFERENCE, *in_jax))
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
        rows = [_with_counts(entry, workload) for entry in entries]
        if flex.NAME in names and reference.job and wanted is not None:
            rows.append(self._flex(workload, reference.job, wanted))
        return rows

    def _flex(self, workload: Workload, job: jobs.Job, wanted: Any) -> Row:
        self.say(f"{workload.name}: running {flex.NAME}")
        row = Row(workload.name, flex.NAME, workload.tokens)
        try:
            _, (_, rows, ids) = job.create()
            got, launch, wait = flex.prepare(workload, rows, ids[0])
            if _is_right(row, workload, got, wanted):
                row.seconds = timing.median_seconds(launch, wait)
        except _FAILURES as error:
            row.problem = _describe(error)
        return row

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
        return _with_counts(entry, workload)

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
        if entry.job is None or (compiled := entry.compiled) is None:
            return None
        if (row.total_bytes or 0) > self._limit():
            row.problem = "out of memory"  # a CPU would not raise: the process would be killed
            return None
        self.say(f"{workload.name}: running {row.peer}")
        try:
            state, data = entry.job.arguments()
            state, got = compiled(state, data)
            got = jax.device_get(got)
            if wanted is None:
                return got

            def launch() -> Any:
                nonlocal state
                state, results = compiled(state, data)
                return state, results

            if _is_right(row, workload, got, wanted):
                row.seconds = timing.median_seconds(launch)
        except _FAILURES as error:
            row.problem = _describe(error)
            return None
        return got


def _with_counts(entry: _Entry, workload: Workload) -> Row:
    """Adds what the data reaches on the first device, and what Triton's programs need."""
    row = entry.row
    for choice in entry.choices:
        problem = choice.problem
        ids = (workload.segment_ids(n)[: problem.batch] for n in (workload.q_len, workload.tokens))
        mask = workload.mask(*map(jnp.asarray, ids))
        if problem.mask.dense is not None:  # as a layer that is handed Praxis's array
            mask = Mask(dense=mask.to_dense(problem.q_len, problem.kv_len))
        if choice.is_fused and not problem.on_ring:
            row.launches, row.logits_over_need = reached.count(choice, mask)
    if entry.lowered and (programs := triton_programs.programs(entry.lowered)):
        row.spilled_bytes = max(program.spilled_bytes for program in programs)
        row.shared_bytes = max(program.shared_bytes for program in programs)
    return row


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


def _is_right(row: Row, workload: Workload, got: Any, wanted: Any) -> bool:
    if peers.computes_the_workload(row.peer, workload):
        row.error = float(np.max(list(_errors(got, wanted))))
        if not row.error <= _tolerance(workload):
            row.problem = "wrong result"
    return row.problem is None


def _errors(got: Any, wanted: Any) -> Iterator[float]:
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        array, reference = (np.asarray(one, np.float32) for one in pair)
        yield float(np.linalg.norm(array - reference) / np.linalg.norm(reference))


def _tolerance(workload: Workload) -> float:
    """Above the rounding, which a deep model compounds; far below the 0.5 of a dropped mask."""
    if workload.dtype == jnp.float32:
        return 5e-3  # a GPU multiplies float32 to three digits
    return 0.15 if workload.scope == "step" else 0.05


def _describe(error: BaseException) -> str:
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return "out of memory"
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
