"""What a layer's step of decoding takes in a program compiled for an H100."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from praxis import base_layer, py_utils
from praxis.layers import attentions, grouped_query_attention, multi_query_attention

from praxis_cudnn_attn import Mask, attention_fn, compile_target, fuse_attention
from praxis_cudnn_attn.tools import hlo
from tests.support import meshes, samples
from tests.support.programs import temporary_bytes

ROWS, ROOM, HEAD_DIM = 8, 32768, 128
PROMPT = jax.ShapeDtypeStruct((ROWS, ROOM, samples.WIDTH), jnp.bfloat16)


def assert_in_place(step, cache, *rest):
    """Asserts that `step(cache, *rest)`, which returns the new cache, copies none of it."""
    with compile_target("h100") as devices:
        anywhere = NamedSharding(meshes.mesh(devices, only=1), PartitionSpec())
        jitted = jax.jit(step, in_shardings=anywhere, donate_argnums=0)
        compiled = jitted.lower(cache, *rest).compile()
    assert hlo.kernels(compiled)["triton"]
    one_head_of_keys = ROWS * ROOM * HEAD_DIM
    assert compiled.memory_analysis().temp_size_in_bytes < one_head_of_keys  # half of its bytes
    copies = re.findall(r"= bf16\[([\d,]+)\]\S* (?:copy|transpose)\(", compiled.as_text())
    assert all(math.prod(map(int, shape.split(","))) < one_head_of_keys for shape in copies)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("cls", "fields", "samples_of_prefix"),
    [
        long(attentions.DotProductAttentionWithLPB, {}, 4),
        long(attentions.DotProductAttentionWithLPB, {}, 32),
        (attentions.DotProductAttention, {"use_rotary_position_emb": True}, 0),
        long(attentions.LocalSelfAttention, {"left_context": 4096, "right_context": 0}, 0),
        long(multi_query_attention.MultiQueryDotProductAttention, {"num_kv_heads": 2}, 0),
        long(multi_query_attention.MultiQueryDotProductAttentionLPB, {}, 4),
        long(grouped_query_attention.GroupedQueryAttention, {"num_kv_heads": 2}, 0),
    ],
    ids=["lazy", "32 samples", "plain", "local", "multi-query", "multi-query, lazy", "grouped"],
)
def test_a_praxis_step_copies_no_cache(cls, fields, samples_of_prefix):
    config = samples.attention(cls, dim_per_head=HEAD_DIM, fprop_dtype=jnp.bfloat16, **fields)
    layer = base_layer.instantiate(fuse_attention(config))
    rows = ROWS * (samples_of_prefix or 1)

    def start(layer, x):
        positions = jnp.zeros(x.shape[:2], jnp.int32)
        layer(x, x, x, jnp.zeros((ROWS, 1, 1, ROOM)), positions, positions)
        if samples_of_prefix:
            layer.lazy_broadcast_prefix(samples_of_prefix, 64)

    def step(cache, others, x, time):
        length = ROOM + 64 if samples_of_prefix else ROOM
        index = jnp.arange(length)
        seen = (index <= time) & (index >= jnp.arange(rows)[:, None, None])
        mask = jnp.where(seen, 0, py_utils.get_large_negative_number(jnp.float32))
        return layer.apply(
            others | cache,
            x,
            atten_mask=mask,
            time_step=time,
            segment_pos=None,
            method="extend_step",
            mutable=[base_layer.DECODE_CACHE],
        )

    with base_layer.JaxContext.new_context():
        init = functools.partial(layer.init, jax.random.key(0), method=start, mutable=True)
        variables = base_layer.maybe_unbox_value(jax.eval_shape(init, PROMPT))
        cache = {base_layer.DECODE_CACHE: variables.pop(base_layer.DECODE_CACHE)}
        kept = variables.keys() & {base_layer.PARAMS, base_layer.PREFIX_DECODE_CACHE}
        token = jax.ShapeDtypeStruct((rows, samples.WIDTH), jnp.bfloat16)
        assert_in_place(step, cache, {name: variables[name] for name in kept}, token, 0)


FLAX = {"qkv_features": 4 * HEAD_DIM, "dtype": jnp.bfloat16, "attention_fn": attention_fn}
TOKEN = jax.ShapeDtypeStruct((ROWS, 1, samples.WIDTH), jnp.bfloat16)


def test_linen_copies_no_cache():
    layer = nn.MultiHeadDotProductAttention(4, decode=True, **FLAX)
    variables = jax.eval_shape(layer.init, jax.random.key(0), PROMPT)

    def step(cache, params, x):
        return layer.apply({"params": params, "cache": cache}, x, mutable="cache")

    assert_in_place(step, variables["cache"], variables["params"], TOKEN)


@pytest.mark.long
def test_nnx_copies_no_cache():
    def start():
        layer = nnx.MultiHeadAttention(4, samples.WIDTH, decode=True, rngs=nnx.Rngs(0), **FLAX)
        layer.init_cache(PROMPT.shape, jnp.bfloat16)
        return layer

    graph, cache, others = nnx.split(nnx.eval_shape(start), nnx.Cache, ...)

    def step(cache, others, x):
        layer = nnx.merge(graph, cache, others)
        return layer(x), nnx.state(layer, nnx.Cache)

    assert_in_place(step, cache, others, TOKEN)


@pytest.mark.parametrize(
    "cls",
    [attentions.DotProductAttentionWithLPB, multi_query_attention.MultiQueryDotProductAttention],
)
@pytest.mark.long
def test_a_chunk_of_2k_on_a_cache_of_32k_takes_little_memory(cls):
    config = samples.attention(cls, dim_per_head=128, fprop_dtype=jnp.bfloat16)
    layer = base_layer.instantiate(fuse_attention(config))

    def start(x):
        return layer.init(jax.random.key(0), x, x, x, Mask(causal=True), mutable=True)

    def step(cache, params, x, mask, time):
        variables = {"params": params, "decoder_cache": cache}
        where = {"atten_mask": mask, "time_step": time, "segment_pos": None}
        return layer.apply(variables, x, **where, method="extend_step", mutable=["decoder_cache"])

    with compile_target("h100") as devices, base_layer.JaxContext.new_context():
        cache, chunk = (
            jax.ShapeDtypeStruct((1, n, samples.WIDTH), "bfloat16") for n in (2**15, 2048)
        )
        mask = jax.ShapeDtypeStruct((1, 1, 2048, 2**15), jnp.float32)
        anywhere = NamedSharding(meshes.mesh(devices, only=1), PartitionSpec())
        jitted = jax.jit(step, in_shardings=anywhere, donate_argnums=0)
        variables = base_layer.maybe_unbox_value(jax.eval_shape(start, cache))
        compiled = jitted.lower(
            variables["decoder_cache"], variables["params"], chunk, mask, 0
        ).compile()
    assert hlo.kernels(compiled)["triton"] == 1
    print(f"Temporary MiB: {temporary_bytes(compiled) / 2**20:.1f}")
    assert temporary_bytes(compiled) < 64 * 2**20
