"""Finds the loops over tiles in a program's machine code, and counts one turn of each."""

import dataclasses
import importlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from praxis_cudnn_attn.tools.hlo import TritonProgram

WARP = 32  # threads

_LINE = re.compile(r"(?P<label>\.L_x_\d+):|\s+/\*[0-9a-f]+\*/\s+(?P<guard>@\S+ )?(?P<text>[^;]*);")
_TARGET = re.compile(r"BRA.*`\((\.L_x_\d+)\)")


class Instruction(NamedTuple):
    text: str
    is_conditional: bool

    @property
    def name(self) -> str:
        return re.split(r"[. ]", self.text)[0]


@dataclasses.dataclass(frozen=True)
class Turn:
    """Totals over all of a program's threads."""

    instructions: int
    multiply_adds: int  # on the tensor cores
    loaded_bytes: int  # from the GPU's main memory or its caches
    spill_instructions: int  # of one thread
    atomics: int
    logits: int  # by the exponentials, unless a function or a cap has its own


def tile_loops(program: TritonProgram) -> list[Turn]:
    """In the order of the code. A loop over tiles is an innermost one that takes exponentials."""
    code, labels = _disassembled(program)
    products = list(_multiply_adds(code, program.warps))
    powers = [one.text.startswith("MUFU.EX2") for one in code]
    loops = [loop for loop in _loops(code, labels) if any(powers[at] for at in loop)]
    threads = WARP * program.warps
    return [
        Turn(
            instructions=threads * len(loop),
            multiply_adds=sum(products[at] for at in loop),
            loaded_bytes=threads * sum(_loaded_bytes(code[at]) for at in loop),
            spill_instructions=sum(code[at].name in ("LDL", "STL") for at in loop),
            atomics=threads * sum(code[at].name in ("RED", "REDG", "ATOM", "ATOMG") for at in loop),
            # The forward pass has a few more, for its running sums.
            logits=threads << (sum(powers[at] for at in loop).bit_length() - 1),
        )
        for loop in loops
        if not any(set(other) < set(loop) for other in loops)
    ]


def _disassembled(program: TritonProgram) -> tuple[list[Instruction], dict[str, int]]:
    """The instructions, and the index of the one at each label."""
    disassembler = importlib.import_module("triton").knobs.nvidia.nvdisasm.path
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(program.cubin)
        file.flush()
        command = [disassembler, "--print-code", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code: list[Instruction] = []
    labels = {}
    for line in filter(None, map(_LINE.match, listing.splitlines())):
        if line["label"]:
            labels[line["label"]] = len(code)
        else:
            code.append(Instruction(line["text"], bool(line["guard"])))
    return code, labels


def _loops(code: list[Instruction], labels: dict[str, int]) -> Iterator[range]:
    """Waits on a barrier are placed after the program's end and jump back, but are not loops."""
    end = max(at for at, one in enumerate(code) if one.name == "EXIT")
    for at, one in enumerate(code[:end]):
        if (target := _TARGET.search(one.text)) and labels[target[1]] <= at:
            yield range(labels[target[1]], at + 1)


def _multiply_adds(code: list[Instruction], warps: int) -> Iterator[int]:
    """Of each instruction, for the whole program."""
    constants: dict[str, int] = {}
    for text, _ in code:
        if match := re.match(r"UMOV (UR\d+), (0x\w+)", text):
            constants[match[1]] = int(match[2], 16)
        if match := re.match(r"HMMA\.168(\d+)", text):  # Ampere: each warp has its own 16 × 8 × K
            yield 16 * 8 * int(match[1]) * warps
        elif match := re.match(r"HGMMA\.64x(\d+)x(\d+)", text):  # Hopper: four warps share one
            yield 64 * int(match[1]) * int(match[2]) * warps // 4
        elif match := re.match(r"UTCHMMA.*idesc\[(UR\d+)\]", text):  # Blackwell: all share one
            yield _described_size(constants[match[1]])
        else:
            yield 0


def _described_size(descriptor: int) -> int:
    """By the layout of the instruction descriptor of PTX's `tcgen05.mma`."""
    rows, columns = (descriptor >> 24 & 0x1F) * 16, (descriptor >> 17 & 0x3F) * 8
    is_tf32 = descriptor >> 7 & 0x7 == 2
    return rows * columns * (8 if is_tf32 else 16)


def _loaded_bytes(instruction: Instruction) -> int:
    if instruction.name not in ("LDG", "LDGSTS"):
        return 0
    bits = re.search(r"\.[US]?(8|16|64|128)\b", instruction.text.split()[0])
    return int(bits[1]) // 8 if bits else 4
