"""cuDNN on rows of several documents. One call takes all of them, each where it lies.

A call has a fixed number of *slots* for documents. Those of the whole batch are one list, so a
crowded row uses the slots that a sparse row leaves. An empty slot costs a little time.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Int32, Shaped

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends import base
from praxis_cudnn_attn.attention.backends.base import Share
from praxis_cudnn_attn.attention.backends.cudnn import graph_call, handler, rows, workspace
from praxis_cudnn_attn.attention.backends.cudnn.graph import Graph, Layout
from praxis_cudnn_attn.attention.backends.cudnn.graph_call import GraphCall, Sizes
from praxis_cudnn_attn.attention.kernels import Kernel, PadToTiles, ZeroUnused, pad_to
from praxis_cudnn_attn.attention.masks.documents import Documents, Spans, in_all_rows, over_rows
from praxis_cudnn_attn.attention.types import (
    EMPTY_ROW_LSE,
    Grads,
    LogSumExp,
    Operands,
    Problem,
    Refusal,
    Result,
    Saved,
)

GRID_LIMIT = 65_535  # CUDA's, on the axis that counts a call's sequences

# The oldest cuDNN that packs, as its major and minor number. Spare slots have length 0, which
# cuDNN supports from 9.25.
_OLDEST_THAT_PACKS = 9, 25
_OLDEST_THAT_PACKS_BY_GENERATION = {
    9: (9, 19),  # an H200 has passed the GPU run on this one
    12: (9, 26),  # before it, an empty sequence hits an illegal instruction
}

# Three times what web text needs, since on Hopper a spare slot costs far less than an overflow.
# The manual's page on performance has the timings, which go up to this many slots.
_TOKENS_A_SLOT, _FEWEST_A_ROW, _MOST_A_ROW = 128, 16, 512
# Elsewhere cuDNN wants a row of statistics for each slot, and a workspace for each too.
_HOPPER_AND_BLACKWELL = 9, 10
# For those other chips, and the deterministic pass, in which each slot takes a row's workspace.
_WORKSPACE_BUDGET = 4 * 2**30


def refusal(problem: Problem) -> Refusal | None:
    """Why cuDNN cannot pack this problem's documents."""
    target = problem.target
    major, minor = _OLDEST_THAT_PACKS_BY_GENERATION.get(target.capability[0], _OLDEST_THAT_PACKS)
    if (target.cudnn_version or 0) < major * 10_000 + minor * 100:
        return base.not_installed(f"packing needs cuDNN {major}.{minor} or newer", "install that")
    if _layout(problem) != "packed" and workspace.is_deterministic():
        return Refusal(f"it cannot pack on {target.name} under XLA's determinism flags")
    if slots_a_row(problem) < 1:
        return Refusal("a packed call would take a workspace of over 4 GiB")
    return handler.refusal(target)


def slots(problem: Problem, batch: int) -> int:
    """How many documents a call on so many rows has room for."""
    return min(batch * slots_a_row(problem), GRID_LIMIT)


def slots_a_row(problem: Problem) -> int:
    if problem.options.max_segments is not None:
        return min(int(problem.options.max_segments), problem.q_len)
    usual = min(max(problem.q_len // _TOKENS_A_SLOT, _FEWEST_A_ROW), _MOST_A_ROW)
    wanted = min(problem.preferred_slots or usual, problem.q_len)
    bytes_for_one = _workspace(problem, problem.batch) - _workspace(problem, 0)
    return min(wanted, _WORKSPACE_BUDGET // bytes_for_one)


def _workspace(problem: Problem, slot_count: int) -> int:
    heads = problem.heads, problem.kv_heads
    sizes = Sizes(problem.batch, *problem.lengths, *heads, problem.head_dim)
    graph = _graph(problem, problem.mask.causal, slot_count, sizes)
    return workspace.of_graph(graph, backward=True)


def fits(share: Share) -> Array:
    return _fits(share, rows.reads_as_causal(share.mask))


def kernel(share: Share) -> Kernel:
    return _kernel(share, rows.reads_as_causal(share.mask))


def bidirectional_fits(share: Share) -> Array:
    return _fits(share, causal=False)


def bidirectional_kernel(share: Share) -> Kernel:
    return _kernel(share, causal=False)


def gapless_fits(share: Share) -> Array:
    causal = rows.reads_as_causal(share.mask)
    return _fits(share, causal) & in_all_rows(share.documents(causal).is_gapless)


def gapless_kernel(share: Share) -> Kernel:
    return _call(share, rows.reads_as_causal(share.mask))


def _fits(share: Share, causal: bool) -> Array:
    documents = share.documents(causal)
    # cuDNN counts a window from the start of each document's queries and keys.
    is_exact = documents.exact & documents.on_diagonal if share.mask.window else documents.exact
    room = slots(share.problem, len(share.operands.query))
    has_room = (documents.total > 0) & (documents.total <= room)
    return in_all_rows(is_exact) & rows.has_harmless_padding(share) & has_room


def _kernel(share: Share, causal: bool) -> Kernel:
    call, documents = _call(share, causal), share.documents(causal)
    if masks.sees_itself(share.mask, *share.operands.lengths):  # then each position is in a slot
        return call
    # cuDNN writes nothing for a position that is in no slot.
    return ZeroUnused(call, documents.queries.owner[:, None] >= 0, documents.keys.owner >= 0)


def _call(share: Share, causal: bool) -> Kernel:
    operands, documents = share.operands, share.documents(causal)
    slot_count = slots(share.problem, len(operands.query))
    graph = _graph(share.problem, causal, slot_count, Sizes.of(operands))
    call = _PackedCall(graph, *_Slots.fill(documents, slot_count))
    return PadToTiles(call, graph.q_len, graph.kv_len, graph.head_dim)


def _layout(problem: Problem) -> Layout:
    if problem.target.capability[0] in _HOPPER_AND_BLACKWELL:
        return "packed"
    return "packed, with statistics by slot"


def _graph(problem: Problem, causal: bool, slot_count: int, sizes: Sizes) -> Graph:
    q_len, kv_len, head_dim = rows.aligned(sizes.q_len, sizes.kv_len, sizes.head_dim, packed=True)
    sizes = sizes._replace(q_len=q_len, kv_len=kv_len, head_dim=head_dim)
    return graph_call.graph_for(problem, _layout(problem), causal, slot_count, sizes)


@dataclasses.dataclass
class _Slots:
    """The queries, or the keys, of one call's documents. A spare slot has length 0."""

    row: Int32[Array, " slots"]
    start: Int32[Array, " slots"]
    length: Int32[Array, " slots"]
    owner: Int32[Array, "B L"]  # each position's slot, or -1

    @classmethod
    def fill(cls, documents: Documents, count: int) -> "tuple[_Slots, _Slots]":
        """Queries and keys, for the first `count` documents of the whole batch."""
        before, number = documents.before, jnp.arange(count, dtype=jnp.int32)
        has_begun = before[:, None] <= number[None]  # for each row and slot
        row = over_rows(jnp.add, has_begun.astype(jnp.int32)) - 1
        place = number - over_rows(jnp.maximum, jnp.where(has_begun, before[:, None], 0))
        is_used = number < documents.total

        def side(spans: Spans) -> _Slots:
            start, length = (
                jnp.where(is_used, values.at[row, place].get(mode="clip"), 0)
                for values in (spans.start, spans.length)
            )
            slot = spans.owner + before[:, None]
            is_held = (spans.owner >= 0) & (slot < count)
            return cls(row, start, length, jnp.where(is_held, slot, -1))

        return side(documents.queries), side(documents.keys)

    def first_tokens(self, rows: int, size: int) -> Int32[Array, " slots_and_end"]:
        """Where each slot starts, counted through all rows. Spare slots, and one more, end them."""
        first = jnp.where(self.length > 0, self.row * size + self.start, rows * size)
        return pad_to(first, {0: len(first) + 1}, rows * size)

    def in_rows_of(self, size: int) -> "_Slots":
        return dataclasses.replace(self, owner=pad_to(self.owner, {1: size}, -1))

    def by_slot(self, rows: Shaped[Array, "B L ..."]) -> Shaped[Array, "slots L ..."]:
        """Puts each document at the start of a row of its own."""
        return rows.at[self.row[:, None], self.start[:, None] + self._index()].get(mode="clip")

    def by_row(self, slots: Shaped[Array, "slots L ..."]) -> Shaped[Array, "B L ..."]:
        """The inverse of `by_slot`."""
        slot = jnp.maximum(self.owner, 0)
        return slots.at[slot, jnp.maximum(self._index() - self.start[slot], 0)].get(mode="clip")

    def lse_by_slot(self, lse: LogSumExp) -> Array:
        inside = self._index() < self.length[:, None]
        by_slot = self.by_slot(lse.whole.swapaxes(1, 2)).swapaxes(1, 2)
        return jnp.where(inside[:, None], by_slot, EMPTY_ROW_LSE)

    def lse_by_row(self, lse: Array) -> LogSumExp:
        return LogSumExp.of(self.by_row(lse.swapaxes(1, 2)).swapaxes(1, 2))

    def _index(self) -> Int32[Array, "1 L"]:
        return jnp.arange(self.owner.shape[1], dtype=jnp.int32)[None]


class _PackedCall(Kernel):
    """Each slot is one sequence, which cuDNN finds where it lies in the rows."""

    def __init__(self, graph: Graph, queries: _Slots, keys: _Slots) -> None:
        first_query = queries.first_tokens(graph.rows, graph.q_len)
        first_key = keys.first_tokens(graph.rows, graph.kv_len)
        lists = {
            "q_lengths": queries.length,
            "kv_lengths": keys.length,
            "q_offsets": as_int64_words(first_query, graph.heads * graph.head_dim),
            "kv_offsets": as_int64_words(first_key, graph.kv_heads * graph.head_dim),
            "lse_offsets": as_int64_words(first_query, graph.heads),
        }
        self._graph, self._call, self._queries = graph, GraphCall(graph, lists), queries

    def forward(self, operands: Operands) -> Result:
        graph = self._graph
        if graph.layout == "packed":
            out, lse = self._call.forward(operands, (graph.rows, graph.q_len, graph.heads))
            return Result(out, LogSumExp.of(lse.swapaxes(1, 2)))
        out, lse = self._call.forward(operands, (graph.sequences, graph.heads, graph.q_len))
        return Result(out, self._queries.in_rows_of(graph.q_len).lse_by_row(lse))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        if self._graph.layout == "packed":
            return self._call.backward(operands, saved, saved.lse.whole.swapaxes(1, 2))
        lse = self._queries.in_rows_of(self._graph.q_len).lse_by_slot(saved.lse)
        return self._call.backward(operands, saved, lse)


def as_int64_words(tokens: Int32[Array, " slots"], each: int) -> Int32[Array, " words"]:
    """`tokens * each` as little-endian 64-bit numbers, for which JAX has no dtype by default."""
    # In halves of 16 bits, since JAX 0.11 cannot partition `lax.mulhi`.
    high, low = jnp.divmod(tokens.astype(jnp.uint32), 2**16)
    each_high, each_low = divmod(each, 2**16)
    middle = high * each_low + low * each_high + (low * each_low >> 16)
    upper_word = (high * each_high + (middle >> 16)).astype(jnp.int32)
    return jnp.stack([tokens * jnp.int32(each), upper_word], axis=1).ravel()
