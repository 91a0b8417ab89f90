"""Prefill on a fused kernel, then Praxis's own steps, give stock's tokens."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from praxis import base_layer, decoder_hparams, decoder_utils, layers, pax_fiddle, py_utils
from praxis.layers import attentions, grouped_query_attention, multi_query_attention

from praxis_cudnn_attn import fuse_attention
from praxis_cudnn_attn.attention import selection
from tests.support import samples, subclasses
from tests.support.backends import only
from tests.support.parity import assert_matches, noise, precision

PROMPT, STEPS = 9, 4
_LENGTHS = {"seqlen": PROMPT + STEPS, "max_decode_steps": STEPS, "fprop_for_prefix": True}
GREEDY = decoder_hparams.GreedyDecoderHParams(**_LENGTHS)
LAZY_SAMPLES = decoder_hparams.SampleDecoderHParams(
    k=1, num_samples=2, lazy_prefix_broadcast=True, **_LENGTHS
)
BEAMS = decoder_hparams.BeamSearchHParams(beam_size=2, **_LENGTHS)


def decode(config):
    """The new tokens."""
    model = base_layer.instantiate(config)
    lengths = np.array([PROMPT, 3, 6], np.int32)  # the shorter prompts get padded on the left
    paddings = (np.arange(PROMPT) >= lengths[:, None]).astype(np.float32)
    tokens = samples.tokens(paddings)
    batch = py_utils.NestedMap(
        ids=tokens, labels=tokens, paddings=paddings, weights=1 - paddings, prefix_lengths=lengths
    )
    batch = jax.tree.map(jnp.asarray, batch)

    @jax.jit
    def run(variables):
        (_, results, _), _ = model.apply(
            variables, batch, method=model.decode, mutable=True, rngs={"random": jax.random.key(0)}
        )
        return jnp.stack(
            [results.output_ids[row, :, at : at + STEPS] for row, at in enumerate(lengths)]
        )

    context = base_layer.JaxContext.HParams(do_eval=True)
    with base_layer.JaxContext.new_context(hparams=context), precision(config.fprop_dtype):
        leaves, tree = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0), batch))
        # With biases or position embeddings, every prompt would lead to the same token.
        return run(
            tree.unflatten(
                noise(seed, *leaf.shape) / 4 * (leaf.ndim > 1) for seed, leaf in enumerate(leaves)
            )
        )


@pytest.mark.slow
@only("cudnn")
@pytest.mark.parametrize(
    ("cls", "fields", "decoder"),
    [
        (layers.DotProductAttention, {"use_rotary_position_emb": True}, GREEDY),
        (attentions.DotProductAttentionWithLPB, {}, BEAMS),
        (multi_query_attention.MultiQueryDotProductAttentionLPB, {}, LAZY_SAMPLES),
        (grouped_query_attention.GroupedQueryAttention, {"num_kv_heads": 2}, GREEDY),
    ],
    ids=["greedy", "beam search", "lazy prefix", "grouped query"],
)
def test_same_tokens(backend, cls, fields, decoder):
    stack = samples.stack(atten=pax_fiddle.Config(cls, **fields), num_layers=2)
    lm = samples.language_model(
        stack, packed_input=False, position_emb_tpl=None, skip_compute_loss=False
    )
    # In float32 around the kernel, so that only the kernel's rounding could change a token.
    stock = pax_fiddle.Config(
        layers.LanguageModel, name="model", lm_tpl=lm, decoder_tpl=decoder, fprop_dtype=jnp.float32
    )
    with selection.recording() as choices:
        tokens = decode(fuse_attention(stock, backend.name, attention_dtype=backend.dtype))
    assert {choice.backend for choice in choices.values()} == {backend.name}
    np.testing.assert_array_equal(tokens, decode(stock))
    assert len(np.unique(tokens)) > 2  # so they depend on the context


def chunks(cls, backend, *, samples_of_prefix=0, mask_value=0.0, **fields):
    """The outputs of two chunks of 8 tokens, after a prompt of 6."""
    config = samples.attention(cls, **fields)
    if backend:
        config = fuse_attention(config, backend.name)
    layer, copies = base_layer.instantiate(config), max(samples_of_prefix, 1)
    prompt, rest = noise(1, 2, 6, samples.WIDTH), noise(2, 2 * copies, 16, samples.WIDTH)
    allowed = np.tri(22, dtype=bool) & (np.arange(22) >= np.arange(2 * copies)[:, None, None, None])
    mask = np.where(allowed, np.float32(mask_value), samples.additive(allowed))

    def run(layer):
        layer(prompt, prompt, prompt, attentions.causal_mask(prompt))
        if samples_of_prefix:
            layer.lazy_broadcast_prefix(samples_of_prefix, 16)
        else:
            layer.transform_decode_state(decoder_utils.pad_state_fn(16))
        return [
            layer.extend_step(
                rest[:, at : at + 8], atten_mask=jnp.asarray(mask[:, :, 6 + at : 14 + at]),
                time_step=6 + at, segment_pos=None,
            )
            for at in (0, 8)
        ]  # fmt: skip

    with base_layer.JaxContext.new_context(), precision(jnp.float32):
        start = functools.partial(layer.init_with_output, method=run, mutable=True)
        return jax.jit(lambda: start(jax.random.key(0))[0])()


@only("triton")
@pytest.mark.parametrize(
    ("cls", "fields"),
    [
        (attentions.DotProductAttentionWithLPB, {"attention_extra_logit": 0.0}),
        (attentions.DotProductAttentionWithLPB, {"samples_of_prefix": 2, "atten_logit_cap": 1.0}),
        (multi_query_attention.MultiQueryDotProductAttention, {}),
        (multi_query_attention.MultiQueryDotProductAttentionLPB, {"samples_of_prefix": 2}),
    ],
    ids=["plain", "lazy prefix", "multi-query", "multi-query lazy prefix"],
)
def test_a_prompt_in_chunks(backend, cls, fields):
    with selection.recording() as choices:
        got = chunks(cls, backend, **fields)
    assert choices["attention (a chunk of extend_step)"].backend == backend.name
    assert_matches(got, chunks(cls, None, **fields))


@only("blockwise")
def test_a_mask_that_stock_would_add_as_a_bias_does_not_pass_silently(backend):
    cls = multi_query_attention.MultiQueryDotProductAttentionLPB
    assert np.isnan(chunks(cls, backend, mask_value=-1.0)).all()


@only("blockwise")
def test_a_chunk_keeps_a_bias_that_a_subclass_passes(backend, log):
    assert_matches(chunks(subclasses.BiasInAStep, backend), chunks(subclasses.BiasInAStep, None))
    assert any("A chunk of extend_step builds T×S logits" in line for line in log())
