"""Counts the kernels that a batch's mask reaches, and the logits that they compute.

Only the analysis of the mask runs, and no attention. So this also works for a chip that is absent.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from praxis_cudnn_attn.attention.kernels import BranchName
from praxis_cudnn_attn.attention.kv_cache import Cache
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import analyse
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.types import Operands, Problem


class Reached(NamedTuple):
    """What a route does with one batch.

    Attributes:
      launches: How often one pass calls each kernel.
      logits_over_need: For each sweep whose tiles are known, the number of logits that it computes,
        divided by the number that lie within the queries' ranges of keys.
    """

    launches: dict[str, int]
    logits_over_need: dict[str, float]


def count(route: Route, mask: Mask) -> Reached:
    """Counts what `route` does with `mask`, which is canonical and is one device's share."""
    problem = route.problem
    # A score function changes no count. A mask function does, but its arrays are not known here.
    formula = dataclasses.replace(problem.formula, score_function=None, mask_function=None)
    route = route.with_problem(dataclasses.replace(problem, formula=formula))
    launches, computed_logits, needed_logits = jax.device_get(_count_on_device(route, mask))
    launches = {launch: int(calls) for launch, calls in launches.items() if calls}

    logits_over_need = {}
    if needed_logits and not (problem.formula.mask_function or problem.serving.is_mixed):
        backend = next(iter(launches)).backend if launches else route.first_backend.name
        for sweep, logits in computed_logits.get(backend, {}).items():
            logits_over_need[sweep] = float(logits / needed_logits)
    launches_by_name = {str(launch): calls for launch, calls in launches.items()}
    return Reached(launches_by_name, logits_over_need)


@functools.partial(jax.jit, static_argnums=0)
def _count_on_device(route: Route, mask: Mask) -> tuple[Any, Any, Any]:
    """Returns the launches, the logits computed by backend and sweep, and the logits needed."""
    operands = _zero_operands(route.problem)
    analysis = analyse(mask, operands.extent)
    if route.is_fused:
        launches = route.prepare(mask, operands, analysis).launches(BranchName())
        share = route.make_share(mask, operands, analysis)
        # Of a backend's kernels, only one that takes any data has tiles that are known.
        last = route.branches[-1]
        computed_logits = {last.backend: last.kernel(share).visited_logits(operands)}
    else:
        launches = {}
        computed_logits = {"stock": {"both passes": jnp.float32(math.prod(operands.extent))}}
    ranges = analysis.key_ranges(mask)
    needed_logits = jnp.sum(ranges.end - ranges.start, dtype=jnp.float32)
    return launches, computed_logits, needed_logits


def _zero_operands(problem: Problem) -> Operands:
    """Returns operands of the problem's shapes. No count depends on their values."""
    query_shape = (problem.batch, problem.q_len, problem.heads, problem.head_dim)
    key_shape = (problem.batch, problem.kv_len, problem.kv_heads, problem.head_dim)
    query = jnp.zeros(query_shape, problem.dtype)
    key = jnp.zeros(key_shape, problem.dtype)
    bias = jnp.zeros((1, 1, problem.q_len, problem.kv_len)) if problem.has_bias else None
    if problem.serving.is_latent:
        cache = Cache(value_size=problem.value_size)
        return Operands(query, key, None, bias, cache=cache)  # type: ignore[arg-type]
    return Operands(query, key, key, bias)
