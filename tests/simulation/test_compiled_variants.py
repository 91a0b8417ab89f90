"""What the variants in docs/variants.md cost on an H100, by compiling and by counting."""

import functools

import pytest

from praxis_cudnn_attn.tools import hlo
from scripts.profile_triton import machine_code
from scripts.variants import cases, passes, tiles
from scripts.variants.cases import VARIANTS, Shape

LONG_ROW = Shape(2**17, heads=16)


@functools.cache
def lowered(variant, backend="triton"):
    return passes.lowered_for_h100(variant(LONG_ROW), LONG_ROW, backend)


@pytest.mark.long
@pytest.mark.parametrize("variant", [cases.sinks_with_a_window, cases.forgetting_gate])
def test_at_128k_it_takes_at_most_twice_the_memory_of_causal_attention(variant):
    def memory(*arguments):
        return hlo.memory(lowered(*arguments).compile())

    ours, plain = memory(variant), memory(passes.plain_causal, "auto")
    assert ours.total <= 2 * plain.total
    assert ours.temporary <= 2 * plain.temporary


@pytest.mark.long
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_fits_in_shared_memory_and_spills_on_no_full_tile(variant):
    programs = hlo.triton_programs(lowered(variant))
    assert max(program.shared_bytes for program in programs) <= 227 * 1024
    sweeps = [program for program in programs if program.name != "classify"]
    assert len(sweeps) >= 3
    for program in sweeps:
        on_full_tiles, _ = machine_code.tile_loops(program)
        assert on_full_tiles.spill_instructions == 0, program


def assert_exact(counts):
    for count in counts.values():
        assert count.visited > 0
        assert (count.empty_but_visited, count.needed_but_skipped) == (0, 0)


@pytest.mark.long
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_classifying_program_leaves_just_the_tiles_that_are_needed(variant):
    shape = Shape(1024, heads=4)
    counts = tiles.count(variant(shape), shape, interpreted=True)
    assert_exact(counts)
    assert counts == tiles.count(variant(shape), shape, interpreted=False)


@pytest.mark.long
@pytest.mark.parametrize("variant", VARIANTS)
def test_no_empty_tile_is_visited_at_32k(variant):
    shape = Shape(2**15)
    assert_exact(tiles.count(variant(shape), shape, interpreted=False))
