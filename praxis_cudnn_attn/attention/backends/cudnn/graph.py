"""Describes one pass of attention as a graph of cuDNN's, in JSON that `handler.cc` reads.

The description is all that a program holds. It names no address, device or version, so a program
means the same in any process. The emulator evaluates the same text.

    tensors     Each has cuDNN's four axes (sequences, heads, positions, size), and lies at some
                `byte` of one of the call's buffers. With `offsets`, which names another tensor,
                each sequence starts that many elements in, and not at a multiple of its stride.
    flags       The mask, if there is no cap.
    score       Otherwise the steps that turn the `given` scaled product into a logit,
                and `score_gradient` those that carry a `given` gradient back through them.
                Each is one of cuDNN's operations, or a BAND, which hides what the flags
                `causal` and `window` would.
"""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, Literal

from praxis_cudnn_attn.attention.kernels import round_up

type Json = dict[str, Any]
type Layout = Literal["whole rows", "padded rows", "packed", "packed, with statistics by slot"]

_TYPES = {"bfloat16": "BFLOAT16", "float16": "HALF"}
# In 32-bit words. cuDNN wants each tensor to start at a multiple of 16 bytes.
TABLE_ALIGNMENT = 4


@dataclasses.dataclass(frozen=True)
class Graph:
    """All that cuDNN's kernels are compiled for."""

    capability: tuple[int, int]
    layout: Layout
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
        return self.layout.startswith("packed")

    @property
    def tokens(self) -> tuple[int, int]:
        """How many queries and keys a packed call's workspace has room for, in whole tiles."""
        return round_up(self.rows * self.q_len, 128), round_up(self.rows * self.kv_len, 128)

    @property
    def table(self) -> dict[str, tuple[str, int]]:
        """The type and length of each list of integers. They share a buffer, in this order."""
        names = [] if self.layout == "whole rows" else ["q_lengths", "kv_lengths"]
        lists = dict.fromkeys(names, ("INT32", self.sequences))
        names = ["q_offsets", "kv_offsets"] * self.is_packed
        names += ["lse_offsets"] * (self.layout == "packed")
        return lists | dict.fromkeys(names, ("INT64", self.sequences + 1))

    def as_json(self, *, backward: bool) -> str:
        description: Json = {
            "type": _TYPES[self.dtype],
            "scale": self.scale,
            "tensors": list(self._tensors(backward)),
        }
        description |= self._score_function(backward) if self.logit_cap else self._flags()
        if backward:
            description["deterministic"] = self.deterministic
        if backward and self.layout == "packed":
            description["tokens"] = self.tokens
        return json.dumps(description, separators=(",", ":"))

    def _tensors(self, backward: bool) -> Iterator[Json]:
        """The table comes first, as the first buffer. Each other tensor has a buffer of its own."""
        word = 0
        for name, (kind, length) in self.table.items():
            shape = {"type": kind, "dim": [length, 1, 1, 1], "stride": [1, 1, 1, 1]}
            yield {"name": name, "buffer": 0, "byte": 4 * word, "is_result": False} | shape
            word += round_up(length * (2 if kind == "INT64" else 1), TABLE_ALIGNMENT)

        queries = self._rows(self.heads, self.q_len, "q_offsets")
        keys = self._rows(self.kv_heads, self.kv_len, "kv_offsets")
        arguments = {"query": queries, "key": keys, "value": keys}
        results = {"out": queries, "lse": self._statistics()}
        if backward:
            arguments |= results | {"d_out": queries}
            results = {"d_query": queries, "d_key": keys, "d_value": keys}
        for buffer, (name, shape) in enumerate((arguments | results).items(), bool(self.table)):
            yield {"name": name, "buffer": buffer, "byte": 0, "is_result": name in results} | shape

    def _rows(self, heads: int, length: int, offsets: str) -> Json:
        size = self.head_dim
        return {
            "type": _TYPES[self.dtype],
            "dim": [self.sequences, heads, length, size],
            "stride": [length * heads * size, size, heads * size, 1],
        } | ({"offsets": offsets} if self.is_packed else {})

    def _statistics(self) -> Json:
        heads, length = self.heads, self.q_len
        shape: Json = {"type": "FLOAT", "dim": [self.sequences, heads, length, 1]}
        if self.layout != "packed":
            return shape | {"stride": [heads * length, length, 1, 1]}
        # They must lie by token. By head, the frontend makes the workspace too small, in silence.
        return shape | {"stride": [heads * length, 1, heads, 1], "offsets": "lse_offsets"}

    def _band(self) -> Json:
        band: Json = {"causal": self.causal}
        if self.left_window is not None:
            band["window"] = self.left_window + 1  # cuDNN counts the query's own position
        return band

    def _flags(self) -> Json:
        return {"flags": {"lengths": bool(self.table), **self._band()}, "constants": {}}

    def _score_function(self, backward: bool) -> Json:
        """cuDNN takes no flag beside a score function, so the mask is a part of it.

        cuDNN picks its kernel, and finds the tiles to skip, by matching patterns. So the lengths
        have the steps and types that the frontend gives to their flag, and the band is its own.
        """
        assert self.logit_cap
        constants = {"cap": self.logit_cap, "one_over_cap": 1 / self.logit_cap}
        score = _Steps()
        tanh = score.add("TANH_FWD", score.add("MUL", "given", "one_over_cap"))
        logit = score.add("MUL", tanh, "cap")
        if self.table:
            has_query = score.test("CMP_LT", score.position(logit, axis=2), "q_lengths")
            has_key = score.test("CMP_LT", score.position(logit, axis=3), "kv_lengths")
            is_inside = score.test("LOGICAL_AND", has_query, has_key)
            logit = score.add("BINARY_SELECT", logit, "minus_infinity", is_inside)
        if self.causal or self.left_window is not None:
            score.add("BAND", logit, **self._band())
        if not backward:
            return {"constants": constants, "score": score.steps}
        # Times 1 - tanh². Ampere's engine has no operation for that.
        gradient = _Steps("gradient_")
        gradient.add("SUB", "given", gradient.add("MUL", gradient.add("MUL", tanh, tanh), "given"))
        return {"constants": constants, "score": score.steps, "score_gradient": gradient.steps}


@dataclasses.dataclass
class _Steps:
    """Operations on each logit, by cuDNN's names. Each method returns the name of its result."""

    prefix: str = ""
    steps: list[Json] = dataclasses.field(default_factory=list)

    def add(self, mode: str, *inputs: str, **settings: Any) -> str:
        name = f"{self.prefix}{mode.lower()}_{len(self.steps)}"
        step = {"name": name, "mode": mode, "inputs": inputs, "type": "FLOAT"}
        self.steps.append(step | {"computed_as": "FLOAT"} | settings)
        return name

    def test(self, mode: str, *inputs: str) -> str:
        return self.add(mode, *inputs, type="BOOLEAN", computed_as="BOOLEAN")

    def position(self, logit: str, axis: int) -> str:
        """Within the sequence: of the query for axis 2, and of the key for axis 3."""
        return self.add("GEN_INDEX", logit, axis=axis, type="INT32", computed_as="INT32")
