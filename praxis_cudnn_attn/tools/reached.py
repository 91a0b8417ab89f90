"""What a batch's own mask makes a backend do. The backend's analysis runs, and no attention."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from praxis_cudnn_attn.attention.kernels import Launch
from praxis_cudnn_attn.attention.kv_cache import Cache
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import analyse
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.types import Operands


class Reached(NamedTuple):
    launches: dict[str, int]  # the calls of each kernel in one pass
    logits_over_need: dict[str, float]  # for each sweep, where its tiles are known


def count(route: Route, mask: Mask) -> Reached:
    """`mask` is canonical, and is that of one device's share."""
    problem = route.problem
    # A score function changes no count. A mask function does, but its arrays are not known here.
    formula = dataclasses.replace(problem.formula, score_function=None, mask_function=None)
    route = route.with_problem(dataclasses.replace(problem, formula=formula))
    launches, computed, needed = jax.device_get(_count(route, mask))
    launches = {launch: int(calls) for launch, calls in launches.items() if calls}
    ran = (launch.backend for launch in launches)
    is_known = needed and not (problem.formula.mask_function or problem.serving.is_mixed)
    sweeps = computed.get(next(ran, route.first.name), {}) if is_known else {}
    by_name = {str(launch): calls for launch, calls in launches.items()}
    return Reached(by_name, {name: float(logits / needed) for name, logits in sweeps.items()})


@functools.partial(jax.jit, static_argnums=0)
def _count(route: Route, mask: Mask) -> tuple[Any, Any, Any]:
    problem = route.problem
    query, key = (
        jnp.zeros((problem.batch, size, heads, problem.head_dim), problem.dtype)
        for size, heads in ((problem.q_len, problem.heads), (problem.kv_len, problem.kv_heads))
    )
    bias = jnp.zeros((1, 1, problem.q_len, problem.kv_len)) if problem.has_bias else None
    operands = Operands(query, key, key, bias)
    if problem.serving.is_latent:
        operands = Operands(query, key, None, bias, cache=Cache(value_size=problem.value_size))  # type: ignore[arg-type]
    analysis = analyse(mask, operands.extent)
    launches, computed = {}, {"stock": {"both passes": jnp.float32(math.prod(operands.extent))}}
    if route.is_fused:
        launches = route.prepare(mask, operands, analysis).launches(Launch())
        share = route.share(mask, operands, analysis)
        # Of a backend's kernels, only one that takes any data has tiles that are known.
        last = route.branches[-1]
        computed = {last.backend: last.kernel(share).visited_logits(operands)}
    ranges = analysis.key_ranges(mask)
    return launches, computed, jnp.sum(ranges.end - ranges.start, dtype=jnp.float32)
