"""Each call in the table of docs/jax.md gets the kernel that the table names."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import DistanceBias, Mask, dot_product_attention, testing
from praxis_cudnn_attn.attention import selection
from tests.support.backends import needs_triton_on_b200
from tests.support.manual import PAGES, ROOT

MODELS = re.findall(
    r"^\| (.*?) \|.*\| `(.*=.*)` \| `(\w+)` \|$", PAGES[ROOT / "docs/jax.md"], re.MULTILINE
)


@pytest.mark.parametrize(("model", "call", "kernel"), MODELS, ids=[row[0] for row in MODELS])
@pytest.mark.parametrize("chip", ["h100", pytest.param("b200", marks=needs_triton_on_b200)])
def test_each_model_gets_the_kernel_in_its_row(chip, model, call, kernel):
    head_size = {"Gemma": 256, "gpt-o": 64, "DeepS": 192}.get(model[:5], 128)
    value_size = 128 if head_size == 192 else head_size
    query = jax.ShapeDtypeStruct((1, 8192, 8, head_size), "bfloat16")
    key = jax.ShapeDtypeStruct((1, 8192, 4, head_size), "bfloat16")
    value = jax.ShapeDtypeStruct((1, 8192, 4, value_size), "bfloat16")
    names = {"Mask": Mask, "DistanceBias": DistanceBias, "sinks": jnp.ones(8)}
    names |= {"table": jnp.ones((8, 32)), "buckets": np.arange(31)}
    with testing.emulated_cudnn(chip), selection.recording() as choices:
        options = eval(f"dict({call})", names)
        jax.eval_shape(lambda *x: dot_product_attention(*x, **options), query, key, value)
    assert choices["dot_product_attention"].expected_backend == (
        "triton" if chip == "b200" and head_size > 128 else kernel
    )
