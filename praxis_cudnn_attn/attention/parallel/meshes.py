"""The mesh in force, and the types that JAX gives to arrays on one."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.common.variance import unmarked, vary, varying_axes
from praxis_cudnn_attn.attention.kernels import Kernel
from praxis_cudnn_attn.attention.types import Grads, Operands, Result, Saved
from praxis_cudnn_attn.compat.private import Private

# Pax enters its mesh with `with mesh:`, which no public call reports.
_ENTERED_MESH = Private("jax._src.mesh", "thread_resources")
# Turns `shard_map`'s checks off for a part of its body.
CHECK_VARIANCE = Private("jax._src.config", "_check_vma")


def ambient_mesh() -> Mesh | AbstractMesh | None:
    abstract = jax.sharding.get_abstract_mesh()
    if not abstract.empty:
        return abstract
    try:
        physical: Mesh = _ENTERED_MESH.get().env.physical_mesh
    except (ImportError, AttributeError) as error:
        log_once(
            logging.WARNING, f"Pax's mesh is unknown, so the compiler divides attention: {error}"
        )
        return None
    return None if physical.empty else physical


def explicit_sharding(array: Any) -> NamedSharding | None:
    """The array's sharding, if it is part of its type, as on a mesh with explicit axes."""
    sharding: NamedSharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None


def with_automatic_axes[T](
    function: Callable[..., T], explicit: NamedSharding | None, ranks: Sequence[int] | None = None
) -> Callable[..., T]:
    """Lets `function` ignore explicit axes. Its result gets the `explicit` sharding.

    With `ranks` it returns a list, in which each array has that many of the leading axes.
    """
    if explicit is None:
        return function
    shardings: Any = explicit
    if ranks is not None:
        shardings = [explicit.update(spec=jax.P(*explicit.spec[:rank])) for rank in ranks]

    def call(*arguments: Any) -> T:
        with jax.sharding.use_abstract_mesh(explicit.mesh.abstract_mesh):
            result: T = jax.sharding.auto_axes(function, out_sharding=shardings)(*arguments)
        return result

    return call


@dataclasses.dataclass
class OutsideVarianceChecks(Kernel):
    """Lets a Pallas kernel, which cannot follow how arrays vary, run in a caller's `shard_map`.

    A backend that uses this lists `CHECK_VARIANCE` among its private imports.
    """

    build: Callable[[Any], Kernel]
    arrays: Any  # every array that `build` needs

    def forward(self, operands: Operands) -> Result:
        return self._unchecked(lambda kernel, *rest: kernel.forward(*rest), operands)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        return self._unchecked(lambda kernel, *rest: kernel.backward(*rest), operands, saved)

    def visited_logits(self, operands: Operands) -> dict[str, jax.Array]:
        return self.build(self.arrays).visited_logits(operands)

    def _unchecked[T](self, run: Callable[..., T], *arguments: Any) -> T:
        axes = varying_axes((self.arrays, arguments))
        if not axes:
            return run(self.build(self.arrays), *arguments)
        with CHECK_VARIANCE.get()(False):
            own, arguments = unmarked((self.arrays, arguments))
            results = run(self.build(own), *arguments)
        return vary(results, axes)
