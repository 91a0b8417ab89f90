"""Checks one call of `dot_product_attention` against the reference, on the caller's own arrays.

The reference's side, from `_plain` down, reads the call's arguments by itself. It shares no code
with `dot_product_attention`, so it cannot share a bug with it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from praxis_cudnn_attn.attention.api import dot_product_attention
from praxis_cudnn_attn.attention.checks import reference, trial
from praxis_cudnn_attn.attention.checks.trial import Results
from praxis_cudnn_attn.attention.common.strictness import usual_promotion
from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.attention.kv_cache import Cache
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.comparison.witness import Checked, Witness

# No error can be measured at minus infinity, so this takes its place in both results. It is far
# from the 0 of unwritten memory, and not so large as to hide the errors of other entries.
_FOR_MINUS_INFINITY = -2.0
# A call that has any of these arguments has no gradients.
_CACHE_ARGUMENTS = [field.name for field in dataclasses.fields(Cache)]

# The arguments of `dot_product_attention`, by name.
type _Arguments = dict[str, Any]


def check(arguments: _Arguments, require_gpu: bool) -> Checked:
    """Implements `testing.assert_matches_reference`."""
    witness = Witness(require_gpu)
    return witness.verdict(failures(arguments, witness), "plain float32 attention")


@usual_promotion()
def failures(arguments: _Arguments, witness: Witness) -> list[str]:
    """Checks a call, and returns a sentence for each size of logits at which it is wrong."""
    messages = []
    for remark, variant in _at_each_size_of_logits(arguments):
        with witness.watching():
            got = fused_results(variant)
        is_in_16_bits = witness.choices[-1].problem.dtype.itemsize < 4
        tolerance = reference.TOLERANCE if is_in_16_bits else reference.IN_FLOAT32
        fault = trial.describe_fault(got, plain_results(variant), tolerance)
        if fault:
            messages.append(f"{fault.capitalize()}{remark}.")
    return messages


def _at_each_size_of_logits(arguments: _Arguments) -> Iterator[tuple[str, _Arguments]]:
    """Yields the caller's arguments, and if their logits are small, the same with larger queries.

    Each comes with a remark for the error message.
    """
    yield "", arguments

    query = jnp.asarray(arguments["query"])
    key = jnp.asarray(arguments["key"])
    size = _size_of_logits(query, key, arguments)
    wanted = reference.large_logits(arguments.get("logit_cap"), share_of_the_cap=0.5)
    if not 0 < size <= wanted / 2:
        return

    factor = wanted / size
    largest = float(jnp.finfo(query.dtype).max)
    larger = jnp.clip(query.astype(jnp.float32) * factor, -largest, largest).astype(query.dtype)
    # Otherwise a kernel's own rounding of them, as to TF32, would grow with the logits.
    rounded = {"query": _round_to_16_bits(larger), "key": _round_to_16_bits(key)}
    yield f", with the queries {factor:.3g} times as large", arguments | rounded


def _size_of_logits(query: Array, key: Array, arguments: _Arguments) -> float:
    """Estimates the logits' standard deviation, as if the queries and keys were independent."""
    key_scale = arguments.get("key_scale")
    key = key.astype(jnp.float32) * (1 if key_scale is None else jnp.asarray(key_scale))
    size = float(reference.root_mean_square(query) * reference.root_mean_square(key))

    # A sum over the head gives a factor of √H, which the default scale cancels.
    scale = arguments.get("scale")
    if scale is not None:
        size *= abs(jnp.asarray(scale).item()) * query.shape[-1] ** 0.5
    return size


def _round_to_16_bits(rows: Array) -> Array:
    """Rounds a wider array to numbers that bfloat16 holds, and keeps its dtype."""
    return rows.astype(jnp.bfloat16).astype(rows.dtype) if rows.dtype.itemsize > 2 else rows


def fused_results(arguments: _Arguments) -> Results:
    """Returns the outputs and gradients of `dot_product_attention(**arguments)`.

    Any dropout is made too rare to drop anything, so that the results can be compared.
    """
    if arguments.get("dropout_rate"):
        arguments = arguments | {"dropout_rate": reference.RATE_THAT_DROPS_NOTHING}
    run = jax.jit(functools.partial(_both_passes, _fused, arguments))
    results: Results = run(_differentiable(arguments))
    return results


def plain_results(arguments: _Arguments) -> Results:
    """Returns what `fused_results` should, as the reference computes it in float32."""
    in_float32 = jax.tree.map(lambda array: array.astype(jnp.float32), _differentiable(arguments))
    run = functools.partial(_both_passes, _plain, arguments)
    results: Results = jax.jit(run, compiler_options=reference.UNTUNED)(in_float32)
    return results


def _differentiable(arguments: _Arguments) -> Results:
    """Returns the arguments that get gradients. A `DistanceBias` becomes a dict of its arrays."""
    arrays = {name: arguments[name] for name in ("query", "key", "value")}
    bias = arguments.get("bias")
    if isinstance(bias, DistanceBias):
        arrays["bias"] = {"table": bias.table, "slopes": bias.slopes}
    elif bias is not None:
        arrays["bias"] = jnp.asarray(bias)
    if isinstance(arguments.get("extra_logit"), (Array, np.ndarray)):
        arrays["extra_logit"] = arguments["extra_logit"]
    jax_arrays: Results = jax.tree.map(jnp.asarray, arrays)
    return jax_arrays


def _with_differentiable(arguments: _Arguments, arrays: Results) -> _Arguments:
    """Returns the arguments with new arrays in the place of those of `_differentiable`."""
    bias = arrays.get("bias")
    if isinstance(bias, dict):
        arrays = arrays | {"bias": dataclasses.replace(arguments["bias"], **bias)}
    return arguments | arrays


def _both_passes(attend: Callable[..., Results], arguments: _Arguments, arrays: Results) -> Results:
    """Returns the outputs of `attend` in float32, and any gradients with respect to `arrays`."""

    def forward(arrays: Results) -> Results:
        outputs = attend(**_with_differentiable(arguments, arrays))
        outputs = {name: output.astype(jnp.float32) for name, output in outputs.items()}
        # The residual and the largest logit are minus infinity where no key is visible.
        for name in outputs.keys() - {"out"}:
            outputs[name] = jnp.where(outputs[name] == -jnp.inf, _FOR_MINUS_INFINITY, outputs[name])
        return outputs

    def noise_like(output: Array) -> Array:
        """Draws in bfloat16, so that a 16-bit kernel gets the same numbers as the reference."""
        return jax.random.normal(jax.random.key(0), output.shape, "bfloat16")

    if any(arguments.get(name) is not None for name in _CACHE_ARGUMENTS):
        return forward(arrays)

    outputs, pull_back = jax.vjp(forward, arrays)
    noise = jax.tree.map(noise_like, outputs)
    d_outputs = jax.tree.map(lambda array: array.astype(jnp.float32), noise)
    gradients: Results = pull_back(d_outputs)[0]
    return outputs | gradients


def _fused(**arguments: Any) -> Results:
    """Calls `dot_product_attention`, and returns its outputs by name."""
    names = ["out"]
    if arguments.get("return_residual"):
        names.append("residual")
    if arguments.get("return_max_logit"):
        names.append("largest_logit")
    outputs = jax.tree.leaves(dot_product_attention(**arguments))
    return dict(zip(names, outputs, strict=True))


def _plain(query: Array, key: Array, value: Array | None, **arguments: Any) -> Results:
    """Returns what `_fused` should, from the reference. Any cache first becomes plain rows."""
    key = _apply_scale(key, arguments.get("key_scale"))
    if value is None:  # a latent cache
        value = key[..., : arguments["value_size"]]
    else:
        value = _apply_scale(value, arguments.get("value_scale"))

    page_table = arguments.get("page_table")
    if page_table is not None:
        page_table = jnp.clip(jnp.asarray(page_table), 0, len(key) - 1)
        key = _pages_to_rows(key, page_table)
        value = _pages_to_rows(value, page_table)

    if arguments.get("query_starts") is not None:
        return _attend_mixed_batch(query, key, value, arguments)
    if query.ndim == 4:
        return _attend_rows(query, key, value, arguments)
    batch_of_one = _attend_rows(query[None], key[None], value[None], arguments)
    return {name: output[0] for name, output in batch_of_one.items()}


def _apply_scale(rows: Array, scale: Any) -> Array:
    return rows if scale is None else rows * jnp.asarray(scale, jnp.float32)


def _pages_to_rows(pages: Array, page_table: Array) -> Array:
    return pages[page_table].reshape(len(page_table), -1, *pages.shape[2:])


def _attend_mixed_batch(query: Array, key: Array, value: Array, arguments: _Arguments) -> Results:
    """Attends with queries that lie end to end, by giving each row of keys a row of queries."""
    starts = np.asarray(arguments["query_starts"])
    query_rows = jnp.stack([jnp.roll(query, -start, axis=0) for start in starts[:-1]])
    lengths = {"query_seq_lengths": np.diff(starts)}
    results = _attend_rows(query_rows, key, value, arguments | lengths)

    # A token after the last row sees nothing, so its residual is that of any extra logit alone.
    extra_logit = arguments.get("extra_logit")
    fill_values = {"out": 0, "residual": 0 if extra_logit is None else extra_logit}
    for name in results.keys() & fill_values.keys():
        joined = jnp.zeros_like(results[name][0]) + fill_values[name]
        for row, (start, end) in enumerate(itertools.pairwise(starts)):
            joined = joined.at[start:end].set(results[name][row, : end - start])
        results[name] = joined
    return results


def _attend_rows(query: Array, key: Array, value: Array, arguments: _Arguments) -> Results:
    """Runs the reference on a plain batch, and adds the arguments that it knows nothing of."""
    mask = _reference_mask(arguments)
    scale = arguments.get("scale")
    # An unused key may hold NaN. If a query does see it, the kernel's result shows that.
    out, lse, peak = reference.attend_with_statistics(
        query,
        _zero_if_not_finite(key),
        _zero_if_not_finite(value),
        mask,
        scale=query.shape[3] ** -0.5 if scale is None else scale,
        score_mod=functools.partial(_reference_score, arguments, mask),
        logit_cap=arguments.get("logit_cap"),
        zero_fully_masked=True,
    )
    sees_any_key = peak > -jnp.inf

    # The extra logit takes a share of the softmax, and has no value.
    extra_logit = arguments.get("extra_logit")
    extra_logit = jnp.asarray(-jnp.inf if extra_logit is None else extra_logit, jnp.float32)
    out *= jax.nn.sigmoid(lse - extra_logit)[..., None]

    if not arguments.get("zero_fully_masked"):
        group = query.shape[2] // key.shape[2]
        mean_value = jnp.repeat(value.mean(axis=1, keepdims=True), group, axis=2)
        has_a_logit = (sees_any_key | (extra_logit > -jnp.inf))[..., None]
        out = jnp.where(has_a_logit, out, _zero_if_not_finite(mean_value))

    query_lengths = arguments.get("query_seq_lengths")
    if query_lengths is not None:
        is_in_the_row = jnp.arange(query.shape[1]) < jnp.asarray(query_lengths)[:, None]
        out *= is_in_the_row[..., None, None]

    results = {"out": out}
    if arguments.get("return_residual"):
        results["residual"] = jnp.where(sees_any_key, jnp.logaddexp(lse, extra_logit), extra_logit)
    if arguments.get("return_max_logit"):
        results["largest_logit"] = peak.max(axis=1)
    return results


def _zero_if_not_finite(array: Array) -> Array:
    return jnp.where(jnp.isfinite(array), array, 0)


def _reference_mask(arguments: _Arguments) -> Mask:
    """Returns the call's mask as a `Mask`, whose `mask_mod` also applies `jax.nn`'s arguments."""
    mask = arguments.get("mask")
    if mask is None:
        mask = Mask()
    elif not isinstance(mask, Mask):
        dense = jnp.asarray(mask)
        mask = Mask(dense=dense.reshape((1,) * (4 - dense.ndim) + dense.shape))

    arrays: dict[str, Any] = {}
    for field in dataclasses.fields(mask):
        part = getattr(mask, field.name)
        if "axes" in field.metadata and part is not None:
            arrays[field.name] = jnp.asarray(part)
    mask_mod = functools.partial(_is_visible, arguments, mask)
    return dataclasses.replace(mask, mask_mod=mask_mod, **arrays)


def _is_visible(
    arguments: _Arguments, mask: Mask, row: Array, head: Array, position: Array, kv_index: Array
) -> Array:
    """Returns whether `jax.nn`'s arguments and the caller's `mask_mod` let a query see a key.

    `position` is the query's index plus the mask's `q_offset`.
    """
    window = arguments.get("local_window_size")
    left, right = window if isinstance(window, (tuple, list)) else (window, window)
    if arguments.get("is_causal"):
        right = 0
    q_index = position - _q_offset(mask, row)

    # Each is a number, and the most that it may be. None is no limit.
    limits = [(position - kv_index, left), (kv_index - position, right)]
    for name, index in (("query_seq_lengths", q_index), ("key_value_seq_lengths", kv_index)):
        if arguments.get(name) is not None:
            limits.append((index + 1, jnp.asarray(arguments[name])[row]))

    visible: Array = jnp.bool(True)
    for number, limit in limits:
        visible &= True if limit is None else number <= limit
    is_allowed = True if mask.mask_mod is None else mask.mask_mod(row, head, position, kv_index)
    return visible & is_allowed


def _reference_score(
    arguments: _Arguments,
    mask: Mask,
    score: Array,
    row: Array,
    head: Array,
    position: Array,
    kv_index: Array,
) -> Array:
    """Adds the call's bias to one logit, and then applies the caller's `score_mod`."""
    q_index = position - _q_offset(mask, row)
    bias = arguments.get("bias")
    if isinstance(bias, DistanceBias):
        q_position = position if bias.q_positions is None else _take(bias.q_positions, row, q_index)
        kv_position = (
            kv_index if bias.kv_positions is None else _take(bias.kv_positions, row, kv_index)
        )
        score = _add_distance_bias(score, bias, head, distance=kv_position - q_position)
    elif bias is not None:
        index = row, head, q_index, kv_index
        score += _take(bias, *index[4 - bias.ndim :])

    score_mod = arguments.get("score_mod")
    return score_mod(score, row, head, position, kv_index) if score_mod else score


def _add_distance_bias(score: Array, bias: DistanceBias, head: Array, distance: Array) -> Array:
    if bias.table is not None:
        buckets = np.arange(bias.table.shape[1]) if bias.buckets is None else bias.buckets
        bucket = _take(buckets, jnp.maximum(distance + len(buckets) // 2, 0))
        score += _take(bias.table, head, bucket)
    if bias.slopes is not None:
        score -= _take(bias.slopes, head) * abs(distance)
    return score


def _q_offset(mask: Mask, row: Array) -> Array | int:
    return 0 if mask.q_offset is None else _take(jnp.asarray(mask.q_offset).ravel(), row)


def _take(array: Any, *index: Array) -> Array:
    """Returns `array[index]` with the index clipped, so an axis of size 1 serves every index."""
    return jnp.asarray(array).at[index].get(mode="clip")
