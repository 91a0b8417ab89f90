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

# Left alone, Triton writes the newest PTX that its own assembler reads, but it is JAX's assembler
# that must read it. This is PTX 8.8, of CUDA 12.9.
_PTX_VERSION = 88
# The shared memory that a program can have, by compute capability. These are all the chips that
# the PTX version covers. If it is asked for another chip, LLVM may end the process.
SHARED_MEMORY_KIB = {
    (8, 0): 163, (8, 6): 99, (8, 7): 163, (8, 9): 99, (9, 0): 227,
    (10, 0): 227, (10, 3): 227, (12, 0): 99, (12, 1): 99,
}  # fmt: skip

# A launch is a compressed protocol buffer, which a lowered program's text shows with escapes.
_LAUNCH = re.compile(r'custom_call @triton_kernel_call.*?(?:opaque|config) = "(x[^"]*)"')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|\\)")


class TooLargeError(ValueError):
    """A program needs more shared memory than the chip has."""


def library() -> Any:
    """Imports jax-triton, with the precautions of `triton_library`, and returns the module."""
    with triton_library.importing():
        return importlib.import_module("jax_triton")


def takes_compiler_options() -> bool:
    """Returns whether jax-triton can be told which version of PTX to write."""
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
    """Runs a Triton program, and returns its results.

    Args:
      program: A Triton function of a pointer to each input and to each result, and of `spec`.
      inputs: The arrays that it reads.
      results: The shapes and dtypes of the arrays that it writes.
      count: How many copies of the program run.
      spec: The constants for which it is compiled.
      tiling: Only its numbers of warps and stages are read here.
      capability: The compute capability of the chip.
      zeroed: Whether the results start as zeros. Otherwise they start undefined.
    """
    _prune_unused_calls()
    options: dict[str, Any] = {"out_shape": results}
    if takes_compiler_options():
        options = {"out_type": results, "backend_options": {"ptx_version": _PTX_VERSION}}
    zeroed_outputs = tuple(range(len(results))) if zeroed else ()
    major, minor = capability

    name = f"attention_{program.__name__}"
    with jax.named_scope(name):  # so that a profile can show the kernel's name
        outputs = library().triton_call(
            *inputs,
            kernel=program,
            name=name,
            grid=(count,),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            compute_capability=10 * major + minor,
            zeroed_outputs=zeroed_outputs,
            spec=spec,
            **options,
        )
    return list(outputs)


def check_shared_memory(
    run: Callable[..., Any], inputs: Sequence[Array], capability: tuple[int, int]
) -> None:
    """Compiles the one program that `run(*inputs)` launches, and checks that it fits the chip.

    jaxlib would check only as it loads the program, when it is too late to choose smaller tiles.
    jax-triton keeps what it compiles here for the real launch.

    Raises:
      TooLargeError: If the program needs more shared memory than the chip has.
    """
    types = [ShapeDtypeStruct(array.shape, array.dtype) for array in inputs]

    @jax.enable_x64(jax.config.jax_enable_x64)  # the new thread needs the caller's setting
    def lower() -> Any:
        return jax.jit(run).trace(*types).lower(lowering_platforms=("cuda",))

    library()
    # A new thread is outside the caller's trace and mesh.
    with triton_library.caching_on_disk(), ThreadPoolExecutor(1) as thread:
        lowered = thread.submit(lower).result()
        (program,) = compiled_programs(lowered)

    available_kib = SHARED_MEMORY_KIB[capability]
    if program.shared_bytes > available_kib * 1024:
        raise TooLargeError(
            f"the Triton program `{program.name}` needs {program.shared_bytes / 1024:.0f} KiB of "
            f"shared memory, and the chip has {available_kib}"
        )


@functools.cache
def _prune_unused_calls() -> None:
    """Lets JAX drop any of our Triton calls whose results are not used.

    jax-triton's own rule keeps every call, so remat would run a kernel whose results were saved.
    """
    library()
    rules = _PRUNING_RULES.get()
    primitive = _PRIMITIVE.get()
    if primitive in rules:  # before jax-triton 0.4 there is no rule, and JAX drops any unused call
        rules[primitive] = _pruning_rule
        changes.record(str(_PRUNING_RULES))


def _pruning_rule(used_results: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Tells JAX which inputs a Triton call needs, and returns the call unless it can be dropped.

    Another library's call always stays, since it may have side effects. The call is the last
    argument. JAX 0.12 passes one more before it, on which jax-triton's own rule raises.
    """
    call = rest[-1]
    stays = any(used_results) or not call.params["fn"].__module__.startswith("praxis_cudnn_attn.")
    used_inputs = [stays] * len(call.invars)
    return used_inputs, (call if stays else None)


class Compiled(NamedTuple):
    """A Triton program, as jax-triton has compiled it."""

    name: str
    warps: int
    shared_bytes: int
    ptx: str


def compiled_programs(lowered: Lowered) -> list[Compiled]:
    """Returns the program of each distinct Triton launch in a lowered function, in order."""
    launches = _LAUNCH.findall(lowered.as_text())
    return [_parse_launch(escaped) for escaped in dict.fromkeys(launches)]


@functools.lru_cache(64)
def _parse_launch(escaped: str) -> Compiled:
    """Reads the compiled program out of the string that describes one launch."""

    def unescape(match: re.Match[bytes]) -> bytes:
        return match[1] if match[1] == b"\\" else bytes([int(match[1], 16)])

    compressed = _ESCAPE.sub(unescape, escaped.encode())
    # The fields' numbers are those of jaxlib's triton.proto.
    any_kernel_call = _protobuf_fields(zlib.decompress(compressed))
    kernel_call = _protobuf_fields(any_kernel_call[1])
    kernel = _protobuf_fields(kernel_call[1])
    return Compiled(
        name=kernel[1].decode(),
        warps=kernel[2],
        shared_bytes=kernel.get(3, 0),
        ptx=kernel[4].decode(),
    )


def _protobuf_fields(message: bytes) -> dict[int, Any]:
    """Returns the fields of a protocol buffer by their numbers, which needs no schema."""
    from google.protobuf import empty_pb2, unknown_fields  # it comes with the GPU extras

    parsed = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return {field.field_number: field.data for field in parsed}
