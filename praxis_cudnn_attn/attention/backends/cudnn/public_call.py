"""Calls cuDNN through `jax.nn.dot_product_attention`, in both passes.

"Statistics" is cuDNN's word for the log-sum-exp.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from praxis_cudnn_attn.attention.backends import base
from praxis_cudnn_attn.attention.kernels import Kernel, per_query
from praxis_cudnn_attn.attention.target import Target
from praxis_cudnn_attn.attention.types import (
    Grads,
    LogSumExp,
    Operands,
    Problem,
    Refusal,
    Result,
    Saved,
)

type RowLength = Int32[Array, " B"]

_NO_STATISTICS = "this JAX does not share cuDNN's softmax statistics"


@dataclasses.dataclass
class PublicCall(Kernel):
    """One cuDNN call through JAX's function, on operands whose sizes cuDNN accepts.

    That function returns the log-sum-exp only in 16 bits, and has no argument that takes one. But
    the pullback that `jax.vjp` gives for it is a pytree, whose leaves hold the output and the
    float32 log-sum-exp. Our forward pass reads them there. Our backward pass makes a new pullback,
    and puts the saved output and log-sum-exp in their place. Nothing then uses the forward kernel
    that came with that pullback, so the compiler removes it.

    If a version of JAX keeps other leaves, the pullback is used as it is, and the backward pass
    repeats the forward kernel.
    """

    problem: Problem
    causal: bool
    left_window: int | None = None
    lengths: tuple[RowLength, RowLength] | None = None  # of the queries, and of the keys
    allowed: Bool[Array, "#B #N T S"] | None = None  # unlike a bias, it costs no gradient

    def forward(self, operands: Operands) -> Result:
        if not shares_statistics(self.problem.target):
            out = self._attend(*_differentiable_arrays(operands))
            # Any finite number says that each query saw a key. `refusals` turns away the calls that
            # need the true one.
            placeholder_lse = jnp.zeros_like(out[..., 0], jnp.float32).swapaxes(1, 2)
            return Result(out, LogSumExp.from_total(placeholder_lse))

        out, pullback = jax.vjp(self._attend, *_differentiable_arrays(operands))
        (lse,) = (leaf for leaf in jax.tree.leaves(pullback) if _is_lse(leaf, out))
        return Result(out, LogSumExp.from_total(lse))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        out, pullback = jax.vjp(self._attend, *_differentiable_arrays(operands))
        if not shares_statistics(self.problem.target):
            sees_nothing = per_query(saved.is_empty)
            d_out = jnp.where(sees_nothing, 0, saved.d_out)
            return Grads(*pullback(d_out))

        def swap_in_saved(leaf: Array) -> Array:
            if leaf is out:
                return saved.out
            if _is_lse(leaf, out):
                return saved.lse.total
            return leaf

        pullback_from_saved = jax.tree.map(swap_in_saved, pullback)
        return Grads(*pullback_from_saved(saved.d_out))

    def _attend(self, query: Array, key: Array, value: Array, bias: Array | None) -> Array:
        q_lengths, kv_lengths = self.lengths or (None, None)
        return base.JAX_ATTENTION(
            query,
            key,
            value,
            bias,
            self.allowed,
            scale=self.problem.formula.scale,
            is_causal=self.causal,
            query_seq_lengths=q_lengths,
            key_value_seq_lengths=kv_lengths,
            local_window_size=None if self.left_window is None else (self.left_window, 0),
            implementation="cudnn",
        )


def _differentiable_arrays(operands: Operands) -> tuple[Array, Array, Array, Array | None]:
    return operands.query, operands.key, operands.value, operands.bias


def refusals(problem: Problem, feature_that_needs_lse: str | None) -> Iterator[Refusal]:
    """Yields a refusal if a feature needs the log-sum-exp, and this JAX does not share it."""
    if feature_that_needs_lse and not shares_statistics(problem.target):
        yield base.not_installed(f"{_NO_STATISTICS}, which {feature_that_needs_lse} needs")


def caveat(target: Target) -> str | None:
    """Returns a warning for the log if the backward pass must repeat the forward kernel."""
    if shares_statistics(target):
        return None
    return f"the backward pass repeats the forward kernel, since {_NO_STATISTICS}"


def shares_statistics(target: Target) -> bool:
    """Whether the pullback holds what `PublicCall` expects. Raises if JAX cannot call cuDNN."""
    return _probe(base.JAX_ATTENTION, target)


@functools.cache
def _probe(public_call: Callable[..., Array], target: Target) -> bool:
    """Traces a small call, and says whether its pullback adds only the output and log-sum-exp.

    Anything else that the forward kernel left there would not be replaced in the backward pass.
    """
    verdicts = []  # a traced function cannot return a Python bool

    def examine_pullback(*inputs: Array) -> None:
        out, pullback = jax.vjp(functools.partial(public_call, implementation="cudnn"), *inputs)
        kinds = []
        for leaf in jax.tree.leaves(pullback):
            if leaf.size == 0 or any(leaf is array for array in inputs):
                continue
            if leaf is out:
                kinds.append("out")
            elif _is_lse(leaf, out):
                kinds.append("lse")
            else:
                kinds.append("other")
        verdicts.append(sorted(kinds) == ["lse", "out"])

    # No two axes have the same size, so that the order of the statistics' axes is checked too.
    query = jax.ShapeDtypeStruct((3, 128, 2, 64), jnp.bfloat16)
    key = jax.ShapeDtypeStruct((3, 256, 2, 64), jnp.bfloat16)
    with target.in_force():
        jax.eval_shape(examine_pullback, query, key, key)
    return verdicts[0]


def _is_lse(leaf: Any, out: Array) -> bool:
    """Whether a leaf of the pullback has the dtype and shape of this output's log-sum-exp."""
    batch, q_len, heads, _ = out.shape
    return bool(leaf.dtype == jnp.float32 and leaf.shape == (batch, heads, q_len))
