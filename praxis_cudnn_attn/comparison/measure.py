"""Runs three versions of a model on the same batches, and judges the fused one.

The stock model in float32 gives the right answer. The stock model in the job's dtype shows how
large an error rounding may cause, and so sets the limit on the error of the fused model.
"""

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
_NUDGE = 2**-6  # the relative change of each weight

# Takes variables and a batch. Returns each array that is to be compared, by name.
type Run = Callable[[Any, Any], dict[str, jax.Array]]
# Takes a line that reports progress.
type Say = Callable[[str], None]
# Builds a model from a config, JAX's matmul precision, and whether it is a reference (not fused).
type Build[M] = Callable[[Any, str | None, bool], M]


class Model(Protocol):
    """What this module needs of a model that a `Build` returns."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the variables, by name."""


@dataclasses.dataclass(frozen=True)
class Models[M]:
    """The three versions of a model, or of something that each of them has."""

    float32: M
    stock: M
    fused: M
    dtype: Any  # the least precise one in which the fused model computes

    @staticmethod
    def create[B: Model](fused: Any, stock: Any, dtype: Any, build: Build[B]) -> "list[Models[B]]":
        """Builds the three versions of a model, for each precision at which it is compared.

        A float32 model is compared at full precision. On a GPU it is also compared as it trains
        by default, in TF32, which has a kernel of its own, and is then judged as a 16-bit model.

        Args:
          fused: The fused config.
          stock: The stock config.
          dtype: The dtype in which both configs compute.
          build: Turns a config into a model.
        """
        fused = variants.with_negligible_dropout(fused)
        stock = variants.with_negligible_dropout(stock)
        float32 = build(variants.with_fprop_dtype(stock, jnp.float32), "highest", True)

        def judged_in_16_bits(stock_dtype: Any, fused_precision: str | None) -> Models[B]:
            config = stock
            if stock_dtype != dtype:
                config = variants.with_fprop_dtype(stock, stock_dtype)
            return Models(
                float32=float32,
                stock=build(config, None, True),
                fused=build(fused, fused_precision, False),
                dtype=stock_dtype,
            )

        coarsest = variants.coarsest_dtype(fused, dtype)
        if coarsest != jnp.float32:
            comparisons = [judged_in_16_bits(coarsest, None)]
        else:
            exact = build(fused, "highest", False)
            comparisons = [Models(float32=float32, stock=float32, fused=exact, dtype=coarsest)]
            if current_target().platform == "cuda":
                comparisons.append(judged_in_16_bits(jnp.dtype(jnp.bfloat16), "tensorfloat32"))

        _require_the_same_variables(comparisons[0].fused, float32)
        return comparisons

    def map[Other](self, function: Callable[[M], Other]) -> "Models[Other]":
        """Applies `function` to each version, and only once if stock is the float32 version."""
        float32 = function(self.float32)
        stock = float32 if self.stock is self.float32 else function(self.stock)
        return Models(float32, stock, function(self.fused), self.dtype)


def _require_the_same_variables(fused: Model, stock: Model) -> None:
    differences = fused.shapes.items() ^ stock.shapes.items()
    if differences:
        name, _ = min(differences)
        raise ValueError(
            f"The fused model's variables are not stock Praxis's: {name} differs. "
            "A class with its own kernel and variables has nothing to be compared with."
        )


class Outcome(NamedTuple):
    """What `compare` found."""

    losses: dict[str, float | None]  # each version's mean, if it has a loss. None is not finite
    results: dict[str, Comparison]  # each array's best, over the attempts
    attempts: int


def compare(
    models: Models[Run], variables: Any, data: Sequence[Any], say: Say = lambda _: None
) -> Outcome:
    """Judges the fused model's arrays, over all the batches in `data`.

    A failure that repeats may be an unlucky rounding, so it is tried again on slightly changed
    weights. One that varies from run to run is a race, and stands.
    """
    losses, best = _measure(models, variables, data, say)
    attempts = 1
    if all_within_limits(best) or None in losses.values():
        return Outcome(losses, best, attempts)

    say("Repeating, to tell a race from an unlucky rounding")
    _, repeated = _measure(models, variables, data, say)
    if any(abs(best[name].excess - repeated[name].excess) > 1 for name in repeated):
        return Outcome(losses, best, attempts)

    while attempts < _ATTEMPTS and not all_within_limits(best):
        attempts += 1
        say("Nudging the weights, to tell a fault from an unlucky rounding")
        _, results = _measure(models, nudge_parameters(variables, attempts, _NUDGE), data, say)
        for name, result in results.items():
            best[name] = min(best[name], result, key=_rank_of_an_attempt)
    return Outcome(losses, best, attempts)


def _rank_of_an_attempt(result: Comparison) -> tuple[bool, float]:
    """Ranks a NaN first, since it is never bad luck, and then the smaller error."""
    is_finite = result.fused_error is not None
    return is_finite, result.excess


def all_within_limits(results: dict[str, Comparison]) -> bool:
    """Returns whether every array is within its limit."""
    return all(result.excess <= 1 for result in results.values())


def worst_of(comparisons: Sequence[dict[str, Comparison]]) -> dict[str, Comparison]:
    """Returns, for each array, the result that is furthest past, or nearest to, its limit."""
    return {
        name: max((results[name] for results in comparisons), key=lambda result: result.excess)
        for name in comparisons[0]
    }


def _measure(
    models: Models[Run], variables: Any, data: Sequence[Any], say: Say
) -> tuple[dict[str, float | None], dict[str, Comparison]]:
    """Makes one attempt. Returns each version's mean loss, and each array's comparison."""
    runs = {"float32": models.float32, "stock": models.stock, "fused": models.fused}
    losses: dict[str, list[float]] = {}
    totals: dict[str, Any] = {}  # for each array, the fields of `Squares`
    for number, batch in enumerate(data, 1):
        reference = None
        squares_by_version = []
        for version, run in runs.items():
            say(f"Batch {number} of {len(data)}: {version}")
            arrays = run(variables, batch)
            if LOSS in arrays:
                losses.setdefault(version, []).append(float(arrays[LOSS]))
            squares_by_version.append(jax.device_get(_squared_distances(arrays, reference)))
            if reference is None:
                reference = arrays
            sizes = {name: array.size for name, array in arrays.items()}
            del arrays  # so that only two sets of gradients are held at a time

        for name, size in sizes.items():
            sums = [squares[name] for squares in squares_by_version]
            totals[name] = totals.get(name, 0) + np.array([size, *sums])

    mean_losses = {
        version: agreement.finite_or_none(sum(values) / len(values))
        for version, values in losses.items()
    }
    squares_by_name = {name: Squares(*map(float, total)) for name, total in totals.items()}
    return mean_losses, agreement.judge(squares_by_name, models.dtype)


@jax.jit
def _squared_distances(arrays: dict[str, Any], origin: dict[str, Any] | None) -> dict[str, Any]:
    """Returns each array's sum of squared differences from `origin`'s, or from 0 without that."""
    return {
        name: jnp.sum(jnp.square(array.astype(jnp.float32) - (origin[name] if origin else 0)))
        for name, array in arrays.items()
    }


@jax.jit
def nudge_parameters(variables: Any, seed: int, size: float) -> Any:
    """Returns the variables with each parameter changed at random, by about `size` of itself."""

    def nudge(array: jax.Array) -> jax.Array:
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        noise = jax.random.normal(jax.random.key(seed), array.shape)
        return (array * (1 + size * noise)).astype(array.dtype)

    params = jax.tree.map(nudge, variables[base_layer.PARAMS])
    return type(variables)({**variables, base_layer.PARAMS: params})
