"""Runs the three versions of a model on the same batches, and judges the fused one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from praxis import base_layer

from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.comparison import agreement, variants
from praxis_cudnn_attn.comparison.agreement import LOSS, Comparison, Squares

# A rounding error can flip a ReLU or an expert's routing, and so change a gradient by a lot. That
# goes away when the weights are changed slightly, and a real fault does not. So we try again.
_ATTEMPTS = 3
_NUDGE = 2**-6

# Takes variables and a batch. Returns each array that is to be compared, by name.
type Run = Callable[[Any, Any], dict[str, jax.Array]]
type Say = Callable[[str], None]
# Takes a config, JAX's matmul precision, and whether the model is a reference.
type Build[M] = Callable[[Any, str | None, bool], M]


class Model(Protocol):
    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the variables, by name."""


@dataclasses.dataclass(frozen=True)
class Models[M]:
    """The three versions of a model, or of something that each of them has."""

    float32: M
    stock: M
    fused: M
    dtype: Any  # the least precise one in which the fused model computes

    @staticmethod
    def of[B: Model](fused: Any, stock: Any, dtype: Any, build: Build[B]) -> "list[Models[B]]":
        """The comparisons that a model needs. `dtype` is the configs' own.

        A float32 model is compared at full precision. On a GPU it is also compared as it trains
        by default, in TF32, which has a kernel of its own, and is then judged as a 16-bit model.
        """
        fused, stock = variants.dropping_nothing(fused), variants.dropping_nothing(stock)
        float32 = build(variants.in_dtype(stock, jnp.float32), "highest", True)

        def in_16_bits(coarsest: Any, precision: str | None) -> Models[B]:
            coarse = stock if coarsest == dtype else variants.in_dtype(stock, coarsest)
            built = build(coarse, None, True), build(fused, precision, False)
            return Models(float32, *built, coarsest)

        coarsest = variants.coarsest_dtype(fused, dtype)
        if coarsest != jnp.float32:
            found = [in_16_bits(coarsest, None)]
        else:
            found = [Models(float32, float32, build(fused, "highest", False), coarsest)]
            if current_target().platform == "cuda":
                found.append(in_16_bits(jnp.dtype(jnp.bfloat16), "tensorfloat32"))
        if different := found[0].fused.shapes.items() ^ float32.shapes.items():
            raise ValueError(
                f"The fused model's variables are not stock Praxis's: {min(different)[0]} differs. "
                "A class with its own kernel and variables has nothing to be compared with."
            )
        return found

    def map[Other](self, make: Callable[[M], Other]) -> "Models[Other]":
        float32 = make(self.float32)
        stock = float32 if self.stock is self.float32 else make(self.stock)
        return Models(float32, stock, make(self.fused), self.dtype)


class Outcome(NamedTuple):
    losses: dict[str, float | None]  # by version, if they have one. None is not finite
    results: dict[str, Comparison]  # each array's best, over the attempts
    attempts: int


def compare(
    models: Models[Run], variables: Any, data: Sequence[Any], say: Say = lambda _: None
) -> Outcome:
    """Judges the fused model's arrays, over all of these batches."""
    losses, sums = _measure(models, variables, data, say)
    best, attempts = agreement.judge(sums, models.dtype), 1
    if passes(best) or None in losses.values():
        return Outcome(losses, best, attempts)
    say("Repeating, to tell a race from an unlucky rounding")
    repeated = agreement.judge(_measure(models, variables, data, say)[1], models.dtype)
    if any(abs(best[name].excess - one.excess) > 1 for name, one in repeated.items()):
        return Outcome(losses, best, attempts)
    while attempts < _ATTEMPTS and not passes(best):
        attempts += 1
        say("Nudging the weights, to tell a fault from an unlucky rounding")
        _, sums = _measure(models, nudged(variables, attempts, _NUDGE), data, say)
        for name, again in agreement.judge(sums, models.dtype).items():
            # A NaN is never bad luck.
            best[name] = min(best[name], again, key=lambda x: (x.fused_error is not None, x.excess))
    return Outcome(losses, best, attempts)


def passes(results: dict[str, Comparison]) -> bool:
    return all(one.excess <= 1 for one in results.values())


def worst_of(comparisons: Sequence[dict[str, Comparison]]) -> dict[str, Comparison]:
    """For each array, the result that is furthest past, or nearest to, its limit."""
    return {
        name: max((results[name] for results in comparisons), key=lambda one: one.excess)
        for name in comparisons[0]
    }


def _measure(
    models: Models[Run], variables: Any, data: Sequence[Any], say: Say
) -> tuple[dict[str, float | None], dict[str, Squares]]:
    losses: dict[str, list[float]] = {}
    sums: dict[str, Any] = {}
    for number, batch in enumerate(data, 1):
        squares, reference = [], None
        for label in ("float32", "stock", "fused"):
            say(f"Batch {number} of {len(data)}: {label}")
            # Only two sets of gradients are held at a time.
            result = getattr(models, label)(variables, batch)
            if LOSS in result:
                losses.setdefault(label, []).append(float(result[LOSS]))
            squares.append(jax.device_get(_squared_distances(result, reference)))
            reference = reference or result
            sizes = {name: array.size for name, array in result.items()}
            del result
        for name, size in sizes.items():
            sums[name] = sums.get(name, 0) + np.array([size, *(one[name] for one in squares)])
    means = {label: sum(values) / len(values) for label, values in losses.items()}
    finite = {label: mean if np.isfinite(mean) else None for label, mean in means.items()}
    return finite, {name: Squares(*map(float, total)) for name, total in sums.items()}


@jax.jit
def _squared_distances(result: dict[str, Any], origin: dict[str, Any] | None) -> dict[str, Any]:
    return {
        name: jnp.sum(jnp.square(array.astype(jnp.float32) - (origin[name] if origin else 0)))
        for name, array in result.items()
    }


@jax.jit
def nudged(variables: Any, seed: int, size: float) -> Any:
    """Changes each parameter at random, by about this share of itself."""

    def nudge(array: jax.Array) -> jax.Array:
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        noise = jax.random.normal(jax.random.key(seed), array.shape)
        return (array * (1 + size * noise)).astype(array.dtype)

    params = jax.tree.map(nudge, variables[base_layer.PARAMS])
    return type(variables)({**variables, base_layer.PARAMS: params})
