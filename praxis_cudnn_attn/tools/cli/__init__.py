"""The `praxis-cudnn-attn` command. Nothing heavy is imported until a subcommand runs."""

import importlib
import os
import sys
from collections.abc import Sequence

from praxis_cudnn_attn.tools.cli import arguments

_DEBUG = "PRAXIS_CUDNN_ATTN_DEBUG"


def main(argv: Sequence[str] | None = None) -> int:
    options = arguments.parse(sys.argv[1:] if argv is None else argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # TensorFlow only reads the data
    if getattr(options, "emulate", None):
        os.environ["JAX_PLATFORMS"] = "cpu"
    # As under `python -m paxml.main`, experiments in the working directory can be imported.
    sys.path.insert(0, os.getcwd())
    try:
        command = importlib.import_module(f"{__name__}.{options.command.replace('-', '_')}")
        status: int = command.run(options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        # A training job's own crash keeps its traceback, as it would under paxml.main.
        unexpected = not isinstance(error, (ValueError, ImportError))
        if os.environ.get(_DEBUG) or (unexpected and options.command == "train"):
            raise
        message = (str(error).strip().splitlines() or [""])[0]
        if unexpected:
            message = f"{type(error).__name__}: {message} (set {_DEBUG}=1 for the traceback)"
        print(f"praxis-cudnn-attn {options.command}: {message}", file=sys.stderr)
        return 1
    return status
