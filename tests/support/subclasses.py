"""Classes such as a team would write. They import nothing from this package but `DistanceBias`."""

import jax
import jax.numpy as jnp
from praxis import base_layer, layers, pax_fiddle
from praxis.layers import multi_query_attention

from praxis_cudnn_attn import DistanceBias
from tests.support import samples


class Block(layers.Transformer):
    pass


class Stack(layers.StackedTransformer):
    def __call__(self, inputs, paddings, segment_mask=None, *args, **kwargs):
        assert segment_mask is None or segment_mask.shape[0] == len(inputs)
        return super().__call__(inputs / 2, paddings, segment_mask, *args, **kwargs)


class Lm(layers.TransformerLm):
    def _prepare_input(self, *args, **kwargs):
        return 2 * super()._prepare_input(*args, **kwargs)


class EditsTheMask(layers.Transformer):
    """Hides the second key, and uses the mask's own values."""

    def __call__(self, inputs, paddings, attention_mask, *args, **kwargs):
        seen = (attention_mask == 0).astype(inputs.dtype).mean(axis=-1)[:, 0, :, None]
        mask = jnp.minimum(attention_mask, attention_mask.min() * (jnp.arange(len(seen[0])) == 1))
        return super().__call__(inputs + seen, paddings, mask, *args, **kwargs)


class UsesLax(layers.Transformer):
    def __call__(self, inputs, paddings, attention_mask, *args, **kwargs):
        self.add_aux_loss("mine", jnp.mean(inputs**2))
        mask = jax.lax.min(attention_mask, jax.lax.rev(attention_mask, (0,)))
        return super().__call__(inputs, paddings, mask, *args, **kwargs)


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


class DoublesTheBias(layers.DotProductAttention):
    def _dot_atten(self, query, key, value, atten_mask, relative_bias=None):
        return super()._dot_atten(query, key, value, atten_mask, 2 * relative_bias)


class SquashesTheBias(layers.DotProductAttention):
    def _dot_atten(self, query, key, value, atten_mask, relative_bias=None):
        return super()._dot_atten(query, key, value, atten_mask, jnp.tanh(relative_bias))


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
    def _atten_logits(self, query, key):
        return 2 * super()._atten_logits(query, key)


class OwnAttention(layers.DotProductAttention):
    def _dot_atten(self, query, key, value, atten_mask, relative_bias=None):
        return value, None


class OwnBackend(layers.DotProductAttention):
    backend: str = "mine"


class Alibi(base_layer.BaseLayer):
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
    """A language model with these classes in the place of Praxis's."""
    atten = pax_fiddle.Config(atten or layers.DotProductAttention)
    atten.relative_bias_tpl = bias and pax_fiddle.Config(bias)
    outer = samples.stack(kind, atten=atten, **fields)
    inner = outer.block if kind == "repeated" else outer
    inner.transformer_layer_params_tpl.cls = block or layers.Transformer
    inner.cls = stack or layers.StackedTransformer
    config = samples.language_model(outer)
    config.cls = lm or layers.TransformerLm
    return config
