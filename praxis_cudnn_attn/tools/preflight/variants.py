"""The versions of a task that are compared: fused and stock."""

import copy
import dataclasses
from typing import Any

from praxis_cudnn_attn import pax
from praxis_cudnn_attn.comparison.variants import fused_layers
from praxis_cudnn_attn.layers import conversion
from praxis_cudnn_attn.tools.preflight.job import Job


@dataclasses.dataclass(frozen=True)
class Variants:
    fused: Any
    stock: Any
    converted: bool  # whether the experiment as it stands is not the fused one
    notes: tuple[str, ...] = ()


def fuse_as_it_launches(experiment: Any) -> None:
    """Gives an experiment the mixin, with its flag set. This is what `--fuse` does."""
    own = type(experiment)
    bases = (own,) if issubclass(own, pax.CudnnAttentionMixin) else (own, pax.CudnnAttentionMixin)
    # The flag is on the class too, since Paxml's tuning builds experiments anew from it.
    attributes = {"__module__": own.__module__, "USE_CUDNN_FLASH_ATTENTION": True}
    experiment.__class__ = type(own.__name__, bases, attributes)
    experiment.USE_CUDNN_FLASH_ATTENTION = True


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
