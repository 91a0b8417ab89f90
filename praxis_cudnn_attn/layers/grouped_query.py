"""Fused `GroupedQueryAttention`."""

import functools
from typing import Any

from jax import Array
from jax.ad_checkpoint import checkpoint_name
from praxis.layers import grouped_query_attention, sharding

from praxis_cudnn_attn.attention.inputs import Inputs
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import Refusal
from praxis_cudnn_attn.layers import functions, praxis_masks, probabilities, steps
from praxis_cudnn_attn.layers.base import FusedAttention
from praxis_cudnn_attn.layers.praxis_masks import LayerMask
from praxis_cudnn_attn.layers.probabilities import UnavailableProbabilities
from praxis_cudnn_attn.layers.replay import Replay, shadowed


class CudnnGroupedQueryAttention(FusedAttention, grouped_query_attention.GroupedQueryAttention):
    """`GroupedQueryAttention` on a fused kernel, with native grouped heads.

    It replaces `__call__`, because the stock one gathers the keys along the sequence before its
    hook, which it also uses for decoding.
    """

    _replaced_method = "__call__"

    def __call__(
        self, query_vec: Array, key_vec: Array, value_vec: Array, atten_mask: Any,
        query_segment_pos: Array | None = None, key_segment_pos: Array | None = None,
    ) -> tuple[Array, Any]:  # fmt: skip
        shared, vectors = Replay(), (query_vec, key_vec, value_vec)
        query, key, value = shared.record(self, "_qkv", *vectors, unshard_kv_d=True)
        query = shared.record(self, "_maybe_rope", query, query_segment_pos)
        key = shared.record(self, "_maybe_rope", key, key_segment_pos)

        # In this layer, any mask value but 0 hides a key.
        given = praxis_masks.known_mask(atten_mask) or LayerMask(Mask(dense=atten_mask == 0))
        annotations = self.activation_split_dims_mapping
        is_cross = functions.is_cross_attention(self, query_vec, key_vec)
        with functions.made(self, query_vec, query_segment_pos, None, is_cross):
            plan = self._plan(
                Inputs(query, key, value),
                given,
                scale=self.dim_per_head**-0.5 / self.atten_temp,
                dropout_rate=0.0 if self.do_eval else self.atten_dropout_prob,
                placement=self._placement(annotations.btnh),
                needs_stock=self._overridden(),
            )

        def stock_mask() -> Any:
            is_array = not isinstance(atten_mask, Mask | praxis_masks.CarriedMask)
            return atten_mask if is_array else praxis_masks.to_praxis(atten_mask, query, key)

        if self._leaves_to_praxis(plan):
            positions = query_segment_pos, key_segment_pos
            with shared.replaying():
                encoded, probs = super().__call__(*vectors, stock_mask(), *positions)
            return encoded, probs
        self.update_decode_state("key_state", key)
        self.update_decode_state("value_state", value)
        dropout_key = shared.record(self, "next_prng_key") if plan.has_dropout else None
        encoded = plan.run(dropout_key, zero_fully_masked=False)
        encoded = self.post(sharding.shard(encoded, annotations.btnh))
        encoded = checkpoint_name(sharding.shard(encoded, annotations.btd), "out_proj")

        if not probabilities.may_be_read(self, atten_mask):
            return encoded, UnavailableProbabilities()
        with shared.replaying():
            _, probs = self._atten_context(query, key, value, stock_mask())
        return encoded, probabilities.marked(probs)

    def _atten_context(self, *args: Any, **kwargs: Any) -> Any:
        if functions.are_supplied_by(type(self)):
            raise ValueError(
                f"{type(self).__name__} supplies a mask or score function, which _atten_context "
                "cannot apply. Call super().__call__ for the attention itself."
            )
        return super()._atten_context(*args, **kwargs)

    def extend_step(self, *args: Any, **kwargs: Any) -> Any:
        with shadowed(self, "_atten_context", functools.partial(_step, self, self._atten_context)):
            return super().extend_step(*args, **kwargs)


def _step(
    layer: CudnnGroupedQueryAttention, stock: Any, query: Array, key: Array, value: Array, mask: Any
) -> Any:
    """Takes the place of `_atten_context`, whose probabilities Praxis's `extend_step` drops."""
    needs_stock = list(layer._overridden())
    if layer.atten_dropout_prob > 0 and not layer.do_eval:
        needs_stock.append(Refusal("the step has dropout", "decode with do_eval=True"))
    annotations = layer.activation_split_dims_mapping
    step = steps.Step(
        query=query,
        keys=[key],
        values=[value],
        mask=Mask(dense=mask == 0),
        scale=layer.dim_per_head**-0.5 / layer.atten_temp,
        cache_axes=annotations.bskh,
        query_axes=annotations.btnh,
    )
    encoded = steps.attend(layer, step, needs_stock)
    return stock(query, key, value, mask) if encoded is None else (encoded, None)
