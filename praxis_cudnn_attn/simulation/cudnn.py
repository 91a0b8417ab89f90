"""Emulates JAX's two cuDNN primitives, by giving each a lowering for the CPU.

The emulator shares no code with the backends, so it cannot share their mistakes. It keeps cuDNN's
rounding and its refusals, and puts NaN in every part of a result that cuDNN may leave unwritten.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import mlir

from praxis_cudnn_attn.attention.common.strictness import usual_promotion
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.compat import changes
from praxis_cudnn_attn.compat.private import Private

_BTNH = 0  # JAX's number for the layout [B,T,N,H]
_NO_LIMIT = 2**30  # the length of a row that has no padding


def register() -> None:
    """Gives the forward and the backward primitive their lowerings for the CPU."""
    for name, function in (("fwd", _forward), ("bwd", _backward)):
        primitive = Private(changes.CUDNN, f"_dot_product_attention_{name}_p")
        changes.record(str(primitive))
        mlir.register_lowering(
            primitive.get(), mlir.lower_fun(usual_promotion()(function)), platform="cpu"
        )


class _Inside(NamedTuple):
    """True for the positions that lie within their row's length."""

    queries: Array  # [B,T]
    keys: Array  # [B,S]


def _forward(
    query: Array,
    key: Array,
    value: Array,
    bias: Array,
    q_lengths: Array,
    kv_lengths: Array,
    q_offsets: Array,
    *unused: Array,
    is_training: bool,
    **settings: Any,
) -> list[Array]:
    """Returns the output, and in training the log-sum-exp. The arguments are the primitive's."""
    _refuse_unsupported_call(query, key, q_offsets, settings)
    logits, inside = _masked_logits(query, key, bias, q_lengths, kv_lengths, settings)
    peak = logits.max(axis=-1, keepdims=True)
    weights = jnp.exp(logits - peak)
    total = weights.sum(axis=-1, keepdims=True)

    out = _product("bnts,bsnh->btnh", weights.astype(value.dtype), _repeat_heads(value, query))
    out = _nan_outside(out / total.swapaxes(1, 2), inside.queries).astype(query.dtype)
    if not is_training:
        return [out]

    is_written = inside.queries[:, None]
    lse = (peak + jnp.log(total))[..., 0]
    return [out, jnp.where(is_written, lse, jnp.nan)]


def _backward(
    query: Array,
    key: Array,
    value: Array,
    bias: Array,
    q_lengths: Array,
    kv_lengths: Array,
    q_offsets: Array,
    kv_offsets: Array,
    key_page_table: Array,
    value_page_table: Array,
    lse: Array,
    out: Array,
    d_out: Array,
    **settings: Any,
) -> list[Array]:
    """Returns the gradients of the query, key and value, and that of the bias if it is wanted.

    The arguments are the primitive's.
    """
    if query.shape[3] > 128 and current_target().capability >= (10, 0):
        raise NotImplementedError("On Blackwell, cuDNN's backward pass takes heads up to 128.")
    _refuse_unsupported_call(query, key, q_offsets, settings)

    logits, inside = _masked_logits(query, key, bias, q_lengths, kv_lengths, settings)
    is_hidden = jnp.isneginf(logits)
    probs = jnp.where(is_hidden, 0, jnp.exp(logits - lse[..., None]))
    delta = _product("btnh,btnh->bnt", out, d_out)[..., None]
    d_probs = _product("btnh,bsnh->bnts", d_out, _repeat_heads(value, query))
    d_logits = jnp.where(is_hidden, 0, probs * (d_probs - delta))
    d_products = (settings["scale"] * d_logits).astype(query.dtype)

    def sum_over_queries(weights: Array, rows: Array) -> Array:
        by_query_head = _round_to(_product("bnts,btnh->bsnh", weights, rows), query.dtype)
        by_key_head = by_query_head.reshape(*key.shape[:3], -1, rows.shape[3]).sum(axis=3)
        return _nan_outside(by_key_head, inside.keys)

    d_query = _product("bnts,bsnh->btnh", d_products, _repeat_heads(key, query))
    d_query = _nan_outside(d_query, inside.queries)
    d_key = sum_over_queries(d_products, query)
    d_value = sum_over_queries(probs.astype(query.dtype), d_out)
    grads = [d_query, d_key, d_value]

    _, wants_bias_gradient = settings["variadic_args"]
    if wants_bias_gradient:
        if bias.dtype != query.dtype:
            raise NotImplementedError("cuDNN writes the bias's gradient in the queries' dtype.")
        shared_axes = [axis for axis in (0, 1) if bias.shape[axis] == 1]
        is_unwritten = is_hidden.all(axis=shared_axes, keepdims=True)
        d_bias = _round_to(d_logits, query.dtype).sum(axis=shared_axes, keepdims=True)
        grads.append(jnp.where(is_unwritten, jnp.nan, d_bias))
    return [grad.astype(query.dtype) for grad in grads]


def _refuse_unsupported_call(
    query: Array, key: Array, q_offsets: Array, settings: dict[str, Any]
) -> None:
    """Raises for a call that the emulator cannot make, or that cuDNN would refuse."""
    is_packed = q_offsets.ndim == 2
    if settings["dropout_rate"] or settings["layout"] != _BTNH or is_packed:
        raise NotImplementedError("The emulator has no dropout, and only the unpacked BTNH layout.")

    has_lengths = "PADDING" in settings["mask_type"].name
    if settings["sliding_window_length"] and query.shape[1] > key.shape[1] and not has_lengths:
        raise NotImplementedError("cuDNN refuses a window with more queries than keys.")


def _masked_logits(
    query: Array,
    key: Array,
    bias: Array,
    q_lengths: Array,
    kv_lengths: Array,
    settings: dict[str, Any],
) -> tuple[Array, _Inside]:
    """Returns the `[B,N,T,S]` logits, minus infinity where hidden, and the positions in use."""
    mask_type = settings["mask_type"].name
    window = settings["sliding_window_length"]
    has_bias, _ = settings["variadic_args"]

    def is_inside(rows: Array, lengths: Array) -> Array:
        positions = jnp.arange(rows.shape[1])
        if "PADDING" not in mask_type:  # the lengths are then only a placeholder
            lengths = jnp.full(len(rows), _NO_LIMIT)
        return positions < lengths[:, None]

    inside = _Inside(is_inside(query, q_lengths), is_inside(key, kv_lengths))
    allowed = inside.queries[:, :, None] & inside.keys[:, None]
    distance = jnp.arange(query.shape[1])[:, None] - jnp.arange(key.shape[1])
    if "CAUSAL" in mask_type:
        allowed &= distance >= 0
    if window:
        allowed &= distance < window

    logits = settings["scale"] * _product("btnh,bsnh->bnts", query, _repeat_heads(key, query))
    allowed = allowed[:, None]
    if has_bias:
        logits += bias
    return jnp.where(allowed, logits, -jnp.inf), inside


def _nan_outside(rows: Array, inside: Array) -> Array:
    """Puts NaN in a `[B,L,N,H]` result wherever `inside` is False, as cuDNN may not write there."""
    return jnp.where(inside[..., None, None], rows, jnp.nan)


def _round_to(terms: Array, dtype: Any) -> Array:
    """Rounds float32 terms to the precision of `dtype`, as cuDNN does before it sums them.

    A pair of casts would not do, since XLA may drop it.
    """
    return lax.reduce_precision(terms, exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant)


def _repeat_heads(keys_or_values: Array, query: Array) -> Array:
    """Repeats each key head for all of the query heads that share it."""
    return jnp.repeat(keys_or_values, query.shape[2] // keys_or_values.shape[2], axis=2)


def _product(equation: str, left: Array, right: Array) -> Array:
    return jnp.einsum(equation, left.astype(jnp.float32), right.astype(jnp.float32))
