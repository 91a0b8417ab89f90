"""Reads and writes a layer's decode state, and works out how a kernel finds it on a mesh.

With Praxis's lazy prefix broadcast, a state has several parts: one for each prefix that samples
share, and then the part that is being written.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from praxis import base_layer
from praxis.layers.multi_query_attention import MultiQueryDotProductAttention

from praxis_cudnn_attn.attention.common import meshes
from praxis_cudnn_attn.attention.parallel.layout import Layout
from praxis_cudnn_attn.attention.types import Refusal


def can_be_lazy(layer: Any) -> bool:
    """Returns whether the layer is one of Praxis's classes with lazy prefix broadcast."""
    return hasattr(type(layer), "_broadcast_prefixes_count")


def count_batch_axes(layer: Any) -> int:
    """Counts the batch axes of the state and of a step's queries. Each lazy prefix adds one."""
    return 1 + int(getattr(layer, "_broadcast_prefixes_count", 0))


def state_parts(layer: Any, name: str) -> list[Array]:
    """Returns each lazy prefix of a state, and then the state itself, as `[rows,length,…]`.

    A prefix has fewer rows than the batch, since consecutive samples share one.
    """
    prefixes = [
        layer.get_variable(base_layer.PREFIX_DECODE_CACHE, f"{name}_{level}_pfx")
        for level in range(count_batch_axes(layer) - 1)
    ]
    parts = [*prefixes, layer.get_decode_state(name)]
    return [jax.lax.collapse(part, 0, level + 1) for level, part in enumerate(parts)]


def init_state(layer: Any, name: str, values: Array) -> None:
    """Stores `[B,T,…]` values as a new decode state, unless the layer keeps no cache.

    The state gets as many axes as the keys have, because Praxis shards all states alike.
    """
    if not getattr(layer, "decode_cache", True):
        return
    keys_lack_heads = isinstance(layer, MultiQueryDotProductAttention) and layer.num_kv_heads == 1
    flat = values.reshape(*values.shape[:2], -1)
    layer.update_decode_state(name, flat if keys_lack_heads else flat[..., None])


def extend_state(layer: Any, name: str, values: Array, time_step: Array) -> Array:
    """Writes a step's values into a state from `init_state`, and returns all of it as `[B,S,…]`."""
    state = layer.get_decode_state(name)
    time_axis = count_batch_axes(layer)
    update = values.astype(state.dtype)
    update = update.reshape(*state.shape[:time_axis], -1, *state.shape[time_axis + 1 :])
    prefix_length = sum(prefix.shape[1] for prefix in state_parts(layer, name)[:-1])
    state = jax.lax.dynamic_update_slice_in_dim(state, update, time_step - prefix_length, time_axis)
    layer.update_decode_state(name, state)

    batch = values.shape[0]
    parts = [jnp.repeat(part, batch // part.shape[0], axis=0) for part in state_parts(layer, name)]
    return jnp.concatenate(parts, axis=1).reshape(batch, -1, *values.shape[2:])


def kernel_sharding(
    cache_sharding: NamedSharding | None,
    query_sharding: NamedSharding | None,
    heads: int,
    keys: Sequence[Array],
) -> NamedSharding | Refusal | None:
    """Returns the sharding under which a kernel can read the cache without moving it.

    Args:
      cache_sharding: What the layer's annotation gives a `[B,S,K,H]` cache, if it has one.
      query_sharding: The same for the queries.
      heads: The number of query heads.
      keys: The parts of the cache of keys.

    Returns:
      A sharding by rows and heads, or a `Refusal` that says why there is none. The result is None
      if no mesh axis is left to shard over.
    """
    mesh = meshes.ambient_mesh()
    if mesh is None or all(mesh.shape[name] == 1 for name in meshes.MeshAxes.from_mesh(mesh).ours):
        return None
    if cache_sharding is None:
        return Refusal(
            "the layer does not say how the mesh divides its cache",
            "set its activation_split_dims_mapping",
        )

    # A `Layout` counts the mesh axes of H among those of the heads. Dropping H tells them apart.
    layout = Layout.from_sharding(cache_sharding)
    without_features = NamedSharding(mesh, PartitionSpec(*cache_sharding.spec[:3]))
    head_axes = Layout.from_sharding(without_features).heads
    if layout.sequence or layout.heads != head_axes:
        return Refusal(
            "the mesh divides the cache along its length or within a head, and a kernel would "
            "gather it",
            "divide it by rows and heads alone",
        )

    heads_to_shard = keys[0].shape[2]
    if heads_to_shard == 1:
        # The devices that share a single key head can still divide the query heads among them.
        heads_to_shard = heads
        query_head_axes = Layout.from_sharding(query_sharding).heads if query_sharding else ()
        head_axes = tuple(axis for axis in query_head_axes if axis not in layout.batch)
    rows_fit = all(part.shape[0] % layout.size(layout.batch) == 0 for part in keys)
    if not rows_fit or heads_to_shard % layout.size(head_axes) != 0:
        return Refusal(
            "the mesh divides the cache's rows or heads unevenly, and a kernel would copy it",
            "use a batch and key heads that the mesh divides",
        )
    return NamedSharding(mesh, PartitionSpec(layout.batch or None, None, head_axes or None))
