"""Attention that builds the whole T×S matrix, and that JAX differentiates by itself.

Where this backend is chosen, a Praxis layer calls its own base class instead, unless it supplies a
mask or score function.
"""

import functools
from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends.base import Backend, Branch, Share
from praxis_cudnn_attn.attention.functions.pairwise import Term
from praxis_cudnn_attn.attention.kernels import scaled
from praxis_cudnn_attn.attention.kv_cache import Cache, Tokens
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import Formula, LogSumExp, Operands, Problem, Result


class Stock(Backend):
    name = "stock"
    features = frozenset(
        {"bias", "logit_cap", "dropout", "value_size", "functions", "cache", "max_logit"}
    )
    mask_parts = None
    is_fused = False

    def branches(self, problem: Problem) -> list[Branch]:
        return [Branch(self.name, _no_kernel, words=("dense T×S logits",))]


BACKEND = Stock()


def _no_kernel(share: Share) -> NoReturn:
    raise TypeError("The stock backend has no kernel. Call `stock.attend`.")


def allowed(formula: Formula, mask: Mask, lengths: tuple[int, int], terms: Sequence[Term]) -> Array:
    """True where a query sees a key. `terms` are those of the mask function."""
    found = mask.to_dense(*lengths)
    return found & formula.mask_function.allowed(terms) if formula.mask_function else found


@functools.partial(jax.jit, static_argnums=0)
def attend(
    problem: Problem,
    mask: Mask,
    operands: Operands,
    extra_logit: Float[Array, " N"] | None,
    dropout_key: Array | None,
) -> Result:
    """The log-sum-exp is that of the keys, without the extra logit."""
    formula, operands = problem.formula, operands.as_plain_rows()
    if (starts := operands.cache.query_starts) is not None:
        return _as_padded_rows(problem, mask, operands._replace(cache=Cache()), extra_logit, starts)
    seen = allowed(formula, mask, operands.lengths, operands.mask_terms)
    if formula.mask_function or (
        masks.parts(mask) and not masks.sees_itself(mask, *operands.lengths)
    ):
        operands = operands.without_keys(~seen.any(axis=2))
    cast = operands.map_rows(lambda rows: rows.astype(problem.dtype))
    query, key, value = cast.query, cast.key, cast.value
    (batch, q_len, heads, head_dim), (_, kv_len, kv_heads, value_dim) = query.shape, value.shape
    groups = kv_heads, heads // kv_heads  # query heads that share keys read them once

    wide = jnp.promote_types(problem.dtype, jnp.float32)
    query = query.reshape(batch, q_len, *groups, head_dim)
    products = jnp.einsum("btkgh,bskh->bkgts", query, key, preferred_element_type=wide)
    logits = scaled(products.reshape(batch, heads, q_len, kv_len), formula.scale)
    if operands.bias is not None:
        logits += operands.bias
    seen = jnp.broadcast_to(seen, logits.shape)
    if formula.score_function:
        logits = formula.score_function.scores(logits, operands.score_terms, seen)
    logits = jnp.where(seen, logits, 0)  # a hidden NaN would spoil the cap's gradient
    if formula.logit_cap:
        logits = formula.logit_cap * jnp.tanh(logits / formula.logit_cap)
    logits = jnp.where(seen, logits, -jnp.inf)

    # Subtracting a log-sum-exp would not do: beside a logit of -1e9, the log is lost in rounding.
    peak = jax.lax.stop_gradient(jnp.max(logits, -1, initial=-jnp.inf))
    is_empty = jnp.isneginf(peak)
    level = jnp.where(is_empty, 0, peak)
    weights = jnp.exp(logits - level[..., None])
    total = jnp.where(is_empty, 1, weights.sum(axis=-1))
    probs, lse = weights / total[..., None], LogSumExp(peak, jnp.log(total))
    if extra_logit is not None:
        probs *= jax.nn.sigmoid(level - extra_logit[:, None] + lse.rest)[..., None]
    if dropout_key is not None:
        keep, shape = 1 - formula.dropout_rate, probs.shape[2 * formula.shares_dropout :]
        probs *= jax.random.bernoulli(dropout_key, keep, shape) / keep
    probs = probs.astype(value.dtype).reshape(batch, *groups, q_len, kv_len)
    out = jnp.einsum("bkgts,bskv->btkgv", probs, value)
    return Result(out.reshape(batch, q_len, heads, value_dim), lse)


def _as_padded_rows(
    problem: Problem, mask: Mask, operands: Operands, extra_logit: Array | None, starts: Array
) -> Result:
    """A mixed batch."""
    place = jnp.arange(problem.q_len, dtype=jnp.int32)[None]
    query = jnp.take(operands.query[0], starts[:-1, None] + place, axis=0, mode="clip")
    mask = masks.hide_queries(mask, place >= jnp.diff(starts)[:, None])
    out, lse = attend(problem, mask, operands._replace(query=query), extra_logit, None)
    row, place, is_unused = Tokens.of(starts, problem.q_len)
    lse = LogSumExp(*(part[row, :, place].T[None] for part in lse))
    return Result(out[row, place][None], lse.only(~is_unused[None, None], -jnp.inf))
