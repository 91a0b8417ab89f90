"""Lets a compiled program hand values to Python as it runs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def reporting(array: Array, listener: Callable[[Any], None], report: Any) -> Array:
    """The same array. A program that computes it also gives `report` to `listener`.

    `jax.debug.callback` would be simpler, but Flax's `scan` refuses one that reads its carry.
    """

    def listen(report: Any) -> np.bool_:
        listener(report)
        return np.True_

    answer = jax.ShapeDtypeStruct((), bool)
    report = jax.lax.stop_gradient(report)
    was_heard = jax.pure_callback(listen, answer, report, vmap_method="sequential")
    return jnp.where(was_heard, array, jnp.nan)
