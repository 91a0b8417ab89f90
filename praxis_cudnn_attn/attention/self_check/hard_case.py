"""A small call like a real one, run on the device and compared with dense attention in NumPy."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn.attention import masks, trial
from praxis_cudnn_attn.attention.backends.base import Route
from praxis_cudnn_attn.attention.options import Options
from praxis_cudnn_attn.attention.strictness import usual_promotion
from praxis_cudnn_attn.attention.types import Formula, Grads, Operands, Problem

# Longer than any tile, and not a multiple of any tile size.
_SHORTER, _LONGER = 200, 296
# Rounding to bfloat16 gives about a fifth of this, and a wrong tile or mask many times more.
_TOLERANCE = 0.04
# The code for dropout runs, and no probability of the case is dropped.
_RARELY = 1e-9


def like(route: Route) -> Route:
    """Keeps all that decides which code runs: dtype, head size, grouping, options, mask parts."""
    problem, formula = route.problem, route.problem.formula
    group, kv_heads = problem.heads // problem.kv_heads, min(problem.kv_heads, 2)
    small = trial.resized(
        problem,
        batch=2,
        q_len=_LONGER if problem.q_len > problem.kv_len else _SHORTER,
        kv_len=_LONGER if problem.kv_len > problem.q_len else _SHORTER,
        heads=kv_heads * min(group, 4),
        kv_heads=kv_heads,
    )
    # In a narrow window some gradients are 0, and rounding would pass for a fault.
    left, right = problem.mask.window or (None, None)
    left, right = None if left is None else 70, right and 45
    small = dataclasses.replace(
        small,
        mask=dataclasses.replace(small.mask, window=problem.mask.window and (left, right)),
        formula=Formula(
            problem.head_dim**-0.5,
            logit_cap=formula.logit_cap and 3.0,
            dropout_rate=formula.dropout_rate and _RARELY,
        ),
        options=Options(route.first.name),  # `auto` would give rows this short no packed call
        sequence_is_sharded=False,
        known_offset=problem.known_offset and 40,
    )
    return route.with_problem(small)


def describe(case: Route) -> str:
    """The same on every host of a job."""
    facts = {name: value for name, value in vars(case.problem).items() if name != "target"}
    return f"{case.first} {case.fallback} {case.prefers_fallback} {case.tuned} {facts}"


def run(case: Route) -> str:
    """What is wrong, or nothing."""
    problem = case.problem
    operands, d_out = trial.operands_for(problem)

    @functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
    def attend(results: Any, operands: Operands, mask: masks.Mask, d_out: Any) -> Any:
        return trial.both_passes(case, operands, mask, d_out), mask.to_dense(*operands.lengths)

    # Settings that the user has made global hold in this thread too.
    with (
        jax.default_device(jax.local_devices()[0]),
        usual_promotion(),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        for name, mask in trial.masks_for(problem):
            # The results are written over NaN, and the other buffers are made where NaN just was.
            dirty = jax.tree.map(_not_a_number, (d_out, operands.differentiable))
            jax.device_put(np.full(2**24, 0xFF, np.uint8)).block_until_ready().delete()
            got, allowed = jax.device_get(attend(dirty, operands, mask, d_out))
            wanted = _dense(problem, operands, allowed, d_out)
            if (weights := operands.by_distance) is not None:  # a term that is left out is 0
                got = got[0], got[1]._replace(by_distance=got[1].by_distance * (weights != 0))
            labels = "output", *(f"gradient of the {field}" for field in Grads._fields)
            for label, array, reference in zip(labels, (got[0], *got[1]), wanted, strict=True):
                if array is not None and (fault := _mismatch(np.float32(array), reference)):
                    return f"with {name}, the {label} {fault}"
    return ""


def use_the_device() -> None:
    """Raises if the device no longer works."""
    with jax.transfer_guard("allow"):
        jax.device_put(np.zeros(1, np.float32), jax.local_devices()[0]).block_until_ready()


def _not_a_number(like: Any) -> jax.Array:
    return jnp.array(np.full(like.shape, np.nan, like.dtype))


def _mismatch(array: Any, reference: Any) -> str:
    if not np.isfinite(array).all():
        return "is not finite"
    # The norm sees a small error everywhere, and the maximum a large one in a few places.
    difference, tiny = array - reference, np.finfo(np.float32).tiny
    error = max(
        np.linalg.norm(difference.ravel(), order)
        / (np.linalg.norm(reference.ravel(), order) + tiny)
        for order in (2, np.inf)
    )
    return f"is off by {error:.0e}" if error > _TOLERANCE else ""


def _dense(problem: Problem, operands: Any, allowed: Any, d_out: Any) -> list[Any]:
    """The output, and then the fields of `Grads`. Inside, heads come before positions."""
    formula, group = problem.formula, problem.heads // problem.kv_heads
    query, key, value, d_out = (
        np.asarray(rows, np.float32).swapaxes(1, 2) for rows in (*operands[:3], d_out)
    )
    key, value = np.repeat(key, group, axis=1), np.repeat(value, group, axis=1)
    logits = formula.scale * query @ key.mT
    if operands.bias is not None:
        logits += np.asarray(operands.bias, np.float32)
    if terms := problem.distance_terms:
        features = _distance_features(operands, terms.table, terms.slopes)
        logits += np.einsum("tsf,bnf->bnts", features, operands.by_distance)
    slope = 1.0
    if cap := formula.logit_cap:
        logits = cap * np.tanh(logits / cap)
        slope = 1 - (logits / cap) ** 2
    weights = np.exp(logits) * allowed
    probs = weights / np.maximum(weights.sum(axis=-1, keepdims=True), 1e-30)
    d_probs = d_out @ value.mT
    d_logits = slope * probs * (d_probs - np.sum(probs * d_probs, axis=-1, keepdims=True))

    def for_keys(by_head: Any) -> Any:
        return by_head.reshape(len(by_head), -1, group, *by_head.shape[2:]).sum(axis=2)

    rows = (
        probs @ value,
        formula.scale * d_logits @ key,
        formula.scale * for_keys(d_logits.mT @ query),
        for_keys(probs.mT @ d_out),
    )
    by_distance = np.einsum("tsf,bnts->bnf", features, d_logits) if terms else None
    return [*(one.swapaxes(1, 2) for one in rows), d_logits.sum(axis=0, keepdims=True), by_distance]


def _distance_features(operands: Any, table: bool, slopes: bool) -> Any:
    """`[T,S,buckets+1]`: what each of the weights is multiplied by."""
    buckets, queries, keys = (rows[0] for rows in operands.distances)
    distance, reach = keys - queries[:, None], len(buckets) // 2
    count = operands.by_distance.shape[2] - 1
    one_hot = buckets[np.clip(distance, -reach, reach) + reach, None] == np.arange(count)
    return np.float32(np.concatenate([table * one_hot, slopes * -abs(distance[..., None])], axis=2))
