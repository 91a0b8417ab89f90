"""Where the package keeps what it can make again."""

import os
import tempfile
from pathlib import Path

NAME = "praxis-cudnn-attn"


def folder(part: str) -> Path:
    return absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / NAME / part


def absolute(setting: str) -> Path:
    """Reads a path from a variable. In a Dockerfile, for one, no shell has expanded `~`."""
    return Path(os.path.abspath(os.path.expanduser(setting)))


def check_writable(path: Path) -> None:
    """Raises `OSError` unless this folder could be made and written to. It makes nothing."""
    nearest = next(one for one in (path, *path.parents) if os.path.exists(one))
    with tempfile.TemporaryFile(dir=nearest):
        pass
