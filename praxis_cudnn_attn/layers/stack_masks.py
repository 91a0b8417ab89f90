"""Carries a `Mask` through Praxis's transformer stacks, which expect a T×S array.

A stack combines its masks in one module-level function, which importing this module wraps. A
subclass of the stack could not do the same, since the pipeline insists on the exact class.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array
from praxis.layers import transformers

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.log import log_once
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.compat import changes
from praxis_cudnn_attn.layers import praxis_masks

type _Combine = Callable[..., tuple[Any, Any]]

_KNOWN_ARGUMENTS = (
    "inputs", "paddings", "causal_attention", "segment_mask", "cross_inputs", "cross_paddings",
    "cross_segment_mask", "fold_padding_with_segment_mask",
)  # fmt: skip


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StackMask:
    """A `Mask` on its way through a stack, in the place of `segment_mask`.

    The pipeline asks that argument for its shape, to shard the batch axis of each `[B,L]` array.
    """

    mask: Mask
    # Whether it already holds what the stack would add, so that its analysis still stands.
    is_final: bool = dataclasses.field(default=False, metadata={"static": True})
    ndim = 2
    shape = (None, None)


def accepting_stack_masks(stock: _Combine) -> _Combine:
    """Extends `compute_attention_masks_for_fprop`. Arrays, and all else, still go to `stock`."""

    @functools.wraps(stock)
    def combine(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not any(isinstance(one, StackMask) for one in (*args, *kwargs.values())):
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
            log_once(
                logging.WARNING,
                "Praxis's stack builds its mask with an argument that this package does not know, "
                "so the mask is a T×S array. Results are exact; memory is not linear.",
            )
            return call_stock(**_as_arrays(given))
        return _combined(given, call_stock)

    return combine


def _combined(given: dict[str, Any], call_stock: _Combine) -> tuple[Any, Any]:
    own, cross = given.get("segment_mask"), given.get("cross_segment_mask")
    # Praxis is left only what takes no T×S array. The compiler drops what is replaced below.
    without: dict[str, Any] = {"cross_segment_mask": None} if isinstance(cross, StackMask) else {}
    if isinstance(own, StackMask):
        without |= dict.fromkeys(
            ("segment_mask", "causal_attention", "fold_padding_with_segment_mask")
        )
    self_mask, cross_mask = call_stock(**without)
    if isinstance(own, StackMask):
        paddings = None if given.get("fold_padding_with_segment_mask") else given["paddings"]
        causal = bool(given.get("causal_attention"))
        self_mask = for_self_attention(own, given["inputs"].shape[:2], paddings, causal=causal).mask
    if isinstance(cross, StackMask) and given.get("cross_inputs") is not None:
        cross_mask = for_cross_attention(cross, given["cross_paddings"]).mask
    return self_mask, cross_mask


def _as_arrays(given: dict[str, Any]) -> dict[str, Array | None]:
    """The array that Praxis's own model would have passed for each `StackMask`."""
    queries = given["inputs"]
    arrays: dict[str, Array | None] = {}
    for name, keys in (
        ("segment_mask", queries),
        ("cross_segment_mask", given.get("cross_inputs")),
    ):
        if isinstance(carried := given.get(name), StackMask):
            arrays[name] = None
            if keys is not None and masks.parts(carried.mask):
                arrays[name] = praxis_masks.to_praxis(carried.mask, queries, keys)
    return arrays


def for_self_attention(
    carried: StackMask, shape: tuple[int, int], paddings: Array | None, *, causal: bool
) -> StackMask:
    """Adds what a stack adds to `segment_mask`, for inputs of this `[B,T]`."""
    if carried.is_final:
        return carried
    mask = carried.mask
    if causal:
        mask = dataclasses.replace(mask, causal=True, prefix=None)
    if paddings is not None:
        # Merged with a T×S mask, Praxis's padding hides the padded queries too.
        padding, merged = paddings > 0.5, mask.causal or mask.segment_ids is not None
        mask = dataclasses.replace(mask, kv_padding=padding, q_padding=padding if merged else None)
    mask = with_analysis(analysis.inherited(mask, carried.mask), shape, shape[1])
    return StackMask(mask, is_final=True)


def for_cross_attention(carried: StackMask, paddings: Array) -> StackMask:
    if carried.is_final:
        return carried
    assert carried.mask.segment_ids is not None
    mask = masks.hide_keys(carried.mask, paddings > 0.5)
    return StackMask(with_analysis(mask, carried.mask.segment_ids.shape, paddings.shape[1]), True)


def with_analysis(mask: Mask, queries: tuple[int, ...], kv_len: int) -> Mask:
    """Analyses a mask here, so that no layer below has to. `queries` is `(B, T)`."""
    batch, q_len = queries
    if not masks.arrays(mask):
        return mask
    canonical = analysis.inherited(masks.canonical(mask, batch, 1, q_len, kv_len), mask)
    return analysis.analysed(canonical, (batch, q_len, kv_len))


changes.put(
    "praxis.layers.transformers.compute_attention_masks_for_fprop",
    accepting_stack_masks(transformers.compute_attention_masks_for_fprop),
)
