"""The module under which older pickles and saved configs name `Mask`."""

from praxis_cudnn_attn.attention.masks import Mask

__all__ = ["Mask"]
