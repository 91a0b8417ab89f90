"""Calls the plain function beside stock Praxis's `_dot_atten`, on the same arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from praxis import base_layer

from praxis_cudnn_attn import Mask, dot_product_attention
from tests.support import samples
from tests.support.parity import assert_matches, noise, with_gradients


def operands(batch, q_len, heads, head_dim, *, kv_len=None, kv_heads=None, bias=None):
    """Returns a list of random queries, keys and values, and a bias if its shape is given."""
    kv_shape = batch, kv_len or q_len, kv_heads or heads, head_dim
    arrays = [noise(0, batch, q_len, heads, head_dim), noise(1, *kv_shape), noise(2, *kv_shape)]
    return arrays if bias is None else [*arrays, noise(3, *bias)]


def fused(dtype, **options):
    """Returns a function of the operands and a mask, which gives our output and gradients.

    It runs under JAX's strictest rules for promoting ranks and dtypes.
    """
    run = with_gradients(lambda x, mask: dot_product_attention(*x, mask=mask, **options), dtype)

    def strictly(*args):
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            return run(*args)

    return strictly


def attend(arrays, allowed, *, logit_cap=None, extra_logit=None, zero_fully_masked=False):
    """Returns stock Praxis's output on the operands. `allowed` is `[B,1,T,S]` booleans."""
    query, key, value, *bias = arrays
    _, q_len, heads, head_dim = query.shape
    config = samples.attention(
        num_heads=heads,
        dim_per_head=head_dim,
        internal_enable_query_scale=False,
        scale_logits_by_head_dims=True,
        atten_logit_cap=logit_cap or 0,
        attention_extra_logit=extra_logit,
        zero_fully_masked=zero_fully_masked,
    )
    key, value = (jnp.repeat(rows, heads // rows.shape[2], axis=2) for rows in (key, value))
    # Praxis scales the bias along with the product; the function does not.
    bias = [jnp.broadcast_to(b * head_dim**0.5, (len(b), heads, q_len, key.shape[1])) for b in bias]
    mask = jnp.where(allowed, 0, jnp.finfo(jnp.float32).min)
    with base_layer.JaxContext.new_context():
        layer = base_layer.instantiate(config)
        return layer.apply({}, query, key, value, mask, *bias, method=layer._dot_atten)[0]


def stock(dtype, **options):
    """Returns a function of the operands and `allowed`, for stock's output and gradients."""
    return with_gradients(functools.partial(attend, **options), dtype)


def allowed_by(mask, batch, q_len, kv_len):
    """Returns a `Mask` as `[B,#N,T,S]` booleans, by NumPy alone. It ignores `mask_mod`."""
    left, right = mask.window or (None, None)
    kv_ids = mask.segment_ids if mask.kv_segment_ids is None else mask.kv_segment_ids
    b, t, s = np.indices((batch, q_len, kv_len))
    position = t if mask.q_offset is None else t + mask.q_offset[b]
    allowed = np.ones(b.shape, bool)
    if mask.causal:
        allowed &= (s <= position) | (False if mask.prefix is None else mask.prefix[b, s])
    if left is not None:
        allowed &= s >= position - left
    if right is not None:
        allowed &= s <= position + right
    if mask.segment_ids is not None:
        allowed &= mask.segment_ids[b, t] == kv_ids[b, s]
    if mask.q_padding is not None:
        allowed &= ~mask.q_padding[b, t]
    if mask.kv_padding is not None:
        allowed &= ~mask.kv_padding[b, s]
    if mask.kv_lengths is not None:
        allowed &= s < mask.kv_lengths[b]
    return allowed[:, None] if mask.dense is None else allowed[:, None] & mask.dense


def check(got, arrays, mask=None, *, dtype, **options):
    """Asserts that `got` matches stock Praxis, to the standard of tests/support/parity.py."""
    allowed = allowed_by(mask or Mask(), *arrays[0].shape[:2], arrays[1].shape[1])
    rounded = None if dtype == jnp.float32 else stock(dtype, **options)(arrays, allowed)
    assert_matches(got, stock(jnp.float32, **options)(arrays, allowed), rounded)


def check_backend(backend, arrays, mask=None, **options):
    """Runs the plain function on a backend, checks its results, and returns them."""
    got = fused(backend.dtype, backend=backend.name, **options)(arrays, mask)
    check(got, arrays, mask, dtype=backend.dtype, **options)
    return got
