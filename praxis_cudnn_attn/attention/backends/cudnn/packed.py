"""Runs cuDNN on rows of several documents. One call takes all of them, each where it lies.

A call has a fixed number of *slots*, and each slot holds one document. cuDNN is told each slot's
length and its offset in the arrays, so the queries, keys and values are not rearranged. The slots
of the whole batch are one list, so a crowded row uses those that a sparse row leaves. A spare slot
has length 0, and costs a little time.

For example, two rows of 6 tokens, in a call with 4 slots:

    segment ids   1 1 1 1 2 2      slot          0  1  2  3
                  1 1 1 1 1 1      length        4  2  6  0
                                   first token   0  4  6  12
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Int32, Shaped

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends import base
from praxis_cudnn_attn.attention.backends.base import Share
from praxis_cudnn_attn.attention.backends.cudnn import graph_call, handler, rows, workspace
from praxis_cudnn_attn.attention.backends.cudnn.graph import Graph, SequenceLayout
from praxis_cudnn_attn.attention.backends.cudnn.graph_call import GraphCall, Sizes
from praxis_cudnn_attn.attention.kernels import Kernel, PadToSizes, ZeroUnused, pad_to
from praxis_cudnn_attn.attention.masks.documents import Documents, Spans, in_all_rows, over_rows
from praxis_cudnn_attn.attention.target import BLACKWELL, HOPPER
from praxis_cudnn_attn.attention.types import (
    EMPTY_QUERY_LSE,
    Grads,
    LogSumExp,
    Operands,
    Problem,
    Refusal,
    Result,
    Saved,
)

# The most sequences in one call: CUDA's limit on the axis of the grid that counts them.
GRID_LIMIT = 65_535

# The oldest cuDNN that packs, as its major and minor number. Spare slots have length 0, which
# cuDNN supports from 9.25.
_OLDEST_THAT_PACKS = 9, 25
# The exceptions, by the major number of the compute capability.
_OLDEST_THAT_PACKS_BY_GENERATION = {
    9: (9, 19),  # this version has passed the tests on a real H200
    12: (9, 26),  # before it, an empty sequence hits an illegal instruction
}

# The default number of slots is three times what web text needs, since on Hopper a spare slot costs
# far less than an overflow. docs/design.md has the timings, which go up to 512 slots.
_TOKENS_PER_SLOT = 128
_FEWEST_SLOTS_PER_ROW = 16
_MOST_SLOTS_PER_ROW = 512

# On any other generation, cuDNN wants a whole row's statistics and workspace for each slot.

# The most bytes of workspace that the default slots may add. It matters only where each slot takes
# a whole row's: on those other generations, and in the deterministic backward pass.
_WORKSPACE_BUDGET = 4 * 2**30


def refusal(problem: Problem) -> Refusal | None:
    """Returns why cuDNN cannot pack this problem's documents, or None if it can."""
    target = problem.target
    major, minor = _OLDEST_THAT_PACKS_BY_GENERATION.get(target.capability[0], _OLDEST_THAT_PACKS)
    if (target.cudnn_version or 0) < major * 10_000 + minor * 100:
        return base.not_installed(f"packing needs cuDNN {major}.{minor} or newer", "install that")
    if _layout(problem) != "packed" and workspace.is_deterministic():
        return Refusal(f"it cannot pack on {target.name} under XLA's determinism flags")
    if slots_per_row(problem) < 1:
        return Refusal("a packed call would take a workspace of over 4 GiB")
    return handler.refusal(target)


def total_slots(problem: Problem, batch: int) -> int:
    """Returns how many documents a call on `batch` rows has room for."""
    return min(batch * slots_per_row(problem), GRID_LIMIT)


def slots_per_row(problem: Problem) -> int:
    """Returns how many slots each row adds to a call.

    The option `max_segments` sets it. By default it follows the rows' length, within the budget for
    the workspace, so it is 0 if even one slot for each row would exceed that budget.
    """
    if problem.options.max_segments is not None:
        return min(int(problem.options.max_segments), problem.q_len)

    by_length = problem.q_len // _TOKENS_PER_SLOT
    usual = min(max(by_length, _FEWEST_SLOTS_PER_ROW), _MOST_SLOTS_PER_ROW)
    wanted = min(problem.preferred_slots or usual, problem.q_len)

    with_one_per_row = _backward_workspace(problem, slot_count=problem.batch)
    with_none = _backward_workspace(problem, slot_count=0)
    affordable = _WORKSPACE_BUDGET // (with_one_per_row - with_none)
    return min(wanted, affordable)


def _backward_workspace(problem: Problem, slot_count: int) -> int:
    """Returns the bytes of workspace that the backward pass takes with this many slots."""
    sizes = Sizes(
        rows=problem.batch,
        q_len=problem.q_len,
        kv_len=problem.kv_len,
        heads=problem.heads,
        kv_heads=problem.kv_heads,
        head_dim=problem.head_dim,
    )
    graph = _packed_graph(problem, sizes, causal=problem.mask.causal, slot_count=slot_count)
    return workspace.bytes_for_graph(graph, backward=True)


def fits(share: Share) -> Array:
    """Whether the mask is made of documents that one packed call can take."""
    return _documents_fit(share, causal=rows.reads_as_causal(share.mask))


def kernel(share: Share) -> Kernel:
    """Builds the kernel for data that `fits` accepts."""
    return _call_that_zeroes_gaps(share, causal=rows.reads_as_causal(share.mask))


def bidirectional_fits(share: Share) -> Array:
    """As `fits`, but reads the mask as documents that are not causal."""
    return _documents_fit(share, causal=False)


def bidirectional_kernel(share: Share) -> Kernel:
    """Builds the kernel for data that `bidirectional_fits` accepts."""
    return _call_that_zeroes_gaps(share, causal=False)


def gapless_fits(share: Share) -> Array:
    """As `fits`, but every query and every key must also belong to a document."""
    causal = rows.reads_as_causal(share.mask)
    return _documents_fit(share, causal) & in_all_rows(share.documents(causal).is_gapless)


def gapless_kernel(share: Share) -> Kernel:
    """Builds the kernel for data that `gapless_fits` accepts. It has nothing to zero."""
    return _aligned_call(share, causal=rows.reads_as_causal(share.mask))


def _documents_fit(share: Share, causal: bool) -> Array:
    """Whether the documents express the mask exactly, have room, and have harmless padding."""
    documents = share.documents(causal)
    is_exact = documents.exact
    if share.mask.window:  # cuDNN counts a window from the start of a document's queries and keys
        is_exact = is_exact & documents.on_diagonal

    slot_count = total_slots(share.problem, len(share.operands.query))
    has_room = (documents.total > 0) & (documents.total <= slot_count)
    return in_all_rows(is_exact) & rows.has_harmless_padding(share) & has_room


def _call_that_zeroes_gaps(share: Share, causal: bool) -> Kernel:
    """Builds a packed call, and zeroes its results for the positions that are in no document.

    cuDNN writes nothing for those positions.
    """
    call = _aligned_call(share, causal)
    documents = share.documents(causal)
    if masks.sees_itself(share.mask, *share.operands.lengths):  # then each position is in a slot
        return call
    is_query_used = documents.queries.owner[:, None] >= 0
    is_key_used = documents.keys.owner >= 0
    return ZeroUnused(call, is_query_used, is_key_used)


def _aligned_call(share: Share, causal: bool) -> Kernel:
    """Builds one packed call, on operands that are padded to sizes that cuDNN accepts."""
    documents = share.documents(causal)
    sizes = Sizes.from_operands(share.operands)
    slot_count = total_slots(share.problem, len(share.operands.query))
    graph = _packed_graph(share.problem, sizes, causal=causal, slot_count=slot_count)
    query_slots, key_slots = _assign_slots(documents, slot_count)
    call = _PackedCall(graph, query_slots, key_slots)
    return PadToSizes(call, graph.q_len, graph.kv_len, graph.head_dim)


def _layout(problem: Problem) -> SequenceLayout:
    """Returns the packed layout that cuDNN wants on this chip."""
    if problem.target.capability[0] in (HOPPER, BLACKWELL):
        return "packed"
    return "packed, with statistics by slot"


def _packed_graph(problem: Problem, sizes: Sizes, *, causal: bool, slot_count: int) -> Graph:
    """Returns the graph of a packed call, with `sizes` rounded up to what cuDNN accepts."""
    q_len, kv_len, head_dim = rows.aligned_sizes(
        sizes.q_len, sizes.kv_len, sizes.head_dim, packed=True
    )
    sizes = sizes._replace(q_len=q_len, kv_len=kv_len, head_dim=head_dim)
    return graph_call.make_graph(
        problem, sizes, layout=_layout(problem), causal=causal, sequences=slot_count
    )


@dataclasses.dataclass
class _Slots:
    """Where the queries, or the keys, of each slot's document lie. A spare slot has length 0.

    Hopper and Blackwell need only `length` and `first_tokens`. `owner` and the other methods serve
    the layout with statistics by slot.
    """

    row: Int32[Array, " slots"]
    start: Int32[Array, " slots"]  # within that row
    length: Int32[Array, " slots"]
    owner: Int32[Array, "B L"]  # each position's slot, or -1

    def first_tokens(self, row_count: int, row_length: int) -> Int32[Array, " slots_and_end"]:
        """Returns each slot's first token, counted through all rows, and then the end of the rows.

        A spare slot starts at that end too.
        """
        end = row_count * row_length
        first = jnp.where(self.length > 0, self.row * row_length + self.start, end)
        return pad_to(first, {0: len(first) + 1}, end)

    def with_row_length(self, row_length: int) -> "_Slots":
        """Returns the same slots, in rows that are padded to `row_length`."""
        return dataclasses.replace(self, owner=pad_to(self.owner, {1: row_length}, -1))

    def lse_by_slot(self, lse: LogSumExp) -> Array:
        """Rearranges a `[B,N,T]` log-sum-exp as `[slots,N,T]`, with one document in each row."""
        is_inside = self._positions() < self.length[:, None]
        by_slot = self._rows_to_slots(lse.total.swapaxes(1, 2)).swapaxes(1, 2)
        return jnp.where(is_inside[:, None], by_slot, EMPTY_QUERY_LSE)

    def lse_by_row(self, lse: Array) -> LogSumExp:
        """Rearranges a `[slots,N,T]` log-sum-exp as `[B,N,T]`. The inverse of `lse_by_slot`."""
        by_row = self._slots_to_rows(lse.swapaxes(1, 2)).swapaxes(1, 2)
        return LogSumExp.from_total(by_row)

    def _rows_to_slots(self, by_row: Shaped[Array, "B L ..."]) -> Shaped[Array, "slots L ..."]:
        """Puts each document at the start of a row of its own. What follows it is arbitrary."""
        row = self.row[:, None]
        position = self.start[:, None] + self._positions()
        return by_row.at[row, position].get(mode="clip")

    def _slots_to_rows(self, by_slot: Shaped[Array, "slots L ..."]) -> Shaped[Array, "B L ..."]:
        """Puts each document back where it lies. A position in no slot gets an arbitrary entry."""
        slot = jnp.maximum(self.owner, 0)
        position_in_slot = jnp.maximum(self._positions() - self.start[slot], 0)
        return by_slot.at[slot, position_in_slot].get(mode="clip")

    def _positions(self) -> Int32[Array, "1 L"]:
        return jnp.arange(self.owner.shape[1], dtype=jnp.int32)[None]


def _assign_slots(documents: Documents, slot_count: int) -> tuple[_Slots, _Slots]:
    """Gives the batch's documents a slot each, in order. Returns the queries' slots and the keys'.

    Documents beyond `slot_count` get none.
    """
    first_slot_of_row = documents.in_earlier_rows
    slot = jnp.arange(slot_count, dtype=jnp.int32)

    # A slot belongs to the last row that begins at or before it.
    row_has_begun = first_slot_of_row[:, None] <= slot[None]  # [B, slots]
    row = over_rows(jnp.add, row_has_begun.astype(jnp.int32)) - 1
    begun_rows_first_slots = jnp.where(row_has_begun, first_slot_of_row[:, None], 0)
    place_in_row = slot - over_rows(jnp.maximum, begun_rows_first_slots)
    is_used = slot < documents.total

    def slots_for(spans: Spans) -> _Slots:
        start = jnp.where(is_used, spans.start.at[row, place_in_row].get(mode="clip"), 0)
        length = jnp.where(is_used, spans.length.at[row, place_in_row].get(mode="clip"), 0)
        owner = spans.owner + first_slot_of_row[:, None]
        has_a_slot = (spans.owner >= 0) & (owner < slot_count)
        return _Slots(row, start, length, jnp.where(has_a_slot, owner, -1))

    return slots_for(documents.queries), slots_for(documents.keys)


class _PackedCall(Kernel):
    """One cuDNN call in which each slot is a sequence, which cuDNN finds by its offset."""

    def __init__(self, graph: Graph, query_slots: _Slots, key_slots: _Slots) -> None:
        first_query = query_slots.first_tokens(graph.rows, graph.q_len)
        first_key = key_slots.first_tokens(graph.rows, graph.kv_len)
        # cuDNN counts offsets in elements, and not in tokens.
        lists = {
            "q_lengths": query_slots.length,
            "kv_lengths": key_slots.length,
            "q_offsets": as_int64_words(first_query, graph.heads * graph.head_dim),
            "kv_offsets": as_int64_words(first_key, graph.kv_heads * graph.head_dim),
            "lse_offsets": as_int64_words(first_query, graph.heads),
        }
        self._graph = graph
        self._call = GraphCall(graph, lists)
        self._query_slots = query_slots

    def forward(self, operands: Operands) -> Result:
        graph = self._graph
        if graph.has_lse_by_token:
            lse_shape = (graph.rows, graph.q_len, graph.heads)
            out, lse = self._call.forward(operands, lse_shape)
            return Result(out, LogSumExp.from_total(lse.swapaxes(1, 2)))

        lse_shape = (graph.sequences, graph.heads, graph.q_len)
        out, lse = self._call.forward(operands, lse_shape)
        slots = self._query_slots.with_row_length(graph.q_len)
        return Result(out, slots.lse_by_row(lse))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        if self._graph.has_lse_by_token:
            lse = saved.lse.total.swapaxes(1, 2)
        else:
            slots = self._query_slots.with_row_length(self._graph.q_len)
            lse = slots.lse_by_slot(saved.lse)
        return self._call.backward(operands, saved, lse)


def as_int64_words(tokens: Int32[Array, " slots"], factor: int) -> Int32[Array, " words"]:
    """Returns `tokens * factor` as 64-bit numbers, each in two 32-bit words with the lower first.

    JAX has no 64-bit dtype by default.
    """
    # The upper word is a long multiplication in halves of 16 bits, since JAX 0.11 cannot partition
    # `lax.mulhi`.
    high, low = jnp.divmod(tokens.astype(jnp.uint32), 2**16)
    factor_high, factor_low = divmod(factor, 2**16)
    middle = high * factor_low + low * factor_high + ((low * factor_low) >> 16)
    upper_word = (high * factor_high + (middle >> 16)).astype(jnp.int32)

    lower_word = tokens * jnp.int32(factor)  # it wraps round
    return jnp.stack([lower_word, upper_word], axis=1).ravel()
