"""The Praxis layers. Importing any of them first makes Praxis importable."""

from praxis_cudnn_attn import make_pax_importable

make_pax_importable()
