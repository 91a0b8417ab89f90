"""Turns a `vmap` of a pass into one pass over a larger batch.

Left to JAX, `vmap` would run every branch of a kernel's conditional, and some kernels have no
batching rule at all. Pax's pipeline maps over its stages, so this is not a rare case.
"""

import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.common.meshes import Axes, with_mapped_axes_free
from praxis_cudnn_attn.attention.kernels import sum_like
from praxis_cudnn_attn.attention.kv_cache import Cache
from praxis_cudnn_attn.attention.parallel.per_device import Outcome, PassInputs
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.attention.types import Grads, Operands

type Pass = Callable[[PassInputs], Outcome]


def fold_vmap_into_batch(route: Route, run_pass: Pass) -> Pass:
    """Wraps a pass so that a `vmap` of it runs once, on the rows of all the examples."""
    wrapped = custom_vmap(run_pass)

    @wrapped.def_vmap
    def fold(count: int, is_mapped: list[Any], inputs: PassInputs) -> tuple[Outcome, Any]:
        # `mapped` is a tree like `inputs`, with True for each array that has the `vmap`'s axis.
        (mapped,) = is_mapped
        if any(inputs.operands.cache.serving):
            outcome: Any = _run_examples_in_turn(wrapped, inputs, mapped, count)
            return outcome, jax.tree.map(lambda _: True, outcome)

        batch = inputs.operands.query.shape[1 if mapped.operands.query else 0]
        is_backward = inputs.saved is not None
        if not _maps_the_cache(mapped) and route.reads_cache_in_place and not is_backward:
            inputs, mapped = _view_rows_as_pages(inputs, mapped)

        outcome = wrapped(_fold_inputs(inputs, mapped, count, batch, keep_shared=True))
        if is_backward and count > 1 and _has_a_shared_gradient(outcome):
            # Each example needs its own gradient for an array that they share, which takes a
            # second pass. The compiler removes that pass if those gradients are not used.
            by_row: Any = wrapped(_fold_inputs(inputs, mapped, count, batch, keep_shared=False))
            outcome = outcome._replace(bias=by_row.bias, score_terms=by_row.score_terms)

        outcome = jax.tree.map(lambda array: array.reshape(count, -1, *array.shape[1:]), outcome)
        if is_backward:
            outcome = _sum_over_shared_axes(outcome, inputs, mapped)
        return outcome, jax.tree.map(lambda _: True, outcome)

    return wrapped


def shard_vmap_along(axes: Axes, devices: int, on_mesh: Pass) -> Pass:
    """Wraps a pass that is a `shard_map`, so that a `vmap` of it divides the examples.

    Args:
      axes: The mesh axes along which a caller's `vmap` has its examples.
      devices: The number of devices along those axes.
      on_mesh: The pass.
    """
    wrapped = custom_vmap(on_mesh)

    @wrapped.def_vmap
    def divide(count: int, is_mapped: list[Any], inputs: PassInputs) -> tuple[Outcome, Any]:
        in_axes = in_axes_of(tuple(is_mapped))
        if count % devices:  # the mesh axes must belong to another `vmap`
            outcome = jax.vmap(on_mesh, in_axes)(inputs)
        else:
            with with_mapped_axes_free():
                outcome = jax.vmap(on_mesh, in_axes, spmd_axis_name=axes)(inputs)
        return outcome, jax.tree.map(lambda _: True, outcome)

    return wrapped


def replace_under_vmap(run_pass: Pass, replacement: Pass) -> Pass:
    """Wraps a pass, so that a `vmap` of it maps `replacement`, which gives the same outcome."""
    wrapped = custom_vmap(run_pass)

    @wrapped.def_vmap
    def replace(count: int, is_mapped: list[Any], inputs: PassInputs) -> tuple[Outcome, Any]:
        outcome = jax.vmap(replacement, in_axes_of(tuple(is_mapped)))(inputs)
        return outcome, jax.tree.map(lambda _: True, outcome)

    return wrapped


def in_axes_of(is_mapped: Any) -> Any:
    """Returns `jax.vmap`'s `in_axes` for a tree with True at each array that has the first axis."""
    return jax.tree.map(lambda has_axis: 0 if has_axis else None, is_mapped)


def _fold_inputs(
    inputs: PassInputs, mapped: Any, count: int, batch: int, *, keep_shared: bool
) -> PassInputs:
    """Joins the inputs of all the examples into one batch of `count * batch` rows.

    Args:
      inputs: The pass's arguments, some of which have the `vmap`'s axis first.
      mapped: True for each of those.
      count: The number of examples.
      batch: The number of rows in each example.
      keep_shared: Whether an array that all rows of all examples share keeps its single row,
        where kernels accept that. Otherwise it is broadcast.
    """

    def merge_axes(array: Array, has_axis: bool, may_share: bool) -> Array:
        if may_share and keep_shared and not has_axis and array.shape[0] == 1:
            return array
        if not has_axis:
            array = array[None]
        if count == 1:  # as for one stage on each device. Whatever the rows share can stay shared
            return array[0]
        rest = array.shape[2:]
        return jnp.broadcast_to(array, (count, batch, *rest)).reshape(-1, *rest)

    batched = _without_pages(inputs)
    merged = jax.tree.map(merge_axes, batched, _without_pages(mapped), _may_be_shared(batched))
    if inputs.operands.cache.page_table is None:
        return merged
    return merged._replace(operands=_with_pages(merged.operands, inputs, mapped, count))


def _maps_the_cache(mapped: Any) -> bool:
    """Whether each example has keys or values of its own."""
    return bool(mapped.operands.key or mapped.operands.value)


def _has_a_shared_gradient(grads: Grads) -> bool:
    """Whether the gradient of the bias, or of a score term, has one row for the whole batch."""
    return any(grad.shape[0] == 1 for grad in jax.tree.leaves((grads.bias, grads.score_terms)))


def _sum_over_shared_axes(grads: Grads, inputs: PassInputs, mapped: Any) -> Grads:
    """Sums each example's gradients over the rows to which their operands were broadcast."""

    def first_example(array: Array, has_axis: bool) -> Array:
        return array[0] if has_axis else array

    operands = jax.tree.map(first_example, inputs.operands, mapped.operands).differentiable
    return jax.vmap(lambda example: jax.tree.map(sum_like, example, operands))(grads)


def _view_rows_as_pages(inputs: PassInputs, mapped: Any) -> tuple[PassInputs, Any]:
    """Gives a cache that has no page table one in which each row is a single page.

    The rows of every example can then point into one cache, which is not copied for each.
    """
    operands = inputs.operands
    if operands.cache.page_table is not None:
        return inputs, mapped
    table = jnp.arange(operands.key.shape[0], dtype=jnp.int32)[:, None]
    table_is_mapped: Any = False
    return (
        inputs._replace(operands=operands._replace(cache=Cache(table))),
        mapped._replace(operands=mapped.operands._replace(cache=Cache(table_is_mapped))),
    )


def _run_examples_in_turn(run_pass: Pass, inputs: PassInputs, mapped: Any, count: int) -> Any:
    """Runs the pass in a loop over the examples, for a cache that cannot be folded into a batch.

    That is one that has scales, is latent, or serves a mixed batch.
    """
    if _maps_the_cache(mapped):
        log_once(
            logging.WARNING,
            "Under `vmap`, each example's own cache is copied at every step if it has scales, or "
            "is latent or mixed. To read it where it lies, make the examples rows of one batch.",
        )

    def run_example(index: Array) -> Outcome:
        def select(array: Array, has_axis: bool) -> Array:
            return array[index] if has_axis else array

        return run_pass(jax.tree.map(select, inputs, mapped))

    return jax.lax.map(run_example, jnp.arange(count))


def _may_be_shared(inputs: PassInputs) -> PassInputs:
    """Returns a tree like `inputs`, with True for each array that may have one row for the batch.

    Kernels accept that of the arrays that have the logits' axes: a bias, terms and a dense mask.
    """
    all_false: PassInputs = jax.tree.map(lambda _: False, inputs)
    shareable = {
        name: getattr(inputs.operands, name) for name in ("bias", "score_terms", "mask_terms")
    }
    operands = all_false.operands._replace(**jax.tree.map(lambda _: True, shareable))
    mask, analysis = jax.tree.map(lambda array: array.ndim == 4, (inputs.mask, inputs.analysis))
    return all_false._replace(operands=operands, mask=mask, analysis=analysis)


def _without_pages(inputs: Any) -> Any:
    """Removes the keys and values if they are pools of pages, which have no batch axis."""
    if inputs.operands.cache.page_table is None:
        return inputs
    return inputs._replace(operands=inputs.operands._replace(key=None, value=None))


def _with_pages(merged: Operands, inputs: PassInputs, mapped: Any, count: int) -> Operands:
    """Puts the pages back into the folded operands.

    If each example has a pool of its own, the pools are joined, and the page table is renumbered.
    """
    key, value = inputs.operands.key, inputs.operands.value
    if not _maps_the_cache(mapped):
        return merged._replace(key=key, value=value)

    def join_pools(pool: Array) -> Array:
        return jnp.broadcast_to(pool, (count, *pool.shape[-4:])).reshape(-1, *pool.shape[-3:])

    pool_size = key.shape[-4]
    table = merged.cache.page_table
    assert table is not None
    key, value = join_pools(key), join_pools(value)
    example_of_row = jnp.repeat(jnp.arange(count, dtype=jnp.int32), table.shape[0] // count)
    first_page = pool_size * example_of_row
    table = jnp.clip(table, 0, pool_size - 1) + first_page[:, None]
    return merged._replace(key=key, value=value, cache=Cache(table))
