"""Functions of Praxis that rely on how JAX used to behave."""

import functools
import importlib
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from praxis_cudnn_attn.compat import changes
from praxis_cudnn_attn.compat.removed_names import device_put_replicated


def _unreplicate(array: Any) -> Any:
    """One device's copy. The shards of a `pmap` output now keep a leading axis of 1."""
    if not isinstance(array, jax.Array):
        return array
    shard, sharding = array.addressable_data(0), array.sharding
    mapped = (
        isinstance(sharding, NamedSharding)
        and len(sharding.mesh.axis_names) == 1
        and any(sharding.spec[:1])
    )
    return shard[0] if mapped and shard.shape[0] == 1 else shard


def _to_pmap_array(array: jax.Array) -> Any:
    return device_put_replicated(
        array.addressable_data(0), [shard.device for shard in array.addressable_shards]
    )


class _NumpyWithNewshape:
    """`jax.numpy`, with the old name of `reshape`'s argument."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    @staticmethod
    def reshape(array: Any, newshape: Any, **options: Any) -> jax.Array:
        return jnp.reshape(array, newshape, **options)


class _LinenForPipelines:
    """`flax.linen`, with a `vmap` that lets a circular pipeline make its variables on a mesh.

    Praxis puts the repeats on the stages' mesh axis too, and JAX refuses an axis named twice.
    """

    def __init__(self, linen: Any) -> None:
        self._linen = linen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._linen, name)

    def vmap(self, function: Any, **options: Any) -> Any:
        if options.get("metadata_params", {}).get("sub_weight_split_dims_mapping") == (None,):
            options["spmd_axis_name"] = None
        return self._linen.vmap(function, **options)


class _Fp8WithOldArguments:
    """`flax.linen.fp8_ops`, as it was before each call named its FP8 dtype."""

    def __init__(self, fp8_ops: Any) -> None:
        self._ops = fp8_ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def in_qdq(self, dtype: Any, *arrays: jax.Array) -> Any:
        return self._ops.in_qdq(dtype, jnp.float8_e4m3fn, *arrays)

    def out_qdq(self, dtype: Any, *arrays: jax.Array) -> Any:
        """This quantises the gradient, which needs the wider range."""
        return self._ops.out_qdq(dtype, jnp.float8_e5m2, *arrays)

    def dot_general_with_precision(
        self, lhs: Any, rhs: Any, dimensions: Any, *_: Any, **__: Any
    ) -> Any:
        """Flax sets the precision itself, and warns about the defaults that `einsum` now passes."""
        return self._ops.dot_general_with_precision(lhs, rhs, dimensions)


@functools.cache
def mend() -> None:
    """It runs once, since some fixes wrap what they find."""
    py_utils: Any = importlib.import_module("praxis.py_utils")
    uses_it = "PmapSharding.default" in inspect.getsource(py_utils)
    if uses_it and not hasattr(jax.sharding, "PmapSharding"):
        changes.put("praxis.py_utils._unreplicate", _unreplicate)
        changes.put("praxis.py_utils.convert_fully_replicated_array_to_pmap_array", _to_pmap_array)
    decoder_utils: Any = importlib.import_module("praxis.decoder_utils")
    uses_it = "newshape=" in inspect.getsource(decoder_utils)
    if uses_it and "newshape" not in inspect.signature(jnp.reshape).parameters:
        changes.put("praxis.decoder_utils.jnp", _NumpyWithNewshape())
    pipeline: Any = importlib.import_module("praxis.layers.pipeline")
    if inspect.getsource(pipeline).count("spmd_axis_name=self.weight_split_dims_mapping") > 1:
        changes.put("praxis.layers.pipeline.nn", _LinenForPipelines(pipeline.nn))
    fp8: Any = importlib.import_module("praxis.layers.injection.fp8_nvidia_gpu")
    source = inspect.getsource(fp8)
    if "in_qdq" in source and "float8_e4m3fn" not in source:
        changes.put(f"{fp8.__name__}.fp8_ops", _Fp8WithOldArguments(fp8.fp8_ops))
