"""Translates between `Mask` and the arrays that Praxis passes for one."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from praxis import py_utils

from praxis_cudnn_attn.attention.masks import Mask


def from_praxis(mask: Array | Mask, query: Array, key: Array) -> Mask:
    """Reads an attention layer's `atten_mask`, in which a large negative number hides a key."""
    if isinstance(mask, Mask):
        return mask
    batch, q_len, kv_len = query.shape[0], query.shape[1], key.shape[1]
    shape = mask.shape
    if (
        len(shape) != 4
        or shape[0] not in (1, batch)
        or shape[1::2] != (1, kv_len)
        or shape[2] not in (1, q_len)
    ):
        raise ValueError(
            f"Expected atten_mask of shape [1 or B, 1, 1 or T, S] with B={batch}, T={q_len} and "
            f"S={kv_len}, got {shape}."
        )
    if mask.dtype == bool:
        raise ValueError(
            "Expected atten_mask to hide keys with large negative numbers, got booleans, which "
            "stock Praxis ignores. Build it with the functions in praxis.layers.attentions."
        )
    return Mask(dense=widened(mask) >= py_utils.get_large_negative_number(jnp.float32) / 2)


def widened(mask: Array) -> Array:
    """A float16 mask as float32. To Praxis, no float16 is negative enough to hide a key."""
    if mask.dtype != jnp.float16:
        return mask
    return _additive(mask >= py_utils.get_large_negative_number(jnp.float16) / 2)


def to_praxis(mask: Array | Mask, query: Array, key: Array) -> Array:
    """The `atten_mask` for a stock layer."""
    if not isinstance(mask, Mask):
        return widened(mask)
    allowed = mask.to_dense(query.shape[1], key.shape[1])
    return _additive(jnp.broadcast_to(allowed, (query.shape[0], *allowed.shape[1:])))


def _additive(allowed: Any) -> Array:
    return jnp.where(allowed, jnp.float32(0), py_utils.get_large_negative_number(jnp.float32))
