"""Lays out the arrays for the Triton programs, and launches them."""

import dataclasses
import importlib
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Int32, UInt32

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends.triton import launch, schedule
from praxis_cudnn_attn.attention.backends.triton.spec import Spec, Tiling, tile_side
from praxis_cudnn_attn.attention.distance import Terms
from praxis_cudnn_attn.attention.kernels import Kernel, pad_to, round_up
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.attention.masks.ranges import Ranges
from praxis_cudnn_attn.attention.tuning.file import Tilings
from praxis_cudnn_attn.attention.types import Grads, Operands, Problem, Result, Saved

_TF32_MANTISSA = 10
# About two for each multiprocessor of a large GPU. With fewer programs, sweeps are split.
_ENOUGH_PROGRAMS = 256
_FEWEST_TILES_A_SPLIT = 8
_BIAS_GRADIENT = Tiling(32, 32, 4, 1)


@dataclasses.dataclass
class TritonKernel(Kernel):
    problem: Problem
    mask: Mask
    tilings: Tilings

    def forward(self, operands: Operands) -> Result:
        batch, q_len, heads, _ = operands.query.shape
        out = ShapeDtypeStruct((batch, q_len, heads, operands.value.shape[3]), operands.query.dtype)
        lse = ShapeDtypeStruct((batch, heads, q_len), jnp.float32)
        return Result(*self._run("forward", operands, self._inputs(operands), [out, lse]))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        d_out = self._for_tensor_cores(saved.d_out)
        delta = jnp.sum(saved.out.astype(jnp.float32) * d_out.astype(jnp.float32), axis=-1)
        inputs = self._inputs(operands) | {
            "d_out": d_out,
            "level": saved.lse / self._spec("forward", operands).gain,
            "delta": delta.swapaxes(1, 2),
        }
        (d_query,) = self._run("query_gradient", operands, inputs, [operands.query])
        grads = Grads(d_query, *self._key_gradients(operands, inputs))
        if operands.bias is not None:
            (d_bias,) = self._run("bias_gradient", operands, inputs, [operands.bias])
            grads = grads._replace(bias=d_bias)
        if (weights := operands.by_distance) is not None:
            tiles = self._spec("distance_gradient", operands).own_tiles
            by_tile = ShapeDtypeStruct((*weights.shape[:2], tiles, weights.shape[2]), jnp.float32)
            (shares,) = self._run("distance_gradient", operands, inputs, [by_tile])
            grads = grads._replace(by_distance=shares.sum(axis=2))
        return grads

    def visited_logits(self, operands: Operands) -> dict[str, Array]:
        """How many logits each program computes, for one head."""

        def count(spec: Spec) -> Array:
            tiles = schedule.visited(self.mask, spec)
            a_stack = tiles.sum(axis=(0, 2, 3), dtype=jnp.float32).mean()
            return a_stack * (spec.own * spec.step / spec.stacked)

        return {name: count(self._spec(name, operands)) for name in Tilings._fields}

    def _key_gradients(self, operands: Operands, inputs: dict[str, Array]) -> list[Array]:
        rows = [operands.key, operands.value]
        if (splits := self._spec("key_gradients", operands).splits) == 1:
            return self._run("key_gradients", operands, inputs, rows)
        by_split = [ShapeDtypeStruct((splits, *one.shape), jnp.float32) for one in rows]
        shares = self._run("key_gradients", operands, inputs, by_split)
        return [share.sum(axis=0).astype(operands.key.dtype) for share in shares]

    def _run(
        self, name: str, operands: Operands, inputs: dict[str, Array], like: Sequence[Any]
    ) -> list[Array]:
        spec = self._spec(name, operands)
        count = spec.programs
        if name == "bias_gradient":
            count = spec.q_tiles * spec.kv_tiles * spec.bias_batch * spec.bias_heads
        else:
            inputs = inputs | schedule.of(self.mask, spec)._asdict()
        arrays = (inputs.get(field) for field in source("memory").Arrays._fields)
        return launch.launch(
            getattr(source("passes"), name),
            # A program never reads an array that the call lacks, so any other can stand in for it.
            [inputs["q_facts"] if array is None else array for array in arrays],
            [ShapeDtypeStruct(array.shape, array.dtype) for array in like],
            count=count,
            spec=spec,
            tiling=self._tiling(name),
            capability=self.problem.target.capability,
        )

    def _tiling(self, name: str) -> Tiling:
        by_queries = self.tilings.query_gradient
        if name == "bias_gradient":
            side = min(by_queries.step, _BIAS_GRADIENT.step)
            return _BIAS_GRADIENT._replace(own=side, step=side)
        if name == "distance_gradient":
            return Tiling(min(by_queries.own, 64), min(by_queries.step, 32), 4, 1)
        tiling: Tiling = getattr(self.tilings, name)
        return tiling

    def _spec(self, name: str, operands: Operands) -> Spec:
        batch, q_len, heads, head_dim = operands.query.shape
        _, kv_len, kv_heads, value_dim = operands.value.shape
        formula, tiling, parts = self.problem.formula, self._tiling(name), masks.parts(self.mask)
        by_keys = name == "key_gradients"
        # The two programs for a bias sum over queries, and must not mix the heads.
        stacked = heads // kv_heads if name in Tilings._fields else 1
        own_len, other_len = (kv_len, q_len * stacked) if by_keys else (q_len * stacked, kv_len)
        squares = operands.bias, analysis.dense_bits(self.mask, operands.extent)
        bias, dense = ((0, 0) if array is None else array.shape for array in squares)
        distances = operands.distances
        terms = self.problem.distance_terms or Terms(table=False, slopes=False)
        spec = Spec(
            batch, q_len, kv_len, heads, kv_heads, head_dim, value_dim,
            scale=formula.scale,
            logit_cap=formula.logit_cap or 0.0,
            dropout_rate=formula.dropout_rate,
            precision="tf32" if self._uses_tf32() else "ieee",
            bias_batch=bias[0], bias_heads=bias[1], dense_batch=dense[0], dense_heads=dense[1],
            distances=distances.buckets.shape[1] if distances and terms.table else 0,
            buckets=0 if operands.by_distance is None else operands.by_distance.shape[2] - 1,
            has_slopes=terms.slopes,
            has_labels=not parts <= {"causal", "window", "q_offset"},
            has_prefix="prefix" in parts,
            by_keys=by_keys,
            own=min(tiling.own, tile_side(own_len)),
            step=min(tiling.step, tile_side(other_len)),
            stacked=stacked,
            splits=1,
        )  # fmt: skip
        if not by_keys:
            return spec
        # Few key heads make few programs, each with the work of a whole group of query heads.
        wanted = -(-_ENOUGH_PROGRAMS // spec.programs)
        splits = min(wanted, stacked, spec.other_tiles // _FEWEST_TILES_A_SPLIT)
        return dataclasses.replace(spec, splits=max(splits, 1))

    def _inputs(self, operands: Operands) -> dict[str, Array]:
        """By the names of `memory.Arrays`."""
        mask, extent = self.mask, operands.extent
        given = operands.map_rows(self._for_tensor_cores)._asdict()
        if (bits := analysis.dense_bits(mask, extent)) is not None:
            given["dense"] = pad_to(bits, {3: round_up(bits.shape[3], 4)})  # it is read as int32
        buckets, q_positions, kv_positions = operands.distances or (None, None, None)
        q_labels, kv_labels = masks.labels(mask, *extent)
        given["q_facts"] = _facts(analysis.key_ranges(mask, extent), q_labels, q_positions)
        given["kv_facts"] = _facts(analysis.query_ranges(mask, extent), kv_labels, kv_positions)
        if (weights := operands.by_distance) is not None and buckets is not None:
            columns = [weights[..., -1:]]
            if self.problem.distance_terms and self.problem.distance_terms.table:
                columns.insert(
                    0, jnp.take_along_axis(weights, buckets[:, None], axis=2, mode="clip")
                )
            given |= {"table": jnp.concatenate(columns, axis=2), "buckets": buckets}
        if operands.seeds is not None:
            given["q_noise"] = _noise(operands.seeds, extent[1], side=0)
            given["kv_noise"] = _noise(operands.seeds, extent[2], side=1)
        return given

    def _uses_tf32(self) -> bool:
        is_full = self.problem.target.multiplies_full_float32(self.problem.precision)
        return self.problem.dtype == jnp.float32 and not is_full

    def _for_tensor_cores(self, rows: Array) -> Array:
        """They would truncate float32 to TF32, which makes every product a little too small."""
        return lax.reduce_precision(rows, 8, _TF32_MANTISSA) if self._uses_tf32() else rows


def source(name: str) -> Any:
    """A module of Triton source."""
    launch.library()
    return importlib.import_module(f"{__package__}.{name}")


def _facts(ranges: Ranges, labels: Array, positions: Array | None) -> Int32[Array, "B FACTS L"]:
    positions = jnp.zeros_like(labels) if positions is None else positions
    return jnp.stack([ranges.start, ranges.end, labels, positions], axis=1)


def _noise(seeds: UInt32[Array, "B N 2"], length: int, side: int) -> UInt32[Array, "B N L"]:
    origin = jnp.zeros_like(seeds, shape=(*seeds.shape[:2], length))
    counters = origin + lax.broadcasted_iota(jnp.uint32, origin.shape, 2), origin + side
    words: Array = threefry2x32_p.bind(origin + seeds[..., :1], origin + seeds[..., 1:], *counters)[
        0
    ]
    return words
