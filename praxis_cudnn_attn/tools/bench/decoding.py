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
from praxis_cudnn_attn.tools.bench.workloads import EIGHT_BIT_FACTOR, Workload

# The lengths of each row's two parts, when a model generates.
PROMPT_TOKENS = 32
NEW_TOKENS = 64


def step_arguments(workload: Workload, peer: str, rows: list[Array]) -> dict[str, Any]:
    """Returns the arrays for a peer's step, from `rows`, which are the queries, keys and values.

    Only the peers that take a `Mask` get pages, 8 bits or a mixed batch. The others get the same
    numbers as plain rows.
    """
    arguments = workload.step_arguments(*rows)
    if peers.takes_structure(peer):
        return arguments

    query, key, value = rows
    if "key_scale" in arguments:  # take the numbers as the 8-bit cache has rounded them
        dtype = key.dtype
        key = arguments["key"].astype(dtype) / EIGHT_BIT_FACTOR
        value = arguments["value"].astype(dtype) / EIGHT_BIT_FACTOR
    if workload.pattern == "mixed":
        single_count = len(key) - 1  # the rows with one new token; the last row has the prompt
        singles = query[0, :single_count, None], key[:-1], value[:-1]
        prompt = query[:1, single_count:], key[-1:], value[-1:]
        return {"singles": singles, "prompt": prompt}
    if workload.value_size:
        value = key[..., : workload.value_size]
    return {"query": query, "key": key, "value": value}


def step_function(workload: Workload, peer: str) -> Callable[..., Any]:
    """Returns a peer's step, which takes the rows' lengths and the result of `step_arguments`."""

    def run(lengths: Array, arguments: dict[str, Any]) -> Any:
        mask = workload.cache_mask(lengths)
        if peers.takes_structure(peer):
            options: Any = {"backend": peers.BACKENDS[peer], "value_size": workload.value_size}
            return dot_product_attention(**arguments, mask=mask, **options)
        if workload.pattern == "mixed":
            return _in_two_calls(peer, mask, arguments)

        query, key, value = arguments["query"], arguments["key"], arguments["value"]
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


def _in_two_calls(peer: str, mask: Mask, arguments: dict[str, Any]) -> Array:
    """Attends over a mixed batch with one call for the single tokens, and one for the prompt."""
    if peer not in (peers.TWO_CALLS, peers.REFERENCE):
        raise NotImplementedError("it takes no mixed batch")
    attend: Any = dot_product_attention if peer == peers.TWO_CALLS else reference.attend

    def attend_from(q_offset: Any, query: Array, key: Array, value: Array) -> Array:
        causal = Mask(causal=True, q_offset=q_offset)
        return attend(query, key, value, mask=causal, scale=query.shape[3] ** -0.5)

    assert mask.q_offset is not None
    single_offsets, prompt_offset = mask.q_offset[:-1], mask.q_offset[-1:]
    singles = attend_from(single_offsets, *arguments["singles"])
    prompt = attend_from(prompt_offset, *arguments["prompt"])
    return jnp.concatenate([singles[:, 0], prompt[0]])


def _in_praxis(workload: Workload, query: Array, key: Array, value: Array, allowed: Array) -> Array:
    """Attends as Praxis's `GroupedQueryAttention` does, without its projections."""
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
    """Builds the model with which a peer generates."""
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


def generate(model: Any, cache_length: int, variables: Any, tokens: Array) -> Array:
    """Runs the prompt and then a step for each new token, and returns those steps' logits.

    The new tokens are read from `tokens`, and not sampled, so that all peers see the same ones.
    """

    def apply(method: Any, cache: Any, *arguments: Any) -> Any:
        mutable = [base_layer.DECODE_CACHE]
        return model.apply(variables | cache, *arguments, method=method, mutable=mutable)

    def next_token(cache: Any, token: Array) -> tuple[Any, Array]:
        output, cache = apply(model.extend_step, cache, token)
        return cache, output.logits

    prompt = tokens[:, :PROMPT_TOKENS]
    paddings = jnp.zeros(prompt.shape)
    _, cache = apply(None, {}, prompt, paddings)
    pad_cache = decoder_utils.pad_state_fn(cache_length - PROMPT_TOKENS)
    _, cache = apply(model.transform_decode_state, cache, pad_cache)
    _, logits = jax.lax.scan(next_token, cache, tokens[:, PROMPT_TOKENS:].T)
    return logits
