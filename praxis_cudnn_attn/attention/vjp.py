"""Joins a backend's two passes into one differentiable call, and adds the extra logit."""

import functools
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool, Float

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.common.meshes import vary, varying_axes
from praxis_cudnn_attn.attention.common.strictness import usual_promotion
from praxis_cudnn_attn.attention.kernels import merge, pad_to, per_row, sum_like
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.parallel import partitioning
from praxis_cudnn_attn.attention.parallel.layout import Layout
from praxis_cudnn_attn.attention.parallel.per_device import PassInputs
from praxis_cudnn_attn.attention.parallel.sharding_plan import ShardingPlan
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.types import (
    EMPTY_ROW_LSE,
    Formula,
    Grads,
    LogSumExp,
    Operands,
    Result,
    Saved,
)

_NEGLIGIBLE = 1e-30


class Additions(NamedTuple):
    """What changes a kernel's output afterwards. It is done in here, so that one output is kept."""

    extra_logit: Float[Array, " N"] | None = None
    if_empty: Float[Array, "#B #T N V"] | None = None  # for a query that sees nothing, or else 0
    unused_queries: Bool[Array, "B T"] | None = None  # they give 0, and take no gradient

    def padded(self, batch: int, heads: int) -> "Additions":
        """For a call to which a mesh has added rows and heads."""
        extra, if_empty, unused = self
        if extra is not None:
            extra = pad_to(extra, {0: heads})
        if if_empty is not None:
            if_empty = pad_to(if_empty, {0: 1 if if_empty.shape[0] == 1 else batch, 2: heads})
        if unused is not None:
            unused = pad_to(unused, {0: batch})
        return Additions(extra, if_empty, unused)


type _Residuals = tuple[PassInputs, Additions, Result]


@functools.partial(jax.jit, static_argnums=(0, 1))
def attend(
    route: Route,
    sharding_plan: ShardingPlan | None,
    inputs: PassInputs,
    additions: Additions,
    dropout_key: Array | None,
) -> Result:
    """On the chosen fused backend.

    The log-sum-exp is that of the keys, without the extra logit. Only its `rest` has a gradient.
    """
    batch, _, heads, _ = inputs.operands.query.shape
    if dropout_key is not None:
        each = (1, 1) if route.problem.formula.shares_dropout else (batch, heads)
        seeds = jax.random.bits(dropout_key, (*each, 2), jnp.uint32)
        seeds = jnp.broadcast_to(seeds, (batch, heads, 2))
        inputs = inputs._replace(operands=inputs.operands._replace(seeds=seeds))
    # Inside a caller's `shard_map`, this lets JAX sum the gradient of whatever the devices share.
    inputs, additions = vary((inputs, additions), varying_axes((inputs, additions)))
    if sharding_plan is None:
        return _differentiable(route, None, inputs, additions)

    inputs = partitioning.arranged(sharding_plan, inputs)
    grown_batch, _, grown_heads, _ = inputs.operands.query.shape
    additions = additions.padded(grown_batch, grown_heads)
    result = _differentiable(route, sharding_plan.for_kernel, inputs, additions)
    return partitioning.restored(sharding_plan, result, batch, heads)


@usual_promotion()
def _forward(
    route: Route, layout: Layout | None, inputs: PassInputs, additions: Additions
) -> Result:
    result: Result = _run_pass(route, layout, inputs)
    if (extra := additions.extra_logit) is not None:
        result = result._replace(out=_with_extra(result, extra).out.astype(result.out.dtype))
    result = filled(result, additions)
    # The backward pass needs all of it. With only the output named, remat would repeat the kernel.
    named: Result = checkpoint_name(result, "context")
    return named


def _forward_with_residuals(
    route: Route, layout: Layout | None, inputs: PassInputs, additions: Additions
) -> tuple[Result, _Residuals]:
    result = _forward(route, layout, inputs, additions)
    return result, (inputs, additions, result)


def filled(result: Result, additions: Additions) -> Result:
    out, (extra, if_empty, unused) = result.out, additions
    if if_empty is not None:
        is_empty = per_row(gives_nothing(result.lse, extra))
        out = jnp.where(is_empty, if_empty, out.astype(if_empty.dtype)).astype(out.dtype)
    return result._replace(out=_zeroed(out, unused))


def _zeroed(rows: Array, queries: Array | None) -> Array:
    return rows if queries is None else jnp.where(queries[..., None, None], 0, rows)


def gives_nothing(lse: LogSumExp, extra_logit: Array | None) -> Bool[Array, "B N T"]:
    """True where a query has neither a key nor an extra logit, for which minus infinity is none."""
    if extra_logit is None:
        return lse.is_empty
    return lse.is_empty & jnp.isneginf(extra_logit)[:, None]


def _with_extra(result: Result, extra: Array) -> Result:
    """The extra logit is one more key, whose value is 0."""
    logit = jnp.broadcast_to(extra[:, None], result.lse.peak.shape)
    return merge(result, Result(jnp.zeros_like(result.out), LogSumExp.of(logit)))


@usual_promotion()
def _backward(
    route: Route, layout: Layout | None, residuals: _Residuals, cotangent: Result
) -> tuple[PassInputs, Additions]:
    inputs, (extra, if_empty, unused), result = residuals
    operands, mask = inputs.operands, inputs.mask
    d_out = _zeroed(cotangent.out, unused)
    lse = result.lse if extra is None else _with_extra(result, extra).lse
    saved = Saved(result.out, lse, d_out)
    if _may_have_an_empty_row(operands, mask, route.problem.formula):
        saved = Result(result.out, lse).saved(d_out)
    grads: Grads = _run_pass(route, layout, inputs._replace(saved=saved))
    if route.problem.formula.returns_lse:
        by_lse = _lse_grads(route, layout, inputs, result.lse, cotangent.lse.rest)
        grads = jax.tree.map(jnp.add, grads, by_lse)
    grads = grads._replace(mask_terms=(None,) * len(operands.mask_terms))  # type: ignore[arg-type]
    d_extra = d_if_empty = None
    if extra is not None:
        delta = jnp.sum(result.out.astype(jnp.float32) * d_out, axis=-1).swapaxes(1, 2)
        share = jnp.exp(extra[:, None] - saved.lse.peak - saved.lse.rest)
        d_extra = -jnp.sum(share * delta, (0, 2))
    if if_empty is not None:
        d_if_empty = sum_like(
            jnp.where(per_row(gives_nothing(result.lse, extra)), d_out, 0), if_empty
        )
    return PassInputs(grads, mask=None), Additions(d_extra, d_if_empty)  # type: ignore[arg-type]


_differentiable = jax.custom_vjp(_forward, nondiff_argnums=(0, 1))
_differentiable.defvjp(_forward_with_residuals, _backward)


def _may_have_an_empty_row(operands: Operands, mask: Mask, formula: Formula) -> bool:
    """A bias or a score of minus infinity hides a key too."""
    may_hide = operands.bias is not None or formula.score_function or formula.mask_function
    return bool(may_hide) or not masks.sees_itself(mask, *operands.lengths)


def _lse_grads(
    route: Route,
    layout: Layout | None,
    inputs: PassInputs,
    lse: LogSumExp,
    d_lse: Array,
) -> Grads:
    """What the log-sum-exp's own gradient adds: d_logit[i,j] = prob[i,j] · d_lse[i].

    Any backward pass gives that, if the values are 0 and d_out[i]·out[i] is -d_lse[i]. But 16 bits
    would not hold a d_lse of 10⁻⁷, as a z-loss has. So d_lse is split into three factors:

        d_lse[i] = sign[i] · share[i] · largest

    `out` carries the sign. Lowering the log-sum-exp by log(share) multiplies the probabilities by
    the share, in float32. The gradients are multiplied by `largest` afterwards.
    """
    operands = inputs.operands
    size, dtype = operands.value.shape[3], operands.query.dtype
    largest = jnp.max(jnp.abs(d_lse))
    share = jnp.abs(d_lse) / jnp.where(largest > 0, largest, 1)
    counts = (share > _NEGLIGIBLE) & ~jnp.isneginf(lse.peak)
    lse = lse._replace(rest=lse.rest - jnp.log(share)).only(counts, EMPTY_ROW_LSE)
    out = (-per_row(jnp.sign(d_lse)) * (jnp.arange(size) == 0)).astype(dtype)
    no_values = operands._replace(value=jnp.zeros_like(operands.value))
    saved = Saved(out, lse, d_out=jnp.ones_like(out))
    grads: Grads = _run_pass(route, layout, inputs._replace(operands=no_values, saved=saved))
    grads = jax.tree.map(lambda grad: (grad * largest).astype(grad.dtype), grads)
    return grads._replace(value=no_values.value)


_once_differentiable: Any = jax.custom_jvp(partitioning.run_pass, nondiff_argnums=(0, 1))
# Under `jax_remat3`, JAX takes a `custom_jvp` inside a custom VJP only if it was traced before.
_run_pass: Any = jax.jit(_once_differentiable, static_argnums=(0, 1))


@_once_differentiable.defjvp
def _refuse_a_second_derivative(route: Route, *_: Any) -> NoReturn:
    raise NotImplementedError(
        f"Fused attention ({route.first}) has no second derivative. Use backend='stock' for one."
    )


def _refuse_forward_mode(*_: Any) -> NoReturn:
    raise TypeError(
        "Expected reverse-mode differentiation, such as jax.grad or jax.vjp, got forward mode, "
        "such as jax.jvp or jax.jacfwd, which fused attention lacks. Use backend='stock' for it."
    )


_tangent = Primitive("attention_tangent")
_tangent.def_abstract_eval(lambda tangent: tangent)
_tangent.def_impl(_refuse_forward_mode)
mlir.register_lowering(_tangent, _refuse_forward_mode)
ad.deflinear2(_tangent, lambda cotangent, _: [cotangent])
batching.defvectorized(_tangent)


@jax.custom_jvp
def for_reverse_mode_only(array: Array) -> Array:
    """Returns the same array, through which forward-mode differentiation gets a clear error.

    JAX takes a gradient by transposing a forward-mode derivative, so the two start alike. They
    differ in that only forward mode ever evaluates the tangents. So each tangent passes through an
    identity that can be transposed, and raises when it is evaluated.
    """
    return array


for_reverse_mode_only.defjvps(lambda tangent, *_: _tangent.bind(tangent))
