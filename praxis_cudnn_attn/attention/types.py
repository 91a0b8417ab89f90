"""One attention call: its arrays, and the static facts by which a backend is chosen."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.attention.masks.mask import Mask
from praxis_cudnn_attn.simulation.compile_only import Target

# The log-sum-exp that a backward pass gets for a query that sees nothing. Large enough that every
# probability is 0, and small enough to stay finite when a kernel rescales it.
EMPTY_ROW_LSE = 1e30


class Operands(NamedTuple):
    query: Array  # [B,T,N,H]
    key: Array  # [B,S,K,H]
    value: Array  # [B,S,K,H]
    bias: Array | None = None  # [B or 1,N or 1,T,S]
    seeds: Array | None = None  # [B,N,2], for dropout

    @property
    def lengths(self) -> tuple[int, int]:
        return self.query.shape[1], self.key.shape[1]

    @property
    def extent(self) -> tuple[int, int, int]:
        """B, T and S."""
        return self.query.shape[0], *self.lengths

    def map_rows(self, function: Callable[[Array], Array]) -> "Operands":
        """Applies `function` to the queries, keys and values."""
        query, key, value = map(function, (self.query, self.key, self.value))
        return self._replace(query=query, key=key, value=value)

    def without_keys(self, unseen: Array) -> "Operands":
        """Zeroes the keys and values where `[B or 1,S]` `unseen` is True.

        A weight of 0 does not cancel an infinity or a NaN, and a bias does not hide a huge key.
        """
        key, value = (jnp.where(unseen[..., None, None], 0, rows) for rows in self[1:3])
        return self._replace(key=key, value=value)


class Result(NamedTuple):
    """A query that sees nothing has `out` 0 and `lse` minus infinity."""

    out: Array  # [B,T,N,H]
    lse: Array  # [B,N,T] float32: the log of the softmax's denominator


class Saved(NamedTuple):
    """What a backward pass starts from.

    `out` and `lse` may cover more keys than the pass is given. It then returns those keys' share
    of the gradients, which is all that the extra logit, prefixes and ring attention need.
    """

    out: Array
    lse: Array  # SILENT_LSE for a query that sees nothing
    d_out: Array


class Grads(NamedTuple):
    query: Array
    key: Array
    value: Array
    bias: Array | None = None


@dataclasses.dataclass(frozen=True)
class Problem:
    """All that is known when tracing. Sizes are those of one device's share."""

    target: Target
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: jax.numpy.dtype
    mask: Mask  # holds shapes in place of arrays
    has_bias: bool = False
    scale: float = 1.0
    logit_cap: float | None = None
    extra_logit: float | None = None
    dropout_rate: float = 0.0
    max_segments: int | None = None
    sequence_is_sharded: bool = False
    on_ring: bool = False  # whether the keys arrive a share at a time


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why a backend cannot give the right result, and what would let it."""

    reason: str
    remedy: str
    changes_maths: bool = False  # whether the remedy changes what the model computes

    def __str__(self) -> str:
        warning = " (this changes the model's maths)" if self.changes_maths else ""
        return f"{self.reason}; {self.remedy}{warning}"
