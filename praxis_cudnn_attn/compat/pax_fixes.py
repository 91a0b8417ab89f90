"""Mends what Praxis, Paxml and Lingvo 1.4.0 need of an older JAX, NumPy or C library."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from praxis_cudnn_attn.compat import changes
from praxis_cudnn_attn.compat.private import Private

# Lingvo tries this module first, and loads its library only if there is none.
_STATIC_OPS = "lingvo.core.ops.gen_x_ops"


def _tree_map(function: Callable[..., Any], tree: Any, *rest: Any, is_leaf: Any = None) -> Any:
    """Replaces `jax.tree_map`, with its old rule that None is a prefix of any tree."""
    if is_leaf is not None and is_leaf(None):
        return jax.tree.map(function, tree, *rest, is_leaf=is_leaf)

    def skip_none(leaf: Any, *others: Any) -> Any:
        return None if leaf is None else function(leaf, *others)

    def is_leaf_or_none(node: Any) -> bool:
        return node is None or (is_leaf is not None and is_leaf(node))

    return jax.tree.map(skip_none, tree, *rest, is_leaf=is_leaf_or_none)


def device_put_replicated(tree: Any, devices: Sequence[Any]) -> Any:
    """Puts a copy of each array on each device, along a new leading axis, as `pmap` takes it."""
    sharding = NamedSharding(Mesh(np.array(devices), ("copies",)), PartitionSpec("copies"))

    def replicate(leaf: Any) -> jax.Array:
        copies = [jax.device_put(jnp.asarray(leaf)[None], device) for device in devices]
        shape = len(devices), *copies[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, sharding, copies)

    return jax.tree.map(replicate, tree)


class _AutoSharding:
    """Stands in for `pjit.AUTO`, against which Paxml tests every partition spec."""

    def __init__(self, mesh: Mesh) -> None:
        raise NotImplementedError(
            f"JAX {jax.__version__} has no automatic sharding. Drop --enable_auto_sharding."
        )


# For each name, a function that returns its replacement. It is called only if the name is missing.
_REMOVED_NAMES: dict[str, Callable[[], Any]] = {
    "jax.core.InconclusiveDimensionOperation": lambda: jax.errors.InconclusiveDimensionOperation,
    "jax.device_put_replicated": lambda: device_put_replicated,
    "jax.experimental.pjit.AUTO": lambda: _AutoSharding,
    "jax.lib.xla_client": Private("jax._src.lib", "xla_client").get,
    "jax.sharding.GSPMDSharding": Private("jax._src.sharding_impls", "GSPMDSharding").get,
    "jax.spmd_mode": lambda: contextlib.nullcontext,  # what it allowed is now always allowed
    "jax.tree_flatten": lambda: jax.tree.flatten,
    "jax.tree_map": lambda: _tree_map,
    "jax.tree_unflatten": lambda: jax.tree.unflatten,
    "numpy.issctype": lambda: lambda kind: issubclass(kind, np.generic),
    "numpy.unicode_": lambda: np.str_,
}


def restore_removed_names() -> None:
    """Puts back the names that JAX and NumPy have dropped since Praxis 1.4.0."""
    for path, get_replacement in _REMOVED_NAMES.items():
        module_name, _, name = path.rpartition(".")
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            module = importlib.import_module(module_name)
            is_missing = not hasattr(module, name)
        if is_missing:
            changes.put(path, get_replacement())


class _DeferredOps(types.ModuleType):
    """Stands in for Lingvo's module of ops, and loads their library only when one is called.

    Pax's language models call none.
    """

    def __init__(self, library: Path) -> None:
        super().__init__(_STATIC_OPS)
        self._library = library

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)

        def op(*args: Any, **kwargs: Any) -> Any:
            return getattr(_load_lingvo_ops(self._library), name)(*args, **kwargs)

        return op


@functools.cache
def _load_lingvo_ops(library: Path) -> Any:
    tensorflow = importlib.import_module("tensorflow")
    try:
        return tensorflow.load_op_library(str(library))
    except tensorflow.errors.NotFoundError as error:
        raise RuntimeError(
            f"This input pipeline needs Lingvo's compiled ops, which do not load here ({error}). "
            "Use a system with glibc 2.38 or newer, or another pipeline."
        ) from error


def defer_lingvo_ops() -> None:
    """Makes Lingvo load its compiled ops only on first use.

    They need glibc 2.38, and importing any stock experiment would load them.
    """
    spec = importlib.util.find_spec("lingvo")
    assert spec is not None and spec.submodule_search_locations
    folder = Path(spec.submodule_search_locations[0], "core", "ops")
    if "lingvo.core.ops" not in sys.modules and not (folder / "gen_x_ops.py").exists():
        sys.modules[_STATIC_OPS] = _DeferredOps(folder / "x_ops.so")
        changes.record(_STATIC_OPS)


def _unreplicate(array: Any) -> Any:
    """Returns one device's copy, without the leading axis that `pmap`'s shards now keep."""
    if not isinstance(array, jax.Array):
        return array
    shard = array.addressable_data(0)
    sharding = array.sharding
    is_from_pmap = (
        isinstance(sharding, NamedSharding)
        and len(sharding.mesh.axis_names) == 1
        and any(sharding.spec[:1])
    )
    return shard[0] if is_from_pmap and shard.shape[0] == 1 else shard


def _to_pmap_array(array: jax.Array) -> Any:
    """Turns a replicated array into one with a leading axis of devices, as `pmap` takes it."""
    copy = array.addressable_data(0)
    devices = [shard.device for shard in array.addressable_shards]
    return device_put_replicated(copy, devices)


class _NumpyWithNewshape:
    """Stands in for `jax.numpy`, with the old name of `reshape`'s argument."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    @staticmethod
    def reshape(array: Any, newshape: Any, **options: Any) -> jax.Array:
        return jnp.reshape(array, newshape, **options)


class _LinenForPipelines:
    """Stands in for `flax.linen`, so that a circular pipeline can make its variables on a mesh.

    Praxis puts the repeats on the stages' mesh axis too, and JAX refuses an axis named twice.
    """

    def __init__(self, linen: Any) -> None:
        self._linen = linen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._linen, name)

    def vmap(self, function: Any, **options: Any) -> Any:
        """Calls Flax's `vmap`, but puts the one over the repeats on no mesh axis."""
        metadata = options.get("metadata_params", {})
        is_over_the_repeats = metadata.get("sub_weight_split_dims_mapping") == (None,)
        if is_over_the_repeats:
            options["spmd_axis_name"] = None
        return self._linen.vmap(function, **options)


class _Fp8WithOldArguments:
    """Stands in for `flax.linen.fp8_ops`, as it was before each call named its FP8 dtype."""

    def __init__(self, fp8_ops: Any) -> None:
        self._ops = fp8_ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def in_qdq(self, dtype: Any, *arrays: jax.Array) -> Any:
        return self._ops.in_qdq(dtype, jnp.float8_e4m3fn, *arrays)

    def out_qdq(self, dtype: Any, *arrays: jax.Array) -> Any:
        """Quantises the gradient, in the FP8 dtype that has the wider range."""
        return self._ops.out_qdq(dtype, jnp.float8_e5m2, *arrays)

    def dot_general_with_precision(
        self, lhs: Any, rhs: Any, dimensions: Any, *_: Any, **__: Any
    ) -> Any:
        """Drops the defaults that `einsum` now passes. Flax sets its own, and would warn."""
        return self._ops.dot_general_with_precision(lhs, rhs, dimensions)


@functools.cache
def mend_praxis() -> None:
    """Replaces the functions of Praxis that rely on how JAX used to behave.

    Each fix reads Praxis's source to see whether it is needed. This runs only once, since some
    fixes wrap what they find.
    """
    _mend_pmap_helpers()
    _mend_beam_search()
    _mend_circular_pipelines()
    _mend_fp8()


def _mend_pmap_helpers() -> None:
    py_utils = importlib.import_module("praxis.py_utils")
    uses_pmap_sharding = "PmapSharding.default" in inspect.getsource(py_utils)
    if uses_pmap_sharding and not hasattr(jax.sharding, "PmapSharding"):
        changes.put("praxis.py_utils._unreplicate", _unreplicate)
        changes.put("praxis.py_utils.convert_fully_replicated_array_to_pmap_array", _to_pmap_array)


def _mend_beam_search() -> None:
    decoder_utils = importlib.import_module("praxis.decoder_utils")
    uses_newshape = "newshape=" in inspect.getsource(decoder_utils)
    if uses_newshape and "newshape" not in inspect.signature(jnp.reshape).parameters:
        changes.put("praxis.decoder_utils.jnp", _NumpyWithNewshape())


def _mend_circular_pipelines() -> None:
    pipeline = importlib.import_module("praxis.layers.pipeline")
    source = inspect.getsource(pipeline)
    names_the_axis_twice = source.count("spmd_axis_name=self.weight_split_dims_mapping") > 1
    if names_the_axis_twice:
        changes.put("praxis.layers.pipeline.nn", _LinenForPipelines(pipeline.nn))


def _mend_fp8() -> None:
    fp8 = importlib.import_module("praxis.layers.injection.fp8_nvidia_gpu")
    source = inspect.getsource(fp8)
    if "in_qdq" in source and "float8_e4m3fn" not in source:
        changes.put(f"{fp8.__name__}.fp8_ops", _Fp8WithOldArguments(fp8.fp8_ops))
