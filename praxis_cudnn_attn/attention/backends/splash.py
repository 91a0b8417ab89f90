"""The backend that runs JAX's Splash kernel, on TPUs.

Splash gets a mask in two parts. The causal flag and the window make a static mask, whose hidden
tiles it skips. All that depends on data, padding included, becomes segment ids.
"""

import dataclasses
import functools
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
    PadToSizes,
    on_zeroed_keys,
    pad_to,
    per_query,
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

# The public kernel cannot be differentiated when it returns its log-sum-exp, so we call its
# backward pass ourselves.
_KERNEL_MODULE = "jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel"
_BACKWARD = Private(_KERNEL_MODULE, "_splash_attention_bwd")
_MASK_VALUE = Private(_KERNEL_MODULE, "DEFAULT_MASK_VALUE")

# Splash needs lengths and tiles that are multiples of the TPU's number of lanes.
_LANES = 128
_TILE_SIZES = 512, 256, _LANES

type _Ids = tuple[Array, Array]  # the segment ids of the queries, and of the keys


class Splash(base.Backend):
    """Splash attention, for bfloat16 and float32 inputs on a TPU."""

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

        if mask.window:
            description = "window"
        elif mask.causal:
            description = "causal"
        else:
            description = "full"
        if masks.arrays(mask):
            description += " with segments"
        return [Branch(self.name, _kernel_from_fields, words=(description,))]


BACKEND = Splash()


def _kernel_from_fields(share: Share) -> Kernel:
    """Builds the kernel for a mask that has no dense part."""
    kernel = _aligned_call(share.problem, share.mask, share.operands)
    return on_zeroed_keys(kernel, share.unused_keys())


def _documents_branch(*, causal: bool) -> Branch:
    """Returns the branch for a dense mask that is made of documents, which become segment ids."""

    def fits(share: Share) -> Array:
        documents = share.documents(causal)
        if causal:  # Splash's causal mask follows the row's diagonal, and not each document's
            return jnp.all(documents.exact & documents.on_diagonal)
        return jnp.all(documents.exact)

    def kernel(share: Share) -> Kernel:
        documents = share.documents(causal)
        mask_of_ids = Mask(
            causal=causal,
            window=share.mask.window,
            segment_ids=documents.queries.owner,
            kv_segment_ids=documents.keys.owner,
            kv_padding=documents.keys.owner < 0,
        )
        call = _aligned_call(share.problem, mask_of_ids, share.operands)
        return on_zeroed_keys(call, share.unused_keys())

    return Branch("splash", kernel, fits, words=("segments if the mask is recognised",))


_CAUSAL_DOCUMENTS = _documents_branch(causal=True)
_BIDIRECTIONAL_DOCUMENTS = _documents_branch(causal=False)


def _library() -> Any:
    """Returns Splash's module. It is imported late, since it loads all of Pallas."""
    return importlib.import_module("jax.experimental.pallas.ops.tpu.splash_attention")


def _aligned_call(problem: Problem, mask: Mask, operands: Operands) -> Kernel:
    """Builds a call of Splash, on operands that are padded to lengths that it accepts.

    The mask must have no dense part. A prefix takes two calls: for its keys, and for the others.
    """
    if mask.prefix is not None:
        prefix_mask, other_mask = masks.split_prefix(mask)
        return MergeKeySets(
            _aligned_call(problem, prefix_mask, operands),
            _aligned_call(problem, other_mask, operands),
        )

    q_len, kv_len = operands.lengths
    padded_q_len = round_up(q_len, _LANES)
    padded_kv_len = round_up(kv_len, _LANES)
    ids = None
    if masks.arrays(mask) or padded_kv_len != kv_len:  # ids also hide the keys that padding adds
        ids = _segment_ids(mask, operands, (padded_q_len, padded_kv_len))

    build_from_ids = functools.partial(_SplashCall, problem, mask.causal, mask.window)
    call = OutsideVarianceChecks(build_from_ids, ids)
    padded_call = PadToSizes(call, padded_q_len, padded_kv_len, operands.query.shape[3])
    if masks.sees_itself(mask, q_len, kv_len):
        return padded_call
    return _ZeroEmptyQueries(padded_call)


def _segment_ids(mask: Mask, operands: Operands, padded_lengths: tuple[int, int]) -> _Ids:
    """Returns ids of these lengths, in which padding has an id that the other side lacks."""
    q_len, kv_len = padded_lengths
    q_ids, kv_ids = masks.labels(mask, *operands.extent)
    return pad_to(q_ids, {1: q_len}, PADDED_QUERY), pad_to(kv_ids, {1: kv_len}, PADDED_KEY)


@dataclasses.dataclass
class _ZeroEmptyQueries(Kernel):
    """Gives a query that sees nothing an output of 0, and a log-sum-exp of minus infinity.

    Splash leaves such a query's output undefined. Its log-sum-exp gives it away, by being near the
    hugely negative value that Splash uses for a hidden logit.
    """

    inner: Kernel

    def forward(self, operands: Operands) -> Result:
        out, lse = self.inner.forward(operands)
        sees_a_key = lse.peak > _MASK_VALUE.get() / 2
        return Result(
            jnp.where(per_query(sees_a_key), out, 0), lse.keep_where(sees_a_key, -jnp.inf)
        )

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self.inner.backward(operands, saved)


@dataclasses.dataclass
class _SplashCall(Kernel):
    """One call of Splash. It takes a single row, as `[N,L,H]`, so it is mapped over the batch."""

    problem: Problem
    causal: bool
    window: Window | None
    ids: _Ids | None

    def forward(self, operands: Operands) -> Result:
        kernel = self._make_kernel(operands)
        out, (lse,) = jax.vmap(kernel)(*self._splash_inputs(operands), self._splash_ids())
        return Result(out.swapaxes(1, 2), LogSumExp.from_total(lse))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        kernel = self._make_kernel(operands)
        settings = kernel.kwargs | {"save_residuals": False}

        def row_grads(inputs: list[Array], ids: Any, out: Array, lse: Array, d_out: Array) -> Any:
            sinks = None
            residuals = (*inputs, ids, sinks, out, lse, kernel.dq_mask_info, kernel.dkv_mask_info)
            cotangents = _BACKWARD.get()(**settings, res=residuals, do=d_out)
            return cotangents[3:6]  # of the query, key and value, after three for the mask's tables

        grads = jax.vmap(row_grads)(
            self._splash_inputs(operands),
            self._splash_ids(),
            saved.out.swapaxes(1, 2),
            saved.lse.total,
            saved.d_out.swapaxes(1, 2),
        )
        d_scaled_query, d_key, d_value = (grad.swapaxes(1, 2) for grad in grads)
        return Grads(d_scaled_query * self.problem.formula.scale, d_key, d_value)

    def _splash_inputs(self, operands: Operands) -> list[Array]:
        """Returns the scaled queries, the keys and the values, with heads before positions."""
        scaled_query = operands.query * self.problem.formula.scale  # Splash takes no scale
        return [rows.swapaxes(1, 2) for rows in (scaled_query, operands.key, operands.value)]

    def _splash_ids(self) -> Any:
        return None if self.ids is None else _library().SegmentIds(*self.ids)

    def _make_kernel(self, operands: Operands) -> Any:
        """Returns Splash's own kernel object, for these lengths and this static mask."""
        library = _library()
        q_len, kv_len = operands.lengths
        q_tile = _largest_tile_that_divides(q_len)
        kv_tile = _largest_tile_that_divides(kv_len)
        block_sizes = library.BlockSizes(
            block_q=q_tile,
            block_q_dq=q_tile,
            block_q_dkv=q_tile,
            block_kv=kv_tile,
            block_kv_dq=kv_tile,
            block_kv_dkv=kv_tile,
        )
        return library.make_splash_mha(
            self._static_mask(operands),
            block_sizes=block_sizes,
            head_shards=1,
            q_seq_shards=1,
            attn_logits_soft_cap=self.problem.formula.logit_cap,
            save_residuals=True,
        )

    def _static_mask(self, operands: Operands) -> Any:
        """Returns the causal flag and the window as one of Splash's masks, for every head."""
        library = _library()
        if self.window:
            left, right = self.window
            window = (left, 0 if self.causal else right)
            mask = library.LocalMask(operands.lengths, window, offset=0)
        elif self.causal:
            mask = library.CausalMask(operands.lengths)
        else:
            mask = library.FullMask(operands.lengths)
        return library.MultiHeadMask([mask] * operands.query.shape[2])


def _largest_tile_that_divides(length: int) -> int:
    return next(tile for tile in _TILE_SIZES if length % tile == 0)
