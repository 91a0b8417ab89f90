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

# The parameters of Praxis's `compute_attention_masks_for_fprop`, in order.
_KNOWN_ARGUMENTS = (
    "inputs",
    "paddings",
    "causal_attention",
    "segment_mask",
    "cross_inputs",
    "cross_paddings",
    "cross_segment_mask",
    "fold_padding_with_segment_mask",
)


@contextlib.contextmanager
def carrying_masks() -> Iterator[None]:
    """Gives each of Praxis's stacks, inside this context, its masks in the form that suits it."""
    with origins.scope(), origins.kept_across_remat(), nn.intercept_methods(_intercept):
        yield


def runs_no_user_code(stack: Any) -> bool:
    """Returns whether a stack, or a config of one, runs no user's code before its blocks."""
    cls = _class_of(stack)
    return cls in _STACKS or (overrides.is_ours(cls) and issubclass(cls, _STACKS))


def needs_segment_mask(block: Any) -> bool:
    """Returns whether a `StackedTransformer`, or a config of one, must get a `segment_mask`."""
    return bool(block.packed_input or block.fold_padding_with_segment_mask)


def _intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Runs a method as a Flax interceptor, and converts its masks if it is a stack's `__call__`."""
    function = context.orig_method.func
    stack = context.module
    if context.method_name != "__call__" or not isinstance(stack, _STACKS):
        return method(*args, **kwargs)
    with origins.scope():  # A stack may be the body of a scan, which is a trace of its own.
        if inspect.unwrap(function) not in _STOCK_CALLS:
            return method(*args, **kwargs)
        call = inspect.signature(function).bind(stack, *args, **kwargs)
        for name, structure in _known_masks(stack, call.arguments).items():
            if _takes_structure(stack):
                call.arguments[name] = structure
            elif isinstance(call.arguments.get(name), CarriedMask | None):
                call.arguments[name] = structure.to_array()
        return method(*call.args[1:], **call.kwargs)


def _known_masks(stack: Any, arguments: dict[str, Any]) -> dict[str, CarriedMask]:
    """Returns the structure of each of a stack's masks for which it is known, by argument name.

    Where possible, the padding and causality that every block would add are added here, once.
    """
    self_mask = structure_of(arguments.get("segment_mask"))
    cross_mask = structure_of(arguments.get("cross_segment_mask"))
    block = stack if isinstance(stack, StackedTransformer) else _stock_block(stack)
    paddings = arguments["paddings"]
    cross_paddings = arguments.get("cross_paddings")

    # The inputs have another axis if a pipeline's caller has cut them into microbatches already.
    if block is not None and jnp.ndim(arguments["inputs"]) == 3:
        if arguments.get("segment_mask") is None and not needs_segment_mask(block):
            hides_nothing = Mask(kv_padding=jnp.zeros(paddings.shape, bool))
            self_mask = CarriedMask.from_mask(hides_nothing, arguments["inputs"].dtype)
        if self_mask is not None:
            added_paddings = None if block.fold_padding_with_segment_mask else paddings
            self_mask = _final_self_mask(
                self_mask, added_paddings, causal=block.mask_self_attention
            )
        if cross_mask is not None and cross_paddings is not None:
            cross_mask = _final_cross_mask(cross_mask, cross_paddings)

    by_name = {"segment_mask": self_mask, "cross_segment_mask": cross_mask}
    return {name: structure for name, structure in by_name.items() if structure is not None}


def _takes_structure(stack: Any) -> bool:
    """Returns whether a `CarriedMask` that enters this stack would meet no user's code."""
    if isinstance(stack, PipelinedTransformer):
        # The pipeline would cut an array into new ones, of unknown structure. So it carries the
        # structure as far as its stage, which is a stack too, and decides again.
        return type(stack.pipeline) in _PIPELINES and runs_no_user_code(
            stack.pipeline.single_stage_body
        )
    block = _stock_block(stack)
    if block is None:
        return False
    templates = block.transformer_layer_params_tpl
    if not isinstance(templates, list | tuple):
        templates = [templates]
    return all(map(_is_transformer_with_our_attention, templates))


def _is_transformer_with_our_attention(template: Any) -> bool:
    """Returns whether a config builds the stock `Transformer`, with only our attention layers."""
    return (
        _class_of(template) is Transformer
        and overrides.is_ours(_class_of(template.tr_atten_tpl))
        and overrides.is_ours(_class_of(template.cross_atten_tpl or template.tr_atten_tpl))
    )


def _stock_block(stack: Any) -> Any:
    """Returns the `StackedTransformer`, or its config, that a stack is or repeats.

    The result is None if it, or a stack around it, is a subclass, which could alter the inputs.
    """
    if not runs_no_user_code(stack):
        return None
    if issubclass(_class_of(stack), PipelinedTransformer):
        return _stock_block(stack.pipeline_stage)
    if issubclass(_class_of(stack), StackedTransformerRepeated):
        return _stock_block(stack.block)
    return stack


def _class_of(layer_or_config: Any) -> Any:
    """Returns the class of a layer, or the class that a config builds."""
    is_config = isinstance(layer_or_config, fdl.Buildable)
    return fdl.get_callable(layer_or_config) if is_config else type(layer_or_config)


def accepting_stack_masks(stock: _Combine) -> _Combine:
    """Wraps Praxis's `compute_attention_masks_for_fprop`, so that it takes a mask in either form.

    That is the function in which a stack adds padding and causality. Each mask comes out in the
    form in which it went in. Importing this module installs the wrapper. A subclass of the stack
    could not do the same job, since the pipeline insists on the exact class.
    """

    @functools.wraps(stock)
    def combine(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if all(structure_of(value) is None for value in (*args, *kwargs.values())):
            return stock(*args, **kwargs)
        arguments = dict(zip(_KNOWN_ARGUMENTS, args, strict=False)) | kwargs
        unknown_args = args[len(_KNOWN_ARGUMENTS) :]
        unknown_kwargs = [kwargs[name] for name in kwargs.keys() - _KNOWN_ARGUMENTS]

        def call_stock(**changed: Any) -> tuple[Any, Any]:
            """Calls Praxis's function as it was called, but for the arguments in `changed`."""
            keywords = arguments | changed
            positional = [keywords.pop(name) for name in _KNOWN_ARGUMENTS[: len(args)]]
            return stock(*positional, *unknown_args, **keywords)

        if all(value is None for value in (*unknown_args, *unknown_kwargs)):
            return _combine_structures(arguments, call_stock)
        # An unknown argument may change the mask in any way, so Praxis must build that itself.
        linearity.report(
            "Praxis's stack builds its mask with an argument that this package does not know, "
            "so the mask is a T×S array. Results are exact."
        )
        return call_stock(**praxis_masks.carried_to_arrays(arguments))

    return combine


def _combine_structures(arguments: dict[str, Any], call_stock: _Combine) -> tuple[Any, Any]:
    """Returns a stack's masks for self and cross attention, each with its structure if known."""
    segment_mask = arguments.get("segment_mask")
    cross_segment_mask = arguments.get("cross_segment_mask")

    # Praxis cannot take a `CarriedMask`. It gets None for that, and for the arguments that would
    # make it build a T×S array in its place.
    withheld = []
    if isinstance(cross_segment_mask, CarriedMask):
        withheld += ["cross_segment_mask"]
    if isinstance(segment_mask, CarriedMask):
        withheld += ["segment_mask", "causal_attention", "fold_padding_with_segment_mask"]
    self_mask, cross_mask = call_stock(**dict.fromkeys(withheld, None))

    self_structure = structure_of(segment_mask)
    if self_structure is not None:
        is_folded = arguments.get("fold_padding_with_segment_mask")
        paddings = None if is_folded else arguments["paddings"]
        causal = bool(arguments.get("causal_attention"))
        final = _final_self_mask(self_structure, paddings, causal=causal)
        self_mask = _in_original_form(segment_mask, final, self_mask)

    cross_structure = structure_of(cross_segment_mask)
    if cross_structure is not None and cross_mask is not None:
        final = _final_cross_mask(cross_structure, arguments["cross_paddings"])
        cross_mask = _in_original_form(cross_segment_mask, final, cross_mask)
    return self_mask, cross_mask


def _in_original_form(original: Any, final: CarriedMask, from_stock: Array) -> CarriedMask | Array:
    """Returns `final` if `original` was carried, or else Praxis's array with `final` recorded."""
    dtype = jnp.result_type(original.dtype, from_stock.dtype)
    # A user's block may hand the mask to a stack of its own, which then adds its own padding.
    carried = dataclasses.replace(final, dtype=dtype, is_final=False)
    return carried if isinstance(original, CarriedMask) else carried.recorded_for(from_stock)


def _final_self_mask(carried: CarriedMask, paddings: Array | None, *, causal: bool) -> CarriedMask:
    """Adds a stack's padding and causality to its `segment_mask`, and analyses the result."""
    if carried.is_final:
        return carried
    mask = carried.mask
    is_causal_already = mask.causal and mask.prefix is None
    adds_nothing = paddings is None and (is_causal_already or not causal)
    if adds_nothing and carried.lifted_analysis is not None:
        return dataclasses.replace(carried, is_final=True)

    if causal:
        mask = dataclasses.replace(mask, causal=True, prefix=None)
    if paddings is not None:
        mask = masks.hide_keys(mask, paddings > 0.5)
        # Merged with a T×S mask, Praxis's padding hides the padded queries too.
        if mask.causal or carried.shape[2] > 1:
            mask = masks.hide_queries(mask, paddings > 0.5)
    length = carried.shape[3]
    return carry_with_analysis(mask, carried.dtype, length, length, is_final=True)


def _final_cross_mask(carried: CarriedMask, paddings: Array) -> CarriedMask:
    """Adds the keys' padding to a stack's `cross_segment_mask`, and analyses the result."""
    if carried.is_final:
        return carried
    mask = masks.hide_keys(carried.mask, paddings > 0.5)
    q_len, kv_len = carried.shape[2:]
    return carry_with_analysis(mask, carried.dtype, q_len, kv_len, is_final=True)


def carry_with_analysis(
    mask: Mask, dtype: Any, q_len: int, kv_len: int, *, is_final: bool
) -> CarriedMask:
    """Analyses a mask and returns both as a `CarriedMask`, so that no layer has to analyse it."""
    batch_shapes = [array.shape[:1] for array in masks.arrays(mask).values()]
    (batch,) = jnp.broadcast_shapes(*batch_shapes)
    heads = 1
    mask = masks.canonical(mask, batch, heads, q_len, kv_len)
    analysis = analyse(mask, (batch, q_len, kv_len))
    return CarriedMask.from_mask(mask, dtype, analysis, is_final=is_final)


changes.put(
    "praxis.layers.transformers.compute_attention_masks_for_fprop",
    accepting_stack_masks(transformers.compute_attention_masks_for_fprop),
)
