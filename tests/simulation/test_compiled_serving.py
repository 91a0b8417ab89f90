"""What a server's calls take beside their cache, compiled for absent chips."""

import dataclasses

import jax
import pytest

from praxis_cudnn_attn import Mask, compile_target, dot_product_attention
from praxis_cudnn_attn.tools import hlo
from praxis_cudnn_attn.tools.bench import jobs
from praxis_cudnn_attn.tools.bench.workloads import WORKLOADS
from scripts.profile_triton import machine_code
from tests.support.programs import MIB


@pytest.mark.long(but=["mixed-h100"])
@pytest.mark.parametrize("chip", ["a100", "h100", "b200"])
@pytest.mark.parametrize("cache", ["int8", "fp8", "mixed", "latent"])
def test_a_step_copies_no_cache_and_reads_only_its_bytes(cache, chip):
    workload = dataclasses.replace(WORKLOADS[f"decode-{cache}-32k"], batch=16)
    with compile_target(chip) as devices:
        lowered = jobs.build(workload, "fused", devices).lower()
        memory = hlo.memory(lowered.compile())
    assert memory.total - memory.temporary >= 512 * 2**20
    assert memory.temporary <= 64 * 2**20
    loops = machine_code.tile_loops(hlo.triton_programs(lowered)[0])
    assert len(loops) == 2
    if chip == "h100":
        assert not any(loop.spill_instructions for loop in loops)
        sizes = {"latent": (16, 2 * 576), "mixed": (64, 512)}
        keys_a_tile, bytes_a_key = sizes.get(cache, (64, 256 + 8))
        # Threads repeat some loads.
        assert loops[0].loaded_bytes <= 1.12 * keys_a_tile * bytes_a_key


KEYS = 2**15
PAGE = 16
SIZE = 128


def on_one_gpu(step, *shapes):
    with compile_target("h100") as (device,):
        on_it = jax.sharding.SingleDeviceSharding(device)
        arguments = [jax.ShapeDtypeStruct(*shape, sharding=on_it) for shape in shapes]
        return jax.jit(step).lower(*arguments).compile()


@pytest.mark.long
def test_beams_that_share_a_cache_read_it_where_it_lies():
    def beams(queries, key, value, lengths):
        mask = Mask(causal=True, q_offset=lengths)
        return jax.vmap(lambda query: dot_product_attention(query, key, value, mask=mask))(queries)

    cache = (2, 2**13, 8, SIZE), "bfloat16"  # 64 MiB for both
    compiled = on_one_gpu(beams, ((8, 2, 1, 32, SIZE), "bfloat16"), cache, cache, ((2,), "int32"))
    assert hlo.kernels(compiled)["triton"]
    assert hlo.memory(compiled).temporary <= 8 * MIB


def mixed_batch_mib(rows, tokens, mask_mod):
    def step(query, key, value, lengths, table, starts):
        mask = Mask(causal=True, q_offset=lengths, mask_mod=mask_mod)
        serving = {"page_table": table, "query_starts": starts, "return_max_logit": True}
        return dot_product_attention(query, key, value, mask=mask, **serving)

    pool = (4096, PAGE, 8, SIZE), "bfloat16"
    by_row = ((rows,), "int32"), ((rows, 2**17 // PAGE), "int32"), ((rows + 1,), "int32")
    compiled = on_one_gpu(step, ((tokens, 32, SIZE), "bfloat16"), pool, pool, *by_row)
    return hlo.memory(compiled).temporary / MIB


def in_chunks(b, h, q, kv):
    return q // 8192 == kv // 8192


def test_a_mixed_batch_with_a_mask_function_takes_little_memory():
    assert mixed_batch_mib(256, 2**13, in_chunks) <= 64


@pytest.mark.long
@pytest.mark.parametrize("mask_mod", [None, in_chunks], ids=["plain", "function"])
def test_a_mixed_batch_s_memory_grows_with_the_sum_of_its_rows_and_tokens(mask_mod):
    usual = mixed_batch_mib(256, 2**13, mask_mod)
    assert mixed_batch_mib(2560, 10 * 2**13, mask_mod) <= 10.5 * usual


@pytest.mark.long
def test_the_queries_lengths_add_no_array_of_the_keys_size():
    """XLA took many times as long to compile such an array, since it worked it out beforehand."""

    def step(query, key, value, lengths, table):
        options = {"key_value_seq_lengths": lengths, "query_seq_lengths": lengths}
        return dot_product_attention(query, key, value, page_table=table, **options)

    pool = (4096, PAGE, 8, SIZE), "bfloat16"
    by_row = ((64,), "int32"), ((64, KEYS // PAGE), "int32")
    compiled = on_one_gpu(step, ((64, 4, 32, SIZE), "bfloat16"), pool, pool, *by_row)
    assert f"[64,{KEYS}]" not in compiled.as_text()
