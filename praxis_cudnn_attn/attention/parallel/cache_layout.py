"""Divides a step of decoding so that each device reads the cache where it lies.

A cache is far larger than the queries, so the queries move to meet it. A cache that cannot be read
in place is refused, or the log says that it moves.
"""

import dataclasses
import logging
from typing import Any

from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.common.meshes import Axes, MeshAxes, explicit_sharding
from praxis_cudnn_attn.attention.parallel.layout import Layout, dividing_axes
from praxis_cudnn_attn.attention.types import Operands

# For each of a cache's four axes, the mesh axes that divide it.
type Placement = list[Axes]


def as_the_compiler_found_it(queries: Layout, operands: Any) -> Layout:
    """The layout for operands that carry the shardings which the compiler gave them."""
    keys = dividing_axes(operands.key.sharding)
    if operands.value is not None:
        _report_values_apart(keys, dividing_axes(operands.value.sharding))
    return _around(keys, queries, operands)


def as_traced(queries: Layout, operands: Operands) -> Layout:
    """The layout before compiling, when an array's type shows only its explicit axes.

    Along automatic axes, the cache is taken to be divided like the queries where its sizes allow.
    """
    keys = _explicit_axes(operands.key)
    if operands.value is not None:
        _report_values_apart(keys, _explicit_axes(operands.value))

    automatic = MeshAxes.of(queries.mesh).automatic
    by_row, by_key, by_head, within_a_head = keys
    if _has_a_row_for_each_query_row(operands):
        by_row = _extended(queries, by_row, queries.batch, automatic, operands.extent[0])
    by_head = _extended(queries, by_head, queries.heads, automatic, operands.kv_heads)
    return _around([by_row, by_key, by_head, within_a_head], queries, operands)


def _explicit_axes(array: Any) -> Placement:
    sharding = explicit_sharding(array)
    return [(), (), (), ()] if sharding is None else dividing_axes(sharding)


def _extended(queries: Layout, known: Axes, wanted: Axes, automatic: Axes, size: int) -> Axes:
    """Adds to `known` the automatic axes of `wanted`, for as long as they divide this size."""
    added = tuple(name for name in wanted if name in automatic)
    fitting = _that_divide(queries, known + added, size)
    return max(fitting, known, key=len)


def _has_a_row_for_each_query_row(operands: Operands) -> bool:
    """False for a pool of pages, and for a mixed batch, whose queries are all in one row."""
    return operands.cache.page_table is None and not operands.cache.serving.is_mixed


def _around(keys: Placement, queries: Layout, operands: Operands) -> Layout:
    """The layout in which keys that lie like this stay where they are."""
    batch, q_heads, kv_heads = operands.extent[0], operands.query.shape[2], operands.kv_heads
    by_row, by_key, by_head, within_a_head = keys
    key_heads = _that_divide(queries, by_head, kv_heads)

    if _has_a_row_for_each_query_row(operands):
        rows = _that_divide(queries, by_row, batch)
    elif by_row:
        raise _divided_rows_error(queries.describe(by_row), operands)
    elif operands.cache.serving.is_mixed:
        rows = ()
    else:  # every device has the pages of any row
        free = tuple(name for name in queries.batch if name not in key_heads)
        rows = _that_divide(queries, free, batch)

    divided = by_row + by_key + by_head + within_a_head
    gathered = tuple(name for name in divided if name not in rows + key_heads)
    if gathered:
        log_once(
            logging.WARNING,
            f"Each step gathers the cache along mesh axis {queries.describe(gathered)}. To "
            "read it where it lies, divide it evenly, and by its rows and heads alone.",
        )

    # Where devices hold the same key heads, each can still take its own queries' heads.
    sharing: Axes = ()
    for name in queries.heads:
        if name in rows + key_heads:
            continue
        shards = queries.size((*key_heads, *sharing, name))
        in_whole_groups = shards % kv_heads == 0 or kv_heads % shards == 0
        if q_heads % shards == 0 and in_whole_groups:
            sharing += (name,)
    heads = key_heads + sharing
    return dataclasses.replace(queries, batch=rows, sequence=(), heads=heads, sharing=sharing)


def _that_divide(layout: Layout, axes: Axes, size: int) -> Axes:
    """As many of the first of `axes` as divide this size."""
    while size % layout.size(axes):
        axes = axes[:-1]
    return axes


def _report_values_apart(keys: Placement, values: Placement) -> None:
    if values != keys:
        log_once(
            logging.WARNING,
            f"Each step moves the cache's values, whose axes are divided along {values}, to its "
            f"keys, whose axes are divided along {keys}. Divide both alike.",
        )


def _divided_rows_error(axes: str, operands: Operands) -> ValueError:
    what = "mixed batch's cache" if operands.cache.page_table is None else "pool of pages"
    return ValueError(
        f"Expected a {what} that is divided by its heads alone, got one whose first axis is "
        f"divided over mesh axis {axes}, so each step would gather all of it. Make the call inside "
        "`jax.shard_map`, with each replica's own pages, rows and query_starts, as in "
        "docs/serving.md."
    )
