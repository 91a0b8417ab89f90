"""Models and stacks that describe their masks as a `Mask`, where Praxis builds a T×S array."""

import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from praxis.layers import transformers
from praxis.layers.transformer_models import (
    LanguageModelType,
    TransformerEncoderDecoder,
    TransformerLm,
)

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.layers import overrides, stacks
from praxis_cudnn_attn.layers.base import LayerMixin
from praxis_cudnn_attn.layers.praxis_masks import CarriedMask


class FusedTransformerLm(TransformerLm):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = _bind(TransformerLm.__call__, self, args, kwargs)
        if call["segment_mask"] is None:
            causal = self.model_type != LanguageModelType.BIDIRECTIONAL
            follows = call["causal_attention_mask"]
            prefix = follows <= 0.5 if causal and follows is not None else None
            ids = _segment_ids(call["segment_ids"], call["paddings"])
            mask = _with_int32_ids(Mask(causal=causal, segment_ids=ids, prefix=prefix))
            # The stacks leave this mask unchanged, so analyse it once, here.
            length = ids.shape[1]
            call["segment_mask"] = stacks.analysed(
                mask, self.fprop_dtype, length, length, is_final=False
            )
        return _call_with_masks(super().__call__, call, self.transformer)


class FusedTransformerEncoderDecoder(TransformerEncoderDecoder):
    def encode(self, *args: Any, **kwargs: Any) -> Any:
        call = _bind(TransformerEncoderDecoder.encode, self, args, kwargs)
        if call["input_segment_mask"] is None:
            ids = _segment_ids(call["input_segment_ids"], call["input_paddings"])
            mask = _with_int32_ids(Mask(segment_ids=ids))
            call["input_segment_mask"] = CarriedMask.of(mask, self.fprop_dtype)
        return _call_with_masks(super().encode, call, self.encoder)

    def fprop_with_encoder_output(self, *args: Any, **kwargs: Any) -> Any:
        call = _bind(TransformerEncoderDecoder.fprop_with_encoder_output, self, args, kwargs)
        target_ids = _segment_ids(call["target_segment_ids"], call["target_paddings"])
        if call["target_segment_mask"] is None:
            own = _with_int32_ids(Mask(causal=True, segment_ids=target_ids))
            call["target_segment_mask"] = CarriedMask.of(own, self.fprop_dtype)
        if call["cross_segment_mask"] is None:
            input_ids = _segment_ids(call["input_segment_ids"], call["input_paddings"])
            cross = _with_int32_ids(Mask(segment_ids=target_ids, kv_segment_ids=input_ids))
            call["cross_segment_mask"] = CarriedMask.of(cross, self.fprop_dtype)
        return _call_with_masks(super().fprop_with_encoder_output, call, self.decoder)


class _OutermostStack(LayerMixin):
    """A stack with no model around it, which would build a T×S mask from the paddings alone."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with stacks.carrying_masks():
            return super().__call__(*args, **kwargs)


class FusedStackedTransformer(_OutermostStack, transformers.StackedTransformer):
    pass


class FusedStackedTransformerRepeated(_OutermostStack, transformers.StackedTransformerRepeated):
    pass


class FusedPipelinedTransformer(_OutermostStack, transformers.PipelinedTransformer):
    pass


def _call_with_masks(method: Any, call: dict[str, Any], stack: Any) -> Any:
    """Calls a model's method, which hands its masks to `stack`. A user's code gets arrays."""
    with stacks.carrying_masks():
        if not (overrides.is_from_praxis(method) and stacks.is_stock(stack)):
            carried = {name: one for name, one in call.items() if isinstance(one, CarriedMask)}
            call = call | {name: one.to_array() for name, one in carried.items()}
        return method(**call)


def _bind(method: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name. Praxis's signatures are long, and differ between versions."""
    bound = inspect.signature(method).bind(layer, *args, **kwargs)
    bound.apply_defaults()
    call = dict(bound.arguments)
    del call["self"]
    return call | call.pop("input_kwargs", {})


def _segment_ids(segment_ids: Array | None, paddings: Array) -> Array:
    """Praxis makes the padding a segment of its own, whose tokens see each other."""
    return jnp.asarray(1 - paddings, jnp.int32) if segment_ids is None else jnp.asarray(segment_ids)


def _with_int32_ids(mask: Mask) -> Mask:
    """Praxis compares ids of any dtype, so fractional ones are distinct documents too."""
    assert mask.segment_ids is not None
    return masks.with_batch(masks.with_int32_ids(mask), mask.segment_ids.shape[0])
