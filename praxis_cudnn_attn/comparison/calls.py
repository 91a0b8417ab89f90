"""How each kind of Praxis layer is called on a batch of documents."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from praxis import layers
from praxis.layers import attentions

from praxis_cudnn_attn.layers import conversion

_STACKS = layers.StackedTransformer, layers.StackedTransformerRepeated, layers.PipelinedTransformer
_MODELS = layers.TransformerLm, layers.TransformerEncoderDecoder


class Batch(NamedTuple):
    ids: Any  # [B,T], with 0 for padding
    positions: Any  # within each document
    tokens: Any
    inputs: Any  # [B,T,D], for a layer that takes no tokens


def can_call(cls: type) -> bool:
    return conversion.is_attention(cls) or issubclass(cls, (layers.Transformer, *_STACKS, *_MODELS))


def batch_for(config: Any, ids: Any) -> Batch:
    random, index = np.random.default_rng(1), np.arange(ids.shape[1])
    starts = np.where(np.diff(ids, prepend=-1) != 0, index, 0)
    positions = np.int32(index - np.maximum.accumulate(starts, axis=1))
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


def call(layer: Any, apply: Callable[..., Any], batch: Batch) -> Array:
    """The layer's main output. `apply` takes the arguments of its `__call__`."""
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

    x = jnp.asarray(inputs, layer.fprop_dtype)
    cross: tuple[Any, ...]
    same = attentions.segment_mask(ids)
    if isinstance(layer, _STACKS):
        block = _block(layer)
        segments = same if block.packed_input or block.fold_padding_with_segment_mask else None
        cross = (x[:, ::-1], paddings, segments) if block.use_cross_attention else ()
        return apply(x, paddings, segments, *cross, segment_pos=positions)
    mask = attentions.causal_segment_mask(ids)
    if isinstance(layer, layers.Transformer):
        cross = (x[:, ::-1], same) if layer.use_cross_attention else ()
        return apply(x, paddings, mask, *cross, segment_pos=positions)[0]
    return apply(x, x, x, mask, positions, positions)[0]


def _block(stack: Any) -> Any:
    inner = getattr(stack, "block", None) or getattr(stack, "pipeline_stage", None)
    return stack if inner is None else conversion.configs(inner, layers.StackedTransformer)[0]
