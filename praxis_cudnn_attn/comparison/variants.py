"""Makes the versions of a config that are compared, and sets the rules by which stock ones run.

A stock version keeps the overrides of a user's subclasses. `as_reference` keeps it from sharing
their faults, which would make the comparison pass.
"""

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

_WINDOW_FIELDS = "left_context", "right_context", "local_window_size"


def fused_layers(config: Any) -> list[Any]:
    """Returns the configs of all the fused attention layers in a config."""
    return conversion.configs(config, FusedAttention)


def with_fprop_dtype(config: Any, dtype: Any) -> Any:
    """Returns a copy of a config in which every layer computes in `dtype`."""
    config = copy.deepcopy(config)
    for node in conversion.configs(config):
        # A layer that sets no dtype inherits its parent's.
        is_set = fdl.ordered_arguments(node).get("fprop_dtype") is not None
        if is_set or (node is config and hasattr(node, "fprop_dtype")):
            node.fprop_dtype = jnp.dtype(dtype)
    return config


def with_negligible_dropout(config: Any) -> Any:
    """Returns a copy whose dropout is too rare to happen, but still selects the job's kernel."""
    config = copy.deepcopy(config)
    for node in conversion.configs(config):
        for name, value in fdl.ordered_arguments(node, include_defaults=True).items():
            if name.endswith(("dropout_prob", "droppath_prob")) and value:
                setattr(node, name, RATE_THAT_DROPS_NOTHING)
            if name in ("keep_prob", "survival_prob") and value is not None:
                setattr(node, name, 1.0)
    return config


def with_windows_of_at_most(config: Any, keys: int) -> Any:
    """Returns a copy in which no layer's window reaches further than `keys` to either side."""
    config = copy.deepcopy(config)
    for node in conversion.configs(config):
        for name in _WINDOW_FIELDS:
            window = getattr(node, name, None)  # a number, or one for each side
            if window is not None:
                setattr(node, name, jax.tree.map(lambda reach: min(reach, keys), window))
    return config


def coarsest_dtype(fused: Any, dtype: Any) -> Any:
    """Returns the dtype by which a fused config that computes in `dtype` is judged.

    That is bfloat16 for a wider model that opts in to 16-bit attention, and otherwise `dtype`.
    """
    dtype = jnp.dtype(dtype)
    has_16_bit_attention = any(
        layer.attention_dtype is not None and jnp.dtype(layer.attention_dtype).itemsize == 2
        for layer in fused_layers(fused)
    )
    if has_16_bit_attention and dtype.itemsize > 2:
        return jnp.dtype(jnp.bfloat16)
    return dtype


@contextlib.contextmanager
def as_reference() -> Iterator[None]:
    """Makes a model that is traced inside fit to be a reference, whatever its subclasses override.

    An override can then neither drop a part of the mask, nor put its own kernel in Praxis's place.
    """
    with (
        nn.intercept_methods(_MaskEnforcer().intercept),
        nn.intercept_methods(_replace_a_subclass_s_kernel),
    ):
        yield


def _replace_a_subclass_s_kernel(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """A Flax interceptor that gives stock's result to a fused subclass that skips `super()`."""
    layer = context.module
    name = context.method_name
    if not isinstance(layer, FusedAttention) or name != layer._replaced_method:
        return method(*args, **kwargs)
    function = context.orig_method.func
    if inspect.unwrap(function) is not inspect.unwrap(getattr(type(layer), name)):
        return method(*args, **kwargs)  # this is a call to `super()`

    with overrides.layers_reached() as reached:
        result = method(*args, **kwargs)
    if layer.path in reached:
        return result
    stock_method = getattr(overrides.stock_ancestor(type(layer)), name)
    return stock_method(layer, *args, **kwargs)


class _MaskEnforcer:
    """Makes Praxis's own `_dot_atten` hide all that the mask given to the layer's `__call__` hides.

    Both methods take the mask as their fourth argument, after the queries, keys and values.
    """

    def __init__(self) -> None:
        self._caller_masks: dict[int, Any] = {}  # by the id of each layer whose call is under way

    def intercept(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        """The interceptor for `nn.intercept_methods`."""
        layer = context.module
        name = context.method_name
        if name not in ("__call__", "_dot_atten") or not conversion.is_attention(type(layer)):
            return method(*args, **kwargs)

        if name == "__call__":
            mask = args[3] if len(args) > 3 else kwargs.get("atten_mask")
            with self._remembering(layer, mask):
                return method(*args, **kwargs)

        if len(args) > 3 and overrides.is_from_praxis(context.orig_method.func):
            query, key, value, mask, *others = args
            mask = self._add_the_caller_s_mask(layer, mask, query, key)
            return method(query, key, value, mask, *others, **kwargs)
        return method(*args, **kwargs)

    @contextlib.contextmanager
    def _remembering(self, layer: Any, mask: Any) -> Iterator[None]:
        """Keeps the mask of a layer's outermost `__call__`, and not one that goes to `super()`."""
        if id(layer) in self._caller_masks:
            yield
            return
        self._caller_masks[id(layer)] = mask
        try:
            yield
        finally:
            del self._caller_masks[id(layer)]

    def _add_the_caller_s_mask(self, layer: Any, mask: Any, query: Any, key: Any) -> Any:
        """Returns `mask` joined with the caller's, unless an override has changed the lengths."""
        outer = self._caller_masks.get(id(layer))
        if outer is None:
            return mask
        if outer.shape[-1] != key.shape[1] or outer.shape[-2] not in (1, query.shape[1]):
            return mask
        return jnp.minimum(mask, praxis_masks.to_praxis(outer, query, key))


def by_name(tree: Any) -> dict[str, Any]:
    """Flattens a tree to a dict of its leaves, with names such as "query/w"."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
