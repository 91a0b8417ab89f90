"""The package's log.

Every layer of a model is traced several times, so most lines go through `log_once`.
"""

import logging

NAME = "praxis_cudnn_attn"

_logged: set[str] = set()


def logger() -> logging.Logger:
    """Returns the package's logger, at the level INFO unless the user has given it another.

    It cannot take its level from the root logger, which Praxis sets to FATAL while it first traces
    a model. That is when kernels are chosen, built and checked.
    """
    package_logger = logging.getLogger(NAME)
    if package_logger.level == logging.NOTSET:
        package_logger.setLevel(logging.INFO)
    return package_logger


def log_once(level: int, message: str) -> None:
    """Logs a line, unless it has reached the log before.

    A line that the log's settings drop does not count, and so can still appear later.
    """
    package_logger = logger()
    # With no handler, Python prints only warnings.
    has_an_outlet = package_logger.hasHandlers() or level >= logging.WARNING
    if package_logger.isEnabledFor(level) and has_an_outlet and message not in _logged:
        _logged.add(message)
        package_logger.log(level, message)


def forget() -> None:
    """Lets every line be logged again."""
    _logged.clear()
