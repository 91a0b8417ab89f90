"""Targets that stand for an absent chip, with all that must be replaced while they are in force."""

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
_OPAQUE = ".compile_only"

# The simulated GPUs that are in force, each with its thread, in the order in which they began.
_in_force: list[tuple[int, "_AbsentGpu"]] = []
_lock = threading.Lock()


def simulated(chip: str, mode: Mode, cudnn_version: int | None = None) -> Target:
    """An "emulated" chip's kernels run on the CPU. A "compiled" one's are real, and cannot run."""
    if chip not in chips.CHIPS:
        raise ValueError(f"Unknown target {chip!r}. Choose one of: {', '.join(chips.CHIPS)}.")
    if chip not in chips.GPUS:
        return Target("tpu", chip, surroundings=_AbsentTpu(mode))
    gpu = _AbsentGpu(mode, chips.GPUS[chip], cudnn_version or chips.CUDNN_VERSION)
    # Beside an emulated kernel, the rest of a model multiplies as the CPU does.
    return Target(
        "cuda",
        chip,
        gpu.data.capability,
        gpu.cudnn_version,
        gpu,
        defaults_to_tf32=mode == "compiled",
    )


@dataclasses.dataclass(frozen=True)
class _AbsentTpu:
    label: Mode

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        if self.label == "compiled":
            return contextlib.nullcontext()
        from jax.experimental.pallas import tpu

        # True chooses Pallas's plain interpreter, which is far quicker than its model of a TPU.
        return tpu.force_tpu_interpret_mode(True)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _AbsentGpu:
    """A simulated GPU. While it is in force, JAX is told that it is there."""

    label: Mode
    data: chips.Gpu
    cudnn_version: int

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._alone_in_process(), contextlib.ExitStack() as stack:
            with triton_library.importing():
                for name, value in self._replacements().items():
                    stack.enter_context(changes.replaced(name, value))
            yield

    @contextlib.contextmanager
    def _alone_in_process(self) -> Iterator[None]:
        """Every thread sees the replacements, so threads that overlap must simulate one GPU."""
        thread = threading.get_ident()
        with _lock:
            for other_thread, other in dict(_in_force).items():  # each thread's innermost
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
                del _in_force[max(i for i, entry in enumerate(_in_force) if entry[0] == thread)]

    def __str__(self) -> str:
        return f"{self.data.product} ({self.label})"

    def _replacements(self) -> dict[str, Any]:
        replacements = self._answers()
        if self.label == "emulated":
            cudnn.register()
            cudnn_graph.register()
            return replacements | {"jax_triton.triton_call": triton.triton_call}
        if jax.default_backend() != "gpu":  # XLA compiles only calls that have a handler
            ffi.register(handler.TARGET, lambda _: None, "CUDA")
        if jax.__version_info__ >= (0, 12) and _CALL_NAME.exists():
            replacements[str(_CALL_NAME)] = functools.partial(_opaque_name, _CALL_NAME.get())
        sized = functools.partial(_with_its_workspace, _CUSTOM_CALL.get(), self.data.capability)
        replacements[str(_CUSTOM_CALL)] = sized
        return replacements

    def _answers(self) -> dict[str, Any]:
        def parse(text: str) -> tuple[int, ...]:
            return tuple(int(part) for part in text.split("."))

        capability = self.data.capability
        return {
            f"{CUDNN}.check_cudnn_version": lambda: self.cudnn_version,
            f"{CUDNN}.check_compute_capability": lambda text: capability >= parse(text),
            f"{CUDNN}.is_cuda_compute_capability_equal": lambda text: capability == parse(text),
        }


def _with_its_workspace(
    stock: Any, capability: tuple[int, int], call_target_name: str, **settings: Any
) -> Any:
    """JAX leaves the last result of cuDNN's backward call empty, for a real GPU to size."""
    if call_target_name.startswith("__cudnn$fmha") and "Backward" in call_target_name:
        query, key, value, *bias, scratch = settings["result_types"]
        (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, _) = query.shape, key.shape
        size = batch * workspace.bytes_for_each_sequence(
            capability, q_len=q_len, kv_len=kv_len, heads=heads, kv_heads=kv_heads,
            head_dim=head_dim, bias_gradient=bool(bias),
        )  # fmt: skip
        sized = ir.RankedTensorType.get((size,), scratch.element_type)
        settings["result_types"] = [query, key, value, *bias, sized]
    if call_target_name.endswith(_OPAQUE):  # only a handler of this kind can fit a command buffer
        settings |= {"api_version": 4, "backend_config": {}}
    return stock(call_target_name, **settings)


def _opaque_name(stock: Any, *kind: Any) -> str:
    """Renames a cuDNN call. XLA then plans its memory, and does not ask a GPU to compile it."""
    name: str = stock(*kind).removesuffix(_OPAQUE) + _OPAQUE
    ffi.register(name, lambda _: None, "CUDA")
    return name
