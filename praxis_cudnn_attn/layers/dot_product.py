"""The fused `DotProductAttention`, and the fused versions of Praxis's subclasses of it.

`CudnnDotProductAttention._dot_atten` serves them all. A subclass overrides small methods, such as
`_window`, to say how its stock class differs. `__call__` and `_plan` are in `base.py`, and come
through `FusedSteps`, which adds decoding.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from praxis import base_layer
from praxis.layers import attentions, conformers

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.attention.inputs import Inputs
from praxis_cudnn_attn.attention.masks import Mask, Window
from praxis_cudnn_attn.attention.types import Refusal
from praxis_cudnn_attn.layers import praxis_masks, probabilities
from praxis_cudnn_attn.layers import relative_bias as biases
from praxis_cudnn_attn.layers.probabilities import UnavailableProbabilities
from praxis_cudnn_attn.layers.replay import Replay
from praxis_cudnn_attn.layers.steps import FusedSteps, Step

_LOGIT_SUMMARY_VERBOSITY = 4  # From this verbosity on, Praxis summarises the logits.


class CudnnDotProductAttention(FusedSteps, attentions.DotProductAttention):
    """`DotProductAttention` on a fused kernel, with the same variables and results.

    It needs no hints: it reads the structure from the mask. docs/api.md has its options.
    """

    def _dot_atten(
        self,
        query: Array,
        key: Array,
        value: Array,
        atten_mask: praxis_masks.AttenMask,
        relative_bias: biases.Bias = None,
    ) -> tuple[Array, Any]:
        """Attends on a fused kernel, or calls Praxis's method if no kernel is chosen.

        Args:
          query: `[B,T,N,H]`, not yet scaled.
          key: `[B,S,N,H]`. A kernel also takes fewer heads.
          value: The same shape. A kernel also takes heads of another size.
          atten_mask: Praxis's `[#B,1,#T,S]` array, or a structure that stands for one.
          relative_bias: Praxis's `[#B,N,T,S]` array, or a structure that stands for one.

        Returns:
          The `[B,T,N,H]` output and the probabilities. After a kernel, the probabilities are a
          placeholder, unless a user's class could read them.
        """
        layer_mask = praxis_masks.from_praxis(atten_mask, query, key)
        scale = self._logit_scale(query.shape[-1])
        needs_stock = list(self._needs_stock(relative_bias))
        bias = biases.for_kernel(relative_bias)
        if bias is None and not needs_stock:
            bias = self._own_bias()
        if bias is not None and scale != 1:  # Praxis scales the logits after it has added the bias.
            bias = bias * scale

        # Praxis's method may run below too. It reuses these results, so that an override runs once.
        replay = Replay()
        sharded_query = replay.record(self, "_shard_blnh", query)
        sharded_key = replay.record(self, "_shard_blnh", key)
        sharded_value = replay.record(self, "_shard_blnh", value)
        blnh = self.activation_split_dims_mapping.blnh if self.mesh_axis_names else None
        scaled_query = replay.record(self, "_scale_query", sharded_query)
        plan = self._plan(
            Inputs(scaled_query, sharded_key, sharded_value, bias),
            layer_mask,
            window=self._window(),
            scale=scale,
            dropout_rate=self._dropout_rate(),
            placement=self._placement(blnh),
            needs_stock=needs_stock,
        )
        stock_dot_atten = super()._dot_atten

        def run_stock(key: Array, value: Array) -> Any:
            with replay.replaying():
                dense_mask = praxis_masks.to_praxis(atten_mask, query, key)
                dense_bias = biases.for_praxis(relative_bias, query, key)
                return stock_dot_atten(query, key, value, dense_mask, dense_bias)

        if self._leaves_to_praxis(plan):
            encoded, probs = run_stock(key, value)
            return encoded, probs

        encoded = plan.run(
            self._dropout_key(plan, replay),
            zero_fully_masked=self.zero_fully_masked,
            fully_masked_value=self._fully_masked_value(query, value),
        )
        encoded = self._shard_blnh(encoded)

        if not probabilities.may_be_read(self, atten_mask):
            window = self._window()
            summary_mask = masks.limit_to_window(layer_mask.mask, window) if window else atten_mask
            self._add_stock_summaries(summary_mask, query, key)
            return encoded, UnavailableProbabilities()
        has_stock_shapes = query.shape[2:] == key.shape[2:] == value.shape[2:]
        if not has_stock_shapes:
            # Praxis takes neither fewer key heads nor values of another size. The probabilities do
            # not depend on the values, so the keys can stand in for them.
            key = jnp.repeat(key, query.shape[2] // key.shape[2], axis=2)
            value = key
        _, probs = run_stock(key, value)
        return encoded, probabilities.mark_for_explain(probs)

    @nn.nowrap
    def _add_stock_summaries(self, mask: praxis_masks.AttenMask, query: Array, key: Array) -> None:
        """Adds the summaries that the stock `_dot_atten` would have added."""
        if self.attention_mask_summary:
            self.add_summary("attention_mask", praxis_masks.to_praxis(mask, query, key))

    @nn.nowrap
    def _window(self) -> Window | None:
        """Returns the window that the stock class applies together with the mask, if any."""
        return None

    @nn.nowrap
    def _own_bias(self) -> DistanceBias | None:
        """Returns the bias that the stock class adds in its `_atten_logits`, if any."""
        return None

    @nn.nowrap
    def _logit_scale(self, head_dim: int) -> float:
        """Returns the factor by which the stock class multiplies the logits."""
        return float(head_dim**-0.5) if self.scale_logits_by_head_dims else 1.0

    @nn.nowrap
    def _fully_masked_value(self, query: Array, value: Array) -> Array | None:
        """Returns the output of a fully masked query, or None if it is the mean of all values."""
        return None

    @nn.nowrap
    def _with_stock_quirks(self, step: Step, time_step: Array | None) -> Step:
        """Scales the step's logits, and its bias too, which Praxis adds before it scales."""
        scale = self._logit_scale(step.query.shape[-1])
        bias = None if step.bias is None else step.bias * scale
        return dataclasses.replace(step, scale=scale, bias=bias)

    @nn.nowrap
    def _step_needs_stock(self) -> Iterator[Refusal]:
        yield from self._ngrammer_needs_stock()
        yield from super()._step_needs_stock()

    @nn.nowrap
    def _ngrammer_needs_stock(self) -> Iterator[Refusal]:
        """Yields a refusal if the layer's ngrammer reads the probabilities."""
        if self.ngrammer_tpl is not None and self.ngrammer_tpl.ngram_using_attention_scores:
            yield Refusal(
                "the ngrammer reads the attention probabilities",
                "turn off ngram_using_attention_scores",
                changes_maths=True,
            )

    @nn.nowrap
    def _needs_stock(self, relative_bias: object) -> Iterator[Refusal]:
        """Yields each reason why training and prefill must run Praxis's own attention."""
        yield from self._ngrammer_needs_stock()
        if (
            base_layer.JaxContext.has_context()
            and self.jax_context.summary_verbosity >= _LOGIT_SUMMARY_VERBOSITY
        ):
            yield Refusal(
                "summaries at verbosity 4 read all the logits", "set summary_verbosity to 3 or less"
            )
        yield from self._customisations_need_stock()


class CudnnDotProductAttentionWithLPB(
    CudnnDotProductAttention, attentions.DotProductAttentionWithLPB
):
    """Fused `DotProductAttentionWithLPB`."""

    @nn.nowrap
    def _with_stock_quirks(self, step: Step, time_step: Array | None) -> Step:
        """Leaves the step unscaled, since this class's step ignores `scale_logits_by_head_dims`."""
        return step


class _WithContext(CudnnDotProductAttention):
    """The base of layers with a `left_context`, which counts the query, and a `right_context`."""

    @nn.nowrap
    def _window(self) -> Window | None:
        if self._context_excludes_query():
            return None
        left = None if self.left_context is None else self.left_context - 1
        return left, self.right_context

    @nn.nowrap
    def _context_excludes_query(self) -> bool:
        left, right = self.left_context, self.right_context
        return (left is not None and left < 1) or (right is not None and right < 0)

    @nn.nowrap
    def _needs_stock(self, relative_bias: object) -> Iterator[Refusal]:
        if self._context_excludes_query():
            yield Refusal(
                "the context window leaves out the query's own position",
                "widen it to hold the query",
                changes_maths=True,
            )
        yield from super()._needs_stock(relative_bias)


class CudnnDotProductAttentionWithContext(_WithContext, conformers.DotProductAttentionWithContext):
    """Fused `DotProductAttentionWithContext`, of the Conformer."""


class CudnnLocalSelfAttention(_WithContext, attentions.LocalSelfAttention):
    """Fused `LocalSelfAttention`. Unless `simulated`, it keeps the blocked layer's quirks."""

    _adds_its_mask = True

    @nn.nowrap
    def _with_stock_quirks(self, step: Step, time_step: Array | None) -> Step:
        """Limits the step to its window. This class's step ignores `scale_logits_by_head_dims`."""
        if time_step is None or None in (self.left_context, self.right_context):
            raise ValueError(
                "Expected a step of LocalSelfAttention to have a time_step, a left_context and a "
                f"right_context, got {time_step}, {self.left_context} and {self.right_context}."
            )
        batch, q_len, heads, _ = step.query.shape
        kv_len = step.keys[0].shape[1]
        window_size = self.left_context + self.right_context
        key_index = jnp.arange(kv_len)
        index_in_window = key_index + self.left_context - 1 - jnp.asarray(time_step, jnp.int32)
        in_window = ((index_in_window >= 0) & (index_in_window < window_size))[None, None, None]
        allowed = step.mask.to_dense(q_len, kv_len, batch=batch, heads=heads) & in_window

        # In Praxis, a fully masked query averages its window, which holds zeros beyond the ends of
        # the cache. So here it sees the whole window, with logits of 0, and its output is scaled by
        # the share of the window that lies inside the cache.
        is_empty = ~allowed.any(axis=-1, keepdims=True)
        gives_zero = step.zero_fully_masked or self.attention_extra_logit is not None
        empty_scale = 0 if gives_zero else in_window.sum() / window_size
        bias = None if step.bias is None else jnp.where(is_empty, 0, step.bias)
        added_mask = None if step.added_mask is None else jnp.where(is_empty, 0, step.added_mask)
        return dataclasses.replace(
            step,
            query=jnp.where(is_empty.swapaxes(1, 2), 0, step.query),
            mask=Mask(dense=jnp.where(is_empty, in_window, allowed)),
            bias=bias,
            added_mask=added_mask,
            zero_fully_masked=True,
            out_scale=jnp.where(is_empty.swapaxes(1, 2), empty_scale, 1),
        )

    @nn.nowrap
    def _logit_scale(self, head_dim: int) -> float:
        # The blocked layer ignores `scale_logits_by_head_dims`.
        return super()._logit_scale(head_dim) if self.simulated else 1.0

    @nn.nowrap
    def _needs_stock(self, relative_bias: object) -> Iterator[Refusal]:
        if not self.simulated and (
            relative_bias is not None or None in (self.left_context, self.right_context)
        ):
            yield Refusal(
                "Praxis's blocked layer takes no bias, and needs both contexts",
                "set simulated=True",
            )
        yield from super()._needs_stock(relative_bias)

    @nn.nowrap
    def _fully_masked_value(self, query: Array, value: Array) -> Array | None:
        if self.simulated:
            return None
        # A fully masked query averages the values around its own block.
        block_size = self._block_size()
        block_contexts = attentions.extract_block_context(
            value, block_size, self.left_context, self.right_context
        )
        block_means = block_contexts.mean(axis=2)
        return jnp.repeat(block_means, block_size, axis=1)[:, : query.shape[1]]

    @nn.nowrap
    def _block_size(self) -> int:
        """Returns the size of Praxis's blocks, which by default follows from the contexts."""
        size: int = self.block_size or max(1, self.right_context, self.left_context - 1)
        return size
