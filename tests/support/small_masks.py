"""Small random masks, and their meaning in NumPy, for the tests in tests/attention/masks."""

import jax
import numpy as np

from praxis_cudnn_attn import Mask
from tests.support import plain

# Each row is a draw of its own, so one compiled program meets many masks.
ROWS = 64


def random_mask(fields, q_len, kv_len, *, seed=0, window=None):
    """Returns a mask of NumPy arrays, with the fields in a string such as "causal prefix".

    The rows range from those whose flags are all False to those whose flags are all True.
    """
    random = np.random.default_rng(seed)

    def flags(*shape):
        share = random.choice([0, 0.1, 0.3, 0.6, 0.9, 1], ROWS)
        return random.random((ROWS, *shape)) < share.reshape(-1, *[1] * len(shape))

    def ids(length):
        """Runs of equal ids, in which an id may come back."""
        return np.cumsum(flags(length), axis=1, dtype=np.int32) % 4 - 1

    values = {
        "causal": True,
        "segment_ids": ids(q_len),
        "kv_segment_ids": ids(kv_len),
        "q_padding": flags(q_len),
        "kv_padding": flags(kv_len),
        "kv_lengths": random.integers(kv_len + 1, size=ROWS, dtype=np.int32),
        "prefix": flags(kv_len),
        "q_offset": random.integers(-q_len, kv_len + 1, ROWS, np.int32),
        "dense": flags(2, q_len, kv_len),
    }
    return Mask(window=window, **{name: values[name] for name in fields.split()})


def allowed(mask, q_len, kv_len):
    """Returns the mask as `[ROWS,#N,T,S]` booleans. Its arrays may be JAX's, or have one row."""

    def for_every_row(array):
        return np.broadcast_to(np.asarray(array), (ROWS, *array.shape[1:]))

    return plain.allowed_by(jax.tree.map(for_every_row, mask), ROWS, q_len, kv_len)


def inside(ranges, size):
    """Returns whether each of `size` positions, along a new last axis, lies in each range."""
    index = np.arange(size)
    start = np.asarray(ranges.start)[..., None]
    end = np.asarray(ranges.end)[..., None]
    return (start <= index) & (index < end)
