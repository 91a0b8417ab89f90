"""Launches programs through jax-triton, whose versions differ, and reads what it has compiled."""

import functools
import importlib
import re
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax import Array, ShapeDtypeStruct
from jax.stages import Lowered

from praxis_cudnn_attn.attention.backends.triton.spec import Spec
from praxis_cudnn_attn.attention.tuning.file import Tiling
from praxis_cudnn_attn.compat import changes, triton_library
from praxis_cudnn_attn.compat.private import Private

_PRIMITIVE = Private("jax_triton.triton_lib", "triton_kernel_call_p")
_PRUNING_RULES = Private("jax._src.interpreters.partial_eval", "dce_rules")
PRIVATE_IMPORTS = (_PRIMITIVE, _PRUNING_RULES)

# Left alone, Triton writes the newest PTX that its own assembler reads, but JAX's assembles it.
# This is 8.8, of CUDA 12.9.
_PTX_VERSION = 88
# The chips that it covers, and the KiB of shared memory that a program can have on each. Asked for
# another chip, LLVM may end the process.
CAPABILITIES = {
    (8, 0): 163, (8, 6): 99, (8, 7): 163, (8, 9): 99, (9, 0): 227,
    (10, 0): 227, (10, 3): 227, (12, 0): 99, (12, 1): 99,
}  # fmt: skip

# The launch is a compressed protocol buffer, which the text shows as an escaped string.
_LAUNCH = re.compile(r'custom_call @triton_kernel_call.*?(?:opaque|config) = "(x[^"]*)"')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|\\)")


class TooLargeError(ValueError):
    """A program needs more shared memory than the chip has."""


def library() -> Any:
    with triton_library.importing():
        return importlib.import_module("jax_triton")


def takes_compiler_options() -> bool:
    """Whether jax-triton can be told which PTX to write."""
    return bool(library().__version_info__ >= (0, 4))


def launch(
    program: Any,
    inputs: Sequence[Array],
    results: Sequence[ShapeDtypeStruct],
    *,
    count: int,
    spec: Spec,
    tiling: Tiling,
    capability: tuple[int, int],
    zeroed: bool = False,
) -> list[Array]:
    """Runs `count` copies of a Triton program. If `zeroed`, its results start as zeros."""
    _prune_unused_calls()
    options: dict[str, Any] = {"out_shape": results}
    if takes_compiler_options():
        options = {"out_type": results, "backend_options": {"ptx_version": _PTX_VERSION}}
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
            zeroed_outputs=tuple(range(len(results) * zeroed)),
            spec=spec,
            **options,
        )
    return list(outcome)


def check_shared_memory(
    run: Callable[..., Any], inputs: Sequence[Array], capability: tuple[int, int]
) -> None:
    """`run` launches one program. jaxlib would check only as it loads, when nothing can change.

    jax-triton keeps what it compiles here for the real launch.
    """
    types = [ShapeDtypeStruct(array.shape, array.dtype) for array in inputs]

    @jax.enable_x64(jax.config.jax_enable_x64)
    def lowered() -> Any:
        return jax.jit(run).trace(*types).lower(lowering_platforms=("cuda",))

    library()
    # A new thread is outside the caller's trace and mesh.
    with triton_library.caching_on_disk(), ThreadPoolExecutor(1) as thread:
        (program,) = compiled_programs(thread.submit(lowered).result())
    if program.shared_bytes > (kib := CAPABILITIES[capability]) * 1024:
        raise TooLargeError(
            f"the Triton program `{program.name}` needs {program.shared_bytes / 1024:.0f} KiB of "
            f"shared memory, and the chip has {kib}"
        )


@functools.cache
def _prune_unused_calls() -> None:
    """jax-triton's rule keeps every call, so remat would run a kernel whose results were saved."""
    library()
    rules, primitive = _PRUNING_RULES.get(), _PRIMITIVE.get()
    if primitive in rules:  # before 0.4 it has none, and JAX drops any unused call
        rules[primitive] = _pruned
        changes.record(str(_PRUNING_RULES))


def _pruned(used_results: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Which inputs a call needs, and the call if it stays. Another library's may have side effects.

    JAX 0.12 passes one more argument before the call, on which jax-triton's own rule raises.
    """
    call = rest[-1]
    stays = any(used_results) or not call.params["fn"].__module__.startswith("praxis_cudnn_attn.")
    return [stays] * len(call.invars), call if stays else None


class Compiled(NamedTuple):
    name: str
    warps: int
    shared_bytes: int
    ptx: str


def compiled_programs(lowered: Lowered) -> list[Compiled]:
    return [_read(launch) for launch in dict.fromkeys(_LAUNCH.findall(lowered.as_text()))]


@functools.lru_cache(64)
def _read(escaped: str) -> Compiled:
    def unescape(match: re.Match[bytes]) -> bytes:
        return match[1] if match[1] == b"\\" else bytes([int(match[1], 16)])

    # The fields' numbers are those of jaxlib's triton.proto.
    launch = _fields(zlib.decompress(_ESCAPE.sub(unescape, escaped.encode())))
    kernel = _fields(_fields(launch[1])[1])
    return Compiled(kernel[1].decode(), kernel[2], kernel.get(3, 0), kernel[4].decode())


def _fields(message: bytes) -> dict[int, Any]:
    from google.protobuf import empty_pb2, unknown_fields  # it comes with the GPU extras

    parsed = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return {field.field_number: field.data for field in parsed}
