"""Runs cuDNN on rows that are one document each, padded to the sizes that it accepts.

It also cuts a causal call with a query offset, for which cuDNN has no flag, into two calls.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends.base import Share
from praxis_cudnn_attn.attention.backends.cudnn import graph_call
from praxis_cudnn_attn.attention.backends.cudnn.graph import SequenceLayout
from praxis_cudnn_attn.attention.backends.cudnn.graph_call import GraphCall, Sizes
from praxis_cudnn_attn.attention.backends.cudnn.public_call import PublicCall, RowLength
from praxis_cudnn_attn.attention.kernels import (
    Block,
    Kernel,
    MergeKeySets,
    PadToSizes,
    ZeroUnused,
    on_zeroed_keys,
    round_up,
)
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.documents import in_all_rows
from praxis_cudnn_attn.attention.types import Grads, LogSumExp, Operands, Problem, Result, Saved

_PADDING_PARTS = frozenset({"q_padding", "kv_padding", "kv_lengths"})

# No product of a number below this with a query or a gradient overflows.
_HARMLESS_MAGNITUDE = 2.0**40

# How many keys a tile of cuDNN's backward pass holds.
_KEY_TILE = 128


def fits(share: Share) -> Array | bool:
    """Whether each row is at most one document that starts at 0, and unused keys are harmless."""
    mask = share.mask
    if not masks.arrays(mask):
        return True
    causal = reads_as_causal(mask)
    documents = share.documents(causal)
    if not has_padding(mask):
        return documents.fill_their_rows(causal=causal) & has_harmless_padding(share)

    # A batch with no document, as a step of a ring can be, is not sent to cuDNN.
    is_exact = documents.one_for_each_row() & (documents.total > 0)
    if mask.window:  # past the last key, a window could leave a query with nothing to see
        is_exact &= in_all_rows(documents.on_diagonal)
    return is_exact & has_harmless_padding(share)


def kernel(share: Share) -> Kernel:
    """Builds the kernel for data that `fits` accepts."""
    problem = share.problem
    operands = share.operands
    causal = reads_as_causal(share.mask)
    if not masks.arrays(share.mask):
        # Such a mask is never tested, so any keys beyond the last query's reach are zeroed.
        return on_zeroed_keys(_full_rows_kernel(problem, operands, causal), share.unused_keys())
    if not has_padding(share.mask):
        return _full_rows_kernel(problem, operands, causal)

    documents = share.documents(causal)
    q_lengths = documents.queries.length[:, 0]
    kv_lengths = documents.keys.length[:, 0]
    return _padded_rows_kernel(problem, operands, causal, q_lengths, kv_lengths)


def after_a_cache_fits(share: Share) -> bool:
    """Whether the mask still has its query offset.

    The two parts into which `after_a_cache_kernel` cuts a call have none. They go through the same
    list of branches again, and so take a later one.
    """
    return share.mask.q_offset is not None


def after_a_cache_kernel(share: Share) -> Kernel:
    """Builds one call for the keys before the offset, and a causal one for the rest.

    The first needs no causal flag, since every query comes after all of its keys.
    """
    offset = share.problem.known_offset or 0
    q_len, kv_len = share.operands.lengths

    def block(first_key: int, key_count: int, *, causal: bool) -> Block:
        queries = (0, q_len)
        keys = (first_key, key_count)
        return Block(share.prepare, share.mask, share.operands, queries, keys, causal=causal)

    cached = block(0, offset, causal=False)
    new = block(offset, min(q_len, kv_len - offset), causal=True)
    return MergeKeySets(cached, new)


def has_padding(mask: Mask) -> bool:
    """Whether the mask has a field that marks queries or keys as padding."""
    return bool(masks.parts(mask) & _PADDING_PARTS)


def reads_as_causal(mask: Mask) -> bool:
    """Whether the mask's documents are taken to be causal.

    A dense array does not say whether they are, so it is tried as causal first. That guess is not
    made beside a window, which cuDNN takes only from a mask that is declared causal.
    """
    return mask.causal or (mask.dense is not None and not mask.window)


def has_harmless_padding(share: Share) -> Array | bool:
    """Whether the keys and values that no query sees are finite, and not huge.

    cuDNN may multiply them by 0, which does not cancel a NaN or an infinity. Reading them takes no
    memory, whereas zeroing them would take a copy.
    """
    unused = share.unused_keys()
    if unused is None:
        return True

    def is_harmless(keys_or_values: Array) -> Array:
        # One head stands for all, since a mask that differs by head goes in as a bias.
        is_used = ~unused[:, 0, :, None, None]
        is_small = jnp.abs(keys_or_values.astype(jnp.float32)) < _HARMLESS_MAGNITUDE
        return jnp.all(is_small | is_used)

    return is_harmless(share.operands.key) & is_harmless(share.operands.value)


def aligned_sizes(
    q_len: int, kv_len: int, head_dim: int, *, whole_tiles: bool = False, packed: bool = False
) -> tuple[int, int, int]:
    """Rounds T, S and H up to sizes that JAX lets through and cuDNN gets right.

    Args:
      q_len: T.
      kv_len: S.
      head_dim: H.
      whole_tiles: Whether the keys must fill their last tile.
      packed: Whether the sizes are for a call on packed rows.
    """
    q_len = round_up(q_len, 2)
    kv_len = round_up(kv_len, 2)

    # On Hopper, keys that end half way through a tile have been reported to give NaN gradients for
    # rows of very negative logits.
    ends_in_mid_tile = kv_len % _KEY_TILE == _KEY_TILE // 2
    if whole_tiles or ends_in_mid_tile:
        kv_len = round_up(kv_len, _KEY_TILE)

    # Unless H is a multiple of 16, a packed call takes a whole row's workspace for each slot.
    head_dim = round_up(head_dim, 16 if packed else 8)
    return q_len, kv_len, head_dim


def _full_rows_kernel(problem: Problem, operands: Operands, causal: bool) -> Kernel:
    """Builds the kernel for rows that have no padding of the caller's."""
    batch, q_len, kv_len = operands.extent
    may_look_past_the_keys = (q_len > kv_len) if causal else (kv_len % _KEY_TILE != 0)
    if not may_look_past_the_keys:
        return _aligned_call(problem, operands, causal, lengths=None)

    # The lengths hide any keys that alignment adds.
    q_lengths = jnp.full(batch, q_len, jnp.int32)
    kv_lengths = jnp.full(batch, kv_len, jnp.int32)
    return _padded_rows_kernel(problem, operands, causal, q_lengths, kv_lengths)


def _padded_rows_kernel(
    problem: Problem, operands: Operands, causal: bool, q_lengths: RowLength, kv_lengths: RowLength
) -> Kernel:
    """Builds the kernel for rows whose documents start at position 0, and have these lengths."""
    is_row_used = (q_lengths > 0) & (kv_lengths > 0)
    # An unused row runs as one token, which spares cuDNN the case of length 0.
    q_lengths = jnp.where(is_row_used, q_lengths, 1)
    kv_lengths = jnp.where(is_row_used, kv_lengths, 1)

    q_len, kv_len = operands.lengths
    is_query_used = is_row_used[:, None] & (jnp.arange(q_len) < q_lengths[:, None])
    is_key_used = is_row_used[:, None] & (jnp.arange(kv_len) < kv_lengths[:, None])
    call = _aligned_call(problem, operands, causal, (q_lengths, kv_lengths))
    return ZeroUnused(call, is_query_used[:, None], is_key_used)


def _aligned_call(
    problem: Problem, operands: Operands, causal: bool, lengths: tuple[RowLength, RowLength] | None
) -> Kernel:
    """Builds one cuDNN call, on operands that are padded to sizes that it accepts.

    JAX's own function makes the call, unless there is a cap.
    """
    call: Kernel
    if problem.formula.logit_cap:
        call = _CappedCall(problem, causal, lengths)
    else:
        call = PublicCall(problem, causal, problem.left_window, lengths)
    return PadToSizes(call, *aligned_sizes(*operands.lengths, operands.query.shape[3]))


@dataclasses.dataclass
class _CappedCall(Kernel):
    """One cuDNN call with a logit cap, through the handler. Each row is one sequence."""

    problem: Problem
    causal: bool
    lengths: tuple[RowLength, RowLength] | None = None  # of the queries, and of the keys

    def forward(self, operands: Operands) -> Result:
        batch, q_len, heads, _ = operands.query.shape
        out, lse = self._graph_call(operands).forward(operands, lse_shape=(batch, heads, q_len))
        return Result(out, LogSumExp.from_total(lse))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self._graph_call(operands).backward(operands, saved, saved.lse.total)

    def _graph_call(self, operands: Operands) -> GraphCall:
        layout: SequenceLayout = "whole rows"
        lists = {}
        if self.lengths is not None:
            layout = "padded rows"
            q_lengths, kv_lengths = self.lengths
            lists = {"q_lengths": q_lengths, "kv_lengths": kv_lengths}

        sizes = Sizes.from_operands(operands)
        graph = graph_call.make_graph(
            self.problem, sizes, layout=layout, causal=self.causal, sequences=sizes.rows
        )
        return GraphCall(graph, lists)
