"""Decides, while a call is traced, how its work is divided among the devices of a mesh."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.common.meshes import Axes, MeshAxes, a_vmap_names_its_axes
from praxis_cudnn_attn.attention.inputs import Inputs
from praxis_cudnn_attn.attention.kernels import pad_to, round_up
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.parallel import cache_layout, ring
from praxis_cudnn_attn.attention.parallel.layout import Layout
from praxis_cudnn_attn.attention.types import Operands, Problem


@dataclasses.dataclass(frozen=True)
class ShardingPlan:
    """Says how the kernel's arrays are sharded, and to which sizes they must first be grown.

    A sharded sequence is handled in one of two ways. If the heads divide among its devices, an
    all-to-all trades sequence shards for head shards. Otherwise the keys go round a ring.

    Attributes:
      incoming: The layout in which the arrays arrive, and in which the output leaves.
      for_kernel: The layout in which the kernel runs. It has sequence axes only on a ring.
      batch: The number of rows, after padding to a size that the mesh divides.
      heads: The number of query heads, after such padding.
      kv_heads: The number of key heads, after any repeating and padding.
    """

    incoming: Layout
    for_kernel: Layout
    batch: int
    heads: int
    kv_heads: int

    @classmethod
    def create(
        cls, stated: NamedSharding | None, inputs: Inputs, problem: Problem
    ) -> "ShardingPlan | None":
        """Plans how to divide a call among the devices of a mesh.

        Args:
          stated: The queries' sharding, if the caller has stated it.
          inputs: The call's arrays. On a mesh with explicit axes, their types show a sharding.
          problem: The whole call, before it is divided.

        Returns:
          The plan, or None if there is one device or nothing is known of the sharding.
        """
        sharding = stated or inputs.explicit_sharding
        if sharding is None or sharding.mesh.size == 1:
            return None
        mesh = sharding.mesh
        axes = MeshAxes.from_mesh(mesh)
        layout = dataclasses.replace(
            Layout.from_sharding(sharding), mapped=_drop_single_device_axes(mesh, axes.mapped)
        )
        if not layout.sequence:  # a pass that is left to the compiler never divides the sequence
            layout = _with_automatic_axes(layout, is_stated=stated is not None)
            if problem.has_cache:
                return cls._for_a_cache(layout, inputs, problem)
        _check_sequence_sharding(layout, problem)

        # Stock Praxis takes batches and heads that the mesh does not divide, so these are padded.
        batch = round_up(problem.batch, layout.size(layout.batch))
        heads, kv_heads = problem.heads, problem.kv_heads
        head_shards = layout.size(layout.heads)
        if heads % head_shards:
            heads = round_up(heads, head_shards)
            kv_heads = heads

        can_trade_for_heads = heads % (head_shards * layout.size(layout.sequence)) == 0
        for_kernel = layout.after_all_to_all() if can_trade_for_heads else layout
        if kv_heads > 1 or layout.sequence:  # else all devices share the one head, with no copy
            kv_heads = math.lcm(kv_heads, for_kernel.size(for_kernel.heads))
        return cls(layout, for_kernel, batch=batch, heads=heads, kv_heads=kv_heads)

    @classmethod
    def _for_a_cache(cls, queries: Layout, inputs: Inputs, problem: Problem) -> "ShardingPlan":
        """Plans a call that reads a cache. Nothing is grown, since that would copy the cache."""
        # The queries show how the cache is sharded only along the axes that divide them. Their
        # batch axes do not count if the cache's first axis is not their batch.
        has_other_rows = problem.page_size > 0 or problem.serving.is_mixed
        shown = queries.heads if has_other_rows else queries.batch + queries.heads
        automatic = _drop_single_device_axes(
            queries.mesh, MeshAxes.from_mesh(queries.mesh).automatic
        )
        hidden = tuple(name for name in automatic if name in queries.unknown or name not in shown)

        operands = Operands(inputs.query, inputs.key, inputs.value, cache=inputs.cache)
        layout = cache_layout.from_traced_types(queries, operands)
        layout = dataclasses.replace(layout, unknown=hidden + queries.mapped)
        return cls(
            layout, layout, batch=problem.batch, heads=problem.heads, kv_heads=problem.kv_heads
        )

    @property
    def description(self) -> str:
        """How the sharded sequence is handled, in words for the log. Empty if it is not sharded."""
        if not self.incoming.sequence:
            return ""
        axes = self.incoming.describe(self.incoming.sequence)
        if self.for_kernel.sequence:
            return f"ring over {axes}, since the heads do not divide among its devices"
        return f"all-to-all over {axes}"

    def on_one_device(self, problem: Problem) -> Problem:
        """Returns the problem that each device's kernel gets, given that of the whole call."""
        layout = self.for_kernel
        on_ring = bool(layout.sequence)
        head_shards = layout.size(layout.heads)
        ring_size = layout.size(layout.sequence)
        return dataclasses.replace(
            problem,
            batch=self.batch // layout.size(layout.batch),
            q_len=problem.q_len // ring_size,
            kv_len=problem.kv_len // ring_size,
            heads=self.heads // head_shards,
            kv_heads=max(self.kv_heads // head_shards, 1),
            mask=_mask_of_a_ring_step(problem) if on_ring else problem.mask,
            sequence_is_sharded=bool(self.incoming.sequence),
            on_ring=on_ring,
            known_offset=None if on_ring else problem.known_offset,
        )

    def grow_to_fit(self, operands: Operands, mask: Mask) -> tuple[Operands, Mask]:
        """Grows the arrays to the plan's sizes, which the mesh divides.

        It repeats the key heads, and then pads with copies of the last row and the last head.
        Zeros would not do as padding, since a score function may be NaN on them.
        """
        old_kv_heads = operands.key.shape[2]
        old_sizes = {"b": operands.extent[0], "n": operands.query.shape[2]}
        new_sizes = {"b": self.batch, "n": self.heads, "k": self.kv_heads}
        repeats = min(self.kv_heads, old_sizes["n"]) // old_kv_heads

        def repeat_key_heads(array: Any, letters: str) -> Any:
            has_key_heads = "k" in letters and array.shape[2] == old_kv_heads
            return jnp.repeat(array, repeats, axis=2) if has_key_heads else array

        def pad(array: Any, letters: str) -> Any:
            sizes = {}
            for axis, letter in enumerate(letters):
                # An axis that all rows or all query heads share keeps its size of 1.
                is_full = letter in old_sizes and old_sizes[letter] == array.shape[axis]
                if is_full or letter == "k":
                    sizes[axis] = new_sizes[letter]
            return pad_to(array, sizes, fill=None)

        return operands.map(repeat_key_heads).map(pad), masks.map_arrays(mask, pad)


def _with_automatic_axes(layout: Layout, *, is_stated: bool) -> Layout:
    """Records in a layout the automatic axes about which the compiler may have to be asked."""
    automatic = _drop_single_device_axes(layout.mesh, MeshAxes.from_mesh(layout.mesh).automatic)
    if not is_stated:
        return dataclasses.replace(layout, unknown=automatic)
    if a_vmap_names_its_axes():  # JAX then divides its examples by itself
        return layout
    left_out = tuple(name for name in automatic if name not in layout.batch + layout.heads)
    return dataclasses.replace(layout, left_out=left_out)


def _check_sequence_sharding(layout: Layout, problem: Problem) -> None:
    """Raises if this call's sequence cannot be sharded as the layout says."""
    if problem.is_served:
        raise ValueError(
            "Expected a mesh that divides a served call's rows or heads, got its sequence "
            f"sharded over {layout.describe(layout.sequence)}. Change the sharding."
        )
    shards = layout.size(layout.sequence)
    if problem.q_len % shards or problem.kv_len % shards:
        raise ValueError(
            f"The sequence is sharded over mesh axis {layout.describe(layout.sequence)}, which "
            f"does not divide {problem.q_len} queries and {problem.kv_len} keys. Pad them to a "
            f"multiple of {shards}, or change the mesh."
        )


def _mask_of_a_ring_step(problem: Problem) -> Mask:
    """Adds the parts that a ring's steps add to the mask, so that the backend can take them."""
    mask = problem.mask
    if ring.needs_offsets(mask, problem.q_len, problem.kv_len):
        offset: Any = jax.ShapeDtypeStruct((1,), jnp.int32)
        mask = dataclasses.replace(mask, q_offset=offset)
    elif mask.causal:  # the ring hides later shares by padding them
        padding: Any = jax.ShapeDtypeStruct((problem.batch, problem.kv_len), bool)
        mask = dataclasses.replace(mask, kv_padding=padding)
    return masks.with_key_ids(mask)


def _drop_single_device_axes(mesh: Mesh | AbstractMesh, axes: Axes) -> Axes:
    return tuple(name for name in axes if mesh.shape[name] > 1)
