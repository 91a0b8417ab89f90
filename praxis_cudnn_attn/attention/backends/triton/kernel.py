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
from praxis_cudnn_attn.attention.backends.triton import launch
from praxis_cudnn_attn.attention.backends.triton.spec import ALIGNMENT, Spec, Tiling, tile_side
from praxis_cudnn_attn.attention.backends.triton.tiles import Tilings
from praxis_cudnn_attn.attention.distance import Terms
from praxis_cudnn_attn.attention.kernels import Kernel, Launches, pad_to, round_up
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.attention.masks.ranges import Ranges
from praxis_cudnn_attn.attention.types import Grads, Operands, Problem, Result, Saved

_TF32_MANTISSA = 10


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
        inputs = self._inputs(operands, d_out=d_out, lse=saved.lse, delta=delta.swapaxes(1, 2))
        grads = self._run("query_gradient", operands, inputs, operands[:1])
        grads += self._run("key_gradients", operands, inputs, operands[1:3])
        outcome = Grads(*grads)
        if operands.bias is not None:
            (d_bias,) = self._run("bias_gradient", operands, inputs, [operands.bias])
            outcome = outcome._replace(bias=d_bias)
        if (weights := operands.by_distance) is not None:
            tiles = self._spec("distance_gradient", operands).own_tiles
            by_tile = ShapeDtypeStruct((*weights.shape[:2], tiles, weights.shape[2]), jnp.float32)
            (shares,) = self._run("distance_gradient", operands, inputs, [by_tile])
            outcome = outcome._replace(by_distance=shares.sum(axis=2))
        return outcome

    def launches(self) -> Launches:
        return {"triton": 1}

    def visited_logits(self, operands: Operands) -> dict[str, Array]:
        """How many logits each program computes, for one head. For inexact ranges, at most that."""

        def count(name: str) -> Array:
            spec = self._spec(name, operands)
            find = analysis.query_ranges if spec.by_keys else analysis.key_ranges
            ranges = find(self.mask, operands.extent)
            start, end = (
                pad_to(edge, {1: round_up(spec.own_len, spec.own)}).reshape(-1, spec.own)
                for edge in ranges[:2]
            )
            first = jnp.where(end > start, start, spec.other_len).min(axis=1)
            steps = -(
                -jnp.maximum(end.max(axis=1) - first // ALIGNMENT * ALIGNMENT, 0) // spec.step
            )
            return steps.sum(dtype=jnp.float32) * spec.own * spec.step

        return {name: count(name) for name in Tilings._fields[:3]}

    def _run(
        self, name: str, operands: Operands, inputs: Sequence[Array], like: Sequence[Any]
    ) -> list[Array]:
        spec = self._spec(name, operands)
        count = spec.own_tiles * spec.batch * (spec.kv_heads if spec.by_keys else spec.heads)
        if name == "bias_gradient":
            count = spec.own_tiles * spec.other_tiles * spec.bias_batch * spec.bias_heads
        return launch.launch(
            getattr(source("passes"), name),
            inputs,
            [ShapeDtypeStruct(array.shape, array.dtype) for array in like],
            count=count,
            spec=spec,
            tiling=getattr(self.tilings, name),
            capability=self.problem.target.capability,
        )

    def _spec(self, name: str, operands: Operands) -> Spec:
        (batch, q_len, heads, head_dim), (_, kv_len, kv_heads, value_dim) = (
            operands.query.shape,
            operands.value.shape,
        )
        formula, by_keys = self.problem.formula, name == "key_gradients"
        own_len, other_len = (kv_len, q_len) if by_keys else (q_len, kv_len)
        tiling: Tiling = getattr(self.tilings, name)
        squares = operands.bias, analysis.dense_bits(self.mask, operands.extent)
        bias, dense = ((0, 0) if array is None else array.shape for array in squares)
        distances = operands.distances
        terms = self.problem.distance_terms or Terms(table=False, slopes=False)
        return Spec(
            batch, q_len, kv_len, heads, kv_heads, head_dim, value_dim,
            scale=formula.scale,
            logit_cap=formula.logit_cap or 0.0,
            dropout_rate=formula.dropout_rate,
            precision="tf32" if self._uses_tf32() else "ieee",
            bias_batch=bias[0], bias_heads=bias[1], dense_batch=dense[0], dense_heads=dense[1],
            distances=distances.buckets.shape[1] if distances and terms.table else 0,
            buckets=0 if operands.by_distance is None else operands.by_distance.shape[2] - 1,
            has_slopes=terms.slopes,
            may_be_inexact=not masks.parts(self.mask) <= {"causal", "window", "q_offset"},
            by_keys=by_keys,
            own=min(tiling.own, tile_side(own_len)),
            step=min(tiling.step, tile_side(other_len)),
            sweeps_twice=tiling.sweeps_twice,
        )  # fmt: skip

    def _inputs(self, operands: Operands, **more: Array) -> list[Array]:
        mask, extent = self.mask, operands.extent
        kv_ids = None if mask.segment_ids is None else masks.key_ids(mask)
        given = operands.map_rows(self._for_tensor_cores)._asdict() | more
        given["dense"] = analysis.dense_bits(mask, extent)
        buckets, q_positions, kv_positions = operands.distances or (None, None, None)
        given["q_facts"] = _facts(analysis.key_ranges(mask, extent), mask.segment_ids, q_positions)
        given["kv_facts"] = _facts(analysis.query_ranges(mask, extent), kv_ids, kv_positions)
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
        # A program never reads an array that the call lacks, so any other can stand in its place.
        arrays = (given.get(name) for name in source("sweep").Arrays._fields)
        return [given["q_facts"] if array is None else array for array in arrays]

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


def _facts(ranges: Ranges, ids: Array | None, positions: Array | None) -> Int32[Array, "B FACTS L"]:
    given = (jnp.zeros_like(ranges.start) if row is None else row for row in (ids, positions))
    return jnp.stack([ranges.start, ranges.end, ranges.exact.astype(jnp.int32), *given], axis=1)


def _noise(seeds: UInt32[Array, "B N 2"], length: int, side: int) -> UInt32[Array, "B N L"]:
    origin = jnp.zeros_like(seeds, shape=(*seeds.shape[:2], length))
    counters = origin + lax.broadcasted_iota(jnp.uint32, origin.shape, 2), origin + side
    words: Array = threefry2x32_p.bind(origin + seeds[..., :1], origin + seeds[..., 1:], *counters)[
        0
    ]
    return words
