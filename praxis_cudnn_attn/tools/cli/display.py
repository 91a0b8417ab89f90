"""How the commands print: results on standard output, progress on standard error."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_PIPED_WIDTH = 140  # of a table, when the output is not a terminal


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table. Its text is printed as it is, and never read as Rich's markup."""
    grid = Table(title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        grid.add_column(Text(column), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))

    console = Console()
    if not console.is_terminal:
        console = Console(width=_PIPED_WIDTH)
    console.print(grid)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yields `say`, which reports progress: by a spinner on a terminal, and otherwise by a line.

    Call `say("")` before printing. That stops the spinner, which would take over standard output.
    """
    console = Console(stderr=True)
    start = time.monotonic()
    status = console.status("")

    def say(text: str) -> None:
        if not text:
            status.stop()
        elif console.is_terminal:
            status.update(Text(text))
            status.start()
        else:
            console.out(f"[{time.monotonic() - start:4.0f} s] {text}")

    try:
        yield say
    finally:
        status.stop()


def first_and_count(names: Sequence[str]) -> str:
    """Shortens a list of names to the form "first and 3 more"."""
    if len(names) > 1:
        return f"{names[0]} and {len(names) - 1} more"
    return names[0]


def print_json(value: Any) -> None:
    """Prints `value` as indented JSON. What JSON cannot hold is written as its `str`."""
    print(json.dumps(value, indent=2, default=str, ensure_ascii=False))
