"""`Layout`, which says which mesh axes divide a call's rows, sequence and heads."""

import dataclasses
import logging
import math
from collections.abc import Collection

from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.common.meshes import Axes, MeshAxes
from praxis_cudnn_attn.attention.types import Operands


@dataclasses.dataclass(frozen=True)
class Layout:
    """Says which mesh axes divide a call's batch, sequence and heads.

    An axis that has only one device divides nothing, and is left out of those three.

    Attributes:
      mesh: The mesh whose axes the other fields name.
      batch: The axes that divide the rows.
      sequence: The axes that divide the queries and the keys of each row.
      heads: The axes that divide the query heads.
      sharing: The last axes of `heads`, along which devices hold the same key heads.
      mapped: The axes that divide the examples of a caller's `vmap`.
      unknown: The axes along which only the compiler knows how the arrays are sharded.
      left_out: The automatic axes that a stated sharding does not name. They divide no example's
        queries, but they may divide a cache, or the examples of a `vmap`.
    """

    mesh: Mesh | AbstractMesh
    batch: Axes = ()
    sequence: Axes = ()
    heads: Axes = ()
    sharing: Axes = ()
    mapped: Axes = ()
    unknown: Axes = ()
    left_out: Axes = ()

    @classmethod
    def from_sharding(cls, sharding: NamedSharding) -> "Layout":
        """Reads the sharding of a `[B,T,N,H]` array. No kernel splits H, so its axes go to N."""
        batch, sequence, heads, features = dividing_axes(sharding)
        # `ppermute` numbers devices in the mesh's order, whatever order it is given.
        sequence = tuple(name for name in sharding.mesh.axis_names if name in sequence)
        return cls(sharding.mesh, batch=batch, sequence=sequence, heads=heads + features)

    @property
    def key_heads(self) -> Axes:
        """The mesh axes that divide the key heads."""
        return tuple(name for name in self.heads if name not in self.sharing)

    def without_axes(self, removed: Collection[str]) -> "Layout":
        """Returns a layout in which these axes divide neither the batch, sequence nor heads."""

        def remaining(axes: Axes) -> Axes:
            return tuple(name for name in axes if name not in removed)

        return dataclasses.replace(
            self,
            batch=remaining(self.batch),
            sequence=remaining(self.sequence),
            heads=remaining(self.heads),
        )

    def size(self, axes: Axes) -> int:
        """Returns the number of shards into which these mesh axes together divide an array."""
        return math.prod(self.mesh.shape[name] for name in axes)

    def spec(self, letters: str, shape: tuple[int, ...]) -> PartitionSpec:
        """Returns the `PartitionSpec` of an array that has these axis letters and this shape.

        An axis of size 1 is replicated. On a ring, each device holds a share of the keys and
        values, but its mask and its bias cover all the keys.
        """
        by_letter = {"b": self.batch, "t": self.sequence, "n": self.heads, "k": self.key_heads}
        if "k" in letters:
            by_letter["s"] = self.sequence
        entries = []
        for letter, size in zip(letters, shape, strict=True):
            axes = by_letter.get(letter) if size > 1 else None
            entries.append(axes or None)
        return PartitionSpec(*entries)

    def after_all_to_all(self) -> "Layout":
        """Returns the layout once the sequence shards have been traded for head shards."""
        return dataclasses.replace(self, sequence=(), heads=self.heads + self.sequence)

    def describe(self, axes: Axes) -> str:
        """Names these mesh axes and their sizes, for a message."""
        return " × ".join(f"{name!r} of size {self.mesh.shape[name]}" for name in axes)


def dividing_axes(sharding: NamedSharding) -> list[Axes]:
    """Returns the mesh axes that divide each of an array's four axes.

    It leaves out those that have one device, and those of a caller's `shard_map` or `vmap`.
    """
    mesh = sharding.mesh
    ours = MeshAxes.from_mesh(mesh).ours
    entries = (*sharding.spec, None, None, None, None)[:4]  # a spec may omit its last axes
    by_array_axis = []
    for entry in entries:
        names = entry if isinstance(entry, tuple) else (entry,)
        by_array_axis.append(tuple(name for name in names if name in ours and mesh.shape[name] > 1))
    return by_array_axis


def divide_rows_or_heads(layout: Layout, wanted: Layout, operands: Operands) -> Layout:
    """Adds each of `wanted`'s mesh axes to the batch or the heads of `layout`.

    An axis divides what it does in `wanted` if the sizes allow, and otherwise the other of the
    two. The sequence is never divided, so a sequence axis is treated as an axis of the heads. An
    axis that fits neither may still divide the query heads, with the key heads shared. Failing
    that, the devices along it repeat the work, and the log says so.
    """
    batch, _, heads, _ = operands.query.shape
    # All devices can share a single key head, and then only the query heads are divided.
    heads_to_divide = heads if operands.kv_heads == 1 else operands.kv_heads
    for axis in wanted.batch + wanted.heads + wanted.sequence:
        batch_axes = (*layout.batch, axis)
        head_axes = (*layout.heads, axis)
        fits_batch = batch % layout.size(batch_axes) == 0
        fits_heads = heads_to_divide % layout.size(head_axes) == 0 and not layout.sharing
        if fits_batch and (axis in wanted.batch or not fits_heads):
            layout = dataclasses.replace(layout, batch=batch_axes)
        elif fits_heads:
            layout = dataclasses.replace(layout, heads=head_axes)
        elif can_share_key_heads(layout.size(head_axes), operands):
            layout = dataclasses.replace(layout, heads=head_axes, sharing=(*layout.sharing, axis))
        else:
            log_once(
                logging.WARNING,
                f"Attention is repeated along mesh axis {layout.describe((axis,))}, which divides "
                f"neither {batch} rows nor {operands.kv_heads} heads. To divide the work, state "
                "the sharding: `blnh` on a layer, or `sharding=` on the function.",
            )
    return layout


def can_share_key_heads(shards: int, operands: Operands) -> bool:
    """Whether each of so many shards of the query heads lies in one group, or is whole groups."""
    q_heads, kv_heads = operands.query.shape[2], operands.kv_heads
    in_whole_groups = shards % kv_heads == 0 or kv_heads % shards == 0
    return q_heads % shards == 0 and in_whole_groups
