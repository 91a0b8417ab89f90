"""Decides, at each of Praxis's stacks, whether a mask goes on as structure or as an array.

A `CarriedMask` goes only where all the code that will receive it is known: Praxis's own stacks and
`Transformer`, and our own layers. Everywhere else gets Praxis's array, as `origins` describes.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import fiddle as fdl
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array
from praxis.layers import pipeline, transformers
from praxis.layers.transformers import (
    PipelinedTransformer,
    StackedTransformer,
    StackedTransformerRepeated,
    Transformer,
)

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import analyse
from praxis_cudnn_attn.compat import changes
from praxis_cudnn_attn.layers import linearity, origins, overrides, praxis_masks
from praxis_cudnn_attn.layers.praxis_masks import CarriedMask, structure_of

_STACKS = StackedTransformer, StackedTransformerRepeated, PipelinedTransformer
_STOCK_CALLS = {inspect.unwrap(cls.__call__) for cls in _STACKS}
_PIPELINES = pipeline.LayerwiseShardablePipelined, pipeline.CircularLayerwiseShardablePipelined

type _Combine = Callable[..., tuple[Any, Any]]

_KNOWN_ARGUMENTS = (
    "inputs", "paddings", "causal_attention", "segment_mask", "cross_inputs", "cross_paddings",
    "cross_segment_mask", "fold_padding_with_segment_mask",
)  # fmt: skip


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
            own = for_self_attention(own, added, causal=block.mask_self_attention)
        if cross is not None and cross_paddings is not None:
            cross = for_cross_attention(cross, cross_paddings)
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


def accepting_stack_masks(stock: _Combine) -> _Combine:
    """Extends `compute_attention_masks_for_fprop`, in which a stack adds padding and causality.

    Each mask comes out in the form it went in. Importing this module wraps that function. A
    subclass of the stack could not do the same, since the pipeline insists on the exact class.
    """

    @functools.wraps(stock)
    def combine(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if all(structure_of(one) is None for one in (*args, *kwargs.values())):
            return stock(*args, **kwargs)
        given = dict(zip(_KNOWN_ARGUMENTS, args, strict=False)) | kwargs
        surplus = args[len(_KNOWN_ARGUMENTS) :]

        def call_stock(**changed: Any) -> tuple[Any, Any]:
            arguments = given | changed
            leading = [arguments.pop(name) for name in _KNOWN_ARGUMENTS[: len(args)]]
            return stock(*leading, *surplus, **arguments)

        unknown = (*surplus, *(kwargs[name] for name in kwargs.keys() - _KNOWN_ARGUMENTS))
        if all(value is None for value in unknown):
            return _combined(given, call_stock)
        # The argument may change the mask in any way, so Praxis must build that itself.
        linearity.report(
            "Praxis's stack builds its mask with an argument that this package does not know, "
            "so the mask is a T×S array. Results are exact."
        )
        carried = {name: one for name, one in given.items() if isinstance(one, CarriedMask)}
        return call_stock(**{name: one.to_array() for name, one in carried.items()})

    return combine


def _combined(given: dict[str, Any], call_stock: _Combine) -> tuple[Any, Any]:
    own, cross = given.get("segment_mask"), given.get("cross_segment_mask")
    # Praxis cannot take a `CarriedMask`. It gets neither that nor what would build a T×S array.
    withheld = ["cross_segment_mask"] if isinstance(cross, CarriedMask) else []
    if isinstance(own, CarriedMask):
        withheld += ["segment_mask", "causal_attention", "fold_padding_with_segment_mask"]
    self_mask, cross_mask = call_stock(**dict.fromkeys(withheld))
    if (structure := structure_of(own)) is not None:
        paddings = None if given.get("fold_padding_with_segment_mask") else given["paddings"]
        final = for_self_attention(structure, paddings, causal=bool(given.get("causal_attention")))
        self_mask = _in_the_form_of(own, final, self_mask)
    if (structure := structure_of(cross)) is not None and cross_mask is not None:
        final = for_cross_attention(structure, given["cross_paddings"])
        cross_mask = _in_the_form_of(cross, final, cross_mask)
    return self_mask, cross_mask


def _in_the_form_of(given: Any, final: CarriedMask, from_stock: Array) -> CarriedMask | Array:
    dtype = jnp.result_type(given.dtype, from_stock.dtype)
    # A user's block may hand it to a stack of its own, which then adds its own padding.
    carried = dataclasses.replace(final, dtype=dtype, is_final=False)
    return carried if isinstance(given, CarriedMask) else carried.recorded_for(from_stock)


def for_self_attention(given: CarriedMask, paddings: Array | None, *, causal: bool) -> CarriedMask:
    """Adds what a stack adds to `segment_mask`."""
    if given.is_final:
        return given
    mask = given.mask
    is_causal_already = mask.causal and mask.prefix is None
    adds_nothing = paddings is None and (is_causal_already or not causal)
    if adds_nothing and given.lifted_analysis is not None:
        return dataclasses.replace(given, is_final=True)

    if causal:
        mask = dataclasses.replace(mask, causal=True, prefix=None)
    if paddings is not None:
        mask = masks.hide_keys(mask, paddings > 0.5)
        # Merged with a T×S mask, Praxis's padding hides the padded queries too.
        if mask.causal or given.shape[2] > 1:
            mask = masks.hide_queries(mask, paddings > 0.5)
    length = given.shape[3]
    return analysed(mask, given.dtype, length, length, is_final=True)


def for_cross_attention(given: CarriedMask, paddings: Array) -> CarriedMask:
    if given.is_final:
        return given
    mask = masks.hide_keys(given.mask, paddings > 0.5)
    q_len, kv_len = given.shape[2:]
    return analysed(mask, given.dtype, q_len, kv_len, is_final=True)


def analysed(mask: Mask, dtype: Any, q_len: int, kv_len: int, *, is_final: bool) -> CarriedMask:
    """Analyses a mask here, so that no layer below has to."""
    (batch,) = jnp.broadcast_shapes(*(array.shape[:1] for array in masks.arrays(mask).values()))
    mask = masks.canonical(mask, batch, 1, q_len, kv_len)
    return CarriedMask.of(mask, dtype, analyse(mask, (batch, q_len, kv_len)), is_final=is_final)


changes.put(
    "praxis.layers.transformers.compute_attention_masks_for_fprop",
    accepting_stack_masks(transformers.compute_attention_masks_for_fprop),
)
