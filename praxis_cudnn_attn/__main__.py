"""Runs the command line, as `python -m praxis_cudnn_attn`."""

import sys

from praxis_cudnn_attn.tools.cli import main

sys.exit(main())
