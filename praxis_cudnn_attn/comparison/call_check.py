"""Checks one call of `dot_product_attention` against the reference, on the caller's own arrays.

The reference's side reads the arguments by itself, and shares no code with the function.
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

_FOR_MINUS_INFINITY = -2.0  # far from the 0 of unwritten memory, and not so far as to hide errors
_WITHOUT_GRADIENTS = [field.name for field in dataclasses.fields(Cache)]

type _Arguments = dict[str, Any]


def check(arguments: _Arguments, require_gpu: bool) -> Checked:
    witness = Witness(require_gpu)
    return witness.verdict(failures(arguments, witness), "plain float32 attention")


@usual_promotion()
def failures(arguments: _Arguments, witness: Witness) -> list[str]:
    """What is wrong with `dot_product_attention(**arguments)`, for each size of logits."""
    found = []
    for where, given in _with_trained_logits_too(arguments):
        with witness.watching():
            got = fused_results(given)
        is_in_16_bits = witness.choices[-1].problem.dtype.itemsize < 4
        tolerance = reference.TOLERANCE if is_in_16_bits else reference.IN_FLOAT32
        if fault := trial.fault(got, plain_results(given), tolerance):
            found.append(f"{fault.capitalize()}{where}.")
    return found


def _with_trained_logits_too(arguments: _Arguments) -> Iterator[tuple[str, _Arguments]]:
    """The caller's arguments, and if their logits are small, the same with larger queries."""
    yield "", arguments

    query, key = jnp.asarray(arguments["query"]), jnp.asarray(arguments["key"])
    scale, key_scale = arguments.get("scale"), arguments.get("key_scale")
    scaled_key = key.astype(jnp.float32) * (1 if key_scale is None else jnp.asarray(key_scale))
    size = float(reference.root_mean_square(query) * reference.root_mean_square(scaled_key))
    if scale is not None:
        size *= abs(jnp.asarray(scale).item()) * query.shape[-1] ** 0.5
    wanted = reference.large_logits(arguments.get("logit_cap"), share_of_the_cap=0.5)
    if not 0 < size <= wanted / 2:
        return

    def exact_in_16_bits(rows: Array) -> Array:
        """So that a kernel's own rounding of them, as to TF32, does not grow with the logits."""
        return rows.astype(jnp.bfloat16).astype(rows.dtype) if rows.dtype.itemsize > 2 else rows

    most = float(jnp.finfo(query.dtype).max)
    larger = jnp.clip(query.astype(jnp.float32) * (wanted / size), -most, most).astype(query.dtype)
    changed = {"query": exact_in_16_bits(larger), "key": exact_in_16_bits(key)}
    yield f", with the queries {wanted / size:.3g} times as large", arguments | changed


def fused_results(arguments: _Arguments) -> Results:
    """The outputs and gradients of `dot_product_attention(**arguments)`."""
    if arguments.get("dropout_rate"):
        arguments = arguments | {"dropout_rate": reference.RATE_THAT_DROPS_NOTHING}
    found: Results = jax.jit(functools.partial(_both_passes, _fused, arguments))(_floats(arguments))
    return found


def plain_results(arguments: _Arguments) -> Results:
    """The same from the reference, in float32."""
    wide = jax.tree.map(lambda one: one.astype(jnp.float32), _floats(arguments))
    plain = functools.partial(_both_passes, _plain, arguments)
    found: Results = jax.jit(plain, compiler_options=reference.UNTUNED)(wide)
    return found


def _floats(arguments: _Arguments) -> Results:
    """The arrays that get gradients."""
    floats = {name: arguments[name] for name in ("query", "key", "value")}
    if isinstance(bias := arguments.get("bias"), DistanceBias):
        floats["bias"] = {name: getattr(bias, name) for name in ("table", "slopes")}
    elif bias is not None:
        floats["bias"] = jnp.asarray(bias)
    if isinstance(arguments.get("extra_logit"), (Array, np.ndarray)):
        floats["extra_logit"] = arguments["extra_logit"]
    found: Results = jax.tree.map(jnp.asarray, floats)
    return found


def _with_floats(arguments: _Arguments, floats: Results) -> _Arguments:
    """The inverse of `_floats`."""
    if isinstance(parts := floats.get("bias"), dict):
        floats = floats | {"bias": dataclasses.replace(arguments["bias"], **parts)}
    return arguments | floats


def _both_passes(attend: Callable[..., Results], arguments: _Arguments, floats: Results) -> Results:
    def run(floats: Results) -> Results:
        results = attend(**_with_floats(arguments, floats)).items()
        found = {name: x.astype(jnp.float32) for name, x in results}
        # No error can be measured at minus infinity, which a query that sees nothing has.
        for name in found.keys() - {"out"}:
            found[name] = jnp.where(found[name] == -jnp.inf, _FOR_MINUS_INFINITY, found[name])
        return found

    if any(arguments.get(name) is not None for name in _WITHOUT_GRADIENTS):
        return run(floats)
    results, pull_back = jax.vjp(run, floats)
    noise = jax.tree.map(
        lambda x: jax.random.normal(jax.random.key(0), x.shape, "bfloat16"), results
    )
    gradients: Results = pull_back(jax.tree.map(lambda x: x.astype(jnp.float32), noise))[0]
    return results | gradients


def _fused(**arguments: Any) -> Results:
    asked = {"residual": "return_residual", "largest_logit": "return_max_logit"}
    names = ["out", *(name for name, flag in asked.items() if arguments.get(flag))]
    return dict(zip(names, jax.tree.leaves(dot_product_attention(**arguments)), strict=True))


def _plain(query: Array, key: Array, value: Array | None, **given: Any) -> Results:
    def scaled(rows: Array, name: str) -> Array:
        return rows if given.get(name) is None else rows * jnp.asarray(given[name], jnp.float32)

    key = scaled(key, "key_scale")
    value = key[..., : given["value_size"]] if value is None else scaled(value, "value_scale")
    if (table := given.get("page_table")) is not None:
        pages = jnp.clip(jnp.asarray(table), 0, len(key) - 1)
        key, value = (x[pages].reshape(len(pages), -1, *x.shape[2:]) for x in (key, value))
    if given.get("query_starts") is not None:
        return _of_a_mixed_batch(query, key, value, given)
    if query.ndim == 4:
        return _of_rows(query, key, value, given)
    return {name: x[0] for name, x in _of_rows(query[None], key[None], value[None], given).items()}


def _of_a_mixed_batch(query: Array, key: Array, value: Array, given: _Arguments) -> Results:
    starts = np.asarray(given["query_starts"])
    rows = jnp.stack([jnp.roll(query, -start, axis=0) for start in starts[:-1]])
    results = _of_rows(rows, key, value, given | {"query_seq_lengths": np.diff(starts)})
    for name in results.keys() & {"out", "residual"}:
        extra = None if name == "out" else given.get("extra_logit")
        joined = jnp.zeros_like(results[name][0]) + (0 if extra is None else extra)
        for row, (start, end) in enumerate(itertools.pairwise(starts)):
            joined = joined.at[start:end].set(results[name][row, : end - start])
        results[name] = joined
    return results


def _of_rows(query: Array, key: Array, value: Array, given: _Arguments) -> Results:
    mask, scale = _mask(given), given.get("scale")
    # An unused slot may hold NaN. If a query does see it, the kernel's result shows that.
    keys, values = (jnp.where(jnp.isfinite(x), x, 0) for x in (key, value))
    out, lse, peak = reference.with_statistics(
        query, keys, values, mask,
        scale=query.shape[3] ** -0.5 if scale is None else scale,
        score_mod=functools.partial(_score, given, mask),
        logit_cap=given.get("logit_cap"),
        zero_fully_masked=True,
    )  # fmt: skip
    sees_any, extra = peak > -jnp.inf, given.get("extra_logit")
    extra = jnp.asarray(-jnp.inf if extra is None else extra, jnp.float32)
    out *= jax.nn.sigmoid(lse - extra)[..., None]
    if not given.get("zero_fully_masked"):
        mean = jnp.repeat(value.mean(axis=1, keepdims=True), query.shape[2] // key.shape[2], axis=2)
        has_weight = (sees_any | (extra > -jnp.inf))[..., None]
        out = jnp.where(has_weight, out, jnp.where(jnp.isfinite(mean), mean, 0))
    if (lengths := given.get("query_seq_lengths")) is not None:
        out *= (jnp.arange(query.shape[1]) < jnp.asarray(lengths)[:, None])[..., None, None]
    results = {"out": out}
    if given.get("return_residual"):
        results["residual"] = jnp.where(sees_any, jnp.logaddexp(lse, extra), extra)
    return results | ({"largest_logit": peak.max(axis=1)} if given.get("return_max_logit") else {})


def _mask(given: _Arguments) -> Mask:
    """The mask, with what `jax.nn`'s arguments add to it as a function."""
    mask = Mask() if given.get("mask") is None else given["mask"]
    if not isinstance(mask, Mask):
        dense = jnp.asarray(mask)
        mask = Mask(dense=dense.reshape((1,) * (4 - dense.ndim) + dense.shape))
    window = given.get("local_window_size")
    left, right = window if isinstance(window, (tuple, list)) else (window, window)

    def sees(row: Array, head: Array, position: Array, key: Array) -> Array:
        query, seen = position - _offset(mask, row), jnp.bool(True)
        limits = [(position - key, left), (key - position, 0 if given.get("is_causal") else right)]
        for name, index in (("query_seq_lengths", query), ("key_value_seq_lengths", key)):
            if given.get(name) is not None:
                limits.append((index + 1, jnp.asarray(given[name])[row]))
        for number, most in limits:
            seen &= most is None or number <= most
        return seen & (mask.mask_mod is None or mask.mask_mod(row, head, position, key))

    arrays = {
        field.name: jnp.asarray(part)
        for field in dataclasses.fields(mask)
        if "axes" in field.metadata and (part := getattr(mask, field.name)) is not None
    }
    return dataclasses.replace(mask, mask_mod=sees, **arrays)  # type: ignore[arg-type]


def _score(given: _Arguments, mask: Mask, score: Array, *where: Array) -> Array:
    (row, head, position, key), bias = where, given.get("bias")
    query = position - _offset(mask, row)
    if isinstance(bias, DistanceBias):
        own = position if bias.q_positions is None else _at(bias.q_positions, row, query)
        distance = (key if bias.kv_positions is None else _at(bias.kv_positions, row, key)) - own
        if bias.table is not None:
            buckets = np.arange(bias.table.shape[1]) if bias.buckets is None else bias.buckets
            score += _at(
                bias.table, head, _at(buckets, jnp.maximum(distance + len(buckets) // 2, 0))
            )
        if bias.slopes is not None:
            score -= _at(bias.slopes, head) * abs(distance)
    elif bias is not None:
        score += _at(bias, *(row, head, query, key)[4 - bias.ndim :])
    return given["score_mod"](score, *where) if given.get("score_mod") else score


def _offset(mask: Mask, row: Array) -> Array | int:
    return 0 if mask.q_offset is None else _at(jnp.asarray(mask.q_offset).ravel(), row)


def _at(array: Any, *index: Array) -> Array:
    """An axis of size 1 is shared."""
    return jnp.asarray(array).at[index].get(mode="clip")
