"""Models and stacks that hand their layers a `Mask`, where Praxis builds a T×S array."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from praxis.layers import transformer_models, transformers

from praxis_cudnn_attn.attention.masks import mask as masks
from praxis_cudnn_attn.attention.masks.mask import Mask
from praxis_cudnn_attn.layers.base import LayerMixin
from praxis_cudnn_attn.layers.praxis_masks import StackMask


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


def _accepting_structure(stock: Callable[..., tuple[Any, Any]]) -> Callable[..., tuple[Any, Any]]:
    """Extends the function with which a stack combines its masks. Arrays still go to `stock`.

    A subclass of the stack cannot do this, since the pipeline insists on the exact class.
    """

    @functools.wraps(stock)
    def combine(
        inputs: Array,
        paddings: Any = None,
        causal_attention: bool = False,
        segment_mask: Any = None,
        cross_inputs: Array | None = None,
        cross_paddings: Any = None,
        cross_segment_mask: Any = None,
        fold_padding_with_segment_mask: bool = False,
    ) -> tuple[Any, Any]:
        own, cross = isinstance(segment_mask, StackMask), isinstance(cross_segment_mask, StackMask)
        self_mask, cross_mask = stock(
            inputs,
            paddings,
            causal_attention and not own,
            None if own else segment_mask,
            cross_inputs,
            cross_paddings,
            None if cross else cross_segment_mask,
            fold_padding_with_segment_mask=fold_padding_with_segment_mask and not own,
        )
        if own:
            hidden = None if fold_padding_with_segment_mask else paddings > 0.5
            self_mask = _self_attention_mask(segment_mask.mask, hidden, causal_attention)
        if cross and cross_inputs is not None:
            cross_mask = masks.hide_keys(cross_segment_mask.mask, cross_paddings > 0.5)
        return self_mask, cross_mask

    return combine


def _self_attention_mask(mask: Mask, padding: Array | None, causal: bool) -> Mask:
    if causal:
        mask = dataclasses.replace(mask, causal=True, prefix=None)
    if padding is None:
        return mask
    # Merged with a T×S mask, Praxis's padding hides the padded queries too.
    merged = mask.causal or mask.segment_ids is not None
    return dataclasses.replace(mask, kv_padding=padding, q_padding=padding if merged else None)


transformers.compute_attention_masks_for_fprop = _accepting_structure(
    transformers.compute_attention_masks_for_fprop
)
