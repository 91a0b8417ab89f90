"""Attention that builds the whole T×S matrix, for the plain function.

The Praxis layers call their own base class instead.
"""

import jax
import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.attention.masks.mask import Mask
from praxis_cudnn_attn.attention.types import Operands, Problem


def attend(
    problem: Problem, mask: Mask, operands: Operands, dropout_key: Array | None
) -> tuple[Array, Array]:
    """The output, and `[B,N,T]` booleans for the queries that see nothing."""
    groups = operands.query.shape[2] // operands.key.shape[2]
    key, value = (jnp.repeat(rows, groups, axis=2) for rows in (operands.key, operands.value))
    wide = jnp.promote_types(problem.dtype, jnp.float32)
    logits = problem.scale * jnp.einsum(
        "btnh,bsnh->bnts", operands.query, key, preferred_element_type=wide
    )
    if operands.bias is not None:
        logits += operands.bias
    if problem.logit_cap:
        logits = problem.logit_cap * jnp.tanh(logits / problem.logit_cap)
    allowed = jnp.broadcast_to(mask.to_dense(*operands.lengths), logits.shape)
    empty = ~allowed.any(axis=-1)
    logits = jnp.where(allowed, logits, jnp.finfo(wide).min)
    # Subtracting a log-sum-exp would not do: beside a logit of -1e9, the log is lost in rounding.
    extra_logit = -jnp.inf if problem.extra_logit is None else problem.extra_logit
    top = jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True, initial=extra_logit))
    weights = jnp.exp(logits - top)
    total = weights.sum(axis=-1, keepdims=True) + jnp.exp(extra_logit - top)
    probs = jnp.where(allowed, weights / total, 0)
    if dropout_key is not None:
        keep = 1 - problem.dropout_rate
        probs *= jax.random.bernoulli(dropout_key, keep, probs.shape) / keep
    return jnp.einsum("bnts,bsnh->btnh", probs.astype(value.dtype), value), empty
