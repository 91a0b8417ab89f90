"""Provides `attention_fn` for Flax's multi-head attention, in Linen and in NNX.

Importing this module also wraps Flax's `combine_masks`, so that `attention_fn` can learn the
position of the query while a layer decodes.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx
from flax.linen import dtypes
from jax import Array

from praxis_cudnn_attn.attention import distance, masks
from praxis_cudnn_attn.attention.api import dot_product_attention
from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.compat import changes

# Saved now, since a user may later replace Flax's functions with `attention_fn`.
_LINEN_ATTENTION = linen.dot_product_attention
_NNX_ATTENTION = nnx.dot_product_attention

# These say only how a kernel runs, so they can be ignored when Flax's own attention does.
_KERNEL_OPTIONS = {"backend", "attention_dtype", "max_segments", "sharding"}


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | DistanceBias | None = None,
    mask: "Array | Mask | _WhileDecoding | None" = None,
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
    mask_mod: Callable[..., Array] | None = None,
    local_window_size: Any = None,
    einsum_dot_general: Any = None,
    promote_dtype: Callable[..., Any] | None = None,
    **options: Any,
) -> Array:
    """Computes Flax's `dot_product_attention` on a fused kernel, with the softmax in float32.

    `mask` may be Flax's array, or a `Mask`, which keeps memory linear. What a kernel cannot do,
    such as `sow_weights`, is left to Flax's own function, and logged.

    Bind `structure`, `mask_mod`, `bias`, `local_window_size` and `options` with
    `functools.partial`. `structure` is a `Mask`, and `mask_mod` a mask function, which both apply
    together with `mask`. `options`, such as `score_mod`, go to this package's
    `dot_product_attention`. Flax overrides a bound `mask`, and NNX a bound `is_causal`, so give
    those to the layer's call.

    One query with an array for a mask is a step of decoding. It stands at the last key that has
    been written, and all that is bound applies to it as in the whole sequence.
    """
    if promote_dtype:
        query, key, value = promote_dtype((query, key, value), dtype=dtype)
    else:
        query, key, value = dtypes.promote_dtype(query, key, value, dtype=dtype)
    if not query.shape[:-3] == key.shape[:-3] == value.shape[:-3] or query.ndim < 3:
        raise ValueError(
            "Expected query, key and value as [batch…, length, heads, size], with the same batch "
            f"axes, got {query.shape}, {key.shape} and {value.shape}."
        )
    batch_shape = query.shape[:-3]
    q_len, kv_len = query.shape[-3], key.shape[-3]

    mask_structure, mask_array, written_keys = _unpack_mask(mask)
    structures = _collect_masks(
        structure,
        mask_structure,
        local_window_size=local_window_size,
        is_causal=is_causal,
        mask_mod=mask_mod,
    )
    if bias is not None and not isinstance(bias, DistanceBias):
        bias = _flatten_batch(bias, batch_shape)

    # What is bound describes the whole sequence, so a step of decoding takes its own row of it.
    if written_keys is not None and q_len == 1 < kv_len:
        positions = _last_written_key(written_keys, batch_shape, kv_len)
        structures = [_mask_for_step(part, positions, kv_len) for part in structures]
        bias = _bias_for_step(bias, positions, kv_len)
        query_lengths = options.get("query_seq_lengths")
        if query_lengths is not None:
            options["query_seq_lengths"] = jnp.asarray(query_lengths) - positions

    whole_mask = functools.reduce(operator.and_, structures)
    if mask_array is not None:
        allowed = _flatten_batch(jnp.asarray(mask_array) != 0, batch_shape)
        whole_mask = masks.limit_to_array(whole_mask, allowed)

    einsums = {
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
        "einsum_dot_general": einsum_dot_general,
    }
    einsums = {name: einsum for name, einsum in einsums.items() if einsum}
    reason = _why_not_fused(module, einsums, precision, query.dtype)
    if reason:
        _report_fallback(reason, options)
        dense_mask, dense_bias = _to_flax_arrays(whole_mask, bias, query, key)
        arguments = {
            "bias": dense_bias,
            "mask": dense_mask,
            "broadcast_dropout": broadcast_dropout,
            "dropout_rng": dropout_rng,
            "dropout_rate": dropout_rate,
            "deterministic": deterministic,
            "dtype": dtype,
            "precision": precision,
            "module": module,
            **einsums,
        }
        has_grouped_heads = query.shape[-2] != key.shape[-2]
        if isinstance(module, nnx.Module) or has_grouped_heads:
            return _NNX_ATTENTION(query, key, value, **arguments)
        return _LINEN_ATTENTION(
            query, key, value, force_fp32_for_softmax=force_fp32_for_softmax, **arguments
        )

    with _matmul_precision(precision):
        out: Array = dot_product_attention(
            _flatten_batch(query, batch_shape),
            _flatten_batch(key, batch_shape),
            _flatten_batch(value, batch_shape),
            bias,
            whole_mask,
            dropout_rate=0.0 if deterministic else dropout_rate,
            dropout_key=dropout_rng,
            broadcast_dropout=broadcast_dropout,
            **options,
        )
    return out.reshape(batch_shape + out.shape[1:])


def _flatten_batch(array: Array, batch_shape: tuple[int, ...]) -> Array:
    """Merges an array's batch axes into one, which has size 1 if all rows share the array."""
    array = jnp.asarray(array)
    missing_axes = len(batch_shape) + 3 - array.ndim
    array = array.reshape((1,) * missing_axes + array.shape)
    if math.prod(array.shape[:-3]) != 1:
        array = jnp.broadcast_to(array, batch_shape + array.shape[-3:])
    return array.reshape(-1, *array.shape[-3:])


def _unflatten_batch(array: Array, batch_shape: tuple[int, ...]) -> Array:
    """Splits the first axis into the batch axes, which have size 1 if all rows share the array."""
    leading = batch_shape if len(array) > 1 else (1,) * len(batch_shape)
    return array.reshape(leading + array.shape[1:])


def _collect_masks(
    bound: Mask | None,
    from_call: Mask | None,
    *,
    local_window_size: Any,
    is_causal: bool,
    mask_mod: Callable[..., Array] | None,
) -> list[Mask]:
    """Returns one or more masks that together express all of these arguments.

    The window, causality and `mask_mod` have no query offset of their own, so they use that of the
    first mask that has one.
    """
    structures = [masks.with_arrays(mask) for mask in (bound, from_call) if mask is not None]
    if not structures:
        # While decoding, this mask's offset will place the query for a bias or a function.
        structures = [Mask()]
    with_offset = (index for index, mask in enumerate(structures) if mask.q_offset is not None)
    leader = next(with_offset, 0)

    structures[leader] = masks.limit_to_window(
        structures[leader], masks.local_window(local_window_size)
    )
    if is_causal:
        structures[leader] = masks.limit_to_window(structures[leader], (None, 0))
    if mask_mod is not None:
        structures.append(Mask(mask_mod=mask_mod, q_offset=structures[leader].q_offset))
    return structures


def _matmul_precision(precision: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns a context that makes Flax's `precision`, if there is one, JAX's default."""
    if not precision:
        return contextlib.nullcontext()
    return jax.default_matmul_precision(jax.lax.Precision(precision).name.lower())


def _why_not_fused(module: Any, einsums: dict[str, Any], precision: Any, dtype: Any) -> str | None:
    """Returns the reason why this call needs Flax's own attention, or None if a kernel will do."""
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


def _report_fallback(reason: str, options: dict[str, Any]) -> None:
    """Logs that Flax's own attention runs, and raises if it would drop one of the options."""
    log_once(logging.WARNING, f"attention_fn runs Flax's own T×S attention, since {reason}.")
    if options.keys() - _KERNEL_OPTIONS:
        raise ValueError(
            f"Flax's own attention is needed, since {reason}, and it lacks {min(options)}."
        )


def _to_flax_arrays(
    mask: Mask, bias: Array | DistanceBias | None, query: Array, key: Array
) -> tuple[Array, Array | None]:
    """Returns the mask and the bias as the dense arrays that Flax's own attention takes."""
    batch_shape = query.shape[:-3]
    batch = math.prod(batch_shape)
    heads = query.shape[-2]
    q_len, kv_len = query.shape[-3], key.shape[-3]

    sizes = {"batch": batch, "heads": heads} if mask.mask_mod else {}
    dense_mask = _unflatten_batch(mask.to_dense(q_len, kv_len, **sizes), batch_shape)
    if bias is None:
        return dense_mask, None
    if isinstance(bias, DistanceBias):
        bias = distance.check_and_convert(bias, batch, heads, q_len, kv_len)
        if bias.q_positions is None:
            bias = dataclasses.replace(bias, q_positions=masks.positions(mask, q_len))
        bias = bias.to_dense(q_len, kv_len)
    return dense_mask, _unflatten_batch(bias, batch_shape)


def _last_written_key(written_keys: Array, batch_shape: tuple[int, ...], kv_len: int) -> Array:
    """Returns the index of each row's last written key, which is the position of its query."""
    key_index = jnp.arange(kv_len, dtype=jnp.int32)[None, None, None]
    is_written = _flatten_batch(written_keys, batch_shape) != 0
    return jnp.max(jnp.where(is_written, key_index, 0), axis=(1, 2, 3))


def _take_query(array: Any, axis: int, positions: Array, length: int) -> Array:
    """Takes each row's slice at its query's position, if `axis` covers the whole sequence."""
    array = jnp.asarray(array)
    if array.shape[axis] != length:
        return array
    index = positions.reshape(-1, *[1] * (array.ndim - 1))
    return jnp.take_along_axis(array, index, axis, mode="clip")


def _mask_for_step(mask: Mask, positions: Array, length: int) -> Mask:
    """Cuts a mask over the whole sequence down to one query a row, at `positions`."""

    def cut(array: Any, axes: str) -> Any:
        return _take_query(array, axes.index("t"), positions, length) if "t" in axes else array

    mask = masks.map_arrays(masks.with_key_ids(mask), cut)
    return mask if mask.q_offset is not None else dataclasses.replace(mask, q_offset=positions)


def _bias_for_step(bias: Any, positions: Array, length: int) -> Array | DistanceBias | None:
    """Cuts a bias over the whole sequence down to one query a row, at `positions`."""
    if bias is None:
        return None
    if not isinstance(bias, DistanceBias):
        return _take_query(bias, 2, positions, length)
    if bias.q_positions is None:
        return bias
    q_positions = jnp.atleast_2d(jnp.asarray(bias.q_positions))
    return dataclasses.replace(bias, q_positions=_take_query(q_positions, 1, positions, length))


# A decoding layer of Flax calls `combine_masks(the caller's mask, the keys written so far)`, and
# passes only the result to `attention_fn`. The wrapper below keeps the second argument too, since
# it tells the position of the query.


class _WhileDecoding(NamedTuple):
    """What the wrapped `combine_masks` returns if the caller's mask is a `Mask`."""

    mask: Mask
    written: Array


# For any other mask, the wrapper must return a plain array. The written keys are then kept here,
# by that array's id, for as long as the array lives.
_written_keys: dict[int, Array] = {}


def _unpack_mask(mask: Any) -> tuple[Mask | None, Array | None, Array | None]:
    """Splits Flax's `mask` argument into a `Mask`, an array, and the keys written so far.

    An array for which no written keys were kept stands for them itself.
    """
    if isinstance(mask, _WhileDecoding):
        return mask.mask, mask.written, mask.written
    if isinstance(mask, Mask):
        return mask, None, None
    return None, mask, _written_keys.get(id(mask), mask)


def _keeping_written_keys(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps Flax's `combine_masks`, so that `_unpack_mask` can recover its second argument."""

    @functools.wraps(stock)
    def combine_masks(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 2 or any(arg is None for arg in args):
            return stock(*args, **kwargs)
        mask, written = args
        if isinstance(mask, Mask):
            return _WhileDecoding(mask, written)
        combined = stock(mask, written, **kwargs)
        _written_keys[id(combined)] = written
        weakref.finalize(combined, _written_keys.pop, id(combined), None)
        return combined

    return combine_masks


changes.put("flax.linen.attention.combine_masks", _keeping_written_keys(linen.combine_masks))
changes.put("flax.nnx.nn.attention.combine_masks", _keeping_written_keys(nnx.combine_masks))
