"""Evaluates a graph of cuDNN's on the CPU, from the text and buffers that the handler would get.

It shares no code with the backend, and knows no more of caps than the handler does: a score
function's steps are carried out one by one. It keeps cuDNN's rounding, its refusals and the traps
that others have reported, by their numbers in NVIDIA's cudnn-frontend repository. Whatever cuDNN
does not promise to write is NaN.
"""

import ctypes
import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from praxis_cudnn_attn.attention.backends.cudnn.handler import TARGET
from praxis_cudnn_attn.simulation import ffi

type _Array = NDArray[Any]

_TILE = 128
_DTYPES: dict[str, Any] = {
    "BFLOAT16": jnp.bfloat16,
    "HALF": np.float16,
    "FLOAT": np.float32,
    "INT32": np.int32,
    "INT64": np.int64,
    "BOOLEAN": np.bool_,
}
_MODES: dict[str, Any] = {
    "SUB": np.subtract,
    "MUL": np.multiply,
    "TANH_FWD": np.tanh,
    "CMP_LT": np.less,
    "LOGICAL_AND": np.logical_and,
    "BINARY_SELECT": lambda if_true, if_false, test: np.where(test, if_true, if_false),
}


@functools.cache
def register() -> None:
    ffi.register(TARGET, lambda call: run(json.loads(call.texts["graph"]), call.buffers))


def run(graph: dict[str, Any], buffers: list[ffi.Buffer]) -> None:
    tensors = _Tensors(graph, buffers)
    _refuse_what_cudnn_would(graph, tensors)
    for buffer in {one["buffer"] for one in graph["tensors"] if one["is_result"]}:
        ctypes.memset(buffers[buffer].address, 0xFF, buffers[buffer].size)
    with np.errstate(all="ignore"):
        for sequence in tensors.sequences():
            (_backward if "d_out" in tensors.named else _forward)(graph, tensors, sequence)


class _Sequence(NamedTuple):
    number: int
    q_len: int
    kv_len: int


class _Tensors:
    def __init__(self, graph: dict[str, Any], buffers: list[ffi.Buffer]) -> None:
        self.named = {one["name"]: one for one in graph["tensors"]}
        self._buffers = buffers

    def sequences(self) -> Iterator[_Sequence]:
        for number in range(self.named["query"]["dim"][0]):
            q_len, kv_len = (
                self.entry(lengths, number) if lengths in self.named else self.named[rows]["dim"][2]
                for lengths, rows in (("q_lengths", "query"), ("kv_lengths", "key"))
            )
            if q_len:
                yield _Sequence(number, q_len, kv_len)

    def entry(self, name: str, number: int) -> int:
        return int(self._flat(name)[number * self.named[name]["stride"][0]])

    def read(self, name: str, sequence: _Sequence, length: int) -> _Array:
        """`[heads, positions, size]`, in whole tiles. The last takes in whatever follows (740)."""
        flat, places = self._flat(name), self._places(name, sequence, -(-length // _TILE) * _TILE)
        is_there = np.arange(places.shape[1])[:, None] < self.named[name]["dim"][2]
        if places[:, :length].max(initial=0) >= flat.size:
            raise IndexError(f"A sequence of {name} reaches outside its buffer.")
        found = np.take(flat, places, mode="clip").astype(np.float32)
        return np.where(is_there & (places < flat.size), found, 0)

    def write(self, name: str, sequence: _Sequence, length: int, rows: _Array) -> None:
        flat = self._flat(name)
        flat[self._places(name, sequence, length)] = rows[:, :length].astype(flat.dtype)

    def _places(self, name: str, sequence: _Sequence, length: int) -> _Array:
        tensor = self.named[name]
        (_, heads, _, size), strides = tensor["dim"], tensor["stride"]
        first = sequence.number * strides[0]
        if "offsets" in tensor:
            first = self.entry(tensor["offsets"], sequence.number)
        head, position, element = np.ogrid[:heads, :length, :size]
        return first + head * strides[1] + position * strides[2] + element * strides[3]

    def _flat(self, name: str) -> _Array:
        tensor = self.named[name]
        address, size = self._buffers[tensor["buffer"]]
        if tensor["byte"] % 16:
            raise ValueError(f"cuDNN needs {name} to start at a multiple of 16 bytes.")
        dtype, memory = (
            np.dtype(_DTYPES[tensor["type"]]),
            (ctypes.c_char * size).from_address(address),
        )
        return np.frombuffer(
            memory, dtype, (size - tensor["byte"]) // dtype.itemsize, tensor["byte"]
        )


def _refuse_what_cudnn_would(graph: dict[str, Any], tensors: _Tensors) -> None:
    query, lse = tensors.named["query"], tensors.named["lse"]
    (_, heads, q_len, size), kv_heads = query["dim"], tensors.named["key"]["dim"][1]
    faults = {
        "takes no flag beside a score function": "flags" in graph and "score" in graph,
        "needs a head size that is a multiple of 8": size % 8,
        "ignores the number of tokens unless the head size is a multiple of 16": (
            "tokens" in graph and size % 16
        ),
        "gives gradients of 0 unless ragged statistics lie by token (462)": (
            "tokens" in graph and lse["stride"][2] != heads
        ),
        "writes the statistics of only each group's first head, with one query (1083)": (
            q_len == 1 and heads != kv_heads and "offsets" in lse
        ),
    }
    for fault, applies in faults.items():
        if applies:
            raise NotImplementedError(f"cuDNN {fault}.")
    for sequence in tensors.sequences():
        if not 0 < sequence.kv_len <= tensors.named["key"]["dim"][2] or sequence.q_len > q_len:
            raise ValueError(f"cuDNN is not promised to serve {sequence}.")


def _evaluated(steps: list[dict[str, Any]], known: dict[str, Any], given: _Array) -> _Array:
    """The last step's result. All of them are added to `known`."""
    known["given"] = result = given
    for step in steps:
        inputs = [known[name] for name in step["inputs"]]
        if step["mode"] == "GEN_INDEX":
            result = np.indices(given.shape, sparse=True)[step["axis"] - 1]
        elif step["mode"] == "BAND":
            result = _within_band(step, *inputs)
        else:
            result = _MODES[step["mode"]](*inputs)
        known[step["name"]] = result = result.astype(_DTYPES[step["type"]])
    return result


def _logits(
    graph: dict[str, Any], sequence: _Sequence, query: _Array, key: _Array
) -> tuple[_Array, dict[str, Any]]:
    """Also all that the score function worked out on its way."""
    products = np.float32(graph["scale"]) * (query @ key.swapaxes(1, 2))
    known: dict[str, Any] = {name: np.float32(one) for name, one in graph["constants"].items()}
    known |= {"q_lengths": sequence.q_len, "kv_lengths": sequence.kv_len, "minus_infinity": -np.inf}
    if "score" in graph:
        return _evaluated(graph["score"], known, products), known
    if graph["flags"]["lengths"]:
        _, row, column = np.indices(products.shape, sparse=True)
        products = np.where((row < sequence.q_len) & (column < sequence.kv_len), products, -np.inf)
    return _within_band(graph["flags"], products), known


def _within_band(band: dict[str, Any], logits: _Array) -> _Array:
    row, column = np.arange(logits.shape[1])[:, None], np.arange(logits.shape[2])
    if band["causal"]:
        logits = np.where(row >= column, logits, -np.inf)
    if "window" in band:
        logits = np.where(row - column < band["window"], logits, -np.inf)
    return logits


def _inputs(tensors: _Tensors, sequence: _Sequence) -> list[_Array]:
    """The queries, and keys and values for each of their heads."""
    query = tensors.read("query", sequence, sequence.q_len)
    keys = (tensors.read(name, sequence, sequence.kv_len) for name in ("key", "value"))
    return [query, *(np.repeat(rows, len(query) // len(rows), axis=0) for rows in keys)]


def _forward(graph: dict[str, Any], tensors: _Tensors, sequence: _Sequence) -> None:
    query, key, value = _inputs(tensors, sequence)
    logits, _ = _logits(graph, sequence, query, key)
    top = logits.max(axis=2, keepdims=True)
    weights = np.exp(logits - top)
    total = weights.sum(axis=2, keepdims=True)
    tensors.write("out", sequence, sequence.q_len, _rounded(weights, graph) @ value / total)
    tensors.write("lse", sequence, sequence.q_len, top + np.log(total))


def _backward(graph: dict[str, Any], tensors: _Tensors, sequence: _Sequence) -> None:
    """A logit is hidden before the statistics are taken off, so they must be finite."""
    query, key, value = _inputs(tensors, sequence)
    out, lse, d_out = (
        tensors.read(name, sequence, sequence.q_len) for name in ("out", "lse", "d_out")
    )
    logits, known = _logits(graph, sequence, query, key)
    probs = np.exp(logits - lse)
    delta = (out * d_out).sum(axis=2, keepdims=True)
    d_logits = probs * (d_out @ value.swapaxes(1, 2) - delta)
    d_logits = _evaluated(graph.get("score_gradient", []), known, d_logits)
    d_products = _rounded(np.float32(graph["scale"]) * d_logits, graph)

    def write_for_keys(name: str, weights: _Array, rows: _Array) -> None:
        by_head = _rounded(weights.swapaxes(1, 2) @ rows, graph)  # before each group is summed
        groups = by_head.reshape(tensors.named[name]["dim"][1], -1, *by_head.shape[1:])
        tensors.write(name, sequence, sequence.kv_len, groups.sum(axis=1))

    tensors.write("d_query", sequence, sequence.q_len, d_products @ key)
    write_for_keys("d_key", d_products, query)
    write_for_keys("d_value", _rounded(probs, graph), d_out)


def _rounded(numbers: _Array, graph: dict[str, Any]) -> _Array:
    return numbers.astype(_DTYPES[graph["type"]]).astype(np.float32)
