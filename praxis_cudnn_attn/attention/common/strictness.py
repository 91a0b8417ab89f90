"""Lets the package run under JAX's strict promotion settings.

A user turns those on to check their own arithmetic, but they would reject that of our kernels too.
"""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """Restores JAX's default promotion of ranks and dtypes, as a context or as a decorator.

    It is needed at each entry point, and again wherever JAX calls back later to trace something,
    such as a backward pass.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
