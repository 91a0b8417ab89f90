"""The benchmark. It needs Praxis, but neither Paxml nor TensorFlow."""

from praxis_cudnn_attn import compat

compat.apply()
