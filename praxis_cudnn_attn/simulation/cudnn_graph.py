"""Emulates our cuDNN handler on the CPU, from the same JSON graph and buffers that it would get.

`backends/cudnn/graph.py` documents the JSON. The emulator shares no code with the backend, and
knows no more about logit caps than the handler does: it carries out a score function step by step.

It keeps cuDNN's rounding, its refusals, and the faults that others have reported. A number in
parentheses is that of such a report in NVIDIA's cudnn-frontend repository. Whatever cuDNN does not
promise to write is NaN.
"""

import ctypes
import functools
import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from praxis_cudnn_attn.attention.backends.cudnn.handler import TARGET
from praxis_cudnn_attn.simulation import ffi

type _Array = NDArray[Any]
type _Json = dict[str, Any]

_TILE = 128  # cuDNN reads queries and keys in tiles of this many

# By the names that cuDNN gives to its types and operations.
_DTYPES: dict[str, Any] = {
    "BFLOAT16": jnp.bfloat16,
    "HALF": np.float16,
    "FLOAT": np.float32,
    "INT32": np.int32,
    "INT64": np.int64,
    "BOOLEAN": np.bool_,
}
_OPERATIONS: dict[str, Any] = {
    "SUB": np.subtract,
    "MUL": np.multiply,
    "TANH_FWD": np.tanh,
    "CMP_LT": np.less,
    "LOGICAL_AND": np.logical_and,
    "BINARY_SELECT": lambda if_true, if_false, test: np.where(test, if_true, if_false),
}


@functools.cache
def register() -> None:
    """Makes the handler's custom call run this emulator on the CPU."""
    ffi.register(TARGET, lambda call: run(json.loads(call.texts["graph"]), call.buffers))


def run(graph: _Json, buffers: list[ffi.Buffer]) -> None:
    """Runs the pass that `graph` describes, and writes its results into their buffers."""
    tensors = _Tensors(graph, buffers)
    _refuse_what_cudnn_would(graph, tensors)

    for index in {tensor["buffer"] for tensor in graph["tensors"] if tensor["is_result"]}:
        buffers[index].fill(ffi.NAN_BYTE)

    run_pass = _backward if "d_out" in tensors.named else _forward
    with np.errstate(all="ignore"):
        for sequence in tensors.sequences():
            run_pass(graph, tensors, sequence)


class _Sequence(NamedTuple):
    """One row of a call, or one slot of a packed call."""

    number: int
    q_len: int
    kv_len: int


class _Tensors:
    """Reads and writes a graph's tensors in the call's buffers, by their strides and offsets."""

    def __init__(self, graph: _Json, buffers: list[ffi.Buffer]) -> None:
        self.named = {tensor["name"]: tensor for tensor in graph["tensors"]}
        self._buffers = buffers

    def sequences(self) -> Iterator[_Sequence]:
        """Yields each sequence that has any queries."""
        for number in range(self.named["query"]["dim"][0]):
            q_len = self._length("query", "q_lengths", number)
            kv_len = self._length("key", "kv_lengths", number)
            if q_len:
                yield _Sequence(number, q_len, kv_len)

    def entry(self, name: str, number: int) -> int:
        """Returns a sequence's entry in a list of lengths or offsets."""
        return int(self._flat(name)[number * self.named[name]["stride"][0]])

    def read(self, name: str, sequence: _Sequence, length: int) -> _Array:
        """Returns a sequence's part of a tensor, as `[heads, positions, size]` in float32.

        Like cuDNN, it reads whole tiles, so the last takes in whatever follows the sequence (740).
        Past the tensor's own length, or the end of its buffer, it reads 0.
        """
        flat = self._flat(name)
        length_in_whole_tiles = math.ceil(length / _TILE) * _TILE
        places = self._places(name, sequence, length_in_whole_tiles)
        if places[:, :length].max(initial=0) >= flat.size:
            raise IndexError(f"A sequence of {name} reaches outside its buffer.")

        is_in_tensor = np.arange(places.shape[1])[:, None] < self.named[name]["dim"][2]
        is_in_buffer = places < flat.size
        numbers = np.take(flat, places, mode="clip").astype(np.float32)
        return np.where(is_in_tensor & is_in_buffer, numbers, 0)

    def write(self, name: str, sequence: _Sequence, length: int, rows: _Array) -> None:
        """Stores the first `length` positions of `rows` as a sequence's part of a tensor."""
        flat = self._flat(name)
        flat[self._places(name, sequence, length)] = rows[:, :length].astype(flat.dtype)

    def _length(self, name: str, lengths_name: str, number: int) -> int:
        """Returns a sequence's length from its list, or the tensor's own if there is no list."""
        if lengths_name in self.named:
            return self.entry(lengths_name, number)
        return self.named[name]["dim"][2]

    def _places(self, name: str, sequence: _Sequence, length: int) -> _Array:
        """Returns the flat index of each of a sequence's elements, as `[heads, length, size]`."""
        tensor = self.named[name]
        _, heads, _, size = tensor["dim"]
        strides = tensor["stride"]
        if "offsets" in tensor:
            first = self.entry(tensor["offsets"], sequence.number)
        else:
            first = sequence.number * strides[0]
        head, position, element = np.ogrid[:heads, :length, :size]
        return first + head * strides[1] + position * strides[2] + element * strides[3]

    def _flat(self, name: str) -> _Array:
        """Returns a flat view of the memory from the tensor's start to the end of its buffer."""
        tensor = self.named[name]
        address, size = self._buffers[tensor["buffer"]]
        first_byte = tensor["byte"]
        if first_byte % 16:
            raise ValueError(f"cuDNN needs {name} to start at a multiple of 16 bytes.")

        dtype = np.dtype(_DTYPES[tensor["type"]])
        memory = (ctypes.c_char * size).from_address(address)
        count = (size - first_byte) // dtype.itemsize
        return np.frombuffer(memory, dtype, count=count, offset=first_byte)


def _refuse_what_cudnn_would(graph: _Json, tensors: _Tensors) -> None:
    """Raises for a call that cuDNN refuses, gets wrong, or does not promise to serve."""
    _, heads, q_len, head_dim = tensors.named["query"]["dim"]
    _, kv_heads, kv_len, _ = tensors.named["key"]["dim"]
    lse = tensors.named["lse"]

    faults = {
        "takes no flag beside a score function": "flags" in graph and "score" in graph,
        "needs a head size that is a multiple of 8": head_dim % 8 != 0,
        "ignores the number of tokens unless the head size is a multiple of 16": (
            "tokens" in graph and head_dim % 16 != 0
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
        if not 0 < sequence.kv_len <= kv_len or sequence.q_len > q_len:
            raise ValueError(f"cuDNN is not promised to serve {sequence}.")


def _evaluated(steps: list[_Json], known: dict[str, Any], given: _Array) -> _Array:
    """Carries out the steps of a score function, or of its gradient, and returns the last result.

    Args:
      steps: The operations, in order. With none, the result is `given`.
      known: The values that steps may take as inputs, by name. Each step's result is added to it.
      given: The function's input, which the steps know by this name.
    """
    known["given"] = given
    result = given
    for step in steps:
        inputs = [known[name] for name in step["inputs"]]
        if step["mode"] == "GEN_INDEX":
            axis = step["axis"] - 1  # these arrays lack cuDNN's first axis, of sequences
            result = np.indices(given.shape, sparse=True)[axis]
        elif step["mode"] == "BAND":
            result = _hide_outside_band(step, *inputs)
        else:
            result = _OPERATIONS[step["mode"]](*inputs)
        result = result.astype(_DTYPES[step["type"]])
        known[step["name"]] = result
    return result


def _masked_logits(
    graph: _Json, sequence: _Sequence, query: _Array, key: _Array
) -> tuple[_Array, dict[str, Any]]:
    """Returns the logits, and the score function's named values, which its gradient may use."""
    products = np.float32(graph["scale"]) * (query @ key.swapaxes(1, 2))
    known: dict[str, Any] = {name: np.float32(value) for name, value in graph["constants"].items()}
    known |= {"q_lengths": sequence.q_len, "kv_lengths": sequence.kv_len, "minus_infinity": -np.inf}
    if "score" in graph:
        return _evaluated(graph["score"], known, products), known

    if graph["flags"]["lengths"]:
        _, row, column = np.indices(products.shape, sparse=True)
        is_inside = (row < sequence.q_len) & (column < sequence.kv_len)
        products = np.where(is_inside, products, -np.inf)
    return _hide_outside_band(graph["flags"], products), known


def _hide_outside_band(band: _Json, logits: _Array) -> _Array:
    """Applies the settings `causal` and `window`, which the flags and a BAND step both have."""
    row = np.arange(logits.shape[1])[:, None]
    column = np.arange(logits.shape[2])
    if band["causal"]:
        logits = np.where(row >= column, logits, -np.inf)
    if "window" in band:
        logits = np.where(row - column < band["window"], logits, -np.inf)
    return logits


def _read_inputs(tensors: _Tensors, sequence: _Sequence) -> tuple[_Array, _Array, _Array]:
    """Returns a sequence's queries, and its keys and values repeated for each query head."""
    query = tensors.read("query", sequence, sequence.q_len)
    key = tensors.read("key", sequence, sequence.kv_len)
    value = tensors.read("value", sequence, sequence.kv_len)
    key = np.repeat(key, len(query) // len(key), axis=0)
    value = np.repeat(value, len(query) // len(value), axis=0)
    return query, key, value


def _forward(graph: _Json, tensors: _Tensors, sequence: _Sequence) -> None:
    """Writes one sequence's output and log-sum-exp."""
    query, key, value = _read_inputs(tensors, sequence)
    logits, _ = _masked_logits(graph, sequence, query, key)
    peak = logits.max(axis=2, keepdims=True)
    weights = np.exp(logits - peak)
    total = weights.sum(axis=2, keepdims=True)
    out = _round_to_16_bits(weights, graph) @ value / total
    tensors.write("out", sequence, sequence.q_len, out)
    tensors.write("lse", sequence, sequence.q_len, peak + np.log(total))


def _backward(graph: _Json, tensors: _Tensors, sequence: _Sequence) -> None:
    """Writes one sequence's gradients.

    A logit is hidden before the log-sum-exp is subtracted from it, so that must be finite.
    """
    query, key, value = _read_inputs(tensors, sequence)
    out = tensors.read("out", sequence, sequence.q_len)
    lse = tensors.read("lse", sequence, sequence.q_len)
    d_out = tensors.read("d_out", sequence, sequence.q_len)

    logits, known = _masked_logits(graph, sequence, query, key)
    probs = np.exp(logits - lse)
    delta = (out * d_out).sum(axis=2, keepdims=True)
    d_logits = probs * (d_out @ value.swapaxes(1, 2) - delta)
    d_scores = _evaluated(graph.get("score_gradient", []), known, d_logits)
    d_products = _round_to_16_bits(np.float32(graph["scale"]) * d_scores, graph)

    def write_sum_over_queries(name: str, weights: _Array, rows: _Array) -> None:
        # Each query head's part is rounded before those that share a key head are summed.
        by_query_head = _round_to_16_bits(weights.swapaxes(1, 2) @ rows, graph)
        kv_heads = tensors.named[name]["dim"][1]
        groups = by_query_head.reshape(kv_heads, -1, *by_query_head.shape[1:])
        tensors.write(name, sequence, sequence.kv_len, groups.sum(axis=1))

    tensors.write("d_query", sequence, sequence.q_len, d_products @ key)
    write_sum_over_queries("d_key", d_products, query)
    write_sum_over_queries("d_value", _round_to_16_bits(probs, graph), d_out)


def _round_to_16_bits(numbers: _Array, graph: _Json) -> _Array:
    """Rounds to the graph's dtype, and returns the result in float32."""
    return numbers.astype(_DTYPES[graph["type"]]).astype(np.float32)
