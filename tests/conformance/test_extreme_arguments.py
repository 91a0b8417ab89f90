"""Arguments at the ends of their range, and other spellings of ordinary ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention
from tests.support import plain
from tests.support.backends import only
from tests.support.parity import assert_matches, with_gradients


@only("cudnn", "blockwise")
def test_a_traced_scale_that_takes_float16_queries_out_of_range(backend):
    query, key, value = plain.operands(2, 16, 2, 16)
    x = [array.astype(np.float16) for array in (query * 2000, key / 2**16, value)]
    assert abs(x[0]).max() > np.finfo(np.float16).max / 30

    def attend(scale):
        return dot_product_attention(*x, scale=scale, backend=backend.name)

    got = jax.jit(attend)(30.0)
    assert got.dtype == jnp.float16
    wanted = jax.nn.dot_product_attention(*(array.astype(np.float32) for array in x), scale=30.0)
    np.testing.assert_allclose(got, wanted, atol=1e-2)


@only("triton", "blockwise", "stock")
@pytest.mark.parametrize("cap", [9e29, 1e38])
def test_a_huge_cap_is_no_cap(backend, cap):
    x = plain.operands(1, 16, 2, 16)
    got = plain.fused(backend.dtype, backend=backend.name, logit_cap=cap)(x, Mask())
    plain.check(got, x, dtype=backend.dtype)


@only("cudnn", "blockwise")
@pytest.mark.parametrize("is_causal", [False, True])
def test_no_keys(backend, is_causal):
    def attend(x):
        return dot_product_attention(*x, is_causal=is_causal, backend="auto")

    x = plain.operands(2, 4, 2, 8)
    got = with_gradients(attend, backend.dtype)([x[0], x[1][:, :0], x[2][:, :0]])
    assert got["out"].shape == x[0].shape
    assert not any(np.any(array) for array in jax.tree.leaves(got))


@only("blockwise", "stock")
def test_an_extra_logit_of_minus_infinity_is_none(backend):
    x = plain.operands(1, 8, 2, 8)
    mask = Mask(q_padding=np.arange(8)[None] > 5)

    @jax.jit
    def attend(extra):
        return dot_product_attention(*x, mask=mask, extra_logit=extra, backend=backend.name)

    got = attend(np.array([-np.inf, 0], np.float32))
    number = dot_product_attention(*x, mask=mask, extra_logit=-np.inf, backend=backend.name)
    assert_matches(got[:, :, 0], number[:, :, 0])
    assert_matches(got[0, 7, 0], x[2][0, :, 0].mean(axis=0))
    assert not got[0, 7, 1].any()


@only("blockwise")
@pytest.mark.parametrize(
    "size", [(np.int64(2), np.int64(0)), np.array([2, 0]), np.int32(2)], ids=repr
)
def test_numpy_integers_for_a_window(backend, size):
    x = plain.operands(1, 8, 2, 8)
    got = dot_product_attention(*x, is_causal=True, local_window_size=size, backend=backend.name)
    with jax.default_matmul_precision("highest"):
        assert_matches(got, jax.nn.dot_product_attention(*x, local_window_size=(2, 0)))


@only("blockwise")
def test_float8_with_an_attention_dtype(backend):
    x = [array.astype(jnp.float8_e4m3fn) for array in plain.operands(1, 8, 2, 8)]
    options = {"key_value_seq_lengths": np.array([5]), "backend": backend.name}
    got = dot_product_attention(*x, attention_dtype=jnp.float32, **options)
    wanted = dot_product_attention(*(array.astype(np.float32) for array in x), **options)
    np.testing.assert_array_equal(got, wanted.astype(jnp.float8_e4m3fn))


@only("blockwise")
@pytest.mark.parametrize("size", [500, 0.0005])
@pytest.mark.parametrize("values", ["scaled", "16-bit"])
def test_a_float8_query_s_output_holds_values_that_float8_cannot(backend, values, size):
    query = key = jnp.ones((1, 4, 1, 16), jnp.float8_e4m3fn)
    if values == "scaled":
        arguments = {"value": key, "key_scale": 1.0, "value_scale": size}
    else:
        arguments = {"value": jnp.full(key.shape, size, jnp.bfloat16)}
    options = {"attention_dtype": jnp.bfloat16, "backend": backend.name}
    got = dot_product_attention(query, key, **arguments, **options)
    assert got.dtype == jnp.bfloat16
    np.testing.assert_allclose(got.astype(np.float32), size, rtol=2**-7)
