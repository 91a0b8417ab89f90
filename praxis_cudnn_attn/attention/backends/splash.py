"""JAX's Splash kernel, for TPUs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.attention.backends import blockwise, refusals
from praxis_cudnn_attn.attention.kernels import (
    Kernel,
    Launches,
    MergeKeySets,
    PadToTiles,
    Pallas,
    RuntimeBranch,
    pad_to,
    per_row,
    round_up,
)
from praxis_cudnn_attn.attention.masks import analysis
from praxis_cudnn_attn.attention.masks import mask as masks
from praxis_cudnn_attn.attention.masks.mask import Mask, Window
from praxis_cudnn_attn.attention.types import Grads, Operands, Problem, Refusal, Result, Saved
from praxis_cudnn_attn.compat import private as _jax

_LANES = 128


def why_not(problem: Problem) -> Refusal | None:
    if problem.target.platform != "tpu":
        return refusals.wrong_device(problem, "a TPU")
    if name := _jax.missing_for_splash():
        return refusals.moved(name)
    if problem.has_bias:
        return Refusal("it takes no bias", "remove relative_bias_tpl", changes_maths=True)
    if problem.dropout_rate:
        return refusals.DROPOUT
    if problem.mask.q_offset is not None:
        return refusals.QUERY_OFFSET
    if problem.dtype not in (jnp.bfloat16, jnp.float32):
        return Refusal(
            f"it takes only bfloat16 and float32, and the inputs are {problem.dtype}",
            "set fprop_dtype to jnp.bfloat16",
            changes_maths=True,
        )
    return refusals.head_too_large(problem, 256)


def describe(problem: Problem) -> str:
    mask = problem.mask
    if mask.dense is not None:
        return "segments if the mask is recognised, else blockwise"
    shape = "window" if mask.window else "causal" if mask.causal else "full"
    return f"{shape} with segments" if masks.arrays(mask) else shape


def prepare(problem: Problem, mask: Mask, operands: Operands) -> Kernel:
    if mask.dense is not None:
        return _recognised(problem, mask, operands)
    if mask.prefix is not None:
        return MergeKeySets(
            *(prepare(problem, part, operands) for part in masks.split_prefix(mask))
        )
    q_len, kv_len = operands.lengths
    sizes = round_up(q_len, _LANES), round_up(kv_len, _LANES), operands.query.shape[3]
    ids = None
    if masks.arrays(mask) or sizes[1] != kv_len:
        ids = _segment_ids(mask, operands, sizes)
    kernel = PadToTiles(
        Pallas(lambda ids: _Call(problem, mask.causal, mask.window, ids), ids), *sizes
    )
    return kernel if masks.sees_itself(mask, q_len, kv_len) else _WithoutEmptyRows(kernel)


def _segment_ids(
    mask: Mask, operands: Operands, sizes: tuple[int, int, int]
) -> tuple[Array, Array]:
    """Ids that also carry the padding: a padded key gets one that no query has."""
    batch, q_len, kv_len = operands.extent
    q_ids, kv_ids = jnp.zeros((batch, q_len), jnp.int32), jnp.zeros((batch, kv_len), jnp.int32)
    if mask.segment_ids is not None:
        q_ids, kv_ids = mask.segment_ids, masks.key_ids(mask)
    lowest = jnp.iinfo(jnp.int32).min
    if mask.q_padding is not None:
        q_ids = jnp.where(mask.q_padding, lowest, q_ids)
    if mask.kv_padding is not None:
        kv_ids = jnp.where(mask.kv_padding, lowest + 1, kv_ids)
    return pad_to(q_ids, {1: sizes[0]}, lowest), pad_to(kv_ids, {1: sizes[1]}, lowest + 1)


def _recognised(problem: Problem, mask: Mask, operands: Operands) -> Kernel:
    ranges = analysis.key_ranges(dataclasses.replace(mask, window=None), *operands.extent)

    def documents_or(causal: bool, otherwise: Any) -> Kernel:
        documents = analysis.documents(ranges, causal=causal)
        batch, q_len, kv_len = operands.extent
        q_ids, kv_ids = documents.queries.owners(batch, q_len), documents.keys.owners(batch, kv_len)
        simple = Mask(
            causal=causal,
            window=mask.window,
            segment_ids=q_ids,
            kv_segment_ids=kv_ids,
            kv_padding=kv_ids < 0,
        )
        fits = documents.exact & documents.on_diagonal if causal else documents.exact
        return RuntimeBranch(fits, prepare(problem, simple, operands), otherwise)

    def fallback() -> Kernel:
        return blockwise.as_fallback(problem, mask, operands, ranges)

    return documents_or(True, lambda: documents_or(False, fallback))


@dataclasses.dataclass
class _WithoutEmptyRows:
    """Splash leaves a query that sees nothing undefined, with its mask value for a statistic."""

    inner: Kernel

    def forward(self, operands: Operands) -> Result:
        out, lse = self.inner.forward(operands)
        live = lse > _jax.splash().DEFAULT_MASK_VALUE / 2
        return Result(jnp.where(per_row(live), out, 0), jnp.where(live, lse, -jnp.inf))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self.inner.backward(operands, saved)

    def launches(self) -> Launches:
        return self.inner.launches()


@dataclasses.dataclass
class _Call:
    problem: Problem
    causal: bool
    window: Window | None
    ids: tuple[Array, Array] | None

    def forward(self, operands: Operands) -> Result:
        kernel = self._kernel(operands)
        out, (lse,) = jax.vmap(kernel)(*self._heads_first(operands), self._ids())
        return Result(out.swapaxes(1, 2), lse)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        kernel = self._kernel(operands)
        settings = kernel.kwargs | {"save_residuals": False}

        def one_row(rows: list[Array], ids: Any, out: Array, lse: Array, d_out: Array) -> Any:
            saved = *rows, ids, None, out, lse, kernel.dq_mask_info, kernel.dkv_mask_info
            return _jax.splash()._splash_attention_bwd(**settings, res=saved, do=d_out)[3:6]

        grads = jax.vmap(one_row)(
            self._heads_first(operands),
            self._ids(),
            saved.out.swapaxes(1, 2),
            saved.lse,
            saved.d_out.swapaxes(1, 2),
        )
        d_query, d_key, d_value = (grad.swapaxes(1, 2) for grad in grads)
        return Grads(d_query * self.problem.scale, d_key, d_value)

    def launches(self) -> Launches:
        return {"splash": 1}

    def _heads_first(self, operands: Operands) -> list[Array]:
        return [
            rows.swapaxes(1, 2)
            for rows in (operands.query * self.problem.scale, operands.key, operands.value)
        ]

    def _ids(self) -> Any:
        return None if self.ids is None else _jax.splash().SegmentIds(*self.ids)

    def _kernel(self, operands: Operands) -> Any:
        splash = _jax.splash()
        q_tile, kv_tile = (
            next(tile for tile in (512, 256, _LANES) if size % tile == 0)
            for size in operands.lengths
        )
        tiles = splash.BlockSizes(
            block_q=q_tile, block_q_dq=q_tile, block_q_dkv=q_tile,
            block_kv=kv_tile, block_kv_dq=kv_tile, block_kv_dkv=kv_tile,
        )  # fmt: skip
        return splash.make_splash_mha(
            self._static_mask(operands),
            block_sizes=tiles,
            head_shards=1,
            q_seq_shards=1,
            attn_logits_soft_cap=self.problem.logit_cap,
            save_residuals=True,
            interpret=self.problem.target.mode == "emulated",
        )

    def _static_mask(self, operands: Operands) -> Any:
        from jax.experimental.pallas.ops.tpu import splash_attention as library

        left, right = self.window or (None, None)
        mask: library.Mask
        if self.window:
            mask = library.LocalMask(
                operands.lengths, (left, 0 if self.causal else right), offset=0
            )
        elif self.causal:
            mask = library.CausalMask(operands.lengths)
        else:
            mask = library.FullMask(operands.lengths)
        return library.MultiHeadMask([mask] * operands.query.shape[2])
