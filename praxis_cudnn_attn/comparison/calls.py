"""Makes up a batch of documents for any kind of Praxis layer, and calls the layer on it."""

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
    """Rows of documents. A whole model gets `tokens`, and a part of a model gets `inputs`."""

    ids: Any  # [B,T] segment ids, with 0 for padding
    positions: Any  # [B,T], counted from the start of each document
    tokens: Any  # [B,T], or None
    inputs: Any  # [B,T,D], or None


def can_call(cls: type) -> bool:
    """Returns whether `call_layer` knows how to call a layer of this class."""
    return conversion.is_attention(cls) or issubclass(cls, (layers.Transformer, *_STACKS, *_MODELS))


def positions_in_documents(ids: Any) -> Any:
    """Returns each token's distance from the start of its run of equal segment ids."""
    index = np.arange(ids.shape[1])
    is_start = np.diff(ids, prepend=-1) != 0
    latest_start = np.maximum.accumulate(np.where(is_start, index, 0), axis=1)
    return np.int32(index - latest_start)


def batch_for(config: Any, ids: Any, seed: int) -> Batch:
    """Returns a batch with these segment ids, and random tokens or inputs to suit the config."""
    random = np.random.default_rng(seed)
    positions = positions_in_documents(ids)
    if issubclass(conversion.built_class(config), _MODELS):
        vocab_size = getattr(config, "vocab_size", 0) or config.softmax_tpl.num_classes
        tokens = random.integers(vocab_size, size=ids.shape, dtype=np.int32)
        return Batch(ids, positions, tokens=tokens, inputs=None)

    inputs = random_inputs(random, (*ids.shape, _input_width(config)))
    return Batch(ids, positions, tokens=None, inputs=inputs)


def random_inputs(random: np.random.Generator, shape: tuple[int, ...]) -> Any:
    """Draws float32 numbers that bfloat16 holds exactly, so each precision starts from the same."""
    return random.standard_normal(shape).astype(jnp.bfloat16).astype(np.float32)


def _input_width(config: Any) -> int:
    """Returns the size of an input vector of a stack, a `Transformer` or an attention layer."""
    cls = conversion.built_class(config)
    if issubclass(cls, _STACKS):
        width = conversion.configs(config, layers.StackedTransformer)[0].model_dims
    elif issubclass(cls, layers.Transformer):
        width = config.input_dims
    else:
        width = config.input_dim
    if not isinstance(width, int) or width < 1:
        raise ValueError(f"Expected the config to state one size for its inputs, got {width}.")
    return width


def call_layer(layer: Any, apply: Callable[..., Any], batch: Batch, *, is_fused: bool) -> Array:
    """Calls a layer on a batch, and returns its main output.

    Args:
      layer: Its class and fields decide what the arguments are.
      apply: Runs the layer, given the arguments of its `__call__`.
      batch: From `batch_for`.
      is_fused: Whether a part of a model gets masks of known structure, as it would inside a
        fused model.
    """
    batch = jax.tree.map(jnp.asarray, batch)
    paddings = (batch.ids == 0).astype(layer.fprop_dtype)
    if isinstance(layer, _MODELS):
        return _call_model(layer, apply, batch, paddings)
    with stacks.carrying_masks() if is_fused else contextlib.nullcontext():
        return _call_part_of_a_model(layer, apply, batch, paddings, is_fused=is_fused)


def _call_model(model: Any, apply: Callable[..., Any], batch: Batch, paddings: Array) -> Array:
    if isinstance(model, layers.TransformerLm):
        out = apply(batch.tokens, paddings, segment_ids=batch.ids, segment_pos=batch.positions)
        return out if model.skip_compute_loss else out.logits

    encoder_tokens = batch.tokens[::-1]  # so that they differ from the decoder's
    out = apply(
        encoder_tokens,
        paddings,
        batch.tokens,
        paddings,
        input_segment_ids=batch.ids,
        input_segment_pos=batch.positions,
        target_segment_ids=batch.ids,
        target_segment_pos=batch.positions,
    )
    return out.logits


def _call_part_of_a_model(
    layer: Any, apply: Callable[..., Any], batch: Batch, paddings: Array, *, is_fused: bool
) -> Array:
    """Calls a stack, `Transformer` or attention layer. Cross attention gets the inputs reversed."""
    segment_mask = attentions.segment_mask(batch.ids)
    causal_mask = attentions.causal_segment_mask(batch.ids)
    if is_fused:
        segment_mask = _with_structure(segment_mask, Mask(segment_ids=batch.ids))
        causal_mask = _with_structure(causal_mask, Mask(causal=True, segment_ids=batch.ids))
    inputs = jnp.asarray(batch.inputs, layer.fprop_dtype)
    positions = batch.positions
    cross_arguments: tuple[Any, ...] = ()

    if isinstance(layer, _STACKS):
        block = _plain_stack(layer)
        stack_mask = segment_mask if stacks.needs_segment_mask(block) else None
        if block.use_cross_attention:
            cross_arguments = inputs[:, ::-1], paddings, stack_mask
        return apply(inputs, paddings, stack_mask, *cross_arguments, segment_pos=positions)

    if isinstance(layer, layers.Transformer):
        if layer.use_cross_attention:
            cross_arguments = inputs[:, ::-1], segment_mask
        return apply(inputs, paddings, causal_mask, *cross_arguments, segment_pos=positions)[0]

    return apply(
        inputs, inputs, inputs, causal_mask, query_segment_pos=positions, key_segment_pos=positions
    )[0]


def _with_structure(array: Array, structure: Mask) -> Any:
    """Returns Praxis's mask array, after recording its structure for a fused layer to look up."""
    return CarriedMask.from_mask(structure, array.dtype).recorded_for(array)


def _plain_stack(stack: Any) -> Any:
    """Returns the config of a repeated or pipelined stack's `StackedTransformer`, or the stack."""
    inner = getattr(stack, "block", None) or getattr(stack, "pipeline_stage", None)
    return stack if inner is None else conversion.configs(inner, layers.StackedTransformer)[0]


def random_keys(seed: int) -> dict[str, Array]:
    """Returns a key for each of the random streams that Paxml gives a model."""
    names = base_layer.PARAMS, base_layer.RANDOM, base_layer.NON_PAX_RNG_KEY
    return dict.fromkeys(names, jax.random.key(seed))
