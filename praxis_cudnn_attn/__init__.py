"""Fused attention for Praxis and Paxml, with stock Praxis's results and checkpoints.

Names load on first use, so importing this package loads neither JAX nor Praxis.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from praxis_cudnn_attn import testing
    from praxis_cudnn_attn.attention.api import dot_product_attention
    from praxis_cudnn_attn.attention.backends.cudnn.handler import load_cudnn_handler
    from praxis_cudnn_attn.attention.distance import DistanceBias
    from praxis_cudnn_attn.attention.masks import Mask
    from praxis_cudnn_attn.compat import make_pax_importable
    from praxis_cudnn_attn.flax import attention_fn
    from praxis_cudnn_attn.layers.dot_product import (
        CudnnDotProductAttention,
        CudnnDotProductAttentionWithContext,
        CudnnDotProductAttentionWithLPB,
        CudnnLocalSelfAttention,
    )
    from praxis_cudnn_attn.layers.grouped_query import CudnnGroupedQueryAttention
    from praxis_cudnn_attn.layers.local import (
        CudnnLocalSelfAttentionAlibi,
        CudnnLocalSelfAttentionRelativeBias,
    )
    from praxis_cudnn_attn.layers.multi_query import (
        CudnnMultiQueryDotProductAttention,
        CudnnMultiQueryDotProductAttentionLPB,
    )
    from praxis_cudnn_attn.pax import CudnnAttentionMixin, fuse_attention
    from praxis_cudnn_attn.simulation.compile_only import compile_target

__version__ = "0.3.0"

# The module that defines each public name, relative to this package.
_MODULES = {
    "CudnnAttentionMixin": "pax",
    "CudnnDotProductAttention": "layers.dot_product",
    "CudnnDotProductAttentionWithContext": "layers.dot_product",
    "CudnnDotProductAttentionWithLPB": "layers.dot_product",
    "CudnnGroupedQueryAttention": "layers.grouped_query",
    "CudnnLocalSelfAttention": "layers.dot_product",
    "CudnnLocalSelfAttentionAlibi": "layers.local",
    "CudnnLocalSelfAttentionRelativeBias": "layers.local",
    "CudnnMultiQueryDotProductAttention": "layers.multi_query",
    "CudnnMultiQueryDotProductAttentionLPB": "layers.multi_query",
    "DistanceBias": "attention.distance",
    "Mask": "attention.masks",
    "attention_fn": "flax",
    "compile_target": "simulation.compile_only",
    "dot_product_attention": "attention.api",
    "fuse_attention": "pax",
    "load_cudnn_handler": "attention.backends.cudnn.handler",
    "make_pax_importable": "compat",
}

__all__ = [
    "CudnnAttentionMixin",
    "CudnnDotProductAttention",
    "CudnnDotProductAttentionWithContext",
    "CudnnDotProductAttentionWithLPB",
    "CudnnGroupedQueryAttention",
    "CudnnLocalSelfAttention",
    "CudnnLocalSelfAttentionAlibi",
    "CudnnLocalSelfAttentionRelativeBias",
    "CudnnMultiQueryDotProductAttention",
    "CudnnMultiQueryDotProductAttentionLPB",
    "DistanceBias",
    "Mask",
    "attention_fn",
    "compile_target",
    "dot_product_attention",
    "fuse_attention",
    "load_cudnn_handler",
    "make_pax_importable",
    "testing",
]


def __getattr__(name: str) -> Any:
    """Imports a public name when it is used."""
    if name == "testing":
        return importlib.import_module(f"{__name__}.testing")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
