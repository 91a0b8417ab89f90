"""How one call's work is divided among the devices of a mesh."""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

type Axes = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh axes, each of more than one device, that divide the batch, sequence and heads."""

    mesh: Mesh | AbstractMesh
    batch: Axes = ()
    sequence: Axes = ()
    heads: Axes = ()

    @classmethod
    def of(cls, sharding: NamedSharding) -> "Layout":
        """Reads the sharding of a `[B,T,N,H]` array. No kernel splits H, so its axes go to N."""
        mesh, manual = sharding.mesh, jax.sharding.get_abstract_mesh().manual_axes

        def axes(entry: Any) -> Axes:
            names = entry if isinstance(entry, tuple) else (entry,)
            return tuple(
                name
                for name in names
                if name in mesh.shape and mesh.shape[name] > 1 and name not in manual
            )

        batch, sequence, heads, features = map(axes, (*sharding.spec, None, None, None, None)[:4])
        # `ppermute` numbers devices in the mesh's order, whatever order it is given.
        sequence = tuple(name for name in mesh.axis_names if name in sequence)
        return cls(mesh, batch, sequence, heads + features)

    def size(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[name] for name in axes)

    def spec(self, letters: str, shape: tuple[int, ...]) -> PartitionSpec:
        """Where an array lies, given its axis letters. An axis of size 1 is shared."""
        by_letter = {"b": self.batch, "t": self.sequence, "n": self.heads, "k": self.heads}
        entries = (
            by_letter.get(letter) if size > 1 else None
            for letter, size in zip(letters, shape, strict=True)
        )
        return PartitionSpec(*(entry or None for entry in entries))

    def exchanged(self) -> "Layout":
        """After sequence shards have been traded for head shards."""
        return Layout(self.mesh, self.batch, (), self.heads + self.sequence)

    def describe(self, axes: Axes) -> str:
        return " × ".join(f"{name!r} of size {self.mesh.shape[name]}" for name in axes)


@dataclasses.dataclass(frozen=True)
class ShardingPlan:
    """What the arrays must be grown to, and where they must lie, for the kernel."""

    given: Layout
    kernel: Layout  # still has sequence axes only if the keys must travel round a ring
    batch: int
    heads: int
    kv_heads: int

    @property
    def route(self) -> str:
        if not self.given.sequence:
            return ""
        over = self.given.describe(self.given.sequence)
        if self.kernel.sequence:
            return f"ring over {over}, since the heads do not divide among its devices"
        return f"all-to-all over {over}"


def divide(
    layout: Layout, query_shape: tuple[int, ...], key_shape: tuple[int, ...]
) -> ShardingPlan:
    (batch, q_len, heads, _), (_, kv_len, kv_heads, _) = query_shape, key_shape
    sequence_shards, head_shards = layout.size(layout.sequence), layout.size(layout.heads)
    if q_len % sequence_shards or kv_len % sequence_shards:
        raise ValueError(
            f"The sequence is sharded over mesh axis {layout.describe(layout.sequence)}, which "
            f"does not divide {q_len} queries and {kv_len} keys. Pad them to a multiple of "
            f"{sequence_shards}, or change the mesh."
        )
    # Like stock Praxis, take batches and heads that the mesh does not divide: pad them.
    batch += -batch % layout.size(layout.batch)
    if heads % head_shards:
        heads = kv_heads = heads + -heads % head_shards
    kernel = layout if heads % (head_shards * sequence_shards) else layout.exchanged()
    return ShardingPlan(layout, kernel, batch, heads, math.lcm(kv_heads, kernel.size(kernel.heads)))
