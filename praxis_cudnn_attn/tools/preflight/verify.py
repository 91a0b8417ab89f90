"""Checks that the fused model is the same model as the stock one, on the job's own batches."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.comparison import measure, sharpening
from praxis_cudnn_attn.comparison.agreement import LOSS, Comparison
from praxis_cudnn_attn.comparison.measure import Outcome, Say
from praxis_cudnn_attn.comparison.variants import fused_layers
from praxis_cudnn_attn.tools.preflight import batches, census, job, repeats
from praxis_cudnn_attn.tools.preflight.census import Layers
from praxis_cudnn_attn.tools.preflight.gradients import Model, find_checkpoint, restore_checkpoint
from praxis_cudnn_attn.tools.preflight.repeats import Repeat

_SHARPENED = (
    "New weights attend almost evenly, which would hide a wrong cap or scale. So those of one "
    "layer of each kind were scaled, until its logits had a trained model's size."
)


@dataclasses.dataclass(frozen=True)
class Verification:
    """The report of `verify`."""

    experiment: str
    target: str
    dtype: str
    weights: str  # the checkpoint's path, or "new"
    batches: int
    batch_size: int
    seq_len: int
    passed: bool
    worst: str  # the variable whose gradient is furthest past, or nearest to, its limit
    losses: dict[str, float | None]  # of each model, or None where it is not finite
    loss: Comparison
    gradients: tuple[Comparison, ...]  # the worst first
    repeats: tuple[Repeat, ...]
    layers: tuple[Layers, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def verify(
    experiment: Any,
    *,
    backend: str | None = None,
    checkpoint_path: str | None = None,
    batch_count: int = 2,
    batch_size: int | None = None,
    say: Say = lambda _: None,
) -> Verification:
    """Compares the loss and gradients of the fused and the stock model with float32's.

    Args:
      experiment: A Pax experiment.
      backend: A backend to force on every fused layer.
      checkpoint_path: Where to find the weights. If it is None, new ones are made.
      batch_count: How many of the first training batches to compare on.
      batch_size: Overrides the rows in each batch.
      say: Reports progress.
    """
    checkpoint = None if checkpoint_path is None else find_checkpoint(checkpoint_path)
    pax_job = job.read(experiment)
    mesh = _local_mesh(pax_job)
    with mesh or contextlib.nullcontext():
        with census.recording() as seen:
            tasks = job.task_variants(pax_job, backend)
            if tasks.fused == tasks.stock and not fused_layers(tasks.fused):
                raise ValueError(
                    f"{pax_job.name} has no attention that is or can be fused, so there is nothing "
                    "to compare. `explain` lists its layers."
                )
            say("Reading the batches")
            data = batches.read_first(pax_job, batch_count, batch_size)
            say("Tracing the models")
            comparisons = _trace_models(pax_job, tasks, data[0])
        say("Restoring the weights" if checkpoint else "Making new weights")
        weight_sets = _weight_sets(comparisons[0], checkpoint, mesh, data[0])
        outcomes = _compare_all(comparisons, weight_sets, data, say)
    losses = outcomes[0].losses
    results = measure.worst_of([outcome.results for outcome in outcomes])
    attempts = max(outcome.attempts for outcome in outcomes)

    say("Repeating a long backward pass")
    repeated = tuple(repeats.run_repeatedly(seen.choices.values()))

    gradients = [result for result in results.values() if result.name != LOSS]
    gradients.sort(key=lambda result: -result.excess)
    layers = seen.layers()
    passed = measure.all_within_limits(results) and all(repeat.passed for repeat in repeated)
    dtype = comparisons[0].dtype
    notes = [*tasks.notes, *_notes(pax_job, mesh, dtype, precisions=len(comparisons))]
    if not checkpoint:
        notes.append(_SHARPENED)
    if attempts > 1:
        notes.append(f"Each row is its best of {attempts} attempts, with the weights nudged.")
    rows, tokens = batches.extent(data[0])
    return Verification(
        experiment=pax_job.name,
        target=str(current_target()),
        dtype=str(dtype),
        weights=str(checkpoint) if checkpoint else "new",
        batches=len(data),
        batch_size=rows,
        seq_len=tokens,
        passed=passed,
        worst=gradients[0].name,
        losses=losses,
        loss=results[LOSS],
        gradients=tuple(gradients),
        repeats=repeated,
        layers=layers,
        notes=tuple(notes),
        warnings=(
            *map(str, seen.not_linear),
            *seen.warnings,
            *batches.blind_spots(data),
            *_warnings(layers, losses, passed),
        ),
    )


def _trace_models(pax_job: job.Job, tasks: job.Variants, batch: Any) -> list[measure.Models[Model]]:
    """Builds the float32, stock and fused models for each precision, and traces the fused ones."""

    def build(task: Any, precision: str | None, is_reference: bool) -> Model:
        return Model(task, batch, precision=precision, is_reference=is_reference)

    comparisons = measure.Models.create(
        tasks.fused, tasks.stock, pax_job.task.model.fprop_dtype, build
    )
    for models in comparisons:
        models.fused.trace()
    return comparisons


def _compare_all(
    comparisons: Sequence[measure.Models[Model]],
    weight_sets: Sequence[Any],
    data: Sequence[Any],
    say: Say,
) -> list[Outcome]:
    """Compares the models at each precision, with each set of weights."""
    functions = [models.map(lambda model: model.loss_and_gradients) for models in comparisons]
    return [
        measure.compare(three_functions, weights, data, say)
        for weights in weight_sets
        for three_functions in functions
    ]


def _weight_sets(
    models: measure.Models[Model], checkpoint: Any, mesh: Any, batch: Any
) -> list[Any]:
    """Returns the checkpoint's variables, or else a set of new ones for each size of logits."""
    stock, float32 = models.stock, models.float32
    if checkpoint:
        return [stock.unpadded(restore_checkpoint(checkpoint, stock.metadata, mesh))]
    run = functools.partial(float32.loss_and_gradients, batch=batch)
    paths = models.fused.survey.first_of_each_kind()
    return sharpening.sharpen(stock.new_variables(), paths, float32.survey, run).sets


def _local_mesh(pax_job: job.Job) -> jax.sharding.Mesh | None:
    """Returns the job's mesh on this host, or None if it has none or there are too few devices."""
    devices = jax.local_devices()
    if not pax_job.mesh or pax_job.device_count > len(devices):
        return None
    return pax_job.arrange(devices[: pax_job.device_count])


def _notes(pax_job: job.Job, mesh: Any, dtype: Any, precisions: int) -> Iterator[str]:
    """Yields remarks on how the comparison was made."""
    if pax_job.mesh and not mesh:
        yield (
            f"The mesh has {pax_job.device_count} devices and this host has "
            f"{jax.local_device_count()}, so the model ran on one, and its sharding is not checked."
        )
    if precisions > 1:
        yield "The model ran at full precision, and then in TF32 with the limits of a 16-bit one."
    if dtype != pax_job.task.model.fprop_dtype:
        yield f"attention_dtype is 16-bit, so the limit comes from the stock model in {dtype}."


def _warnings(layers: Sequence[Layers], losses: dict[str, Any], passed: bool) -> Iterator[str]:
    """Yields reasons why the verdict may say less than it seems to."""
    if passed and all(group.backend == "stock" for group in layers):
        yield (
            "Every layer ran on stock attention here, so no fused kernel was compared. Run on the "
            "job's accelerator, or pass --emulate=h100 or --backend=blockwise."
        )
    if losses["float32"] is None or losses["stock"] is None:
        yield "The stock model's own loss is not finite. Check the weights and the data."
