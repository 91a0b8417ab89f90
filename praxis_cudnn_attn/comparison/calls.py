"""How each kind of Praxis layer is called on a batch of documents."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from praxis import base_layer, layers
from praxis.layers import attentions

from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.layers import conversion, stacks
from praxis_cudnn_attn.layers.praxis_masks import CarriedMask

_STACKS = layers.StackedTransformer, layers.StackedTransformerRepeated, layers.PipelinedTransformer
_MODELS = layers.TransformerLm, layers.TransformerEncoderDecoder


class Batch(NamedTuple):
    ids: Any  # [B,T], with 0 for padding
    positions: Any  # within each document
    tokens: Any
    inputs: Any  # [B,T,D], for a layer that takes no tokens


def can_call(cls: type) -> bool:
    return conversion.is_attention(cls) or issubclass(cls, (layers.Transformer, *_STACKS, *_MODELS))


def positions_in_documents(ids: Any) -> Any:
    index = np.arange(ids.shape[1])
    starts = np.where(np.diff(ids, prepend=-1) != 0, index, 0)
    return np.int32(index - np.maximum.accumulate(starts, axis=1))


def batch_for(config: Any, ids: Any, seed: int) -> Batch:
    random, positions = np.random.default_rng(seed), positions_in_documents(ids)
    cls = conversion.built_class(config)
    if issubclass(cls, _MODELS):
        vocabulary = getattr(config, "vocab_size", 0) or config.softmax_tpl.num_classes
        return Batch(ids, positions, random.integers(vocabulary, size=ids.shape, dtype="i4"), None)
    if issubclass(cls, _STACKS):
        width = conversion.configs(config, layers.StackedTransformer)[0].model_dims
    else:
        width = config.input_dims if issubclass(cls, layers.Transformer) else config.input_dim
    if not isinstance(width, int) or width < 1:
        raise ValueError(f"Expected the config to state one size for its inputs, got {width}.")
    # Values that bfloat16 holds exactly, so that each precision starts from the same numbers.
    inputs = random.standard_normal((*ids.shape, width)).astype(jnp.bfloat16).astype(np.float32)
    return Batch(ids, positions, None, inputs)


def call(layer: Any, apply: Callable[..., Any], batch: Batch, *, is_fused: bool) -> Array:
    """The layer's main output. `apply` takes the arguments of its `__call__`.

    A fused part of a model gets masks of known structure, as it would inside the fused model.
    """
    ids, positions, tokens, inputs = jax.tree.map(jnp.asarray, batch)
    paddings = (ids == 0).astype(layer.fprop_dtype)
    if isinstance(layer, layers.TransformerLm):
        out = apply(tokens, paddings, segment_ids=ids, segment_pos=positions)
        return out if layer.skip_compute_loss else out.logits
    if isinstance(layer, layers.TransformerEncoderDecoder):
        sides = {
            f"{side}_segment_{name}": array
            for side in ("input", "target")
            for name, array in (("ids", ids), ("pos", positions))
        }
        return apply(tokens[::-1], paddings, tokens, paddings, **sides).logits

    with stacks.carrying_masks() if is_fused else contextlib.nullcontext():
        same, causal = attentions.segment_mask(ids), attentions.causal_segment_mask(ids)
        if is_fused:
            same = CarriedMask.of(Mask(segment_ids=ids), same.dtype).recorded_for(same)
            structure = Mask(causal=True, segment_ids=ids)
            causal = CarriedMask.of(structure, causal.dtype).recorded_for(causal)
        x = jnp.asarray(inputs, layer.fprop_dtype)
        cross: tuple[Any, ...]
        if isinstance(layer, _STACKS):
            block = _block(layer)
            segments = same if stacks.needs_segment_mask(block) else None
            cross = (x[:, ::-1], paddings, segments) if block.use_cross_attention else ()
            return apply(x, paddings, segments, *cross, segment_pos=positions)
        if isinstance(layer, layers.Transformer):
            cross = (x[:, ::-1], same) if layer.use_cross_attention else ()
            return apply(x, paddings, causal, *cross, segment_pos=positions)[0]
        where = {"query_segment_pos": positions, "key_segment_pos": positions}
        return apply(x, x, x, causal, **where)[0]


def random_keys(seed: int) -> dict[str, Array]:
    """Each of the streams that Paxml gives a model."""
    names = base_layer.PARAMS, base_layer.RANDOM, base_layer.NON_PAX_RNG_KEY
    return dict.fromkeys(names, jax.random.key(seed))


def _block(stack: Any) -> Any:
    inner = getattr(stack, "block", None) or getattr(stack, "pipeline_stage", None)
    return stack if inner is None else conversion.configs(inner, layers.StackedTransformer)[0]
