"""Will this model get a fused kernel on that chip, will it fit, and what will it gain?"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from praxis_cudnn_attn.attention.backends.cudnn import workspace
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
    experiment: str
    target: str
    mesh: dict[str, int]  # empty under pmap, where all figures are one device's
    batch_size: int
    seq_len: int
    trains: bool  # if not, the layers and the memory are those of its evaluation
    converted: bool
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
    `show` gets the name of each field that has just been filled in, and the report so far.
    """
    if fuse:
        job.fuse_as_it_launches(experiment)
    config = job.read(experiment)
    with compile_target(target, config.device_count) as devices:
        with census.taking() as seen:
            tasks = job.variants_of(config, backend)
            specs = batches.specs(config, batch_size=batch_size, seq_len=seq_len)
            kind = "training" if config.trains else "evaluation"
            say(f"Tracing the {kind} step for {len(devices)} × {target}")
            with batches.explaining_missing_fields():
                fused_step = train_step.lower(config, tasks.fused, specs, devices)
        layers = seen.layers()
        if not layers:
            raise ValueError(f"{config.name} has no attention layer, so nothing can be fused.")
        reasons = tuple(_why_not_linear(seen, layers, fused_step))
        rows, tokens = batches.extent(specs)
        report = Explanation(
            experiment=config.name,
            target=target,
            mesh=config.mesh,
            batch_size=rows,
            seq_len=tokens,
            trains=config.trains,
            converted=fuse or tasks.converted,
            layers=layers,
            linear=not reasons,
            not_linear=reasons,
        )
        show("layers", report)

        say("Tracing the decoding, if there is any")
        decoded, notes = decoding.layers(config, tasks.fused, specs, devices)
        show("decoding", report := dataclasses.replace(report, decoding=decoded))

        capacity = chips.memory_limit_gib(target)
        if with_memory:
            say("Compiling the fused step")
            fused, fused_text = train_step.compiled(fused_step, capacity)
            say("Compiling the stock step")
            stock_step = train_step.lower(config, tasks.stock, specs, devices)
            stock, stock_text = train_step.compiled(stock_step, capacity)
            memory = StepMemory(capacity, stock, fused, tuple(_left_out(config)))
            show("memory", report := dataclasses.replace(report, memory=memory))
            if config.trains and target in chips.GPUS and stock_text and fused_text:
                problems = [one.problem for one in seen.choices.values() if one.is_fused]
                found = gain.of(
                    stock_text, fused_text, problems, chips.GPUS[target], document_length
                )
                show("gain", report := _with_gain(report, memory, found))
            else:
                notes.append("The gain is counted only for a GPU, if both training steps compile.")
        if with_memory and decoded:
            say("Compiling a step of decoding")
            sides = tasks.stock, tasks.fused
            steps = [decoding.lower_step(config, task, specs, devices) for task in sides]
            if why_not := [one for one in steps if isinstance(one, str)]:
                notes.append(why_not[0])
            else:
                stock, fused = (train_step.compiled(one, capacity)[0] for one in steps)
                memory = StepMemory(capacity, stock, fused, ("the prefill",))
                show(
                    "decoding_memory", report := dataclasses.replace(report, decoding_memory=memory)
                )
    if tasks.converted:
        failures = list(_misses_of_an_unfused_job(config, require, require_linear))
    else:
        failures = list(_misses(report, require, require_linear))
    failures += _does_not_fit(report.memory)
    tuned = dict.fromkeys(filter(None, (one.route.tuned.notice for one in seen.choices.values())))
    notes = [*tasks.notes, *_dropped_masks(layers), *tuned, *seen.warnings, *notes]
    return dataclasses.replace(report, notes=tuple(notes), failures=tuple(failures))


def _with_gain(report: Explanation, memory: StepMemory, found: Gain) -> Explanation:
    sizes, steps = (
        Room(report.batch_size, report.seq_len),
        {"stock": memory.stock, "fused": memory.fused},
    )
    room = {
        name: gain.room(one, memory.fused, memory.capacity_gib, sizes)
        for name, one in steps.items()
    }
    return dataclasses.replace(
        report,
        gain=found,
        best_case_speedup=found.best_case_speedup,
        room=room if report.linear else None,
    )


def _why_not_linear(seen: census.Census, layers: Sequence[Layers], step: Any) -> Iterator[str]:
    # A template that stays stock is reported below, and only if a layer is built from it.
    yield from (one.reason for one in seen.not_linear if not one.is_about_a_template)
    for kind in linearity.arrays_read(step):
        yield f"Some code reads the {kind.replace('_', ' ')}, so the step builds that T×S array."
    for group in layers:
        if group.backend == "stock" and not group.drops_the_mask:
            why = [one for one in group.declined if one.backend in ("fused", "blockwise")]
            reasons = "; also, ".join(f"{one.reason}; {one.remedy}" for one in why)
            yield f"{group.paths[0]} builds T×S logits, since {reasons or 'its backend is stock'}."
    on_cudnn = [one for one in seen.choices.values() if one.backend == "cudnn"]
    if any(workspace.is_quadratic(one.problem.target.capability) for one in on_cudnn):
        yield "Under XLA's determinism flags, cuDNN's workspace is T×S. Use backend='triton'."


def _left_out(config: job.Job) -> Iterator[str]:
    if not config.mesh:
        yield "pmap's sum of gradients over devices"
    if config.device_count > 1 or not config.mesh:
        yield "the collective library's buffers"
    yield "the runtime's own memory and fragmentation"
    yield "the job's other programs, such as those for initialization and decoding"


def _dropped_masks(layers: Sequence[Layers]) -> Iterator[str]:
    for group in layers:
        if group.drops_the_mask:
            obstacle = group.declined[0]
            yield f"{obstacle.reason}. To mend that, {obstacle.remedy}."


def _misses(
    report: Explanation, require: Sequence[str] | None, require_linear: bool
) -> Iterator[str]:
    """Each way in which the job falls short of `--require` and `--require-linear`."""
    for group in report.layers:
        if require and group.backend not in require:
            yield (
                f"{group.paths[0]} ({group.layer_class}) gets {group.backend}, "
                f"not {' or '.join(require)}."
            )
    if require_linear and not report.linear:
        yield "Memory is not linear in length."


def _misses_of_an_unfused_job(
    config: job.Job, require: Sequence[str] | None, require_linear: bool
) -> Iterator[str]:
    """The report shows such a job converted, but it would run on stock attention."""
    cause = f"{config.name} is not fused as it stands"
    remedy = "Fuse it, or pass --fuse to ask about the converted job."
    if require and "stock" not in require:
        yield f"{cause}, so every layer gets stock, not {' or '.join(require)}. {remedy}"
    if require_linear:
        yield f"{cause}, so its memory is not linear in length. {remedy}"


def _does_not_fit(memory: StepMemory | None) -> Iterator[str]:
    if memory and memory.fused.error:
        yield f"The fused step does not compile: {memory.fused.error}"
    elif memory and not memory.fused.fits:
        yield (
            f"The fused step needs {memory.fused.total_gib:.1f} GiB, and JAX's default limit is "
            f"{memory.capacity_gib:g}. Use a smaller batch, more devices, or a checkpoint policy "
            "that saves less. On a GPU, XLA_PYTHON_CLIENT_MEM_FRACTION raises the limit from 0.75."
        )
