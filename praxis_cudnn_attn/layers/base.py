"""The base classes of the fused layers, which hold the options and plan each call.

A layer's helper methods are visible to users' subclasses: `fuse_attention` leaves a subclass stock
if it has an attribute with the same name as one of them.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from praxis import base_layer, pax_fiddle
from praxis.layers import base_ops, stochastics

from praxis_cudnn_attn.attention import masks, options
from praxis_cudnn_attn.attention.common import meshes
from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.attention.inputs import Inputs
from praxis_cudnn_attn.attention.masks import Window
from praxis_cudnn_attn.attention.plan import AttentionPlan
from praxis_cudnn_attn.attention.selection import Caller
from praxis_cudnn_attn.attention.types import Formula, Refusal, Topic
from praxis_cudnn_attn.layers import functions, linearity, overrides, relative_bias
from praxis_cudnn_attn.layers.praxis_masks import LayerMask
from praxis_cudnn_attn.layers.replay import Replay

# The base of our mixins is a Praxis layer only to the type checker. A mixin that really was one
# would reset the sharding fields of the class that it is mixed into.
if TYPE_CHECKING:

    class LayerMixin(base_layer.BaseLayer): ...
else:
    LayerMixin = object

SHARE_SUMMARY = "share_on_"  # A backend's name follows.
DOCUMENTS_SUMMARY = "documents_a_row"

# What to change when a backend declines, in Praxis's own settings, by `Refusal.about`.
REMEDIES: dict[Topic, str] = {
    "dtype": "set fprop_dtype, or the layer's attention_dtype, to jnp.bfloat16",
    "bias": "remove relative_bias_tpl",
    "dropout": "set atten_dropout_prob to 0, and the stack's dropout_prob, which it inherits",
    "logit_cap": "set atten_logit_cap=0",
    "window": "set right_context=0",
}

# A dataclass with the fields of `Options`, from which every fused layer inherits them.
_OptionFields: Any = dataclasses.make_dataclass(
    "_OptionFields",
    [(field.name, field.type, field.default) for field in options.FIELDS],
    eq=False,
    repr=False,
    module=__name__,
)


class FusedAttention(_OptionFields, LayerMixin):
    """The base of every fused layer. It adds the fields of `Options`, and no variable or child.

    A subclass may add the methods `make_mask_mod` and `make_score_mod`: see docs/subclasses.md.
    """

    _replaced_method = "_dot_atten"  # the method of the stock class that this one replaces

    def for_all_keys(self, name: str, values: Array) -> Array:
        """Gives a mask or score function a value for each token that a query could see.

        Args:
          name: Tells these values from the layer's others.
          values: `[B,T,…]`, for the tokens of this call.

        Returns:
          `[B,S,…]`, to be indexed by `q_idx` or `kv_idx`. In training and prefill that is `values`.
          While decoding it has those of the earlier tokens too, which the decode state keeps.
        """
        return functions.for_all_keys(self, name, values)

    def extend_step(self, query_vec: Array, *args: Any, **kwargs: Any) -> Any:
        """Runs Praxis's `extend_step`, with the layer's mask and score functions available."""
        with functions.make_for_call(
            self,
            query_vec,
            segment_pos=kwargs.get("segment_pos"),
            time_step=kwargs.get("time_step"),
            is_cross_attention=kwargs.get("is_cross_attention", False),
        ):
            return super().extend_step(query_vec, *args, **kwargs)

    def _plan(
        self,
        inputs: Inputs,
        layer_mask: LayerMask,
        *,
        window: Window | None = None,
        scale: float,
        dropout_rate: float,
        placement: NamedSharding | None,
        needs_stock: Iterable[Refusal] = (),
    ) -> AttentionPlan:
        """Chooses the backend for a call in training or prefill, and returns the plan.

        It also adds the layer's summaries, and reports any T×S array that the kernel is given.

        Args:
          inputs: The queries, keys, values and bias. The layer's extra logit is added here.
          layer_mask: The mask that the layer was called with.
          window: The layer's own window, which applies together with the mask.
          scale: The factor by which the kernel multiplies QKᵀ.
          dropout_rate: The rate for this call, which is 0 if dropout is off.
          placement: The sharding of the queries, if it is known.
          needs_stock: The layer's own reasons, if any, to run Praxis's attention.
        """
        overrides.note_reached(self)
        needs_stock = list(needs_stock)
        layer_functions = functions.take_for_plan(self, needs_stock)
        extra_logit = self._stock_field("attention_extra_logit", None)
        windowed_mask = masks.limit_to_window(layer_mask.mask, window)
        plan = AttentionPlan.create(
            inputs._replace(extra_logit=extra_logit),
            layer_functions.add_to_mask(windowed_mask),
            formula=Formula.from_arguments(scale, self._kernel_cap(), dropout_rate),
            options=self._kernel_options(),
            sharding=placement,
            caller=self._as_caller(needs_stock),
            score_mod=layer_functions.score_mod,
            analysis=layer_mask.analysis,
        )
        if plan.choice.is_fused and plan.mask.dense is not None:
            plan = plan.with_kept_analysis()

        self._summarise(plan)
        if plan.choice.is_fused:
            for reason in self._why_not_linear(plan, inputs.bias):
                linearity.report(reason)
        return plan

    def _leaves_to_praxis(self, *plans: AttentionPlan) -> bool:
        """Returns whether the layer should call Praxis's own method, and not run these plans.

        That method serves as the stock backend. It would drop a mask or score function, so a layer
        that has one runs its plans even if none of them is fused.
        """
        is_fused = any(plan.choice.is_fused for plan in plans)
        return not (is_fused or functions.are_supplied_by(type(self)))

    def _kernel_cap(self) -> float:
        """Returns the cap on the logits, or 0 for none. Praxis ignores a negative cap."""
        return float(max(self.atten_logit_cap or 0, 0))

    def _kernel_options(self) -> options.Options:
        """Collects the layer's option fields into an `Options`."""
        values = {field.name: getattr(self, field.name) for field in options.FIELDS}
        return options.Options(**values)

    def _as_caller(self, needs_stock: Iterable[Refusal], step: str = "") -> Caller:
        """Describes this layer for the choice of a backend, and for the log.

        `step` names the kind of decoding step. It is empty in training and prefill.
        """
        name = "/".join(self.path) or self.name or type(self).__name__
        if step:
            name = f"{name} ({step})"
        return Caller(name, REMEDIES, tuple(needs_stock))

    def _why_not_linear(self, plan: AttentionPlan, bias: Any) -> Iterator[str]:
        """Yields a message for each T×S array that the kernel is given, with a way to avoid it."""
        name = type(self).__name__
        if plan.mask.dense is not None:
            yield (
                f"{name} is handed a T×S mask of unknown structure. If a class of yours edits the "
                "mask, hand it on untouched. If only tr_atten_tpl is set, convert the whole "
                "config with fuse_attention, or use CudnnAttentionMixin."
            )
        if not plan.choice.problem.has_bias:
            return
        if isinstance(bias, DistanceBias):
            remedy = "The log says why" if self.backend == "auto" else "Use backend='auto'"
            yield (
                f"{name} runs on {plan.choice.backend}, which takes its bias by distance only as "
                f"a T×S array. {remedy}."
            )
        elif jnp.ndim(bias) > 1 and min(bias.shape[-2:]) > 1:
            yield (
                f"{name} is handed its bias as a T×S array. Use Praxis's RelativeBias or a layer "
                "that has `distance_bias`, and hand the bias on untouched: see docs/subclasses.md."
            )

    def _summarise(self, plan: AttentionPlan) -> None:
        """Adds summaries of which kernel this batch ran on, since that depends on its data."""
        if self.is_initializing() or not self.is_mutable_collection(base_layer.SUMMARIES):
            return
        for backend, share in plan.backend_fractions().items():
            self.add_summary(f"{SHARE_SUMMARY}{backend}", share)
        if plan.choice.is_fused:
            self.add_summary(DOCUMENTS_SUMMARY, plan.documents_a_row)

    def _placement(self, blnh: Any) -> NamedSharding | None:
        """Turns a `[B,L,N,H]` annotation into a sharding. None if it or the mesh is missing."""
        mesh = meshes.ambient_mesh()
        if mesh is None or blnh is None:
            return None
        names = self.mesh_axis_names or mesh.axis_names
        spec: PartitionSpec = base_layer.maybe_transpose_mesh_axes(
            base_layer.to_partition_spec(blnh, names)
        )
        return NamedSharding(mesh, spec)

    def _stock_field(self, name: str, default: Any) -> Any:
        """Returns a field that only some of Praxis's classes or versions have, or else `default`.

        A field of the same name that only a user's subclass declares is ignored.
        """
        stock_classes = filter(overrides.is_from_praxis, type(self).__mro__)
        is_stock_field = any(hasattr(cls, name) for cls in stock_classes)
        return getattr(self, name) if is_stock_field else default

    def _overrides_need_stock(self, *also_replaced: str, method: str = "") -> Iterator[Refusal]:
        """Yields a refusal for each override in a subclass that a fused kernel would skip.

        Args:
          *also_replaced: Methods that the kernel replaces in this call, beyond the usual ones.
          method: The stock method that is being replaced, if it is not `_replaced_method`.
        """
        ours = next(filter(overrides.is_ours, type(self).__mro__))
        replaced = method or self._replaced_method
        return overrides.skipped_overrides(type(self), ours, replaced, also_replaced)


class FusedEinsumAttention(FusedAttention):
    """The base of the layers that have `qk_einsum`, `pv_einsum` and `atten_dropout` children."""

    def __call__(
        self,
        query_vec: Array,
        key_vec: Array,
        value_vec: Array,
        atten_mask: Any,
        query_segment_pos: Array | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Runs Praxis's `__call__`, so that `_dot_atten` can find the bias and the functions."""
        is_cross = functions.is_cross_attention(self, query_vec, key_vec)
        with (
            relative_bias.describing_bias(self),
            functions.make_for_call(
                self, query_vec, query_segment_pos, is_cross_attention=is_cross
            ),
        ):
            return super().__call__(
                query_vec, key_vec, value_vec, atten_mask, query_segment_pos, *args, **kwargs
            )

    def _dropout_rate(self) -> float:
        """Returns the rate of attention dropout in this call, which is 0 if it is off."""
        is_active = not self.do_eval or getattr(self.dropout_tpl, "dropout_at_eval", False)
        return float(self.atten_dropout_prob) if is_active else 0.0

    def _dropout_key(self, plan: AttentionPlan, replay: Replay) -> Array | None:
        """Draws the key that Praxis's dropout would use, or returns None if there is no dropout."""
        return replay.record(self.atten_dropout, "next_prng_key") if plan.has_dropout else None

    def _customisations_need_stock(
        self, *also_replaced: str, method: str = ""
    ) -> Iterator[Refusal]:
        """Yields a refusal for each custom einsum, dropout or override that a kernel would skip.

        The arguments are those of `_overrides_need_stock`.
        """
        for name in ("qk_einsum_tpl", "pv_einsum_tpl"):
            einsum = pax_fiddle.get_callable(getattr(self, name))
            if einsum is not base_ops.EinsumOp:
                yield Refusal(
                    f"{name} is {einsum.__name__}, which a fused kernel would skip",
                    "use the default einsum",
                    changes_maths=True,
                )
        dropout = self.dropout_tpl
        if self._dropout_rate() and (
            pax_fiddle.get_callable(dropout) is not stochastics.Dropout
            or dropout.noise_shape
            or dropout.noise_shape_broadcast_dims
        ):
            yield Refusal(
                "dropout_tpl is not plain dropout of each probability",
                "use the default dropout_tpl",
                changes_maths=True,
            )
        yield from self._overrides_need_stock(*also_replaced, method=method)
