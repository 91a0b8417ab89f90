"""Meshes of CPU devices, or of compile-only ones."""

import math

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def mesh(devices=None, **sizes):
    chosen = (devices or jax.devices())[: math.prod(sizes.values())]
    return Mesh(np.reshape(chosen, tuple(sizes.values())), tuple(sizes))


def rows_on(devices=None, *, data=1, seq=1, model=1):
    """The sharding of a `[B,T,N,H]` array."""
    grid = mesh(devices, data=data, seq=seq, model=model)
    return NamedSharding(grid, PartitionSpec("data", "seq", "model"))
