"""Python's own help texts, as packed rows of bytes. They need no download."""

import functools
from collections.abc import Iterator
from pydoc_data import topics
from typing import Any

import numpy as np
from praxis import base_input, py_utils

VOCAB_SIZE = 256
_BOUNDARY = 0  # starts and ends a document; no text holds it
_SHORTEST, _LONGEST = 64, 200  # bytes in a document
_HELD_OUT_EVERY = 10


def _documents(text: str, longest: int) -> Iterator[bytes]:
    """Paragraphs, with the short ones joined and the long ones cut."""
    pending = b""
    for paragraph in text.split("\n\n"):
        pending += " ".join(paragraph.split()).encode() + b"\n"
        while len(pending) >= min(_SHORTEST, longest):
            yield pending[:longest]
            pending = pending[longest:]


@functools.cache
def _rows(seq_len: int, is_training: bool) -> dict[str, Any]:
    longest = max(min(_LONGEST, seq_len // 3), 1)
    # Topics repeat each other's paragraphs, and no copy may reach both splits.
    documents = sorted(
        {document for text in topics.topics.values() for document in _documents(text, longest)}
    )
    rows: list[list[bytes]] = [[]]
    for count, index in enumerate(np.random.default_rng(0).permutation(len(documents))):
        if (count % _HELD_OUT_EVERY != 0) == is_training:
            if sum(len(document) + 1 for document in [*rows[-1], documents[index]]) > seq_len:
                rows.append([])
            rows[-1].append(documents[index])

    fields = np.zeros((4, len(rows), seq_len), np.int32)
    for row, packed in enumerate(rows):
        start = 0
        for segment, document in enumerate(packed, 1):
            size = len(document) + 1
            fields[:, row, start : start + size] = (
                [_BOUNDARY, *document], [*document, _BOUNDARY], [segment] * size, range(size)
            )  # fmt: skip
            start += size
    ids, labels, segment_ids, segment_pos = fields
    paddings = (segment_ids == 0).astype(np.float32)
    return {
        "ids": ids,
        "labels": labels,
        "segment_ids": segment_ids,
        "segment_pos": segment_pos,
        "paddings": paddings,
        "weights": 1 - paddings,
    }


class HelpText(base_input.BaseInput):
    """Each batch depends only on its number, so a resumed job sees what it would have seen."""

    seq_len: int = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        self._batch_number = 0

    def seek(self, batch_number: int) -> None:
        super().reset()
        self._batch_number = batch_number

    def reset(self) -> None:
        self.seek(0)

    def get_next(self) -> Any:
        rows = _rows(self.seq_len, self.is_training)
        number = (
            self._batch_number
            if self.is_training
            else self._batch_number % self.eval_loop_num_batches
        )
        self._batch_number += 1
        shape = self.num_infeed_hosts, self.batch_size
        chosen = np.random.default_rng(number).integers(len(rows["ids"]), size=shape)[
            self.infeed_host_index
        ]
        return py_utils.NestedMap({name: values[chosen] for name, values in rows.items()})
