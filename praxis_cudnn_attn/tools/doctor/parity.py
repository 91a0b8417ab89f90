"""Compares a small packed causal batch, run in bfloat16, with plain attention in float32."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn.attention import backends
from praxis_cudnn_attn.attention.checks import reference
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.attention.types import Problem, Refusal
from praxis_cudnn_attn.comparison import call_check

_BATCH = 2
_LENGTH = 256
_HEADS = 2
_HEAD_DIM = 64
_SEGMENT_IDS = np.repeat([[1, 2, 2, 3], [1, 1, 1, 0]], _LENGTH // 4, axis=1)
_MASK = Mask(causal=True, segment_ids=_SEGMENT_IDS)  # type: ignore[arg-type]


def backend_errors() -> Iterator[tuple[str, list[Refusal], float | Exception]]:
    """Runs each backend that can run here.

    Yields:
      The backend's name, its reasons to refuse the call, and its relative error. The last is NaN
      if it refused, and is the exception if it raised one.
    """
    query, key, value = _normal(3, _BATCH, _LENGTH, _HEADS, _HEAD_DIM).astype(jnp.bfloat16)
    arguments = {"query": query, "key": key, "value": value, "mask": _MASK}
    expected = call_check.plain_results(arguments)
    for name, backend in backends.every().items():
        refusals = backend.refusals(_problem())
        if refusals:
            yield name, refusals, np.nan
            continue
        try:
            actual = call_check.fused_results(arguments | {"backend": name})
        except Exception as error:  # one broken backend must not hide the others
            yield name, [], error
        else:
            yield name, [], float(reference.error(actual, expected))


def layer_error() -> tuple[str, float]:
    """Returns the first backend that can run here, and our layer's error on it against Praxis's."""
    from praxis import base_layer, pax_fiddle
    from praxis.layers import attentions

    from praxis_cudnn_attn.layers.dot_product import CudnnDotProductAttention

    width = _HEADS * _HEAD_DIM
    inputs = _normal(_BATCH, _LENGTH, width)

    def attend(layer_class: type, settings: dict[str, Any], rows: jax.Array) -> jax.Array:
        sizes = {"input_dim": width, "hidden_dim": width, "num_heads": _HEADS}
        config = pax_fiddle.Config(layer_class, name="layer", **sizes, **settings)
        layer = pax_fiddle.instantiate(config)
        mask = attentions.causal_segment_mask(jnp.asarray(_SEGMENT_IDS))
        rows = rows.astype(layer.fprop_dtype)
        with base_layer.JaxContext.new_context():
            (out, _), _ = layer.init_with_output(jax.random.key(0), rows, rows, rows, mask)
        return out

    stock = functools.partial(attend, attentions.DotProductAttention, {})
    with jax.default_matmul_precision("highest"):
        expected = _both_passes(stock, inputs)

    # At this length, `auto` may prefer stock, which would check nothing.
    backend_name = next(
        name for name, backend in backends.every().items() if not backend.refusals(_problem())
    )
    settings = {"backend": backend_name, "fprop_dtype": jnp.bfloat16}
    fused = functools.partial(attend, CudnnDotProductAttention, settings)
    actual = _both_passes(fused, inputs)
    return backend_name, float(reference.error(actual, expected))


def _problem() -> Problem:
    return Problem(
        target=current_target(),
        batch=_BATCH,
        q_len=_LENGTH,
        kv_len=_LENGTH,
        heads=_HEADS,
        kv_heads=_HEADS,
        head_dim=_HEAD_DIM,
        dtype=jnp.dtype(jnp.bfloat16),
        mask=_MASK,
    )


def _normal(*shape: int) -> Any:
    """Draws from a normal distribution. The shape is the seed, so each run gets the same array."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _both_passes(function: Callable[[jax.Array], jax.Array], inputs: Any) -> list[Any]:
    """Returns the function's output, and the inputs' gradient for a random gradient of that."""

    def run(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        out, backward = jax.vjp(lambda rows: function(rows).astype(jnp.float32), rows)
        return out, backward(_normal(*out.shape))[0]

    return [np.asarray(array) for array in jax.jit(run)(inputs)]
