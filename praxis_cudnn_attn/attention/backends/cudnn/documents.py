"""Any number of documents on cuDNN: a loop of calls, each of which takes a fixed number of them.

The documents of the whole batch are one list, so a crowded row uses the slots that a sparse row
leaves. With no document there is no call.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from praxis_cudnn_attn.attention.backends.cudnn import packed_call, public_call, workspace
from praxis_cudnn_attn.attention.backends.cudnn.slots import Slots
from praxis_cudnn_attn.attention.kernels import Kernel, Launches, PadToTiles, round_up
from praxis_cudnn_attn.attention.masks.analysis import Documents
from praxis_cudnn_attn.attention.types import Grads, Operands, Problem, Result, Saved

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
    if name := packed_call.what_jax_lacks():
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
    if problem.options.max_segments is not None:
        return min(int(problem.options.max_segments), problem.q_len)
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
class DocumentCalls(Kernel):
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

    def _call(self, operands: Operands, number: Array) -> tuple[Kernel, Slots, Slots]:
        count = self._slot_count()
        chosen = number * count + jnp.arange(count, dtype=jnp.int32)

        def take(values: Array) -> Array:
            return values.at[chosen].get(mode="fill", fill_value=0)

        queries, keys = (
            Slots(jax.tree.map(take, spans), operands.query.shape[0], size)
            for spans, size in zip(self.documents[:2], operands.lengths, strict=True)
        )
        if _why_not_packed(self.problem):
            return _PaddedCall(self.problem, self.causal, queries, keys), queries, keys
        packed = packed_call.PackedCall(self.problem, self.causal, queries.spans, keys.spans)
        return PadToTiles(packed, *public_call.aligned_sizes(operands)), queries, keys


@dataclasses.dataclass
class _PaddedCall(Kernel):
    """Copies each document to the start of a row, where the public call can take it."""

    problem: Problem
    causal: bool
    queries: Slots
    keys: Slots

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
