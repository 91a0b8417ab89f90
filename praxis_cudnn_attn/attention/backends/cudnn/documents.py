"""Any number of documents on cuDNN: a loop of calls, each of which takes a fixed number of them.

The documents of the whole batch are one list, so a crowded row uses the slots that a sparse row
leaves. With no document there is no call.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from praxis_cudnn_attn.attention.backends.cudnn import public_call, workspace
from praxis_cudnn_attn.attention.kernels import Kernel, Launches, PadToTiles, round_up
from praxis_cudnn_attn.attention.masks.analysis import Documents, Spans
from praxis_cudnn_attn.attention.types import EMPTY_ROW_LSE, Grads, Operands, Problem, Result, Saved
from praxis_cudnn_attn.compat import private as _jax

# Spare slots have length 0, which cuDNN supports from 9.25. That also clears the older limits:
# Ampere packs from 9.18.1, and before 9.18 Hopper's packed backward pass is reported to give NaN.
_OLDEST_VERSION_THAT_PACKS = 92500

# The backward pass takes workspace for every slot, used or not. Unless the user sets the number of
# slots, it stays under this.
_WORKSPACE_BUDGET = 4 * 2**30


def describe(problem: Problem) -> str:
    if reason := _why_not_packed(problem):
        return f"padded, in calls of one document for each row, since {reason}"
    return f"packed, in calls of {problem.batch * _slots_a_row(problem)} documents"


def _why_not_packed(problem: Problem) -> str | None:
    target = problem.target
    if name := _jax.missing_for_packing():
        return f"JAX {jax.__version__} lacks {name}"
    if (target.cudnn_version or 0) < _OLDEST_VERSION_THAT_PACKS:
        return "packing needs cuDNN 9.25 or newer"
    if target.capability[0] not in (9, 10) and workspace.is_deterministic():
        return f"cuDNN cannot pack on {target.name} under XLA's determinism flags"
    # `aligned_sizes` adds at most 64 positions.
    tokens = problem.batch * (max(problem.q_len, problem.kv_len) + 64)
    if tokens * problem.heads * round_up(problem.head_dim, 8) >= 2**31:
        return "the packed layout's offsets would overflow 32 bits"
    if _slots_a_row(problem) < 2:
        return "there is only one slot for each row"
    return None


def _slots_a_row(problem: Problem) -> int:
    if problem.max_segments is not None:
        return min(problem.max_segments, problem.q_len)
    each_slot = workspace.bytes_for_each_sequence(
        problem.target.capability,
        q_len=problem.q_len,
        kv_len=problem.kv_len,
        heads=problem.heads,
        kv_heads=problem.kv_heads,
        head_dim=problem.head_dim,
    )
    wanted = min(max(problem.q_len // 256, 16), 64, problem.q_len)
    return min(wanted, _WORKSPACE_BUDGET // (problem.batch * each_slot))


@dataclasses.dataclass
class DocumentCalls:
    """Each call gives the results for its own documents' positions, and the loop collects them."""

    problem: Problem
    causal: bool
    documents: Documents

    def forward(self, operands: Operands) -> Result:
        def add(number: Array, total: Result) -> Result:
            call, queries, _ = self._call(operands, number)
            out, lse = call.forward(operands)
            lse = jnp.where(queries.holds[:, None], lse, total.lse)
            return Result(queries.overwrite(total.out, out), lse)

        lse = jnp.full_like(operands.query[..., 0], -jnp.inf, jnp.float32).swapaxes(1, 2)
        return lax.fori_loop(
            0, self._call_count(), add, Result(jnp.zeros_like(operands.query), lse)
        )

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        def add(number: Array, total: Grads) -> Grads:
            call, queries, keys = self._call(operands, number)
            grads = call.backward(operands, saved)
            return Grads(
                queries.overwrite(total.query, grads.query),
                keys.overwrite(total.key, grads.key),
                keys.overwrite(total.value, grads.value),
            )

        blank = jax.tree.map(jnp.zeros_like, Grads(operands.query, operands.key, operands.value))
        return lax.fori_loop(0, self._call_count(), add, blank)

    def launches(self) -> Launches:
        return {"cudnn" if _why_not_packed(self.problem) else "cudnn packed": self._call_count()}

    def _slot_count(self) -> int:
        problem = self.problem
        return problem.batch * (1 if _why_not_packed(problem) else _slots_a_row(problem))

    def _call_count(self) -> Array:
        return -(-self.documents.total // self._slot_count())

    def _call(self, operands: Operands, number: Array) -> tuple[Kernel, "_Slots", "_Slots"]:
        count = self._slot_count()
        chosen = number * count + jnp.arange(count, dtype=jnp.int32)

        def take(values: Array) -> Array:
            return values.at[chosen].get(mode="fill", fill_value=0)

        queries, keys = (
            _Slots(jax.tree.map(take, spans), operands.query.shape[0], size)
            for spans, size in zip(self.documents[:2], operands.lengths, strict=True)
        )
        if _why_not_packed(self.problem):
            return _PaddedCall(self.problem, self.causal, queries, keys), queries, keys
        packed = _PackedCall(self.problem, self.causal, queries.spans, keys.spans)
        return PadToTiles(packed, *public_call.aligned_sizes(operands)), queries, keys


@dataclasses.dataclass
class _Slots:
    """The queries, or the keys, of one call's documents, in a batch of `[batch,size]` positions."""

    spans: Spans
    batch: int
    size: int

    @property
    def holds(self) -> Array:
        return self.spans.owners(self.batch, self.size) >= 0

    def overwrite(self, total: Array, own: Array) -> Array:
        """`total`, with `own` at these documents' positions. Elsewhere `own` is undefined."""
        return jnp.where(self.holds[..., None, None], own, total)

    def by_slot(self, rows: Array) -> Array:
        """`[B,size,…]` to `[slots,size,…]`, with each document at the start of a row of its own."""
        position = self.spans.start[:, None] + jnp.arange(self.size, dtype=jnp.int32)
        return rows.at[self.spans.row[:, None], position].get(mode="clip")

    def by_row(self, slots: Array) -> Array:
        """The inverse of `by_slot`."""
        slot = jnp.maximum(self.spans.owners(self.batch, self.size), 0)
        place = jnp.maximum(jnp.arange(self.size, dtype=jnp.int32) - self.spans.start[slot], 0)
        return slots.at[slot, place].get(mode="clip")

    def lse_by_slot(self, lse: Array) -> Array:
        inside = jnp.arange(self.size) < self.spans.length[:, None, None]
        return jnp.where(inside, self.by_slot(lse.swapaxes(1, 2)).swapaxes(1, 2), EMPTY_ROW_LSE)

    def lse_by_row(self, lse: Array) -> Array:
        return self.by_row(lse.swapaxes(1, 2)).swapaxes(1, 2)


@dataclasses.dataclass
class _PaddedCall:
    """Copies each document to the start of a row, where the public call can take it."""

    problem: Problem
    causal: bool
    queries: _Slots
    keys: _Slots

    def forward(self, operands: Operands) -> Result:
        out, lse = self._rows(operands).forward(self._by_slot(operands))
        return Result(self.queries.by_row(out), self.queries.lse_by_row(lse))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        queries, keys = self.queries, self.keys
        saved = Saved(
            queries.by_slot(saved.out), queries.lse_by_slot(saved.lse), queries.by_slot(saved.d_out)
        )
        grads = self._rows(operands).backward(self._by_slot(operands), saved)
        return Grads(queries.by_row(grads.query), keys.by_row(grads.key), keys.by_row(grads.value))

    def launches(self) -> Launches:
        return {"cudnn": 1}

    def _rows(self, operands: Operands) -> Kernel:
        lengths = self.queries.spans.length, self.keys.spans.length
        return public_call.padded_rows(self.problem, operands, self.causal, *lengths)

    def _by_slot(self, operands: Operands) -> Operands:
        key, value = self.keys.by_slot(operands.key), self.keys.by_slot(operands.value)
        return Operands(self.queries.by_slot(operands.query), key, value)


@dataclasses.dataclass
class _PackedCall:
    """cuDNN's packed layout, which finds each document in place. Only its statistics are by slot.

    JAX has no public call for it, so this binds JAX's two primitives. JAX's own way to them would
    refuse Ampere, compiles slowly, and cannot pool the slots of several rows.
    """

    problem: Problem
    causal: bool
    queries: Spans
    keys: Spans

    def forward(self, operands: Operands) -> Result:
        out, lse = _jax.cudnn()._dot_product_attention_fwd_p.bind(
            *self._operands(operands), **self._settings(), is_training=True
        )
        return Result(out, _Slots(self.queries, *operands.extent[:2]).lse_by_row(lse))

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        lse = _Slots(self.queries, *operands.extent[:2]).lse_by_slot(saved.lse)
        grads = _jax.cudnn()._dot_product_attention_bwd_p.bind(
            *self._operands(operands), lse, saved.out, saved.d_out, **self._settings()
        )
        return Grads(*grads)

    def launches(self) -> Launches:
        return {"cudnn packed": 1}

    def _operands(self, operands: Operands) -> list[Array]:
        batch = operands.query.shape[0]

        def offsets(spans: Spans, rows: Array) -> Array:
            """cuDNN reads a flat list, counted in elements, that JAX shapes as `[B,slots/B+1]`."""
            _, size, heads, head_dim = rows.shape
            first = jnp.where(spans.length > 0, spans.row * size + spans.start, batch * size)
            first = jnp.pad(first, (0, batch), constant_values=batch * size)
            return (first * heads * head_dim).reshape(batch, -1)

        lengths = [spans.length.reshape(batch, -1) for spans in (self.queries, self.keys)]
        starts = [offsets(self.queries, operands.query), offsets(self.keys, operands.key)]
        absent = jnp.zeros_like(operands.query, shape=(0,))  # the bias, and the two page tables
        return [
            operands.query,
            operands.key,
            operands.value,
            absent,
            *lengths,
            *starts,
            absent,
            absent,
        ]

    def _settings(self) -> dict[str, Any]:
        cudnn, left = _jax.cudnn(), public_call.left_window(self.problem)
        return {
            "scale": self.problem.scale,
            "seed": 0,
            "dropout_rate": 0.0,
            "variadic_args": (False, False),  # no bias, and no gradient for one
            "mask_type": cudnn.MaskType.PADDING_CAUSAL if self.causal else cudnn.MaskType.PADDING,
            "layout": cudnn.AttentionLayout.BTNH.value,
            "sliding_window_length": None if left is None else left + 1,
        } | _jax.unused_cudnn_settings()
