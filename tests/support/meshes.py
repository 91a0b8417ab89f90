"""Meshes of this machine's devices, or of compile-only ones."""

import math

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def mesh(devices=None, **sizes):
    """Returns a mesh with these axes and sizes, or skips the test if there are too few devices."""
    count = math.prod(sizes.values())
    chosen = (devices or jax.devices())[:count]
    if len(chosen) < count:
        pytest.skip(f"it needs {count} devices")
    return Mesh(np.reshape(chosen, tuple(sizes.values())), tuple(sizes))


def rows_on(devices=None, *, data=1, seq=1, model=1):
    """Returns the sharding of a `[B,T,N,H]` array on a new mesh with these sizes."""
    grid = mesh(devices, data=data, seq=seq, model=model)
    return NamedSharding(grid, PartitionSpec("data", "seq", "model"))
