"""Compares an attention layer's prefill and steps with its whole forward pass.

The layer runs by itself. In a model's output its share would be small, and other layers, such as a
mixture of experts, have steps that rightly differ from their whole pass.
"""

import contextlib
import logging
import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from praxis import base_layer, decoder_utils
from praxis.layers import attentions

from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.comparison import calls, measure
from praxis_cudnn_attn.comparison.agreement import Comparison
from praxis_cudnn_attn.comparison.measure import Run
from praxis_cudnn_attn.comparison.survey import Layer
from praxis_cudnn_attn.layers import functions, overrides

# Returns the context in which one version of a model is traced.
type Tracing = Callable[[], contextlib.AbstractContextManager[None]]

_ROWS = 2
_MAX_STEPS = 8
# A subclass that overrides any of these decides for itself what a step computes.
_METHODS_OF_A_STEP = frozenset(
    {
        "extend_step",
        "_dot_atten_one_step",
        "_dot_atten_one_step_from_qkv",
        "update_decode_state",
        "extend_decode_state",
        "get_decode_state",
        "transform_decode_state",
    }
)


class Decoder:
    """Runs one version of an attention layer on the same rows in two ways.

    Both ways take the layer's variables and `[B,T,D]` inputs. They return the output for the last
    few tokens under "steps", and that for the earlier ones under "prefill".

    Attributes:
      module: The layer.
      whole: Runs one forward pass over all the tokens.
      in_steps: Runs a prefill, and then `extend_step` for each of the last tokens.
      cache_dtypes: The dtypes in the decode state. It is empty until `in_steps` has been traced.
    """

    def __init__(self, module: Any, tracing: Tracing, *, is_fused: bool) -> None:
        self.module = module
        self.whole = jax.jit(self._whole)
        self.in_steps = jax.jit(self._in_steps)
        self.cache_dtypes: set[Any] = set()
        self._tracing = tracing
        self._is_fused = is_fused

    def _whole(self, variables: Any, inputs: Array) -> dict[str, Array]:
        with self._tracing():
            out, _ = self._prefill(variables, inputs, _segment_ids(inputs))
        start = _prefill_length(inputs)
        return _results(prefill=out[:, :start], steps=out[:, start:])

    def _in_steps(self, variables: Any, inputs: Array) -> dict[str, Array]:
        length = inputs.shape[1]
        start = _prefill_length(inputs)
        ids = _segment_ids(inputs)
        inputs = inputs.astype(self.module.fprop_dtype)
        mask = attentions.causal_segment_mask(jnp.asarray(ids))
        positions = jnp.asarray(calls.positions_in_documents(ids))

        def step(state: Any, time: Array) -> tuple[Any, Array]:
            out, state = self._apply(
                variables | state,
                inputs[:, time],
                atten_mask=mask[:, :, time],
                time_step=time,
                segment_pos=positions[:, time],
                method="extend_step",
            )
            return state, out

        with self._tracing():
            prefill, state = self._prefill(variables, inputs[:, :start], ids[:, :start])
            pad_cache = decoder_utils.pad_state_fn(length - start)
            _, state = self._apply(variables | state, pad_cache, method="transform_decode_state")
            self.cache_dtypes = {array.dtype for array in jax.tree.leaves(state)}
            _, steps = jax.lax.scan(step, state, jnp.arange(start, length))
        return _results(prefill, steps.swapaxes(0, 1))

    def _prefill(self, variables: Any, inputs: Array, ids: Any) -> tuple[Array, Any]:
        """Runs the layer's `__call__`, and returns its output and its decode state."""
        states = []

        def apply(*args: Any, **kwargs: Any) -> Any:
            out, state = self._apply(variables, *args, **kwargs)
            states.append(state)
            return out

        batch = calls.Batch(ids, calls.positions_in_documents(ids), tokens=None, inputs=inputs)
        out = calls.call_layer(self.module, apply, batch, is_fused=self._is_fused)
        return out, states[0]

    def _apply(self, variables: Any, *args: Any, **options: Any) -> Any:
        """Runs a method of the layer, and returns its result and the new decode state."""
        rngs = calls.random_keys(1)
        mutable = [base_layer.DECODE_CACHE]
        return self.module.apply(variables, *args, rngs=rngs, mutable=mutable, **options)


def _segment_ids(inputs: Array) -> Any:
    """Returns one document a row. The last row is padded on the left, as Praxis's prompts are."""
    rows, length, _ = inputs.shape
    ids = np.ones((rows, length), np.int32)
    ids[-1, : length // 5] = 0
    return ids


def _prefill_length(inputs: Array) -> int:
    length = inputs.shape[1]
    return length - min(_MAX_STEPS, length // 2)


def _results(prefill: Array, steps: Array) -> dict[str, Array]:
    return {"prefill": prefill.astype(jnp.float32), "steps": steps.astype(jnp.float32)}


class Check:
    """Compares the decoding of one of a model's layers, on random rows of `length` tokens."""

    def __init__(
        self, layer: Layer, decoders: measure.Models[Decoder], length: int, seed: int
    ) -> None:
        self._layer = layer
        self._decoders = decoders
        shape = _ROWS, length, layer.module.input_dim
        self._inputs = calls.random_inputs(np.random.default_rng(seed), shape)

    def compare(self, model_variables: Any) -> dict[str, Comparison]:
        """Judges the fused layer's prefill and steps. The dict is empty if Praxis cannot decode.

        They are compared with the stock layer's whole pass. If that fails, and the steps are
        Praxis's own, they are compared with the stock layer's steps instead.
        """
        variables = self._layer.own_variables(model_variables)
        float32 = self._decoders.float32
        stock = self._decoders.stock
        fused = self._decoders.fused
        has_own_step = _has_own_step(type(float32.module))
        if not has_own_step and not self._praxis_can_decode(variables):
            return {}

        jax.eval_shape(fused.in_steps, variables, self._inputs)  # this sets `cache_dtypes`
        stock_whole = _with_a_coarse_cache(stock.whole, fused.cache_dtypes, self._decoders.dtype)
        results = self._compare(float32.whole, stock_whole, fused.in_steps, variables)
        if measure.all_within_limits(results) or has_own_step:
            return results

        # Some of Praxis's steps differ from the whole pass, and a fused layer must follow them.
        results = self._compare(float32.in_steps, stock.in_steps, fused.in_steps, variables)
        if measure.all_within_limits(results):
            log_once(
                logging.WARNING,
                f"{type(float32.module).__name__}'s steps differ from its whole forward pass, on "
                "stock Praxis as well. If it overrides _dot_atten, make the same change in "
                "_dot_atten_one_step.",
            )
        return results

    def _compare(
        self, float32: Run, stock: Run, fused: Run, variables: Any
    ) -> dict[str, Comparison]:
        models = measure.Models(float32, stock, fused, self._decoders.dtype)
        return measure.compare(models, variables, [self._inputs]).results

    def _praxis_can_decode(self, variables: Any) -> bool:
        """Returns whether the stock layer's steps can be traced. A user's own error is raised."""
        try:
            jax.eval_shape(self._decoders.float32.in_steps, variables, self._inputs)
        except Exception as error:  # only Praxis knows which of its layers can
            if _is_from_a_user_s_layer(error):
                raise
            log_once(
                logging.WARNING, f"Decoding is not compared, since stock Praxis raises {error!r}."
            )
            return False
        return True


def _is_from_a_user_s_layer(error: Exception) -> bool:
    """Returns whether the innermost method of a layer in the traceback is a user's."""
    innermost_package = "praxis"
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if isinstance(frame.f_locals.get("self"), base_layer.BaseLayer):
            package = frame.f_globals["__name__"].partition(".")[0]
            if package != "flax":  # which wraps every method
                innermost_package = package
    return innermost_package not in ("praxis", "praxis_cudnn_attn")


def _has_own_step(cls: type) -> bool:
    """Returns whether a user's code, and not only Praxis's, decides what a step computes."""
    for base in cls.__mro__:
        is_user_class = not (overrides.is_from_praxis(base) or overrides.is_ours(base))
        if is_user_class and _METHODS_OF_A_STEP & vars(base).keys():
            return True
    return functions.are_supplied_by(cls)


def _with_a_coarse_cache(whole: Run, cache_dtypes: set[Any], model_dtype: Any) -> Run:
    """Returns the stock pass, with the error that a cache of fewer bits than the model would add.

    The error comes from nudging the weights, and it widens the limit on the fused layer.
    """
    errors = [
        _rounding_error(dtype) for dtype in cache_dtypes if dtype.itemsize < model_dtype.itemsize
    ]
    largest_error = max(errors, default=0)
    if largest_error == 0:
        return whole

    def run(variables: Any, inputs: Any) -> dict[str, Array]:
        return whole(measure.nudge_parameters(variables, 0, largest_error), inputs)

    return run


def _rounding_error(dtype: Any) -> float:
    """Returns the rough relative error of well-scaled numbers that are stored in this dtype."""
    if jnp.issubdtype(dtype, jnp.floating):
        return float(jnp.finfo(dtype).eps) / 4
    if jnp.issubdtype(dtype, jnp.integer):
        return 2.0 ** (1 - jnp.iinfo(dtype).bits)
    return 0.0
