"""What each Triton program in a lowered function asks of the GPU. No GPU is needed."""

import dataclasses
import functools
import os
import re
import subprocess
import tempfile
import zlib
from pathlib import Path
from typing import Any

from google.protobuf import empty_pb2, unknown_fields
from jax.stages import Lowered

from praxis_cudnn_attn.compat.private import Private

_ASSEMBLER = Private("triton.backends.nvidia.compiler", "get_ptxas")
# The launch is a compressed protocol buffer, which the text shows as an escaped string.
_LAUNCH = re.compile(r'custom_call @triton_kernel_call.*?(?:opaque|config) = "(x[^"]*)"')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|\\)")


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    shared_bytes: int
    registers: int  # for each thread
    spilled_bytes: int  # stores to memory for want of registers


def programs(lowered: Lowered) -> list[Program]:
    return [_read(launch) for launch in dict.fromkeys(_LAUNCH.findall(lowered.as_text()))]


@functools.cache
def _read(escaped: str) -> Program:
    def unescape(match: re.Match[bytes]) -> bytes:
        return match[1] if match[1] == b"\\" else bytes([int(match[1], 16)])

    # The fields' numbers are those of jaxlib's triton.proto.
    launch = _fields(zlib.decompress(_ESCAPE.sub(unescape, escaped.encode())))
    kernel = _fields(_fields(launch[1])[1])
    name, shared_bytes, ptx = kernel[1].decode(), kernel.get(3, 0), kernel[4].decode()
    report = _assemble(ptx)
    return Program(name, shared_bytes, _number("Used", report), _number("stack frame,", report))


def _fields(message: bytes) -> dict[int, Any]:
    parsed = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return {field.field_number: field.data for field in parsed}


def _assemble(ptx: str) -> str:
    capability = _number(".target sm_", ptx)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "program.ptx")
        source.write_text(ptx)
        architecture = f"sm_{capability}{'a' * (capability >= 90)}"
        command = [_ASSEMBLER.get()(capability).path, "-v", f"-arch={architecture}", source]
        run = subprocess.run(
            [*command, "-o", os.devnull], capture_output=True, text=True, check=True
        )
    return run.stderr


def _number(before: str, text: str) -> int:
    return int(re.findall(rf"{before} ?(\d+)", text)[0])
