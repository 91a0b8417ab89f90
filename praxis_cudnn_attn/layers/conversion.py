"""Swaps the classes in a config for their fused counterparts."""

import copy
import dataclasses
from typing import Any

import fiddle as fdl
from fiddle import daglish
from praxis.layers import (
    attentions,
    conformers,
    grouped_query_attention,
    multi_query_attention,
    transformer_models,
    transformers,
)

from praxis_cudnn_attn.layers import dot_product, grouped_query, models, multi_query
from praxis_cudnn_attn.layers.base import FusedAttention

# Exact classes only: a subclass may change the maths in a way that a swap would drop.
_LAYERS = {
    attentions.DotProductAttention: dot_product.CudnnDotProductAttention,
    attentions.DotProductAttentionWithLPB: dot_product.CudnnDotProductAttentionWithLPB,
    attentions.LocalSelfAttention: dot_product.CudnnLocalSelfAttention,
    conformers.DotProductAttentionWithContext: dot_product.CudnnDotProductAttentionWithContext,
    grouped_query_attention.GroupedQueryAttention: grouped_query.CudnnGroupedQueryAttention,
    multi_query_attention.MultiQueryDotProductAttention: (
        multi_query.CudnnMultiQueryDotProductAttention
    ),
    multi_query_attention.MultiQueryDotProductAttentionLPB: (
        multi_query.CudnnMultiQueryDotProductAttentionLPB
    ),
}
_MODELS = {
    transformer_models.TransformerLm: models.FusedTransformerLm,
    transformer_models.TransformerEncoderDecoder: models.FusedTransformerEncoderDecoder,
}
_STACKS = {
    transformers.StackedTransformer: models.FusedStackedTransformer,
    transformers.StackedTransformerRepeated: models.FusedStackedTransformerRepeated,
    transformers.PipelinedTransformer: models.FusedPipelinedTransformer,
}
_STACK_FIELDS = (
    "stacked_transformer_tpl",
    "encoder_stacked_transformer_tpl",
    "decoder_stacked_transformer_tpl",
)
_STOCK = {fused: stock for stock, fused in (_LAYERS | _MODELS | _STACKS).items()}


@dataclasses.dataclass(frozen=True)
class Conversion:
    config: Any
    fused: tuple[str, ...]  # the classes of the templates that are now fused
    left_stock: tuple[str, ...]  # attention classes that have no fused counterpart
    dense_masks: tuple[str, ...]  # models that still build their T×S mask


def fuse(config: Any, options: dict[str, Any]) -> Conversion:
    """Converts a copy of `config`, and sets `options` on each fused attention template."""
    if not isinstance(config, fdl.Buildable):
        raise TypeError(
            f"Expected a pax_fiddle.Config, got {type(config).__name__}. "
            "Pass the config before it is instantiated, such as `experiment.task()`."
        )
    config = copy.deepcopy(config)
    fused, left_stock, dense_masks = set(), set(), set()
    for node in configs(config):
        if built_class(node) in _LAYERS:
            fdl.update_callable(node, _LAYERS[built_class(node)])
        if issubclass(built_class(node), FusedAttention):
            fdl.assign(node, **options)
            fused.add(built_class(node).__name__)
        elif is_attention(built_class(node)):
            left_stock.add(built_class(node).__name__)
    for node in configs(config):
        cls = built_class(node)
        if cls in _MODELS and _passes_masks_on([getattr(node, f, None) for f in _STACK_FIELDS]):
            fdl.update_callable(node, _MODELS[cls])
        elif issubclass(cls, tuple(_MODELS)) and not issubclass(cls, tuple(_MODELS.values())):
            dense_masks.add(cls.__name__)
    outermost = built_class(config)
    if outermost in _STACKS and _passes_masks_on(config) and not _needs_segment_mask(config):
        fdl.update_callable(config, _STACKS[outermost])
    return Conversion(config, *(tuple(sorted(names)) for names in (fused, left_stock, dense_masks)))


def unfuse(config: Any) -> Any:
    """A copy of `config` with Praxis's own classes, as a reference to compare with.

    A subclass of a fused class becomes its nearest stock ancestor, so that a fault in its overrides
    is not in the reference too. So do Praxis's own GPU kernels, which drop the mask.
    """

    def is_kernel(cls: type) -> bool:
        return issubclass(cls, (FusedAttention, *_STOCK)) or has_praxis_kernel(cls)

    config = copy.deepcopy(config)
    for node in configs(config):
        if is_kernel(built_class(node)):
            ancestors = (cls for cls in built_class(node).__mro__ if not is_kernel(cls))
            stock = next(cls for cls in ancestors if issubclass(cls, tuple(_STOCK.values())))
            fdl.update_callable(node, stock, drop_invalid_args=True)
    return config


def configs(config: Any, kind: type = object) -> list[Any]:
    """Every config in the tree of `config`, itself included, that builds a `kind`."""
    nodes = (node for node, _ in daglish.iterate(config) if isinstance(node, fdl.Buildable))
    return [node for node in nodes if issubclass(built_class(node), kind)]


def built_class(node: Any) -> type:
    built = fdl.get_callable(node)
    return built if isinstance(built, type) else object


def is_attention(cls: type) -> bool:
    return issubclass(cls, tuple(_LAYERS)) or hasattr(cls, "_dot_atten")


def has_praxis_kernel(cls: type) -> bool:
    modules = {base.__module__ for base in cls.__mro__}
    return is_attention(cls) and "praxis.layers.gpu_fast_attention" in modules


def _needs_segment_mask(stack: Any) -> bool:
    blocks = configs(stack, transformers.StackedTransformer)
    return any(block.packed_input or block.fold_padding_with_segment_mask for block in blocks)


def _passes_masks_on(template: Any) -> bool:
    """Whether only code that knows `Mask` stands between this stack and its attention."""
    if template is None:
        return True
    if isinstance(template, (list, tuple)):
        return all(map(_passes_masks_on, template))
    cls = built_class(template)
    if cls is transformers.PipelinedTransformer:
        return _passes_masks_on(template.pipeline_stage)
    if cls is transformers.StackedTransformerRepeated:
        return _passes_masks_on(template.block)
    if cls is transformers.StackedTransformer:
        return _passes_masks_on(template.transformer_layer_params_tpl)
    if cls is transformers.Transformer:
        return _passes_masks_on([template.tr_atten_tpl, template.cross_atten_tpl])
    return cls in _LAYERS.values()
