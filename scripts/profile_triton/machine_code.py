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
    """One instruction of the disassembled program."""

    text: str
    is_conditional: bool

    @property
    def name(self) -> str:
        """The operation, without its modifiers or operands."""
        return re.split(r"[. ]", self.text)[0]


@dataclasses.dataclass(frozen=True)
class Turn:
    """What one turn of a loop does, in total over all of a program's threads."""

    instructions: int
    multiply_adds: int  # on the tensor cores
    loaded_bytes: int  # from the GPU's main memory or its caches
    spill_instructions: int  # of one thread
    atomics: int
    logits: int  # by the exponentials, unless a function or a cap has its own


def tile_loops(program: TritonProgram) -> list[Turn]:
    """Counts one turn of each loop over tiles, in the order of the code.

    A loop over tiles is an innermost one of those that take exponentials.
    """
    code, labels = _disassemble(program)
    multiply_adds = list(_multiply_adds(code, program.warps))
    is_exponential = [instruction.text.startswith("MUFU.EX2") for instruction in code]
    loops = [loop for loop in _loops(code, labels) if any(is_exponential[at] for at in loop)]
    innermost = [loop for loop in loops if not any(set(other) < set(loop) for other in loops)]

    threads = WARP * program.warps
    turns = []
    for loop in innermost:
        names = [code[at].name for at in loop]
        exponentials = sum(is_exponential[at] for at in loop)
        # Round down to a power of two, since the forward pass has a few more, for its running sums.
        logits_per_thread = 2 ** (exponentials.bit_length() - 1)
        turn = Turn(
            instructions=threads * len(loop),
            multiply_adds=sum(multiply_adds[at] for at in loop),
            loaded_bytes=threads * sum(_loaded_bytes(code[at]) for at in loop),
            spill_instructions=sum(name in ("LDL", "STL") for name in names),
            atomics=threads * sum(name in ("RED", "REDG", "ATOM", "ATOMG") for name in names),
            logits=threads * logits_per_thread,
        )
        turns.append(turn)
    return turns


def _disassemble(program: TritonProgram) -> tuple[list[Instruction], dict[str, int]]:
    """Returns the instructions, and the index of the one at each label."""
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
    """Yields the indices of each loop's instructions, from a label to a jump back to it."""
    # Waits on a barrier are placed after the program's end and jump back, but are not loops.
    end = max(at for at, instruction in enumerate(code) if instruction.name == "EXIT")
    for at, instruction in enumerate(code[:end]):
        jump = _TARGET.search(instruction.text)
        if jump and labels[jump[1]] <= at:
            yield range(labels[jump[1]], at + 1)


def _multiply_adds(code: list[Instruction], warps: int) -> Iterator[int]:
    """Yields each instruction's multiply-adds on the tensor cores, over all of the warps."""
    constants: dict[str, int] = {}  # the last one moved into each uniform register
    for text, _ in code:
        move = re.match(r"UMOV (UR\d+), (0x\w+)", text)
        if move:
            constants[move[1]] = int(move[2], 16)

        ampere = re.match(r"HMMA\.168(\d+)", text)
        hopper = re.match(r"HGMMA\.64x(\d+)x(\d+)", text)
        blackwell = re.match(r"UTCHMMA.*idesc\[(UR\d+)\]", text)
        if ampere:  # each warp has its own product of 16 × 8 × K
            yield 16 * 8 * int(ampere[1]) * warps
        elif hopper:  # four warps share a product
            yield 64 * int(hopper[1]) * int(hopper[2]) * warps // 4
        elif blackwell:  # all warps share a product
            yield _described_size(constants[blackwell[1]])
        else:
            yield 0


def _described_size(descriptor: int) -> int:
    """Reads a product's multiply-adds from an instruction descriptor of PTX's `tcgen05.mma`."""
    rows = ((descriptor >> 24) & 0x1F) * 16
    columns = ((descriptor >> 17) & 0x3F) * 8
    is_tf32 = ((descriptor >> 7) & 0x7) == 2
    return rows * columns * (8 if is_tf32 else 16)


def _loaded_bytes(instruction: Instruction) -> int:
    """Returns the bytes that an instruction loads from global memory, for one thread."""
    if instruction.name not in ("LDG", "LDGSTS"):
        return 0
    bits = re.search(r"\.[US]?(8|16|64|128)\b", instruction.text.split()[0])
    return int(bits[1]) // 8 if bits else 4
