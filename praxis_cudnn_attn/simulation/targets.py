"""Makes targets that stand for an absent chip.

JAX asks the real GPU for its compute capability and its version of cuDNN, and its kernels need that
GPU too. So while a simulated GPU is in force, the functions that would touch one are replaced.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator
from typing import Any, Literal

import jax
from jax.extend.mlir import ir

from praxis_cudnn_attn.attention.backends.cudnn import handler, workspace
from praxis_cudnn_attn.attention.target import Target
from praxis_cudnn_attn.compat import changes, triton_library
from praxis_cudnn_attn.compat.changes import CUDNN
from praxis_cudnn_attn.compat.private import Private
from praxis_cudnn_attn.simulation import chips, cudnn, cudnn_graph, ffi, triton

type Mode = Literal["emulated", "compiled"]

_CALL_NAME = Private(CUDNN, "get_custom_call_name")
_CUSTOM_CALL = Private("jax._src.interpreters.mlir", "custom_call")

# Added to the name of a cuDNN call, so that XLA does not recognise it.
_OPAQUE_SUFFIX = ".compile_only"

# The simulated GPUs that are in force, each with its thread, in the order in which they began.
_in_force: list[tuple[int, "_AbsentGpu"]] = []
_lock = threading.Lock()


def simulated(chip: str, mode: Mode, cudnn_version: int | None = None) -> Target:
    """Returns the target for a chip that is not here.

    Args:
      chip: One of `chips.CHIPS`.
      mode: With "emulated", the chip's kernels run on the CPU. With "compiled", they are the real
        ones, and cannot run.
      cudnn_version: The version that a GPU reports, as 92900 for 9.29.0. The pinned one by default.
    """
    if chip not in chips.CHIPS:
        raise ValueError(f"Unknown target {chip!r}. Choose one of: {', '.join(chips.CHIPS)}.")
    if chip not in chips.GPUS:
        return Target("tpu", chip, surroundings=_AbsentTpu(mode))

    gpu = _AbsentGpu(mode, chips.GPUS[chip], cudnn_version or chips.CUDNN_VERSION)
    return Target(
        platform="cuda",
        name=chip,
        capability=gpu.data.capability,
        cudnn_version=gpu.cudnn_version,
        surroundings=gpu,
        # Beside an emulated kernel, the rest of a model multiplies as the CPU does.
        defaults_to_tf32=mode == "compiled",
    )


@dataclasses.dataclass(frozen=True)
class _AbsentTpu:
    """The `Surroundings` of a simulated TPU. If it is emulated, Pallas interprets its kernels."""

    label: Mode

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        if self.label == "compiled":
            return contextlib.nullcontext()
        from jax.experimental.pallas import tpu

        # True chooses Pallas's plain interpreter, which is far quicker than its model of a TPU.
        return tpu.force_tpu_interpret_mode(True)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _AbsentGpu:
    """The `Surroundings` of a simulated GPU. While they are in force, JAX is told it is there."""

    label: Mode
    data: chips.Gpu
    cudnn_version: int

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._alone_in_process(), contextlib.ExitStack() as stack:
            with triton_library.importing():
                for name, value in self._replacements().items():
                    stack.enter_context(changes.temporarily(name, value))
            yield

    @contextlib.contextmanager
    def _alone_in_process(self) -> Iterator[None]:
        """Records this simulation while it lasts, and raises if another thread has a different one.

        Every thread sees the replacements, so threads that overlap must simulate the same GPU.
        """
        thread = threading.get_ident()
        with _lock:
            innermost_by_thread = dict(_in_force)
            for other_thread, other in innermost_by_thread.items():
                if other_thread != thread and other != self:
                    raise RuntimeError(
                        f"Cannot simulate {self} while another thread simulates {other}, since "
                        "both replace the same functions of JAX. Run them one after the other, or "
                        "in separate processes."
                    )
            _in_force.append((thread, self))
        try:
            yield
        finally:
            with _lock:
                ours = [index for index, (owner, _) in enumerate(_in_force) if owner == thread]
                del _in_force[ours[-1]]

    def __str__(self) -> str:
        return f"{self.data.product} ({self.label})"

    def _replacements(self) -> dict[str, Any]:
        """Returns the functions to replace, by their full names, and registers what they call."""
        replacements = self._answers()
        if self.label == "emulated":
            cudnn.register()
            cudnn_graph.register()
            return replacements | {"jax_triton.triton_call": triton.triton_call}

        if jax.default_backend() != "gpu":  # XLA compiles only calls that have a handler
            ffi.register(handler.TARGET, lambda _: None, "CUDA")
        if jax.__version_info__ >= (0, 12) and _CALL_NAME.exists():
            replacements[str(_CALL_NAME)] = functools.partial(_opaque_call_name, _CALL_NAME.get())
        replacements[str(_CUSTOM_CALL)] = functools.partial(
            _custom_call_with_workspace, _CUSTOM_CALL.get(), self.data.capability
        )
        return replacements

    def _answers(self) -> dict[str, Any]:
        """Returns replacements for the functions by which JAX asks about the GPU and its cuDNN."""

        def parse(text: str) -> tuple[int, ...]:
            return tuple(int(part) for part in text.split("."))

        capability = self.data.capability
        return {
            f"{CUDNN}.check_cudnn_version": lambda: self.cudnn_version,
            f"{CUDNN}.check_compute_capability": lambda text: capability >= parse(text),
            f"{CUDNN}.is_cuda_compute_capability_equal": lambda text: capability == parse(text),
        }


def _custom_call_with_workspace(
    original: Any, capability: tuple[int, int], call_target_name: str, **settings: Any
) -> Any:
    """Replaces JAX's `custom_call`, to give cuDNN's backward call a workspace of the right size.

    The workspace is that call's last result. JAX leaves it empty, for a real GPU to size.
    """
    if call_target_name.startswith("__cudnn$fmha") and "Backward" in call_target_name:
        d_query, d_key, d_value, *d_bias, empty_workspace = settings["result_types"]
        batch, heads, q_len, head_dim = d_query.shape
        _, kv_heads, kv_len, _ = d_key.shape
        size = batch * workspace.bytes_for_each_sequence(
            capability,
            q_len=q_len,
            kv_len=kv_len,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            bias_gradient=bool(d_bias),
        )
        sized_workspace = ir.RankedTensorType.get((size,), empty_workspace.element_type)
        settings["result_types"] = [d_query, d_key, d_value, *d_bias, sized_workspace]

    if call_target_name.endswith(_OPAQUE_SUFFIX):
        # Only a call of this version of the interface can go in a command buffer.
        settings |= {"api_version": 4, "backend_config": {}}
    return original(call_target_name, **settings)


def _opaque_call_name(original: Any, *arguments: Any) -> str:
    """Replaces JAX's `get_custom_call_name`, to give a cuDNN call a name that XLA does not know.

    XLA then plans the call's memory, and does not ask a GPU to compile it.
    """
    name: str = original(*arguments).removesuffix(_OPAQUE_SUFFIX) + _OPAQUE_SUFFIX
    ffi.register(name, lambda _: None, "CUDA")
    return name
