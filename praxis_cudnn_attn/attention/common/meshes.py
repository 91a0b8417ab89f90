"""The mesh in force, and the types that JAX gives to arrays on one.

Inside a `shard_map`, an array's type says along which mesh axes it differs between devices.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.compat.private import Private

# Pax enters its mesh with `with mesh:`, which no public call reports.
_ENTERED_MESH = Private("jax._src.mesh", "thread_resources")
# Turns `shard_map`'s checks off for a part of its body.
CHECK_VARIANCE = Private("jax._src.config", "_check_vma")


def ambient_mesh() -> Mesh | AbstractMesh | None:
    abstract = jax.sharding.get_abstract_mesh()
    if not abstract.empty:
        return abstract
    try:
        physical: Mesh = _ENTERED_MESH.get().env.physical_mesh
    except (ImportError, AttributeError) as error:
        log_once(
            logging.WARNING, f"Pax's mesh is unknown, so the compiler divides attention: {error}"
        )
        return None
    return None if physical.empty else physical


def explicit_sharding(array: Any) -> NamedSharding | None:
    """The array's sharding, if it is part of its type, as on a mesh with explicit axes."""
    sharding: NamedSharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None


def with_automatic_axes[T](
    function: Callable[..., T], explicit: NamedSharding | None, ranks: Sequence[int] | None = None
) -> Callable[..., T]:
    """Lets `function` ignore explicit axes. Its result gets the `explicit` sharding.

    With `ranks` it returns a list, in which each array has that many of the leading axes.
    """
    if explicit is None:
        return function
    shardings: Any = explicit
    if ranks is not None:
        shardings = [explicit.update(spec=jax.P(*explicit.spec[:rank])) for rank in ranks]

    def call(*arguments: Any) -> T:
        with jax.sharding.use_abstract_mesh(explicit.mesh.abstract_mesh):
            result: T = jax.sharding.auto_axes(function, out_sharding=shardings)(*arguments)
        return result

    return call


def varying_axes(arrays: Any) -> frozenset[str]:
    """Inside a `shard_map`, the mesh axes along which any of `arrays` differs between devices."""
    types = map(jax.typeof, jax.tree.leaves(arrays))
    return frozenset(axis for one in types for axis in one.manual_axis_type.varying)


def vary[T](arrays: T, axes: frozenset[str]) -> T:
    """Marks each array as differing along these axes of a `shard_map`."""

    def widen(array: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(array)))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    widened: T = jax.tree.map(widen, arrays)
    return widened


def unmarked[T](arrays: T) -> T:
    """Undoes `vary`. Where `shard_map`'s checks are off, any operation drops an array's marks."""
    plain: T = jax.tree.map(lambda array: array[None][0] if varying_axes(array) else array, arrays)
    return plain
