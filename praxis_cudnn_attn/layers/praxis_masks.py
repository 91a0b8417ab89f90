"""Translates between `Mask` and the arrays that Praxis passes for one."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from praxis import py_utils

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.layers.lazy import LazyArray

type AttenMask = Array | Mask | LazyMask


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LazyMask(LazyArray):
    """A `Mask` on its way through a model, in the place of `segment_mask` or `atten_mask`."""

    # Each array is `[B,1,1,L]`, so that Praxis can shard and cut it as it would the T×S one.
    lifted: Mask
    dtype: Any = dataclasses.field(metadata={"static": True})
    # Whether it already holds what the stack would add, so that its analysis still stands.
    is_final: bool = dataclasses.field(default=False, metadata={"static": True})
    # Most of `jax.numpy` is jitted, and from a cached trace the reading would not be logged.
    token: object = dataclasses.field(default_factory=object, metadata={"static": True})
    what = "the attention mask"

    @classmethod
    def of(cls, mask: Mask, dtype: Any, *, is_final: bool = False) -> "LazyMask":
        """`mask` must have an array, and each of them must be `[B,L]`."""
        return cls(
            jax.tree.map(lambda array: array[:, None, None], mask), jnp.dtype(dtype), is_final
        )

    @property
    def mask(self) -> Mask:
        found: Mask = jax.tree.map(lambda array: array[:, 0, 0], self.lifted)
        return found

    @property
    def shape(self) -> tuple[int, ...]:
        axes, arrays = masks.axes(self.lifted), masks.arrays(self.lifted)
        shapes = {axes[name]: array.shape for name, array in arrays.items()}
        *leading, _, kv_len = shapes.get("bs") or shapes["bt"]
        return *leading, shapes.get("bt", (1,))[-1], kv_len

    def build(self) -> Array:
        return _additive(self.mask.to_dense(*self.shape[2:]), self.dtype)


def from_praxis(mask: AttenMask, query: Array, key: Array) -> Mask:
    """Reads an attention layer's `atten_mask`, in which a large negative number hides a key."""
    if isinstance(mask, (LazyMask, Mask)):
        return mask.mask if isinstance(mask, LazyMask) else masks.with_arrays(mask)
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


def to_praxis(mask: AttenMask, query: Array, key: Array) -> Array:
    """The `atten_mask` for a stock layer."""
    if not isinstance(mask, (LazyMask, Mask)):
        return widened(mask)
    allowed = from_praxis(mask, query, key).to_dense(query.shape[1], key.shape[1])
    return _additive(jnp.broadcast_to(allowed, (query.shape[0], *allowed.shape[1:])))


def _additive(allowed: Any, dtype: Any = jnp.float32) -> Array:
    return jnp.where(allowed, jnp.zeros((), dtype), py_utils.get_large_negative_number(dtype))
