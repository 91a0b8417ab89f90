"""Watches a model run, to find its attention layers and the size of their logits."""

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from praxis import base_layer, layers
from praxis.layers.grouped_query_attention import GroupedQueryAttention
from praxis.layers.transformer_models import LanguageModelType

from praxis_cudnn_attn.attention.checks.reference import root_mean_square
from praxis_cudnn_attn.comparison.variants import by_name
from praxis_cudnn_attn.comparison.witness import reporting
from praxis_cudnn_attn.layers import conversion, functions, overrides

type Path = tuple[str, ...]

_USUAL_ARGUMENTS = {"query_segment_pos", "key_segment_pos", "atten_mask"}


@dataclasses.dataclass
class Layer:
    """An attention layer of a model.

    Attributes:
      path: Where it lies in the model.
      kind: What tells it from the model's other layers, but for its number in a stack.
      module: A copy that has all that its parents set, and can be applied by itself.
      is_causal: Whether it is self attention in a part of the model that can generate.
      has_usual_arguments: Whether the model calls it as it would call Praxis's own.
      shapes: Of its parameters, by name. In a scanned stack, those of a single layer.
    """

    path: Path
    kind: str
    module: Any
    is_causal: bool
    has_usual_arguments: bool
    shapes: dict[str, tuple[int, ...]]

    @property
    def decodes(self) -> bool:
        return self.is_causal and getattr(self.module, "decode_cache", True)

    @property
    def head_size(self) -> int:
        size: int = self.module.dim_per_head or self.module.hidden_dim // self.module.num_heads
        return size

    def own_variables(self, model_variables: Any) -> dict[str, Any]:
        """Its part of the model's variables. In a stack that shares a path, the first layer's."""
        found = {}
        for collection, tree in model_variables.items():
            for part in self.path:
                tree = tree.get(part, {})
            found[collection] = tree
        name, parameter = next(iter(by_name(found[base_layer.PARAMS]).items()))
        first = self.first_in_the_stack(name, parameter)
        own: dict[str, Any] = jax.tree.map(lambda array: array[first], found)
        return own

    def first_in_the_stack(self, name: str, parameter: Array) -> tuple[int, ...]:
        """The index of the first layer. A scanned or pipelined stack has leading axes for them."""
        return (0,) * (parameter.ndim - len(self.shapes[name]))


class Survey:
    """Holds each attention layer, by its path."""

    def __init__(self) -> None:
        self.layers: dict[Path, Layer] = {}
        self._measures = False
        self._can_generate: list[bool] = []  # for each model or stack whose call is under way
        self._sizes: dict[Path, float] = {}

    def measure_logits(self) -> None:
        """Makes the program report the size of each layer's logits as it runs."""
        assert not self.layers, "The model has been traced already, and will report nothing."
        self._measures = True

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Trace the model inside this."""
        manager: contextlib.AbstractContextManager[None] = nn.intercept_methods(self._intercept)
        return manager

    def first_of_each_kind(self) -> list[Path]:
        """The other layers run the same code as one of these."""
        firsts: dict[str, Path] = {}
        for path, layer in self.layers.items():
            firsts.setdefault(layer.kind, path)
        return list(firsts.values())

    def logit_sizes(self, run: Callable[[], Any]) -> dict[Path, float]:
        """Runs the traced program, and gives the spread of each layer's logits before the cap."""
        self._sizes = {}
        jax.block_until_ready(run())
        return self._sizes

    def _intercept(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer, name = context.module, context.method_name
        if name == "__call__":
            if conversion.is_attention(type(layer)):
                self._add(layer, args, kwargs)
            with self._inside(layer):
                return method(*args, **kwargs)
        result = method(*args, **kwargs)
        if self._measures and name == _method_with_the_factors(layer) and layer.path in self.layers:
            return self._measured(context, args, kwargs, result)
        return result

    @contextlib.contextmanager
    def _inside(self, layer: Any) -> Iterator[None]:
        depth = len(self._can_generate)
        if isinstance(layer, layers.TransformerLm):
            self._can_generate.append(layer.model_type != LanguageModelType.BIDIRECTIONAL)
        if isinstance(layer, layers.StackedTransformer):
            self._can_generate.append(layer.mask_self_attention)
        try:
            yield
        finally:
            del self._can_generate[depth:]

    def _add(self, layer: Any, args: Any, kwargs: Any) -> None:
        if layer.path in self.layers:
            return
        can_generate = self._can_generate[0] if self._can_generate else True
        parameters = by_name(layer.variables.get(base_layer.PARAMS, {}))
        self.layers[layer.path] = Layer(
            path=layer.path,
            kind=_kind(layer),
            module=layer.clone(parent=None),
            is_causal=can_generate and layer.name != "cross_attention",
            has_usual_arguments=len(args) <= 6 and kwargs.keys() <= _USUAL_ARGUMENTS,
            shapes={name: array.shape for name, array in parameters.items()},
        )

    def _measured(self, context: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """The method's result, whose computation now also reports the size of the logits."""
        layer, function = context.module, context.orig_method.func
        if not (overrides.is_from_praxis(function) or overrides.is_ours(function)):
            return result  # an override may yet change the queries and keys
        if context.method_name == "_qkv":
            query, key = result[:2]
        else:
            given = inspect.signature(context.orig_method).bind(*args, **kwargs).arguments
            query, key = given["query"], given["key"]
        query, key = jax.lax.stop_gradient((_scaled(layer, query), key))
        # What all keys share changes no probability. But it may be all that there is, as in Pax's
        # synthetic data, and the logits must not grow without bound then.
        differences = key - key.mean(axis=1, keepdims=True)
        spread = jnp.maximum(root_mean_square(differences), root_mean_square(key) / 4)
        size = root_mean_square(query) * spread * query.shape[-1] ** 0.5
        first, *others = result
        return reporting(first, functools.partial(self._note, layer.path), size), *others

    def _note(self, path: Path, size: Array) -> None:
        # A scanned stack has one path for all of its layers.
        self._sizes[path] = max(float(size), self._sizes.get(path, 0))


def _kind(layer: Any) -> str:
    names = [field.name for field in dataclasses.fields(layer) if field.name != "parent"]
    settings = [getattr(layer, name) for name in names]
    place = re.sub(r"\d+", "", "/".join(layer.path))
    return repr((type(layer), place, settings))


def _method_with_the_factors(layer: Any) -> str:
    """The last method that has the queries and the keys, before they are multiplied."""
    if not isinstance(layer, GroupedQueryAttention):
        return "_dot_atten"
    # With a mask or score function, this layer does not call `_atten_context`.
    return "_qkv" if functions.are_supplied_by(type(layer)) else "_atten_context"


def _scaled(layer: Any, query: Array) -> Array:
    """The queries, times all that the layer multiplies its logits by."""
    per_head = query.shape[-1] ** -0.5
    if isinstance(layer, GroupedQueryAttention):
        return query * per_head / layer.atten_temp
    query = layer._scale_query(query)
    return query * per_head if getattr(layer, "scale_logits_by_head_dims", False) else query
