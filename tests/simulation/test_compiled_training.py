"""The kernels, memory and control flow of both passes, in programs compiled for a GPU."""

import dataclasses
import functools
import re

import jax
import pytest
from jax.ad_checkpoint import checkpoint_policies

from praxis_cudnn_attn import Mask, compile_target, dot_product_attention
from praxis_cudnn_attn.attention.backends.triton import launch
from praxis_cudnn_attn.tools import hlo
from praxis_cudnn_attn.tools.bench.measure import Bench
from praxis_cudnn_attn.tools.bench.workloads import WORKLOADS
from tests.support import launches, meshes
from tests.support.backends import needs_triton_on_b200
from tests.support.programs import (
    FOR_PACKED_ROWS,
    ONE_CUDNN_CALL,
    benchmark,
    causal_program,
    compile_on_a_mesh,
    has_square,
    saving,
    temporary_bytes,
    temporary_bytes_on_one_gpu,
)


def test_a_packed_layer_needs_little_more_than_the_unmasked_call():
    ours, floor = (benchmark("layer-web-32k", peer) for peer in ("fused", "cudnn-causal"))
    assert hlo.memory(ours).temporary <= 1.15 * hlo.memory(floor).temporary
    assert hlo.kernels(ours) == FOR_PACKED_ROWS
    assert not has_square(ours.as_text(), 32 * 1024)
    assert hlo.control_flow(ours) == {"conditional": 2}


@pytest.mark.parametrize("length", [2**13, 2**15])
@pytest.mark.long
def test_a_capped_packed_row_takes_under_50_kib_a_token(length):
    compiled = causal_program("h100", (1, length, 16, 128), logit_cap=50)
    assert hlo.kernels(compiled) == {"cudnn_attention_graph": 4, "triton": 3}
    memory = hlo.memory(compiled)
    assert (
        4 * length * 16 * 128 < memory.workspace < temporary_bytes(compiled) <= length * 50 * 2**10
    )


@pytest.mark.long(but=["one GPU"])
@pytest.mark.parametrize("mesh", ["", "-x8", "-tp8"], ids=["one GPU", "FSDP", "tensor parallel"])
def test_a_scanned_layer_costs_little_more_than_the_bare_call_and_never_waits(mesh):
    workload = dataclasses.replace(WORKLOADS[f"step-cappedweb-2k{mesh}"], layers=3, vocab=256)
    with compile_target("h100", workload.devices) as devices:
        bench = Bench(devices, runs=False, say=print)
        bare, fused, lone = bench.measure(workload, ["cudnn-causal", "fused", "drop-in"])
    assert fused.launches == lone.launches == {"cudnn packed": 1}
    assert 0 < fused.layer_launches - bare.layer_launches <= 8
    assert fused.layer_bytes - bare.layer_bytes <= 4 * 2**20
    assert 0 < lone.layer_launches - fused.layer_launches <= 30
    assert lone.layer_bytes - fused.layer_bytes <= 200 * 2**20
    # XLA cannot record the calls of jax-triton 0.3, nor then the conditional that holds them.
    waits = 0 if launch.takes_compiler_options() else 3
    assert (bare.layer_waits, fused.layer_waits, lone.layer_waits) == (0, waits, waits)


@pytest.mark.long
def test_the_host_waits_at_each_conditional_only_without_command_buffers(tmp_path):
    """With no cap, the conditional holds JAX's own call of cuDNN too."""
    lowered = causal_program("h100", (1, 1024, 2, 128), compiled=False)
    with compile_target("h100"):
        lowered.compile({"xla_dump_to": f"{tmp_path}/on"})
        lowered.compile({"xla_dump_to": f"{tmp_path}/off", "xla_gpu_enable_command_buffer": ""})
    assert hlo.host_waits(tmp_path / "off") == 2
    assert hlo.host_waits(tmp_path / "on") == (0 if launch.takes_compiler_options() else 2)


@pytest.mark.long
def test_a_scanned_layer_on_triton_repeats_little_of_the_work_on_its_mask():
    """Both of the launches only count the layers."""
    compiled = benchmark("step-cappedweb-8k", "triton", layers=2, vocab=256, heads=2)
    assert "conditional" not in hlo.control_flow(compiled)
    assert len(launches.integer_launches(compiled.as_text())) == 2


@pytest.mark.parametrize(
    ("peer", "conditionals"), [("fused", 2), ("drop-in", 2), ("triton", 0)], ids=str
)
@pytest.mark.long
def test_a_pass_has_no_loop_and_at_most_one_conditional(peer, conditionals):
    flow = hlo.control_flow(benchmark("kernel-web-2k", peer))
    assert (flow.get("while", 0), flow.get("conditional", 0)) == (0, conditionals)


@pytest.mark.parametrize(
    "chip", ["a100", pytest.param("b200", marks=[needs_triton_on_b200, pytest.mark.long])]
)
@pytest.mark.long
def test_other_gpus_take_packed_rows_with_no_bias(chip):
    compiled = causal_program(chip, (1, 2**14, 4, 128))
    packed = {"cudnn_attention_graph": 2} if chip == "b200" else {}
    assert hlo.kernels(compiled) == ONE_CUDNN_CALL | packed | {"triton": 3}
    assert not has_square(compiled.as_text(), 2**14)


def test_the_saved_values_can_be_offloaded():
    policy = checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["context"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    compiled = causal_program("h100", (1, 1024, 4, 128), packed=False, around=saving(policy))
    assert hlo.kernels(compiled) == ONE_CUDNN_CALL
    assert re.search(r"f32\[1,4,1024\]\{[^}]*S\(5\)", compiled.as_text())  # statistics on the host


@pytest.mark.long
def test_lengths_in_training_take_no_more_than_with_jax_nn():
    def bytes_for(attention):
        def loss(query, key, value, lengths):
            both = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
            return attention(query, key, value, is_causal=True, **both).astype("float32").sum()

        rows = (8, 4096, 16, 128), "bfloat16"
        _, compiled = compile_on_a_mesh(
            jax.grad(loss, (0, 1, 2)), rows, rows, rows, ((8,), "int32")
        )
        return temporary_bytes(compiled)

    theirs = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    assert bytes_for(dot_product_attention) <= bytes_for(theirs)


@pytest.mark.parametrize(("of_queries", "most"), [(False, 1.25), (True, 1.6)])
@pytest.mark.long(but=["True"])
def test_cudnn_with_lengths_beside_jax_s_own_call(of_queries, most):
    """Unused queries cost one copy of the output's gradient, in which they may hold NaN."""

    def run(attend, query, key, value, d_out, lengths):
        options = {
            "key_value_seq_lengths": lengths,
            "query_seq_lengths": lengths if of_queries else None,
        }
        attend = functools.partial(attend, implementation="cudnn", is_causal=True, **options)
        out, pull_back = jax.vjp(attend, query, key, value)
        return out, pull_back(d_out)

    ours, jax_s = (
        temporary_bytes_on_one_gpu(
            functools.partial(run, attend), *[(8, 4096, 16, 128)] * 4, ("int32", 8)
        )
        for attend in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours <= most * jax_s


@pytest.mark.parametrize("heads", [16, 1])
@pytest.mark.long
def test_a_bias_for_each_key_takes_no_square(heads):
    def bytes_for(*bias):
        with compile_target("h100") as devices:
            rows = jax.ShapeDtypeStruct(
                (1, 2**15, 16, 64), "bfloat16", sharding=meshes.rows_on(devices)
            )

            def loss(x):
                return dot_product_attention(*x, mask=Mask(causal=True)).astype("float32").sum()

            compiled = jax.jit(jax.grad(loss)).lower([rows, rows, rows, *bias]).compile()
        return temporary_bytes(compiled)

    assert bytes_for(jax.ShapeDtypeStruct((1, heads, 1, 2**15), "float32")) < 260 * 2**20
