"""The attention of an `extend_step`, of one token or a chunk, on a cache that stays where it is.

A cache may have several parts, of which all but the last are prefixes that samples share. Each part
gets a call of its own, in which the samples that share a row are more queries of that row. The
results are joined by their log-sum-exps.
"""

import dataclasses
import functools
import itertools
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

ONE_TOKEN, CHUNK = "one token of extend_step", "a chunk of extend_step"

# An added mask that is this far under its largest value leaves a key no weight. Some of Praxis's
# code hides a key by adding -10,000, which 16 bits round.
_HIDES_WHEN_ADDED = 9000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """What a layer's stock step computes.

    Attributes:
      query: `[B,T,N,H]`.
      keys: The cache's parts in order, each `[rows,length,K,H]`. Their rows divide B.
      values: The same parts of the values.
      mask: Over the keys of all parts.
      bias: `[#B,#N,#T,S]`, which is added after the scale and before the cap.
      added_mask: The same shape, and added after the cap.
      out_scale: It multiplies the `[B,T,N,H]` output.
      cache_axes: The mesh axes that the layer gives a `[B,S,K,H]` cache.
      query_axes: Those that it gives its queries.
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
    """Each of Praxis's classes has a step of its own. `_with_stock_quirks` says how it differs."""

    _adds_its_mask = False  # whether the stock step adds its mask, where others only test it

    def _dot_atten_one_step(
        self, query: Array, key_state_name: str, value_state_name: str, atten_mask: Any,
        relative_bias: Array | None = None, time_step: Array | None = None,
    ) -> Any:  # fmt: skip
        names, shared = (key_state_name, value_state_name), Replay()
        stock = functools.partial(super()._dot_atten_one_step, query, *names)
        keys, values = (
            [part if part.ndim == 4 else part[:, :, None] for part in caches.parts(self, name)]
            for name in names
        )
        rows = jax.lax.collapse(query, 0, caches.batch_axes(self))
        is_one_token = rows.ndim == 3
        scaled = self._scaled_for_step(rows, shared)
        queries = scaled[:, None] if is_one_token else scaled
        kv_len = sum(part.shape[1] for part in keys)
        shape = queries.shape[0], queries.shape[2], queries.shape[1], kv_len
        if caches.can_be_lazy(self) and not isinstance(atten_mask, Mask | praxis_masks.CarriedMask):
            atten_mask = atten_mask[..., :kv_len]  # these classes accept a mask that is too long
        mask, added = praxis_masks.of_step(atten_mask, shape, is_added=self._adds_its_mask)
        blnh = self.activation_split_dims_mapping.blnh if self.mesh_axis_names else None
        step = Step(
            query=queries,
            keys=keys,
            values=values,
            mask=mask,
            scale=1.0,
            bias=relative_bias,
            added_mask=added,
            zero_fully_masked=self._stock_field("zero_fully_masked", False),
            cache_axes=blnh,
            query_axes=blnh,
        )

        def on_stock() -> Any:
            if isinstance(atten_mask, Mask | praxis_masks.CarriedMask):
                dense = praxis_masks.to_array(mask, shape)
                dense = dense[:, :, 0] if is_one_token else dense
            else:
                dense = praxis_masks.widened(atten_mask)
            with shared.replaying():
                return stock(dense, relative_bias, time_step)

        step = self._with_stock_quirks(step, time_step)
        encoded = attend(self, step, list(self._step_needs_stock()))
        if encoded is None:
            return on_stock()
        # Praxis's `extend_step` drops the probabilities, so only a subclass could read them.
        has_none = overrides.is_ours(type(self)) or functions.are_supplied_by(type(self))
        probs = UnavailableProbabilities() if has_none else on_stock()[1]
        return jnp.reshape(encoded, (*query.shape[:-1], -1)), probs

    @nn.nowrap
    def _scaled_for_step(self, query: Array, shared: Replay) -> Array:
        scaled: Array = shared.record(self, "_scale_query", query)
        return scaled

    @nn.nowrap
    def _with_stock_quirks(self, step: Step, time_step: Array | None) -> Step:
        """The step, changed to compute what this class's stock step does."""
        return step

    @nn.nowrap
    def _step_needs_stock(self) -> Iterator[Refusal]:
        yield from self._custom_steps("_dot_atten_one_step_from_qkv", method="_dot_atten_one_step")


class _Part(NamedTuple):
    """One part of the cache, and how the step's queries are folded to meet it."""

    key: Array
    value: Array
    start: int  # of its keys, among all of them
    samples: int  # that share each of its rows
    tokens: int

    def cut(self, array: Array) -> Array:
        """From `[#B,#N,#T,S]` to `[#rows,#N,#(samples·T),length]`."""
        array = array[..., self.start : self.start + self.key.shape[1]]
        rows, (batch, heads, q_len, length) = self.key.shape[0], array.shape
        if self.samples == 1 or batch == q_len == 1:
            return array
        whole = jnp.broadcast_to(array, (rows * self.samples, heads, self.tokens, length))
        by_sample = whole.reshape(rows, self.samples, heads, self.tokens, length)
        return by_sample.swapaxes(1, 2).reshape(rows, heads, -1, length)

    def in_step(self, row: Array, head: Array, query: Array, key: Array) -> tuple[Array, ...]:
        """Where a logit of this part's call lies in the whole step."""
        if self.samples > 1:
            row, query = row * self.samples + query // self.tokens, query % self.tokens
        return row, head, query, key + self.start

    def unfolded(self, result: Result) -> Result:
        def by_row(statistic: Array) -> Array:
            by_query = statistic.swapaxes(1, 2)
            return by_query.reshape(-1, self.tokens, by_query.shape[2]).swapaxes(1, 2)

        out = result.out.reshape(-1, self.tokens, *result.out.shape[2:])
        return Result(out, LogSumExp(*map(by_row, result.lse)))


def attend(layer: Any, step: Step, needs_stock: Sequence[Refusal]) -> Array | None:
    """The `[B,T,N,H]` output, or None if the layer is to run Praxis's own step."""
    if min(step.keys[-1].dtype.itemsize, step.values[-1].dtype.itemsize) < 2:
        needs_stock = [
            *needs_stock,
            Refusal(
                "its cache has 8 bits, and Praxis's step has no scale for it",
                "call dot_product_attention with the scales, as in docs/generation.md",
            ),
        ]
        # The plan is then only reported, and it too takes no such arrays.
        keys, values = (
            [one.astype(jnp.bfloat16) for one in side] for side in (step.keys, step.values)
        )
        step = dataclasses.replace(step, keys=keys, values=values)
    own = functions.taken(layer, needs_stock)
    if needs_stock and step.keys[-1].shape[3] != step.query.shape[3]:
        # An override keeps the cache in a form of its own, which no plan can describe.
        log_once(logging.WARNING, f"extend_step stays Praxis's own, since {needs_stock[0]}.")
        return None
    of_cache, of_queries = map(layer._placement, (step.cache_axes, step.query_axes))
    placement = caches.placement(of_cache, of_queries, step.query.shape[2], step.keys)
    if isinstance(placement, Refusal):
        needs_stock = [*needs_stock, placement]
        placement = None
    step = _without_weightless_keys(step)
    parts = list(_parts(step))
    plans = [
        _plan(layer, step, part, own.at(part.in_step), placement, needs_stock) for part in parts
    ]
    functions.refuse_short_arrays(layer, sum(key.shape[1] for key in step.keys))
    if layer._leaves_to_praxis(*plans):
        return None
    extra_logit = layer._stock_field("attention_extra_logit", None)
    gives_zero = step.zero_fully_masked or extra_logit is not None
    results = [
        part.unfolded(plan.result(None, gives_zero))
        for part, plan in zip(parts, plans, strict=True)
    ]
    out = _joined(results, [part.key.shape[1] for part in parts], extra_logit)
    return (out * step.out_scale).astype(jnp.result_type(step.keys[-1], step.values[-1]))


def _without_weightless_keys(step: Step) -> Step:
    """Hides the keys to which an added mask leaves no weight, so that a kernel skips them."""
    if step.added_mask is None or (allowed := step.mask.dense) is None:
        return step
    added = jnp.where(allowed, step.added_mask.astype(jnp.float32), -jnp.inf)
    has_weight = added >= added.max(axis=-1, keepdims=True) - _HIDES_WHEN_ADDED
    return dataclasses.replace(step, mask=masks.within_array(step.mask, has_weight))


def _parts(step: Step) -> Iterator[_Part]:
    batch, tokens = step.query.shape[:2]
    starts = itertools.accumulate((key.shape[1] for key in step.keys), initial=0)
    for key, value, start in zip(step.keys, step.values, starts, strict=False):
        if batch % key.shape[0]:
            raise ValueError(
                f"Expected the cache's {key.shape[0]} rows to divide the step's batch, got {batch}."
            )
        if key.shape[1]:  # Praxis empties a prefix when it aligns the state
            samples = 1 if batch == key.shape[0] else batch // key.shape[0]
            yield _Part(key, value, start, samples, tokens)


def _plan(
    layer: Any,
    step: Step,
    part: _Part,
    own: Functions,
    placement: NamedSharding | None,
    needs_stock: Sequence[Refusal],
) -> AttentionPlan:
    batch, tokens, heads, head_dim = step.query.shape
    kv_len = sum(key.shape[1] for key in step.keys)
    mask, cap = step.mask, layer._kernel_cap()
    # The functions count from the step's time already, so the mask must bring no offset.
    if part.samples > 1 or part.key.shape[1] < kv_len or any(own):
        mask = Mask(dense=part.cut(mask.to_dense(tokens, kv_len, batch=batch, heads=heads)))
    mask, score_mod = own.within(mask), own.score_mod
    if step.added_mask is not None:
        score_mod, cap = _adding_after_cap(score_mod, cap, part.cut(step.added_mask)), 0
    query = step.query.reshape(part.key.shape[0], -1, heads, head_dim)
    inputs = Inputs(query, part.key, part.value, None if step.bias is None else part.cut(step.bias))
    is_joined = len(step.keys) > 1 or layer._stock_field("attention_extra_logit", None) is not None
    formula = Formula.of(step.scale, cap, 0, returns_lse=is_joined)
    name = ONE_TOKEN if tokens == 1 else CHUNK
    if part.key is not step.keys[-1]:
        name += f", prefix from {part.start}"
    caller = layer._as_caller(needs_stock, name)

    def create(options: Options) -> AttentionPlan:
        return AttentionPlan.create(inputs, mask, formula, options, placement, caller, score_mod)

    options = _options(layer._kernel_options(), tokens, needs_stock)
    try:
        return create(options)
    except BackendError as error:
        # A named backend is a demand on training and prefill, so this is no error.
        log_once(logging.WARNING, f"In extend_step, `auto` chooses the backend, since {error}")
        return create(dataclasses.replace(options, backend="auto"))


def _options(options: Options, tokens: int, needs_stock: Sequence[Refusal]) -> Options:
    """Those of the layer, without the ones that are meant for many queries."""
    if options.backend not in ("auto", "stock"):
        is_unsuited = tokens == 1 and "cache" not in backends.get(options.backend).features
        if is_unsuited or needs_stock:
            options = dataclasses.replace(options, backend="auto")
    # One token's time goes into reading the cache, which a narrower dtype would not shrink.
    return dataclasses.replace(options, attention_dtype=None) if tokens == 1 else options


def _adding_after_cap(
    before: Callable[..., Array] | None, cap: float, added: Array
) -> Callable[..., Array]:
    def score_mod(score: Array, *where: Array) -> Array:
        if before is not None:
            score = pairwise.call("score_mod", before, jnp.number, score, *where)
        capped = cap * jnp.tanh(score / cap) if cap else score
        return capped + pairwise.entry(added, *where).astype(jnp.float32)

    return score_mod


def _joined(results: Sequence[Result], lengths: Sequence[int], extra_logit: float | None) -> Array:
    """One softmax over all parts, and over the extra logit, which is a key whose value is 0."""
    first = results[0]
    if extra_logit is not None:
        lse = LogSumExp.of(jnp.full_like(first.lse.peak, extra_logit))
        return kernels.merge(*results, Result(jnp.zeros_like(first.out), lse)).out
    if len(results) == 1:
        return first.out
    out, lse = kernels.merge(*results)
    # For a query that sees nothing, each part has given the mean of its own values.
    mean = sum(one.out * (size / sum(lengths)) for one, size in zip(results, lengths, strict=True))
    return jnp.where(kernels.per_row(jnp.isneginf(lse.peak)), mean, out)
