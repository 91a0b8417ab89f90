"""Attention written out plainly, which the benchmark and `doctor` check the backends against.

It must import nothing from this package, so that no fault there can be here too.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# Compiler options. Its speed is of no interest, and tuning its products takes time and GPU memory.
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

_QUERIES_AT_A_TIME = 256


def attend(
    query: Float[Array, "B T N H"],
    key: Float[Array, "B S N H"],
    value: Float[Array, "B S N H"],
    allowed: Bool[Array, "#B #N T S"],
    bias: Float[Array, "#B #N T S"] | None = None,
    logit_cap: float | None = None,
    dropout: Float[Array, "#B #N T S"] | None = None,
) -> Float[Array, "B T N H"]:
    """In float32, with a scale of 1. It holds only a few queries' logits, so long rows fit.

    `dropout` multiplies the probabilities.
    """
    key, value = key.astype(jnp.float32), value.astype(jnp.float32)

    @jax.checkpoint
    def one_position(arrays: tuple[Array, Array, Array | None, Array | None]) -> Array:
        query, allowed, bias, dropout = arrays
        logits = jnp.einsum("bnh,bsnh->bns", query.astype(jnp.float32), key, precision="highest")
        if bias is not None:
            logits += bias
        if logit_cap:
            logits = logit_cap * jnp.tanh(logits / logit_cap)
        probs = jax.nn.softmax(jnp.where(allowed, logits, jnp.finfo(jnp.float32).min))
        if dropout is not None:
            probs *= dropout
        return jnp.einsum("bns,bsnh->bnh", probs, value, precision="highest")

    by_position = (
        query.swapaxes(0, 1),
        *jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), (allowed, bias, dropout)),
    )
    return jax.lax.map(one_position, by_position, batch_size=_QUERIES_AT_A_TIME).swapaxes(0, 1)
