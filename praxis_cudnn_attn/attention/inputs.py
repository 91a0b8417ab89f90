"""A caller's arrays, checked and brought to one form."""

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
    query: Float[Array, "B T N H"]
    key: Float[Array, "B S K H"]
    value: Float[Array, "B S K V"]
    bias: Float[Array, "#B #N #T #S"] | DistanceBias | None = None
    extra_logit: Any = None  # a number, or one for each head
    cache: Cache = Cache()

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """That of the logits: B, N, T and S."""
        batch, q_len, kv_len = self.cache.sizes(self.query, self.key)
        return batch, self.query.shape[2], q_len, kv_len

    @property
    def value_size(self) -> int:
        return self.cache.value_size or self.value.shape[3]

    @property
    def dtype(self) -> Any:
        """That of the output."""
        rows = jax.tree.leaves((self.query, self.key, self.value))
        return jnp.result_type(*(one for one in rows if one.dtype.itemsize > 1))

    @property
    def explicit_sharding(self) -> NamedSharding | None:
        """That of the output, on a mesh with explicit axes.

        It is the queries'. As in a product, the keys' counts for the rows or heads that they
        leave whole.
        """
        queries, keys = meshes.explicit_sharding(self.query), meshes.explicit_sharding(self.key)
        if keys is None:
            return queries
        spec = list(queries.spec if queries else [None] * 4)
        has_the_same_rows = self.cache.page_table is None and self.cache.query_starts is None
        for axis in (0, 2) if has_the_same_rows else (2,):
            is_free = not set(jax.tree.leaves(keys.spec[axis])) & set(jax.tree.leaves(spec))
            if spec[axis] is None and is_free:
                spec[axis] = keys.spec[axis]
        return keys.update(spec=jax.P(*spec))


def checked(inputs: Inputs) -> Inputs:
    """JAX arrays, with four axes to a bias, and an extra logit for each head."""
    cache, query = inputs.cache, _floats("query", inputs.query)
    key = _cached("key", inputs.key, cache.key_scale)
    value = key if cache.value_size else _cached("value", inputs.value, cache.value_scale)
    shapes = f"got query {query.shape}, key {key.shape} and value {value.shape}"
    is_paged = cache.page_table is not None
    if not (
        query.ndim == key.ndim == value.ndim == 4
        and query.shape[3] == key.shape[3]
        and key.shape[:3] == value.shape[:3]
        and (is_paged or cache.sizes(query, key)[0] == key.shape[0])
    ):
        rows = "pages,page_size" if is_paged else "B,S"
        queries = "[B,T,N,H]" if cache.query_starts is None else "[tokens,N,H] with B+1 starts"
        raise ValueError(
            f"Expected query {queries}, key [{rows},K,H] and value [{rows},K,V]; {shapes}."
        )
    heads = query.shape[2]
    if key.shape[2] == 0 or heads % key.shape[2]:
        raise ValueError(
            f"Expected the key heads K to divide the query heads N; {shapes}. Give the keys and "
            "values one head, N heads, or a number between that divides N."
        )
    found = Inputs(
        query,
        key,
        inputs.value if cache.value_size else value,
        extra_logit=_extra_logit(inputs.extra_logit, heads),
        cache=_fitted_cache(cache, query, key),
    )
    return found._replace(bias=_bias(inputs.bias, found.shape))


def _cached(name: str, given: Any, scale: Any) -> Array:
    array = jnp.asarray(given)
    if array.dtype.name not in EIGHT_BIT_DTYPES:
        return _floats(name, array)
    if scale is None:
        raise ValueError(
            f"Expected a {name}_scale for a {name} of 8 bits, got {array.dtype} and none. Pass "
            f"{name}_scale=1 if the numbers need no scaling."
        )
    return array


def _floats(name: str, given: Any) -> Array:
    array = jnp.asarray(given)
    if array.dtype.itemsize < 2 and array.dtype != bool:
        note = f" A cache may also be {', '.join(EIGHT_BIT_DTYPES)}." * (name in ("key", "value"))
        raise ValueError(
            f"Expected a floating-point {name} of 16 bits or more, got {array.dtype}. "
            f"Cast it to bfloat16.{note}"
        )
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"Expected a floating-point {name}, got {array.dtype}. Cast it.")
    return array


def _bias(bias: Any, full: tuple[int, int, int, int]) -> Array | DistanceBias | None:
    if isinstance(bias, Mask):
        raise TypeError("Expected an array or a DistanceBias as the bias, got a Mask. Pass mask=.")
    if bias is None:
        return None
    if isinstance(bias, DistanceBias):
        return distance.checked(bias, *full)
    bias = _floats("bias", bias)
    shape = (1,) * (4 - bias.ndim) + bias.shape
    if len(shape) > 4 or any(size not in (1, most) for size, most in zip(shape, full, strict=True)):
        raise ValueError(
            f"Expected a bias that broadcasts to [B,N,T,S] = {full}, got {bias.shape}."
        )
    return bias.reshape(shape)


def _extra_logit(given: Any, heads: int) -> Array | np.ndarray | None:
    """Finite numbers that are known when tracing stay in NumPy, which marks them as finite."""
    if given is None:
        return None
    if not isinstance(given, jax.Array) and np.ndim(given) == 0:
        if given == -np.inf:
            return None
        check_finite("extra_logit", float(given))
    array = jnp.asarray(given)
    if array.shape not in ((), (1,), (heads,)):
        raise ValueError(
            f"Expected extra_logit to be a number, or one for each of {heads} heads, "
            f"got {array.shape}."
        )
    dtype = jnp.promote_types(array.dtype, jnp.float32)
    if isinstance(given, (int, float, np.generic, np.ndarray)) and np.isfinite(given).all():
        return np.full(heads, given, dtype)
    return jnp.broadcast_to(array.astype(dtype), heads)


def cache_from_arguments(query: Array, key: Array, value: Any, given: dict[str, Any]) -> Cache:
    """`given` has the function's arguments that are named like the fields of `Cache`."""
    size, starts = given["value_size"], given["query_starts"]
    if (value is None) != (size is not None):
        raise ValueError(
            "Expected either values, or value=None with a value_size, got "
            f"{'neither' if size is None else 'both'}. With value_size=V, the values are the first "
            "V numbers of each key."
        )
    if size is not None and not (isinstance(size, (int, np.integer)) and 0 < size <= key.shape[-1]):
        raise ValueError(f"Expected a value_size from 1 to {key.shape[-1]}, got {size!r}.")
    if size is not None and given["value_scale"] is not None:
        raise ValueError("Expected no value_scale with value_size, since key_scale serves both.")
    if starts is not None:
        given = given | {"query_starts": _starts(starts, query)}
    return dataclasses.replace(Cache(**given), value_size=None if size is None else int(size))


def _fitted_cache(cache: Cache, query: Array, key: Array) -> Cache:
    """Raises if it does not fit these four-axis arrays."""
    changes = {
        name: _scale(name, scale, key)
        for name in ("key_scale", "value_scale")
        if (scale := getattr(cache, name)) is not None
    }
    if cache.page_table is not None:
        batch = query.shape[0] if cache.query_starts is None else len(cache.query_starts) - 1
        changes["page_table"] = _page_table(cache.page_table, batch, key)
    return dataclasses.replace(cache, **changes)  # type: ignore[arg-type]


def _as_array(given: Any) -> Any:
    """What is known stays in NumPy, which keeps all 64 bits."""
    is_jax_s = any(isinstance(one, jax.Array) for one in jax.tree.leaves(given))
    return jnp.asarray(given) if is_jax_s else np.asarray(given)


def _within(integers: Any, highest: int) -> Array:
    """A number that wrapped on its way to int32 would pass for another."""
    return jnp.asarray(integers.clip(0, min(highest, jnp.iinfo(integers.dtype).max)), jnp.int32)


def _page_table(given: Any, batch: int, key: Array) -> Array:
    table = _as_array(given)
    if table.ndim != 2 or table.shape[0] != batch or not jnp.issubdtype(table.dtype, jnp.integer):
        raise ValueError(
            f"Expected page_table to hold integers of shape [B, pages a row] with B = {batch}, "
            f"got {table.dtype} {table.shape}. List each row's pages in order."
        )
    if key.shape[0] == 0:
        raise ValueError(f"Expected at least one page, got keys of shape {key.shape}.")
    if np.can_cast(table.dtype, np.int32):  # the kernels clamp it
        return jnp.asarray(table, jnp.int32)
    return _within(table, key.shape[0] - 1)


def _scale(name: str, given: Any, key: Array) -> Array:
    scale, most = jnp.asarray(given), (*key.shape[:3], 1)
    shape = (1,) * (4 - scale.ndim) + scale.shape
    if len(shape) > 4 or any(size not in (1, full) for size, full in zip(shape, most, strict=True)):
        raise ValueError(
            f"Expected {name} to be a number, or to broadcast to {most}, got {scale.shape}. "
            "Its last axis has size 1, so for one number a head pass `scale[:, None]`."
        )
    return scale.astype(jnp.float32).reshape(shape)


def _starts(given: Any, query: Array) -> Array:
    starts = _as_array(given)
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
    # So whatever traced starts hold, no kernel reads outside the queries.
    return lax.cummax(_within(starts, tokens))


def with_constant_scale(inputs: Inputs, scale: Any, options: Options) -> tuple[Inputs, Any]:
    """Returns inputs and a constant scale that give the same logits.

    Kernels take only a constant, so a traced scale goes into the queries, whose dtype may widen.
    """
    if scale is None:
        return inputs, 1 / math.sqrt(max(inputs.query.shape[3], 1))
    if math.prod(shape := jnp.shape(jnp.asarray(scale))) != 1:
        raise ValueError(
            f"Expected scale to be one number, got an array of shape {shape}. For a scale for each "
            "head, multiply the queries by `scale[:, None]`, and pass scale=1."
        )
    if not isinstance(scale, jax.core.Tracer):
        return inputs, scale.item() if hasattr(scale, "item") else scale

    dtype = inputs.dtype
    kernel_dtype = dtype if options.attention_dtype is None else jnp.dtype(options.attention_dtype)
    wide = jnp.promote_types(dtype, jnp.float32)
    query, key = inputs.query.astype(wide) * scale.reshape(()).astype(wide), inputs.key
    # float16 may be too narrow for the scaled queries, although the logits fit in float32.
    if kernel_dtype == jnp.float16:
        if _may_run_in_float32(options):
            return inputs._replace(query=query), 1.0
        excess = _excess_over_float16(query)
        if inputs.cache.page_table is None and not any(inputs.cache.serving):  # none is copied
            query, key = query / excess, (key * excess).astype(dtype)
    return inputs._replace(query=query.astype(dtype), key=key), 1.0


def _may_run_in_float32(options: Options) -> bool:
    dtypes = None if options.backend == "auto" else backends.get(options.backend).dtypes
    return options.attention_dtype is None and (dtypes is None or "float32" in dtypes)


def _excess_over_float16(query: Array) -> Array:
    """For each row, the power of 2 by which its queries are too large. The keys take it instead."""
    sizes = jnp.where(jnp.isfinite(query), jnp.abs(jax.lax.stop_gradient(query)), 0)
    _, exponent = jnp.frexp(sizes.max(axis=(1, 2, 3), keepdims=True, initial=0))
    return (1 << jnp.clip(exponent - _FLOAT16_EXPONENT, 0, 30)).astype(query.dtype)
