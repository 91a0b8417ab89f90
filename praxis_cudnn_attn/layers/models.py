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
from praxis_cudnn_attn.layers import overrides, praxis_masks, stacks
from praxis_cudnn_attn.layers.base import LayerMixin
from praxis_cudnn_attn.layers.praxis_masks import CarriedMask


class FusedTransformerLm(TransformerLm):
    """A `TransformerLm` that gives its stack the structure of the mask."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs Praxis's `__call__`, with a `CarriedMask` as `segment_mask` if none is given."""
        arguments = _arguments_by_name(TransformerLm.__call__, self, args, kwargs)
        if arguments["segment_mask"] is None:
            causal = self.model_type != LanguageModelType.BIDIRECTIONAL
            is_causal_token = arguments["causal_attention_mask"]
            prefix = None
            if causal and is_causal_token is not None:
                prefix = is_causal_token <= 0.5
            ids = _segment_ids(arguments["segment_ids"], arguments["paddings"])
            mask = _with_int32_ids(Mask(causal=causal, segment_ids=ids, prefix=prefix))
            # The stacks leave this mask unchanged, so analyse it once, here.
            length = ids.shape[1]
            arguments["segment_mask"] = stacks.carry_with_analysis(
                mask, self.fprop_dtype, length, length, is_final=False
            )
        return _call_with_masks(super().__call__, arguments, self.transformer)


class FusedTransformerEncoderDecoder(TransformerEncoderDecoder):
    """A `TransformerEncoderDecoder` that gives its stacks the structure of each mask."""

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        """Runs Praxis's encoder, with a `CarriedMask` as its mask if none is given."""
        arguments = _arguments_by_name(TransformerEncoderDecoder.encode, self, args, kwargs)
        if arguments["input_segment_mask"] is None:
            ids = _segment_ids(arguments["input_segment_ids"], arguments["input_paddings"])
            mask = _with_int32_ids(Mask(segment_ids=ids))
            arguments["input_segment_mask"] = CarriedMask.from_mask(mask, self.fprop_dtype)
        return _call_with_masks(super().encode, arguments, self.encoder)

    def fprop_with_encoder_output(self, *args: Any, **kwargs: Any) -> Any:
        """Runs Praxis's decoder, with a `CarriedMask` for each mask that is not given."""
        stock_method = TransformerEncoderDecoder.fprop_with_encoder_output
        arguments = _arguments_by_name(stock_method, self, args, kwargs)
        target_ids = _segment_ids(arguments["target_segment_ids"], arguments["target_paddings"])
        if arguments["target_segment_mask"] is None:
            self_mask = _with_int32_ids(Mask(causal=True, segment_ids=target_ids))
            arguments["target_segment_mask"] = CarriedMask.from_mask(self_mask, self.fprop_dtype)
        if arguments["cross_segment_mask"] is None:
            input_ids = _segment_ids(arguments["input_segment_ids"], arguments["input_paddings"])
            cross_mask = _with_int32_ids(Mask(segment_ids=target_ids, kv_segment_ids=input_ids))
            arguments["cross_segment_mask"] = CarriedMask.from_mask(cross_mask, self.fprop_dtype)
        return _call_with_masks(super().fprop_with_encoder_output, arguments, self.decoder)


class _OutermostStack(LayerMixin):
    """The base of a fused stack that has no model around it to carry the masks.

    The stock stack would build a T×S mask from the paddings alone.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with stacks.carrying_masks():
            return super().__call__(*args, **kwargs)


class FusedStackedTransformer(_OutermostStack, transformers.StackedTransformer):
    """A `StackedTransformer` at the top of a fused config."""


class FusedStackedTransformerRepeated(_OutermostStack, transformers.StackedTransformerRepeated):
    """A `StackedTransformerRepeated` at the top of a fused config."""


class FusedPipelinedTransformer(_OutermostStack, transformers.PipelinedTransformer):
    """A `PipelinedTransformer` at the top of a fused config."""


def _call_with_masks(method: Any, arguments: dict[str, Any], stack: Any) -> Any:
    """Calls a model's method, which passes its masks on to `stack`.

    If the method or the stack is a user's, each `CarriedMask` first becomes Praxis's array.
    """
    with stacks.carrying_masks():
        if not (overrides.is_from_praxis(method) and stacks.runs_no_user_code(stack)):
            arguments = arguments | praxis_masks.carried_to_arrays(arguments)
        return method(**arguments)


def _arguments_by_name(
    method: Callable[..., Any], layer: Any, args: Any, kwargs: Any
) -> dict[str, Any]:
    """Returns all the arguments of a call to `method` by name, with defaults and without `self`.

    This saves repeating Praxis's signatures, which are long, and differ between versions.
    """
    bound = inspect.signature(method).bind(layer, *args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    del arguments["self"]
    other_keywords = arguments.pop("input_kwargs", {})  # Praxis's name for `**kwargs`
    return arguments | other_keywords


def _segment_ids(segment_ids: Array | None, paddings: Array) -> Array:
    """Returns the segment ids, or Praxis's default for them, which it makes from the paddings.

    In that default the padding is a segment of its own, whose tokens see each other.
    """
    if segment_ids is None:
        return jnp.asarray(1 - paddings, jnp.int32)
    return jnp.asarray(segment_ids)


def _with_int32_ids(mask: Mask) -> Mask:
    """Returns the mask with int32 segment ids, and with its arrays broadcast to their batch.

    Praxis compares ids of any dtype, so ids that differ by a fraction stay distinct documents.
    """
    assert mask.segment_ids is not None
    return masks.with_batch(masks.with_int32_ids(mask), mask.segment_ids.shape[0])
