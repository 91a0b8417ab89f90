"""cuDNN's packed layout: the only part of this backend that uses JAX's private names."""

import dataclasses
import inspect
from typing import Any

import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.attention.backends.cudnn import public_call
from praxis_cudnn_attn.attention.backends.cudnn.slots import Slots
from praxis_cudnn_attn.attention.kernels import Kernel
from praxis_cudnn_attn.attention.types import Grads, Operands, Problem, Result, Saved
from praxis_cudnn_attn.compat.changes import CUDNN
from praxis_cudnn_attn.compat.private import Private, first_missing

FORWARD = Private(CUDNN, "_dot_product_attention_fwd_p")
BACKWARD = Private(CUDNN, "_dot_product_attention_bwd_p")
_LOWERING = Private(CUDNN, "_dot_product_attention_bwd_cuda_lowering")
_LAYOUTS, _MASK_TYPES = Private(CUDNN, "AttentionLayout"), Private(CUDNN, "MaskType")

# The primitives are bound by hand, so a change to what they take must turn packing off.
_KNOWN_ARGUMENTS = (
    "ctx query key value bias q_seqlen kv_seqlen q_offsets kv_offsets page_table_k page_table_v "
    "activation fwd_output grad_output "
    "scale seed dropout_rate variadic_args mask_type layout sliding_window_length"
)
_UNUSED_ARGUMENTS = ("score_mod_name", "score_mod_jaxpr")  # from JAX 0.12


def what_jax_lacks() -> str | None:
    if name := first_missing((FORWARD, BACKWARD, _LOWERING, _LAYOUTS, _MASK_TYPES)):
        return str(name)
    arguments = " ".join(name for name in _arguments() if name not in _UNUSED_ARGUMENTS)
    return None if arguments == _KNOWN_ARGUMENTS else "cuDNN's known arguments"


def _arguments() -> list[str]:
    parameters = inspect.signature(_LOWERING.get()).parameters
    return [name for name, one in parameters.items() if one.kind is not one.VAR_POSITIONAL]


@dataclasses.dataclass
class PackedCall(Kernel):
    """cuDNN's packed layout, which finds each document in place. Only its statistics are by slot.

    JAX has no public call for it, so this binds JAX's two primitives. JAX's own way to them would
    refuse Ampere, compiles slowly, and cannot pool the slots of several rows.
    """

    problem: Problem
    causal: bool
    queries: Slots
    keys: Slots

    def forward(self, operands: Operands) -> Result:
        out, lse = FORWARD.get().bind(
            *self._operands(operands), **self._settings(), is_training=True
        )
        return Result(out, self.queries.in_rows_of(operands.lengths[0]).lse_by_row(lse))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        lse = self.queries.in_rows_of(operands.lengths[0]).lse_by_slot(saved.lse)
        grads = BACKWARD.get().bind(
            *self._operands(operands), lse, saved.out, saved.d_out, **self._settings()
        )
        return Grads(*grads)

    def _operands(self, operands: Operands) -> list[Array]:
        batch = operands.query.shape[0]

        def offsets(slots: Slots, rows: Array) -> Array:
            """cuDNN reads a flat list, counted in elements, that JAX shapes as `[B,slots/B+1]`."""
            _, size, heads, head_dim = rows.shape
            first = jnp.where(slots.length > 0, slots.row * size + slots.start, batch * size)
            first = jnp.pad(first, (0, batch), constant_values=batch * size)
            return (first * heads * head_dim).reshape(batch, -1)

        lengths = [slots.length.reshape(batch, -1) for slots in (self.queries, self.keys)]
        starts = [offsets(self.queries, operands.query), offsets(self.keys, operands.key)]
        absent = jnp.zeros_like(operands.query, shape=(0,))  # the bias, and the two page tables
        return [
            operands.query,
            operands.key,
            operands.value,
            absent,
            *lengths,
            *starts,
            absent,
            absent,
        ]

    def _settings(self) -> dict[str, Any]:
        mask_types, left = _MASK_TYPES.get(), public_call.left_window(self.problem)
        return {
            "scale": self.problem.formula.scale,
            "seed": 0,
            "dropout_rate": 0.0,
            "variadic_args": (False, False),  # no bias, and no gradient for one
            "mask_type": mask_types.PADDING_CAUSAL if self.causal else mask_types.PADDING,
            "layout": _LAYOUTS.get().BTNH.value,
            "sliding_window_length": None if left is None else left + 1,
        } | {name: None for name in _arguments() if name in _UNUSED_ARGUMENTS}
