"""A job's batches: their shapes, its own first ones, and what those cannot show."""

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


def first(job: Job, count: int, batch_size: int | None) -> list[Any]:
    """The first rows of the training data, in `count` batches."""
    if not job.trains:
        raise ValueError(
            f"{job.name} has no training data. "
            "Return a config with is_training=True from its datasets()."
        )
    dataset = copy.deepcopy(job.dataset)
    dataset.num_infeed_hosts, dataset.infeed_host_index = 1, 0
    pipeline = pax_fiddle.instantiate(dataset)
    read: list[Any] = []
    rows = 0
    while not batch_size or rows < count * batch_size:
        try:
            read.append(jax.tree.map(np.asarray, pipeline.get_next()))
        except (StopIteration, tf.errors.OutOfRangeError) as error:
            raise ValueError(
                f"The training data of {job.name} ended after {rows} rows. "
                "Lower --batches or --batch-size."
            ) from error
        rows += extent(read[-1])[0]
        if not batch_size and len(read) == count:
            return read
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *read)
    starts = range(0, count * batch_size, batch_size)
    return [jax.tree.map(lambda x, at=at: x[at : at + batch_size], joined) for at in starts]


def blind_spots(batches: Sequence[Any]) -> Iterator[str]:
    """Warns of the mask faults that would change nothing on these batches."""
    ids, segments, paddings = (_fields(batches, n) for n in ("ids", "segment_ids", "paddings"))
    if ids and not any(map(_varies, ids)):
        yield (
            "Each row repeats one token, as in Pax's synthetic data, which hides mask faults. "
            "Verify on real data."
        )
    elif (segments or paddings) and not any(map(_varies, segments + paddings)):
        yield (
            "No row has padding or a second document, so a fault in those masks could not show. "
            "If the data has any, raise --batches."
        )


def _fields(batches: Sequence[Any], name: str) -> list[Any]:
    leaves = jax.tree.leaves_with_path(batches)
    return [leaf for path, leaf in leaves if jax.tree_util.keystr(path[-1:], simple=True) == name]


def _varies(rows: Any) -> bool:
    return bool((rows != rows[..., :1]).any())


def specs(job: Job, *, batch_size: int | None = None, seq_len: int | None = None) -> Any:
    """Works out the shapes of a job's batch, without opening its data.

    They are those of the global batch, or under pmap of one device's.
    """
    rows = batch_size or _configured_rows(job.dataset)
    if job.specs_provider is None or conversion.configs(job.specs_provider, base_input.BaseInput):
        # A provider that is given the input, as Paxml's default is, reads a batch from it.
        return _from_config(job, rows, seq_len)
    specs = pax_fiddle.instantiate(job.specs_provider).get_input_specs()
    stated = extent(specs)[1]

    def resize(spec: Any) -> jax.ShapeDtypeStruct:
        rest = (seq_len if seq_len and size == stated else size for size in spec.shape[1:])
        # Paxml ignores the provider's batch size, so it is often not the real one.
        shape = rows or spec.shape[0], *rest
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(spec.dtype))

    return jax.tree.map(resize, specs)


def extent(batch: Any) -> tuple[int, int]:
    """The rows of a batch, and the tokens in its longest field."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(batch)]
    return shapes[0][0], max((shape[1] for shape in shapes if len(shape) > 1), default=1)


@contextlib.contextmanager
def explaining_missing_fields() -> Iterator[None]:
    """Gives the remedy if the model reads a field that the specs lack."""
    try:
        yield
    except (AttributeError, KeyError) as error:
        if not isinstance(error.__context__ or error, KeyError):  # as NestedMap raises them
            raise
        field = (error.__context__ or error).args[0]
        raise ValueError(
            f"The model reads {field!r}, which is not in the batch assumed for it. Describe its "
            "batch in the experiment's get_input_specs_provider_params(), without the dataset."
        ) from error


def _configured_rows(dataset: Any) -> int | None:
    with contextlib.suppress(AssertionError, ValueError):  # how Praxis says that it has no size
        return int(fdl.get_callable(dataset).get_batch_size(dataset))
    return None


def _from_config(job: Job, rows: int | None, seq_len: int | None) -> Any:
    if not rows:
        raise ValueError(f"The config of {job.name} gives no batch size. Pass --batch-size.")
    features = getattr(job.dataset, "task_feature_lengths", None) or {}
    sources, targets = features.get("inputs"), features.get("targets")
    if issubclass(conversion.built_class(job.task.model), models.SequenceModel):
        sides = {"src": sources, "tgt": targets}
        return py_utils.NestedMap(
            {side: _tokens(rows, seq_len or size or _length(job)) for side, size in sides.items()}
        )
    joined = (sources or 0) + (targets or 0)  # a decoder reads both in one row
    return _tokens(rows, seq_len or joined or _length(job))


def _length(job: Job) -> int:
    holders = job.dataset, getattr(job.dataset, "input", None)  # the second is Lingvo's
    stated = [getattr(holder, name, None) for holder in holders for name in _LENGTH_FIELDS]
    for length in (*stated, getattr(job.experiment, "MAX_SEQ_LEN", None)):
        if isinstance(length, int) and length > 0:
            return length
    raise ValueError(f"The config of {job.name} gives no sequence length. Pass --seq-len.")


def _tokens(rows: int, length: int) -> Any:
    dtypes = dict.fromkeys(_INTEGER_FIELDS, jnp.int32) | dict.fromkeys(_FLOAT_FIELDS, jnp.float32)
    batch = py_utils.NestedMap(
        {name: jax.ShapeDtypeStruct((rows, length), dtype) for name, dtype in dtypes.items()}
    )
    batch.eval_sample_weights = jax.ShapeDtypeStruct((rows,), jnp.float32)
    return batch
