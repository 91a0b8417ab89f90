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

_MAX_ROUNDS = 5  # of scaling a layer and measuring it again
_CLOSE_ENOUGH = 1.2  # as a ratio between the wanted and the measured size
# The children of a layer whose parameters are never gains.
_PROJECTIONS = ("query/", "key/", "value/", "combined_qkv/", "post/", "relative_bias/")


class Sharpened(NamedTuple):
    """The sets of variables on which a model is compared. They share all but a few arrays."""

    usual: Any  # the set in which each chosen layer's logits have the usual size
    large: dict[Path, Any]  # for each chosen layer, the set in which its logits are large

    @property
    def sets(self) -> list[Any]:
        """All of the sets, with the usual one first."""
        return [self.usual, *self.large.values()]


def sharpen(
    variables: Any, paths: Sequence[Path], survey: Survey, run: Callable[[Any], Any]
) -> Sharpened:
    """Returns sets of variables in which the chosen layers have usual, and then large, logits.

    Args:
      variables: The model's new variables.
      paths: The attention layers to change.
      survey: One that watches the model. The model must not have been traced yet.
      run: Runs the model, given its variables.
    """
    survey.measure_logits()
    jax.block_until_ready(run(variables))  # so that the survey finds the layers
    tuners = {path: _Tuner(survey, path, run) for path in paths}
    for tuner in tuners.values():
        variables = tuner.change_parameters(variables, _with_unit_gain)
        variables = tuner.tune(variables, reference.USUAL_LOGITS)

    large = {}
    for path, tuner in tuners.items():
        cap = getattr(tuner.layer.module, "atten_logit_cap", None)
        # At half of the cap, stock's own rounding can hide a wrong cap in short documents.
        large[path] = tuner.tune(variables, reference.large_logits(cap, share_of_the_cap=1))
    return Sharpened(variables, large)


class _Tuner:
    """Sets the size of one layer's logits. It measures them, as a subclass may compute anything."""

    def __init__(self, survey: Survey, path: Path, run: Callable[[Any], Any]) -> None:
        self.layer = survey.layers[path]
        self._survey = survey
        self._path = path
        self._run = run

    def tune(self, variables: Any, wanted: float) -> Any:
        """Returns variables that bring the logits' standard deviation towards `wanted`."""
        size = self._logit_size(variables)
        if not 0 < size < math.inf:
            return variables

        scale = _scale_projections if self._follows_projections(variables, size) else _scale_gains
        for _ in range(_MAX_ROUNDS):
            factor = wanted / size
            if 1 / _CLOSE_ENOUGH < factor < _CLOSE_ENOUGH:
                break
            scaled = self.change_parameters(variables, functools.partial(scale, factor=factor))
            size = self._logit_size(scaled)
            if not 0 < size < math.inf:
                break
            variables = scaled
        return variables

    def _follows_projections(self, variables: Any, size: float) -> bool:
        """Returns whether the logits grow with the projections, which a norm would prevent."""
        larger = self.change_parameters(variables, functools.partial(_scale_projections, factor=16))
        return self._logit_size(larger) > 2 * size

    def _logit_size(self, variables: Any) -> float:
        """Runs the model, and returns the size of this layer's logits, or 0 if it reports none."""
        sizes = self._survey.logit_sizes(functools.partial(self._run, variables))
        return sizes.get(self._path, 0)

    def change_parameters(self, variables: Any, change: _Change) -> Any:
        """Returns the model's variables, with `change` applied to this layer's parameters."""
        prefix = "".join(f"{part}/" for part in self._path)
        names_in_the_layer = {prefix + name: name for name in self.layer.shapes}

        def apply(keys: Any, array: Any) -> Any:
            name_in_the_model = jax.tree_util.keystr(keys, simple=True, separator="/")
            name = names_in_the_layer.get(name_in_the_model)
            if name is None:
                return array
            first = self.layer.index_of_first_layer(name, array)
            array = jnp.asarray(array)
            return array.at[first].set(change(self.layer, name, array[first]))

        params = jax.tree.map_with_path(apply, variables[base_layer.PARAMS])
        return type(variables)({**variables, base_layer.PARAMS: params})


def _with_unit_gain(layer: Layer, name: str, weights: Array) -> Array:
    """Makes a projection keep the size of its inputs, so that no bias drowns what it computes."""
    if name in ("query/w", "key/w", "value/w"):
        fan_in = weights.shape[0]
    elif name == "combined_qkv/w":
        fan_in = weights.shape[1]
    elif name == "post/w":
        fan_in = layer.module.num_heads * layer.head_size
    else:
        return weights
    size = reference.root_mean_square(weights).astype(weights.dtype)
    return jnp.where(size > 0, weights / (size * fan_in**0.5), weights)


def _scale_projections(layer: Layer, name: str, weights: Array, *, factor: float) -> Array:
    """Multiplies the logits by `factor`, through the weights of the queries and the keys."""
    if name in ("query/w", "key/w"):
        return weights * factor**0.5
    if name == "combined_qkv/w":  # its first axis has the queries, the keys and the values
        return weights.at[:2].multiply(factor**0.5)
    return weights


def _scale_gains(layer: Layer, name: str, gain: Array, *, factor: float) -> Array:
    """Multiplies the logits by about `factor`, which is spread over all of the layer's gains.

    Praxis's gains, such as `per_dim_scale`, multiply by about 1 more than their value.
    """
    gains = [other for other in layer.shapes if _is_a_gain(layer, other)]
    if name not in gains:
        return gain
    return (gain + 1) * factor ** (1 / len(gains)) - 1


def _is_a_gain(layer: Layer, name: str) -> bool:
    """Guesses, from its name and shape, whether a parameter multiplies each entry of a head."""
    if name.startswith(_PROJECTIONS) or name.endswith("bias"):
        return False
    return layer.shapes[name][-1:] == (layer.head_size,)
