"""Counts the FLOPs, bytes and launches of a program that was compiled for a GPU.

XLA's own count knows nothing of a custom call, which cuBLAS's products are, and counts the body of
a loop once. So this reads the program's text.
"""

import dataclasses
import json
import math
import operator
import re
from collections.abc import Iterator
from typing import NamedTuple

from praxis_cudnn_attn.simulation.chips import Gpu
from praxis_cudnn_attn.tools import hlo

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(,.*)?$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")
_CONTRACTING_AXES = re.compile(r'lhs_contracting_dim(?:s=\{|ensions":\[)(.*?)[]}]')

# These operations move nothing, or else only wait for the network, which a best case leaves out.
_FREE = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|after-all|opt-barrier|.*-id|.*-done"
    r"|all-.*|collective-.*|reduce-scatter.*|async-.*"
)
_SLICES = "dynamic-slice", "slice", "gather"


@dataclasses.dataclass(frozen=True)
class Work:
    """The work that a part of a program does on one device."""

    flops: float = 0  # of matrix products alone
    bytes: float = 0
    product_seconds: float = 0  # what those FLOPs take at the chip's peak rate for their dtypes
    launches: float = 0  # a library's call is one, however many kernels it starts

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(operator.add, dataclasses.astuple(self), dataclasses.astuple(other)))

    def __mul__(self, times: float) -> "Work":
        return Work(*(figure * times for figure in dataclasses.astuple(self)))


class Count(NamedTuple):
    """A program's work, divided between the fused attention kernels and all else."""

    kernels: Work  # the fused attention kernels, of which only the bytes are known
    rest: Work


class _Array(NamedTuple):
    bits: int  # of one element
    shape: list[int]


class _Instruction(NamedTuple):
    """One line of HLO, which reads `%name = results operation(operands), attributes`."""

    name: str
    results: list[_Array]
    operation: str
    operands: list[str]  # the names of other instructions
    attributes: str

    @property
    def bytes(self) -> float:
        """The size of its results."""
        return sum(bits * math.prod(shape) for bits, shape in self.results) / 8

    def callees(self, attribute: str) -> list[str]:
        """Returns the computations that an attribute names. `attribute` is a regular expression."""
        match = re.search(rf"\b{attribute}=(\{{.*?\}}|\S+)", self.attributes)
        return _NAME.findall(match[1]) if match else []


type _Computation = dict[str, _Instruction]  # by name, in order, so that its result comes last


def count(text: str, gpu: Gpu) -> Count:
    """Counts the work of a program, from its text. A conditional costs its cheapest branch."""
    computations, entry = _parse_program(text)
    return _Counter(computations, gpu).count_computation(entry)


def count_one_layer(text: str, gpu: Gpu, layers: int, branch: int) -> Work:
    """Counts the work of one layer of a scanned model: one turn of each loop over the layers.

    Args:
      text: The compiled program's text.
      gpu: The chip that it was compiled for.
      layers: The number of layers. An outermost loop of that many turns is taken to be over them.
      branch: The index of the branch that every conditional takes.
    """
    computations, entry = _parse_program(text)
    counter = _Counter(computations, gpu, branch)
    total = Work()
    for instruction in computations[entry].values():
        if instruction.operation == "while" and _trip_count(instruction) == layers:
            kernels, rest = counter.count_computation(instruction.callees("body")[0])
            # A kernel's own operands are the same for every attention, so only its launch counts.
            total += rest + Work(launches=kernels.launches)
    return total


def _parse_program(text: str) -> tuple[dict[str, _Computation], str]:
    """Returns the computations by name, and the name of the one at which the program starts."""
    computations = {}
    entry = ""
    for is_entry, name, body in _COMPUTATION.findall(text):
        computations[name] = _parse_computation(body)
        if is_entry:
            entry = name
    return computations, entry


def _parse_computation(body: str) -> _Computation:
    computation = {}
    for name, result_types, operation, operands, attributes in _INSTRUCTION.findall(body):
        results = [_parse_array(dtype, shape) for dtype, shape in _ARRAY.findall(result_types)]
        operand_names = _NAME.findall(operands)
        computation[name] = _Instruction(name, results, operation, operand_names, attributes)
    return computation


def _parse_array(dtype: str, shape: str) -> _Array:
    """Parses the two parts of a type such as `bf16[8,128]`."""
    digits = re.search(r"\d+", dtype)
    bits = int(digits[0]) if digits else 8  # `pred` takes a byte
    return _Array(bits, [int(size) for size in shape.split(",") if size])


def _trip_count(loop: _Instruction) -> int:
    """Returns how many turns a loop takes, or 1 if that depends on the data."""
    known = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes)
    return int(known[1]) if known else 1


@dataclasses.dataclass
class _Counter:
    """Adds up the work of a program's computations, following loops, conditionals and calls."""

    computations: dict[str, _Computation]
    gpu: Gpu
    branch: int | None = None  # the one that conditionals take, or None for the cheapest

    def count_computation(self, name: str) -> Count:
        """Counts the computation of this name, with all those that it calls."""
        computation = self.computations[name]
        kernels = rest = Work()
        for instruction in computation.values():
            part = self._count_instruction(instruction, computation)
            kernels += part.kernels
            rest += part.rest
        return Count(kernels, rest)

    def _count_instruction(self, instruction: _Instruction, parent: _Computation) -> Count:
        operation = instruction.operation
        if operation == "while":
            body = self.count_computation(instruction.callees("body")[0])
            turns = _trip_count(instruction)
            return Count(body.kernels * turns, body.rest * turns)
        if operation == "conditional" and self.branch is not None:
            return self.count_computation(instruction.callees("branch_computations")[self.branch])
        if operation in ("conditional", "call"):
            names = instruction.callees("(?:branch_computations|to_apply|true_computation)")
            names += instruction.callees("false_computation")
            branches = map(self.count_computation, names)
            return min(branches, key=lambda count: count.kernels.bytes + count.rest.bytes)
        if _FREE.fullmatch(operation):
            return Count(kernels=Work(), rest=Work())

        work = Work(bytes=self._bytes_moved(instruction, parent), launches=1)
        for flops, bits in self._products(instruction, parent):
            work += Work(flops=flops, product_seconds=flops / self.gpu.flops_a_second(bits))
        if hlo.KERNEL.search(instruction.attributes):
            return Count(kernels=work, rest=Work())
        return Count(kernels=Work(), rest=work)

    def _products(
        self, instruction: _Instruction, parent: _Computation
    ) -> Iterator[tuple[float, int]]:
        """Yields the FLOPs of each matrix product in an instruction, and its operands' bits."""
        for name in instruction.callees("calls"):
            callee = self.computations[name]
            for inner in callee.values():
                yield from self._products(inner, callee)

        contracting = _CONTRACTING_AXES.search(instruction.attributes)
        if contracting and instruction.operation in ("dot", "custom-call"):
            left = parent[instruction.operands[0]].results[0]
            axes = json.loads(f"[{contracting[1]}]")
            summed_length = math.prod(left.shape[int(axis)] for axis in axes)
            yield 2 * math.prod(instruction.results[0].shape) * summed_length, left.bits

    def _bytes_moved(self, instruction: _Instruction, parent: _Computation) -> float:
        """Returns the bytes that an instruction reads and writes."""
        if instruction.operation in ("fusion", "fusion-start"):
            body = self.computations[instruction.callees("calls")[0]]
            parameters = [inner for inner in body.values() if inner.operation == "parameter"]
            read = sum(_bytes_read(parameter, body) for parameter in parameters)
            return read + _bytes_written(_root(body), body)

        operands = [parent[name] for name in set(instruction.operands)]
        if instruction.operation == "custom-call":
            if instruction.results[-1].bits == 8:  # a last result of bytes is scratch memory
                instruction = instruction._replace(results=instruction.results[:-1])
            return instruction.bytes + sum(operand.bytes for operand in operands)

        by_itself = {instruction.name: instruction}
        read = sum(_bytes_read(operand, by_itself) for operand in operands)
        return read + _bytes_written(instruction, parent)


def _root(computation: _Computation) -> _Instruction:
    """Returns the instruction that gives the computation's result."""
    return list(computation.values())[-1]


def _bytes_read(array: _Instruction, computation: _Computation) -> float:
    """Returns how many bytes of `array` the computation reads.

    That may be fewer than all of them. A loop over layers takes only a slice of their stacked
    weights, or updates one in place.
    """
    total = 0.0
    for user in computation.values():
        if array.name not in user.operands:
            continue
        is_first = user.operands[0] == array.name
        if user.operation == "bitcast" and user is not _root(computation):
            total += _bytes_read(user, computation)
        elif is_first and user.operation in _SLICES:
            total += user.bytes
        elif not (is_first and user.operation == "dynamic-update-slice"):
            total += array.bytes
    return min(total, array.bytes)


def _bytes_written(result: _Instruction, computation: _Computation) -> float:
    """Returns how many bytes are written for `result`. An update in place writes only its slice."""
    if result.operation in ("tuple", "bitcast"):
        return sum(_bytes_written(computation[name], computation) for name in result.operands)
    if result.operation == "dynamic-update-slice":
        return computation[result.operands[1]].bytes
    return result.bytes
