"""The one call to jax-triton, whose versions differ."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct

from praxis_cudnn_attn.attention.backends.triton.spec import Spec, Tiling
from praxis_cudnn_attn.compat import changes, triton_library
from praxis_cudnn_attn.compat.private import Private

_PRIMITIVE = Private("jax_triton.triton_lib", "triton_kernel_call_p")
_PRUNING_RULES = Private("jax._src.interpreters.partial_eval", "dce_rules")
PRIVATE_IMPORTS = (_PRIMITIVE, _PRUNING_RULES)

# For Blackwell, Triton would write a newer PTX than JAX's CUDA 12 reads.
_BLACKWELL_PTX = 87


def library() -> Any:
    triton_library.load()
    return importlib.import_module("jax_triton")


def launch(
    program: Any,
    inputs: Sequence[Array],
    results: Sequence[ShapeDtypeStruct],
    *,
    count: int,
    spec: Spec,
    tiling: Tiling,
    capability: tuple[int, int],
) -> list[Array]:
    """Runs `count` copies of a Triton program."""
    _drop_pruning_rule()
    options: dict[str, Any] = {"out_shape": results}
    if library().__version_info__ >= (0, 4):
        options = {"out_type": results}
        if capability[0] >= 10:
            options["backend_options"] = {"ptx_version": _BLACKWELL_PTX + (capability[1] > 0)}
    # The compiler can then show the kernel's name in a profile.
    with jax.named_scope(name := f"attention_{program.__name__}"):
        outcome = library().triton_call(
            *inputs,
            kernel=program,
            name=name,
            grid=(count,),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            compute_capability=10 * capability[0] + capability[1],
            spec=spec,
            **options,
        )
    return list(outcome)


@functools.cache
def _drop_pruning_rule() -> None:
    """jax-triton's keeps every call, so remat would run a kernel whose results were saved."""
    library()
    if _PRUNING_RULES.get().pop(_PRIMITIVE.get(), None):
        changes.record(str(_PRUNING_RULES))
