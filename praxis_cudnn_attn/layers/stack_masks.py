"""Carries a `Mask` through Praxis's transformer stacks, which expect a T×S array.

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
from praxis_cudnn_attn.attention.log import not_linear
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.compat import changes
from praxis_cudnn_attn.layers import lazy
from praxis_cudnn_attn.layers.praxis_masks import LazyMask

type _Combine = Callable[..., tuple[Any, Any]]

_KNOWN_ARGUMENTS = (
    "inputs", "paddings", "causal_attention", "segment_mask", "cross_inputs", "cross_paddings",
    "cross_segment_mask", "fold_padding_with_segment_mask",
)  # fmt: skip


def accepting_stack_masks(stock: _Combine) -> _Combine:
    """Extends `compute_attention_masks_for_fprop`. Arrays, and all else, still go to `stock`."""

    @functools.wraps(stock)
    def combine(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not any(isinstance(one, LazyMask) for one in (*args, *kwargs.values())):
            return stock(*args, **kwargs)
        given = dict(zip(_KNOWN_ARGUMENTS, args, strict=False)) | kwargs
        surplus = args[len(_KNOWN_ARGUMENTS) :]

        def call_stock(**changed: Any) -> tuple[Any, Any]:
            arguments = given | changed
            leading = [arguments.pop(name) for name in _KNOWN_ARGUMENTS[: len(args)]]
            return stock(*leading, *surplus, **arguments)

        unknown = (*surplus, *(kwargs[name] for name in kwargs.keys() - _KNOWN_ARGUMENTS))
        if any(value is not None for value in unknown):
            # It may change the mask in any way, so Praxis must build that itself.
            not_linear(
                "Praxis's stack builds its mask with an argument that this package does not know, "
                "so the mask is a T×S array. Results are exact."
            )
            arrays = {name: lazy.built(value) for name, value in given.items()}
            return call_stock(**arrays)
        return _combined(given, call_stock)

    return combine


def _combined(given: dict[str, Any], call_stock: _Combine) -> tuple[Any, Any]:
    own, cross = given.get("segment_mask"), given.get("cross_segment_mask")
    # Praxis is left only what takes no T×S array. The compiler drops what is replaced below.
    without: dict[str, Any] = {"cross_segment_mask": None} if isinstance(cross, LazyMask) else {}
    if isinstance(own, LazyMask):
        without |= dict.fromkeys(
            ("segment_mask", "causal_attention", "fold_padding_with_segment_mask")
        )
    self_mask, cross_mask = call_stock(**without)
    dtype = given["inputs"].dtype
    if isinstance(own, LazyMask):
        paddings = None if given.get("fold_padding_with_segment_mask") else given["paddings"]
        mask = for_self_attention(own, paddings, causal=bool(given.get("causal_attention")))
        self_mask = LazyMask.of(mask, jnp.result_type(dtype, own.dtype))
    if isinstance(cross, LazyMask) and given.get("cross_inputs") is not None:
        mask = for_cross_attention(cross, given["cross_paddings"])
        cross_mask = LazyMask.of(mask, jnp.result_type(given["cross_inputs"].dtype, cross.dtype))
    return self_mask, cross_mask


def for_self_attention(given: LazyMask, paddings: Array | None, *, causal: bool) -> Mask:
    """Adds what a stack adds to `segment_mask`."""
    original = mask = given.mask
    if given.is_final:
        return mask
    if causal:
        mask = dataclasses.replace(mask, causal=True, prefix=None)
    if paddings is not None:
        # Merged with a T×S mask, Praxis's padding hides the padded queries too.
        padding, merged = paddings > 0.5, mask.causal or given.shape[2] > 1
        mask = masks.hide_keys(mask, padding)
        if merged:
            mask = masks.hide_queries(mask, padding)
    batch, *_, length = given.shape
    return with_analysis(analysis.inherited(mask, original), batch, length, length)


def for_cross_attention(given: LazyMask, paddings: Array) -> Mask:
    if given.is_final:
        return given.mask
    batch, _, q_len, kv_len = given.shape
    return with_analysis(masks.hide_keys(given.mask, paddings > 0.5), batch, q_len, kv_len)


def with_analysis(mask: Mask, batch: int, q_len: int, kv_len: int) -> Mask:
    """Analyses a mask here, so that no layer below has to."""
    canonical = analysis.inherited(masks.canonical(mask, batch, 1, q_len, kv_len), mask)
    return analysis.analysed(canonical, (batch, q_len, kv_len))


changes.put(
    "praxis.layers.transformers.compute_attention_masks_for_fprop",
    accepting_stack_masks(transformers.compute_attention_masks_for_fprop),
)
