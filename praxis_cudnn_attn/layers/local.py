"""The fused versions of Praxis's blocked local layers that add a bias by distance."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from praxis.layers import attentions

from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.attention.types import Refusal
from praxis_cudnn_attn.layers.dot_product import CudnnLocalSelfAttention
from praxis_cudnn_attn.layers.praxis_masks import AttenMask


class _WithOwnBias(CudnnLocalSelfAttention):
    """The base of the local layers whose stock class adds a bias in its `_atten_logits`."""

    @nn.nowrap
    def _needs_stock(self, relative_bias: object) -> Iterator[Refusal]:
        if self.simulated:
            yield Refusal("Praxis adds this layer's bias only to blocks", "set simulated=False")
        yield from super()._needs_stock(relative_bias)

    @nn.nowrap
    def _window_positions(self) -> Array:
        """Returns, for each distance from -R to R, its index in the window, counted from the left.

        R is the longer side of the window. A distance outside it gets the index of the nearer end.
        """
        left, right = self.left_context - 1, self.right_context
        reach = max(left, right)
        return jnp.clip(jnp.arange(-reach, reach + 1), -left, right) + left


class CudnnLocalSelfAttentionAlibi(_WithOwnBias, attentions.LocalSelfAttentionAlibi):
    """Fused `LocalSelfAttentionAlibi`."""

    @nn.nowrap
    def _own_bias(self) -> DistanceBias:
        slopes = (2.0 ** (-8 / self.num_heads)) ** jnp.arange(1, 1 + self.num_heads)
        # Praxis's bias has this constant offset. A softmax ignores it, but a cap or an extra logit
        # does not.
        steps = self._window_positions() + self._block_size() - 1
        return DistanceBias(table=slopes[:, None] * steps[None].astype(slopes.dtype))

    @nn.nowrap
    def _needs_stock(self, relative_bias: object) -> Iterator[Refusal]:
        if not math.log2(self.num_heads).is_integer():
            yield Refusal("Praxis has slopes only for 2ⁿ heads", "use 2ⁿ heads", changes_maths=True)
        yield from super()._needs_stock(relative_bias)


class CudnnLocalSelfAttentionRelativeBias(_WithOwnBias, attentions.LocalSelfAttentionRelativeBias):
    """Fused `LocalSelfAttentionRelativeBias`."""

    @nn.nowrap
    def _own_bias(self) -> DistanceBias:
        table = self.theta.pos_emb_compressed
        buckets = self._window_positions() + self.block_size - 2
        return DistanceBias(table=table, buckets=buckets)

    @nn.nowrap
    def _add_stock_summaries(self, mask: AttenMask, query: Array, key: Array) -> None:
        self.add_summary("pos_emb_compressed", jnp.sum(self.theta.pos_emb_compressed))
        super()._add_stock_summaries(mask, query, key)

    @nn.nowrap
    def _needs_stock(self, relative_bias: object) -> Iterator[Refusal]:
        if self.block_size < 2:
            yield Refusal(
                "with blocks of 1, Praxis gives every key one bias",
                "use longer blocks",
                changes_maths=True,
            )
        yield from super()._needs_stock(relative_bias)
