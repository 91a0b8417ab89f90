"""Reads from a mask's data what the kernels need: its ranges, documents, labels and unused keys.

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

LABEL_GROUP = 16  # the number of positions that share bounds on their labels. No tile is smaller
_INT32_MAX = jnp.iinfo(jnp.int32).max

_KEY_PADDING = frozenset({"kv_padding", "kv_lengths"})
# The parts of a mask that never hide a key from the query at the same position.
_KEEP_THE_DIAGONAL = frozenset({"causal", "window", "prefix", "segment_ids"})


class Labels(NamedTuple):
    """Segment ids that also mark the padding, for a kernel that compares them logit by logit.

    The bounds let the kernel skip the tiles of another document.

    Attributes:
      each: The label of each position. Padding has labels below any id.
      lowest: The lowest label in each group of `LABEL_GROUP` positions, leaving out the padding.
      highest: The highest label in each group.
    """

    each: Int32[Array, "*B L"]
    lowest: Int32[Array, "*B groups"]
    highest: Int32[Array, "*B groups"]


class Analysis(NamedTuple):
    """The ranges, documents and labels that are read from a mask's data.

    It leaves out the window, which may differ from layer to layer. So its methods take the mask.

    Each array but `dense_bits` has a batch axis and one other, so Pax's pipeline can cut it as it
    cuts the ids. A model shares no analysis of a dense mask, so that one never meets the pipeline.

    Attributes:
      queries: For each query, the range of keys that it sees.
      keys: For each key, the range of queries that see it.
      documents: The mask as documents, which are causal if the mask is.
      causal_documents: The mask as causal documents, if it has a dense array and does not say that
        it is causal. The array's data may still be.
      labels: The queries' labels and the keys', if the mask can leave holes in a range.
      unused: True for the keys that no query sees. It is set only if finding them takes work, and
        they are the same for all heads.
      dense_bits: The whole mask at one bit for each logit, if it has a dense array.
    """

    queries: Ranges
    keys: Ranges
    documents: Documents
    causal_documents: Documents | None
    labels: tuple[Labels, Labels] | None
    unused: Array | None
    dense_bits: Array | None

    @property
    def extent(self) -> Extent:
        """B, T and S."""
        batch, q_len = self.queries.start.shape
        return batch, q_len, self.keys.start.shape[1]

    def key_ranges(self, mask: Mask) -> Ranges:
        """Returns, for each query, the range of keys that it sees within the mask's window."""
        return ranges.key_ranges_in_window(self.queries, mask)

    def query_ranges(self, mask: Mask) -> Ranges:
        """Returns, for each key, the range of queries that see it within the mask's window."""
        return ranges.query_ranges_in_window(self.keys, mask)

    def unused_keys(self, mask: Mask) -> Array | None:
        """Returns what `find_unused_keys` does, from the stored result if that applies."""
        if self.unused is not None and mask.window is None:
            return self.unused[:, None]
        return find_unused_keys(mask, *self.extent)

    def as_documents(self, mask: Mask, *, causal: bool) -> Documents:
        """Returns the mask, without its window, as documents: all causal or all bidirectional."""
        if causal == mask.causal:
            return self.documents
        if causal and self.causal_documents is not None:
            return self.causal_documents
        return document_lists.from_ranges(self.queries, self.extent[2], causal=causal)

    def map(self, function: Callable[[Array, str], Any]) -> "Analysis":
        """Replaces each array by `function(array, its axis letters)`."""
        absent = {name: None for name, part in self._asdict().items() if part is None}
        mapped: Analysis = jax.tree.map(function, self, _AXES._replace(**absent))
        return mapped


# The axis letters of each array of an `Analysis`. No mesh divides an axis named w, x or y.
_DOCUMENTS_AXES = Documents._make(
    [Spans._make(["bt", "bt", "bt"]), Spans._make(["bt", "bt", "bs"]), "bw", "bw", "bw", "bw"]
)
_AXES: Any = Analysis(
    queries=Ranges._make(["bt", "bt", "bt"]),
    keys=Ranges._make(["bs", "bs", "bs"]),
    documents=_DOCUMENTS_AXES,
    causal_documents=_DOCUMENTS_AXES,
    labels=(Labels._make(["bt", "bx", "bx"]), Labels._make(["bs", "by", "by"])),
    unused="bs",  # type: ignore[arg-type]
    dense_bits="bntx",  # type: ignore[arg-type]
)


@functools.partial(jax.jit, static_argnums=1)
def analyse(mask: Mask, extent: Extent) -> Analysis:
    """Reads from a mask's data all that the kernels need.

    Args:
      mask: A mask in the form that `canonical` gives, with no fields but those of `Mask` itself.
        Its window is ignored.
      extent: The number of rows, and of queries and keys in each.
    """
    mask = dataclasses.replace(mask, window=None)
    batch, q_len, kv_len = extent
    queries = ranges.for_each_query(mask, *extent)

    bounded_labels = None
    may_have_holes = not parts(mask) <= ranges.WITHOUT_HOLES
    if may_have_holes:
        q_labels, kv_labels = labels(mask, *extent)
        bounded_labels = _with_bounds(q_labels), _with_bounds(kv_labels)

    unused = None
    has_ids_or_an_array = mask.segment_ids is not None or mask.dense is not None
    if has_ids_or_an_array and not only_padding_is_unused(mask, q_len, kv_len):
        unused_by_head = find_unused_keys(mask, *extent)
        if unused_by_head is not None and unused_by_head.shape[1] == 1:
            unused = jnp.broadcast_to(unused_by_head[:, 0], (batch, kv_len))

    causal_documents = None
    if mask.dense is not None and not mask.causal:
        causal_documents = document_lists.from_ranges(queries, kv_len, causal=True)

    return Analysis(
        queries=queries,
        keys=ranges.for_each_key(mask, queries, kv_len),
        documents=document_lists.from_ranges(queries, kv_len, causal=mask.causal),
        causal_documents=causal_documents,
        labels=bounded_labels,
        unused=unused,
        dense_bits=None if mask.dense is None else ranges.as_bits(mask, q_len, kv_len),
    )


def _with_bounds(each: Int32[Array, "B L"]) -> Labels:
    """Adds to each position's label the lowest and the highest one of every group."""
    batch, length = each.shape
    padded = jnp.pad(each, ((0, 0), (0, -length % LABEL_GROUP)), mode="edge")
    groups = padded.reshape(batch, padded.shape[1] // LABEL_GROUP, LABEL_GROUP)
    lowest = jnp.min(groups, axis=2, where=groups > PADDED_KEY, initial=_INT32_MAX)
    highest = jnp.max(groups, axis=2, initial=-_INT32_MAX)
    return Labels(each, lowest, highest)


def only_padding_is_unused(mask: Mask, q_len: int, kv_len: int) -> bool:
    """Whether, whatever the data, some query sees each key that is not padding."""
    other_parts = parts(mask) - _KEY_PADDING
    return not other_parts or (other_parts <= _KEEP_THE_DIAGONAL and q_len >= kv_len)


def find_unused_keys(
    mask: Mask, batch: int, q_len: int, kv_len: int
) -> Bool[Array, "#B #N S"] | None:
    """Returns True where no query of a head sees the key, or None if there can be no such key.

    Such a key may hold anything, NaN too, and must change no result. A weight of 0 does not cancel
    a NaN, so every backend loads these keys as zeros, or makes sure that they are harmless. A
    `mask_mod` is not known here: the backends that take one evaluate it tile by tile.
    """
    padding = key_padding(mask, kv_len)
    if only_padding_is_unused(mask, q_len, kv_len):
        return None if padding is None else padding[:, None]

    if ranges.is_read_from_bits(mask, q_len):
        # The reduction is over bits, so that XLA need not keep the mask as a whole array.
        bits = jnp.packbits(mask.to_dense(q_len, kv_len), axis=-1, bitorder="little")
        is_seen = jnp.unpackbits(lax.reduce_or(bits, [2]), axis=-1, bitorder="little")
        return is_seen[..., :kv_len] == 0

    reach = ranges.for_each_key_by_position(mask, batch, q_len, kv_len)
    if mask.segment_ids is not None:
        q_labels, kv_labels = labels(mask, batch, q_len, kv_len)
        is_used = _reaches_a_query_with_its_label(reach, q_labels, kv_labels)
    elif mask.q_padding is not None:
        is_used = _reaches_an_unpadded_query(reach, mask.q_padding)
    else:
        is_used = reach.live
    is_unused = ~is_used if padding is None else ~is_used | padding
    return is_unused[:, None]


def _reaches_an_unpadded_query(reach: Ranges, q_padding: Array) -> Array:
    """Returns True for each key whose range of queries holds one that is not padding."""
    running_count = jnp.cumsum(~q_padding, axis=1, dtype=jnp.int32)
    count_before = jnp.pad(running_count, ((0, 0), (1, 0)))
    before_start = jnp.take_along_axis(count_before, reach.start, axis=1, mode="clip")
    before_end = jnp.take_along_axis(count_before, reach.end, axis=1, mode="clip")
    return before_end > before_start


def _reaches_a_query_with_its_label(
    reach: Ranges, q_labels: Array, kv_labels: Array
) -> Bool[Array, "B S"]:
    """Returns True for each key whose range of queries holds one with the key's own label.

    It sorts the keys and the queries together, by label and then by position. A key takes the
    position at which its range starts, so the first query that could see it is the next in order.
    """
    kv_len = kv_labels.shape[1]
    label = jnp.concatenate([kv_labels, q_labels], axis=1)
    index = lax.broadcasted_iota(jnp.int32, label.shape, 1)
    position = jnp.concatenate([reach.start, index[:, kv_len:] - kv_len], axis=1)
    # `origin` is an entry's index before the sort. It is below `kv_len` for a key.
    label, position, origin = lax.sort((label, position, index), num_keys=3, is_stable=False)

    size = label.shape[1]  # as an index or a position, it stands for no query
    next_query = lax.cummin(jnp.where(origin >= kv_len, index, size), axis=1, reverse=True)
    next_label = jnp.take_along_axis(label, next_query, axis=1, mode="clip")
    next_position = jnp.take_along_axis(position, next_query, axis=1, mode="clip")
    has_a_match = (next_query < size) & (next_label == label)
    first_query = jnp.where(has_a_match, next_position, size)

    @jax.vmap
    def in_key_order(values: Array, key: Array) -> Array:
        return jnp.zeros_like(values, shape=kv_len).at[key].max(values, mode="drop")

    return in_key_order(first_query, origin) < reach.end
