"""tokamax's Mosaic GPU kernels, which have a logit cap and take a range of keys for each query."""

import dataclasses
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from packaging.version import Version

from praxis_cudnn_attn.attention.backends import blockwise, refusals
from praxis_cudnn_attn.attention.kernels import (
    Kernel,
    Launches,
    PadToTiles,
    Pallas,
    RuntimeBranch,
    ZeroUnused,
    pad_to,
    per_row,
    round_up,
)
from praxis_cudnn_attn.attention.masks import analysis
from praxis_cudnn_attn.attention.masks import mask as masks
from praxis_cudnn_attn.attention.masks.mask import Mask
from praxis_cudnn_attn.attention.types import (
    EMPTY_ROW_LSE,
    Grads,
    Operands,
    Problem,
    Refusal,
    Result,
    Saved,
)

# tokamax's public function has no key ranges, and hides the softmax statistics.
_OPS = "tokamax._src.ops.attention"
_TILE = 128
# Older backward kernels release shared memory with no fence, so gradients can be wrong at random.
_OLDEST_TOKAMAX = Version("0.0.18")


def why_not(problem: Problem) -> Refusal | None:
    target, dense = problem.target, problem.mask.dense
    # tokamax sizes its Ampere kernels for the A100's shared memory, which smaller chips lack.
    if target.platform != "cuda" or not (
        target.capability == (8, 0) or target.capability[0] in (9, 10)
    ):
        return refusals.wrong_device(problem, "an A100, or a Hopper or Blackwell GPU")
    if problem.dropout_rate:
        return refusals.DROPOUT
    if problem.scale <= 0:
        return Refusal("it needs a positive scale", "scale the queries instead")
    if dense is not None and dense.shape[1] > 1:
        return Refusal(
            "its key ranges cannot follow a mask that differs by head", refusals.ANOTHER_BACKEND
        )
    return refusals.not_16_bit(problem) or refusals.head_too_large(problem, 128) or _library_fault()


def _library_fault() -> Refusal | None:
    try:
        version = importlib.import_module("tokamax").__version__
        _ops("pallas_mosaic_gpu").PallasMosaicGpuFlashAttention  # noqa: B018
        _ops("base").DotProductAttentionVjp  # noqa: B018
    except (ImportError, AttributeError) as error:
        return Refusal(f"tokamax does not load ({error})", "install the cuda12 or cuda13 extra")
    if Version(version) < _OLDEST_TOKAMAX:
        return Refusal(
            f"tokamax {version} has a race in its backward pass",
            f"install tokamax {_OLDEST_TOKAMAX}, which needs JAX 0.12",
        )
    if jax.__version_info__ < (0, 12):
        return Refusal(f"tokamax {version} needs JAX 0.12", refusals.SUPPORTED_VERSIONS)
    return None


def describe(problem: Problem) -> str:
    if not masks.arrays(problem.mask):
        return "key ranges"
    return "key ranges if each query's keys are consecutive, else blockwise"


def prepare(problem: Problem, mask: Mask, operands: Operands) -> Kernel:
    q_len, kv_len = operands.lengths
    sizes = round_up(q_len, _TILE), round_up(kv_len, _TILE), round_up(operands.query.shape[3], 64)
    plain = not masks.arrays(mask) and mask.window is None
    # On Blackwell, tokamax may split unmasked keys in a way that its own kernel refuses.
    whole_rows = kv_len == sizes[1] and not _on_blackwell(problem)
    if plain and (q_len <= kv_len if mask.causal else whole_rows):
        return PadToTiles(_call(problem, mask.causal), *sizes)

    ranges = analysis.key_ranges(mask, *operands.extent)
    index = jnp.arange(q_len, dtype=jnp.int32)

    def call(causal: bool) -> Kernel:
        # A query that sees nothing is given one key, so that no tile's range is empty.
        stand_in = jnp.minimum(index, kv_len - 1)
        start = pad_to(jnp.where(ranges.live, ranges.start, stand_in), {1: sizes[0]})
        end = pad_to(jnp.where(ranges.live, ranges.end, stand_in + 1), {1: sizes[0]}, 1)
        kernel = PadToTiles(_call(problem, causal, start, None if causal else end), *sizes)
        return (
            kernel
            if masks.sees_itself(mask, *operands.lengths)
            else ZeroUnused(kernel, ranges.live[:, None])
        )

    def fallback() -> Kernel:
        return blockwise.as_fallback(problem, mask, operands, ranges)

    def any_ranges() -> Kernel:
        return RuntimeBranch(ranges.exact, call(causal=False), fallback)

    # The backward kernels skip tiles by the causal flag, which tokamax drops if it is given ends.
    if mask.causal and mask.prefix is None and masks.sees_itself(mask, *operands.lengths):
        return RuntimeBranch(ranges.exact, call(causal=True), fallback)
    if q_len == kv_len and (mask.causal or mask.dense is not None):
        ends_at_itself = jnp.all((ranges.end == index + 1) | ~ranges.live)
        return RuntimeBranch(ranges.exact & ends_at_itself, call(causal=True), any_ranges)
    return any_ranges()


def _on_blackwell(problem: Problem) -> bool:
    return problem.target.capability[0] == 10


def _call(problem: Problem, causal: bool, *edges: Array | None) -> Kernel:
    if problem.target.mode == "emulated":
        return _StandIn(problem, causal, *edges)
    return Pallas(lambda edges: _Call(problem, causal, *edges), edges)


@dataclasses.dataclass
class _Call:
    problem: Problem
    causal: bool
    start: Array | None = None
    end: Array | None = None

    def forward(self, operands: Operands) -> Result:
        forward, _ = self._passes()
        out, (top, total) = forward(
            operands.query,
            operands.key,
            operands.value,
            **self._settings(operands),
            return_residuals=True,
        )
        return Result(out, top + jnp.log(total))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self._fill_unwritten(self._gradients(operands, saved), 0)

    def launches(self) -> Launches:
        return {"mosaic": 1}

    def _fill_unwritten(self, grads: Grads, fill: float) -> Grads:
        """On Blackwell, the kernels write nothing for the tiles that the causal flag skips."""
        if not (self.causal and _on_blackwell(self.problem)):
            return grads
        q_len, kv_len = grads.query.shape[1], grads.key.shape[1]
        if kv_len > q_len:
            key, value = (rows.at[:, q_len:].set(fill) for rows in (grads.key, grads.value))
            grads = grads._replace(key=key, value=value)
        if grads.bias is None:
            return grads
        return grads._replace(bias=jnp.where(jnp.tri(q_len, kv_len, dtype=bool), grads.bias, fill))

    def _gradients(self, operands: Operands, saved: Saved) -> Grads:
        forward, backward = self._passes()
        residuals = saved.lse, jnp.ones_like(saved.lse)
        settings = forward.bind(
            operands.query, operands.key, operands.value, **self._settings(operands)
        ).kwargs
        grads = backward(
            residuals,
            saved.out,
            saved.d_out,
            operands.query,
            operands.key,
            operands.value,
            **settings,
        )
        return Grads(grads["q"], grads["k"], grads["v"], grads["bias"])

    def _passes(self) -> tuple[Any, Any]:
        # Under a small cap tokamax leaves out the running maximum, which float16 cannot afford.
        stable = True if self.problem.dtype == jnp.float16 else _ops("base").AUTO
        forward = _ops("pallas_mosaic_gpu").PallasMosaicGpuFlashAttention(use_stable_softmax=stable)
        return forward, forward.vjp

    def _settings(self, operands: Operands) -> dict[str, Any]:
        start, end = (None if edge is None else edge[:, None] for edge in (self.start, self.end))
        return {
            "bias": operands.bias,
            "mask": _ops("base").Mask(is_causal=self.causal, k_start=start, k_end=end),
            "logits_scale": float(self.problem.scale),
            "logits_soft_cap": self.problem.logit_cap,
        }


class _StandIn(_Call):
    """The same call on tokamax's XLA implementation, for a CPU."""

    def _gradients(self, operands: Operands, saved: Saved) -> Grads:
        # The kernels start from `up.lse`. The XLA implementation works the softmax out again.
        if self.problem.extra_logit is None and not self.problem.sequence_is_sharded:
            saved = saved._replace(
                d_out=jnp.where(per_row(saved.lse == EMPTY_ROW_LSE), 0, saved.d_out)
            )
            return self._fill_unwritten(super()._gradients(operands, saved), jnp.nan)
        # The softmax covers more than these keys, so it can check no more than the mask.
        allowed = self._settings(operands)["mask"].as_array(*operands.lengths)
        dense = None if allowed is None else allowed[(None,) * (4 - allowed.ndim)]
        return blockwise.prepare(self.problem, Mask(dense=dense), operands).backward(
            operands, saved
        )

    def _passes(self) -> tuple[Any, Any]:
        return _ops("base").DotProductAttention(), _ops("base").DotProductAttentionVjp()

    def _settings(self, operands: Operands) -> dict[str, Any]:
        if self.problem.dtype != jnp.float16:
            return super()._settings(operands)
        # XLA has no float16 product on a CPU.
        return super()._settings(operands) | {"precision": lax.DotAlgorithmPreset.F32_F32_F32}


def _ops(name: str) -> Any:
    return importlib.import_module(f"{_OPS}.{name}")
