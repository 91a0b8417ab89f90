"""Describes one pass of attention as a graph of cuDNN's, in JSON that `handler.cc` reads.

The description is all that a program holds. It names no address, device or version, so a program
means the same in any process. The emulator evaluates the same text. Its keys are these:

    type            The dtype of the queries, keys and values.
    scale           The factor on each product of a query and a key.
    tensors         Each has cuDNN's four axes (sequences, heads, positions, size), and lies at some
                    `byte` of one of the call's buffers. With `offsets`, which names another tensor,
                    each sequence starts that many elements in, and not at a multiple of its stride.
    flags           The mask, if there is no cap.
    score           If there is a cap: the steps that turn a scaled product into a masked logit.
                    Each is one of cuDNN's operations, or a BAND, which hides what the flags
                    `causal` and `window` would. The steps call their input `given`.
    score_gradient  The steps that carry a logit's gradient back through those of `score`.
    constants       Numbers that the steps use, by name.
    deterministic   In the backward pass: whether to use cuDNN's deterministic algorithm.
    tokens          In the backward pass of the layout "packed": see `Graph.tokens`.

The handler supplies the constant `minus_infinity`, which JSON cannot hold. It takes a graph with a
tensor named `d_out` for a backward pass.
"""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, Literal

from praxis_cudnn_attn.attention.kernels import round_up

type Json = dict[str, Any]

# How a call's sequences lie in its arrays. "Statistics" is cuDNN's word for the log-sum-exp.
type SequenceLayout = Literal[
    "whole rows",  # each row is one sequence
    "padded rows",  # each row starts with one sequence, which has a length
    "packed",  # each slot is one sequence, which has a length and an offset
    "packed, with statistics by slot",  # the same, but each slot has a whole row of statistics
]

# In 32-bit words. cuDNN wants each tensor to start at a multiple of 16 bytes.
TABLE_ALIGNMENT = 4

_CUDNN_TYPES = {"bfloat16": "BFLOAT16", "float16": "HALF"}
_WORDS_PER_INTEGER = {"INT32": 1, "INT64": 2}

# Among cuDNN's four axes of the logits.
_QUERY_AXIS = 2
_KEY_AXIS = 3


@dataclasses.dataclass(frozen=True)
class Graph:
    """Everything that cuDNN's kernels for one call are compiled for."""

    capability: tuple[int, int]  # it decides only the workspace, and is not in the JSON
    layout: SequenceLayout
    dtype: str
    sequences: int  # the rows, or the slots of a packed call
    rows: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    logit_cap: float | None
    causal: bool
    left_window: int | None
    deterministic: bool

    @property
    def is_packed(self) -> bool:
        """Whether the layout is either of the packed ones."""
        return self.layout.startswith("packed")

    @property
    def has_lse_by_token(self) -> bool:
        """Whether the log-sum-exp is packed like the queries, as on Hopper and Blackwell."""
        return self.layout == "packed"

    @property
    def has_lengths(self) -> bool:
        """Whether cuDNN is told how many queries and keys each sequence has."""
        return self.layout != "whole rows"

    @property
    def tokens(self) -> tuple[int, int]:
        """How many queries and keys a packed call's workspace has room for, in whole tiles."""
        return round_up(self.rows * self.q_len, 128), round_up(self.rows * self.kv_len, 128)

    @property
    def table(self) -> dict[str, tuple[str, int]]:
        """The type and length of each list of integers that the call takes, by the list's name.

        The lists share one buffer, in this order.
        """
        lengths = ("INT32", self.sequences)
        offsets = ("INT64", self.sequences + 1)  # the last one marks the end
        table = {}
        if self.has_lengths:
            table["q_lengths"] = lengths
            table["kv_lengths"] = lengths
        if self.is_packed:
            table["q_offsets"] = offsets
            table["kv_offsets"] = offsets
        if self.has_lse_by_token:
            table["lse_offsets"] = offsets
        return table

    def as_json(self, *, backward: bool) -> str:
        """Returns the text that describes one pass."""
        description: Json = {
            "type": _CUDNN_TYPES[self.dtype],
            "scale": self.scale,
            "tensors": [*self._table_tensors(), *self._array_tensors(backward)],
        }
        if self.logit_cap:
            description |= self._score_function(self.logit_cap, backward)
        else:
            description["flags"] = {"lengths": self.has_lengths, **self._band()}
            description["constants"] = {}

        if backward:
            description["deterministic"] = self.deterministic
            if self.has_lse_by_token:
                description["tokens"] = self.tokens
        return json.dumps(description, separators=(",", ":"))

    def _table_tensors(self) -> Iterator[Json]:
        """Yields a tensor for each of the table's lists. All of them lie in the first buffer."""
        first_word = 0
        for name, (integer_type, length) in self.table.items():
            yield {
                "name": name,
                "buffer": 0,
                "byte": 4 * first_word,
                "is_result": False,
                "type": integer_type,
                "dim": [length, 1, 1, 1],
                "stride": [1, 1, 1, 1],
            }
            first_word += round_up(length * _WORDS_PER_INTEGER[integer_type], TABLE_ALIGNMENT)

    def _array_tensors(self, backward: bool) -> Iterator[Json]:
        """Yields the other arguments and then the results, each in a buffer of its own."""
        query_shape = self._rows_shape(self.heads, self.q_len, offsets="q_offsets")
        key_shape = self._rows_shape(self.kv_heads, self.kv_len, offsets="kv_offsets")
        lse_shape = self._lse_shape()

        arguments = {"query": query_shape, "key": key_shape, "value": key_shape}
        if backward:
            arguments |= {"out": query_shape, "lse": lse_shape, "d_out": query_shape}
            results = {"d_query": query_shape, "d_key": key_shape, "d_value": key_shape}
        else:
            results = {"out": query_shape, "lse": lse_shape}

        first_buffer = 1 if self.table else 0
        for buffer, (name, shape) in enumerate((arguments | results).items(), first_buffer):
            yield {"name": name, "buffer": buffer, "byte": 0, "is_result": name in results, **shape}

    def _rows_shape(self, heads: int, length: int, offsets: str) -> Json:
        """Describes a `[B,L,N,H]` array in cuDNN's order of axes, which has the heads before L.

        If the call is packed, the list that `offsets` names says where each sequence starts.
        """
        size = self.head_dim
        shape: Json = {
            "type": _CUDNN_TYPES[self.dtype],
            "dim": [self.sequences, heads, length, size],
            "stride": [length * heads * size, size, heads * size, 1],
        }
        if self.is_packed:
            shape["offsets"] = offsets
        return shape

    def _lse_shape(self) -> Json:
        """Describes the log-sum-exp: `[B,T,N]` in the layout "packed", else `[sequences,N,T]`."""
        shape: Json = {"type": "FLOAT", "dim": [self.sequences, self.heads, self.q_len, 1]}
        if self.has_lse_by_token:
            # Each token's heads must lie together. If each head's tokens did, the frontend would
            # make the workspace too small, and give no error.
            shape["stride"] = [self.heads * self.q_len, 1, self.heads, 1]
            shape["offsets"] = "lse_offsets"
        else:
            shape["stride"] = [self.heads * self.q_len, self.q_len, 1, 1]
        return shape

    def _band(self) -> Json:
        """Describes the band about the diagonal that the causal flag and the window leave."""
        band: Json = {"causal": self.causal}
        if self.left_window is not None:
            band["window"] = self.left_window + 1  # cuDNN counts the query's own position
        return band

    def _score_function(self, cap: float, backward: bool) -> Json:
        """Describes `cap * tanh(product / cap)` and the mask as steps on each logit.

        cuDNN takes no flag beside a score function, so the mask must be a part of it. cuDNN picks
        its kernel, and finds the tiles to skip, by matching patterns. So the lengths get exactly
        the steps and types that NVIDIA's frontend gives to their flag, and the band is left to the
        frontend's own function.
        """
        score = _Steps()
        over_cap = score.add("MUL", "given", "one_over_cap")
        tanh = score.add("TANH_FWD", over_cap)
        logit = score.add("MUL", tanh, "cap")

        if self.has_lengths:
            query_index = score.add_index(logit, _QUERY_AXIS)
            has_query = score.add_test("CMP_LT", query_index, "q_lengths")
            key_index = score.add_index(logit, _KEY_AXIS)
            has_key = score.add_test("CMP_LT", key_index, "kv_lengths")
            is_inside = score.add_test("LOGICAL_AND", has_query, has_key)
            logit = score.add("BINARY_SELECT", logit, "minus_infinity", is_inside)
        if self.causal or self.left_window is not None:
            score.add("BAND", logit, **self._band())

        description = {"constants": {"cap": cap, "one_over_cap": 1 / cap}, "score": score.steps}
        if backward:
            description["score_gradient"] = _cap_gradient_steps(tanh)
        return description


def _cap_gradient_steps(tanh: str) -> list[Json]:
    """Returns the steps that multiply a gradient by 1 - tanh². `tanh` names a step of the score.

    They are spelt out because Ampere's engine has no operation for the derivative of tanh.
    """
    gradient = _Steps(prefix="gradient_")
    tanh_squared = gradient.add("MUL", tanh, tanh)
    times_gradient = gradient.add("MUL", tanh_squared, "given")
    gradient.add("SUB", "given", times_gradient)
    return gradient.steps


@dataclasses.dataclass
class _Steps:
    """A list of operations on each logit. Each method adds one, and returns its result's name."""

    prefix: str = ""  # keeps these names apart from those of another list
    steps: list[Json] = dataclasses.field(default_factory=list)

    def add(self, mode: str, *inputs: str, dtype: str = "FLOAT", **settings: Any) -> str:
        """Adds the operation that cuDNN calls `mode`, which computes and returns `dtype`."""
        name = f"{self.prefix}{mode.lower()}_{len(self.steps)}"
        step = {"name": name, "mode": mode, "inputs": inputs, "type": dtype, "computed_as": dtype}
        self.steps.append(step | settings)
        return name

    def add_test(self, mode: str, *inputs: str) -> str:
        """Adds an operation whose result is a boolean."""
        return self.add(mode, *inputs, dtype="BOOLEAN")

    def add_index(self, logit: str, axis: int) -> str:
        """Adds the position of the logit's query or key within its sequence."""
        return self.add("GEN_INDEX", logit, dtype="INT32", axis=axis)
