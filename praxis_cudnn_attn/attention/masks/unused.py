"""Which keys no query sees. Such a slot may hold anything, NaN too, and must change no result.

A weight of 0 does not cancel a NaN, so every backend loads these keys as zeros, or makes sure
that they are harmless. A `mask_mod` is not known here, and its backends ask it tile by tile.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from praxis_cudnn_attn.attention.masks import ranges
from praxis_cudnn_attn.attention.masks.mask import Mask, key_padding, labels, parts
from praxis_cudnn_attn.attention.masks.ranges import Ranges

_KEY_PADDING = frozenset({"kv_padding", "kv_lengths"})
_SHOW_THE_DIAGONAL = frozenset({"causal", "window", "prefix", "segment_ids"})


def only_padding(mask: Mask, q_len: int, kv_len: int) -> bool:
    """Whether, whatever the data, some query sees each key that is not padding."""
    others = parts(mask) - _KEY_PADDING
    return not others or (others <= _SHOW_THE_DIAGONAL and q_len >= kv_len)


def keys(mask: Mask, batch: int, q_len: int, kv_len: int) -> Bool[Array, "#B #N S"] | None:
    """True where no query of a head sees the key. None if there can be no such key."""
    padding = key_padding(mask, kv_len)
    if only_padding(mask, q_len, kv_len):
        return None if padding is None else padding[:, None]
    if mask.dense is not None or (mask.segment_ids is not None and q_len <= ranges.FEW_QUERIES):
        # From the bits, so that XLA need not keep the mask as a whole array.
        bits = jnp.packbits(mask.to_dense(q_len, kv_len), axis=-1, bitorder="little")
        is_seen = jnp.unpackbits(lax.reduce_or(bits, [2]), axis=-1, bitorder="little")
        return is_seen[..., :kv_len] == 0
    reach = ranges.by_position(mask, batch, q_len, kv_len)
    if mask.segment_ids is not None:
        is_used = _has_its_label_within(reach, *labels(mask, batch, q_len, kv_len))
    elif mask.q_padding is not None:
        before = jnp.pad(jnp.cumsum(~mask.q_padding, axis=1, dtype=jnp.int32), ((0, 0), (1, 0)))
        first, end = (jnp.take_along_axis(before, at, 1, mode="clip") for at in reach[:2])
        is_used = end > first
    else:
        is_used = reach.live
    return (~is_used if padding is None else ~is_used | padding)[:, None]


def _has_its_label_within(reach: Ranges, q_labels: Array, kv_labels: Array) -> Bool[Array, "B S"]:
    """Sorts both sides by label and place, so that a key's first query is the next one after it."""
    kv_len = kv_labels.shape[1]
    label = jnp.concatenate([kv_labels, q_labels], axis=1)
    index = lax.broadcasted_iota(jnp.int32, label.shape, 1)
    place = jnp.concatenate([reach.start, index[:, kv_len:] - kv_len], axis=1)
    label, place, origin = lax.sort((label, place, index), num_keys=3, is_stable=False)
    size = label.shape[1]
    following = lax.cummin(jnp.where(origin >= kv_len, index, size), axis=1, reverse=True)
    its_label, its_place = (
        jnp.take_along_axis(one, following, axis=1, mode="clip") for one in (label, place)
    )
    first_query = jnp.where((following < size) & (its_label == label), its_place, size)

    @jax.vmap
    def in_key_order(values: Array, key: Array) -> Array:
        return jnp.zeros_like(values, shape=kv_len).at[key].max(values, mode="drop")

    return in_key_order(first_query, origin) < reach.end
