"""How one call's work is divided among the devices of a mesh."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.kernels import pad_to
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.parallel import ring
from praxis_cudnn_attn.attention.types import Operands, Problem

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
        """Where an array lies, given its axis letters. An axis of size 1 is shared.

        On a ring each device holds a share of the keys, but the mask and the bias for all of them.
        """
        by_letter = {"b": self.batch, "t": self.sequence, "n": self.heads, "k": self.heads}
        if "k" in letters:
            by_letter["s"] = self.sequence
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
    """Where the arrays must lie for the kernel, and the sizes to which they must be grown first.

    A sharded sequence takes one of two routes. If the heads divide among its devices, an
    all-to-all trades sequence shards for head shards. Otherwise the keys go round a ring.
    """

    given: Layout
    for_kernel: Layout  # it still has sequence axes only on a ring
    batch: int
    heads: int
    kv_heads: int

    @classmethod
    def create(cls, sharding: NamedSharding | None, problem: Problem) -> "ShardingPlan | None":
        """None if there is nothing to divide, or if that is left to the compiler."""
        if sharding is None or sharding.mesh.size == 1:
            return None
        layout = Layout.of(sharding)
        if problem.serving.is_mixed:  # its rows have no axis of their own
            layout = dataclasses.replace(layout, batch=())
        sequence_shards, head_shards = layout.size(layout.sequence), layout.size(layout.heads)
        if problem.is_served and layout.sequence:
            raise ValueError(
                "Expected a mesh that divides a served call's rows or heads, got its sequence "
                f"sharded over {layout.describe(layout.sequence)}. Change the sharding."
            )
        if problem.q_len % sequence_shards or problem.kv_len % sequence_shards:
            raise ValueError(
                f"The sequence is sharded over mesh axis {layout.describe(layout.sequence)}, which "
                f"does not divide {problem.q_len} queries and {problem.kv_len} keys. Pad them to a "
                f"multiple of {sequence_shards}, or change the mesh."
            )
        # Stock Praxis takes batches and heads that the mesh does not divide, so these are padded.
        batch = problem.batch + -problem.batch % layout.size(layout.batch)
        heads, kv_heads = problem.heads, problem.kv_heads
        if heads % head_shards:
            heads = kv_heads = heads + -heads % head_shards
        for_kernel = layout if heads % (head_shards * sequence_shards) else layout.exchanged()
        if kv_heads > 1 or layout.sequence:  # else all devices share the one head, with no copy
            kv_heads = math.lcm(kv_heads, for_kernel.size(for_kernel.heads))
        return cls(layout, for_kernel, batch, heads, kv_heads)

    @property
    def route(self) -> str:
        if not self.given.sequence:
            return ""
        over = self.given.describe(self.given.sequence)
        if self.for_kernel.sequence:
            return f"ring over {over}, since the heads do not divide among its devices"
        return f"all-to-all over {over}"

    def on_one_device(self, problem: Problem) -> Problem:
        """The problem that each device's kernel gets."""
        layout, mask = self.for_kernel, problem.mask
        head_shards, ring_size = layout.size(layout.heads), layout.size(layout.sequence)
        if layout.sequence and ring.needs_offsets(mask, problem.q_len, problem.kv_len):
            offset: Any = jax.ShapeDtypeStruct((1,), jnp.int32)
            mask = dataclasses.replace(mask, q_offset=offset)
        elif layout.sequence and mask.causal:  # the ring hides later shares by padding them
            padding: Any = jax.ShapeDtypeStruct((problem.batch, problem.kv_len), bool)
            mask = dataclasses.replace(mask, kv_padding=padding)
        if layout.sequence:
            mask = masks.with_key_ids(mask)
        return dataclasses.replace(
            problem,
            batch=self.batch // layout.size(layout.batch),
            q_len=problem.q_len // ring_size,
            kv_len=problem.kv_len // ring_size,
            heads=self.heads // head_shards,
            kv_heads=max(self.kv_heads // head_shards, 1),
            mask=mask,
            sequence_is_sharded=bool(self.given.sequence),
            on_ring=bool(layout.sequence),
            known_offset=None if layout.sequence else problem.known_offset,
        )

    def grown(self, operands: Operands, mask: Mask) -> tuple[Operands, Mask]:
        """Repeats key heads, and then the last row and head, until the mesh divides them all.

        Zeros would not do, since a score function may be NaN on them.
        """
        batch, heads = operands.extent[0], operands.query.shape[2]
        # By axis letter: the size that is to grow, since an axis of size 1 may be a shared one,
        # and what it grows to.
        sizes = {"b": (batch, self.batch), "n": (heads, self.heads), "k": (None, self.kv_heads)}

        def grow(array: Any, letters: str) -> Any:
            wanted = {
                axis: sizes[letter][1]
                for axis, letter in enumerate(letters)
                if letter in sizes and sizes[letter][0] in (None, array.shape[axis])
            }
            return pad_to(array, wanted, fill=None)

        repeats = min(self.kv_heads, heads) // operands.key.shape[2]

        def repeated(array: Any, letters: str) -> Any:
            is_by_head = "k" in letters and array.shape[2] == operands.key.shape[2]
            return jnp.repeat(array, repeats, axis=2) if is_by_head else array

        grown = operands.map(repeated).map(grow)
        return grown, masks.map_arrays(mask, grow)
