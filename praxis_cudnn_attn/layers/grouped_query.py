"""The fused `GroupedQueryAttention`."""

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
from praxis_cudnn_attn.layers.replay import Replay, shadowing_attribute


class CudnnGroupedQueryAttention(FusedAttention, grouped_query_attention.GroupedQueryAttention):
    """`GroupedQueryAttention` on a fused kernel, with native grouped heads.

    It replaces all of `__call__`. Replacing `_atten_context` would not do, because the stock
    `__call__` gathers the keys along the sequence before that method, and decoding uses it too.
    """

    _replaced_method = "__call__"

    def __call__(
        self,
        query_vec: Array,
        key_vec: Array,
        value_vec: Array,
        atten_mask: Any,
        query_segment_pos: Array | None = None,
        key_segment_pos: Array | None = None,
    ) -> tuple[Array, Any]:
        """Projects and attends as Praxis does, and returns the output and the probabilities.

        After a kernel, the probabilities are a placeholder, unless a user's class could read them.
        """
        replay = Replay()
        query, key, value = replay.record(
            self, "_qkv", query_vec, key_vec, value_vec, unshard_kv_d=True
        )
        query = replay.record(self, "_maybe_rope", query, query_segment_pos)
        key = replay.record(self, "_maybe_rope", key, key_segment_pos)

        layer_mask = praxis_masks.known_mask(atten_mask)
        if layer_mask is None:
            # In this layer, any mask value but 0 hides a key.
            layer_mask = LayerMask(Mask(dense=atten_mask == 0))
        annotations = self.activation_split_dims_mapping
        is_cross = functions.is_cross_attention(self, query_vec, key_vec)
        with functions.make_for_call(
            self, query_vec, query_segment_pos, is_cross_attention=is_cross
        ):
            plan = self._plan(
                Inputs(query, key, value),
                layer_mask,
                scale=self.dim_per_head**-0.5 / self.atten_temp,
                dropout_rate=0.0 if self.do_eval else self.atten_dropout_prob,
                placement=self._placement(annotations.btnh),
                needs_stock=self._overrides_need_stock(),
            )

        def stock_mask() -> Any:
            if isinstance(atten_mask, Mask | praxis_masks.CarriedMask):
                return praxis_masks.to_praxis(atten_mask, query, key)
            return atten_mask

        if self._leaves_to_praxis(plan):
            with replay.replaying():
                encoded, probs = super().__call__(
                    query_vec, key_vec, value_vec, stock_mask(), query_segment_pos, key_segment_pos
                )
            return encoded, probs

        self.update_decode_state("key_state", key)
        self.update_decode_state("value_state", value)
        dropout_key = replay.record(self, "next_prng_key") if plan.has_dropout else None
        encoded = plan.run(dropout_key, zero_fully_masked=False)
        encoded = self.post(sharding.shard(encoded, annotations.btnh))
        encoded = checkpoint_name(sharding.shard(encoded, annotations.btd), "out_proj")

        if not probabilities.may_be_read(self, atten_mask):
            return encoded, UnavailableProbabilities()
        with replay.replaying():
            _, probs = self._atten_context(query, key, value, stock_mask())
        return encoded, probabilities.mark_for_explain(probs)

    def _atten_context(self, *args: Any, **kwargs: Any) -> Any:
        """Runs Praxis's own attention, or raises if that would drop a mask or score function."""
        if functions.are_supplied_by(type(self)):
            raise ValueError(
                f"{type(self).__name__} supplies a mask or score function, which _atten_context "
                "cannot apply. Call super().__call__ for the attention itself."
            )
        return super()._atten_context(*args, **kwargs)

    def extend_step(self, *args: Any, **kwargs: Any) -> Any:
        """Runs Praxis's `extend_step`, with a fused step in the place of `_atten_context`."""
        fused_step = functools.partial(_attend_in_step, self, self._atten_context)
        with shadowing_attribute(self, "_atten_context", fused_step):
            return super().extend_step(*args, **kwargs)


def _attend_in_step(
    layer: CudnnGroupedQueryAttention,
    stock_atten_context: Any,
    query: Array,
    key: Array,
    value: Array,
    mask: Any,
) -> Any:
    """Does the work of `_atten_context` in a step, on a kernel if one is chosen.

    The probabilities are then None, since Praxis's `extend_step` drops them.
    """
    needs_stock = list(layer._overrides_need_stock())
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
    if encoded is None:
        return stock_atten_context(query, key, value, mask)
    return encoded, None
