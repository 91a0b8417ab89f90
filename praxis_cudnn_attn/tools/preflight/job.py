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
from praxis_cudnn_attn.compat.changes import temporarily
from praxis_cudnn_attn.layers import conversion


@dataclasses.dataclass(frozen=True)
class Job:
    """A Pax experiment, with the configs that were read from it.

    Attributes:
      experiment: The experiment itself.
      task: A copy of its task's config.
      dataset: The config of its training input, or else of its first other input.
      specs_provider: The config of what describes its batches, or None.
      trains: Whether it has training data.
      decodes: Whether it has data for decoding.
    """

    experiment: Any
    task: Any
    dataset: Any
    specs_provider: Any
    trains: bool
    decodes: bool

    @property
    def name(self) -> str:
        """The name of the experiment's class."""
        return type(self.experiment).__name__

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each axis. It is empty under pmap, where one device stands for all."""
        shape = _mesh_shape(self.task.model.ici_mesh_shape, self.task.model.dcn_mesh_shape)
        return dict(zip(self.task.model.mesh_axis_names, shape, strict=True)) if shape else {}

    @property
    def device_count(self) -> int:
        """The number of devices in the mesh, which is 1 under pmap."""
        return math.prod(self.mesh.values())

    def arrange(self, devices: Sequence[Any]) -> jax.sharding.Mesh:
        """Arranges `device_count` devices as the job's mesh."""
        shape = tuple(self.mesh.values())
        return jax.sharding.Mesh(np.array(devices).reshape(shape), tuple(self.mesh))


def read(experiment: Any) -> Job:
    """Reads an experiment's configs, as they would be on as many devices as its mesh has."""
    # Batch sizes and schedules follow the device count, and only the task states the mesh. With
    # too few devices a batch can round to 0, so start from the attributes that usually set it.
    ici = getattr(experiment, "ICI_MESH_SHAPE", None)
    dcn = getattr(experiment, "DCN_MESH_SHAPE", None)
    guess = math.prod(_mesh_shape(ici, dcn))
    job = _read_for_devices(experiment, guess)
    return job if job.device_count == guess else _read_for_devices(experiment, job.device_count)


def _read_for_devices(experiment: Any, device_count: int) -> Job:
    # Paxml's defaults call methods that Paxml has deprecated.
    quietly = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
    with _on_one_host(device_count), quietly:
        task = copy.deepcopy(experiment.task())
        for_training = experiment.train_datasets()
        for_decoding = _decode_datasets(experiment)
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
        experiment=experiment,
        task=task,
        dataset=datasets[0],
        specs_provider=specs_provider,
        trains=bool(for_training),
        decodes=bool(for_decoding),
    )


def _decode_datasets(experiment: Any) -> Any:
    """Returns the inputs for decoding, under Paxml's new name for that method or its old one."""
    datasets = getattr(experiment, "decode_datasets", None) or experiment.decoder_datasets
    return datasets()


def _mesh_shape(ici: Sequence[int] | None, dcn: Sequence[int] | None) -> list[int]:
    """Returns each axis's size: its devices within a slice (ICI) times its slices (DCN)."""
    if ici is None:
        return []
    if dcn is not None and len(dcn) != len(ici):
        raise ValueError(f"Expected ICI and DCN meshes of as many axes, got {ici} and {dcn}.")
    return [int(size) for size in np.multiply(ici, 1 if dcn is None else dcn)]


@contextlib.contextmanager
def _on_one_host(device_count: int) -> Iterator[None]:
    """Makes JAX report this many devices, all of them local."""

    def count(*_: Any, **__: Any) -> int:
        return device_count

    with temporarily("jax.device_count", count), temporarily("jax.local_device_count", count):
        yield


@dataclasses.dataclass(frozen=True)
class Variants:
    """The fused and the stock config of a job's task."""

    fused: Any
    stock: Any
    converted: bool  # whether the experiment as it stands is not the fused one
    notes: tuple[str, ...] = ()


def fuse_experiment(experiment: Any) -> None:
    """Gives an experiment the mixin, in place, with its flag set. This is what `--fuse` does."""
    cls = type(experiment)
    bases = (cls,) if issubclass(cls, pax.CudnnAttentionMixin) else (cls, pax.CudnnAttentionMixin)
    # The flag is on the class too, since Paxml's tuning builds experiments anew from it.
    attributes = {"__module__": cls.__module__, "USE_CUDNN_FLASH_ATTENTION": True}
    experiment.__class__ = type(cls.__name__, bases, attributes)
    experiment.USE_CUDNN_FLASH_ATTENTION = True


def task_variants(job: Job, backend: str | None) -> Variants:
    """Returns the job's task, both fused and stock. `backend` is forced on every fused layer."""
    stock = conversion.unfuse(job.task)
    if fused_layers(job.task) or not conversion.fuse(job.task, {}).fused:
        # Converting again could improve on what the job would really run.
        fused = copy.deepcopy(job.task)
        if backend:
            for layer in fused_layers(fused):
                layer.backend = backend
        return Variants(fused, stock, converted=False)

    has_mixin = isinstance(job.experiment, pax.CudnnAttentionMixin)
    options = pax.options_of(job.experiment) if has_mixin else {}
    if backend:
        options = options | {"backend": backend}
    fused = pax.fuse_attention(job.task, **options)
    remedy = "set" if has_mixin else "add CudnnAttentionMixin and set"
    note = (
        f"{job.name} is not fused as it stands, so this is the model as fuse_attention would "
        f"convert it. To train that one, {remedy} USE_CUDNN_FLASH_ATTENTION = True, or use "
        "`train --fuse`."
    )
    return Variants(fused, stock, converted=True, notes=(note,))
