"""One call, from its checked arguments and the choice of a backend to its output."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from praxis_cudnn_attn.attention import functions, masks, reverse_mode, selection, vjp
from praxis_cudnn_attn.attention.backends import stock
from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.attention.inputs import Inputs, checked
from praxis_cudnn_attn.attention.kernels import pad_to, per_row
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.attention.options import Options
from praxis_cudnn_attn.attention.pairwise import Term
from praxis_cudnn_attn.attention.parallel import partitioning
from praxis_cudnn_attn.attention.parallel.plan import ShardingPlan
from praxis_cudnn_attn.attention.selection import Caller, Choice
from praxis_cudnn_attn.attention.strictness import usual_promotion
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.attention.types import (
    Formula,
    Operands,
    Outputs,
    Problem,
    Refusal,
    Result,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionPlan:
    """A call whose backend has been chosen. A layer looks at the choice before it runs the plan."""

    inputs: Inputs
    mask: Mask
    score_terms: tuple[Term, ...]
    choice: Choice = dataclasses.field(metadata={"static": True})
    sharding_plan: ShardingPlan | None = dataclasses.field(metadata={"static": True})

    @classmethod
    @usual_promotion()
    def create(
        cls,
        inputs: Inputs,
        mask: Mask,
        formula: Formula,
        options: Options,
        sharding: NamedSharding | None,
        caller: Caller,
    ) -> "AttentionPlan":
        """Checks the arguments, chooses the backend and logs the choice. Nothing is computed.

        `sharding` is that of the queries, if the caller knows it.
        """
        inputs = checked(inputs)
        batch, q_len, heads, head_dim = inputs.query.shape
        _, kv_len, kv_heads, value_dim = inputs.value.shape
        given, bias, shape = mask, inputs.bias, (batch, heads, q_len, kv_len)
        if (offset := _known_offset(given)) == 0:
            given = dataclasses.replace(given, q_offset=None)
        mask = analysis.inherited(masks.canonical(given, batch, heads, q_len, kv_len), mask)
        if (
            isinstance(bias, DistanceBias)
            and bias.q_positions is None
            and given.q_offset is not None
        ):
            bias = dataclasses.replace(bias, q_positions=masks.positions(given, q_len))
            inputs = inputs._replace(bias=bias)
        dtype = jnp.result_type(*inputs[:3])
        if options.attention_dtype is not None:
            dtype = jnp.dtype(options.attention_dtype)
        score_dtype = jnp.promote_types(dtype, jnp.float32)
        score_function, score_terms = functions.for_scores(bias, shape, score_dtype)
        formula = dataclasses.replace(
            formula, has_extra_logit=inputs.extra_logit is not None, score_function=score_function
        )
        problem = Problem(
            current_target(), batch, q_len, kv_len, heads, kv_heads, head_dim, dtype,
            mask=jax.tree.map(_shape_of, analysis.forgotten(mask)),
            has_bias=bias is not None and not functions.is_compact(bias, shape),
            has_compact_bias=functions.is_compact(bias, shape),
            formula=formula,
            options=options,
            value_dim=None if value_dim == head_dim else value_dim,
            known_offset=offset or None,
            precision=jax.config.jax_default_matmul_precision,
        )  # fmt: skip
        if 0 in inputs.query.shape + inputs.key.shape:
            empty = Refusal("an input is empty")
            caller = dataclasses.replace(caller, needs_stock=[empty])
        sharding_plan = None
        if options.backend != "stock" and not caller.needs_stock:
            sharding_plan = ShardingPlan.create(sharding, problem)
        if sharding_plan:
            problem = sharding_plan.on_one_device(problem)
        choice = selection.choose(problem, caller)
        if sharding_plan and choice.is_fused:
            choice = dataclasses.replace(choice, across_devices=sharding_plan.route)
        selection.report(choice, caller, mask)
        return cls(inputs, mask, score_terms, choice, sharding_plan)

    @property
    def has_dropout(self) -> bool:
        return self.choice.problem.formula.dropout_rate > 0

    def run(
        self,
        dropout_key: Array | None,
        *,
        zero_fully_masked: bool,
        fully_masked_value: Float[Array, "#B #T K V"] | None = None,
    ) -> Outputs:
        """The output. A query that sees nothing gives `fully_masked_value`, or the values' mean."""
        return self.result(dropout_key, zero_fully_masked, fully_masked_value).out

    @usual_promotion()
    def result(
        self,
        dropout_key: Array | None,
        zero_fully_masked: bool,
        fully_masked_value: Array | None = None,
    ) -> Result:
        """As `run`, with the log-sum-exp of the keys, which leaves out the extra logit."""
        problem, mask, operands = self.choice.problem, self.mask, self._operands()
        value, extra = self.inputs.value, self.inputs.extra_logit
        if mask.kv_padding is not None:
            operands = operands.without_keys(mask.kv_padding)
        key = dropout_key if self.has_dropout else None
        if self.choice.is_fused:
            extra = None if extra is None else extra.astype(jnp.float32)
            operands, extra = jax.tree.map(reverse_mode.only, (operands, extra))
            out, lse = vjp.attend(self.choice.route, self.sharding_plan, operands, mask, extra, key)
        else:
            out, lse = stock.attend(problem, analysis.forgotten(mask), operands, extra, key)
        out = out[..., : value.shape[3]].astype(jnp.result_type(*self.inputs[:3]))
        # An extra logit takes all of the weight of a query that sees nothing, which then gives 0.
        gives_zero = zero_fully_masked or isinstance(self.inputs.extra_logit, np.ndarray)
        if gives_zero or value.shape[1] == 0 or masks.sees_itself(mask, *operands.lengths):
            return Result(out, lse)
        # The gradient of the mean sums over queries, which is too coarse in 16 bits.
        wide = jnp.promote_types(out.dtype, jnp.float32)
        if fully_masked_value is None:
            fully_masked_value = jnp.mean(value.astype(wide), axis=1, keepdims=True)
        for_each_head = jnp.repeat(fully_masked_value, out.shape[2] // value.shape[2], axis=2)
        is_empty = jnp.isneginf(lse.peak)
        if extra is not None:  # it may be minus infinity, which means none
            is_empty &= jnp.isneginf(extra)[:, None]
        filled = jnp.where(per_row(is_empty), for_each_head.astype(wide), out)
        return Result(filled.astype(out.dtype), lse)

    def shares(self) -> dict[str, Array]:
        """The share of this call that each backend runs, on this data, over all devices."""
        if not self.choice.is_fused:
            return {self.choice.backend: jnp.float32(1)}
        operands = jax.lax.stop_gradient(self._operands())
        return partitioning.shares(self.choice.route, self.sharding_plan, operands, self.mask)

    def documents_a_row(self) -> Array:
        """The mean. A run of padding that sees itself is a document too."""
        extent = Operands(*self.inputs[:3]).extent
        if not masks.arrays(self.mask):
            return jnp.float32(1)
        # Read as causal, the queries of a document need only start at the same key.
        documents = analysis.documents(
            self.mask, extent, causal=self.mask.causal or self.mask.dense is not None
        )
        return documents.count.astype(jnp.float32).mean()

    def _operands(self) -> Operands:
        """In the dtype, head size and kind of bias that the chosen backend takes."""
        problem, bias = self.choice.problem, self.inputs.bias
        query, key, value = (
            pad_to(rows.astype(problem.dtype), {3: size})
            for rows, size in zip(
                self.inputs[:3], (problem.head_dim,) * 2 + (problem.value_size,), strict=True
            )
        )
        square = None
        if bias is not None and problem.has_bias:
            square = functions.as_array(bias, query.shape[1], key.shape[1])
        score_terms = self.score_terms if problem.formula.score_function else ()
        return Operands(query, key, value, square, score_terms)


def _shape_of(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _known_offset(mask: Mask) -> int | None:
    if mask.q_offset is None or any(
        isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(mask.q_offset)
    ):
        return None
    values = np.unique(mask.q_offset)
    return int(values[0]) if len(values) == 1 else None
