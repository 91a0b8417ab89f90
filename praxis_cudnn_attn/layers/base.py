"""What all fused layers share: their options, and the bridge to the plain function."""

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

# A mixin that was itself a Praxis layer would reset the sharding fields of the other base.
if TYPE_CHECKING:

    class LayerMixin(base_layer.BaseLayer): ...
else:
    LayerMixin = object

SHARE_SUMMARY, DOCUMENTS_SUMMARY = "share_on_", "documents_a_row"

# What to change when a backend declines, in Praxis's own settings, by `Refusal.about`.
REMEDIES: dict[Topic, str] = {
    "dtype": "set fprop_dtype, or the layer's attention_dtype, to jnp.bfloat16",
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
    """What every fused layer has: a field for each of `Options`, and no variable or child.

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
        where = kwargs.get("segment_pos"), kwargs.get("time_step")
        with functions.made(self, query_vec, *where, kwargs.get("is_cross_attention", False)):
            return super().extend_step(query_vec, *args, **kwargs)

    def _plan(
        self,
        inputs: Inputs,
        given: LayerMask,
        *,
        window: Window | None = None,
        scale: float,
        dropout_rate: float,
        placement: NamedSharding | None,
        needs_stock: Iterable[Refusal] = (),
    ) -> AttentionPlan:
        """Chooses the backend for training and prefill.

        `needs_stock` is this layer's own reasons, if any, to stay stock.
        """
        overrides.note_reached(self)
        needs_stock = list(needs_stock)
        own = functions.taken(self, needs_stock)
        plan = AttentionPlan.create(
            inputs._replace(extra_logit=self._stock_field("attention_extra_logit", None)),
            own.within(masks.within(given.mask, window)),
            Formula.of(scale, self._kernel_cap(), dropout_rate),
            self._kernel_options(),
            placement,
            self._as_caller(needs_stock),
            own.score_mod,
            given.analysis,
        )
        if plan.choice.is_fused and plan.mask.dense is not None:
            plan = plan.analysed_apart()
        self._summarise(plan)
        for reason in self._why_not_linear(plan, inputs.bias) if plan.choice.is_fused else ():
            linearity.report(reason)
        return plan

    def _leaves_to_praxis(self, *plans: AttentionPlan) -> bool:
        """The base class stands for the stock backend, unless it would drop a function."""
        is_fused = any(plan.choice.is_fused for plan in plans)
        return not (is_fused or functions.are_supplied_by(type(self)))

    def _kernel_cap(self) -> float:
        return float(max(self.atten_logit_cap or 0, 0))  # to Praxis, a negative cap is none

    def _kernel_options(self) -> options.Options:
        return options.Options(**{one.name: getattr(self, one.name) for one in options.FIELDS})

    def _as_caller(self, needs_stock: Iterable[Refusal], step: str = "") -> Caller:
        """`step` names a call other than the layer's usual one."""
        name = "/".join(self.path) or self.name or type(self).__name__
        return Caller(f"{name} ({step})" if step else name, REMEDIES, tuple(needs_stock))

    def _why_not_linear(self, plan: AttentionPlan, given_bias: Any) -> Iterator[str]:
        """Each T×S array that the fused kernel is given, with the way to avoid it."""
        name = type(self).__name__
        if plan.mask.dense is not None:
            yield (
                f"{name} is handed a T×S mask of unknown structure. If a class of yours edits the "
                "mask, hand it on untouched. If only tr_atten_tpl is set, convert the whole "
                "config with fuse_attention, or use CudnnAttentionMixin."
            )
        if not plan.choice.problem.has_bias:
            return
        if isinstance(given_bias, DistanceBias):
            remedy = "The log says why" if self.backend == "auto" else "Use backend='auto'"
            yield (
                f"{name} runs on {plan.choice.backend}, which takes its bias by distance only as "
                f"a T×S array. {remedy}."
            )
        elif jnp.ndim(given_bias) > 1 and min(given_bias.shape[-2:]) > 1:
            yield (
                f"{name} is handed its bias as a T×S array. Use Praxis's RelativeBias or a layer "
                "that has `distance_bias`, and hand the bias on untouched: see docs/subclasses.md."
            )

    def _summarise(self, plan: AttentionPlan) -> None:
        """Adds summaries of which kernel this batch ran on, since that depends on its data."""
        if self.is_initializing() or not self.is_mutable_collection(base_layer.SUMMARIES):
            return
        for backend, share in plan.shares().items():
            self.add_summary(f"{SHARE_SUMMARY}{backend}", share)
        if plan.choice.is_fused:
            self.add_summary(DOCUMENTS_SUMMARY, plan.documents_a_row)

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

    def _stock_field(self, name: str, default: Any) -> Any:
        """A field that only some versions of Praxis have. A user's field of that name is not it."""
        stock = (cls for cls in type(self).__mro__ if overrides.is_from_praxis(cls))
        return getattr(self, name) if any(hasattr(cls, name) for cls in stock) else default

    def _overridden(self, *also_replaced: str, method: str = "") -> Iterator[Refusal]:
        """A subclass's overrides of the steps that a fused kernel would skip."""
        ours = next(filter(overrides.is_ours, type(self).__mro__))
        return overrides.skipped(type(self), ours, method or self._replaced_method, also_replaced)


class FusedEinsumAttention(FusedAttention):
    """For the layers that have `qk_einsum`, `pv_einsum` and `atten_dropout` children."""

    def __call__(
        self, query_vec: Array, key_vec: Array, value_vec: Array, atten_mask: Any,
        query_segment_pos: Array | None = None, *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        given = query_vec, key_vec, value_vec, atten_mask, query_segment_pos
        is_cross = functions.is_cross_attention(self, query_vec, key_vec)
        with (
            relative_bias.described(self),
            functions.made(self, query_vec, query_segment_pos, None, is_cross),
        ):
            return super().__call__(*given, *args, **kwargs)

    def _dropout_rate(self) -> float:
        active = not self.do_eval or getattr(self.dropout_tpl, "dropout_at_eval", False)
        return float(self.atten_dropout_prob) if active else 0.0

    def _dropout_key(self, plan: AttentionPlan, shared: Replay) -> Array | None:
        return shared.record(self.atten_dropout, "next_prng_key") if plan.has_dropout else None

    def _custom_steps(self, *also_replaced: str, method: str = "") -> Iterator[Refusal]:
        """Anything that changes the maths in a place that a fused kernel would skip."""
        for name in ("qk_einsum_tpl", "pv_einsum_tpl"):
            if (einsum := pax_fiddle.get_callable(getattr(self, name))) is not base_ops.EinsumOp:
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
        yield from self._overridden(*also_replaced, method=method)
