"""Is the fused model the same model, on the job's own batches?"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from praxis import base_layer

from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.tools.preflight import (
    agreement,
    batches,
    census,
    checkpoint,
    input_specs,
    job,
    variants,
)
from praxis_cudnn_attn.tools.preflight.agreement import LOSS, Comparison, Squares
from praxis_cudnn_attn.tools.preflight.census import Layers
from praxis_cudnn_attn.tools.preflight.gradients import Model

# One rounding can tip a ReLU or an expert's routing, and so move a gradient far. Unlike a fault,
# that does not recur once the weights are nudged by a few of bfloat16's steps.
_ATTEMPTS = 3
_NUDGE = 2**-6

type Say = Callable[[str], None]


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
    layers: tuple[Layers, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class _Models:
    float32: Model
    stock: Model
    fused: Model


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
    saved = None if checkpoint_path is None else checkpoint.find(checkpoint_path)
    config = job.read(experiment)
    mesh = _local_mesh(config)
    with mesh or contextlib.nullcontext():
        with census.taking() as seen:
            tasks = variants.of(config, backend)
            if tasks.fused == tasks.stock:
                raise ValueError(
                    f"{config.name} has no attention that is or can be fused, so there is nothing "
                    "to compare. `explain` lists its layers."
                )
            say("Reading the batches")
            data = batches.first(config, batch_count, batch_size)
            say("Tracing the models")
            dtype, do_eval = _coarsest_dtype(tasks.fused), variants.has_dropout(tasks.stock)
            models = _models(tasks, dtype, data[0], do_eval)
            models.fused.trace()
        say("Restoring the weights" if saved else "Making new weights")
        stock = models.stock
        variables = (
            stock.unpadded(checkpoint.restore(saved, stock.metadata, mesh))
            if saved
            else stock.new_variables()
        )
        losses, results, attempts = _compare(models, variables, data, dtype, say)
    gradients = sorted((c for c in results.values() if c.name != LOSS), key=lambda c: -c.excess)
    layers, passed = seen.layers(), _passes(results)
    notes = [*tasks.notes, *_notes(config, mesh, dtype, do_eval)]
    if attempts > 1:
        notes.append(f"Each row is its best of {attempts} attempts, with the weights nudged.")
    return Verification(
        config.name,
        str(current_target()),
        str(dtype),
        str(saved or "new"),
        len(data),
        *input_specs.extent(data[0]),
        passed=passed,
        worst=gradients[0].name,
        losses=losses,
        loss=results[LOSS],
        gradients=tuple(gradients),
        layers=layers,
        notes=tuple(notes),
        warnings=(*seen.warnings, *batches.blind_spots(data), *_warnings(layers, losses, passed)),
    )


def _local_mesh(config: job.Job) -> jax.sharding.Mesh | None:
    here = jax.local_devices()
    fits = config.mesh and config.device_count <= len(here)
    return config.arrange(here[: config.device_count]) if fits else None


def _coarsest_dtype(task: Any) -> Any:
    """A float32 model that opts in to 16-bit attention is judged as a 16-bit model."""
    asked = (layer.attention_dtype for layer in variants.fused_layers(task))
    if any(dtype is not None and jnp.dtype(dtype).itemsize == 2 for dtype in asked):
        return min(task.model.fprop_dtype, jnp.dtype(jnp.bfloat16), key=lambda d: d.itemsize)
    return task.model.fprop_dtype


def _models(tasks: variants.Variants, dtype: Any, batch: Any, do_eval: bool) -> _Models:
    def build(task: Any, exact: bool) -> Model:
        return Model(task, batch, do_eval=do_eval, exact=exact)

    wide = dtype == jnp.float32
    float32 = build(variants.in_dtype(tasks.stock, jnp.float32), exact=True)
    as_configured = dtype == tasks.stock.model.fprop_dtype
    stock_task = tasks.stock if as_configured else variants.in_dtype(tasks.stock, dtype)
    models = _Models(
        float32, float32 if wide else build(stock_task, wide), build(tasks.fused, wide)
    )
    if different := models.fused.shapes.items() ^ float32.shapes.items():
        raise ValueError(
            f"The fused model's variables are not stock Praxis's: {min(different)[0]} differs. "
            "A subclass that adds or reshapes a variable has no stock layer to be compared with."
        )
    return models


def _compare(
    models: _Models, variables: Any, data: Sequence[Any], dtype: Any, say: Say
) -> tuple[dict[str, float | None], dict[str, Comparison], int]:
    """The losses, each comparison at its best, and the number of attempts."""
    losses, sums = _measure(models, variables, data, say)
    best, attempts = agreement.compare(sums, dtype), 1
    while attempts < _ATTEMPTS and not _passes(best) and None not in losses.values():
        attempts += 1
        say("Nudging the weights, to tell a fault from an unlucky rounding")
        _, sums = _measure(models, _nudged(variables, attempts), data, say)
        for name, again in agreement.compare(sums, dtype).items():
            if best[name].fused_error is not None:  # a NaN is never bad luck
                best[name] = min(best[name], again, key=lambda one: one.excess)
    return losses, best, attempts


def _passes(results: dict[str, Comparison]) -> bool:
    return all(one.excess <= 1 for one in results.values())


def _measure(
    models: _Models, variables: Any, data: Sequence[Any], say: Say
) -> tuple[dict[str, float | None], dict[str, Squares]]:
    losses: dict[str, list[float]] = {"float32": [], "stock": [], "fused": []}
    sums: dict[str, Any] = {}
    for number, batch in enumerate(data, 1):
        squares, reference = [], None
        for label, values in losses.items():
            say(f"Batch {number} of {len(data)}: {label}")
            # Only two sets of gradients are held at a time.
            result = getattr(models, label).loss_and_gradients(variables, batch)
            values.append(float(result[LOSS]))
            squares.append(jax.device_get(_squared_distances(result, reference)))
            reference = reference or result
            sizes = {name: array.size for name, array in result.items()}
            del result
        for name, size in sizes.items():
            sums[name] = sums.get(name, 0) + np.array([size, *(one[name] for one in squares)])
    means = {label: sum(values) / len(values) for label, values in losses.items()}
    finite = {label: mean if np.isfinite(mean) else None for label, mean in means.items()}
    return finite, {name: Squares(*map(float, total)) for name, total in sums.items()}


@jax.jit
def _squared_distances(result: dict[str, Any], origin: dict[str, Any] | None) -> dict[str, Any]:
    return {
        name: jnp.sum(jnp.square(array.astype(jnp.float32) - (origin[name] if origin else 0)))
        for name, array in result.items()
    }


@jax.jit
def _nudged(variables: Any, seed: int) -> Any:
    def nudge(array: jax.Array) -> jax.Array:
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        noise = jax.random.normal(jax.random.key(seed), array.shape)
        return (array * (1 + _NUDGE * noise)).astype(array.dtype)

    params = jax.tree.map(nudge, variables[base_layer.PARAMS])
    return type(variables)({**variables, base_layer.PARAMS: params})


def _notes(config: job.Job, mesh: Any, dtype: Any, do_eval: bool) -> Iterator[str]:
    if config.mesh and not mesh:
        yield (
            f"The mesh has {config.device_count} devices and this host has "
            f"{jax.local_device_count()}, so the model ran on one, and its sharding is not checked."
        )
    if do_eval:
        yield (
            "The model has dropout, so it ran in eval mode. With attention dropout, training may "
            "use another backend, which `explain` names and --backend selects."
        )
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
