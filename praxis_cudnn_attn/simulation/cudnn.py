"""CPU lowerings of JAX's two cuDNN primitives.

They share no code with the backends. They keep cuDNN's rounding and its refusals, and put NaN
in every part of a result that cuDNN may leave unwritten.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import mlir

from praxis_cudnn_attn.attention.backends.cudnn import workspace
from praxis_cudnn_attn.attention.strictness import usual_promotion
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.compat import changes
from praxis_cudnn_attn.compat.private import Private

_BTNH = 0  # JAX's number for the layout [B,T,N,H]


def register() -> None:
    for name, function in (("fwd", _forward), ("bwd", _backward)):
        primitive = Private(changes.CUDNN, f"_dot_product_attention_{name}_p")
        changes.record(str(primitive))
        mlir.register_lowering(
            primitive.get(), mlir.lower_fun(usual_promotion()(function)), platform="cpu"
        )


class _Side(NamedTuple):
    """For each `[B,L]` position: the sequence that holds it, or -1, and its place there."""

    slot: Array
    place: Array

    def written(self, rows: Array) -> Array:
        return jnp.where((self.slot >= 0)[..., None, None], rows, jnp.nan)


def _side(rows: Array, lengths: Array, offsets: Array, *, padded: bool) -> _Side:
    batch, size, heads, head_dim = rows.shape
    if offsets.ndim == 2 and offsets.shape[1] > 2:  # packed: flat, and counted in elements
        lengths = lengths.ravel()
        starts = offsets.ravel()[: lengths.size] // (heads * head_dim)
    else:
        lengths = lengths.ravel() if padded else jnp.full(batch, size)
        starts = jnp.arange(batch) * size
    place = jnp.arange(batch * size)[:, None] - starts
    holds = (place >= 0) & (place < lengths)
    slot = jnp.where(holds.any(axis=1), holds.argmax(axis=1), -1)
    return _Side(slot.reshape(batch, size), jnp.sum(place * holds, axis=1).reshape(batch, size))


def _logits(
    query: Array, key: Array, bias: Array, *extents: Array, **settings: Any
) -> tuple[Array, _Side, _Side]:
    q_lengths, kv_lengths, q_offsets, kv_offsets = extents
    mask_type, window = settings["mask_type"].name, settings["sliding_window_length"]
    padded, has_bias = "PADDING" in mask_type, settings["variadic_args"][0]
    if settings["dropout_rate"] or settings["layout"] != _BTNH:
        raise NotImplementedError("The emulator has no dropout, and only the BTNH layout.")
    if has_bias and q_offsets.ndim == 2:
        raise NotImplementedError("cuDNN does not line a bias up with packed sequences.")
    if window and query.shape[1] > key.shape[1] and not padded:
        raise NotImplementedError("cuDNN refuses a window with more queries than keys.")
    target = current_target()
    if q_offsets.ndim == 2 and target.cudnn_version and target.cudnn_version < 92500:
        raise NotImplementedError("Before 9.25, cuDNN does not support empty packed sequences.")
    q = _side(query, q_lengths, q_offsets, padded=padded)
    kv = _side(key, kv_lengths, kv_offsets, padded=padded)
    allowed = (q.slot[:, :, None] == kv.slot[:, None]) & (q.slot >= 0)[..., None]
    behind = q.place[:, :, None] - kv.place[:, None]
    if "CAUSAL" in mask_type:
        allowed &= behind >= 0
    if window:
        allowed &= behind < window
    logits = settings["scale"] * _product("btnh,bsnh->bnts", query, _all_heads(key, query))
    return jnp.where(allowed[:, None], logits + bias if has_bias else logits, -jnp.inf), q, kv


def _forward(
    query: Array,
    key: Array,
    value: Array,
    bias: Array,
    *rest: Array,
    is_training: bool,
    **settings: Any,
) -> list[Array]:
    logits, q, _ = _logits(query, key, bias, *rest[:4], **settings)
    top = logits.max(axis=-1, keepdims=True)
    weights = jnp.exp(logits - top)
    total = weights.sum(axis=-1, keepdims=True)
    out = _product("bnts,bsnh->btnh", weights.astype(value.dtype), _all_heads(value, query))
    out = q.written(out / total.swapaxes(1, 2)).astype(query.dtype)
    if not is_training:
        return [out]
    batch, q_len, heads, _ = query.shape
    slots = rest[0].size if rest[2].ndim == 2 else batch  # packed calls have 2-D offsets
    lse = (top + jnp.log(total))[..., 0].swapaxes(1, 2)
    statistics = jnp.full((slots, heads, q_len), jnp.nan, jnp.float32)
    return [
        out,
        statistics.at[jnp.where(q.slot < 0, slots, q.slot), :, q.place].set(lse, mode="drop"),
    ]


def _backward(
    query: Array, key: Array, value: Array, bias: Array, *rest: Array, **settings: Any
) -> list[Array]:
    statistics, out, d_out = rest[6:]
    if query.shape[3] > 128 and current_target().capability >= (10, 0):
        raise NotImplementedError("On Blackwell, cuDNN's backward pass takes heads up to 128.")
    on_ampere = current_target().capability[0] == 8
    if rest[2].ndim == 2 and on_ampere and workspace.is_deterministic():
        raise NotImplementedError("On Ampere, cuDNN's packed backward pass is not deterministic.")
    logits, q, kv = _logits(query, key, bias, *rest[:4], **settings)
    lse = statistics[q.slot, :, q.place].swapaxes(1, 2)[..., None]
    skipped = jnp.isneginf(logits)
    probs = jnp.where(skipped, 0, jnp.exp(logits - lse))
    delta = _product("btnh,btnh->bnt", out, d_out)[..., None]
    d_probs = _product("btnh,bsnh->bnts", d_out, _all_heads(value, query))
    d_logits = jnp.where(skipped, 0, probs * (d_probs - delta))
    scaled = (settings["scale"] * d_logits).astype(query.dtype)

    def for_keys(weights: Array, rows: Array) -> Array:
        by_head = _rounded(_product("bnts,btnh->bsnh", weights, rows), query.dtype)
        return kv.written(by_head.reshape(*key.shape[:3], -1, rows.shape[3]).sum(axis=3))

    grads = [
        q.written(_product("bnts,bsnh->btnh", scaled, _all_heads(key, query))),
        for_keys(scaled, query),
        for_keys(probs.astype(query.dtype), d_out),
    ]
    if settings["variadic_args"][1]:
        if bias.dtype != query.dtype:
            raise NotImplementedError("cuDNN writes the bias's gradient in the queries' dtype.")
        shared = [axis for axis in (0, 1) if bias.shape[axis] == 1]
        unwritten = skipped.all(axis=shared, keepdims=True)
        summed = _rounded(d_logits, query.dtype).sum(axis=shared, keepdims=True)
        grads.append(jnp.where(unwritten, jnp.nan, summed))
    return [grad.astype(query.dtype) for grad in grads]


def _rounded(terms: Array, dtype: Any) -> Array:
    """cuDNN stores these terms in 16 bits before it sums them. XLA may drop a pair of casts."""
    return lax.reduce_precision(terms, exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant)


def _all_heads(rows: Array, query: Array) -> Array:
    return jnp.repeat(rows, query.shape[2] // rows.shape[2], axis=2)


def _product(equation: str, left: Array, right: Array) -> Array:
    return jnp.einsum(equation, left.astype(jnp.float32), right.astype(jnp.float32))
