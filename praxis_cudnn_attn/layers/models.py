"""Models and stacks that hand their layers a `Mask`, where Praxis builds a T×S array."""

import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from praxis.layers import transformer_models, transformers

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.layers.base import LayerMixin
from praxis_cudnn_attn.layers.stack_masks import StackMask


class FusedTransformerLm(transformer_models.TransformerLm):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = _bind(transformer_models.TransformerLm.__call__, self, args, kwargs)
        if call["segment_mask"] is None:
            causal = self.model_type != transformer_models.LanguageModelType.BIDIRECTIONAL
            follows = call["causal_attention_mask"]
            prefix = follows <= 0.5 if causal and follows is not None else None
            ids = _ids(call["segment_ids"], call["paddings"])
            call["segment_mask"] = _carry(Mask(causal=causal, segment_ids=ids, prefix=prefix))
        return super().__call__(**call)


class FusedTransformerEncoderDecoder(transformer_models.TransformerEncoderDecoder):
    def encode(self, *args: Any, **kwargs: Any) -> Any:
        call = _bind(transformer_models.TransformerEncoderDecoder.encode, self, args, kwargs)
        if call["input_segment_mask"] is None:
            ids = _ids(call["input_segment_ids"], call["input_paddings"])
            call["input_segment_mask"] = _carry(Mask(segment_ids=ids))
        return super().encode(**call)

    def fprop_with_encoder_output(self, *args: Any, **kwargs: Any) -> Any:
        call = _bind(
            transformer_models.TransformerEncoderDecoder.fprop_with_encoder_output,
            self,
            args,
            kwargs,
        )
        target_ids = _ids(call["target_segment_ids"], call["target_paddings"])
        if call["target_segment_mask"] is None:
            call["target_segment_mask"] = _carry(Mask(causal=True, segment_ids=target_ids))
        if call["cross_segment_mask"] is None:
            input_ids = _ids(call["input_segment_ids"], call["input_paddings"])
            call["cross_segment_mask"] = _carry(
                Mask(segment_ids=target_ids, kv_segment_ids=input_ids)
            )
        return super().fprop_with_encoder_output(**call)


class _OutermostStack(LayerMixin):
    """A stack with no model around it, which would build a T×S mask from the paddings alone."""

    def __call__(
        self, inputs: Array, paddings: Array, segment_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if segment_mask is None:
            segment_mask = StackMask(Mask())
        return super().__call__(inputs, paddings, segment_mask, *args, **kwargs)


class FusedStackedTransformer(_OutermostStack, transformers.StackedTransformer):
    pass


class FusedStackedTransformerRepeated(_OutermostStack, transformers.StackedTransformerRepeated):
    pass


class FusedPipelinedTransformer(_OutermostStack, transformers.PipelinedTransformer):
    pass


def _bind(method: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name. Praxis's signatures are long, and differ between versions."""
    bound = inspect.signature(method).bind(layer, *args, **kwargs)
    bound.apply_defaults()
    call = dict(bound.arguments)
    del call["self"]
    return call | call.pop("input_kwargs", {})


def _ids(segment_ids: Array | None, paddings: Array) -> Array:
    """Praxis makes the padding a segment of its own, whose tokens see each other."""
    return jnp.asarray(1 - paddings, jnp.int32) if segment_ids is None else jnp.asarray(segment_ids)


def _carry(mask: Mask) -> StackMask:
    assert mask.segment_ids is not None
    # Praxis compares ids of any dtype, so fractional ones are distinct documents too.
    return StackMask(masks.with_batch(masks.with_int32_ids(mask), mask.segment_ids.shape[0]))
