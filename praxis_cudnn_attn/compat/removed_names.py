"""Names that JAX and NumPy have dropped since Praxis 1.4.0."""

import contextlib
import importlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from praxis_cudnn_attn.compat import changes
from praxis_cudnn_attn.compat.private import Private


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


def restore() -> None:
    for path, replacement in _NAMES.items():
        module_name, _, name = path.rpartition(".")
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            module = importlib.import_module(module_name)
            missing = not hasattr(module, name)
        if missing:
            changes.put(path, replacement())
