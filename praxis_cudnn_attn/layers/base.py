"""What all fused layers share: their options, and the bridge to the plain function."""

import dataclasses
from typing import TYPE_CHECKING, Any

from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from praxis import base_layer, pax_fiddle
from praxis.layers import (
    base_ops,
    stochastics,
)

from praxis_cudnn_attn.attention import options
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.parallel import meshes
from praxis_cudnn_attn.attention.plan import AttentionPlan
from praxis_cudnn_attn.attention.selection import Caller
from praxis_cudnn_attn.attention.types import Formula, Operands, Refusal
from praxis_cudnn_attn.layers import praxis_masks

# A mixin that was itself a Praxis layer would reset the sharding fields of the other base.
if TYPE_CHECKING:

    class LayerMixin(base_layer.BaseLayer): ...
else:
    LayerMixin = object

# Steps of the stock computation that a fused kernel replaces without calling.
_REPLACED_METHODS = (
    "_atten_context",
    "_atten_logits",
    "_cap_logits",
    "_log_softmax_with_extra_logit",
)


# What to change when a backend declines, in Praxis's own settings, by `Refusal.about`.
REMEDIES = {
    "bfloat16": "set fprop_dtype, or the layer's attention_dtype, to jnp.bfloat16",
    "bias": "remove relative_bias_tpl",
    "dropout": "set atten_dropout_prob to 0, and the stack's dropout_prob, which it inherits",
    "logit_cap": "set atten_logit_cap=0",
    "window": "set right_context=0",
}

_OptionFields: Any = dataclasses.make_dataclass(
    "_OptionFields",
    [(field.name, field.type, field.default) for field in options.FIELDS],
    eq=False,
    repr=False,
    module=__name__,
)


class FusedAttention(_OptionFields, LayerMixin):
    """What every fused layer has: a field for each of `Options`, and no variable or child."""

    def _plan(
        self,
        operands: Operands,
        mask: Mask,
        *,
        scale: float,
        dropout_rate: float,
        placement: NamedSharding | None,
        needs_stock: Refusal | None = None,
    ) -> AttentionPlan:
        """Chooses the backend. `needs_stock` is this layer's own reason, if any, to stay stock."""
        cap = max(self.atten_logit_cap or 0, 0)  # to Praxis, a negative cap is none
        extra_logit = getattr(self, "attention_extra_logit", None)
        return AttentionPlan.create(
            operands,
            mask,
            Formula.of(scale, cap, extra_logit, dropout_rate),
            options.Options(**{field.name: getattr(self, field.name) for field in options.FIELDS}),
            placement,
            Caller("/".join(self.path) or self.name or type(self).__name__, REMEDIES, needs_stock),
        )

    def _placement(self, blnh: Any) -> NamedSharding | None:
        """Where the layer's annotation puts its queries, if it has one and there is a mesh."""
        mesh = meshes.ambient_mesh()
        if mesh is None or blnh is None:
            return None
        names = self.mesh_axis_names or mesh.axis_names
        spec: PartitionSpec = base_layer.maybe_transpose_mesh_axes(
            base_layer.to_partition_spec(blnh, names)
        )
        return NamedSharding(mesh, spec)

    def _overridden(self, hook: str = "_dot_atten") -> Refusal | None:
        """Whether a subclass has changed a step that a fused kernel would skip."""
        lineage = type(self).__mro__
        ours = [cls for cls in lineage if cls.__module__.startswith(f"{__package__}.")]
        known = {base for cls in ours for base in cls.__mro__}
        for place, cls in enumerate(lineage):
            # An override of the hook itself is skipped only if it comes after the fused one.
            names = _REPLACED_METHODS + (hook,) * (place > lineage.index(ours[0]))
            if cls not in known and (name := next((n for n in names if n in vars(cls)), None)):
                return Refusal(
                    f"{cls.__name__} overrides {name}, which a fused kernel would skip",
                    "use backend='stock'",
                )
        return None


class FusedEinsumAttention(FusedAttention):
    """For the layers that have `qk_einsum`, `pv_einsum` and `atten_dropout` children."""

    def _dot_atten_one_step(
        self,
        query: Array,
        key_state_name: str,
        value_state_name: str,
        atten_mask: Array,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """One query has no matrix to save, so a decoding step is Praxis's own."""
        mask = praxis_masks.widened(atten_mask)
        return super()._dot_atten_one_step(
            query, key_state_name, value_state_name, mask, *args, **kwargs
        )

    def _dropout_rate(self) -> float:
        active = not self.do_eval or getattr(self.dropout_tpl, "dropout_at_eval", False)
        return float(self.atten_dropout_prob) if active else 0.0

    def _dropout_key(self, plan: AttentionPlan) -> Array | None:
        return self.atten_dropout.next_prng_key() if plan.has_dropout else None

    def _customisation(self) -> Refusal | None:
        """Anything that changes the maths in a place that a fused kernel would skip."""
        for name in ("qk_einsum_tpl", "pv_einsum_tpl"):
            if (einsum := pax_fiddle.get_callable(getattr(self, name))) is not base_ops.EinsumOp:
                return Refusal(
                    f"{name} is {einsum.__name__}, which a fused kernel would skip",
                    "use the default einsum, or backend='stock'",
                    changes_maths=True,
                )
        dropout = self.dropout_tpl
        if self._dropout_rate() and (
            pax_fiddle.get_callable(dropout) is not stochastics.Dropout
            or dropout.noise_shape
            or dropout.noise_shape_broadcast_dims
        ):
            return Refusal(
                "dropout_tpl is not plain dropout of each probability",
                "use the default dropout_tpl, or backend='stock'",
                changes_maths=True,
            )
        return self._overridden()
