"""`dot_product_attention`, which is attention as a plain JAX function.

This file checks the user's arguments, and rewrites them as the `Inputs`, `Mask` and `Formula` from
which `plan.py` makes a plan. It then gives the plan's result the form that the user asked for.
"""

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
    check_and_normalise,
    with_constant_scale,
    with_four_axes,
)
from praxis_cudnn_attn.attention.kv_cache import Cache, Tokens
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.options import Options, shown_in_signature
from praxis_cudnn_attn.attention.plan import AttentionPlan
from praxis_cudnn_attn.attention.selection import Caller
from praxis_cudnn_attn.attention.types import Formula, LogSumExp

# The axes of each result, as letters.
_OUT_AXES = "btnv"
_RESIDUAL_AXES = "btn"
_MAX_LOGIT_AXES = "bn"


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
    """Computes attention, on a fused kernel wherever one gives the exact result.

    It can replace `jax.nn.dot_product_attention`. For each row and head, with j running over the
    keys that the mask lets query i see:

        logit[i,j] = cap(score_mod(scale · query[i]·key[j] + bias[i,j]))
        lse[i]     = log(exp(extra_logit) + Σⱼ exp(logit[i,j]))
        out[i]     = Σⱼ dropout(exp(logit[i,j] - lse[i])) · value[j]

    Args:
      query: `[B,T,N,H]`, for B rows of T queries, each with N heads of size H. The axis B may be
        left out of `query`, `key` and `value` together, and the results then lack it too.
      key: `[B,S,K,H]`, for S keys a row. K must divide N, and each run of N/K query heads shares
        one key head.
      value: `[B,S,K,V]`, where the head size V may differ from H. Pass None with `value_size`.
      bias: An array that broadcasts to `[B,N,T,S]`, or a `DistanceBias`, which needs no T×S array.
        It is added to the logits, and gets a gradient.
      mask: Which keys each query sees. It is a `Mask`, or booleans that broadcast to `[B,N,T,S]`
        and are True where a query sees a key. By default, every query sees every key.
      scale: One number, by default 1/√H. A traced scale is applied to the queries, and gets a
        gradient. A float16 call then runs in float32, unless its options ask for 16 bits.
      score_mod: `score_mod(score, b, h, q_idx, kv_idx)` returns the new logit. Write it for single
        numbers, in `jax.numpy`. It may index arrays that it closes over, which get gradients.
        `q_idx` includes the mask's `q_offset`.
      logit_cap: Makes `cap(x) = logit_cap · tanh(x / logit_cap)`. With None, 0, or 10³⁰ and more,
        there is no cap.
      extra_logit: A logit that joins the softmax and has no value, also called an attention sink.
        It is one number, or one for each head, and gets a gradient. Minus infinity means none.
      zero_fully_masked: Whether a query that sees nothing gives 0. By default it gives the mean
        of all values, as in Praxis and `jax.nn`, or 0 if there is an extra logit or no key at all.
      dropout_rate: The share of probabilities to drop.
      dropout_key: The random key for dropout. It is required unless `dropout_rate` is 0.
      broadcast_dropout: Whether all rows and heads drop the same probabilities.
      return_residual: Whether to return `lse` too. It is float32 and `[B,T,N]`, and minus infinity
        if its sum is empty. It has a gradient, which costs a second backward pass.
      return_max_logit: Whether to return the largest visible logit of each row and head too, as
        QK-clip needs. It is float32 and `[B,N]`, and minus infinity if no logit is visible. It has
        no gradient.
      page_table: For a paged cache, the pages of each row in order. `key` and `value` are then
        `[pages, page_size, K, H]`, while masks and lengths still count positions in a row. The
        entry for a page that no query sees may hold any number. This argument and the next four
        are for serving, and a call with any of them has no gradient.
      key_scale: For a quantised cache. The keys are `key * key_scale`, and `key` may then be int8,
        float8_e4m3fn or float8_e5m2. It is a number, or an array that broadcasts against `key`
        and has a last axis of size 1.
      value_scale: The same as `key_scale`, for the values.
      query_starts: For a mixed batch, whose rows have different numbers of queries. `query` and
        the output are then `[tokens,N,H]`, and row b has the tokens from `query_starts[b]` up to
        `query_starts[b + 1]`. Tokens after the last row give 0. Masks, biases and functions count
        a query from the start of its row, as if T were `tokens`.
      value_size: For a latent cache, whose values are the first `value_size` numbers of each key.
      sharding: How `query` is sharded over a mesh. By default the call follows the arrays. Pass it
        to keep a sequence sharded along an automatic mesh axis: see docs/cluster.md.
      is_causal: Whether to hide the keys that come after each query. This argument and the next
        three are as in `jax.nn`, and apply together with `mask`.
      query_seq_lengths: How many queries each row has. Later ones see nothing, and give 0.
      key_value_seq_lengths: How many keys each row has. No query sees later ones.
      local_window_size: `(left, right)`, which is how many keys a query sees before and after its
        own position, or one number for both sides.
      implementation: Accepted as in `jax.nn`. "cudnn" makes "cudnn" the default of `backend`, and
        "xla" has no effect.
      **options: `backend`, `attention_dtype` and `max_segments`, as on the layers.

    Returns:
      The `[B,T,N,V]` output. If `lse` or the largest logit is asked for, the result is a tuple of
      the output and those, in that order.
    """
    # Check the arguments.
    _check_keywords(dropout_rate, dropout_key, implementation, sharding)
    if implementation == "cudnn":
        options = {"backend": "cudnn"} | options
    settings = Options.from_keywords(options)
    serving = {
        "page_table": page_table,
        "key_scale": key_scale,
        "value_scale": value_scale,
        "query_starts": query_starts,
        "value_size": value_size,
    }
    served_by = [name for name, argument in serving.items() if argument is not None]
    unchecked = _collect_inputs(query, key, value, bias, extra_logit, serving)
    if dropout_rate and (query_starts is not None or value_size):
        raise ValueError(f"Expected no dropout with {served_by[-1]}, which is only for serving.")

    # Rewrite them in the form that a plan takes.
    inputs, has_batch, out_dtype = _normalise_inputs(unchecked, settings)
    inputs, scale = with_constant_scale(inputs, scale, settings)
    mask = _build_mask(mask, is_causal, local_window_size)
    mask, unused_queries = _apply_lengths(mask, inputs, query_seq_lengths, key_value_seq_lengths)
    if sharding is not None and not has_batch:
        sharding = sharding.update(spec=jax.P(None, *sharding.spec))
    formula = Formula.from_arguments(
        scale,
        logit_cap,
        dropout_rate,
        shares_dropout=broadcast_dropout,
        returns_lse=return_residual,
        returns_max_logit=return_max_logit,
    )

    # Choose the backend.
    plan = AttentionPlan.create(inputs, mask, formula, settings, sharding, Caller(), score_mod)

    # Run it. Any explicit mesh axes are automatic meanwhile, so the rest knows only one kind.
    def run(plan: AttentionPlan, dropout_key: Array | None, unused: Array | None) -> list[Array]:
        out, lse = plan.result(dropout_key, zero_fully_masked, unused_queries=unused)
        results = [out.astype(out_dtype)]
        if return_residual:
            results.append(_residual(lse, plan.inputs.extra_logit))
        if return_max_logit:
            results.append(_max_logit(lse, plan.inputs.cache))
        return _without_gradient(served_by[0], results) if served_by else results

    result_axes = _result_axes(return_residual, return_max_logit)
    run_on_any_mesh = meshes.with_automatic_axes(run, inputs.explicit_sharding, result_axes)
    results = run_on_any_mesh(plan, dropout_key, unused_queries)

    if not has_batch:
        results = _remove_batch_axis(results, result_axes, is_mixed=query_starts is not None)
    return tuple(results) if len(results) > 1 else results[0]


def _check_keywords(
    dropout_rate: float, dropout_key: Array | None, implementation: Any, sharding: Any
) -> None:
    """Raises if dropout has no key, or if `implementation` or `sharding` is of the wrong kind."""
    if dropout_rate and dropout_key is None:
        raise ValueError(f"dropout_rate is {dropout_rate}, but there is no dropout_key. Pass one.")
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(
            f"Expected implementation to be None, 'xla' or 'cudnn', got {implementation!r}."
        )
    if sharding is not None and not isinstance(sharding, NamedSharding):
        raise TypeError(
            f"Expected sharding to be a NamedSharding, got {sharding!r}. Pass "
            "`NamedSharding(mesh, spec)`, or leave it out to follow the queries' own."
        )


def _collect_inputs(
    query: Any, key: Any, value: Any, bias: Any, extra_logit: Any, serving: dict[str, Any]
) -> Inputs:
    """Gathers the user's arrays as `Inputs`, in the shapes that the user gave them."""
    query, key, value = (
        None if array is None else jnp.asarray(array) for array in (query, key, value)
    )
    cache = cache_from_arguments(query, key, value, serving)
    return Inputs(query, key, value, bias, extra_logit, cache)


def _normalise_inputs(unchecked: Inputs, options: Options) -> tuple[Inputs, bool, Any]:
    """Gives the queries, keys and values four axes each, and checks all the inputs.

    Returns:
      The checked inputs, whether the queries came with a batch axis, and the output's dtype.
    """
    cache = unchecked.cache
    query, key, value = unchecked.query, unchecked.key, unchecked.value
    originals = jax.tree.leaves((query, key, value))  # a latent cache has no values

    is_mixed = cache.query_starts is not None
    is_single_row = cache.page_table is None and {array.ndim for array in originals} == {3}
    if is_mixed:
        query = query[None]
    elif is_single_row:
        query, key, value = jax.tree.map(lambda array: array[None], (query, key, value))
    has_batch = not (is_mixed or is_single_row)

    # With a scale, 8-bit keys or values are a quantised cache, which keeps its dtype.
    query = _cast_float8(query, options)
    if cache.key_scale is None:
        key = _cast_float8(key, options)
    if cache.value_scale is None:
        value = _cast_float8(value, options)
    inputs = check_and_normalise(unchecked._replace(query=query, key=key, value=value))

    # The output is an average of the values, so it fits in FP8 only if they do with no scale.
    dtypes = {array.dtype for array in originals}
    has_a_scale = cache.key_scale is not None or cache.value_scale is not None
    out_dtype = dtypes.pop() if len(dtypes) == 1 and not has_a_scale else inputs.dtype
    return inputs, has_batch, out_dtype


def _cast_float8(array: Any, options: Options) -> Any:
    """Casts an FP8 array to `attention_dtype`, if that is set. Anything else is left as it is."""
    if array is None or options.attention_dtype is None:
        return array
    is_float8 = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize == 1
    return array.astype(options.attention_dtype) if is_float8 else array


def _build_mask(mask: Any, is_causal: bool, local_window_size: Any) -> Mask:
    """Returns one `Mask` that hides whatever any of these three arguments hides."""
    if isinstance(is_causal, jax.core.Tracer):
        raise TypeError(
            "Expected is_causal to be known when tracing, got a traced value. Pass True or False, "
            "as a static argument of `jax.jit`."
        )
    combined = masks.with_arrays(_as_mask(mask))
    if is_causal:
        combined = dataclasses.replace(combined, causal=True, prefix=None)
    return masks.limit_to_window(combined, masks.local_window(local_window_size))


def _as_mask(mask: Any) -> Mask:
    """Turns the argument `mask`, which may also be None or a boolean array, into a `Mask`."""
    if callable(mask):
        raise TypeError(
            "Expected mask to be a Mask or an array, got a function. Pass Mask(mask_mod=f)."
        )
    if mask is None:
        return Mask()
    if isinstance(mask, Mask):
        return mask
    allowed = jnp.asarray(mask)
    if allowed.dtype != bool or allowed.ndim > 4:
        raise TypeError(
            "Expected mask to be a Mask, or booleans that broadcast to [B,N,T,S] and are True "
            f"where a query sees a key, got {allowed.dtype} {allowed.shape}."
        )
    return Mask(dense=allowed.reshape(with_four_axes(allowed.shape)))


def _apply_lengths(
    mask: Mask, inputs: Inputs, q_lengths: Any, kv_lengths: Any
) -> tuple[Mask, Array | None]:
    """Hides the queries and keys that lie beyond their row's length.

    Returns:
      The new mask, and a `[B,T]` array that is True for the hidden queries, which must give 0.
      That is None if there are no `q_lengths`.
    """
    batch, _, q_len, _ = inputs.shape
    if kv_lengths is not None:
        mask = masks.limit_to_lengths(mask, _checked_lengths(kv_lengths, batch))
    if q_lengths is None:
        return mask, None
    if inputs.cache.query_starts is not None:
        raise ValueError("Expected query_seq_lengths or query_starts, got both. Pass one.")
    unused_queries = jnp.arange(q_len)[None] >= _checked_lengths(q_lengths, batch)[:, None]
    return masks.hide_queries(mask, unused_queries), unused_queries


def _checked_lengths(argument: Any, batch: int) -> Int[Array, " B"]:
    lengths = jnp.asarray(argument)
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(
            f"Expected an integer length for each of {batch} rows, got "
            f"{lengths.dtype} {lengths.shape}."
        )
    return lengths


def _residual(lse: LogSumExp, extra_logit: Any) -> Float[Array, "B T N"]:
    """Returns the log-sum-exp as the user gets it: in one array, and with the extra logit."""
    total = (jax.lax.stop_gradient(lse.peak) + lse.rest).swapaxes(1, 2)
    if extra_logit is not None:
        is_empty = jnp.isneginf(total)
        with_extra = jnp.logaddexp(jnp.where(is_empty, 0, total), extra_logit)
        total = jnp.where(is_empty, extra_logit, with_extra)
    return total.astype(jnp.float32)


def _max_logit(lse: LogSumExp, cache: Cache) -> Float[Array, "B N"]:
    """Returns the largest logit of each row and head, from the largest of each query."""
    peaks = jax.lax.stop_gradient(lse.peak).swapaxes(1, 2).astype(jnp.float32)
    starts = cache.query_starts
    if starts is None:
        return peaks.max(axis=1, initial=-jnp.inf)

    # In a mixed batch, the queries of all rows lie end to end.
    _, token_count, heads = peaks.shape
    row_of_token = Tokens.from_starts(starts, token_count).row
    largest = jnp.full_like(peaks, -jnp.inf, shape=(len(starts) - 1, heads))
    return largest.at[row_of_token].max(peaks[0])


def _result_axes(return_residual: bool, return_max_logit: bool) -> list[str]:
    """Returns the axis letters of each array that the call returns, in order."""
    axes = [_OUT_AXES]
    if return_residual:
        axes.append(_RESIDUAL_AXES)
    if return_max_logit:
        axes.append(_MAX_LOGIT_AXES)
    return axes


def _remove_batch_axis(results: list[Array], axes: list[str], *, is_mixed: bool) -> list[Array]:
    """Takes the batch axis that `_normalise_inputs` added off the results.

    The largest logits of a mixed batch keep their first axis, which counts the batch's real rows.
    """
    unbatched = []
    for result, letters in zip(results, axes, strict=True):
        has_real_rows = is_mixed and letters == _MAX_LOGIT_AXES
        unbatched.append(result if has_real_rows else result[0])
    return unbatched


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_gradient(argument: str, results: list[Array]) -> list[Array]:
    """Returns `results`. Differentiating them raises an error that blames the named argument."""
    return results


@_without_gradient.defjvp
def _refuse_a_gradient(argument: str, *_: Any) -> NoReturn:
    raise NotImplementedError(
        f"Attention with a {argument} has no gradient. To train, pass queries of shape [B,T,N,H], "
        "and keys and values of shape [B,S,K,H] in 16 bits or more."
    )
