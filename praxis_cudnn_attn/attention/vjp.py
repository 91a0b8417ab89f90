"""Joins a backend's two passes into one differentiable call, on a mesh or off it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from praxis_cudnn_attn.attention.kernels import pad_to, per_row
from praxis_cudnn_attn.attention.masks import mask as masks
from praxis_cudnn_attn.attention.masks.mask import Mask
from praxis_cudnn_attn.attention.parallel import partitioning as sharding
from praxis_cudnn_attn.attention.parallel.per_device import PassInputs
from praxis_cudnn_attn.attention.parallel.plan import Layout, ShardingPlan
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.attention.types import EMPTY_ROW_LSE, Operands, Saved
from praxis_cudnn_attn.compat import private as _jax


@functools.partial(jax.jit, static_argnums=(0, 1))
def attend(
    choice: Choice,
    sharding_plan: ShardingPlan | None,
    operands: Operands,
    mask: Mask,
    dropout_key: Array | None,
) -> tuple[Array, Array]:
    """The output, and `[B,N,T]` booleans for the queries that see nothing."""
    batch, _, heads, _ = operands.query.shape
    if dropout_key is not None:
        operands = operands._replace(
            seeds=jax.random.bits(dropout_key, (batch, heads, 2), jnp.uint32)
        )
    # Inside a caller's `shard_map`, this lets JAX sum the gradient of whatever the devices share.
    operands, mask = _jax.vary((operands, mask), _jax.varying_axes((operands, mask)))
    if sharding_plan is None:
        return _differentiable(choice, None, operands, mask)
    operands, mask = _grown(operands, mask, sharding_plan)
    exchanges = sharding_plan.kernel != sharding_plan.given
    if exchanges:
        operands = operands.map_rows(lambda rows: sharding.exchange(rows, sharding_plan.given))
    if sharding_plan.kernel.sequence:
        mask = masks.with_key_ids(mask)
    out, empty = _differentiable(choice, sharding_plan.kernel, operands, mask)
    if exchanges:
        out = sharding.exchange(out, sharding_plan.given, back=True)
    return out[:batch, :, :heads], empty[:batch, :heads]


def _grown(operands: Operands, mask: Mask, sharding_plan: ShardingPlan) -> tuple[Operands, Mask]:
    """Repeats key heads, and adds rows and heads of zeros, until the mesh divides them all."""
    batch, _, heads, _ = operands.query.shape
    sizes = {
        "b": (batch, sharding_plan.batch),
        "n": (heads, sharding_plan.heads),
        "k": (None, sharding_plan.kv_heads),
    }

    def grow(array: Any, letters: str) -> Any:
        if array is None:
            return None
        wanted = {
            axis: sizes[letter][1]
            for axis, letter in enumerate(letters)
            if letter in sizes and sizes[letter][0] in (None, array.shape[axis])
        }
        return pad_to(array, wanted)

    repeats = min(sharding_plan.kv_heads, heads) // operands.key.shape[2]
    key, value = (
        grow(jnp.repeat(rows, repeats, axis=2), "bsk") for rows in (operands.key, operands.value)
    )
    grown = Operands(
        grow(operands.query, "btn"),
        key,
        value,
        grow(operands.bias, "bn"),
        grow(operands.seeds, "bn"),
    )
    return grown, masks.map_arrays(mask, grow)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(
    choice: Choice, where: Layout | None, operands: Operands, mask: Mask
) -> tuple[Array, Array]:
    return _forward(choice, where, operands, mask)[0]


def _forward(
    choice: Choice, where: Layout | None, operands: Operands, mask: Mask
) -> tuple[tuple[Array, Array], Any]:
    out, lse = sharding.run(choice, where, PassInputs(operands, mask))[:2]
    empty = jnp.isneginf(lse)
    if (extra_logit := choice.problem.extra_logit) is not None:
        out = (out * per_row(jax.nn.sigmoid(lse - extra_logit))).astype(out.dtype)
        lse = jnp.logaddexp(lse, extra_logit)
    # The backward pass needs both. With only the output named, remat would run the kernel again.
    out, lse = checkpoint_name((out, jnp.where(empty, EMPTY_ROW_LSE, lse)), "context")
    return (out, lse == EMPTY_ROW_LSE), (operands, mask, out, lse)


def _backward(
    choice: Choice, where: Layout | None, saved: Any, cotangents: Any
) -> tuple[Operands, None]:
    operands, mask, out, lse = saved
    grads = sharding.run(choice, where, PassInputs(operands, mask, Saved(out, lse, cotangents[0])))
    return Operands(*grads), None


_differentiable.defvjp(_forward, _backward)
