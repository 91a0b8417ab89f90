"""Finds the current mesh and who controls its axes, and reads how arrays are sharded on it.

An array's type can say two things about a mesh. Along explicit axes, it holds the array's sharding.
Inside a `shard_map`, it lists the axes along which the array *varies*, or differs between devices.
"""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.compat.private import Private

# Pax enters its mesh with `with mesh:`, which no public call reports.
_ENTERED_MESH = Private("jax._src.mesh", "thread_resources")
# Turns `shard_map`'s checks off for a part of its body.
CHECK_VARIANCE = Private("jax._src.config", "_check_vma")
# The first tells which explicit axes the `vmap`s around a call have taken. The second hides that.
_AXIS_NAMES = Private("jax._src.core", "get_axis_env")
_WITHOUT_NAMES = Private("jax._src.core", "remove_explicit_mesh_axis_names")

type Axes = tuple[str, ...]


class MeshAxes(NamedTuple):
    """The axes of a mesh, sorted by who controls them at this point of a program.

    Attributes:
      manual: A caller's `shard_map` does, so our arrays are already one device's shards.
      mapped: A caller's `vmap` does, and its examples are sharded along them.
      explicit: We do, and an array's type says how it is sharded along them.
      automatic: We do, and only the compiler knows how an array is sharded along them.
    """

    manual: Axes
    mapped: Axes
    explicit: Axes
    automatic: Axes

    @classmethod
    def from_mesh(cls, mesh: Mesh | AbstractMesh) -> "MeshAxes":
        """Sorts the axes of `mesh`, given the `shard_map`s and `vmap`s that are being traced."""
        manual = jax.sharding.get_abstract_mesh().manual_axes
        mapped = _axes_taken_by_vmap()
        others = [name for name in mesh.axis_names if name not in (*manual, *mapped)]
        return cls(
            manual=tuple(name for name in mesh.axis_names if name in manual),
            mapped=tuple(name for name in mesh.axis_names if name in mapped),
            explicit=tuple(name for name in others if name in mesh.explicit_axes),
            automatic=tuple(name for name in others if name not in mesh.explicit_axes),
        )

    @property
    def ours(self) -> Axes:
        """The axes along which this package may divide a call."""
        return self.explicit + self.automatic

    @property
    def are_all_manual(self) -> bool:
        """Whether a caller's `shard_map` covers the whole mesh."""
        return bool(self.manual) and not (self.ours or self.mapped)


def _axes_taken_by_vmap() -> frozenset[str]:
    if not _AXIS_NAMES.exists():
        return frozenset()
    axis_env = _AXIS_NAMES.get()()
    names: frozenset[str] = axis_env.explicit_mesh_axis_names
    return names


def a_vmap_names_its_axes() -> bool:
    """Returns whether a `vmap` around this call has an `spmd_axis_name`, as Pax's pipeline has."""
    if not _AXIS_NAMES.exists():
        return False
    axis_env = _AXIS_NAMES.get()()
    return bool(axis_env.spmd_axis_names)


def with_mapped_axes_free() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a `shard_map` may span the axes that a `vmap` has taken.

    Those axes must have been made automatic first.
    """
    mapped = _axes_taken_by_vmap()
    return _WITHOUT_NAMES.get()(tuple(mapped)) if mapped else contextlib.nullcontext()


def ambient_mesh() -> Mesh | AbstractMesh | None:
    """Returns the mesh of `jax.set_mesh` or a `shard_map`, or else of `with mesh:`, or None."""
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
    """Returns the sharding in the array's type, or None unless its mesh has explicit axes."""
    sharding: NamedSharding = jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes:
        return None
    return sharding.update(spec=jax.P(*sharding.spec.partitions))  # without any `reduced` axes


def nearest_named_sharding(sharding: Sharding, rank: int, mesh: Mesh) -> NamedSharding:
    """Says which mesh axes divide each axis of an array that the compiler has sharded.

    The compiler may split a mesh axis, as when it reshapes a projection into two heads on four
    devices. No `PartitionSpec` can say that. Such a mesh axis is given whole to the last of the
    array's axes that it divides.
    """
    slices = sharding.devices_indices_map((mesh.size,) * rank)
    # For each axis of the array: how far into it one step along a mesh axis leads.
    strides: list[dict[str, int]] = [{} for _ in range(rank)]
    for position, name in enumerate(mesh.axis_names):
        along_the_axis = np.moveaxis(mesh.devices, position, 0).reshape(mesh.shape[name], -1)[:, 0]
        for array_axis in reversed(range(rank)):
            starts = {slices[device][array_axis].start or 0 for device in along_the_axis}
            if len(starts) > 1:
                strides[array_axis][name] = min(starts - {0})
                break
    entries = [sorted(by_name, key=by_name.__getitem__, reverse=True) for by_name in strides]
    return NamedSharding(mesh, jax.P(*(tuple(names) or None for names in entries)))


def with_automatic_axes[T](
    function: Callable[..., T], out_sharding: NamedSharding | None, result_axes: Sequence[str]
) -> Callable[..., T]:
    """Wraps `function`, so that the mesh's explicit axes are automatic while it runs.

    Args:
      function: Returns a list of arrays.
      out_sharding: The explicit sharding for a result whose axes are "btnv". None if the mesh has
        no explicit axes, and `function` is then returned as it is.
      result_axes: For each result, the letters of its axes. Each axis is sharded like the axis
        of `out_sharding` that has the same letter.
    """
    if out_sharding is None:
        return function
    mesh = out_sharding.mesh.abstract_mesh
    by_letter = dict(zip("btnv", out_sharding.spec, strict=True))
    specs = [jax.P(*(by_letter.get(letter) for letter in letters)) for letters in result_axes]
    shardings = [out_sharding.update(spec=spec) for spec in specs]
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    if mesh.manual_axes:
        # JAX cannot stack a scan's residuals if they have another mesh than the `shard_map` around
        # it. So none is kept. Outside a scan, XLA merges the recomputation with the forward pass.
        automatic = jax.checkpoint(automatic, prevent_cse=False)

    def call(*arguments: Any) -> T:
        with jax.sharding.use_abstract_mesh(mesh):
            result: T = automatic(*arguments)
        return result

    return call


def varying_axes(arrays: Any) -> frozenset[str]:
    """Returns the axes of a `shard_map` along which any of `arrays` differs between devices."""
    axes: set[str] = set()
    for array in jax.tree.leaves(arrays):
        axes.update(jax.typeof(array).manual_axis_type.varying)
    return frozenset(axes)


def mark_varying[T](arrays: T, axes: frozenset[str]) -> T:
    """Marks each array as varying along these axes of a `shard_map`."""

    def mark(array: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(array)))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    marked: T = jax.tree.map(mark, arrays)
    return marked


def without_varying_marks[T](arrays: T) -> T:
    """Returns the arrays without the marks that say along which axes they vary.

    It works only where `shard_map`'s checks are off. There, any operation drops an array's marks.
    """

    def unmark(array: Array) -> Array:
        return array[None][0] if varying_axes(array) else array

    plain: T = jax.tree.map(unmark, arrays)
    return plain
