"""Counts, checks and times each backend that can take a layer's calls."""

import collections
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn.attention import backends, selection, trial
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.attention.types import Operands
from praxis_cudnn_attn.tools import reached, reference, timing
from praxis_cudnn_attn.tools.tune.capture import Calls

_TOLERANCE = 0.03  # rounding gives under 0.01, and a dropped mask about 1


@dataclasses.dataclass
class Row:
    layers: list[str]
    backend: str
    reaches: list[str]  # the kernels, for each batch
    logits_over_need: float | None  # counted, in its costliest sweep. None if its tiles are unknown
    milliseconds: float | None = None  # of both passes of one layer, the mean over the batches
    problem: str | None = None


def rows(calls: Calls, *, timed: bool, say: Callable[[str], None]) -> Iterator[Row]:
    for name, choice in _eligible(calls.choice):
        say(f"{calls.paths[0]}: {name}")
        counts = [reached.count(choice, mask) for mask in calls.masks]
        ratios = [max(one.logits_over_need.values(), default=None) for one in counts]
        reaches = [" + ".join(one.launches) or choice.backend for one in counts]
        known = [ratio for ratio in ratios if ratio is not None]
        row = Row(calls.paths, name, reaches, statistics.mean(known) if known == ratios else None)
        if timed:
            try:
                row.milliseconds = 1000 * _seconds(choice, calls.masks)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                is_memory = "RESOURCE_EXHAUSTED" in str(error)
                row.problem = "out of memory" if is_memory else str(error).partition("\n")[0]
        yield row


def fastest(table: list[Row]) -> str | None:
    """The backend that every layer can have, with the least time over all of them."""
    totals: dict[str, list[float]] = collections.defaultdict(list)
    for row in table:
        if row.milliseconds is not None:
            totals[row.backend].append(len(row.layers) * row.milliseconds)
    groups = len({row.layers[0] for row in table})
    whole = {name: sum(times) for name, times in totals.items() if len(times) == groups}
    return min(whole, key=whole.__getitem__, default=None)


def _eligible(current: Choice) -> Iterator[tuple[str, Choice]]:
    if any(name == "fused" for name, _ in current.declined):  # the layer itself needs stock
        yield "stock", current
        return
    for name in ("auto", *backends.names()):
        options = dataclasses.replace(current.problem.options, backend=name)
        problem = dataclasses.replace(
            current.problem, options=options, fallback=None, hands_over=False
        )
        try:
            yield name, selection.choose(problem, selection.Caller())
        except selection.BackendError:
            continue


def _seconds(choice: Choice, masks: list[Mask]) -> float:
    operands, d_out = jax.device_put(trial.operands_for(choice.problem))
    # A model analyses its mask once for all of its layers, so that is not timed.
    prepared = [analysis.analysed(jax.device_put(mask), operands.extent) for mask in masks]
    _check(choice, operands, prepared[0], d_out)
    attend = jax.jit(functools.partial(trial.both_passes, choice)).lower(
        operands, prepared[0], d_out
    )
    launches = (functools.partial(attend.compile(), operands, mask, d_out) for mask in prepared)
    return statistics.mean(timing.median_seconds(one, budget_seconds=0.2) for one in launches)


def _check(choice: Choice, operands: Operands, mask: Mask, d_out: Any) -> None:
    """Compares the first key head and its query heads. No reference can follow dropout."""
    formula = dataclasses.replace(choice.problem.formula, dropout_rate=0.0)
    problem = dataclasses.replace(choice.problem, formula=formula)
    choice, group = dataclasses.replace(choice, problem=problem), problem.heads // problem.kv_heads

    def by_hand(query: Any, key: Any, value: Any) -> Any:
        allowed = mask.to_dense(*operands.lengths)[:, :group]
        bias = operands.bias
        if operands.distances is not None and operands.by_distance is not None:
            bias = operands.distances.dense(operands.by_distance[:, :group])
        key, value = (jnp.repeat(one, group, axis=2) for one in (key, value))
        out = reference.attend(
            query.astype(jnp.float32) * formula.scale, key, value, allowed,
            None if bias is None else bias[:, :group], formula.logit_cap,
        )  # fmt: skip
        return out * allowed.any(axis=-1).swapaxes(1, 2)[..., None]

    def errors(operands: Operands, given: Mask, d_out: Any) -> Any:
        out, grads = trial.both_passes(choice, operands._replace(seeds=None), given, d_out)
        sizes = group, group, 1, 1
        first = (rows[:, :, :size] for rows, size in zip(operands[:3], sizes[1:], strict=True))
        wanted, pull_back = jax.vjp(by_hand, *(rows.astype(jnp.float32) for rows in first))
        wanted = wanted, *pull_back(d_out[:, :, :group].astype(jnp.float32))
        return [
            jnp.linalg.norm((got[:, :, :size] - one).ravel()) / jnp.linalg.norm(one.ravel())
            for got, one, size in zip((out, *grads[:3]), wanted, sizes, strict=True)
        ]

    if not (error := np.max(jax.jit(errors)(operands, mask, d_out))) <= _TOLERANCE:
        raise ValueError(f"wrong result, off by {error:.0e}")
