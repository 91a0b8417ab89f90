"""What a batch's own mask makes a backend do. The backend's analysis runs, and no attention."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from praxis_cudnn_attn.attention.backends.base import Route
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.attention.types import Operands


class Reached(NamedTuple):
    launches: dict[str, int]  # the calls of each kernel in one pass
    logits_over_need: dict[str, float]  # for each sweep, where its tiles are known


def count(route: Route, mask: Mask) -> Reached:
    """`mask` is canonical, and is that of one device's share."""
    launches, computed, needed = jax.device_get(_count(route, mask))
    launches = {launch: int(calls) for launch, calls in launches.items() if calls}
    ran = (launch.backend for launch in launches)
    sweeps = computed[next(ran, route.first.name)] if needed else {}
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
    operands = Operands(query, key, key, bias)  # a bias by distance changes no count
    launches = route.prepare(mask, operands).launches(route.first.name) if route.is_fused else {}
    computed = {one.name: one.logits_computed(route, mask, operands) for one in route.backends}
    ranges = analysis.key_ranges(mask, operands.extent)
    return launches, computed, jnp.sum(ranges.end - ranges.start, dtype=jnp.float32)
