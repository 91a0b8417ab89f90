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
from tests.support.programs import MIB

KEYS = 2**15
PAGE = 16
SIZE = 128
HEADS = P(None, None, "model")
ROWS_AND_HEADS = P("data", None, "model")


@dataclasses.dataclass(frozen=True)
class Server:
    """A layout of a cache on 2 × 4 devices, each of which holds 512 MiB of keys and values."""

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
        """Compiles a step. `kind` is "automatic", "explicit", or "stated" to pass `sharding=`."""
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


@pytest.mark.long(but=["pool with its key heads replicated-stated"])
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
