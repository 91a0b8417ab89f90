"""`attention_fn` for Flax's multi-head attention, in Linen and in NNX."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from flax.linen import dtypes
from jax import Array

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.api import dot_product_attention
from praxis_cudnn_attn.attention.log import log_once
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.compat import changes

# Flax's own, before a user's patch can make them this function.
_LINEN, _NNX = linen.dot_product_attention, nnx.dot_product_attention


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | Mask | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    is_causal: bool = False,
    *,
    structure: Mask | None = None,
    einsum_dot_general: Any = None,
    promote_dtype: Callable[..., Any] | None = None,
    **options: Any,
) -> Array:
    """Flax's `dot_product_attention`, fused. Its softmax is always in float32.

    `mask` may be Flax's array, or a `Mask`, which keeps memory linear. What a kernel cannot do,
    such as `sow_weights`, is left to Flax's own function, and logged.

    Bind `structure` and `options` with `functools.partial`. `structure` is a `Mask` that applies
    together with `mask`. Do not bind `mask` or `is_causal`: Flax passes its own in their place.
    `options` go to this package's `dot_product_attention`.
    """
    promote = promote_dtype or (lambda arrays, dtype: dtypes.promote_dtype(*arrays, dtype=dtype))
    query, key, value = promote((query, key, value), dtype=dtype)
    if not query.shape[:-3] == key.shape[:-3] == value.shape[:-3] or query.ndim < 3:
        raise ValueError(
            "Expected query, key and value as [batch…, length, heads, size], with the same batch "
            f"axes, got {query.shape}, {key.shape} and {value.shape}."
        )
    batch, q_len, kv_len = query.shape[:-3], query.shape[-3], key.shape[-3]

    def one_batch_axis(array: Array) -> Array:
        array = jnp.asarray(array)
        array = array.reshape((1,) * (query.ndim - array.ndim) + array.shape)
        if math.prod(array.shape[:-3]) != 1:
            array = jnp.broadcast_to(array, batch + array.shape[-3:])
        return array.reshape(-1, *array.shape[-3:])

    own, array = (mask, None) if isinstance(mask, Mask) else (None, mask)
    if isinstance(mask, _WhileDecoding):
        own, array = mask
    allowed = None if array is None else one_batch_axis(jnp.asarray(array) != 0)
    joined = _joined([one for one in (structure, own) if one], allowed, q_len, kv_len)
    joined = masks.within(joined, (None, 0)) if is_causal else joined

    einsums = {
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
        "einsum_dot_general": einsum_dot_general,
    }
    einsums = {name: einsum for name, einsum in einsums.items() if einsum}
    if reason := _why_not_fused(module, einsums, precision, query.dtype):
        log_once(logging.WARNING, f"attention_fn runs Flax's own T×S attention, since {reason}.")
        if options.keys() - {"backend", "attention_dtype", "max_segments", "sharding"}:
            raise ValueError(
                f"Flax's own attention is needed, since {reason}, and it lacks {min(options)}."
            )
        dense = joined.to_dense(q_len, kv_len)
        dense = dense.reshape((batch if len(dense) > 1 else (1,) * len(batch)) + dense.shape[1:])
        shared = bias, dense, broadcast_dropout, dropout_rng, dropout_rate, deterministic, dtype
        if isinstance(module, nnx.Module) or query.shape[-2] != key.shape[-2]:
            return _NNX(query, key, value, *shared, precision, module, **einsums)
        return _LINEN(
            query, key, value, *shared, precision, module, force_fp32_for_softmax, **einsums
        )

    name = precision and jax.lax.Precision(precision).name.lower()
    with jax.default_matmul_precision(name) if name else contextlib.nullcontext():
        out: Array = dot_product_attention(
            one_batch_axis(query),
            one_batch_axis(key),
            one_batch_axis(value),
            None if bias is None else one_batch_axis(bias),
            joined,
            dropout_rate=0.0 if deterministic else dropout_rate,
            dropout_key=dropout_rng,
            broadcast_dropout=broadcast_dropout,
            **options,
        )
    return out.reshape(batch + out.shape[1:])


def _why_not_fused(module: Any, einsums: dict[str, Any], precision: Any, dtype: Any) -> str | None:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return "no kernel takes complex numbers"
    if module is not None:
        return "sow_weights asks for the weights, which a kernel never builds"
    if einsums:
        return f"a kernel would skip {min(einsums)}"
    try:
        jax.lax.Precision(precision)
    except ValueError:
        return f"a kernel has no precision {precision}"
    return None


def _joined(structures: list[Mask], allowed: Array | None, q_len: int, kv_len: int) -> Mask:
    """All of these masks at once. Only the first stays structure."""
    structures = [masks.with_arrays(one) for one in structures]
    if allowed is not None and q_len == 1 < kv_len:
        # Flax is decoding, and its mask ends at the token that it has just added to its cache.
        index = jnp.arange(kv_len, dtype=jnp.int32)[None, None, None]
        position = jnp.max(jnp.where(allowed, index, 0))
        structures = [_at(one, position, kv_len) for one in structures]
    first, *others = structures or [Mask()]
    for array in (*(one.to_dense(q_len, kv_len) for one in others), allowed):
        first = first if array is None else masks.within_array(first, array)
    return first


def _at(mask: Mask, position: Array, length: int) -> Mask:
    """One query's row of a mask that is for the whole sequence."""

    def cut(array: Array, axes: str) -> Array:
        if "t" not in axes or array.shape[axes.index("t")] != length:
            return array
        return jax.lax.dynamic_slice_in_dim(array, position, 1, axes.index("t"))

    mask = masks.map_arrays(masks.with_key_ids(mask), cut)
    return mask if mask.q_offset is not None else dataclasses.replace(mask, q_offset=position[None])


class _WhileDecoding(tuple[Mask, Array]):
    """The caller's `Mask`, and the array by which Flax hides the empty part of its cache."""


def _passing_a_mask_on(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def combine_masks(*given: Any, **options: Any) -> Any:
        if len(given) == 2 and isinstance(given[0], Mask):
            return _WhileDecoding(given)
        return stock(*given, **options)

    return combine_masks


changes.put("flax.linen.attention.combine_masks", _passing_a_mask_on(linen.combine_masks))
changes.put("flax.nnx.nn.attention.combine_masks", _passing_a_mask_on(nnx.combine_masks))
