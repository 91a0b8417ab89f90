"""JAX's Splash kernel, for TPUs."""

import dataclasses
import importlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends import base
from praxis_cudnn_attn.attention.backends.base import Branch, Share
from praxis_cudnn_attn.attention.common.meshes import CHECK_VARIANCE
from praxis_cudnn_attn.attention.kernels import (
    Kernel,
    MergeKeySets,
    OutsideVarianceChecks,
    PadToTiles,
    on_zeroed_keys,
    pad_to,
    per_row,
    round_up,
)
from praxis_cudnn_attn.attention.masks import Mask, Window
from praxis_cudnn_attn.attention.masks.mask import PADDED_KEY, PADDED_QUERY
from praxis_cudnn_attn.attention.types import (
    Grads,
    LogSumExp,
    Operands,
    Problem,
    Refusal,
    Result,
    Saved,
)
from praxis_cudnn_attn.compat.private import Private

# The public kernel cannot be differentiated when it returns its statistics.
_KERNEL_MODULE = "jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel"
_BACKWARD = Private(_KERNEL_MODULE, "_splash_attention_bwd")
_MASK_VALUE = Private(_KERNEL_MODULE, "DEFAULT_MASK_VALUE")

_LANES = 128


class Splash(base.Backend):
    name = "splash"
    platform = "tpu"
    dtypes = ("bfloat16", "float32")
    features = frozenset({"logit_cap"})
    mask_parts = base.POSITIONS | base.DOCUMENTS | {"dense"}
    private_imports = (_BACKWARD, _MASK_VALUE, CHECK_VARIANCE)
    skips_hidden_tiles = False

    def limits(self, problem: Problem) -> Iterator[Refusal]:
        yield from base.no_query_offset(problem)
        yield from base.head_limit(problem, 256)

    def branches(self, problem: Problem) -> list[Branch]:
        mask = problem.mask
        if mask.dense is not None:
            return [_CAUSAL_DOCUMENTS, _BIDIRECTIONAL_DOCUMENTS]
        words = "full"
        if mask.window:
            words = "window"
        elif mask.causal:
            words = "causal"
        if masks.arrays(mask):
            words += " with segments"
        return [Branch(self.name, _by_fields, words=(words,))]


BACKEND = Splash()


def _by_fields(share: Share) -> Kernel:
    kernel = _kernel(share.problem, share.mask, share.operands)
    return on_zeroed_keys(kernel, share.unused_keys())


def _as_documents(*, causal: bool) -> Branch:
    """The branch for a dense mask that is made of documents, which become segment ids."""

    def fits(share: Share) -> Array:
        documents = share.documents(causal)
        return jnp.all(documents.exact & documents.on_diagonal if causal else documents.exact)

    def kernel(share: Share) -> Kernel:
        documents = share.documents(causal)
        by_ids = Mask(
            causal=causal,
            window=share.mask.window,
            segment_ids=documents.queries.owner,
            kv_segment_ids=documents.keys.owner,
            kv_padding=documents.keys.owner < 0,
        )
        on_ids = _kernel(share.problem, by_ids, share.operands)
        return on_zeroed_keys(on_ids, share.unused_keys())

    return Branch("splash", kernel, fits, words=("segments if the mask is recognised",))


_CAUSAL_DOCUMENTS = _as_documents(causal=True)
_BIDIRECTIONAL_DOCUMENTS = _as_documents(causal=False)


def _library() -> Any:
    """Imported late, since it loads all of Pallas."""
    return importlib.import_module("jax.experimental.pallas.ops.tpu.splash_attention")


def _kernel(problem: Problem, mask: Mask, operands: Operands) -> Kernel:
    """For a mask with no dense part."""
    if mask.prefix is not None:
        return MergeKeySets(*(_kernel(problem, one, operands) for one in masks.split_prefix(mask)))
    q_len, kv_len = operands.lengths
    sizes = round_up(q_len, _LANES), round_up(kv_len, _LANES), operands.query.shape[3]
    ids = None
    if masks.arrays(mask) or sizes[1] != kv_len:
        ids = _segment_ids(mask, operands, sizes)
    call = PadToTiles(
        OutsideVarianceChecks(lambda ids: _Call(problem, mask.causal, mask.window, ids), ids),
        *sizes,
    )
    return call if masks.sees_itself(mask, q_len, kv_len) else _WithoutEmptyRows(call)


def _segment_ids(
    mask: Mask, operands: Operands, sizes: tuple[int, int, int]
) -> tuple[Array, Array]:
    q_ids, kv_ids = masks.labels(mask, *operands.extent)
    return pad_to(q_ids, {1: sizes[0]}, PADDED_QUERY), pad_to(kv_ids, {1: sizes[1]}, PADDED_KEY)


@dataclasses.dataclass
class _WithoutEmptyRows(Kernel):
    """Splash leaves a query that sees nothing undefined, with its mask value for a statistic."""

    inner: Kernel

    def forward(self, operands: Operands) -> Result:
        out, lse = self.inner.forward(operands)
        live = lse.peak > _MASK_VALUE.get() / 2
        return Result(jnp.where(per_row(live), out, 0), lse.only(live, -jnp.inf))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self.inner.backward(operands, saved)


@dataclasses.dataclass
class _Call(Kernel):
    problem: Problem
    causal: bool
    window: Window | None
    ids: tuple[Array, Array] | None

    def forward(self, operands: Operands) -> Result:
        kernel = self._kernel(operands)
        out, (lse,) = jax.vmap(kernel)(*self._heads_first(operands), self._ids())
        return Result(out.swapaxes(1, 2), LogSumExp.of(lse))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        kernel = self._kernel(operands)
        settings = kernel.kwargs | {"save_residuals": False}

        def one_row(rows: list[Array], ids: Any, out: Array, lse: Array, d_out: Array) -> Any:
            saved = *rows, ids, None, out, lse, kernel.dq_mask_info, kernel.dkv_mask_info
            return _BACKWARD.get()(**settings, res=saved, do=d_out)[3:6]

        grads = jax.vmap(one_row)(
            self._heads_first(operands),
            self._ids(),
            saved.out.swapaxes(1, 2),
            saved.lse.whole,
            saved.d_out.swapaxes(1, 2),
        )
        d_query, d_key, d_value = (grad.swapaxes(1, 2) for grad in grads)
        return Grads(d_query * self.problem.formula.scale, d_key, d_value)

    def _heads_first(self, operands: Operands) -> list[Array]:
        return [
            rows.swapaxes(1, 2)
            for rows in (operands.query * self.problem.formula.scale, operands.key, operands.value)
        ]

    def _ids(self) -> Any:
        return None if self.ids is None else _library().SegmentIds(*self.ids)

    def _kernel(self, operands: Operands) -> Any:
        splash = _library()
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
            attn_logits_soft_cap=self.problem.formula.logit_cap,
            save_residuals=True,
        )

    def _static_mask(self, operands: Operands) -> Any:
        library = _library()
        left, right = self.window or (None, None)
        if self.window:
            mask = library.LocalMask(
                operands.lengths, (left, 0 if self.causal else right), offset=0
            )
        elif self.causal:
            mask = library.CausalMask(operands.lengths)
        else:
            mask = library.FullMask(operands.lengths)
        return library.MultiHeadMask([mask] * operands.query.shape[2])
