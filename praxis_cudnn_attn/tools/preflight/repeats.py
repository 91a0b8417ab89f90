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
_TOKENS = 8192
_TOKENS_WITH_A_SQUARE = 4096  # with a T×S bias or mask
_TOKENS_ON_A_CPU = 256
# cuDNN adds up the queries' gradient in no fixed order, which can move a last bit.
_ROUNDINGS = 2


@dataclasses.dataclass(frozen=True)
class Repeat:
    """How much one backend's results varied between runs on the same data."""

    backend: str
    tokens: int
    runs: int
    variation: float | None  # of the worst element, against its array's largest. None is not finite
    allowed: float

    @property
    def passed(self) -> bool:
        """Whether they varied by no more than rounding."""
        return self.variation is not None and self.variation <= self.allowed


def run_repeatedly(choices: Iterable[Choice]) -> Iterator[Repeat]:
    """Runs both passes of each distinct fused call several times, and yields how they varied."""
    backends = {
        _on_a_long_row(choice.route): choice.expected_backend
        for choice in choices
        if choice.is_fused
    }
    for route, backend in backends.items():
        problem = route.problem
        sample = jax.device_put(trial.sample_for(problem))
        attend = jax.jit(functools.partial(trial.both_passes, route))
        variations = []
        for _, mask in list(trial.masks_for(problem))[:2]:
            first = attend(sample, mask)
            variations += [_variation(first, attend(sample, mask)) for _ in range(1, _RUNS)]
        worst = float(np.max(variations))
        yield Repeat(
            backend=backend,
            tokens=problem.kv_len,
            runs=_RUNS,
            variation=worst if np.isfinite(worst) else None,
            allowed=_ROUNDINGS * max(float(jnp.finfo(problem.dtype).eps), 2**-20),
        )


def _on_a_long_row(route: Route) -> Route:
    """Resizes a route's problem to one long row, with at most 16 key heads."""
    problem = route.problem
    if jax.default_backend() == "cpu":
        tokens = _TOKENS_ON_A_CPU
    elif problem.has_bias or problem.mask.dense is not None:
        tokens = _TOKENS_WITH_A_SQUARE
    else:
        tokens = _TOKENS
    kv_heads = min(problem.kv_heads, 16)
    heads = kv_heads * problem.heads // problem.kv_heads
    problem = problem.resized(batch=1, q_len=tokens, kv_len=tokens, heads=heads, kv_heads=kv_heads)
    return route.with_problem(problem)


@jax.jit
def _variation(first: object, again: object) -> jax.Array:
    """Returns the largest difference between two results, relative to its array's largest value."""

    def relative_difference(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.abs(a - b).max() / (jnp.abs(a).max() + jnp.finfo(jnp.float32).tiny)

    differences = jax.tree.map(relative_difference, first, again)
    return jnp.stack(jax.tree.leaves(differences)).max()
