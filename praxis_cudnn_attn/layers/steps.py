"""Fuses an `extend_step` of several tokens, by which a prompt is prefilled in chunks."""

import functools
import logging
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array
from praxis import base_layer

from praxis_cudnn_attn.attention.inputs import Inputs
from praxis_cudnn_attn.attention.log import log_once
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.selection import BackendError
from praxis_cudnn_attn.attention.types import Refusal
from praxis_cudnn_attn.layers import overrides, praxis_masks
from praxis_cudnn_attn.layers.probabilities import UnavailableProbabilities
from praxis_cudnn_attn.layers.replay import Replay

if TYPE_CHECKING:
    from praxis_cudnn_attn.layers.base import FusedEinsumAttention as _Fused
else:
    _Fused = object

_HIDES_WHEN_ADDED = -9000  # Praxis hides a key by adding -10,000, which 16 bits round


class FusedChunks(_Fused):
    """For the classes whose stock `extend_step` takes several tokens."""

    _adds_its_mask = False  # whether the stock step adds its mask, where others only test it

    def _dot_atten_one_step(
        self, query: Array, key_state_name: str, value_state_name: str, atten_mask: Any,
        relative_bias: Array | None = None, time_step: Array | None = None,
    ) -> Any:  # fmt: skip
        # Each lazily broadcast prefix adds a batch axis.
        batch_shape = query.shape[: 1 + getattr(self, "_broadcast_prefixes_count", 0)]
        names = key_state_name, value_state_name
        step = functools.partial(super()._dot_atten_one_step, query, *names)
        if query.ndim != len(batch_shape) + 3:
            return step(atten_mask, relative_bias, time_step)

        shared = Replay()
        queries = query if query.ndim == 4 else query.reshape(-1, *query.shape[-3:])
        key, value = (self._whole_state(name, batch_shape) for name in names)
        is_array = isinstance(atten_mask, jax.Array | np.ndarray)
        is_additive = self._adds_its_mask and is_array
        differs_by_head = is_array and atten_mask.shape[1] > 1
        reasons = list(self._custom_steps("_dot_atten_one_step_from_qkv"))
        if relative_bias is not None or differs_by_head:
            reasons.append(Refusal("it has a bias, or a mask for each head", "pass neither"))

        def stock_step() -> Any:
            dense = atten_mask if is_array else praxis_masks.to_praxis(atten_mask, queries, key)
            with shared.replaying():
                return step(dense, relative_bias, time_step)

        def warn_and_run_stock(reason: object) -> Any:
            # A named backend is a demand on training and prefill, so this is no error.
            log_once(logging.WARNING, f"A chunk of extend_step builds T×S logits: {reason}")
            return stock_step()

        if reasons:
            return warn_and_run_stock(reasons[0])
        mask = praxis_masks.from_praxis(atten_mask, queries, key)
        blnh = self.activation_split_dims_mapping.blnh if self.mesh_axis_names else None
        try:
            plan = self._plan(
                Inputs(shared.record(self, "_scale_query", queries), key, value),
                Mask(dense=atten_mask > _HIDES_WHEN_ADDED) if is_additive else mask,
                scale=1.0,  # Praxis's step ignores `scale_logits_by_head_dims`
                dropout_rate=0.0,
                # A chunk is short, so it is sharded by batch and heads alone.
                placement=self._placement(blnh and [blnh[0], None, *blnh[2:]]),
                step="a chunk of extend_step",
            )
        except BackendError as error:
            return warn_and_run_stock(error)
        if not plan.choice.is_fused:
            return warn_and_run_stock("its backend is stock.")
        zero = self._stock_field("zero_fully_masked", False) and not self._adds_its_mask
        encoded = plan.run(None, zero_fully_masked=zero)
        if is_additive:
            # Stock adds any other value to the logits. The kernel does not, so fail visibly.
            is_bias = (atten_mask >= _HIDES_WHEN_ADDED) & (atten_mask != 0)
            encoded = jnp.where(jnp.any(is_bias), jnp.nan, encoded)
        # Praxis's `extend_step` drops the probabilities, so only a subclass could read them.
        probs = UnavailableProbabilities() if overrides.is_ours(type(self)) else stock_step()[1]
        return encoded.reshape(query.shape), probs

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
