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
_THUNK = re.compile(r"^( *)\d+: k(\w+)", re.MULTILINE)

GIB = 2**30

_CUDA_FOLDER = Private("jax._src.lib", "cuda_path")


class Memory(NamedTuple):
    """Bytes on each device."""

    temporary: int  # with the workspace
    total: int  # with the arguments and results too
    workspace: int  # cuDNN's largest


def memory(compiled: Compiled) -> Memory:
    """XLA's plan."""
    sizes = compiled.memory_analysis()
    assert sizes is not None
    workspace = max(map(int, _WORKSPACE.findall(compiled.as_text() or "")), default=0)
    temporary = sizes.temp_size_in_bytes
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return Memory(temporary, sizes.argument_size_in_bytes + temporary + results, workspace)


def kernels(compiled: Compiled) -> dict[str, int]:
    """The attention kernels in the program's text. Of a conditional's branches, one runs."""
    names = KERNEL.findall(compiled.as_text() or "")
    return dict(
        collections.Counter(name.removeprefix("__cudnn$").removeprefix("praxis_") for name in names)
    )


def collectives(compiled: Compiled) -> dict[str, int]:
    return dict(collections.Counter(_COLLECTIVE.findall(compiled.as_text() or "")))


def control_flow(compiled: Compiled) -> dict[str, int]:
    """The loops and conditionals, at each of which a GPU's host may have to wait."""
    return dict(
        collections.Counter(re.findall(r" (while|conditional)\(", compiled.as_text() or ""))
    )


def host_waits(dump: Path) -> int:
    """The conditionals outside a command buffer, in the program that XLA dumped in this folder.

    At each, the host copies the branch's number from the GPU, and so waits for all earlier work.
    """
    file = max(dump.glob("*.thunk_sequence*.txt"))  # there is a second if XLA made any buffer
    waits, buffer_depth = 0, None
    for indent, kind in _THUNK.findall(file.read_text()):
        if buffer_depth is not None and len(indent) > buffer_depth:
            continue
        buffer_depth = len(indent) if kind == "CommandBuffer" else None
        waits += kind == "Conditional"
    return waits


class _Assembled(NamedTuple):
    cubin: bytes
    report: str


@dataclasses.dataclass(frozen=True)
class TritonProgram:
    name: str
    warps: int
    shared_bytes: int
    ptx: str = dataclasses.field(repr=False)

    @property
    def cubin(self) -> bytes:
        return self._assembled.cubin

    @property
    def registers(self) -> int:
        """For each thread."""
        return _number("Used", self._assembled.report)

    @property
    def spilled_bytes(self) -> int:
        """What a thread stores to memory for want of registers."""
        return _number("stack frame,", self._assembled.report)

    @functools.cached_property
    def _assembled(self) -> _Assembled:
        """By JAX's assembler, which is the one that a job uses. Triton has another of its own."""
        capability = _number(".target sm_", self.ptx)
        architecture = f"sm_{capability}{'a' * (capability >= 90)}"
        with tempfile.TemporaryDirectory() as folder:
            source, cubin = Path(folder, "program.ptx"), Path(folder, "program.cubin")
            source.write_text(self.ptx)
            command = [_assembler(), "-v", f"-arch={architecture}", str(source), "-o", str(cubin)]
            run = subprocess.run(command, capture_output=True, text=True, check=True)
            return _Assembled(cubin.read_bytes(), run.stderr)


def triton_programs(lowered: Lowered) -> list[TritonProgram]:
    return list(map(_triton_program, launch.compiled_programs(lowered)))


@functools.cache
def _triton_program(read: launch.Compiled) -> TritonProgram:
    return TritonProgram(*read)


def _assembler() -> str:
    """JAX knows its folder for CUDA 12. The wheel for CUDA 13 has another, and a toolkit none."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = nvidia.submodule_search_locations or () if nvidia else ()
    folders = [_CUDA_FOLDER.get(), *(Path(root, "cu13") for root in roots)]
    path = [str(Path(folder, "bin")) for folder in folders if folder] + os.get_exec_path()
    if found := shutil.which("ptxas", path=os.pathsep.join(path)):
        return found
    raise FileNotFoundError("Expected CUDA's ptxas, and found none. Install the cuda12 extra.")


def _number(before: str, text: str) -> int:
    return int(re.findall(rf"{before} ?(\d+)", text)[0])
