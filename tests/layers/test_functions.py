"""The mask and score functions of a subclass, beside stock Praxis with the same as arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from praxis import base_layer, decoder_utils, layers, pax_fiddle
from praxis.layers import attentions, multi_query_attention

import praxis_cudnn_attn as fused
from praxis_cudnn_attn import fuse_attention, testing
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.layers.probabilities import ProbabilitiesError
from tests.support import meshes, samples, subclasses
from tests.support.backends import only
from tests.support.parity import Pair, assert_matches, noise, precision

WINDOW, SINKS = 5, 2


class Gate:
    def setup(self):
        super().setup()
        self.create_variable("gate", base_layer.WeightHParams([self.input_dim, self.num_heads]))


class Forgets(Gate):
    """A mixin with a forgetting gate as its score function, and sinks and a window as its mask."""

    def make_score_mod(self, inputs, segment_pos):
        log_kept = jax.nn.log_sigmoid(inputs @ self.theta.gate)
        total = jnp.cumsum(self.for_all_keys("log_kept", log_kept), axis=1)
        return lambda score, b, h, q, kv: score + total[b, q, h] - total[b, kv, h]

    def make_mask_mod(self, inputs, segment_pos):
        is_sink = self.for_all_keys("is_sink", segment_pos < SINKS)
        return lambda b, h, q, kv: is_sink[b, kv] | (q - kv < WINDOW)


class ForgetsByArrays(Gate):
    """The same attention as `Forgets`, with a dense bias and mask, for one of Praxis's classes."""

    def __call__(self, inputs, keys, values, mask, positions, _):
        index = np.arange(inputs.shape[1])
        is_between = (index[:, None, None] >= index) & (index[None, :, None] < index)
        log_kept = jax.nn.log_sigmoid(inputs @ self.theta.gate)
        bias = jnp.einsum("tsu,bun->bnts", is_between.astype(log_kept.dtype), log_kept)
        seen = (positions < SINKS)[:, None, None] | (index[:, None] - index < WINDOW)
        query = self.query(inputs)
        key = self.key(keys)
        value = self.value(values)
        encoded, _ = self._dot_atten(query, key, value, jnp.where(seen, mask, -3e38), bias)
        return self.post(encoded), None


def with_mixin(mixin, base):
    return type(f"{mixin.__name__}{base.__name__}", (mixin, base), {})


Forgetting = with_mixin(Forgets, fused.CudnnDotProductAttention)


@only("blockwise", "stock", "triton")
@pytest.mark.parametrize(
    ("stock", "ours"),
    [
        (layers.DotProductAttention, fused.CudnnDotProductAttention),
        pytest.param(
            multi_query_attention.MultiQueryDotProductAttention,
            fused.CudnnMultiQueryDotProductAttention,
            marks=pytest.mark.long,
        ),
    ],
    ids=["plain", "multi-query"],
)
def test_training_on_packed_rows(backend, stock, ours):
    def fuse(config, name):
        config.cls = with_mixin(Forgets, ours)
        return config.set(backend=name)

    def call(apply, inputs, ids):
        positions = samples.positions(samples.PACKED)
        return apply(*inputs * 3, samples.packed_mask(ids), positions, positions)[0]

    config = samples.attention(with_mixin(ForgetsByArrays, stock), atten_logit_cap=3.0)
    Pair(config, call, fuse=fuse).check(backend, samples.sequences(), samples.PACKED)


def decoded_and_whole(base, backend, *, mixin=Forgets, copies=0, tokens=1, **fields):
    """Returns the outputs for the last 2 of 10 tokens, from steps and from one call.

    With `copies`, the first 8 are a lazy prefix that so many samples share.
    """
    layer = base_layer.instantiate(
        samples.attention(with_mixin(mixin, base), backend=backend, **fields)
    )
    repeats = copies or 1
    prompt = noise(1, 2, 8, samples.WIDTH)
    rest = noise(2, 2 * repeats, 2, samples.WIDTH)

    def call(layer, x):
        positions = jnp.tile(jnp.arange(x.shape[1]), (len(x), 1))
        return layer(x, x, x, attentions.causal_mask(x), positions, positions)[0]

    def run(layer):
        whole = call(layer, np.concatenate([prompt.repeat(repeats, axis=0), rest], axis=1))
        call(layer, prompt)
        if copies:
            layer.lazy_broadcast_prefix(copies, 2)
        else:
            layer.transform_decode_state(decoder_utils.pad_state_fn(2))
        causal = attentions.causal_mask(whole)
        outputs = []
        for at in range(0, 2, tokens):
            new, mask = rest[:, at : at + tokens], causal[:, :, 8 + at : 8 + at + tokens]
            new, mask = (new[:, 0], mask[:, :, 0]) if tokens == 1 else (new, mask)
            out = layer.extend_step(new, atten_mask=mask, time_step=8 + at, segment_pos=None)
            outputs.append(out.reshape(len(rest), tokens, -1))
        return jnp.concatenate(outputs, axis=1), whole[:, 8:]

    context = base_layer.JaxContext.HParams(do_eval=True)
    with base_layer.JaxContext.new_context(hparams=context), precision(jnp.float32):
        start = functools.partial(layer.init_with_output, method=run, mutable=True)
        return jax.jit(lambda: start(jax.random.key(0))[0])()


DECODERS = {
    "lazy prefix": (fused.CudnnDotProductAttentionWithLPB, {"copies": 2}),
    "grouped": (fused.CudnnGroupedQueryAttention, {"num_kv_heads": 2}),
    "two key heads": (fused.CudnnMultiQueryDotProductAttention, {"num_kv_heads": 2}),
    "plain": (fused.CudnnDotProductAttention, {"use_rotary_position_emb": True}),
    "local": (fused.CudnnLocalSelfAttention, {"left_context": 9, "right_context": 0}),
    "chunks": (
        fused.CudnnMultiQueryDotProductAttentionLPB,
        {"copies": 2, "tokens": 2, "atten_logit_cap": 1.0},
    ),
}
USUAL = ("lazy prefix", "blockwise"), ("grouped", "stock"), ("two key heads", "stock")


@pytest.mark.parametrize(
    ("case", "name"),
    [
        pytest.param(case, name, marks=() if (case, name) in USUAL else pytest.mark.long)
        for case in DECODERS
        for name in ("blockwise", "stock")
    ],
)
@pytest.mark.long(but=["grouped-stock"])
def test_decoding_equals_the_whole_sequence(case, name):
    base, settings = DECODERS[case]
    assert_matches(*decoded_and_whole(base, name, **settings))


def looking_up(look_up):
    """Returns a mixin whose score function adds a lookup in the inputs, with no `for_all_keys`."""

    def make_score_mod(self, inputs, segment_pos):
        by_token = jnp.asarray(inputs[..., 0])
        return lambda score, b, h, q, kv: score + look_up(by_token, b, q, kv)

    return type("LooksUp", (), {"make_score_mod": make_score_mod})


class ForgetsTheSinks:
    def make_mask_mod(self, inputs, segment_pos):
        is_sink = segment_pos < SINKS
        return lambda b, h, q, kv: is_sink[b, kv] | (q - kv < WINDOW)


@pytest.mark.parametrize(
    ("mixin", "case"),
    [
        (looking_up(lambda x, b, q, kv: x[b, kv]), "plain"),
        (looking_up(lambda x, b, q, kv: jnp.take(x[b], jnp.maximum(kv - 1, 0))), "grouped"),
        (looking_up(lambda x, b, q, kv: x[b, q] * (kv % 2)), "chunks"),
        (ForgetsTheSinks, "lazy prefix"),
    ],
    ids=["by the key", "by the key before", "by a chunk's query", "in a mask"],
)
def test_a_step_refuses_an_array_that_holds_only_the_new_tokens(mixin, case):
    base, settings = DECODERS[case]
    with pytest.raises(ValueError, match=r"cover the cache's 10 keys.*self\.for_all_keys"):
        decoded_and_whole(base, "stock", mixin=mixin, **settings)


def test_a_step_takes_the_short_arrays_that_it_reads_rightly():
    table = jnp.arange(3.0)

    def look_up(x, b, q, kv):
        return table[q - kv] + table[kv % 3] + table[jnp.minimum(kv, 2)] * x[b, q]

    base, settings = DECODERS["plain"]
    assert_matches(*decoded_and_whole(base, "stock", mixin=looking_up(look_up), **settings))


@pytest.mark.long
@only("triton")
@pytest.mark.parametrize("case", ["lazy prefix", "chunks"])
def test_decoding_on_the_gpu_s_kernel(backend, case):
    base, settings = DECODERS[case]
    assert_matches(*decoded_and_whole(base, backend.name, **settings))


@pytest.mark.long
@pytest.mark.parametrize("seq", [1, 2], ids=["rows and heads", "length"])
def test_decoding_on_a_mesh(seq):
    sizes = {"data": 2 // seq, "seq": seq, "model": 2}
    base = fused.CudnnDotProductAttention
    fields = {
        "mesh_axis_names": list(sizes),
        "ici_mesh_shape": list(sizes.values()),
        "activation_split_dims_mapping": base.ActivationSharding(blnh=[*sizes, None]),
    }
    with meshes.mesh(**sizes):
        assert_matches(*decoded_and_whole(base, "blockwise", **fields))


@only("triton")
def test_a_model_with_functions_builds_no_square(backend):
    config = subclasses.model(atten=Forgetting, kind="repeated")
    with selection.recording() as choices:
        text = subclasses.long_step(backend, config).as_text()
    formula = list(choices.values())[-1].problem.formula
    assert formula.mask_function
    assert formula.score_function
    assert subclasses.SQUARE not in text


class DiffersByBackend(fused.CudnnDotProductAttention):
    def make_score_mod(self, inputs, segment_pos):
        factor = 1 if self.backend == "stock" else 2
        return lambda score, *_: factor * score


@pytest.mark.long
def test_assert_matches_stock_has_the_functions_in_its_reference():
    check = functools.partial(testing.assert_matches_stock, backend="blockwise", seq_len=16)
    check(samples.attention(Forgetting))
    with pytest.raises(AssertionError, match="differs from stock"):
        check(samples.attention(DiffersByBackend))


class OwnLogits(Forgetting):
    def _atten_logits(self, query, key):
        return 2 * super()._atten_logits(query, key)


class OwnAttention(Forgetting):
    def _dot_atten(self, query, key, value, *_):
        return value, None


class OwnCall(Forgetting):
    def __call__(self, *args):
        return layers.DotProductAttention.__call__(self, *args)


class GivesAnArray(fused.CudnnDotProductAttention):
    def make_mask_mod(self, inputs, segment_pos):
        return segment_pos < 4


class ReadsProbabilities(Forgetting):
    def __call__(self, *args):
        return 2 * super().__call__(*args)[1]


@pytest.mark.parametrize(
    ("cls", "error", "message"),
    [
        (OwnLogits, ValueError, "cannot apply.*overrides _atten_logits"),
        (OwnAttention, ValueError, r"Call super\(\)._dot_atten"),
        (OwnCall, ValueError, "neither is running"),
        (GivesAnArray, TypeError, "to return a function"),
        (ReadsProbabilities, ProbabilitiesError, "none on any backend"),
    ],
)
def test_functions_are_never_dropped(cls, error, message):
    with pytest.raises(error, match=message):
        samples.attention_pair(cls).shapes("stock", samples.sequences(), samples.packed_mask())


class OwnGroupedCall(fused.CudnnGroupedQueryAttention):
    def make_mask_mod(self, inputs, segment_pos):
        return lambda b, h, q, kv: q - kv < WINDOW

    def __call__(self, query, key, value, mask):
        return self._atten_context(*self._qkv(query, key, value, True), mask)


@pytest.mark.parametrize(
    ("cls", "kv_len", "message"),
    [(OwnGroupedCall, 4, "_atten_context cannot apply"), (Forgetting, 9, "in cross attention")],
)
def test_functions_that_would_be_dropped_or_misread_are_refused(cls, kv_len, message):
    fields = {"num_kv_heads": 2} if cls is OwnGroupedCall else {}
    layer = base_layer.instantiate(samples.attention(cls, **fields))
    queries, keys = (noise(0, 1, length, samples.WIDTH) for length in (4, kv_len))
    with base_layer.JaxContext.new_context(), pytest.raises(ValueError, match=message):
        jax.eval_shape(
            layer.init, jax.random.key(0), queries, keys, keys, jnp.zeros((1, 1, 4, kv_len))
        )


def test_a_stock_class_with_functions_is_refused():
    config = pax_fiddle.Config(with_mixin(Forgets, layers.DotProductAttention))
    with pytest.raises(TypeError, match="Derive it from CudnnDotProductAttention"):
        fuse_attention(config)
