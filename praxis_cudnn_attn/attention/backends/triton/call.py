"""Lays out one pass's arrays for the Triton programs, and says what each is compiled for."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, UInt32

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends.triton import launch, schedule, translate
from praxis_cudnn_attn.attention.backends.triton.schedule import Cells
from praxis_cudnn_attn.attention.backends.triton.spec import (
    LOG2_E,
    Spec,
    Strides,
    tile_side,
)
from praxis_cudnn_attn.attention.functions.pairwise import Term
from praxis_cudnn_attn.attention.kernels import pad_to, round_up
from praxis_cudnn_attn.attention.kv_cache import Tokens
from praxis_cudnn_attn.attention.masks import Mask, ranges
from praxis_cudnn_attn.attention.masks.analysis import Analysis, only_padding_is_unused
from praxis_cudnn_attn.attention.tuning.file import Tiling
from praxis_cudnn_attn.attention.types import Operands, Problem, Saved, by_key_head

_TF32_MANTISSA = 10
_MOST_LINE_LOADS = 16
# Tiles' kinds grow with T×S. Each head has its own while they are few, or small beside the queries.
_FEW_KINDS, _NUMBERS_A_KIND = 2**25, 8


@dataclasses.dataclass
class Call:
    problem: Problem
    mask: Mask
    analysis: Analysis
    operands: Operands
    saved: Saved | None  # in the backward pass
    smallest_tile: tuple[int, int]  # the fewest queries, and keys, in a tile of any of its programs

    def spec(self, tiling: Tiling, *, by_keys: bool = False, stacks_heads: bool = False) -> Spec:
        spec = self._spec_without_cells(tiling, by_keys, stacks_heads)
        if spec.is_mixed and spec.mask_function:
            heads = spec.heads if self._differs_by_head(spec) else 1
            return dataclasses.replace(spec, kinds_batch=1, kinds_heads=heads)
        if self.cells is None:
            return spec
        batch, heads = self.cells.kinds.shape[:2]
        batch = 1 if spec.is_mixed else batch
        return dataclasses.replace(spec, kinds_batch=batch, kinds_heads=heads)

    def run(self, name: str, spec: Spec, like: Sequence[Any], count: int = 0) -> list[Array]:
        """Launches one of `passes`, with results that have the shapes and dtypes of `like`."""
        inputs = self._mask_inputs(spec) | self._inputs | {"kinds": self._kinds(spec)}
        return self._launch(name, spec, inputs, like, count or spec.programs)

    @functools.cached_property
    def cells(self) -> Cells | None:
        """None if the ranges alone tell the kind of each tile, or if they would be too many."""
        if self.problem.formula.mask_function:
            return None if self._tokens else self._classified()
        bits = self.analysis.dense_bits
        return None if bits is None else Cells.of_dense(bits)

    @property
    def spec_for_classifying(self) -> Spec:
        """Heads that share the mask are classified once."""
        queries, keys = self.smallest_tile
        tiling = Tiling(max(tile_side(queries + 1) // 2, 16), keys, warps=1, stages=2)
        spec = self._spec_without_cells(tiling, by_keys=False, stacks_heads=False)
        budget = max(self.operands.query.size // _NUMBERS_A_KIND, _FEW_KINDS)
        if not self._differs_by_head(spec):
            spec = _with_one_stack(spec)
        elif spec.programs * spec.other_tiles > budget:  # each then visits the others' tiles too
            spec = dataclasses.replace(_with_one_stack(spec), heads_a_kind=spec.heads)
        return dataclasses.replace(spec, splits=spec.splits_to_fill_the_chip)

    def _differs_by_head(self, spec: Spec) -> bool:
        return spec.dense_heads > 1 or any(_strides(one).head for one in self.operands.mask_terms)

    def _kinds(self, spec: Spec) -> Array | None:
        """In a mixed batch they are by place, since most rows have only their first tile."""
        if spec.is_mixed and spec.mask_function:
            return self._classified_by_place(spec)
        if self.cells is None:
            return None
        kinds = schedule.kinds(self.cells, spec)
        if (starts := self.operands.cache.query_starts) is None:
            return kinds
        row, tile = schedule.places(starts, spec).T
        return kinds.at[row, :, tile].get(mode="clip").swapaxes(0, 1)

    def _classified_by_place(self, spec: Spec) -> Array:
        spec = dataclasses.replace(spec, splits=1, stages=2)
        spec = spec if self._differs_by_head(spec) else _with_one_stack(spec)
        spec = dataclasses.replace(spec, splits=spec.splits_to_fill_the_chip)
        like = [ShapeDtypeStruct((spec.stacks, spec.places, spec.other_tiles), jnp.int8)]
        (kinds,) = self._launch("classify", spec, self._mask_inputs(spec), like, spec.programs)
        return kinds

    def _classified(self) -> Cells:
        spec = self.spec_for_classifying
        shape = spec.batch, spec.heads, spec.own_tiles, spec.other_tiles
        like = [ShapeDtypeStruct(shape, jnp.int8)]
        (kinds,) = self._launch("classify", spec, self._mask_inputs(spec), like, spec.programs)
        return Cells(kinds, spec.own, spec.step)

    def _launch(
        self, name: str, spec: Spec, inputs: dict[str, Any], like: Sequence[Any], count: int
    ) -> list[Array]:
        inputs = {field: given for field, given in inputs.items() if jax.tree.leaves(given)}
        arrays, target = jax.tree.leaves(list(inputs.values())), self.problem.target
        program = source("written").entry(name, inputs, len(like))

        def run(*arrays: Array) -> list[Array]:
            return launch.launch(
                program,
                arrays,
                [ShapeDtypeStruct(array.shape, array.dtype) for array in like],
                count=count,
                spec=spec,
                tiling=Tiling(spec.own, spec.step, spec.warps, spec.stages),
                capability=target.capability,
                zeroed=spec.sums_by in ("diagonal", "logit"),
            )

        if not target.is_emulated:
            launch.check_shared_memory(run, arrays, target.capability)
        return run(*arrays)

    def _spec_without_cells(self, tiling: Tiling, by_keys: bool, stacks_heads: bool) -> Spec:
        operands, formula, parts = self.operands, self.problem.formula, masks.parts(self.mask)
        (batch, q_len, kv_len), (heads, head_dim) = operands.extent, operands.query.shape[2:]
        pages, page_size, stored_heads, _ = operands.key.shape
        kv_heads, value_dim = operands.kv_heads, operands.value_size
        cache, is_paged = operands.cache, operands.cache.page_table is not None
        value_scale = cache.key_scale if cache.value_size else cache.value_scale
        stacked = heads // kv_heads if stacks_heads else 1
        own_len, other_len = (kv_len, q_len * stacked) if by_keys else (q_len * stacked, kv_len)
        squares = operands.bias, self.analysis.dense_bits
        bias, dense = ((0, 0) if array is None else array.shape for array in squares)
        of_score, of_mask = (
            translate.translated(function) if function else None
            for function in (formula.score_function, formula.mask_function)
        )
        holes = parts if by_keys else parts - {"q_padding"}  # a padded query's own range is empty
        stages = tiling.stages if _can_load_ahead(of_score, of_mask) else 1
        return Spec(
            batch, q_len, kv_len, heads, kv_heads, head_dim, value_dim,
            scale=formula.scale,
            logit_cap=formula.logit_cap or 0.0,
            dropout_rate=formula.dropout_rate,
            precision="tf32" if self._uses_tf32 else "ieee",
            bias_batch=bias[0], bias_heads=bias[1], dense_batch=dense[0], dense_heads=dense[1],
            kinds_batch=0, kinds_heads=0,
            has_labels=not holes <= ranges.WITHOUT_HOLES,
            has_prefix="prefix" in parts,
            unused_from=self._unused_from,
            unused_heads=kv_heads if dense[1] > 1 else 1,
            by_keys=by_keys,
            own=min(tiling.own, tile_side(own_len)),
            step=min(tiling.step, tile_side(other_len)),
            warps=tiling.warps,
            # Triton gives half of the stages to the page table, which is read before the keys.
            stages=2 * stages - 1 if is_paged else stages,
            stacked=stacked,
            splits=1,
            is_float32=operands.query.dtype == jnp.float32,
            is_decoding=self.problem.is_decoding,
            rounds_keys=self._uses_tf32 and self.problem.has_cache,
            page_size=page_size * is_paged, pages=pages * is_paged,
            key_scale=_scale_strides(cache.key_scale), value_scale=_scale_strides(value_scale),
            key_format=self._fp8_format(operands.key),
            value_format=self._fp8_format(operands.value),
            stored_heads=stored_heads,
            is_latent=cache.value_size is not None,
            is_mixed=cache.query_starts is not None,
            mask_function=of_mask and written_function(of_mask.value),
            score_function=of_score and written_function(of_score.value),
            score_pull_back=of_score and written_function(of_score.pull_back),
            strides=tuple(map(_strides, self._terms)),
            mask_terms=len(operands.mask_terms),
        )  # fmt: skip

    def _fp8_format(self, rows: Array | None) -> str:
        name = "" if rows is None else rows.dtype.name
        e4m3 = "e4m3" if self.problem.target.capability >= (8, 9) else "e4m3, by its bits"
        return {"float8_e4m3fn": e4m3, "float8_e5m2": "e5m2"}.get(name, "")

    @property
    def _unused_from(self) -> str:
        parts = masks.parts(self.mask)
        if self.problem.is_decoding or self.problem.formula.mask_function:
            return "queries"
        if parts <= ranges.WITHOUT_HOLES:
            return "ranges"
        if self.operands.cache.query_starts is not None:  # the mask does not know the rows' lengths
            return "queries"
        if only_padding_is_unused(self.mask, *self.operands.lengths):
            return "labels" if "kv_padding" in parts else "ranges"
        return "flags"

    def _mask_inputs(self, spec: Spec) -> dict[str, Any]:
        """The keys of this dict, and of `_inputs`, are fields of `addressing.Arrays`."""
        mask, analysis = self.mask, self.analysis
        own = analysis.query_ranges(mask) if spec.by_keys else analysis.key_ranges(mask)
        given: dict[str, Any] = own._asdict()
        if spec.has_labels and (labels := analysis.labels):
            own_labels, other = labels[::-1] if spec.by_keys else labels
            given |= {"own_labels": own_labels.each, "other_labels": other.each}
            given |= {"lowest_labels": other.lowest, "highest_labels": other.highest}
        if tokens := self._tokens:
            by_query = [name for name in (*own._fields, "own_labels") if name in given]
            given |= {name: tokens.picked(given[name], axis=1) for name in by_query}
        if (starts := self.operands.cache.query_starts) is not None:
            given |= {"query_starts": starts, "places": schedule.places(starts, spec)}
        if spec.unused_from == "flags":
            flags = analysis.unused_keys(mask)
            assert flags is not None
            shape = spec.batch, spec.unused_heads, spec.kv_len
            given["unused"] = jnp.broadcast_to(by_key_head(flags, spec.kv_heads), shape)
        if spec.has_prefix and not spec.by_keys:
            given["first_query"] = analysis.query_ranges(mask).start
        if (bits := analysis.dense_bits) is not None:
            given["dense"] = pad_to(bits, {3: round_up(bits.shape[3], 4)})  # it is read as int32
        return given | {"terms": tuple(map(_loadable, self._terms[: spec.mask_terms]))}

    @functools.cached_property
    def _tokens(self) -> Tokens | None:
        starts = self.operands.cache.query_starts
        return None if starts is None else Tokens.of(starts, self.operands.lengths[0])

    @functools.cached_property
    def _terms(self) -> tuple[Term, ...]:
        """The mask function's, and then the score function's. In a mixed batch, by token."""
        terms, tokens = self.operands.mask_terms + self.operands.score_terms, self._tokens
        if tokens is None:
            return terms
        return tuple(tokens.picked(one, axis=2) if one.shape[2] > 1 else one for one in terms)

    @functools.cached_property
    def _inputs(self) -> dict[str, Any]:
        operands = self.operands
        if self.problem.has_cache:
            operands = operands._replace(query=self._for_tensor_cores(operands.query))
        else:
            operands = operands.map_rows(self._for_tensor_cores)
        cache = operands.cache
        key, value = jax.tree.map(_loadable, (operands.key, operands.value))
        given: dict[str, Any] = {"query": operands.query, "key": key, "value": value}
        given |= {"page_table": cache.page_table, "first_head": cache.first_head}
        given["bias"] = operands.bias
        value_scale = cache.key_scale if cache.value_size else cache.value_scale
        given |= {"key_scale": cache.key_scale, "value_scale": value_scale}
        given["terms"] = tuple(map(_loadable, self._terms))
        if operands.seeds is not None:
            given["q_noise"] = _noise(operands.seeds, operands.lengths[0])
            given["kv_noise"] = _noise(jnp.zeros((1, 1, 2), jnp.uint32), operands.lengths[1])
        if (saved := self.saved) is None:
            return given
        d_out = self._for_tensor_cores(saved.d_out)
        delta = jnp.sum(saved.out.astype(jnp.float32) * d_out.astype(jnp.float32), axis=-1)
        gain = self.spec(Tiling(16, 16, 1, 1)).gain
        return given | {
            "d_out": d_out,
            "level": _as_score(saved.lse.peak, gain),
            "rest": saved.lse.rest * LOG2_E,
            "delta": delta.swapaxes(1, 2),
        }

    @property
    def _uses_tf32(self) -> bool:
        is_full = self.problem.target.multiplies_full_float32(self.problem.precision)
        return self.problem.dtype == jnp.float32 and not is_full

    def _for_tensor_cores(self, array: Array) -> Array:
        """They would truncate float32 to TF32, which makes every product a little too small."""
        return lax.reduce_precision(array, 8, _TF32_MANTISSA) if self._uses_tf32 else array


def source(name: str) -> Any:
    """A module of Triton source."""
    launch.library()
    return importlib.import_module(f"{__package__}.{name}")


def _with_one_stack(spec: Spec) -> Spec:
    return dataclasses.replace(spec, heads=spec.stacked, kv_heads=1, stored_heads=1, unused_heads=1)


def written_function(body: str) -> Any:
    return source("written").pairwise(body)


def _can_load_ahead(*functions: translate.Translation | None) -> bool:
    """Each load that is in flight takes shared memory, and the tile sizes leave room for few."""
    given = [one for one in functions if one]
    tile_loads, line_loads = sum(f.tile_loads for f in given), sum(f.line_loads for f in given)
    return tile_loads <= 1 and line_loads <= _MOST_LINE_LOADS


def _as_score(peak: Array, gain: float) -> Array:
    """The lowest score whose logit rounds to `peak`, so that the largest score is not below it."""
    level = jnp.clip(peak / gain, max=jnp.finfo(jnp.float32).max)
    for _ in range(2):  # the division can be this many steps too high
        lower = jnp.nextafter(level, jnp.float32(-jnp.inf))
        level = jnp.where(lower * gain >= peak, lower, level)
    return level


def _strides(term: Term) -> Strides:
    sizes = term.shape
    return Strides(*(math.prod(sizes[axis + 1 :]) * (sizes[axis] > 1) for axis in range(4)))


def _scale_strides(scale: Array | None) -> Strides | None:
    if scale is None:
        return None
    row, key, head, _ = dataclasses.astuple(_strides(scale))
    return Strides(row, head, 0, key)


def _loadable(array: Array) -> Array:
    """Triton refuses a pointer to FP8 on a chip that has no instructions for it."""
    if array.dtype.name.startswith("float8"):
        return lax.bitcast_convert_type(array, jnp.uint8)
    return array.astype(jnp.int8) if array.dtype == bool else array


def _noise(seeds: UInt32[Array, "B N 2"], length: int) -> UInt32[Array, "B N L"]:
    origin = jnp.zeros_like(seeds, shape=(*seeds.shape[:2], length))
    counters = origin + lax.broadcasted_iota(jnp.uint32, origin.shape, 2), origin
    words, _ = threefry2x32_p.bind(origin + seeds[..., :1], origin + seeds[..., 1:], *counters)
    return jnp.asarray(words)
