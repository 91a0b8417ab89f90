"""Checks a caller's mask, and rewrites it in the one form that backends expect."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn.attention.masks.mask import (
    Mask,
    Window,
    arrays,
    axes,
    checked_window,
    hide_keys,
    joined_masks,
    key_ids,
    map_arrays,
    window_sides,
    with_batch,
    with_int32_ids,
)

_LARGEST_ID = 2**31 - 3  # the kernels mark padding with ids beyond it


def canonical(mask: Mask, batch: int, heads: int, q_len: int, kv_len: int) -> Mask:
    """Returns the same mask in canonical form, and raises if it does not fit these sizes.

    Afterwards integers are int32, and every array but `dense` has a full batch axis. `dense` is
    full along T and S, and may keep size 1 along B and N. A window holds only the sides that can
    hide a key.
    """
    _check(mask, sizes={"b": batch, "n": heads, "t": q_len, "s": kv_len})
    mask = _simplify_window(mask, q_len, kv_len)
    mask = map_arrays(mask, lambda array, _: jnp.asarray(array))
    mask = with_int32_ids(mask)
    mask = _with_int32_offset(mask, q_len, kv_len)
    if mask.kv_lengths is not None:
        mask = dataclasses.replace(mask, kv_lengths=_clip_to_int32(mask.kv_lengths, 0, kv_len))
    if mask.dense is not None and mask.dense.shape[1:3] == (1, 1):
        # An array that is the same for all heads and queries is only padding of the keys.
        hidden = jnp.broadcast_to(~mask.dense[:, 0, 0], (batch, kv_len))
        mask = hide_keys(dataclasses.replace(mask, dense=None), hidden)
    if mask.dense is not None:
        dense = jnp.broadcast_to(mask.dense, (*mask.dense.shape[:2], q_len, kv_len))
        mask = dataclasses.replace(mask, dense=dense)
    return with_batch(mask, batch)


def local_window(size: Any) -> Window | None:
    """Returns the window that `jax.nn`'s `local_window_size` means. One number is both sides."""
    if size is None:
        return None
    is_one_number = not isinstance(size, (list, tuple)) and np.ndim(size) == 0
    return checked_window("local_window_size", (size, size) if is_one_number else size)


def _with_int32_offset(mask: Mask, q_len: int, kv_len: int) -> Mask:
    if mask.q_offset is None:
        return mask
    left, right = window_sides(mask)
    # An offset beyond these limits gives the same mask as the limit, and could overflow.
    lowest = -q_len - (right or 0)
    highest = kv_len + (left or 0)
    return dataclasses.replace(mask, q_offset=_clip_to_int32(mask.q_offset, lowest, highest))


def _clip_to_int32(integers: Any, lowest: int, highest: int) -> jax.Array:
    """Clips integers of any dtype, even one that cannot hold the limits, and casts them."""
    limits = jnp.iinfo(integers.dtype)
    return jnp.clip(integers, max(lowest, limits.min), min(highest, limits.max)).astype(jnp.int32)


def _check(mask: Mask, sizes: dict[str, int]) -> None:
    """Raises unless the mask, and any that `&` or `|` put in it, is valid for these axis sizes."""
    for name, array in arrays(mask).items():
        _check_shape(name, array, axes(mask)[name], sizes)
        _check_values(name, array)

    if mask.segment_ids is None and mask.kv_segment_ids is not None:
        raise ValueError("Mask.kv_segment_ids is set without segment_ids. Set both.")
    if mask.segment_ids is not None and key_ids(mask).shape[1] != sizes["s"]:
        raise ValueError(
            f"There are {sizes['t']} queries and {sizes['s']} keys, so Mask.segment_ids cannot "
            "serve both. Set kv_segment_ids too."
        )
    if mask.window is not None:
        checked_window("Mask.window", mask.window)

    joined = joined_masks(mask)
    if joined is None:
        return
    if joined.q_offset is None and mask.q_offset is not None:
        # An offset that was set after `&` or `|` picks its queries out of the whole sequence.
        sizes = sizes | {"t": sizes["s"]}
    for inner in joined.masks:
        _check(inner, sizes)


def _check_shape(name: str, array: Any, letters: str, sizes: dict[str, int]) -> None:
    """Raises unless each axis of a field has its full size, or may be broadcast and has size 1."""
    expected = tuple(sizes[letter] for letter in letters)
    may_be_one = letters if name == "dense" else "b"
    fits = len(array.shape) == len(letters) and all(
        size == sizes[letter] or (size == 1 and letter in may_be_one)
        for size, letter in zip(array.shape, letters, strict=True)
    )
    if not fits:
        raise ValueError(
            f"Expected Mask.{name} of shape [{','.join(letters.upper())}] = {expected}, "
            f"got {array.shape}."
        )


def _check_values(name: str, array: Any) -> None:
    """Raises if a field has the wrong kind of dtype, or holds NumPy integers that are too large."""
    holds_integers = name in ("segment_ids", "kv_segment_ids", "q_offset", "kv_lengths")
    if not jnp.issubdtype(array.dtype, jnp.integer if holds_integers else jnp.bool):
        kind = "integers" if holds_integers else "booleans"
        raise ValueError(f"Expected Mask.{name} to hold {kind}, got {array.dtype}. Cast it.")
    # JAX would silently truncate NumPy's 64-bit integers to 32 bits.
    if holds_integers and isinstance(array, np.ndarray) and array.dtype.itemsize > 4:
        too_large = array[(array > _LARGEST_ID) | (array < -_LARGEST_ID)]
        if too_large.size:
            raise ValueError(
                f"Expected Mask.{name} to lie between ±(2³¹-3), got {too_large[0]}. "
                "Use smaller numbers: ids need only differ within a row."
            )


def _simplify_window(mask: Mask, q_len: int, kv_len: int) -> Mask:
    """Drops each side of the window that hides nothing, and writes a right side of 0 as causal."""
    left, right = window_sides(mask)
    causal = bool(mask.causal) or right == 0
    # A prefix is exempt from `causal`, but not from a window that ends at the query.
    prefix = mask.prefix if mask.causal and right != 0 else None
    if causal and prefix is None:
        right = None
    if mask.q_offset is None:
        if left is not None and left >= q_len - 1:
            left = None
        if right is not None and right >= kv_len - 1:
            right = None
    window = None if left is None and right is None else (left, right)
    return dataclasses.replace(mask, causal=causal, prefix=prefix, window=window)
