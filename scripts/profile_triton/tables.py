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
_HEADS, _LENGTH = 16, 8192


class Count(NamedTuple):
    """For each logit. An inner loop counts once, which is how often it runs for such a bias."""

    program: str
    full: float  # instructions on a full tile
    edge: float
    atomics: float


def of_a_table(case: counts.Case, table: str) -> Iterator[Count]:
    size, distances = TABLES[table]
    buckets: Any = np.arange(distances) % size if distances else None

    def both_passes(rows: Array, weights: Array, ids: Array) -> Any:
        def attend(rows: Array, weights: Array) -> Any:
            bias, mask = (
                DistanceBias(table=weights, buckets=buckets),
                Mask(causal=True, segment_ids=ids),
            )
            return dot_product_attention(rows, rows, rows, bias, mask, backend="triton")

        out, pull_back = jax.vjp(attend, rows, weights)
        return pull_back(out)

    with compile_target(case.chip) as (device,):
        rows = counts.placed((1, _LENGTH, _HEADS, case.head_dim), case.dtype, device)
        weights = counts.placed((_HEADS, size), jnp.float32, device)
        ids = counts.placed((1, _LENGTH), jnp.int32, device)
        programs = hlo.triton_programs(jax.jit(both_passes).lower(rows, weights, ids))
    for program in programs:
        if not (loops := machine_code.tile_loops(program)):  # of a lookup that has no gradient
            continue
        full, edge = loops
        each = (turn.instructions / turn.logits for turn in (full, edge))
        yield Count(program.name, next(each), next(each), edge.atomics / edge.logits)
