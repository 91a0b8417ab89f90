"""A job's own training batches, and what they cannot show."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf
from praxis import pax_fiddle

from praxis_cudnn_attn.tools.preflight import input_specs
from praxis_cudnn_attn.tools.preflight.job import Job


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
        rows += input_specs.extent(read[-1])[0]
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
