"""Each option that changes the maths, and each Praxis class."""

import jax.numpy as jnp
import numpy as np
import pytest
from praxis import layers, pax_fiddle
from praxis.layers import attentions, conformers, grouped_query_attention, multi_query_attention
from praxis.layers.quantization import attentions as quantized_attentions

from tests.support import samples
from tests.support.backends import each, only
from tests.support.samples import LENGTH, PACKED, additive

BIAS = {"relative_bias_tpl": pax_fiddle.Config(layers.RelativeBias)}
MultiQuery = multi_query_attention.MultiQueryDotProductAttention
GroupedQuery = grouped_query_attention.GroupedQueryAttention


def check(backend, pair):
    """Checks a layer on packed rows, without and with fully masked queries."""
    mask = samples.packed_mask()
    pair.check(backend, samples.sequences(), mask)
    hidden = additive(PACKED != 0)[:, None, :, None]
    pair.check(backend, samples.sequences(), jnp.minimum(mask, hidden))


@only("cudnn")
@pytest.mark.parametrize(
    "fields",
    [
        {"internal_enable_per_dim_scale": False, "use_rotary_position_emb": True},
        {
            "internal_enable_per_dim_scale": False,
            "scale_query_by_dim_per_head": True,
            "dim_per_head": 16,
        },
        {"combine_qkv": True, "dconv_qkv": True, "zero_fully_masked": True},
    ],
    ids=["rotary", "scale by head size", "zero fully masked"],
)
@pytest.mark.long(but=["cudnn-bfloat16-h100-scale by head size"])
def test_query_options(backend, fields):
    check(backend, samples.attention_pair(**fields))


@only("cudnn")
def test_lora_adapters_in_the_projections(backend):
    projection = pax_fiddle.Config(
        quantized_attentions.AttentionProjectionLoRA, lora_rank=2, quantization=None
    )
    pair = samples.attention_pair(proj_tpl=projection)
    mask = samples.packed_mask()
    assert "w_left" in pair.variables(samples.sequences(), mask)["params"]["query"]
    pair.check(backend, samples.sequences(), mask)


@each()
@pytest.mark.long(but=["triton-float32", "blockwise-float32"])
def test_extra_logit_with_scaled_logits(backend):
    scaling = {"internal_enable_query_scale": False, "scale_logits_by_head_dims": True}
    check(backend, samples.attention_pair(attention_extra_logit=1.5, use_bias=True, **scaling))


@pytest.mark.long(but=["triton-bfloat16", "blockwise-float32", "stock-float32"])
@each("logit_cap", also=["auto", "triton-bfloat16-h100"])
def test_logit_cap(backend):
    check(backend, samples.attention_pair(atten_logit_cap=2.0))


@each("bias")
@pytest.mark.parametrize("do_eval", [False, True], ids=["shared by rows", "one for each row"])
@pytest.mark.long(but=["cudnn-bfloat16-h100-shared"])
def test_relative_bias_is_added_before_the_scale(backend, do_eval):
    extra = {} if do_eval else {"attention_extra_logit": 0.0}
    check(
        backend,
        samples.attention_pair(do_eval=do_eval, scale_logits_by_head_dims=True, **BIAS, **extra),
    )


@each("functions", "logit_cap", also=["auto"])
@pytest.mark.long
def test_relative_bias_is_capped(backend):
    """cuDNN takes a bias or a cap, but refuses both together."""
    check(backend, samples.attention_pair(atten_logit_cap=2.0, **BIAS))


@only("blockwise-bfloat16")
def test_float32_keys_beside_bfloat16_values(backend):
    check(
        backend,
        samples.attention_pair(use_rotary_position_emb=True, cast_rotary_position_emb=False),
    )


@each()
@pytest.mark.long(but=["triton-float32", "blockwise-float32"])
def test_multi_query_groups(backend):
    check(backend, samples.attention_pair(MultiQuery, num_kv_heads=2, use_rotary_position_emb=True))


@pytest.mark.long(
    but=[
        "cudnn-bfloat16-h100-multi-query bias",
        "blockwise-float32-multi-query lazy prefix",
        "blockwise-float32-grouped query",
    ]
)
@only("cudnn", "blockwise")
@pytest.mark.parametrize(
    ("cls", "fields"),
    [
        (attentions.DotProductAttentionWithLPB, {}),
        (multi_query_attention.MultiQueryDotProductAttentionLPB, {"attention_extra_logit": 0.0}),
        (MultiQuery, {"num_kv_heads": 2, "do_eval": True, **BIAS}),
        (
            GroupedQuery,
            {
                "num_kv_heads": 2,
                "atten_temp": 2.0,
                "rope_min_max_timescales": (1, 100),
            },
        ),
    ],
    ids=["lazy prefix", "multi-query lazy prefix", "multi-query bias", "grouped query"],
)
def test_other_classes(backend, cls, fields):
    check(backend, samples.attention_pair(cls, **fields))


@pytest.mark.long(but=["triton-float32-h100"])
@only("cudnn", "triton", "blockwise")
def test_grouped_query_masks_by_head_with_any_value(backend):
    mask = (np.random.default_rng(0).random((2, samples.HEADS, LENGTH, LENGTH)) < 0.9) * 0.01
    pair = samples.attention_pair(GroupedQuery, num_kv_heads=1)
    pair.check(backend, samples.sequences(), mask)


@pytest.mark.long(but=["blockwise-float32-left", "stock-float32-both sides"])
@each()
@pytest.mark.parametrize(
    ("cls", "fields"),
    [
        (
            attentions.LocalSelfAttention,
            {"left_context": 5, "right_context": 0, "scale_logits_by_head_dims": True},
        ),
        (conformers.DotProductAttentionWithContext, {"left_context": 4, "right_context": 2}),
    ],
    ids=["left", "both sides"],
)
def test_windows(backend, cls, fields):
    pair = samples.attention_pair(cls, **fields)
    check(backend, pair)
    pair.check(backend, samples.sequences(), additive(np.ones((2, 1, LENGTH, LENGTH), bool)))


@only("cudnn", "blockwise")
@pytest.mark.parametrize(
    "fields", [{"block_size": 7}, {"simulated": True}], ids=["blocked", "simulated"]
)
@pytest.mark.long(but=["blockwise-float32-simulated"])
def test_local_attention_with_key_padding(backend, fields):
    pair = samples.attention_pair(
        attentions.LocalSelfAttention, left_context=3, right_context=0, **fields
    )
    for name in ("one document", "right padded", "left padded"):
        pair.check(
            backend, samples.sequences(), additive(samples.SEGMENTS[name] != 0)[:, None, None]
        )
