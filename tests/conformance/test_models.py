"""Whole models after `fuse_attention`, where the mask travels as structure."""

import jax.numpy as jnp
import numpy as np
import pytest
from praxis import layers, pax_fiddle
from praxis.layers import multi_query_attention
from praxis.layers.transformer_models import LanguageModelType

from tests.support import samples
from tests.support.backends import each, only
from tests.support.parity import Pair
from tests.support.samples import PACKED, SEGMENTS


def language_model_pair(*args, **fields):
    return Pair(samples.language_model(*args, **fields), samples.call_language_model)


@pytest.mark.long(but=["auto-bfloat16-h100", "blockwise-float32"])
def test_causal_model(backend, subtests):
    pair = language_model_pair()
    for name, segment_ids in SEGMENTS.items():
        with subtests.test(name):
            pair.check(backend, (), segment_ids)


@each()
@pytest.mark.long(but=["triton-float32-h100"])
def test_prefix_model(backend):
    pair = language_model_pair(model_type=LanguageModelType.PREFIX)
    for prefix in (samples.positions(PACKED) < 5, samples.positions(PACKED) % 3 == 1, PACKED < 0):
        pair.check(backend, (), PACKED, 1 - prefix.astype(np.int32))


@only("cudnn")
@pytest.mark.parametrize("kind", [LanguageModelType.BIDIRECTIONAL, LanguageModelType.CAUSAL])
@pytest.mark.long
def test_other_model_types_ignore_a_prefix(backend, kind):
    follows = (samples.positions(PACKED) >= 5).astype(np.int32)
    language_model_pair(model_type=kind).check(backend, (), PACKED, follows)


@only("auto", "triton")
@pytest.mark.parametrize("kind", ["repeated", "pipelined", "circular"])
@pytest.mark.long(but=["auto-bfloat16-h100-repeated", "auto-bfloat16-h100-pipelined"])
def test_stacks(backend, kind):
    pair = language_model_pair(
        samples.stack(kind, policy=layers.AutodiffCheckpointType.SAVE_CONTEXT)
    )
    for name in ("packed", "more documents than slots"):
        pair.check(backend, (), np.concatenate([SEGMENTS[name], SEGMENTS["left padded"]]))


@only("triton", "auto")
@pytest.mark.long(but=["auto"])
def test_mixture_of_experts(backend):
    """Each token takes both experts, since a rounding error could flip a choice among more."""
    stack = samples.stack(num_layers=2, moe_layers=[0], num_experts=2, num_groups=1)
    stack.moe_layer_tpl.activation_tpl = pax_fiddle.Config(layers.GELU)
    stack.moe_layer_tpl.second_expert_policy = "all"
    language_model_pair(stack).check(backend, (), PACKED)


@only("cudnn")
@pytest.mark.parametrize(
    "atten",
    [
        pax_fiddle.Config(
            layers.DotProductAttention, relative_bias_tpl=pax_fiddle.Config(layers.RelativeBias)
        ),
        pax_fiddle.Config(multi_query_attention.MultiQueryDotProductAttention, num_kv_heads=2),
    ],
    ids=["relative bias", "multi-query"],
)
@pytest.mark.long
def test_classes_in_a_pipeline(backend, atten):
    pair = language_model_pair(samples.stack("pipelined", atten=atten))
    pair.check(backend, (), np.concatenate([PACKED, SEGMENTS["left padded"]]))


@only("auto", "triton")
@pytest.mark.long(but=["auto"])
def test_encoder_decoder(backend):
    pair = Pair(samples.encoder_decoder(), samples.call_encoder_decoder)
    target = samples.ids([(1, 4), (2, 9), (3, 3), (0, 5)], [(1, 11), (2, 10)])
    for source in (PACKED, SEGMENTS["right padded"], SEGMENTS["ids in any order"]):
        pair.check(backend, (), source, target)


@only("cudnn")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.long
def test_stack_without_a_model(backend, causal):
    config = samples.stack(name="stack", mask_self_attention=causal)
    pair = Pair(config, lambda apply, x, ids: apply(x[0], samples.paddings(ids)))
    for name in ("right padded", "left padded", "a row of padding"):
        pair.check(backend, samples.sequences(), SEGMENTS[name])


@pytest.mark.long
@only("cudnn")
def test_fractional_ids_are_documents_of_their_own(backend):
    pair = language_model_pair()
    for scale in (0.25, 2.0**32):
        pair.check(backend, (), (PACKED * scale).astype(np.float32))


@only("cudnn")
def test_a_callers_own_mask_wins(backend):
    def call(apply, _, mask):
        return apply(samples.tokens(PACKED), jnp.zeros(PACKED.shape), segment_mask=mask)

    allowed = np.random.default_rng(0).random((2, 1, samples.LENGTH, samples.LENGTH)) < 0.5
    Pair(samples.language_model(), call).check(backend, (), samples.additive(allowed))
