"""Prefill and steps on fused kernels give stock's tokens and log-probabilities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from praxis import base_layer, decoder_hparams, layers, pax_fiddle, py_utils
from praxis.layers import attentions, grouped_query_attention, multi_query_attention

from praxis_cudnn_attn import fuse_attention
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.layers import steps
from tests.support import samples
from tests.support.backends import only
from tests.support.parity import assert_matches, noise, precision

PROMPT, STEPS = 9, 4
_LENGTHS = {"seqlen": PROMPT + STEPS, "max_decode_steps": STEPS, "fprop_for_prefix": True}
GREEDY = decoder_hparams.GreedyDecoderHParams(**_LENGTHS)
LAZY_SAMPLES = decoder_hparams.SampleDecoderHParams(
    k=1, num_samples=2, lazy_prefix_broadcast=True, **_LENGTHS
)
SAMPLES = decoder_hparams.SampleDecoderHParams(k=8, num_samples=2, temperature=1.0, **_LENGTHS)
BEAMS = decoder_hparams.BeamSearchHParams(beam_size=2, **_LENGTHS)


def decode(config):
    """Decodes three prompts, and returns the new tokens and their log-probabilities."""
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
            variables,
            batch,
            method=model.decode,
            mutable=True,
            rngs={"random": jax.random.PRNGKey(0)},
        )
        return [
            jnp.stack([array[row, :, at : at + STEPS] for row, at in enumerate(lengths)])
            for array in (results.output_ids, results.logprobs)
        ]

    context = base_layer.JaxContext.HParams(do_eval=True)
    with base_layer.JaxContext.new_context(hparams=context), precision(config.fprop_dtype):
        leaves, tree = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0), batch))
        # With biases or position embeddings, every prompt would lead to the same token.
        return run(
            tree.unflatten(
                noise(seed, *leaf.shape) / 4 * (leaf.ndim > 1) for seed, leaf in enumerate(leaves)
            )
        )


ROTARY = layers.DotProductAttention, {"use_rotary_position_emb": True}
LAZY = attentions.DotProductAttentionWithLPB, {}
LAZY_MULTI_QUERY = multi_query_attention.MultiQueryDotProductAttentionLPB, {}
GROUPED = grouped_query_attention.GroupedQueryAttention, {"num_kv_heads": 2}


def model(cls, fields, decoder):
    stack = samples.stack(atten=pax_fiddle.Config(cls, **fields))
    lm = samples.language_model(
        stack, packed_input=False, position_emb_tpl=None, skip_compute_loss=False
    )
    # In float32 around the kernel, so that only the kernel's rounding could change a token.
    return pax_fiddle.Config(
        layers.LanguageModel, name="model", lm_tpl=lm, decoder_tpl=decoder, fprop_dtype=jnp.float32
    )


@only("blockwise")
@pytest.mark.parametrize(
    ("layer", "decoder"),
    [
        pytest.param(LAZY, BEAMS, id="beam search"),
        pytest.param(ROTARY, GREEDY, id="greedy", marks=pytest.mark.long),
        pytest.param(ROTARY, SAMPLES, id="sampling", marks=pytest.mark.long),
        pytest.param(LAZY_MULTI_QUERY, LAZY_SAMPLES, id="lazy prefix", marks=pytest.mark.long),
        pytest.param(GROUPED, GREEDY, id="grouped query", marks=pytest.mark.long),
    ],
)
def test_same_tokens_and_log_probabilities(backend, layer, decoder):
    stock = model(*layer, decoder)
    with selection.recording() as choices:
        tokens, logprobs = decode(fuse_attention(stock, backend.name))
    assert {choice.backend for choice in choices.values()} == {backend.name}
    assert any(steps.ONE_TOKEN in name for name in choices)
    wanted = decode(stock)
    np.testing.assert_array_equal(tokens, wanted[0])
    assert_matches(logprobs, wanted[1])
    assert len(np.unique(tokens)) > 2  # so they depend on the context


@only("cudnn")
def test_a_backend_that_is_not_for_decoding_serves_only_the_prefill(backend):
    stock = model(*ROTARY, GREEDY)
    with selection.recording() as choices:
        tokens, _ = decode(fuse_attention(stock, backend.name, attention_dtype=backend.dtype))
    asked = {
        steps.ONE_TOKEN in name: choice.problem.options.backend for name, choice in choices.items()
    }
    assert asked == {False: backend.name, True: "auto"}
    np.testing.assert_array_equal(tokens, decode(stock)[0])
    assert len(np.unique(tokens)) > 2  # so they depend on the context
