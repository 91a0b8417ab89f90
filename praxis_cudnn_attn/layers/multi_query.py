"""Fused `MultiQueryDotProductAttention`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.custom_batching import custom_vmap
from jax.sharding import NamedSharding
from praxis.layers import multi_query_attention

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import Operands, Refusal
from praxis_cudnn_attn.layers import praxis_masks
from praxis_cudnn_attn.layers.base import FusedEinsumAttention
from praxis_cudnn_attn.layers.probabilities import UnavailableProbabilities


@dataclasses.dataclass
class _Request:
    """Passes for `atten_mask`. Praxis hides the heads' mesh axis from `_dot_atten`."""

    mask: Array | Mask
    placement: NamedSharding | None


class CudnnMultiQueryDotProductAttention(
    FusedEinsumAttention, multi_query_attention.MultiQueryDotProductAttention
):
    """`MultiQueryDotProductAttention` on a fused kernel, with native grouped heads."""

    def __call__(
        self, query_vec: Array, key_vec: Array, value_vec: Array, atten_mask: Array | Mask,
        query_segment_pos: Array | None = None, key_segment_pos: Array | None = None,
    ) -> tuple[Array, Any]:  # fmt: skip
        blnh = self.activation_split_dims_mapping.blnh if self.mesh_axis_names else None
        request = _Request(atten_mask, self._placement(blnh))
        encoded, probs = super().__call__(
            query_vec, key_vec, value_vec, request, query_segment_pos, key_segment_pos
        )
        return encoded, UnavailableProbabilities() if probs is None else probs

    def _dot_atten(
        self,
        query: Array,
        key: Array,
        value: Array,
        atten_mask: _Request,
        relative_bias: Array | None = None,
    ) -> tuple[Array, Array | None]:
        """With several key heads, Praxis maps this over them, and it sees one group."""
        mask = praxis_masks.from_praxis(atten_mask.mask, query, key)
        operands = Operands(
            self._scale_query(query), key[:, :, None], value[:, :, None], relative_bias
        )
        groups = self.num_kv_heads
        plan = self._plan(
            operands if groups == 1 else _all_groups(operands, groups),
            masks.within(mask, getattr(self, "local_window_size", None)),
            scale=1.0,
            dropout_rate=self._dropout_rate(),
            placement=atten_mask.placement,
            needs_stock=self._needs_stock(),
        )
        if not plan.choice.is_fused:
            dense = praxis_masks.to_praxis(atten_mask.mask, query, key)
            result: tuple[Array, Array | None] = super()._dot_atten(
                query, key, value, dense, relative_bias
            )
            return result
        # This field is newer than Praxis 1.4.0, as is `local_window_size`.
        zero = getattr(self, "zero_fully_masked", False)
        encoded = plan.run(self._dropout_key(plan), zero_fully_masked=zero)
        return self._shard_blnh(encoded) if groups == 1 else _own_group(encoded, query), None

    @nn.nowrap
    def _needs_stock(self) -> Refusal | None:
        if self.chunked_attn_num_seq_split > 1:
            return Refusal(
                "chunked_attn_num_seq_split hides later chunks, whatever the mask says",
                "set it to 1, which for a causal model with no extra logit gives the same result",
            )
        return self._customisation()


class CudnnMultiQueryDotProductAttentionLPB(
    CudnnMultiQueryDotProductAttention, multi_query_attention.MultiQueryDotProductAttentionLPB
):
    """Fused `MultiQueryDotProductAttentionLPB`."""


def _all_groups(group: Operands, count: int) -> Operands:
    """Undoes Praxis's `vmap` over groups: the result holds every head, and is not mapped."""

    def join(operands: Operands, stacked: Callable[[Array], Array]) -> Operands:
        query, key, value = (
            jax.lax.collapse(jnp.moveaxis(stacked(rows), 0, 2), 2, 4) for rows in operands[:3]
        )
        bias = (
            None
            if operands.bias is None
            else jax.lax.collapse(jnp.moveaxis(stacked(operands.bias), 0, 1), 1, 3)
        )
        return Operands(query, key, value, bias)

    gather = custom_vmap(
        lambda operands: join(operands, lambda array: jax.lax.broadcast(array, (count,)))
    )

    @gather.def_vmap
    def rule(_: int, __: Any, operands: Operands) -> tuple[Operands, Operands]:
        joined = join(operands, lambda array: array)
        return joined, jax.tree.map(lambda _: False, joined)

    joined: Operands = gather(group)
    return joined


def _own_group(encoded: Array, query: Array) -> Array:
    """Returns to the `vmap` that maps `query`: each group gets its own heads of `encoded`."""
    scatter = custom_vmap(lambda encoded, query: encoded[:, :, : query.shape[2]])

    @scatter.def_vmap
    def rule(count: int, _: Any, encoded: Array, query: Array) -> tuple[Array, bool]:
        return jnp.moveaxis(
            encoded.reshape(*encoded.shape[:2], count, -1, encoded.shape[3]), 2, 0
        ), True

    own: Array = scatter(encoded, query)
    return own
