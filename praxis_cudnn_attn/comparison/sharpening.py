"""Turns new weights into ones whose logits have a trained model's size.

With new weights all attention is nearly uniform, so a wrong cap or scale changes nothing. Only the
first layer of each kind is changed, and only one at a time gets large logits. A stack of random,
sharp layers is chaotic: its rounding errors would grow until they hid any fault.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from praxis import base_layer

from praxis_cudnn_attn.attention.checks import reference
from praxis_cudnn_attn.comparison.survey import Layer, Path, Survey

# Takes a layer, the name of one of its parameters, and that parameter. Returns the new one.
type _Change = Callable[[Layer, str, Array], Array]

_ROUNDS = 5
_CLOSE_ENOUGH = 1.2
_PROJECTIONS = ("query/", "key/", "value/", "combined_qkv/", "post/", "relative_bias/")


class Sharpened(NamedTuple):
    """Sets of a model's variables. They share all but a few arrays."""

    usual: Any
    large: dict[Path, Any]  # for each layer, the set in which its logits are large

    @property
    def sets(self) -> list[Any]:
        return [self.usual, *self.large.values()]


def sharpened(
    variables: Any, paths: Sequence[Path], survey: Survey, run: Callable[[Any], Any]
) -> Sharpened:
    """Changes the layers at `paths`. `run` takes variables, and runs what `survey` watches."""
    survey.measure_logits()
    jax.block_until_ready(run(variables))  # so that the survey finds the layers
    tuners = {path: _Tuner(survey, path, run) for path in paths}
    for tuner in tuners.values():
        variables = tuner.changed(variables, _with_unit_gain)
        variables = tuner.tuned(variables, reference.USUAL_LOGITS)
    large = {}
    for path, tuner in tuners.items():
        cap = getattr(tuner.layer.module, "atten_logit_cap", None)
        # At half of the cap, stock's own rounding can hide a wrong cap in short documents.
        large[path] = tuner.tuned(variables, reference.large_logits(cap, share_of_the_cap=1))
    return Sharpened(variables, large)


class _Tuner:
    """Sets the size of one layer's logits, by measuring them. A subclass may compute anything."""

    def __init__(self, survey: Survey, path: Path, run: Callable[[Any], Any]) -> None:
        self.layer = survey.layers[path]
        self._survey, self._path, self._run = survey, path, run

    def tuned(self, variables: Any, wanted: float) -> Any:
        size = self._size(variables)
        if not 0 < size < math.inf:
            return variables
        knob = _larger_projections if self._follows_projections(variables, size) else _larger_gains
        for _ in range(_ROUNDS):
            if 1 / _CLOSE_ENOUGH < wanted / size < _CLOSE_ENOUGH:
                break
            turned = self.changed(variables, functools.partial(knob, factor=wanted / size))
            size = self._size(turned)
            if not 0 < size < math.inf:
                break
            variables = turned
        return variables

    def _follows_projections(self, variables: Any, size: float) -> bool:
        """False for a layer that normalises its queries and keys."""
        larger = self.changed(variables, functools.partial(_larger_projections, factor=16))
        return self._size(larger) > 2 * size

    def _size(self, variables: Any) -> float:
        sizes = self._survey.logit_sizes(functools.partial(self._run, variables))
        return sizes.get(self._path, 0)

    def changed(self, variables: Any, change: _Change) -> Any:
        """The model's variables, with `change` applied to each of this layer's parameters."""
        prefix = "".join(f"{part}/" for part in self._path)
        own_names = {prefix + name: name for name in self.layer.shapes}

        def apply(keys: Any, array: Any) -> Any:
            name = own_names.get(jax.tree_util.keystr(keys, simple=True, separator="/"))
            if name is None:
                return array
            first = self.layer.first_in_the_stack(name, array)
            array = jnp.asarray(array)
            return array.at[first].set(change(self.layer, name, array[first]))

        params = jax.tree.map_with_path(apply, variables[base_layer.PARAMS])
        return type(variables)({**variables, base_layer.PARAMS: params})


def _with_unit_gain(layer: Layer, name: str, weights: Array) -> Array:
    """Makes a projection keep the size of its inputs, so that no bias drowns what it computes."""
    if name in ("query/w", "key/w", "value/w"):
        inputs = weights.shape[0]
    elif name == "combined_qkv/w":
        inputs = weights.shape[1]
    elif name == "post/w":
        inputs = layer.module.num_heads * layer.head_size
    else:
        return weights
    size = reference.root_mean_square(weights).astype(weights.dtype)
    return jnp.where(size > 0, weights / (size * inputs**0.5), weights)


def _larger_projections(layer: Layer, name: str, weights: Array, *, factor: float) -> Array:
    if name in ("query/w", "key/w"):
        return weights * factor**0.5
    if name == "combined_qkv/w":  # its first axis has the queries, the keys and the values
        return weights.at[:2].multiply(factor**0.5)
    return weights


def _larger_gains(layer: Layer, name: str, gain: Array, *, factor: float) -> Array:
    """Praxis's gains, such as `per_dim_scale`, multiply by about 1 more than their value."""
    gains = [other for other in layer.shapes if _is_a_gain(layer, other)]
    if name not in gains:
        return gain
    return (gain + 1) * factor ** (1 / len(gains)) - 1


def _is_a_gain(layer: Layer, name: str) -> bool:
    if name.startswith(_PROJECTIONS) or name.endswith("bias"):
        return False
    return layer.shapes[name][-1:] == (layer.head_size,)
