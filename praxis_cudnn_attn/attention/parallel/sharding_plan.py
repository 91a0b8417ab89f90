"""How one call's work is divided among the devices of a mesh."""

import dataclasses
import logging
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.common.meshes import Axes, MeshAxes, explicit_sharding
from praxis_cudnn_attn.attention.inputs import Inputs
from praxis_cudnn_attn.attention.kernels import pad_to
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.parallel import ring
from praxis_cudnn_attn.attention.types import Operands, Problem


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
        batch, sequence, heads, features = _dividing(sharding)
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


def _dividing(sharding: NamedSharding) -> list[Axes]:
    """For each of an array's four axes, those of ours that divide it."""
    mesh, ours = sharding.mesh, MeshAxes.of(sharding.mesh).ours
    entries = (*sharding.spec, None, None, None, None)[:4]
    named = (entry if isinstance(entry, tuple) else (entry,) for entry in entries)
    return [tuple(one for one in names if one in ours and mesh.shape[one] > 1) for names in named]


def _of_several_devices(mesh: Mesh | AbstractMesh, axes: Axes) -> Axes:
    return tuple(name for name in axes if mesh.shape[name] > 1)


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


def around_a_cache(queries: Layout, keys: NamedSharding | None, operands: Operands) -> Layout:
    """The layout in which each device reads the cache where it lies. The queries move instead.

    `keys` is the cache's sharding. If it is not known, it is taken to follow the queries'.
    """
    is_paged, is_mixed = operands.cache.page_table is not None, operands.cache.serving.is_mixed
    batch, q_heads, kv_heads = operands.extent[0], operands.query.shape[2], operands.kv_heads
    rows = () if is_mixed else _that_divide(queries, queries.batch, batch)
    key_heads = _that_divide(queries, queries.heads, kv_heads)
    if keys is not None:
        by_row, by_key, by_head, within_a_head = _dividing(keys)
        if (is_paged or is_mixed) and by_row:
            _refuse_divided_rows(queries.describe(by_row), is_paged)
        key_heads = _that_divide(queries, by_head, kv_heads)
        if is_paged:  # every device has the pages of any row
            rows = tuple(name for name in rows if name not in key_heads)
        else:
            rows = _that_divide(queries, by_row, batch)
        divided = by_row + by_key + by_head + within_a_head
        if gathered := tuple(name for name in divided if name not in rows + key_heads):
            log_once(
                logging.WARNING,
                f"Each step gathers the cache along mesh axis {queries.describe(gathered)}. To "
                "read it where it lies, divide it evenly, and by its rows and heads alone.",
            )

    # Where devices hold the same key heads, each can still take its own queries' heads.
    heads = key_heads
    for name in (name for name in queries.heads if name not in rows + key_heads):
        shards = queries.size((*heads, name))
        in_whole_groups = shards % kv_heads == 0 or kv_heads % shards == 0
        if q_heads % shards == 0 and in_whole_groups:
            heads += (name,)
    sharing = heads[len(key_heads) :]
    return dataclasses.replace(queries, batch=rows, sequence=(), heads=heads, sharing=sharing)


def _that_divide(layout: Layout, axes: Axes, size: int) -> Axes:
    """As many of the first of `axes` as divide this size."""
    while size % layout.size(axes):
        axes = axes[:-1]
    return axes


def _refuse_divided_rows(axes: str, is_paged: bool) -> None:
    what = "pool of pages" if is_paged else "mixed batch's cache"
    raise ValueError(
        f"Expected a {what} that is divided by its heads alone, got one whose first axis is "
        f"divided over mesh axis {axes}, so each step would gather all of it. Make the call inside "
        "`jax.shard_map`, with each replica's own pages, rows and query_starts, as in "
        "docs/serving.md."
    )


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
    def create(
        cls, stated: NamedSharding | None, inputs: Inputs, problem: Problem
    ) -> "ShardingPlan | None":
        """None if there is nothing to divide, or if nothing is known of how the arrays lie."""
        queries = stated or inputs.explicit_sharding
        if queries is None or queries.mesh.size == 1:
            return None
        mesh, axes = queries.mesh, MeshAxes.of(queries.mesh)
        layout = dataclasses.replace(
            Layout.of(queries),
            mapped=_of_several_devices(mesh, axes.mapped),
            unknown=() if stated else _of_several_devices(mesh, axes.automatic),
        )
        if problem.has_cache and not layout.sequence:
            return cls._on_a_cache(layout, inputs, problem)
        if layout.sequence:  # the compiler would know no ring
            layout = dataclasses.replace(layout, unknown=())
        sequence_shards, head_shards = layout.size(layout.sequence), layout.size(layout.heads)
        if problem.is_served:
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

    @classmethod
    def _on_a_cache(cls, queries: Layout, inputs: Inputs, problem: Problem) -> "ShardingPlan":
        """Nothing is grown, since that would copy the cache."""
        unknown = queries.unknown + queries.mapped
        if problem.page_size or problem.serving.is_mixed:
            # Its queries do not show whether its first axis is divided along their other axes.
            automatic = _of_several_devices(queries.mesh, MeshAxes.of(queries.mesh).automatic)
            unknown += tuple(name for name in automatic if name not in queries.heads + unknown)
        operands = Operands(inputs.query, inputs.key, inputs.value, cache=inputs.cache)
        layout = around_a_cache(queries, explicit_sharding(inputs.key), operands)
        layout = dataclasses.replace(layout, unknown=unknown)
        return cls(layout, layout, problem.batch, problem.heads, problem.kv_heads)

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
