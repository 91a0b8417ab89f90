"""Fused `MultiQueryDotProductAttention`."""

import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.custom_batching import custom_vmap
from jax.sharding import NamedSharding
from praxis.layers import multi_query_attention

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.attention.inputs import Inputs, checked
from praxis_cudnn_attn.attention.types import Refusal
from praxis_cudnn_attn.layers import functions, overrides, praxis_masks, probabilities
from praxis_cudnn_attn.layers import relative_bias as biases
from praxis_cudnn_attn.layers.probabilities import UnavailableProbabilities
from praxis_cudnn_attn.layers.replay import Replay
from praxis_cudnn_attn.layers.steps import FusedSteps, Step


class _Call(NamedTuple):
    """What `_dot_atten` cannot see from inside Praxis's `vmap` over the key heads."""

    placement: NamedSharding | None  # of all the queries' heads
    atten_mask: Any  # as the layer received it, and so the same for every key head


_running: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("running", default=None)


class CudnnMultiQueryDotProductAttention(
    FusedSteps, multi_query_attention.MultiQueryDotProductAttention
):
    """`MultiQueryDotProductAttention` on a fused kernel, with native grouped heads."""

    def __call__(
        self, query_vec: Array, key_vec: Array, value_vec: Array, atten_mask: Any,
        *args: Any, **kwargs: Any,
    ) -> tuple[Array, Any]:  # fmt: skip
        blnh = self.activation_split_dims_mapping.blnh if self.mesh_axis_names else None
        vectors = query_vec, key_vec, value_vec
        token = _running.set(_Call(self._placement(blnh), atten_mask))
        try:
            encoded, probs = super().__call__(*vectors, atten_mask, *args, **kwargs)
        finally:
            _running.reset(token)
        if probs is None and not probabilities.may_be_read(self, atten_mask):
            return encoded, UnavailableProbabilities()
        return encoded, probs

    def _dot_atten(
        self,
        query: Array,
        key: Array,
        value: Array,
        atten_mask: praxis_masks.AttenMask,
        relative_bias: biases.Bias = None,
    ) -> tuple[Array, Array | None]:
        """With several key heads, Praxis maps this over them, and it sees one group."""
        given, shared = praxis_masks.from_praxis(atten_mask, query, key), Replay()
        scaled_query = shared.record(self, "_scale_query", query)
        bias = biases.for_kernel(relative_bias)
        group = Inputs(scaled_query, key[:, :, None], value[:, :, None], bias)
        # If all groups share a mask, one kernel call takes them all, and can be sharded by heads.
        call, group_count = _running.get(), self.num_kv_heads
        shares_mask = call and (
            not masks.arrays(given.mask) or _is_same(atten_mask, call.atten_mask)
        )
        joins = group_count > 1 and shares_mask and not isinstance(bias, DistanceBias)
        if group_count > 1 and not joins and functions.are_supplied_by(type(self)):
            raise ValueError(
                f"{type(self).__name__} supplies a mask or score function, and gives each group of "
                "heads a mask or DistanceBias of its own. Hand those on untouched from _dot_atten, "
                "and write the change in the functions."
            )
        plan = self._plan(
            _all_groups(checked(group), group_count) if joins else group,
            given,
            window=self._stock_field("local_window_size", None),
            scale=1.0,
            dropout_rate=self._dropout_rate(),
            placement=call.placement if call and (joins or group_count == 1) else None,
            needs_stock=self._needs_stock(),
        )
        stock = super()._dot_atten

        def by_praxis() -> Any:
            with shared.replaying():
                dense = praxis_masks.to_praxis(atten_mask, query, key)
                return stock(query, key, value, dense, biases.for_praxis(relative_bias, query, key))

        if self._leaves_to_praxis(plan):
            encoded, probs = by_praxis()
            return encoded, probs
        # This field is newer than Praxis 1.4.0, as is `local_window_size`.
        gives_zero = self._stock_field("zero_fully_masked", False)
        encoded = plan.run(self._dropout_key(plan, shared), zero_fully_masked=gives_zero)
        encoded = _own_group(encoded, group) if joins else self._shard_blnh(encoded)

        if not probabilities.may_be_read(self, atten_mask):
            return encoded, None  # Praxis's `__call__` would reshape a placeholder
        _, probs = by_praxis()
        return encoded, probabilities.marked(probs)

    @nn.nowrap
    def _scaled_for_step(self, query: Array, shared: Replay) -> Array:
        if self.num_kv_heads == 1:
            return super()._scaled_for_step(query, shared)
        if self._would_scale_twice():
            return query  # the step stays stock
        # Praxis scales one group of heads at a time.
        groups = query.reshape(*query.shape[:-2], self.num_kv_heads, -1, query.shape[-1])
        axis = query.ndim - 2
        with self._context_for_kv_vmap():
            scaled: Array = jax.vmap(self._scale_query, axis, axis)(groups)
        return scaled.reshape(query.shape)

    @nn.nowrap
    def _would_scale_twice(self) -> bool:
        """A subclass's probabilities come from the stock step, whose `vmap` no replay can enter."""
        owner = next(cls for cls in type(self).__mro__ if "_scale_query" in vars(cls))
        is_own = not overrides.is_from_praxis(owner) and not functions.are_supplied_by(type(self))
        return is_own and self.num_kv_heads > 1

    @nn.nowrap
    def _step_needs_stock(self) -> Iterator[Refusal]:
        if self._stock_field("local_window_size", None) is not None:
            yield Refusal("Praxis applies local_window_size to a step in its own way")
        if self._would_scale_twice():
            yield Refusal("with several key heads, its own _scale_query would run twice")
        yield from super()._step_needs_stock()

    @nn.nowrap
    def _with_stock_quirks(self, step: Step, time_step: Array | None) -> Step:
        blh = self.activation_split_dims_mapping.blh if self.mesh_axis_names else None
        if self.num_kv_heads > 1 or blh is None:
            return step
        return dataclasses.replace(step, cache_axes=[*blh[:2], None, blh[2]])

    @nn.nowrap
    def _needs_stock(self) -> Iterator[Refusal]:
        if self.chunked_attn_num_seq_split > 1:
            yield Refusal(
                "chunked_attn_num_seq_split hides later chunks, whatever the mask says",
                "set it to 1, which for a causal model with no extra logit gives the same result",
            )
        yield from self._custom_steps()


class CudnnMultiQueryDotProductAttentionLPB(
    CudnnMultiQueryDotProductAttention, multi_query_attention.MultiQueryDotProductAttentionLPB
):
    """Fused `MultiQueryDotProductAttentionLPB`."""

    _adds_its_mask = True

    @nn.nowrap
    def _with_stock_quirks(self, step: Step, time_step: Array | None) -> Step:
        step = super()._with_stock_quirks(step, time_step)
        return dataclasses.replace(step, zero_fully_masked=False)  # this class's step ignores it


def _is_same(mask: Any, received: Any) -> bool:
    """A `vmap` rebuilds a mask that it does not map, around the same arrays."""
    return list(map(id, jax.tree.leaves(mask))) == list(map(id, jax.tree.leaves(received)))


def _all_groups(group: Inputs, count: int) -> Inputs:
    """Undoes Praxis's `vmap` over groups: the result holds every head, and is not mapped."""

    def join(inputs: Inputs, is_mapped: Inputs) -> Inputs:
        stacked = jax.tree.map(
            lambda array, mapped: array if mapped else jax.lax.broadcast(array, (count,)),
            inputs,
            is_mapped,
        )
        rows = stacked.query, stacked.key, stacked.value
        query, key, value = (jax.lax.collapse(jnp.moveaxis(one, 0, 2), 2, 4) for one in rows)
        if (bias := stacked.bias) is not None:
            bias = jnp.broadcast_to(
                bias, (*bias.shape[:2], stacked.query.shape[3], *bias.shape[3:])
            )
            bias = jax.lax.collapse(jnp.moveaxis(bias, 0, 1), 1, 3)
        return Inputs(query, key, value, bias)

    unmapped = jax.tree.map(lambda _: False, group)
    gather = custom_vmap(lambda inputs: join(inputs, unmapped))
    gather.def_vmap(lambda _, is_mapped, inputs: (join(inputs, *is_mapped), unmapped))
    joined: Inputs = gather(group)
    return joined


def _own_group(encoded: Array, group: Inputs) -> Array:
    """Returns to the `vmap` that maps `group`: each group gets its own heads of `encoded`."""
    scatter = custom_vmap(lambda encoded, group: encoded[:, :, : group.query.shape[2]])

    @scatter.def_vmap
    def rule(count: int, _: Any, encoded: Array, group: Inputs) -> tuple[Array, bool]:
        by_group = encoded.reshape(*encoded.shape[:2], count, -1, encoded.shape[3])
        return jnp.moveaxis(by_group, 2, 0), True

    own: Array = scatter(encoded, group)
    return own
