"""The versions of a config that are compared, and the rules by which the reference runs."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any

import fiddle as fdl
import jax
import jax.numpy as jnp
from flax import linen as nn

from praxis_cudnn_attn.attention.checks.reference import RATE_THAT_DROPS_NOTHING
from praxis_cudnn_attn.layers import conversion, overrides, praxis_masks
from praxis_cudnn_attn.layers.base import FusedAttention

_WINDOWS = "left_context", "right_context", "local_window_size"


def fused_layers(task: Any) -> list[Any]:
    return conversion.configs(task, FusedAttention)


def in_dtype(task: Any, dtype: Any) -> Any:
    """A copy of `task` in which every layer computes in `dtype`."""
    task = copy.deepcopy(task)
    for node in conversion.configs(task):
        is_set = fdl.ordered_arguments(node).get("fprop_dtype") is not None
        if is_set or (node is task and hasattr(node, "fprop_dtype")):
            node.fprop_dtype = jnp.dtype(dtype)
    return task


def dropping_nothing(task: Any) -> Any:
    """A copy of `task` whose dropout is too rare to happen, but still picks the job's kernel."""
    task = copy.deepcopy(task)
    for node in conversion.configs(task):
        for name, value in fdl.ordered_arguments(node, include_defaults=True).items():
            if name.endswith(("dropout_prob", "droppath_prob")) and value:
                setattr(node, name, RATE_THAT_DROPS_NOTHING)
            if name in ("keep_prob", "survival_prob") and value is not None:
                setattr(node, name, 1.0)
    return task


def with_windows_of_at_most(task: Any, keys: int) -> Any:
    """A copy of `task` in which no layer's window reaches further than this to either side."""

    def shortened(reach: int) -> int:
        return min(reach, keys)

    task = copy.deepcopy(task)
    for node in conversion.configs(task):
        for name in _WINDOWS:
            if getattr(node, name, None) is not None:
                setattr(node, name, jax.tree.map(shortened, getattr(node, name)))
    return task


def coarsest_dtype(fused: Any, dtype: Any) -> Any:
    """A float32 model that opts in to 16-bit attention is judged as a 16-bit model."""
    asked = (layer.attention_dtype for layer in fused_layers(fused))
    if any(one is not None and jnp.dtype(one).itemsize == 2 for one in asked):
        return min(jnp.dtype(dtype), jnp.dtype(jnp.bfloat16), key=lambda one: one.itemsize)
    return jnp.dtype(dtype)


@contextlib.contextmanager
def as_reference() -> Iterator[None]:
    """A reference keeps a subclass's overrides. Inside, it does not share their faults."""
    with _keeping_to_the_mask(), nn.intercept_methods(_replacing_own_kernels):
        yield


def _replacing_own_kernels(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """A fused layer's subclass that never calls `super()` gets its stock ancestor's result."""
    layer, name = context.module, context.method_name
    if not isinstance(layer, FusedAttention) or name != layer._replaced_method:
        return method(*args, **kwargs)
    function = context.orig_method.func
    if inspect.unwrap(function) is not inspect.unwrap(getattr(type(layer), name)):
        return method(*args, **kwargs)  # this is a call to `super()`
    with overrides.layers_reached() as reached:
        result = method(*args, **kwargs)
    if layer.path in reached:
        return result
    return getattr(overrides.stock_ancestor(type(layer)), name)(layer, *args, **kwargs)


def _keeping_to_the_mask() -> contextlib.AbstractContextManager[None]:
    """Hides in Praxis's own `_dot_atten` all that the layer's caller hid."""
    given: dict[int, Any] = {}

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer, name = context.module, context.method_name
        if name not in ("__call__", "_dot_atten") or not conversion.is_attention(type(layer)):
            return method(*args, **kwargs)
        mask = args[3] if len(args) > 3 else kwargs.get("atten_mask")
        if name == "__call__":
            is_outermost = id(layer) not in given
            given.setdefault(id(layer), mask)
            try:
                return method(*args, **kwargs)
            finally:
                if is_outermost:
                    del given[id(layer)]
        outer, function = given.get(id(layer)), context.orig_method.func
        if len(args) > 3 and outer is not None and overrides.is_from_praxis(function):
            query, key = args[:2]
            if outer.shape[-1] == key.shape[1] and outer.shape[-2] in (1, query.shape[1]):
                mask = jnp.minimum(mask, praxis_masks.to_praxis(outer, query, key))
                args = *args[:3], mask, *args[4:]
        return method(*args, **kwargs)

    manager: contextlib.AbstractContextManager[None] = nn.intercept_methods(intercept)
    return manager


def by_name(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
