"""The backend that runs flash attention in plain JAX, on any device and with any mask.

The T×S logits are cut into tiles, and loops visit one tile at a time, for all rows and heads at
once. So memory grows only linearly with length. A tile in which nothing is visible is skipped.

The forward pass takes each tile of queries in turn, and keeps a running softmax over the tiles of
keys. The backward pass computes each tile's logits again, and uses the saved log-sum-exp to turn
them into probabilities. Within a tile, heads come before positions, as in `[B,N,T,H]`.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Bool

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends import base
from praxis_cudnn_attn.attention.kernels import (
    Kernel,
    Nothing,
    Prepare,
    Span,
    add_part,
    axis_slicer,
    pad_to,
    round_up,
    scale_products,
    sum_like,
)
from praxis_cudnn_attn.attention.kv_cache import Cache
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import Analysis, analyse
from praxis_cudnn_attn.attention.types import (
    Grads,
    LogSumExp,
    Operands,
    Problem,
    Refusal,
    Result,
    Saved,
    by_key_head,
)

# How many logits a tile may have, over all rows and heads. A CPU wants them to fit in its cache,
# and an accelerator wants enough work to hide the loop's launches.
_CPU_TILE = 2**18
_ACCELERATOR_TILE = 2**22

# How many queries or keys a tile aims for. It takes the smallest side if no larger one fits.
_LARGER_SIDES = 1024, 512, 256
SMALLEST_SIDE = 128

# A row of a mixed batch runs in pieces of these many tokens. They suit a prompt, the drafts of
# speculative decoding, and a single token.
_PIECE_SIZES = 128, 16, 1

# Returns what a tile adds to the gradients, given the indices of its query tile and key tile.
type _TileGrads = Callable[[Array, Array], Grads]

# How many of a row's tokens are done, and the whole batch's result so far.
type _Progress = tuple[Array, Result]


class Blockwise(base.Backend):
    """Flash attention in plain JAX. It has every feature, and takes any dtype but float64."""

    name = "blockwise"
    features = frozenset(
        {
            "bias",
            "functions",
            "logit_cap",
            "dropout",
            "value_size",
            "cache",
            "max_logit",
            "symbolic_batch",
        }
    )
    mask_parts = base.POSITIONS | base.DOCUMENTS | {"dense"}

    def limits(self, problem: Problem) -> Iterator[Refusal]:
        if problem.dtype == jnp.float64:
            reason = "it accumulates in float32, and the inputs are float64"
            yield Refusal(reason, "cast the inputs to float32", changes_maths=True)

    def branches(self, problem: Problem) -> list[base.Branch]:
        return [base.Branch(self.name, _kernel, words=("tiles, skipping the empty ones",))]


BACKEND = Blockwise()


def _kernel(share: base.Share) -> Kernel:
    """Builds the kernel. A mixed batch runs row by row, with a tiled kernel for each piece."""

    def kernel_for_piece(mask: Mask, operands: Operands) -> Kernel:
        analysis = analyse(mask, operands.extent)
        return _tiled_kernel(share._replace(mask=mask, analysis=analysis, operands=operands))

    if share.operands.cache.query_starts is not None:
        return RowByRow(kernel_for_piece, share.mask)
    return _tiled_kernel(share)


def _tiled_kernel(share: base.Share) -> "Tiles":
    q_len, kv_len = share.operands.lengths
    query_side = _largest_side_in_budget(share)
    key_side = query_side
    if share.problem.serving.is_mixed and q_len < query_side:
        key_side *= 4  # with one row and few queries, a tile would otherwise be tiny
    return Tiles(
        problem=share.problem,
        mask=share.mask,
        analysis=share.analysis,
        queries=_TiledAxis.with_even_tiles(q_len, query_side),
        keys=_TiledAxis.with_even_tiles(kv_len, key_side),
    )


def _largest_side_in_budget(share: base.Share) -> int:
    """Returns the side of the largest square tile whose logits suit the device."""
    query = share.operands.query
    if share.is_one_of_several:  # a branch's buffers are reserved even if it never runs
        budget = min(_ACCELERATOR_TILE, query.size // 16)
    elif share.problem.target.platform == "cpu":
        budget = _CPU_TILE
    else:
        budget = _ACCELERATOR_TILE

    batch, _, heads, _ = query.shape
    if jax.export.is_symbolic_dim(batch):
        batch = 1
    for side in _LARGER_SIDES:
        if batch * heads * side**2 <= budget:
            return side
    return SMALLEST_SIDE


class _TiledAxis(NamedTuple):
    """The queries or the keys, cut into tiles. In each method, `index` is the number of a tile.

    The last tile is moved back to end with the row, since padding would copy the arrays. The
    positions that it then shares with the tile before are hidden in it.
    """

    length: int
    tile_size: int

    @classmethod
    def with_even_tiles(cls, length: int, largest_tile: int) -> "_TiledAxis":
        """Cuts an axis into as few tiles as possible, sized so that the last overlaps little."""
        tile_count = math.ceil(length / largest_tile)
        tile_size = round_up(math.ceil(length / tile_count), 8)
        return cls(length, min(tile_size, length))

    @property
    def tile_count(self) -> int:
        return math.ceil(self.length / self.tile_size)

    def start(self, index: Array) -> Array:
        """Returns the tile's first position."""
        return jnp.minimum(index * self.tile_size, self.length - self.tile_size)

    def positions(self, index: Array) -> Array:
        """Returns all of the tile's positions."""
        return self.start(index) + jnp.arange(self.tile_size, dtype=jnp.int32)

    def is_new(self, index: Array) -> Array:
        """Returns True for each of the tile's positions that no earlier tile holds."""
        return self.positions(index) >= index * self.tile_size

    def take(self, rows: Array, index: Array) -> Array:
        """Returns a tile of a `[B,L,N,H]` array, as `[B,N,tile_size,H]`."""
        return lax.dynamic_slice_in_dim(rows, self.start(index), self.tile_size, 1).swapaxes(1, 2)

    def put(self, rows: Array, tile: Array, index: Array) -> Array:
        """Returns `rows` with one tile replaced. It is the inverse of `take`."""
        tile = tile.swapaxes(1, 2).astype(rows.dtype)
        return lax.dynamic_update_slice_in_dim(rows, tile, self.start(index), 1)

    def for_each_tile[T](self, step: Callable[[Array, T], T], state: T) -> T:
        """Runs `state = step(index, state)` for each tile, from the last to the first.

        In that order, what the last tile writes for its hidden positions is then overwritten.
        """
        last = jnp.int32(self.tile_count - 1)

        def step_from_the_end(tiles_done: Array, state: T) -> T:
            return step(last - tiles_done, state)

        final_state: T = lax.fori_loop(0, self.tile_count, step_from_the_end, state)
        return final_state


class _Tile(NamedTuple):
    """One tile's logits, and the keys and values that go with them."""

    logits: Array  # minus infinity where hidden
    pull_back: Any  # takes the logits' gradient to those of the scores and the score terms
    keys: Array
    values: Array


class _RunningSoftmax(NamedTuple):
    """The forward pass's sums for a tile of queries, over the keys that it has visited so far.

    Each key's weight is `exp(logit - peak)`.
    """

    weighted_values: Array
    peak: Array  # the largest logit
    total_weight: Array


@dataclasses.dataclass
class Tiles(Kernel):
    """Both passes, one tile at a time. Throughout, `i` numbers query tiles and `j` key tiles."""

    problem: Problem
    mask: Mask
    analysis: Analysis
    queries: _TiledAxis
    keys: _TiledAxis

    def forward(self, operands: Operands) -> Result:
        live = self.live(operands)

        def write_query_tile(i: Array, result: Result) -> Result:
            def put_lse(whole: Array, tile: Array) -> Array:
                return lax.dynamic_update_slice_in_dim(whole, tile, self.queries.start(i), 2)

            sums = self._softmax_over_keys(operands, live, i)
            total = jnp.where(sums.total_weight == 0, 1, sums.total_weight)
            lse = jax.tree.map(put_lse, result.lse, LogSumExp(sums.peak, jnp.log(total)))
            out = self.queries.put(result.out, sums.weighted_values / total[..., None], i)
            return Result(out, lse)

        return self.queries.for_each_tile(write_query_tile, Nothing().forward(operands))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        delta = saved.delta if operands.delta is None else operands.delta
        tile_grads = functools.partial(self._tile_grads, operands, saved, delta)
        live = self.live(operands)

        # Summing into a 16-bit query gradient would lose precision, and a float32 copy of it would
        # be the largest buffer here. So 16-bit inputs get a second sweep, by queries.
        if operands.query.dtype == jnp.float32:
            return self._sweep_keys(operands, live, tile_grads, with_queries=True)
        grads = self._sweep_keys(operands, live, tile_grads, with_queries=False)
        return grads._replace(query=self._sweep_queries(operands, live, tile_grads))

    def visited_logits(self, operands: Operands) -> dict[str, Array]:
        logits_per_tile = operands.query.shape[0] * self.queries.tile_size * self.keys.tile_size
        return {"both passes": self.live(operands).sum(dtype=jnp.float32) * logits_per_tile}

    def live(self, operands: Operands) -> Bool[Array, "query_tiles key_tiles"]:
        """Returns which tiles to visit. In the others, no row of the batch sees anything."""
        in_range = self._tiles_in_range()
        if self.mask.dense is None and not self.problem.formula.mask_function:
            return in_range

        # An array or a function can hide whole tiles within the ranges, so each of those is tested.
        def test_key_tiles(i: Array) -> Array:
            def test_tile(j: Array, is_live: Array) -> Array:
                return is_live.at[j].set(self._allowed(operands, i, j).any())

            candidates = in_range[i]
            all_false = _float32_zeros(operands, self.keys.tile_count) != 0
            return _for_each_live(candidates, test_tile, all_false)

        live: Array = lax.map(test_key_tiles, jnp.arange(self.queries.tile_count, dtype=jnp.int32))
        return live

    def _tiles_in_range(self) -> Bool[Array, "query_tiles key_tiles"]:
        """Returns True for the tiles between the first and last key that their queries see."""
        ranges = self.analysis.key_ranges(self.mask)
        past_all_keys = self.keys.length

        def by_query_tile(by_query: Array, fill: int) -> Array:
            padded_length = self.queries.tile_count * self.queries.tile_size
            return pad_to(by_query, {0: padded_length}, fill).reshape(-1, self.queries.tile_size)

        start = jnp.where(ranges.live, ranges.start, past_all_keys).min(axis=0)
        start = by_query_tile(start, fill=past_all_keys).min(axis=1)
        end = by_query_tile(ranges.end.max(axis=0), fill=0).max(axis=1)

        first_key = jnp.arange(self.keys.tile_count, dtype=jnp.int32)[None] * self.keys.tile_size
        return (first_key < end[:, None]) & (first_key + self.keys.tile_size > start[:, None])

    def _softmax_over_keys(self, operands: Operands, live: Array, i: Array) -> _RunningSoftmax:
        """Returns the sums for one tile of queries, over all of its live tiles of keys."""
        query = self.queries.take(operands.query, i)

        def add_key_tile(j: Array, sums: _RunningSoftmax) -> _RunningSoftmax:
            tile = self._compute_tile(operands, query, i, j)
            peak = jnp.maximum(sums.peak, tile.logits.max(axis=-1))
            shift = jnp.where(jnp.isneginf(peak), 0, peak)
            weights = jnp.exp(tile.logits - shift[..., None])
            rescale = jnp.exp(sums.peak - shift)  # moves the earlier sums to the new peak

            kept_weights = weights * self._dropout_factors(operands, i, j)
            weighted_values = rescale[..., None] * sums.weighted_values
            weighted_values += _sum_over_keys(kept_weights, tile.values)
            total_weight = rescale * sums.total_weight + weights.sum(axis=-1)
            return _RunningSoftmax(weighted_values, peak, total_weight)

        batch, _, heads, _ = operands.query.shape
        shape = (batch, heads, self.queries.tile_size)
        zeros = _float32_zeros(operands, *shape)
        before_any_key = _RunningSoftmax(
            weighted_values=_float32_zeros(operands, *shape, operands.value_size),
            peak=zeros - jnp.inf,
            total_weight=zeros,
        )
        return _for_each_live(live[i], add_key_tile, before_any_key)

    def _sweep_keys(
        self, operands: Operands, live: Array, tile_grads: _TileGrads, *, with_queries: bool
    ) -> Grads:
        """Returns the gradients, from an outer loop over key tiles and an inner one over queries.

        The queries' gradient is left at 0 unless `with_queries` is set.
        """
        batch, _, kv_heads, _ = operands.key.shape
        tile_shape = (batch, kv_heads, self.keys.tile_size)

        def write_key_tile(j: Array, grads: Grads) -> Grads:
            # In `sums`, the key and value are one float32 tile. The other gradients are whole.
            def add_query_tile(i: Array, sums: Grads) -> Grads:
                part = tile_grads(i, j)
                d_query = sums.query
                if with_queries:
                    d_query_tile = self.queries.take(d_query, i) + part.query
                    d_query = self.queries.put(d_query, d_query_tile, i)
                others = add_part(_without_qkv(sums), _without_qkv(part), self._spans(i, j))
                return others._replace(
                    query=d_query, key=sums.key + part.key, value=sums.value + part.value
                )

            sums = grads._replace(
                key=_float32_zeros(operands, *tile_shape, operands.key.shape[3]),
                value=_float32_zeros(operands, *tile_shape, operands.value.shape[3]),
            )
            sums = _for_each_live(live[:, j], add_query_tile, sums)
            return sums._replace(
                key=self.keys.put(grads.key, sums.key, j),
                value=self.keys.put(grads.value, sums.value, j),
            )

        zeros = jax.tree.map(jnp.zeros_like, operands.differentiable)
        # Many tiles add to the same entry of a term, so those gradients are summed in float32.
        grads = zeros._replace(score_terms=_as_float32(zeros.score_terms))
        grads = self.keys.for_each_tile(write_key_tile, grads)
        cast_back: Grads = jax.tree.map(lambda grad, zero: grad.astype(zero.dtype), grads, zeros)
        return cast_back

    def _sweep_queries(self, operands: Operands, live: Array, tile_grads: _TileGrads) -> Array:
        """Returns the queries' gradient alone, with each of its tiles summed in float32."""
        batch, _, heads, head_dim = operands.query.shape

        def write_query_tile(i: Array, d_query: Array) -> Array:
            def add_key_tile(j: Array, total: Array) -> Array:
                return total + tile_grads(i, j).query

            zeros = _float32_zeros(operands, batch, heads, self.queries.tile_size, head_dim)
            total = _for_each_live(live[i], add_key_tile, zeros)
            return self.queries.put(d_query, total, i)

        return self.queries.for_each_tile(write_query_tile, jnp.zeros_like(operands.query))

    def _tile_grads(
        self, operands: Operands, saved: Saved, delta: Array, i: Array, j: Array
    ) -> Grads:
        """Returns what one tile adds to each gradient. All but the bias's are in float32."""
        query = self.queries.take(operands.query, i)
        d_out = self.queries.take(saved.d_out, i)
        cut = axis_slicer(self._spans(i, j))
        peak = cut(saved.lse.peak, "bnt")[..., None]
        rest = cut(saved.lse.rest, "bnt")[..., None]
        delta = cut(delta, "bnt")[..., None]

        tile = self._compute_tile(operands, query, i, j)
        dropout = self._dropout_factors(operands, i, j)
        # A logit could exceed its peak, if the compiler rounds it otherwise than it did before.
        probs = jnp.exp(jnp.minimum(tile.logits - peak, 0) - rest)
        d_probs = dropout * _dot_products(d_out, tile.values)
        d_scores, d_terms = tile.pull_back(probs * (d_probs - delta))

        kv_heads = operands.key.shape[2]
        scale = self.problem.formula.scale
        return Grads(
            query=scale * _sum_over_keys(d_scores, tile.keys),
            key=scale * _sum_over_queries(d_scores, query, kv_heads),
            value=_sum_over_queries(probs * dropout, d_out, kv_heads),
            bias=None if operands.bias is None else sum_like(d_scores, cut(operands.bias, "bnts")),
            score_terms=d_terms,
            delta=None if operands.delta is None else jnp.sum(probs * d_probs, axis=-1),
        )

    def _compute_tile(self, operands: Operands, query: Array, i: Array, j: Array) -> _Tile:
        """Loads one tile's keys and values, and computes its logits. `query` is tile `i`.

        A *score* is a scaled product plus its bias. The score function, the cap and the mask then
        turn it into a logit.
        """
        formula = self.problem.formula
        allowed = self._allowed(operands, i, j)
        bias_and_terms = _without_qkv(operands).map(axis_slicer(self._spans(i, j)))
        keys, values = self._load_keys_and_values(operands, allowed, j)

        def scores_to_logits(scores: Array, float_terms: tuple[Any, ...]) -> Array:
            if formula.score_function:
                # A term that has no gradient is None in `float_terms`.
                pairs = zip(bias_and_terms.score_terms, float_terms, strict=True)
                terms = [term if float_term is None else float_term for term, float_term in pairs]
                scores = formula.score_function.scores(scores, terms, allowed)
                scores = jnp.where(allowed, scores, 0)  # a hidden NaN would spoil the gradient
            if formula.logit_cap:
                scores = formula.logit_cap * jnp.tanh(scores / formula.logit_cap)
            return jnp.where(allowed, scores, -jnp.inf)

        scores = scale_products(_dot_products(query, keys), formula.scale)
        if bias_and_terms.bias is not None:
            scores += bias_and_terms.bias
        float_terms = _as_float32(bias_and_terms.differentiable.score_terms)
        logits, pull_back = jax.vjp(scores_to_logits, scores, float_terms)
        return _Tile(logits, pull_back, keys, values)

    def _load_keys_and_values(
        self, operands: Operands, allowed: Array, j: Array
    ) -> tuple[Array, Array]:
        """Returns a tile of keys and its values. Those that none of its queries sees are zeroed."""
        cache = operands.cache
        keys = self._load(operands, operands.key, cache.key_scale, j)
        if cache.value_size:  # a latent cache, whose values are the start of each key
            values = keys[..., : cache.value_size]
        else:
            values = self._load(operands, operands.value, cache.value_scale, j)

        has_mask_function = self.problem.formula.mask_function is not None
        if has_mask_function or not masks.sees_itself(self.mask, *operands.lengths):
            unused = by_key_head(~allowed.any(axis=2), keys.shape[1])[..., None]
            keys = jnp.where(unused, 0, keys)
            values = jnp.where(unused, 0, values)
        return keys, values

    def _load(self, operands: Operands, stored: Array, scale: Array | None, j: Array) -> Array:
        """Returns a tile of the stored keys or values, scaled and cast to the queries' dtype."""
        cache = operands.cache
        page_size = stored.shape[1]
        tile = self._read_tile(stored, cache.page_table, page_size, j)
        if scale is not None:
            tile = tile.astype(jnp.float32) * self._read_tile(scale, cache.page_table, page_size, j)
        if cache.first_head is not None:
            tile = lax.dynamic_slice_in_dim(tile, cache.first_head[0], operands.kv_heads, axis=1)
        return tile.astype(operands.query.dtype)

    def _read_tile(self, array: Array, page_table: Array | None, page_size: int, j: Array) -> Array:
        """Returns a tile of keys, values or scales, through the page table if there is one."""
        differs_by_position = array.shape[1] > 1  # a scale may not
        if page_table is None:
            return self.keys.take(array, j) if differs_by_position else array.swapaxes(1, 2)

        if page_table.shape == (1, 1) and differs_by_position:
            # With only one page, a slice is quicker than a gather.
            page = jnp.maximum(page_table[0, 0], 0)
            first_key = self.keys.start(j)
            zero = jnp.int32(0)
            corner = jnp.stack([page, first_key, zero, zero])
            tile = lax.dynamic_slice(array, corner, (1, self.keys.tile_size, *array.shape[2:]))
        else:
            page_in_row, place_on_page = jnp.divmod(self.keys.positions(j), page_size)
            entries = array.at[page_table[:, page_in_row], place_on_page[None]]
            tile = entries.get(mode="clip", wrap_negative_indices=False)
        return tile.swapaxes(1, 2)

    def _allowed(self, operands: Operands, i: Array, j: Array) -> Array:
        """Returns True for the tile's logits that are visible, and that no other tile counts."""
        spans = self._spans(i, j)
        mask = masks.tile(self.mask, *spans["t"], *spans["s"])
        allowed = mask.to_dense(self.queries.tile_size, self.keys.tile_size)
        is_new = self.queries.is_new(i)[:, None] & self.keys.is_new(j)[None]
        allowed &= is_new[None, None]

        mask_function = self.problem.formula.mask_function
        if mask_function:
            terms = _without_qkv(operands).map(axis_slicer(spans)).mask_terms
            allowed &= mask_function.allowed(terms)
        return allowed

    def _spans(self, i: Array, j: Array) -> dict[str, Span]:
        """Returns the start and length of the tile's queries and keys, by their axes' letters."""
        return {
            "t": (self.queries.start(i), self.queries.tile_size),
            "s": (self.keys.start(j), self.keys.tile_size),
        }

    def _dropout_factors(self, operands: Operands, i: Array, j: Array) -> Array | float:
        """Returns the factor that dropout puts on each of the tile's probabilities.

        The random bits are a hash of the two positions, so they do not depend on the tiles' sizes.
        """
        if operands.seeds is None:
            return 1.0
        q_positions = self.queries.positions(i).astype(jnp.uint32)[:, None]
        kv_positions = self.keys.positions(j).astype(jnp.uint32)
        seeds = operands.seeds[:, :, None, None]
        zeros = jnp.zeros_like(seeds[..., 0])  # gives the positions the seeds' rank and variance
        hash_inputs = jnp.broadcast_arrays(
            seeds[..., 0], seeds[..., 1], zeros + q_positions, zeros + kv_positions
        )
        bits, _ = threefry2x32_p.bind(*hash_inputs)

        rate = self.problem.formula.dropout_rate
        is_kept = bits >= jnp.uint32(int(rate * 2**32))
        return jnp.where(is_kept, jnp.float32(1 / (1 - rate)), 0)


def _without_qkv(operands: Operands) -> Operands:
    """Returns the operands without the queries, keys and values, or their cache.

    What remains has its heads before its positions already, so a tile of it is a plain slice.
    """
    return operands._replace(query=None, key=None, value=None, cache=Cache())  # type: ignore[arg-type]


def _for_each_live[T](live: Array, step: Callable[[Array, T], T], state: T) -> T:
    """Runs `state = step(index, state)` for each index at which `live` is True, in order."""
    indices = jnp.arange(live.size, dtype=jnp.int32)

    def next_live(previous: Array | int) -> Array:
        return jnp.min(jnp.where(live & (indices > previous), indices, live.size))

    def has_more(carry: tuple[Array, T]) -> Array:
        index, _ = carry
        return index < live.size

    def advance(carry: tuple[Array, T]) -> tuple[Array, T]:
        index, state = carry
        return next_live(index), step(index, state)

    _, state = lax.while_loop(has_more, advance, (next_live(-1), state))
    return state


def _float32_zeros(operands: Operands, *shape: int) -> Array:
    """Returns zeros that vary along the queries' mesh axes, as `shard_map` asks of a carry."""
    return jnp.zeros_like(operands.query, jnp.float32, shape=shape)


def _as_float32(terms: tuple[Any, ...]) -> tuple[Any, ...]:
    return jax.tree.map(lambda term: term.astype(jnp.float32), terms)


def _group_heads(tile: Array, kv_heads: int) -> Array:
    """Reshapes `[B,N,T,·]` to `[B,K,G·T,·]`: the G heads that share keys become more queries."""
    return tile.reshape(tile.shape[0], kv_heads, -1, tile.shape[3])


def _matmul(equation: str, left: Array, right: Array) -> Array:
    """Multiplies in the dtype of `right`, and accumulates in float32."""
    return jnp.einsum(equation, left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _dot_products(queries: Array, keys: Array) -> Array:
    """Multiplies `[B,N,T,H]` by `[B,K,S,H]`, to give `[B,N,T,S]`."""
    product = _matmul("bkth,bksh->bkts", _group_heads(queries, keys.shape[1]), keys)
    return product.reshape(*queries.shape[:3], -1)


def _sum_over_keys(weights: Array, keys: Array) -> Array:
    """Multiplies `[B,N,T,S]` by `[B,K,S,H]`, to give `[B,N,T,H]`."""
    product = _matmul("bkts,bksh->bkth", _group_heads(weights, keys.shape[1]), keys)
    return product.reshape(*weights.shape[:3], -1)


def _sum_over_queries(weights: Array, queries: Array, kv_heads: int) -> Array:
    """Multiplies `[B,N,T,S]` by `[B,N,T,H]`, and sums each group of heads, to give `[B,K,S,H]`."""
    weights = _group_heads(weights, kv_heads)
    queries = _group_heads(queries, kv_heads)
    return _matmul("bkts,bkth->bksh", weights, queries)


@dataclasses.dataclass
class RowByRow(Kernel):
    """Runs a mixed batch, in which the queries of all rows lie end to end, one row at a time.

    How many tokens a row has is known only from the data, and a kernel needs fixed shapes. So each
    row runs in pieces of a few fixed sizes, the largest first.
    """

    prepare: Prepare  # builds the kernel for one piece
    mask: Mask

    def forward(self, operands: Operands) -> Result:
        starts = operands.cache.query_starts
        assert starts is not None
        token_count = operands.query.shape[1]
        sizes = sorted({min(size, token_count) for size in _PIECE_SIZES}, reverse=True)

        def add_pieces(row: Array, size: int, next_size: int, progress: _Progress) -> _Progress:
            # A remainder of up to this many tokens would leave a piece mostly empty, so it is left
            # to the next size.
            small_remainder = min(2 * next_size, size - 1, next_size**2)
            end = starts[row + 1] - starts[row] - small_remainder

            def has_more(progress: _Progress) -> Array:
                tokens_done, _ = progress
                return tokens_done < end

            add_piece = functools.partial(self._add_piece, operands, row, size)
            return lax.while_loop(has_more, add_piece, progress)

        def add_row(row: Array, result: Result) -> Result:
            progress = (jnp.zeros_like(starts[0]), result)
            for size, next_size in itertools.pairwise([*sizes, 0]):
                progress = add_pieces(row, size, next_size, progress)
            _, result = progress
            return result

        result: Result = lax.fori_loop(0, len(starts) - 1, add_row, Nothing().forward(operands))
        return result

    def backward(self, operands: Operands, saved: Saved) -> NoReturn:
        raise NotImplementedError("A mixed batch has no backward pass.")

    def _add_piece(
        self, operands: Operands, row: Array, size: int, progress: _Progress
    ) -> _Progress:
        """Runs the next `size` tokens of a row, and writes their results into the batch's."""
        tokens_done, result = progress
        starts = operands.cache.query_starts
        assert starts is not None
        place_in_row = tokens_done + jnp.arange(size, dtype=jnp.int32)
        token = starts[row] + place_in_row
        is_past_the_row = starts[row] + place_in_row >= starts[row + 1]

        def cut_to_piece(array: Array, letters: str) -> Array:
            if letters[0] == "b" and len(array) > 1:
                array = lax.dynamic_index_in_dim(array, row)
            if "t" in letters:
                array = jnp.take(array, place_in_row, letters.index("t"), mode="clip")
            return array

        mask = masks.map_arrays(masks.with_key_ids(self.mask), cut_to_piece)
        mask = masks.shift_queries(mask, tokens_done)
        mask = masks.hide_queries(mask, is_past_the_row[None])

        if operands.cache.page_table is None:
            # To read a row of an ordinary cache where it lies, treat that row as a single page.
            page_table = jnp.full((1, 1), row, jnp.int32)
        else:
            page_table = cut_to_piece(operands.cache.page_table, "bu")
        piece = _without_qkv(operands).map(cut_to_piece)
        piece = piece._replace(
            query=jnp.take(operands.query, token, 1, mode="clip"),
            key=operands.key,
            value=operands.value,
            cache=dataclasses.replace(operands.cache, page_table=page_table, query_starts=None),
        )
        piece_out, piece_lse = self.prepare(mask, piece).forward(piece)

        # A token past the row's end is sent out of bounds, so that its result is dropped.
        destination = jnp.where(is_past_the_row, operands.query.shape[1], token)

        def put_lse(whole: Array, part: Array) -> Array:
            return whole.at[..., destination].set(part, mode="drop")

        lse = jax.tree.map(put_lse, result.lse, piece_lse)
        tokens_done += size
        out = result.out.at[:, destination].set(piece_out, mode="drop")
        return tokens_done, Result(out, lse)
