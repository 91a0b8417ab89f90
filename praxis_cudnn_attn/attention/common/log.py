"""The package's log. Every layer of a model is traced several times, so nothing is repeated."""

import logging

NAME = "praxis_cudnn_attn"

_said: set[str] = set()


def logger() -> logging.Logger:
    """The package's logger, at the level INFO unless the user has given it another.

    It cannot follow the root logger, which Praxis sets to FATAL while it first traces a model.
    That is when kernels are chosen, built and checked.
    """
    ours = logging.getLogger(NAME)
    if ours.level == logging.NOTSET:
        ours.setLevel(logging.INFO)
    return ours


def log_once(level: int, message: str) -> None:
    """Logs a line, unless it has reached the log before. A line that is dropped is tried again."""
    ours = logger()
    # With no handler, Python prints only warnings.
    is_heard = ours.isEnabledFor(level) and (ours.hasHandlers() or level >= logging.WARNING)
    if is_heard and message not in _said:
        _said.add(message)
        ours.log(level, message)


def forget() -> None:
    """Lets every line be logged again."""
    _said.clear()
