"""Translates between `Mask` and the arrays that Praxis passes for one."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from praxis import py_utils

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import Analysis
from praxis_cudnn_attn.layers import linearity, origins

type AttenMask = Array | Mask | CarriedMask


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class CarriedMask:
    """A `Mask` on its way through Praxis's own stacks and blocks. No user's class is given one."""

    # Each array is `[B,1,1,L]`, so that the pipeline can shard and cut it as it would the T×S one.
    lifted: Mask
    dtype: Any = dataclasses.field(metadata={"static": True})
    lifted_analysis: Analysis | None = None
    # Whether it already holds the padding and causality that the stack would add.
    is_final: bool = dataclasses.field(default=False, metadata={"static": True})
    ndim = 4  # the pipeline reads this and `shape`, to shard its arguments

    @classmethod
    def of(
        cls, mask: Mask, dtype: Any, analysis: Analysis | None = None, *, is_final: bool = False
    ) -> "CarriedMask":
        """`mask` must have an array, and each of them must be `[B,L]`."""
        mask, analysis = jax.tree.map(lambda array: array[:, None, None], (mask, analysis))
        return cls(mask, jnp.dtype(dtype), analysis, is_final)

    @property
    def mask(self) -> Mask:
        return _unlifted(self.lifted)

    @property
    def analysis(self) -> Analysis | None:
        return _unlifted(self.lifted_analysis)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of Praxis's array."""
        axes, arrays = masks.axes(self.lifted), masks.arrays(self.lifted)
        shapes = {axes[name]: array.shape for name, array in arrays.items()}
        *leading, _, kv_len = shapes.get("bs") or shapes["bt"]
        return *leading, shapes.get("bt", (1,))[-1], kv_len

    def to_array(self) -> Array:
        """Praxis's array, in which a fused layer will recognise this mask."""
        return self.recorded_for(_additive(self.mask.to_dense(*self.shape[2:]), self.dtype))

    def recorded_for(self, array: Array) -> Array:
        """`array`, which must be Praxis's for this mask, as a fused layer will recognise it."""
        is_t_by_s = array.shape[2] > 1
        array = linearity.marked(array, "attention_mask") if is_t_by_s else array
        return origins.record(array, self)


def _unlifted[T](arrays: T) -> T:
    found: T = jax.tree.map(lambda array: array[:, 0, 0], arrays)
    return found


def structure_of(mask: Any) -> CarriedMask | None:
    """The mask itself if it is carried, or the one from which this very array was built."""
    found = mask if isinstance(mask, CarriedMask) else origins.structure_of(mask)
    return found if isinstance(found, CarriedMask) else None


class LayerMask(NamedTuple):
    """A layer's `atten_mask`, with its analysis if the model has made one."""

    mask: Mask
    analysis: Analysis | None = None


def known_mask(mask: AttenMask) -> LayerMask | None:
    """Reads a layer's `atten_mask`, unless only the values of an array can tell what it is."""
    if isinstance(mask, Mask):
        return LayerMask(masks.with_arrays(mask))
    structure = structure_of(mask)
    # An array with one row for all queries is small, and fits any number of them.
    if structure is None or (structure is not mask and mask.shape[2] == 1):
        return None
    return LayerMask(structure.mask, structure.analysis)


def from_praxis(mask: AttenMask, query: Array, key: Array) -> LayerMask:
    """Reads an attention layer's `atten_mask`, in which a large negative number hides a key."""
    if (known := known_mask(mask)) is not None:
        return known
    return LayerMask(_from_array(mask, query.shape[0], query.shape[1], key.shape[1]))


def _from_array(mask: Any, batch: int, q_len: int, kv_len: int) -> Mask:
    shape = mask.shape
    if (
        len(shape) != 4
        or shape[0] not in (1, batch)
        or shape[1::2] != (1, kv_len)
        or shape[2] not in (1, q_len)
    ):
        raise ValueError(
            f"Expected atten_mask of shape [1 or B, 1, 1 or T, S] with B={batch}, T={q_len} and "
            f"S={kv_len}, got {shape}."
        )
    return Mask(dense=_allowed(mask))


def of_step(
    mask: Any, shape: tuple[int, int, int, int], *, is_added: bool
) -> tuple[Mask, Array | None]:
    """Reads the `atten_mask` of a step whose logits have this shape: B, N, T and S.

    The second result is the array to add to the logits, for a class whose step does that.
    """
    if isinstance(mask, Mask | CarriedMask):
        return masks.with_arrays(mask) if isinstance(mask, Mask) else mask.mask, None
    batch, heads, q_len, kv_len = shape
    array = jnp.asarray(mask[:, :, None] if mask.ndim == 3 and q_len == 1 else mask)
    if array.ndim != 4 or array.shape[2] not in (1, q_len) or array.shape[3] != kv_len:
        raise ValueError(
            f"Expected atten_mask of shape [1 or B, 1, S] for one token, or [1 or B, 1, T, S] for "
            f"a chunk, with B={batch}, T={q_len} and S={kv_len}, got {mask.shape}."
        )
    if array.shape[0] not in (1, batch):  # it has the cache's rows, which samples share
        array = jnp.repeat(array, batch // array.shape[0], axis=0)
    if array.shape[1] not in (1, heads):  # it has the heads of one group
        array = jnp.tile(array, (1, heads // array.shape[1], 1, 1))
    return Mask(dense=_allowed(array)), widened(array) if is_added else None


def _allowed(mask: Array) -> Array:
    if mask.dtype == bool:
        raise ValueError(
            "Expected atten_mask to hide keys with large negative numbers, got booleans, which "
            "stock Praxis ignores. Build it with the functions in praxis.layers.attentions."
        )
    allowed: Array = widened(mask) >= py_utils.get_large_negative_number(jnp.float32) / 2
    return allowed


def widened(mask: Array) -> Array:
    """A float16 mask as float32. To Praxis, no float16 is negative enough to hide a key."""
    if mask.dtype != jnp.float16:
        return mask
    return _additive(mask >= py_utils.get_large_negative_number(jnp.float16) / 2)


def to_praxis(mask: Any, query: Array, key: Array) -> Array:
    """The `atten_mask` for a stock layer."""
    if (known := known_mask(mask)) is None:
        return widened(mask)
    return to_array(known.mask, (query.shape[0], query.shape[2], query.shape[1], key.shape[1]))


def to_array(mask: Mask, shape: tuple[int, int, int, int]) -> Array:
    """Praxis's array, for logits of this shape: B, N, T and S."""
    batch, heads, q_len, kv_len = shape
    allowed = mask.to_dense(q_len, kv_len, batch=batch, heads=heads)
    return _additive(jnp.broadcast_to(allowed, (batch, *allowed.shape[1:])))


def _additive(allowed: Any, dtype: Any = jnp.float32) -> Array:
    return jnp.where(allowed, jnp.zeros((), dtype), py_utils.get_large_negative_number(dtype))
