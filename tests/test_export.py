"""`jax.export`, by which Pax serves."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from praxis import base_layer, layers

from praxis_cudnn_attn import Mask, compile_target, dot_product_attention, fuse_attention
from tests.support import samples, subclasses
from tests.support.parity import Pair, assert_matches, noise
from tests.support.samples import PACKED


@pytest.mark.parametrize("batch", ["2", "b"])
@pytest.mark.long
def test_a_fused_model_exports(batch):
    config = subclasses.model(bias=layers.RelativeBias)
    variables = Pair(config, samples.call_language_model).variables((), PACKED)

    def serving(config):
        lm = base_layer.instantiate(config)

        def serve(ids):
            with base_layer.JaxContext.new_context(
                hparams=base_layer.JaxContext.HParams(do_eval=True)
            ):
                places = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
                return lm.apply(
                    variables, ids + places % 7, ids * 0.0, segment_ids=ids, segment_pos=places
                )

        return jax.jit(serve)

    shape = jax.ShapeDtypeStruct(export.symbolic_shape(f"{batch}, {samples.LENGTH}"), jnp.int32)
    exported = export.export(serving(fuse_attention(config, "blockwise")))(shape)
    ids = PACKED if batch == "2" else np.concatenate([PACKED, PACKED[:1] * 0])
    assert_matches(exported.call(ids), serving(config)(ids))


def test_a_gpu_kernel_exports_with_the_documented_checks_turned_off():
    attend = jax.jit(
        lambda x: dot_product_attention(x, x, x, mask=Mask(causal=True), backend="triton")
    )
    names = "triton_kernel_call", "triton_kernel_call_ffi"
    checks = [export.DisabledSafetyCheck.custom_call(name) for name in names]
    with compile_target("h100"):
        x = jax.ShapeDtypeStruct((1, 128, 1, 16), jnp.bfloat16)
        exported = export.export(attend, platforms=["cuda"], disabled_checks=checks)(x)
    assert "triton_kernel_call" in exported.mlir_module()


EXPORTED = """
import hashlib, pathlib, sys
import jax, numpy as np
from praxis_cudnn_attn import Mask, dot_product_attention, testing
path, x = pathlib.Path(sys.argv[1]), np.random.default_rng(0).normal(size=(1, 96, 2, 16))
x, ids = x.astype("bfloat16"), np.arange(96, dtype=np.int32)[None] // 40

def attend(x, ids, backend="cudnn"):
    mask = Mask(causal=True, segment_ids=ids)
    return dot_product_attention(x, x, x, mask=mask, logit_cap=2, backend=backend)

sys.modules["jax_triton"] = None  # its emulated programs do not outlive a process
with testing.emulated_cudnn():
    if path.exists():
        served = jax.export.deserialize(bytearray(path.read_bytes())).call(x, ids)
        wanted = attend(x.astype("f4"), ids, "stock")
        np.testing.assert_allclose(served.astype("f4"), wanted, atol=0.03)
        jax.jit(attend).lower(x[:, :50], ids[:, :50])  # so that this process differs from the first
    checks = [jax.export.DisabledSafetyCheck.custom_call("praxis_cudnn_attention_graph")]
    path.write_bytes(jax.export.export(jax.jit(attend), disabled_checks=checks)(x, ids).serialize())
    text = jax.jit(attend).lower(x, ids).as_text()
print("attention_graph" in text, hashlib.sha256(text.encode()).hexdigest())
"""


def test_a_program_with_cudnn_s_graph_means_the_same_in_another_process(tmp_path):
    command = [sys.executable, "-c", EXPORTED, tmp_path / "program"]
    first, second = (subprocess.check_output(command, text=True) for _ in range(2))
    assert first.startswith("True")
    assert first == second


SCOPE = export.SymbolicScope()


def symbolic(shape):
    return jax.ShapeDtypeStruct(export.symbolic_shape(shape, scope=SCOPE), jnp.float32)


def test_a_symbolic_batch_that_is_a_multiple():
    rows = noise(0, 4, 16, 4, 8)
    attend = jax.jit(lambda rows: dot_product_attention(rows, rows, rows, backend="blockwise"))
    exported = export.export(attend)(symbolic("2*b, 16, 4, 8"))
    assert_matches(exported.call(rows), jax.nn.dot_product_attention(rows, rows, rows))


def test_beams_that_share_a_cache_with_a_symbolic_batch():
    def beams(attend, queries, cache):
        return jax.vmap(lambda query: attend(query, cache, cache))(queries)

    ours = functools.partial(beams, functools.partial(dot_product_attention, backend="blockwise"))
    exported = export.export(jax.jit(ours))(symbolic("3, b, 1, 4, 8"), symbolic("b, 32, 2, 8"))
    arrays = noise(0, 3, 2, 1, 4, 8), noise(1, 2, 32, 2, 8)
    assert_matches(exported.call(*arrays), beams(jax.nn.dot_product_attention, *arrays))
