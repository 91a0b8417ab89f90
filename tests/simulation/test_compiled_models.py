"""Whole fused models, lowered or compiled for an H100, hold no T×S array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from praxis import layers, pax_fiddle

from praxis_cudnn_attn import compile_target, fuse_attention
from praxis_cudnn_attn.tools import hlo
from tests.support import samples, subclasses
from tests.support.parity import Pair
from tests.support.programs import benchmark, has_square, temporary_bytes

Policy = layers.AutodiffCheckpointType


def lowered_model(config, call, *data, fuse=fuse_attention, backend="cudnn"):
    """Returns both passes of a model, lowered for an H100."""
    with compile_target("h100") as (device,):
        pair = Pair(config, call, fuse=fuse)
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                x.shape, x.dtype, sharding=jax.sharding.SingleDeviceSharding(device)
            ),
            ((pair.shapes(None, (), *data), ()), *data),
        )
        return pair.runner(backend, jnp.bfloat16).lower(*arguments)


LONG = np.ones((2, 328), np.int32)  # a length that no other axis has


@pytest.mark.parametrize("kind", ["plain", "repeated", "pipelined", "encoder-decoder"])
@pytest.mark.long(but=["repeated"])
def test_a_fused_model_has_no_square_array_and_no_bias(kind):
    if kind == "encoder-decoder":
        program = lowered_model(samples.encoder_decoder(), samples.call_encoder_decoder, LONG, LONG)
    else:
        program = lowered_model(
            samples.language_model(samples.stack(kind)), samples.call_language_model, LONG
        )
    assert not has_square(program.as_text(), LONG.shape[1])
    assert "fmhaSoftmaxBackward" in program.as_text()
    assert "fmhaScaleBias" not in program.as_text()


def analyses(jaxpr, in_loop=False):
    """Yields, for each analysis of a mask in a program, whether it is in a loop."""
    for equation in jaxpr.eqns:
        if equation.params.get("name") == "analyse":
            yield in_loop
        for inner in jaxprs_in_params(equation.params):
            yield from analyses(inner, in_loop or equation.primitive.name in ("scan", "while"))


@pytest.mark.long(but=["repeated"])
@pytest.mark.parametrize("kind", ["plain", "repeated", "pipelined", "encoder-decoder"])
def test_a_fused_model_analyses_each_mask_once_a_step(kind):
    stack = samples.stack(kind, num_layers=2, policy=Policy.SAVE_NOTHING)
    pair = Pair(samples.language_model(stack), samples.call_language_model)
    data = [LONG]
    if kind == "encoder-decoder":
        pair = Pair(samples.encoder_decoder("repeated"), samples.call_encoder_decoder)
        data = [LONG, LONG]
    with compile_target("h100"):
        step = pair.runner("auto", jnp.bfloat16).trace((pair.shapes(None, (), *data), ()), *data)
    assert list(analyses(step.jaxpr.jaxpr)) == [False] * (3 if kind == "encoder-decoder" else 1)


def test_a_stock_model_has_a_square_array():
    program = lowered_model(
        samples.language_model(), samples.call_language_model, LONG, fuse=lambda c, _: c
    )
    assert has_square(program.as_text(), LONG.shape[1])


@pytest.mark.long
def test_a_whole_model_s_memory_is_linear():
    short, long = (benchmark(f"step-web-{size}", layers=2, vocab=256) for size in ("8k", "32k"))
    assert temporary_bytes(long) <= 4.5 * temporary_bytes(short)


def model_memory(config, call, sides, length):
    ids = [np.ones((1, length), np.int32)] * sides
    return hlo.memory(lowered_model(config, call, *ids, backend="auto").compile()).temporary


def t5():
    bias = pax_fiddle.Config(layers.RelativeBias)
    config = samples.encoder_decoder(
        atten=pax_fiddle.Config(layers.DotProductAttention, relative_bias_tpl=bias)
    )
    block = config.decoder_stacked_transformer_tpl.transformer_layer_params_tpl
    block.cross_atten_tpl = block.tr_atten_tpl.clone().set(relative_bias_tpl=None)
    return config


@pytest.mark.long
@pytest.mark.parametrize(
    "classes",
    [
        {"lm": subclasses.Lm, "block": subclasses.Block, "bias": layers.RelativeBias},
        {"atten": subclasses.QkNorm, "bias": subclasses.Alibi},
        {"stack": subclasses.Stack, "atten": subclasses.LearnedQkNorm},
        None,
    ],
    ids=["subclasses with a relative bias", "ALiBi", "QK-norm", "T5"],
)
def test_a_team_s_own_model_has_linear_memory(classes):
    job = t5(), samples.call_encoder_decoder, 2
    if classes:
        job = subclasses.model(**classes), samples.call_language_model, 1
    short, long = (model_memory(*job, length) for length in (2**13, 2**15))
    print(f"Temporary MiB at 8k and 32k: {short / 2**20:.0f}, {long / 2**20:.0f}")
    assert long <= 4.5 * short
