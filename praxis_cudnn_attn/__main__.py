import sys

from praxis_cudnn_attn.cli import main

sys.exit(main())
