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
from praxis_cudnn_attn.attention.functions.pairwise import Pairwise, Term, entry

type Window = tuple[int | None, int | None]

# A window's side of this size is no limit. Under it, sums of positions stay within 32 bits.
_UNLIMITED = 2**29

PADDED_QUERY, PADDED_KEY = -(2**31), -(2**31) + 1  # labels below any id

_BY_POSITION = "causal", "prefix", "window", "mask_mod"  # the parts that `q_offset` moves
# Spelt out, so that a field that is added to `Mask` is refused until this module keeps it.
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
    # Sharding, tiling and padding follow each array's "axes".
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
        """True where a query sees a key. This is the definition of the fields.

        `batch` and `heads` are needed only for a `mask_mod` that depends on the row or the head.
        """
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
        if self.mask_mod is not None:
            allowed.append(_evaluated(self, batch, heads, q_len, kv_len))
        return functools.reduce(jnp.logical_and, allowed)


def _evaluated(mask: Mask, batch: int | None, heads: int | None, q_len: int, kv_len: int) -> Array:
    """`mask_mod`, for every logit. Sizes that are not given are those of the mask's arrays."""
    sizes = {"b": batch, "n": heads}
    for one in _with_inner_masks(mask):
        for name, array in arrays(one).items():
            for letter, size in zip(axes(one)[name], array.shape, strict=True):
                if letter in sizes and size > 1:
                    sizes[letter] = sizes[letter] or size
    # Two rows or heads are enough to show whether the function depends on them.
    function, terms = as_pairwise(mask, (sizes["b"] or 2, sizes["n"] or 2, q_len, kv_len))
    for letter, keyword in (("b", "batch"), ("n", "heads")):
        if sizes[letter] is None and any(letter in one for one in function.term_axes):
            raise ValueError(
                f"Expected to_dense to be told the number of {keyword.replace('batch', 'rows')}, "
                f"since mask_mod differs between them. Pass {keyword}=."
            )
    return function.allowed(terms)


def as_pairwise(mask: Mask, shape: tuple[int, int, int, int]) -> tuple[Pairwise, tuple[Term, ...]]:
    """`mask_mod`, in the form that kernels take. `shape` is B, N, T and S."""
    if not callable(mask_mod := mask.mask_mod):
        raise TypeError(
            "Expected Mask.mask_mod to be a function of (b, h, q_idx, kv_idx), got "
            f"{type(mask_mod).__name__}. For an array, use Mask(dense=)."
        )

    def sees(_: Array, *where: Array) -> Array:
        return pairwise.call("mask_mod", mask_mod, jnp.bool, *as_users_count(mask, *where))

    function, closed_over = pairwise.split(sees, shape)
    return function, function.terms(closed_over, shape)


def as_users_count(mask: Mask, row: Array, head: Array, query: Array, key: Array) -> list[Array]:
    """The indices that a mask or score function gets, where the query's includes `q_offset`."""
    if mask.q_offset is not None:
        query += pairwise.entry(jnp.asarray(mask.q_offset).reshape(-1), row).astype(jnp.int32)
    return [row, head, query, key]


class Joined(NamedTuple):
    """The first argument of a `mask_mod` that `&` or `|` made."""

    q_offset: Any  # the one that its mask was made with
    masks: tuple[Mask, ...]


def joined_in(mask: Mask) -> Joined | None:
    return next(
        (one for one in getattr(mask.mask_mod, "args", ()) if isinstance(one, Joined)), None
    )


def _with_inner_masks(mask: Mask) -> Iterator[Mask]:
    yield mask
    for inner in joined.masks if (joined := joined_in(mask)) else ():
        yield from _with_inner_masks(inner)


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


def key_ids(mask: Mask) -> Integer[Array, "#B S"]:
    ids = mask.segment_ids if mask.kv_segment_ids is None else mask.kv_segment_ids
    assert ids is not None
    return ids


def key_padding(mask: Mask, kv_len: int) -> Bool[Array, "#B S"] | None:
    """True for the keys that are padding, or lie beyond their row's length."""
    if mask.kv_lengths is None:
        return mask.kv_padding
    beyond = jnp.arange(kv_len, dtype=jnp.int32)[None] >= mask.kv_lengths[:, None]
    return beyond if mask.kv_padding is None else beyond | mask.kv_padding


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


def with_key_ids(mask: Mask) -> Mask:
    """Gives the keys ids of their own, so that the two sides can be cut apart."""
    if mask.segment_ids is None:
        return mask
    return dataclasses.replace(mask, kv_segment_ids=key_ids(mask))


def hide_keys(mask: Mask, hidden: Bool[Array, "#B S"]) -> Mask:
    padding = hidden if mask.kv_padding is None else mask.kv_padding | hidden
    return dataclasses.replace(mask, kv_padding=padding)


def shortened(mask: Mask, lengths: Int[Array, " #B"]) -> Mask:
    """The mask, with at most this many keys in each row."""
    if mask.kv_lengths is not None:
        lengths = jnp.minimum(mask.kv_lengths, lengths)
    return dataclasses.replace(mask, kv_lengths=lengths)


def lengths_as_padding(mask: Mask, kv_len: int) -> Mask:
    """For code that moves keys about, which a length cannot follow."""
    return dataclasses.replace(mask, kv_padding=key_padding(mask, kv_len), kv_lengths=None)


def hide_queries(mask: Mask, hidden: Bool[Array, "#B T"]) -> Mask:
    padding = hidden if mask.q_padding is None else mask.q_padding | hidden
    return dataclasses.replace(mask, q_padding=padding)


def within_array(mask: Mask, allowed: Bool[Array, "#B #N #T #S"]) -> Mask:
    return dataclasses.replace(mask, dense=allowed if mask.dense is None else mask.dense & allowed)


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


def tile(mask: Mask, q_start: Array | int, q_len: int, kv_start: Array | int, kv_len: int) -> Mask:
    """The mask of a rectangle of queries and keys."""
    spans = {"t": (q_start, q_len), "s": (kv_start, kv_len)}

    def cut(array: Array, axes: str) -> Array:
        for axis, letter in enumerate(axes):
            if letter in spans:
                array = lax.dynamic_slice_in_dim(array, *spans[letter], axis)
        return array

    if mask.kv_lengths is not None:
        mask = dataclasses.replace(mask, kv_lengths=mask.kv_lengths - kv_start)
    return shifted(map_arrays(with_key_ids(mask), cut), q_start - kv_start)


def shifted(mask: Mask, distance: Array | int) -> Mask:
    """The mask with its queries `distance` further along the keys."""
    offset = jnp.zeros(1, jnp.int32) if mask.q_offset is None else mask.q_offset
    return dataclasses.replace(mask, q_offset=offset + jnp.int32(distance))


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
            array
            if axes == "bnts" or array.shape[0] == batch
            else jnp.broadcast_to(array, (batch, *array.shape[1:]))
        ),
    )


def _both(first: Mask, second: Mask) -> Mask:
    """Makes `first & second`. Whatever the fields of one mask cannot say becomes its `mask_mod`.

    As much as possible stays in fields, which every backend reads.
    """
    leader = second if first.q_offset is None else first
    in_step = [_have_one_offset(one, leader) for one in (first, second)]
    result, rest = Mask(q_offset=_plain(leader).q_offset), []
    for mask, is_in_step in zip(map(_plain, (first, second)), in_step, strict=True):
        if is_in_step:
            result = within(_as_causal_as(result, mask), mask.window)
        moved = ("mask_mod",) if is_in_step else _BY_POSITION
        if result.segment_ids is None:
            ids = {"segment_ids": mask.segment_ids, "kv_segment_ids": mask.kv_segment_ids}
            result = dataclasses.replace(result, **ids)  # type: ignore[arg-type]
        else:
            moved += ("segment_ids", "kv_segment_ids")  # type: ignore[assignment]
        if parts(mask) & set(moved):
            rest.append(Mask(**{name: getattr(mask, name) for name in (*moved, "q_offset")}))
        for part, edit in (
            (mask.q_padding, hide_queries),
            (mask.kv_padding, hide_keys),
            (mask.kv_lengths, shortened),
            (mask.dense, within_array),
        ):
            result = result if part is None else edit(result, part)
    return _with_function(result, operator.and_, rest)


def _either(first: Mask, second: Mask) -> Mask:
    """It stays causal if both are, so that half of the tiles need not be classified."""
    sides = _plain(first), _plain(second)
    is_causal = all(one.causal and one.prefix is None for one in sides)
    result = Mask(
        causal=is_causal and _have_one_offset(first, second),
        q_offset=sides[first.q_offset is None].q_offset,
    )
    return _with_function(result, operator.or_, sides)


def _plain(mask: Mask) -> Mask:
    if unknown := parts(mask) - _KNOWN:
        raise TypeError(
            f"Expected plain masks on both sides of & or |, got one with its own {min(unknown)}. "
            "Write what it adds as a mask_mod."
        )
    return with_arrays(mask)


def _have_one_offset(first: Mask, second: Mask) -> bool:
    offsets = first.q_offset, second.q_offset
    if any(isinstance(one, jax.core.Tracer) for one in jax.tree.leaves(offsets)):
        return first.q_offset is second.q_offset
    own, other = (0 if one is None else one for one in offsets)
    return np.array_equal(own, other)


def _as_causal_as(mask: Mask, other: Mask) -> Mask:
    """A key is exempt from causality only if each causal mask exempts it."""
    if not other.causal:
        return mask
    prefix = other.prefix
    if mask.causal and prefix is not None:
        prefix = None if mask.prefix is None else mask.prefix & prefix
    return dataclasses.replace(mask, causal=True, prefix=prefix)


def _with_function(mask: Mask, join: Callable[..., Any], inner: Sequence[Mask]) -> Mask:
    """The inner masks are arguments of the function, so their arrays are leaves of the result."""
    if not inner:
        return mask
    function = Partial(_JOINED[join], Joined(mask.q_offset, tuple(map(with_int32_ids, inner))))
    return dataclasses.replace(mask, mask_mod=function)


def _joined(join: Callable[..., Any], joined: Joined, *where: Array) -> Array:
    (offset, inner), (row, head, position, key) = joined, where
    query = position if offset is None else position - entry(jnp.asarray(offset), row)
    found: Array = functools.reduce(join, (_sees(one, row, head, query, key) for one in inner))
    return found


# `jit` tells functions apart by identity, so each is made once.
_JOINED = {join: functools.partial(_joined, join) for join in (operator.and_, operator.or_)}


def _sees(mask: Mask, row: Array, head: Array, query: Array, key: Array) -> Array:
    """`Mask.to_dense`, for one logit."""
    mask = map_arrays(mask, lambda array, _: jnp.asarray(array))
    position = query if mask.q_offset is None else query + entry(mask.q_offset, row)
    left, right = window_sides(mask)
    allowed = [jnp.bool(True)]
    if mask.causal:
        exempt = False if mask.prefix is None else entry(mask.prefix, row, key)
        allowed.append((key <= position) | exempt)
    if left is not None:
        allowed.append(position - key <= left)
    if right is not None:
        allowed.append(key - position <= right)
    if mask.segment_ids is not None:
        allowed.append(entry(mask.segment_ids, row, query) == entry(key_ids(mask), row, key))
    if mask.q_padding is not None:
        allowed.append(~entry(mask.q_padding, row, query))
    if mask.kv_padding is not None:
        allowed.append(~entry(mask.kv_padding, row, key))
    if mask.kv_lengths is not None:
        allowed.append(key < entry(mask.kv_lengths, row))
    if mask.dense is not None:
        allowed.append(entry(mask.dense, row, head, query, key))
    if mask.mask_mod is not None:
        allowed.append(mask.mask_mod(row, head, position, key))
    return functools.reduce(operator.and_, allowed)


def with_arrays(mask: Mask) -> Mask:
    """Takes lists for arrays, a number for `q_offset`, and any pair of integers for the window."""

    def as_array(given: Any, letters: str) -> Any:
        if not hasattr(given, "shape"):
            is_traced = any(isinstance(one, jax.Array) for one in jax.tree.leaves(given))
            given = jnp.asarray(given) if is_traced else np.asarray(given)
        return given.reshape(1) if letters == "b" and given.ndim == 0 else given

    window = None if mask.window is None else checked_window("Mask.window", mask.window)
    return dataclasses.replace(map_arrays(mask, as_array), window=window)


def checked_window(name: str, given: Any) -> Window:
    if any(isinstance(side, jax.core.Tracer) for side in jax.tree.leaves(given)):
        raise TypeError(
            f"Expected {name} to be known when tracing, got a traced value. Pass Python integers, "
            "as static arguments of `jax.jit`, or write the window as a boolean mask."
        )
    message = (
        f"Expected {name} to be (left, right), each None or an integer of at least 0, got "
        f"{given!r}. Give the number of keys that a query sees before and after its own position."
    )
    try:
        left, right = (None if side is None else operator.index(side) for side in given)
    except (TypeError, ValueError):
        raise ValueError(message) from None
    if min(left or 0, right or 0) < 0:
        raise ValueError(message)
    return left, right


def with_int32_ids(mask: Mask) -> Mask:
    """Turns ids of any numeric dtype into int32 ones, equal exactly where they were equal."""
    given = {name: ids for name, ids in arrays(mask).items() if name.endswith("segment_ids")}
    sides = list(given.values())
    if not all(np.can_cast(ids.dtype, np.int32) for ids in sides):
        # A cast could merge two ids. Each one's rank among the ids of its row cannot.
        (batch,) = jnp.broadcast_shapes(*(ids.shape[:1] for ids in sides))
        rows = jnp.concatenate([jnp.broadcast_to(ids, (batch, ids.shape[1])) for ids in sides], 1)
        ranks = jax.vmap(lambda row: jnp.searchsorted(jnp.sort(row), row, method="sort"))(rows)
        sides = jnp.split(ranks, [ids.shape[1] for ids in sides[:-1]], axis=1)
    changes: dict[str, Any] = {
        name: jnp.asarray(ids, jnp.int32) for name, ids in zip(given, sides, strict=True)
    }
    return dataclasses.replace(mask, **changes)
