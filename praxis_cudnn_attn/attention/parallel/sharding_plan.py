"""How one call's work is divided among the devices of a mesh."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.common.meshes import Axes, MeshAxes
from praxis_cudnn_attn.attention.inputs import Inputs
from praxis_cudnn_attn.attention.kernels import pad_to
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.parallel import cache_layout, ring
from praxis_cudnn_attn.attention.parallel.layout import Layout
from praxis_cudnn_attn.attention.types import Operands, Problem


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
        # Along an axis that does not divide the queries, they do not show how the cache lies. Nor
        # do their rows, if the cache's first axis is not theirs.
        has_other_rows = problem.page_size or problem.serving.is_mixed
        shown = queries.heads if has_other_rows else queries.batch + queries.heads
        automatic = _of_several_devices(queries.mesh, MeshAxes.of(queries.mesh).automatic)
        hidden = tuple(name for name in automatic if name in queries.unknown or name not in shown)

        operands = Operands(inputs.query, inputs.key, inputs.value, cache=inputs.cache)
        layout = cache_layout.as_traced(queries, operands)
        layout = dataclasses.replace(layout, unknown=hidden + queries.mapped)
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


def _of_several_devices(mesh: Mesh | AbstractMesh, axes: Axes) -> Axes:
    return tuple(name for name in axes if mesh.shape[name] > 1)
