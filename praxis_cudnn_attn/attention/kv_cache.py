"""How a server keeps its keys and values, and lays out its queries.

    pages    The keys are a pool, `[pages,page_size,K,H]`, and a table lists each row's pages.
    scales   The keys are `key * key_scale`, so that they can be kept in 8 bits. So are the values.
    latent   There is no array of values: they are the first `value_size` numbers of each key.
    mixed    The queries of all rows lie end to end, as `[1,tokens,N,H]`, and so do the results.

All else about a mixed batch is as if each of its B rows had room for all T tokens.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

EIGHT_BIT_DTYPES = ("int8", "float8_e4m3fn", "float8_e5m2")

type Scale = Float32[Array, "#rows #length #K 1"]


class Serving(NamedTuple):
    """What is known of a `Cache` when a backend is chosen, apart from its pages."""

    # Whether it differs along each of its first three axes. None if there is no scale.
    key_scale: tuple[bool, ...] | None = None
    value_scale: tuple[bool, ...] | None = None
    is_latent: bool = False
    is_mixed: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """Says how to read a call's keys, values and queries. By default they are plain rows."""

    page_table: Int32[Array, "B pages_a_row"] | None = None
    key_scale: Scale | None = None
    value_scale: Scale | None = None
    query_starts: Int32[Array, " starts"] | None = None  # B + 1, in order and within the tokens
    value_size: int | None = dataclasses.field(default=None, metadata={"static": True})
    # If a device holds more key heads than its queries need: the first that they do, and how many.
    first_head: Int32[Array, " 1"] | None = None
    head_count: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def serving(self) -> Serving:
        key, value = (
            None if scale is None else tuple(size > 1 for size in scale.shape[:3])
            for scale in (self.key_scale, self.value_scale)
        )
        return Serving(key, value, self.value_size is not None, self.query_starts is not None)

    @property
    def row_axes(self) -> str:
        """The letters of the keys' first two axes: a row and a key, or a page and a place on it."""
        return "bs" if self.page_table is None else "po"

    def map(self, function: Callable[[Any, str], Any]) -> "Cache":
        scale = f"{self.row_axes}kz"
        axes = {"page_table": "bu", "key_scale": scale, "value_scale": scale, "query_starts": "r"}
        given = {name: one for name in axes if (one := getattr(self, name)) is not None}
        return dataclasses.replace(
            self, **{name: function(given[name], axes[name]) for name in given}
        )

    def sizes(self, query: Array, key: Array) -> tuple[int, int, int]:
        """B, T and S."""
        batch = query.shape[0] if self.query_starts is None else len(self.query_starts) - 1
        pages = 1 if self.page_table is None else self.page_table.shape[1]
        return batch, query.shape[1], pages * key.shape[1]

    def plain(self, key: Array, value: Array | None, dtype: Any) -> tuple[Array, Array]:
        """Copies of the keys and values as rows, for code that reads them whole."""

        def as_rows(array: Array, scale: Array | None) -> Array:
            if scale is not None:
                array = (array.astype(jnp.float32) * scale).astype(dtype)
            if (table := self.page_table) is None:
                return array
            pages = jnp.take(array, table, axis=0, mode="clip")
            return pages.reshape(table.shape[0], table.shape[1] * array.shape[1], *array.shape[2:])

        keys = as_rows(key, self.key_scale)
        return keys, keys[..., : self.value_size] if value is None else as_rows(
            value, self.value_scale
        )


class Tokens(NamedTuple):
    """Where each token of a mixed batch belongs."""

    row: Int32[Array, " T"]
    place: Int32[Array, " T"]  # within its row
    is_unused: Bool[Array, " T"]  # whether it comes after the last row

    @classmethod
    def of(cls, starts: Array, count: int) -> "Tokens":
        token = jnp.arange(count, dtype=jnp.int32)
        row = count_up_to(starts[1:-1], token)
        place = token - starts[row]
        return cls(row, jnp.maximum(place, 0), (place < 0) | (token >= starts[-1]))

    def picked(self, by_row: Array, axis: int) -> Array:
        """Takes each token's entry, from an array that has `[#B]` first and `[T]` at this axis.

        The result has one row. XLA then computes only those entries, and never all B×T.
        """
        entries = by_row.at[self.row, *[slice(None)] * (axis - 1), self.place].get(mode="clip")
        return jnp.moveaxis(entries, 0, axis - 1)[None]


def count_up_to(ordered: Int32[Array, " N"], limits: Array) -> Array:
    """How many of `ordered` are at most each limit, in work that grows with the two sizes' sum."""
    return jnp.searchsorted(ordered, limits, "right", method="scan_unrolled").astype(jnp.int32)
