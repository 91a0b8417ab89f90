"""Teams' own classes, after `fuse_attention`."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from fiddle.experimental import serialization
from paxml.contrib.gpu.scripts_gpu import saxml_layers
from praxis import base_layer, layers, pax_fiddle

from praxis_cudnn_attn import CudnnDotProductAttention, fuse_attention
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.log import NOT_LINEAR
from praxis_cudnn_attn.layers import conversion
from tests.support import samples, subclasses
from tests.support.backends import only
from tests.support.parity import Pair
from tests.support.samples import PACKED
from tests.support.subclasses import model

HANDS_ON = {
    "model, stack and block": {
        "lm": subclasses.Lm, "stack": subclasses.Stack, "block": subclasses.Block,
        "atten": subclasses.QkNorm, "kind": "repeated",
    },
    "parallel": {"block": saxml_layers.ParallelTransformer, "atten": subclasses.LearnedQkNorm},
    "multi-query": {"atten": subclasses.MultiQueryQkNorm, "bias": layers.RelativeBias},
    "own ALiBi": {"atten": subclasses.QkNorm, "bias": subclasses.Alibi},
}  # fmt: skip


def check(backend, config):
    with selection.recording() as choices:
        Pair(config, samples.call_language_model).check(backend, (), PACKED)
    assert {choice.backend for choice in choices.values()} == {backend.name}


@only("blockwise")
@pytest.mark.parametrize("name", HANDS_ON)
def test_classes_that_hand_the_mask_on_match_stock_with_no_square_array(backend, name, log):
    check(backend, config := model(**HANDS_ON[name]))
    pair, ids = Pair(config, samples.call_language_model), jnp.ones((1, 2056), jnp.int32)
    step = pair.runner(backend.name, backend.dtype).lower((pair.shapes(None, (), PACKED), ()), ids)
    assert "2056x2056" not in step.as_text()
    assert [line for line in log() if line.startswith(NOT_LINEAR)] == []


@only("blockwise")
@pytest.mark.parametrize(
    ("classes", "said"),
    [
        ({"block": subclasses.EditsTheMask}, "EditsTheMask.__call__ reads the attention mask"),
        ({"block": subclasses.UsesLax}, "UsesLax needs the attention mask as a T×S array"),
        (
            {"atten": subclasses.DoublesTheBias, "bias": layers.RelativeBias},
            "DoublesTheBias._dot_atten reads the relative bias",
        ),
        (
            {"atten": subclasses.SquashesTheBias, "bias": layers.RelativeBias},
            "SquashesTheBias needs the relative bias as a T×S array",
        ),
    ],
    ids=["jax.numpy", "jax.lax", "bias, by an operator", "bias, by a function"],
)
def test_code_that_reads_gets_praxis_s_array_and_is_named(backend, classes, said, log):
    check(backend, model(**classes))
    assert any(line.startswith(f"{NOT_LINEAR}{said}") for line in log())


@only("auto")
def test_a_class_that_reads_the_probabilities_runs_on_stock(backend, log):
    config = model(atten=subclasses.ReadsTheProbabilities)
    Pair(config, samples.call_language_model).check(backend, (), PACKED)
    assert any("ReadsTheProbabilities reads the second result" in line for line in log())


def test_a_call_that_is_repeated_with_arrays_counts_its_losses_once():
    def losses(config):
        lm = base_layer.instantiate(config)

        @jax.jit
        def run():
            variables = samples.call_language_model(
                lambda *args, **kwargs: lm.init(jax.random.key(0), *args, **kwargs), (), PACKED
            )
            variables = {"params": jax.tree.map(jnp.ones_like, variables["params"])}
            apply = lambda *a, **k: lm.apply(variables, *a, **k, mutable=[base_layer.AUX_LOSS])  # noqa: E731
            return samples.call_language_model(apply, (), PACKED)[1]

        with base_layer.JaxContext.new_context():
            return [float(leaf) for leaf in jax.tree.leaves(run())]

    config = model(block=subclasses.UsesLax)
    assert losses(fuse_attention(config)) == pytest.approx(losses(config))


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (subclasses.OwnLogits, r"overrides _atten_logits.*change the queries and keys in `_dot_at"),
        (subclasses.OwnAttention, r"does not call super\(\)._dot_atten; call super"),
        (subclasses.OwnBackend, "has a backend of its own.*rename it"),
    ],
)
def test_an_override_that_would_be_skipped_is_named_with_its_remedy(cls, message):
    with pytest.raises(ValueError, match=message):
        fuse_attention(model(atten=cls))


def test_a_conversion_can_be_repeated_and_undone():
    config = model(**HANDS_ON["model, stack and block"])
    fused = fuse_attention(config)
    assert issubclass(fused.cls, subclasses.Lm)
    assert fuse_attention(fused) == fused
    assert conversion.unfuse(fused) == config


@pytest.mark.slow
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


def test_a_lone_layer_says_once_that_memory_stays_quadratic(log):
    config = model(atten=CudnnDotProductAttention, num_layers=2)
    config.stacked_transformer_tpl.transformer_layer_params_tpl.tr_atten_tpl.backend = "blockwise"
    Pair(config, samples.call_language_model).shapes(None, (), PACKED)
    (line,) = (line for line in log() if line.startswith(NOT_LINEAR))
    assert "convert the whole config with fuse_attention" in line
