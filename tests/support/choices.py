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
    """Traces the plain function for a chip, or for "cpu", and returns the choice that it makes."""
    target = current_target() if chip == "cpu" else targets.simulated(chip, "emulated")
    kv_len = max(q_len, 128)
    shapes = [(batch, length, 2, head_dim) for length in (q_len, kv_len, kv_len)]
    if bias:
        shapes.append((1, 1, q_len, q_len))
    with target.in_force(), selection.recording() as choices:
        arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
        jax.eval_shape(lambda arrays: dot_product_attention(*arrays, **options), arrays)
    return choices["dot_product_attention"]


def packed(length):
    """Returns a causal mask with segment ids, for one row."""
    return Mask(causal=True, segment_ids=np.ones((1, length), np.int32))


def call_layer(cls=CudnnDotProductAttention, *, mask=None, verbosity=3, **fields):
    """Traces an attention layer, and returns the shapes of its output and its probabilities."""
    layer = base_layer.instantiate(samples.attention(cls, **fields))
    x = noise(0, 2, samples.LENGTH, samples.WIDTH)
    mask = samples.packed_mask() if mask is None else mask
    context = base_layer.JaxContext.HParams(summary_verbosity=verbosity)
    with base_layer.JaxContext.new_context(hparams=context):
        keys = {"params": jax.random.key(0), "random": jax.random.key(1)}
        return jax.eval_shape(lambda: layer.init_with_output(keys, x, x, x, mask)[0])
