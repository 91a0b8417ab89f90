"""Attention written out plainly, and how far from it a result may be.

The self-check, `testing` and the commands all judge kernels by this module. It imports nothing
from the package, and reads a mask's fields by itself, so that no fault there can be here too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# The most that `error` may be. Rounding to bfloat16 gives about 0.01, and a dropped mask about 1.
TOLERANCE = 0.03
IN_FLOAT32 = 0.005  # which allows TF32, and not bfloat16

# Compiler options. Its speed is of no interest, and tuning its products takes time and GPU memory.
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

_LOGITS_AT_A_TIME = 2**25

# A parity check runs on two standard deviations of the logits. A wrong scale or mask shows best on
# the usual one, and a wrong cap only on a large one. The largest logits are about 4 times these.
USUAL_LOGITS = 1.5
_LEAST_LARGE_LOGITS = 4.0
_LARGEST_CAP_TO_FOLLOW = 50.0  # Pax's. On larger logits, a sound 16-bit kernel rounds too much

# At this rate the code for dropout runs, and drops nothing. The self-check covers the dropping.
# 1 minus it is 1, so Praxis's own dropout does nothing at all.
RATE_THAT_DROPS_NOTHING = 1e-20


def large_logits(logit_cap: float | None, share_of_the_cap: float) -> float:
    """As large as a trained model's, and large enough for this cap to bend them."""
    bending = min(logit_cap or 0, _LARGEST_CAP_TO_FOLLOW) * share_of_the_cap
    return max(bending, _LEAST_LARGE_LOGITS)


def root_mean_square(array: Array) -> Float[Array, ""]:
    """Of the finite numbers alone, since an unused slot may hold NaN."""
    array = array.astype(jnp.float32)
    return jnp.sqrt(jnp.mean(jnp.square(array), where=jnp.isfinite(array)))


class Attended(NamedTuple):
    out: Float[Array, "B T n V"]
    lse: Float[Array, "B T n"]  # of no meaning for a query that sees nothing
    peak: Float[Array, "B T n"]  # the largest logit, or minus infinity


def attend(*arrays: Any, **options: Any) -> Float[Array, "B T n V"]:
    """The output of `with_statistics`."""
    return with_statistics(*arrays, **options).out


def with_statistics(
    query: Float[Array, "B T N H"],
    key: Float[Array, "B S K H"],
    value: Float[Array, "B S K V"],
    mask: Any,
    *,
    scale: float = 1.0,
    bias: Float[Array, "#B #N T S"] | None = None,
    score_mod: Callable[..., Array] | None = None,
    logit_cap: float | None = None,
    dropout: Float[Array, "#B #N T S"] | None = None,
    zero_fully_masked: bool = False,
    heads: slice = slice(None),
    denominator_gradient: float = 1.0,
) -> Attended:
    """In float32. It holds only a few queries' logits and mask at a time, so long rows fit.

    `mask` is a `Mask`. It and `score_mod` mean what they do in `dot_product_attention`. `dropout`
    multiplies the probabilities. Only the query heads in `heads` are computed.
    `denominator_gradient` scales the gradient that flows through the softmax's denominator.
    """

    def chosen(by_head: Array) -> Array:
        return by_head if by_head.shape[1] == 1 else by_head[:, heads]

    query_heads = jnp.arange(query.shape[2], dtype=jnp.int32)[heads]
    key_heads = query_heads // (query.shape[2] // key.shape[2])
    query = scale * query[:, :, heads].astype(jnp.float32)
    key, value = (array[:, :, key_heads].astype(jnp.float32) for array in (key, value))
    batch, kv_len, head_count, _ = key.shape

    @jax.checkpoint
    def one_position(arrays: tuple[Array, Array, Array | None, Array | None]) -> list[Array]:
        place, query, bias, dropout = arrays
        logits = jnp.einsum("bnh,bsnh->bns", query, key, precision="highest")
        if bias is not None:
            logits += chosen(bias)
        visible = chosen(_visible(mask, place, kv_len))
        where = _indices(mask, place, logits.shape, query_heads)
        if mask.mask_mod is not None:
            visible &= jnp.vectorize(mask.mask_mod)(*where)
        if score_mod is not None:
            logits = jnp.vectorize(score_mod)(logits, *where).astype(jnp.float32)
        if logit_cap:
            logits = logit_cap * jnp.tanh(logits / logit_cap)
        visible &= logits != -jnp.inf
        peak = jnp.where(visible, jax.lax.stop_gradient(logits), -jnp.inf).max(axis=-1)
        hidden = jnp.where(visible.any(axis=-1, keepdims=True), -jnp.inf, 0)
        logits = jnp.where(visible, logits, hidden)
        probs, total = jax.nn.softmax(logits), jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        if denominator_gradient != 1:
            probs *= jnp.exp((1 - denominator_gradient) * (total - jax.lax.stop_gradient(total)))
        if zero_fully_masked:
            probs = jnp.where(visible, probs, 0)
        if dropout is not None:
            probs *= chosen(dropout)
        return [jnp.einsum("bns,bsnh->bnh", probs, value, precision="highest"), total[..., 0], peak]

    squares = jax.tree.map(lambda square: jnp.moveaxis(square, 2, 0), (bias, dropout))
    by_position = jnp.arange(query.shape[1]), query.swapaxes(0, 1), *squares
    at_a_time = max(_LOGITS_AT_A_TIME // (batch * head_count * kv_len), 1)
    found = jax.lax.map(one_position, by_position, batch_size=at_a_time)
    return Attended(*(one.swapaxes(0, 1) for one in found))


@jax.jit
def error(got: Any, wanted: Any) -> Float[Array, ""]:
    """The relative error of the worst array in a tree. It is infinite if any is not finite.

    The 2-norm sees a small error everywhere, and the maximum a large one in a few places.
    """

    def of_array(got: Array, wanted: Array) -> list[Array]:
        got, wanted = (array.astype(jnp.float32).ravel() for array in (got, wanted))
        tiny = jnp.finfo(jnp.float32).tiny
        return [
            jnp.linalg.norm(got - wanted, order) / (jnp.linalg.norm(wanted, order) + tiny)
            for order in (2, jnp.inf)
        ]

    errors = jnp.stack(jax.tree.leaves(jax.tree.map(of_array, got, wanted)))
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()


def _visible(mask: Any, place: Array, kv_len: int) -> Bool[Array, "#B #N S"]:
    """The keys that the query at this place sees."""
    unread = {name: part for name, part in vars(mask).items() if part is not None}
    unread.pop("mask_mod", None)
    keys = jnp.arange(kv_len)[None]
    position = place + jnp.reshape(unread.pop("q_offset", 0), (-1, 1))
    seen = ~unread.pop("kv_padding", jnp.zeros((1, kv_len), bool))
    seen &= keys < jnp.reshape(unread.pop("kv_lengths", kv_len), (-1, 1))
    prefix = unread.pop("prefix", False)
    if unread.pop("causal"):
        seen &= (keys <= position) | prefix
    left, right = unread.pop("window", (None, None))
    if left is not None:
        seen &= position - keys <= left
    if right is not None:
        seen &= keys - position <= right
    if (ids := unread.pop("segment_ids", None)) is not None:
        seen &= _at(ids, place, axis=1)[:, None] == unread.pop("kv_segment_ids", ids)
    if (padding := unread.pop("q_padding", None)) is not None:
        seen &= ~_at(padding, place, axis=1)[:, None]
    by_head = seen[:, None]
    if (dense := unread.pop("dense", None)) is not None:
        by_head &= _at(dense, place, axis=2)
    if unread:
        raise NotImplementedError(f"The reference does not read Mask.{min(unread)}.")
    return by_head


def _indices(mask: Any, place: Array, shape: tuple[int, ...], heads: Array) -> list[Array]:
    """The arguments of a user's function, for the `[B,n,S]` logits of the query at this place."""
    row, _, key = jnp.indices(shape, jnp.int32, sparse=True)
    offset = jnp.reshape(0 if mask.q_offset is None else mask.q_offset, (-1, 1, 1))
    return [row, heads[None, :, None], (place + offset).astype(jnp.int32), key]


def _at(array: Array, place: Array, axis: int) -> Array:
    """An axis of size 1 is shared by all queries."""
    return jnp.take(array, place, axis, mode="clip")
