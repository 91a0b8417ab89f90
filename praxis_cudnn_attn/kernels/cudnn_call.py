"""The calls that cuDNN has, through JAX's two primitives."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from praxis_cudnn_attn import _jax
from praxis_cudnn_attn.kernels.forms import Aligned, Covering, Form, pad_to, round_up, sum_like
from praxis_cudnn_attn.masks import Mask, extended
from praxis_cudnn_attn.problem import SILENT_LSE, Grads, Operands, Problem, Result, Upstream
from praxis_cudnn_attn.structure import Documents, Spans

# On Hopper, keys that end half way through a tile of the backward pass have been reported to give
# NaN gradients for rows of very negative logits.
_KEY_TILE = 128


@dataclasses.dataclass
class Call:
    """One cuDNN call, over sizes that it accepts."""

    problem: Problem
    causal: bool
    lengths: tuple[Array, Array] | None = None  # [B] each, or [B,M] if packed
    offsets: tuple[Array, Array] | None = None  # [B,M+1] each, in elements
    bias_needs_gradient: bool = False

    def forward(self, x: Operands) -> Result:
        out, lse = _jax.cudnn()._dot_product_attention_fwd_p.bind(
            *self._operands(x), **self._settings(x), is_training=True
        )
        return Result(out, lse)

    def backward(self, x: Operands, up: Upstream) -> Grads:
        grads = _jax.cudnn()._dot_product_attention_bwd_p.bind(
            *self._operands(x), up.lse, up.out, up.d_out, **self._settings(x)
        )
        return Grads(*grads)

    def _operands(self, x: Operands) -> list[Array]:
        cudnn = _jax.cudnn()
        optional = [x.bias, *(self.lengths or (None, None)), *(self.offsets or (None, None))]
        optional += [None, None]  # page tables
        layout = cudnn.AttentionLayout.BTNH
        cudnn.check_layout(x.query, x.key, x.value, *optional, layout)
        cudnn.check_is_flash_attention(
            x.query, x.key, x.value, layout.value, cudnn.check_cudnn_version(),
            has_bias=x.bias is not None, is_training=True, is_packed=self.offsets is not None,
        )  # fmt: skip
        unused = jnp.zeros_like(x.query, shape=(0,))
        return [x.query, x.key, x.value, *(unused if part is None else part for part in optional)]

    def _settings(self, x: Operands) -> dict[str, Any]:
        cudnn = _jax.cudnn()
        if self.lengths is None:
            mask_type = cudnn.MaskType.CAUSAL if self.causal else cudnn.MaskType.NO_MASK
        else:
            mask_type = cudnn.MaskType.PADDING_CAUSAL if self.causal else cudnn.MaskType.PADDING
        # A biased call has the window in its bias.
        left, _ = (x.bias is None and self.problem.mask.window) or (None, None)
        return {
            "scale": self.problem.scale,
            "seed": 0,
            "dropout_rate": 0.0,
            "variadic_args": (x.bias is not None, self.bias_needs_gradient),
            "mask_type": mask_type,
            "layout": cudnn.AttentionLayout.BTNH.value,
            "sliding_window_length": None if left is None else left + 1,
        } | _jax.unused_cudnn_settings()


def aligned_sizes(x: Operands, *, whole_tiles: bool = False) -> tuple[int, int, int]:
    """T, S and H, rounded up to what JAX lets through and cuDNN gets right."""
    q_len, kv_len = (round_up(size, 2) for size in x.lengths)
    if whole_tiles or kv_len % _KEY_TILE == _KEY_TILE // 2:
        kv_len = round_up(kv_len, _KEY_TILE)
    return q_len, kv_len, round_up(x.query.shape[3], 8)


def whole_rows(problem: Problem, x: Operands, causal: bool) -> Form:
    """Every row is one document with no padding."""
    batch, q_len, kv_len = x.extent
    sizes = aligned_sizes(x)
    if q_len <= kv_len if causal else kv_len % _KEY_TILE == 0:  # no query looks past the last key
        return Aligned(Call(problem, causal), *sizes)
    q_lengths, kv_lengths = (jnp.full(batch, size, jnp.int32) for size in x.lengths)
    return padded_rows(problem, x, causal, q_lengths, kv_lengths)


def padded_rows(
    problem: Problem, x: Operands, causal: bool, q_lengths: Array, kv_lengths: Array
) -> Form:
    """Every row is one document, from position 0."""
    used = (q_lengths > 0) & (kv_lengths > 0)
    # An unused row runs as one token, which spares cuDNN the case of length 0.
    lengths = jnp.where(used, q_lengths, 1), jnp.where(used, kv_lengths, 1)
    queries, keys = (
        used[:, None] & (jnp.arange(size) < length[:, None])
        for size, length in zip(x.lengths, lengths, strict=True)
    )
    call = Aligned(Call(problem, causal, lengths), *aligned_sizes(x))
    return Covering(call, queries[:, None], keys)


@dataclasses.dataclass
class Packed:
    """All documents in one call. Positions outside them are left unwritten.

    cuDNN takes one list of B·M sequences, the used ones first, and keeps a row of statistics for
    each: `[B·M,N,T]`, by position within the sequence. The list is made here, since JAX's helper
    for it compiles slowly and, before 0.11.1, misplaces grouped keys.
    """

    problem: Problem
    causal: bool
    documents: Documents

    def forward(self, x: Operands) -> Result:
        out, by_sequence = self._call(x).forward(x)
        queries, q_len = self.documents.queries, x.lengths[0]
        slot = jnp.maximum(queries.slot_of(q_len), 0)
        sequence = jnp.take_along_axis(self._ranks(), slot, axis=1, mode="clip")
        inside = jnp.arange(q_len) - jnp.take_along_axis(queries.start, slot, axis=1, mode="clip")
        lse = by_sequence.at[sequence, :, jnp.maximum(inside, 0)].get(mode="clip")
        return Result(out, lse.swapaxes(1, 2))

    def backward(self, x: Operands, up: Upstream) -> Grads:
        q_len, heads = x.query.shape[1:3]
        first, length = (
            part[:, None, None] for part in self._listed(self.documents.queries, q_len)
        )
        inside = jnp.arange(q_len)
        lse = up.lse.at[first // q_len, jnp.arange(heads)[:, None], first % q_len + inside].get(
            mode="clip"
        )
        return self._call(x).backward(
            x, up._replace(lse=jnp.where(inside < length, lse, SILENT_LSE))
        )

    def _ranks(self) -> Array:
        """`[B,M]`: each used slot's place in the list."""
        used = self.documents.queries.length > 0
        return jnp.cumsum(used.ravel(), dtype=jnp.int32).reshape(used.shape) - 1

    def _listed(self, spans: Spans, row_length: int) -> tuple[Array, Array]:
        """Each listed sequence's first token, counted through the batch, and its length."""
        batch, slots = spans.length.shape
        chosen = (self._ranks().ravel() == jnp.arange(batch * slots)[:, None]) & (
            spans.length > 0
        ).ravel()
        first = spans.start + row_length * jnp.arange(batch, dtype=jnp.int32)[:, None]
        return (
            jnp.min(jnp.where(chosen, first.ravel(), batch * row_length), axis=1),
            jnp.max(jnp.where(chosen, spans.length.ravel(), 0), axis=1),
        )

    def _call(self, x: Operands) -> Call:
        def side(spans: Spans, rows: Array) -> tuple[Array, Array]:
            batch, row_length, heads, head_dim = rows.shape
            first, length = self._listed(spans, row_length)
            first = pad_to(first, {0: first.size + batch}, batch * row_length)
            return length.reshape(batch, -1), (first * heads * head_dim).reshape(batch, -1)

        q_lengths, q_offsets = side(self.documents.queries, x.query)
        kv_lengths, kv_offsets = side(self.documents.keys, x.key)
        return Call(self.problem, self.causal, (q_lengths, kv_lengths), (q_offsets, kv_offsets))


@dataclasses.dataclass
class OneByOne:
    """Documents without the packed layout: call m rolls each row's document m to the front."""

    problem: Problem
    causal: bool
    documents: Documents

    def forward(self, x: Operands) -> Result:
        def add(slot: Array, total: Result) -> Result:
            form, rolled, q_start, _ = self._round(x, slot)
            out, lse = form.forward(rolled)
            out, lse = _roll(out, -q_start), _roll(lse, -q_start, axis=2)
            return Result(total.out + out, jnp.maximum(total.lse, lse))

        batch, q_len, heads, _ = x.query.shape
        lse = jnp.full_like(x.query, -jnp.inf, jnp.float32, shape=(batch, heads, q_len))
        return lax.fori_loop(0, self._rounds(), add, Result(jnp.zeros_like(x.query), lse))

    def backward(self, x: Operands, up: Upstream) -> Grads:
        def add(slot: Array, total: Grads) -> Grads:
            form, rolled, q_start, kv_start = self._round(x, slot)
            lse = _roll(up.lse, q_start, axis=2)
            grads = form.backward(
                rolled, Upstream(_roll(up.out, q_start), lse, _roll(up.d_out, q_start))
            )
            return Grads(
                total.query + _roll(grads.query, -q_start),
                total.key + _roll(grads.key, -kv_start),
                total.value + _roll(grads.value, -kv_start),
            )

        blank = jax.tree.map(jnp.zeros_like, Grads(x.query, x.key, x.value))
        return lax.fori_loop(0, self._rounds(), add, blank)

    def _rounds(self) -> Array:
        return jnp.sum(self.documents.queries.length > 0, axis=1).max()

    def _round(self, x: Operands, slot: Array) -> tuple[Form, Operands, Array, Array]:
        q, kv, _ = self.documents
        q_start, kv_start = q.start[:, slot], kv.start[:, slot]
        rolled = Operands(_roll(x.query, q_start), _roll(x.key, kv_start), _roll(x.value, kv_start))
        form = padded_rows(self.problem, x, self.causal, q.length[:, slot], kv.length[:, slot])
        return form, rolled, q_start, kv_start


def _roll(array: Array, first: Array, axis: int = 1) -> Array:
    """Rotates each row so that its position `first` comes to the front."""
    size = array.shape[axis]
    index = (jnp.arange(size) + first[:, None]) % size
    return jax.vmap(lambda row, index: jnp.take(row, index, axis - 1, mode="clip"))(array, index)


def biased(problem: Problem, mask: Mask, x: Operands) -> Form:
    """Any mask, as a T×S bias, joined to the model's own."""
    sizes = aligned_sizes(x, whole_tiles=True)
    causal = mask.causal and mask.prefix is None and mask.q_offset is None
    allowed = extended(mask, x.lengths, sizes[:2]).to_dense(*sizes[:2])
    call = Aligned(
        _Biased(Call(problem, causal, bias_needs_gradient=x.bias is not None), allowed), *sizes
    )
    return Covering(call, allowed.any(axis=-1)[..., : x.lengths[0]])


@dataclasses.dataclass
class _Biased:
    call: Call
    allowed: Array

    def forward(self, x: Operands) -> Result:
        return self.call.forward(self._with_mask(x))

    def backward(self, x: Operands, up: Upstream) -> Grads:
        grads = self.call.backward(self._with_mask(x), up)
        if x.bias is None or grads.bias is None:
            return grads
        # cuDNN does not promise to write the tiles that the causal flag skips.
        return grads._replace(bias=sum_like(jnp.where(self.allowed, grads.bias, 0), x.bias))

    def _with_mask(self, x: Operands) -> Operands:
        dtype = x.query.dtype
        bias = jnp.zeros_like(x.query, shape=()) if x.bias is None else x.bias.astype(dtype)
        hidden = _jax.cudnn().get_large_negative_number(dtype)
        # The floor keeps a visible key ahead of a hidden one, however low its own bias.
        return x._replace(bias=jnp.where(self.allowed, jnp.maximum(bias, hidden / 2), hidden))
