"""Is the fused model the same model, on the job's own batches?"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.comparison import measure, sharpening
from praxis_cudnn_attn.comparison.agreement import LOSS, Comparison
from praxis_cudnn_attn.comparison.measure import Say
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
    experiment: str
    target: str
    dtype: str
    weights: str
    batches: int
    batch_size: int
    seq_len: int
    passed: bool
    worst: str  # the variable whose gradient is furthest past, or nearest to, its limit
    losses: dict[str, float | None]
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
    """Compares the loss and gradients of the fused and the stock model with float32's."""
    saved = None if checkpoint_path is None else find_checkpoint(checkpoint_path)
    config = job.read(experiment)
    mesh = _local_mesh(config)
    with mesh or contextlib.nullcontext():
        with census.taking() as seen:
            tasks = job.variants_of(config, backend)
            if tasks.fused == tasks.stock and not fused_layers(tasks.fused):
                raise ValueError(
                    f"{config.name} has no attention that is or can be fused, so there is nothing "
                    "to compare. `explain` lists its layers."
                )
            say("Reading the batches")
            data = batches.first(config, batch_count, batch_size)
            say("Tracing the models")

            def build(task: Any, precision: str | None, is_reference: bool) -> Model:
                return Model(task, data[0], precision=precision, is_reference=is_reference)

            comparisons = measure.Models.of(
                tasks.fused, tasks.stock, config.task.model.fprop_dtype, build
            )
            dtype = comparisons[0].dtype
            for models in comparisons:
                models.fused.trace()
        say("Restoring the weights" if saved else "Making new weights")
        weights = _weights(comparisons[0], saved, mesh, data[0])
        versions = [models.map(lambda model: model.loss_and_gradients) for models in comparisons]
        runs = [measure.compare(each, one, data, say) for one in weights for each in versions]
    losses = runs[0].losses
    results = measure.worst_of([run.results for run in runs])
    attempts = max(run.attempts for run in runs)
    say("Repeating a long backward pass")
    repeated = tuple(repeats.of(seen.choices.values()))
    gradients = sorted((c for c in results.values() if c.name != LOSS), key=lambda c: -c.excess)
    layers, passed = seen.layers(), measure.passes(results) and all(one.passed for one in repeated)
    notes = [*tasks.notes, *_notes(config, mesh, dtype, len(comparisons))]
    if not saved:
        notes.append(_SHARPENED)
    if attempts > 1:
        notes.append(f"Each row is its best of {attempts} attempts, with the weights nudged.")
    return Verification(
        config.name,
        str(current_target()),
        str(dtype),
        str(saved or "new"),
        len(data),
        *batches.extent(data[0]),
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


def _weights(models: measure.Models[Model], saved: Any, mesh: Any, batch: Any) -> list[Any]:
    """The checkpoint's variables, or else new ones for each size of logits."""
    stock, float32 = models.stock, models.float32
    if saved:
        return [stock.unpadded(restore_checkpoint(saved, stock.metadata, mesh))]
    run = functools.partial(float32.loss_and_gradients, batch=batch)
    paths = models.fused.survey.first_of_each_kind()
    return sharpening.sharpened(stock.new_variables(), paths, float32.survey, run).sets


def _local_mesh(config: job.Job) -> jax.sharding.Mesh | None:
    here = jax.local_devices()
    fits = config.mesh and config.device_count <= len(here)
    return config.arrange(here[: config.device_count]) if fits else None


def _notes(config: job.Job, mesh: Any, dtype: Any, precisions: int) -> Iterator[str]:
    if config.mesh and not mesh:
        yield (
            f"The mesh has {config.device_count} devices and this host has "
            f"{jax.local_device_count()}, so the model ran on one, and its sharding is not checked."
        )
    if precisions > 1:
        yield "The model ran at full precision, and then in TF32 with the limits of a 16-bit one."
    if dtype != config.task.model.fprop_dtype:
        yield f"attention_dtype is 16-bit, so the limit comes from the stock model in {dtype}."


def _warnings(layers: Sequence[Layers], losses: dict[str, Any], passed: bool) -> Iterator[str]:
    if passed and all(group.backend == "stock" for group in layers):
        yield (
            "Every layer ran on stock attention here, so no fused kernel was compared. Run on the "
            "job's accelerator, or pass --emulate=h100 or --backend=blockwise."
        )
    if losses["float32"] is None or losses["stock"] is None:
        yield "The stock model's own loss is not finite. Check the weights and the data."
