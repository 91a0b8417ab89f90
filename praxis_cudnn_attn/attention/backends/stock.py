"""Attention that builds the whole T×S matrix, and that JAX differentiates by itself.

Where this backend is chosen, a Praxis layer calls its own base class instead.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from praxis_cudnn_attn.attention.backends.base import Backend
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import Operands, Problem, QueryRows


class Stock(Backend):
    features = frozenset({"bias", "logit_cap", "dropout"})
    mask_parts = None

    def describe(self, problem: Problem) -> str:
        return "dense T×S logits"

    def logits_computed(self, problem: Problem, mask: Mask, operands: Operands) -> dict[str, Array]:
        return {"both passes": jnp.float32(math.prod(operands.extent))}


BACKEND = Stock()


def attend(
    problem: Problem, mask: Mask, operands: Operands, dropout_key: Array | None
) -> tuple[QueryRows, Bool[Array, "B N T"]]:
    """The output, and which queries see nothing."""
    formula, query = problem.formula, operands.query
    groups = query.shape[2] // operands.key.shape[2]
    key, value = (jnp.repeat(rows, groups, axis=2) for rows in (operands.key, operands.value))
    wide = jnp.promote_types(problem.dtype, jnp.float32)
    logits = formula.scale * jnp.einsum("btnh,bsnh->bnts", query, key, preferred_element_type=wide)
    if operands.bias is not None:
        logits += operands.bias
    if formula.logit_cap:
        logits = formula.logit_cap * jnp.tanh(logits / formula.logit_cap)
    allowed = jnp.broadcast_to(mask.to_dense(*operands.lengths), logits.shape)
    logits = jnp.where(allowed, logits, jnp.finfo(wide).min)

    # Subtracting a log-sum-exp would not do: beside a logit of -1e9, the log is lost in rounding.
    extra_logit = -jnp.inf if formula.extra_logit is None else formula.extra_logit
    top = jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True, initial=extra_logit))
    weights = jnp.exp(logits - top)
    total = weights.sum(axis=-1, keepdims=True) + jnp.exp(extra_logit - top)
    probs = jnp.where(allowed, weights / total, 0)
    if dropout_key is not None:
        keep = 1 - formula.dropout_rate
        probs *= jax.random.bernoulli(dropout_key, keep, probs.shape) / keep
    return jnp.einsum("bnts,bsnh->btnh", probs.astype(value.dtype), value), ~allowed.any(axis=-1)
