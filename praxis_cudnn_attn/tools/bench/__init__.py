"""The benchmark. It needs Praxis, but neither Paxml nor TensorFlow."""

from praxis_cudnn_attn import make_pax_importable

make_pax_importable()
