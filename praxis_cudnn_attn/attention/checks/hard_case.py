"""The self-check's test case: a small call like the job's, which is compared with the reference.

The case is made hard on purpose. Its rows end inside a tile, most of cuDNN's slots for documents
stay empty, and it runs both with and without NaN in the keys that no query sees.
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

# Both are longer than any tile, and not a multiple of any tile size.
_SHORT_ROW = 200
_LONG_ROW = 296
_CACHE_LENGTH = 1100  # long enough that several programs split it
_LARGEST_PAGE = 4096
# In a narrow window some gradients are 0, and rounding would pass for a fault.
_LEFT_WINDOW = 70
_RIGHT_WINDOW = 45
_KNOWN_OFFSET = 40
# A function that closes over a larger array is left out, since the case must be quick to make.
_LARGEST_ARRAY = 2**24


def cases_for_route(route: Route) -> Iterator[Route]:
    """Yields the cases that check a job's route: the same branches, for a small problem.

    There is one case, and a second one for a causal mask on a ring of devices.
    """
    problem = route.problem
    small = _with_small_sizes(problem)
    mask = _with_a_medium_window(small.mask)
    small = dataclasses.replace(
        small,
        mask=mask,
        formula=_formula_to_check(problem.formula),
        options=Options(route.first_backend.name),  # the usual slots, of which most stay empty
        preferred_slots=None,
        sequence_is_sharded=False,
    )
    if problem.known_offset:
        small = dataclasses.replace(small, known_offset=_KNOWN_OFFSET)
    yield route.with_problem(small)

    if problem.on_ring and mask.causal and mask.q_offset is None:
        # On a ring, the keys of earlier shards are attended to without the causal mask.
        mask = dataclasses.replace(mask, causal=False, prefix=None)
        yield route.with_problem(dataclasses.replace(small, mask=mask))


def _with_small_sizes(problem: Problem) -> Problem:
    """Returns the problem with two short rows and at most two key heads.

    It keeps the query heads for each key head, and whether the queries or the keys are longer.
    """
    q_len = _LONG_ROW if problem.q_len > problem.kv_len else _SHORT_ROW
    kv_len = _LONG_ROW if problem.kv_len > problem.q_len else _SHORT_ROW
    if problem.is_decoding:
        q_len = problem.q_len
        kv_len = _CACHE_LENGTH
    elif problem.serving.is_mixed:
        kv_len = _CACHE_LENGTH

    group = problem.heads // problem.kv_heads
    kv_heads = min(problem.kv_heads, 2)
    page_size = min(problem.page_size, _LARGEST_PAGE)
    return problem.resized(
        batch=2,
        q_len=q_len,
        kv_len=round_up(kv_len, page_size or 1),
        page_size=page_size,
        heads=kv_heads * group,
        kv_heads=kv_heads,
    )


def _with_a_medium_window(mask: Mask) -> Mask:
    """Resizes any window to suit short rows, but keeps an open side and a right side of 0."""
    if not mask.window:
        return mask
    left, right = mask.window
    if left is not None:
        left = _LEFT_WINDOW
    if right:
        right = _RIGHT_WINDOW
    return dataclasses.replace(mask, window=(left, right))


def _formula_to_check(formula: Formula) -> Formula:
    """Returns the job's scale, dropout and functions, with any cap set to suit the made-up data."""
    cap = formula.logit_cap
    if cap:
        # It must bend the logits, but not flatten what a score function makes of made-up arrays.
        cap = max(cap, 50.0) if formula.score_function else 3.0
    return Formula(
        scale=formula.scale,
        logit_cap=cap,
        dropout_rate=formula.dropout_rate,
        score_function=_drop_if_too_large(formula.score_function),
        mask_function=_drop_if_too_large(formula.mask_function),
    )


def _drop_if_too_large(function: Pairwise | None) -> Pairwise | None:
    """Returns the function, or None if it closes over an array that is too large to make up."""
    if function is None:
        return None
    sizes = (variable.aval.size for variable in function.whole.closed_over)
    return None if any(size > _LARGEST_ARRAY for size in sizes) else function


def describe(case: Route) -> str:
    """Returns the text that identifies a case. It is the same on every host of a job."""
    facts = {name: value for name, value in vars(case.problem).items() if name != "target"}
    return f"{case.branches} {case.tuned} {facts}"


def run(case: Route) -> str:
    """Runs a case on the first local device. Returns what is wrong, or "" if nothing is."""
    # Settings that the user has made global hold in the self-check's thread too.
    with (
        jax.default_device(jax.local_devices()[0]),
        usual_promotion(),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        return _first_fault(case)


def _first_fault(case: Route) -> str:
    """Compares the kernel with the reference on each of the problem's masks, until one fails."""
    problem = case.problem
    formula = problem.formula
    # With a function, the two parts of a gradient may cancel, and rounding would pass for a fault.
    denominator_gradient = 0.5 if formula.score_function or formula.mask_function else 1.0
    expected = trial.reference_passes(problem, denominator_gradient=denominator_gradient)
    attend = _as_a_later_layer(
        functools.partial(trial.both_passes, case, denominator_gradient=denominator_gradient)
    )
    forward = jax.jit(functools.partial(trial.forward_pass, case))
    sample = trial.sample_for(problem)

    for mask_name, mask in trial.masks_for(problem):
        dropout = None
        if formula.dropout_rate:
            dropout, fault = _read_dropout(problem, forward, sample, mask)
            if fault:
                return f"with {mask_name}, {fault}"

        wanted = expected(sample, mask, dropout)
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(wanted)):
            continue  # a user's function is not defined on the made-up arrays

        for remark, variant in _with_and_without_nan(sample, mask, problem):
            fault = trial.describe_fault(attend(variant, mask), wanted)
            if fault:
                return f"with {mask_name}{remark}, {fault}"
    return ""


def _as_a_later_layer(attend: _Attend) -> _Attend:
    """Wraps `attend` to run as the second turn of a loop, as a scanned model's second layer does.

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
        mask_with_rows_swapped = jax.tree.map(lambda rows: rows[::-1], mask)
        first = _nans_like(sample.query), _nans_like(sample.d_out), mask_with_rows_swapped
        second = sample.query, sample.d_out, mask
        turns = jax.tree.map(lambda *both: np.stack(both), first, second)
        _leave_nans_in_free_memory()
        results: Results = jax.tree.map(lambda both: both[1], loop(sample, turns))
        return results

    return second_turn


def _nans_like(array: Any) -> Any:
    return np.full(array.shape, np.nan, array.dtype)


def _leave_nans_in_free_memory() -> None:
    """Fills and frees some device memory. Fresh memory's zeros would hide an unwritten buffer."""
    all_bits_set = np.full(2**24, 0xFF, np.uint8)
    jax.device_put(all_bits_set).block_until_ready().delete()


def _read_dropout(
    problem: Problem, forward: _Attend, sample: Sample, mask: Mask
) -> tuple[Any, str]:
    """Finds out which probabilities the kernel drops, so that the reference can drop the same.

    With unit vectors for values, the output is a slice of the probabilities after dropout.

    Returns:
      The `[B,N,T,S]` factors by which the kernel multiplies the probabilities, and what is wrong
      with the share that it drops, or "".
    """
    rate = problem.formula.dropout_rate

    def is_kept(seeds: Any, first_key: int) -> Any:
        """Returns `[B,T,N,V]` flags, for the V keys from `first_key` on."""
        units = np.eye(problem.kv_len, problem.value_size, k=-first_key, dtype=sample.value.dtype)
        value = np.broadcast_to(units[:, None], sample.value.shape)
        out = forward(sample._replace(value=value, seeds=seeds), mask)["out"]
        return np.asarray(out, np.float32) > 0

    first_keys = range(0, problem.kv_len, problem.value_size)
    slices = [is_kept(sample.seeds, first_key) for first_key in first_keys]
    kept = np.concatenate(slices, axis=3)[..., : problem.kv_len].swapaxes(1, 2)
    factors = kept.astype(np.float32) / (1 - rate)

    # The mask gives zeros too. So the rate is measured with other seeds, and only on the
    # probabilities that were kept above, which the mask cannot have hidden.
    kept_again = is_kept(sample.seeds + 1, 0)[slices[0]]
    count = kept_again.size
    dropped = count - np.count_nonzero(kept_again)
    standard_deviation = (rate * (1 - rate) * count) ** 0.5
    if abs(dropped - rate * count) > 6 * standard_deviation + 3:
        return factors, f"it drops {dropped / count:.2f} of the probabilities, not {rate:g}"
    return factors, ""


def _with_and_without_nan(
    sample: Sample, mask: Mask, problem: Problem
) -> Iterator[tuple[str, Sample]]:
    """Yields the sample, and then a copy with NaN in the keys that no query sees, if there are any.

    Each comes with a remark for the error message.
    """
    yield "", sample

    unused_by_head = analysis.find_unused_keys(mask, problem.batch, *problem.lengths)
    if unused_by_head is None:
        return
    is_unused = np.asarray(unused_by_head).all(axis=1)[..., None, None]
    if not is_unused.any():
        return

    def with_nans(rows: Any) -> Any:
        has_an_entry_for_each_key = rows.shape[:2] == sample.key.shape[:2]
        if not has_an_entry_for_each_key or rows.dtype == np.int8:
            return rows
        return np.where(is_unused, rows.dtype.type(np.nan), rows)

    arrays = {name: getattr(sample, name) for name in ("key", "value", "key_scale", "value_scale")}
    yield " and NaN in the padding", sample._replace(**jax.tree.map(with_nans, arrays))


def use_the_device() -> None:
    """Copies one number to the first local device, which raises if that no longer works."""
    with jax.transfer_guard("allow"):
        jax.device_put(np.zeros(1, np.float32), jax.local_devices()[0]).block_until_ready()
