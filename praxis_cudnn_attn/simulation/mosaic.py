"""Dense stand-ins for tokamax's Mosaic kernels, which take one row of the batch each.

They replace the kernels alone, so all of tokamax's code around those is real. They share no code
with the backends. Like the kernels, they round the probabilities to 16 bits, and their backward
pass starts from the statistics that it is given.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from praxis_cudnn_attn.compat.changes import MOSAIC_KERNELS

type _Logits = Float[Array, "N T S"]


def _logits(
    query: Array, key: Array, bias: Array | None, mask: Array | None, *edges: Array | None,
    is_causal: bool, logits_scale: float, logits_soft_cap: float | None, **_: Any,
) -> tuple[_Logits, Bool[Array, "... T S"]]:  # fmt: skip
    """`edges` are where each query's keys start and end, and then where the queries do."""
    logits = logits_scale * _product("tnh,snh->nts", query, _all_heads(key, query))
    if bias is not None:
        logits += bias
    if logits_soft_cap:
        logits = logits_soft_cap * jnp.tanh(logits / logits_soft_cap)
    rows, columns = jnp.indices(logits.shape[1:])
    allowed = (columns <= rows) | (not is_causal)
    for place, edge in enumerate(edges):
        if edge is not None:
            index = columns if place < 2 else rows
            allowed &= index < edge[..., None] if place % 2 else index >= edge[..., None]
    return logits, allowed if mask is None else allowed & mask


def _forward(
    query: Array, key: Array, value: Array, *masking: Array | None,
    out_dtype: Any, normalize_output: bool, use_stable_softmax: bool, **settings: Any,
) -> tuple[Array, tuple[Array, Array]]:  # fmt: skip
    logits, allowed = _logits(query, key, *masking, **settings)
    logits = jnp.where(allowed, logits, -jnp.inf)
    top = logits.max(axis=-1) if use_stable_softmax else jnp.zeros(logits.shape[:2], jnp.float32)
    weights = jnp.exp(logits - top[..., None])
    total = weights.sum(axis=-1)
    out = _product("nts,snh->tnh", weights.astype(value.dtype), _all_heads(value, query))
    if normalize_output:
        out /= total.T[..., None]
    return out.astype(out_dtype), (top, total)


def _backward(
    query: Array, key: Array, value: Array, statistics: tuple[Array, Array], out: Array,
    d_out: Array, *masking: Array | None, ds_dtype: Any, **settings: Any,
) -> tuple[Array, Array, Array, _Logits | None]:  # fmt: skip
    logits, allowed = _logits(query, key, *masking, **settings)
    top, total = (statistic[..., None] for statistic in statistics)
    probs = jnp.where(allowed, jnp.exp(logits - top) / total, 0)
    delta = _product("tnh,tnh->nt", out, d_out)[..., None]
    d_logits = probs * (_product("tnh,snh->nts", d_out, _all_heads(value, query)) - delta)
    if cap := settings["logits_soft_cap"]:
        d_logits *= 1 - jnp.square(logits / cap)
    rounded, scale = d_logits.astype(query.dtype), settings["logits_scale"]

    def for_keys(weights: Array, rows: Array) -> Array:
        by_head = _product("nts,tnh->snh", weights, rows)
        return by_head.reshape(*key.shape[:2], -1, rows.shape[2]).sum(axis=2)

    grads = (
        scale * _product("nts,snh->tnh", rounded, _all_heads(key, query)),
        scale * for_keys(rounded, query),
        for_keys(probs.astype(query.dtype), d_out),
    )
    d_query, d_key, d_value = (grad.astype(query.dtype) for grad in grads)
    return d_query, d_key, d_value, None if ds_dtype is None else d_logits.astype(ds_dtype)


def _all_heads(rows: Array, query: Array) -> Array:
    return jnp.repeat(rows, query.shape[1] // rows.shape[1], axis=1)


def _product(equation: str, left: Array, right: Array) -> Array:
    return jnp.einsum(equation, left.astype(jnp.float32), right.astype(jnp.float32))


STAND_INS = {name: _backward if "_vjp" in name else _forward for name in MOSAIC_KERNELS}
