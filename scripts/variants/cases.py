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
    """Runs the page's imports and definitions, and returns the names that they bind.

    Its examples, which run attention, are left out.
    """
    names: dict[str, Any] = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        if block.startswith(("import ", "def ")):
            exec(compile(block, PAGE.name, "exec"), names)
    return names


@dataclasses.dataclass(frozen=True)
class Shape:
    """The keys in a row, the rows and the heads for which a case is made."""

    length: int
    rows: int = 1
    heads: int = 1


@dataclasses.dataclass(frozen=True)
class Case:
    """A variant at one shape, with its arguments and the keys that each query should see."""

    name: str  # of its function on the page
    q_len: int
    keys_of: Callable[[int, int], Sequence[Any]]  # from a row and a query, to indices and slices
    arrays: tuple[Any, ...] = ()  # the function's first arguments
    numbers: tuple[int, ...] = ()  # and its last

    def options(self, *arrays: Any) -> dict[str, Any]:
        """Returns the keywords for `dot_product_attention`. `arrays` stand for `self.arrays`."""
        mask_or_options = page()[self.name](*arrays, *self.numbers)
        return {"mask": mask_or_options} if isinstance(mask_or_options, Mask) else mask_or_options

    def allowed(self, row: int, queries: range, kv_len: int) -> NDArray[np.bool_]:
        """Returns whether each of these queries sees each key, by the definition."""
        allowed = np.zeros((len(queries), kv_len), bool)
        for line, query in zip(allowed, queries, strict=True):
            for keys in self.keys_of(row, query):
                line[keys] = True
        return allowed


def sinks_with_a_window(shape: Shape) -> Case:
    """Returns the case in which a query sees the first few keys, and a window of recent ones."""
    sinks = 4
    window = min(1024, shape.length // 4)

    def keys_of(row: int, query: int) -> list[Any]:
        return [slice(min(sinks, query + 1)), slice(max(query + 1 - window, 0), query + 1)]

    return Case("sinks_with_a_window", shape.length, keys_of, numbers=(sinks, window))


def image_spans(shape: Shape) -> Case:
    """Returns the case that is causal, except that an image's tokens all see each other."""
    size = min(576, shape.length // 5)
    ids, ends = np.zeros((2, shape.rows, shape.length), np.int32)
    for row in range(shape.rows):
        starts = range(size // 2 + 3 * row, shape.length - size, 5 * size // 2)
        for number, start in enumerate(starts, 1):
            ids[row, start : start + size] = number
            ends[row, start : start + size] = start + size

    def keys_of(row: int, query: int) -> list[Any]:
        return [slice(max(query + 1, ends[row, query]))]

    return Case("image_spans", shape.length, keys_of, (ids,))


def shared_prompt(shape: Shape) -> Case:
    """Returns the case of answers that each see the prompt and themselves, and not each other."""
    shares = np.array([0.23, 0.45, 0.6, 0.85])
    starts = [(shares * shape.length).astype(int) + 3 * row for row in range(shape.rows)]
    positions = np.arange(shape.length)
    ids = np.array(
        [np.searchsorted(row_starts, positions, "right") for row_starts in starts], np.int32
    )

    def keys_of(row: int, query: int) -> list[Any]:
        own_start = max((start for start in starts[row] if start <= query), default=0)
        return [slice(min(starts[row][0], query + 1)), slice(own_start, query + 1)]

    return Case("shared_prompt", shape.length, keys_of, (ids,))


def neighbourhoods(shape: Shape) -> Case:
    """Returns the case of an image in which each pixel sees the nearest square of pixels."""
    height = 2 ** ((shape.length.bit_length() - 1) // 2)
    width = shape.length // height
    size = min(13, height // 4 + 1)
    pixels = np.arange(shape.length).reshape(height, width)

    def nearest(place: int, length: int) -> Any:
        return np.argsort(abs(np.arange(length) - place))[:size]

    def keys_of(row: int, query: int) -> list[Any]:
        y, x = divmod(query, width)
        return [pixels[np.ix_(nearest(y, height), nearest(x, width))]]

    return Case("neighbourhoods", shape.length, keys_of, numbers=(height, width, size))


def block_diffusion(shape: Shape) -> Case:
    """Returns the case of a row with a noisy half and then a clean one, each cut into blocks.

    A noisy block sees itself and the earlier clean blocks. A clean one sees those up to itself.
    """
    half = shape.length // 2
    block = min(32, shape.length // 16)

    def keys_of(row: int, query: int) -> list[Any]:
        start = query - query % block
        if query >= half:
            return [slice(half, start + block)]
        return [slice(start, start + block), slice(half, half + start)]

    return Case("block_diffusion", shape.length, keys_of, numbers=(half, block))


def draft_tree(shape: Shape) -> Case:
    """Returns the case of draft tokens that each see the cache, their ancestors and themselves."""
    drafts = min(64, shape.length // 4)
    parents = [draft // 2 - 1 for draft in range(drafts)]  # -1 for a root
    cached = shape.length - drafts

    def keys_of(row: int, draft: int) -> list[Any]:
        return [slice(cached)] if draft < 0 else [cached + draft, *keys_of(row, parents[draft])]

    lineage = page()["lineage_of"](parents)
    return Case("draft_tree", drafts, keys_of, arrays=(lineage,), numbers=(cached,))


def forgetting_gate(shape: Shape) -> Case:
    """Returns the causal case whose logits are lowered by the gates between key and query."""
    logits = np.random.default_rng(0).normal(3.5, 1.5, (shape.rows, shape.heads, shape.length))
    log_gates = -np.logaddexp(0, -logits).astype(np.float32)
    return Case("forgetting_gate", shape.length, lambda _, query: [slice(query + 1)], (log_gates,))


VARIANTS = (
    sinks_with_a_window,
    image_spans,
    shared_prompt,
    neighbourhoods,
    block_diffusion,
    draft_tree,
    forgetting_gate,
)
