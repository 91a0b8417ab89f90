"""Moves arrays between the batch's rows and a call's slots, which hold one document each."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Int32, Shaped

from praxis_cudnn_attn.attention.kernels import pad_to
from praxis_cudnn_attn.attention.masks.documents import Documents, Spans, over_rows
from praxis_cudnn_attn.attention.types import EMPTY_ROW_LSE, LogSumExp


@dataclasses.dataclass
class Slots:
    """The queries, or the keys, of one call's documents. A spare slot has length 0."""

    row: Int32[Array, " slots"]
    start: Int32[Array, " slots"]
    length: Int32[Array, " slots"]
    owner: Int32[Array, "B L"]  # each position's slot, or -1

    @classmethod
    def fill(cls, documents: Documents, count: int) -> "tuple[Slots, Slots]":
        """Queries and keys, for the first `count` documents of the whole batch."""
        before, number = documents.before, jnp.arange(count, dtype=jnp.int32)
        has_begun = before[:, None] <= number[None]  # for each row and slot
        row = over_rows(jnp.add, has_begun.astype(jnp.int32)) - 1
        place = number - over_rows(jnp.maximum, jnp.where(has_begun, before[:, None], 0))
        is_used = number < documents.total

        def side(spans: Spans) -> Slots:
            start, length = (
                jnp.where(is_used, values.at[row, place].get(mode="clip"), 0)
                for values in (spans.start, spans.length)
            )
            slot = spans.owner + before[:, None]
            is_held = (spans.owner >= 0) & (slot < count)
            return cls(row, start, length, jnp.where(is_held, slot, -1))

        return side(documents.queries), side(documents.keys)

    def first_tokens(self, rows: int, size: int) -> Int32[Array, " slots_and_end"]:
        """Where each slot starts, counted through all rows. Spare slots, and one more, end them."""
        first = jnp.where(self.length > 0, self.row * size + self.start, rows * size)
        return pad_to(first, {0: len(first) + 1}, rows * size)

    def in_rows_of(self, size: int) -> "Slots":
        return dataclasses.replace(self, owner=pad_to(self.owner, {1: size}, -1))

    def by_slot(self, rows: Shaped[Array, "B L ..."]) -> Shaped[Array, "slots L ..."]:
        """Puts each document at the start of a row of its own."""
        return rows.at[self.row[:, None], self.start[:, None] + self._index()].get(mode="clip")

    def by_row(self, slots: Shaped[Array, "slots L ..."]) -> Shaped[Array, "B L ..."]:
        """The inverse of `by_slot`."""
        slot = jnp.maximum(self.owner, 0)
        return slots.at[slot, jnp.maximum(self._index() - self.start[slot], 0)].get(mode="clip")

    def lse_by_slot(self, lse: LogSumExp) -> Array:
        inside = self._index() < self.length[:, None]
        by_slot = self.by_slot(lse.whole.swapaxes(1, 2)).swapaxes(1, 2)
        return jnp.where(inside[:, None], by_slot, EMPTY_ROW_LSE)

    def lse_by_row(self, lse: Array) -> LogSumExp:
        return LogSumExp.of(self.by_row(lse.swapaxes(1, 2)).swapaxes(1, 2))

    def _index(self) -> Int32[Array, "1 L"]:
        return jnp.arange(self.owner.shape[1], dtype=jnp.int32)[None]
