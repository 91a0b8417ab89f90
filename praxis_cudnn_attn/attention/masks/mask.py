"""`Mask`: which keys each query may see."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from praxis_cudnn_attn.attention.strictness import usual_promotion

type Window = tuple[int | None, int | None]

# A window's side of this size is no limit. Under it, sums of positions stay within 32 bits.
_UNLIMITED = 2**29

PADDED_QUERY, PADDED_KEY = -(2**31), -(2**31) + 1  # labels below any id


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Mask:
    """A query sees a key when every field that is set allows it.

    For example, `Mask(causal=True, window=(2, None), segment_ids=[[1, 1, 1, 1, 2, 2]])`:

                   key 0 1 2 3 4 5
        query 0, id 1  ■ · · · · ·     `causal` hides all above the diagonal,
              1, id 1  ■ ■ · · · ·
              2, id 1  ■ ■ ■ · · ·
              3, id 1  · ■ ■ ■ · ·     the window hides key 0 from query 3,
              4, id 2  · · · · ■ ·     and the second document sees nothing of the first.
              5, id 2  · · · · ■ ■

    Attributes:
      causal: No query sees a later key. Query 0 lines up with key 0.
      window: `(left, right)`: how many keys a query sees before and after its own position.
        None on a side means all of them, as does 2²⁹ or more.
      segment_ids: A query sees only keys with its own id. Ids lie between ±(2³¹-3).
      kv_segment_ids: The keys' ids, if they are not `segment_ids`.
      q_padding: True for queries that see nothing.
      kv_padding: True for keys that nothing sees.
      kv_lengths: How many keys each row has. Nothing sees later ones. Unlike padding, lengths take
        no work that grows with the size of a cache.
      prefix: True for keys to which `causal` does not apply.
      q_offset: The key position of query 0, for `causal` and `window`. A number will do.
      dense: True where a query may see a key.
    """

    causal: bool = field(default=False, metadata={"static": True})
    window: Window | None = field(default=None, metadata={"static": True})
    # Sharding, tiling and padding follow each array's "axes".
    segment_ids: Int[Array, "#B T"] | None = field(default=None, metadata={"axes": "bt"})
    kv_segment_ids: Int[Array, "#B S"] | None = field(default=None, metadata={"axes": "bs"})
    q_padding: Bool[Array, "#B T"] | None = field(default=None, metadata={"axes": "bt"})
    kv_padding: Bool[Array, "#B S"] | None = field(default=None, metadata={"axes": "bs"})
    kv_lengths: Int[Array, " #B"] | None = field(default=None, metadata={"axes": "b"})
    prefix: Bool[Array, "#B S"] | None = field(default=None, metadata={"axes": "bs"})
    q_offset: Int[Array, " #B"] | None = field(default=None, metadata={"axes": "b"})
    dense: Bool[Array, "#B #N #T #S"] | None = field(default=None, metadata={"axes": "bnts"})

    @usual_promotion()
    def to_dense(self, q_len: int, kv_len: int) -> Bool[Array, "#B #N T S"]:
        """True where a query sees a key. This is the definition of the fields."""
        ahead = jnp.arange(kv_len) - positions(self, q_len)[:, None, :, None]
        allowed = [jnp.ones((1, 1, q_len, kv_len), bool)]
        if self.causal:
            exempt = False if self.prefix is None else self.prefix[:, None, None, :]
            allowed.append((ahead <= 0) | exempt)
        left, right = window_sides(self)
        if left is not None:
            allowed.append(ahead >= -left)
        if right is not None:
            allowed.append(ahead <= right)
        if self.segment_ids is not None:
            allowed.append(self.segment_ids[:, None, :, None] == key_ids(self)[:, None, None, :])
        if self.q_padding is not None:
            allowed.append(~self.q_padding[:, None, :, None])
        if (padding := key_padding(self, kv_len)) is not None:
            allowed.append(~padding[:, None, None, :])
        if self.dense is not None:
            allowed.append(self.dense)
        return functools.reduce(jnp.logical_and, allowed)


def window_sides(mask: Mask) -> Window:
    left, right = (
        None if side is None or side >= _UNLIMITED else side for side in mask.window or (None, None)
    )
    return left, right


def parts(mask: Mask) -> frozenset[str]:
    """The names of the fields that are set. A backend that does not read one of them declines."""
    fields = dataclasses.fields(mask)
    names = frozenset(one.name for one in fields if getattr(mask, one.name) is not one.default)
    if type(mask).to_dense is not Mask.to_dense:  # a subclass may mean anything by its fields
        return names | {"to_dense"}
    return names


def axes(mask: Mask) -> dict[str, str]:
    """The axis letters of each field that holds an array."""
    fields = dataclasses.fields(mask)
    return {one.name: one.metadata["axes"] for one in fields if "axes" in one.metadata}


def arrays(mask: Mask) -> dict[str, Array]:
    """The array fields that are set."""
    return {name: value for name in axes(mask) if (value := getattr(mask, name)) is not None}


def map_arrays(mask: Mask, function: Callable[[Array, str], Any]) -> Mask:
    """Replaces each array by `function(array, its axis letters)`."""
    changed = {name: function(value, axes(mask)[name]) for name, value in arrays(mask).items()}
    return dataclasses.replace(mask, **changed)


def positions(mask: Mask, q_len: int) -> Int[Array, "#B T"]:
    """Each query's position among the keys."""
    index = jnp.arange(q_len, dtype=jnp.int32)[None]
    return index if mask.q_offset is None else index + mask.q_offset[:, None]


def key_ids(mask: Mask) -> Int[Array, "#B S"]:
    ids = mask.segment_ids if mask.kv_segment_ids is None else mask.kv_segment_ids
    assert ids is not None
    return ids


def key_padding(mask: Mask, kv_len: int) -> Bool[Array, "#B S"] | None:
    """True for the keys that are padding, or lie beyond their row's length."""
    if mask.kv_lengths is None:
        return mask.kv_padding
    beyond = jnp.arange(kv_len, dtype=jnp.int32)[None] >= mask.kv_lengths[:, None]
    return beyond if mask.kv_padding is None else beyond | mask.kv_padding


def unused_keys(mask: Mask, q_len: int, kv_len: int) -> Bool[Array, "#B S"] | None:
    """The keys that padding, lengths or causality hide from every query, if there can be any."""
    unused = key_padding(mask, kv_len)
    if not mask.causal or (mask.q_offset is None and q_len >= kv_len):
        return unused
    later = jnp.arange(kv_len, dtype=jnp.int32)[None] > positions(mask, q_len)[:, -1:]
    later = later if mask.prefix is None else later & ~mask.prefix
    return later if unused is None else later | unused


def labels(
    mask: Mask, batch: int, q_len: int, kv_len: int
) -> tuple[Int[Array, "B T"], Int[Array, "B S"]]:
    """Ids that also carry the padding: a padded query or key gets one that the other side lacks."""
    q_ids, kv_ids = jnp.zeros((batch, q_len), jnp.int32), jnp.zeros((batch, kv_len), jnp.int32)
    if mask.segment_ids is not None:
        q_ids, kv_ids = mask.segment_ids, key_ids(mask)
    if mask.q_padding is not None:
        q_ids = jnp.where(mask.q_padding, PADDED_QUERY, q_ids)
    if (padding := key_padding(mask, kv_len)) is not None:
        kv_ids = jnp.where(padding, PADDED_KEY, kv_ids)
    return q_ids, kv_ids


def sees_itself(mask: Mask, q_len: int, kv_len: int) -> bool:
    """Whether, whatever the data, each position sees itself, so no query or key is left out."""
    return q_len == kv_len and parts(mask) <= {"causal", "window", "segment_ids", "prefix"}
