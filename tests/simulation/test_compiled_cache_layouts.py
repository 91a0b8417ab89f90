"""Compiled for H100, a step of decoding reads its cache where it lies, or says that it cannot."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from praxis_cudnn_attn import Mask, compile_target, dot_product_attention
from praxis_cudnn_attn.tools import hlo
from tests.support.programs import (
    MIB,
)

KEYS, PAGE, SIZE = 2**15, 16, 128
HEADS = P(None, None, "model")
ROWS_AND_HEADS = P("data", None, "model")


@dataclasses.dataclass(frozen=True)
class Server:
    """On 2 × 4 devices, each of which holds 512 MiB of keys and values."""

    cache: P
    kv_heads: int = 8
    queries: P = ROWS_AND_HEADS
    is_paged: bool = False
    is_mixed: bool = False
    in_a_shard_map: bool = False

    def step(self, stated, query, key, value, lengths, table, starts):
        options = {"mask": Mask(causal=True, q_offset=lengths), "sharding": stated}
        options["page_table"] = table if self.is_paged else None
        options["query_starts"] = starts if self.is_mixed else None
        return dot_product_attention(query, key, value, **options)

    def compiled(self, kind):
        divided = (*self.cache, None, None, None)
        replicas = 2 if divided[0] else 1
        rows = 32 * replicas // (self.kv_heads // 4 if divided[2] else self.kv_heads)
        cache = (rows * KEYS // PAGE, PAGE) if self.is_paged else (rows, KEYS)
        by_row = P("data") if self.in_a_shard_map or self.queries[0] else P()
        query = (256,) if self.is_mixed else (rows, 1)
        specs = self.queries, self.cache, self.cache, by_row, by_row, by_row
        shapes = [
            ((*query, 32, SIZE), "bfloat16"),
            *[((*cache, self.kv_heads, SIZE), "bfloat16")] * 2,
            ((rows,), "int32"),
            ((rows, KEYS // PAGE), "int32"),
            ((rows + (2 if by_row == P("data") else 1),), "int32"),
        ]
        types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,) * 2
        with compile_target("h100", 8) as devices:
            mesh = Mesh(np.reshape(devices, (2, 4)), ("data", "model"), axis_types=types)
            stated = NamedSharding(mesh, self.queries) if kind == "stated" else None
            step = functools.partial(self.step, stated)
            if self.in_a_shard_map:
                step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=self.queries)
            arguments = [
                jax.ShapeDtypeStruct(*shape, sharding=NamedSharding(mesh, spec))
                for shape, spec in zip(shapes, specs, strict=True)
            ]
            return jax.jit(step).lower(*arguments).compile()


LAYOUTS = {
    "heads divided": Server(ROWS_AND_HEADS),
    "key heads replicated": Server(P("data"), kv_heads=2),
    "a pool by heads": Server(HEADS, is_paged=True),
    "a pool with its key heads replicated": Server(P(), kv_heads=2, is_paged=True),
    "a mixed batch": Server(HEADS, queries=P(None, "model"), is_paged=True, is_mixed=True),
}


def assert_is_read_in_place(compiled):
    memory = hlo.memory(compiled)
    assert 512 * MIB < memory.total < 550 * MIB
    assert memory.temporary <= 32 * MIB
    assert (hlo.kernels(compiled), hlo.collectives(compiled)) == ({"triton": 2}, {})


@pytest.mark.long(but=["heads replicated-stated", "mixed batch-automatic"])
@pytest.mark.parametrize("kind", ["automatic", "stated", "explicit"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_cache_is_read_where_it_lies(layout, kind, log):
    assert_is_read_in_place(LAYOUTS[layout].compiled(kind))
    assert not [line for line in log() if "gather" in line]


@pytest.mark.long(but=["explicit"])
@pytest.mark.parametrize("kind", ["automatic", "explicit"])
def test_a_cache_that_the_queries_do_not_follow_is_read_where_it_lies(kind):
    assert_is_read_in_place(Server(P("data"), kv_heads=8).compiled(kind))


OWN_PAGES = Server(ROWS_AND_HEADS, is_paged=True)
OWN_MIXED_ROWS = Server(ROWS_AND_HEADS, queries=P("data", "model"), is_mixed=True)


@pytest.mark.long(but=["pages-stated"])
@pytest.mark.parametrize("kind", ["automatic", "stated", "explicit"])
@pytest.mark.parametrize("server", [OWN_PAGES, OWN_MIXED_ROWS], ids=["pages", "mixed"])
def test_replicas_with_caches_of_their_own_are_sent_to_shard_map(server, kind):
    if server.is_mixed:
        server = dataclasses.replace(server, queries=P(None, "model"))
    with pytest.raises(Exception, match=r"over mesh axis 'data'.*inside `jax.shard_map`"):
        server.compiled(kind)


@pytest.mark.long(but=["pages"])
@pytest.mark.parametrize("server", [OWN_PAGES, OWN_MIXED_ROWS], ids=["pages", "mixed"])
def test_in_a_shard_map_each_replica_reads_its_own(server):
    assert_is_read_in_place(dataclasses.replace(server, in_a_shard_map=True).compiled("automatic"))


@pytest.mark.long
def test_a_cache_that_is_divided_along_its_length_is_gathered_aloud(log):
    Server(P("data", "model"), queries=P("data")).compiled("automatic")
    assert any("gathers the cache along mesh axis 'model'" in line for line in log())


def on_one_gpu(step, *shapes):
    with compile_target("h100") as (device,):
        on_it = jax.sharding.SingleDeviceSharding(device)
        arguments = [jax.ShapeDtypeStruct(*shape, sharding=on_it) for shape in shapes]
        return jax.jit(step).lower(*arguments).compile()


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


def test_the_queries_lengths_add_no_array_of_the_keys_size():
    """XLA took many times as long to compile such an array, since it worked it out beforehand."""

    def step(query, key, value, lengths, table):
        given = {"key_value_seq_lengths": lengths, "query_seq_lengths": lengths}
        return dot_product_attention(query, key, value, page_table=table, **given)

    pool = (4096, PAGE, 8, SIZE), "bfloat16"
    by_row = ((64,), "int32"), ((64, KEYS // PAGE), "int32")
    compiled = on_one_gpu(step, ((64, 4, 32, SIZE), "bfloat16"), pool, pool, *by_row)
    assert f"[64,{KEYS}]" not in compiled.as_text()
