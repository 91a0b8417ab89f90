"""The logic of `tune`: `capture` finds each layer's calls, and `trials` counts and times them."""

from praxis_cudnn_attn import make_pax_importable

make_pax_importable()
