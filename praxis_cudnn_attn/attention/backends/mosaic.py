"""tokamax's Mosaic GPU kernels, which have a logit cap and take a range of keys for each query."""

import dataclasses
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32
from packaging.version import Version

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends import base
from praxis_cudnn_attn.attention.kernels import (
    Kernel,
    Launches,
    PadToTiles,
    RuntimeBranch,
    ZeroUnused,
    pad_to,
    round_up,
)
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.attention.parallel.meshes import CHECK_VARIANCE, OutsideVarianceChecks
from praxis_cudnn_attn.attention.types import (
    Grads,
    Operands,
    Problem,
    Refusal,
    Result,
    Saved,
)
from praxis_cudnn_attn.compat import triton_library
from praxis_cudnn_attn.compat.private import Private

# tokamax's public function has no key ranges, and hides the softmax statistics.
_OPS = "tokamax._src.ops.attention"
_ATTENTION = Private(f"{_OPS}.pallas_mosaic_gpu", "PallasMosaicGpuFlashAttention")
_MASK, _AUTO = Private(f"{_OPS}.base", "Mask"), Private(f"{_OPS}.base", "AUTO")

_TILE = 128
# Older backward kernels release shared memory with no fence, so gradients can be wrong at random.
_OLDEST_TOKAMAX = Version("0.0.18")


class Mosaic(base.FusedBackend):
    platform = "cuda"
    dtypes = ("bfloat16", "float16")
    features = frozenset({"bias", "logit_cap"})
    mask_parts = base.POSITIONS | base.DOCUMENTS | {"dense"}
    private_imports = (_ATTENTION, _MASK, _AUTO, CHECK_VARIANCE)

    def limits(self, problem: Problem) -> Iterator[Refusal]:
        capability, dense = problem.target.capability, problem.mask.dense
        # tokamax sizes its Ampere kernels for the A100's shared memory, which smaller chips lack.
        if capability != (8, 0) and capability[0] not in (9, 10):
            yield base.wrong_device(problem, "an A100, or a Hopper or Blackwell GPU")
            return
        if problem.formula.scale <= 0:
            yield Refusal("it needs a positive scale", "scale the queries instead", about="scale")
        if dense is not None and dense.shape[1] > 1:
            reason = "its key ranges cannot follow a mask that differs by head"
            yield Refusal(reason, base.ANOTHER_BACKEND, about="dense")
        yield from base.head_limit(problem, 128)
        if refusal := _library_fault():
            yield refusal

    def describe(self, problem: Problem) -> str:
        if not masks.arrays(problem.mask):
            return "key ranges"
        return f"key ranges if each query's keys are consecutive, else {problem.fallback}"

    def prepare(self, problem: Problem, mask: Mask, operands: Operands) -> Kernel:
        return _kernel_for(problem, mask, operands)


BACKEND = Mosaic()


def _library_fault() -> Refusal | None:
    triton_library.load()
    try:
        version = importlib.import_module("tokamax").__version__
    except (ImportError, AttributeError) as error:  # the second, beside a JAX that is too old
        remedy = "install the cuda12 or cuda13 extra"
        return base.not_installed(f"tokamax does not load ({error})", remedy)
    if Version(version) < _OLDEST_TOKAMAX:
        remedy = f"install tokamax {_OLDEST_TOKAMAX}, which needs JAX 0.12"
        return base.not_installed(f"tokamax {version} has a race in its backward pass", remedy)
    if jax.__version_info__ < (0, 12):
        return base.not_installed(f"tokamax {version} needs JAX 0.12")
    return None


def _kernel_for(problem: Problem, mask: Mask, operands: Operands) -> Kernel:
    q_len, kv_len = operands.lengths
    sizes = round_up(q_len, _TILE), round_up(kv_len, _TILE), round_up(operands.query.shape[3], 64)
    plain = not masks.arrays(mask) and mask.window is None
    # On Blackwell, tokamax may split unmasked keys in a way that its own kernel refuses.
    whole_rows = kv_len == sizes[1] and problem.target.capability[0] != 10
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

    fallback = functools.partial(base.prepare_fallback, problem, mask, operands)

    def any_ranges() -> Kernel:
        return RuntimeBranch(ranges.exact, call(causal=False), fallback)

    # The backward kernels skip tiles by the causal flag, which tokamax drops if it is given ends.
    if mask.causal and mask.prefix is None and masks.sees_itself(mask, *operands.lengths):
        return RuntimeBranch(ranges.exact, call(causal=True), fallback)
    if q_len == kv_len and (mask.causal or mask.dense is not None):
        ends_at_itself = jnp.all((ranges.end == index + 1) | ~ranges.live)
        return RuntimeBranch(ranges.exact & ends_at_itself, call(causal=True), any_ranges)
    return any_ranges()


def _call(problem: Problem, causal: bool, *edges: Array | None) -> Kernel:
    return OutsideVarianceChecks(lambda edges: _Call(problem, causal, *edges), edges)


@dataclasses.dataclass
class _Call(Kernel):
    problem: Problem
    causal: bool
    start: Int32[Array, "B T"] | None = None  # of each query's keys
    end: Int32[Array, "B T"] | None = None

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

    def launches(self) -> Launches:
        return {"mosaic": 1}

    def _passes(self) -> tuple[Any, Any]:
        # Under a small cap tokamax leaves out the running maximum, which float16 cannot afford.
        stable = True if self.problem.dtype == jnp.float16 else _AUTO.get()
        forward = _ATTENTION.get()(use_stable_softmax=stable)
        return forward, forward.vjp

    def _settings(self, operands: Operands) -> dict[str, Any]:
        start, end = (None if edge is None else edge[:, None] for edge in (self.start, self.end))
        return {
            "bias": operands.bias,
            "mask": _MASK.get()(is_causal=self.causal, k_start=start, k_end=end),
            "logits_scale": float(self.problem.formula.scale),
            "logits_soft_cap": self.problem.formula.logit_cap,
        }
