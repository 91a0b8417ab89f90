"""Flash attention in plain JAX: any device, dtype and mask, in memory linear in length."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Bool

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends import base, memory
from praxis_cudnn_attn.attention.backends.base import Route
from praxis_cudnn_attn.attention.kernels import (
    Kernel,
    Nothing,
    PadToTiles,
    Span,
    add_part,
    cutting,
    pad_to,
    round_up,
    scaled,
    sum_like,
)
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.attention.types import (
    Grads,
    LogSumExp,
    Operands,
    Problem,
    Refusal,
    Result,
    Saved,
)

# Logits in one tile, over all rows and heads. A CPU wants them in cache; an accelerator wants
# enough work to hide the loop's launches.
_CPU_TILE = 2**18
_ACCELERATOR_TILE = 2**22
_SMALLEST_SIDE = 128

# Up to this many logits a head, `auto` keeps the dense product. On a CPU that was measured to be
# faster. The accelerator's figure is an estimate.
_SHORT_ON_CPU = 256**2
_SHORT_ON_ACCELERATOR = 1024**2


class Blockwise(base.FusedBackend):
    name = "blockwise"
    features = frozenset({"bias", "functions", "logit_cap", "dropout", "symbolic_batch"})
    mask_parts = base.POSITIONS | base.DOCUMENTS | {"dense"}
    takes_any_data = skips_hidden_tiles = True

    def limits(self, problem: Problem) -> Iterator[Refusal]:
        if problem.dtype == jnp.float64:
            reason = "it accumulates in float32, and the inputs are float64"
            yield Refusal(reason, "cast the inputs to float32", changes_maths=True)

    def why_auto_skips(self, route: Route) -> Refusal | None:
        problem = route.problem
        limit = _SHORT_ON_CPU if problem.target.platform == "cpu" else _SHORT_ON_ACCELERATOR
        if problem.q_len * problem.kv_len > limit or problem.sequence_is_sharded:
            return None
        return Refusal(
            "rows this short are not worth its loop", "use backend='blockwise' to save memory"
        )

    def temporary_bytes(self, route: Route) -> int:
        """Four float32 tiles of the smallest size, and its padded inputs and gradients."""
        problem = route.problem
        tile = min(problem.q_len, _SMALLEST_SIDE) * min(problem.kv_len, _SMALLEST_SIDE)
        copy = memory.one_copy(problem, problem.q_len, problem.kv_len, problem.head_dim)
        return 16 * problem.batch * problem.heads * tile + 4 * copy

    def describe(self, route: Route) -> str:
        return "tiles, skipping the empty ones"

    def prepare(self, route: Route, mask: Mask, operands: Operands) -> Kernel:
        tiles = self._tiles(route, mask, operands)
        rows, columns = tiles.live.shape
        return PadToTiles(
            tiles, rows * tiles.q_tile, columns * tiles.kv_tile, operands.query.shape[3]
        )

    def logits_computed(self, route: Route, mask: Mask, operands: Operands) -> dict[str, Array]:
        tiles = self._tiles(route, mask, operands)
        each = operands.query.shape[0] * tiles.q_tile * tiles.kv_tile
        return {"both passes": tiles.live.sum(dtype=jnp.float32) * each}

    def _tiles(self, route: Route, mask: Mask, operands: Operands) -> "_Tiles":
        problem = route.problem
        budget = _CPU_TILE if problem.target.platform == "cpu" else _ACCELERATOR_TILE
        if route.fallback is self:  # a branch's buffers are reserved even if it never runs
            budget = min(_ACCELERATOR_TILE, operands.query.size // 16)
        batch, _, heads, _ = operands.query.shape
        batch = 1 if jax.export.is_symbolic_dim(batch) else batch
        fitting = (side for side in (1024, 512, 256) if batch * heads * side**2 <= budget)
        side = next(fitting, _SMALLEST_SIDE)
        # As few tiles as that side allows, made equal so that little padding is needed.
        q_tile, kv_tile = (
            round_up(math.ceil(size / math.ceil(size / side)), 8) for size in operands.lengths
        )
        lengths = round_up(operands.lengths[0], q_tile), round_up(operands.lengths[1], kv_tile)
        live = _live_tiles(mask, operands, lengths, q_tile, kv_tile)
        return _Tiles(
            problem, masks.extended(mask, operands.lengths, lengths), live, q_tile, kv_tile
        )


BACKEND = Blockwise()


def _live_tiles(
    mask: Mask,
    operands: Operands,
    lengths: tuple[int, int],
    q_tile: int,
    kv_tile: int,
) -> Bool[Array, "query_tiles key_tiles"]:
    """False for the tiles in which no row of the batch sees anything."""
    if mask.dense is not None:
        allowed = mask.to_dense(*operands.lengths).any(axis=(0, 1))
        allowed = pad_to(allowed, dict(enumerate(lengths)))
        return allowed.reshape(-1, q_tile, lengths[1] // kv_tile, kv_tile).any(axis=(1, 3))
    ranges = analysis.key_ranges(mask, operands.extent)
    start = jnp.where(ranges.live, ranges.start, lengths[1]).min(axis=0)
    start = pad_to(start, {0: lengths[0]}, lengths[1]).reshape(-1, q_tile).min(axis=1)
    end = pad_to(ranges.end.max(axis=0), {0: lengths[0]}).reshape(-1, q_tile).max(axis=1)
    edges = jnp.arange(0, lengths[1], kv_tile)
    return (edges < end[:, None]) & (edges + kv_tile > start[:, None])


@dataclasses.dataclass
class _Tiles(Kernel):
    """Both passes, over lengths that the tiles divide. `i` counts query tiles, `j` key tiles."""

    problem: Problem
    mask: Mask
    live: Array
    q_tile: int
    kv_tile: int

    def forward(self, operands: Operands) -> Result:
        batch, _, heads, head_dim = operands.query.shape

        def fill_queries(i: Array, result: Result) -> Result:
            query = self._queries(operands.query, i)

            def add_keys(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                out, top, total = state
                logits = self._logits(operands, query, i, j)[0]
                new_top = jnp.maximum(top, logits.max(axis=-1))
                shift = jnp.where(jnp.isneginf(new_top), 0, new_top)
                weights, decay = jnp.exp(logits - shift[..., None]), jnp.exp(top - shift)
                kept = weights * self._dropout(operands, i, j)
                out = decay[..., None] * out + _times_keys(kept, self._keys(operands.value, j))
                return out, new_top, decay * total + weights.sum(axis=-1)

            zeros = _zeros(operands, batch, heads, self.q_tile)
            empty = _zeros(operands, batch, heads, self.q_tile, head_dim), zeros - jnp.inf, zeros
            out, top, total = _for_live(self.live[i], add_keys, empty)
            total = jnp.where(total == 0, 1, total)
            lse = jax.tree.map(
                lambda whole, part: lax.dynamic_update_slice_in_dim(
                    whole, part, i * self.q_tile, 2
                ),
                result.lse,
                LogSumExp(top, jnp.log(total)),
            )
            return Result(_put(result.out, out / total[..., None], i), lse)

        blank = Nothing().forward(operands)
        return lax.fori_loop(0, self.live.shape[0], fill_queries, blank)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        delta = jnp.sum(saved.out.astype(jnp.float32) * saved.d_out, axis=-1).swapaxes(1, 2)

        def tile_grads(i: Array, j: Array) -> Grads:
            return self._tile_grads(operands, saved, delta, i, j)

        # Summing into a 16-bit query gradient would lose precision, and a float32 copy of it would
        # be the largest buffer here. So 16-bit inputs get a second sweep, by queries.
        one_sweep = operands.query.dtype == jnp.float32
        grads = self._sweep_keys(operands, tile_grads, with_queries=one_sweep)
        return (
            grads if one_sweep else grads._replace(query=self._sweep_queries(operands, tile_grads))
        )

    def _sweep_keys(
        self, operands: Operands, tile_grads: Callable[[Array, Array], Grads], *, with_queries: bool
    ) -> Grads:
        batch, _, kv_heads, head_dim = operands.key.shape

        def fill_keys(j: Array, grads: Grads) -> Grads:
            def add_queries(i: Array, sums: Grads) -> Grads:
                part = tile_grads(i, j)
                d_query = sums.query
                if with_queries:
                    d_query = _put(d_query, self._queries(d_query, i) + part.query, i)
                others = add_part(_without_rows(sums), _without_rows(part), self._spans(i, j))
                return others._replace(
                    query=d_query, key=sums.key + part.key, value=sums.value + part.value
                )

            zeros = _zeros(operands, batch, kv_heads, self.kv_tile, head_dim)
            sums = _for_live(self.live[:, j], add_queries, grads._replace(key=zeros, value=zeros))
            return sums._replace(
                key=_put(grads.key, sums.key, j), value=_put(grads.value, sums.value, j)
            )

        blank = jax.tree.map(jnp.zeros_like, operands.differentiable)
        # Many tiles add to the same entry of a term.
        wide = jax.tree.map(lambda term: term.astype(jnp.float32), blank.score_terms)
        grads = lax.fori_loop(0, self.live.shape[1], fill_keys, blank._replace(score_terms=wide))
        narrow: Grads = jax.tree.map(lambda grad, like: grad.astype(like.dtype), grads, blank)
        return narrow

    def _sweep_queries(
        self, operands: Operands, tile_grads: Callable[[Array, Array], Grads]
    ) -> Array:
        batch, _, heads, head_dim = operands.query.shape

        def fill_queries(i: Array, d_query: Array) -> Array:
            zeros = _zeros(operands, batch, heads, self.q_tile, head_dim)
            total = _for_live(self.live[i], lambda j, total: total + tile_grads(i, j).query, zeros)
            return _put(d_query, total, i)

        return lax.fori_loop(0, self.live.shape[0], fill_queries, jnp.zeros_like(operands.query))

    def _tile_grads(
        self, operands: Operands, saved: Saved, delta: Array, i: Array, j: Array
    ) -> Grads:
        """One tile's terms of each gradient, in float32, heads before positions."""
        query, d_out = self._queries(operands.query, i), self._queries(saved.d_out, i)
        peak, rest, delta = (
            lax.dynamic_slice_in_dim(statistic, i * self.q_tile, self.q_tile, 2)[..., None]
            for statistic in (*saved.lse, delta)
        )
        (logits, pull_back), kept = (
            self._logits(operands, query, i, j),
            self._dropout(operands, i, j),
        )
        # The compiler may round a logit otherwise than it did in the forward pass.
        probs = jnp.exp(jnp.minimum(logits - peak, 0) - rest)
        d_logits = probs * (kept * _dot_keys(d_out, self._keys(operands.value, j)) - delta)
        d_scores, d_terms = pull_back(d_logits)
        kv_heads, scale = operands.key.shape[2], self.problem.formula.scale
        d_bias = None
        if operands.bias is not None:
            d_bias = sum_like(d_scores, cutting(self._spans(i, j))(operands.bias, "bnts"))
        return Grads(
            query=scale * _times_keys(d_scores, self._keys(operands.key, j)),
            key=scale * _times_queries(d_scores, query, kv_heads),
            value=_times_queries(probs * kept, d_out, kv_heads),
            bias=d_bias,
            score_terms=d_terms,
        )

    def _logits(self, operands: Operands, query: Array, i: Array, j: Array) -> tuple[Array, Any]:
        """Minus infinity where hidden. And their pullback, to the scaled products and the terms."""
        formula, tile = (
            self.problem.formula,
            _without_rows(operands).map(cutting(self._spans(i, j))),
        )
        mask = masks.tile(self.mask, i * self.q_tile, self.q_tile, j * self.kv_tile, self.kv_tile)
        allowed = mask.to_dense(self.q_tile, self.kv_tile)
        if formula.mask_function:
            allowed &= formula.mask_function.allowed(tile.mask_terms)

        def from_scores(logits: Array, floats: tuple[Any, ...]) -> Array:
            if formula.score_function:
                terms = [
                    term if wide is None else wide.astype(term.dtype)
                    for term, wide in zip(tile.score_terms, floats, strict=True)
                ]
                logits = formula.score_function.scores(logits, terms, allowed)
                logits = jnp.where(
                    allowed, logits, 0
                )  # a hidden NaN would spoil the cap's gradient
            if cap := formula.logit_cap:
                logits = cap * jnp.tanh(logits / cap)
            return jnp.where(allowed, logits, -jnp.inf)

        scores = scaled(_dot_keys(query, self._keys(operands.key, j)), formula.scale)
        if tile.bias is not None:
            scores += tile.bias
        floats = jax.tree.map(
            lambda term: term.astype(jnp.float32), tile.differentiable.score_terms
        )
        return jax.vjp(from_scores, scores, floats)

    def _spans(self, i: Array, j: Array) -> dict[str, Span]:
        return {"t": (i * self.q_tile, self.q_tile), "s": (j * self.kv_tile, self.kv_tile)}

    def _dropout(self, operands: Operands, i: Array, j: Array) -> Array | float:
        """Each probability's factor. It hashes the positions, so any tiling gives the same."""
        if operands.seeds is None:
            return 1.0
        rows = (i * self.q_tile + jnp.arange(self.q_tile)).astype(jnp.uint32)[:, None]
        columns = (j * self.kv_tile + jnp.arange(self.kv_tile)).astype(jnp.uint32)
        seeds = operands.seeds[:, :, None, None]
        origin = jnp.zeros_like(seeds[..., 0])
        inputs = jnp.broadcast_arrays(seeds[..., 0], seeds[..., 1], origin + rows, origin + columns)
        bits, _ = threefry2x32_p.bind(*inputs)
        rate = self.problem.formula.dropout_rate
        return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), jnp.float32(1 / (1 - rate)), 0)

    def _queries(self, rows: Array, i: Array) -> Array:
        return _take(rows, i, self.q_tile)

    def _keys(self, rows: Array, j: Array) -> Array:
        return _take(rows, j, self.kv_tile)


def _without_rows(operands: Operands) -> Operands:
    """Leaves the bias and the terms, which have their heads before their positions already."""
    return operands._replace(query=None, key=None, value=None)  # type: ignore[arg-type]


def _for_live[T](live: Array, step: Callable[[Array, T], T], state: T) -> T:
    """Runs `step` for each index at which `live` is True."""
    index = jnp.arange(live.size, dtype=jnp.int32)

    def after(previous: Array | int) -> Array:
        return jnp.min(jnp.where(live & (index > previous), index, live.size))

    return lax.while_loop(
        lambda carry: carry[0] < live.size,
        lambda carry: (after(carry[0]), step(*carry)),
        (after(-1), state),
    )[1]


def _take(rows: Array, index: Array, size: int) -> Array:
    """Tile `index` of a `[B,T,N,H]` array, as `[B,N,size,H]`."""
    return lax.dynamic_slice_in_dim(rows, index * size, size, 1).swapaxes(1, 2)


def _put(rows: Array, tile: Array, index: Array) -> Array:
    tile = tile.swapaxes(1, 2).astype(rows.dtype)
    return lax.dynamic_update_slice_in_dim(rows, tile, index * tile.shape[1], 1)


def _zeros(operands: Operands, *shape: int) -> Array:
    # `zeros_like` keeps the variance that `shard_map` checks a loop's carry for.
    return jnp.zeros_like(operands.query, jnp.float32, shape=shape)


def _grouped(tile: Array, kv_heads: int) -> Array:
    """`[B,N,T,·]` to `[B,K,G·T,·]`: the heads that share keys become more queries."""
    return tile.reshape(tile.shape[0], kv_heads, -1, tile.shape[3])


def _matmul(equation: str, left: Array, right: Array) -> Array:
    return jnp.einsum(equation, left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _dot_keys(queries: Array, keys: Array) -> Array:
    product = _matmul("bkth,bksh->bkts", _grouped(queries, keys.shape[1]), keys)
    return product.reshape(*queries.shape[:3], -1)


def _times_keys(weights: Array, keys: Array) -> Array:
    product = _matmul("bkts,bksh->bkth", _grouped(weights, keys.shape[1]), keys)
    return product.reshape(*weights.shape[:3], -1)


def _times_queries(weights: Array, queries: Array, kv_heads: int) -> Array:
    return _matmul("bkts,bkth->bksh", _grouped(weights, kv_heads), _grouped(queries, kv_heads))
