"""Flash attention in plain JAX: any device, dtype and mask, in memory linear in length."""

import dataclasses
import functools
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
    cutting,
    pad_to,
    round_up,
    scaled,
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

# Logits in one tile, over all rows and heads. A CPU wants them in cache; an accelerator wants
# enough work to hide the loop's launches.
_CPU_TILE = 2**18
_ACCELERATOR_TILE = 2**22
SMALLEST_SIDE = 128

type _TileGrads = Callable[[Array, Array], Grads]

# A row's tokens go in pieces of these sizes: for a prompt, for drafts, and for a single token.
_PIECES = 128, 16, 1


class Blockwise(base.Backend):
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
    def for_a_piece(mask: Mask, operands: Operands) -> Kernel:
        analysis = analyse(mask, operands.extent)
        return _tiles(share._replace(mask=mask, analysis=analysis, operands=operands))

    if share.operands.cache.query_starts is not None:
        return RowByRow(for_a_piece, share.mask)
    return _tiles(share)


def _tiles(share: base.Share) -> "Tiles":
    problem, operands = share.problem, share.operands
    budget = _CPU_TILE if problem.target.platform == "cpu" else _ACCELERATOR_TILE
    if share.is_one_of_several:  # its buffers are reserved even if it never runs
        budget = min(_ACCELERATOR_TILE, operands.query.size // 16)
    batch, _, heads, _ = operands.query.shape
    batch = 1 if jax.export.is_symbolic_dim(batch) else batch
    fitting = (side for side in (1024, 512, 256) if batch * heads * side**2 <= budget)
    side = next(fitting, SMALLEST_SIDE)
    q_len, kv_len = operands.lengths
    is_one_short_row = problem.serving.is_mixed and q_len < side  # its tiles would be tiny
    return Tiles(
        problem,
        share.mask,
        share.analysis,
        _Side.of(q_len, side),
        _Side.of(kv_len, side * (4 if is_one_short_row else 1)),
    )


class _Side(NamedTuple):
    """The queries or the keys, in tiles.

    The last tile is moved back to end with the row, since padding would copy the arrays. The
    positions that it then shares with the tile before are hidden in it.
    """

    length: int
    tile: int

    @classmethod
    def of(cls, length: int, side: int) -> "_Side":
        """As few tiles as that side allows, made equal so that the last overlaps little."""
        return cls(length, min(round_up(math.ceil(length / math.ceil(length / side)), 8), length))

    @property
    def tiles(self) -> int:
        return math.ceil(self.length / self.tile)

    def start(self, index: Array) -> Array:
        return jnp.minimum(index * self.tile, self.length - self.tile)

    def positions(self, index: Array) -> Array:
        return self.start(index) + jnp.arange(self.tile, dtype=jnp.int32)

    def is_own(self, index: Array) -> Array:
        return self.positions(index) >= index * self.tile

    def take(self, rows: Array, index: Array) -> Array:
        """A tile of a `[B,L,N,H]` array, as `[B,N,tile,H]`."""
        return lax.dynamic_slice_in_dim(rows, self.start(index), self.tile, 1).swapaxes(1, 2)

    def put(self, rows: Array, tile: Array, index: Array) -> Array:
        tile = tile.swapaxes(1, 2).astype(rows.dtype)
        return lax.dynamic_update_slice_in_dim(rows, tile, self.start(index), 1)

    def fill[T](self, step: Callable[[Array, T], T], state: T) -> T:
        """Runs `step` from the last tile to the first, so that shared positions end up right."""
        last = jnp.int32(self.tiles - 1)
        filled: T = lax.fori_loop(0, self.tiles, lambda done, now: step(last - done, now), state)
        return filled


class _Tile(NamedTuple):
    """Heads come before positions."""

    logits: Array  # minus infinity where hidden
    pull_back: Any  # from the logits to the scaled products and the terms
    keys: Array
    values: Array


@dataclasses.dataclass
class Tiles(Kernel):
    """Both passes. `i` counts query tiles, and `j` key tiles."""

    problem: Problem
    mask: Mask
    analysis: Analysis
    queries: _Side
    keys: _Side

    def forward(self, operands: Operands) -> Result:
        (batch, _, heads, _), live = operands.query.shape, self.live(operands)
        shape = batch, heads, self.queries.tile

        def fill_queries(i: Array, result: Result) -> Result:
            query = self.queries.take(operands.query, i)

            def add_keys(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                (out, top, total), tile = state, self._tile(operands, query, i, j)
                new_top = jnp.maximum(top, tile.logits.max(axis=-1))
                shift = jnp.where(jnp.isneginf(new_top), 0, new_top)
                weights, decay = jnp.exp(tile.logits - shift[..., None]), jnp.exp(top - shift)
                kept = weights * self._dropout(operands, i, j)
                out = decay[..., None] * out + _times_keys(kept, tile.values)
                return out, new_top, decay * total + weights.sum(axis=-1)

            zeros = _zeros(operands, *shape)
            empty = _zeros(operands, *shape, operands.value_size), zeros - jnp.inf, zeros
            out, top, total = _for_live(live[i], add_keys, empty)
            total = jnp.where(total == 0, 1, total)
            lse = jax.tree.map(
                lambda whole, part: lax.dynamic_update_slice_in_dim(
                    whole, part, self.queries.start(i), 2
                ),
                result.lse,
                LogSumExp(top, jnp.log(total)),
            )
            return Result(self.queries.put(result.out, out / total[..., None], i), lse)

        return self.queries.fill(fill_queries, Nothing().forward(operands))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        delta = jnp.sum(saved.out.astype(jnp.float32) * saved.d_out, axis=-1).swapaxes(1, 2)
        tile_grads = functools.partial(self._tile_grads, operands, saved, delta)
        live = self.live(operands)
        # Summing into a 16-bit query gradient would lose precision, and a float32 copy of it would
        # be the largest buffer here. So 16-bit inputs get a second sweep, by queries.
        one_sweep = operands.query.dtype == jnp.float32
        grads = self._sweep_keys(operands, live, tile_grads, with_queries=one_sweep)
        if one_sweep:
            return grads
        return grads._replace(query=self._sweep_queries(operands, live, tile_grads))

    def visited_logits(self, operands: Operands) -> dict[str, Array]:
        logits_a_tile = operands.query.shape[0] * self.queries.tile * self.keys.tile
        return {"both passes": self.live(operands).sum(dtype=jnp.float32) * logits_a_tile}

    def live(self, operands: Operands) -> Bool[Array, "query_tiles key_tiles"]:
        """False for the tiles in which no row of the batch sees anything."""
        (q_tiles, q_tile), (kv_tiles, kv_tile) = (
            (s.tiles, s.tile) for s in (self.queries, self.keys)
        )
        ranges, far = self.analysis.key_ranges(self.mask), self.keys.length
        start = jnp.where(ranges.live, ranges.start, far).min(axis=0)
        start = pad_to(start, {0: q_tiles * q_tile}, far).reshape(-1, q_tile).min(axis=1)
        end = pad_to(ranges.end.max(axis=0), {0: q_tiles * q_tile}).reshape(-1, q_tile).max(axis=1)
        edges = jnp.arange(kv_tiles, dtype=jnp.int32)[None] * kv_tile
        reached = (edges < end[:, None]) & (edges + kv_tile > start[:, None])
        if self.mask.dense is None and not self.problem.formula.mask_function:
            return reached

        def among_reached(i: Array) -> Array:
            def mark(j: Array, found: Array) -> Array:
                return found.at[j].set(self._allowed(operands, i, j).any())

            return _for_live(reached[i], mark, _zeros(operands, kv_tiles) != 0)

        found: Array = lax.map(among_reached, jnp.arange(q_tiles, dtype=jnp.int32))
        return found

    def _sweep_keys(
        self, operands: Operands, live: Array, tile_grads: _TileGrads, *, with_queries: bool
    ) -> Grads:
        batch, _, kv_heads, _ = operands.key.shape

        def fill_keys(j: Array, grads: Grads) -> Grads:
            def add_queries(i: Array, sums: Grads) -> Grads:
                part, d_query = tile_grads(i, j), sums.query
                if with_queries:
                    d_query = self.queries.put(
                        d_query, self.queries.take(d_query, i) + part.query, i
                    )
                others = add_part(_without_rows(sums), _without_rows(part), self._spans(i, j))
                return others._replace(
                    query=d_query, key=sums.key + part.key, value=sums.value + part.value
                )

            key, value = (
                _zeros(operands, batch, kv_heads, self.keys.tile, rows.shape[3])
                for rows in (operands.key, operands.value)
            )
            sums = _for_live(live[:, j], add_queries, grads._replace(key=key, value=value))
            return sums._replace(
                key=self.keys.put(grads.key, sums.key, j),
                value=self.keys.put(grads.value, sums.value, j),
            )

        blank = jax.tree.map(jnp.zeros_like, operands.differentiable)
        # Many tiles add to the same entry of a term.
        wide = jax.tree.map(lambda term: term.astype(jnp.float32), blank.score_terms)
        grads = self.keys.fill(fill_keys, blank._replace(score_terms=wide))
        narrow: Grads = jax.tree.map(lambda grad, like: grad.astype(like.dtype), grads, blank)
        return narrow

    def _sweep_queries(self, operands: Operands, live: Array, tile_grads: _TileGrads) -> Array:
        batch, _, heads, head_dim = operands.query.shape

        def fill_queries(i: Array, d_query: Array) -> Array:
            zeros = _zeros(operands, batch, heads, self.queries.tile, head_dim)
            total = _for_live(live[i], lambda j, total: total + tile_grads(i, j).query, zeros)
            return self.queries.put(d_query, total, i)

        return self.queries.fill(fill_queries, jnp.zeros_like(operands.query))

    def _tile_grads(
        self, operands: Operands, saved: Saved, delta: Array, i: Array, j: Array
    ) -> Grads:
        """One tile's terms of each gradient, in float32, heads before positions."""
        query, d_out = self.queries.take(operands.query, i), self.queries.take(saved.d_out, i)
        cut = cutting(self._spans(i, j))
        peak, rest, delta = (cut(one, "bnt")[..., None] for one in (*saved.lse, delta))
        tile, kept = self._tile(operands, query, i, j), self._dropout(operands, i, j)
        # The compiler may round a logit otherwise than it did in the forward pass.
        probs = jnp.exp(jnp.minimum(tile.logits - peak, 0) - rest)
        d_scores, d_terms = tile.pull_back(probs * (kept * _dot_keys(d_out, tile.values) - delta))
        kv_heads, scale = operands.key.shape[2], self.problem.formula.scale
        return Grads(
            query=scale * _times_keys(d_scores, tile.keys),
            key=scale * _times_queries(d_scores, query, kv_heads),
            value=_times_queries(probs * kept, d_out, kv_heads),
            bias=None if operands.bias is None else sum_like(d_scores, cut(operands.bias, "bnts")),
            score_terms=d_terms,
        )

    def _tile(self, operands: Operands, query: Array, i: Array, j: Array) -> _Tile:
        formula, allowed = self.problem.formula, self._allowed(operands, i, j)
        given = _without_rows(operands).map(cutting(self._spans(i, j)))
        cache = operands.cache
        keys = self._load(operands, operands.key, cache.key_scale, j)
        values = keys[..., : cache.value_size]
        if not cache.value_size:
            values = self._load(operands, operands.value, cache.value_scale, j)
        if formula.mask_function or not masks.sees_itself(self.mask, *operands.lengths):
            unused = by_key_head(~allowed.any(axis=2), keys.shape[1])[..., None]
            keys, values = jnp.where(unused, 0, keys), jnp.where(unused, 0, values)

        def from_scores(logits: Array, floats: tuple[Any, ...]) -> Array:
            if formula.score_function:
                terms = [
                    term if wide is None else wide
                    for term, wide in zip(given.score_terms, floats, strict=True)
                ]
                # A hidden NaN would spoil the cap's gradient.
                logits = jnp.where(
                    allowed, formula.score_function.scores(logits, terms, allowed), 0
                )
            if cap := formula.logit_cap:
                logits = cap * jnp.tanh(logits / cap)
            return jnp.where(allowed, logits, -jnp.inf)

        scores = scaled(_dot_keys(query, keys), formula.scale)
        if given.bias is not None:
            scores += given.bias
        floats = jax.tree.map(lambda one: one.astype(jnp.float32), given.differentiable.score_terms)
        logits, pull_back = jax.vjp(from_scores, scores, floats)
        return _Tile(logits, pull_back, keys, values)

    def _load(self, operands: Operands, rows: Array, scale: Array | None, j: Array) -> Array:
        """A tile of the keys or of the values. A cache keeps a dtype of its own."""

        def tile_of(array: Array) -> Array:
            if (table := operands.cache.page_table) is None:
                return array.swapaxes(1, 2) if array.shape[1] == 1 else self.keys.take(array, j)
            if table.shape == (1, 1) and array.shape[1] > 1:  # a slice is quicker than a gather
                corner = jnp.stack(
                    [jnp.maximum(table[0, 0], 0), self.keys.start(j), *[jnp.int32(0)] * 2]
                )
                return lax.dynamic_slice(
                    array, corner, (1, self.keys.tile, *array.shape[2:])
                ).swapaxes(1, 2)
            page, place = jnp.divmod(self.keys.positions(j), rows.shape[1])
            where = array.at[table[:, page], place[None]]
            return where.get(mode="clip", wrap_negative_indices=False).swapaxes(1, 2)

        tile = (
            tile_of(rows) if scale is None else tile_of(rows).astype(jnp.float32) * tile_of(scale)
        )
        if (first := operands.cache.first_head) is not None:
            tile = lax.dynamic_slice_in_dim(tile, first[0], operands.kv_heads, axis=1)
        return tile.astype(operands.query.dtype)

    def _allowed(self, operands: Operands, i: Array, j: Array) -> Array:
        spans = self._spans(i, j)
        mask = masks.tile(self.mask, *spans["t"], *spans["s"])
        allowed = mask.to_dense(self.queries.tile, self.keys.tile)
        allowed &= (self.queries.is_own(i)[:, None] & self.keys.is_own(j)[None])[None, None]
        if function := self.problem.formula.mask_function:
            allowed &= function.allowed(_without_rows(operands).map(cutting(spans)).mask_terms)
        return allowed

    def _spans(self, i: Array, j: Array) -> dict[str, Span]:
        return {
            "t": (self.queries.start(i), self.queries.tile),
            "s": (self.keys.start(j), self.keys.tile),
        }

    def _dropout(self, operands: Operands, i: Array, j: Array) -> Array | float:
        """Each probability's factor. It hashes the positions, so any tiling gives the same."""
        if operands.seeds is None:
            return 1.0
        rows = self.queries.positions(i).astype(jnp.uint32)[:, None]
        columns = self.keys.positions(j).astype(jnp.uint32)
        seeds = operands.seeds[:, :, None, None]
        origin = jnp.zeros_like(seeds[..., 0])
        inputs = jnp.broadcast_arrays(seeds[..., 0], seeds[..., 1], origin + rows, origin + columns)
        bits, _ = threefry2x32_p.bind(*inputs)
        rate = self.problem.formula.dropout_rate
        return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), jnp.float32(1 / (1 - rate)), 0)


def _without_rows(operands: Operands) -> Operands:
    """Leaves the bias and the terms, which have their heads before their positions already."""
    return operands._replace(query=None, key=None, value=None, cache=Cache())  # type: ignore[arg-type]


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


@dataclasses.dataclass
class RowByRow(Kernel):
    """Runs a mixed batch on tiles that take only whole rows."""

    prepare: Prepare
    mask: Mask

    def forward(self, operands: Operands) -> Result:
        starts, tokens = operands.cache.query_starts, operands.query.shape[1]
        assert starts is not None
        sizes = sorted({min(size, tokens) for size in _PIECES}, reverse=True)

        def add_row(row: Array, result: Result) -> Result:
            state = jnp.zeros_like(starts[0]), result
            for size, smaller in zip(sizes, [*sizes[1:], 0], strict=True):
                # A piece that would be mostly empty is left to the next size.
                end = starts[row + 1] - starts[row] - min(2 * smaller, size - 1, smaller**2)
                add = functools.partial(self._add_piece, operands, row, size)
                state = lax.while_loop(lambda state, end=end: state[0] < end, add, state)  # type: ignore[misc]
            return state[1]

        result: Result = lax.fori_loop(0, len(starts) - 1, add_row, Nothing().forward(operands))
        return result

    def backward(self, operands: Operands, saved: Saved) -> NoReturn:
        raise NotImplementedError("A mixed batch has no backward pass.")

    def _add_piece(
        self, operands: Operands, row: Array, size: int, state: tuple[Array, Result]
    ) -> tuple[Array, Result]:
        (done, result), starts = state, operands.cache.query_starts
        assert starts is not None
        place = done + jnp.arange(size, dtype=jnp.int32)
        token, is_beyond = starts[row] + place, starts[row] + place >= starts[row + 1]

        def cut(array: Array, letters: str) -> Array:
            if letters[0] == "b" and len(array) > 1:
                array = lax.dynamic_index_in_dim(array, row)
            axis = letters.find("t")
            return array if axis < 0 else jnp.take(array, place, axis, mode="clip")

        mask = masks.map_arrays(masks.with_key_ids(self.mask), cut)
        mask = masks.hide_queries(masks.shifted(mask, done), is_beyond[None])
        # To read a row of an ordinary cache where it lies, take it for one page.
        table = operands.cache.page_table
        table = jnp.full((1, 1), row, jnp.int32) if table is None else cut(table, "bu")
        piece = operands._replace(query=None, key=None, value=None, cache=Cache()).map(cut)  # type: ignore[arg-type]
        piece = piece._replace(
            query=jnp.take(operands.query, token, 1, mode="clip"),
            key=operands.key,
            value=operands.value,
            cache=dataclasses.replace(operands.cache, page_table=table, query_starts=None),
        )
        out, lse = self.prepare(mask, piece).forward(piece)
        token = jnp.where(is_beyond, operands.query.shape[1], token)
        lse = jax.tree.map(
            lambda old, new: old.at[..., token].set(new, mode="drop"), result.lse, lse
        )
        return done + size, Result(result.out.at[:, token].set(out, mode="drop"), lse)
