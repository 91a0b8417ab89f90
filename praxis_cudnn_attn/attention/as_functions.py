"""Turns a call's `score_mod`, `mask_mod` and compact bias into the functions that kernels take.

Those are the `Pairwise` functions of `functions/pairwise.py`, which work on one logit at a time.
A bias is *compact* if it is smaller than T×S: a `DistanceBias`, or an array that is broadcast along
the queries or the keys. The score function adds it, so no kernel needs code of its own for it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.attention import distance, masks
from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.attention.functions import pairwise
from praxis_cudnn_attn.attention.functions.pairwise import Pairwise, Shape, Term
from praxis_cudnn_attn.attention.masks import Mask


def is_compact(bias: Array | DistanceBias | None, shape: Shape) -> bool:
    """Returns whether the bias is smaller than T×S, and so is added by the score function."""
    if bias is None or 0 in shape:
        return False
    return isinstance(bias, DistanceBias) or bias.shape[2:] != shape[2:]


def for_scores(
    bias: Array | DistanceBias | None,
    score_mod: Callable[..., Any] | None,
    mask: Mask,
    shape: Shape,
    dtype: Any,
) -> tuple[Pairwise | None, tuple[Array, ...]]:
    """Traces the call's score function, which adds a compact bias and then applies `score_mod`.

    Args:
      bias: The call's bias. It is left out unless it is compact.
      score_mod: The user's function, if there is one.
      mask: Its `q_offset` is added to the query's index that `score_mod` gets.
      shape: B, N, T and S.
      dtype: The dtype of a score.

    Returns:
      The function, and the arrays that it closes over. The function is None if it would change
      nothing, or if the call is empty.
    """
    if not (score_mod is None or callable(score_mod)):
        raise TypeError(
            "Expected score_mod to be a function of (score, b, h, q_idx, kv_idx), got "
            f"{type(score_mod).__name__}. For an array, use bias=."
        )
    bias_at = None
    if bias is not None and is_compact(bias, shape):
        bias_at = _bias_function(bias, dtype)
    if 0 in shape or (bias_at is None and score_mod is None):
        return None, ()

    def new_score(score: Array, *indices: Array) -> Array:
        if bias_at is not None:
            score += bias_at(*indices)
        if score_mod is not None:
            users_indices = masks.indices_for_user(mask, *indices)
            score = pairwise.call_and_check(
                "score_mod", score_mod, jnp.number, score, *users_indices
            )
        return score.astype(dtype)

    return pairwise.trace_and_split(new_score, shape, dtype)


def for_mask(mask: Mask, shape: Shape) -> tuple[Pairwise | None, tuple[Term, ...]]:
    """Traces the mask's `mask_mod`, and returns the function and the terms that it reads.

    The function is None if there is no `mask_mod`, or if the call is empty.
    """
    if mask.mask_mod is None or 0 in shape:
        return None, ()
    return masks.as_pairwise(mask, shape)


def _bias_function(bias: Array | DistanceBias, dtype: Any) -> Callable[..., Array]:
    """Returns a function that gives the bias of one row, head, query and key."""
    bias = jax.tree.map(pairwise.on_every_device, bias)
    if isinstance(bias, DistanceBias):
        return distance.as_function(bias)
    return lambda *indices: pairwise.look_up_with_broadcast(bias, *indices).astype(dtype)


def dense_bias(bias: Array | DistanceBias, q_len: int, kv_len: int) -> Array:
    """Returns any bias as a `[#B,#N,T,S]` array, for when no score function adds it."""
    if isinstance(bias, DistanceBias):
        return bias.to_dense(q_len, kv_len)
    return jnp.broadcast_to(bias, (*bias.shape[:2], q_len, kv_len))
