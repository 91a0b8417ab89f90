"""The attention calls that an experiment makes on its own batches, as one device sees them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from praxis import base_layer, pax_fiddle

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.tools.preflight.job import Job
from praxis_cudnn_attn.tools.tune.calls import Calls, crop_mask


def attention_calls(job: Job, task: Any, batches: Sequence[Any]) -> list[Calls]:
    """Returns the task's attention calls, each with its mask for every batch.

    The model is traced, and only the code that makes its masks runs.
    """
    model = pax_fiddle.instantiate(task).model
    with selection.recording():  # which keeps these choices out of the log
        specs = jax.eval_shape(lambda batch: batch, batches[0])
        weights = model.abstract_init_with_metadata(specs)

    def forward(batch: Any) -> None:
        variables = jax.tree.map(lambda weight: jnp.zeros(weight.full_shape, weight.dtype), weights)
        batch = jax.tree.map(functools.partial(_cast_floats, model.fprop_dtype), batch)
        with base_layer.JaxContext.new_context():
            model.apply(variables, batch, mutable=True, rngs={base_layer.RANDOM: jax.random.key(0)})

    # A watcher sees only what is traced anew, and the model may hold jitted functions of its own.
    jax.clear_caches()
    with _abstract_mesh(job), selection.recording() as choices:
        jax.eval_shape(forward, batches[0])
    by_choice: dict[Choice, Calls] = {}
    for path, choice in choices.items():
        calls = by_choice.setdefault(choice, Calls(paths=[], choice=choice, masks=[]))
        calls.paths.append(path)

    groups = list(by_choice.values())
    _add_masks(groups, forward, batches)
    return groups


def _add_masks(groups: list[Calls], forward: Callable[[Any], None], batches: Sequence[Any]) -> None:
    """Runs `forward` on each batch, and gives each group the mask that its first layer gets."""
    by_first_path = {calls.paths[0]: calls for calls in groups}
    batch_masks: dict[str, Mask] = {}

    def keep(path: str, mask: Mask) -> None:
        # A pipeline's stages idle on zeros until their first microbatch comes.
        if path not in batch_masks or not any(map(np.any, jax.tree.leaves(batch_masks[path]))):
            batch_masks[path] = mask

    def watch(path: str, _: Choice, mask: Mask) -> None:
        if path in by_first_path:
            share = crop_mask(mask, by_first_path[path].choice.problem)
            jax.debug.callback(functools.partial(keep, path), share)

    jax.clear_caches()
    masks_only = jax.jit(forward)  # it returns nothing, so only what the callbacks need is run
    for batch in batches:
        batch_masks.clear()
        with selection.watching(watch):
            masks_only(batch)
        jax.effects_barrier()
        for path, calls in by_first_path.items():
            calls.masks.append(jax.tree.map(np.asarray, batch_masks[path]))


def _abstract_mesh(job: Job) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which the job's mesh is in force, without its devices."""
    if job.device_count == 1:
        return contextlib.nullcontext()
    axis_types = (jax.sharding.AxisType.Auto,) * len(job.mesh)
    mesh = jax.sharding.AbstractMesh(tuple(job.mesh.values()), tuple(job.mesh), axis_types)
    return jax.sharding.use_abstract_mesh(mesh)


def _cast_floats(dtype: Any, array: Any) -> Any:
    """Casts an array of floats to `dtype`, as Paxml's training step does to a batch."""
    return array.astype(dtype) if jnp.issubdtype(array.dtype, jnp.floating) else array
