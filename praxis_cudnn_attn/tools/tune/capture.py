"""The attention calls that an experiment makes on its own batches, as one device sees them."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from praxis import base_layer, pax_fiddle

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.tools.preflight.job import Job
from praxis_cudnn_attn.tools.tune.calls import Calls, cropped


def of(job: Job, task: Any, batches: Sequence[Any]) -> list[Calls]:
    """The model is traced, and only the code that makes its masks runs."""
    model = pax_fiddle.instantiate(task).model
    with selection.recording():
        weights = model.abstract_init_with_metadata(jax.eval_shape(lambda one: one, batches[0]))

    def forward(batch: Any) -> None:
        variables = jax.tree.map(lambda one: jnp.zeros(one.full_shape, one.dtype), weights)
        batch = jax.tree.map(functools.partial(_in_dtype, model.fprop_dtype), batch)
        with base_layer.JaxContext.new_context():
            model.apply(variables, batch, mutable=True, rngs={base_layer.RANDOM: jax.random.key(0)})

    # A watcher sees only what is traced anew, and the model may hold jitted functions of its own.
    jax.clear_caches()
    with _mesh(job), selection.recording() as choices:
        jax.eval_shape(forward, batches[0])
    groups: dict[Choice, Calls] = {}
    for path, choice in choices.items():
        groups.setdefault(choice, Calls([], choice, [])).paths.append(path)

    leaders = {calls.paths[0]: calls for calls in groups.values()}
    seen: dict[str, Mask] = {}

    def keep(path: str, mask: Mask) -> None:
        # A pipeline's stages idle on zeros until their first microbatch comes.
        if path not in seen or not any(map(np.any, jax.tree.leaves(seen[path]))):
            seen[path] = mask

    def watch(path: str, _: Choice, mask: Mask) -> None:
        if path in leaders:
            share = cropped(mask, leaders[path].choice.problem)
            jax.debug.callback(functools.partial(keep, path), share)

    jax.clear_caches()
    masks_only = jax.jit(forward)
    for batch in batches:
        seen.clear()
        with selection.watching(watch):
            masks_only(batch)
        jax.effects_barrier()
        for path, calls in leaders.items():
            calls.masks.append(jax.tree.map(np.asarray, seen[path]))
    return list(groups.values())


def _mesh(job: Job) -> contextlib.AbstractContextManager[Any]:
    if job.device_count == 1:
        return contextlib.nullcontext()
    kinds = (jax.sharding.AxisType.Auto,) * len(job.mesh)
    mesh = jax.sharding.AbstractMesh(tuple(job.mesh.values()), tuple(job.mesh), kinds)
    return jax.sharding.use_abstract_mesh(mesh)


def _in_dtype(dtype: Any, array: Any) -> Any:
    """As Paxml's training step casts a batch."""
    return array.astype(dtype) if jnp.issubdtype(array.dtype, jnp.floating) else array
