"""Keeps what libraries log out of a report, or turns it into text for one."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        cause = record.exc_info[1] if record.exc_info else None
        self.messages.append(record.getMessage() + (f": {cause}" if cause else ""))


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drops the log and warnings, and keeps standard output free for the result."""
    with (
        collecting("", logging.ERROR),
        collecting("jax", logging.ERROR),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(sys.stderr),
    ):
        yield


@contextlib.contextmanager
def collecting(name: str, level: int) -> Iterator[list[str]]:
    """Yields the messages of this logger, at `level` or above, in place of printing them."""
    logger, collector = logging.getLogger(name), _Collector()
    level_before, handlers, propagate = logger.level, logger.handlers, logger.propagate
    logger.setLevel(level)
    logger.handlers, logger.propagate = [collector], False
    try:
        yield collector.messages
    finally:
        logger.setLevel(level_before)
        logger.handlers, logger.propagate = handlers, propagate
