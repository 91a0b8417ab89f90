"""The `build-handler` command, which compiles cuDNN's handler ahead of time, with no GPU.

That is useful when building a container image.
"""

import argparse

from praxis_cudnn_attn.attention.backends.cudnn import handler


def run(options: argparse.Namespace) -> int:
    """Compiles the handler, unless that has been done, and prints the library's path."""
    try:
        print(handler.build_if_missing())
    except handler.UnavailableError as error:
        raise ValueError(str(error)) from error
    return 0
