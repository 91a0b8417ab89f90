"""Reads a job's first batches, or works out their shapes without reading any."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from praxis import base_input, pax_fiddle, py_utils
from praxis.layers import models

from praxis_cudnn_attn.layers import conversion
from praxis_cudnn_attn.tools.preflight.job import Job

_LENGTH_FIELDS = ("seq_len", "max_seq_len", "sequence_length", "max_sequence_length", "max_len")
_INTEGER_FIELDS = ("ids", "labels", "segment_ids", "segment_pos", "inputs_indicator")
_FLOAT_FIELDS = ("paddings", "weights")


def read_first(job: Job, count: int, batch_size: int | None) -> list[Any]:
    """Returns the first rows of the training data, in `count` batches of NumPy arrays.

    If `batch_size` is None, they are the input pipeline's own batches.
    """
    if not job.trains:
        raise ValueError(
            f"{job.name} has no training data. "
            "Return a config with is_training=True from its datasets()."
        )
    dataset = copy.deepcopy(job.dataset)
    dataset.num_infeed_hosts = 1
    dataset.infeed_host_index = 0
    pipeline = pax_fiddle.instantiate(dataset)

    batches: list[Any] = []
    rows = 0
    while not batch_size or rows < count * batch_size:
        try:
            batches.append(jax.tree.map(np.asarray, pipeline.get_next()))
        except (StopIteration, tf.errors.OutOfRangeError) as error:
            raise ValueError(
                f"The training data of {job.name} ended after {rows} rows. "
                "Lower --batches or --batch-size."
            ) from error
        rows += extent(batches[-1])[0]
        if not batch_size and len(batches) == count:
            return batches
    return _rebatch(batches, count, batch_size)


def _rebatch(batches: Sequence[Any], count: int, batch_size: int) -> list[Any]:
    """Joins the batches, and cuts `count` batches of `batch_size` rows from the start."""
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)

    def batch_from(start: int) -> Any:
        return jax.tree.map(lambda array: array[start : start + batch_size], joined)

    return [batch_from(index * batch_size) for index in range(count)]


def blind_spots(batches: Sequence[Any]) -> Iterator[str]:
    """Yields a warning if some fault in a mask would change nothing on these batches."""
    ids = _fields(batches, "ids")
    mask_fields = _fields(batches, "segment_ids") + _fields(batches, "paddings")
    if ids and not any(map(_varies, ids)):
        yield (
            "Each row repeats one token, as in Pax's synthetic data, which hides mask faults. "
            "Verify on real data."
        )
    elif mask_fields and not any(map(_varies, mask_fields)):
        yield (
            "No row has padding or a second document, so a fault in those masks could not show. "
            "If the data has any, raise --batches."
        )


def _fields(batches: Sequence[Any], name: str) -> list[Any]:
    """Returns every array that has this name, at any depth of any batch."""
    leaves = jax.tree.leaves_with_path(batches)
    return [leaf for path, leaf in leaves if jax.tree_util.keystr(path[-1:], simple=True) == name]


def _varies(rows: Any) -> bool:
    """Returns whether any row holds two different values."""
    return bool((rows != rows[..., :1]).any())


def specs(job: Job, *, batch_size: int | None = None, seq_len: int | None = None) -> Any:
    """Works out the shapes of a job's batch, without opening its data.

    They are those of the global batch, or under pmap of one device's.
    """
    rows = batch_size or _configured_rows(job.dataset)
    if job.specs_provider is None or conversion.configs(job.specs_provider, base_input.BaseInput):
        # A provider that is given the input, as Paxml's default is, reads a batch from it.
        return _specs_from_config(job, rows, seq_len)
    provided_specs = pax_fiddle.instantiate(job.specs_provider).get_input_specs()
    _, provided_length = extent(provided_specs)
    length = seq_len or provided_length

    def resize(spec: Any) -> jax.ShapeDtypeStruct:
        rest = [length if size == provided_length else size for size in spec.shape[1:]]
        # Paxml ignores the provider's batch size, so it is often not the real one.
        shape = (rows or spec.shape[0], *rest)
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(spec.dtype))

    return jax.tree.map(resize, provided_specs)


def extent(batch: Any) -> tuple[int, int]:
    """Returns the number of rows in a batch, and the number of tokens in its longest field."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(batch)]
    lengths = [shape[1] for shape in shapes if len(shape) > 1]
    return shapes[0][0], max(lengths, default=1)


@contextlib.contextmanager
def explaining_missing_fields() -> Iterator[None]:
    """Gives the remedy if the model reads a field that the specs lack."""
    try:
        yield
    except (AttributeError, KeyError) as error:
        # For a missing field, NestedMap raises an AttributeError while it handles a KeyError.
        original = error.__context__ or error
        if not isinstance(original, KeyError):
            raise
        field = original.args[0]
        raise ValueError(
            f"The model reads {field!r}, which is not in the batch assumed for it. Describe its "
            "batch in the experiment's get_input_specs_provider_params(), without the dataset."
        ) from error


def _configured_rows(dataset: Any) -> int | None:
    """Returns the batch size in an input's config, or None if it has none."""
    with contextlib.suppress(AssertionError, ValueError):  # how Praxis says that it has no size
        return int(fdl.get_callable(dataset).get_batch_size(dataset))
    return None


def _specs_from_config(job: Job, rows: int | None, seq_len: int | None) -> Any:
    """Assumes the usual fields of a language model's batch, or of an encoder and a decoder's."""
    if not rows:
        raise ValueError(f"The config of {job.name} gives no batch size. Pass --batch-size.")

    def specs_of_length(feature_length: int | None) -> Any:
        return _token_specs(rows, seq_len or feature_length or _configured_length(job))

    features = getattr(job.dataset, "task_feature_lengths", None) or {}
    source_length = features.get("inputs")
    target_length = features.get("targets")
    if issubclass(conversion.built_class(job.task.model), models.SequenceModel):
        sides = {"src": specs_of_length(source_length), "tgt": specs_of_length(target_length)}
        return py_utils.NestedMap(sides)
    # A model that is only a decoder reads both in one row.
    return specs_of_length((source_length or 0) + (target_length or 0))


def _configured_length(job: Job) -> int:
    """Looks for the sequence length under its usual names, in the input and in the experiment."""
    lingvo_input = getattr(job.dataset, "input", None)
    candidates = [
        getattr(config, name, None)
        for config in (job.dataset, lingvo_input)
        for name in _LENGTH_FIELDS
    ]
    candidates.append(getattr(job.experiment, "MAX_SEQ_LEN", None))
    for length in candidates:
        if isinstance(length, int) and length > 0:
            return length
    raise ValueError(f"The config of {job.name} gives no sequence length. Pass --seq-len.")


def _token_specs(rows: int, length: int) -> Any:
    """Returns the shapes of the fields that Praxis's language models read."""
    dtypes = dict.fromkeys(_INTEGER_FIELDS, jnp.int32) | dict.fromkeys(_FLOAT_FIELDS, jnp.float32)
    batch = py_utils.NestedMap(
        {name: jax.ShapeDtypeStruct((rows, length), dtype) for name, dtype in dtypes.items()}
    )
    batch.eval_sample_weights = jax.ShapeDtypeStruct((rows,), jnp.float32)
    return batch
