"""`Inputs`, which holds a caller's arrays, and the checks that bring them to one form.

The plain function and the layers share these checks, and so give the same errors.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from praxis_cudnn_attn.attention import backends, distance
from praxis_cudnn_attn.attention.common import meshes
from praxis_cudnn_attn.attention.distance import DistanceBias
from praxis_cudnn_attn.attention.kv_cache import EIGHT_BIT_DTYPES, Cache
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.options import Options
from praxis_cudnn_attn.attention.types import check_finite

_FLOAT16_EXPONENT = 15  # numbers up to 2¹⁵ are safely finite


class Inputs(NamedTuple):
    """The arrays of one call, in the caller's own dtypes and head sizes."""

    query: Float[Array, "B T N H"]
    key: Float[Array, "B S K H"]
    value: Float[Array, "B S K V"]  # None in a latent cache
    bias: Float[Array, "#B #N #T #S"] | DistanceBias | None = None
    extra_logit: Any = None  # a number, or one for each head
    cache: Cache = Cache()

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The shape of the logits: B, N, T and S."""
        batch, q_len, kv_len = self.cache.extent(self.query, self.key)
        return batch, self.query.shape[2], q_len, kv_len

    @property
    def value_size(self) -> int:
        """V, the size of a value's head."""
        return self.cache.value_size or self.value.shape[3]

    @property
    def dtype(self) -> Any:
        """The dtype to which the queries, keys and values promote. A cache of 8 bits has no say."""
        arrays = jax.tree.leaves((self.query, self.key, self.value))
        return jnp.result_type(*(array for array in arrays if array.dtype.itemsize > 1))

    @property
    def explicit_sharding(self) -> NamedSharding | None:
        """The sharding of the output on a mesh with explicit axes, or None on any other.

        It is the sharding of the queries. Where they leave the rows or the heads unsharded, the
        sharding of the keys applies, as it would in a matrix product.
        """
        query_sharding = meshes.explicit_sharding(self.query)
        key_sharding = meshes.explicit_sharding(self.key)
        if key_sharding is None:
            return query_sharding

        spec = [None] * 4 if query_sharding is None else list(query_sharding.spec)
        has_the_same_rows = self.cache.page_table is None and self.cache.query_starts is None
        common_axes = (0, 2) if has_the_same_rows else (2,)
        for axis in common_axes:
            wanted = set(jax.tree.leaves(key_sharding.spec[axis]))
            if spec[axis] is None and wanted.isdisjoint(jax.tree.leaves(spec)):
                spec[axis] = key_sharding.spec[axis]
        return key_sharding.update(spec=jax.P(*spec))


def kernel_dtype(inputs: Inputs, options: Options) -> Any:
    """Returns the dtype in which a backend gets the queries."""
    if options.attention_dtype is None:
        return inputs.dtype
    return jnp.dtype(options.attention_dtype)


def with_four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Puts axes of size 1 in front of a shape that has fewer than four, as broadcasting does."""
    return (1,) * (4 - len(shape)) + shape


def check_and_normalise(inputs: Inputs) -> Inputs:
    """Returns the inputs in one form, and raises if their shapes or dtypes do not fit together.

    Afterwards a bias array and a cache's scales have four axes, and an extra logit has an entry for
    each head.
    """
    cache = inputs.cache
    query = _float_array("query", inputs.query)
    key = _cache_array("key", inputs.key, cache.key_scale)
    if cache.value_size:  # a latent cache, whose keys hold the values
        value = inputs.value
        _check_shapes(query, key, key, cache)
    else:
        value = _cache_array("value", inputs.value, cache.value_scale)
        _check_shapes(query, key, value, cache)

    without_bias = Inputs(
        query,
        key,
        value,
        extra_logit=_checked_extra_logit(inputs.extra_logit, heads=query.shape[2]),
        cache=_checked_cache(cache, query, key),
    )
    return without_bias._replace(bias=_checked_bias(inputs.bias, without_bias.shape))


def _check_shapes(query: Array, key: Array, value: Array, cache: Cache) -> None:
    got = f"got query {query.shape}, key {key.shape} and value {value.shape}"
    is_paged = cache.page_table is not None
    shapes_agree = (
        query.ndim == key.ndim == value.ndim == 4
        and query.shape[3] == key.shape[3]
        and key.shape[:3] == value.shape[:3]
        and (is_paged or cache.extent(query, key)[0] == key.shape[0])
    )
    if not shapes_agree:
        rows = "pages,page_size" if is_paged else "B,S"
        queries = "[B,T,N,H]" if cache.query_starts is None else "[tokens,N,H] with B+1 starts"
        raise ValueError(
            f"Expected query {queries}, key [{rows},K,H] and value [{rows},K,V]; {got}."
        )
    if key.shape[2] == 0 or query.shape[2] % key.shape[2]:
        raise ValueError(
            f"Expected the key heads K to divide the query heads N; {got}. Give the keys and "
            "values one head, N heads, or a number between that divides N."
        )


def _cache_array(name: str, argument: Any, scale: Any) -> Array:
    """Returns the keys or the values as an array. With a scale, they may have 8 bits."""
    array = jnp.asarray(argument)
    if array.dtype.name not in EIGHT_BIT_DTYPES:
        return _float_array(name, array)
    if scale is None:
        raise ValueError(
            f"Expected a {name}_scale for a {name} of 8 bits, got {array.dtype} and none. Pass "
            f"{name}_scale=1 if the numbers need no scaling."
        )
    return array


def _float_array(name: str, argument: Any) -> Array:
    """Returns the argument as an array, and raises unless it holds floats of 16 bits or more."""
    array = jnp.asarray(argument)
    if array.dtype.itemsize < 2 and array.dtype != bool:
        message = (
            f"Expected a floating-point {name} of 16 bits or more, got {array.dtype}. "
            "Cast it to bfloat16."
        )
        if name in ("key", "value"):
            message += f" A cache may also be {', '.join(EIGHT_BIT_DTYPES)}."
        raise ValueError(message)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"Expected a floating-point {name}, got {array.dtype}. Cast it.")
    return array


def _broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Returns whether `shape` has the axes of `target`, each of the same size or of size 1."""
    if len(shape) != len(target):
        return False
    return all(size in (1, full) for size, full in zip(shape, target, strict=True))


def _checked_bias(
    bias: Any, logits_shape: tuple[int, int, int, int]
) -> Array | DistanceBias | None:
    if isinstance(bias, Mask):
        raise TypeError("Expected an array or a DistanceBias as the bias, got a Mask. Pass mask=.")
    if bias is None:
        return None
    if isinstance(bias, DistanceBias):
        return distance.check_and_convert(bias, *logits_shape)
    bias = _float_array("bias", bias)
    shape = with_four_axes(bias.shape)
    if not _broadcasts_to(shape, logits_shape):
        raise ValueError(
            f"Expected a bias that broadcasts to [B,N,T,S] = {logits_shape}, got {bias.shape}."
        )
    return bias.reshape(shape)


def _checked_extra_logit(extra_logit: Any, heads: int) -> Array | np.ndarray | None:
    """Returns an extra logit for each head, or None if there is none.

    The result is a NumPy array only if it is known to be finite. `AttentionPlan` relies on that.
    """
    if extra_logit is None:
        return None
    if not isinstance(extra_logit, jax.Array) and np.ndim(extra_logit) == 0:
        if extra_logit == -np.inf:
            return None
        check_finite("extra_logit", float(extra_logit))

    array = jnp.asarray(extra_logit)
    if array.shape not in ((), (1,), (heads,)):
        raise ValueError(
            f"Expected extra_logit to be a number, or one for each of {heads} heads, "
            f"got {array.shape}."
        )
    dtype = jnp.promote_types(array.dtype, jnp.float32)
    is_known = isinstance(extra_logit, (int, float, np.generic, np.ndarray))
    if is_known and np.isfinite(extra_logit).all():
        return np.full(heads, extra_logit, dtype)
    return jnp.broadcast_to(array.astype(dtype), heads)


def cache_from_arguments(query: Array, key: Array, value: Any, serving: dict[str, Any]) -> Cache:
    """Builds a `Cache` from the plain function's arguments for serving.

    It checks `value_size` and `query_starts`. `check_and_normalise` does the rest, once the arrays
    have four axes.

    Args:
      query: The queries, in the shape that the user gave them.
      key: The keys, likewise.
      value: The values, or None for a latent cache.
      serving: The function's arguments that are named like fields of `Cache`.
    """
    size = serving["value_size"]
    if (value is None) != (size is not None):
        raise ValueError(
            "Expected either values, or value=None with a value_size, got "
            f"{'neither' if size is None else 'both'}. With value_size=V, the values are the first "
            "V numbers of each key."
        )
    if size is not None:
        if not (isinstance(size, (int, np.integer)) and 0 < size <= key.shape[-1]):
            raise ValueError(f"Expected a value_size from 1 to {key.shape[-1]}, got {size!r}.")
        if serving["value_scale"] is not None:
            raise ValueError(
                "Expected no value_scale with value_size, since key_scale serves both."
            )
        size = int(size)

    starts = serving["query_starts"]
    if starts is not None:
        starts = _checked_query_starts(starts, query)
    return dataclasses.replace(Cache(**serving), value_size=size, query_starts=starts)


def _checked_cache(cache: Cache, query: Array, key: Array) -> Cache:
    """Checks the cache's scales and page table against the queries and keys, of four axes each."""
    changes: dict[str, Any] = {}
    if cache.key_scale is not None:
        changes["key_scale"] = _checked_cache_scale("key_scale", cache.key_scale, key)
    if cache.value_scale is not None:
        changes["value_scale"] = _checked_cache_scale("value_scale", cache.value_scale, key)
    if cache.page_table is not None:
        batch = query.shape[0] if cache.query_starts is None else len(cache.query_starts) - 1
        changes["page_table"] = _checked_page_table(cache.page_table, batch, key)
    return dataclasses.replace(cache, **changes)


def _checked_cache_scale(name: str, argument: Any, key: Array) -> Array:
    scale = jnp.asarray(argument)
    shape = with_four_axes(scale.shape)
    full_shape = (*key.shape[:3], 1)
    if not _broadcasts_to(shape, full_shape):
        raise ValueError(
            f"Expected {name} to be a number, or to broadcast to {full_shape}, got {scale.shape}. "
            "Its last axis has size 1, so for one number a head pass `scale[:, None]`."
        )
    return scale.astype(jnp.float32).reshape(shape)


def _checked_page_table(page_table: Any, batch: int, key: Array) -> Array:
    table = _jax_or_numpy_array(page_table)
    if table.ndim != 2 or table.shape[0] != batch or not jnp.issubdtype(table.dtype, jnp.integer):
        raise ValueError(
            f"Expected page_table to hold integers of shape [B, pages a row] with B = {batch}, "
            f"got {table.dtype} {table.shape}. List each row's pages in order."
        )
    page_count = key.shape[0]
    if page_count == 0:
        raise ValueError(f"Expected at least one page, got keys of shape {key.shape}.")
    if np.can_cast(table.dtype, np.int32):  # nothing can wrap, and the kernels clamp the entries
        return jnp.asarray(table, jnp.int32)
    return _clip_to_int32(table, page_count - 1)


def _checked_query_starts(query_starts: Any, query: Array) -> Array:
    starts = _jax_or_numpy_array(query_starts)
    if query.ndim != 3 or starts.ndim != 1 or len(starts) < 2 or starts.dtype.kind not in "iu":
        raise ValueError(
            "Expected query_starts to hold B+1 integers, beside a query of shape [tokens,N,H], got "
            f"{starts.dtype} {starts.shape} and {query.shape}. Row b has the tokens from "
            "query_starts[b] up to the next start."
        )
    tokens = query.shape[0]
    if not isinstance(starts, jax.core.Tracer) and getattr(starts, "is_fully_addressable", True):
        known = np.asarray(starts).tolist()
        if known != sorted(known) or known[0] < 0 or known[-1] > tokens:
            raise ValueError(
                f"Expected query_starts that never decrease, from 0 to at most {tokens} tokens, "
                f"got {known}. Pass 0 and then the running sum of the rows' lengths."
            )
    # Traced starts cannot be checked. Forcing them into range and into order keeps every kernel
    # from reading outside the queries.
    return lax.cummax(_clip_to_int32(starts, tokens))


def _jax_or_numpy_array(argument: Any) -> Any:
    """Returns an array. It is NumPy's, which keeps all 64 bits, unless a part is JAX's already."""
    has_jax_arrays = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(argument))
    return jnp.asarray(argument) if has_jax_arrays else np.asarray(argument)


def _clip_to_int32(integers: Any, highest: int) -> Array:
    """Clips integers to the range from 0 to `highest`, and then casts them to int32.

    A cast alone could wrap a large number round to one that looks valid.
    """
    highest = min(highest, jnp.iinfo(integers.dtype).max)
    return jnp.asarray(integers.clip(0, highest), jnp.int32)


def with_constant_scale(inputs: Inputs, scale: Any, options: Options) -> tuple[Inputs, Any]:
    """Returns inputs and a constant scale that give the same logits as `inputs` and `scale`.

    Kernels take only a constant, so a traced scale goes into the queries, whose dtype may widen.
    A scale of None means 1/√H.
    """
    if scale is None:
        return inputs, 1 / math.sqrt(max(inputs.query.shape[3], 1))
    shape = jnp.asarray(scale).shape
    if math.prod(shape) != 1:
        raise ValueError(
            f"Expected scale to be one number, got an array of shape {shape}. For a scale for each "
            "head, multiply the queries by `scale[:, None]`, and pass scale=1."
        )
    if isinstance(scale, jax.core.Tracer):
        return _scale_queries(inputs, scale, options), 1.0
    return inputs, scale.item() if hasattr(scale, "item") else scale


def _scale_queries(inputs: Inputs, scale: Any, options: Options) -> Inputs:
    """Multiplies the queries by a traced scale.

    The product may overflow float16, although the logits fit in float32. So a float16 call is
    widened to float32 if its options allow. Otherwise the excess moves to the keys.
    """
    dtype = inputs.dtype
    wide = jnp.promote_types(dtype, jnp.float32)
    query = inputs.query.astype(wide) * scale.reshape(()).astype(wide)
    key = inputs.key
    if kernel_dtype(inputs, options) == jnp.float16:
        if _may_run_in_float32(options):
            return inputs._replace(query=query)
        excess = _excess_over_float16(query)
        is_served = inputs.cache.page_table is not None or any(inputs.cache.serving)
        if not is_served:  # scaling a server's keys would copy its whole cache
            query = query / excess
            key = (key * excess).astype(dtype)
    return inputs._replace(query=query.astype(dtype), key=key)


def _may_run_in_float32(options: Options) -> bool:
    """Returns whether the options ask for no dtype, and for no backend that lacks float32."""
    dtypes = None if options.backend == "auto" else backends.get(options.backend).dtypes
    return options.attention_dtype is None and (dtypes is None or "float32" in dtypes)


def _excess_over_float16(query: Array) -> Array:
    """Returns for each row the power of 2 by which its queries are too large for float16, or 1."""
    magnitudes = jnp.where(jnp.isfinite(query), jnp.abs(jax.lax.stop_gradient(query)), 0)
    _, exponent = jnp.frexp(magnitudes.max(axis=(1, 2, 3), keepdims=True, initial=0))
    return (1 << jnp.clip(exponent - _FLOAT16_EXPONENT, 0, 30)).astype(query.dtype)
