"""Turns a layer's `relative_bias` child into a `DistanceBias`, without building its T×S array."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from praxis.layers import attentions

from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.layers.lazy import LazyArray


@dataclasses.dataclass(frozen=True, eq=False)
class LazyBias(LazyArray):
    by_distance: DistanceBias
    call_child: Callable[[], Array]
    full_shape: tuple[int, ...]
    dtype: Any
    what = "the relative bias"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.full_shape

    def build(self) -> Array:
        return self.call_child()


def for_kernel(bias: Array | LazyBias | None) -> Array | DistanceBias | None:
    return bias.by_distance if isinstance(bias, LazyBias) else bias


def lazily(layer: Any) -> contextlib.AbstractContextManager[None]:
    """While this is in force, `layer.relative_bias(…)` gives a `LazyBias` if it can."""
    # With several key heads, Praxis's multi-query layer reshapes the bias.
    if not layer.relative_bias_tpl or getattr(layer, "num_kv_heads", 1) > 1:
        return contextlib.nullcontext()
    child = layer.relative_bias
    inside: list[bool] = []

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if context.module is not child or context.method_name != "__call__" or inside:
            return method(*args, **kwargs)

        def call_child() -> Array:
            inside.append(True)  # a subclass's call to `super()` is intercepted too
            try:
                return method(*args, **kwargs)
            finally:
                inside.pop()

        bias = _lazy_bias(child, layer.num_heads, call_child, *args, **kwargs)
        return call_child() if bias is None else bias

    manager: contextlib.AbstractContextManager[None] = nn.intercept_methods(intercept)
    return manager


def _lazy_bias(
    child: Any,
    heads: int,
    call_child: Callable[[], Array],
    query_segment_pos: Array | None,
    key_segment_pos: Array | None = None,
) -> LazyBias | None:
    if query_segment_pos is None:
        return None
    positions = query_segment_pos, query_segment_pos if key_segment_pos is None else key_segment_pos
    bias = _describe(child, *positions)
    if bias is None:
        return None
    batch = 1 if bias.q_positions is None else bias.q_positions.shape[0]
    shape = batch, heads, positions[0].shape[1], positions[1].shape[1]
    return LazyBias(bias, call_child, shape, jnp.dtype(child.fprop_dtype))


def _describe(child: Any, q_positions: Array, kv_positions: Array) -> DistanceBias | None:
    """A user's layer says so itself. A later subclass's `__call__` could make that untrue."""
    names = {"distance_bias", "__call__", "_relative_position_bucket"}
    owner = next((cls for cls in type(child).__mro__ if names & vars(cls).keys()), object)
    if "distance_bias" in vars(owner):
        described: DistanceBias = child.distance_bias(q_positions, kv_positions)
        return described
    if owner is not attentions.RelativeBias:
        return None
    # The last bucket starts before the maximum distance, so all is constant beyond twice that.
    reach = 2 * child.relative_attention_max_distance
    if reach <= child.relative_attention_num_buckets:
        return None
    buckets = child._relative_position_bucket(jnp.arange(-reach, reach + 1, dtype=jnp.int32))
    bias = DistanceBias(table=child.theta.wrb, buckets=buckets)
    if child.use_length_as_position and not child.do_eval:
        return bias
    if not all(
        jnp.issubdtype(side.dtype, jnp.signedinteger) for side in (q_positions, kv_positions)
    ):
        return None
    return dataclasses.replace(bias, q_positions=q_positions, kv_positions=kv_positions)
