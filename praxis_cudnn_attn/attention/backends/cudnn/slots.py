"""Moves arrays between the batch's rows and a call's slots, which hold one document each."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Shaped

from praxis_cudnn_attn.attention.masks.analysis import Spans
from praxis_cudnn_attn.attention.types import EMPTY_ROW_LSE


@dataclasses.dataclass
class Slots:
    """The queries, or the keys, of one call's documents, in a batch of `[batch,size]` positions."""

    spans: Spans
    batch: int
    size: int

    @property
    def holds(self) -> Bool[Array, "batch size"]:
        return self.spans.owners(self.batch, self.size) >= 0

    def overwrite(self, total: Array, own: Array) -> Array:
        """`total`, with `own` at these documents' positions. Elsewhere `own` is undefined."""
        return jnp.where(self.holds[..., None, None], own, total)

    def by_slot(self, rows: Shaped[Array, "batch size ..."]) -> Shaped[Array, "slots size ..."]:
        """Puts each document at the start of a row of its own."""
        position = self.spans.start[:, None] + jnp.arange(self.size, dtype=jnp.int32)
        return rows.at[self.spans.row[:, None], position].get(mode="clip")

    def by_row(self, slots: Shaped[Array, "slots size ..."]) -> Shaped[Array, "batch size ..."]:
        """The inverse of `by_slot`."""
        slot = jnp.maximum(self.spans.owners(self.batch, self.size), 0)
        place = jnp.maximum(jnp.arange(self.size, dtype=jnp.int32) - self.spans.start[slot], 0)
        return slots.at[slot, place].get(mode="clip")

    def lse_by_slot(self, lse: Array) -> Array:
        inside = jnp.arange(self.size) < self.spans.length[:, None, None]
        return jnp.where(inside, self.by_slot(lse.swapaxes(1, 2)).swapaxes(1, 2), EMPTY_ROW_LSE)

    def lse_by_row(self, lse: Array) -> Array:
        return self.by_row(lse.swapaxes(1, 2)).swapaxes(1, 2)
