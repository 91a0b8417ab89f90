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
    """What is wrong for so many queries at the row's end, and if they look ahead, at its start."""
    if length is None or length <= queries or not hasattr(type(layer.module), "make_mask_mod"):
        return []
    offsets = [length - queries] if layer.is_causal else [length - queries, 0]
    # These calls may take another kernel than the layer does, so the model's witness is not told.
    witness = Witness(require_gpu=False, job_seq_len=length)

    def check(module: Any) -> list[str]:
        """The function may read the layer's variables, so it is used while they are bound."""
        mask_mod = _mask_function(module, length)
        if mask_mod is None:
            return []
        arguments = _arguments(layer, queries, length)
        found = []
        for offset in offsets:
            mask = Mask(causal=layer.is_causal, mask_mod=mask_mod, q_offset=jnp.int32(offset))
            found += call_check.failures(arguments | {"mask": mask}, witness)
        return found

    with base_layer.JaxContext.new_context():
        found, _ = layer.module.apply(
            layer.own_variables(model_variables),
            method=check,
            rngs=calls.random_keys(1),
            mutable=[base_layer.DECODE_CACHE],
        )
    name = type(layer.module).__name__
    return [f"With {name}'s mask function on a row of {length} tokens: {one}" for one in found]


def _mask_function(module: Any, length: int) -> Any:
    """The one that the layer makes for a single document of random inputs."""
    shape = 1, length, module.input_dim
    inputs = jax.random.normal(jax.random.key(0), shape, module.fprop_dtype)
    with functions.made(module, inputs, segment_pos=None):
        return functions.taken(module, needs_stock=()).mask_mod


def _arguments(layer: Layer, queries: int, length: int) -> dict[str, Any]:
    """Those of a call of the plain function that is like the layer's."""
    module = layer.module

    def random_rows(seed: int, tokens: int) -> jax.Array:
        shape = 1, tokens, module.num_heads, layer.head_size
        return jax.random.normal(jax.random.key(seed), shape, module.fprop_dtype)

    return {
        "query": random_rows(1, queries),
        "key": random_rows(2, length),
        "value": random_rows(3, length),
        "backend": module.backend,
        "attention_dtype": module.attention_dtype,
    }
