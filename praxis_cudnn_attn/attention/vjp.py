"""Joins a backend's two passes into one differentiable call, and adds the extra logit."""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float32

from praxis_cudnn_attn.attention.backends.base import Route
from praxis_cudnn_attn.attention.kernels import pad_to, per_row
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.parallel import meshes, partitioning
from praxis_cudnn_attn.attention.parallel.per_device import PassInputs
from praxis_cudnn_attn.attention.parallel.plan import Layout, ShardingPlan
from praxis_cudnn_attn.attention.strictness import usual_promotion
from praxis_cudnn_attn.attention.types import EMPTY_ROW_LSE, Grads, Operands, Result, Saved

type _ExtraLogit = Float32[Array, " N"] | None
type _Residuals = tuple[Operands, Mask, _ExtraLogit, Result]


@functools.partial(jax.jit, static_argnums=(0, 1))
def attend(
    route: Route,
    sharding_plan: ShardingPlan | None,
    operands: Operands,
    mask: Mask,
    extra_logit: _ExtraLogit,
    dropout_key: Array | None,
) -> Result:
    """On the chosen fused backend. A query that sees nothing gives 0 and `EMPTY_ROW_LSE`."""
    if dropout_key is not None:
        batch, _, heads, _ = operands.query.shape
        each = (1, 1) if route.problem.formula.shares_dropout else (batch, heads)
        seeds = jax.random.bits(dropout_key, (*each, 2), jnp.uint32)
        operands = operands._replace(seeds=jnp.broadcast_to(seeds, (batch, heads, 2)))
    # Inside a caller's `shard_map`, this lets JAX sum the gradient of whatever the devices share.
    arrays = operands, mask, extra_logit
    operands, mask, extra_logit = meshes.vary(arrays, meshes.varying_axes(arrays))

    def differentiable(layout: Layout | None, operands: Operands, mask: Mask) -> Result:
        heads = {0: operands.query.shape[2]}
        extra = None if extra_logit is None else pad_to(extra_logit, heads)
        return _differentiable(route, layout, operands, mask, extra)

    return partitioning.arranged(differentiable, sharding_plan, operands, mask)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(
    route: Route, layout: Layout | None, operands: Operands, mask: Mask, extra: _ExtraLogit
) -> Result:
    return _forward(route, layout, operands, mask, extra)[0]


@usual_promotion()
def _forward(
    route: Route, layout: Layout | None, operands: Operands, mask: Mask, extra: _ExtraLogit
) -> tuple[Result, _Residuals]:
    out, lse = _run_pass(route, layout, PassInputs(operands, mask))
    empty = jnp.isneginf(lse)
    lse = jnp.where(empty, EMPTY_ROW_LSE, lse)
    if extra is not None:
        # The extra logit is one more key, whose value is 0. The real keys keep this share.
        out = (out * per_row(jax.nn.sigmoid(lse - extra[:, None]))).astype(out.dtype)
        lse = jnp.where(empty, lse, jnp.logaddexp(lse, extra[:, None]))
    # The backward pass needs both. With only the output named, remat would run the kernel again.
    result: Result = checkpoint_name(Result(out, lse), "context")
    return result, (operands, mask, extra, result)


@usual_promotion()
def _backward(
    route: Route, layout: Layout | None, residuals: _Residuals, cotangent: Result
) -> tuple[Operands, None, _ExtraLogit]:
    (operands, mask, extra, (out, lse)), (d_out, d_lse) = residuals, cotangent
    grads: Grads = _run_pass(route, layout, PassInputs(operands, mask, Saved(out, lse, d_out)))
    if route.problem.formula.returns_lse:
        grads = jax.tree.map(jnp.add, grads, _lse_grads(route, layout, operands, mask, lse, d_lse))
    if extra is None:
        return Operands(*grads), None, None
    delta = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1).swapaxes(1, 2)
    return Operands(*grads), None, jnp.sum(jnp.exp(extra[:, None] - lse) * (d_lse - delta), (0, 2))


_differentiable.defvjp(_forward, _backward)


def _lse_grads(
    route: Route, layout: Layout | None, operands: Operands, mask: Mask, lse: Array, d_lse: Array
) -> Grads:
    """What the log-sum-exp's own gradient adds: d_logit[i,j] = prob[i,j] · d_lse[i].

    Any backward pass gives that, if the values are 0 and d_out[i]·out[i] is -d_lse[i].
    """
    size, dtype = operands.value.shape[3], operands.query.dtype
    out = (-per_row(d_lse) * (jnp.arange(size) == 0)).astype(dtype)
    saved = Saved(out, lse, d_out=jnp.ones_like(out))
    no_values = operands._replace(value=jnp.zeros_like(operands.value))
    grads: Grads = _run_pass(route, layout, PassInputs(no_values, mask, saved))
    return grads._replace(value=no_values.value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run_pass(route: Route, layout: Layout | None, inputs: PassInputs) -> Any:
    return partitioning.run_pass(route, layout, inputs)


@_run_pass.defjvp
def _refuse_a_second_derivative(route: Route, *_: Any) -> NoReturn:
    raise NotImplementedError(
        f"Fused attention ({route.first}) has no second derivative. Use backend='stock' for one."
    )
