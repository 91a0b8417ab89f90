"""Every private JAX import, each with its reason.

The imports are lazy, so that an API that has moved turns off only the backend that needs it.
"""

import contextlib
import ctypes
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import jax
from jax.sharding import AbstractMesh, Mesh

# The public call has no packed layout, and no way to ask for cuDNN's version.
_CUDNN = "jax._src.cudnn.fused_attention_stablehlo"
_PACKING_NAMES = (
    "AttentionLayout",
    "MaskType",
    "_dot_product_attention_bwd_cuda_lowering",
    "_dot_product_attention_bwd_p",
    "_dot_product_attention_fwd_p",
    "check_cudnn_version",
)
# We bind the primitives by hand, so a change to what they take must turn packing off.
_CUDNN_BACKWARD_ARGUMENTS = (
    "ctx query key value bias q_seqlen kv_seqlen q_offsets kv_offsets page_table_k page_table_v "
    "activation fwd_output grad_output "
    "scale seed dropout_rate variadic_args mask_type layout sliding_window_length"
)
_CUDNN_UNUSED_SETTINGS = ("score_mod_name", "score_mod_jaxpr")  # from JAX 0.12

# The public kernel cannot be differentiated when it returns its statistics.
_SPLASH = "jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel"
_SPLASH_NAMES = ("_splash_attention_bwd", "BlockSizes", "SegmentIds", "make_splash_mha")


def cudnn() -> ModuleType:
    return importlib.import_module(_CUDNN)


def splash() -> ModuleType:
    return importlib.import_module(_SPLASH)


def cudnn_version() -> int | None:
    """As 92900 for 9.29.0. None if cuDNN does not load, or JAX has moved the question."""
    try:
        version: int = cudnn().check_cudnn_version()
    except (ImportError, AttributeError, RuntimeError):
        return None
    return version


def missing_for_packing() -> str | None:
    """The first thing that cuDNN's packed layout needs and this JAX lacks."""
    if name := first_missing(_CUDNN, _PACKING_NAMES):
        return name
    arguments = " ".join(name for name in _cudnn_arguments() if name not in _CUDNN_UNUSED_SETTINGS)
    return None if arguments == _CUDNN_BACKWARD_ARGUMENTS else "cuDNN's known arguments"


def missing_for_emulation() -> str | None:
    return first_missing(_CUDNN, ("_dot_product_attention_fwd_p", "_dot_product_attention_bwd_p"))


def unused_cudnn_settings() -> dict[str, None]:
    return {name: None for name in _cudnn_arguments() if name in _CUDNN_UNUSED_SETTINGS}


def _cudnn_arguments() -> list[str]:
    parameters = inspect.signature(cudnn()._dot_product_attention_bwd_cuda_lowering).parameters
    return [name for name, one in parameters.items() if one.kind is not one.VAR_POSITIONAL]


def missing_for_splash() -> str | None:
    """The first name that the Splash backend needs and this JAX lacks."""
    return first_missing(_SPLASH, _SPLASH_NAMES)


def first_missing(module_name: str, names: tuple[str, ...]) -> str | None:
    try:
        module = importlib.import_module(module_name)
    except ImportError:
        return module_name
    return next((f"{module_name}.{name}" for name in names if not hasattr(module, name)), None)


@contextlib.contextmanager
def answer_gpu_checks(capability: tuple[int, int], cudnn_version: int) -> Iterator[None]:
    """Answers the questions that JAX's cuDNN wrapper puts to a GPU that is not here."""

    def parse(text: str) -> tuple[int, ...]:
        return tuple(int(part) for part in text.split("."))

    answers = {
        "check_cudnn_version": lambda: cudnn_version,
        "check_compute_capability": lambda wanted: capability >= parse(wanted),
        "is_cuda_compute_capability_equal": lambda wanted: capability == parse(wanted),
    }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            if not first_missing(_CUDNN, (name,)):
                stack.enter_context(mock.patch.object(cudnn(), name, answer))
        yield


@contextlib.contextmanager
def compile_without_cudnn() -> Iterator[None]:
    """From JAX 0.12, XLA needs a GPU to compile a cuDNN call. Under another name it does not."""
    if jax.__version_info__ < (0, 12) or first_missing(_CUDNN, ("get_custom_call_name",)):
        yield
        return
    stock = cudnn().get_custom_call_name
    with mock.patch.object(
        cudnn(), "get_custom_call_name", lambda *kind: _opaque_call(stock(*kind))
    ):
        yield


@functools.cache
def _opaque_call(name: str) -> str:
    name += ".compile_only"
    never_called = jax.ffi.pycapsule(ctypes.CDLL(None).abort)
    jax.ffi.register_ffi_target(name, never_called, "CUDA", api_version=0)
    return name


def ambient_mesh() -> Mesh | AbstractMesh | None:
    """The mesh in force. Pax enters its own with `with mesh:`, which no public call reports."""
    abstract = jax.sharding.get_abstract_mesh()
    if not abstract.empty:
        return abstract
    physical: Mesh = importlib.import_module("jax._src.mesh").thread_resources.env.physical_mesh
    return None if physical.empty else physical


def vary[T](arrays: T, axes: frozenset[str]) -> T:
    """Marks each array as differing along these `shard_map` axes."""

    def widen(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying_axes(array)))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    widened: T = jax.tree.map(widen, arrays)
    return widened


def varying_axes(arrays: Any) -> frozenset[str]:
    """The `shard_map` axes along which any of `arrays` differs."""
    types = map(jax.typeof, jax.tree.leaves(arrays))
    return frozenset(axis for one in types for axis in one.manual_axis_type.varying)


def without_variance[T](kernel: Callable[..., T], *arrays: Any) -> T:
    """Runs Pallas kernels, which cannot follow how arrays vary inside a `shard_map`."""
    axes = varying_axes(arrays)
    if not axes:
        return kernel(*arrays)
    with importlib.import_module("jax._src.config")._check_vma(False):
        # Unchecked, any operation forgets the variance.
        results = kernel(*jax.tree.map(lambda array: array[None][0], arrays))
    return vary(results, axes)


def may_have_gpu() -> bool:
    """JAX's own test. The public ones start the backends, which can no longer be chosen then."""
    module, name = "jax._src.hardware_utils", "has_visible_nvidia_gpu"
    return bool(first_missing(module, (name,)) or getattr(importlib.import_module(module), name)())


def removed_from_public_api(name: str) -> Any:
    """Names that Praxis 1.4.0 uses, and that JAX has since made private."""
    module = {"xla_client": "jax._src.lib", "GSPMDSharding": "jax._src.sharding_impls"}[name]
    return getattr(importlib.import_module(module), name)
