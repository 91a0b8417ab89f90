"""Joins a backend's forward and backward passes into one differentiable call.

`attend` is the way in, and `_forward` and `_backward` are the two halves of its custom VJP. They
also apply the `Additions`, such as the extra logit, so that no backend has to know of them.
"""

import functools
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool, Float

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.common.meshes import mark_varying, varying_axes
from praxis_cudnn_attn.attention.common.strictness import usual_promotion
from praxis_cudnn_attn.attention.kernels import (
    merge,
    pad_to,
    per_query,
    sum_like,
    with_exact_term_grads,
)
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.parallel import partitioning
from praxis_cudnn_attn.attention.parallel.layout import Layout
from praxis_cudnn_attn.attention.parallel.per_device import PassInputs
from praxis_cudnn_attn.attention.parallel.sharding_plan import ShardingPlan
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.types import (
    EMPTY_QUERY_LSE,
    Formula,
    Grads,
    LogSumExp,
    Operands,
    Result,
    Saved,
)

# A query whose `d_lse` is less than this share of the largest adds nothing to the gradients.
_NEGLIGIBLE_SHARE = 1e-30


class Additions(NamedTuple):
    """The changes that are made to a kernel's output after the kernel has run.

    They are made inside the custom VJP, so that the backward pass keeps only the final output, and
    not the kernel's as well.

    Attributes:
      extra_logit: For each head, a logit that joins the softmax and has no value.
      if_empty: What a query that sees nothing gives. None means 0.
      unused_queries: True for queries that give 0, and pass no gradient back.
    """

    extra_logit: Float[Array, " N"] | None = None
    if_empty: Float[Array, "#B #T N V"] | None = None
    unused_queries: Bool[Array, "B T"] | None = None

    def pad(self, batch: int, heads: int) -> "Additions":
        """Returns the additions for a call that was padded to this many rows and heads."""
        extra_logit, if_empty, unused_queries = self
        if extra_logit is not None:
            extra_logit = pad_to(extra_logit, {0: heads})
        if if_empty is not None:
            rows = 1 if if_empty.shape[0] == 1 else batch
            if_empty = pad_to(if_empty, {0: rows, 2: heads})
        if unused_queries is not None:
            unused_queries = pad_to(unused_queries, {0: batch})
        return Additions(extra_logit, if_empty, unused_queries)


type _Residuals = tuple[PassInputs, Additions, Result]


@functools.partial(jax.jit, static_argnums=(0, 1))
def attend(
    route: Route,
    sharding_plan: ShardingPlan | None,
    inputs: PassInputs,
    additions: Additions,
    dropout_key: Array | None,
) -> Result:
    """Runs attention on a fused route, in a way that JAX can differentiate in reverse mode.

    Args:
      route: The branches that may run.
      sharding_plan: How the call is divided over a mesh, if that is known.
      inputs: The operands and the mask of the whole call.
      additions: The changes to make to the kernel's output.
      dropout_key: The random key, or None for no dropout.

    Returns:
      The output, and the log-sum-exp of the keys alone, without the extra logit. Only `rest` of
      the log-sum-exp has a gradient, and only if the formula has `returns_lse`.
    """
    if dropout_key is not None:
        inputs = _with_dropout_seeds(inputs, dropout_key, route.problem.formula)

    # Inside a caller's `shard_map`, this lets JAX sum the gradient of whatever the devices share.
    inputs, additions = mark_varying((inputs, additions), varying_axes((inputs, additions)))
    if sharding_plan is None:
        return _differentiable(route, None, inputs, additions)

    # Pad and reshard the arrays as the mesh requires, and undo that on the result.
    batch, _, heads, _ = inputs.operands.query.shape
    inputs = partitioning.arrange_inputs(sharding_plan, inputs)
    padded_batch, _, padded_heads, _ = inputs.operands.query.shape
    additions = additions.pad(padded_batch, padded_heads)
    result = _differentiable(route, sharding_plan.for_kernel, inputs, additions)
    return partitioning.restore_result(sharding_plan, result, batch, heads)


def _with_dropout_seeds(inputs: PassInputs, dropout_key: Array, formula: Formula) -> PassInputs:
    """Draws a seed for each row and head, which can then be sharded like any other operand."""
    batch, _, heads, _ = inputs.operands.query.shape
    drawn_shape = (1, 1, 2) if formula.shares_dropout else (batch, heads, 2)
    seeds = jax.random.bits(dropout_key, drawn_shape, jnp.uint32)
    seeds = jnp.broadcast_to(seeds, (batch, heads, 2))
    return inputs._replace(operands=inputs.operands._replace(seeds=seeds))


# `_run_pass` runs either pass on every device. Only a second derivative would differentiate it.
_once_differentiable: Any = jax.custom_jvp(partitioning.run_pass, nondiff_argnums=(0, 1))
# Under `jax_remat3`, JAX takes a `custom_jvp` inside a custom VJP only if it was traced before.
_run_pass: Any = jax.jit(_once_differentiable, static_argnums=(0, 1))


@_once_differentiable.defjvp
def _refuse_a_second_derivative(route: Route, *_: Any) -> NoReturn:
    raise NotImplementedError(
        f"Fused attention ({route.first_backend}) has no second derivative. "
        "Use backend='stock' for one."
    )


@usual_promotion()
def _forward(
    route: Route, layout: Layout | None, inputs: PassInputs, additions: Additions
) -> Result:
    """Runs the forward pass, and applies the additions to its output."""
    result: Result = _run_pass(route, layout, inputs)
    if additions.extra_logit is not None:
        out = _with_extra_logit(result, additions.extra_logit).out
        result = result._replace(out=out.astype(result.out.dtype))
    result = fill_output(result, additions)
    # The backward pass needs the log-sum-exp too. If only the output were named, remat would run
    # the kernel again.
    named: Result = checkpoint_name(result, "context")
    return named


def _forward_with_residuals(
    route: Route, layout: Layout | None, inputs: PassInputs, additions: Additions
) -> tuple[Result, _Residuals]:
    result = _forward(route, layout, inputs, additions)
    return result, (inputs, additions, result)


@usual_promotion()
def _backward(
    route: Route, layout: Layout | None, residuals: _Residuals, cotangent: Result
) -> tuple[PassInputs, Additions]:
    """Runs the backward pass, and returns the gradients of the inputs and of the additions."""
    inputs, additions, result = residuals
    extra_logit, if_empty, unused_queries = additions
    formula = route.problem.formula

    # The kernel rebuilds the probabilities from the log-sum-exp. If that includes the extra logit,
    # they are the ones that gave the output.
    d_out = _zero_queries(cotangent.out, unused_queries)
    lse = result.lse if extra_logit is None else _with_extra_logit(result, extra_logit).lse
    if _may_have_an_empty_query(inputs.operands, inputs.mask, formula):
        saved = Result(result.out, lse).for_backward(d_out)
    else:
        saved = Saved(result.out, lse, d_out)

    def run_backward(operands: Operands, saved: Saved) -> Grads:
        # With `saved` set, this is the backward pass.
        grads: Grads = _run_pass(route, layout, inputs._replace(operands=operands, saved=saved))
        return grads

    grads = with_exact_term_grads(route.problem, run_backward, inputs.operands, saved)
    if formula.returns_lse:
        through_lse = _lse_grads(route, layout, inputs, result.lse, cotangent.lse.rest)
        grads = jax.tree.map(jnp.add, grads, through_lse)
    no_grads: Any = (None,) * len(inputs.operands.mask_terms)
    grads = grads._replace(mask_terms=no_grads)

    d_extra_logit = None
    if extra_logit is not None:
        d_extra_logit = _extra_logit_grad(extra_logit, saved)
    d_if_empty = None
    if if_empty is not None:
        is_filled = per_query(gives_nothing(result.lse, extra_logit))
        d_if_empty = sum_like(jnp.where(is_filled, d_out, 0), if_empty)
    return PassInputs(grads, mask=None), Additions(d_extra_logit, d_if_empty)  # type: ignore[arg-type]


_differentiable = jax.custom_vjp(_forward, nondiff_argnums=(0, 1))
_differentiable.defvjp(_forward_with_residuals, _backward)


def fill_output(result: Result, additions: Additions) -> Result:
    """Writes `if_empty` to the queries that see nothing, and then 0 to the unused ones."""
    extra_logit, if_empty, unused_queries = additions
    out = result.out
    if if_empty is not None:
        is_empty = per_query(gives_nothing(result.lse, extra_logit))
        out = jnp.where(is_empty, if_empty, out.astype(if_empty.dtype)).astype(out.dtype)
    return result._replace(out=_zero_queries(out, unused_queries))


def gives_nothing(lse: LogSumExp, extra_logit: Array | None) -> Bool[Array, "B N T"]:
    """Returns True for each query whose softmax has neither a key nor an extra logit in it.

    An extra logit of minus infinity counts as none.
    """
    if extra_logit is None:
        return lse.is_empty
    return lse.is_empty & jnp.isneginf(extra_logit)[:, None]


def _zero_queries(array: Array, is_unused: Array | None) -> Array:
    """Zeroes a `[B,T,N,V]` array at the queries for which `is_unused` is True."""
    return array if is_unused is None else jnp.where(is_unused[..., None, None], 0, array)


def _with_extra_logit(result: Result, extra_logit: Array) -> Result:
    """Joins the extra logit to the softmax, as one more key whose value is 0."""
    logit = jnp.broadcast_to(extra_logit[:, None], result.lse.peak.shape)
    extra_key = Result(jnp.zeros_like(result.out), LogSumExp.from_total(logit))
    return merge(result, extra_key)


def _may_have_an_empty_query(operands: Operands, mask: Mask, formula: Formula) -> bool:
    """Returns whether, on some data, a query could see no key."""
    # A bias or a score of minus infinity hides a key too.
    if operands.bias is not None or formula.score_function or formula.mask_function:
        return True
    return not masks.sees_itself(mask, *operands.lengths)


def _extra_logit_grad(extra_logit: Array, saved: Saved) -> Array:
    """Returns the extra logit's gradient, which is `Kernel`'s `d_logit` for a value of 0."""
    probability = jnp.exp(extra_logit[:, None] - saved.lse.peak - saved.lse.rest)
    return -jnp.sum(probability * saved.delta, (0, 2))


def _lse_grads(
    route: Route,
    layout: Layout | None,
    inputs: PassInputs,
    lse: LogSumExp,
    d_lse: Array,
) -> Grads:
    """Returns the operands' gradients through the log-sum-exp, by a second backward pass.

    They follow from d_logit[i,j] = prob[i,j] · d_lse[i]. Any backward pass gives that, if the
    values are 0 and d_out[i]·out[i] is -d_lse[i]. But 16 bits would not hold a d_lse of 10⁻⁷, as a
    z-loss has. So d_lse is split into three factors:

        d_lse[i] = sign[i] · share[i] · largest

    `out` carries the sign. Lowering the log-sum-exp by log(share) multiplies the probabilities by
    the share, in float32. The gradients are multiplied by `largest` afterwards.
    """
    operands = inputs.operands
    largest = jnp.max(jnp.abs(d_lse))
    share = jnp.abs(d_lse) / jnp.where(largest > 0, largest, 1)

    contributes = (share > _NEGLIGIBLE_SHARE) & ~jnp.isneginf(lse.peak)
    lowered_lse = lse._replace(rest=lse.rest - jnp.log(share)).keep_where(
        contributes, EMPTY_QUERY_LSE
    )

    # Only the first number of each head is set, so its product with a `d_out` of ones is -sign.
    minus_sign = -per_query(jnp.sign(d_lse))
    is_first = jnp.arange(operands.value.shape[3]) == 0
    out = (minus_sign * is_first).astype(operands.query.dtype)
    zero_values = operands._replace(value=jnp.zeros_like(operands.value))
    saved = Saved(out, lowered_lse, d_out=jnp.ones_like(out))

    grads: Grads = _run_pass(route, layout, inputs._replace(operands=zero_values, saved=saved))
    grads = jax.tree.map(lambda grad: (grad * largest).astype(grad.dtype), grads)
    return grads._replace(value=zero_values.value)  # the log-sum-exp does not depend on the values


def _refuse_forward_mode(*_: Any) -> NoReturn:
    raise TypeError(
        "Expected reverse-mode differentiation, such as jax.grad or jax.vjp, got forward mode, "
        "such as jax.jvp or jax.jacfwd, which fused attention lacks. Use backend='stock' for it."
    )


# An identity on tangents that JAX can transpose, and that raises if it is ever evaluated.
_tangent = Primitive("attention_tangent")
_tangent.def_abstract_eval(lambda tangent: tangent)
_tangent.def_impl(_refuse_forward_mode)
mlir.register_lowering(_tangent, _refuse_forward_mode)
ad.deflinear2(_tangent, lambda cotangent, _: [cotangent])
batching.defvectorized(_tangent)


@jax.custom_jvp
def for_reverse_mode_only(array: Array) -> Array:
    """Returns the same array, and makes forward-mode differentiation of it raise a clear error.

    JAX takes a gradient by transposing a forward-mode derivative, so the two start alike. They
    differ in that only forward mode ever evaluates the tangents. So each tangent passes through an
    identity that can be transposed, and raises when it is evaluated.
    """
    return array


for_reverse_mode_only.defjvps(lambda tangent, *_: _tangent.bind(tangent))
