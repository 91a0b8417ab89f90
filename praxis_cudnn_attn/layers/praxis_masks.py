"""Translates between `Mask` and the arrays that Praxis passes for one.

Praxis's array is `[#B,1,#T,S]`. It holds 0 where a query may see a key, and a large negative number
where it may not.
"""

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
    """A `Mask` on its way through Praxis's own stacks and blocks. No user's class is given one.

    Attributes:
      lifted: The mask, with each `[B,L]` array held as `[B,1,1,L]`, so that the pipeline can shard
        and cut it as it would Praxis's array.
      dtype: The dtype of Praxis's array.
      lifted_analysis: The mask's analysis, if it has been made, with its arrays held the same way.
      is_final: Whether the mask already holds the padding and causality that the stack would add.
    """

    lifted: Mask
    dtype: Any = dataclasses.field(metadata={"static": True})
    lifted_analysis: Analysis | None = None
    is_final: bool = dataclasses.field(default=False, metadata={"static": True})
    ndim = 4  # The pipeline reads this and `shape`, to shard its arguments.

    @classmethod
    def from_mask(
        cls, mask: Mask, dtype: Any, analysis: Analysis | None = None, *, is_final: bool = False
    ) -> "CarriedMask":
        """Wraps a mask and its analysis. The mask must have arrays, which must all be `[B,L]`."""
        mask, analysis = jax.tree.map(lambda array: array[:, None, None], (mask, analysis))
        return cls(mask, jnp.dtype(dtype), analysis, is_final)

    @property
    def mask(self) -> Mask:
        """The mask, with its arrays as `[B,L]` again."""
        return _drop_lifted_axes(self.lifted)

    @property
    def analysis(self) -> Analysis | None:
        """The analysis, if there is one, with its arrays in their usual shapes."""
        return _drop_lifted_axes(self.lifted_analysis)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of Praxis's array. Its T is 1 if no array of the mask is indexed by query."""
        axes = masks.axes(self.lifted)
        shapes = {axes[name]: array.shape for name, array in masks.arrays(self.lifted).items()}
        *leading, _, kv_len = shapes["bs"] if "bs" in shapes else shapes["bt"]
        q_len = shapes["bt"][-1] if "bt" in shapes else 1
        return *leading, q_len, kv_len

    def to_array(self) -> Array:
        """Builds Praxis's array, in which a fused layer will recognise this mask."""
        allowed = self.mask.to_dense(*self.shape[2:])
        return self.recorded_for(_to_additive(allowed, self.dtype))

    def recorded_for(self, array: Array) -> Array:
        """Returns an array with the same values, in which a fused layer will recognise this mask.

        `array` must be Praxis's array for this mask.
        """
        is_t_by_s = array.shape[2] > 1
        if is_t_by_s:
            array = linearity.mark_array(array, "attention_mask")
        return origins.record(array, self)


def _drop_lifted_axes[T](lifted: T) -> T:
    """Removes the two axes of size 1 that a `CarriedMask` adds to each array of a pytree."""
    plain: T = jax.tree.map(lambda array: array[:, 0, 0], lifted)
    return plain


def carried_to_arrays(arguments: dict[str, Any]) -> dict[str, Array]:
    """Returns Praxis's array for each of these arguments that is a `CarriedMask`, by name."""
    return {
        name: value.to_array()
        for name, value in arguments.items()
        if isinstance(value, CarriedMask)
    }


def structure_of(mask: Any) -> CarriedMask | None:
    """Returns the `CarriedMask` that `mask` is, or from which this very array was built, if any."""
    if isinstance(mask, CarriedMask):
        return mask
    structure = origins.structure_of(mask)
    return structure if isinstance(structure, CarriedMask) else None


class LayerMask(NamedTuple):
    """A layer's `atten_mask`, with its analysis if the model has made one."""

    mask: Mask
    analysis: Analysis | None = None


def known_mask(mask: AttenMask) -> LayerMask | None:
    """Returns the structure of a layer's `atten_mask`, or None if its values must be read."""
    if isinstance(mask, Mask):
        return LayerMask(masks.with_arrays(mask))
    structure = structure_of(mask)
    if structure is None:
        return None
    # An array with one row for all queries is small, and fits any number of them, so it is read.
    is_array = structure is not mask
    if is_array and mask.shape[2] == 1:
        return None
    return LayerMask(structure.mask, structure.analysis)


def from_praxis(mask: AttenMask, query: Array, key: Array) -> LayerMask:
    """Reads an attention layer's `atten_mask`. An array of unknown structure gives a dense mask."""
    known = known_mask(mask)
    if known is not None:
        return known
    batch, q_len = query.shape[0], query.shape[1]
    return LayerMask(_from_array(mask, batch, q_len, kv_len=key.shape[1]))


def _from_array(mask: Any, batch: int, q_len: int, kv_len: int) -> Mask:
    """Checks the shape of Praxis's array, and returns it as a dense mask."""
    shape = mask.shape
    if (
        len(shape) != 4
        or shape[0] not in (1, batch)
        or shape[1] != 1
        or shape[2] not in (1, q_len)
        or shape[3] != kv_len
    ):
        raise ValueError(
            f"Expected atten_mask of shape [1 or B, 1, 1 or T, S] with B={batch}, T={q_len} and "
            f"S={kv_len}, got {shape}."
        )
    return Mask(dense=_to_boolean(mask))


def from_praxis_step(
    mask: Any, shape: tuple[int, int, int, int], *, is_added: bool
) -> tuple[Mask, Array | None]:
    """Reads the `atten_mask` of a step of decoding.

    Args:
      mask: Praxis's array for one token or for a chunk, or a structure that stands for one.
      shape: The shape of the step's logits: B, N, T and S.
      is_added: Whether the stock step adds the array to its logits, and does not just test it.

    Returns:
      The mask, and the array to add to the logits, or None if there is nothing to add.
    """
    if isinstance(mask, Mask):
        return masks.with_arrays(mask), None
    if isinstance(mask, CarriedMask):
        return mask.mask, None

    batch, heads, q_len, kv_len = shape
    lacks_query_axis = mask.ndim == 3 and q_len == 1
    array = jnp.asarray(mask[:, :, None] if lacks_query_axis else mask)
    if array.ndim != 4 or array.shape[2] not in (1, q_len) or array.shape[3] != kv_len:
        raise ValueError(
            f"Expected atten_mask of shape [1 or B, 1, S] for one token, or [1 or B, 1, T, S] for "
            f"a chunk, with B={batch}, T={q_len} and S={kv_len}, got {mask.shape}."
        )
    if array.shape[0] not in (1, batch):  # It has the cache's rows, which samples share.
        array = jnp.repeat(array, batch // array.shape[0], axis=0)
    if array.shape[1] not in (1, heads):  # It has the heads of one group.
        array = jnp.tile(array, (1, heads // array.shape[1], 1, 1))

    allowed = _to_boolean(array)
    added = widen_float16(array) if is_added else None
    return Mask(dense=allowed), added


def _to_boolean(mask: Array) -> Array:
    """Returns True where Praxis's array lets a query see a key."""
    if mask.dtype == bool:
        raise ValueError(
            "Expected atten_mask to hide keys with large negative numbers, got booleans, which "
            "stock Praxis ignores. Build it with the functions in praxis.layers.attentions."
        )
    allowed: Array = widen_float16(mask) >= py_utils.get_large_negative_number(jnp.float32) / 2
    return allowed


def widen_float16(mask: Array) -> Array:
    """Rebuilds a float16 mask in float32, and returns any other unchanged.

    Praxis compares a mask with a threshold for float32, which no finite float16 reaches.
    """
    if mask.dtype != jnp.float16:
        return mask
    return _to_additive(mask >= py_utils.get_large_negative_number(jnp.float16) / 2)


def to_praxis(mask: Any, query: Array, key: Array) -> Array:
    """Returns the array that a stock layer takes as `atten_mask`, for a mask in any form."""
    known = known_mask(mask)
    if known is None:
        return widen_float16(mask)
    batch, q_len, heads = query.shape[:3]
    return to_array(known.mask, (batch, heads, q_len, key.shape[1]))


def to_array(mask: Mask, shape: tuple[int, int, int, int]) -> Array:
    """Builds Praxis's array from a `Mask`, for logits of this shape: B, N, T and S."""
    batch, heads, q_len, kv_len = shape
    allowed = mask.to_dense(q_len, kv_len, batch=batch, heads=heads)
    return _to_additive(jnp.broadcast_to(allowed, (batch, *allowed.shape[1:])))


def _to_additive(allowed: Any, dtype: Any = jnp.float32) -> Array:
    """Returns 0 where `allowed` is True, and Praxis's large negative number elsewhere."""
    return jnp.where(allowed, jnp.zeros((), dtype), py_utils.get_large_negative_number(dtype))
