"""Traces a call or a layer without running it, to see which backend it gets."""

import jax
import jax.numpy as jnp
import numpy as np
from praxis import base_layer

from praxis_cudnn_attn import CudnnDotProductAttention, Mask, dot_product_attention
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.simulation import targets
from tests.support import samples
from tests.support.parity import noise


def choose(chip, *, dtype=jnp.bfloat16, batch=1, q_len=4096, head_dim=128, bias=False, **options):
    target = targets.simulated(chip, "emulated") if chip != "cpu" else current_target()
    shapes = [(batch, size, 2, head_dim) for size in (q_len, max(q_len, 128), max(q_len, 128))]
    shapes += [(1, 1, q_len, q_len)] * bias
    with target.in_force(), selection.recording() as choices:
        x = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
        jax.eval_shape(lambda x: dot_product_attention(*x, **options), x)
    return choices["dot_product_attention"]


def packed(length):
    return Mask(causal=True, segment_ids=np.ones((1, length), np.int32))


def call_layer(cls=CudnnDotProductAttention, *, mask=None, verbosity=3, **fields):
    layer = base_layer.instantiate(samples.attention(cls, **fields))
    x = noise(0, 2, samples.LENGTH, samples.WIDTH)
    mask = samples.packed_mask() if mask is None else mask
    context = base_layer.JaxContext.HParams(summary_verbosity=verbosity)
    with base_layer.JaxContext.new_context(hparams=context):
        keys = {"params": jax.random.key(0), "random": jax.random.key(1)}
        return jax.eval_shape(lambda: layer.init_with_output(keys, x, x, x, mask)[0])
