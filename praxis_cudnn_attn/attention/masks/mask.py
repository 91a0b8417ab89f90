"""`Mask`: which keys each query may see."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

type Window = tuple[int | None, int | None]

_LARGEST_ID = 2**31 - 3  # the kernels mark padding with ids beyond it
# A window's side of this size is no limit. Under it, sums of positions stay within 32 bits.
_UNLIMITED = 2**29

# The axes of each array field: batch, heads, query positions, key positions.
AXES = {
    "segment_ids": "bt",
    "kv_segment_ids": "bs",
    "q_padding": "bt",
    "kv_padding": "bs",
    "prefix": "bs",
    "q_offset": "b",
    "dense": "bnts",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Mask:
    """A query sees a key when every field that is set allows it.

    Attributes:
      causal: No query sees a later key. Query 0 lines up with key 0.
      window: `(left, right)`: how many keys a query sees before and after its own position.
        None on a side means all of them, as does 2²⁹ or more.
      segment_ids: `[B,T]` integers, between ±(2³¹-3). A query sees only keys with its own id.
      kv_segment_ids: `[B,S]`, the keys' ids, if they are not `segment_ids`.
      q_padding: `[B,T]` booleans, True for queries that see nothing.
      kv_padding: `[B,S]` booleans, True for keys that nothing sees.
      prefix: `[B,S]` booleans, True for keys to which `causal` does not apply.
      q_offset: `[B]` integers: the key position of query 0, for `causal` and `window`.
      dense: `[B,N,T,S]` booleans, True where a query may see a key. Any axis may have size 1.
    """

    causal: bool = dataclasses.field(default=False, metadata={"static": True})
    window: Window | None = dataclasses.field(default=None, metadata={"static": True})
    segment_ids: Array | None = None
    kv_segment_ids: Array | None = None
    q_padding: Array | None = None
    kv_padding: Array | None = None
    prefix: Array | None = None
    q_offset: Array | None = None
    dense: Array | None = None

    def to_dense(self, q_len: int, kv_len: int) -> Array:
        """`[B,N,T,S]` booleans, True where a query sees a key. B and N may be 1."""
        ahead = jnp.arange(kv_len) - positions(self, q_len)[:, None, :, None]
        allowed = [jnp.ones((1, 1, q_len, kv_len), bool)]
        if self.causal:
            exempt = False if self.prefix is None else self.prefix[:, None, None, :]
            allowed.append((ahead <= 0) | exempt)
        left, right = _sides(self)
        if left is not None:
            allowed.append(ahead >= -left)
        if right is not None:
            allowed.append(ahead <= right)
        if self.segment_ids is not None:
            allowed.append(self.segment_ids[:, None, :, None] == key_ids(self)[:, None, None, :])
        if self.q_padding is not None:
            allowed.append(~self.q_padding[:, None, :, None])
        if self.kv_padding is not None:
            allowed.append(~self.kv_padding[:, None, None, :])
        if self.dense is not None:
            allowed.append(self.dense)
        return functools.reduce(jnp.logical_and, allowed)


def _sides(mask: Mask) -> Window:
    left, right = (
        None if side is None or side >= _UNLIMITED else side for side in mask.window or (None, None)
    )
    return left, right


def arrays(mask: Mask) -> dict[str, Array]:
    """The array fields that are set."""
    return {name: value for name in AXES if (value := getattr(mask, name)) is not None}


def map_arrays(mask: Mask, function: Callable[[Array, str], Any]) -> Mask:
    """Replaces each array by `function(array, its axes)`."""
    changed = {name: function(value, AXES[name]) for name, value in arrays(mask).items()}
    return dataclasses.replace(mask, **changed)


def positions(mask: Mask, q_len: int) -> Array:
    """`[B or 1,T]`: each query's position among the keys."""
    index = jnp.arange(q_len, dtype=jnp.int32)[None]
    return index if mask.q_offset is None else index + mask.q_offset[:, None]


def key_ids(mask: Mask) -> Array:
    ids = mask.segment_ids if mask.kv_segment_ids is None else mask.kv_segment_ids
    assert ids is not None
    return ids


def with_key_ids(mask: Mask) -> Mask:
    """Gives the keys ids of their own, so that the two sides can be cut apart."""
    if mask.segment_ids is None:
        return mask
    return dataclasses.replace(mask, kv_segment_ids=key_ids(mask))


def hide_keys(mask: Mask, hidden: Array) -> Mask:
    padding = hidden if mask.kv_padding is None else mask.kv_padding | hidden
    return dataclasses.replace(mask, kv_padding=padding)


def within(mask: Mask, window: Window | None) -> Mask:
    """The mask, limited to `window` too."""
    if window is None:
        return mask
    left, right = (
        min((side for side in sides if side is not None), default=None)
        for sides in zip(window, mask.window or (None, None), strict=True)
    )
    return dataclasses.replace(mask, window=(left, right))


def split_prefix(mask: Mask) -> tuple[Mask, Mask]:
    """Two masks with no prefix and no key in common: the prefix's keys, and the others."""
    assert mask.prefix is not None
    plain = dataclasses.replace(mask, prefix=None)
    prefix_keys = dataclasses.replace(hide_keys(plain, ~mask.prefix), causal=False)
    return prefix_keys, hide_keys(plain, mask.prefix)


def sees_itself(mask: Mask, q_len: int, kv_len: int) -> bool:
    """Whether, whatever the data, each position sees itself, so no query or key is left out."""
    return q_len == kv_len and set(arrays(mask)) <= {"segment_ids", "prefix"}


def tile(mask: Mask, q_start: Array | int, q_len: int, kv_start: Array | int, kv_len: int) -> Mask:
    """The mask of a rectangle of queries and keys."""
    spans = {"t": (q_start, q_len), "s": (kv_start, kv_len)}

    def cut(array: Array, axes: str) -> Array:
        for axis, letter in enumerate(axes):
            if letter in spans:
                array = lax.dynamic_slice_in_dim(array, *spans[letter], axis)
        return array

    return shifted(map_arrays(with_key_ids(mask), cut), q_start - kv_start)


def shifted(mask: Mask, distance: Array | int) -> Mask:
    """The mask with its queries `distance` further along the keys."""
    offset = jnp.zeros(1, jnp.int32) if mask.q_offset is None else mask.q_offset
    return dataclasses.replace(mask, q_offset=offset + distance)


def extended(mask: Mask, lengths: tuple[int, int], new_lengths: tuple[int, int]) -> Mask:
    """The mask with queries and keys added at the end. Nothing sees the added keys."""
    if lengths == new_lengths:
        return mask
    extra = {letter: new - old for letter, old, new in zip("ts", lengths, new_lengths, strict=True)}
    longer = map_arrays(
        with_key_ids(mask),
        lambda array, axes: jnp.pad(array, [(0, extra.get(letter, 0)) for letter in axes]),
    )
    return hide_keys(longer, jnp.arange(new_lengths[1])[None] >= lengths[1])


def with_batch(mask: Mask, batch: int) -> Mask:
    """Broadcasts every array but `dense`, which is too large, to the full batch."""
    return map_arrays(
        mask,
        lambda array, axes: (
            array if axes == AXES["dense"] else jnp.broadcast_to(array, (batch, *array.shape[1:]))
        ),
    )


def canonical(mask: Mask, batch: int, heads: int, q_len: int, kv_len: int) -> Mask:
    """Checks a caller's mask, and rewrites it in the one form that the kernels expect.

    Afterwards every array has a full batch axis, `dense` is full along T and S and may keep size
    1 along B and N, and a window holds only the limits that can bite.
    """
    if not isinstance(mask, Mask):
        raise TypeError(
            f"Expected a Mask, got {type(mask).__name__}. "
            "Wrap a boolean array as Mask(dense=array), with True where a query may see a key."
        )
    sizes = {"b": batch, "n": heads, "t": q_len, "s": kv_len}
    _check(mask, sizes)
    mask = _simplify_window(mask, q_len, kv_len)
    mask = map_arrays(mask, lambda array, _: jnp.asarray(array))
    mask = _with_int32_offset(with_int32_ids(mask), q_len, kv_len)
    if mask.dense is not None and mask.dense.shape[1:3] == (1, 1):
        hidden = jnp.broadcast_to(~mask.dense[:, 0, 0], (batch, kv_len))
        mask = hide_keys(dataclasses.replace(mask, dense=None), hidden)
    if mask.dense is not None:
        dense = jnp.broadcast_to(mask.dense, (*mask.dense.shape[:2], q_len, kv_len))
        mask = dataclasses.replace(mask, dense=dense)
    return with_batch(mask, batch)


def with_int32_ids(mask: Mask) -> Mask:
    """Turns ids of any numeric dtype into int32 ones, equal exactly where they were equal."""
    given = {name: ids for name, ids in arrays(mask).items() if name.endswith("segment_ids")}
    sides = list(given.values())
    if not all(np.can_cast(ids.dtype, np.int32) for ids in sides):
        # A cast could merge two ids. Each one's rank among the ids of its row cannot.
        batch = max(len(ids) for ids in sides)
        rows = jnp.concatenate([jnp.broadcast_to(ids, (batch, ids.shape[1])) for ids in sides], 1)
        ranks = jax.vmap(lambda row: jnp.searchsorted(jnp.sort(row), row, method="sort"))(rows)
        sides = jnp.split(ranks, [ids.shape[1] for ids in sides[:-1]], axis=1)
    changes: dict[str, Any] = {
        name: ids.astype(jnp.int32) for name, ids in zip(given, sides, strict=True)
    }
    return dataclasses.replace(mask, **changes)


def _with_int32_offset(mask: Mask, q_len: int, kv_len: int) -> Mask:
    if (offset := mask.q_offset) is None:
        return mask
    # Further out than this, moving the queries changes nothing that they see.
    left, right = (side or 0 for side in _sides(mask))
    limits = jnp.iinfo(offset.dtype)
    lowest, highest = max(-q_len - right, limits.min), min(kv_len + left, limits.max)
    return dataclasses.replace(mask, q_offset=jnp.clip(offset, lowest, highest).astype(jnp.int32))


def _check(mask: Mask, sizes: dict[str, int]) -> None:
    for name, array in arrays(mask).items():
        axes = AXES[name]
        expected = tuple(sizes[letter] for letter in axes)
        may_be_one = axes if name == "dense" else "b"
        if len(array.shape) != len(axes) or not all(
            size == sizes[letter] or (size == 1 and letter in may_be_one)
            for size, letter in zip(array.shape, axes, strict=True)
        ):
            raise ValueError(
                f"Expected Mask.{name} of shape [{','.join(axes.upper())}] = {expected}, "
                f"got {array.shape}."
            )
        integral = name in ("segment_ids", "kv_segment_ids", "q_offset")
        if not jnp.issubdtype(array.dtype, jnp.integer if integral else jnp.bool):
            kind = "integers" if integral else "booleans"
            raise ValueError(f"Expected Mask.{name} to hold {kind}, got {array.dtype}. Cast it.")
        # JAX would cut NumPy's 64-bit integers to 32 bits without a word.
        if integral and isinstance(array, np.ndarray) and array.dtype.itemsize > 4:
            beyond = array[(array > _LARGEST_ID) | (array < -_LARGEST_ID)]
            if beyond.size:
                raise ValueError(
                    f"Expected Mask.{name} to lie between ±(2³¹-3), got {beyond[0]}. "
                    "Use smaller numbers: ids need only differ within a row."
                )
    if mask.segment_ids is None and mask.kv_segment_ids is not None:
        raise ValueError("Mask.kv_segment_ids is set without segment_ids. Set both.")
    if mask.segment_ids is not None and key_ids(mask).shape[1] != sizes["s"]:
        raise ValueError(
            f"There are {sizes['t']} queries and {sizes['s']} keys, so Mask.segment_ids cannot "
            "serve both. Set kv_segment_ids too."
        )
    window = (None, None) if mask.window is None else mask.window
    if not (
        isinstance(window, tuple)
        and len(window) == 2
        and all(side is None or (isinstance(side, int) and side >= 0) for side in window)
    ):
        raise ValueError(
            f"Expected Mask.window to be (left, right), each None or at least 0, got {window!r}."
        )


def _simplify_window(mask: Mask, q_len: int, kv_len: int) -> Mask:
    left, right = _sides(mask)
    causal = mask.causal or right == 0
    prefix = mask.prefix if mask.causal and right != 0 else None
    if causal and prefix is None:
        right = None
    if mask.q_offset is None:
        left = None if left is None or left >= q_len - 1 else left
        right = None if right is None or right >= kv_len - 1 else right
    window = None if left is None and right is None else (left, right)
    return dataclasses.replace(mask, causal=causal, prefix=prefix, window=window)
