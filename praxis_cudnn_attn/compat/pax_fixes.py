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
    """`jax.tree.map` with the old rule that None is a prefix of any tree."""
    if is_leaf is not None and is_leaf(None):
        return jax.tree.map(function, tree, *rest, is_leaf=is_leaf)
    return jax.tree.map(
        lambda leaf, *others: None if leaf is None else function(leaf, *others),
        tree,
        *rest,
        is_leaf=lambda node: node is None or (is_leaf is not None and is_leaf(node)),
    )


def device_put_replicated(tree: Any, devices: Sequence[Any]) -> Any:
    """One copy for each device, along a new leading axis, as `pmap` takes it."""
    sharding = NamedSharding(Mesh(np.array(devices), ("copies",)), PartitionSpec("copies"))

    def replicate(leaf: Any) -> jax.Array:
        copies = [jax.device_put(jax.numpy.asarray(leaf)[None], device) for device in devices]
        shape = len(devices), *copies[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, sharding, copies)

    return jax.tree.map(replicate, tree)


class _AutoSharding:
    """Paxml tests every partition spec against this class."""

    def __init__(self, mesh: Mesh) -> None:
        raise NotImplementedError(
            f"JAX {jax.__version__} has no automatic sharding. Drop --enable_auto_sharding."
        )


_NAMES: dict[str, Callable[[], Any]] = {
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
    for path, replacement in _NAMES.items():
        module_name, _, name = path.rpartition(".")
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            module = importlib.import_module(module_name)
            missing = not hasattr(module, name)
        if missing:
            changes.put(path, replacement())


class _DeferredOps(types.ModuleType):
    """Loads the library when an op is called. Pax's language models call none."""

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
    """Loads Lingvo's compiled ops only on first use.

    They need glibc 2.38, and importing any stock experiment would load them.
    """
    spec = importlib.util.find_spec("lingvo")
    assert spec is not None and spec.submodule_search_locations
    folder = Path(spec.submodule_search_locations[0], "core", "ops")
    if "lingvo.core.ops" not in sys.modules and not (folder / "gen_x_ops.py").exists():
        sys.modules[_STATIC_OPS] = _DeferredOps(folder / "x_ops.so")
        changes.record(_STATIC_OPS)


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
def mend_praxis() -> None:
    """Replaces the functions of Praxis that rely on how JAX used to behave.

    It runs once, since some fixes wrap what they find.
    """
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
