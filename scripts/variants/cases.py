"""Each variant of docs/variants.md with made-up data, and its definition in NumPy.

The definitions list the keys of one query at a time, and share no code with the page.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from praxis_cudnn_attn import Mask

PAGE = Path(__file__).parents[2] / "docs" / "variants.md"


@functools.cache
def page() -> dict[str, Any]:
    """The page's imports and variants. Its examples, which run attention, are left out."""
    names: dict[str, Any] = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        if block.startswith(("import ", "def ")):
            exec(compile(block, PAGE.name, "exec"), names)
    return names


@dataclasses.dataclass(frozen=True)
class Shape:
    length: int
    rows: int = 1
    heads: int = 1


@dataclasses.dataclass(frozen=True)
class Case:
    name: str  # of its function on the page
    q_len: int
    keys_of: Callable[[int, int], Sequence[Any]]  # from a row and a query, to indices and slices
    arrays: tuple[Any, ...] = ()  # the function's first arguments
    numbers: tuple[int, ...] = ()  # and its last

    def options(self, *arrays: Any) -> dict[str, Any]:
        """The keywords for `dot_product_attention`, from arrays that stand for `self.arrays`."""
        found = page()[self.name](*arrays, *self.numbers)
        return {"mask": found} if isinstance(found, Mask) else found

    def allowed(self, row: int, queries: range, kv_len: int) -> NDArray[np.bool_]:
        """By the definition."""
        found = np.zeros((len(queries), kv_len), bool)
        for line, query in zip(found, queries, strict=True):
            for keys in self.keys_of(row, query):
                line[keys] = True
        return found


def sinks_with_a_window(shape: Shape) -> Case:
    sinks, window = 4, min(1024, shape.length // 4)

    def keys_of(row: int, query: int) -> list[Any]:
        return [slice(min(sinks, query + 1)), slice(max(query + 1 - window, 0), query + 1)]

    return Case("sinks_with_a_window", shape.length, keys_of, numbers=(sinks, window))


def image_spans(shape: Shape) -> Case:
    size = min(576, shape.length // 5)
    ids, ends = np.zeros((2, shape.rows, shape.length), np.int32)
    for row in range(shape.rows):
        starts = range(size // 2 + 3 * row, shape.length - size, 5 * size // 2)
        for number, start in enumerate(starts, 1):
            ids[row, start : start + size], ends[row, start : start + size] = number, start + size

    def keys_of(row: int, query: int) -> list[Any]:
        return [slice(max(query + 1, ends[row, query]))]

    return Case("image_spans", shape.length, keys_of, (ids,))


def shared_prompt(shape: Shape) -> Case:
    shares = np.array([0.23, 0.45, 0.6, 0.85])
    starts = [(shares * shape.length).astype(int) + 3 * row for row in range(shape.rows)]
    ids = np.array(
        [np.searchsorted(one, np.arange(shape.length), "right") for one in starts], np.int32
    )

    def keys_of(row: int, query: int) -> list[Any]:
        own_start = max((start for start in starts[row] if start <= query), default=0)
        return [slice(min(starts[row][0], query + 1)), slice(own_start, query + 1)]

    return Case("shared_prompt", shape.length, keys_of, (ids,))


def neighbourhoods(shape: Shape) -> Case:
    height = 2 ** ((shape.length.bit_length() - 1) // 2)
    width, size = shape.length // height, min(13, height // 4 + 1)
    pixels = np.arange(shape.length).reshape(height, width)

    def nearest(place: int, length: int) -> Any:
        return np.argsort(abs(np.arange(length) - place))[:size]

    def keys_of(row: int, query: int) -> list[Any]:
        y, x = divmod(query, width)
        return [pixels[np.ix_(nearest(y, height), nearest(x, width))]]

    return Case("neighbourhoods", shape.length, keys_of, numbers=(height, width, size))


def block_diffusion(shape: Shape) -> Case:
    half, block = shape.length // 2, min(32, shape.length // 16)

    def keys_of(row: int, query: int) -> list[Any]:
        start = query - query % block
        if query >= half:
            return [slice(half, start + block)]
        return [slice(start, start + block), slice(half, half + start)]

    return Case("block_diffusion", shape.length, keys_of, numbers=(half, block))


def draft_tree(shape: Shape) -> Case:
    drafts = min(64, shape.length // 4)
    parents, cached = [draft // 2 - 1 for draft in range(drafts)], shape.length - drafts

    def keys_of(row: int, draft: int) -> list[Any]:
        return [slice(cached)] if draft < 0 else [cached + draft, *keys_of(row, parents[draft])]

    return Case("draft_tree", drafts, keys_of, (page()["lineage_of"](parents),), (cached,))


def forgetting_gate(shape: Shape) -> Case:
    logits = np.random.default_rng(0).normal(3.5, 1.5, (shape.rows, shape.heads, shape.length))
    log_gates = -np.logaddexp(0, -logits).astype(np.float32)
    return Case("forgetting_gate", shape.length, lambda _, query: [slice(query + 1)], (log_gates,))


VARIANTS = (
    sinks_with_a_window, image_spans, shared_prompt, neighbourhoods, block_diffusion, draft_tree,
    forgetting_gate,
)  # fmt: skip
