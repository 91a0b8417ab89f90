"""The backend that builds the whole T×S matrix of logits, and that JAX differentiates by itself.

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
from praxis_cudnn_attn.attention.kernels import scale_products
from praxis_cudnn_attn.attention.kv_cache import Cache, Tokens
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import Formula, LogSumExp, Operands, Problem, Result


class Stock(Backend):
    """Unfused attention, for any device, dtype and mask. It has no kernel: `attend` runs it."""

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
    """Returns an array that is True where the mask and the mask function let a query see a key.

    `terms` are those of the mask function.
    """
    by_mask = mask.to_dense(*lengths)
    if formula.mask_function:
        return by_mask & formula.mask_function.allowed(terms)
    return by_mask


@functools.partial(jax.jit, static_argnums=0)
def attend(
    problem: Problem,
    mask: Mask,
    operands: Operands,
    extra_logit: Float[Array, " N"] | None,
    dropout_key: Array | None,
) -> Result:
    """Computes attention from the whole matrix of logits.

    Args:
      problem: Gives the formula, and the dtype in which to compute.
      mask: Which keys each query sees, apart from any mask function.
      operands: The arrays. Keys and values may be in any `Cache`.
      extra_logit: For each head, one more logit in the softmax's denominator.
      dropout_key: The random key for dropout, or None for no dropout.

    Returns:
      The output, and the log-sum-exp of the keys' logits alone, without the extra logit.
    """
    formula = problem.formula
    operands = operands.as_plain_rows()
    query_starts = operands.cache.query_starts
    if query_starts is not None:
        operands = operands._replace(cache=Cache())
        return _attend_mixed_batch(problem, mask, operands, extra_logit, query_starts)

    is_seen = allowed(formula, mask, operands.lengths, operands.mask_terms)
    if _may_leave_keys_unused(formula, mask, operands.lengths):
        operands = operands.without_keys(~is_seen.any(axis=2))
    operands = operands.map_rows(lambda rows: rows.astype(problem.dtype))

    logits = _masked_logits(problem, operands, is_seen)
    probs, lse = _softmax(logits, extra_logit)
    if dropout_key is not None:
        keep_rate = 1 - formula.dropout_rate
        shape = probs.shape[2:] if formula.shares_dropout else probs.shape
        probs *= jax.random.bernoulli(dropout_key, keep_rate, shape) / keep_rate
    return Result(_weighted_values(probs, operands.value), lse)


def _may_leave_keys_unused(formula: Formula, mask: Mask, lengths: tuple[int, int]) -> bool:
    """Whether there may be keys that no query sees, which must be zeroed in case they hold NaN."""
    if formula.mask_function:
        return True
    return bool(masks.parts(mask)) and not masks.sees_itself(mask, *lengths)


def _masked_logits(problem: Problem, operands: Operands, is_seen: Array) -> Float[Array, "B N T S"]:
    """Returns the logits in float32 or wider, with minus infinity for those that are hidden."""
    formula = problem.formula
    batch, q_len, heads, head_dim = operands.query.shape
    _, kv_len, kv_heads, _ = operands.value.shape
    wide_dtype = jnp.promote_types(problem.dtype, jnp.float32)

    # The query heads that share a key head form a group, so that the keys need not be repeated.
    query = operands.query.reshape(batch, q_len, kv_heads, heads // kv_heads, head_dim)
    products = jnp.einsum(
        "btkgh,bskh->bkgts", query, operands.key, preferred_element_type=wide_dtype
    )
    logits = scale_products(products.reshape(batch, heads, q_len, kv_len), formula.scale)
    if operands.bias is not None:
        logits += operands.bias

    is_seen = jnp.broadcast_to(is_seen, logits.shape)
    if formula.score_function:
        logits = formula.score_function.scores(logits, operands.score_terms, is_seen)
    logits = jnp.where(is_seen, logits, 0)  # a hidden NaN would spoil the cap's gradient
    if formula.logit_cap:
        logits = formula.logit_cap * jnp.tanh(logits / formula.logit_cap)
    return jnp.where(is_seen, logits, -jnp.inf)


def _softmax(logits: Array, extra_logit: Array | None) -> tuple[Array, LogSumExp]:
    """Returns the probabilities, and the log-sum-exp without the extra logit.

    A query that sees nothing gets probabilities of 0.
    """
    # Subtracting a log-sum-exp would not do: beside a logit of -1e9, the log is lost in rounding.
    peak = jax.lax.stop_gradient(jnp.max(logits, -1, initial=-jnp.inf))
    is_empty = jnp.isneginf(peak)
    shift = jnp.where(is_empty, 0, peak)
    weights = jnp.exp(logits - shift[..., None])
    total = jnp.where(is_empty, 1, weights.sum(axis=-1))
    probs = weights / total[..., None]
    lse = LogSumExp(peak, jnp.log(total))

    if extra_logit is not None:
        # The keys' part of the larger denominator is exp(lse) / (exp(lse) + exp(extra_logit)).
        probs *= jax.nn.sigmoid(shift - extra_logit[:, None] + lse.rest)[..., None]
    return probs, lse


def _weighted_values(
    probs: Float[Array, "B N T S"], value: Float[Array, "B S K V"]
) -> Float[Array, "B T N V"]:
    batch, heads, q_len, _ = probs.shape
    _, kv_len, kv_heads, value_dim = value.shape
    probs = probs.astype(value.dtype).reshape(batch, kv_heads, heads // kv_heads, q_len, kv_len)
    out = jnp.einsum("bkgts,bskv->btkgv", probs, value)
    return out.reshape(batch, q_len, heads, value_dim)


def _attend_mixed_batch(
    problem: Problem, mask: Mask, operands: Operands, extra_logit: Array | None, starts: Array
) -> Result:
    """Runs a mixed batch, in which the queries of all rows lie end to end from these `starts`.

    Each row's queries are copied to a padded row of their own, and the results are gathered back.
    """
    position = jnp.arange(problem.q_len, dtype=jnp.int32)[None]
    query = jnp.take(operands.query[0], starts[:-1, None] + position, axis=0, mode="clip")
    is_padding = position >= jnp.diff(starts)[:, None]
    mask = masks.hide_queries(mask, is_padding)
    out, lse = attend(problem, mask, operands._replace(query=query), extra_logit, None)

    row, place, is_unused = Tokens.from_starts(starts, problem.q_len)
    lse = LogSumExp(*(part[row, :, place].T[None] for part in lse))
    out = out[row, place][None]
    return Result(out, lse.keep_where(~is_unused[None, None], -jnp.inf))
