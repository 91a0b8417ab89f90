"""A quick run of a packed causal batch, in bfloat16, against plain attention in float32."""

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

_BATCH, _LENGTH, _HEADS, _HEAD_DIM = 2, 256, 2, 64
_SEGMENT_IDS = np.repeat([[1, 2, 2, 3], [1, 1, 1, 0]], _LENGTH // 4, axis=1)
_MASK = Mask(causal=True, segment_ids=_SEGMENT_IDS)  # type: ignore[arg-type]


def of_backends() -> Iterator[tuple[str, list[Refusal], float | Exception]]:
    """Each backend, why it cannot run here, and otherwise its error or what it raised."""
    query, key, value = _normal(3, _BATCH, _LENGTH, _HEADS, _HEAD_DIM).astype(jnp.bfloat16)
    arguments = {"query": query, "key": key, "value": value, "mask": _MASK}
    expected = call_check.plain_results(arguments)
    for name, backend in backends.every().items():
        if refusals := backend.refusals(_problem()):
            yield name, refusals, np.nan
            continue
        try:
            actual = call_check.fused_results(arguments | {"backend": name})
        except Exception as error:  # one broken backend must not hide the others
            yield name, [], error
        else:
            yield name, [], float(reference.error(actual, expected))


def of_layer() -> tuple[str, float]:
    """The backend that the Praxis layer takes here, and its error against the stock layer."""
    from praxis import base_layer, pax_fiddle
    from praxis.layers import attentions

    from praxis_cudnn_attn.layers.dot_product import CudnnDotProductAttention

    width = _HEADS * _HEAD_DIM
    inputs = _normal(_BATCH, _LENGTH, width)

    def attend(kind: type, settings: dict[str, Any], rows: jax.Array) -> jax.Array:
        sizes = {"input_dim": width, "hidden_dim": width, "num_heads": _HEADS}
        layer = pax_fiddle.instantiate(pax_fiddle.Config(kind, name="layer", **sizes, **settings))
        mask = attentions.causal_segment_mask(jnp.asarray(_SEGMENT_IDS))
        rows = rows.astype(layer.fprop_dtype)
        with base_layer.JaxContext.new_context():
            (out, _), _ = layer.init_with_output(jax.random.key(0), rows, rows, rows, mask)
        return out

    with jax.default_matmul_precision("highest"):
        expected = _both_passes(
            functools.partial(attend, attentions.DotProductAttention, {}), inputs
        )
    # At this length, `auto` may prefer stock, which would check nothing.
    backend = next(name for name, one in backends.every().items() if not one.refusals(_problem()))
    settings = {"backend": backend, "fprop_dtype": jnp.bfloat16}
    actual = _both_passes(functools.partial(attend, CudnnDotProductAttention, settings), inputs)
    return backend, float(reference.error(actual, expected))


def _problem() -> Problem:
    sizes = _BATCH, _LENGTH, _LENGTH, _HEADS, _HEADS, _HEAD_DIM
    return Problem(current_target(), *sizes, jnp.dtype(jnp.bfloat16), _MASK)


def _normal(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _both_passes(function: Callable[[jax.Array], jax.Array], inputs: Any) -> list[Any]:
    def run(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        out, backward = jax.vjp(lambda rows: function(rows).astype(jnp.float32), rows)
        return out, backward(_normal(*out.shape))[0]

    return [np.asarray(array) for array in jax.jit(run)(inputs)]
