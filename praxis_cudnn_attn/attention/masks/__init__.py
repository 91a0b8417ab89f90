"""`Mask`, the functions that edit it, and what is read from its data.

mask        `Mask` itself, `&` and `|`, and the functions that read and edit its fields.
checks      Checks a caller's mask, and puts it in the canonical form that backends expect.
analysis    `Analysis`, which holds all that kernels read from a mask's arrays. It is built from:
ranges      The range of keys that each query sees, and of queries that see each key.
documents   Those ranges, as a list of documents.
"""

from praxis_cudnn_attn.attention.masks.checks import (
    canonical,
    local_window,
)
from praxis_cudnn_attn.attention.masks.mask import (
    Mask,
    Window,
    arrays,
    as_pairwise,
    axes,
    hide_keys,
    hide_queries,
    indices_for_user,
    key_ids,
    labels,
    lengths_as_padding,
    limit_to_array,
    limit_to_lengths,
    limit_to_window,
    map_arrays,
    pad_to_lengths,
    parts,
    positions,
    sees_itself,
    shift_queries,
    split_prefix,
    tile,
    with_arrays,
    with_batch,
    with_int32_ids,
    with_key_ids,
)

__all__ = [
    "Mask",
    "Window",
    "arrays",
    "as_pairwise",
    "axes",
    "canonical",
    "hide_keys",
    "hide_queries",
    "indices_for_user",
    "key_ids",
    "labels",
    "lengths_as_padding",
    "limit_to_array",
    "limit_to_lengths",
    "limit_to_window",
    "local_window",
    "map_arrays",
    "pad_to_lengths",
    "parts",
    "positions",
    "sees_itself",
    "shift_queries",
    "split_prefix",
    "tile",
    "with_arrays",
    "with_batch",
    "with_int32_ids",
    "with_key_ids",
]
