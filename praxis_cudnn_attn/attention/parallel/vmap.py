"""Makes `vmap` of a pass lengthen its batch.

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
from praxis_cudnn_attn.attention.types import Operands

type Pass = Callable[[PassInputs], Outcome]


def folded_into_batch(route: Route, run_pass: Pass) -> Pass:
    wrapped = custom_vmap(run_pass)

    @wrapped.def_vmap
    def fold(count: int, is_mapped: list[Any], inputs: PassInputs) -> tuple[Outcome, Any]:
        (mapped,) = is_mapped
        if any(inputs.operands.cache.serving):
            outcome: Any = _one_after_another(wrapped, inputs, mapped, count)
            return outcome, jax.tree.map(lambda _: True, outcome)
        batch = inputs.operands.query.shape[int(mapped.operands.query)]
        shares_its_cache = not (mapped.operands.key or mapped.operands.value)
        if shares_its_cache and route.reads_cache_in_place and inputs.saved is None:
            inputs, mapped = _with_a_page_a_row(inputs, mapped)

        def folded(keeps_shared: bool) -> Outcome:
            def merge_axes(array: Array, has_axis: bool, may_share: bool) -> Array:
                if may_share and keeps_shared and not has_axis and array.shape[0] == 1:
                    return array
                array = array if has_axis else array[None]
                if count == 1:  # one stage a device: whatever the batch shares can stay shared
                    return array[0]
                rest = array.shape[2:]
                return jnp.broadcast_to(array, (count, batch, *rest)).reshape(-1, *rest)

            given = _without_pages(inputs)
            merged = jax.tree.map(merge_axes, given, _without_pages(mapped), _may_be_shared(given))
            if inputs.operands.cache.page_table is not None:
                operands = _with_pages(merged.operands, inputs, mapped, count)
                merged = merged._replace(operands=operands)
            found: Outcome = wrapped(merged)
            return found

        def without_axis(array: Array, has_axis: bool) -> Array:
            return array[0] if has_axis else array

        outcome = folded(keeps_shared=True)
        if inputs.saved is not None:
            # Each call has a gradient of its own for what they share. If none is used, this goes.
            by_row = outcome.bias, outcome.score_terms
            if count > 1 and any(one.shape[0] == 1 for one in jax.tree.leaves(by_row)):
                apart: Any = folded(keeps_shared=False)
                outcome = outcome._replace(bias=apart.bias, score_terms=apart.score_terms)
        outcome = jax.tree.map(lambda array: array.reshape(count, -1, *array.shape[1:]), outcome)
        if inputs.saved is not None:  # the gradient of what a batch shares is summed over it
            one_call = jax.tree.map(without_axis, inputs.operands, mapped.operands).differentiable
            outcome = jax.vmap(lambda grads: jax.tree.map(sum_like, grads, one_call))(outcome)
        return outcome, jax.tree.map(lambda _: True, outcome)

    return wrapped


def divided_along(axes: Axes, devices: int, on_mesh: Pass) -> Pass:
    """Makes `vmap` of a pass that is a `shard_map` divide its examples along these mesh axes."""
    wrapped = custom_vmap(on_mesh)

    @wrapped.def_vmap
    def divide(count: int, is_mapped: list[Any], inputs: PassInputs) -> tuple[Outcome, Any]:
        in_axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(is_mapped))
        if count % devices:  # it was another `vmap` that took them
            outcome = jax.vmap(on_mesh, in_axes)(inputs)
        else:
            with with_mapped_axes_free():
                outcome = jax.vmap(on_mesh, in_axes, spmd_axis_name=axes)(inputs)
        return outcome, jax.tree.map(lambda _: True, outcome)

    return wrapped


def _with_a_page_a_row(inputs: PassInputs, mapped: Any) -> tuple[PassInputs, Any]:
    """The rows of every call can then point at one cache, which is not copied for each."""
    operands = inputs.operands
    if operands.cache.page_table is not None:
        return inputs, mapped
    table = jnp.arange(operands.key.shape[0], dtype=jnp.int32)[:, None]
    is_mapped: Any = False
    return (
        inputs._replace(operands=operands._replace(cache=Cache(table))),
        mapped._replace(operands=mapped.operands._replace(cache=Cache(is_mapped))),
    )


def _one_after_another(run_pass: Pass, inputs: PassInputs, mapped: Any, count: int) -> Any:
    """Scales and a mixed batch have no rows to which another call's could be added."""
    if mapped.operands.key or mapped.operands.value:
        log_once(
            logging.WARNING,
            "Under `vmap`, each example's own cache is copied at every step if it has scales, or "
            "is latent or mixed. To read it where it lies, make the examples rows of one batch.",
        )

    def call(index: Array) -> Outcome:
        return run_pass(
            jax.tree.map(lambda x, has_axis: x[index] if has_axis else x, inputs, mapped)
        )

    return jax.lax.map(call, jnp.arange(count))


def _may_be_shared(inputs: PassInputs) -> PassInputs:
    """True for the arrays that kernels take with one row for all: those of the logits' axes."""
    none: PassInputs = jax.tree.map(lambda _: False, inputs)
    squares = {
        name: getattr(inputs.operands, name) for name in ("bias", "score_terms", "mask_terms")
    }
    operands = none.operands._replace(**jax.tree.map(lambda _: True, squares))
    mask, analysis = jax.tree.map(lambda array: array.ndim == 4, (inputs.mask, inputs.analysis))
    return none._replace(operands=operands, mask=mask, analysis=analysis)


def _without_pages(inputs: Any) -> Any:
    """Pages have no batch axis."""
    if inputs.operands.cache.page_table is None:
        return inputs
    return inputs._replace(operands=inputs.operands._replace(key=None, value=None))


def _with_pages(merged: Operands, inputs: PassInputs, mapped: Any, count: int) -> Operands:
    """If each call has pages of its own, they become one pool."""
    key, value = inputs.operands.key, inputs.operands.value
    if not (mapped.operands.key or mapped.operands.value):
        return merged._replace(key=key, value=value)
    pages, table = key.shape[-4], merged.cache.page_table
    assert table is not None
    key, value = (
        jnp.broadcast_to(pool, (count, *pool.shape[-4:])).reshape(-1, *pool.shape[-3:])
        for pool in (key, value)
    )
    first_page = pages * jnp.repeat(jnp.arange(count, dtype=jnp.int32), table.shape[0] // count)
    table = jnp.clip(table, 0, pages - 1) + first_page[:, None]
    return merged._replace(key=key, value=value, cache=Cache(table))
