"""The collectives and memory of both passes, in programs compiled for a mesh of GPUs."""

import re

import pytest

from praxis_cudnn_attn.tools import hlo
from tests.support.programs import FOR_PACKED_ROWS, benchmark, causal_program, temporary_bytes


@pytest.mark.long
def test_a_sharded_sequence_divides_the_memory_and_gathers_nothing():
    sharded = benchmark("layer-web-32k-x8")
    assert temporary_bytes(sharded) <= 1.3 / 8 * temporary_bytes(
        benchmark("layer-web-32k", "fused")
    )
    assert "all-to-all" in hlo.collectives(sharded)
    gathered = re.findall(r"= (.*) all-gather(?:-start)?\(", sharded.as_text())
    assert not [shapes for shapes in gathered if "bf16" in shapes]  # only the segment ids


@pytest.mark.long
def test_a_ring_holds_no_whole_sequence():
    compiled = causal_program("h100", (1, 3 * 2**14, 2, 128), mesh={"seq": 8})
    assert "collective-permute" in hlo.collectives(compiled)
    assert not re.search(rf"bf16\[[\d,]*{3 * 2**14}", compiled.as_text())


@pytest.mark.parametrize("stated", [False, True])
@pytest.mark.long
def test_sharded_rows_and_heads_add_no_collective(stated):
    mesh = {"data": 4, "model": 2} if stated else {"data": 8}
    compiled = causal_program("h100", (8, 2048, 40, 128), mesh=mesh, stated=stated)
    assert hlo.collectives(compiled) == {}
    assert set(hlo.kernels(compiled)) == set(FOR_PACKED_ROWS)


def test_no_transfer_of_a_ring_waits_for_the_kernel_beside_it():
    text = causal_program("h100", (1, 2**15, 1, 128), packed=False, mesh={"seq": 8}).as_text()
    bodies = set(re.findall(r" while\(.*body=(%[\w.\-]+)", text))
    assert len(bodies) == 2  # one for each pass
    for body in bodies:
        lines = text.partition(f"\n{body} (")[2].partition("\n}")[0].splitlines()[1:]
        kinds = {}  # for each value, what it was computed from
        for line in lines:
            name, *sources = re.findall(r"%[\w.\-]+", line)
            kind = set()
            if "__cudnn$fmha" in line:
                kind = {"kernel"}
            elif re.search(r" (collective-permute|async)-start\(", line):
                kind = {"transfer"}
            before = set().union(*(kinds.get(source, ()) for source in sources))
            assert not kind or before <= kind, line[:200]
            kinds[name] = before | kind
        assert set().union(*kinds.values()) == {"kernel", "transfer"}
