"""A small call like a real one, run on the device and compared with the reference.

It has empty slots, and runs both with and without NaN in any padding.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from praxis_cudnn_attn.attention.checks import trial
from praxis_cudnn_attn.attention.checks.trial import Results, Sample
from praxis_cudnn_attn.attention.common.strictness import usual_promotion
from praxis_cudnn_attn.attention.functions.pairwise import Pairwise
from praxis_cudnn_attn.attention.kernels import round_up
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.attention.options import Options
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.types import Formula, Problem

type _Attend = Callable[[Sample, Mask], Results]

# Longer than any tile, and not a multiple of any tile size.
_SHORTER, _LONGER = 200, 296
_CACHE = 1100  # long enough that several programs split it
_LARGEST_PAGE = 4096
# A function that closes over a larger array is left out, since the case must be quick to make.
_LARGEST_ARRAY = 2**24


def like(route: Route) -> Iterator[Route]:
    """The same programs as the job's, for fewer and shorter rows, and fewer key heads."""
    problem, formula = route.problem, route.problem.formula
    group, kv_heads = problem.heads // problem.kv_heads, min(problem.kv_heads, 2)
    q_len = _LONGER if problem.q_len > problem.kv_len else _SHORTER
    kv_len = _LONGER if problem.kv_len > problem.q_len else _SHORTER
    if problem.is_decoding:
        q_len, kv_len = problem.q_len, _CACHE
    elif problem.serving.is_mixed:
        kv_len = _CACHE
    page_size = min(problem.page_size, _LARGEST_PAGE)
    small = problem.resized(
        batch=2,
        q_len=q_len,
        kv_len=round_up(kv_len, page_size or 1),
        page_size=page_size,
        heads=kv_heads * group,
        kv_heads=kv_heads,
    )
    # In a narrow window some gradients are 0, and rounding would pass for a fault.
    left, right = problem.mask.window or (None, None)
    left, right = None if left is None else 70, right and 45
    mask = dataclasses.replace(small.mask, window=problem.mask.window and (left, right))
    # A cap must bend the logits, but not flatten what a score function makes of made-up arrays.
    cap = formula.logit_cap and (max(formula.logit_cap, 50.0) if formula.score_function else 3.0)
    small = dataclasses.replace(
        small,
        mask=mask,
        formula=Formula(
            formula.scale,
            cap,
            formula.dropout_rate,
            score_function=_if_small(formula.score_function),
            mask_function=_if_small(formula.mask_function),
        ),
        options=Options(route.first.name),  # the usual slots, of which most stay empty
        preferred_slots=None,
        sequence_is_sharded=False,
        known_offset=problem.known_offset and 40,
    )
    yield route.with_problem(small)
    if problem.on_ring and mask.causal and mask.q_offset is None:  # as for earlier shares of keys
        mask = dataclasses.replace(mask, causal=False, prefix=None)
        yield route.with_problem(dataclasses.replace(small, mask=mask))


def _if_small(function: Pairwise | None) -> Pairwise | None:
    arrays = function.whole.closed_over if function else ()
    return None if any(one.aval.size > _LARGEST_ARRAY for one in arrays) else function


def describe(case: Route) -> str:
    """The same on every host of a job."""
    facts = {name: value for name, value in vars(case.problem).items() if name != "target"}
    return f"{case.branches} {case.tuned} {facts}"


def run(case: Route) -> str:
    """What is wrong, or nothing."""
    problem, formula = case.problem, case.problem.formula
    # With a function, the two parts of a gradient may cancel, and rounding would pass for a fault.
    denominator_gradient = 0.5 if formula.score_function or formula.mask_function else 1.0
    expected = trial.expected(problem, denominator_gradient=denominator_gradient)

    attend = _as_a_later_layer(
        functools.partial(trial.both_passes, case, denominator_gradient=denominator_gradient)
    )

    # Settings that the user has made global hold in this thread too.
    with (
        jax.default_device(jax.local_devices()[0]),
        usual_promotion(),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        sample, forward = (
            trial.sample_for(problem),
            jax.jit(functools.partial(trial.forward_pass, case)),
        )
        for name, mask in trial.masks_for(problem):
            dropout = None
            if formula.dropout_rate:
                dropout, fault = _dropout(problem, forward, sample, mask)
                if fault:
                    return f"with {name}, {fault}"
            wanted = expected(sample, mask, dropout)
            if not all(np.isfinite(one).all() for one in jax.tree.leaves(wanted)):
                continue  # a user's function is not defined on the made-up arrays
            for how, given in _with_and_without_nan(sample, mask, problem):
                if fault := trial.fault(attend(given, mask), wanted):
                    return f"with {name}{how}, {fault}"
    return ""


def _as_a_later_layer(attend: _Attend) -> _Attend:
    """Runs `attend` as the second turn of a loop, as a scanned model runs its second layer.

    Wherever the job's flags allow it, XLA records the first turn into a command buffer, and replays
    that for the second. The first has another mask, and fills the kernel's buffers with NaN.
    """

    # A job has other work around its attention, so for it no command buffer is too short.
    @functools.partial(jax.jit, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    def loop(sample: Sample, turns: Any) -> Results:
        def layer(turn: Any) -> Results:
            query, d_out, mask = turn
            return attend(sample._replace(query=query, d_out=d_out), mask)

        results: Results = jax.lax.map(layer, turns)
        return results

    def second_turn(sample: Sample, mask: Mask) -> Results:
        with_rows_swapped = jax.tree.map(lambda rows: rows[::-1], mask)
        first = _not_a_number(sample.query), _not_a_number(sample.d_out), with_rows_swapped
        second = sample.query, sample.d_out, mask
        turns = jax.tree.map(lambda *both: np.stack(both), first, second)
        # Fresh memory holds zeros, which would hide a buffer that neither turn writes.
        jax.device_put(np.full(2**24, 0xFF, np.uint8)).block_until_ready().delete()
        results: Results = jax.tree.map(lambda both: both[1], loop(sample, turns))
        return results

    return second_turn


def _dropout(problem: Problem, forward: Any, sample: Sample, mask: Mask) -> tuple[Any, str]:
    """What the kernel multiplies each probability by, and what is wrong with that.

    With unit vectors for values, the output is a slice of the probabilities that it kept.
    """

    def kept(seeds: Any, first: int) -> Any:
        units = np.eye(problem.kv_len, problem.value_size, -first, sample.value.dtype)[:, None]
        given = sample._replace(value=np.broadcast_to(units, sample.value.shape), seeds=seeds)
        return np.asarray(forward(given, mask)["out"], np.float32) > 0

    slices = [kept(sample.seeds, first) for first in range(0, problem.kv_len, problem.value_size)]
    factors = np.concatenate(slices, axis=3)[..., : problem.kv_len].swapaxes(1, 2)
    again, rate = kept(sample.seeds + 1, 0)[slices[0]], problem.formula.dropout_rate
    dropped = again.size - np.count_nonzero(again)
    is_off = abs(dropped - rate * again.size) > 6 * (rate * (1 - rate) * again.size) ** 0.5 + 3
    fault = (
        f"it drops {dropped / again.size:.2f} of the probabilities, not {rate:g}" if is_off else ""
    )
    return factors.astype(np.float32) / (1 - rate), fault


def _with_and_without_nan(
    sample: Sample, mask: Mask, problem: Problem
) -> Iterator[tuple[str, Sample]]:
    yield "", sample
    unseen = analysis.find_unused_keys(mask, problem.batch, *problem.lengths)
    if unseen is not None and (slots := np.asarray(unseen).all(axis=1)[..., None, None]).any():

        def spoilt(rows: Any) -> Any:
            is_by_slot = rows.shape[:2] == sample.key.shape[:2] and rows.dtype != np.int8
            return np.where(slots, rows.dtype.type(np.nan), rows) if is_by_slot else rows

        cached = {
            name: getattr(sample, name) for name in ("key", "value", "key_scale", "value_scale")
        }
        yield " and NaN in the padding", sample._replace(**jax.tree.map(spoilt, cached))


def use_the_device() -> None:
    """Raises if the device no longer works."""
    with jax.transfer_guard("allow"):
        jax.device_put(np.zeros(1, np.float32), jax.local_devices()[0]).block_until_ready()


def _not_a_number(like: Any) -> Any:
    return np.full(like.shape, np.nan, like.dtype)
