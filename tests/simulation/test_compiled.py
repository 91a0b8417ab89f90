"""Reads the programs that XLA compiles for real chips. Nothing here runs."""

import dataclasses
import importlib.metadata
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_policies
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from praxis import base_layer, layers, pax_fiddle
from praxis.layers import attentions, checkpoint_policy, multi_query_attention

from praxis_cudnn_attn import (
    DistanceBias,
    Mask,
    compile_target,
    dot_product_attention,
    fuse_attention,
)
from praxis_cudnn_attn.attention.backends.triton import launch
from praxis_cudnn_attn.tools import hlo
from praxis_cudnn_attn.tools.bench.measure import Bench
from praxis_cudnn_attn.tools.bench.workloads import WORKLOADS
from scripts.profile_triton import counts, machine_code
from tests.support import launches, meshes, samples, subclasses
from tests.support.backends import needs_triton_on_b200
from tests.support.parity import Pair
from tests.support.programs import (
    FOR_PACKED_ROWS,
    ONE_CUDNN_CALL,
    benchmark,
    has_square,
    program_for,
    saving,
    temporary,
)

Policy = layers.AutodiffCheckpointType


def test_a_packed_layer_needs_little_more_than_the_unmasked_call():
    ours, floor = (benchmark("layer-web-32k", peer) for peer in ("fused", "cudnn-causal"))
    assert hlo.memory(ours).temporary <= 1.15 * hlo.memory(floor).temporary
    assert hlo.kernels(ours) == FOR_PACKED_ROWS
    assert not has_square(ours.as_text(), 32 * 1024)
    assert hlo.control_flow(ours) == {"conditional": 2}


@pytest.mark.parametrize("length", [2**13, 2**15])
def test_a_capped_packed_row_takes_under_50_kib_a_token(length):
    compiled = program_for("h100", (1, length, 16, 128), logit_cap=50)
    assert hlo.kernels(compiled) == {"cudnn_attention_graph": 4, "triton": 3}
    memory = hlo.memory(compiled)
    assert 4 * length * 16 * 128 < memory.workspace < temporary(compiled) <= length * 50 * 2**10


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


def test_the_host_waits_at_each_conditional_only_without_command_buffers(tmp_path):
    """With no cap, the conditional holds JAX's own call of cuDNN too."""
    lowered = program_for("h100", (1, 1024, 2, 128), compiled=False)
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
    assert len(launches.of_integers(compiled.as_text())) == 2


@pytest.mark.parametrize(
    ("peer", "conditionals"), [("fused", 2), ("drop-in", 2), ("triton", 0)], ids=str
)
@pytest.mark.long(but=["triton"])
def test_a_pass_has_no_loop_and_at_most_one_conditional(peer, conditionals):
    flow = hlo.control_flow(benchmark("kernel-web-2k", peer))
    assert (flow.get("while", 0), flow.get("conditional", 0)) == (0, conditionals)


SHARED_KIB = {"a100": 163, "h100": 227, "b200": 227}
EVERYTHING = {"logit_cap": 50, "dropout_rate": 0.1, "dropout_key": jax.random.key(0)}


def triton_needs(chip, head_dim, dtype, *, bias=False, table=False, kv_heads=4, **options):
    with compile_target(chip) as devices:
        rows = meshes.rows_on(devices)

        def loss(x, ids):
            mask = Mask(causal=True, segment_ids=ids)
            if table:
                x = *x[:3], DistanceBias(table=x[3], buckets=np.arange(513) // 17)
            return dot_product_attention(*x, mask=mask, backend="triton", **options).sum()

        shapes = [(1, 8192, heads, head_dim) for heads in (16, kv_heads, kv_heads)]
        x = [jax.ShapeDtypeStruct(shape, dtype, sharding=rows) for shape in shapes]
        x += [jax.ShapeDtypeStruct((1, 16, 8192, 8192), jnp.float32)] * bias
        x += [jax.ShapeDtypeStruct((16, 32), jnp.float32)] * table
        lowered = jax.jit(jax.grad(loss)).lower(x, jax.ShapeDtypeStruct((1, 8192), jnp.int32))
    programs = hlo.triton_programs(lowered)
    # A table is read twice. XLA later drops the program for the lookup that has no gradient.
    assert len(programs) == 3 + bias + 2 * table
    assert max(program.shared_bytes for program in programs) <= SHARED_KIB[chip] * 1024
    return programs


CHIPS = ["a100", "h100", pytest.param("b200", marks=needs_triton_on_b200)]


@pytest.mark.long(but=["capped-128-h100"])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    "case", ["plain", "capped", "float16", "dropout", "bias", "all", "by distance"]
)
def test_triton_spills_in_no_tile_loop_in_16_bits(chip, head_dim, case):
    options = {
        "plain": {"kv_heads": 16},
        "dropout": EVERYTHING,
        "bias": {"bias": True},
        "by distance": {"table": True},
        "all": EVERYTHING | {"bias": True},
    }.get(case, {"logit_cap": 50})
    programs = triton_needs(
        chip, head_dim, "float16" if case == "float16" else "bfloat16", **options
    )
    for program in programs:
        spills = [turn.spill_instructions for turn in machine_code.tile_loops(program)]
        assert not any(spills), program


def test_full_tiles_cost_little_more_than_the_bare_loop():
    case = counts.Case("h100", "bfloat16", 128)
    profiles = list(counts.of_the_kernel(case))
    assert [one.full.products for one in profiles] == [2, 3, 4]
    # The goal is 1.25, which Triton 3.6 misses for the keys' gradients, as docs/versions.md says.
    most = 1.3 if importlib.metadata.version("triton").startswith("3.6") else 1.25
    for one in profiles:
        bare = counts.of_the_bare_loop(case, one.program.name, one.tiling)
        assert one.full.products == bare.products
        assert bare.instructions <= one.full.instructions <= most * bare.instructions
        assert 4 <= bare.loaded_bytes <= one.full.loaded_bytes <= 1.25 * bare.loaded_bytes
        assert one.edge.instructions > one.full.instructions


@pytest.mark.long(but=["128-float32-None-h100"])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("head_dim", "dtype", "precision"),
    [(256, "bfloat16", None), *itertools.product((16, 128, 256), ["float32"], (None, "highest"))],
)
def test_triton_fits_the_shared_memory_at_any_size(chip, head_dim, dtype, precision):
    with jax.default_matmul_precision(precision):
        triton_needs(chip, head_dim, dtype, bias=True, **EVERYTHING)


@pytest.mark.long
def test_a_sharded_sequence_divides_the_memory_and_gathers_nothing():
    sharded = benchmark("layer-web-32k-x8")
    assert temporary(sharded) <= 1.3 / 8 * temporary(benchmark("layer-web-32k", "fused"))
    assert "all-to-all" in hlo.collectives(sharded)
    gathered = re.findall(r"= (.*) all-gather(?:-start)?\(", sharded.as_text())
    assert not [shapes for shapes in gathered if "bf16" in shapes]  # only the segment ids


@pytest.mark.long
def test_a_ring_holds_no_whole_sequence():
    compiled = program_for("h100", (1, 3 * 2**14, 2, 128), mesh={"seq": 8})
    assert "collective-permute" in hlo.collectives(compiled)
    assert not re.search(rf"bf16\[[\d,]*{3 * 2**14}", compiled.as_text())


@pytest.mark.parametrize("stated", [False, True])
@pytest.mark.long
def test_sharded_rows_and_heads_add_no_collective(stated):
    mesh = {"data": 4, "model": 2} if stated else {"data": 8}
    compiled = program_for("h100", (8, 2048, 40, 128), mesh=mesh, stated=stated)
    assert hlo.collectives(compiled) == {}
    assert set(hlo.kernels(compiled)) == set(FOR_PACKED_ROWS)


@pytest.mark.parametrize(
    "chip", ["a100", pytest.param("b200", marks=[needs_triton_on_b200, pytest.mark.long])]
)
@pytest.mark.long
def test_other_gpus_take_packed_rows_with_no_bias(chip):
    compiled = program_for(chip, (1, 2**14, 4, 128))
    packed = {"cudnn_attention_graph": 2} if chip == "b200" else {}
    assert hlo.kernels(compiled) == ONE_CUDNN_CALL | packed | {"triton": 3}
    assert not has_square(compiled.as_text(), 2**14)


@pytest.mark.libtpu
def test_splash_lowers_inside_a_callers_shard_map():
    rows = PartitionSpec("data")

    def around(attend):
        mesh = jax.sharding.AbstractMesh((2, 1, 1), ("data", "seq", "model"), (AxisType.Auto,) * 3)
        return jax.shard_map(attend, mesh=mesh, in_specs=rows, out_specs=rows)

    shape, mesh = (2, 256, 2, 128), {"data": 2}
    options = {"logit_cap": 50, "backend": "splash"}
    program = program_for(
        "v6e", shape, compiled=False, around=around, stated=False, mesh=mesh, **options
    )
    assert "@tpu_custom_call" in program.as_text()


@pytest.mark.libtpu
def test_splash_compiles_sharded_with_no_second_forward_kernel():
    around = saving(checkpoint_policy.custom_policy(Policy.SAVE_CONTEXT))
    mesh = {"data": 2, "model": 2}
    compiled = program_for("v6e", (2, 512, 4, 128), logit_cap=50, around=around, mesh=mesh)
    assert hlo.kernels(compiled) == {"tpu_custom_call": 3}
    assert hlo.collectives(compiled) == {}


def test_the_saved_values_can_be_offloaded():
    policy = checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["context"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    compiled = program_for("h100", (1, 1024, 4, 128), packed=False, around=saving(policy))
    assert hlo.kernels(compiled) == ONE_CUDNN_CALL
    assert re.search(r"f32\[1,4,1024\]\{[^}]*S\(5\)", compiled.as_text())  # statistics on the host


def lowered_model(config, call, *data, fuse=fuse_attention, backend="cudnn"):
    """The text that XLA is given for both passes."""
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
    """For each analysis of a mask in a program, whether it is in a loop."""
    for equation in jaxpr.eqns:
        if equation.params.get("name") == "analyse":
            yield in_loop
        for inner in jaxprs_in_params(equation.params):
            yield from analyses(inner, in_loop or equation.primitive.name in ("scan", "while"))


@pytest.mark.long(but=["repeated"])
@pytest.mark.parametrize("kind", ["plain", "repeated", "pipelined", "encoder-decoder"])
def test_a_fused_model_analyses_each_mask_once_a_step(kind):
    stack = samples.stack(kind, num_layers=2, policy=Policy.SAVE_NOTHING)
    pair, data = Pair(samples.language_model(stack), samples.call_language_model), [LONG]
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
    assert temporary(long) <= 4.5 * temporary(short)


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


@pytest.mark.parametrize(
    "cls",
    [attentions.DotProductAttentionWithLPB, multi_query_attention.MultiQueryDotProductAttention],
)
@pytest.mark.long
def test_a_chunk_of_2k_on_a_cache_of_32k_takes_little_memory(cls):
    config = samples.attention(cls, dim_per_head=128, fprop_dtype=jnp.bfloat16)
    layer = base_layer.instantiate(fuse_attention(config))

    def start(x):
        return layer.init(jax.random.key(0), x, x, x, Mask(causal=True), mutable=True)

    def step(cache, params, x, mask, time):
        variables = {"params": params, "decoder_cache": cache}
        where = {"atten_mask": mask, "time_step": time, "segment_pos": None}
        return layer.apply(variables, x, **where, method="extend_step", mutable=["decoder_cache"])

    with compile_target("h100") as devices, base_layer.JaxContext.new_context():
        cache, chunk = (
            jax.ShapeDtypeStruct((1, n, samples.WIDTH), "bfloat16") for n in (2**15, 2048)
        )
        mask = jax.ShapeDtypeStruct((1, 1, 2048, 2**15), jnp.float32)
        anywhere = NamedSharding(meshes.mesh(devices, only=1), PartitionSpec())
        jitted = jax.jit(step, in_shardings=anywhere, donate_argnums=0)
        variables = base_layer.maybe_unbox_value(jax.eval_shape(start, cache))
        compiled = jitted.lower(
            variables["decoder_cache"], variables["params"], chunk, mask, 0
        ).compile()
    assert hlo.kernels(compiled)["triton"] == 1
    print(f"Temporary MiB: {temporary(compiled) / 2**20:.1f}")
    assert temporary(compiled) < 64 * 2**20


def test_no_transfer_of_a_ring_waits_for_the_kernel_beside_it():
    text = program_for("h100", (1, 2**15, 1, 128), packed=False, mesh={"seq": 8}).as_text()
    bodies = set(re.findall(r" while\(.*body=(%[\w.\-]+)", text))
    assert len(bodies) == 2  # one for each pass
    for body in bodies:
        lines = text.partition(f"\n{body} (")[2].partition("\n}")[0].splitlines()[1:]
        kinds = {}  # for each value, what it was computed from
        for line in lines:
            name, *sources = re.findall(r"%[\w.\-]+", line)
            is_transfer = re.search(r" (collective-permute|async)-start\(", line)
            own = "kernel" if "__cudnn$fmha" in line else is_transfer and "transfer"
            before = set().union(*(kinds.get(one, ()) for one in sources))
            assert not own or before <= {own}, line[:200]
            kinds[name] = before | {own} - {None}
        assert set().union(*kinds.values()) == {"kernel", "transfer"}
