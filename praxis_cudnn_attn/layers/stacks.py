"""Decides, at each of Praxis's stacks, whether a mask goes on as structure or as an array.

A `CarriedMask` goes only where all the code that will receive it is known: Praxis's own stacks and
`Transformer`, and our own layers. Everywhere else gets Praxis's array, as `origins` describes.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import fiddle as fdl
import jax.numpy as jnp
from flax import linen as nn
from praxis.layers import pipeline
from praxis.layers.transformers import (
    PipelinedTransformer,
    StackedTransformer,
    StackedTransformerRepeated,
    Transformer,
)

from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.layers import origins, overrides, praxis_masks, stack_masks
from praxis_cudnn_attn.layers.praxis_masks import CarriedMask

_STACKS = StackedTransformer, StackedTransformerRepeated, PipelinedTransformer
_STOCK_CALLS = {inspect.unwrap(cls.__call__) for cls in _STACKS}
_PIPELINES = pipeline.LayerwiseShardablePipelined, pipeline.CircularLayerwiseShardablePipelined


@contextlib.contextmanager
def carrying_masks() -> Iterator[None]:
    """Inside, each of Praxis's stacks gets its masks in the form that suits what it contains."""
    with origins.scope(), origins.kept_across_remat(), nn.intercept_methods(_intercept):
        yield


def is_stock(stack: Any) -> bool:
    """Whether a stack, or a config of one, runs no code but Praxis's before its blocks."""
    cls = _class_of(stack)
    return cls in _STACKS or (overrides.is_ours(cls) and issubclass(cls, _STACKS))


def needs_segment_mask(block: Any) -> bool:
    return bool(block.packed_input or block.fold_padding_with_segment_mask)


def _intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    function, stack = context.orig_method.func, context.module
    if context.method_name != "__call__" or not isinstance(stack, _STACKS):
        return method(*args, **kwargs)
    with origins.scope():  # a stack may be the body of a scan, which is a trace of its own
        if inspect.unwrap(function) not in _STOCK_CALLS:
            return method(*args, **kwargs)
        call = inspect.signature(function).bind(stack, *args, **kwargs)
        for name, structure in _structures(stack, call.arguments).items():
            if _takes_structure(stack):
                call.arguments[name] = structure
            elif isinstance(call.arguments.get(name), CarriedMask | None):
                call.arguments[name] = structure.to_array()
        return method(*call.args[1:], **call.kwargs)


def _structures(stack: Any, given: dict[str, Any]) -> dict[str, CarriedMask]:
    """The masks whose structure is known. What the blocks would add is added here, once."""
    own = praxis_masks.structure_of(given.get("segment_mask"))
    cross = praxis_masks.structure_of(given.get("cross_segment_mask"))
    block = stack if isinstance(stack, StackedTransformer) else _stock_block(stack)
    paddings, cross_paddings = given["paddings"], given.get("cross_paddings")
    # A pipeline's caller may have cut the batch into microbatches already.
    if block is not None and jnp.ndim(given["inputs"]) == 3:
        if given.get("segment_mask") is None and not needs_segment_mask(block):
            hides_nothing = Mask(kv_padding=jnp.zeros(paddings.shape, bool))
            own = CarriedMask.of(hides_nothing, given["inputs"].dtype)
        if own is not None:
            added = None if block.fold_padding_with_segment_mask else paddings
            own = stack_masks.for_self_attention(own, added, causal=block.mask_self_attention)
        if cross is not None and cross_paddings is not None:
            cross = stack_masks.for_cross_attention(cross, cross_paddings)
    found = {"segment_mask": own, "cross_segment_mask": cross}
    return {name: structure for name, structure in found.items() if structure is not None}


def _takes_structure(stack: Any) -> bool:
    """Whether a `CarriedMask` that enters this stack would meet no user's code."""
    if isinstance(stack, PipelinedTransformer):
        # The pipeline would cut an array up. Its stage decides again, on the far side.
        return type(stack.pipeline) in _PIPELINES and is_stock(stack.pipeline.single_stage_body)
    if (block := _stock_block(stack)) is None:
        return False
    templates = block.transformer_layer_params_tpl
    return all(
        _class_of(one) is Transformer
        and overrides.is_ours(_class_of(one.tr_atten_tpl))
        and overrides.is_ours(_class_of(one.cross_atten_tpl or one.tr_atten_tpl))
        for one in (templates if isinstance(templates, list | tuple) else [templates])
    )


def _stock_block(stack: Any) -> Any:
    """The `StackedTransformer` in a stack or config. None if a subclass could alter its inputs."""
    if not is_stock(stack):
        return None
    if issubclass(_class_of(stack), PipelinedTransformer):
        return _stock_block(stack.pipeline_stage)
    if issubclass(_class_of(stack), StackedTransformerRepeated):
        return _stock_block(stack.block)
    return stack


def _class_of(layer_or_config: Any) -> Any:
    is_config = isinstance(layer_or_config, fdl.Buildable)
    return fdl.get_callable(layer_or_config) if is_config else type(layer_or_config)
