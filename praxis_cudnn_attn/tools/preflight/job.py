"""Reads an experiment's config as its own cluster would, fused and stock. No data is opened."""

import contextlib
import copy
import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn import pax
from praxis_cudnn_attn.comparison.variants import fused_layers
from praxis_cudnn_attn.compat.changes import replaced
from praxis_cudnn_attn.layers import conversion


@dataclasses.dataclass(frozen=True)
class Job:
    experiment: Any
    task: Any  # the configs of the task,
    dataset: Any  # of the training input, or else of the first other one,
    specs_provider: Any  # and of what describes its batches, if anything does
    trains: bool
    decodes: bool

    @property
    def name(self) -> str:
        return type(self.experiment).__name__

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each axis. It is empty under pmap, where one device stands for all."""
        shape = _mesh_shape(self.task.model.ici_mesh_shape, self.task.model.dcn_mesh_shape)
        return dict(zip(self.task.model.mesh_axis_names, shape, strict=True)) if shape else {}

    @property
    def device_count(self) -> int:
        return math.prod(self.mesh.values())

    def arrange(self, devices: Sequence[Any]) -> jax.sharding.Mesh:
        shape = tuple(self.mesh.values())
        return jax.sharding.Mesh(np.array(devices).reshape(shape), tuple(self.mesh))


def read(experiment: Any) -> Job:
    # Batch sizes and schedules follow the device count, and only the task states the mesh. With
    # too few devices a batch can round to 0, so start from the attributes that usually set it.
    usual = (getattr(experiment, f"{level}_MESH_SHAPE", None) for level in ("ICI", "DCN"))
    guess = math.prod(_mesh_shape(*usual))
    job = _read(experiment, guess)
    return job if job.device_count == guess else _read(experiment, job.device_count)


def _read(experiment: Any, device_count: int) -> Job:
    # Paxml's defaults call methods that Paxml has deprecated.
    quietly = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
    with _on_one_host(device_count), quietly:
        task = copy.deepcopy(experiment.task())
        for_training, for_decoding = experiment.train_datasets(), _decode_datasets(experiment)
        datasets = for_training or experiment.eval_datasets() or for_decoding
        if not datasets:
            raise ValueError(
                f"{type(experiment).__name__} has no data. Return a config from its datasets()."
            )
        try:
            specs_provider = experiment.get_input_specs_provider_params()
        except ValueError:
            if for_training:
                raise
            specs_provider = None  # Paxml's default describes only training data
    task.model.fprop_dtype = jnp.dtype(task.model.fprop_dtype or task.model.dtype)
    return Job(
        experiment,
        task,
        datasets[0],
        specs_provider,
        trains=bool(for_training),
        decodes=bool(for_decoding),
    )


def _decode_datasets(experiment: Any) -> Any:
    """Paxml has renamed this method, and calls the old one from the new."""
    datasets = getattr(experiment, "decode_datasets", None) or experiment.decoder_datasets
    return datasets()


def _mesh_shape(ici: Sequence[int] | None, dcn: Sequence[int] | None) -> list[int]:
    if ici is None:
        return []
    if dcn is not None and len(dcn) != len(ici):
        raise ValueError(f"Expected ICI and DCN meshes of as many axes, got {ici} and {dcn}.")
    return [int(size) for size in np.multiply(ici, 1 if dcn is None else dcn)]


@contextlib.contextmanager
def _on_one_host(device_count: int) -> Iterator[None]:
    def count(*_: Any, **__: Any) -> int:
        return device_count

    with replaced("jax.device_count", count), replaced("jax.local_device_count", count):
        yield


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


def variants_of(job: Job, backend: str | None) -> Variants:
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
