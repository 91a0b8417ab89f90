"""What a worker tells the supervisor, as lines among the rest of its output."""

import functools
import json
from typing import Any

ROW = "gpu-run row: "
READY = "gpu-run ready"


def send_row(part: str, text: str, *, failed: bool, facts: dict[str, Any]) -> None:
    """Reports the result of one of the task's parts.

    The supervisor prints `text`, and puts `facts` into the archive.
    """
    row = {"part": part, "text": text, "failed": failed, "facts": facts}
    print(f"\n{ROW}{json.dumps(row)}", flush=True)


@functools.cache
def wait_for_card() -> None:
    """Says that compiling is over, and returns when this worker may run its kernels."""
    print(f"\n{READY}", flush=True)
    input()
