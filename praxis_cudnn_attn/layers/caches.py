"""A layer's decode state: its parts, and where a mesh keeps it."""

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
    """Whether it is one of Praxis's classes with lazy prefix broadcast."""
    return hasattr(type(layer), "_broadcast_prefixes_count")


def batch_axes(layer: Any) -> int:
    """Each lazily broadcast prefix adds one to the state, and to a step's queries."""
    return 1 + int(getattr(layer, "_broadcast_prefixes_count", 0))


def parts(layer: Any, name: str) -> list[Array]:
    """Each lazy prefix of a state, and then the state itself, as `[rows,length,…]`.

    A prefix has fewer rows than the batch, since consecutive samples share one.
    """
    prefixes = [
        layer.get_variable(base_layer.PREFIX_DECODE_CACHE, f"{name}_{level}_pfx")
        for level in range(batch_axes(layer) - 1)
    ]
    found = [*prefixes, layer.get_decode_state(name)]
    return [jax.lax.collapse(part, 0, level + 1) for level, part in enumerate(found)]


def start(layer: Any, name: str, values: Array) -> None:
    """Makes `[B,T,…]` values a state, with as many axes as the keys, which Praxis shards alike."""
    if getattr(layer, "decode_cache", True):
        lacks_heads = isinstance(layer, MultiQueryDotProductAttention) and layer.num_kv_heads == 1
        flat = values.reshape(*values.shape[:2], -1)
        layer.update_decode_state(name, flat if lacks_heads else flat[..., None])


def extended(layer: Any, name: str, values: Array, time_step: Array) -> Array:
    """Adds a step's values to a state from `start`, and gives all of it as `[B,S,…]`."""
    state, axis = layer.get_decode_state(name), batch_axes(layer)
    new = values.astype(state.dtype).reshape(*state.shape[:axis], -1, *state.shape[axis + 1 :])
    at = time_step - sum(prefix.shape[1] for prefix in parts(layer, name)[:-1])
    layer.update_decode_state(name, jax.lax.dynamic_update_slice_in_dim(state, new, at, axis))
    batch = values.shape[0]
    rows = [jnp.repeat(part, batch // part.shape[0], axis=0) for part in parts(layer, name)]
    return jnp.concatenate(rows, axis=1).reshape(batch, -1, *values.shape[2:])


def placement(
    cache: NamedSharding | None, queries: NamedSharding | None, heads: int, keys: Sequence[Array]
) -> NamedSharding | Refusal | None:
    """Where a kernel finds each device's share of the cache, or why it would have to move it."""
    mesh = meshes.ambient_mesh()
    if mesh is None or all(mesh.shape[name] == 1 for name in meshes.MeshAxes.of(mesh).ours):
        return None
    if cache is None:
        return Refusal(
            "the layer does not say how the mesh divides its cache",
            "set its activation_split_dims_mapping",
        )
    layout, kv_heads = Layout.of(cache), keys[0].shape[2]
    by_heads = Layout.of(NamedSharding(mesh, PartitionSpec(*cache.spec[:3]))).heads
    if layout.sequence or layout.heads != by_heads:
        return Refusal(
            "the mesh divides the cache along its length or within a head, and a kernel would "
            "gather it",
            "divide it by rows and heads alone",
        )
    if kv_heads == 1:  # the devices that share it can still divide the queries' heads
        wanted = Layout.of(queries).heads if queries else ()
        by_heads = tuple(axis for axis in wanted if axis not in layout.batch)
    rows_fit = all(part.shape[0] % layout.size(layout.batch) == 0 for part in keys)
    if not rows_fit or (heads if kv_heads == 1 else kv_heads) % layout.size(by_heads):
        return Refusal(
            "the mesh divides the cache's rows or heads unevenly, and a kernel would copy it",
            "use a batch and key heads that the mesh divides",
        )
    return NamedSharding(mesh, PartitionSpec(layout.batch or None, None, by_heads or None))
