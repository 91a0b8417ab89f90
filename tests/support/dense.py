"""Dense attention with mask and score functions, which it calls on whole arrays of indices."""

import jax
import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn import Mask
from tests.support import plain


def dense_attention(query, key, value, mask=None, mask_mod=None, score_mod=None, cap=None):
    """Returns attention's output. As in Praxis, a query that sees nothing gets the mean value."""
    batch, q_len, heads, size = query.shape
    kv_len = key.shape[1]
    mask = mask or Mask()
    key, value = (jnp.repeat(rows, heads // rows.shape[2], axis=2) for rows in (key, value))
    b, h, q, kv = map(jnp.asarray, np.indices((batch, heads, q_len, kv_len), np.int32))
    if mask.q_offset is not None:
        q += jnp.asarray(mask.q_offset)[b]
    logits = jnp.einsum("btnh,bsnh->bnts", query, key) / size**0.5
    if score_mod:
        logits = score_mod(logits, b, h, q, kv)
    if cap:
        logits = cap * jnp.tanh(logits / cap)
    allowed = plain.allowed_by(mask, batch, q_len, kv_len)
    if mask_mod:
        allowed = allowed & mask_mod(b, h, q, kv)
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(jnp.where(allowed, logits, -1e30)), value)
