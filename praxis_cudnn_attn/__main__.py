import sys

from praxis_cudnn_attn.tools.cli import main

sys.exit(main())
