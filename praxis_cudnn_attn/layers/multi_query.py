"""The fused `MultiQueryDotProductAttention`.

With several key heads, Praxis calls `_dot_atten` under a `vmap` over them, so that it sees one key
head and its group of query heads. Where it can, this layer undoes that `vmap`, gives all the groups
to one kernel call, and then maps the output again.
"""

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
from praxis_cudnn_attn.attention.inputs import Inputs, check_and_normalise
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
        self,
        query_vec: Array,
        key_vec: Array,
        value_vec: Array,
        atten_mask: Any,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Array, Any]:
        """Runs Praxis's `__call__`, and keeps what `_dot_atten` needs from outside the `vmap`."""
        blnh = self.activation_split_dims_mapping.blnh if self.mesh_axis_names else None
        token = _running.set(_Call(self._placement(blnh), atten_mask))
        try:
            encoded, probs = super().__call__(
                query_vec, key_vec, value_vec, atten_mask, *args, **kwargs
            )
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
        """Attends on a fused kernel, or calls Praxis's method if no kernel is chosen.

        Args:
          query: `[B,T,N/K,H]`, the query heads of one group, not yet scaled.
          key: `[B,S,H]`, that group's key head.
          value: The same shape.
          atten_mask: Praxis's `[#B,1,#T,S]` array, or a structure that stands for one.
          relative_bias: The group's bias, as an array or as a structure that stands for one.

        Returns:
          The group's output and probabilities. After a kernel, the probabilities are None, unless
          a user's class could read them.
        """
        layer_mask = praxis_masks.from_praxis(atten_mask, query, key)
        replay = Replay()
        scaled_query = replay.record(self, "_scale_query", query)
        bias = biases.for_kernel(relative_bias)
        group = Inputs(scaled_query, key[:, :, None], value[:, :, None], bias)

        # If all groups share a mask, one kernel call takes them all, and can be sharded by heads.
        call = _running.get()
        group_count = self.num_kv_heads
        shares_mask = call is not None and (
            not masks.arrays(layer_mask.mask) or _has_same_arrays(atten_mask, call.atten_mask)
        )
        joins_groups = group_count > 1 and shares_mask and not isinstance(bias, DistanceBias)
        has_all_heads = joins_groups or group_count == 1
        if group_count > 1 and not joins_groups and functions.are_supplied_by(type(self)):
            raise ValueError(
                f"{type(self).__name__} supplies a mask or score function, and gives each group of "
                "heads a mask or DistanceBias of its own. Hand those on untouched from _dot_atten, "
                "and write the change in the functions."
            )
        plan = self._plan(
            _join_groups(check_and_normalise(group), group_count) if joins_groups else group,
            layer_mask,
            window=self._stock_field("local_window_size", None),
            scale=1.0,
            dropout_rate=self._dropout_rate(),
            placement=call.placement if call is not None and has_all_heads else None,
            needs_stock=self._needs_stock(),
        )
        stock_dot_atten = super()._dot_atten

        def run_stock() -> Any:
            with replay.replaying():
                dense_mask = praxis_masks.to_praxis(atten_mask, query, key)
                dense_bias = biases.for_praxis(relative_bias, query, key)
                return stock_dot_atten(query, key, value, dense_mask, dense_bias)

        if self._leaves_to_praxis(plan):
            encoded, probs = run_stock()
            return encoded, probs

        # This field is newer than Praxis 1.4.0, as is `local_window_size`.
        gives_zero = self._stock_field("zero_fully_masked", False)
        encoded = plan.run(self._dropout_key(plan, replay), zero_fully_masked=gives_zero)
        encoded = _split_groups(encoded, group) if joins_groups else self._shard_blnh(encoded)

        if not probabilities.may_be_read(self, atten_mask):
            return encoded, None  # Praxis's `__call__` would try to reshape a placeholder.
        _, probs = run_stock()
        return encoded, probabilities.mark_for_explain(probs)

    @nn.nowrap
    def _scaled_for_step(self, query: Array, replay: Replay) -> Array:
        if self.num_kv_heads == 1:
            return super()._scaled_for_step(query, replay)
        if self._would_scale_twice():
            return query  # Praxis's own step will run, and scale it.
        # Praxis scales one group of heads at a time.
        groups = query.reshape(*query.shape[:-2], self.num_kv_heads, -1, query.shape[-1])
        group_axis = query.ndim - 2
        with self._context_for_kv_vmap():
            scale_groups = jax.vmap(self._scale_query, in_axes=group_axis, out_axes=group_axis)
            scaled: Array = scale_groups(groups)
        return scaled.reshape(query.shape)

    @nn.nowrap
    def _would_scale_twice(self) -> bool:
        """Returns whether a fused step would run a user's `_scale_query` twice.

        A subclass gets its probabilities from the stock step, which runs beside the kernel. With
        several key heads, that step scales the queries inside a `vmap`, where a `Replay` cannot
        answer for it. A layer with a mask or score function never runs the stock step.
        """
        owner = next(cls for cls in type(self).__mro__ if "_scale_query" in vars(cls))
        is_overridden = not overrides.is_from_praxis(owner)
        return is_overridden and not functions.are_supplied_by(type(self)) and self.num_kv_heads > 1

    @nn.nowrap
    def _step_needs_stock(self) -> Iterator[Refusal]:
        if self._stock_field("local_window_size", None) is not None:
            yield Refusal("Praxis applies local_window_size to a step in its own way")
        if self._would_scale_twice():
            yield Refusal("with several key heads, its own _scale_query would run twice")
        yield from super()._step_needs_stock()

    @nn.nowrap
    def _with_stock_quirks(self, step: Step, time_step: Array | None) -> Step:
        """Gives a cache with one key head the sharding of Praxis's `[B,L,H]` annotation."""
        blh = self.activation_split_dims_mapping.blh if self.mesh_axis_names else None
        if self.num_kv_heads > 1 or blh is None:
            return step
        return dataclasses.replace(step, cache_axes=[*blh[:2], None, blh[2]])

    @nn.nowrap
    def _needs_stock(self) -> Iterator[Refusal]:
        """Yields each reason why training and prefill must run Praxis's own attention."""
        if self.chunked_attn_num_seq_split > 1:
            yield Refusal(
                "chunked_attn_num_seq_split hides later chunks, whatever the mask says",
                "set it to 1, which for a causal model with no extra logit gives the same result",
            )
        yield from self._customisations_need_stock()


class CudnnMultiQueryDotProductAttentionLPB(
    CudnnMultiQueryDotProductAttention, multi_query_attention.MultiQueryDotProductAttentionLPB
):
    """Fused `MultiQueryDotProductAttentionLPB`."""

    _adds_its_mask = True

    @nn.nowrap
    def _with_stock_quirks(self, step: Step, time_step: Array | None) -> Step:
        """Also turns off `zero_fully_masked`, which this class's step ignores."""
        step = super()._with_stock_quirks(step, time_step)
        return dataclasses.replace(step, zero_fully_masked=False)


def _has_same_arrays(mask: Any, other: Any) -> bool:
    """Returns whether two masks hold the very same arrays.

    The masks themselves may differ, since a `vmap` rebuilds even a pytree that it does not map.
    """
    return list(map(id, jax.tree.leaves(mask))) == list(map(id, jax.tree.leaves(other)))


def _join_groups(group: Inputs, group_count: int) -> Inputs:
    """Undoes Praxis's `vmap` over groups: the result holds every head, and is not mapped."""

    def stack(array: Array, is_mapped: bool) -> Array:
        return array if is_mapped else jax.lax.broadcast(array, (group_count,))

    def join(inputs: Inputs, is_mapped: Inputs) -> Inputs:
        stacked = jax.tree.map(stack, inputs, is_mapped)
        query = _merge_groups_into_heads(stacked.query, head_axis=2)
        key = _merge_groups_into_heads(stacked.key, head_axis=2)
        value = _merge_groups_into_heads(stacked.value, head_axis=2)
        bias = stacked.bias
        if bias is not None:
            heads_per_group = stacked.query.shape[3]
            bias = jnp.broadcast_to(bias, (*bias.shape[:2], heads_per_group, *bias.shape[3:]))
            bias = _merge_groups_into_heads(bias, head_axis=1)
        return Inputs(query, key, value, bias)

    none_mapped = jax.tree.map(lambda _: False, group)
    gather = custom_vmap(lambda inputs: join(inputs, none_mapped))

    @gather.def_vmap
    def rule(_: int, is_mapped: list[Inputs], inputs: Inputs) -> tuple[Inputs, Inputs]:
        return join(inputs, *is_mapped), none_mapped

    joined: Inputs = gather(group)
    return joined


def _merge_groups_into_heads(stacked: Array, head_axis: int) -> Array:
    """Merges a leading axis of groups into the heads, which are at `head_axis` in the result."""
    return jax.lax.collapse(jnp.moveaxis(stacked, 0, head_axis), head_axis, head_axis + 2)


def _split_groups(encoded: Array, group: Inputs) -> Array:
    """Maps the output of all heads again, so that each group gets its own heads.

    `group` is passed because Praxis's `vmap` maps it, which makes that `vmap` use the rule below.
    """
    scatter = custom_vmap(lambda encoded, group: encoded[:, :, : group.query.shape[2]])

    @scatter.def_vmap
    def rule(group_count: int, _: Any, encoded: Array, group: Inputs) -> tuple[Array, bool]:
        by_group = encoded.reshape(*encoded.shape[:2], group_count, -1, encoded.shape[3])
        return jnp.moveaxis(by_group, 2, 0), True

    group_output: Array = scatter(encoded, group)
    return group_output
