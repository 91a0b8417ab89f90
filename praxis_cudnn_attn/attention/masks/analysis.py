"""What kernels read from a mask's data.

A fused model makes the analysis once, before its first layer, and hands it on beside the mask. A
layer that is handed Praxis's array makes its own, and for any other call each device does.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from praxis_cudnn_attn.attention.masks import documents as document_lists
from praxis_cudnn_attn.attention.masks import ranges
from praxis_cudnn_attn.attention.masks.documents import Documents, Spans
from praxis_cudnn_attn.attention.masks.mask import PADDED_KEY, Mask, key_padding, labels, parts
from praxis_cudnn_attn.attention.masks.ranges import Ranges

type Extent = tuple[int, int, int]  # B, T and S

LABEL_GROUP = 16  # positions, which no tile has fewer of
_FAR = jnp.iinfo(jnp.int32).max

_KEY_PADDING = frozenset({"kv_padding", "kv_lengths"})
_SHOW_THE_DIAGONAL = frozenset({"causal", "window", "prefix", "segment_ids"})


class Labels(NamedTuple):
    """Ids that also carry the padding, for a kernel that tests them logit by logit.

    The bounds of each group of positions let it pass over another document's tiles.
    """

    each: Int32[Array, "*B L"]
    lowest: Int32[Array, "*B groups"]  # padding has labels below any id, and is left out
    highest: Int32[Array, "*B groups"]


class Analysis(NamedTuple):
    """It leaves out the window, which may differ from layer to layer. So methods take the mask.

    Each array has a batch axis and one other, so Pax's pipeline can cut it as it cuts the ids.
    """

    queries: Ranges
    keys: Ranges
    documents: Documents  # causal ones, if the mask is causal
    causal_documents: Documents | None  # of an array, which does not say whether it is causal
    labels: tuple[Labels, Labels] | None  # if ids or padding can leave holes in a range
    unused: Array | None  # the keys that no query sees, if finding them takes work
    dense_bits: Array | None  # the exception to that shape, which only a lone layer's mask has

    @property
    def extent(self) -> Extent:
        batch, q_len = self.queries.start.shape
        return batch, q_len, self.keys.start.shape[1]

    def key_ranges(self, mask: Mask) -> Ranges:
        """For each query, the keys that it sees."""
        return ranges.queries_in_window(self.queries, mask)

    def query_ranges(self, mask: Mask) -> Ranges:
        """For each key, the queries that see it."""
        return ranges.keys_in_window(self.keys, mask)

    def unused_keys(self, mask: Mask) -> Array | None:
        """As `find_unused_keys`."""
        if self.unused is not None and mask.window is None:
            return self.unused[:, None]
        return find_unused_keys(mask, *self.extent)

    def as_documents(self, mask: Mask, *, causal: bool) -> Documents:
        """The mask without its window, as documents that are all causal or all bidirectional."""
        if causal == mask.causal:
            return self.documents
        if causal and self.causal_documents is not None:
            return self.causal_documents
        return document_lists.read(self.queries, self.extent[2], causal=causal)

    def map(self, function: Callable[[Array, str], Any]) -> "Analysis":
        """Replaces each array by `function(array, its axis letters)`."""
        absent = {name: None for name, part in self._asdict().items() if part is None}
        mapped: Analysis = jax.tree.map(function, self, _AXES._replace(**absent))
        return mapped


_DOCUMENTS_AXES = Documents._make(
    [Spans._make(["bt"] * 3), Spans._make(["bt", "bt", "bs"]), *["bw"] * 4]
)
_AXES: Any = Analysis(
    Ranges._make(["bt"] * 3),
    Ranges._make(["bs"] * 3),
    _DOCUMENTS_AXES,
    _DOCUMENTS_AXES,
    (Labels._make(["bt", "bx", "bx"]), Labels._make(["bs", "by", "by"])),
    "bs",  # type: ignore[arg-type]
    "bntx",  # type: ignore[arg-type]
)


@functools.partial(jax.jit, static_argnums=1)
def analyse(mask: Mask, extent: Extent) -> Analysis:
    """Reads a mask that is canonical, and has no part but `Mask`'s own."""
    mask = dataclasses.replace(mask, window=None)
    batch, q_len, kv_len = extent
    queries = ranges.of_queries(mask, *extent)

    labelled = None
    if not parts(mask) <= ranges.WITHOUT_HOLES:
        q_labels, kv_labels = labels(mask, *extent)
        labelled = _with_bounds(q_labels), _with_bounds(kv_labels)

    unseen = None
    has_ids_or_an_array = mask.segment_ids is not None or mask.dense is not None
    if has_ids_or_an_array and not only_padding_is_unused(mask, q_len, kv_len):
        by_head = find_unused_keys(mask, *extent)
        if by_head is not None and by_head.shape[1] == 1:
            unseen = jnp.broadcast_to(by_head[:, 0], (batch, kv_len))

    causal_documents = None
    if mask.dense is not None and not mask.causal:
        causal_documents = document_lists.read(queries, kv_len, causal=True)

    return Analysis(
        queries=queries,
        keys=ranges.of_keys(mask, queries, kv_len),
        documents=document_lists.read(queries, kv_len, causal=mask.causal),
        causal_documents=causal_documents,
        labels=labelled,
        unused=unseen,
        dense_bits=None if mask.dense is None else ranges.as_bits(mask, q_len, kv_len),
    )


def _with_bounds(each: Int32[Array, "B L"]) -> Labels:
    whole = jnp.pad(each, ((0, 0), (0, -each.shape[1] % LABEL_GROUP)), mode="edge")
    groups = whole.reshape(each.shape[0], whole.shape[1] // LABEL_GROUP, LABEL_GROUP)
    lowest = jnp.min(groups, axis=2, where=groups > PADDED_KEY, initial=_FAR)
    return Labels(each, lowest, jnp.max(groups, axis=2, initial=-_FAR))


def only_padding_is_unused(mask: Mask, q_len: int, kv_len: int) -> bool:
    """Whether, whatever the data, some query sees each key that is not padding."""
    others = parts(mask) - _KEY_PADDING
    return not others or (others <= _SHOW_THE_DIAGONAL and q_len >= kv_len)


def find_unused_keys(
    mask: Mask, batch: int, q_len: int, kv_len: int
) -> Bool[Array, "#B #N S"] | None:
    """True where no query of a head sees the key. None if there can be no such key.

    Such a slot may hold anything, NaN too, and must change no result. A weight of 0 does not cancel
    a NaN, so every backend loads these keys as zeros, or makes sure that they are harmless. A
    `mask_mod` is not known here, and its backends ask it tile by tile.
    """
    padding = key_padding(mask, kv_len)
    if only_padding_is_unused(mask, q_len, kv_len):
        return None if padding is None else padding[:, None]
    if mask.dense is not None or (mask.segment_ids is not None and q_len <= ranges.FEW_QUERIES):
        # From the bits, so that XLA need not keep the mask as a whole array.
        bits = jnp.packbits(mask.to_dense(q_len, kv_len), axis=-1, bitorder="little")
        is_seen = jnp.unpackbits(lax.reduce_or(bits, [2]), axis=-1, bitorder="little")
        return is_seen[..., :kv_len] == 0
    reach = ranges.by_position(mask, batch, q_len, kv_len)
    if mask.segment_ids is not None:
        is_used = _has_its_label_within(reach, *labels(mask, batch, q_len, kv_len))
    elif mask.q_padding is not None:
        before = jnp.pad(jnp.cumsum(~mask.q_padding, axis=1, dtype=jnp.int32), ((0, 0), (1, 0)))
        first, end = (jnp.take_along_axis(before, at, 1, mode="clip") for at in reach[:2])
        is_used = end > first
    else:
        is_used = reach.live
    return (~is_used if padding is None else ~is_used | padding)[:, None]


def _has_its_label_within(reach: Ranges, q_labels: Array, kv_labels: Array) -> Bool[Array, "B S"]:
    """Sorts both sides by label and place, so that a key's first query is the next one after it."""
    kv_len = kv_labels.shape[1]
    label = jnp.concatenate([kv_labels, q_labels], axis=1)
    index = lax.broadcasted_iota(jnp.int32, label.shape, 1)
    place = jnp.concatenate([reach.start, index[:, kv_len:] - kv_len], axis=1)
    label, place, origin = lax.sort((label, place, index), num_keys=3, is_stable=False)
    size = label.shape[1]
    following = lax.cummin(jnp.where(origin >= kv_len, index, size), axis=1, reverse=True)
    its_label, its_place = (
        jnp.take_along_axis(one, following, axis=1, mode="clip") for one in (label, place)
    )
    first_query = jnp.where((following < size) & (its_label == label), its_place, size)

    @jax.vmap
    def in_key_order(values: Array, key: Array) -> Array:
        return jnp.zeros_like(values, shape=kv_len).at[key].max(values, mode="drop")

    return in_key_order(first_query, origin) < reach.end
