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

type Tracing = Callable[[], contextlib.AbstractContextManager[None]]

_ROWS, _MOST_STEPS = 2, 8
_METHODS_OF_A_STEP = frozenset(
    {"extend_step", "_dot_atten_one_step", "_dot_atten_one_step_from_qkv"}
    | {"update_decode_state", "extend_decode_state", "get_decode_state", "transform_decode_state"}
)


class Decoder:
    """One version of a layer. It runs the same rows `whole`, or `in_steps`."""

    def __init__(self, module: Any, tracing: Tracing, *, is_fused: bool) -> None:
        self.module, self._tracing, self._is_fused = module, tracing, is_fused
        self.cache_dtypes: set[Any] = set()  # known once the steps have been traced
        self.whole = jax.jit(self._whole)
        self.in_steps = jax.jit(self._in_steps)

    def _whole(self, variables: Any, inputs: Array) -> dict[str, Array]:
        with self._tracing():
            out, _ = self._prefill(variables, inputs, _ids(inputs))
        start = _first_step(inputs)
        return _results(out[:, :start], out[:, start:])

    def _in_steps(self, variables: Any, inputs: Array) -> dict[str, Array]:
        length, start, ids = inputs.shape[1], _first_step(inputs), _ids(inputs)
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
            room = decoder_utils.pad_state_fn(length - start)
            _, state = self._apply(variables | state, room, method="transform_decode_state")
            self.cache_dtypes = {array.dtype for array in jax.tree.leaves(state)}
            _, steps = jax.lax.scan(step, state, jnp.arange(start, length))
        return _results(prefill, steps.swapaxes(0, 1))

    def _prefill(self, variables: Any, inputs: Array, ids: Any) -> tuple[Array, Any]:
        """The output, and the decode state."""
        states = []

        def apply(*args: Any, **kwargs: Any) -> Any:
            out, state = self._apply(variables, *args, **kwargs)
            states.append(state)
            return out

        batch = calls.Batch(ids, calls.positions_in_documents(ids), None, inputs)
        return calls.call(self.module, apply, batch, is_fused=self._is_fused), states[0]

    def _apply(self, variables: Any, *args: Any, **options: Any) -> Any:
        rngs, mutable = calls.random_keys(1), [base_layer.DECODE_CACHE]
        return self.module.apply(variables, *args, rngs=rngs, mutable=mutable, **options)


def _ids(inputs: Array) -> Any:
    """Each row is one document. The last is padded on the left, as Praxis's prompts are."""
    rows, length, _ = inputs.shape
    ids = np.ones((rows, length), np.int32)
    ids[-1, : length // 5] = 0
    return ids


def _first_step(inputs: Array) -> int:
    length = inputs.shape[1]
    return length - min(_MOST_STEPS, length // 2)


def _results(prefill: Array, steps: Array) -> dict[str, Array]:
    return {"prefill": prefill.astype(jnp.float32), "steps": steps.astype(jnp.float32)}


class Check:
    """The comparison of one layer of a model, for any of the model's variables."""

    def __init__(
        self, layer: Layer, decoders: measure.Models[Decoder], length: int, seed: int
    ) -> None:
        self._layer, self._decoders = layer, decoders
        shape = _ROWS, length, layer.module.input_dim
        noise = np.random.default_rng(seed).standard_normal(shape)
        self._inputs = noise.astype(jnp.bfloat16).astype(np.float32)

    def compare(self, model_variables: Any) -> dict[str, Comparison]:
        """Empty if the layer cannot decode."""
        variables = self._layer.own_variables(model_variables)
        float32, stock, fused = self._decoders.float32, self._decoders.stock, self._decoders.fused
        has_own_step = _has_own_step(type(float32.module))
        if not has_own_step and not self._praxis_can_decode(variables):
            return {}

        jax.eval_shape(fused.in_steps, variables, self._inputs)
        yardstick = _with_a_coarse_cache(stock.whole, fused.cache_dtypes, self._decoders.dtype)
        results = self._compare(float32.whole, yardstick, fused.in_steps, variables)
        if measure.passes(results) or has_own_step:
            return results
        # Some of Praxis's steps differ from the whole pass, and a fused layer must follow them.
        results = self._compare(float32.in_steps, stock.in_steps, fused.in_steps, variables)
        if measure.passes(results):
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
    """Whether the last method of a layer on the way to the error is neither Praxis's nor ours."""
    packages = [
        frame.f_globals["__name__"].partition(".")[0]
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if isinstance(frame.f_locals.get("self"), base_layer.BaseLayer)
    ]
    last = next((one for one in reversed(packages) if one != "flax"), "praxis")
    return last not in ("praxis", "praxis_cudnn_attn")


def _has_own_step(cls: type) -> bool:
    """Whether a user's code decides what a step computes, so that stock Praxis is no witness."""
    for base in cls.__mro__:
        is_a_user_s = not (overrides.is_from_praxis(base) or overrides.is_ours(base))
        if is_a_user_s and _METHODS_OF_A_STEP & vars(base).keys():
            return True
    return functions.are_supplied_by(cls)


def _with_a_coarse_cache(whole: Run, cache_dtypes: set[Any], dtype: Any) -> Run:
    """Gives a pass the error that a cache with fewer bits than the model may rightly have."""
    roundings = [_rounding(one) for one in cache_dtypes if one.itemsize < dtype.itemsize]
    if not any(roundings):
        return whole

    def run(variables: Any, inputs: Any) -> dict[str, Array]:
        return whole(measure.nudged(variables, 0, max(roundings)), inputs)

    return run


def _rounding(dtype: Any) -> float:
    """About the relative error of numbers that are kept in this dtype, with a good scale."""
    if jnp.issubdtype(dtype, jnp.floating):
        return float(jnp.finfo(dtype).eps) / 4
    if jnp.issubdtype(dtype, jnp.integer):
        return 2.0 ** (1 - jnp.iinfo(dtype).bits)
    return 0.0
