"""One call, from its checked arguments and the choice of a backend to its output."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from praxis_cudnn_attn.attention import distance, masks, selection, vjp
from praxis_cudnn_attn.attention.backends import stock
from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.attention.kernels import per_row
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.attention.options import Options
from praxis_cudnn_attn.attention.parallel import partitioning
from praxis_cudnn_attn.attention.parallel.plan import ShardingPlan
from praxis_cudnn_attn.attention.selection import Caller, Choice
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.attention.types import (
    Formula,
    KeyRows,
    Operands,
    Problem,
    QueryRows,
    Refusal,
)


class Inputs(NamedTuple):
    """A caller's arrays."""

    query: QueryRows
    key: KeyRows
    value: KeyRows
    bias: Float[Array, "#B #N #T #S"] | DistanceBias | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionPlan:
    """A call whose backend has been chosen. A layer looks at the choice before it runs the plan."""

    inputs: Inputs
    mask: Mask
    choice: Choice = dataclasses.field(metadata={"static": True})
    sharding_plan: ShardingPlan | None = dataclasses.field(metadata={"static": True})

    @classmethod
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
        inputs = checked_inputs(inputs)
        batch, q_len, heads, head_dim = inputs.query.shape
        _, kv_len, kv_heads, _ = inputs.key.shape
        given, bias, terms = mask, inputs.bias, None
        mask = analysis.inherited(masks.canonical(given, batch, heads, q_len, kv_len), given)
        if isinstance(bias, DistanceBias):
            terms = distance.Terms(bias.table is not None, bias.slopes is not None)
            if bias.q_positions is None and given.q_offset is not None:
                bias = dataclasses.replace(bias, q_positions=masks.positions(given, q_len))
                inputs = inputs._replace(bias=bias)
        dtype, target = options.attention_dtype, current_target()
        problem = Problem(
            target, batch, q_len, kv_len, heads, kv_heads, head_dim,
            dtype=jnp.result_type(*inputs[:3]) if dtype is None else jnp.dtype(dtype),
            mask=jax.tree.map(_shape_of, analysis.forgotten(mask)),
            has_bias=bias is not None and terms is None,
            distance_terms=terms,
            formula=formula,
            options=options,
            full_float32=target.multiplies_full_float32(),
        )  # fmt: skip
        if 0 in inputs.query.shape + inputs.key.shape:
            empty = Refusal("an input is empty", "nothing needs changing")
            caller = dataclasses.replace(caller, needs_stock=[empty])
        sharding_plan = None
        if options.backend != "stock" and not caller.needs_stock:
            sharding_plan = ShardingPlan.create(sharding, problem)
        if sharding_plan:
            problem = sharding_plan.on_one_device(problem)
        choice = selection.choose(problem, caller)
        if sharding_plan and choice.is_fused:
            choice = dataclasses.replace(choice, route=sharding_plan.route)
        selection.report(choice, caller, mask)
        return cls(inputs, mask, choice, sharding_plan)

    @property
    def has_dropout(self) -> bool:
        return self.choice.problem.formula.dropout_rate > 0

    def run(
        self,
        dropout_key: Array | None,
        *,
        zero_fully_masked: bool,
        fully_masked_value: Float[Array, "#B #T K H"] | None = None,
    ) -> QueryRows:
        """The output. A query that sees nothing gives `fully_masked_value`, or the values' mean."""
        problem, mask, value = self.choice.problem, self.mask, self.inputs.value
        operands = self._operands().map_rows(lambda rows: rows.astype(problem.dtype))
        if mask.kv_padding is not None:
            operands = operands.without_keys(mask.kv_padding)
        dropout_key = dropout_key if self.has_dropout else None
        if self.choice.is_fused:
            out, empty = vjp.attend(self.choice, self.sharding_plan, operands, mask, dropout_key)
        else:
            out, empty = stock.attend(problem, mask, operands, dropout_key)
        out = out.astype(jnp.result_type(*self.inputs[:3]))
        # An extra logit takes all of the weight of a query that sees nothing, which then gives 0.
        gives_zero = zero_fully_masked or problem.formula.extra_logit is not None
        if gives_zero or masks.sees_itself(mask, *operands.lengths):
            return out
        # The gradient of the mean sums over queries, which is too coarse in 16 bits.
        wide = jnp.promote_types(out.dtype, jnp.float32)
        if fully_masked_value is None:
            fully_masked_value = jnp.mean(value.astype(wide), axis=1, keepdims=True)
        for_each_head = jnp.repeat(fully_masked_value, out.shape[2] // value.shape[2], axis=2)
        return jnp.where(per_row(empty), for_each_head.astype(wide), out).astype(out.dtype)

    def shares(self) -> dict[str, Array]:
        """The share of this call that each backend runs, on this data, over all devices."""
        if not self.choice.is_fused:
            return {self.choice.backend: jnp.float32(1)}
        operands = self._operands().map_rows(lambda rows: rows.astype(self.choice.problem.dtype))
        operands = jax.lax.stop_gradient(operands)
        return partitioning.shares(self.choice, self.sharding_plan, operands, self.mask)

    def documents_a_row(self) -> Array:
        """The mean. A run of padding that sees itself is a document too."""
        extent = *self.inputs.query.shape[:2], self.inputs.key.shape[1]
        if not masks.arrays(self.mask):
            return jnp.float32(1)
        # Read as causal, the queries of a document need only start at the same key.
        documents = analysis.documents(
            self.mask, extent, causal=self.mask.causal or self.mask.dense is not None
        )
        return documents.count.astype(jnp.float32).mean()

    def _operands(self) -> Operands:
        query, key, value, bias = self.inputs
        if not isinstance(bias, DistanceBias):
            return Operands(query, key, value, bias)
        (batch, q_len, heads, _), kv_len = query.shape, key.shape[1]
        if not self.choice.problem.distance_terms:
            return Operands(query, key, value, bias.to_dense(q_len, kv_len))
        parts = distance.for_kernel(bias, (batch, heads, q_len, kv_len))
        return Operands(query, key, value, None, *parts)


def _shape_of(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def checked_inputs(inputs: Inputs) -> Inputs:
    """The inputs as JAX arrays, with a bias that is full along T and S. Raises on a misfit."""
    query, key, value = (jnp.asarray(rows) for rows in inputs[:3])
    shapes = f"got query {query.shape}, key {key.shape} and value {value.shape}"
    same_rows_and_head_size = query.shape[::3] == key.shape[::3]
    if not (query.ndim == key.ndim == 4 and key.shape == value.shape and same_rows_and_head_size):
        raise ValueError(f"Expected query [B,T,N,H], and key and value [B,S,K,H]; {shapes}.")
    if query.shape[2] % key.shape[2]:
        raise ValueError(f"Expected the key heads K to divide the query heads N; {shapes}.")
    full, bias = (query.shape[0], query.shape[2], query.shape[1], key.shape[1]), inputs.bias
    if isinstance(bias, Mask):
        raise TypeError("Expected an array or a DistanceBias as the bias, got a Mask. Pass mask=.")
    if isinstance(bias, DistanceBias):
        rows = checked_inputs(Inputs(query, key, value))
        return rows._replace(bias=distance.checked(bias, *full))
    bias = None if bias is None else jnp.asarray(bias)
    for name, array in zip(inputs._fields, (query, key, value, bias), strict=True):
        if array is not None and not jnp.issubdtype(array.dtype, jnp.floating):
            raise ValueError(f"Expected a floating-point {name}, got {array.dtype}. Cast it.")
    if bias is None:
        return Inputs(query, key, value)
    shape = (1,) * (4 - bias.ndim) + bias.shape
    if len(shape) > 4 or any(size not in (1, most) for size, most in zip(shape, full, strict=True)):
        raise ValueError(
            f"Expected a bias that broadcasts to [B,N,T,S] = {full}, got {bias.shape}."
        )
    return Inputs(query, key, value, jnp.broadcast_to(bias, shape[:2] + full[2:]))
