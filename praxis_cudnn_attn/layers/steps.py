"""Runs the attention of an `extend_step`, for one token or a chunk, without moving the cache.

A cache may have several parts, of which all but the last are prefixes that samples share. Each part
gets a call of its own, in which the samples that share a row are more queries of that row. The
results are joined by their log-sum-exps.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.sharding import NamedSharding

from praxis_cudnn_attn.attention import backends, kernels, masks
from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.functions import pairwise
from praxis_cudnn_attn.attention.inputs import Inputs
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.options import Options
from praxis_cudnn_attn.attention.plan import AttentionPlan
from praxis_cudnn_attn.attention.selection import BackendError
from praxis_cudnn_attn.attention.types import Formula, LogSumExp, Refusal, Result
from praxis_cudnn_attn.layers import caches, functions, overrides, praxis_masks
from praxis_cudnn_attn.layers.base import FusedEinsumAttention
from praxis_cudnn_attn.layers.functions import Functions
from praxis_cudnn_attn.layers.probabilities import UnavailableProbabilities
from praxis_cudnn_attn.layers.replay import Replay

# The names of the two kinds of step, in the log and in reports.
ONE_TOKEN = "one token of extend_step"
CHUNK = "a chunk of extend_step"

# A key gets no weight if its added mask lies more than this far below the query's largest. Some of
# Praxis's code hides a key by adding -10,000, and the margin allows for rounding that to 16 bits.
_HIDES_WHEN_ADDED = 9000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """A description of the attention that a layer's stock step computes.

    Attributes:
      query: `[B,T,N,H]`.
      keys: The cache's parts in order, each `[rows,length,K,H]`. Their rows divide B.
      values: The same parts of the values.
      mask: The mask over the keys of all parts.
      scale: The factor by which QKᵀ is multiplied.
      bias: `[#B,#N,#T,S]`, which is added after the scale and before the cap.
      added_mask: An array of the same shape, which is added after the cap.
      zero_fully_masked: Whether a query that sees nothing gives 0, and not the mean of the values.
      out_scale: The factor by which the `[B,T,N,H]` output is multiplied.
      cache_axes: The mesh axes that the layer gives a `[B,S,K,H]` cache.
      query_axes: The mesh axes that it gives its queries.
    """

    query: Array
    keys: Sequence[Array]
    values: Sequence[Array]
    mask: Mask
    scale: float
    bias: Array | None = None
    added_mask: Array | None = None
    zero_fully_masked: bool = False
    out_scale: Array | float = 1.0
    cache_axes: Any = None
    query_axes: Any = None


class FusedSteps(FusedEinsumAttention):
    """The base of the layers whose `extend_step` calls `_dot_atten_one_step`.

    Each of Praxis's classes has a step of its own. A subclass says how its step differs from the
    plain one in `_with_stock_quirks`.
    """

    # Whether the stock step adds its mask to the logits. The others only test the mask.
    _adds_its_mask = False

    def _dot_atten_one_step(
        self,
        query: Array,
        key_state_name: str,
        value_state_name: str,
        atten_mask: Any,
        relative_bias: Array | None = None,
        time_step: Array | None = None,
    ) -> Any:
        """Attends to the cache on a fused kernel, or calls Praxis's method if no kernel is chosen.

        Args:
          query: `[B,N,H]` for one token, or `[B,T,N,H]` for a chunk, not yet scaled. Each lazily
            broadcast prefix adds a batch axis.
          key_state_name: The name of the decode state that holds the keys.
          value_state_name: The same for the values.
          atten_mask: Praxis's array over the whole cache, or a structure that stands for one.
          relative_bias: `[#B,N,T,S]`, if the layer has a bias.
          time_step: The index in the cache of the step's first token.

        Returns:
          The output, with the axes of `query`, and the probabilities. After a kernel, those are a
          placeholder, unless a user's subclass could read them.
        """
        replay = Replay()
        stock_step = super()._dot_atten_one_step
        keys = _cache_parts(self, key_state_name)
        values = _cache_parts(self, value_state_name)

        flat_query = jax.lax.collapse(query, 0, caches.count_batch_axes(self))
        is_one_token = flat_query.ndim == 3
        scaled_query = self._scaled_for_step(flat_query, replay)
        if is_one_token:
            scaled_query = scaled_query[:, None]

        batch, tokens, heads = scaled_query.shape[:3]
        kv_len = sum(part.shape[1] for part in keys)
        logits_shape = batch, heads, tokens, kv_len
        is_structure = isinstance(atten_mask, Mask | praxis_masks.CarriedMask)
        if caches.can_be_lazy(self) and not is_structure:
            atten_mask = atten_mask[..., :kv_len]  # These classes accept a mask that is too long.
        mask, added_mask = praxis_masks.from_praxis_step(
            atten_mask, logits_shape, is_added=self._adds_its_mask
        )

        blnh = self.activation_split_dims_mapping.blnh if self.mesh_axis_names else None
        step = Step(
            query=scaled_query,
            keys=keys,
            values=values,
            mask=mask,
            scale=1.0,
            bias=relative_bias,
            added_mask=added_mask,
            zero_fully_masked=self._stock_field("zero_fully_masked", False),
            cache_axes=blnh,
            query_axes=blnh,
        )

        def run_stock() -> Any:
            if is_structure:
                dense_mask = praxis_masks.to_array(mask, logits_shape)
                if is_one_token:
                    dense_mask = dense_mask[:, :, 0]
            else:
                dense_mask = praxis_masks.widen_float16(atten_mask)
            with replay.replaying():
                return stock_step(
                    query, key_state_name, value_state_name, dense_mask, relative_bias, time_step
                )

        step = self._with_stock_quirks(step, time_step)
        encoded = attend(self, step, list(self._step_needs_stock()))
        if encoded is None:
            return run_stock()

        # Praxis's `extend_step` drops the probabilities, so only a subclass could read them. The
        # stock step would compute them without a subclass's mask or score function.
        if overrides.is_ours(type(self)) or functions.are_supplied_by(type(self)):
            probs = UnavailableProbabilities()
        else:
            probs = run_stock()[1]
        return jnp.reshape(encoded, (*query.shape[:-1], -1)), probs

    @nn.nowrap
    def _scaled_for_step(self, query: Array, replay: Replay) -> Array:
        """Returns the queries, scaled as the stock step scales them."""
        scaled: Array = replay.record(self, "_scale_query", query)
        return scaled

    @nn.nowrap
    def _with_stock_quirks(self, step: Step, time_step: Array | None) -> Step:
        """Returns the step, changed to compute what this class's stock step does."""
        return step

    @nn.nowrap
    def _step_needs_stock(self) -> Iterator[Refusal]:
        """Yields each reason why a step must run Praxis's own attention."""
        yield from self._customisations_need_stock(
            "_dot_atten_one_step_from_qkv", method="_dot_atten_one_step"
        )


def _cache_parts(layer: Any, name: str) -> list[Array]:
    """Returns a cache's parts as `[rows,length,K,H]`, with a head axis even if Praxis has none."""
    parts = caches.state_parts(layer, name)
    return [part if part.ndim == 4 else part[:, :, None] for part in parts]


class _Part(NamedTuple):
    """One part of the cache, and how the step's queries are folded to meet it.

    The part's call has one row for each of the part's rows. That row's queries are all the tokens
    of the first sample that shares it, then all those of the second, and so on.
    """

    key: Array
    value: Array
    start: int  # the index of its first key, among the keys of all parts
    samples: int  # how many samples share each of its rows
    tokens: int  # how many queries each sample has

    def cut_and_fold(self, array: Array) -> Array:
        """Turns a step's `[#B,#N,#T,S]` array into this part's `[#rows,#N,#(samples·T),length]`."""
        array = array[..., self.start : self.start + self.key.shape[1]]
        rows = self.key.shape[0]
        batch, heads, q_len, length = array.shape
        if self.samples == 1 or batch == q_len == 1:
            return array
        whole = jnp.broadcast_to(array, (rows * self.samples, heads, self.tokens, length))
        by_sample = whole.reshape(rows, self.samples, heads, self.tokens, length)
        return by_sample.swapaxes(1, 2).reshape(rows, heads, -1, length)

    def to_step_indices(
        self, row: Array, head: Array, query: Array, key: Array
    ) -> tuple[Array, ...]:
        """Converts the indices of a logit in this part's call to its indices in the whole step."""
        if self.samples > 1:
            row = row * self.samples + query // self.tokens
            query = query % self.tokens
        return row, head, query, key + self.start

    def unfold_result(self, result: Result) -> Result:
        """Reshapes the result of this part's call, so that each sample has its own row again."""

        def unfold_statistic(statistic: Array) -> Array:
            by_query = statistic.swapaxes(1, 2)
            return by_query.reshape(-1, self.tokens, by_query.shape[2]).swapaxes(1, 2)

        out = result.out.reshape(-1, self.tokens, *result.out.shape[2:])
        return Result(out, LogSumExp(*map(unfold_statistic, result.lse)))


def attend(layer: Any, step: Step, needs_stock: Sequence[Refusal]) -> Array | None:
    """Plans a call for each part of the cache, runs them, and joins their results.

    Args:
      layer: The fused layer, which supplies the options, the cap, the extra logit and functions.
      step: What to compute.
      needs_stock: The layer's own reasons, if any, to run Praxis's step.

    Returns:
      The `[B,T,N,H]` output, or None if the layer is to run Praxis's own step.
    """
    if min(step.keys[-1].dtype.itemsize, step.values[-1].dtype.itemsize) < 2:
        has_no_scale = Refusal(
            "its cache has 8 bits, and Praxis's step has no scale for it",
            "call dot_product_attention with the scales, as in docs/serving.md",
        )
        needs_stock = [*needs_stock, has_no_scale]
        # The plans are then made only to be logged, but they too refuse 8 bits without a scale.
        keys = [key.astype(jnp.bfloat16) for key in step.keys]
        values = [value.astype(jnp.bfloat16) for value in step.values]
        step = dataclasses.replace(step, keys=keys, values=values)

    layer_functions = functions.take_for_plan(layer, needs_stock)
    if needs_stock and step.keys[-1].shape[3] != step.query.shape[3]:
        # An override keeps the cache in a form of its own, which no plan can describe.
        log_once(logging.WARNING, f"extend_step stays Praxis's own, since {needs_stock[0]}.")
        return None

    placement = caches.kernel_sharding(
        cache_sharding=layer._placement(step.cache_axes),
        query_sharding=layer._placement(step.query_axes),
        heads=step.query.shape[2],
        keys=step.keys,
    )
    if isinstance(placement, Refusal):
        needs_stock = [*needs_stock, placement]
        placement = None

    step = _without_weightless_keys(step)
    parts = list(_nonempty_parts(step))
    plans = []
    for part in parts:
        part_functions = layer_functions.map_indices(part.to_step_indices)
        plans.append(_plan_part(layer, step, part, part_functions, placement, needs_stock))
    functions.refuse_short_arrays(layer, kv_len=sum(key.shape[1] for key in step.keys))
    if layer._leaves_to_praxis(*plans):
        return None

    extra_logit = layer._stock_field("attention_extra_logit", None)
    gives_zero = step.zero_fully_masked or extra_logit is not None
    results = []
    for part, plan in zip(parts, plans, strict=True):
        result = plan.result(dropout_key=None, zero_fully_masked=gives_zero)
        results.append(part.unfold_result(result))
    out = _join_results(results, [part.key.shape[1] for part in parts], extra_logit)
    return (out * step.out_scale).astype(jnp.result_type(step.keys[-1], step.values[-1]))


def _without_weightless_keys(step: Step) -> Step:
    """Hides the keys to which an added mask leaves no weight, so that a kernel skips them."""
    allowed = step.mask.dense
    if step.added_mask is None or allowed is None:
        return step
    added = jnp.where(allowed, step.added_mask.astype(jnp.float32), -jnp.inf)
    has_weight = added >= added.max(axis=-1, keepdims=True) - _HIDES_WHEN_ADDED
    return dataclasses.replace(step, mask=masks.limit_to_array(step.mask, has_weight))


def _nonempty_parts(step: Step) -> Iterator[_Part]:
    """Yields the parts of the cache that hold keys. Praxis empties a prefix to align the state."""
    batch, tokens = step.query.shape[:2]
    start = 0
    for key, value in zip(step.keys, step.values, strict=False):
        rows, length = key.shape[:2]
        if batch % rows:
            raise ValueError(
                f"Expected the cache's {rows} rows to divide the step's batch, got {batch}."
            )
        if length:
            samples = 1 if batch == rows else batch // rows
            yield _Part(key, value, start, samples, tokens)
        start += length


def _plan_part(
    layer: Any,
    step: Step,
    part: _Part,
    part_functions: Functions,
    placement: NamedSharding | None,
    needs_stock: Sequence[Refusal],
) -> AttentionPlan:
    """Chooses the backend for the call on one part of the cache, and returns the plan.

    Args:
      layer: The fused layer.
      step: The whole step.
      part: The part to attend to.
      part_functions: The layer's functions, which take the indices of this part's call.
      placement: The sharding that leaves the cache where it is, if there is one.
      needs_stock: The reasons, if any, to run Praxis's step.
    """
    batch, tokens, heads, head_dim = step.query.shape
    kv_len = sum(key.shape[1] for key in step.keys)
    cap = layer._kernel_cap()

    # The mask is made dense if it must be cut or folded. It is also made dense for a function,
    # which counts from the step's time already, and so must not get the mask's offset too.
    mask = step.mask
    if part.samples > 1 or part.key.shape[1] < kv_len or any(part_functions):
        allowed = mask.to_dense(tokens, kv_len, batch=batch, heads=heads)
        mask = Mask(dense=part.cut_and_fold(allowed))
    mask = part_functions.add_to_mask(mask)

    score_mod = part_functions.score_mod
    if step.added_mask is not None:
        score_mod = _with_cap_and_added_mask(score_mod, cap, part.cut_and_fold(step.added_mask))
        cap = 0  # The score function now applies it.

    query = step.query.reshape(part.key.shape[0], -1, heads, head_dim)
    bias = None if step.bias is None else part.cut_and_fold(step.bias)
    inputs = Inputs(query, part.key, part.value, bias)
    is_joined = len(step.keys) > 1 or layer._stock_field("attention_extra_logit", None) is not None
    formula = Formula.from_arguments(step.scale, cap, dropout_rate=0, returns_lse=is_joined)

    name = ONE_TOKEN if tokens == 1 else CHUNK
    if part.key is not step.keys[-1]:
        name += f", prefix from {part.start}"
    caller = layer._as_caller(needs_stock, name)

    def create_plan(options: Options) -> AttentionPlan:
        return AttentionPlan.create(inputs, mask, formula, options, placement, caller, score_mod)

    options = _options_for_step(layer._kernel_options(), tokens, needs_stock)
    try:
        return create_plan(options)
    except BackendError as error:
        # Naming a backend binds only training and prefill, so a step may fall back to `auto`.
        log_once(logging.WARNING, f"In extend_step, `auto` chooses the backend, since {error}")
        return create_plan(dataclasses.replace(options, backend="auto"))


def _options_for_step(options: Options, tokens: int, needs_stock: Sequence[Refusal]) -> Options:
    """Returns the layer's options, without a named backend or a dtype that does not suit a step."""
    if options.backend not in ("auto", "stock"):
        is_unsuited = tokens == 1 and "cache" not in backends.get(options.backend).features
        if is_unsuited or needs_stock:
            options = dataclasses.replace(options, backend="auto")
    if tokens == 1:
        # One token's time goes into reading the cache, which a narrower dtype would not shrink.
        options = dataclasses.replace(options, attention_dtype=None)
    return options


def _with_cap_and_added_mask(
    layer_score_mod: Callable[..., Array] | None, cap: float, added_mask: Array
) -> Callable[..., Array]:
    """Returns a score function that applies the layer's own, then the cap, and then adds the mask.

    A kernel's cap comes after the score function, but Praxis adds its mask after the cap.
    """

    def score_mod(score: Array, *indices: Array) -> Array:
        if layer_score_mod is not None:
            score = pairwise.call_and_check(
                "score_mod", layer_score_mod, jnp.number, score, *indices
            )
        capped = cap * jnp.tanh(score / cap) if cap else score
        return capped + pairwise.look_up_with_broadcast(added_mask, *indices).astype(jnp.float32)

    return score_mod


def _join_results(
    results: Sequence[Result], lengths: Sequence[int], extra_logit: float | None
) -> Array:
    """Returns the output of one softmax over all parts, which have these numbers of keys.

    An extra logit joins in as one more key, whose value is 0.
    """
    first = results[0]
    if extra_logit is not None:
        extra_lse = LogSumExp.from_total(jnp.full_like(first.lse.peak, extra_logit))
        extra_key = Result(jnp.zeros_like(first.out), extra_lse)
        return kernels.merge(*results, extra_key).out
    if len(results) == 1:
        return first.out

    out, lse = kernels.merge(*results)
    # For a query that sees nothing, each part has given the mean of its own values.
    kv_len = sum(lengths)
    mean = sum(
        result.out * (length / kv_len) for result, length in zip(results, lengths, strict=True)
    )
    sees_nothing = kernels.per_query(jnp.isneginf(lse.peak))
    return jnp.where(sees_nothing, mean, out)
