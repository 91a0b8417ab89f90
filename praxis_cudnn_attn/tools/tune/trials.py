"""Checks a backend, or one of the Triton kernel's programs, against float32, and then times it."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.attention.checks import reference, trial
from praxis_cudnn_attn.attention.checks.trial import Results, Sample
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import Analysis, analyse
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.types import EMPTY_QUERY_LSE, LogSumExp, Problem, Result, Saved
from praxis_cudnn_attn.tools import timing
from praxis_cudnn_attn.tools.tune.calls import Calls

_SECONDS_A_TIMING = 0.2  # over all batches

type _Batch = tuple[Mask, Analysis]
# The last argument is what the forward pass saved, or None if the function does not need that.
type _Function = Callable[[Route, Sample, _Batch, Any], Results]


class Trial:
    """Made-up queries, keys and values on the device, with the real masks of some calls."""

    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        problem = calls.choice.problem
        self._sample: Sample = jax.device_put(trial.sample_for(problem))
        # A model analyses its mask once for all of its layers, so that is not timed.
        extent = problem.batch, *problem.lengths
        masks = [jax.device_put(mask) for mask in calls.masks]
        self._batches = [(mask, analyse(mask, extent)) for mask in masks]
        self._expected = list(_references(problem, self._sample, masks))

    def backend_seconds(self, route: Route) -> float:
        """Returns the time of both passes, or of a step of decoding, as a mean over the batches."""
        return self._seconds(_passes, route, [None] * len(self._batches))

    def program_seconds(self, route: Route, program: str) -> float:
        """Returns the time of one of the programs that `Tilings` names.

        JAX drops the pass's other programs, since their results are unused.
        """
        return self._seconds(_PROGRAMS[program], route, self._saved)

    @functools.cached_property
    def _saved(self) -> list[Saved]:
        """What the forward pass saves for each batch.

        It comes from the Triton kernel with its built-in tiles, which is checked before any others.
        """
        route = _without_dropout(self.calls.choice_for("triton").route)

        @jax.jit
        def forward(sample: Sample, batch: _Batch) -> Saved:
            return Result(**_forward(route, sample, batch, None)).for_backward(sample.d_out)

        return [forward(self._sample._replace(seeds=None), batch) for batch in self._batches]

    def _seconds(self, function: _Function, route: Route, saved_by_batch: list[Any]) -> float:
        """Checks `function` on each batch, and returns its mean time. A wrong result is an error.

        The check is made without dropout, since reading the dropout of long rows would be slow.
        """
        run = jax.jit(function, static_argnums=0)
        checked_route = _without_dropout(route)
        checked_sample = self._sample._replace(seeds=None)
        inputs = list(zip(self._batches, saved_by_batch, strict=True))
        for (batch, saved), expected in zip(inputs, self._expected, strict=True):
            actual = run(checked_route, checked_sample, batch, saved)
            fault = _fault(actual, expected, saved)
            if fault:
                raise ValueError(f"wrong result: {fault}")

        compiled = run.lower(route, self._sample, *inputs[0]).compile()
        return statistics.mean(
            timing.median_seconds(
                functools.partial(compiled, self._sample, batch, saved),
                budget_seconds=_SECONDS_A_TIMING / len(inputs),
            )
            for batch, saved in inputs
        )


def _passes(route: Route, sample: Sample, batch: _Batch, _: None) -> Results:
    """Runs both passes, or only the forward pass for a step of decoding."""
    run = trial.forward_pass if route.problem.is_decoding else trial.both_passes
    return run(route, sample, *batch)


def _forward(route: Route, sample: Sample, batch: _Batch, _: Saved | None) -> Results:
    mask, analysis = batch
    operands = sample.operands(route.problem)
    return route.prepare(mask, operands, analysis).forward(operands)._asdict()


def _gradients(
    names: list[str], route: Route, sample: Sample, batch: _Batch, saved: Saved
) -> Results:
    """Runs the backward pass, and returns only the gradients with these names."""
    mask, analysis = batch
    operands = sample.operands(route.problem)
    grads = route.prepare(mask, operands, analysis).backward(operands, saved)
    return {name: getattr(grads, name) for name in names}


_PROGRAMS: dict[str, _Function] = {
    "forward": _forward,
    "query_gradient": functools.partial(_gradients, ["query"]),
    "key_gradients": functools.partial(_gradients, ["key", "value"]),
}


def _without_dropout(route: Route) -> Route:
    formula = dataclasses.replace(route.problem.formula, dropout_rate=0.0)
    return route.with_problem(dataclasses.replace(route.problem, formula=formula))


def _references(problem: Problem, sample: Sample, masks: list[Mask]) -> Iterator[Results]:
    """Yields the float32 results for each mask.

    They cover only the last key head and its query heads, since dense attention is slow.
    """
    group = problem.heads // problem.kv_heads
    run_reference = trial.reference_passes(problem, heads=slice(problem.heads - group, None))
    checked_heads = {"out": group, "query": group, "key": 1, "value": 1}
    for mask in masks:
        expected = run_reference(sample, mask, None)
        yield {
            name: expected[name][:, :, -count:]
            for name, count in checked_heads.items()
            if name in expected
        }


def _fault(actual: Results, expected: Results, saved: Any) -> str:
    """Says what is wrong with `actual`, or returns an empty string.

    `expected` holds only the last heads, and the others need only be finite. A log-sum-exp is
    compared with the one in `saved`.
    """
    if "lse" in actual and not _lse_error(actual["lse"], saved.lse) <= reference.TOLERANCE:
        return "the log-sum-exp is off"
    names = actual.keys() & expected.keys()
    if not all(jnp.isfinite(actual[name]).all() for name in names):
        return "it is not finite"
    last_heads = {name: actual[name][:, :, -expected[name].shape[2] :] for name in names}
    return trial.describe_fault(last_heads, expected)


@jax.jit
def _lse_error(actual: LogSumExp, expected: LogSumExp) -> Array:
    """Returns the largest absolute error, which is a relative one in the probabilities."""
    actual_lse = jnp.where(jnp.isneginf(actual.peak), EMPTY_QUERY_LSE, actual.total)
    return jnp.abs(actual_lse - expected.total).max()
