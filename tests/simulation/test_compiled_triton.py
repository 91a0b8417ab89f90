"""The Triton kernel's machine code and shared memory, compiled for each GPU."""

import functools
import importlib.metadata
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import DistanceBias, Mask, compile_target, dot_product_attention
from praxis_cudnn_attn.attention import tuning
from praxis_cudnn_attn.attention.tuning import file
from praxis_cudnn_attn.attention.tuning.file import Tiling
from praxis_cudnn_attn.simulation import chips
from praxis_cudnn_attn.tools import hlo
from scripts.profile_triton import counts, machine_code
from tests.support import meshes
from tests.support.backends import needs_triton_on_b200
from tests.support.programs import lowered_on_one_gpu

SHARED_KIB = {"a100": 163, "h100": 227, "b200": 227}


EVERYTHING = {"logit_cap": 50, "dropout_rate": 0.1, "dropout_key": jax.random.key(0)}


def checked_programs(chip, head_dim, dtype, *, bias=False, table=False, kv_heads=4, **options):
    """Returns the Triton programs of both passes, after checking their count and shared memory."""
    with compile_target(chip) as devices:
        rows = meshes.rows_on(devices)

        def loss(x, ids):
            mask = Mask(causal=True, segment_ids=ids)
            if table:
                x = *x[:3], DistanceBias(table=x[3], buckets=np.arange(513) // 17)
            return dot_product_attention(*x, mask=mask, backend="triton", **options).sum()

        shapes = [(1, 8192, heads, head_dim) for heads in (16, kv_heads, kv_heads)]
        x = [jax.ShapeDtypeStruct(shape, dtype, sharding=rows) for shape in shapes]
        if bias:
            x.append(jax.ShapeDtypeStruct((1, 16, 8192, 8192), jnp.float32))
        if table:
            x.append(jax.ShapeDtypeStruct((16, 32), jnp.float32))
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
    programs = checked_programs(
        chip, head_dim, "float16" if case == "float16" else "bfloat16", **options
    )
    for program in programs:
        spills = [turn.spill_instructions for turn in machine_code.tile_loops(program)]
        assert not any(spills), program


@pytest.mark.long
def test_full_tiles_cost_little_more_than_the_bare_loop():
    case = counts.Case("h100", "bfloat16", 128)
    profiles = list(counts.of_the_kernel(case))
    assert [profile.full.products for profile in profiles] == [2, 3, 4]
    # The goal is 1.25, which Triton 3.6 misses for the keys' gradients, as docs/design.md says.
    most = 1.3 if importlib.metadata.version("triton").startswith("3.6") else 1.25
    for profile in profiles:
        bare = counts.of_the_bare_loop(case, profile.program.name, profile.tiling)
        assert profile.full.products == bare.products
        assert bare.instructions <= profile.full.instructions <= most * bare.instructions
        assert 4 <= bare.loaded_bytes <= profile.full.loaded_bytes <= 1.25 * bare.loaded_bytes
        assert profile.edge.instructions > profile.full.instructions


@pytest.mark.long(but=["128-float32-None-h100"])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("head_dim", "dtype", "precision"),
    [(256, "bfloat16", None), *itertools.product((16, 128, 256), ["float32"], (None, "highest"))],
)
def test_triton_fits_the_shared_memory_at_any_size(chip, head_dim, dtype, precision):
    with jax.default_matmul_precision(precision):
        checked_programs(chip, head_dim, dtype, bias=True, **EVERYTHING)


@pytest.mark.long
def test_built_in_tiles_shrink_to_fit_a_chip_with_99_kib(monkeypatch):
    monkeypatch.setitem(
        chips.GPUS, "a100", chips.Gpu("NVIDIA L40S", (8, 9), 142, 128, 100, 96, 2.5, 864, 44)
    )
    attend = functools.partial(
        dot_product_attention, attention_dtype=jnp.bfloat16, backend="triton"
    )
    arrays = (8, 16, 32, 128), *[("float32", 8, 8192, 8, 128)] * 2, ("float32", 8, 32, 16, 8192)
    programs = hlo.triton_programs(lowered_on_one_gpu(attend, *arrays, chip="a100"))
    assert all(".target sm_89" in program.ptx for program in programs)
    assert max(program.shared_bytes for program in programs) <= 99 * 1024


def test_a_tuning_file_s_tiles_that_do_not_fit_are_named(tmp_path, monkeypatch):
    tilings = file.Tilings(*[Tiling(128, 256, 8, 4)] * 3)
    entries = tuple(file.Entry({"cap": cap}, tilings, "Too large.") for cap in (True, False))
    path = tmp_path / "tuning.json"
    path.write_text(file.as_text(file.TuningFile("H100", ("9.0",), tiles=entries)))
    monkeypatch.setenv(tuning.SETTING, str(path))
    message = rf"tiles\[1\] of the tuning file {path}, .*`forward` needs \d+ KiB .* has 227"
    with pytest.raises(ValueError, match=message):
        lowered_on_one_gpu(
            functools.partial(dot_product_attention, backend="triton"), *[(1, 2048, 4, 128)] * 3
        )
