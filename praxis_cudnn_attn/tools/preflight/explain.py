"""Works out which kernels a model would get on a chip, whether it would fit, and what it gains."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from praxis_cudnn_attn.attention.backends.cudnn import workspace
from praxis_cudnn_attn.attention.types import Problem
from praxis_cudnn_attn.layers import linearity
from praxis_cudnn_attn.simulation import chips
from praxis_cudnn_attn.simulation.compile_only import compile_target
from praxis_cudnn_attn.tools.preflight import batches, census, decoding, gain, job, train_step
from praxis_cudnn_attn.tools.preflight.census import Layers
from praxis_cudnn_attn.tools.preflight.gain import Gain, Room
from praxis_cudnn_attn.tools.preflight.train_step import Memory


@dataclasses.dataclass(frozen=True)
class StepMemory:
    """One device's memory in a step of training or decoding. It is compiled, not run."""

    capacity_gib: float  # JAX's default limit
    stock: Memory
    fused: Memory
    leaves_out: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The report of `explain`. The fields that have defaults are filled in as they become known."""

    experiment: str
    target: str
    mesh: dict[str, int]  # empty under pmap, where all figures are one device's
    batch_size: int
    seq_len: int
    trains: bool  # if not, the layers and the memory are those of its evaluation
    converted: bool  # whether it shows a fused copy of the experiment, and not the one as written
    layers: tuple[Layers, ...]
    linear: bool  # whether that attention takes memory linear in length
    not_linear: tuple[str, ...]  # why not
    decoding: tuple[Layers, ...] = ()  # prefill and the steps after it, if the experiment decodes
    memory: StepMemory | None = None
    decoding_memory: StepMemory | None = None  # of one `extend_step`
    gain: Gain | None = None
    best_case_speedup: float | None = None  # as in `gain`
    room: dict[str, Room | None] | None = None  # for "stock" and "fused"
    notes: tuple[str, ...] = ()
    failures: tuple[str, ...] = ()


def explain(
    experiment: Any,
    target: str,
    *,
    fuse: bool = False,
    backend: str | None = None,
    require: Sequence[str] | None = None,
    require_linear: bool = False,
    batch_size: int | None = None,
    seq_len: int | None = None,
    document_length: int,
    with_memory: bool = True,
    say: Callable[[str], None] = lambda _: None,
    show: Callable[[str, Explanation], None] = lambda *_: None,
) -> Explanation:
    """Traces, and for its memory compiles, the experiment's training step for its own mesh.

    For an experiment that has no training data, it takes the step of evaluation.

    Args:
      experiment: A Pax experiment.
      target: The name of the chip, which need not be here.
      fuse: Whether to fuse the experiment first, as `train --fuse` does.
      backend: A backend to force on every fused layer.
      require: A layer that gets none of these backends is a failure.
      require_linear: Whether memory that is not linear in length is a failure.
      batch_size: Overrides the rows in the batch.
      seq_len: Overrides the tokens in a row.
      document_length: The tokens in each document of a packed row, for the gain.
      with_memory: Whether to compile. If not, the report has no memory and no gain.
      say: Reports progress.
      show: Gets the name of each field that has just been filled in, and the report so far.
    """
    if fuse:
        job.fuse_experiment(experiment)
    pax_job = job.read(experiment)
    with compile_target(target, pax_job.device_count) as devices:
        with census.recording() as seen:
            tasks = job.task_variants(pax_job, backend)
            specs = batches.specs(pax_job, batch_size=batch_size, seq_len=seq_len)
            step_kind = "training" if pax_job.trains else "evaluation"
            say(f"Tracing the {step_kind} step for {len(devices)} × {target}")
            with batches.explaining_missing_fields():
                fused_step = train_step.lower(pax_job, tasks.fused, specs, devices)
        layers = seen.layers()
        if not layers:
            raise ValueError(f"{pax_job.name} has no attention layer, so nothing can be fused.")
        not_linear = tuple(_why_not_linear(seen, layers, fused_step))
        rows, tokens = batches.extent(specs)
        report = Explanation(
            experiment=pax_job.name,
            target=target,
            mesh=pax_job.mesh,
            batch_size=rows,
            seq_len=tokens,
            trains=pax_job.trains,
            converted=fuse or tasks.converted,
            layers=layers,
            linear=not not_linear,
            not_linear=not_linear,
        )
        show("layers", report)

        say("Tracing the decoding, if there is any")
        decoding_layers, notes = decoding.describe_layers(pax_job, tasks.fused, specs, devices)
        report = dataclasses.replace(report, decoding=decoding_layers)
        show("decoding", report)

        capacity = chips.memory_limit_gib(target)
        if with_memory:
            say("Compiling the fused step")
            fused_memory, fused_text = train_step.compile_step(fused_step, capacity)
            say("Compiling the stock step")
            stock_step = train_step.lower(pax_job, tasks.stock, specs, devices)
            stock_memory, stock_text = train_step.compile_step(stock_step, capacity)
            memory = StepMemory(capacity, stock_memory, fused_memory, tuple(_not_counted(pax_job)))
            report = dataclasses.replace(report, memory=memory)
            show("memory", report)

            if pax_job.trains and target in chips.GPUS and stock_text and fused_text:
                problems = [choice.problem for choice in seen.choices.values() if choice.is_fused]
                gpu = chips.GPUS[target]
                best_case = gain.best_case(stock_text, fused_text, problems, gpu, document_length)
                report = _with_gain(report, memory, best_case, problems)
                show("gain", report)
            else:
                notes.append("The gain is counted only for a GPU, if both training steps compile.")

        if with_memory and decoding_layers:
            say("Compiling a step of decoding")
            memory_or_note = _decoding_memory(pax_job, tasks, specs, devices, capacity)
            if isinstance(memory_or_note, str):
                notes.append(memory_or_note)
            else:
                report = dataclasses.replace(report, decoding_memory=memory_or_note)
                show("decoding_memory", report)

    if tasks.converted:
        failures = list(_unmet_by_an_unfused_job(pax_job, require, require_linear))
    else:
        failures = list(_unmet_requirements(report, require, require_linear))
    failures += _memory_failures(report.memory)
    notes = [*tasks.notes, *_dropped_masks(layers), *_tuning_notices(seen), *seen.warnings, *notes]
    return dataclasses.replace(report, notes=tuple(notes), failures=tuple(failures))


def _decoding_memory(
    pax_job: job.Job, tasks: job.Variants, specs: Any, devices: Sequence[Any], capacity_gib: float
) -> StepMemory | str:
    """Returns the memory of a step of decoding, or a note that says why it is not known."""
    stock_step = decoding.lower_step(pax_job, tasks.stock, specs, devices)
    fused_step = decoding.lower_step(pax_job, tasks.fused, specs, devices)
    for step in (stock_step, fused_step):
        if isinstance(step, str):
            return step
    stock_memory, _ = train_step.compile_step(stock_step, capacity_gib)
    fused_memory, _ = train_step.compile_step(fused_step, capacity_gib)
    return StepMemory(capacity_gib, stock_memory, fused_memory, leaves_out=("the prefill",))


def _with_gain(
    report: Explanation, memory: StepMemory, best_case: Gain, problems: Sequence[Problem]
) -> Explanation:
    """Adds the gain to the report and, if memory is linear, the largest sizes that would fit."""
    current_sizes = Room(report.batch_size, report.seq_len)
    room = {
        "stock": gain.room_to_grow(memory.stock, memory.fused, memory.capacity_gib, current_sizes),
        "fused": gain.room_to_grow(memory.fused, memory.fused, memory.capacity_gib, current_sizes),
    }
    if not gain.holds_the_logits(memory.stock, memory.fused, problems):
        room["stock"] = None  # its figures do not show the part that grows with the length squared
    return dataclasses.replace(
        report,
        gain=best_case,
        best_case_speedup=best_case.best_case_speedup,
        room=room if report.linear else None,
    )


def _why_not_linear(seen: census.Census, layers: Sequence[Layers], step: Any) -> Iterator[str]:
    """Yields each reason why the lowered step's attention takes memory quadratic in length."""
    # A template that stays stock is reported below, and only if a layer is built from it.
    yield from (cause.reason for cause in seen.not_linear if not cause.is_about_a_template)

    for kind in linearity.arrays_read(step):
        yield f"Some code reads the {kind.replace('_', ' ')}, so the step builds that T×S array."

    for group in layers:
        if group.backend == "stock" and not group.drops_the_mask:
            reasons = [
                f"{obstacle.reason}; {obstacle.remedy}"
                for obstacle in group.declined
                if obstacle.backend in ("fused", "blockwise")
            ]
            why = "; also, ".join(reasons) if reasons else "its backend is stock"
            yield f"{group.paths[0]} builds T×S logits, since {why}."

    on_cudnn = [choice.problem for choice in seen.choices.values() if choice.backend == "cudnn"]
    if any(workspace.is_quadratic(problem.target.capability) for problem in on_cudnn):
        yield "Under XLA's determinism flags, cuDNN's workspace is T×S. Use backend='triton'."


def _not_counted(pax_job: job.Job) -> Iterator[str]:
    """Yields each use of memory that the compiled step's figures leave out."""
    if not pax_job.mesh:
        yield "pmap's sum of gradients over devices"
    if pax_job.device_count > 1 or not pax_job.mesh:
        yield "the collective library's buffers"
    yield "the runtime's own memory and fragmentation"
    yield "the job's other programs, such as those for initialization and decoding"


def _dropped_masks(layers: Sequence[Layers]) -> Iterator[str]:
    """Yields a note for each group of layers whose kernel is not given the mask."""
    for group in layers:
        if group.drops_the_mask:
            obstacle = group.declined[0]
            yield f"{obstacle.reason}. To mend that, {obstacle.remedy}."


def _tuning_notices(seen: census.Census) -> list[str]:
    """Returns what tuning files have changed, with each notice once."""
    notices = (choice.route.tuned.notice for choice in seen.choices.values())
    return list(dict.fromkeys(notice for notice in notices if notice))


def _unmet_requirements(
    report: Explanation, require: Sequence[str] | None, require_linear: bool
) -> Iterator[str]:
    """Yields each way in which the job falls short of `--require` and `--require-linear`."""
    for group in report.layers:
        if require and group.backend not in require:
            yield (
                f"{group.paths[0]} ({group.layer_class}) gets {group.backend}, "
                f"not {' or '.join(require)}."
            )
    if require_linear and not report.linear:
        yield "Memory is not linear in length."


def _unmet_by_an_unfused_job(
    pax_job: job.Job, require: Sequence[str] | None, require_linear: bool
) -> Iterator[str]:
    """Yields the requirements that a job fails because, as it stands, it runs on stock attention.

    The report shows such a job converted, so its layers cannot be used to judge it.
    """
    cause = f"{pax_job.name} is not fused as it stands"
    remedy = "Fuse it, or pass --fuse to ask about the converted job."
    if require and "stock" not in require:
        yield f"{cause}, so every layer gets stock, not {' or '.join(require)}. {remedy}"
    if require_linear:
        yield f"{cause}, so its memory is not linear in length. {remedy}"


def _memory_failures(memory: StepMemory | None) -> Iterator[str]:
    """Yields a failure if the fused step does not compile, or does not fit."""
    if memory and memory.fused.error:
        yield f"The fused step does not compile: {memory.fused.error}"
    elif memory and not memory.fused.fits:
        yield (
            f"The fused step needs {memory.fused.total_gib:.1f} GiB, and JAX's default limit is "
            f"{memory.capacity_gib:g}. Use a smaller batch, more devices, or a checkpoint policy "
            "that saves less. On a GPU, XLA_PYTHON_CLIENT_MEM_FRACTION raises the limit from 0.75."
        )
