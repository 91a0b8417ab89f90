"""The mesh in force, which of its axes are ours to use, and the types of arrays on it.

Inside a `shard_map`, an array's type says along which mesh axes it differs between devices.
"""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.compat.private import Private

# Pax enters its mesh with `with mesh:`, which no public call reports.
_ENTERED_MESH = Private("jax._src.mesh", "thread_resources")
# Turns `shard_map`'s checks off for a part of its body.
CHECK_VARIANCE = Private("jax._src.config", "_check_vma")
# They tell which explicit axes the `vmap`s around a call have taken, and hide those for a while.
_AXIS_NAMES = Private("jax._src.core", "get_axis_env")
_WITHOUT_NAMES = Private("jax._src.core", "remove_explicit_mesh_axis_names")

type Axes = tuple[str, ...]


class MeshAxes(NamedTuple):
    """Who controls each axis of a mesh, at this point of a program. Each is in one of these."""

    manual: Axes  # a caller's `shard_map`, so that our arrays are already shares
    mapped: Axes  # a caller's `vmap`, whose examples it divides
    explicit: Axes  # we do, and an array's type says how it lies along them
    automatic: Axes  # we do, and only the compiler knows how an array lies

    @classmethod
    def of(cls, mesh: Mesh | AbstractMesh) -> "MeshAxes":
        manual = jax.sharding.get_abstract_mesh().manual_axes
        mapped = _taken_by_vmap()
        others = [name for name in mesh.axis_names if name not in (*manual, *mapped)]
        return cls(
            manual=tuple(name for name in mesh.axis_names if name in manual),
            mapped=tuple(name for name in mesh.axis_names if name in mapped),
            explicit=tuple(name for name in others if name in mesh.explicit_axes),
            automatic=tuple(name for name in others if name not in mesh.explicit_axes),
        )

    @property
    def ours(self) -> Axes:
        return self.explicit + self.automatic

    @property
    def are_all_manual(self) -> bool:
        return bool(self.manual) and not (self.ours or self.mapped)


def _taken_by_vmap() -> frozenset[str]:
    return _AXIS_NAMES.get()().explicit_mesh_axis_names if _AXIS_NAMES.exists() else frozenset()


def with_mapped_axes_free() -> contextlib.AbstractContextManager[None]:
    """Lets a `shard_map` span the axes that a `vmap` took, once those have been made automatic."""
    mapped = _taken_by_vmap()
    return _WITHOUT_NAMES.get()(tuple(mapped)) if mapped else contextlib.nullcontext()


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
    if not sharding.mesh.explicit_axes:
        return None
    return sharding.update(spec=jax.P(*sharding.spec.partitions))  # without any `reduced` axes


def with_automatic_axes[T](
    function: Callable[..., T], explicit: NamedSharding | None, axes: Sequence[str]
) -> Callable[..., T]:
    """Lets `function` ignore explicit axes.

    It returns a list of arrays, whose axes have these letters. `explicit` is for "btnv".
    """
    if explicit is None:
        return function
    mesh = explicit.mesh.abstract_mesh
    by_letter = dict(zip("btnv", explicit.spec, strict=True))
    shardings = [explicit.update(spec=jax.P(*map(by_letter.get, letters))) for letters in axes]
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    if mesh.manual_axes:
        # JAX cannot stack a scan's residuals if they have another mesh than the `shard_map` around
        # it. So none is kept, and outside a scan XLA merges the repeated work with the first.
        automatic = jax.checkpoint(automatic, prevent_cse=False)

    def call(*arguments: Any) -> T:
        with jax.sharding.use_abstract_mesh(mesh):
            result: T = automatic(*arguments)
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
