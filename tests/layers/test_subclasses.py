"""Teams' own classes, after `fuse_attention`."""

import pickle
import subprocess
import sys

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fiddle.experimental import serialization
from flax import linen as nn
from paxml.contrib.gpu.scripts_gpu import saxml_layers
from praxis import layers, pax_fiddle
from praxis.layers.multi_query_attention import MultiQueryDotProductAttention

from praxis_cudnn_attn import CudnnDotProductAttention, Mask, fuse_attention, testing
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.layers import conversion, linearity
from tests.support import samples, subclasses
from tests.support.backends import only
from tests.support.parity import Pair, noise
from tests.support.samples import PACKED
from tests.support.subclasses import model

HANDS_ON = {
    "model, stack and block": {
        "lm": subclasses.Lm,
        "stack": subclasses.Stack,
        "block": subclasses.Block,
        "atten": subclasses.QkNorm,
        "kind": "repeated",
    },
    "parallel": {"block": saxml_layers.ParallelTransformer, "atten": subclasses.LearnedQkNorm},
    "multi-query": {"atten": subclasses.MultiQueryQkNorm, "bias": layers.RelativeBias},
    "own ALiBi": {"atten": subclasses.QkNorm, "bias": subclasses.Alibi},
}


def check(backend, config):
    with selection.recording() as choices:
        Pair(config, samples.call_language_model).check(backend, (), PACKED)
    assert {choice.backend for choice in choices.values()} == {backend.name}


def assert_linear(backend, config):
    with linearity.recording() as findings:
        assert subclasses.SQUARE not in subclasses.long_step(backend, config).as_text()
    assert findings == []


@only("blockwise")
@pytest.mark.parametrize("name", HANDS_ON)
@pytest.mark.long(but=["blockwise-float32-model, sta"])
def test_classes_that_hand_the_mask_on_match_stock_with_no_square_array(backend, name):
    config = model(**HANDS_ON[name])
    check(backend, config)
    assert_linear(backend, config)


@only("blockwise")
def test_a_class_may_hand_the_mask_through_its_own_remat(backend):
    class Rematerialises(layers.Transformer):
        def __call__(self, inputs, paddings, attention_mask, *args, **kwargs):
            def attend(layer, x, mask):
                return layer(x, x, x, mask)[0]

            inputs += nn.remat(attend)(self.self_attention, inputs, mask=attention_mask)
            return super().__call__(inputs, paddings, attention_mask, *args, **kwargs)

    original = flax.core.lift.checkpoint
    config = model(block=Rematerialises)
    check(backend, config)
    assert_linear(backend, config)
    assert flax.core.lift.checkpoint is original


@pytest.mark.long
@only("cudnn")
def test_a_stack_that_slices_its_mask_with_tree_map(backend):
    class Shortens(layers.StackedTransformer):
        def __call__(self, inputs, paddings, segment_mask, segment_pos):
            mask = jax.tree.map(lambda x: x[..., :16, :16], segment_mask)
            start = super().__call__(inputs[:, :16], paddings[:, :16], mask)
            return inputs.at[:, :16].set(start)

    check(backend, model(stack=Shortens))


@only("blockwise")
def test_any_module_name_and_any_way_to_reach_super_is_fused(backend):
    def attend(parent, *args):
        return parent._dot_atten(*args)

    class ThroughAHelper(layers.DotProductAttention):
        __module__ = "abc_team.layers"

        def _dot_atten(self, query, *rest):
            return attend(super(), 2 * query, *rest)

    config = model(atten=ThroughAHelper)
    check(backend, config)
    assert_linear(backend, config)


@pytest.mark.long(but=["blockwise-float32-mask"])
@only("blockwise")
@pytest.mark.parametrize("own", ["bias", "mask"])
def test_a_multi_query_class_passes_its_own_bias_or_mask(backend, own):
    class Own(MultiQueryDotProductAttention):
        def _dot_atten(self, query, key, value, atten_mask, relative_bias=None):
            _, length, heads, _ = query.shape
            if own == "bias":
                relative_bias = jnp.asarray(noise(1, 1, heads, length, length))
            else:
                hidden = key[:, None, None, :, 0] > 0.5
                atten_mask = jnp.where(hidden, atten_mask.min(), atten_mask)
            return super()._dot_atten(query, key, value, atten_mask, relative_bias)

    check(backend, model(atten=pax_fiddle.Config(Own, num_kv_heads=2)))


@only("blockwise")
def test_a_subclass_may_pass_a_mask_for_each_head(backend):
    """Praxis's attention takes none, so here the stock class gets it as a bias."""
    allowed = noise(2, 1, samples.HEADS, samples.LENGTH, samples.LENGTH) > 0
    allowed |= np.eye(samples.LENGTH, dtype=bool)

    class ByHead(layers.DotProductAttention):
        def _dot_atten(self, query, key, value, atten_mask, relative_bias=None):
            if isinstance(self, CudnnDotProductAttention):
                return super()._dot_atten(query, key, value, Mask(dense=allowed))
            return super()._dot_atten(query, key, value, 0 * atten_mask, -1e4 * ~allowed)

    check(backend, model(atten=ByHead))


@pytest.mark.parametrize("place", ["block", "atten"])
def test_a_class_s_own_error_reaches_the_user(place):
    errors = [KeyError("only once")]

    class Raises({"block": layers.Transformer, "atten": layers.DotProductAttention}[place]):
        def __call__(self, *args, **kwargs):
            if errors:
                raise errors.pop()
            return super().__call__(*args, **kwargs)

    with pytest.raises(KeyError, match="only once"):
        Pair(model(**{place: Raises}), samples.call_language_model).shapes("auto", (), PACKED)


@only("blockwise")
def test_callbacks_run_once_and_later_dropout_has_stock_s_keys(backend):
    runs = []

    class Draws(layers.Transformer):
        def __call__(self, inputs, paddings, attention_mask, *args, **kwargs):
            jax.debug.callback(lambda: runs.append(1))
            inputs += jax.random.normal(self.next_prng_key(), inputs.shape)
            mask = jax.lax.min(attention_mask, jax.lax.rev(attention_mask, (0,)))
            return super().__call__(inputs, paddings, mask, *args, **kwargs)

    config = model(block=Draws, residual_dropout_prob=0.3)
    check(backend, config)
    jax.effects_barrier()
    assert len(runs) == 2  # once in each model


def test_a_class_that_never_calls_super_is_named():
    with linearity.recording() as findings:
        pair = Pair(model(atten=subclasses.OwnAttention), samples.call_language_model)
        pair.shapes("auto", (), PACKED)
    (finding,) = findings
    assert finding.reason.startswith("OwnAttention does not call super()._dot_atten")


@pytest.mark.parametrize(
    ("name", "is_edited", "remedy"),
    [("cudnn", False, "Use backend='auto'."), ("auto", True, "hand the bias on untouched")],
)
def test_the_advice_about_a_bias_fits_the_layer(name, is_edited, remedy):
    class Edits(layers.DotProductAttention):
        def _dot_atten(self, *args):
            return super()._dot_atten(*args[:-1], 2 * args[-1] if is_edited else args[-1])

    pair = Pair(model(atten=Edits, bias=layers.RelativeBias), samples.call_language_model)
    with testing.emulated_cudnn(), linearity.recording() as findings:
        pair.runner(name, jnp.bfloat16).trace((pair.variables((), PACKED), ()), PACKED)
    (finding,) = findings
    assert remedy in finding.reason
    assert ("backend='auto'" in finding.reason) == (name != "auto")


@only("blockwise")
def test_a_bias_that_is_read_has_traced_distances(backend):
    class Reads(layers.DotProductAttention):
        def _dot_atten(self, *args):
            return super()._dot_atten(*args[:-1], jnp.tanh(args[-1]))

    step = subclasses.long_step(backend, model(atten=Reads, bias=layers.RelativeBias))
    lines = [line for line in step.as_text().splitlines() if subclasses.SQUARE in line[-80:]]
    assert lines
    assert max(map(len, lines)) < 10_000  # a constant would be spelt out
    assert linearity.arrays_read(step) == ["relative_bias"]


@only("blockwise")
@pytest.mark.parametrize("kind", ["plain", "repeated"])
def test_with_no_class_of_the_user_s_no_square_array_is_even_traced(backend, kind):
    """Outside `jit`, an array that nothing reads would be built all the same."""
    pair = Pair(model(kind=kind, bias=layers.RelativeBias), samples.call_language_model)
    ids = jnp.ones((1, 2056), jnp.int32)
    traced = pair.runner(backend.name, backend.dtype).trace((pair.variables((), PACKED), ()), ids)
    assert "2056,2056" not in str(traced.jaxpr)


@pytest.mark.long
def test_no_structure_keeps_a_tracer_alive():
    config = model(**HANDS_ON["model, stack and block"], bias=layers.RelativeBias)
    with jax.checking_leaks():
        Pair(config, samples.call_language_model).shapes("blockwise", (), PACKED)


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (subclasses.OwnLogits, r"overrides _atten_logits.*change the queries and keys in `_dot_at"),
        (subclasses.OwnBackend, "has a backend of its own.*rename it"),
    ],
)
def test_an_override_that_would_be_skipped_is_named_with_its_remedy(cls, message):
    with pytest.raises(ValueError, match=message):
        fuse_attention(model(atten=cls))


@only("blockwise")
def test_a_packed_model_s_key_heads_share_one_call(backend):
    """Praxis maps over them, and only a call that has them all can be divided among devices."""
    atten = pax_fiddle.Config(MultiQueryDotProductAttention, num_kv_heads=2)
    with selection.recording() as choices:
        subclasses.long_step(backend, samples.language_model(samples.stack("plain", atten=atten)))
    assert {choice.problem.kv_heads for choice in choices.values()} == {2}


def test_a_conversion_can_be_repeated_and_undone():
    config = model(**HANDS_ON["model, stack and block"])
    fused = fuse_attention(config)
    assert issubclass(fused.cls, subclasses.Lm)
    assert fuse_attention(fused) == fused
    assert conversion.unfuse(fused) == config


def test_a_saved_config_opens_in_another_process():
    fused = fuse_attention(pax_fiddle.Config(subclasses.LearnedQkNorm, num_heads=3), "triton")
    script = """
import pickle, sys
from fiddle.experimental import serialization
cls, text = pickle.load(sys.stdin.buffer)
config = serialization.load_json(text)
assert config.cls is cls and (config.num_heads, config.backend) == (3, "triton")
assert [base.__name__ for base in cls.__bases__] == ["LearnedQkNorm", "CudnnDotProductAttention"]
"""
    saved = pickle.dumps((fused.cls, serialization.dump_json(fused)))
    subprocess.run([sys.executable, "-c", script], input=saved, check=True)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("QkNorm", "dot_product:CudnnDotProductAttention"),
        ("MultiQueryQkNorm", "multi_query:CudnnMultiQueryDotProductAttention"),
        ("Lm", "models:FusedTransformerLm"),
        ("Stack", "models:FusedStackedTransformer"),
    ],
)
def test_the_names_in_configs_that_a_release_saved_still_open(theirs, ours):
    name = f"tests/support/subclasses:{theirs}+praxis_cudnn_attn/layers/{ours}"
    cls = pickle.loads(f"cpraxis_cudnn_attn.layers.derived\n{name}\n.".encode())
    assert [base.__name__ for base in cls.__bases__] == [theirs, ours.partition(":")[2]]
    assert cls.__qualname__ == name


def test_a_lone_layer_says_once_that_memory_stays_quadratic(log):
    config = model(atten=CudnnDotProductAttention, num_layers=2)
    config.stacked_transformer_tpl.transformer_layer_params_tpl.tr_atten_tpl.backend = "blockwise"
    Pair(config, samples.call_language_model).shapes(None, (), PACKED)
    (line,) = (line for line in log() if line.startswith("Memory is not linear"))
    assert "convert the whole config with fuse_attention" in line
