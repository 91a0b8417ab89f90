"""Attention as a plain JAX function."""

import math
from typing import Any

from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.options import Options, shown_in_signature
from praxis_cudnn_attn.attention.parallel import meshes
from praxis_cudnn_attn.attention.plan import AttentionPlan, Inputs, checked_inputs
from praxis_cudnn_attn.attention.selection import Caller
from praxis_cudnn_attn.attention.types import Formula


@shown_in_signature
def dot_product_attention(
    query: Float[Array, "B T N H"],
    key: Float[Array, "B S K H"],
    value: Float[Array, "B S K H"],
    bias: Float[Array, "#B #N #T #S"] | DistanceBias | None = None,
    mask: Mask | None = None,
    *,
    scale: float | None = None,
    logit_cap: float | None = None,
    extra_logit: float | None = None,
    zero_fully_masked: bool = False,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    sharding: NamedSharding | None = None,
    **options: Any,
) -> Float[Array, "B T N H"]:
    """Attention, on a fused kernel wherever one is exact.

    For each row and head, with j running over the keys that the mask lets query i see:

        logit[i,j] = cap(scale · query[i]·key[j] + bias[i,j])
        prob[i,j]  = exp(logit[i,j]) / (exp(extra_logit) + Σⱼ exp(logit[i,j]))
        out[i]     = Σⱼ dropout(prob[i,j]) · value[j]

    Args:
      query: B rows of T queries, each with N heads of size H.
      key: S keys a row. K divides N, and each run of N/K query heads shares one key head.
      value: One for each key.
      bias: It gets a gradient. Leading axes may be left out. A `DistanceBias` needs no T×S array.
      mask: Which keys each query sees. By default, all.
      scale: By default, 1/√H.
      logit_cap: Makes `cap(x) = logit_cap · tanh(x / logit_cap)`. By default, `cap(x) = x`.
      extra_logit: By default, the denominator has no such term.
      zero_fully_masked: Whether a query that sees nothing gives 0. By default it gives the mean
        of all values, as in Praxis.
      dropout_rate: The share of probabilities to drop.
      dropout_key: The random key for dropout.
      sharding: How `query` lies on a mesh. Needed only to divide a sequence round a ring.
      **options: `backend`, `attention_dtype` and `max_segments`, as on the layers. See
        docs/reference.md.
    """
    if dropout_rate and dropout_key is None:
        raise ValueError(f"dropout_rate is {dropout_rate}, but there is no dropout_key. Pass one.")
    inputs = checked_inputs(Inputs(query, key, value, bias))
    scale = 1 / math.sqrt(inputs.query.shape[3]) if scale is None else scale
    explicit = meshes.explicit_sharding(query)
    plan = AttentionPlan.create(
        inputs,
        Mask() if mask is None else mask,
        Formula.of(scale, logit_cap, extra_logit, dropout_rate),
        Options(**options),
        sharding or explicit,
        Caller(),
    )

    def run(plan: AttentionPlan, dropout_key: Array | None) -> Array:
        return plan.run(dropout_key, zero_fully_masked=zero_fully_masked)

    return meshes.with_automatic_axes(run, explicit)(plan, dropout_key)
