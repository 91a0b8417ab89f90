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
    joined_in,
    key_ids,
    map_arrays,
    window_sides,
    with_batch,
    with_int32_ids,
)

_LARGEST_ID = 2**31 - 3  # the kernels mark padding with ids beyond it


def canonical(mask: Mask, batch: int, heads: int, q_len: int, kv_len: int) -> Mask:
    """The same mask in canonical form. Raises if it does not fit these sizes.

    Afterwards every array has a full batch axis, and integers are int32. `dense` is full along T
    and S, and may keep size 1 along B and N. A window holds only the sides that can hide a key.
    """
    sizes = {"b": batch, "n": heads, "t": q_len, "s": kv_len}
    _check(mask, sizes)
    mask = _simplify_window(mask, q_len, kv_len)
    mask = map_arrays(mask, lambda array, _: jnp.asarray(array))
    mask = _with_int32_offset(with_int32_ids(mask), q_len, kv_len)
    if mask.kv_lengths is not None:
        mask = dataclasses.replace(mask, kv_lengths=_clipped(mask.kv_lengths, 0, kv_len))
    if mask.dense is not None and mask.dense.shape[1:3] == (1, 1):
        hidden = jnp.broadcast_to(~mask.dense[:, 0, 0], (batch, kv_len))
        mask = hide_keys(dataclasses.replace(mask, dense=None), hidden)
    if mask.dense is not None:
        dense = jnp.broadcast_to(mask.dense, (*mask.dense.shape[:2], q_len, kv_len))
        mask = dataclasses.replace(mask, dense=dense)
    return with_batch(mask, batch)


def local_window(size: Any) -> Window | None:
    """The window that `jax.nn`'s `local_window_size` means. One number stands for both sides."""
    if size is None:
        return None
    is_one_number = not isinstance(size, (list, tuple)) and np.ndim(size) == 0
    return checked_window("local_window_size", (size, size) if is_one_number else size)


def _with_int32_offset(mask: Mask, q_len: int, kv_len: int) -> Mask:
    if (offset := mask.q_offset) is None:
        return mask
    # An offset beyond these limits gives the same mask as the limit, and could overflow.
    left, right = (side or 0 for side in window_sides(mask))
    return dataclasses.replace(mask, q_offset=_clipped(offset, -q_len - right, kv_len + left))


def _clipped(integers: Any, lowest: int, highest: int) -> jax.Array:
    limits = jnp.iinfo(integers.dtype)
    return jnp.clip(integers, max(lowest, limits.min), min(highest, limits.max)).astype(jnp.int32)


def _check(mask: Mask, sizes: dict[str, int]) -> None:
    for name, array in arrays(mask).items():
        letters = axes(mask)[name]
        expected = tuple(sizes[letter] for letter in letters)
        may_be_one = letters if name == "dense" else "b"
        if len(array.shape) != len(letters) or not all(
            size == sizes[letter] or (size == 1 and letter in may_be_one)
            for size, letter in zip(array.shape, letters, strict=True)
        ):
            raise ValueError(
                f"Expected Mask.{name} of shape [{','.join(letters.upper())}] = {expected}, "
                f"got {array.shape}."
            )
        integral = name in ("segment_ids", "kv_segment_ids", "q_offset", "kv_lengths")
        if not jnp.issubdtype(array.dtype, jnp.integer if integral else jnp.bool):
            kind = "integers" if integral else "booleans"
            raise ValueError(f"Expected Mask.{name} to hold {kind}, got {array.dtype}. Cast it.")
        # JAX would silently truncate NumPy's 64-bit integers to 32 bits.
        if integral and isinstance(array, np.ndarray) and array.dtype.itemsize > 4:
            beyond = array[(array > _LARGEST_ID) | (array < -_LARGEST_ID)]
            if beyond.size:
                raise ValueError(
                    f"Expected Mask.{name} to lie between ±(2³¹-3), got {beyond[0]}. "
                    "Use smaller numbers: ids need only differ within a row."
                )
    if mask.segment_ids is None and mask.kv_segment_ids is not None:
        raise ValueError("Mask.kv_segment_ids is set without segment_ids. Set both.")
    if mask.segment_ids is not None and key_ids(mask).shape[1] != sizes["s"]:
        raise ValueError(
            f"There are {sizes['t']} queries and {sizes['s']} keys, so Mask.segment_ids cannot "
            "serve both. Set kv_segment_ids too."
        )
    if mask.window is not None:
        checked_window("Mask.window", mask.window)
    if joined := joined_in(mask):
        # An offset that was set after `&` or `|` picks its queries out of the whole sequence.
        is_whole = joined.q_offset is None and mask.q_offset is not None
        for inner in joined.masks:
            _check(inner, sizes | {"t": sizes["s"]} if is_whole else sizes)


def _simplify_window(mask: Mask, q_len: int, kv_len: int) -> Mask:
    left, right = window_sides(mask)
    causal = bool(mask.causal) or right == 0
    prefix = mask.prefix if mask.causal and right != 0 else None
    if causal and prefix is None:
        right = None
    if mask.q_offset is None:
        left = None if left is None or left >= q_len - 1 else left
        right = None if right is None or right >= kv_len - 1 else right
    window = None if left is None and right is None else (left, right)
    return dataclasses.replace(mask, causal=causal, prefix=prefix, window=window)
