"""What a server's calls take beside their cache, compiled for absent chips."""

import dataclasses

import pytest

from praxis_cudnn_attn import compile_target
from praxis_cudnn_attn.tools import hlo
from praxis_cudnn_attn.tools.bench import jobs
from praxis_cudnn_attn.tools.bench.workloads import WORKLOADS
from scripts.profile_triton import machine_code


@pytest.mark.long(but=["h100", "fp8-a100"])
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
        assert not any(one.spill_instructions for one in loops)
        keys_a_tile, bytes_a_key = {"latent": (16, 2 * 576), "mixed": (64, 512)}.get(
            cache, (64, 256 + 8)
        )
        assert (
            loops[0].loaded_bytes <= 1.12 * keys_a_tile * bytes_a_key
        )  # threads repeat some loads
