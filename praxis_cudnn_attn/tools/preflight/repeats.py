"""Runs a long backward pass again and again. A race in a kernel shows as results that vary."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn.attention.checks import trial
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.selection import Choice

_RUNS = 5
# On an accelerator, enough tiles to keep every multiprocessor busy for a while.
_TOKENS, _TOKENS_WITH_A_SQUARE, _TOKENS_ON_A_CPU = 8192, 4096, 256
# cuDNN adds up the queries' gradient in no fixed order, which can move a last bit.
_ROUNDINGS = 2


@dataclasses.dataclass(frozen=True)
class Repeat:
    backend: str
    tokens: int
    runs: int
    variation: float | None  # of the worst element, against its array's largest. None is not finite
    allowed: float

    @property
    def passed(self) -> bool:
        return self.variation is not None and self.variation <= self.allowed


def of(choices: Iterable[Choice]) -> Iterator[Repeat]:
    routes = {_long(one.route): one.expected_backend for one in choices if one.is_fused}
    for route, backend in routes.items():
        problem = route.problem
        sample = jax.device_put(trial.sample_for(problem))
        attend, variations = jax.jit(functools.partial(trial.both_passes, route)), []
        for _, mask in list(trial.masks_for(problem))[:2]:
            first = attend(sample, mask)
            variations += [_variation(first, attend(sample, mask)) for _ in range(1, _RUNS)]
        worst = float(np.max(variations))
        allowed = _ROUNDINGS * max(float(jnp.finfo(problem.dtype).eps), 2**-20)
        yield Repeat(backend, problem.kv_len, _RUNS, worst if np.isfinite(worst) else None, allowed)


def _long(route: Route) -> Route:
    problem = route.problem
    tokens = (
        _TOKENS_WITH_A_SQUARE if problem.has_bias or problem.mask.dense is not None else _TOKENS
    )
    if jax.default_backend() == "cpu":
        tokens = _TOKENS_ON_A_CPU
    kv_heads = min(problem.kv_heads, 16)
    sizes = {"heads": kv_heads * problem.heads // problem.kv_heads, "kv_heads": kv_heads}
    problem = problem.resized(batch=1, q_len=tokens, kv_len=tokens, **sizes)
    return route.with_problem(problem)


@jax.jit
def _variation(first: object, again: object) -> jax.Array:
    def of_array(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.abs(a - b).max() / (jnp.abs(a).max() + jnp.finfo(jnp.float32).tiny)

    return jnp.stack(jax.tree.leaves(jax.tree.map(of_array, first, again))).max()
