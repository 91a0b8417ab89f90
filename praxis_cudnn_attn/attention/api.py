"""Attention as a plain JAX function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.common import meshes
from praxis_cudnn_attn.attention.common.strictness import usual_promotion
from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.attention.inputs import (
    Inputs,
    cache_from_arguments,
    checked,
    with_constant_scale,
)
from praxis_cudnn_attn.attention.kv_cache import Cache, Tokens
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.options import Options, shown_in_signature
from praxis_cudnn_attn.attention.plan import AttentionPlan
from praxis_cudnn_attn.attention.selection import Caller
from praxis_cudnn_attn.attention.types import Formula, LogSumExp


@shown_in_signature
@usual_promotion()
def dot_product_attention(
    query: Float[Array, "B T N H"],
    key: Float[Array, "B S K H"],
    value: Float[Array, "B S K V"] | None,
    bias: Float[Array, "#B #N #T #S"] | DistanceBias | None = None,
    mask: Mask | Bool[Array, "#B #N #T #S"] | None = None,
    *,
    scale: ArrayLike | None = None,
    score_mod: Callable[..., Array] | None = None,
    logit_cap: float | None = None,
    extra_logit: Float[ArrayLike, " #N"] | None = None,
    zero_fully_masked: bool = False,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    broadcast_dropout: bool = False,
    return_residual: bool = False,
    return_max_logit: bool = False,
    page_table: Int[ArrayLike, "B pages_a_row"] | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    query_starts: Int[ArrayLike, " B+1"] | None = None,
    value_size: int | None = None,
    sharding: NamedSharding | None = None,
    is_causal: bool = False,
    query_seq_lengths: Int[ArrayLike, " B"] | None = None,
    key_value_seq_lengths: Int[ArrayLike, " B"] | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    **options: Any,
) -> Any:
    """Attention, on a fused kernel wherever one is exact. It can replace `jax.nn`'s.

    For each row and head, with j running over the keys that the mask lets query i see:

        logit[i,j] = cap(score_mod(scale · query[i]·key[j] + bias[i,j]))
        lse[i]     = log(exp(extra_logit) + Σⱼ exp(logit[i,j]))
        out[i]     = Σⱼ dropout(exp(logit[i,j] - lse[i])) · value[j]

    Args:
      query: B rows of T queries, each with N heads of size H. B may be left out of all three.
      key: S keys a row. K divides N, and each run of N/K query heads shares one key head.
      value: One for each key, with a head size of its own. None with `value_size`.
      bias: It gets a gradient. Leading axes may be left out. A `DistanceBias` needs no T×S array.
      mask: Which keys each query sees. By default, all. An array is True for those that it sees.
      scale: One number, by default 1/√H. If it is traced, it is applied to the queries, and gets a
        gradient. A float16 call then runs in float32, unless its options ask for 16 bits.
      score_mod: `score_mod(score, b, h, q_idx, kv_idx)` is the new logit. Write it for single
        numbers, in `jax.numpy`. It may index arrays that it closes over, which get gradients.
        `q_idx` includes the mask's `q_offset`.
      logit_cap: Makes `cap(x) = logit_cap · tanh(x / logit_cap)`. By default, and from 10³⁰ on,
        `cap(x) = x`.
      extra_logit: A number, or a sink for each head, which gets a gradient. Minus infinity means
        none, which is the default.
      zero_fully_masked: Whether a query that sees nothing gives 0. By default it gives the mean
        of all values, as in Praxis and `jax.nn`, or 0 if there are no keys.
      dropout_rate: The share of probabilities to drop.
      dropout_key: The random key for dropout.
      broadcast_dropout: Whether all rows and heads drop the same probabilities.
      return_residual: Whether to return `lse` too. It is float32 and `[B,T,N]`, and minus infinity
        if its sum is empty. It has a gradient, which costs a second backward pass.
      return_max_logit: Whether to return each row's and head's largest visible logit too, as
        QK-clip needs. It is float32 and `[B,N]`, and has no gradient. Where there is none, it is
        minus infinity.
      page_table: For a paged cache, each row's pages in order. `key` and `value` are then
        `[pages, page_size, K, H]`, and masks and lengths count positions in a row. An entry for
        positions that nothing sees may hold any number. This and the next four are for serving,
        and a call with any of them has no gradient.
      key_scale: The keys are `key * key_scale`, and may then be int8, float8_e4m3fn or
        float8_e5m2. It is a number, or broadcasts against `key` with a last axis of 1.
      value_scale: The same, for the values.
      query_starts: For a mixed batch. `query` and the output are then `[tokens,N,H]`, and row b
        has the tokens from `query_starts[b]` up to the next start. Later tokens give 0. Masks,
        biases and functions count a query from the start of its row, as if T were `tokens`.
      value_size: For a latent cache: the values are the first `value_size` numbers of each key.
      sharding: How `query` lies on a mesh. Needed only to divide a sequence round a ring.
      is_causal: This and the next three are as in `jax.nn`, and apply together with `mask`.
      query_seq_lengths: Later queries see nothing, and give 0.
      key_value_seq_lengths: Nothing sees later keys.
      local_window_size: `(left, right)`, or one number for both.
      implementation: "cudnn" means `backend="cudnn"`. "xla" leaves the choice to `backend`.
      **options: `backend`, `attention_dtype` and `max_segments`, as on the layers.

    Returns:
      The `[B,T,N,V]` output. If `lse` or the largest logit is asked for, a tuple in that order.
    """
    if dropout_rate and dropout_key is None:
        raise ValueError(f"dropout_rate is {dropout_rate}, but there is no dropout_key. Pass one.")
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(
            f"Expected implementation to be None, 'xla' or 'cudnn', got {implementation!r}."
        )
    if implementation == "cudnn":
        options = {"backend": "cudnn"} | options
    if sharding is not None and not isinstance(sharding, NamedSharding):
        raise TypeError(
            f"Expected sharding to be a NamedSharding, got {sharding!r}. Pass "
            "`NamedSharding(mesh, spec)`, or leave it out to follow the queries' own."
        )
    settings = Options.from_keywords(options)
    rows: Any = [None if one is None else jnp.asarray(one) for one in (query, key, value)]
    serving: dict[str, Any] = {
        "page_table": page_table,
        "key_scale": key_scale,
        "value_scale": value_scale,
        "query_starts": query_starts,
        "value_size": value_size,
    }
    cache = cache_from_arguments(rows[0], rows[1], value, serving)
    served_by = [name for name, one in serving.items() if one is not None]
    if dropout_rate and (query_starts is not None or value_size):
        raise ValueError(f"Expected no dropout with {served_by[-1]}, which is only for serving.")
    given = Inputs(*rows)._replace(bias=bias, extra_logit=extra_logit, cache=cache)
    inputs, has_batch, out_dtype = _inputs(given, settings)
    inputs, scale = with_constant_scale(inputs, scale, settings)
    batch, _, q_len, _ = inputs.shape

    structure = _structure(mask, is_causal, local_window_size)
    if key_value_seq_lengths is not None:
        structure = masks.shortened(structure, _lengths(key_value_seq_lengths, batch))
    unused_queries = None
    if query_seq_lengths is not None:
        if query_starts is not None:
            raise ValueError("Expected query_seq_lengths or query_starts, got both. Pass one.")
        unused_queries = jnp.arange(q_len)[None] >= _lengths(query_seq_lengths, batch)[:, None]
        structure = masks.hide_queries(structure, unused_queries)

    flags = {
        "shares_dropout": broadcast_dropout,
        "returns_lse": return_residual,
        "returns_max_logit": return_max_logit,
    }
    if sharding is not None and not has_batch:
        sharding = sharding.update(spec=jax.P(None, *sharding.spec))
    plan = AttentionPlan.create(
        inputs,
        structure,
        Formula.of(scale, logit_cap, dropout_rate, **flags),
        settings,
        sharding,
        Caller(),
        score_mod,
    )

    def run(plan: AttentionPlan, dropout_key: Array | None, unused: Array | None) -> list[Array]:
        out, lse = plan.result(dropout_key, zero_fully_masked, unused_queries=unused)
        results = [out.astype(out_dtype)]
        if return_residual:
            results.append(_residual(lse, plan.inputs.extra_logit))
        if return_max_logit:
            peaks = jax.lax.stop_gradient(lse.peak).swapaxes(1, 2).astype(jnp.float32)
            results.append(_largest_of_each_row(peaks, plan.inputs.cache))
        return _without_gradient(served_by[0], results) if served_by else results

    axes = ["btnv"] + ["btn"] * bool(return_residual) + ["bn"] * bool(return_max_logit)
    run_anywhere = meshes.with_automatic_axes(run, inputs.explicit_sharding, axes)
    results = run_anywhere(plan, dropout_key, unused_queries)
    largest = [results.pop()] if return_max_logit else []
    results = [one if has_batch else one[0] for one in results]
    results += [one if has_batch or query_starts is not None else one[0] for one in largest]
    return tuple(results) if len(results) > 1 else results[0]


def _inputs(given: Inputs, options: Options) -> tuple[Inputs, bool, Any]:
    """Checked and with four axes, whether the queries came with four, and the output's dtype."""
    cache, rows = given.cache, (given.query, given.key, given.value)
    are_one_row = cache.page_table is None and {x.ndim for x in jax.tree.leaves(rows)} == {3}
    is_mixed = cache.query_starts is not None
    if are_one_row and not is_mixed:
        rows = jax.tree.map(lambda one: one[None], rows)
    elif is_mixed:
        rows = rows[0][None], *rows[1:]
    scales = None, cache.key_scale, cache.value_scale
    query, key, value = (
        _without_float8(one, options) if scale is None and one is not None else one
        for one, scale in zip(rows, scales, strict=True)
    )
    inputs = checked(given._replace(query=query, key=key, value=value))
    # The output is an average of the values, so FP8 holds it only if it holds them with no scale.
    dtypes = {one.dtype for one in jax.tree.leaves(rows)}
    has_a_scale = cache.key_scale is not None or cache.value_scale is not None
    dtype = dtypes.pop() if len(dtypes) == 1 and not has_a_scale else inputs.dtype
    return inputs, not (are_one_row or is_mixed), dtype


def _largest_of_each_row(peaks: Float[Array, "rows T N"], cache: Cache) -> Float[Array, "B N"]:
    if (starts := cache.query_starts) is None:
        return peaks.max(axis=1, initial=-jnp.inf)
    row = Tokens.of(starts, peaks.shape[1]).row
    largest = jnp.full_like(peaks, -jnp.inf, shape=(len(starts) - 1, peaks.shape[2]))
    return largest.at[row].max(peaks[0])


def _residual(lse: LogSumExp, extra_logit: Any) -> Float[Array, "B T N"]:
    whole = (jax.lax.stop_gradient(lse.peak) + lse.rest).swapaxes(1, 2)
    if extra_logit is not None:
        is_empty = jnp.isneginf(whole)
        joined = jnp.logaddexp(jnp.where(is_empty, 0, whole), extra_logit)
        whole = jnp.where(is_empty, extra_logit, joined)
    return whole.astype(jnp.float32)


def _without_float8(array: Array, options: Options) -> Array:
    """Without a scale it is no cache, and is cast to `attention_dtype`."""
    is_float8 = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize == 1
    needs_cast = is_float8 and options.attention_dtype is not None
    return array.astype(options.attention_dtype) if needs_cast else array


def _structure(mask: Any, is_causal: bool, window: Any) -> Mask:
    if isinstance(is_causal, jax.core.Tracer):
        raise TypeError(
            "Expected is_causal to be known when tracing, got a traced value. Pass True or False, "
            "as a static argument of `jax.jit`."
        )
    if callable(mask):
        raise TypeError(
            "Expected mask to be a Mask or an array, got a function. Pass Mask(mask_mod=f)."
        )
    if mask is not None and not isinstance(mask, Mask):
        allowed = jnp.asarray(mask)
        if allowed.dtype != bool or allowed.ndim > 4:
            raise TypeError(
                "Expected mask to be a Mask, or booleans that broadcast to [B,N,T,S] and are True "
                f"where a query sees a key, got {allowed.dtype} {allowed.shape}."
            )
        mask = Mask(dense=allowed.reshape((1,) * (4 - allowed.ndim) + allowed.shape))
    structure = masks.with_arrays(mask or Mask())
    if is_causal:
        structure = dataclasses.replace(structure, causal=True, prefix=None)
    return masks.within(structure, masks.local_window(window))


def _lengths(given: Any, batch: int) -> Int[Array, " B"]:
    lengths = jnp.asarray(given)
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(
            f"Expected an integer length for each of {batch} rows, got "
            f"{lengths.dtype} {lengths.shape}."
        )
    return lengths


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_gradient(argument: str, results: list[Array]) -> list[Array]:
    return results


@_without_gradient.defjvp
def _refuse_a_gradient(argument: str, *_: Any) -> NoReturn:
    raise NotImplementedError(
        f"Attention with a {argument} has no gradient. To train, pass queries of shape [B,T,N,H], "
        "and keys and values of shape [B,S,K,H] in 16 bits or more."
    )
