"""Describes a layer's `relative_bias` child as a `DistanceBias`, which needs no T×S array."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from praxis.layers import attentions

from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.layers import linearity, origins, overrides, replay

type Bias = Array | DistanceBias | CarriedBias | None

_watched: contextvars.ContextVar[Any] = contextvars.ContextVar("watched", default=None)


@dataclasses.dataclass(frozen=True)
class CarriedBias:
    """A bias on its way from Praxis's `__call__` to our `_dot_atten`, with no subclass between."""

    by_distance: DistanceBias
    to_array: Callable[[], Array]


def for_kernel(bias: Bias) -> Array | DistanceBias | None:
    """The `DistanceBias` that this bias stands for, if there is one, and otherwise the bias."""
    if isinstance(bias, CarriedBias):
        return bias.by_distance
    found = origins.structure_of(bias)
    return found if isinstance(found, DistanceBias) else bias


def for_praxis(bias: Bias, query: Array, key: Array) -> Array | None:
    """The `relative_bias` for a stock layer."""
    if bias is None:
        return None
    if isinstance(bias, CarriedBias):
        return bias.to_array()
    _, q_len, heads, _ = query.shape
    if isinstance(bias, DistanceBias):
        bias = bias.to_dense(q_len, key.shape[1])
    # A kernel broadcasts a bias along any axis, and Praxis only along the batch.
    return jnp.broadcast_to(bias, jnp.broadcast_shapes(bias.shape, (1, heads, q_len, key.shape[1])))


@contextlib.contextmanager
def described(layer: Any) -> Iterator[None]:
    """Inside, `for_kernel` finds the `DistanceBias` in what `layer.relative_bias(…)` returns."""
    if not getattr(layer, "relative_bias_tpl", None) or _watched.get() is layer:
        yield
        return
    token = _watched.set(layer)
    try:
        with origins.scope(), nn.intercept_methods(functools.partial(_intercept, layer)):
            yield
    finally:
        _watched.reset(token)


def _intercept(layer: Any, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    if context.method_name != "__call__" or context.module is not layer.relative_bias:
        return method(*args, **kwargs)
    child, function = context.module, inspect.unwrap(context.orig_method.func)
    q_positions, kv_positions = _positions(*args, **kwargs)
    if q_positions is None:
        return method(*args, **kwargs)

    def to_array() -> Array:
        if function is inspect.unwrap(attentions.RelativeBias.__call__) and _uses_numpy(child):
            # Praxis's branch for given positions computes the same distances, as traced values.
            with replay.shadowed(child, "use_length_as_position", False):
                indices = (jnp.arange(one.shape[1])[None] for one in (q_positions, kv_positions))
                return method(*indices)
        return method(*args, **kwargs)

    is_outermost = function is inspect.unwrap(type(child).__call__)  # and not a call to `super()`
    # With several key heads, Praxis's multi-query layer reshapes the array.
    is_handed_on = is_outermost and getattr(layer, "num_kv_heads", 1) == 1
    bias = _describe(child, q_positions, kv_positions) if is_handed_on else None
    if bias is None:
        return to_array()
    if overrides.is_ours(type(layer)):
        return CarriedBias(bias, to_array)
    return origins.record(linearity.marked(to_array(), "relative_bias"), bias)


def _positions(
    query_segment_pos: Any = None, key_segment_pos: Any = None, *_: Any, **__: Any
) -> tuple[Any, Any]:
    return query_segment_pos, query_segment_pos if key_segment_pos is None else key_segment_pos


def _uses_numpy(child: Any) -> bool:
    """Whether Praxis would build T×S distances in NumPy, and hand them only to its own code."""
    stock = attentions.RelativeBias._relative_position_bucket
    has_stock_buckets = type(child)._relative_position_bucket is stock
    return bool(child.use_length_as_position and not child.do_eval and has_stock_buckets)


def _describe(child: Any, q_positions: Array, kv_positions: Array) -> DistanceBias | None:
    """None if unknown, as when a subclass changes the maths of an inherited `distance_bias`."""
    names = {"distance_bias", "__call__", "_relative_position_bucket"}
    owner = next((cls for cls in type(child).__mro__ if names & vars(cls).keys()), object)
    if "distance_bias" in vars(owner):
        own: DistanceBias = child.distance_bias(q_positions, kv_positions)
        return own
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
