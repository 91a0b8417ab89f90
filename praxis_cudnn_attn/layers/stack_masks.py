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
from jaxtyping import Array, Bool
from praxis.layers import transformers

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.log import log_once
from praxis_cudnn_attn.attention.masks import Mask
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
        padding = None if given.get("fold_padding_with_segment_mask") else given["paddings"] > 0.5
        self_mask = _self_attention_mask(own.mask, padding, bool(given.get("causal_attention")))
    if isinstance(cross, StackMask) and given.get("cross_inputs") is not None:
        cross_mask = masks.hide_keys(cross.mask, given["cross_paddings"] > 0.5)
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


def _self_attention_mask(mask: Mask, padding: Bool[Array, "B T"] | None, causal: bool) -> Mask:
    if causal:
        mask = dataclasses.replace(mask, causal=True, prefix=None)
    if padding is None:
        return mask
    # Merged with a T×S mask, Praxis's padding hides the padded queries too.
    merged = mask.causal or mask.segment_ids is not None
    return dataclasses.replace(mask, kv_padding=padding, q_padding=padding if merged else None)


changes.put(
    "praxis.layers.transformers.compute_attention_masks_for_fprop",
    accepting_stack_masks(transformers.compute_attention_masks_for_fprop),
)
