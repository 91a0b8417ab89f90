"""Models and stacks that hand their layers a `Mask`, where Praxis builds a T×S array."""

import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from praxis import pax_fiddle
from praxis.layers import transformer_models, transformers

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.layers import stack_masks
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
            mask = _carry(Mask(causal=causal, segment_ids=ids, prefix=prefix)).mask
            # This model's stacks add no padding, so the analysis will outlast them.
            call["segment_mask"] = StackMask(
                stack_masks.with_analysis(mask, ids.shape, ids.shape[1])
            )
        return super().__call__(**call)


class FusedTransformerEncoderDecoder(transformer_models.TransformerEncoderDecoder):
    def encode(self, *args: Any, **kwargs: Any) -> Any:
        call = _bind(transformer_models.TransformerEncoderDecoder.encode, self, args, kwargs)
        if call["input_segment_mask"] is None:
            ids = _ids(call["input_segment_ids"], call["input_paddings"])
            call["input_segment_mask"] = _ahead_of(
                self.encoder, _carry(Mask(segment_ids=ids)), call["input_paddings"]
            )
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
            mask = _carry(Mask(causal=True, segment_ids=target_ids))
            call["target_segment_mask"] = _ahead_of(self.decoder, mask, call["target_paddings"])
        if call["cross_segment_mask"] is None:
            input_ids = _ids(call["input_segment_ids"], call["input_paddings"])
            mask = _carry(Mask(segment_ids=target_ids, kv_segment_ids=input_ids))
            if _stock_block(self.decoder) is not None:
                mask = stack_masks.for_cross_attention(mask, call["input_paddings"])
            call["cross_segment_mask"] = mask
        return super().fprop_with_encoder_output(**call)


class _OutermostStack(LayerMixin):
    """A stack with no model around it, which would build a T×S mask from the paddings alone."""

    def __call__(
        self, inputs: Array, paddings: Array, segment_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if segment_mask is None:
            segment_mask = _ahead_of(self, StackMask(Mask()), paddings)
        return super().__call__(inputs, paddings, segment_mask, *args, **kwargs)


class FusedStackedTransformer(_OutermostStack, transformers.StackedTransformer):
    pass


class FusedStackedTransformerRepeated(_OutermostStack, transformers.StackedTransformerRepeated):
    pass


class FusedPipelinedTransformer(_OutermostStack, transformers.PipelinedTransformer):
    pass


def _ahead_of(stack: Any, carried: StackMask, paddings: Array) -> StackMask:
    """Finishes the mask once for all blocks, if it is certain what each of them would add."""
    if (block := _stock_block(stack)) is None:
        return carried
    added = None if block.fold_padding_with_segment_mask else paddings
    shape = paddings.shape[0], paddings.shape[1]
    return stack_masks.for_self_attention(carried, shape, added, causal=block.mask_self_attention)


def _stock_block(stack: Any) -> Any:
    """The `StackedTransformer` in a layer or config. None if a subclass could alter its inputs."""
    cls = stack.cls if isinstance(stack, pax_fiddle.Config) else type(stack)
    if cls in (transformers.PipelinedTransformer, FusedPipelinedTransformer):
        return _stock_block(stack.pipeline_stage)
    if cls in (transformers.StackedTransformerRepeated, FusedStackedTransformerRepeated):
        return _stock_block(stack.block)
    return stack if cls in (transformers.StackedTransformer, FusedStackedTransformer) else None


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
