"""What importing the package loads, and in which order it may be imported."""

import subprocess
import sys

import pytest


@pytest.mark.long
def test_triton_loads_after_tensorflow():
    script = """
import tensorflow
from praxis_cudnn_attn import testing
with testing.emulated_cudnn():
    import triton
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_imports_load_only_what_they_need():
    script = """
import sys
def loaded():
    return {"jax", "praxis", "flax", "paxml", "tensorflow"} & set(sys.modules)
import praxis_cudnn_attn
assert not loaded(), loaded()
from praxis_cudnn_attn import Mask
from praxis_cudnn_attn import compile_target
from praxis_cudnn_attn import dot_product_attention
from praxis_cudnn_attn import testing
import jax
assert loaded() == {"jax"} and not hasattr(jax, "tree_map"), loaded()
sys.modules["tensorflow"] = None  # as on a host without it
from praxis_cudnn_attn import CudnnAttentionMixin
from praxis_cudnn_attn import CudnnDotProductAttention
import praxis_cudnn_attn.tools.cli.bench
"""
    subprocess.run([sys.executable, "-c", script], check=True)
