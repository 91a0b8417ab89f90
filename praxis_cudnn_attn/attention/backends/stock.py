"""Attention that builds the whole T×S matrix, and that JAX differentiates by itself.

Where this backend is chosen, a Praxis layer calls its own base class instead.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from praxis_cudnn_attn.attention.backends.base import Backend, Route
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import EMPTY_ROW_LSE, Operands, Problem, Result


class Stock(Backend):
    name = "stock"
    features = frozenset({"bias", "logit_cap", "dropout", "value_size"})
    mask_parts = None

    def describe(self, route: Route) -> str:
        return "dense T×S logits"

    def logits_computed(self, route: Route, mask: Mask, operands: Operands) -> dict[str, Array]:
        return {"both passes": jnp.float32(math.prod(operands.extent))}


BACKEND = Stock()


@functools.partial(jax.jit, static_argnums=0)
def attend(
    problem: Problem,
    mask: Mask,
    operands: Operands,
    extra_logit: Float[Array, " N"] | None,
    dropout_key: Array | None,
) -> Result:
    """A query that sees nothing gives 0 and `EMPTY_ROW_LSE`."""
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
    extra = jnp.finfo(wide).min if extra_logit is None else extra_logit[:, None, None]
    top = jax.lax.stop_gradient(
        jnp.maximum(jnp.max(logits, -1, keepdims=True, initial=jnp.finfo(wide).min), extra)
    )
    weights = jnp.exp(logits - top)
    total = weights.sum(axis=-1, keepdims=True)
    if extra_logit is not None:
        total += jnp.exp(extra - top)
    probs = jnp.where(allowed, weights / total, 0)
    if dropout_key is not None:
        keep, shape = 1 - formula.dropout_rate, probs.shape[2 * formula.shares_dropout :]
        probs *= jax.random.bernoulli(dropout_key, keep, shape) / keep
    lse = jnp.where(allowed.any(axis=-1), (top + jnp.log(total))[..., 0], EMPTY_ROW_LSE)
    return Result(jnp.einsum("bnts,bsnh->btnh", probs.astype(value.dtype), value), lse)
