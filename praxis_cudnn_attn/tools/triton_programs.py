"""What each Triton program in a lowered function asks of the GPU. No GPU is needed."""

import dataclasses
import functools
import re
import subprocess
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import empty_pb2, unknown_fields
from jax.stages import Lowered

from praxis_cudnn_attn.compat.private import Private

_CUDA_FOLDER = Private("jax._src.lib", "cuda_path")

# The launch is a compressed protocol buffer, which the text shows as an escaped string.
_LAUNCH = re.compile(r'custom_call @triton_kernel_call.*?(?:opaque|config) = "(x[^"]*)"')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|\\)")


class _Assembled(NamedTuple):
    cubin: bytes
    report: str


@dataclasses.dataclass(frozen=True)
class Program:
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
            assembler = Path(_CUDA_FOLDER.get(), "bin", "ptxas")
            command = [str(assembler), "-v", f"-arch={architecture}", str(source), "-o", str(cubin)]
            run = subprocess.run(command, capture_output=True, text=True, check=True)
            return _Assembled(cubin.read_bytes(), run.stderr)


def programs(lowered: Lowered) -> list[Program]:
    return [_read(launch) for launch in dict.fromkeys(_LAUNCH.findall(lowered.as_text()))]


@functools.cache
def _read(escaped: str) -> Program:
    def unescape(match: re.Match[bytes]) -> bytes:
        return match[1] if match[1] == b"\\" else bytes([int(match[1], 16)])

    # The fields' numbers are those of jaxlib's triton.proto.
    launch = _fields(zlib.decompress(_ESCAPE.sub(unescape, escaped.encode())))
    kernel = _fields(_fields(launch[1])[1])
    return Program(kernel[1].decode(), kernel[2], kernel.get(3, 0), kernel[4].decode())


def _fields(message: bytes) -> dict[int, Any]:
    parsed = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return {field.field_number: field.data for field in parsed}


def _number(before: str, text: str) -> int:
    return int(re.findall(rf"{before} ?(\d+)", text)[0])
