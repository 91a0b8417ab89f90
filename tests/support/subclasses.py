"""Classes such as a team would write. They import nothing from this package but `DistanceBias`."""

import jax
import jax.numpy as jnp
from praxis import base_layer, layers, pax_fiddle
from praxis.layers import multi_query_attention

from praxis_cudnn_attn import DistanceBias
from tests.support import samples
from tests.support.parity import Pair

SQUARE = "2056x2056"  # in the text of a `long_step`


class Block(layers.Transformer):
    pass


class Stack(layers.StackedTransformer):
    def __call__(self, inputs, paddings, segment_mask=None, *args, **kwargs):
        assert segment_mask is None or segment_mask.shape[0] == len(inputs)
        return super().__call__(inputs / 2, paddings, segment_mask, *args, **kwargs)


class Lm(layers.TransformerLm):
    def _prepare_input(self, *args, **kwargs):
        return 2 * super()._prepare_input(*args, **kwargs)


def _unit(rows):
    return rows * jax.lax.rsqrt(jnp.mean(rows**2, axis=-1, keepdims=True) + 1e-6)


class QkNorm(layers.DotProductAttention):
    def _dot_atten(self, query, key, value, atten_mask, relative_bias=None):
        return super()._dot_atten(_unit(query), _unit(key), value, atten_mask, relative_bias)


class LearnedQkNorm(layers.DotProductAttention):
    def setup(self):
        super().setup()
        self.create_variable("gain", base_layer.WeightHParams([self.dim_per_head]))

    def _scale_query(self, query):
        return query / 4

    def _dot_atten(self, query, key, *rest):
        return super()._dot_atten(_unit(query) * (1 + self.theta.gain), _unit(key), *rest)


class MultiQueryQkNorm(multi_query_attention.MultiQueryDotProductAttention):
    def _dot_atten(self, query, key, *rest):
        return super()._dot_atten(_unit(query), _unit(key), *rest)


class ReadsTheProbabilities(layers.DotProductAttention):
    def _dot_atten(self, *args):
        encoded, probs = super()._dot_atten(*args)
        return encoded * (1 + probs.max()), probs


class BiasInAStep(layers.attentions.DotProductAttentionWithLPB):
    def _dot_atten_one_step(self, query, key_name, value_name, atten_mask, *_):
        bias = jnp.broadcast_to(
            jnp.arange(atten_mask.shape[-1]) / 4, (1, self.num_heads, *atten_mask.shape[2:])
        )
        return super()._dot_atten_one_step(query, key_name, value_name, atten_mask, bias)


class OwnLogits(layers.DotProductAttention):
    """Overrides a method that a kernel would skip."""

    def _atten_logits(self, query, key):
        return 2 * super()._atten_logits(query, key)


class OwnAttention(layers.DotProductAttention):
    """Never calls Praxis's attention."""

    def _dot_atten(self, query, key, value, atten_mask, relative_bias=None):
        return value, None


class OwnBackend(layers.DotProductAttention):
    """Has a field whose name clashes with one of the fused layer's."""

    backend: str = "mine"


class Alibi(base_layer.BaseLayer):
    """A learned bias by distance, which offers both an array and a `DistanceBias`."""

    num_heads: int = 1

    def setup(self):
        self.create_variable("slopes", base_layer.WeightHParams([self.num_heads]))

    def __call__(self, query_segment_pos, key_segment_pos):
        distance = jnp.abs(key_segment_pos[:, None, None] - query_segment_pos[:, None, :, None])
        return -(self.theta.slopes[:, None, None] ** 2) * distance.astype(jnp.float32)

    def distance_bias(self, query_segment_pos, key_segment_pos):
        positions = {"q_positions": query_segment_pos, "kv_positions": key_segment_pos}
        return DistanceBias(slopes=self.theta.slopes**2, **positions)


def model(*, lm=None, stack=None, block=None, atten=None, kind="plain", bias=None, **fields):
    """Returns the config of a language model with these classes in the place of Praxis's."""
    if not isinstance(atten, pax_fiddle.Config):
        atten = pax_fiddle.Config(atten or layers.DotProductAttention)
    if bias:
        atten.relative_bias_tpl = pax_fiddle.Config(bias)
    outer = samples.stack(kind, atten=atten, **fields)
    inner = getattr(outer, "block", None) or getattr(outer, "pipeline_stage", None) or outer
    inner.transformer_layer_params_tpl.cls = block or layers.Transformer
    inner.cls = stack or layers.StackedTransformer
    config = samples.language_model(outer)
    config.cls = lm or layers.TransformerLm
    return config


def long_step(backend, config):
    """Returns a fused language model's training step, lowered for rows of 2,056 tokens."""
    pair = Pair(config, samples.call_language_model)
    variables = pair.shapes(None, (), samples.PACKED)
    ids = jnp.ones((2, 2056), jnp.int32)
    return pair.runner(backend.name, backend.dtype).lower((variables, ()), ids)
