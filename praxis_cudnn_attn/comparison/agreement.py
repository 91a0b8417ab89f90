"""How far from float32 a fused result may be, given how far stock Praxis is."""

import dataclasses
import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

LOSS = "loss"

_TIMES_STOCK = 2.0
# The ratio of two errors of n numbers each varies by a factor of about exp(1/√n).
_DEVIATIONS = 4.0
_MOST_FOR_A_SMALL_ARRAY = 0.5  # or else a gradient of 0 could pass
# The error that is always allowed. In 16 bits it is one rounding to bfloat16. In float32 it covers
# the ReLUs whose inputs change sign through rounding.
_FLOOR_16_BIT, _FLOOR_32_BIT = 2**-8, 2**-10
# Some gradients are zero but for rounding, as a key's bias's is. Their errors are measured against
# this share of a typical gradient.
_SMALLEST_SCALE = 0.1
_WEIGHTS_OF_A_BIAS = {"b": "w", "bias": "scale"}


class Squares(NamedTuple):
    """Sums of squares over `size` numbers: of the reference, and of the two errors."""

    size: float
    reference: float
    stock: float
    fused: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Errors are root mean squares, relative to the float32 result. None means not finite."""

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
    """Judges the loss, and each gradient, of a model that computes in `dtype`."""
    floor = _FLOOR_16_BIT if jnp.dtype(dtype).itemsize == 2 else _FLOOR_32_BIT
    sizes = {name: math.sqrt(one.reference / one.size) for name, one in sums.items()}
    gradients = [size for name, size in sizes.items() if name != LOSS and 0 < size < math.inf]
    smallest = _SMALLEST_SCALE * statistics.median(gradients or [1.0])

    def one_array(name: str, one: Squares) -> Comparison:
        scale = max(sizes[name], smallest)
        stock = _error_of_stock(name, sums) / scale
        fused = math.sqrt(one.fused / one.size) / scale
        times = max(_TIMES_STOCK, math.exp(_DEVIATIONS / math.sqrt(one.size)))
        allowed = min(times * stock, max(_TIMES_STOCK * stock, _MOST_FOR_A_SMALL_ARRAY))
        errors = stock, fused, allowed + floor
        return Comparison(name, *(error if math.isfinite(error) else None for error in errors))

    return {name: one_array(name, one) for name, one in sums.items()}


def _error_of_stock(name: str, sums: Mapping[str, Squares]) -> float:
    """The root mean square. That of a bias counts as no less than that of the weights beside it.

    A bias is one more row of those weights. In a key's, stock's roundings cancel and a kernel's do
    not, which no model feels.
    """
    folder, _, own = name.rpartition("/")
    names = [name]
    if own in _WEIGHTS_OF_A_BIAS:
        names.append(f"{folder}/{_WEIGHTS_OF_A_BIAS[own]}")
    return max(math.sqrt(sums[one].stock / sums[one].size) for one in names if one in sums)
