"""The parts of a call that reach a kernel as pairwise functions."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.attention import distance, pairwise
from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.attention.pairwise import Pairwise, Term

type Shape = tuple[int, int, int, int]  # B, N, T and S
type Split = tuple[Pairwise | None, tuple[Term, ...]]


def is_compact(bias: Array | DistanceBias | None, shape: Shape) -> bool:
    """Whether the bias is smaller than T×S, and so is added by the score function."""
    if bias is None or 0 in shape:
        return False
    return isinstance(bias, DistanceBias) or bias.shape[2:] != shape[2:]


def for_scores(bias: Array | DistanceBias | None, shape: Shape, dtype: Any) -> Split:
    if bias is None or not is_compact(bias, shape):
        return None, ()
    bias_at = _bias_at(bias, dtype)
    return pairwise.split(lambda score, *where: score + bias_at(*where), shape, dtype)


def _bias_at(bias: Array | DistanceBias, dtype: Any) -> Callable[..., Array]:
    if isinstance(bias, DistanceBias):
        return distance.as_function(bias)
    return lambda *where: pairwise.entry(bias, *where).astype(dtype)


def as_array(bias: Array | DistanceBias, q_len: int, kv_len: int) -> Array:
    """For a backend that takes no function."""
    if isinstance(bias, DistanceBias):
        return bias.to_dense(q_len, kv_len)
    return jnp.broadcast_to(bias, (*bias.shape[:2], q_len, kv_len))
