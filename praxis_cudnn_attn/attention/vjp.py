"""Joins a backend's two passes into one differentiable call, and adds the extra logit."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool

from praxis_cudnn_attn.attention.kernels import per_row
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.parallel import partitioning
from praxis_cudnn_attn.attention.parallel.per_device import PassInputs
from praxis_cudnn_attn.attention.parallel.plan import Layout, ShardingPlan
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.attention.types import EMPTY_ROW_LSE, LogSumExp, Operands, QueryRows, Saved

# The output, and which queries see nothing.
type _Outputs = tuple[QueryRows, Bool[Array, "B N T"]]
type _Residuals = tuple[Operands, Mask, QueryRows, LogSumExp]


@functools.partial(jax.jit, static_argnums=(0, 1))
def attend(
    choice: Choice,
    sharding_plan: ShardingPlan | None,
    operands: Operands,
    mask: Mask,
    dropout_key: Array | None,
) -> _Outputs:
    """Attention on the chosen fused backend. A query that sees nothing gives 0."""
    if dropout_key is not None:
        batch, _, heads, _ = operands.query.shape
        seeds = jax.random.bits(dropout_key, (batch, heads, 2), jnp.uint32)
        operands = operands._replace(seeds=seeds)
    differentiable = functools.partial(_differentiable, choice)
    return partitioning.arranged(differentiable, sharding_plan, operands, mask)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(
    choice: Choice, layout: Layout | None, operands: Operands, mask: Mask
) -> _Outputs:
    return _forward(choice, layout, operands, mask)[0]


def _forward(
    choice: Choice, layout: Layout | None, operands: Operands, mask: Mask
) -> tuple[_Outputs, _Residuals]:
    out, lse = partitioning.run_pass(choice, layout, PassInputs(operands, mask))[:2]
    empty = jnp.isneginf(lse)
    if (extra_logit := choice.problem.formula.extra_logit) is not None:
        # The extra logit is one more key, whose value is 0. The real keys keep this share.
        out = (out * per_row(jax.nn.sigmoid(lse - extra_logit))).astype(out.dtype)
        lse = jnp.logaddexp(lse, extra_logit)
    # The backward pass needs both. With only the output named, remat would run the kernel again.
    out, lse = checkpoint_name((out, jnp.where(empty, EMPTY_ROW_LSE, lse)), "context")
    return (out, lse == EMPTY_ROW_LSE), (operands, mask, out, lse)


def _backward(
    choice: Choice, layout: Layout | None, residuals: _Residuals, cotangents: _Outputs
) -> tuple[Operands, None]:
    operands, mask, out, lse = residuals
    inputs = PassInputs(operands, mask, Saved(out, lse, d_out=cotangents[0]))
    return Operands(*partitioning.run_pass(choice, layout, inputs)), None


_differentiable.defvjp(_forward, _backward)
