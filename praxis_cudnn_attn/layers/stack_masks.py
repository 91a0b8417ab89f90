"""Adds padding and causality to a mask's structure, as a stack adds them to a T×S array.

A stack combines its masks in one module-level function, which importing this module wraps. A
subclass of the stack could not do the same, since the pipeline insists on the exact class.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array
from praxis.layers import transformers

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import analyse
from praxis_cudnn_attn.compat import changes
from praxis_cudnn_attn.layers import linearity
from praxis_cudnn_attn.layers.praxis_masks import CarriedMask, structure_of

type _Combine = Callable[..., tuple[Any, Any]]

_KNOWN_ARGUMENTS = (
    "inputs", "paddings", "causal_attention", "segment_mask", "cross_inputs", "cross_paddings",
    "cross_segment_mask", "fold_padding_with_segment_mask",
)  # fmt: skip


def accepting_stack_masks(stock: _Combine) -> _Combine:
    """Extends `compute_attention_masks_for_fprop`. Each mask comes out in the form it went in."""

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
