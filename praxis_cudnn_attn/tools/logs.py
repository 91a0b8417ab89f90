"""Keeps what libraries log out of a report, or turns it into text for one."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator


class _Collector(logging.Handler):
    """A handler that keeps each message, followed by its exception's text if it has one."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        cause = record.exc_info[1] if record.exc_info else None
        self.messages.append(f"{message}: {cause}" if cause else message)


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
    """Yields a list that gets this logger's messages, at `level` or above. None is printed."""
    logger = logging.getLogger(name)
    previous_level = logger.level
    previous_handlers = logger.handlers
    previous_propagate = logger.propagate

    collector = _Collector()
    logger.setLevel(level)
    logger.handlers = [collector]
    logger.propagate = False
    try:
        yield collector.messages
    finally:
        logger.setLevel(previous_level)
        logger.handlers = previous_handlers
        logger.propagate = previous_propagate
