"""Reads a program that was compiled for a GPU: its memory, its kernels, and what each needs."""

import collections
import dataclasses
import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from jax.stages import Compiled, Lowered

from praxis_cudnn_attn.attention.backends.triton import launch
from praxis_cudnn_attn.compat.private import Private

KERNEL = re.compile(
    r'custom_call_target="(__cudnn\$fmha\w+|praxis_cudnn_attention_graph'
    r"|tpu_custom_call|triton(?=_kernel_call))"
)
_COLLECTIVE = re.compile(
    r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)
_WORKSPACE = re.compile(
    r'u8\[(\d+)\]\S*\) custom-call\(.*"(?:praxis_cudnn_attention|__cudnn\$fmha)'
)
_CONTROL_FLOW = re.compile(r" (while|conditional)\(")
# A thunk is one step of XLA's runtime. In a dump, the thunks inside another are indented.
_THUNK = re.compile(r"^( *)\d+: k(\w+)", re.MULTILINE)

GIB = 2**30

_CUDA_FOLDER = Private("jax._src.lib", "cuda_path")


class Memory(NamedTuple):
    """The memory that a program needs on each device, in bytes."""

    temporary: int  # with the workspace
    total: int  # with the arguments and results too
    workspace: int  # cuDNN's largest


def memory(compiled: Compiled) -> Memory:
    """Returns the memory that XLA has planned for a program."""
    sizes = compiled.memory_analysis()
    assert sizes is not None
    workspaces = _WORKSPACE.findall(compiled.as_text() or "")
    temporary = sizes.temp_size_in_bytes
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return Memory(
        temporary=temporary,
        total=sizes.argument_size_in_bytes + temporary + results,
        workspace=max(map(int, workspaces), default=0),
    )


def kernels(compiled: Compiled) -> dict[str, int]:
    """Counts the attention kernels in the program's text, by name.

    Those in every branch of a conditional are counted, although only one branch runs.
    """
    targets = KERNEL.findall(compiled.as_text() or "")
    names = [target.removeprefix("__cudnn$").removeprefix("praxis_") for target in targets]
    return dict(collections.Counter(names))


def collectives(compiled: Compiled) -> dict[str, int]:
    """Counts the collective operations in the program's text, by kind."""
    return dict(collections.Counter(_COLLECTIVE.findall(compiled.as_text() or "")))


def control_flow(compiled: Compiled) -> dict[str, int]:
    """Counts the loops and the conditionals, at each of which a GPU's host may have to wait."""
    return dict(collections.Counter(_CONTROL_FLOW.findall(compiled.as_text() or "")))


def host_waits(dump: Path) -> int:
    """Counts the conditionals outside a command buffer, in the program dumped in this folder.

    At each, the host copies the branch's number from the GPU, and so waits for all earlier work.
    """
    file = max(dump.glob("*.thunk_sequence*.txt"))  # there is a second if XLA made any buffer
    waits = 0
    buffer_depth = None  # the indentation of the command buffer that is being skipped
    for indent, kind in _THUNK.findall(file.read_text()):
        if buffer_depth is not None and len(indent) > buffer_depth:
            continue
        buffer_depth = len(indent) if kind == "CommandBuffer" else None
        if kind == "Conditional":
            waits += 1
    return waits


class _Assembled(NamedTuple):
    cubin: bytes
    report: str  # what the assembler printed


@dataclasses.dataclass(frozen=True)
class TritonProgram:
    """A compiled Triton program. Its PTX is assembled when a property first needs that."""

    name: str
    warps: int
    shared_bytes: int
    ptx: str = dataclasses.field(repr=False)

    @property
    def cubin(self) -> bytes:
        """The program's machine code."""
        return self._assembled.cubin

    @property
    def registers(self) -> int:
        """The number of registers that each thread uses."""
        return _number_after("Used", self._assembled.report)

    @property
    def spilled_bytes(self) -> int:
        """The bytes that a thread stores to memory for lack of registers."""
        return _number_after("stack frame,", self._assembled.report)

    @functools.cached_property
    def _assembled(self) -> _Assembled:
        """The output of JAX's assembler, which is the one that a job uses. Triton has another."""
        capability = _number_after(".target sm_", self.ptx)
        architecture = f"sm_{capability}a" if capability >= 90 else f"sm_{capability}"
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "program.ptx")
            cubin = Path(folder, "program.cubin")
            source.write_text(self.ptx)
            command = [_find_ptxas(), "-v", f"-arch={architecture}", str(source), "-o", str(cubin)]
            process = subprocess.run(command, capture_output=True, text=True, check=True)
            return _Assembled(cubin.read_bytes(), process.stderr)


def triton_programs(lowered: Lowered) -> list[TritonProgram]:
    """Returns each distinct Triton program that a lowered function launches."""
    return list(map(_triton_program, launch.compiled_programs(lowered)))


@functools.cache  # so that each program is assembled only once
def _triton_program(compiled: launch.Compiled) -> TritonProgram:
    return TritonProgram(*compiled)


def _find_ptxas() -> str:
    """Returns the path of CUDA's assembler.

    JAX knows the folder of the wheel for CUDA 12. The wheel for CUDA 13 has another folder, and a
    toolkit's assembler is looked for on the PATH.
    """
    cuda_folders = [_CUDA_FOLDER.get()]
    nvidia = importlib.util.find_spec("nvidia")
    if nvidia and nvidia.submodule_search_locations:
        cuda_folders += [Path(root, "cu13") for root in nvidia.submodule_search_locations]
    bin_folders = [str(Path(folder, "bin")) for folder in cuda_folders if folder]

    ptxas = shutil.which("ptxas", path=os.pathsep.join(bin_folders + os.get_exec_path()))
    if not ptxas:
        raise FileNotFoundError("Expected CUDA's ptxas, and found none. Install the cuda12 extra.")
    return ptxas


def _number_after(label: str, text: str) -> int:
    """Returns the first integer that follows `label` in the text."""
    return int(re.findall(rf"{label} ?(\d+)", text)[0])
