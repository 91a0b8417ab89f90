"""The `praxis-cudnn-attn` command. Nothing heavy is imported until a subcommand runs.

Each subcommand is the module of its name in this folder, whose `run(options)` returns the exit
status. `arguments`, `display` and `experiments` hold what they share.
"""

import importlib
import os
import sys
from collections.abc import Sequence

from praxis_cudnn_attn.tools.cli import arguments

_DEBUG = "PRAXIS_CUDNN_ATTN_DEBUG"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the subcommand that `argv` names, and returns its exit status.

    An error is printed as one line, unless PRAXIS_CUDNN_ATTN_DEBUG is set.
    """
    options = arguments.parse(sys.argv[1:] if argv is None else argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # TensorFlow only reads the data
    if getattr(options, "emulate", None):
        os.environ["JAX_PLATFORMS"] = "cpu"
    # As under `python -m paxml.main`, experiments in the working directory can be imported.
    sys.path.insert(0, os.getcwd())

    module_name = options.command.replace("-", "_")
    try:
        command = importlib.import_module(f"{__name__}.{module_name}")
        status: int = command.run(options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        # A training job's own crash keeps its traceback, as it would under paxml.main.
        unexpected = not isinstance(error, (ValueError, ImportError))
        if os.environ.get(_DEBUG) or (unexpected and options.command == "train"):
            raise
        lines = str(error).strip().splitlines()
        message = lines[0] if lines else ""
        if unexpected:
            message = f"{type(error).__name__}: {message} (set {_DEBUG}=1 for the traceback)"
        print(f"praxis-cudnn-attn {options.command}: {message}", file=sys.stderr)
        return 1
    return status
