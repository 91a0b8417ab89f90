"""cuDNN on rows that are one document each, at the sizes that it accepts."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends.base import Share
from praxis_cudnn_attn.attention.backends.cudnn import graph_call
from praxis_cudnn_attn.attention.backends.cudnn.graph import Layout
from praxis_cudnn_attn.attention.backends.cudnn.graph_call import GraphCall, Sizes
from praxis_cudnn_attn.attention.backends.cudnn.public_call import PublicCall, RowLength
from praxis_cudnn_attn.attention.kernels import (
    Block,
    Kernel,
    MergeKeySets,
    PadToTiles,
    ZeroUnused,
    on_zeroed_keys,
    round_up,
)
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.documents import in_all_rows
from praxis_cudnn_attn.attention.types import Grads, LogSumExp, Operands, Problem, Result, Saved

PADDINGS = frozenset({"q_padding", "kv_padding", "kv_lengths"})
_HARMLESS = 2.0**40  # no product of such a number with a query or a gradient overflows
# On Hopper, keys that end half way through a tile of the backward pass have been reported to give
# NaN gradients for rows of very negative logits.
_KEY_TILE = 128


def fits(share: Share) -> Array | bool:
    """Whether each row is at most one document, which starts at position 0."""
    mask = share.mask
    if not masks.arrays(mask):
        return True
    causal = reads_as_causal(mask)
    documents = share.documents(causal)
    if not masks.parts(mask) & PADDINGS:
        return documents.fill_their_rows(causal=causal) & has_harmless_padding(share)
    # A batch with no document, as a ring's step can be, is not sent to cuDNN.
    is_exact = documents.one_for_each_row() & (documents.total > 0)
    if mask.window:  # past the last key, it could leave a query with nothing to see
        is_exact &= in_all_rows(documents.on_diagonal)
    return is_exact & has_harmless_padding(share)


def kernel(share: Share) -> Kernel:
    problem, mask, operands = share.problem, share.mask, share.operands
    causal = reads_as_causal(mask)
    if not masks.arrays(mask):
        return on_zeroed_keys(_whole(problem, operands, causal), share.unused_keys())
    if not masks.parts(mask) & PADDINGS:
        return _whole(problem, operands, causal)
    documents = share.documents(causal)
    lengths = documents.queries.length[:, 0], documents.keys.length[:, 0]
    return _padded(problem, operands, causal, *lengths)


def has_an_offset(share: Share) -> bool:
    """False for the two parts into which `after_a_cache` cuts a call."""
    return share.mask.q_offset is not None


def after_a_cache(share: Share) -> Kernel:
    """One call for the keys before the offset, which all queries see, and one for the rest."""
    offset = share.problem.known_offset or 0
    q_len, kv_len = share.operands.lengths
    whole = share.prepare, share.mask, share.operands
    return MergeKeySets(
        Block(*whole, (0, q_len), (0, offset), causal=False),
        Block(*whole, (0, q_len), (offset, min(q_len, kv_len - offset)), causal=True),
    )


def reads_as_causal(mask: Mask) -> bool:
    """An array is first tried as causal documents. A window is for causal ones alone."""
    return mask.causal or (mask.dense is not None and not mask.window)


def has_harmless_padding(share: Share) -> Array | bool:
    """cuDNN may multiply unused keys by 0. Reading them takes no memory, as zeroing them would."""
    unused = share.unused_keys()
    if unused is None:
        return True

    def is_moderate(keys: Array) -> Array:
        is_used = ~unused[:, 0, :, None, None]  # a mask that differs by head goes in as a bias
        return jnp.all((jnp.abs(keys.astype(jnp.float32)) < _HARMLESS) | is_used)

    return is_moderate(share.operands.key) & is_moderate(share.operands.value)


def aligned(
    q_len: int, kv_len: int, head_dim: int, *, whole_tiles: bool = False, packed: bool = False
) -> tuple[int, int, int]:
    """T, S and H, rounded up to what JAX lets through and cuDNN gets right."""
    q_len, kv_len = round_up(q_len, 2), round_up(kv_len, 2)
    if whole_tiles or kv_len % _KEY_TILE == _KEY_TILE // 2:
        kv_len = round_up(kv_len, _KEY_TILE)
    # At any other head size, a packed call takes a whole row's workspace for each slot.
    return q_len, kv_len, round_up(head_dim, 16 if packed else 8)


def _whole(problem: Problem, operands: Operands, causal: bool) -> Kernel:
    """No row has padding."""
    batch, q_len, kv_len = operands.extent
    may_look_past_the_keys = q_len > kv_len if causal else kv_len % _KEY_TILE != 0
    if not may_look_past_the_keys:
        return _call(problem, operands, causal, None)
    q_lengths, kv_lengths = (jnp.full(batch, size, jnp.int32) for size in operands.lengths)
    return _padded(problem, operands, causal, q_lengths, kv_lengths)


def _padded(
    problem: Problem, operands: Operands, causal: bool, q_lengths: RowLength, kv_lengths: RowLength
) -> Kernel:
    """Each row's document starts at position 0."""
    used = (q_lengths > 0) & (kv_lengths > 0)
    # An unused row runs as one token, which spares cuDNN the case of length 0.
    lengths = jnp.where(used, q_lengths, 1), jnp.where(used, kv_lengths, 1)
    queries, keys = (
        used[:, None] & (jnp.arange(size) < length[:, None])
        for size, length in zip(operands.lengths, lengths, strict=True)
    )
    return ZeroUnused(_call(problem, operands, causal, lengths), queries[:, None], keys)


def _call(
    problem: Problem, operands: Operands, causal: bool, lengths: tuple[RowLength, RowLength] | None
) -> Kernel:
    """JAX's own function makes every call that it can."""
    call: Kernel = PublicCall(problem, causal, problem.left_window, lengths)
    if problem.formula.logit_cap:
        call = _CappedCall(problem, causal, lengths)
    return PadToTiles(call, *aligned(*operands.lengths, operands.query.shape[3]))


@dataclasses.dataclass
class _CappedCall(Kernel):
    """Each row is one sequence."""

    problem: Problem
    causal: bool
    lengths: tuple[RowLength, RowLength] | None = None  # of the queries, and of the keys

    def forward(self, operands: Operands) -> Result:
        batch, q_len, heads, _ = operands.query.shape
        out, lse = self._call(operands).forward(operands, (batch, heads, q_len))
        return Result(out, LogSumExp.of(lse))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self._call(operands).backward(operands, saved, saved.lse.whole)

    def _call(self, operands: Operands) -> GraphCall:
        layout: Layout = "padded rows" if self.lengths else "whole rows"
        graph = graph_call.graph_for(
            self.problem, layout, self.causal, len(operands.query), Sizes.of(operands)
        )
        return GraphCall(graph, dict(zip(graph.table, self.lengths or (), strict=True)))
