"""What kernels read from a mask's data.

A fused model makes the analysis once, before its first layer, and hands it on beside the mask. For
any other call, each device makes that of its own share.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from praxis_cudnn_attn.attention.masks import documents as document_lists
from praxis_cudnn_attn.attention.masks import ranges, unused
from praxis_cudnn_attn.attention.masks.documents import Documents, Spans
from praxis_cudnn_attn.attention.masks.mask import PADDED_KEY, Mask, labels, parts
from praxis_cudnn_attn.attention.masks.ranges import Ranges

type Extent = tuple[int, int, int]  # B, T and S

LABEL_GROUP = 16  # positions, which no tile has fewer of
_FAR = jnp.iinfo(jnp.int32).max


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
        """As `unused.keys`."""
        if self.unused is not None and mask.window is None:
            return self.unused[:, None]
        return unused.keys(mask, *self.extent)

    def as_documents(self, mask: Mask, *, causal: bool) -> Documents:
        """The mask without its window, as documents that are all causal or all bidirectional."""
        if causal == mask.causal:
            return self.documents
        return document_lists.read(self.queries, self.extent[2], causal=causal)

    def map(self, function: Callable[[Array, str], Any]) -> "Analysis":
        """Replaces each array by `function(array, its axis letters)`."""
        absent = {name: None for name, part in self._asdict().items() if part is None}
        mapped: Analysis = jax.tree.map(function, self, _AXES._replace(**absent))
        return mapped


_AXES: Any = Analysis(
    Ranges._make(["bt"] * 3),
    Ranges._make(["bs"] * 3),
    Documents._make([Spans._make(["bt"] * 3), Spans._make(["bt", "bt", "bs"]), *["bw"] * 3]),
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
    if has_ids_or_an_array and not unused.only_padding(mask, q_len, kv_len):
        by_head = unused.keys(mask, *extent)
        if by_head is not None and by_head.shape[1] == 1:
            unseen = jnp.broadcast_to(by_head[:, 0], (batch, kv_len))

    return Analysis(
        queries=queries,
        keys=ranges.of_keys(mask, queries, kv_len),
        documents=document_lists.read(queries, kv_len, causal=mask.causal),
        labels=labelled,
        unused=unseen,
        dense_bits=None if mask.dense is None else ranges.as_bits(mask, q_len, kv_len),
    )


def _with_bounds(each: Int32[Array, "B L"]) -> Labels:
    whole = jnp.pad(each, ((0, 0), (0, -each.shape[1] % LABEL_GROUP)), mode="edge")
    groups = whole.reshape(each.shape[0], whole.shape[1] // LABEL_GROUP, LABEL_GROUP)
    lowest = jnp.min(groups, axis=2, where=groups > PADDED_KEY, initial=_FAR)
    return Labels(each, lowest, jnp.max(groups, axis=2, initial=-_FAR))
