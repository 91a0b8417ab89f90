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
from praxis_cudnn_attn.comparison.witness import attach_report
from praxis_cudnn_attn.layers import conversion, functions, overrides

type Path = tuple[str, ...]  # the names of the layers from the model down, as in Flax

# The keywords with which Praxis calls an attention layer.
_USUAL_ARGUMENTS = {"query_segment_pos", "key_segment_pos", "atten_mask"}


@dataclasses.dataclass
class Layer:
    """An attention layer of a model.

    Attributes:
      path: Where it lies in the model.
      kind: Its class, settings and place. Layers that differ only by their number in a stack
        are of one kind.
      module: An unbound copy that has all that its parents set, and can be applied by itself.
      is_causal: Whether it is self attention in a part of the model that can generate.
      has_usual_arguments: Whether the model calls it as it would call Praxis's own.
      shapes: The shapes of its parameters, by name. In a scanned stack, those of a single layer.
    """

    path: Path
    kind: str
    module: Any
    is_causal: bool
    has_usual_arguments: bool
    shapes: dict[str, tuple[int, ...]]

    @property
    def decodes(self) -> bool:
        """Whether the model would run steps of decoding on this layer."""
        return self.is_causal and getattr(self.module, "decode_cache", True)

    @property
    def head_size(self) -> int:
        """The size of one head, which a config may leave to be worked out."""
        size: int = self.module.dim_per_head or self.module.hidden_dim // self.module.num_heads
        return size

    def own_variables(self, model_variables: Any) -> dict[str, Any]:
        """Returns this layer's part of the model's variables. In a scanned stack, the first's."""
        stacked = {}
        for collection, tree in model_variables.items():
            for part in self.path:
                tree = tree.get(part, {})
            stacked[collection] = tree

        # Every variable has the same leading axes, so any parameter shows how many there are.
        name, parameter = next(iter(by_name(stacked[base_layer.PARAMS]).items()))
        first = self.index_of_first_layer(name, parameter)
        variables: dict[str, Any] = jax.tree.map(lambda array: array[first], stacked)
        return variables

    def index_of_first_layer(self, name: str, parameter: Array) -> tuple[int, ...]:
        """Returns a 0 for each leading axis that a scan or a pipeline adds to a parameter."""
        return (0,) * (parameter.ndim - len(self.shapes[name]))


class Survey:
    """Finds a model's attention layers while it is traced, and can measure their logits.

    Attributes:
      layers: The layers that it has found, by path.
    """

    def __init__(self) -> None:
        self.layers: dict[Path, Layer] = {}
        self._measures_logits = False
        # For each model or stack whose call is under way, outermost first.
        self._can_generate: list[bool] = []
        self._sizes: dict[Path, float] = {}

    def measure_logits(self) -> None:
        """Makes the program report the size of each layer's logits. Call it before any trace."""
        assert not self.layers, "The model has been traced already, and will report nothing."
        self._measures_logits = True

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context inside which the model must be traced."""
        manager: contextlib.AbstractContextManager[None] = nn.intercept_methods(self._intercept)
        return manager

    def first_of_each_kind(self) -> list[Path]:
        """Returns the path of the first layer of each kind. The others run the same code."""
        firsts: dict[str, Path] = {}
        for path, layer in self.layers.items():
            firsts.setdefault(layer.kind, path)
        return list(firsts.values())

    def logit_sizes(self, run: Callable[[], Any]) -> dict[Path, float]:
        """Runs the model, and returns each layer's rough standard deviation of uncapped logits."""
        self._sizes = {}
        jax.block_until_ready(run())
        return self._sizes

    def _intercept(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        """Flax calls this in the place of each method of each layer."""
        layer = context.module
        name = context.method_name
        if name == "__call__":
            if conversion.is_attention(type(layer)):
                self._add_layer(layer, args, kwargs)
            with self._inside(layer):
                return method(*args, **kwargs)

        result = method(*args, **kwargs)
        if (
            self._measures_logits
            and name == _method_to_measure(layer)
            and layer.path in self.layers
        ):
            return self._with_a_report(context, args, kwargs, result)
        return result

    @contextlib.contextmanager
    def _inside(self, layer: Any) -> Iterator[None]:
        """Notes whether a language model or a stack can generate, for as long as it is called."""
        depth = len(self._can_generate)
        if isinstance(layer, layers.TransformerLm):
            self._can_generate.append(layer.model_type != LanguageModelType.BIDIRECTIONAL)
        if isinstance(layer, layers.StackedTransformer):
            self._can_generate.append(layer.mask_self_attention)
        try:
            yield
        finally:
            del self._can_generate[depth:]

    def _add_layer(self, layer: Any, args: Any, kwargs: Any) -> None:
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

    def _with_a_report(self, context: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """Returns the method's result, whose computation now also reports the logits' size."""
        layer = context.module
        function = context.orig_method.func
        if not (overrides.is_from_praxis(function) or overrides.is_ours(function)):
            return result  # an override may yet change the queries and keys

        if context.method_name == "_qkv":
            query, key = result[:2]
        else:
            arguments = inspect.signature(context.orig_method).bind(*args, **kwargs).arguments
            query, key = arguments["query"], arguments["key"]
        size = _size_of_logits(_scale_queries(layer, query), key)

        first, *others = result
        listener = functools.partial(self._note_size, layer.path)
        return attach_report(first, listener, size), *others

    def _note_size(self, path: Path, size: Array) -> None:
        # A scanned stack has one path for all of its layers.
        self._sizes[path] = max(float(size), self._sizes.get(path, 0))


def _size_of_logits(query: Array, key: Array) -> Array:
    """Estimates the standard deviation of the products of scaled queries and keys."""
    query, key = jax.lax.stop_gradient((query, key))
    # What all keys share changes no probability. But it may be all that there is, as in Pax's
    # synthetic data, and the logits must not grow without bound then.
    differences = key - key.mean(axis=1, keepdims=True)
    spread = jnp.maximum(root_mean_square(differences), root_mean_square(key) / 4)
    size: Array = root_mean_square(query) * spread * query.shape[-1] ** 0.5
    return size


def _kind(layer: Any) -> str:
    """Returns a layer's class, its path without any numbers, and its settings, as text."""
    names = [field.name for field in dataclasses.fields(layer) if field.name != "parent"]
    settings = [getattr(layer, name) for name in names]
    place = re.sub(r"\d+", "", "/".join(layer.path))
    return repr((type(layer), place, settings))


def _method_to_measure(layer: Any) -> str:
    """Names the layer's last method that has the queries and keys, before they are multiplied."""
    if not isinstance(layer, GroupedQueryAttention):
        return "_dot_atten"
    # With a mask or score function, this layer does not call `_atten_context`.
    return "_qkv" if functions.are_supplied_by(type(layer)) else "_atten_context"


def _scale_queries(layer: Any, query: Array) -> Array:
    """Returns the queries, times all that the layer multiplies its logits by."""
    per_head = query.shape[-1] ** -0.5
    if isinstance(layer, GroupedQueryAttention):
        return query * per_head / layer.atten_temp
    query = layer._scale_query(query)
    return query * per_head if getattr(layer, "scale_logits_by_head_dims", False) else query
