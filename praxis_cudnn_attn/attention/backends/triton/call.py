"""Lays out one pass's arrays for the Triton programs, and says what each is compiled for."""

import dataclasses
import functools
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
from praxis_cudnn_attn.attention.backends.triton.spec import LOG2_E, Spec, Strides, tile_side
from praxis_cudnn_attn.attention.backends.triton.translate import Translation
from praxis_cudnn_attn.attention.functions.pairwise import Pairwise, Term
from praxis_cudnn_attn.attention.kernels import pad_to, round_up
from praxis_cudnn_attn.attention.kv_cache import Tokens
from praxis_cudnn_attn.attention.masks import Mask, ranges
from praxis_cudnn_attn.attention.masks.analysis import Analysis, only_padding_is_unused
from praxis_cudnn_attn.attention.tuning.file import Tiling
from praxis_cudnn_attn.attention.types import Operands, Problem, Saved, by_key_head

_TF32_EXPONENT_BITS = 8
_TF32_MANTISSA_BITS = 10
_MOST_LINE_LOADS = 16

# The number of tiles' kinds grows with T×S. Each head has kinds of its own only while they are few,
# or while the queries have this many numbers for each of them.
_FEW_KINDS = 2**25
_NUMBERS_A_KIND = 8


@dataclasses.dataclass
class Call:
    """One forward or backward pass, which holds what its programs share.

    To run a program, ask `spec` for its constants, and pass those to `run`.
    """

    problem: Problem
    mask: Mask
    analysis: Analysis
    operands: Operands
    saved: Saved | None  # None in the forward pass
    smallest_tile: tuple[int, int]  # the fewest queries, and keys, in a tile of any of its programs

    def spec(self, tiling: Tiling, *, by_keys: bool = False, stacks_heads: bool = False) -> Spec:
        """Returns the constants of a program for this call, with its sweeps not split.

        Args:
          tiling: The sizes of its tiles. They are reduced where a row is shorter.
          by_keys: Whether it holds a tile of keys and sweeps the queries, and not the reverse.
          stacks_heads: Whether the query heads that share a key head also share a tile.
        """
        spec = self._spec_without_kinds(tiling, by_keys, stacks_heads)
        if spec.is_mixed and spec.mask_function:
            heads = spec.heads if self._mask_differs_by_head(spec) else 1
            return dataclasses.replace(spec, kinds_batch=1, kinds_heads=heads)
        if self.cells is None:
            return spec
        batch, heads = self.cells.kinds.shape[:2]
        if spec.is_mixed:
            batch = 1
        return dataclasses.replace(spec, kinds_batch=batch, kinds_heads=heads)

    def run(
        self, name: str, spec: Spec, result_types: Sequence[Any], count: int = 0
    ) -> list[Array]:
        """Launches a program on the call's arrays, and returns its results.

        Args:
          name: The name of a program in `passes`.
          spec: Its constants.
          result_types: For each result, anything that has its `shape` and `dtype`.
          count: How many copies of the program run. By default it is `spec.programs`.
        """
        inputs = self._mask_inputs(spec) | self._operand_inputs | {"kinds": self._tile_kinds(spec)}
        return self._launch(name, spec, inputs, result_types, count or spec.programs)

    @functools.cached_property
    def cells(self) -> Cells | None:
        """The cells from which every program's tiles get their kinds.

        It is None if the ranges alone tell each tile's kind. It is also None for a mask function in
        a mixed batch, where the cells would be too many.
        """
        if self.problem.formula.mask_function:
            return self._classify_cells() if self._tokens is None else None
        bits = self.analysis.dense_bits
        return None if bits is None else Cells.from_dense_bits(bits)

    @property
    def spec_for_classifying(self) -> Spec:
        """The constants of the program that evaluates a mask function to make the `cells`.

        Heads that share the mask are classified once.
        """
        fewest_queries, fewest_keys = self.smallest_tile
        rounded_down = tile_side(fewest_queries + 1) // 2  # to a power of two
        tiling = Tiling(own=max(rounded_down, 16), step=fewest_keys, warps=1, stages=2)
        spec = self._spec_without_kinds(tiling, by_keys=False, stacks_heads=False)

        most_kinds = max(self.operands.query.size // _NUMBERS_A_KIND, _FEW_KINDS)
        if not self._mask_differs_by_head(spec):
            spec = _with_one_stack(spec)
        elif spec.programs * spec.other_tiles > most_kinds:
            # All heads share their kinds, so each also visits the tiles that only others need.
            spec = dataclasses.replace(_with_one_stack(spec), heads_per_kind=spec.heads)
        return dataclasses.replace(spec, splits=spec.splits_to_fill_the_chip)

    def _mask_differs_by_head(self, spec: Spec) -> bool:
        if spec.dense_heads > 1:
            return True
        return any(_strides(term).head for term in self.operands.mask_terms)

    def _tile_kinds(self, spec: Spec) -> Array | None:
        """Returns `Arrays.kinds` for a program, or None if it needs none.

        In a mixed batch they are listed by place, since most rows have only their first tile.
        """
        if spec.is_mixed and spec.mask_function:
            return self._classify_places(spec)
        if self.cells is None:
            return None
        kinds = schedule.tile_kinds(self.cells, spec)
        starts = self.operands.cache.query_starts
        if starts is None:
            return kinds
        row, tile = schedule.mixed_batch_places(starts, spec).T
        return kinds.at[row, :, tile].get(mode="clip").swapaxes(0, 1)

    def _classify_places(self, spec: Spec) -> Array:
        """Runs `passes.classify` on a mixed batch, with the same tiles as the program of `spec`."""
        spec = dataclasses.replace(spec, splits=1, stages=2)
        if not self._mask_differs_by_head(spec):
            spec = _with_one_stack(spec)
        spec = dataclasses.replace(spec, splits=spec.splits_to_fill_the_chip)
        return self._classify(spec, (spec.stacks, spec.places, spec.other_tiles))

    def _classify_cells(self) -> Cells:
        """Runs `passes.classify` with small tiles, which become the cells."""
        spec = self.spec_for_classifying
        kinds = self._classify(spec, (spec.batch, spec.heads, spec.own_tiles, spec.other_tiles))
        return Cells(kinds, queries=spec.own, keys=spec.step)

    def _classify(self, spec: Spec, shape: tuple[int, ...]) -> Array:
        """Launches `passes.classify`, and returns the kinds, which have this shape."""
        result_types = [ShapeDtypeStruct(shape, jnp.int8)]
        inputs = self._mask_inputs(spec)
        (kinds,) = self._launch("classify", spec, inputs, result_types, spec.programs)
        return kinds

    def _launch(
        self, name: str, spec: Spec, inputs: dict[str, Any], result_types: Sequence[Any], count: int
    ) -> list[Array]:
        """Launches a program on those of `inputs` that are there, if it fits the chip."""
        inputs = {field: value for field, value in inputs.items() if jax.tree.leaves(value)}
        arrays = jax.tree.leaves(list(inputs.values()))  # as a list, since JAX sorts a dict's keys
        target = self.problem.target
        program = _entry_program(name, inputs, len(result_types))

        def run(*arrays: Array) -> list[Array]:
            return launch.launch(
                program,
                arrays,
                [ShapeDtypeStruct(result.shape, result.dtype) for result in result_types],
                count=count,
                spec=spec,
                tiling=Tiling(spec.own, spec.step, spec.warps, spec.stages),
                capability=target.capability,
                zeroed=spec.sums_by in ("diagonal", "logit"),
            )

        if not target.is_emulated:
            launch.check_shared_memory(run, arrays, target.capability)
        return run(*arrays)

    def _spec_without_kinds(self, tiling: Tiling, by_keys: bool, stacks_heads: bool) -> Spec:
        """Returns what `spec` does, but as if there were no array of the tiles' kinds."""
        operands = self.operands
        formula = self.problem.formula
        batch, q_len, kv_len = operands.extent
        heads, head_dim = operands.query.shape[2:]
        bias_batch, bias_heads = _batch_and_heads(operands.bias)
        dense_batch, dense_heads = _batch_and_heads(self.analysis.dense_bits)
        score = _translation(formula.score_function)
        mask = _translation(formula.mask_function)

        stacked = heads // operands.kv_heads if stacks_heads else 1
        own_entries = kv_len if by_keys else q_len * stacked
        other_entries = q_len * stacked if by_keys else kv_len

        stages = tiling.stages if _can_load_ahead(score, mask) else 1
        pages = page_size = 0
        if operands.cache.page_table is not None:
            pages, page_size = operands.key.shape[:2]
            # Triton gives half of the stages to the page table, which is read before the keys.
            stages = 2 * stages - 1

        return Spec(
            batch=batch,
            q_len=q_len,
            kv_len=kv_len,
            heads=heads,
            kv_heads=operands.kv_heads,
            head_dim=head_dim,
            value_dim=operands.value_size,
            scale=formula.scale,
            logit_cap=formula.logit_cap or 0.0,
            dropout_rate=formula.dropout_rate,
            precision="tf32" if self._uses_tf32 else "ieee",
            bias_batch=bias_batch,
            bias_heads=bias_heads,
            dense_batch=dense_batch,
            dense_heads=dense_heads,
            kinds_batch=0,
            kinds_heads=0,
            has_labels=self._ranges_may_have_holes(by_keys),
            has_prefix="prefix" in masks.parts(self.mask),
            unused_from=self._unused_from,
            unused_heads=operands.kv_heads if dense_heads > 1 else 1,
            by_keys=by_keys,
            own=min(tiling.own, tile_side(own_entries)),
            step=min(tiling.step, tile_side(other_entries)),
            warps=tiling.warps,
            stages=stages,
            stacked=stacked,
            splits=1,
            stored_heads=operands.key.shape[2],
            is_decoding=self.problem.is_decoding,
            rounds_keys=self._uses_tf32 and self.problem.has_cache,
            page_size=page_size,
            pages=pages,
            key_scale=_scale_strides(operands.cache.key_scale),
            value_scale=_scale_strides(self._value_scale),
            key_format=self._fp8_format(operands.key),
            value_format=self._fp8_format(operands.value),
            is_latent=operands.cache.value_size is not None,
            is_mixed=operands.cache.query_starts is not None,
            mask_function=triton_function(mask.value) if mask else None,
            score_function=triton_function(score.value) if score else None,
            score_pull_back=triton_function(score.pull_back) if score else None,
            strides=tuple(_strides(term) for term in self._terms),
            mask_terms=len(operands.mask_terms),
        )

    def _ranges_may_have_holes(self, by_keys: bool) -> bool:
        """Returns whether the mask can hide a part of the range of a position of the own side."""
        parts = masks.parts(self.mask)
        if not by_keys:
            parts = parts - {"q_padding"}  # a padded query's own range is empty
        return not parts <= ranges.WITHOUT_HOLES

    def _fp8_format(self, rows: Array | None) -> str:
        """Returns the format for `operations.from_fp8`, or "" if the keys or values are not FP8."""
        if rows is None:
            return ""
        if rows.dtype.name == "float8_e4m3fn":
            has_instruction = self.problem.target.capability >= (8, 9)
            return "e4m3" if has_instruction else "e4m3, by its bits"
        return "e5m2" if rows.dtype.name == "float8_e5m2" else ""

    @property
    def _value_scale(self) -> Array | None:
        """The scale of the values. In a latent cache they are a part of the keys, and share it."""
        cache = self.operands.cache
        return cache.key_scale if cache.value_size else cache.value_scale

    @property
    def _unused_from(self) -> str:
        """How a tile learns which keys no query sees. `Spec.unused_from` lists the ways."""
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
        """Returns the arrays that a program needs for the mask, by their fields in `Arrays`."""
        mask = self.mask
        analysis = self.analysis
        own_ranges = analysis.query_ranges(mask) if spec.by_keys else analysis.key_ranges(mask)
        inputs: dict[str, Any] = own_ranges._asdict()
        if spec.has_labels and analysis.labels is not None:
            own_labels, other_labels = schedule.own_and_other_labels(analysis.labels, spec)
            inputs["own_labels"] = own_labels.each
            inputs["other_labels"] = other_labels.each
            inputs["lowest_labels"] = other_labels.lowest
            inputs["highest_labels"] = other_labels.highest

        if self._tokens is not None:
            for field in (*own_ranges._fields, "own_labels"):
                if field in inputs:
                    inputs[field] = self._tokens.gather(inputs[field], axis=1)
        starts = self.operands.cache.query_starts
        if starts is not None:
            inputs["query_starts"] = starts
            inputs["places"] = schedule.mixed_batch_places(starts, spec)

        if spec.unused_from == "flags":
            flags = analysis.unused_keys(mask)
            assert flags is not None
            shape = spec.batch, spec.unused_heads, spec.kv_len
            inputs["unused"] = jnp.broadcast_to(by_key_head(flags, spec.kv_heads), shape)
        if spec.has_prefix and not spec.by_keys:
            inputs["first_query"] = analysis.query_ranges(mask).start
        bits = analysis.dense_bits
        if bits is not None:
            inputs["dense"] = pad_to(bits, {3: round_up(bits.shape[3], 4)})  # it is read as int32
        inputs["terms"] = tuple(_loadable(term) for term in self._terms[: spec.mask_terms])
        return inputs

    @functools.cached_property
    def _tokens(self) -> Tokens | None:
        """Where each token belongs, or None if the batch is not mixed."""
        starts = self.operands.cache.query_starts
        return None if starts is None else Tokens.from_starts(starts, self.operands.lengths[0])

    @functools.cached_property
    def _terms(self) -> tuple[Term, ...]:
        """The mask function's terms, and then the score function's.

        In a mixed batch, a term that differs by query is laid out by token.
        """
        terms = self.operands.mask_terms + self.operands.score_terms
        tokens = self._tokens
        if tokens is None:
            return terms
        return tuple(tokens.gather(term, axis=2) if term.shape[2] > 1 else term for term in terms)

    @functools.cached_property
    def _operand_inputs(self) -> dict[str, Any]:
        """The arrays that do not depend on a program's tiles, by their fields in `Arrays`."""
        operands = self.operands
        if self.problem.has_cache:  # it must not be copied, so the program rounds what it loads
            operands = operands._replace(query=self._for_tensor_cores(operands.query))
        else:
            operands = operands.map_rows(self._for_tensor_cores)

        key, value = jax.tree.map(_loadable, (operands.key, operands.value))
        inputs: dict[str, Any] = {
            "query": operands.query,
            "key": key,
            "value": value,
            "page_table": operands.cache.page_table,
            "first_head": operands.cache.first_head,
            "bias": operands.bias,
            "key_scale": operands.cache.key_scale,
            "value_scale": self._value_scale,
            "terms": tuple(_loadable(term) for term in self._terms),
        }
        if operands.seeds is not None:
            q_len, kv_len = operands.lengths
            inputs["q_noise"] = _random_words(operands.seeds, q_len)
            inputs["kv_noise"] = _random_words(jnp.zeros((1, 1, 2), jnp.uint32), kv_len)
        if self.saved is not None:
            inputs |= self._backward_inputs(self.saved)
        return inputs

    def _backward_inputs(self, saved: Saved) -> dict[str, Array]:
        """Returns the arrays that only the backward pass has, by their fields in `Arrays`."""
        d_out = self._for_tensor_cores(saved.d_out)
        delta = self.operands.delta
        if delta is None:
            delta = saved._replace(d_out=d_out).delta
        gain = self.spec(Tiling(16, 16, 1, 1)).gain  # it is the same for any tiling
        return {
            "d_out": d_out,
            "level": _as_score(saved.lse.peak, gain),
            "rest": saved.lse.rest * LOG2_E,
            "delta": delta,
        }

    @property
    def _uses_tf32(self) -> bool:
        is_full = self.problem.target.multiplies_full_float32(self.problem.precision)
        return self.problem.dtype == jnp.float32 and not is_full

    def _for_tensor_cores(self, array: Array) -> Array:
        """Rounds an array to TF32, if the call multiplies in that.

        The tensor cores would truncate it, which makes every product a little too small.
        """
        if not self._uses_tf32:
            return array
        return lax.reduce_precision(array, _TF32_EXPONENT_BITS, _TF32_MANTISSA_BITS)


def triton_function(body: str) -> Any:
    """Returns the Triton function whose body `translate` wrote."""
    launch.library()  # Triton may not be installed, so `written` is imported only after this
    from praxis_cudnn_attn.attention.backends.triton import written

    return written.pairwise_function(body)


def _entry_program(name: str, inputs: dict[str, Any], result_count: int) -> Any:
    """Returns the Triton program that runs the pass of this name on these inputs."""
    launch.library()
    from praxis_cudnn_attn.attention.backends.triton import written

    return written.entry_program(name, inputs, result_count)


def _translation(function: Pairwise | None) -> Translation | None:
    return None if function is None else translate.to_triton(function)


def _with_one_stack(spec: Spec) -> Spec:
    """Returns the spec with only the heads of its first stack."""
    return dataclasses.replace(spec, heads=spec.stacked, kv_heads=1, stored_heads=1, unused_heads=1)


def _batch_and_heads(array: Array | None) -> tuple[int, int]:
    """Returns the sizes of an array's first two axes, or zeros if there is no array."""
    return (0, 0) if array is None else (array.shape[0], array.shape[1])


def _can_load_ahead(*translations: Translation | None) -> bool:
    """Returns whether the pairwise functions load so little that several stages will fit.

    Each load that is in flight takes shared memory, and the tile sizes leave room for few.
    """
    present = [translation for translation in translations if translation is not None]
    tile_loads = sum(translation.tile_loads for translation in present)
    line_loads = sum(translation.line_loads for translation in present)
    return tile_loads <= 1 and line_loads <= _MOST_LINE_LOADS


def _as_score(peak: Array, gain: float) -> Array:
    """Converts each query's largest logit back to a score.

    It is the lowest score whose logit rounds to `peak`, so that the largest score is not below it.
    """
    level = jnp.clip(peak / gain, max=jnp.finfo(jnp.float32).max)
    for _ in range(2):  # the division can be this many steps too high
        lower = jnp.nextafter(level, jnp.float32(-jnp.inf))
        level = jnp.where(lower * gain >= peak, lower, level)
    return level


def _strides(term: Term) -> Strides:
    """Returns the strides of a term's first four axes, with 0 for an axis of size 1."""

    def stride(axis: int) -> int:
        return math.prod(term.shape[axis + 1 :]) if term.shape[axis] > 1 else 0

    return Strides(row=stride(0), head=stride(1), query=stride(2), key=stride(3))


def _scale_strides(scale: Array | None) -> Strides | None:
    """Returns the strides of a cache's scale, whose axes are a row or page, a key and a head."""
    if scale is None:
        return None
    row, key, head, _ = dataclasses.astuple(_strides(scale))
    return Strides(row=row, head=head, query=0, key=key)


def _loadable(array: Array) -> Array:
    """Turns an array of FP8 numbers or of booleans into bytes, and leaves any other as it is.

    Triton refuses a pointer to FP8 on a chip that has no instructions for it.
    """
    if array.dtype.name.startswith("float8"):
        return lax.bitcast_convert_type(array, jnp.uint8)
    return array.astype(jnp.int8) if array.dtype == bool else array


def _random_words(seeds: UInt32[Array, "B N 2"], length: int) -> UInt32[Array, "B N L"]:
    """Returns a random word for each position: its Threefry hash, keyed by the head's seeds."""
    zeros = jnp.zeros_like(seeds, shape=(*seeds.shape[:2], length))
    positions = zeros + lax.broadcasted_iota(jnp.uint32, zeros.shape, 2)
    first_seed = zeros + seeds[..., :1]
    second_seed = zeros + seeds[..., 1:]
    words, _ = threefry2x32_p.bind(first_seed, second_seed, positions, zeros)
    return jnp.asarray(words)
