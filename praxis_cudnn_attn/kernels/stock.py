"""Attention that builds the whole T×S matrix, for the plain function.

The Praxis layers call their own base class instead.
"""

import jax
import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.masks import Mask
from praxis_cudnn_attn.problem import Operands, Problem


def attend(
    problem: Problem, mask: Mask, x: Operands, dropout_key: Array | None
) -> tuple[Array, Array]:
    """The output, and `[B,N,T]` booleans for the queries that see nothing."""
    groups = x.query.shape[2] // x.key.shape[2]
    key, value = (jnp.repeat(rows, groups, axis=2) for rows in (x.key, x.value))
    wide = jnp.promote_types(problem.dtype, jnp.float32)
    logits = problem.scale * jnp.einsum(
        "btnh,bsnh->bnts", x.query, key, preferred_element_type=wide
    )
    if x.bias is not None:
        logits += x.bias
    if problem.logit_cap:
        logits = problem.logit_cap * jnp.tanh(logits / problem.logit_cap)
    allowed = jnp.broadcast_to(mask.to_dense(*x.lengths), logits.shape)
    empty = ~allowed.any(axis=-1)
    logits = jnp.where(allowed, logits, jnp.finfo(wide).min)
    lse = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    if problem.extra_logit is not None:
        lse = jnp.logaddexp(lse, problem.extra_logit)
    probs = jnp.where(allowed, jnp.exp(logits - lse), 0)
    if dropout_key is not None:
        keep = 1 - problem.dropout_rate
        probs *= jax.random.bernoulli(dropout_key, keep, probs.shape) / keep
    return jnp.einsum("bnts,bsnh->btnh", probs.astype(value.dtype), value), empty
