"""Swaps the classes in a config for their fused counterparts, and back."""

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

from praxis_cudnn_attn.attention.types import Refusal
from praxis_cudnn_attn.layers import (
    derived,
    dot_product,
    functions,
    grouped_query,
    local,
    models,
    multi_query,
    overrides,
    stacks,
)
from praxis_cudnn_attn.layers.base import FusedAttention

# These tables map each of Praxis's classes to its fused counterpart.
_LAYERS = {
    attentions.LocalSelfAttentionAlibi: local.CudnnLocalSelfAttentionAlibi,
    attentions.LocalSelfAttentionRelativeBias: local.CudnnLocalSelfAttentionRelativeBias,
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
_STOCK = {fused: stock for stock, fused in (_LAYERS | _MODELS | _STACKS).items()}


@dataclasses.dataclass(frozen=True)
class Conversion:
    """A converted config, and what became of its attention templates."""

    config: Any
    fused: tuple[str, ...]  # the classes of the templates that are now fused
    left_stock: dict[str, str]  # the attention classes that are not, and why


def fuse(config: Any, options: dict[str, Any]) -> Conversion:
    """Converts a copy of `config`, and sets `options` on each fused attention template."""
    if not isinstance(config, fdl.Buildable):
        raise TypeError(
            f"Expected a pax_fiddle.Config, got {type(config).__name__}. "
            "Pass the config before it is instantiated, such as `experiment.task()`."
        )
    config = copy.deepcopy(config)

    fused = set()
    left_stock = {}
    for node in configs(config):
        cls = built_class(node)
        if is_attention(cls) and not issubclass(cls, FusedAttention):
            _refuse_functions(cls)
            reasons = why_it_stays_stock(cls)
            if reasons:
                left_stock[name_of(cls)] = "; also, ".join(map(str, reasons))
            else:
                _convert(node, _LAYERS)
        if issubclass(built_class(node), FusedAttention):
            fdl.assign(node, **options)
            fused.add(built_class(node).__name__)

    for node in configs(config):
        # A model with no fused layer would gain nothing.
        if issubclass(built_class(node), tuple(_MODELS)) and configs(node, FusedAttention):
            _convert(node, _MODELS)

    # Only a stack at the top is converted. A fused model carries the masks of the stacks in it.
    is_stack = issubclass(built_class(config), tuple(_STACKS))
    if is_stack and fused and not _needs_segment_mask(config):
        _convert(config, _STACKS)
    return Conversion(config, tuple(sorted(fused)), left_stock)


def name_of(cls: type) -> str:
    """Returns a class's name, with its module if it has the name of another class that we fuse."""
    has_stock_name = any(stock.__name__ == cls.__name__ for stock in _LAYERS)
    if has_stock_name and cls not in _LAYERS:
        return f"{cls.__module__}.{cls.__name__}"
    return cls.__name__


def _fusable_ancestor(cls: type) -> type | None:
    """Returns the nearest of Praxis's attention classes that has a fused counterpart, if any."""
    return next((base for base in cls.__mro__ if base in _LAYERS), None)


def _refuse_functions(cls: type) -> None:
    """Raises if a subclass of a stock layer supplies a mask or score function.

    Such a class would drop the function on stock Praxis, and so as the reference of a comparison.
    """
    stock = _fusable_ancestor(cls)
    if stock is not None and functions.are_supplied_by(cls):
        raise TypeError(
            f"Expected a class with {' or '.join(functions.MAKERS)} to derive from a fused layer, "
            f"got {cls.__name__}. Derive it from {_LAYERS[stock].__name__}."
        )


def why_it_stays_stock(cls: type) -> list[Refusal]:
    """Returns the reasons why `fuse` cannot convert an attention class, or none if it can.

    `cls` must not be fused already.
    """
    stock = _fusable_ancestor(cls)
    if stock is None:
        reason = f"{cls.__name__} derives from none of Praxis's attention classes"
        return [Refusal(reason, "derive it from one, or call dot_product_attention in it")]

    ours = _LAYERS[stock]
    obstacles = list(overrides.obstacles_to_fusing(cls, ours, ours._replaced_method))
    if drops_the_mask(cls):
        reason = (
            f"{cls.__name__} does not give the mask to its kernel, so the documents of a packed "
            "or padded row see each other"
        )
        remedy = f"put {stock.__name__} back, drop is_causal, and fuse the model"
        return [Refusal(reason, remedy, changes_maths=True)]
    if has_praxis_kernel(cls):
        reason = f"{cls.__name__} decodes on a kernel of Praxis's own, which is not given the mask"
        return [Refusal(reason, f"put {stock.__name__} back, and fuse the model")]
    if obstacles and overrides.is_from_praxis(cls):
        # The usual remedies are changes to the class, which a user cannot make to one of Praxis's.
        return [Refusal(obstacles[0].reason, "no fused kernel has its maths")]
    return obstacles


def _convert(node: Any, counterparts: dict[Any, Any]) -> None:
    """Makes a config build the fused counterpart of its class, unless it builds one already."""
    cls: Any = built_class(node)
    if issubclass(cls, tuple(counterparts.values())):
        return
    stock = next(base for base in cls.__mro__ if base in counterparts)
    ours = counterparts[stock]
    fdl.update_callable(node, ours if cls is stock else derived.counterpart(cls, ours))


def unfuse(config: Any) -> Any:
    """Returns a copy of `config` that runs Praxis's own attention, as a reference to compare with.

    A user's subclass keeps its overrides and variables. One of Praxis's GPU layers is what is being
    checked, so it becomes its nearest stock ancestor.
    """
    config = copy.deepcopy(config)
    for node in configs(config):
        cls: Any = derived.original_class(built_class(node))
        if has_praxis_kernel(cls):
            cls = next(base for base in cls.__mro__ if base in _LAYERS)
        cls = _STOCK.get(cls, cls)
        if issubclass(cls, FusedAttention):
            # A user's subclass of a fused layer has no stock class to go back to.
            node.backend = "stock"
            node.attention_dtype = None
        elif cls not in (built_class(node), object):
            fdl.update_callable(node, cls, drop_invalid_args=True)
    return config


def configs(config: Any, kind: type = object) -> list[Any]:
    """Returns every config in the tree of `config`, itself included, that builds a `kind`."""
    nodes = (node for node, _ in daglish.iterate(config) if isinstance(node, fdl.Buildable))
    return [node for node in nodes if issubclass(built_class(node), kind)]


def built_class(node: Any) -> type:
    """Returns the class that a config builds, or `object` if the config calls a function."""
    built = fdl.get_callable(node)
    return built if isinstance(built, type) else object


def is_attention(cls: type) -> bool:
    """Returns whether a class is an attention layer, whether or not it can be fused."""
    return issubclass(cls, tuple(_LAYERS)) or hasattr(cls, "_dot_atten")


def has_praxis_kernel(cls: type) -> bool:
    """Returns whether a class is, or derives from, one of Praxis's own GPU attention layers."""
    modules = {base.__module__ for base in cls.__mro__}
    return is_attention(cls) and "praxis.layers.gpu_fast_attention" in modules


def drops_the_mask(cls: type) -> bool:
    """Returns whether a class is one of Praxis's GPU layers that use `is_causal` and no mask."""
    return has_praxis_kernel(cls) and hasattr(cls, "is_causal")


def _needs_segment_mask(stack: Any) -> bool:
    """Returns whether any block in a stack's config must be called with a `segment_mask`."""
    blocks = configs(stack, transformers.StackedTransformer)
    return any(map(stacks.needs_segment_mask, blocks))
