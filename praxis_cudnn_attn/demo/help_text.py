"""The demo's input pipeline: Python's own help texts, as packed rows of bytes."""

import functools
from collections.abc import Iterator
from pydoc_data import topics
from typing import Any

import numpy as np
from praxis import base_input, py_utils

VOCAB_SIZE = 256
_BOUNDARY = 0  # starts and ends a document; no text holds it
# The bytes in a document. Short rows get shorter documents.
_SHORTEST = 64
_LONGEST = 200
_HELD_OUT_EVERY = 10  # documents


def _cut_into_documents(text: str, longest: int) -> Iterator[bytes]:
    """Yields a text's paragraphs, with the short ones joined and the long ones cut."""
    pending = b""
    for paragraph in text.split("\n\n"):
        pending += " ".join(paragraph.split()).encode() + b"\n"
        while len(pending) >= min(_SHORTEST, longest):
            yield pending[:longest]
            pending = pending[longest:]


def _documents(longest: int, is_training: bool) -> list[bytes]:
    """Returns the documents of the training or the held-out split, in a fixed random order."""
    # Topics repeat each other's paragraphs, and no copy may reach both splits.
    distinct: set[bytes] = set()
    for text in topics.topics.values():
        distinct.update(_cut_into_documents(text, longest))

    in_order = sorted(distinct)
    shuffled = [in_order[index] for index in np.random.default_rng(0).permutation(len(in_order))]
    if is_training:
        return [document for index, document in enumerate(shuffled) if index % _HELD_OUT_EVERY != 0]
    return shuffled[::_HELD_OUT_EVERY]


def _pack(documents: list[bytes], seq_len: int) -> list[list[bytes]]:
    """Fills rows with the documents, in order. Each document takes a token for its boundary too."""
    rows: list[list[bytes]] = [[]]
    used = 0
    for document in documents:
        size = len(document) + 1
        if used + size > seq_len:
            rows.append([])
            used = 0
        rows[-1].append(document)
        used += size
    return rows


@functools.cache
def _dataset(seq_len: int, is_training: bool) -> dict[str, Any]:
    """Returns a whole split, as the `[rows, seq_len]` arrays that Pax's language model takes."""
    longest = max(min(_LONGEST, seq_len // 3), 1)
    rows = _pack(_documents(longest, is_training), seq_len)

    ids, labels, segment_ids, segment_pos = np.zeros((4, len(rows), seq_len), np.int32)
    for row, documents in enumerate(rows):
        start = 0
        for segment_id, document in enumerate(documents, 1):
            end = start + len(document) + 1
            ids[row, start:end] = [_BOUNDARY, *document]
            labels[row, start:end] = [*document, _BOUNDARY]
            segment_ids[row, start:end] = segment_id
            segment_pos[row, start:end] = np.arange(end - start)
            start = end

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
    """A Pax input that draws random rows of help text.

    Each batch depends only on its number, so a resumed job sees what it would have seen.
    """

    seq_len: int = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        self._batch_number = 0

    def seek(self, batch_number: int) -> None:
        """Makes this batch the next one."""
        super().reset()
        self._batch_number = batch_number

    def reset(self) -> None:
        self.seek(0)

    def get_next(self) -> Any:
        dataset = _dataset(self.seq_len, self.is_training)
        number = self._batch_number
        if not self.is_training:  # every evaluation sees the same batches
            number %= self.eval_loop_num_batches
        self._batch_number += 1

        # Each host draws the rows of all hosts, and keeps its own.
        shape = self.num_infeed_hosts, self.batch_size
        rows_by_host = np.random.default_rng(number).integers(len(dataset["ids"]), size=shape)
        rows = rows_by_host[self.infeed_host_index]
        return py_utils.NestedMap({name: array[rows] for name, array in dataset.items()})
