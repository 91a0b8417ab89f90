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
from praxis_cudnn_attn.tools.bench.workloads import Workload, short_length


@dataclasses.dataclass
class Row:
    """The figures of one peer on one workload. Memory is for each device, in bytes."""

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
    """A peer that has run once, with that run's results and the two functions that time it."""

    results: Any
    launch: Callable[[], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready


@dataclasses.dataclass
class _Entry:
    """A peer on its way through tracing, compiling and running. Each of those fills in more."""

    row: Row
    job: jobs.Job | None = None
    choices: tuple[selection.Choice, ...] = ()
    lowered: jax.stages.Lowered | None = None
    compiled: jax.stages.Compiled | None = None
    started: _Started | None = None  # PyTorch compiles by running


@dataclasses.dataclass
class Bench:
    """Measures peers on a set of devices.

    Attributes:
      devices: The devices. Each workload takes as many as it needs.
      runs: False for devices that only compile.
      say: Reports progress.
      wait_for_device: Is called before a workload first uses the device, and returns once nothing
        else is using it.
    """

    devices: Sequence[Any]
    runs: bool
    say: Callable[[str], None]
    wait_for_device: Callable[[], None] = lambda: None

    def measure(self, workload: Workload, peer_names: Sequence[str]) -> Iterator[Row]:
        """Yields each peer's row, as soon as it is complete."""
        jax_peers = [peer for peer in peer_names if peer != flex.NAME]
        if workload.devices > len(self.devices):
            problem = f"needs {workload.devices} devices; --target=h100 compiles for them"
            return (Row(workload.name, peer, workload.tokens, problem) for peer in peer_names)
        if workload.scope == "longest":
            return (self._find_longest(workload, peer) for peer in jax_peers)
        if not self.runs:
            return (self._compile_only(workload, peer) for peer in jax_peers)
        return self._time_peers(workload, jax_peers, with_flex=flex.NAME in peer_names)

    def _time_peers(
        self, workload: Workload, jax_peers: Sequence[str], with_flex: bool
    ) -> Iterator[Row]:
        """Compiles all the peers, and then checks and times one at a time."""
        reference_entry = self._lower(workload, peers.REFERENCE)
        entries = [self._lower(workload, peer) for peer in jax_peers]

        self.say(f"{workload.name}: compiling")
        # XLA picks the kernels for stock's products by timing them, so that waits for the device.
        stock = [entry for entry in entries if entry.row.peer == "stock"]
        others = [entry for entry in entries if entry.row.peer != "stock"]
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(_compile, (reference_entry, *others)))
        for entry in others:
            _add_counts(entry, workload)
        if with_flex:
            entries.append(self._compile_flex(workload, reference_entry.job))

        self.wait_for_device()
        for entry in stock:
            _compile(entry)
            _add_counts(entry, workload)

        expected = self._reference_results(reference_entry)
        for entry in entries:
            if expected is None:
                entry.row.problem = f"not run: the reference failed ({reference_entry.row.problem})"
            elif entry.row.problem is None:
                self.say(f"{workload.name}: running {entry.row.peer}")
                with _noting_failure(entry.row):
                    _check_and_time(entry.row, workload, self._start(entry), expected)
            yield entry.row

    def _compile_flex(self, workload: Workload, reference_job: jobs.Job | None) -> _Entry:
        """Compiles FlexAttention, by running it once on the reference's data."""
        self.say(f"{workload.name}: compiling {flex.NAME}")
        entry = _Entry(Row(workload.name, flex.NAME, workload.tokens))
        if reference_job is not None:
            with _noting_failure(entry.row):
                _, (_, rows, ids) = reference_job.create()
                entry.started = _Started(*flex.prepare(workload, rows, ids[0]))
        return entry

    def _reference_results(self, entry: _Entry) -> Any:
        """Runs the reference, and returns its results, or None if it fails."""
        if entry.row.problem is None:
            with _noting_failure(entry.row):
                return self._start(entry).results
        return None

    def _lower(self, workload: Workload, peer: str) -> _Entry:
        """Traces a peer, and records the backends that its attention chose."""
        self.say(f"{workload.name}: tracing {peer} at {short_length(workload.tokens)} tokens")
        entry = _Entry(Row(workload.name, peer, workload.tokens))
        with _noting_failure(entry.row):
            entry.job = jobs.build(workload, peer, self.devices)
            with selection.recording() as choices:
                entry.lowered = entry.job.lower()
            expected = {choice.expected_backend for choice in choices.values()}
            entry.row.backend = ", ".join(sorted(expected)) or None
            entry.choices = tuple(choices.values())
        return entry

    def _compile_only(self, workload: Workload, peer: str) -> Row:
        """Returns a peer's row, with the figures that need no run."""
        start = time.perf_counter()
        entry = self._lower(workload, peer)
        counts_a_layer = workload.scope == "step" and current_target().name in chips.GPUS
        with tempfile.TemporaryDirectory() as dump:
            _compile(entry, {"xla_dump_to": dump} if counts_a_layer else None)
            if entry.compiled:
                entry.row.compile_seconds = time.perf_counter() - start
            _add_counts(entry, workload)
            if counts_a_layer:
                _add_layer_counts(entry, workload, Path(dump))
        return entry.row

    def _find_longest(self, workload: Workload, peer: str) -> Row:
        """Returns the row of the longest length that fits in memory, by doubling or halving."""

        def attempt(tokens: int) -> tuple[Row, bool]:
            row = self._compile_only(dataclasses.replace(workload, tokens=tokens), peer)
            fits = row.total_bytes is not None and row.total_bytes <= self._memory_limit()
            return row, fits

        # Where the search starts decides only how long it takes.
        first_length = workload.tokens if peer in peers.OURS else 2**13 * workload.devices
        row, fits = attempt(first_length)
        if fits:
            while fits:
                longest = row
                row, fits = attempt(2 * row.tokens)
            return longest

        while not fits and row.tokens > 1024:
            row, fits = attempt(row.tokens // 2)
        return row if fits else dataclasses.replace(row, problem=row.problem or "never fits")

    def _memory_limit(self) -> float:
        """Returns the bytes that JAX may use on one device. On a CPU, that is all the memory."""
        if not self.runs:
            return chips.memory_limit_gib(current_target().name) * hlo.GIB
        stats = self.devices[0].memory_stats() or {}
        limit: int | None = stats.get("bytes_limit")
        if limit:
            return limit
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def _start(self, entry: _Entry) -> _Started:
        """Runs a compiled peer for the first time, unless it has already run."""
        if entry.started:
            return entry.started
        compiled = entry.compiled
        assert entry.job is not None and compiled is not None
        if (entry.row.total_bytes or 0) > self._memory_limit():
            raise MemoryError  # a CPU would not raise: the process would be killed
        state, data = entry.job.arguments()

        def launch() -> Any:
            nonlocal state  # it is donated, so each call needs the last one's
            state, results = compiled(state, data)
            return state, results

        _, results = jax.block_until_ready(launch())
        return _Started(results, launch)


@contextlib.contextmanager
def _noting_failure(row: Row) -> Iterator[None]:
    """Records any exception as the row's problem, so that the other peers are still measured."""
    try:
        yield
    except Exception as error:
        row.problem = _describe(error)


def _add_counts(entry: _Entry, workload: Workload) -> None:
    """Adds the kernels that the first device's data reaches, and what Triton's programs need."""
    row = entry.row
    try:
        is_countable = workload.scope != "generate" and workload.pattern != "mixed"
        for choice in entry.choices:
            if choice.is_fused and not choice.problem.on_ring and is_countable:
                mask = _first_device_mask(workload, choice)
                row.launches, row.logits_over_need = reached.count(choice.route, mask)
        if entry.compiled:
            row.cudnn_call = peers.cudnn_call(row.peer, workload, row.launches)
        programs = hlo.triton_programs(entry.lowered) if entry.lowered else []
        if programs:
            row.spilled_bytes = max(program.spilled_bytes for program in programs)
            row.shared_bytes = max(program.shared_bytes for program in programs)
    except Exception as error:  # the peer can still be timed
        row.uncounted = _describe(error)


def _add_layer_counts(entry: _Entry, workload: Workload, dump: Path) -> None:
    """Adds the launches, bytes and host waits of one layer of a training step.

    They are counted on the branch that the workload's data takes, so none is added if that is
    not known. `dump` is the folder in which XLA dumped the program.
    """
    row = entry.row
    if entry.compiled is None or row.uncounted:
        return

    branch_index = 0
    for choice in entry.choices:
        # Several branches for an array have the same name, and the first takes no padding.
        has_gaps = choice.problem.mask.dense is not None and workload.pattern == "padded"
        if has_gaps or (choice.is_fused and not row.launches):
            return
        names = [str(branch) for branch in choice.route.branches]
        first_launch = next(iter(row.launches), names[0])
        branch_index = names.index(first_launch)

    gpu = chips.GPUS[current_target().name]
    text = entry.compiled.as_text() or ""
    layer = work.count_one_layer(text, gpu, layers=workload.layers, branch=branch_index)
    row.layer_launches = round(layer.launches)
    row.layer_bytes = round(layer.bytes)
    row.layer_waits = hlo.host_waits(dump)


def _first_device_mask(workload: Workload, choice: selection.Choice) -> Mask:
    """Returns the workload's mask for the first device's rows, in the form that the call gets."""
    problem = choice.problem
    if workload.scope == "decode":
        return workload.cache_mask(jnp.asarray(workload.cache_lengths()))
    q_ids = workload.segment_ids(workload.q_len)[: problem.batch]
    kv_ids = workload.segment_ids(workload.tokens)[: problem.batch]
    mask = workload.mask(jnp.asarray(q_ids), jnp.asarray(kv_ids))
    if problem.mask.dense is not None:  # as a layer that is handed Praxis's array
        return Mask(dense=mask.to_dense(problem.q_len, problem.kv_len))
    return mask


def _compile(entry: _Entry, options: dict[str, Any] | None = None) -> None:
    """Compiles a peer that was traced, and adds its memory, kernels and collectives to its row."""
    if entry.lowered is None:
        return
    row = entry.row
    if row.peer == peers.REFERENCE:
        options = reference.UNTUNED
    with _noting_failure(row):
        entry.compiled = entry.lowered.compile(options)
        row.temporary_bytes, row.total_bytes, row.workspace_bytes = hlo.memory(entry.compiled)
        row.kernels = hlo.kernels(entry.compiled)
        row.collectives = hlo.collectives(entry.compiled)


def _check_and_time(row: Row, workload: Workload, peer: _Started, expected: Any) -> None:
    """Adds a peer's error to its row, and then its time, unless the result is wrong."""
    if peers.computes_the_workload(row.peer, workload):
        error = reference.error(jax.tree.leaves(peer.results), jax.tree.leaves(expected))
        row.error = float(error)
        if not row.error <= _tolerance(workload):  # so that NaN fails too
            row.problem = "wrong result"
            return
    row.seconds = timing.median_seconds(peer.launch, peer.wait)


def _tolerance(workload: Workload) -> float:
    if workload.dtype == jnp.float32:  # so that a peer cannot gain time by rounding to 16 bits
        return reference.IN_FLOAT32
    if workload.scope == "step":  # the layers of a model each add a rounding error of their own
        return reference.TOLERANCE * workload.layers**0.5
    return reference.TOLERANCE


def _describe(error: BaseException) -> str:
    """Describes an error in one line."""
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return "out of memory"
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
