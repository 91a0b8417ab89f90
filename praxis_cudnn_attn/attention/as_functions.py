"""The parts of a call that reach a kernel as pairwise functions."""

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
    """Whether the bias is smaller than T×S, and so is added by the score function."""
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
    """A compact bias, and then the user's function. The arrays are what they close over."""
    if not (score_mod is None or callable(score_mod)):
        raise TypeError(
            "Expected score_mod to be a function of (score, b, h, q_idx, kv_idx), got "
            f"{type(score_mod).__name__}. For an array, use bias=."
        )
    bias_at = _bias_at(bias, dtype) if bias is not None and is_compact(bias, shape) else None
    if 0 in shape or (bias_at is None and score_mod is None):
        return None, ()

    def changed(score: Array, *where: Array) -> Array:
        if bias_at is not None:
            score += bias_at(*where)
        if score_mod is not None:
            indices = masks.as_users_count(mask, *where)
            score = pairwise.call("score_mod", score_mod, jnp.number, score, *indices)
        return score.astype(dtype)

    return pairwise.split(changed, shape, dtype)


def for_mask(mask: Mask, shape: Shape) -> tuple[Pairwise | None, tuple[Term, ...]]:
    if mask.mask_mod is None or 0 in shape:
        return None, ()
    return masks.as_pairwise(mask, shape)


def _bias_at(bias: Array | DistanceBias, dtype: Any) -> Callable[..., Array]:
    bias = jax.tree.map(pairwise.on_every_device, bias)
    if isinstance(bias, DistanceBias):
        return distance.as_function(bias)
    return lambda *where: pairwise.entry(bias, *where).astype(dtype)


def as_array(bias: Array | DistanceBias, q_len: int, kv_len: int) -> Array:
    """For a backend that takes no function."""
    if isinstance(bias, DistanceBias):
        return bias.to_dense(q_len, kv_len)
    return jnp.broadcast_to(bias, (*bias.shape[:2], q_len, kv_len))
