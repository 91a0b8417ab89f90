"""The one mask type, the ways to edit it, and (in `analysis`) what is read from its data."""

from praxis_cudnn_attn.attention.masks.checks import (
    canonical,
    local_window,
    with_arrays,
    with_int32_ids,
)
from praxis_cudnn_attn.attention.masks.edits import (
    extended,
    hide_keys,
    hide_queries,
    shifted,
    split_prefix,
    tile,
    with_batch,
    with_key_ids,
    within,
    within_array,
)
from praxis_cudnn_attn.attention.masks.mask import (
    Mask,
    Window,
    arrays,
    axes,
    key_ids,
    labels,
    map_arrays,
    parts,
    positions,
    sees_itself,
)

__all__ = [
    "Mask",
    "Window",
    "arrays",
    "axes",
    "canonical",
    "extended",
    "hide_keys",
    "hide_queries",
    "key_ids",
    "labels",
    "local_window",
    "map_arrays",
    "parts",
    "positions",
    "sees_itself",
    "shifted",
    "split_prefix",
    "tile",
    "with_arrays",
    "with_batch",
    "with_int32_ids",
    "with_key_ids",
    "within",
    "within_array",
]
