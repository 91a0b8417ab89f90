"""Each error says what was expected and what came."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask, compile_target, dot_product_attention, fuse_attention, testing
from tests.attention.test_selection import call_layer
from tests.support import samples

ROWS, IDS = np.zeros((2, 6, 4, 8), np.float32), np.zeros((2, 6), np.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": ROWS[0]}, r"Expected query \[B,T,N,H\].*got query \(6, 4, 8\)"),
        ({"value": ROWS[:, :5]}, r"and value \(2, 5, 4, 8\)"),
        ({"key": ROWS[:, :, :3], "value": ROWS[:, :, :3]}, "K to divide the query heads N"),
        ({"key": ROWS.astype(np.int32)}, "floating-point key, got int32"),
        ({"bias": np.zeros((3, 6, 6), np.float32)}, r"\(2, 4, 6, 6\), got \(3, 6, 6\)"),
        ({"mask": Mask(segment_ids=IDS[:, :5])}, r"segment_ids of shape \[B,T\] = \(2, 6\)"),
        ({"mask": Mask(kv_padding=IDS)}, "kv_padding to hold booleans, got int32"),
        ({"mask": Mask(kv_segment_ids=IDS)}, "without segment_ids"),
        ({"mask": Mask(segment_ids=IDS[:, :5]), "query": ROWS[:, :5]}, "Set kv_segment_ids too"),
        ({"mask": Mask(window=(-1, 0))}, r"at least 0, got \(-1, 0\)"),
        ({"backend": "flash"}, "Unknown backend 'flash'. Choose one of: auto, cudnn"),
        ({"dropout_rate": 0.1}, "no dropout_key"),
        ({"logit_cap": -1}, "logit_cap that is positive"),
        ({"logit_cap": np.inf}, "logit_cap to be finite in float32, got inf"),
        ({"logit_cap": 1e39}, "logit_cap to be finite"),
        ({"extra_logit": np.zeros(3)}, "one for each of 4 heads"),
        ({"scale": np.nan}, "scale to be finite"),
        ({"extra_logit": np.inf}, "extra_logit to be finite"),
        (
            {"mask": Mask(segment_ids=IDS + np.int64(2**32))},
            "segment_ids to lie between.*4294967296",
        ),
        ({"mask": Mask(q_offset=np.array([-(2**32)]))}, "q_offset to lie between"),
        ({"max_segments": 2.5}, "an integer"),
        ({"max_segments": 0}, "at least 1, or None, got 0"),
    ],
)
def test_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        dot_product_attention(**{"query": ROWS, "key": ROWS, "value": ROWS} | changes)


@pytest.mark.parametrize("dtype", [jnp.int8, bool, jnp.float8_e4m3fn])
def test_an_attention_dtype_that_cannot_hold_probabilities(dtype):
    message = "attention_dtype to be None or one of bfloat16"
    with pytest.raises(ValueError, match=message):
        fuse_attention(samples.attention(), attention_dtype=dtype)
    with pytest.raises(ValueError, match=message):
        call_layer(attention_dtype=dtype)


def test_an_array_for_a_mask():
    with pytest.raises(TypeError, match=r"a Mask, or booleans.*got float32"):
        dot_product_attention(ROWS, ROWS, ROWS, mask=np.ones((2, 1, 6, 6), np.float32))


def test_a_mask_for_a_bias():
    with pytest.raises(TypeError, match=r"got a Mask\. Pass mask="):
        dot_product_attention(ROWS, ROWS, ROWS, Mask(causal=True))


def test_a_second_derivative():
    def loss(x):
        return jnp.sum(dot_product_attention(x, x, x, backend="blockwise") ** 2)

    with pytest.raises(NotImplementedError, match=r"no second derivative\. Use backend='stock'"):
        jax.grad(lambda x: jax.grad(loss)(x).sum())(ROWS)


@pytest.mark.parametrize("context", [compile_target, testing.emulated_cudnn])
def test_an_unknown_chip(context):
    with (
        pytest.raises(ValueError, match=r"'v100'. Choose one of: a100, h100, b200"),
        context("v100"),
    ):
        pass
