"""Checks a layer's own mask function on a row of the job's length.

A function is opaque, so a window inside it cannot be shortened to fit a check's short rows. Only a
few of the long row's queries run, against a reference that holds no T×S array, so this is cheap.
"""

from typing import Any

import jax
import jax.numpy as jnp
from praxis import base_layer

from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.comparison import call_check, calls
from praxis_cudnn_attn.comparison.survey import Layer
from praxis_cudnn_attn.comparison.witness import Witness
from praxis_cudnn_attn.layers import functions


def failures(layer: Layer, model_variables: Any, queries: int, length: int | None) -> list[str]:
    """Checks the layer's mask function, if it has one, and returns a sentence for each failure.

    Args:
      layer: The attention layer.
      model_variables: The whole model's variables.
      queries: How many queries run. They stand at the end of the row, and then also at its start
        unless the layer is causal.
      length: The length of the job's rows. Nothing is checked unless it exceeds `queries`.
    """
    if length is None or length <= queries or not hasattr(type(layer.module), "make_mask_mod"):
        return []
    offsets = [length - queries] if layer.is_causal else [length - queries, 0]
    # These calls may take another kernel than the layer does, so the model's witness is not told.
    witness = Witness(require_gpu=False, job_seq_len=length)

    def check(module: Any) -> list[str]:
        mask_mod = _mask_function(module, length)
        if mask_mod is None:
            return []
        arguments = _call_arguments(layer, queries, length)
        messages = []
        for offset in offsets:
            mask = Mask(causal=layer.is_causal, mask_mod=mask_mod, q_offset=jnp.int32(offset))
            messages += call_check.failures(arguments | {"mask": mask}, witness)
        return messages

    # The function may read the layer's variables, so the check runs while they are bound.
    with base_layer.JaxContext.new_context():
        messages, _ = layer.module.apply(
            layer.own_variables(model_variables),
            method=check,
            rngs=calls.random_keys(1),
            mutable=[base_layer.DECODE_CACHE],
        )
    name = type(layer.module).__name__
    heading = f"With {name}'s mask function on a row of {length} tokens"
    return [f"{heading}: {message}" for message in messages]


def _mask_function(module: Any, length: int) -> Any:
    """Returns the mask function that the layer makes for one document of random inputs, or None."""
    shape = 1, length, module.input_dim
    inputs = jax.random.normal(jax.random.key(0), shape, module.fprop_dtype)
    with functions.make_for_call(module, inputs, segment_pos=None):
        return functions.take_for_plan(module, needs_stock=()).mask_mod


def _call_arguments(layer: Layer, queries: int, length: int) -> dict[str, Any]:
    """Returns arguments for `dot_product_attention` with the layer's heads, dtypes and backend."""
    module = layer.module

    def random_rows(seed: int, tokens: int) -> jax.Array:
        shape = 1, tokens, module.num_heads, layer.head_size
        return jax.random.normal(jax.random.key(seed), shape, module.fprop_dtype)

    return {
        "query": random_rows(seed=1, tokens=queries),
        "key": random_rows(seed=2, tokens=length),
        "value": random_rows(seed=3, tokens=length),
        "backend": module.backend,
        "attention_dtype": module.attention_dtype,
    }
