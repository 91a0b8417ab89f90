"""What to know before launching a job: the logic of `explain` and `verify`."""

from praxis_cudnn_attn import make_pax_importable

make_pax_importable()
