"""A fused layer's `extend_step`, of one token or a chunk, beside stock's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from praxis import base_layer, decoder_utils, pax_fiddle
from praxis.layers import attentions, grouped_query_attention, multi_query_attention

from praxis_cudnn_attn import CudnnDotProductAttention, fuse_attention
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.layers import steps
from tests.support import meshes, samples, subclasses
from tests.support.backends import only
from tests.support.parity import assert_matches, noise, precision

PLAIN, LAZY = attentions.DotProductAttention, attentions.DotProductAttentionWithLPB
MULTI_QUERY = multi_query_attention.MultiQueryDotProductAttention
LAZY_MULTI_QUERY = multi_query_attention.MultiQueryDotProductAttentionLPB
GROUPED = grouped_query_attention.GroupedQueryAttention
BIAS = pax_fiddle.Config(attentions.RelativeBias, relative_attention_num_buckets=8)
PROMPT, ROOM = 6, 16


def step(
    cls, backend, *, tokens=1, prefixes=(), copies=1, slope=0.0, spare=0, cross=False, **fields
):
    """Returns the output of a step in a cache that holds 11 tokens. The last row sees nothing.

    `prefixes` has the number of samples for each lazy prefix, and `copies` the number of queries
    that share a row of an ordinary cache. `slope` gives the mask values other than 0, and
    `spare` makes it longer than the cache.
    """
    config = samples.attention(cls, **fields)
    layer = base_layer.instantiate(fuse_attention(config, backend) if backend else config)
    rows = 2 * copies * int(np.prod(prefixes))
    at = 11
    prompt, new = noise(1, 2, PROMPT, samples.WIDTH), noise(2, rows, tokens, samples.WIDTH)
    index = np.arange(PROMPT + ROOM + spare)
    allowed = (index <= at + np.arange(tokens)[:, None]) & (index >= np.arange(rows)[:, None, None])
    allowed[-1] = False
    mask = np.where(allowed, np.float32(slope * index), samples.additive(allowed))[:, None]
    if tokens == 1:
        new, mask = new[:, 0], mask[:, :, 0]

    def fill(state, *_):
        return jnp.where(state == 0, noise(3, *state.shape), state)

    def run(layer):
        positions = jnp.tile(jnp.arange(PROMPT), (2, 1))
        causal = jnp.tile(attentions.causal_mask(prompt), (2, 1, 1, 1))
        layer(prompt, prompt, prompt, causal, positions, positions)
        for level, count in enumerate(prefixes, 1):
            is_last = level == len(prefixes)
            layer.lazy_broadcast_prefix(count, ROOM - 3 * (level - 1) if is_last else 3)
            layer.transform_decode_state(fill)
        if not prefixes:
            layer.transform_decode_state(decoder_utils.pad_state_fn(ROOM))
            layer.transform_decode_state(fill)
        flags = {"is_cross_attention": True} if cross else {}
        return layer.extend_step(
            new, atten_mask=jnp.asarray(mask), time_step=at, segment_pos=None, **flags
        )

    context = base_layer.JaxContext.HParams(do_eval=True)
    with base_layer.JaxContext.new_context(hparams=context), precision(jnp.float32):
        start = functools.partial(layer.init_with_output, method=run, mutable=True)
        keys = {"params": jax.random.key(0), "random": jax.random.key(1)}
        return jax.jit(lambda: start(keys)[0])()


def check(cls, backend, expected, **settings):
    """Asserts that a step on `backend` runs on `expected`, and matches stock."""
    with selection.recording() as choices:
        got = step(cls, backend, **settings)
    step_choices = [choice for name, choice in choices.items() if "extend_step" in name]
    assert {choice.backend for choice in step_choices} == {expected}
    assert_matches(got, step(cls, None, **settings))
    return step_choices


CAPPED = {"atten_logit_cap": 1.0}
SCALED = {"scale_logits_by_head_dims": True}
CASES = {
    "plain": (
        PLAIN,
        {"relative_bias_tpl": BIAS, "use_rotary_position_emb": True} | SCALED | CAPPED,
    ),
    "two lazy prefixes": (LAZY, {"prefixes": (2, 2), "relative_bias_tpl": BIAS} | SCALED),
    "multi-query, lazy": (LAZY_MULTI_QUERY, {"prefixes": (2,), "slope": -0.3, "spare": 2} | CAPPED),
    "local": (attentions.LocalSelfAttention, {"left_context": 4, "right_context": 1} | SCALED),
    "grouped": (GROUPED, {"num_kv_heads": 2, "atten_temp": 2.0} | CAPPED),
    "multi-query, two key heads": (MULTI_QUERY, {"num_kv_heads": 2}),
    "a chunk, lazy": (
        LAZY,
        {"tokens": 8, "prefixes": (2,), "spare": 2, "attention_extra_logit": 0.5},
    ),
}
MORE_CASES = {
    "extra logit": (PLAIN, {"attention_extra_logit": 0.0}),
    "cross, shared rows": (PLAIN, {"cross": True, "copies": 2, "zero_fully_masked": True}),
    "local, past both ends": (
        attentions.LocalSelfAttention,
        {"left_context": 14, "right_context": 12, "slope": 0.2},
    ),
    "multi-query": (MULTI_QUERY, {"relative_bias_tpl": BIAS}),
    "a chunk": (LAZY, {"tokens": 8} | CAPPED),
    "a chunk, multi-query": (MULTI_QUERY, {"tokens": 8}),
    "a chunk, added mask": (LAZY_MULTI_QUERY, {"tokens": 8, "prefixes": (2,), "slope": -0.3}),
    "a chunk, a subclass's bias": (subclasses.BiasInAStep, {"tokens": 8}),
}


@only("blockwise")
@pytest.mark.parametrize("case", CASES)
def test_a_step_matches_stock(backend, case):
    cls, settings = CASES[case]
    check(cls, backend.name, backend.name, **settings)


@only("triton")
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(name, marks=() if name == "multi-query, lazy" else pytest.mark.long)
        for name in CASES | MORE_CASES
    ],
)
def test_a_step_matches_stock_on_the_gpu_s_kernel(backend, case):
    cls, settings = (CASES | MORE_CASES)[case]
    check(cls, backend.name, backend.name, **settings)


class OwnStep(MULTI_QUERY):
    def _dot_atten_one_step_from_qkv(self, query, key, *rest):
        return super()._dot_atten_one_step_from_qkv(query, 2 * key, *rest)


class ReadsAStepsProbabilities(PLAIN):
    def _dot_atten_one_step(self, *args, **kwargs):
        encoded, probs = super()._dot_atten_one_step(*args, **kwargs)
        return encoded * probs.max(axis=-1, keepdims=True), probs


class AfterTheFusedClass(CudnnDotProductAttention, ReadsAStepsProbabilities):
    pass


class EightBitCache(PLAIN):
    def get_decode_state(self, name):
        return super().get_decode_state(name).astype(jnp.int8 if name == "value_state" else "f4")


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (OwnStep, "overrides _dot_atten_one_step_from_qkv"),
        (AfterTheFusedClass, "list it before"),
        (EightBitCache, "8 bits"),
    ],
)
def test_what_a_kernel_would_skip_keeps_the_step_stock(cls, reason):
    stock = ReadsAStepsProbabilities if cls is AfterTheFusedClass else cls
    with selection.recording() as choices:
        got = step(cls, "auto")
    assert reason in str(choices[f"attention ({steps.ONE_TOKEN})"])
    assert_matches(got, step(stock, None))


class NoisyScale(MULTI_QUERY):
    def _scale_query(self, query):
        return query * jax.random.uniform(self.next_prng_key())


class LowRankCache(MULTI_QUERY):
    def update_decode_state(self, name, state):
        super().update_decode_state(name, state[..., :2] if name == "key_state" else state)

    def extend_decode_state(self, name, value, *args, **kwargs):
        value = value[..., :2] if name == "key_state" else value
        return super().extend_decode_state(name, value, *args, **kwargs)

    def _dot_atten_one_step_from_qkv(self, query, key, *rest):
        whole = jnp.tile(key, query.shape[-1] // 2)
        return super()._dot_atten_one_step_from_qkv(query, whole, *rest)


def test_a_cache_in_a_form_of_its_own_keeps_the_step_stock(log):
    assert_matches(step(LowRankCache, "auto"), step(LowRankCache, None))
    assert any("extend_step stays Praxis's own" in line for line in log())


def test_a_scale_of_the_user_s_runs_once_with_several_key_heads():
    check(NoisyScale, "blockwise", "stock", num_kv_heads=2)


def test_a_window_that_only_newer_praxis_has_keeps_the_step_stock(monkeypatch):
    monkeypatch.setattr(MULTI_QUERY, "local_window_size", (100, 0), raising=False)
    check(MULTI_QUERY, "blockwise", "stock")


def test_a_subclass_reads_a_step_s_probabilities():
    check(ReadsAStepsProbabilities, "blockwise", "blockwise")


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"data": 2, "seq": 1, "model": 2}, "blockwise"),
        ({"data": 1, "seq": 2, "model": 2}, "stock"),
    ],
    ids=["rows and heads", "length"],
)
def test_on_a_mesh_no_step_moves_the_cache(sizes, expected):
    annotations = LAZY.ActivationSharding(blnh=["data", "seq", "model", None])
    with meshes.mesh(**sizes):
        check(
            LAZY,
            "blockwise",
            expected,
            prefixes=(2,),
            mesh_axis_names=list(sizes),
            ici_mesh_shape=list(sizes.values()),
            activation_split_dims_mapping=annotations,
        )
