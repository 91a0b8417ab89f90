"""How a server stores its keys and values, and lays out its queries.

A `Cache` travels with the arrays of a call, and says which of these four forms they have:

    pages    The keys are a pool, `[pages,page_size,K,H]`, and a table lists each row's pages.
    scales   The keys are `key * key_scale`, so that they can be kept in 8 bits. So are the values.
    latent   There is no array of values: they are the first `value_size` numbers of each key.
    mixed    The queries of all rows lie end to end, as `[1,tokens,N,H]`, and so do the results.

In a mixed batch, T is the number of tokens in all rows together. Masks, biases and functions have
the shapes that they would have if each of the B rows held T queries.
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
    """The static facts about a `Cache` by which a backend is chosen, apart from the page size."""

    # For each of a scale's first three axes, whether it varies along it. None if there is no scale.
    key_scale: tuple[bool, ...] | None = None
    value_scale: tuple[bool, ...] | None = None
    is_latent: bool = False
    is_mixed: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """Says how to read a call's keys, values and queries. By default they are plain rows.

    Attributes:
      page_table: Each row's pages, in order.
      key_scale: The factor by which the stored keys are multiplied.
      value_scale: The factor by which the stored values are multiplied.
      query_starts: In a mixed batch, the first token of each row, and then the end of the last.
        They never decrease, and lie within the tokens.
      value_size: In a latent cache, how many of a key's first numbers are its value.
      first_head: If a device holds more key heads than its queries read, the first that they do.
      head_count: How many key heads they read, from `first_head` on.
    """

    page_table: Int32[Array, "B pages_a_row"] | None = None
    key_scale: Scale | None = None
    value_scale: Scale | None = None
    query_starts: Int32[Array, " starts"] | None = None
    value_size: int | None = dataclasses.field(default=None, metadata={"static": True})
    first_head: Int32[Array, " 1"] | None = None
    head_count: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def serving(self) -> Serving:
        """The static facts about this cache."""
        return Serving(
            key_scale=_varies_along(self.key_scale),
            value_scale=_varies_along(self.value_scale),
            is_latent=self.value_size is not None,
            is_mixed=self.query_starts is not None,
        )

    @property
    def row_axes(self) -> str:
        """The letters of the keys' first two axes: a row and a key, or a page and a place on it."""
        return "bs" if self.page_table is None else "po"

    def map(self, function: Callable[[Any, str], Any]) -> "Cache":
        """Replaces each array but `first_head` by `function(array, its axis letters)`."""
        scale_axes = f"{self.row_axes}kz"
        axes = {
            "page_table": "bu",
            "key_scale": scale_axes,
            "value_scale": scale_axes,
            "query_starts": "r",
        }
        changes = {}
        for name, letters in axes.items():
            array = getattr(self, name)
            if array is not None:
                changes[name] = function(array, letters)
        return dataclasses.replace(self, **changes)

    def extent(self, query: Array, key: Array) -> tuple[int, int, int]:
        """Returns B, T and S, which pages and mixed batches hide from the arrays' shapes."""
        batch = query.shape[0] if self.query_starts is None else len(self.query_starts) - 1
        pages_a_row = 1 if self.page_table is None else self.page_table.shape[1]
        return batch, query.shape[1], pages_a_row * key.shape[1]

    def plain_rows(self, key: Array, value: Array | None, dtype: Any) -> tuple[Array, Array]:
        """Returns the keys and values as `[B,S,K,…]` arrays, for code that cannot read a cache.

        That copies any that are paged or scaled. Scaled ones are cast to `dtype`.
        """

        def as_rows(array: Array, scale: Array | None) -> Array:
            if scale is not None:
                array = (array.astype(jnp.float32) * scale).astype(dtype)
            if self.page_table is None:
                return array
            batch, pages_a_row = self.page_table.shape
            pages = jnp.take(array, self.page_table, axis=0, mode="clip")
            return pages.reshape(batch, pages_a_row * array.shape[1], *array.shape[2:])

        keys = as_rows(key, self.key_scale)
        if value is None:
            return keys, keys[..., : self.value_size]
        return keys, as_rows(value, self.value_scale)


def _varies_along(scale: Array | None) -> tuple[bool, ...] | None:
    """Returns whether a scale varies along each of its first three axes, or None for no scale."""
    return None if scale is None else tuple(size > 1 for size in scale.shape[:3])


class Tokens(NamedTuple):
    """Where each token of a mixed batch belongs."""

    row: Int32[Array, " T"]
    place: Int32[Array, " T"]  # its position within its row
    is_unused: Bool[Array, " T"]  # whether it lies before the first row or after the last

    @classmethod
    def from_starts(cls, starts: Array, count: int) -> "Tokens":
        """Locates each of `count` tokens, given the batch's `query_starts`."""
        token = jnp.arange(count, dtype=jnp.int32)
        row = count_up_to(starts[1:-1], token)
        place = token - starts[row]
        return cls(
            row=row, place=jnp.maximum(place, 0), is_unused=(place < 0) | (token >= starts[-1])
        )

    def gather(self, by_row: Array, axis: int) -> Array:
        """Gathers each token's entry, from an array with `#B` rows first and T queries at `axis`.

        The result has one row, in which `axis` counts the tokens. XLA then computes only those
        entries of `by_row`, and never all B×T.
        """
        axes_between = [slice(None)] * (axis - 1)
        entries = by_row.at[self.row, *axes_between, self.place].get(mode="clip")
        return jnp.moveaxis(entries, 0, axis - 1)[None]


def count_up_to(ordered: Int32[Array, " N"], limits: Array) -> Array:
    """Returns, for each limit, how many of the sorted numbers `ordered` are at most that limit.

    It is a binary search, so the work does not grow with the product of the two sizes.
    """
    return jnp.searchsorted(ordered, limits, "right", method="scan_unrolled").astype(jnp.int32)
