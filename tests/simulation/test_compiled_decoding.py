"""What a step of decoding takes in programs compiled for a GPU."""

import re

import pytest

from praxis_cudnn_attn import Mask, dot_product_attention
from praxis_cudnn_attn.simulation import chips
from praxis_cudnn_attn.tools import hlo
from tests.support.programs import MIB, compile_on_a_mesh, lowered_on_one_gpu

ROWS, ROOM = 8, 32768


def step(tokens, *, pages=None, head_dim=128, dtype="bfloat16", backend="auto", **where):
    """Returns a step's lowering and its program. By default, the cache takes 1 GiB."""

    def attend(query, key, value, lengths, table):
        mask = Mask(causal=True, q_offset=lengths - tokens) if tokens > 1 else None
        return dot_product_attention(
            query,
            key,
            value,
            mask=mask,
            key_value_seq_lengths=lengths,
            backend=backend,
            page_table=table if pages else None,
        )

    slots = (pages, ROWS * ROOM // pages) if pages else (ROWS, ROOM)
    cache = (*slots, 8, head_dim), dtype
    table = (ROWS, (pages or ROWS) // ROWS), "int32"
    query = (ROWS, tokens, 32, head_dim), dtype
    return compile_on_a_mesh(attend, query, cache, cache, ((ROWS,), "int32"), table, **where)


@pytest.mark.parametrize(
    "call",
    [{"tokens": 1}, {"tokens": 8, "pages": 16384}, {"tokens": 1, "dtype": "float32"}],
    ids=["one token", "eight on pages", "float32"],
)
@pytest.mark.long(but=["one token", "pages"])
def test_a_step_makes_nothing_of_the_cache_s_length(call):
    _, compiled = step(**call)
    assert compiled.memory_analysis().temp_size_in_bytes < 32 * MIB
    shapes = re.findall(r"= \(?\w+\[([\d,]*)\]\S* (?:fusion|copy|iota)\(", compiled.as_text())
    assert shapes
    assert not [shape for shape in shapes if str(ROOM) in shape.split(",")]


def test_cudnn_by_name_copies_no_cache():
    assert step(1, backend="cudnn")[1].memory_analysis().temp_size_in_bytes < 32 * MIB


def test_a_mesh_that_divides_rows_and_heads_exchanges_nothing():
    _, compiled = step(1, data=2, model=2)
    assert compiled.memory_analysis().temp_size_in_bytes < 32 * MIB
    assert not re.findall("all-gather|all-reduce|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.long
@pytest.mark.parametrize("chip", ["a100", "h100", "b200"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_a_step_fits_in_shared_memory(chip, dtype, head_dim):
    lowering, _ = step(16, pages=16384, head_dim=head_dim, dtype=dtype, chip=chip)
    programs = hlo.triton_programs(lowering)
    assert programs
    assert (
        max(program.shared_bytes for program in programs)
        <= (chips.GPUS[chip].shared_kib - 1) * 1024
    )


@pytest.mark.long
def test_paged_rows_with_query_lengths_leave_xla_no_large_constant(capfd):
    def attend(query, pool, table, lengths):
        return dot_product_attention(query, pool, pool, page_table=table, query_seq_lengths=lengths)

    arrays = (64, 32, 32, 128), (4096, 128, 8, 128), ("int32", 64, 256), ("int32", 64)
    text = lowered_on_one_gpu(attend, *arrays).compile().as_text()
    assert "Constant folding" not in capfd.readouterr().err
    assert not re.search(r"\[64,\d{4,}\]\S* constant\(", text)
