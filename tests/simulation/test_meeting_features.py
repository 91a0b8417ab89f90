"""Memory and machine code where two features meet, compiled for absent chips."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention
from praxis_cudnn_attn.attention import tuning
from praxis_cudnn_attn.attention.tuning import file
from praxis_cudnn_attn.attention.tuning.file import Tiling
from praxis_cudnn_attn.simulation import chips
from praxis_cudnn_attn.tools import hlo
from scripts.profile_triton import counts, tables
from tests.support.programs import (
    MIB,
    lowered_on_one_gpu,
    temporary_on_one_gpu,
)


def test_a_row_of_a_table_is_no_square():
    def attend(x, allowed, group):
        mask = Mask(mask_mod=lambda b, h, q, kv: allowed[group[q]][kv])
        return dot_product_attention(x, x, x, mask=mask)

    assert (
        temporary_on_one_gpu(attend, (1, 2**17, 2, 64), ("bool", 8, 2**17), ("int32", 2**17))
        < 32 * MIB
    )


@pytest.mark.parametrize("length", [2**17, 2**20])
def test_a_window_for_each_head_is_small_beside_the_inputs(length):
    def attend(query, key):
        mask = Mask(causal=True, mask_mod=lambda b, h, q, kv: q - kv < 256 * (h + 1))
        return dot_product_attention(query, key, key, mask=mask)

    inputs = 2 * length * (32 + 8 + 8) * 128
    assert temporary_on_one_gpu(attend, (1, length, 32, 128), (1, length, 8, 128)) < inputs / 4


@pytest.mark.long
@pytest.mark.parametrize("kind", ["bias", "table"])
def test_vmap_copies_nothing_that_is_shared(kind):
    def loss(x, shared):
        options = {"bias": shared, "backend": "triton"}
        if kind == "table":
            options = {"score_mod": lambda s, b, h, q, kv: s + shared[h, q, kv]}
        return jax.vmap(lambda x: dot_product_attention(x, x, x, **options))(x).sum()

    x, one_copy = (32, 2048, 8, 16), 16 * MIB
    assert temporary_on_one_gpu(jax.grad(loss), x, (8, 2048, 2048)) < 8 * one_copy


@pytest.mark.long
def test_paged_rows_with_query_lengths_leave_xla_no_large_constant(capfd):
    def attend(query, pool, table, lengths):
        return dot_product_attention(query, pool, pool, page_table=table, query_seq_lengths=lengths)

    arrays = (64, 32, 32, 128), (4096, 128, 8, 128), ("int32", 64, 256), ("int32", 64)
    text = lowered_on_one_gpu(attend, *arrays).compile().as_text()
    assert "Constant folding" not in capfd.readouterr().err
    assert not re.search(r"\[64,\d{4,}\]\S* constant\(", text)


@pytest.mark.long
def test_a_product_of_two_vectors_takes_a_program_for_each():
    def loss(weights, x):
        score_mod = lambda s, b, h, q, kv: s + (weights[q] * weights[kv]).sum()  # noqa: E731
        return dot_product_attention(x, x, x, score_mod=score_mod).sum()

    programs = hlo.triton_programs(
        lowered_on_one_gpu(jax.grad(loss), ("float32", 512, 16), (1, 512, 1, 64))
    )
    assert [one.name for one in programs].count("term_gradient") == 2


@pytest.mark.parametrize(("of_queries", "most"), [(False, 1.25), (True, 1.6)])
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
        temporary_on_one_gpu(
            functools.partial(run, attend), *[(8, 4096, 16, 128)] * 4, ("int32", 8)
        )
        for attend in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours <= most * jax_s


def test_a_function_s_last_product_is_fused_with_nothing():
    attend = functools.partial(dot_product_attention, score_mod=lambda s, *_: s * 0.7)
    (program,) = hlo.triton_programs(lowered_on_one_gpu(attend, *[(1, 512, 1, 64)] * 3))
    holders = ["0f3F333333", *re.findall(r"mov\.\w+\s+(%\w+), 0[fx]3F333333", program.ptx)]
    uses = re.findall(rf"^\s*(\S+)\s.*, (?:{'|'.join(holders)})[,;]", program.ptx, re.MULTILINE)
    assert {use[:6] for use in uses if not use.startswith("mov")} == {"mul.rn"}


@pytest.mark.long
@pytest.mark.parametrize("table", tables.TABLES)
def test_a_table_s_machine_code(table):
    found = {
        one.program: one for one in tables.of_a_table(counts.Case("h100", "bfloat16", 128), table)
    }
    ours, queries = found["term_gradient"], found["query_gradient"]
    assert ours.full <= 3 * queries.full
    assert ours.edge <= 3 * queries.edge
    assert ours.atomics <= 1 / 8
    assert found["forward"].full <= 25


def test_built_in_tiles_shrink_to_fit_a_chip_with_99_kib(monkeypatch):
    monkeypatch.setitem(
        chips.GPUS, "a100", chips.Gpu("NVIDIA L40S", (8, 9), 142, 128, 100, 96, 2.5, 864, 44)
    )
    attend = functools.partial(
        dot_product_attention, attention_dtype=jnp.bfloat16, backend="triton"
    )
    arrays = (8, 16, 32, 128), *[("float32", 8, 8192, 8, 128)] * 2, ("float32", 8, 32, 16, 8192)
    programs = hlo.triton_programs(lowered_on_one_gpu(attend, *arrays, chip="a100"))
    assert all(".target sm_89" in one.ptx for one in programs)
    assert max(one.shared_bytes for one in programs) <= 99 * 1024


def test_a_tuning_file_s_tiles_that_do_not_fit_are_named(tmp_path, monkeypatch):
    tilings = file.Tilings(*[Tiling(128, 256, 8, 4)] * 3)
    entries = tuple(file.Entry({"cap": cap}, tilings, "Too large.") for cap in (True, False))
    (path := tmp_path / "tuning.json").write_text(
        file.as_text(file.TuningFile("H100", ("9.0",), tiles=entries))
    )
    monkeypatch.setenv(tuning.SETTING, str(path))
    message = rf"tiles\[1\] of the tuning file {path}, .*`forward` needs \d+ KiB .* has 227"
    with pytest.raises(ValueError, match=message):
        lowered_on_one_gpu(
            functools.partial(dot_product_attention, backend="triton"), *[(1, 2048, 4, 128)] * 3
        )
