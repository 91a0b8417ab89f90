"""Re-exports `Mask`, because older pickles and saved configs look for it in this module."""

from praxis_cudnn_attn.attention.masks import Mask

__all__ = ["Mask"]
