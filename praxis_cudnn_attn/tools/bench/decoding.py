"""What each peer runs for one step of decoding, and for a Pax model that generates."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from praxis import base_layer, decoder_utils, layers, pax_fiddle
from praxis.layers import grouped_query_attention

from praxis_cudnn_attn.attention.api import dot_product_attention
from praxis_cudnn_attn.attention.checks import reference
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.pax import fuse_attention
from praxis_cudnn_attn.tools.bench import peers
from praxis_cudnn_attn.tools.bench.workloads import Workload

PROMPT, NEW_TOKENS = 32, 64


def arguments(workload: Workload, peer: str, rows: list[Array]) -> dict[str, Any]:
    """Only our peers get pages, 8 bits or a mixed batch. The others get the numbers as rows."""
    given = workload.step_arguments(*rows)
    if peers.takes_structure(peer):
        return given
    query, key, value = rows
    if "key_scale" in given:
        key, value = ((given[x].astype(key.dtype) / 16) for x in ("key", "value"))
    if workload.pattern == "mixed":
        singles = query[0, : len(key) - 1, None], key[:-1], value[:-1]
        return {"singles": singles, "prompt": (query[:1, len(key) - 1 :], key[-1:], value[-1:])}
    return {
        "query": query,
        "key": key,
        "value": key[..., : workload.value_size] if workload.value_size else value,
    }


def step(workload: Workload, peer: str) -> Callable[..., Any]:
    """It takes the rows' lengths, and then `arguments`."""

    def run(lengths: Array, given: dict[str, Any]) -> Any:
        mask = workload.cache_mask(lengths)
        if peers.takes_structure(peer):
            options: Any = {"backend": peers.BACKENDS[peer], "value_size": workload.value_size}
            return dot_product_attention(**given, mask=mask, **options)
        if workload.pattern == "mixed":
            return _in_two_calls(peer, mask, given)
        query, key, value = given["query"], given["key"], given["value"]
        if peer == peers.SIXTEEN_BITS:
            return dot_product_attention(query, key, value, mask=mask)
        if peer == peers.REFERENCE:
            return reference.attend(query, key, value, mask, scale=workload.head_dim**-0.5)
        if peer == "copy":  # it reads half of the cache and writes as much
            return -key
        allowed = mask.to_dense(workload.q_len, workload.tokens)
        if peer == "jax.nn":
            return jax.nn.dot_product_attention(query, key, value, mask=allowed)
        if peer == "stock":
            return _in_praxis(workload, query, key, value, allowed)
        raise NotImplementedError("it takes no step of decoding")

    return run


def _in_two_calls(peer: str, mask: Mask, given: dict[str, Any]) -> Array:
    if peer not in (peers.TWO_CALLS, peers.REFERENCE):
        raise NotImplementedError("it takes no mixed batch")
    attend: Any = dot_product_attention if peer == peers.TWO_CALLS else reference.attend
    assert mask.q_offset is not None
    singles, prompt = (
        attend(*rows, mask=Mask(causal=True, q_offset=offset), scale=rows[0].shape[3] ** -0.5)
        for rows, offset in (
            (given["singles"], mask.q_offset[:-1]),
            (given["prompt"], mask.q_offset[-1:]),
        )
    )
    return jnp.concatenate([singles[:, 0], prompt[0]])


def _in_praxis(workload: Workload, query: Array, key: Array, value: Array, allowed: Array) -> Array:
    config = pax_fiddle.Config(
        grouped_query_attention.GroupedQueryAttention,
        name="attention",
        input_dim=workload.head_dim,
        hidden_dim=workload.heads * workload.head_dim,
        num_heads=workload.heads,
        num_kv_heads=key.shape[2],
        dim_per_head=workload.head_dim,
    )
    layer = base_layer.instantiate(config)
    mask = jnp.where(allowed, 0, jnp.finfo(jnp.float32).min)
    return layer.apply({}, query, key, value, mask, method=layer._atten_context)[0]


def language_model(workload: Workload, peer: str) -> Any:
    if peer not in ("stock", peers.REFERENCE, *peers.BACKENDS):
        raise NotImplementedError("it does not generate")
    width = workload.heads * workload.head_dim
    stack = pax_fiddle.Config(
        layers.StackedTransformer,
        num_layers=workload.layers,
        hidden_dims=4 * width,
        num_heads=workload.heads,
    )
    config = pax_fiddle.Config(
        layers.TransformerLm,
        name="lm",
        model_dims=width,
        vocab_size=workload.vocab,
        stacked_transformer_tpl=stack,
    )
    if peers.takes_structure(peer):
        config = fuse_attention(config, peers.BACKENDS[peer])
    return base_layer.instantiate(config)


def generate(model: Any, room: int, variables: Any, tokens: Array) -> Array:
    """The logits of each new token. The tokens are given, so that all peers see the same ones."""

    def call(method: Any, cache: Any, *arguments: Any) -> Any:
        mutable = [base_layer.DECODE_CACHE]
        return model.apply(variables | cache, *arguments, method=method, mutable=mutable)

    def next_token(cache: Any, token: Array) -> tuple[Any, Array]:
        output, cache = call(model.extend_step, cache, token)
        return cache, output.logits

    prompt = tokens[:, :PROMPT]
    _, cache = call(None, {}, prompt, jnp.zeros(prompt.shape))
    _, cache = call(model.transform_decode_state, cache, decoder_utils.pad_state_fn(room - PROMPT))
    return jax.lax.scan(next_token, cache, tokens[:, PROMPT:].T)[1]
