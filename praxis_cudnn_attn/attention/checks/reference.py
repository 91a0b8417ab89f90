"""Plain float32 attention, and the limits on how far a kernel's result may be from it.

The self-check, `testing` and the commands all judge kernels by this module. It imports nothing
from the package, and reads a mask's fields by itself, so that it shares no bug with what it checks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# The limits on `error`. Rounding to bfloat16 gives about 0.01, and a dropped mask about 1.
TOLERANCE = 0.03
IN_FLOAT32 = 0.005  # allows the rounding of TF32, but not that of bfloat16

# The reference's compiler options. Its speed does not matter, and autotuning its matrix products
# takes time and GPU memory.
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

_LOGITS_AT_A_TIME = 2**25

# A parity check runs twice, on logits with a usual and then a large standard deviation. A wrong
# scale or mask shows best on the first, and a wrong cap only on the second. The largest logits are
# about 4 times the standard deviation.
USUAL_LOGITS = 1.5
_LEAST_LARGE_LOGITS = 4.0
_LARGEST_CAP_TO_FOLLOW = 50.0  # Pax's. On larger logits, a correct 16-bit kernel rounds too much

# At this rate a kernel runs its code for dropout, and drops nothing. The self-check covers the
# dropping itself. 1 minus this rate rounds to 1, so Praxis's own dropout does nothing at all.
RATE_THAT_DROPS_NOTHING = 1e-20


def large_logits(logit_cap: float | None, share_of_the_cap: float) -> float:
    """Returns the standard deviation of the logits for a check's second run.

    It is as large as a trained model's, and large enough for this cap to bend the logits.
    """
    cap = min(logit_cap or 0, _LARGEST_CAP_TO_FOLLOW)
    return max(cap * share_of_the_cap, _LEAST_LARGE_LOGITS)


def root_mean_square(array: Array) -> Float[Array, ""]:
    """Returns the root mean square of the finite entries. An unused key may hold NaN."""
    array = array.astype(jnp.float32)
    return jnp.sqrt(jnp.mean(jnp.square(array), where=jnp.isfinite(array)))


class Attended(NamedTuple):
    """The reference's results, for the n query heads that it was asked for."""

    out: Float[Array, "B T n V"]
    lse: Float[Array, "B T n"]  # the log-sum-exp. It has no meaning for a query that sees nothing
    peak: Float[Array, "B T n"]  # the largest visible logit, or minus infinity if there is none


def attend(*arrays: Any, **options: Any) -> Float[Array, "B T n V"]:
    """Returns only the output of `attend_with_statistics`, and takes the same arguments."""
    return attend_with_statistics(*arrays, **options).out


def attend_with_statistics(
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
    """Computes attention in float32, with each query's log-sum-exp and largest logit.

    It holds only a few queries' logits and mask at a time, so long rows fit in memory.

    Args:
      query: The queries.
      key: The keys. Each key head serves N/K neighbouring query heads.
      value: The values.
      mask: A `Mask`.
      scale: Multiplies the product of a query and a key.
      bias: Is added to the scaled products.
      score_mod: Then changes each logit, as in `dot_product_attention`.
      logit_cap: Then limits the logits, with a tanh.
      dropout: Multiplies the probabilities.
      zero_fully_masked: Whether a query that sees nothing gets 0, and not the mean of the values.
      heads: The query heads to compute.
      denominator_gradient: Scales the gradient that flows through the softmax's denominator. It
        changes no result of the forward pass.
    """

    def select_heads(by_head: Array) -> Array:
        return by_head if by_head.shape[1] == 1 else by_head[:, heads]

    query_heads = jnp.arange(query.shape[2], dtype=jnp.int32)[heads]
    key_heads = query_heads // (query.shape[2] // key.shape[2])
    query = scale * query[:, :, heads].astype(jnp.float32)
    key = key[:, :, key_heads].astype(jnp.float32)
    value = value[:, :, key_heads].astype(jnp.float32)
    batch, kv_len, head_count, _ = key.shape

    @jax.checkpoint
    def attend_one_query(arrays: tuple[Array, Array, Array | None, Array | None]) -> list[Array]:
        q_index, query, bias, dropout = arrays
        logits = jnp.einsum("bnh,bsnh->bns", query, key, precision="highest")
        if bias is not None:
            logits += select_heads(bias)

        visible = select_heads(_visible_keys(mask, q_index, kv_len))
        indices = _function_indices(mask, q_index, logits.shape, query_heads)
        if mask.mask_mod is not None:
            visible &= jnp.vectorize(mask.mask_mod)(*indices)
        if score_mod is not None:
            logits = jnp.vectorize(score_mod)(logits, *indices).astype(jnp.float32)
        if logit_cap:
            logits = logit_cap * jnp.tanh(logits / logit_cap)
        visible &= logits != -jnp.inf

        peak = jnp.where(visible, jax.lax.stop_gradient(logits), -jnp.inf).max(axis=-1)
        probs, lse = _masked_softmax(logits, visible, denominator_gradient)
        if zero_fully_masked:
            probs = jnp.where(visible, probs, 0)
        if dropout is not None:
            probs *= select_heads(dropout)
        out = jnp.einsum("bns,bsnh->bnh", probs, value, precision="highest")
        return [out, lse[..., 0], peak]

    # `lax.map` runs over the first axis, so the axis of the queries moves there and back.
    bias, dropout = jax.tree.map(lambda array: jnp.moveaxis(array, 2, 0), (bias, dropout))
    by_query = jnp.arange(query.shape[1]), query.swapaxes(0, 1), bias, dropout
    queries_at_a_time = max(_LOGITS_AT_A_TIME // (batch * head_count * kv_len), 1)
    results = jax.lax.map(attend_one_query, by_query, batch_size=queries_at_a_time)
    return Attended(*(result.swapaxes(0, 1) for result in results))


@jax.jit
def error(got: Any, wanted: Any) -> Float[Array, ""]:
    """Returns the relative error of the worst array in a tree, or infinity if any is not finite.

    It takes the worse of two norms. The 2-norm shows a small error that is everywhere, and the
    maximum norm shows a large error in a few places.
    """

    def errors_in_both_norms(got: Array, wanted: Array) -> list[Array]:
        got = got.astype(jnp.float32).ravel()
        wanted = wanted.astype(jnp.float32).ravel()
        tiny = jnp.finfo(jnp.float32).tiny
        return [
            jnp.linalg.norm(got - wanted, order) / (jnp.linalg.norm(wanted, order) + tiny)
            for order in (2, jnp.inf)
        ]

    errors = jnp.stack(jax.tree.leaves(jax.tree.map(errors_in_both_norms, got, wanted)))
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()


def _masked_softmax(
    logits: Float[Array, "B n S"], visible: Bool[Array, "B n S"], denominator_gradient: float
) -> tuple[Float[Array, "B n S"], Float[Array, "B n 1"]]:
    """Returns the probabilities and the log-sum-exp. If no key is visible, all weigh the same."""
    hidden_logit = jnp.where(visible.any(axis=-1, keepdims=True), -jnp.inf, 0)
    logits = jnp.where(visible, logits, hidden_logit)
    probs = jax.nn.softmax(logits)
    lse = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    if denominator_gradient != 1:
        # This factor is 1, but its gradient cancels a part of the denominator's.
        probs *= jnp.exp((1 - denominator_gradient) * (lse - jax.lax.stop_gradient(lse)))
    return probs, lse


def _visible_keys(mask: Any, q_index: Array, kv_len: int) -> Bool[Array, "#B #N S"]:
    """Returns True for the keys that one query sees, by all of the mask but its `mask_mod`.

    A field that is set and is not read here raises, so that a new one cannot go unchecked.
    """
    unread = {name: part for name, part in vars(mask).items() if part is not None}
    unread.pop("mask_mod", None)
    keys = jnp.arange(kv_len)[None]
    position = q_index + jnp.reshape(unread.pop("q_offset", 0), (-1, 1))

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

    if "segment_ids" in unread:
        q_ids = unread.pop("segment_ids")
        kv_ids = unread.pop("kv_segment_ids", q_ids)
        seen &= _at_query(q_ids, q_index, axis=1)[:, None] == kv_ids
    if "q_padding" in unread:
        seen &= ~_at_query(unread.pop("q_padding"), q_index, axis=1)[:, None]

    seen_by_head = seen[:, None]
    if "dense" in unread:
        seen_by_head &= _at_query(unread.pop("dense"), q_index, axis=2)

    if unread:
        raise NotImplementedError(f"The reference does not read Mask.{min(unread)}.")
    return seen_by_head


def _function_indices(
    mask: Any, q_index: Array, shape: tuple[int, ...], heads: Array
) -> list[Array]:
    """Returns the `b, h, q_idx, kv_idx` of a user's function, for one query's `[B,n,S]` logits."""
    row, _, key = jnp.indices(shape, jnp.int32, sparse=True)
    offset = jnp.reshape(0 if mask.q_offset is None else mask.q_offset, (-1, 1, 1))
    return [row, heads[None, :, None], (q_index + offset).astype(jnp.int32), key]


def _at_query(array: Array, q_index: Array, axis: int) -> Array:
    """Returns one query's slice of an array. If `axis` has size 1, all queries share that slice."""
    return jnp.take(array, q_index, axis, mode="clip")
