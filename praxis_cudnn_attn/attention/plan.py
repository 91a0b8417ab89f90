"""One call, from its checked arguments and the choice of a backend to its output."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float

from praxis_cudnn_attn.attention import as_functions, masks, selection, vjp
from praxis_cudnn_attn.attention.backends import stock
from praxis_cudnn_attn.attention.common import remat
from praxis_cudnn_attn.attention.common.strictness import usual_promotion
from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.attention.functions.pairwise import Term
from praxis_cudnn_attn.attention.inputs import Inputs, checked
from praxis_cudnn_attn.attention.kernels import finite_or_zero, mean_of_values, pad_to
from praxis_cudnn_attn.attention.kv_cache import Tokens
from praxis_cudnn_attn.attention.masks import Mask, ranges
from praxis_cudnn_attn.attention.masks.analysis import Analysis, analyse
from praxis_cudnn_attn.attention.options import Options
from praxis_cudnn_attn.attention.parallel import partitioning
from praxis_cudnn_attn.attention.parallel.per_device import PassInputs
from praxis_cudnn_attn.attention.parallel.sharding_plan import ShardingPlan
from praxis_cudnn_attn.attention.selection import Caller, Choice
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.attention.types import (
    Formula,
    Operands,
    Outputs,
    Problem,
    Refusal,
    Result,
)
from praxis_cudnn_attn.attention.vjp import Additions


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionPlan:
    """A call whose backend has been chosen. A layer looks at the choice before it runs the plan."""

    inputs: Inputs
    mask: Mask
    analysis: Analysis | None  # of the mask, if the caller has made it
    score_terms: tuple[Term, ...]
    mask_terms: tuple[Term, ...]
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
        score_mod: Callable[..., Any] | None = None,
        analysis: Analysis | None = None,
    ) -> "AttentionPlan":
        """Checks the arguments, chooses the backend and logs the choice. Nothing is computed.

        `sharding` is that of the queries, if the caller knows it. `analysis` is that of `mask`, but
        for its window and its function.
        """
        inputs = checked(inputs)
        batch, heads, q_len, kv_len = shape = inputs.shape
        _, page_size, kv_heads, head_dim = inputs.key.shape
        given, bias, value_dim = mask, inputs.bias, inputs.value_size
        if (offset := _known_offset(given)) == 0:
            given = dataclasses.replace(given, q_offset=None)
        mask = dataclasses.replace(masks.canonical(given, *shape), mask_mod=None)
        if analysis is not None and _outline(mask) != _outline(given):
            analysis = None  # as when a window that ends at the query has made the mask causal
        if (
            isinstance(bias, DistanceBias)
            and bias.q_positions is None
            and given.q_offset is not None
        ):
            bias = dataclasses.replace(bias, q_positions=masks.positions(given, q_len))
            inputs = inputs._replace(bias=bias)
        dtype = inputs.dtype
        if options.attention_dtype is not None:
            dtype = jnp.dtype(options.attention_dtype)
        score_dtype = jnp.promote_types(dtype, jnp.float32)
        score_function, closed_over = as_functions.for_scores(
            bias, score_mod, given, shape, score_dtype
        )
        mask_function, mask_terms = as_functions.for_mask(given, shape)
        formula = dataclasses.replace(
            formula,
            has_extra_logit=inputs.extra_logit is not None,
            score_function=score_function,
            mask_function=mask_function,
        )
        problem = Problem(
            current_target(), batch, q_len, kv_len, heads, kv_heads, head_dim, dtype,
            mask=jax.tree.map(_shape_of, mask),
            has_bias=bias is not None and not as_functions.is_compact(bias, shape),
            has_compact_bias=score_mod is None and as_functions.is_compact(bias, shape),
            formula=formula,
            options=options,
            value_dim=None if value_dim == head_dim else value_dim,
            known_offset=offset or None,
            precision=jax.config.jax_default_matmul_precision,
            page_size=0 if inputs.cache.page_table is None else page_size,
            serving=inputs.cache.serving,
            cache_dtypes=(inputs.key.dtype, getattr(inputs.value, "dtype", None)),
            bias_dtype=None if bias is None else getattr(bias, "dtype", jnp.dtype(jnp.float32)),
        )  # fmt: skip
        if 0 in (*shape, head_dim):
            empty = Refusal("an input is empty")
            caller = dataclasses.replace(caller, needs_stock=[empty])
        sharding_plan = None
        if options.backend != "stock" and not caller.needs_stock:
            sharding_plan = ShardingPlan.create(sharding, inputs, problem)
        on_one_device = sharding_plan.on_one_device(problem) if sharding_plan else problem
        choice = selection.choose(on_one_device, caller)
        if sharding_plan and choice.is_fused:
            choice = dataclasses.replace(choice, across_devices=sharding_plan.route)
        selection.report(choice, caller, mask)
        score_terms: tuple[Term, ...] = ()
        if function := choice.problem.formula.score_function:
            seen = functools.partial(stock.allowed, formula, mask, (q_len, kv_len), mask_terms)
            score_terms = function.terms(closed_over, shape, None if choice.is_fused else seen)
        return cls(inputs, mask, analysis, score_terms, mask_terms, choice, sharding_plan)

    def analysed_apart(self) -> "AttentionPlan":
        """Analyses the mask now, in steps that depend on nothing else, and that remat keeps.

        JAX then moves them out of a differentiated scan, so that all layers and passes share them.
        """
        return dataclasses.replace(self, analysis=remat.kept(self._analysis()))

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
        unused_queries: Bool[Array, "B T"] | None = None,
    ) -> Result:
        """As `run`, with the log-sum-exp of the keys, which leaves out the extra logit."""
        route, operands, extra = self.choice.route, self._operands(), self.inputs.extra_logit
        problem, value_dim = route.problem, self.inputs.value_size
        key = dropout_key if self.has_dropout else None
        # An extra logit takes all of the weight of a query that sees nothing, which then gives 0.
        gives_zero = zero_fully_masked or isinstance(extra, np.ndarray) or problem.kv_len == 0
        may_be_empty = problem.formula.mask_function or not masks.sees_itself(
            self.mask, *operands.lengths
        )
        if tokens := self._tokens:
            unused_queries = tokens.is_unused[None]
        is_filled, given = may_be_empty and not gives_zero, fully_masked_value
        if is_filled and given is None and self._leaves_the_mean_to_the_route:
            route, is_filled = dataclasses.replace(route, gives_the_mean=True), False
        if is_filled and given is None and not (route.is_fused and route.reads_cache_in_place):
            given = self._mean_of_all_values(operands)
        floats = extra, self._for_each_head(given) if is_filled else None
        if route.is_fused:
            floats = jax.tree.map(lambda array: array.astype(jnp.float32), floats)
            operands, floats = jax.tree.map(vjp.for_reverse_mode_only, (operands, floats))
        additions = Additions(*floats, unused_queries)

        if route.is_fused:
            inputs = PassInputs(operands, self.mask, self.analysis)
            result = vjp.attend(route, self.sharding_plan, inputs, additions, key)
        else:
            result = stock.attend(problem, self.mask, operands, extra, key)
            result = vjp.filled(result, additions)
        if is_filled and given is None:
            mean = self._mean_of_a_cache(operands, vjp.gives_nothing(result.lse, extra))
            result = vjp.filled(result, additions._replace(if_empty=self._for_each_head(mean)))
        out = result.out[..., :value_dim].astype(self.inputs.dtype)
        return Result(out, result.lse)

    @property
    def _leaves_the_mean_to_the_route(self) -> bool:
        """A route knows no extra logit, and gets the values after any cast, which may overflow."""
        route, inputs = self.choice.route, self.inputs
        if inputs.extra_logit is not None or not route.can_skip_the_mean:
            return False
        return route.problem.dtype != jnp.float16 or inputs.dtype == jnp.float16

    @property
    def _tokens(self) -> Tokens | None:
        starts = self.inputs.cache.query_starts
        return None if starts is None else Tokens.of(starts, self.inputs.query.shape[1])

    def _for_each_head(self, value: Array | None) -> Array | None:
        """In float32 at least, since its gradient sums over the queries."""
        if value is None:
            return None
        if tokens := self._tokens:
            value = value[tokens.row, 0][None]
        wide = value.astype(jnp.promote_types(value.dtype, jnp.float32))
        repeated = jnp.repeat(wide, self.inputs.query.shape[2] // value.shape[2], axis=2)
        return pad_to(repeated, {3: self.choice.problem.value_size})

    def _mean_of_all_values(self, operands: Operands) -> Array:
        return mean_of_values(operands._replace(value=self.inputs.value).as_plain_rows().value)

    def _mean_of_a_cache(self, operands: Operands, is_empty: Bool[Array, "#B N T"]) -> Array:
        """A mean is attention with a scale of 0, and the kernel skips the rows that need none.

        Skipping the call with a conditional would make the host wait at every layer.
        """
        route, rows = self.choice.route, self._rows_with_an_empty_query(is_empty, operands)
        mask = Mask(kv_lengths=rows.astype(jnp.int32) * route.problem.kv_len)
        problem = dataclasses.replace(
            route.problem,
            q_len=1,
            mask=jax.tree.map(_shape_of, mask),
            formula=Formula(scale=0.0),
            has_bias=False,
            serving=route.problem.serving._replace(is_mixed=False),
        )
        query = jnp.zeros_like(operands.query, shape=(rows.shape[0], 1, *operands.query.shape[2:]))
        cache = dataclasses.replace(operands.cache, query_starts=None)
        plain = Operands(query, jax.lax.stop_gradient(operands.key), operands.value, cache=cache)
        route = route.with_problem(problem)
        result = vjp.attend(route, self.sharding_plan, PassInputs(plain, mask), Additions(), None)
        return finite_or_zero(result.out)

    def _rows_with_an_empty_query(self, is_empty: Array, operands: Operands) -> Bool[Array, " B"]:
        """The mask is asked if it can tell, since on a mesh asking every head is an all-reduce."""
        tokens = self._tokens
        if self._mask_tells_the_empty_queries:
            by_query = ~self._analysis().key_ranges(self.mask).live
            by_query = tokens.picked(by_query, axis=1) if tokens else by_query
        else:
            by_query = is_empty.any(axis=1)
        if tokens is None:
            return by_query.any(axis=1)
        is_needed = by_query[0] & ~tokens.is_unused
        return jnp.zeros(operands.extent[0], bool).at[tokens.row].max(is_needed)

    @property
    def _mask_tells_the_empty_queries(self) -> bool:
        mask, problem = self.mask, self.choice.problem
        # A bias of minus infinity hides a key too.
        has_more = (
            problem.formula.mask_function or problem.formula.score_function or problem.has_bias
        )
        differs_by_head = mask.dense is not None and mask.dense.shape[1] > 1
        window_may_be_in_a_hole = mask.window and not masks.parts(mask) <= ranges.WITHOUT_HOLES
        return not (has_more or differs_by_head or window_may_be_in_a_hole)

    def shares(self) -> dict[str, Array]:
        """The share of this call that each backend runs, on this data, over all devices."""
        if not self.choice.is_fused:
            return {self.choice.backend: jnp.float32(1)}
        operands = jax.lax.stop_gradient(self._operands())
        inputs = PassInputs(operands, self.mask, self.analysis)
        return partitioning.shares(self.choice.route, self.sharding_plan, inputs)

    def documents_a_row(self) -> Array:
        """The mean. A run of padding that sees itself is a document too."""
        if not masks.arrays(self.mask):
            return jnp.float32(1)
        # Read as causal, the queries of a document need only start at the same key.
        causal = self.mask.causal or self.mask.dense is not None
        documents = self._analysis().as_documents(self.mask, causal=causal)
        return documents.count.astype(jnp.float32).mean()

    def _analysis(self) -> Analysis:
        batch, _, q_len, kv_len = self.inputs.shape
        return self.analysis or analyse(self.mask, (batch, q_len, kv_len))

    def _operands(self) -> Operands:
        """In the dtype, head size and kind of bias that the chosen backend takes."""
        problem, bias = self.choice.problem, self.inputs.bias
        query, key, value = self.inputs.query, self.inputs.key, self.inputs.value
        query = pad_to(query.astype(problem.dtype), {3: problem.head_dim})
        if not self.choice.route.reads_cache_in_place:
            key = pad_to(key.astype(problem.dtype), {3: problem.head_dim})
            value = pad_to(value.astype(problem.dtype), {3: problem.value_size})
        square = None
        if bias is not None and problem.has_bias:
            square = as_functions.as_array(bias, *self.inputs.shape[2:])
        return Operands(
            query,
            key,
            value,
            square,
            self.score_terms,
            self.mask_terms,
            cache=self.inputs.cache,
        )


def _shape_of(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _outline(mask: Mask) -> Any:
    """All that is static about the parts that an analysis covers."""
    return jax.tree.map(_shape_of, dataclasses.replace(mask, window=None, mask_mod=None))


def _known_offset(mask: Mask) -> int | None:
    if mask.q_offset is None or any(
        isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(mask.q_offset)
    ):
        return None
    values = np.unique(mask.q_offset)
    return int(values[0]) if len(values) == 1 else None
