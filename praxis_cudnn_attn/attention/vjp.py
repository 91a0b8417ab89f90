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
from praxis_cudnn_attn.attention.parallel.per_device import Work
from praxis_cudnn_attn.attention.parallel.plan import Division, Layout
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.attention.types import SILENT_LSE, Operands, Upstream
from praxis_cudnn_attn.compat import private as _jax


@functools.partial(jax.jit, static_argnums=(0, 1))
def attend(
    choice: Choice, division: Division | None, x: Operands, mask: Mask, dropout_key: Array | None
) -> tuple[Array, Array]:
    """The output, and `[B,N,T]` booleans for the queries that see nothing."""
    batch, _, heads, _ = x.query.shape
    if dropout_key is not None:
        x = x._replace(seeds=jax.random.bits(dropout_key, (batch, heads, 2), jnp.uint32))
    # Inside a caller's `shard_map`, this lets JAX sum the gradient of whatever the devices share.
    x, mask = _jax.vary((x, mask), _jax.varying_axes((x, mask)))
    if division is None:
        return _differentiable(choice, None, x, mask)
    x, mask = _grown(x, mask, division)
    exchanges = division.kernel != division.given
    if exchanges:
        x = x.map_rows(lambda rows: sharding.exchange(rows, division.given))
    if division.kernel.sequence:
        mask = masks.with_key_ids(mask)
    out, empty = _differentiable(choice, division.kernel, x, mask)
    if exchanges:
        out = sharding.exchange(out, division.given, back=True)
    return out[:batch, :, :heads], empty[:batch, :heads]


def _grown(x: Operands, mask: Mask, division: Division) -> tuple[Operands, Mask]:
    """Repeats key heads, and adds rows and heads of zeros, until the mesh divides them all."""
    batch, _, heads, _ = x.query.shape
    sizes = {
        "b": (batch, division.batch),
        "n": (heads, division.heads),
        "k": (None, division.kv_heads),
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

    repeats = min(division.kv_heads, heads) // x.key.shape[2]
    key, value = (grow(jnp.repeat(rows, repeats, axis=2), "bsk") for rows in (x.key, x.value))
    grown = Operands(grow(x.query, "btn"), key, value, grow(x.bias, "bn"), grow(x.seeds, "bn"))
    return grown, masks.map_arrays(mask, grow)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(
    choice: Choice, where: Layout | None, x: Operands, mask: Mask
) -> tuple[Array, Array]:
    return _forward(choice, where, x, mask)[0]


def _forward(
    choice: Choice, where: Layout | None, x: Operands, mask: Mask
) -> tuple[tuple[Array, Array], Any]:
    out, lse = sharding.run(choice, where, Work(x, mask))[:2]
    empty = jnp.isneginf(lse)
    if (extra_logit := choice.problem.extra_logit) is not None:
        out = (out * per_row(jax.nn.sigmoid(lse - extra_logit))).astype(out.dtype)
        lse = jnp.logaddexp(lse, extra_logit)
    # The backward pass needs both. With only the output named, remat would run the kernel again.
    out, lse = checkpoint_name((out, jnp.where(empty, SILENT_LSE, lse)), "context")
    return (out, lse == SILENT_LSE), (x, mask, out, lse)


def _backward(
    choice: Choice, where: Layout | None, saved: Any, cotangents: Any
) -> tuple[Operands, None]:
    x, mask, out, lse = saved
    grads = sharding.run(choice, where, Work(x, mask, Upstream(out, lse, cotangents[0])))
    return Operands(*grads), None


_differentiable.defvjp(_forward, _backward)
