"""Which mesh axes divide a call's rows, sequence and heads."""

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
    """The mesh axes, each of more than one device, that divide the batch, sequence and heads.

    Attributes:
      sharing: The last of `heads`, along which the devices hold the same key heads of a cache.
      mapped: Those that divide the examples of a caller's `vmap`.
      unknown: Those along which only the compiler knows how the arrays lie.
    """

    mesh: Mesh | AbstractMesh
    batch: Axes = ()
    sequence: Axes = ()
    heads: Axes = ()
    sharing: Axes = ()
    mapped: Axes = ()
    unknown: Axes = ()

    @classmethod
    def of(cls, sharding: NamedSharding) -> "Layout":
        """Reads the sharding of a `[B,T,N,H]` array. No kernel splits H, so its axes go to N."""
        batch, sequence, heads, features = dividing_axes(sharding)
        # `ppermute` numbers devices in the mesh's order, whatever order it is given.
        sequence = tuple(name for name in sharding.mesh.axis_names if name in sequence)
        return cls(sharding.mesh, batch, sequence, heads + features)

    @property
    def key_heads(self) -> Axes:
        return tuple(name for name in self.heads if name not in self.sharing)

    def without(self, taken: Collection[str]) -> "Layout":
        batch, sequence, heads = (
            tuple(name for name in axes if name not in taken)
            for axes in (self.batch, self.sequence, self.heads)
        )
        return dataclasses.replace(self, batch=batch, sequence=sequence, heads=heads)

    def size(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[name] for name in axes)

    def spec(self, letters: str, shape: tuple[int, ...]) -> PartitionSpec:
        """Where an array lies, given its axis letters. An axis of size 1 is shared.

        On a ring each device holds a share of the keys, but the mask and the bias for all of them.
        """
        by_letter = {"b": self.batch, "t": self.sequence, "n": self.heads, "k": self.key_heads}
        if "k" in letters:
            by_letter["s"] = self.sequence
        entries = (
            by_letter.get(letter) if size > 1 else None
            for letter, size in zip(letters, shape, strict=True)
        )
        return PartitionSpec(*(entry or None for entry in entries))

    def exchanged(self) -> "Layout":
        """After sequence shards have been traded for head shards."""
        return dataclasses.replace(self, sequence=(), heads=self.heads + self.sequence)

    def describe(self, axes: Axes) -> str:
        return " × ".join(f"{name!r} of size {self.mesh.shape[name]}" for name in axes)


def dividing_axes(sharding: NamedSharding) -> list[Axes]:
    """For each of an array's four axes, those of ours that divide it."""
    mesh, ours = sharding.mesh, MeshAxes.of(sharding.mesh).ours
    entries = (*sharding.spec, None, None, None, None)[:4]
    named = (entry if isinstance(entry, tuple) else (entry,) for entry in entries)
    return [tuple(one for one in names if one in ours and mesh.shape[one] > 1) for names in named]


def with_whole_rows(layout: Layout, wanted: Layout, operands: Operands) -> Layout:
    """Adds `wanted`'s axes to `layout`, each where it is if it can be, so that rows stay whole."""
    batch, _, heads, _ = operands.query.shape
    divided_heads = heads if operands.kv_heads == 1 else operands.kv_heads
    for axis in wanted.batch + wanted.heads + wanted.sequence:
        by_batch = dataclasses.replace(layout, batch=(*layout.batch, axis))
        by_heads = dataclasses.replace(layout, heads=(*layout.heads, axis))
        options = {"batch": by_batch, "heads": by_heads}
        fits = {
            "batch": batch % by_batch.size(by_batch.batch) == 0,
            "heads": divided_heads % by_heads.size(by_heads.heads) == 0 and not layout.sharing,
        }
        order = ("batch", "heads") if axis in wanted.batch else ("heads", "batch")
        if fitting := [options[way] for way in order if fits[way]]:
            layout = fitting[0]
        else:
            log_once(
                logging.WARNING,
                f"Attention is repeated along mesh axis {layout.describe((axis,))}, which divides "
                f"neither {batch} rows nor {operands.kv_heads} heads. To divide the work, state "
                "the sharding: `blnh` on a layer, or `sharding=` on the function.",
            )
    return layout
