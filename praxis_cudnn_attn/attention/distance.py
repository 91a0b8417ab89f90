"""A bias that depends only on how far a key is from its query, and so needs no T×S array."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int, Int32

from praxis_cudnn_attn.attention.strictness import usual_promotion

# For each row and head: a bias for each bucket, and then the slope.
type Weights = Float32[Array, "B N buckets+1"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class DistanceBias:
    """With `d` the key's position minus the query's, head n's bias is

        table[n, buckets[clip(d, -R, R) + R]] - slopes[n] · |d|

    T5's relative bias is the first term, and ALiBi the second. Either may be left out, and both get
    gradients. Buckets must lie in the table, and positions and distances within 32 bits. That is
    checked unless they are traced, in which case a bucket is clipped and a distance wraps.

    Attributes:
      table: A bias for each head and bucket.
      buckets: The bucket of each distance from -R to R. By default, each has its own.
      slopes: One for each head.
      q_positions: By default 0, 1, 2 and so on. A call adds its mask's `q_offset` to that default.
      kv_positions: By default 0, 1, 2 and so on.
    """

    table: Float[Array, "#N buckets"] | None = None
    buckets: Int[Array, " 2R+1"] | None = None
    slopes: Float[Array, " #N"] | None = None
    q_positions: Int[Array, "#B T"] | None = None
    kv_positions: Int[Array, "#B S"] | None = None

    def __mul__(self, factor: float) -> "DistanceBias":
        table, slopes = (
            None if part is None else jnp.asarray(part, jnp.float32) * factor
            for part in (self.table, self.slopes)
        )
        return dataclasses.replace(self, table=table, slopes=slopes)

    @usual_promotion()
    def to_dense(self, q_len: int, kv_len: int) -> Float32[Array, "#B #N T S"]:
        """The same bias as an array."""
        _check_known_integers(self)
        weights, distances = _with_defaults(self, q_len, kv_len)
        return distances.dense(weights)


class Terms(NamedTuple):
    """Which terms a call's bias has."""

    table: bool
    slopes: bool
    buckets: int = 0  # how many the table has

    @classmethod
    def of(cls, bias: DistanceBias) -> "Terms":
        buckets = 0 if bias.table is None else bias.table.shape[1]
        return cls(bias.table is not None, bias.slopes is not None, buckets)


class Distances(NamedTuple):
    """What a kernel needs of a `DistanceBias` besides its `Weights`."""

    buckets: Int32[Array, "B 2R+1"]
    queries: Int32[Array, "B T"]  # their positions
    keys: Int32[Array, "B S"]

    def dense(self, weights: Weights) -> Float32[Array, "#B #N T S"]:
        reach = self.buckets.shape[1] // 2
        distance = self.keys[:, None, :] - self.queries[:, :, None]
        by_distance = jnp.take_along_axis(weights, self.buckets[:, None], axis=2, mode="clip")
        place = (jnp.clip(distance, -reach, reach) + reach).reshape(distance.shape[0], 1, -1)
        looked_up = jnp.take_along_axis(by_distance, place, axis=2, mode="clip")
        looked_up = looked_up.reshape(*looked_up.shape[:2], *distance.shape[1:])
        return looked_up - weights[..., -1:, None] * jnp.abs(distance[:, None]).astype(jnp.float32)

    def of_tile(
        self, q_start: Array | int, q_len: int, kv_start: Array | int, kv_len: int
    ) -> "Distances":
        return self._replace(
            queries=jax.lax.dynamic_slice_in_dim(self.queries, q_start, q_len, 1),
            keys=jax.lax.dynamic_slice_in_dim(self.keys, kv_start, kv_len, 1),
        )


def checked(bias: DistanceBias, batch: int, heads: int, q_len: int, kv_len: int) -> DistanceBias:
    """The bias, with JAX arrays. Raises if it does not fit these sizes."""
    given = {name: jnp.asarray(part) for name, part in vars(bias).items() if part is not None}
    if not given.keys() & {"table", "slopes"} or ("buckets" in given and "table" not in given):
        raise ValueError("Expected a DistanceBias with slopes, a table, or a table and buckets.")
    last = given["table"].shape[-1:] if "table" in given else ()
    shapes: dict[str, tuple[str, list[tuple[int, ...]]]] = {
        "table": (f"[N,buckets] with N={heads}", [(1, *last), (heads, *last)]),
        "slopes": (f"[N] with N={heads}", [(1,), (heads,)]),
        "buckets": ("[2R+1]", [(given["buckets"].size,)] if "buckets" in given else []),
        "q_positions": (f"[B,T] = {batch, q_len}", [(1, q_len), (batch, q_len)]),
        "kv_positions": (f"[B,S] = {batch, kv_len}", [(1, kv_len), (batch, kv_len)]),
    }
    for name, array in given.items():
        kind = jnp.floating if name in ("table", "slopes") else jnp.integer
        if array.shape not in shapes[name][1] or not jnp.issubdtype(array.dtype, kind):
            raise ValueError(
                f"Expected DistanceBias.{name} to be {kind.__name__} and of shape "
                f"{shapes[name][0]}, got {array.dtype} {array.shape}."
            )
    if "table" in given and (count := given.get("buckets", given["table"]).shape[-1]) % 2 == 0:
        raise ValueError(
            f"Expected a DistanceBias for the distances from -R to R, which is an odd number, got "
            f"{count}. Pass `buckets`, with an entry for each distance."
        )
    _check_known_integers(bias)
    return DistanceBias(**given)


def _check_known_integers(bias: DistanceBias) -> None:
    if bias.table is not None and (buckets := _known_extremes(bias.buckets)):
        count = jnp.asarray(bias.table).shape[-1]
        if buckets[0] < 0 or buckets[1] >= count:
            raise ValueError(
                f"Expected DistanceBias.buckets from 0 to {count - 1}, since the table has {count} "
                f"columns, got {buckets[0]} to {buckets[1]}. Widen the table, or clip the buckets."
            )
    positions = [*_known_extremes(bias.q_positions), *_known_extremes(bias.kv_positions)]
    lowest, highest = min(positions, default=0), max(positions, default=0)
    if max(-lowest, highest, highest - lowest) >= 2**31:
        raise ValueError(
            "Expected DistanceBias's positions, and the distances between them, to fit in int32, "
            f"got {lowest} to {highest}. Subtract the first position, or use a coarser unit."
        )


def _known_extremes(integers: Any) -> tuple[int, ...]:
    """The least and the greatest, or nothing if this process cannot read them when tracing."""
    leaves = jax.tree.leaves(integers)
    if not leaves or any(
        isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True)
        for leaf in leaves
    ):
        return ()
    values = np.asarray(integers)
    return (int(values.min()), int(values.max())) if values.size else ()


def for_kernel(bias: DistanceBias, shape: tuple[int, int, int, int]) -> tuple[Weights, Distances]:
    """Every array is full along the batch and the heads. `shape` is `(B, N, T, S)`."""
    batch, heads, q_len, kv_len = shape
    weights, distances = _with_defaults(bias, q_len, kv_len)
    by_row = (jnp.broadcast_to(array, (batch, array.shape[1])) for array in distances)
    return jnp.broadcast_to(weights, (batch, heads, weights.shape[2])), Distances(*by_row)


def _with_defaults(bias: DistanceBias, q_len: int, kv_len: int) -> tuple[Array, Distances]:
    table = jnp.asarray([[0]] if bias.table is None else bias.table, jnp.float32)
    slopes = jnp.asarray([0] if bias.slopes is None else bias.slopes, jnp.float32)
    heads, count = max(len(table), len(slopes)), table.shape[1]
    columns = jnp.broadcast_to(table, (heads, count)), jnp.broadcast_to(slopes[:, None], (heads, 1))

    def or_counting(given: Array | None, size: int) -> Array:
        return jnp.atleast_2d(jnp.arange(size) if given is None else given).astype(jnp.int32)

    distances = Distances(
        jnp.clip(or_counting(bias.buckets, count), 0, count - 1),
        or_counting(bias.q_positions, q_len),
        or_counting(bias.kv_positions, kv_len),
    )
    return jnp.concatenate(columns, axis=1)[None], distances
