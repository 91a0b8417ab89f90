"""Divides a step of decoding so that each device reads the cache where it lies.

A cache is far larger than the queries, so the queries move to meet it. A cache that cannot be read
in place is refused, or the log says that it moves.
"""

import dataclasses
import logging
from typing import Any

from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.common.meshes import Axes, MeshAxes, explicit_sharding
from praxis_cudnn_attn.attention.parallel.layout import Layout, can_share_key_heads, dividing_axes
from praxis_cudnn_attn.attention.types import Operands

# For each of a cache's four axes, the mesh axes that divide it.
type Placement = list[Axes]


def from_compiled_shardings(queries: Layout, operands: Any) -> Layout:
    """Returns the layout for operands that carry the shardings which the compiler gave them."""
    keys = dividing_axes(operands.key.sharding)
    if operands.value is not None:
        _warn_if_values_move(keys, dividing_axes(operands.value.sharding))
    return _layout_around_cache(keys, queries, operands)


def from_traced_types(queries: Layout, operands: Operands) -> Layout:
    """Returns the layout before compiling, when an array's type shows only its explicit axes.

    Along automatic axes, the cache is taken to be divided like the queries where its sizes allow.
    """
    keys = _explicit_placement(operands.key)
    if operands.value is not None:
        _warn_if_values_move(keys, _explicit_placement(operands.value))

    automatic = MeshAxes.from_mesh(queries.mesh).automatic

    def with_automatic_axes(explicit: Axes, query_axes: Axes, size: int) -> Axes:
        """Adds the automatic ones of `query_axes`, for as long as the result divides `size`."""
        added = tuple(name for name in query_axes if name in automatic)
        fitting = _leading_axes_that_divide(queries, explicit + added, size)
        return max(fitting, explicit, key=len)

    by_row, by_key, by_head, within_a_head = keys
    if _has_a_row_for_each_query_row(operands):
        by_row = with_automatic_axes(by_row, queries.batch, operands.extent[0])
    by_head = with_automatic_axes(by_head, queries.heads, operands.kv_heads)
    return _layout_around_cache([by_row, by_key, by_head, within_a_head], queries, operands)


def _explicit_placement(array: Any) -> Placement:
    sharding = explicit_sharding(array)
    return [(), (), (), ()] if sharding is None else dividing_axes(sharding)


def _has_a_row_for_each_query_row(operands: Operands) -> bool:
    """Whether the cache's first axis is the queries' batch.

    It is not in a pool of pages, nor in a mixed batch, whose queries are all in one row.
    """
    return operands.cache.page_table is None and not operands.cache.serving.is_mixed


def _layout_around_cache(keys: Placement, queries: Layout, operands: Operands) -> Layout:
    """Returns the layout that leaves the keys where they are, and warns if there is none.

    Args:
      keys: How the cache's keys are sharded.
      queries: How the queries are sharded. It is followed where the keys leave a choice.
      operands: The call's arrays, of which only the shapes are read.
    """
    batch = operands.extent[0]
    by_row, by_key, by_head, within_a_head = keys
    key_head_axes = _leading_axes_that_divide(queries, by_head, operands.kv_heads)

    if _has_a_row_for_each_query_row(operands):
        row_axes = _leading_axes_that_divide(queries, by_row, batch)
    elif by_row:
        raise _divided_rows_error(queries.describe(by_row), operands)
    elif operands.cache.serving.is_mixed:
        row_axes = ()
    else:  # every device has the pages of any row
        free_axes = tuple(name for name in queries.batch if name not in key_head_axes)
        row_axes = _leading_axes_that_divide(queries, free_axes, batch)

    cache_axes = by_row + by_key + by_head + within_a_head
    gathered = tuple(name for name in cache_axes if name not in row_axes + key_head_axes)
    if gathered:
        log_once(
            logging.WARNING,
            f"Each step gathers the cache along mesh axis {queries.describe(gathered)}. To "
            "read it where it lies, divide it evenly, and by its rows and heads alone.",
        )

    sharing = _sharing_axes(queries, row_axes, key_head_axes, operands)
    return dataclasses.replace(
        queries, batch=row_axes, sequence=(), heads=key_head_axes + sharing, sharing=sharing
    )


def _sharing_axes(queries: Layout, row_axes: Axes, key_head_axes: Axes, operands: Operands) -> Axes:
    """Returns the axes along which devices hold the same key heads, yet can divide the queries'."""
    sharing: Axes = ()
    for name in queries.heads:
        if name in row_axes + key_head_axes:
            continue
        shards = queries.size((*key_head_axes, *sharing, name))
        if can_share_key_heads(shards, operands):
            sharing += (name,)
    return sharing


def _leading_axes_that_divide(layout: Layout, axes: Axes, size: int) -> Axes:
    """Drops mesh axes from the end of `axes` until those that are left divide `size` evenly."""
    while size % layout.size(axes):
        axes = axes[:-1]
    return axes


def _warn_if_values_move(keys: Placement, values: Placement) -> None:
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
