"""`AttentionPlan`, which takes one call from its arguments to its output, in two steps.

`AttentionPlan.create` checks the arguments and chooses a backend, and `AttentionPlan.result` runs
the call on it. `run` is the same, for a caller that wants only the output. Between the two steps, a
layer looks at the choice, since it may leave the call to Praxis.
"""

import dataclasses
import enum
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
from praxis_cudnn_attn.attention.functions.pairwise import Shape, Term
from praxis_cudnn_attn.attention.inputs import Inputs, check_and_normalise, kernel_dtype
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


class _Fill(enum.Enum):
    """What a query that sees nothing gives. If that is the mean of the values, also where from."""

    NONE = enum.auto()  # backends give 0 by themselves, or there is no such query
    CALLERS_VALUE = enum.auto()
    MEAN_BEFOREHAND = enum.auto()  # in plain JAX, from all the values
    MEAN_IN_THE_ROUTE = enum.auto()  # only in the branches whose data can hold such a query
    MEAN_AFTERWARDS = enum.auto()  # by a second kernel call, which reads a cache in place


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionPlan:
    """A call whose arguments have been checked and whose backend has been chosen.

    Attributes:
      inputs: The caller's arrays, checked.
      mask: The mask in canonical form. Its `mask_mod` has moved to `Formula.mask_function`.
      analysis: The analysis of the mask, if it has been made already.
      score_terms: The arrays that the score function reads.
      mask_terms: The arrays that the mask function reads.
      choice: The route that will run, and the reasons for it.
      sharding_plan: How the call is divided over a mesh. None if it is not, or if only the
        compiler knows how the arrays are sharded.
    """

    inputs: Inputs
    mask: Mask
    analysis: Analysis | None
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
        """Checks the arguments, chooses the backend and logs the choice.

        The call's own attention does not run here, but the self-check may. On an accelerator, a
        fused route must pass that check before it is chosen. Unless the check is turned off, or its
        verdict is cached in memory or on disk, it compiles the kernels and runs them on a small
        case now, even while the caller is being traced.

        Args:
          inputs: The arrays. The queries, keys and values have four axes each.
          mask: Which keys each query sees.
          formula: The scale, the cap and the dropout. The functions, and whether there is an extra
            logit, are filled in here.
          options: How the attention is to run.
          sharding: The sharding of the queries, if the caller knows it.
          caller: Who is asking, for the log and for errors.
          score_mod: The user's score function, if there is one.
          analysis: The analysis of `mask`, if the caller has made it. It leaves out the window and
            `mask_mod`.
        """
        inputs = check_and_normalise(inputs)
        shape = inputs.shape

        # Bring the mask to the form that backends take.
        known_offset = _known_offset(mask)
        if known_offset == 0:
            mask = dataclasses.replace(mask, q_offset=None)
            known_offset = None
        canonical_mask = dataclasses.replace(masks.canonical(mask, *shape), mask_mod=None)
        if analysis is not None and _analysed_parts(canonical_mask) != _analysed_parts(mask):
            analysis = None  # as when a window that ends at the query has made the mask causal
        inputs = _offset_distance_bias(inputs, mask)

        # Trace the score and mask functions.
        score_dtype = jnp.promote_types(kernel_dtype(inputs, options), jnp.float32)
        score_function, closed_over = as_functions.for_scores(
            inputs.bias, score_mod, mask, shape, score_dtype
        )
        mask_function, mask_terms = as_functions.for_mask(mask, shape)
        formula = dataclasses.replace(
            formula,
            has_extra_logit=inputs.extra_logit is not None,
            score_function=score_function,
            mask_function=mask_function,
        )

        # Choose the backend.
        problem = _describe_problem(
            inputs,
            canonical_mask,
            formula,
            options,
            has_score_mod=score_mod is not None,
            known_offset=known_offset,
        )
        choice, sharding_plan = _choose_backend(problem, inputs, sharding, caller)
        selection.report(choice, caller, canonical_mask)

        return cls(
            inputs=inputs,
            mask=canonical_mask,
            analysis=analysis,
            score_terms=_score_terms(choice, closed_over, shape, canonical_mask, mask_terms),
            mask_terms=mask_terms,
            choice=choice,
            sharding_plan=sharding_plan,
        )

    def with_kept_analysis(self) -> "AttentionPlan":
        """Returns the plan with its mask analysed now, and not later inside each pass.

        The analysis then depends on nothing but the mask, and remat keeps it. So JAX moves it out
        of a differentiated scan, and all layers and both passes share it.
        """
        return dataclasses.replace(self, analysis=remat.keep(self._analysis()))

    @property
    def has_dropout(self) -> bool:
        """Whether the call drops probabilities, and so needs a random key."""
        return self.choice.problem.formula.dropout_rate > 0

    def run(
        self,
        dropout_key: Array | None,
        *,
        zero_fully_masked: bool,
        fully_masked_value: Float[Array, "#B #T K V"] | None = None,
    ) -> Outputs:
        """Runs the attention as `result` does, and returns only the output."""
        return self.result(dropout_key, zero_fully_masked, fully_masked_value).out

    @usual_promotion()
    def result(
        self,
        dropout_key: Array | None,
        zero_fully_masked: bool,
        fully_masked_value: Array | None = None,
        unused_queries: Bool[Array, "B T"] | None = None,
    ) -> Result:
        """Runs the attention on the chosen backend, and returns the output and the log-sum-exp.

        The log-sum-exp is over the keys alone, and leaves out the extra logit.

        Args:
          dropout_key: The random key for dropout. It is ignored if the call has no dropout.
          zero_fully_masked: Whether a query that sees nothing gives 0.
          fully_masked_value: `[#B,#T,K,V]`, which such a query gives otherwise. By default it
            gives the mean of all values.
          unused_queries: True for queries that give 0 in any case. A mixed batch finds its own.
        """
        route = self.choice.route
        operands = self._operands()
        extra_logit = self.inputs.extra_logit
        if not self.has_dropout:
            dropout_key = None
        tokens = self._mixed_batch_tokens()
        if tokens is not None:
            unused_queries = tokens.is_unused[None]

        # Settle what a query that sees nothing gives.
        fill = self._choose_fill(zero_fully_masked, has_value=fully_masked_value is not None)
        if_empty = None
        if fill is _Fill.CALLERS_VALUE:
            assert fully_masked_value is not None
            if_empty = self._for_each_query_head(fully_masked_value)
        elif fill is _Fill.MEAN_BEFOREHAND:
            if_empty = self._for_each_query_head(self._mean_of_all_values(operands))
        elif fill is _Fill.MEAN_IN_THE_ROUTE:
            route = dataclasses.replace(route, gives_the_mean=True)
        additions = Additions(extra_logit, if_empty, unused_queries)

        # Attend.
        if route.is_fused:
            operands, additions = _prepare_for_vjp(operands, additions)
            pass_inputs = PassInputs(operands, self.mask, self.analysis)
            result = vjp.attend(route, self.sharding_plan, pass_inputs, additions, dropout_key)
        else:
            result = stock.attend(route.problem, self.mask, operands, extra_logit, dropout_key)
            result = vjp.fill_output(result, additions)

        if fill is _Fill.MEAN_AFTERWARDS:
            mean = self._mean_of_a_cache(operands, vjp.gives_nothing(result.lse, extra_logit))
            additions = additions._replace(if_empty=self._for_each_query_head(mean))
            result = vjp.fill_output(result, additions)

        # Undo the padding and the cast of `_operands`.
        out = result.out[..., : self.inputs.value_size].astype(self.inputs.dtype)
        return Result(out, result.lse)

    def backend_fractions(self) -> dict[str, Array]:
        """Returns the fraction of this call that each backend runs on this data, over all devices.

        It makes the same tests of the data as the call does, and runs no attention.
        """
        if not self.choice.is_fused:
            return {self.choice.backend: jnp.float32(1)}
        operands = jax.lax.stop_gradient(self._operands())
        pass_inputs = PassInputs(operands, self.mask, self.analysis)
        return partitioning.backend_fractions(self.choice.route, self.sharding_plan, pass_inputs)

    def documents_a_row(self) -> Array:
        """Returns the mean number of documents in a row.

        A run of padding that sees itself counts as a document too.
        """
        if not masks.arrays(self.mask):
            return jnp.float32(1)
        # A dense mask does not say whether it is causal. Reading it as causal counts both kinds
        # of document, since their queries then need only start at the same key.
        causal = self.mask.causal or self.mask.dense is not None
        documents = self._analysis().as_documents(self.mask, causal=causal)
        return documents.count.astype(jnp.float32).mean()

    def _operands(self) -> Operands:
        """Returns the arrays in the dtype, head size and kind of bias that the backend takes."""
        problem = self.choice.problem
        query, key, value = self.inputs.query, self.inputs.key, self.inputs.value
        query = pad_to(query.astype(problem.dtype), {3: problem.head_dim})
        if not self.choice.route.reads_cache_in_place:
            key = pad_to(key.astype(problem.dtype), {3: problem.head_dim})
            value = pad_to(value.astype(problem.dtype), {3: problem.value_size})

        dense_bias = None
        if self.inputs.bias is not None and problem.has_bias:
            _, _, q_len, kv_len = self.inputs.shape
            dense_bias = as_functions.dense_bias(self.inputs.bias, q_len, kv_len)

        return Operands(
            query=query,
            key=key,
            value=value,
            bias=dense_bias,
            score_terms=self.score_terms,
            mask_terms=self.mask_terms,
            cache=self.inputs.cache,
        )

    def _analysis(self) -> Analysis:
        """Returns the analysis of the mask, and makes it if the plan holds none."""
        if self.analysis is not None:
            return self.analysis
        batch, _, q_len, kv_len = self.inputs.shape
        return analyse(self.mask, (batch, q_len, kv_len))

    def _mixed_batch_tokens(self) -> Tokens | None:
        """Works out where each token of a mixed batch belongs. Any other call gets None."""
        starts = self.inputs.cache.query_starts
        return None if starts is None else Tokens.from_starts(starts, self.inputs.query.shape[1])

    # The other methods deal with queries that see nothing.

    def _choose_fill(self, zero_fully_masked: bool, *, has_value: bool) -> _Fill:
        """Decides what such a query gives. `has_value` is whether the caller supplies that."""
        route = self.choice.route
        problem = route.problem

        # A finite extra logit takes all the weight of such a query, which then gives 0.
        # `check_and_normalise` leaves an extra logit in NumPy only if it is known to be finite.
        has_finite_extra_logit = isinstance(self.inputs.extra_logit, np.ndarray)
        if zero_fully_masked or has_finite_extra_logit or problem.kv_len == 0:
            return _Fill.NONE
        _, _, q_len, kv_len = self.inputs.shape
        if problem.formula.mask_function is None and masks.sees_itself(self.mask, q_len, kv_len):
            return _Fill.NONE

        if has_value:
            return _Fill.CALLERS_VALUE
        if self._leaves_the_mean_to_the_route():
            return _Fill.MEAN_IN_THE_ROUTE
        if route.is_fused and route.reads_cache_in_place:
            return _Fill.MEAN_AFTERWARDS
        return _Fill.MEAN_BEFOREHAND

    def _leaves_the_mean_to_the_route(self) -> bool:
        """Returns whether leaving the mean to the route is both exact and cheaper."""
        route = self.choice.route
        # A route does not see the extra logit, which decides whether a query needs the mean.
        if self.inputs.extra_logit is not None or not route.suits_giving_the_mean:
            return False
        # A route gets the values after any cast, and one to float16 may overflow.
        is_cast_to_float16 = route.problem.dtype == jnp.float16 and self.inputs.dtype != jnp.float16
        return not is_cast_to_float16

    def _for_each_query_head(self, value: Array) -> Array:
        """Turns a `[#B,#T,K,V]` array into one that broadcasts against the backend's output.

        The result is at least float32, since its gradient is a sum over the queries.
        """
        tokens = self._mixed_batch_tokens()
        if tokens is not None:
            value = value[tokens.row, 0][None]
        wide = value.astype(jnp.promote_types(value.dtype, jnp.float32))
        group_size = self.inputs.query.shape[2] // value.shape[2]
        repeated = jnp.repeat(wide, group_size, axis=2)
        return pad_to(repeated, {3: self.choice.problem.value_size})

    def _mean_of_all_values(self, operands: Operands) -> Array:
        """Returns the `[B,1,K,V]` mean of each row's values, as they were before any cast."""
        uncast = operands._replace(value=self.inputs.value)
        return mean_of_values(uncast.as_plain_rows().value)

    def _mean_of_a_cache(self, operands: Operands, is_empty: Bool[Array, "#B N T"]) -> Array:
        """Returns the `[B,1,N,V]` mean of the values, for the rows in which a query `is_empty`.

        Attention with a scale of 0 is a mean, so the route's own kernel computes it, and reads the
        cache in place. The other rows get a length of 0, so that the kernel skips them. Skipping
        the whole call with a conditional would make the host wait at every layer.
        """
        route = self.choice.route
        needs_the_mean = self._rows_with_an_empty_query(is_empty, operands)
        mask = Mask(kv_lengths=needs_the_mean.astype(jnp.int32) * route.problem.kv_len)
        problem = dataclasses.replace(
            route.problem,
            q_len=1,
            mask=_shapes_only(mask),
            formula=Formula(scale=0.0),
            has_bias=False,
            serving=route.problem.serving._replace(is_mixed=False),
        )

        query_shape = (needs_the_mean.shape[0], 1, *operands.query.shape[2:])
        one_query_a_row = Operands(
            query=jnp.zeros_like(operands.query, shape=query_shape),
            key=jax.lax.stop_gradient(operands.key),
            value=operands.value,
            cache=dataclasses.replace(operands.cache, query_starts=None),
        )
        route = route.with_problem(problem)
        pass_inputs = PassInputs(one_query_a_row, mask)
        result = vjp.attend(route, self.sharding_plan, pass_inputs, Additions(), None)
        return finite_or_zero(result.out)

    def _rows_with_an_empty_query(self, is_empty: Array, operands: Operands) -> Bool[Array, " B"]:
        """Returns True for each row in which some query sees nothing.

        The answer comes from the mask where possible. `is_empty` has an axis of heads, and on a
        mesh, reducing over that takes an all-reduce.
        """
        tokens = self._mixed_batch_tokens()
        if self._mask_shows_the_empty_queries():
            by_query = ~self._analysis().key_ranges(self.mask).live
            if tokens is not None:
                by_query = tokens.gather(by_query, axis=1)
        else:
            by_query = is_empty.any(axis=1)
        if tokens is None:
            return by_query.any(axis=1)

        by_token = by_query[0] & ~tokens.is_unused
        batch, _, _ = operands.extent
        return jnp.zeros(batch, bool).at[tokens.row].max(by_token)

    def _mask_shows_the_empty_queries(self) -> bool:
        """Returns whether a query sees nothing exactly if the mask leaves it no range of keys."""
        mask = self.mask
        problem = self.choice.problem
        # A bias or a score of minus infinity hides a key too.
        if problem.formula.mask_function or problem.formula.score_function or problem.has_bias:
            return False
        differs_by_head = mask.dense is not None and mask.dense.shape[1] > 1
        # If a range has hidden keys inside it, a window may cover only those.
        window_may_be_in_a_hole = mask.window and not masks.parts(mask) <= ranges.WITHOUT_HOLES
        return not (differs_by_head or window_may_be_in_a_hole)


def _known_offset(mask: Mask) -> int | None:
    """Returns the mask's `q_offset`, if it is known when tracing and the same for every row."""
    if mask.q_offset is None:
        return None
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(mask.q_offset)):
        return None
    values = np.unique(mask.q_offset)
    return int(values[0]) if len(values) == 1 else None


def _analysed_parts(mask: Mask) -> Mask:
    """Returns the parts of the mask that an analysis covers, with shapes in the place of arrays."""
    return _shapes_only(dataclasses.replace(mask, window=None, mask_mod=None))


def _shapes_only(mask: Mask) -> Mask:
    """Returns the mask with each array replaced by its shape and dtype."""
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), mask)


def _offset_distance_bias(inputs: Inputs, mask: Mask) -> Inputs:
    """Adds the mask's `q_offset` to a `DistanceBias` that leaves its queries' positions unset."""
    bias = inputs.bias
    if not isinstance(bias, DistanceBias) or bias.q_positions is not None or mask.q_offset is None:
        return inputs
    q_positions = masks.positions(mask, inputs.query.shape[1])
    return inputs._replace(bias=dataclasses.replace(bias, q_positions=q_positions))


def _describe_problem(
    inputs: Inputs,
    mask: Mask,
    formula: Formula,
    options: Options,
    *,
    has_score_mod: bool,
    known_offset: int | None,
) -> Problem:
    """Collects the static facts of the whole call, before it is divided among devices."""
    batch, heads, q_len, kv_len = inputs.shape
    _, page_size, kv_heads, head_dim = inputs.key.shape
    value_dtype = None if inputs.value is None else inputs.value.dtype

    bias = inputs.bias
    is_compact = as_functions.is_compact(bias, inputs.shape)
    bias_dtype = None
    if bias is not None:
        bias_dtype = jnp.dtype(jnp.float32) if isinstance(bias, DistanceBias) else bias.dtype

    return Problem(
        target=current_target(),
        batch=batch,
        q_len=q_len,
        kv_len=kv_len,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        dtype=kernel_dtype(inputs, options),
        mask=_shapes_only(mask),
        has_bias=bias is not None and not is_compact,
        has_compact_bias=is_compact and not has_score_mod,
        formula=formula,
        options=options,
        value_dim=None if inputs.value_size == head_dim else inputs.value_size,
        known_offset=known_offset,
        precision=jax.config.jax_default_matmul_precision,
        page_size=0 if inputs.cache.page_table is None else page_size,
        serving=inputs.cache.serving,
        cache_dtypes=(inputs.key.dtype, value_dtype),
        bias_dtype=bias_dtype,
    )


def _choose_backend(
    problem: Problem, inputs: Inputs, sharding: NamedSharding | None, caller: Caller
) -> tuple[Choice, ShardingPlan | None]:
    """Divides the call among the devices, and chooses a route for one device's share."""
    if 0 in (*inputs.shape, problem.head_dim):
        caller = dataclasses.replace(caller, needs_stock=[Refusal("an input is empty")])

    sharding_plan = None
    if problem.options.backend != "stock" and not caller.needs_stock:
        sharding_plan = ShardingPlan.create(sharding, inputs, problem)
    if sharding_plan is None:
        return selection.choose(problem, caller), None

    choice = selection.choose(sharding_plan.on_one_device(problem), caller)
    if choice.is_fused:
        choice = dataclasses.replace(choice, across_devices=sharding_plan.description)
    return choice, sharding_plan


def _score_terms(
    choice: Choice,
    closed_over: tuple[Array, ...],
    shape: Shape,
    mask: Mask,
    mask_terms: tuple[Term, ...],
) -> tuple[Term, ...]:
    """Computes the arrays that the score function reads, from those that it closes over.

    There are none if the chosen backend takes a compact bias as an array.
    """
    formula = choice.problem.formula
    if formula.score_function is None:
        return ()
    if choice.is_fused:
        return formula.score_function.terms(closed_over, shape, None)
    # Stock can afford the T×S mask, and with it the terms keep their forward-mode derivative.
    build_dense_mask = functools.partial(stock.allowed, formula, mask, shape[2:], mask_terms)
    return formula.score_function.terms(closed_over, shape, build_dense_mask)


def _prepare_for_vjp(operands: Operands, additions: Additions) -> tuple[Operands, Additions]:
    """Casts the additions to float32, and makes a forward-mode derivative raise a clear error."""
    floats = additions.extra_logit, additions.if_empty
    floats = jax.tree.map(lambda array: array.astype(jnp.float32), floats)
    operands, floats = jax.tree.map(vjp.for_reverse_mode_only, (operands, floats))
    extra_logit, if_empty = floats
    return operands, Additions(extra_logit, if_empty, additions.unused_queries)
