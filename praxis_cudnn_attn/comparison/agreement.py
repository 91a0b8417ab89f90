"""Sets the limit on a fused model's error, from the error of stock Praxis.

Both errors are measured against the stock model in float32. The fused model passes if its error
is at most about twice that of the stock model.
"""

import dataclasses
import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

LOSS = "loss"  # the name of the loss among the arrays that are compared

_TIMES_STOCK = 2.0
# The ratio of two errors of n numbers each varies by a factor of about exp(1/√n). So a small array
# gets a wider limit, of this many standard deviations.
_DEVIATIONS = 4.0
_WIDEST_FOR_A_SMALL_ARRAY = 0.5  # with no such bound, a gradient of 0 could pass
# The errors that are always allowed.
_FLOOR_16_BIT = 2**-8  # one rounding to bfloat16
_FLOOR_32_BIT = 2**-10  # covers the ReLUs whose inputs change sign through rounding
# Some gradients are zero but for rounding, such as that of the keys' bias. Their errors are
# measured against this share of a typical gradient.
_SMALLEST_SCALE = 0.1
# For each name that Praxis gives a bias, the name of the weights in the same layer.
_WEIGHTS_OF_A_BIAS = {"b": "w", "bias": "scale"}


class Squares(NamedTuple):
    """One array's sums of squares, from which its errors are worked out."""

    size: float  # how many numbers each sum covers
    reference: float  # of the float32 result
    stock: float  # of the stock model's difference from that
    fused: float  # of the fused model's difference from that


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The two models' errors in one array, and the limit on the fused model's.

    Each is a root mean square, relative to the float32 result. None means that it is not finite.
    """

    name: str
    stock_error: float | None
    fused_error: float | None
    allowed_error: float | None

    @property
    def excess(self) -> float:
        """The fused error as a multiple of the allowed one. Above 1, the comparison fails."""
        if self.fused_error is None or self.allowed_error is None:
            return math.inf
        return self.fused_error / self.allowed_error


def judge(sums: Mapping[str, Squares], dtype: Any) -> dict[str, Comparison]:
    """Returns the errors and the limit for each named array of a model that computes in `dtype`."""
    floor = _FLOOR_16_BIT if jnp.dtype(dtype).itemsize == 2 else _FLOOR_32_BIT
    magnitudes = {
        name: math.sqrt(squares.reference / squares.size) for name, squares in sums.items()
    }
    smallest_scale = _SMALLEST_SCALE * _typical_gradient(magnitudes)

    comparisons = {}
    for name, squares in sums.items():
        scale = max(magnitudes[name], smallest_scale)
        stock_error = _absolute_stock_error(name, sums) / scale
        fused_error = math.sqrt(squares.fused / squares.size) / scale
        allowed_error = _limit(stock_error, squares.size) + floor
        comparisons[name] = Comparison(
            name=name,
            stock_error=finite_or_none(stock_error),
            fused_error=finite_or_none(fused_error),
            allowed_error=finite_or_none(allowed_error),
        )
    return comparisons


def finite_or_none(number: float) -> float | None:
    """Returns the number, or None in the place of NaN or infinity."""
    return number if math.isfinite(number) else None


def _typical_gradient(magnitudes: Mapping[str, float]) -> float:
    """Returns the median of the gradients' magnitudes that are positive and finite, or else 1."""
    usable = [size for name, size in magnitudes.items() if name != LOSS and 0 < size < math.inf]
    return statistics.median(usable) if usable else 1.0


def _limit(stock_error: float, size: float) -> float:
    """Returns the error that the stock model's error justifies, in an array of `size` numbers."""
    factor = max(_TIMES_STOCK, math.exp(_DEVIATIONS / math.sqrt(size)))
    widest = max(_TIMES_STOCK * stock_error, _WIDEST_FOR_A_SMALL_ARRAY)
    return min(factor * stock_error, widest)


def _absolute_stock_error(name: str, sums: Mapping[str, Squares]) -> float:
    """Returns the root mean square of the stock model's error in an array.

    For a bias it returns at least the error of the same layer's weights, since a bias acts as one
    more row of those. In the gradient of the keys' bias, stock's rounding errors cancel and a
    kernel's do not, and that makes no difference to a model.
    """

    def error(squares: Squares) -> float:
        return math.sqrt(squares.stock / squares.size)

    layer, _, parameter = name.rpartition("/")
    if parameter in _WEIGHTS_OF_A_BIAS:
        weights = f"{layer}/{_WEIGHTS_OF_A_BIAS[parameter]}"
        if weights in sums:
            return max(error(sums[name]), error(sums[weights]))
    return error(sums[name])
