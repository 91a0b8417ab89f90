"""Counts the machine code of a call with a bias by distance, whose table gets a gradient."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from praxis_cudnn_attn import DistanceBias, Mask, compile_target, dot_product_attention
from praxis_cudnn_attn.tools import hlo
from scripts.profile_triton import counts, machine_code

# The size of each table, and of its list of buckets.
TABLES = {"32 buckets": (32, 513), "1,023 distances": (1023, 0), "1,025 distances": (1025, 0)}
_HEADS = 16
_LENGTH = 8192


class Count(NamedTuple):
    """A program's counts for each logit.

    An inner loop counts once, which is how often it runs for such a bias.
    """

    program: str
    full: float  # instructions on a full tile
    edge: float
    atomics: float


def of_a_table(case: counts.Case, table: str) -> Iterator[Count]:
    """Yields the counts of each program that loops over tiles. `table` is a key of `TABLES`."""
    size, distances = TABLES[table]
    buckets: Any = np.arange(distances) % size if distances else None

    def both_passes(rows: Array, weights: Array, ids: Array) -> Any:
        def attend(rows: Array, weights: Array) -> Any:
            bias = DistanceBias(table=weights, buckets=buckets)
            mask = Mask(causal=True, segment_ids=ids)
            return dot_product_attention(rows, rows, rows, bias, mask, backend="triton")

        out, pull_back = jax.vjp(attend, rows, weights)
        return pull_back(out)

    with compile_target(case.chip) as (device,):
        rows = counts.placed((1, _LENGTH, _HEADS, case.head_dim), case.dtype, device)
        weights = counts.placed((_HEADS, size), jnp.float32, device)
        ids = counts.placed((1, _LENGTH), jnp.int32, device)
        programs = hlo.triton_programs(jax.jit(both_passes).lower(rows, weights, ids))
    for program in programs:
        loops = machine_code.tile_loops(program)
        if not loops:  # it is the program of a lookup that has no gradient
            continue
        full, edge = loops
        yield Count(
            program=program.name,
            full=full.instructions / full.logits,
            edge=edge.instructions / edge.logits,
            atomics=edge.atomics / edge.logits,
        )
