"""`fuse_attention` and the mixin."""

import copy

import fiddle as fdl
import jax.numpy as jnp
import pytest
from fiddle import selectors
from praxis import layers, pax_fiddle
from praxis.layers import attentions, conformers, grouped_query_attention, multi_query_attention

import praxis_cudnn_attn
from praxis_cudnn_attn import CudnnAttentionMixin, CudnnDotProductAttention, fuse_attention
from praxis_cudnn_attn.demo import HelpTextLm
from tests.support import samples

CLASSES = {
    attentions.DotProductAttention: {"relative_bias_tpl": pax_fiddle.Config(layers.RelativeBias)},
    attentions.DotProductAttentionWithLPB: {},
    attentions.LocalSelfAttention: {"left_context": 3, "right_context": 0},
    conformers.DotProductAttentionWithContext: {"left_context": 3},
    grouped_query_attention.GroupedQueryAttention: {"num_kv_heads": 2},
    multi_query_attention.MultiQueryDotProductAttention: {"num_kv_heads": 2},
    multi_query_attention.MultiQueryDotProductAttentionLPB: {},
}


def template(task):
    return task.model.lm_tpl.stacked_transformer_tpl.transformer_layer_params_tpl.tr_atten_tpl


@pytest.mark.parametrize("cls", CLASSES)
def test_each_class_keeps_its_fields_and_variables(cls):
    config = samples.attention(cls, atten_logit_cap=7.0, **CLASSES[cls])
    fused = fuse_attention(config)
    assert fused.cls is getattr(praxis_cudnn_attn, f"Cudnn{cls.__name__}")
    assert issubclass(fused.cls, cls)
    assert fdl.ordered_arguments(config).items() <= fdl.ordered_arguments(fused).items()
    pair = samples.attention_pair(cls, **CLASSES[cls])
    inputs = (samples.sequences(), samples.packed_mask())
    assert pair.shapes("blockwise", *inputs) == pair.shapes(None, *inputs)


def test_every_template_is_found_and_the_original_is_left_alone():
    config = samples.encoder_decoder("repeated")
    layer = config.decoder_stacked_transformer_tpl.block.transformer_layer_params_tpl
    layer.cross_atten_tpl = pax_fiddle.Config(layers.DotProductAttention)
    before = copy.deepcopy(config)
    fused = fuse_attention(config, "cudnn", attention_dtype=jnp.bfloat16, max_segments=3)
    assert config == before
    templates = list(selectors.select(fused, layers.DotProductAttention))
    assert [(atten.cls, atten.backend, atten.max_segments) for atten in templates] == [
        (CudnnDotProductAttention, "cudnn", 3)
    ] * 3
    assert fuse_attention(fused) == fused


def test_a_class_that_stays_stock_is_named(log):
    config = samples.encoder_decoder()
    layer = config.encoder_stacked_transformer_tpl.transformer_layer_params_tpl
    layer.tr_atten_tpl = pax_fiddle.Config(attentions.DotProductAttentionXL)
    fused = fuse_attention(config)
    assert fused.encoder_stacked_transformer_tpl == config.encoder_stacked_transformer_tpl
    (line,) = log()
    assert "DotProductAttentionXL stays stock, since DotProductAttentionXL overrides" in line


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (layers.Linear, "no attention template"),
        (attentions.DotProductAttentionXL, "only DotProductAttentionXL"),
    ],
)
def test_converting_nothing_is_an_error(cls, message):
    with pytest.raises(ValueError, match=f"converted nothing: the config has {message}"):
        fuse_attention(pax_fiddle.Config(cls))


def test_an_experiment_in_place_of_a_config():
    with pytest.raises(TypeError, match=r"got HelpTextLm.*experiment.task\(\)"):
        fuse_attention(HelpTextLm())


@pytest.mark.parametrize(
    "bases", [(CudnnAttentionMixin, HelpTextLm), (HelpTextLm, CudnnAttentionMixin)]
)
def test_the_flag(bases):
    experiment = type("Mine", bases, {})()
    assert experiment.task() == HelpTextLm().task()
    experiment.USE_CUDNN_FLASH_ATTENTION = True  # as --fdl.USE_CUDNN_FLASH_ATTENTION=True does
    assert experiment.task() == fuse_attention(HelpTextLm().task())


def test_the_mixin_converts_after_a_subclass_has_replaced_the_template():
    class Mine(CudnnAttentionMixin, HelpTextLm):
        USE_CUDNN_FLASH_ATTENTION = True
        replacement = attentions.DotProductAttentionWithLPB

        def task(self):
            assert not self.USE_CUDNN_FLASH_ATTENTION  # or Paxml's git head would act on it too
            task = super().task()
            assert template(task).cls is layers.DotProductAttention
            template(task).cls = self.replacement
            return task

    assert template(Mine().task()).cls is praxis_cudnn_attn.CudnnDotProductAttentionWithLPB
    Mine.replacement = attentions.DotProductAttentionXL
    with pytest.raises(ValueError, match="converted nothing"):
        Mine().task()
