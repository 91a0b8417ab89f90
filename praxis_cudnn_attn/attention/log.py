"""The package's log. Every layer of a model is traced several times, so nothing is repeated."""

import functools
import logging


@functools.cache
def log_once(level: int, message: str) -> None:
    logging.getLogger("praxis_cudnn_attn").log(level, message)


NOT_LINEAR = "Memory is not linear in length: "


def not_linear(reason: str) -> None:
    """Says why a T×S array exists, and what would remove it. `explain` collects these."""
    log_once(logging.WARNING, f"{NOT_LINEAR}{reason}")
