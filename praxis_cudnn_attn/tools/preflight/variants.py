"""The versions of a task that are compared: fused, stock, and stock in another dtype."""

import copy
import dataclasses
from typing import Any

import fiddle as fdl
import jax.numpy as jnp

from praxis_cudnn_attn import pax
from praxis_cudnn_attn.layers import conversion
from praxis_cudnn_attn.layers.base import FusedAttention
from praxis_cudnn_attn.tools.preflight.job import Job


@dataclasses.dataclass(frozen=True)
class Variants:
    fused: Any
    stock: Any
    converted: bool  # whether the experiment as it stands is not the fused one
    notes: tuple[str, ...] = ()


def of(job: Job, backend: str | None) -> Variants:
    stock = conversion.unfuse(job.task)
    if fused_layers(job.task) or not conversion.fuse(job.task, {}).fused:
        # Converting again could improve on what the job would really run.
        fused = copy.deepcopy(job.task)
        for layer in fused_layers(fused) if backend else ():
            layer.backend = backend
        return Variants(fused, stock, converted=False)
    experiment = job.experiment
    has_flag = isinstance(experiment, pax.CudnnAttentionMixin)
    options = pax.options_of(experiment) if has_flag else {}
    fused = pax.fuse_attention(job.task, **options | ({"backend": backend} if backend else {}))
    remedy = "set" if has_flag else "add CudnnAttentionMixin and set"
    note = (
        f"{job.name} is not fused as it stands, so this is the model as fuse_attention would "
        f"convert it. To train that one, {remedy} USE_CUDNN_FLASH_ATTENTION = True, or use "
        "`train --fuse`."
    )
    return Variants(fused, stock, converted=True, notes=(note,))


def fused_layers(task: Any) -> list[Any]:
    return conversion.configs(task, FusedAttention)


def in_dtype(task: Any, dtype: Any) -> Any:
    """A copy of `task` in which every layer computes in `dtype`."""
    task = copy.deepcopy(task)
    for node in conversion.configs(task):
        if fdl.ordered_arguments(node).get("fprop_dtype") is not None:
            node.fprop_dtype = jnp.dtype(dtype)
    return task


def has_dropout(task: Any) -> bool:
    return any(
        (name.endswith(("dropout_prob", "droppath_prob")) and bool(value))
        or (name in ("keep_prob", "survival_prob") and value is not None and value < 1)
        for node in conversion.configs(task)
        for name, value in fdl.ordered_arguments(node).items()
    )
