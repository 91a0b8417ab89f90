"""Models and stacks that hand their layers a `Mask`, where Praxis builds a T×S array."""

import inspect
from collections.abc import Callable
from typing import Any

import fiddle as fdl
import jax.numpy as jnp
from fiddle import daglish
from jax import Array
from praxis import pax_fiddle
from praxis.layers import transformers
from praxis.layers.transformer_models import (
    LanguageModelType,
    TransformerEncoderDecoder,
    TransformerLm,
)

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.layers import lazy, retry, stack_masks
from praxis_cudnn_attn.layers.base import LayerMixin
from praxis_cudnn_attn.layers.overrides import classes_of_the_user
from praxis_cudnn_attn.layers.praxis_masks import LazyMask


class FusedTransformerLm(TransformerLm):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = _bind(TransformerLm.__call__, self, args, kwargs)
        if call["segment_mask"] is None:
            causal = self.model_type != LanguageModelType.BIDIRECTIONAL
            follows = call["causal_attention_mask"]
            prefix = follows <= 0.5 if causal and follows is not None else None
            ids = _ids(call["segment_ids"], call["paddings"])
            mask = _with_int32_ids(Mask(causal=causal, segment_ids=ids, prefix=prefix))
            # This model's stacks add no padding, so the analysis will outlast them.
            mask = stack_masks.with_analysis(mask, ids.shape[0], ids.shape[1], ids.shape[1])
            call["segment_mask"] = LazyMask.of(mask, self.fprop_dtype)
        return _run(self, lambda lm: super().__call__, call)


class FusedTransformerEncoderDecoder(TransformerEncoderDecoder):
    def encode(self, *args: Any, **kwargs: Any) -> Any:
        call = _bind(TransformerEncoderDecoder.encode, self, args, kwargs)
        if call["input_segment_mask"] is None:
            ids = _ids(call["input_segment_ids"], call["input_paddings"])
            mask = LazyMask.of(_with_int32_ids(Mask(segment_ids=ids)), self.fprop_dtype)
            call["input_segment_mask"] = _ahead_of(self.encoder, mask, call["input_paddings"])
        return _run(self, lambda model: super().encode, call)

    def fprop_with_encoder_output(self, *args: Any, **kwargs: Any) -> Any:
        call = _bind(TransformerEncoderDecoder.fprop_with_encoder_output, self, args, kwargs)
        target_ids = _ids(call["target_segment_ids"], call["target_paddings"])
        if call["target_segment_mask"] is None:
            own = _with_int32_ids(Mask(causal=True, segment_ids=target_ids))
            mask = LazyMask.of(own, self.fprop_dtype)
            call["target_segment_mask"] = _ahead_of(self.decoder, mask, call["target_paddings"])
        if call["cross_segment_mask"] is None:
            input_ids = _ids(call["input_segment_ids"], call["input_paddings"])
            cross = _with_int32_ids(Mask(segment_ids=target_ids, kv_segment_ids=input_ids))
            mask = LazyMask.of(cross, self.fprop_dtype)
            if _stock_block(self.decoder) is not None:
                cross = stack_masks.for_cross_attention(mask, call["input_paddings"])
                mask = LazyMask.of(cross, self.fprop_dtype, is_final=True)
            call["cross_segment_mask"] = mask
        ours = FusedTransformerEncoderDecoder
        return _run(self, lambda model: super(ours, model).fprop_with_encoder_output, call)


class _OutermostStack(LayerMixin):
    """A stack with no model around it, which would build a T×S mask from the paddings alone."""

    def __call__(
        self, inputs: Array, paddings: Array, segment_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if segment_mask is None:
            nothing = Mask(kv_padding=jnp.zeros(paddings.shape, bool))
            segment_mask = _ahead_of(self, LazyMask.of(nothing, inputs.dtype), paddings)

        def method_of(stack: Any) -> Callable[..., Any]:
            stock = super().__call__
            return lambda mask: stock(inputs, paddings, mask, *args, **kwargs)

        return _run(self, method_of, {"mask": segment_mask})


class FusedStackedTransformer(_OutermostStack, transformers.StackedTransformer):
    pass


class FusedStackedTransformerRepeated(_OutermostStack, transformers.StackedTransformerRepeated):
    pass


class FusedPipelinedTransformer(_OutermostStack, transformers.PipelinedTransformer):
    pass


def _run(layer: Any, method_of: Callable[[Any], Callable[..., Any]], call: dict[str, Any]) -> Any:
    """Calls a method. If a user's class cannot take a `LazyMask`, it is called again with arrays.

    `jax.numpy` builds the array by itself, but `jax.lax` and `isinstance` do not.
    """
    if not (users := _users_classes_in_stacks(layer)):
        return method_of(layer)(**call)
    return retry.or_with_arrays(
        layer,
        lambda layer: method_of(layer)(**call),
        lambda layer: method_of(layer)(**{name: lazy.built(one) for name, one in call.items()}),
        f"{' or '.join(users)} needs the attention mask as a T×S array",
    )


def _users_classes_in_stacks(layer: Any) -> list[str]:
    names = ("stacked_transformer_tpl", "block", "pipeline_stage", "transformer_layer_params_tpl")
    stacks = [value for name, value in vars(layer).items() if name.endswith(names)]
    nodes = (node for node, _ in daglish.iterate(stacks) if isinstance(node, fdl.Buildable))
    built = (fdl.get_callable(node) for node in nodes)
    classes = (one for cls in built if isinstance(cls, type) for one in classes_of_the_user(cls))
    return sorted({cls.__name__ for cls in classes})


def _ahead_of(stack: Any, given: LazyMask, paddings: Array) -> LazyMask:
    """Finishes the mask once for all blocks, if it is certain what each of them would add."""
    if (block := _stock_block(stack)) is None:
        return given
    added = None if block.fold_padding_with_segment_mask else paddings
    mask = stack_masks.for_self_attention(given, added, causal=block.mask_self_attention)
    return LazyMask.of(mask, given.dtype, is_final=True)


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


def _with_int32_ids(mask: Mask) -> Mask:
    """Praxis compares ids of any dtype, so fractional ones are distinct documents too."""
    assert mask.segment_ids is not None
    return masks.with_batch(masks.with_int32_ids(mask), mask.segment_ids.shape[0])
