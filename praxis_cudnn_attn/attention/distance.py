"""`DistanceBias`, its checks, and the function of one logit as which a kernel gets it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from praxis_cudnn_attn.attention.common.strictness import usual_promotion
from praxis_cudnn_attn.attention.functions import pairwise
from praxis_cudnn_attn.attention.functions.pairwise import look_up_with_broadcast


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class DistanceBias:
    """A bias that depends only on the distance from a query to a key, and needs no T×S array.

    With `d` the key's position minus the query's, head n's bias is

        table[n, buckets[clip(d, -R, R) + R]] - slopes[n] · |d|

    T5's relative bias is the first term, and ALiBi the second. Either may be left out, and both get
    gradients. Buckets must lie in the table, and positions and distances within 32 bits. That is
    checked unless they are traced, in which case a bucket is clipped and a distance wraps.

    Attributes:
      table: A bias for each head and bucket.
      buckets: The bucket of each distance from -R to R. By default, each distance has its own
        column of `table`.
      slopes: ALiBi's slope for each head.
      q_positions: The position of each query. By default they are 0, 1, 2 and so on, to which a
        call adds its mask's `q_offset`.
      kv_positions: The position of each key. By default they are 0, 1, 2 and so on.
    """

    table: Float[Array, "#N buckets"] | None = None
    buckets: Int[Array, " distances"] | None = None
    slopes: Float[Array, " #N"] | None = None
    q_positions: Int[Array, "#B T"] | None = None
    kv_positions: Int[Array, "#B S"] | None = None

    def __mul__(self, factor: float) -> "DistanceBias":
        """Returns the bias times a number, with its table and slopes in float32."""

        def multiply(part: Array | None) -> Array | None:
            return None if part is None else jnp.asarray(part, jnp.float32) * factor

        return dataclasses.replace(self, table=multiply(self.table), slopes=multiply(self.slopes))

    @usual_promotion()
    def to_dense(self, q_len: int, kv_len: int) -> Float32[Array, "#B #N T S"]:
        """Returns the same bias as a float32 array that broadcasts to `[B,N,T,S]`."""
        _check_known_integers(self)
        bias = DistanceBias(**_arrays_by_name(self))

        by_row = [part for part in (bias.q_positions, bias.kv_positions) if part is not None]
        batch = max((len(jnp.atleast_2d(part)) for part in by_row), default=1)
        by_head = [part for part in (bias.table, bias.slopes) if part is not None]
        heads = max((len(part) for part in by_head), default=1)

        indices = pairwise.Indices.from_shape((batch, heads, q_len, kv_len))
        dense: Array = pairwise.on_grid(as_function(bias), *indices)
        return dense


def _arrays_by_name(bias: DistanceBias) -> dict[str, Array]:
    """Returns the fields that are not None, as JAX arrays."""
    return {name: jnp.asarray(part) for name, part in vars(bias).items() if part is not None}


def as_function(bias: DistanceBias) -> Callable[[Array, Array, Array, Array], Array]:
    """Returns a function that gives the bias of one row, head, query and key."""

    def position(positions: Array | None, row: Array, index: Array) -> Array:
        if positions is None:
            return index
        return look_up_with_broadcast(jnp.atleast_2d(positions), row, index).astype(jnp.int32)

    def bias_at(row: Array, head: Array, query: Array, key: Array) -> Array:
        distance = position(bias.kv_positions, row, key) - position(bias.q_positions, row, query)
        parts = []
        if bias.table is not None:
            weights = look_up_with_broadcast(bias.table, head).astype(jnp.float32)
            parts.append(_look_up(weights, bias.buckets, distance))
        if bias.slopes is not None:
            slope = -look_up_with_broadcast(bias.slopes, head).astype(jnp.float32)
            parts.append(slope * jnp.abs(distance).astype(jnp.float32))
        return functools.reduce(jnp.add, parts) if parts else jnp.float32(0)

    return bias_at


def _look_up(weights: Array, buckets: Array | None, distance: Array) -> Array:
    """Returns the bias at one distance, from one head's row of the table."""
    distance_count = len(weights if buckets is None else buckets)  # 2R + 1
    index = distance + distance_count // 2
    if buckets is None:
        return _clipped_entry(weights, index)

    # The value comes from a table by distance, so that it takes one lookup and not two. The
    # gradient goes through both, to the buckets, since there are fewer of those to sum into.
    buckets = jnp.clip(buckets.astype(jnp.int32), 0, len(weights) - 1)
    by_distance = lax.stop_gradient(weights)[buckets]
    by_one_lookup = _clipped_entry(by_distance, index)
    by_two_lookups = _clipped_entry(weights, _clipped_entry(buckets, index))
    return _with_gradient_of(by_one_lookup, by_two_lookups)


def _clipped_entry(vector: Array, index: Array) -> Array:
    """Returns `vector[index]`, with the index clipped into range. A negative one does not wrap."""
    return lax.dynamic_index_in_dim(vector, index, keepdims=False, allow_negative_indices=False)


@jax.custom_jvp
def _with_gradient_of(value: Array, equal: Array) -> Array:
    """Returns `value`, with the derivative of `equal`, which is the same number."""
    return value


_with_gradient_of.defjvps(None, lambda tangent, *_: tangent)


def check_and_convert(
    bias: DistanceBias, batch: int, heads: int, q_len: int, kv_len: int
) -> DistanceBias:
    """Returns the bias with JAX arrays in its fields, and raises unless it fits these sizes."""
    arrays = _arrays_by_name(bias)
    has_table = "table" in arrays
    if not has_table and ("slopes" not in arrays or "buckets" in arrays):
        raise ValueError("Expected a DistanceBias with slopes, a table, or a table and buckets.")

    columns = arrays["table"].shape[-1:] if has_table else ()
    bucket_entries = arrays["buckets"].size if "buckets" in arrays else 0
    # For each field, its shape in words, and the shapes that it may have.
    expected: dict[str, tuple[str, list[tuple[int, ...]]]] = {
        "table": (f"[N,buckets] with N={heads}", [(1, *columns), (heads, *columns)]),
        "slopes": (f"[N] with N={heads}", [(1,), (heads,)]),
        "buckets": ("[2R+1]", [(bucket_entries,)]),
        "q_positions": (f"[B,T] = {batch, q_len}", [(1, q_len), (batch, q_len)]),
        "kv_positions": (f"[B,S] = {batch, kv_len}", [(1, kv_len), (batch, kv_len)]),
    }
    for name, array in arrays.items():
        words, shapes = expected[name]
        kind = jnp.floating if name in ("table", "slopes") else jnp.integer
        if array.shape not in shapes or not jnp.issubdtype(array.dtype, kind):
            raise ValueError(
                f"Expected DistanceBias.{name} to be {kind.__name__} and of shape "
                f"{words}, got {array.dtype} {array.shape}."
            )

    if has_table:
        distance_count = arrays.get("buckets", arrays["table"]).shape[-1]
        if distance_count % 2 == 0:
            raise ValueError(
                "Expected a DistanceBias for the distances from -R to R, which is an odd number, "
                f"got {distance_count}. Pass `buckets`, with an entry for each distance."
            )
    _check_known_integers(bias)
    return DistanceBias(**arrays)


def _check_known_integers(bias: DistanceBias) -> None:
    """Raises if a bucket or a position is out of range, as far as they are known when tracing."""
    bucket_extremes = () if bias.table is None else _known_extremes(bias.buckets)
    if bucket_extremes:
        lowest, highest = bucket_extremes
        count = jnp.asarray(bias.table).shape[-1]
        if lowest < 0 or highest >= count:
            raise ValueError(
                f"Expected DistanceBias.buckets from 0 to {count - 1}, since the table has {count} "
                f"columns, got {lowest} to {highest}. Widen the table, or clip the buckets."
            )

    positions = [*_known_extremes(bias.q_positions), *_known_extremes(bias.kv_positions)]
    lowest = min(positions, default=0)
    highest = max(positions, default=0)
    if max(-lowest, highest, highest - lowest) >= 2**31:
        raise ValueError(
            "Expected DistanceBias's positions, and the distances between them, to fit in int32, "
            f"got {lowest} to {highest}. Subtract the first position, or use a coarser unit."
        )


def _known_extremes(integers: Any) -> tuple[int, ...]:
    """Returns the least and the greatest, or () if there are none that can be read when tracing."""
    leaves = jax.tree.leaves(integers)
    if not leaves:
        return ()
    for leaf in leaves:
        if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True):
            return ()
    values = np.asarray(integers)
    return (int(values.min()), int(values.max())) if values.size else ()
