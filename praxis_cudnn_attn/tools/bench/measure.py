"""Compiles each peer, checks its results, and only then times it."""

import concurrent.futures
import contextlib
import dataclasses
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.checks import reference
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.simulation import chips
from praxis_cudnn_attn.tools import hlo, reached, timing, work
from praxis_cudnn_attn.tools.bench import flex, jobs, peers
from praxis_cudnn_attn.tools.bench.workloads import Workload, short


@dataclasses.dataclass
class Row:
    """One peer on one workload. Memory is for each device, in bytes."""

    workload: str
    peer: str
    tokens: int
    problem: str | None = None  # why figures are missing
    backend: str | None = None
    launches: dict[str, int] = dataclasses.field(default_factory=dict)  # in a pass, on its data
    cudnn_call: str | None = None  # which of cuDNN's calls those are
    uncounted: str | None = None  # why the counts are missing
    logits_over_need: dict[str, float] = dataclasses.field(default_factory=dict)  # counted
    temporary_bytes: int | None = None  # with the workspace
    total_bytes: int | None = None
    workspace_bytes: int | None = None  # cuDNN's
    kernels: dict[str, int] = dataclasses.field(default_factory=dict)
    collectives: dict[str, int] = dataclasses.field(default_factory=dict)
    # Of one layer of a step that is only compiled, in both passes. The kernels' bytes are left out.
    layer_launches: int | None = None
    layer_bytes: int | None = None
    layer_waits: int | None = None  # of the host, for the GPU
    spilled_bytes: int | None = None  # this and the next: the most of any Triton program
    shared_bytes: int | None = None
    compile_seconds: float | None = None
    error: float | None = None  # the worst array's relative distance from the reference
    seconds: float | None = None


class _Started(NamedTuple):
    """A peer that has run once."""

    results: Any
    launch: Callable[[], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready


@dataclasses.dataclass
class _Entry:
    row: Row
    job: jobs.Job | None = None
    choices: tuple[selection.Choice, ...] = ()
    lowered: jax.stages.Lowered | None = None
    compiled: jax.stages.Compiled | None = None
    started: _Started | None = None  # PyTorch compiles by running


@dataclasses.dataclass
class Bench:
    devices: Sequence[Any]
    runs: bool  # False for devices that only compile
    say: Callable[[str], None]
    # Called when a workload is compiled. It returns once nothing else is using the device.
    wait_for_device: Callable[[], None] = lambda: None

    def measure(self, workload: Workload, names: Sequence[str]) -> Iterator[Row]:
        """Each peer's row, as soon as it is complete."""
        in_jax = [name for name in names if name != flex.NAME]
        if workload.devices > len(self.devices):
            problem = f"needs {workload.devices} devices; --target=h100 compiles for them"
            return (Row(workload.name, name, workload.tokens, problem) for name in names)
        if workload.scope == "longest":
            return (self._longest(workload, name) for name in in_jax)
        if not self.runs:
            return (self._compiled(workload, name) for name in in_jax)
        return self._timed(workload, in_jax, with_flex=flex.NAME in names)

    def _timed(self, workload: Workload, names: Sequence[str], with_flex: bool) -> Iterator[Row]:
        plain, *entries = (self._lower(workload, name) for name in (peers.REFERENCE, *names))
        self.say(f"{workload.name}: compiling")
        # XLA picks the kernels for stock's products by timing them, so that waits for the device.
        stock = [entry for entry in entries if entry.row.peer == "stock"]
        others = [entry for entry in entries if entry.row.peer != "stock"]
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(_compile, (plain, *others)))
        for entry in others:
            _add_counts(entry, workload)
        if with_flex:
            entries.append(self._compiled_flex(workload, plain.job))

        self.wait_for_device()
        for entry in stock:
            _compile(entry)
            _add_counts(entry, workload)
        wanted = self._reference_results(plain)
        for entry in entries:
            if wanted is None:
                entry.row.problem = f"not run: the reference failed ({plain.row.problem})"
            elif entry.row.problem is None:
                self.say(f"{workload.name}: running {entry.row.peer}")
                with _noting_failure(entry.row):
                    _check_and_time(entry.row, workload, self._started(entry), wanted)
            yield entry.row

    def _compiled_flex(self, workload: Workload, job: jobs.Job | None) -> _Entry:
        self.say(f"{workload.name}: compiling {flex.NAME}")
        entry = _Entry(Row(workload.name, flex.NAME, workload.tokens))
        if job is not None:
            with _noting_failure(entry.row):
                _, (_, rows, ids) = job.create()
                entry.started = _Started(*flex.prepare(workload, rows, ids[0]))
        return entry

    def _reference_results(self, plain: _Entry) -> Any:
        """None if it fails."""
        if plain.row.problem is None:
            with _noting_failure(plain.row):
                return self._started(plain).results
        return None

    def _lower(self, workload: Workload, peer: str) -> _Entry:
        self.say(f"{workload.name}: tracing {peer} at {short(workload.tokens)} tokens")
        entry = _Entry(Row(workload.name, peer, workload.tokens))
        with _noting_failure(entry.row):
            entry.job = jobs.build(workload, peer, self.devices)
            with selection.recording() as choices:
                entry.lowered = entry.job.lower()
            expected = {choice.expected_backend for choice in choices.values()}
            entry.row.backend = ", ".join(sorted(expected)) or None
            entry.choices = tuple(choices.values())
        return entry

    def _compiled(self, workload: Workload, peer: str) -> Row:
        start = time.perf_counter()
        entry = self._lower(workload, peer)
        counts_a_layer = workload.scope == "step" and current_target().name in chips.GPUS
        with tempfile.TemporaryDirectory() as dump:
            _compile(entry, {"xla_dump_to": dump} if counts_a_layer else None)
            if entry.compiled:
                entry.row.compile_seconds = time.perf_counter() - start
            _add_counts(entry, workload)
            if counts_a_layer:
                _add_a_layer_s_counts(entry, workload, Path(dump))
        return entry.row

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

    def _started(self, entry: _Entry) -> _Started:
        if entry.started:
            return entry.started
        job, compiled = entry.job, entry.compiled
        assert job is not None and compiled is not None
        if (entry.row.total_bytes or 0) > self._limit():
            raise MemoryError  # a CPU would not raise: the process would be killed
        state, data = job.arguments()

        def launch() -> Any:
            nonlocal state
            state, results = compiled(state, data)
            return state, results

        return _Started(jax.block_until_ready(launch())[1], launch)


@contextlib.contextmanager
def _noting_failure(row: Row) -> Iterator[None]:
    """Whatever a peer raises costs only its own row."""
    try:
        yield
    except Exception as error:
        row.problem = _describe(error)


def _add_counts(entry: _Entry, workload: Workload) -> None:
    """Adds what the data reaches on the first device, and what Triton's programs need."""
    row = entry.row
    try:
        for choice in entry.choices:
            is_countable = workload.scope != "generate" and workload.pattern != "mixed"
            if choice.is_fused and not choice.problem.on_ring and is_countable:
                mask = _mask(workload, choice)
                row.launches, row.logits_over_need = reached.count(choice.route, mask)
        if entry.compiled:
            row.cudnn_call = peers.cudnn_call(row.peer, workload, row.launches)
        if entry.lowered and (programs := hlo.triton_programs(entry.lowered)):
            row.spilled_bytes = max(program.spilled_bytes for program in programs)
            row.shared_bytes = max(program.shared_bytes for program in programs)
    except Exception as error:  # the peer can still be timed
        row.uncounted = _describe(error)


def _add_a_layer_s_counts(entry: _Entry, workload: Workload, dump: Path) -> None:
    """On the branch that the workload's data takes, if that is known."""
    if entry.compiled is None or entry.row.uncounted:
        return
    row, branch = entry.row, 0
    for choice in entry.choices:
        # Several branches for an array have the same name, and the first takes no padding.
        has_gaps = choice.problem.mask.dense is not None and workload.pattern == "padded"
        if has_gaps or (choice.is_fused and not row.launches):
            return
        names = [str(one) for one in choice.route.branches]
        branch = names.index(next(iter(row.launches), names[0]))
    gpu = chips.GPUS[current_target().name]
    layer = work.of_one_layer(entry.compiled.as_text() or "", gpu, workload.layers, branch)
    row.layer_launches, row.layer_bytes = round(layer.launches), round(layer.bytes)
    row.layer_waits = hlo.host_waits(dump)


def _mask(workload: Workload, choice: selection.Choice) -> Mask:
    problem = choice.problem
    if workload.scope == "decode":
        return workload.cache_mask(jnp.asarray(workload.cache_lengths()))
    ids = (workload.segment_ids(n)[: problem.batch] for n in (workload.q_len, workload.tokens))
    mask = workload.mask(*map(jnp.asarray, ids))
    if problem.mask.dense is not None:  # as a layer that is handed Praxis's array
        return Mask(dense=mask.to_dense(problem.q_len, problem.kv_len))
    return mask


def _compile(entry: _Entry, options: dict[str, Any] | None = None) -> None:
    if entry.lowered is None:
        return
    row = entry.row
    with _noting_failure(row):
        options = reference.UNTUNED if row.peer == peers.REFERENCE else options
        entry.compiled = compiled = entry.lowered.compile(options)
        row.temporary_bytes, row.total_bytes, row.workspace_bytes = hlo.memory(compiled)
        row.kernels, row.collectives = hlo.kernels(compiled), hlo.collectives(compiled)


def _check_and_time(row: Row, workload: Workload, peer: _Started, wanted: Any) -> None:
    if peers.computes_the_workload(row.peer, workload):
        row.error = float(reference.error(jax.tree.leaves(peer.results), jax.tree.leaves(wanted)))
        if not row.error <= _tolerance(workload):
            row.problem = "wrong result"
            return
    row.seconds = timing.median_seconds(peer.launch, peer.wait)


def _tolerance(workload: Workload) -> float:
    if workload.dtype == jnp.float32:  # so that a peer cannot gain time by rounding to 16 bits
        return reference.IN_FLOAT32
    # The layers of a model each add a rounding error of their own.
    return reference.TOLERANCE * (workload.layers**0.5 if workload.scope == "step" else 1)


def _describe(error: BaseException) -> str:
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return "out of memory"
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
