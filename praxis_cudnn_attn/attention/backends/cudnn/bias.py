"""Any mask on cuDNN, as a T×S bias that is joined to the model's own.

cuDNN's bias has the 16-bit dtype of the queries, and hides a key only by being very negative. This
module keeps both facts from changing the result.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends.base import Share
from praxis_cudnn_attn.attention.backends.cudnn.public_call import PublicCall
from praxis_cudnn_attn.attention.backends.cudnn.rows import aligned
from praxis_cudnn_attn.attention.kernels import (
    Kernel,
    PadToTiles,
    ZeroUnused,
    sum_like,
)
from praxis_cudnn_attn.attention.types import Grads, Operands, Problem, Result, Saved

type _Allowed = Bool[Array, "#B #N T S"]

# The bias of a hidden key. JAX gives a boolean mask the same, since cuDNN mishandles larger ones.
_HIDDEN = {"bfloat16": -(2.0**41), "float16": -(2.0**15)}

# cuDNN keeps its log-sum-exp in one float32 number. Up to here that is finer than 16-bit results.
_LARGEST_BIAS = 2.0**13


def kernel(share: Share) -> Kernel:
    problem, mask, operands = share.problem, share.mask, share.operands
    q_len, kv_len = operands.lengths
    sizes = aligned(q_len, kv_len, operands.query.shape[3], whole_tiles=True)
    causal = mask.causal and mask.prefix is None and mask.q_offset is None
    allowed = masks.extended(mask, operands.lengths, sizes[:2]).to_dense(*sizes[:2])
    call = PadToTiles(_Biased(problem, causal, allowed), *sizes)
    return ZeroUnused(call, allowed[..., :q_len, :kv_len].any(axis=-1))


def fits(share: Share) -> Array | bool:
    """Whether 16 bits can hold this bias, and hide these logits."""
    problem, mask, operands = share.problem, share.mask, share.operands
    allowed = mask.to_dense(*operands.lengths)
    is_exact = True if operands.bias is None else _has_room_for_the_sum(operands.bias, allowed)
    if operands.query.dtype == jnp.float16:
        return _hides_in_float16(problem, operands, allowed) & is_exact
    return is_exact


@dataclasses.dataclass
class _Biased(Kernel):
    problem: Problem
    causal: bool
    allowed: _Allowed

    def forward(self, operands: Operands) -> Result:
        call, operands, level = self._prepared(operands)
        out, lse = call.forward(operands)
        return Result(out, lse._replace(peak=lse.peak + level))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        call, prepared, level = self._prepared(operands)
        grads = call.backward(
            prepared, saved._replace(lse=saved.lse._replace(peak=saved.lse.peak - level))
        )
        if operands.bias is None or grads.bias is None:
            return grads
        # cuDNN does not promise to write the tiles that the causal flag skips.
        return grads._replace(bias=sum_like(jnp.where(self.allowed, grads.bias, 0), operands.bias))

    def _prepared(self, operands: Operands) -> tuple[Kernel, Operands, Array | float]:
        """The call, its operands, and what has been taken off each query's bias."""
        operands = operands.without_keys(~self.allowed.any(axis=2))
        if operands.bias is None:
            return PublicCall(self.problem, self.causal, allowed=self.allowed), operands, 0.0
        dtype = operands.query.dtype
        hidden, level = _HIDDEN[dtype.name], _level(operands.bias, self.allowed, dtype)
        # The floor keeps a visible key ahead of a hidden one, however low its own bias.
        visible = jnp.maximum(operands.bias.astype(jnp.float32) - level[..., None], hidden / 2)
        bias = jnp.where(self.allowed, visible, hidden).astype(dtype)
        return PublicCall(self.problem, self.causal), operands._replace(bias=bias), level


def _largest_visible(bias: Array, allowed: _Allowed) -> Array:
    return jnp.max(jnp.where(allowed, bias.astype(jnp.float32), -jnp.inf), axis=-1)


def _level(bias: Array, allowed: _Allowed, dtype: jnp.dtype) -> Float32[Array, "#B #N #T"]:
    """What to subtract from each query's bias before rounding it to `dtype`.

    The softmax ignores a constant, and only the keys near a query's largest bias have any weight.
    With that largest bias moved to 0, those keys round as finely as the logits do.
    """
    if bias.dtype == dtype:  # nothing is rounded
        return jnp.zeros((1, 1, 1), jnp.float32)
    largest = _largest_visible(bias, allowed)
    return jnp.where(jnp.isfinite(largest), largest, 0)


def _has_room_for_the_sum(bias: Array, allowed: _Allowed) -> Array:
    """False if a query's bias is huge on all of its keys, as an additive mask's is for padding."""
    return jnp.all(
        (jnp.abs(_largest_visible(bias, allowed)) < _LARGEST_BIAS) | ~allowed.any(axis=-1)
    )


def _hides_in_float16(problem: Problem, operands: Operands, allowed: _Allowed) -> Array:
    """Whether no logit is large enough to outweigh float16's modest bias for a hidden key."""
    key = operands.without_keys(~allowed.any(axis=2)).key
    longest_query, longest_key = (
        jnp.linalg.norm(rows.astype(jnp.float32), axis=-1).max() for rows in (operands.query, key)
    )
    reach = abs(problem.formula.scale) * longest_query * longest_key
    if operands.bias is not None:
        largest = _largest_visible(operands.bias, allowed) - _level(
            operands.bias, allowed, operands.query.dtype
        )
        reach += jnp.max(jnp.where(allowed.any(axis=-1), jnp.abs(largest), 0))
    # Two logits differ by at most twice that, and the floor is at half the hidden bias.
    return reach < -_HIDDEN["float16"] / 8
