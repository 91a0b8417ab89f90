"""`testing.assert_matches_stock`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from praxis import layers, pax_fiddle
from praxis.layers.grouped_query_attention import GroupedQueryAttention
from praxis.layers.multi_query_attention import MultiQueryDotProductAttention

from praxis_cudnn_attn import CudnnDotProductAttention, Mask, dot_product_attention, testing
from praxis_cudnn_attn.comparison import measure
from praxis_cudnn_attn.layers import praxis_masks, steps
from praxis_cudnn_attn.layers.base import FusedAttention
from praxis_cudnn_attn.simulation import cudnn
from praxis_cudnn_attn.simulation import triton as interpreter
from tests.support import experiments, samples, subclasses
from tests.support.manual import PAGES, ROOT, blocks


class FusedQkNorm(subclasses.LearnedQkNorm, CudnnDotProductAttention):
    pass


class OwnKernel(CudnnDotProductAttention):
    def _dot_atten(self, query, key, value, atten_mask, relative_bias=None):
        return value + self._scale_query(query), None


@pytest.mark.parametrize(
    "config",
    [
        samples.attention(FusedQkNorm),
        samples.stack(mask_self_attention=True, packed_input=True),
        pytest.param(samples.encoder_decoder(), marks=pytest.mark.long),
        pytest.param(
            samples.stack().transformer_layer_params_tpl.set(
                input_dims=32, hidden_dims=32, num_heads=2
            ),
            marks=pytest.mark.long,
        ),
        pax_fiddle.Config(layers.LanguageModel, lm_tpl=subclasses.model(atten=subclasses.QkNorm)),
    ],
    ids=["subclass with variables", "stack", "encoder-decoder", "block", "Pax model"],
)
@pytest.mark.long(but=["Pax model"])
def test_a_right_config_passes(config):
    """Its steps run on stock, which is not counted."""
    assert testing.assert_matches_stock(config).backends == {"blockwise"}


@pytest.mark.parametrize(
    ("cls", "batch"), [(experiments.OnlyCausal, "padded"), (OwnKernel, "causal")]
)
def test_a_class_that_drops_the_mask_fails(cls, batch):
    with pytest.raises(AssertionError, match=rf"Praxis.\nOn the {batch} batch, the .* is off by"):
        testing.assert_matches_stock(samples.attention(cls), seq_len=264)


@pytest.mark.long
def test_a_faulty_kernel_is_named_with_the_batch_and_the_variable(monkeypatch, fresh_traces):
    config = samples.attention(fprop_dtype=jnp.bfloat16)
    right = cudnn._backward

    def wrong(*arrays, **settings):
        grads = right(*arrays, **settings)
        return [*grads[:2], grads[2] * 0.8]

    with testing.emulated_cudnn():
        testing.assert_matches_stock(config, backend="cudnn", seq_len=64)
    with monkeypatch.context() as patch:
        patch.setattr(cudnn, "_backward", wrong)
        jax.clear_caches()
        message = r"(?s)cudnn on h100.* jax \d.*\nOn the causal batch, the gradient of value/w is"
        with testing.emulated_cudnn(), pytest.raises(AssertionError, match=message):
            testing.assert_matches_stock(config, backend="cudnn", seq_len=64)
    cudnn.register()


@pytest.mark.parametrize(
    "config",
    [
        samples.attention(subclasses.QkNorm),
        samples.stack(mask_self_attention=True, packed_input=True),
    ],
    ids=["layer", "stack"],
)
@pytest.mark.long(but=["layer"])
def test_a_part_of_a_model_is_checked_on_the_mask_s_structure(config, monkeypatch):
    """As inside a model. A fault that spares dense masks must show."""
    right = praxis_masks.from_praxis

    def drops_the_documents(*args):
        layer_mask = right(*args)
        if layer_mask.mask.segment_ids is None:
            return layer_mask
        return praxis_masks.LayerMask(Mask(causal=True))

    monkeypatch.setattr(praxis_masks, "from_praxis", drops_the_documents)
    with pytest.raises(AssertionError, match="On the packed batch"):
        testing.assert_matches_stock(config, backend="blockwise", seq_len=48)


@pytest.mark.long
def test_the_job_s_length_picks_the_kernel(log):
    config = samples.attention(
        fprop_dtype=jnp.bfloat16, num_heads=8, dim_per_head=128, hidden_dim=1024
    ).set(decode_cache=False)
    with testing.emulated_cudnn():
        short, long = (
            testing.assert_matches_stock(config, seq_len=132, job_seq_len=n) for n in (None, 8192)
        )
    assert "cudnn" not in short.backends
    assert long.backends == {"cudnn"}
    assert log()[-1].startswith("Matches stock Praxis: cudnn on h100 (emulated)")


class AlsoCallsTheFunction(CudnnDotProductAttention):
    def _dot_atten(self, query, key, value, atten_mask, relative_bias=None):
        value = dot_product_attention(query, key, value, is_causal=True)
        return super()._dot_atten(query, key, value, atten_mask, relative_bias)


@pytest.mark.long
def test_the_job_s_length_also_picks_the_kernel_of_a_layer_s_own_call():
    config = samples.attention(AlsoCallsTheFunction, decode_cache=False)
    checked = testing.assert_matches_stock(config, seq_len=32, job_seq_len=2048)
    assert checked.backends == {"blockwise"}


def test_a_fault_in_decoding_alone_is_caught(monkeypatch):
    model = subclasses.model().set(skip_compute_loss=False)
    right = steps.attend

    def negated(*args):
        out = right(*args)
        return None if out is None else -out

    monkeypatch.setattr(steps, "attend", negated)
    with pytest.raises(
        AssertionError, match=r"(?s)Praxis.\nIn decoding, the output of extend_step is off"
    ):
        testing.assert_matches_stock(model, backend="blockwise", seq_len=48)


@pytest.mark.long
def test_a_fused_layer_after_a_stock_one_is_a_kind_of_its_own(monkeypatch):
    model = subclasses.model(num_layers=2)
    model.stacked_transformer_tpl.transformer_layer_params_tpl = [
        pax_fiddle.Config(layers.Transformer, tr_atten_tpl=pax_fiddle.Config(cls))
        for cls in (layers.DotProductAttention, CudnnDotProductAttention)
    ]
    monkeypatch.setattr(steps, "attend", lambda _, step, __: jnp.zeros_like(step.query))
    with pytest.raises(AssertionError, match="In decoding"):
        testing.assert_matches_stock(model, backend="blockwise", seq_len=16)


class WithKeywordsAndFlaxDropout(CudnnDotProductAttention):
    out_dropout_prob: float = 0.1

    @nn.compact
    def __call__(self, query, key, value, atten_mask, **positions):
        out, probs = super().__call__(query, key, value, atten_mask, **positions)
        return nn.Dropout(self.out_dropout_prob)(out, deterministic=self.do_eval), probs

    def extend_step(self, *args, **kwargs):
        return super().extend_step(*args, **kwargs)


@pytest.mark.long
def test_a_layer_is_called_with_the_keywords_and_random_keys_that_a_job_gives():
    model = subclasses.model(
        atten=pax_fiddle.Config(WithKeywordsAndFlaxDropout, out_dropout_prob=0.2)
    )
    checked = testing.assert_matches_stock(model, backend="blockwise", seq_len=16)
    assert checked.backends == {"blockwise"}


def int8_cache(old="", new=""):
    """Returns the class of docs/serving.md, with `old` replaced by `new` in its source."""
    examples = blocks(PAGES[ROOT / "docs/serving.md"], "python")
    (step,) = [example for example in examples if "def quantised" in example]
    (layer,) = [example for example in examples if "class Int8Cache" in example]
    names = {"__name__": "serving"}
    exec(step.partition("\nassert ")[0], names)
    assert old in layer
    exec(layer.replace(old, new), names)
    return names["Int8Cache"]


@pytest.mark.parametrize("dtype", [jnp.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.long)])
@pytest.mark.long
def test_a_step_that_never_calls_super_is_compared_with_the_whole_pass(dtype):
    def check(cls):
        config = samples.attention(cls, atten_logit_cap=50.0, fprop_dtype=dtype)
        testing.assert_matches_stock(config, backend="blockwise", seq_len=32)

    check(int8_cache())
    with pytest.raises(AssertionError, match="In decoding, the output of extend_step is off"):
        check(int8_cache('value_scale=state(f"{values}_scale")', "value_scale=1"))


@pytest.mark.long
def test_a_missing_for_all_keys_is_noticed_unless_the_layer_never_decodes():
    class Gated(CudnnDotProductAttention):
        def make_score_mod(self, inputs, segment_pos):
            return lambda score, b, h, q, kv: score + inputs[b, kv, 0]

    check = functools.partial(testing.assert_matches_stock, backend="blockwise", seq_len=16)
    with pytest.raises(ValueError, match="for_all_keys"):
        check(samples.attention(Gated))
    assert check(samples.attention(Gated, decode_cache=False)).backends == {"blockwise"}


@pytest.mark.long
def test_a_step_that_differs_from_the_whole_pass_on_stock_too_is_logged(log):
    testing.assert_matches_stock(
        samples.attention(subclasses.QkNorm), backend="blockwise", seq_len=16
    )
    assert sum("QkNorm's steps differ from its whole forward pass" in line for line in log()) == 1


def capped(cls, **fields):
    return pax_fiddle.Config(cls, atten_logit_cap=50.0, **fields)


def with_cross_attention():
    model = samples.encoder_decoder()
    decoder = model.decoder_stacked_transformer_tpl.set(use_cross_attention=True)
    decoder.transformer_layer_params_tpl.cross_atten_tpl = capped(layers.DotProductAttention)
    return model


CAPPED = {
    "normalised": samples.attention(subclasses.LearnedQkNorm, atten_logit_cap=50.0),
    "grouped": samples.attention(GroupedQueryAttention, num_kv_heads=2, atten_logit_cap=50.0),
    "multi-query": samples.attention(
        MultiQueryDotProductAttention, num_kv_heads=2, atten_logit_cap=50.0
    ),
    "scanned": subclasses.model(
        kind="repeated", atten=capped(layers.DotProductAttention, combine_qkv=True)
    ),
    "deep": subclasses.model(atten=capped(layers.DotProductAttention), num_layers=8),
    "pipelined": subclasses.model(kind="pipelined", atten=capped(layers.DotProductAttention)),
    "cross attention": with_cross_attention(),
}


@pytest.mark.long
@pytest.mark.parametrize("kind", CAPPED)
def test_each_kind_of_model_gets_logits_that_its_cap_bends(kind, monkeypatch):
    config = CAPPED[kind].clone().set(fprop_dtype=jnp.bfloat16)
    check = functools.partial(testing.assert_matches_stock, config, backend="blockwise", seq_len=64)
    check()
    monkeypatch.setattr(FusedAttention, "_kernel_cap", lambda _: 0.0)
    with pytest.raises(AssertionError, match="On the causal batch"):
        check()


@pytest.mark.long
def test_a_pipeline_reports_the_kernel_that_its_data_reached():
    config = subclasses.model(kind="pipelined").set(fprop_dtype=jnp.bfloat16)
    with testing.emulated_cudnn():
        checked = testing.assert_matches_stock(config, backend="cudnn", seq_len=64)
    assert "cudnn" in checked.backends


@pytest.mark.long
def test_a_model_with_dropout_is_checked_on_the_kernel_that_it_trains_on():
    config = samples.attention(
        atten_dropout_prob=0.5, fprop_dtype=jnp.bfloat16, num_heads=1, decode_cache=False
    )
    with testing.emulated_cudnn():
        checked = testing.assert_matches_stock(config, seq_len=32, job_seq_len=8192)
    assert checked.backends == {"triton"}


@pytest.mark.long
def test_a_fault_in_the_tf32_kernel_alone_is_caught(monkeypatch, fresh_traces):
    config = samples.attention(num_heads=1, decode_cache=False)
    check = functools.partial(testing.assert_matches_stock, config, backend="triton", seq_len=32)
    with testing.emulated_cudnn():
        check()
        monkeypatch.setattr(interpreter, "_TF32_BITS", np.uint32(0xFFE00000))  # 2 bits, of its 10
        with pytest.raises(AssertionError, match="On the causal batch"):
            check()


@pytest.mark.long
def test_an_error_in_a_user_s_step_is_raised():
    class BrokenStep(CudnnDotProductAttention):
        def _dot_atten_one_step(self, *args, **kwargs):
            raise KeyError("my own")

    model = subclasses.model(atten=BrokenStep).set(skip_compute_loss=False)
    with pytest.raises(KeyError, match="my own"):
        testing.assert_matches_stock(model, backend="blockwise", seq_len=48)


@pytest.mark.parametrize(
    ("factors", "passes"),
    [([2, 2, 1], True), ([2, 1, 1], False), ([2, 2, np.nan, 1], False)],
    ids=["bad luck", "a race", "a NaN"],
)
def test_only_a_steady_finite_error_is_forgiven(factors, passes):
    def model(factors):
        def results(*_):
            return {measure.LOSS: jnp.float32(1), "w": jnp.ones(64) * next(factors)}

        return results

    right = model(itertools.repeat(1))
    models = measure.Models(right, right, model(iter(factors)), jnp.float32)
    _, comparison, _ = measure.compare(models, {"params": {}}, [None], lambda _: None)
    assert measure.all_within_limits(comparison) == passes


def test_a_config_that_it_cannot_call():
    with pytest.raises(TypeError, match=r"Expected a config of an attention layer.*got Linear"):
        testing.assert_matches_stock(pax_fiddle.Config(layers.Linear))
