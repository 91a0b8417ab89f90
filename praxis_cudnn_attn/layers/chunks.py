"""Fuses an `extend_step` of several tokens, by which a prompt is prefilled in chunks."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array
from praxis import base_layer

from praxis_cudnn_attn.attention.inputs import Inputs
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.layers import praxis_masks
from praxis_cudnn_attn.layers.probabilities import UnavailableProbabilities

if TYPE_CHECKING:
    from praxis_cudnn_attn.layers.base import FusedEinsumAttention as _Fused
else:
    _Fused = object

_HIDES_WHEN_ADDED = -9000  # the usual -10,000 is below this in every dtype


class FusedChunks(_Fused):
    """For the classes whose stock `extend_step` takes several tokens."""

    _adds_its_mask = False  # whether the stock step adds its mask, where others only test it

    def _dot_atten_one_step(
        self, query: Array, key_state_name: str, value_state_name: str, atten_mask: Any,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        # Each lazily broadcast prefix adds a batch axis.
        batch_shape = query.shape[: 1 + getattr(self, "_broadcast_prefixes_count", 0)]
        names = key_state_name, value_state_name
        is_chunk = query.ndim == len(batch_shape) + 3 and not self.relative_bias_tpl
        if not is_chunk:
            return super()._dot_atten_one_step(query, *names, atten_mask, *args, **kwargs)

        rows = query.reshape(-1, *query.shape[-3:])
        key, value = (self._whole_state(name, batch_shape) for name in names)
        is_additive = self._adds_its_mask and isinstance(atten_mask, jax.Array | np.ndarray)
        mask = praxis_masks.from_praxis(atten_mask, rows, key)
        if is_additive:
            mask = Mask(dense=atten_mask > _HIDES_WHEN_ADDED)
        blnh = self.activation_split_dims_mapping.blnh if self.mesh_axis_names else None
        plan = self._plan(
            Inputs(self._scale_query(rows), key, value),
            mask,
            scale=1.0,  # Praxis's step ignores `scale_logits_by_head_dims`
            dropout_rate=0.0,
            # A chunk is short, so only its rows and heads are divided.
            placement=self._placement(blnh and [blnh[0], None, *blnh[2:]]),
            needs_stock=self._customisation("_dot_atten_one_step_from_qkv"),
            step="a chunk of extend_step",
        )
        if not plan.choice.is_fused:
            dense = praxis_masks.to_praxis(atten_mask, rows, key)
            return super()._dot_atten_one_step(query, *names, dense, *args, **kwargs)
        encoded = plan.run(None, zero_fully_masked=getattr(self, "zero_fully_masked", False))
        if is_additive:
            # Stock would use any other value as a bias. A result that ignored it must not pass.
            is_bias = (atten_mask >= _HIDES_WHEN_ADDED) & (atten_mask != 0)
            encoded = jnp.where(jnp.any(is_bias), jnp.nan, encoded)
        return encoded.reshape(query.shape), UnavailableProbabilities()

    @nn.nowrap
    def _whole_state(self, name: str, batch_shape: tuple[int, ...]) -> Array:
        """A decoding state with its prefixes, as `[B,S,K,H]`."""
        count, current = len(batch_shape) - 1, self.get_decode_state(name)
        parts = []
        for level in range(count):
            prefix = self.get_variable(base_layer.PREFIX_DECODE_CACHE, f"{name}_{level}_pfx")
            prefix = jnp.expand_dims(prefix, range(level + 1, count + 1))
            parts.append(jnp.broadcast_to(prefix, batch_shape + prefix.shape[count + 1 :]))
        state = jnp.concatenate([*parts, current], axis=count + 1)
        state = state.reshape(-1, *state.shape[count + 1 :])
        return state if state.ndim == 4 else state[:, :, None]
