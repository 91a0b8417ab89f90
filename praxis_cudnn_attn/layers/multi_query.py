"""Fused `MultiQueryDotProductAttention`."""

import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.custom_batching import custom_vmap
from jax.sharding import NamedSharding
from praxis.layers import multi_query_attention

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.inputs import Inputs
from praxis_cudnn_attn.attention.types import Refusal
from praxis_cudnn_attn.layers import lazy, praxis_masks
from praxis_cudnn_attn.layers import relative_bias as biases
from praxis_cudnn_attn.layers.base import FusedEinsumAttention
from praxis_cudnn_attn.layers.chunks import FusedChunks
from praxis_cudnn_attn.layers.probabilities import UnavailableProbabilities

# Where the running layer's queries lie. Praxis hides the heads' mesh axis from `_dot_atten`.
_placement: contextvars.ContextVar[NamedSharding | None] = contextvars.ContextVar(
    "placement", default=None
)


class CudnnMultiQueryDotProductAttention(
    FusedChunks, FusedEinsumAttention, multi_query_attention.MultiQueryDotProductAttention
):
    """`MultiQueryDotProductAttention` on a fused kernel, with native grouped heads."""

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Array, Any]:
        blnh = self.activation_split_dims_mapping.blnh if self.mesh_axis_names else None
        token = _placement.set(self._placement(blnh))
        try:
            encoded, probs = super().__call__(*args, **kwargs)
        finally:
            _placement.reset(token)
        return encoded, UnavailableProbabilities() if probs is None else probs

    def _dot_atten(
        self,
        query: Array,
        key: Array,
        value: Array,
        atten_mask: praxis_masks.AttenMask,
        relative_bias: Array | biases.LazyBias | None = None,
    ) -> tuple[Array, Array | None]:
        """With several key heads, Praxis maps this over them, and it sees one group."""
        mask = praxis_masks.from_praxis(atten_mask, query, key)
        inputs = Inputs(
            self._scale_query(query),
            key[:, :, None],
            value[:, :, None],
            biases.for_kernel(relative_bias),
        )
        groups = self.num_kv_heads
        plan = self._plan(
            inputs if groups == 1 else _all_groups(inputs, groups),
            masks.within(mask, self._stock_field("local_window_size", None)),
            scale=1.0,
            dropout_rate=self._dropout_rate(),
            placement=_placement.get(),
            needs_stock=self._needs_stock(),
        )
        if not plan.choice.is_fused:
            dense = praxis_masks.to_praxis(atten_mask, query, key)
            result: tuple[Array, Array | None] = super()._dot_atten(
                query, key, value, dense, lazy.built(relative_bias)
            )
            return result
        # This field is newer than Praxis 1.4.0, as is `local_window_size`.
        zero = self._stock_field("zero_fully_masked", False)
        encoded = plan.run(self._dropout_key(plan), zero_fully_masked=zero)
        return self._shard_blnh(encoded) if groups == 1 else _own_group(encoded, query), None

    @nn.nowrap
    def _needs_stock(self) -> Iterator[Refusal]:
        if self.chunked_attn_num_seq_split > 1:
            yield Refusal(
                "chunked_attn_num_seq_split hides later chunks, whatever the mask says",
                "set it to 1, which for a causal model with no extra logit gives the same result",
            )
        yield from self._customisation()


class CudnnMultiQueryDotProductAttentionLPB(
    CudnnMultiQueryDotProductAttention, multi_query_attention.MultiQueryDotProductAttentionLPB
):
    """Fused `MultiQueryDotProductAttentionLPB`."""

    _adds_its_mask = True


def _all_groups(group: Inputs, count: int) -> Inputs:
    """Undoes Praxis's `vmap` over groups: the result holds every head, and is not mapped."""

    def join(inputs: Inputs, stacked: Callable[[Array], Array]) -> Inputs:
        query, key, value = (
            jax.lax.collapse(jnp.moveaxis(stacked(rows), 0, 2), 2, 4) for rows in inputs[:3]
        )
        bias = (
            None
            if inputs.bias is None
            else jax.lax.collapse(jnp.moveaxis(stacked(jnp.asarray(inputs.bias)), 0, 1), 1, 3)
        )
        return Inputs(query, key, value, bias)

    gather = custom_vmap(
        lambda inputs: join(inputs, lambda array: jax.lax.broadcast(array, (count,)))
    )

    @gather.def_vmap
    def rule(_: int, __: Any, inputs: Inputs) -> tuple[Inputs, Inputs]:
        joined = join(inputs, lambda array: array)
        return joined, jax.tree.map(lambda _: False, joined)

    joined: Inputs = gather(group)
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
