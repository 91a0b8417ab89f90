"""Masks made from other masks."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from praxis_cudnn_attn.attention.masks.mask import Mask, Window, key_ids, key_padding, map_arrays


def with_key_ids(mask: Mask) -> Mask:
    """Gives the keys ids of their own, so that the two sides can be cut apart."""
    if mask.segment_ids is None:
        return mask
    return dataclasses.replace(mask, kv_segment_ids=key_ids(mask))


def hide_keys(mask: Mask, hidden: Bool[Array, "#B S"]) -> Mask:
    padding = hidden if mask.kv_padding is None else mask.kv_padding | hidden
    return dataclasses.replace(mask, kv_padding=padding)


def shortened(mask: Mask, lengths: Int[Array, " #B"]) -> Mask:
    """The mask, with at most this many keys in each row."""
    if mask.kv_lengths is not None:
        lengths = jnp.minimum(mask.kv_lengths, lengths)
    return dataclasses.replace(mask, kv_lengths=lengths)


def lengths_as_padding(mask: Mask, kv_len: int) -> Mask:
    """For code that moves keys about, which a length cannot follow."""
    return dataclasses.replace(mask, kv_padding=key_padding(mask, kv_len), kv_lengths=None)


def hide_queries(mask: Mask, hidden: Bool[Array, "#B T"]) -> Mask:
    padding = hidden if mask.q_padding is None else mask.q_padding | hidden
    return dataclasses.replace(mask, q_padding=padding)


def within_array(mask: Mask, allowed: Bool[Array, "#B #N #T #S"]) -> Mask:
    return dataclasses.replace(mask, dense=allowed if mask.dense is None else mask.dense & allowed)


def within(mask: Mask, window: Window | None) -> Mask:
    """The mask, limited to `window` too."""
    if window is None:
        return mask
    left, right = (
        min((side for side in sides if side is not None), default=None)
        for sides in zip(window, mask.window or (None, None), strict=True)
    )
    return dataclasses.replace(mask, window=(left, right))


def split_prefix(mask: Mask) -> tuple[Mask, Mask]:
    """Two masks with no prefix and no key in common: the prefix's keys, and the others."""
    assert mask.prefix is not None
    plain = dataclasses.replace(mask, prefix=None)
    prefix_keys = dataclasses.replace(hide_keys(plain, ~mask.prefix), causal=False)
    return prefix_keys, hide_keys(plain, mask.prefix)


def tile(mask: Mask, q_start: Array | int, q_len: int, kv_start: Array | int, kv_len: int) -> Mask:
    """The mask of a rectangle of queries and keys."""
    spans = {"t": (q_start, q_len), "s": (kv_start, kv_len)}

    def cut(array: Array, axes: str) -> Array:
        for axis, letter in enumerate(axes):
            if letter in spans:
                array = lax.dynamic_slice_in_dim(array, *spans[letter], axis)
        return array

    if mask.kv_lengths is not None:
        mask = dataclasses.replace(mask, kv_lengths=mask.kv_lengths - kv_start)
    return shifted(map_arrays(with_key_ids(mask), cut), q_start - kv_start)


def shifted(mask: Mask, distance: Array | int) -> Mask:
    """The mask with its queries `distance` further along the keys."""
    offset = jnp.zeros(1, jnp.int32) if mask.q_offset is None else mask.q_offset
    return dataclasses.replace(mask, q_offset=offset + jnp.int32(distance))


def extended(mask: Mask, lengths: tuple[int, int], new_lengths: tuple[int, int]) -> Mask:
    """The mask with queries and keys added at the end. Nothing sees the added keys."""
    if lengths == new_lengths:
        return mask
    extra = {letter: new - old for letter, old, new in zip("ts", lengths, new_lengths, strict=True)}
    longer = map_arrays(
        with_key_ids(mask),
        lambda array, axes: jnp.pad(array, [(0, extra.get(letter, 0)) for letter in axes]),
    )
    return hide_keys(longer, jnp.arange(new_lengths[1])[None] >= lengths[1])


def with_batch(mask: Mask, batch: int) -> Mask:
    """Broadcasts every array but `dense`, which is too large, to the full batch."""
    return map_arrays(
        mask,
        lambda array, axes: (
            array
            if axes == "bnts" or array.shape[0] == batch
            else jnp.broadcast_to(array, (batch, *array.shape[1:]))
        ),
    )
