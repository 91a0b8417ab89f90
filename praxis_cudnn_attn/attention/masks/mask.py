"""`Mask`, which says which keys each query may see, and the ways to make one mask from others."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Int, Integer

from praxis_cudnn_attn.attention.common.strictness import usual_promotion
from praxis_cudnn_attn.attention.functions import pairwise
from praxis_cudnn_attn.attention.functions.pairwise import Pairwise, Term, look_up_with_broadcast

type Window = tuple[int | None, int | None]

# A side of a window that is this large counts as no limit. With smaller ones, sums of positions
# stay within 32 bits.
_UNLIMITED = 2**29

# The labels of padding. They are below any segment id, and differ, so padding matches nothing.
PADDED_QUERY = -(2**31)
PADDED_KEY = -(2**31) + 1

_BY_POSITION = "causal", "prefix", "window", "mask_mod"  # the fields that `q_offset` affects
# The fields that `&` and `|` handle. They are spelt out, so that a field that is added to `Mask` is
# refused, and not dropped, until those two handle it.
_KNOWN = frozenset(
    {*_BY_POSITION, "q_offset", "segment_ids", "kv_segment_ids", "dense"}
    | {"q_padding", "kv_padding", "kv_lengths"}
)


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
      q_offset: The key position of query 0, for `causal`, `window` and the functions. A number
        will do.
      dense: True where a query may see a key.
      mask_mod: `mask_mod(b, h, q_idx, kv_idx)` is True where a query may see a key. Write it for
        single numbers, in `jax.numpy`. It may index arrays that it closes over. `q_idx` includes
        `q_offset`.

    `first & second` allows what both allow, and `first | second` what either does. Each keeps the
    meaning of its own `q_offset`, and the result has the first one that is set.
    """

    causal: bool = field(default=False, metadata={"static": True})
    window: Window | None = field(default=None, metadata={"static": True})
    # Sharding, tiling and padding follow the letters under each array's "axes".
    segment_ids: Int[Array, "#B T"] | None = field(default=None, metadata={"axes": "bt"})
    kv_segment_ids: Int[Array, "#B S"] | None = field(default=None, metadata={"axes": "bs"})
    q_padding: Bool[Array, "#B T"] | None = field(default=None, metadata={"axes": "bt"})
    kv_padding: Bool[Array, "#B S"] | None = field(default=None, metadata={"axes": "bs"})
    kv_lengths: Int[Array, " #B"] | None = field(default=None, metadata={"axes": "b"})
    prefix: Bool[Array, "#B S"] | None = field(default=None, metadata={"axes": "bs"})
    q_offset: Int[Array, " #B"] | None = field(default=None, metadata={"axes": "b"})
    dense: Bool[Array, "#B #N #T #S"] | None = field(default=None, metadata={"axes": "bnts"})
    mask_mod: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        # A bare function would be a leaf of the mask, which `jit` cannot take.
        if callable(self.mask_mod) and jax.tree_util.all_leaves([self.mask_mod]):
            object.__setattr__(self, "mask_mod", jax.tree_util.Partial(self.mask_mod))

    def __and__(self, other: "Mask") -> "Mask":
        return _both(self, other) if isinstance(other, Mask) else NotImplemented

    def __or__(self, other: "Mask") -> "Mask":
        return _either(self, other) if isinstance(other, Mask) else NotImplemented

    @usual_promotion()
    def to_dense(
        self, q_len: int, kv_len: int, *, batch: int | None = None, heads: int | None = None
    ) -> Bool[Array, "#B #N T S"]:
        """Returns a boolean array that is True where a query sees a key.

        Its shape is `[B,N,T,S]`, with size 1 for B or N if the mask does not depend on them. This
        method defines what the fields mean.

        `batch` and `heads` are needed only for a `mask_mod` that depends on the row or the head.
        """
        # How far each key lies after each query.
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
        padding = key_padding(self, kv_len)
        if padding is not None:
            allowed.append(~padding[:, None, None, :])
        if self.dense is not None:
            allowed.append(self.dense)
        if self.mask_mod is not None:
            allowed.append(_dense_mask_mod(self, batch, heads, q_len, kv_len))
        return functools.reduce(jnp.logical_and, allowed)


def _dense_mask_mod(
    mask: Mask, batch: int | None, heads: int | None, q_len: int, kv_len: int
) -> Array:
    """Evaluates `mask_mod` for every logit. A size that is None is taken from the mask's arrays."""
    sizes = {"b": batch, "n": heads}
    for part in _mask_and_inner_masks(mask):
        for name, array in arrays(part).items():
            for letter, size in zip(axes(part)[name], array.shape, strict=True):
                if letter in sizes and size > 1 and not sizes[letter]:
                    sizes[letter] = size

    # Two rows or heads are enough to show whether the function depends on them.
    function, terms = as_pairwise(mask, (sizes["b"] or 2, sizes["n"] or 2, q_len, kv_len))
    for letter, keyword, noun in (("b", "batch", "rows"), ("n", "heads", "heads")):
        if sizes[letter] is None and any(letter in letters for letters in function.term_axes):
            raise ValueError(
                f"Expected to_dense to be told the number of {noun}, "
                f"since mask_mod differs between them. Pass {keyword}=."
            )
    return function.allowed(terms)


def as_pairwise(mask: Mask, shape: tuple[int, int, int, int]) -> tuple[Pairwise, tuple[Term, ...]]:
    """Returns `mask_mod` as kernels take it: a pairwise function and its terms.

    `shape` is B, N, T and S.
    """
    mask_mod = mask.mask_mod
    if not callable(mask_mod):
        raise TypeError(
            "Expected Mask.mask_mod to be a function of (b, h, q_idx, kv_idx), got "
            f"{type(mask_mod).__name__}. For an array, use Mask(dense=)."
        )

    def sees(_score: Array, *indices: Array) -> Array:
        return pairwise.call_and_check(
            "mask_mod", mask_mod, jnp.bool, *indices_for_user(mask, *indices)
        )

    function, closed_over = pairwise.trace_and_split(sees, shape)
    return function, function.terms(closed_over, shape)


def indices_for_user(mask: Mask, row: Array, head: Array, query: Array, key: Array) -> list[Array]:
    """Returns the indices that a mask or score function gets. The query's includes `q_offset`."""
    if mask.q_offset is not None:
        offsets = jnp.asarray(mask.q_offset).reshape(-1)
        query += look_up_with_broadcast(offsets, row).astype(jnp.int32)
    return [row, head, query, key]


def window_sides(mask: Mask) -> Window:
    """Returns the left and the right side of the window, with None for one that is no limit."""

    def limit(side: int | None) -> int | None:
        return None if side is None or side >= _UNLIMITED else side

    left, right = mask.window or (None, None)
    return limit(left), limit(right)


def parts(mask: Mask) -> frozenset[str]:
    """Returns the names of the fields that are set. A backend declines any that it does not read.

    A subclass that overrides `to_dense` may mean anything by its fields, so that counts as a part.
    """
    names = frozenset(
        spec.name
        for spec in dataclasses.fields(mask)
        if getattr(mask, spec.name) is not spec.default
    )
    if type(mask).to_dense is not Mask.to_dense:
        return names | {"to_dense"}
    return names


def axes(mask: Mask) -> dict[str, str]:
    """Returns the axis letters of each field that can hold an array, by the field's name."""
    fields = dataclasses.fields(mask)
    return {spec.name: spec.metadata["axes"] for spec in fields if "axes" in spec.metadata}


def arrays(mask: Mask) -> dict[str, Array]:
    """Returns the array fields that are set, by name."""
    values = {name: getattr(mask, name) for name in axes(mask)}
    return {name: value for name, value in values.items() if value is not None}


def map_arrays(mask: Mask, function: Callable[[Array, str], Any]) -> Mask:
    """Replaces each array by `function(array, its axis letters)`."""
    changed = {name: function(value, axes(mask)[name]) for name, value in arrays(mask).items()}
    return dataclasses.replace(mask, **changed)


def positions(mask: Mask, q_len: int) -> Int[Array, "#B T"]:
    """Returns each query's position among the keys."""
    index = jnp.arange(q_len, dtype=jnp.int32)[None]
    return index if mask.q_offset is None else index + mask.q_offset[:, None]


def key_ids(mask: Mask) -> Integer[Array, "#B S"]:
    """Returns the keys' segment ids, which are the queries' unless they have their own."""
    ids = mask.segment_ids if mask.kv_segment_ids is None else mask.kv_segment_ids
    assert ids is not None
    return ids


def key_padding(mask: Mask, kv_len: int) -> Bool[Array, "#B S"] | None:
    """Returns True for keys that are padding or beyond their row's length. None if none can be."""
    if mask.kv_lengths is None:
        return mask.kv_padding
    beyond = jnp.arange(kv_len, dtype=jnp.int32)[None] >= mask.kv_lengths[:, None]
    return beyond if mask.kv_padding is None else beyond | mask.kv_padding


def labels(
    mask: Mask, batch: int, q_len: int, kv_len: int
) -> tuple[Int[Array, "B T"], Int[Array, "B S"]]:
    """Returns the queries' and the keys' labels: segment ids that also mark the padding.

    A padded query or key gets a label that nothing on the other side has.
    """
    q_ids = jnp.zeros((batch, q_len), jnp.int32)
    kv_ids = jnp.zeros((batch, kv_len), jnp.int32)
    if mask.segment_ids is not None:
        q_ids, kv_ids = mask.segment_ids, key_ids(mask)
    if mask.q_padding is not None:
        q_ids = jnp.where(mask.q_padding, PADDED_QUERY, q_ids)
    padding = key_padding(mask, kv_len)
    if padding is not None:
        kv_ids = jnp.where(padding, PADDED_KEY, kv_ids)
    return q_ids, kv_ids


def sees_itself(mask: Mask, q_len: int, kv_len: int) -> bool:
    """Whether, whatever the data, each position sees itself, so no query or key is left out."""
    return q_len == kv_len and parts(mask) <= {"causal", "window", "segment_ids", "prefix"}


def with_arrays(mask: Mask) -> Mask:
    """Turns a caller's lists and numbers into arrays, and the window into a checked tuple."""

    def as_array(value: Any, letters: str) -> Any:
        if not hasattr(value, "shape"):
            holds_jax_arrays = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
            value = jnp.asarray(value) if holds_jax_arrays else np.asarray(value)
        return value.reshape(1) if letters == "b" and value.ndim == 0 else value

    window = None if mask.window is None else checked_window("Mask.window", mask.window)
    return dataclasses.replace(map_arrays(mask, as_array), window=window)


def checked_window(name: str, window: Any) -> Window:
    """Returns a caller's window as a tuple, or raises an error that calls it `name`."""
    if any(isinstance(side, jax.core.Tracer) for side in jax.tree.leaves(window)):
        raise TypeError(
            f"Expected {name} to be known when tracing, got a traced value. Pass Python integers, "
            "as static arguments of `jax.jit`, or write the window as a boolean mask."
        )
    message = (
        f"Expected {name} to be (left, right), each None or an integer of at least 0, got "
        f"{window!r}. Give the number of keys that a query sees before and after its own position."
    )
    try:
        left, right = (None if side is None else operator.index(side) for side in window)
    except (TypeError, ValueError):
        raise ValueError(message) from None
    if any(side is not None and side < 0 for side in (left, right)):
        raise ValueError(message)
    return left, right


def with_int32_ids(mask: Mask) -> Mask:
    """Turns ids of any numeric dtype into int32 ones, equal exactly where they were equal."""
    by_name = {name: ids for name, ids in arrays(mask).items() if name.endswith("segment_ids")}
    sides = list(by_name.values())
    if not all(np.can_cast(ids.dtype, np.int32) for ids in sides):
        # A cast could merge two ids. Each one's rank among the ids of its row cannot.
        (batch,) = jnp.broadcast_shapes(*(ids.shape[:1] for ids in sides))
        sides = [jnp.broadcast_to(ids, (batch, ids.shape[1])) for ids in sides]
        rows = jnp.concatenate(sides, axis=1)
        ranks = jax.vmap(lambda row: jnp.searchsorted(jnp.sort(row), row, method="sort"))(rows)
        sides = jnp.split(ranks, [ids.shape[1] for ids in sides[:-1]], axis=1)
    changes: dict[str, Any] = {
        name: jnp.asarray(ids, jnp.int32) for name, ids in zip(by_name, sides, strict=True)
    }
    return dataclasses.replace(mask, **changes)


def with_key_ids(mask: Mask) -> Mask:
    """Gives the keys ids of their own, so that the two sides can be cut apart."""
    if mask.segment_ids is None:
        return mask
    return dataclasses.replace(mask, kv_segment_ids=key_ids(mask))


def with_batch(mask: Mask, batch: int) -> Mask:
    """Broadcasts every array but `dense`, which is too large, to the full batch."""

    def broadcast(array: Array, letters: str) -> Array:
        if letters == "bnts" or array.shape[0] == batch:
            return array
        return jnp.broadcast_to(array, (batch, *array.shape[1:]))

    return map_arrays(mask, broadcast)


def lengths_as_padding(mask: Mask, kv_len: int) -> Mask:
    """Rewrites `kv_lengths` as `kv_padding`, which stays true when the keys are reordered."""
    return dataclasses.replace(mask, kv_padding=key_padding(mask, kv_len), kv_lengths=None)


def hide_keys(mask: Mask, hidden: Bool[Array, "#B S"]) -> Mask:
    """Adds these keys to the mask's padding."""
    padding = hidden if mask.kv_padding is None else mask.kv_padding | hidden
    return dataclasses.replace(mask, kv_padding=padding)


def hide_queries(mask: Mask, hidden: Bool[Array, "#B T"]) -> Mask:
    """Adds these queries to the mask's padding."""
    padding = hidden if mask.q_padding is None else mask.q_padding | hidden
    return dataclasses.replace(mask, q_padding=padding)


def limit_to_lengths(mask: Mask, lengths: Int[Array, " #B"]) -> Mask:
    """Limits the mask to at most this many keys in each row."""
    if mask.kv_lengths is not None:
        lengths = jnp.minimum(mask.kv_lengths, lengths)
    return dataclasses.replace(mask, kv_lengths=lengths)


def limit_to_array(mask: Mask, allowed: Bool[Array, "#B #N #T #S"]) -> Mask:
    """Limits the mask to the logits for which `allowed` is True."""
    return dataclasses.replace(mask, dense=allowed if mask.dense is None else mask.dense & allowed)


def limit_to_window(mask: Mask, window: Window | None) -> Mask:
    """Limits the mask to `window`, as well as to any window of its own."""
    if window is None:
        return mask

    def narrower(*sides: int | None) -> int | None:
        return min((side for side in sides if side is not None), default=None)

    left, right = window
    old_left, old_right = mask.window or (None, None)
    return dataclasses.replace(mask, window=(narrower(left, old_left), narrower(right, old_right)))


def split_prefix(mask: Mask) -> tuple[Mask, Mask]:
    """Splits a mask that has a prefix into two that have none, and no key in common.

    The first shows the prefix's keys, and the second shows the others.
    """
    assert mask.prefix is not None
    plain = dataclasses.replace(mask, prefix=None)
    prefix_keys = dataclasses.replace(hide_keys(plain, ~mask.prefix), causal=False)
    return prefix_keys, hide_keys(plain, mask.prefix)


def tile(mask: Mask, q_start: Array | int, q_len: int, kv_start: Array | int, kv_len: int) -> Mask:
    """Returns the mask of a rectangle of queries and keys. It always has a `q_offset`."""
    spans = {"t": (q_start, q_len), "s": (kv_start, kv_len)}

    def cut(array: Array, letters: str) -> Array:
        for axis, letter in enumerate(letters):
            if letter in spans:
                array = lax.dynamic_slice_in_dim(array, *spans[letter], axis)
        return array

    if mask.kv_lengths is not None:
        mask = dataclasses.replace(mask, kv_lengths=mask.kv_lengths - kv_start)
    mask = map_arrays(with_key_ids(mask), cut)
    return shift_queries(mask, q_start - kv_start)


def shift_queries(mask: Mask, distance: Array | int) -> Mask:
    """Moves the mask's queries `distance` further along the keys, by adding to `q_offset`."""
    offset = jnp.zeros(1, jnp.int32) if mask.q_offset is None else mask.q_offset
    return dataclasses.replace(mask, q_offset=offset + jnp.int32(distance))


def pad_to_lengths(mask: Mask, lengths: tuple[int, int], new_lengths: tuple[int, int]) -> Mask:
    """Pads the mask at the end, from one T and S to another. Nothing sees the added keys."""
    if lengths == new_lengths:
        return mask
    q_len, kv_len = lengths
    new_q_len, new_kv_len = new_lengths
    added = {"t": new_q_len - q_len, "s": new_kv_len - kv_len}

    def pad(array: Array, letters: str) -> Array:
        return jnp.pad(array, [(0, added.get(letter, 0)) for letter in letters])

    longer = map_arrays(with_key_ids(mask), pad)
    return hide_keys(longer, jnp.arange(new_kv_len)[None] >= kv_len)


# The rest of this file implements `&` and `|`.


class Joined(NamedTuple):
    """The masks that a `mask_mod` from `&` or `|` evaluates. It is that function's first argument.

    Attributes:
      q_offset: The offset that the outer mask had when it was made.
      masks: The inner masks, each with its own offset.
    """

    q_offset: Any
    masks: tuple[Mask, ...]


def joined_masks(mask: Mask) -> Joined | None:
    """Returns what `&` or `|` put in this mask's `mask_mod`, or None if they did not make it."""
    for argument in getattr(mask.mask_mod, "args", ()):
        if isinstance(argument, Joined):
            return argument
    return None


def _mask_and_inner_masks(mask: Mask) -> Iterator[Mask]:
    """Yields the mask, and then every mask that `&` or `|` put inside it, at any depth."""
    yield mask
    joined = joined_masks(mask)
    if joined is not None:
        for inner in joined.masks:
            yield from _mask_and_inner_masks(inner)


def _both(first: Mask, second: Mask) -> Mask:
    """Returns `first & second`.

    As much as possible stays in fields, which every backend reads. Whatever one set of fields
    cannot say becomes the result's `mask_mod`.
    """
    offset_source = second if first.q_offset is None else first
    same_offsets = [_have_the_same_offset(mask, offset_source) for mask in (first, second)]
    result = Mask(q_offset=_checked_for_joining(offset_source).q_offset)
    leftovers = []
    for mask, has_same_offset in zip((first, second), same_offsets, strict=True):
        mask = _checked_for_joining(mask)

        # `moved` lists the fields that cannot be merged, and so move into the result's `mask_mod`.
        # Those that depend on a query's position can be merged only under the same offset.
        if has_same_offset:
            result = limit_to_window(_add_causality(result, mask), mask.window)
            moved = ["mask_mod"]
        else:
            moved = list(_BY_POSITION)

        # The fields have room for only one set of ids.
        if result.segment_ids is None:
            result = dataclasses.replace(
                result, segment_ids=mask.segment_ids, kv_segment_ids=mask.kv_segment_ids
            )
        else:
            moved += ["segment_ids", "kv_segment_ids"]

        if parts(mask) & set(moved):
            fields = {name: getattr(mask, name) for name in moved}
            leftovers.append(Mask(q_offset=mask.q_offset, **fields))
        result = _add_padding_and_dense(result, mask)
    return _with_joined_mask_mod(result, operator.and_, leftovers)


def _either(first: Mask, second: Mask) -> Mask:
    """Returns `first | second`, as a `mask_mod` that evaluates both.

    The result stays causal if both are, so that half of its tiles need not be classified.
    """
    sides = _checked_for_joining(first), _checked_for_joining(second)
    are_causal = all(side.causal and side.prefix is None for side in sides)
    offset_source = sides[1] if first.q_offset is None else sides[0]
    result = Mask(
        causal=are_causal and _have_the_same_offset(first, second),
        q_offset=offset_source.q_offset,
    )
    return _with_joined_mask_mod(result, operator.or_, sides)


def _checked_for_joining(mask: Mask) -> Mask:
    """Returns `with_arrays(mask)`, or raises if the mask has a part that `&` and `|` would lose."""
    unknown = parts(mask) - _KNOWN
    if unknown:
        raise TypeError(
            f"Expected plain masks on both sides of & or |, got one with its own {min(unknown)}. "
            "Write what it adds as a mask_mod."
        )
    return with_arrays(mask)


def _have_the_same_offset(first: Mask, second: Mask) -> bool:
    """Whether the offsets are known to be equal. Traced ones must be the very same object."""
    offsets = first.q_offset, second.q_offset
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(offsets)):
        return first.q_offset is second.q_offset
    first_offset, second_offset = (0 if offset is None else offset for offset in offsets)
    return np.array_equal(first_offset, second_offset)


def _add_causality(mask: Mask, other: Mask) -> Mask:
    """Makes `mask` causal if `other` is. A key stays exempt only if each causal mask exempts it."""
    if not other.causal:
        return mask
    prefix = other.prefix
    if mask.causal and prefix is not None:
        prefix = None if mask.prefix is None else mask.prefix & prefix
    return dataclasses.replace(mask, causal=True, prefix=prefix)


def _add_padding_and_dense(mask: Mask, other: Mask) -> Mask:
    """Makes `mask` also hide what `other` hides by its padding, its lengths and its dense array."""
    if other.q_padding is not None:
        mask = hide_queries(mask, other.q_padding)
    if other.kv_padding is not None:
        mask = hide_keys(mask, other.kv_padding)
    if other.kv_lengths is not None:
        mask = limit_to_lengths(mask, other.kv_lengths)
    if other.dense is not None:
        mask = limit_to_array(mask, other.dense)
    return mask


def _with_joined_mask_mod(mask: Mask, join: Callable[..., Any], inner: Sequence[Mask]) -> Mask:
    """Gives `mask` a `mask_mod` that evaluates the inner masks, and combines them with `join`.

    The inner masks are arguments of the function, so their arrays are leaves of the result.
    """
    if not inner:
        return mask
    joined = Joined(mask.q_offset, tuple(map(with_int32_ids, inner)))
    return dataclasses.replace(mask, mask_mod=Partial(_JOINED[join], joined))


def _joined(join: Callable[..., Any], joined: Joined, *indices: Array) -> Array:
    """Evaluates the `mask_mod` that `&` or `|` made, for one logit."""
    row, head, query, key = indices
    if joined.q_offset is not None:  # each inner mask adds its own offset instead
        query = query - look_up_with_broadcast(jnp.asarray(joined.q_offset), row)
    answers = (_sees(inner, row, head, query, key) for inner in joined.masks)
    return functools.reduce(join, answers)


# `jit` tells functions apart by identity, so each is made once.
_JOINED = {join: functools.partial(_joined, join) for join in (operator.and_, operator.or_)}


def _sees(mask: Mask, row: Array, head: Array, query: Array, key: Array) -> Array:
    """Whether the query sees the key. This is `Mask.to_dense`, written for one logit."""
    mask = map_arrays(mask, lambda array, _: jnp.asarray(array))
    position = (
        query if mask.q_offset is None else query + look_up_with_broadcast(mask.q_offset, row)
    )
    left, right = window_sides(mask)
    allowed = [jnp.bool(True)]
    if mask.causal:
        exempt = False if mask.prefix is None else look_up_with_broadcast(mask.prefix, row, key)
        allowed.append((key <= position) | exempt)
    if left is not None:
        allowed.append(position - key <= left)
    if right is not None:
        allowed.append(key - position <= right)
    if mask.segment_ids is not None:
        allowed.append(
            look_up_with_broadcast(mask.segment_ids, row, query)
            == look_up_with_broadcast(key_ids(mask), row, key)
        )
    if mask.q_padding is not None:
        allowed.append(~look_up_with_broadcast(mask.q_padding, row, query))
    if mask.kv_padding is not None:
        allowed.append(~look_up_with_broadcast(mask.kv_padding, row, key))
    if mask.kv_lengths is not None:
        allowed.append(key < look_up_with_broadcast(mask.kv_lengths, row))
    if mask.dense is not None:
        allowed.append(look_up_with_broadcast(mask.dense, row, head, query, key))
    if mask.mask_mod is not None:
        allowed.append(mask.mask_mod(row, head, position, key))
    return functools.reduce(operator.and_, allowed)
