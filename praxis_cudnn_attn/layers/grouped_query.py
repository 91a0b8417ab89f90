"""Fused `GroupedQueryAttention`."""

from typing import Any

from jax import Array
from jax.ad_checkpoint import checkpoint_name
from praxis.layers import grouped_query_attention, sharding

from praxis_cudnn_attn.attention.inputs import Inputs
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.layers.base import FusedAttention
from praxis_cudnn_attn.layers.praxis_masks import AttenMask, LazyMask
from praxis_cudnn_attn.layers.probabilities import UnavailableProbabilities


class CudnnGroupedQueryAttention(FusedAttention, grouped_query_attention.GroupedQueryAttention):
    """`GroupedQueryAttention` on a fused kernel, with native grouped heads.

    It replaces `__call__`, because the stock one gathers the keys along the sequence before its
    hook, which it also uses for decoding.
    """

    _hook = "__call__"

    def __call__(
        self, query_vec: Array, key_vec: Array, value_vec: Array, atten_mask: AttenMask,
        query_segment_pos: Array | None = None, key_segment_pos: Array | None = None,
    ) -> tuple[Array, Any]:  # fmt: skip
        query, key, value = self._qkv(query_vec, key_vec, value_vec, unshard_kv_d=True)
        query = self._maybe_rope(query, query_segment_pos)
        key = self._maybe_rope(key, key_segment_pos)

        # In this layer, any mask value but 0 hides a key.
        if isinstance(atten_mask, LazyMask):
            atten_mask = atten_mask.mask
        mask = atten_mask if isinstance(atten_mask, Mask) else Mask(dense=atten_mask == 0)
        annotations = self.activation_split_dims_mapping
        plan = self._plan(
            Inputs(query, key, value),
            mask,
            scale=self.dim_per_head**-0.5 / self.atten_temp,
            dropout_rate=0.0 if self.do_eval else self.atten_dropout_prob,
            placement=self._placement(annotations.btnh),
            needs_stock=self._overridden(),
        )
        if not plan.choice.is_fused:
            # XLA drops the projections above, which nothing uses.
            hidden = ~mask.to_dense(query.shape[1], key.shape[1])
            result: tuple[Array, Any] = super().__call__(
                query_vec, key_vec, value_vec, hidden, query_segment_pos, key_segment_pos
            )
            return result
        for name, state in (("key_state", key), ("value_state", value)):
            self.update_decode_state(name, state)
        dropout_key = self.next_prng_key() if plan.has_dropout else None
        encoded = sharding.shard(plan.run(dropout_key, zero_fully_masked=False), annotations.btnh)
        encoded = sharding.shard(self.post(encoded), annotations.btd)
        return checkpoint_name(encoded, "out_proj"), UnavailableProbabilities()
