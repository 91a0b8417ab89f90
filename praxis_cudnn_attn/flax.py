"""`attention_fn` for Flax's multi-head attention, in Linen and in NNX."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.api import dot_product_attention
from praxis_cudnn_attn.attention.masks import Mask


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
    **options: Any,
) -> Array:
    """Flax's `dot_product_attention`, fused. Its softmax is always in float32.

    `mask` may be Flax's array, or a `Mask`, which keeps memory linear. `options` go to this
    package's `dot_product_attention`: bind them with `functools.partial`.
    """
    dropout_rate = 0.0 if deterministic else dropout_rate
    unsupported = {
        "sow_weights, since it never builds the weights": module is not None,
        "custom einsums": qk_attn_weights_einsum or attn_weights_value_einsum,
        "dropout that rows and heads share (set broadcast_dropout=False)": dropout_rate
        and broadcast_dropout,
        "precision (use jax.default_matmul_precision)": precision
        not in (None, "default", jax.lax.Precision.DEFAULT),
    }
    for feature, wanted in unsupported.items():
        if wanted:
            raise ValueError(
                f"Fused attention does not support {feature}. Flax's own attention_fn does."
            )

    batch = query.shape[:-3]

    def one_batch_axis(array: Array) -> Array:
        array = jnp.asarray(array).reshape((1,) * (query.ndim - array.ndim) + array.shape)
        if math.prod(array.shape[:-3]) > 1:
            array = jnp.broadcast_to(array, batch + array.shape[-3:])
        return array.reshape(-1, *array.shape[-3:])

    if not isinstance(mask, Mask):
        mask = Mask(dense=None if mask is None else one_batch_axis(mask != 0))
    dtype = dtype or jnp.result_type(query, key, value)
    out = dot_product_attention(
        one_batch_axis(query).astype(dtype),
        one_batch_axis(key).astype(dtype),
        one_batch_axis(value).astype(dtype),
        None if bias is None else one_batch_axis(bias),
        masks.within(mask, (None, 0)) if is_causal else mask,
        dropout_rate=dropout_rate,
        dropout_key=dropout_rng,
        **options,
    )
    return out.reshape(batch + out.shape[1:])
