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

# They move nothing, or else only wait for the network, which a best case leaves out.
_FREE = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|after-all|opt-barrier|.*-id|.*-done"
    r"|all-.*|collective-.*|reduce-scatter.*|async-.*"
)
_SLICES = "dynamic-slice", "slice", "gather"


@dataclasses.dataclass(frozen=True)
class Work:
    flops: float = 0  # of matrix products alone
    bytes: float = 0
    product_seconds: float = 0  # what those FLOPs take at the chip's peak rate for their dtypes
    launches: float = 0  # a library's call is one, however many kernels it starts

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(operator.add, dataclasses.astuple(self), dataclasses.astuple(other)))

    def __mul__(self, times: float) -> "Work":
        return Work(*(one * times for one in dataclasses.astuple(self)))


class Count(NamedTuple):
    kernels: Work  # the fused attention kernels, of which only the bytes are known
    rest: Work


class _Instruction(NamedTuple):
    name: str
    arrays: list[tuple[int, list[int]]]  # of its result: each one's bits an element, and its shape
    operation: str
    operands: list[str]
    settings: str

    @property
    def bytes(self) -> float:
        return sum(bits * math.prod(shape) for bits, shape in self.arrays) / 8

    def calls(self, setting: str) -> list[str]:
        found = re.search(rf"\b{setting}=(\{{.*?\}}|\S+)", self.settings)
        return _NAME.findall(found[1]) if found else []


type _Computation = dict[str, _Instruction]


def count(text: str, gpu: Gpu) -> Count:
    """Of the whole program. A conditional counts as its cheapest branch."""
    computations, entry = _computations(text)
    return _Counter(computations, gpu).of(entry)


def of_one_layer(text: str, gpu: Gpu, layers: int, branch: int) -> Work:
    """One turn of each loop over a scanned model's layers, when conditionals take this branch."""
    computations, entry = _computations(text)
    counter, total = _Counter(computations, gpu, branch), Work()
    for one in computations[entry].values():
        if one.operation == "while" and _turns(one) == layers:
            kernels, rest = counter.of(one.calls("body")[0])
            # A kernel's own operands are the same for every attention, so only its launch counts.
            total += rest + Work(launches=kernels.launches)
    return total


def _computations(text: str) -> tuple[dict[str, _Computation], str]:
    """By name, and the name of the one at which the program starts."""
    computations, entry = {}, ""
    for is_entry, name, body in _COMPUTATION.findall(text):
        computations[name] = {one.name: one for one in _instructions(body)}
        entry = name if is_entry else entry
    return computations, entry


def _turns(loop: _Instruction) -> int:
    """A loop that depends on the data counts once."""
    known = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.settings)
    return int(known[1]) if known else 1


def _instructions(body: str) -> Iterator[_Instruction]:
    for name, result, operation, operands, settings in _INSTRUCTION.findall(body):
        arrays = [
            (int(re.findall(r"\d+", f"{kind} 8")[0]), [int(one) for one in shape.split(",") if one])
            for kind, shape in _ARRAY.findall(result)
        ]
        yield _Instruction(name, arrays, operation, _NAME.findall(operands), settings)


@dataclasses.dataclass
class _Counter:
    computations: dict[str, _Computation]
    gpu: Gpu
    branch: int | None = None

    def of(self, name: str) -> Count:
        computation = self.computations[name]
        parts = [self._of_one(one, computation) for one in computation.values()]
        return Count(*(sum(side, Work()) for side in zip(*parts, strict=True)))

    def _of_one(self, one: _Instruction, around: _Computation) -> Count:
        if one.operation == "while":
            body = self.of(one.calls("body")[0])
            return Count(*(side * _turns(one) for side in body))
        if one.operation == "conditional" and self.branch is not None:
            return self.of(one.calls("branch_computations")[self.branch])
        if one.operation in ("conditional", "call"):
            names = one.calls("(?:branch_computations|to_apply|true_computation)")
            branches = map(self.of, names + one.calls("false_computation"))
            return min(branches, key=lambda count: count.kernels.bytes + count.rest.bytes)
        if _FREE.fullmatch(one.operation):
            return Count(Work(), Work())
        work = Work(bytes=self._bytes(one, around), launches=1)
        for flops, bits in self._products(one, around):
            work += Work(flops, 0, flops / self.gpu.flops_a_second(bits))
        return Count(work, Work()) if hlo.KERNEL.search(one.settings) else Count(Work(), work)

    def _products(self, one: _Instruction, around: _Computation) -> Iterator[tuple[float, int]]:
        """The FLOPs of each matrix product, and the bits of its operands."""
        for name in one.calls("calls"):
            for inner in self.computations[name].values():
                yield from self._products(inner, self.computations[name])
        summed = re.search(r'lhs_contracting_dim(?:s=\{|ensions":\[)(.*?)[]}]', one.settings)
        if summed and one.operation in ("dot", "custom-call"):
            bits, shape = around[one.operands[0]].arrays[0]
            length = math.prod(shape[int(axis)] for axis in json.loads(f"[{summed[1]}]"))
            yield 2 * math.prod(one.arrays[0][1]) * length, bits

    def _bytes(self, one: _Instruction, around: _Computation) -> float:
        if one.operation == "custom-call":  # a last result of bytes is scratch memory
            results = one._replace(arrays=one.arrays[: -1 if one.arrays[-1][0] == 8 else None])
            return results.bytes + sum(around[name].bytes for name in set(one.operands))
        if one.operation not in ("fusion", "fusion-start"):
            read = sum(_read(around[name], {one.name: one}) for name in set(one.operands))
            return read + _written(one, around)
        inner = self.computations[one.calls("calls")[0]]
        parameters = (part for part in inner.values() if part.operation == "parameter")
        return sum(_read(part, inner) for part in parameters) + _written(
            [*inner.values()][-1], inner
        )


def _read(array: _Instruction, computation: _Computation) -> float:
    """A loop over layers takes only a slice of their stacked weights, or updates one in place."""
    total = 0.0
    for user in computation.values():
        if array.name not in user.operands:
            continue
        is_first = user.operands[0] == array.name
        if user.operation == "bitcast" and user is not [*computation.values()][-1]:
            total += _read(user, computation)
        elif is_first and user.operation in _SLICES:
            total += user.bytes
        elif not (is_first and user.operation == "dynamic-update-slice"):
            total += array.bytes
    return min(total, array.bytes)


def _written(result: _Instruction, computation: _Computation) -> float:
    if result.operation in ("tuple", "bitcast"):
        return sum(_written(computation[name], computation) for name in result.operands)
    if result.operation == "dynamic-update-slice":
        return computation[result.operands[1]].bytes
    return result.bytes
