"""Runs any mask on cuDNN, as a T×S bias that is joined to the model's own.

cuDNN's bias has the 16-bit dtype of the queries, and hides a key only by being very negative. This
module keeps both facts from changing the result. It shifts each query's bias so that rounding does
no harm, and `fits` turns away the data for which that is not enough.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends.base import Share
from praxis_cudnn_attn.attention.backends.cudnn.public_call import PublicCall
from praxis_cudnn_attn.attention.backends.cudnn.rows import aligned_sizes
from praxis_cudnn_attn.attention.kernels import Kernel, PadToSizes, ZeroUnused, sum_like
from praxis_cudnn_attn.attention.types import Grads, Operands, Problem, Result, Saved

type _Allowed = Bool[Array, "#B #N T S"]  # True where a query sees a key

# The bias of a hidden key. JAX gives a boolean mask the same, since cuDNN mishandles larger ones.
_HIDDEN_BIAS = {"bfloat16": -(2.0**41), "float16": -(2.0**15)}

# cuDNN keeps its log-sum-exp in one float32 number. Up to a bias of this size, that number's
# rounding error stays below that of the 16-bit results.
_LARGEST_BIAS = 2.0**13


def fits(share: Share) -> Array | bool:
    """Whether a 16-bit bias can hold the model's bias, and can hide the keys that the mask does."""
    operands = share.operands
    allowed = share.mask.to_dense(*operands.lengths)
    is_exact = True if operands.bias is None else _is_small_enough_for_lse(operands.bias, allowed)
    if operands.query.dtype == jnp.float16:
        return _can_hide_keys_in_float16(share.problem, operands, allowed) & is_exact
    return is_exact


def kernel(share: Share) -> Kernel:
    """Builds the kernel that gives cuDNN the whole mask as an array."""
    mask = share.mask
    operands = share.operands
    q_len, kv_len = operands.lengths
    padded_q_len, padded_kv_len, padded_head_dim = aligned_sizes(
        q_len, kv_len, operands.query.shape[3], whole_tiles=True
    )
    padded_mask = masks.pad_to_lengths(mask, (q_len, kv_len), (padded_q_len, padded_kv_len))
    allowed = padded_mask.to_dense(padded_q_len, padded_kv_len)

    # The array is causal already, but the flag lets cuDNN skip the tiles above the diagonal.
    causal = mask.causal and mask.prefix is None and mask.q_offset is None
    call = _BiasedCall(share.problem, causal, allowed)
    padded_call = PadToSizes(call, padded_q_len, padded_kv_len, padded_head_dim)

    sees_a_key = allowed[..., :q_len, :kv_len].any(axis=-1)
    return ZeroUnused(padded_call, sees_a_key)


@dataclasses.dataclass
class _BiasedCall(Kernel):
    """One cuDNN call whose bias holds both the mask and the model's own bias, if it has one."""

    problem: Problem
    causal: bool
    allowed: _Allowed

    def forward(self, operands: Operands) -> Result:
        call, call_operands, shift = self._prepare(operands)
        out, lse = call.forward(call_operands)
        return Result(out, lse._replace(peak=lse.peak + shift))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        call, call_operands, shift = self._prepare(operands)
        shifted_lse = saved.lse._replace(peak=saved.lse.peak - shift)
        grads = call.backward(call_operands, saved._replace(lse=shifted_lse))
        if operands.bias is None or grads.bias is None:
            return grads

        # cuDNN does not promise to write the tiles that the causal flag skips.
        d_bias = jnp.where(self.allowed, grads.bias, 0)
        return grads._replace(bias=sum_like(d_bias, operands.bias))

    def _prepare(self, operands: Operands) -> tuple[Kernel, Operands, Array | float]:
        """Returns the call, its operands, and what has been subtracted from each query's bias."""
        operands = operands.without_keys(~self.allowed.any(axis=2))
        if operands.bias is None:
            return PublicCall(self.problem, self.causal, allowed=self.allowed), operands, 0.0

        dtype = operands.query.dtype
        hidden_bias = _HIDDEN_BIAS[dtype.name]
        shift = _shift_before_rounding(operands.bias, self.allowed, dtype)
        shifted_bias = operands.bias.astype(jnp.float32) - shift[..., None]
        # The floor keeps a visible key ahead of a hidden one, however low its own bias.
        visible_bias = jnp.maximum(shifted_bias, hidden_bias / 2)
        bias = jnp.where(self.allowed, visible_bias, hidden_bias).astype(dtype)
        return PublicCall(self.problem, self.causal), operands._replace(bias=bias), shift


def _largest_visible_bias(bias: Array, allowed: _Allowed) -> Array:
    """Returns each query's largest bias on a key that it sees, or -inf if it sees none."""
    return jnp.max(jnp.where(allowed, bias.astype(jnp.float32), -jnp.inf), axis=-1)


def _shift_before_rounding(
    bias: Array, allowed: _Allowed, dtype: jnp.dtype
) -> Float32[Array, "#B #N #T"]:
    """Returns what to subtract from each query's bias before rounding it to `dtype`.

    The softmax ignores a constant, and only the keys near a query's largest bias have any weight.
    With that largest bias moved to 0, those keys round as finely as the logits do.
    """
    if bias.dtype == dtype:  # nothing is rounded
        return jnp.zeros((1, 1, 1), jnp.float32)
    largest = _largest_visible_bias(bias, allowed)
    return jnp.where(jnp.isfinite(largest), largest, 0)


def _is_small_enough_for_lse(bias: Array, allowed: _Allowed) -> Array:
    """Whether each query's largest visible bias lies within `_LARGEST_BIAS` of 0.

    An additive mask fails this on a padded query, whose bias is hugely negative on all keys.
    """
    is_small = jnp.abs(_largest_visible_bias(bias, allowed)) < _LARGEST_BIAS
    sees_nothing = ~allowed.any(axis=-1)
    return jnp.all(is_small | sees_nothing)


def _can_hide_keys_in_float16(problem: Problem, operands: Operands, allowed: _Allowed) -> Array:
    """Whether no logit is large enough to outweigh float16's modest bias for a hidden key."""
    key = operands.without_keys(~allowed.any(axis=2)).key
    longest_query = _largest_norm(operands.query)
    longest_key = _largest_norm(key)
    logit_bound = abs(problem.formula.scale) * longest_query * longest_key

    if operands.bias is not None:
        largest_bias = _largest_visible_bias(operands.bias, allowed)
        largest_bias -= _shift_before_rounding(operands.bias, allowed, operands.query.dtype)
        logit_bound += jnp.max(jnp.where(allowed.any(axis=-1), jnp.abs(largest_bias), 0))

    # Two logits differ by at most twice the bound, and the floor on a visible key's bias is at half
    # the hidden bias. An eighth leaves a factor of two to spare.
    return logit_bound < -_HIDDEN_BIAS["float16"] / 8


def _largest_norm(vectors: Array) -> Array:
    return jnp.linalg.norm(vectors.astype(jnp.float32), axis=-1).max()
