"""Describes a layer's `relative_bias` child as a `DistanceBias`, which needs no T×S array.

Praxis's `__call__` calls that child, and passes the result to `_dot_atten`. This module intercepts
the call. One of our own layers then gets a `CarriedBias`. A user's subclass gets the real array,
for which `origins` remembers the `DistanceBias`.
"""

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

# The layer whose bias is being intercepted.
_watched: contextvars.ContextVar[Any] = contextvars.ContextVar("watched", default=None)


@dataclasses.dataclass(frozen=True)
class CarriedBias:
    """A bias on its way from Praxis's `__call__` to our `_dot_atten`, with no subclass between."""

    by_distance: DistanceBias
    to_array: Callable[[], Array]


def for_kernel(bias: Bias) -> Array | DistanceBias | None:
    """Returns the `DistanceBias` that a bias stands for, if there is one, or else the bias."""
    if isinstance(bias, CarriedBias):
        return bias.by_distance
    structure = origins.structure_of(bias)
    return structure if isinstance(structure, DistanceBias) else bias


def for_praxis(bias: Bias, query: Array, key: Array) -> Array | None:
    """Returns the array that a stock layer takes as `relative_bias`, for a bias in any form."""
    if bias is None:
        return None
    if isinstance(bias, CarriedBias):
        return bias.to_array()
    _, q_len, heads, _ = query.shape
    kv_len = key.shape[1]
    if isinstance(bias, DistanceBias):
        bias = bias.to_dense(q_len, kv_len)
    # A kernel broadcasts a bias along any axis, and Praxis only along the batch.
    full_shape = jnp.broadcast_shapes(bias.shape, (1, heads, q_len, kv_len))
    return jnp.broadcast_to(bias, full_shape)


@contextlib.contextmanager
def describing_bias(layer: Any) -> Iterator[None]:
    """Intercepts `layer.relative_bias(…)`, so that `for_kernel` can recognise what it returns."""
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
    """Runs a method as a Flax interceptor, and describes the result if it is the layer's bias."""
    if context.method_name != "__call__" or context.module is not layer.relative_bias:
        return method(*args, **kwargs)
    child = context.module
    function = inspect.unwrap(context.orig_method.func)
    q_positions, kv_positions = _position_arguments(*args, **kwargs)
    if q_positions is None:
        return method(*args, **kwargs)

    def to_array() -> Array:
        is_stock_call = function is inspect.unwrap(attentions.RelativeBias.__call__)
        if is_stock_call and _uses_numpy(child):
            # NumPy would build a T×S array even if nothing read it. Praxis's branch for given
            # positions computes the same distances as traced values, which `jit` can remove.
            with replay.shadowing_attribute(child, "use_length_as_position", False):
                q_indices = jnp.arange(q_positions.shape[1])[None]
                kv_indices = jnp.arange(kv_positions.shape[1])[None]
                return method(q_indices, kv_indices)
        return method(*args, **kwargs)

    is_outermost = function is inspect.unwrap(type(child).__call__)  # and not a call to `super()`
    # With several key heads, Praxis's multi-query layer reshapes the array.
    is_passed_on_unchanged = is_outermost and getattr(layer, "num_kv_heads", 1) == 1
    bias = _as_distance_bias(child, q_positions, kv_positions) if is_passed_on_unchanged else None
    if bias is None:
        return to_array()
    if overrides.is_ours(type(layer)):
        return CarriedBias(bias, to_array)
    array = linearity.mark_array(to_array(), "relative_bias")
    return origins.record(array, bias)


def _position_arguments(
    query_segment_pos: Any = None, key_segment_pos: Any = None, *_: Any, **__: Any
) -> tuple[Any, Any]:
    """Picks the queries' and the keys' positions out of the arguments of a call to the child."""
    if key_segment_pos is None:
        key_segment_pos = query_segment_pos
    return query_segment_pos, key_segment_pos


def _uses_numpy(child: Any) -> bool:
    """Returns whether Praxis would build T×S distances in NumPy, which only its own code reads."""
    stock_buckets = attentions.RelativeBias._relative_position_bucket
    has_stock_buckets = type(child)._relative_position_bucket is stock_buckets
    return bool(child.use_length_as_position and not child.do_eval and has_stock_buckets)


def _as_distance_bias(child: Any, q_positions: Array, kv_positions: Array) -> DistanceBias | None:
    """Returns the `DistanceBias` that equals the child's result, or None if that is not known.

    The most derived class that defines the maths or a `distance_bias` decides. So an inherited
    `distance_bias` is not trusted if a subclass has changed the maths.
    """
    names = {"distance_bias", "__call__", "_relative_position_bucket"}
    owner = next((cls for cls in type(child).__mro__ if names & vars(cls).keys()), object)
    if "distance_bias" in vars(owner):
        declared: DistanceBias = child.distance_bias(q_positions, kv_positions)
        return declared
    if owner is not attentions.RelativeBias:
        return None

    # The last bucket starts before the maximum distance, so the bias is constant beyond twice that.
    reach = 2 * child.relative_attention_max_distance
    if reach <= child.relative_attention_num_buckets:
        return None
    buckets = child._relative_position_bucket(jnp.arange(-reach, reach + 1, dtype=jnp.int32))
    bias = DistanceBias(table=child.theta.wrb, buckets=buckets)

    if child.use_length_as_position and not child.do_eval:
        return bias  # Praxis then ignores the positions that it is given.
    for positions in (q_positions, kv_positions):
        if not jnp.issubdtype(positions.dtype, jnp.signedinteger):
            return None
    return dataclasses.replace(bias, q_positions=q_positions, kv_positions=kv_positions)
