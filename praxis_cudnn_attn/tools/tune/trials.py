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
from praxis_cudnn_attn.attention.types import EMPTY_ROW_LSE, LogSumExp, Problem, Result, Saved
from praxis_cudnn_attn.tools import timing
from praxis_cudnn_attn.tools.tune.calls import Calls

_SECONDS_A_TIMING = 0.2  # over all batches

type _Batch = tuple[Mask, Analysis]
type _Function = Callable[[Route, Sample, _Batch, Any], Results]


class Trial:
    """Made-up queries, keys and values on the device, with the real masks of some calls."""

    def __init__(self, calls: Calls) -> None:
        self.calls, problem = calls, calls.choice.problem
        self._sample: Sample = jax.device_put(trial.sample_for(problem))
        # A model analyses its mask once for all of its layers, so that is not timed.
        extent = problem.batch, *problem.lengths
        masks = [jax.device_put(mask) for mask in calls.masks]
        self._batches = [(mask, analyse(mask, extent)) for mask in masks]
        self._wanted = list(_references(problem, self._sample, masks))

    def backend_seconds(self, route: Route) -> float:
        """Of both passes, or of a step of decoding. It is the mean over the batches."""
        return self._seconds(_passes, route, [None] * len(self._batches))

    def program_seconds(self, route: Route, program: str) -> float:
        """Of one of the programs that `Tilings` names. JAX drops the others, as they are unused."""
        return self._seconds(_PROGRAMS[program], route, self._saved)

    @functools.cached_property
    def _saved(self) -> list[Saved]:
        """From the Triton kernel with its built-in tiles, which is checked before any others."""
        route = _without_dropout(self.calls.on("triton").route)

        @jax.jit
        def forward(sample: Sample, batch: _Batch) -> Saved:
            return Result(**_forward(route, sample, batch, None)).saved(sample.d_out)

        return [forward(self._sample._replace(seeds=None), batch) for batch in self._batches]

    def _seconds(self, function: _Function, route: Route, inputs: list[Any]) -> float:
        """Reading the dropout of long rows would take too long, so the check is made without it."""
        run, checked = jax.jit(function, static_argnums=0), _without_dropout(route)
        runs = list(zip(self._batches, inputs, strict=True))
        for (batch, given), wanted in zip(runs, self._wanted, strict=True):
            got = run(checked, self._sample._replace(seeds=None), batch, given)
            if fault := _fault(got, wanted, given):
                raise ValueError(f"wrong result: {fault}")
        compiled = run.lower(route, self._sample, *runs[0]).compile()
        return statistics.mean(
            timing.median_seconds(
                functools.partial(compiled, self._sample, *arguments),
                budget_seconds=_SECONDS_A_TIMING / len(runs),
            )
            for arguments in runs
        )


def _passes(route: Route, sample: Sample, batch: _Batch, _: None) -> Results:
    run = trial.forward_pass if route.problem.is_decoding else trial.both_passes
    return run(route, sample, *batch)


def _forward(route: Route, sample: Sample, batch: _Batch, _: Saved | None) -> Results:
    mask, analysis = batch
    operands = sample.operands(route.problem)
    return route.prepare(mask, operands, analysis).forward(operands)._asdict()


def _gradients(
    names: list[str], route: Route, sample: Sample, batch: _Batch, saved: Saved
) -> Results:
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
    """For the last key head and its query heads alone, since dense attention is slow."""
    group = problem.heads // problem.kv_heads
    expected = trial.expected(problem, heads=slice(problem.heads - group, None))
    checked_heads = {"out": group, "query": group, "key": 1, "value": 1}
    for mask in masks:
        wanted = expected(sample, mask, None)
        yield {
            name: wanted[name][:, :, -count:]
            for name, count in checked_heads.items()
            if name in wanted
        }


def _fault(got: Results, wanted: Results, given: Any) -> str:
    """`wanted` holds the last heads. The others need only be finite."""
    if "lse" in got and not _lse_error(got["lse"], given.lse) <= reference.TOLERANCE:
        return "the log-sum-exp is off"
    names = got.keys() & wanted.keys()
    if not all(jnp.isfinite(got[name]).all() for name in names):
        return "it is not finite"
    return trial.fault({name: got[name][:, :, -wanted[name].shape[2] :] for name in names}, wanted)


@jax.jit
def _lse_error(got: LogSumExp, wanted: LogSumExp) -> Array:
    """An error in a logarithm is a relative one in the probabilities."""
    return jnp.abs(jnp.where(jnp.isneginf(got.peak), EMPTY_ROW_LSE, got.whole) - wanted.whole).max()
