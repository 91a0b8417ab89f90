"""Seeded cases that vary the numbers: offsets, extremes, hidden rows, cotangents and shared axes.

A comparison with stock would be lost in rounding at some of these sizes, so those cases check what
must hold at any size: the weights of each query sum to 1, and nothing overflows.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention
from tests.support import plain
from tests.support.backends import Backend, each, only
from tests.support.parity import assert_matches, errors, noise, precision

LENGTH, HEADS, SIZE = 48, 2, 16
DRAWS = 5
BACKENDS = [
    Backend("triton", jnp.float32, "h100"),
    Backend("blockwise", jnp.float32),
    Backend("cudnn", jnp.bfloat16, "h100"),
    Backend("triton", jnp.bfloat16, "h100"),
    Backend("blockwise", jnp.bfloat16),
    Backend("auto", jnp.bfloat16, "h100"),
]


def with_cotangent(function, dtype):
    """Returns a function of the operands and a cotangent, for the output and the gradients."""

    @jax.jit
    def run(x, cotangent):
        with precision(dtype):
            # The bias stays in float32, as Praxis has it.
            out, pull_back = jax.vjp(
                lambda x: function(*(a.astype(dtype) for a in x[:3]), *x[3:]), x
            )
            return {"out": out, "grad": pull_back(cotangent.astype(out.dtype))[0]}

    return run


def by_hand(query, key, value, bias=0.0):
    logits = jnp.einsum("btnh,bsnh->bnts", query, key).astype(jnp.float32) / query.shape[3] ** 0.5
    probs = jax.nn.softmax(logits + bias)
    return jnp.einsum("bnts,bsnh->btnh", probs.astype(value.dtype), value)


@pytest.mark.long(but=["seed 2."])
@pytest.mark.parametrize("seed", range(24), ids="seed {}.".format)
def test_biases_and_cotangents_of_any_size_match_dense_attention(seed):
    random = np.random.default_rng(seed)
    backend = BACKENDS[seed % len(BACKENDS)]
    shape = [size if random.random() < 0.6 else 1 for size in (2, HEADS, LENGTH, LENGTH)]
    if shape[2] == 1:  # a bias that is the same for every key has no gradient
        shape[3] = LENGTH
    fused = with_cotangent(
        lambda *x: dot_product_attention(*x, backend=backend.name), backend.dtype
    )
    dense = [with_cotangent(by_hand, dtype) for dtype in (jnp.float32, backend.dtype)]
    for _ in range(DRAWS):
        x = plain.operands(2, LENGTH, HEADS, SIZE, bias=shape)
        hidden = random.choice([-1e9, -1e30, np.finfo(np.float32).min])
        x[3] = np.where(random.random(shape) < 0.2, hidden, x[3] + random.choice([0, 20, -20]))
        if shape[2] > 1:
            x[3][:, :, -1] = hidden  # all the keys of the last query
        x[3] = x[3].astype(np.float32)
        cotangent = noise(7, *x[0].shape) * np.float32(2.0 ** random.choice([-40, 0, 40]))
        with backend.in_force():
            got = fused(x, cotangent)
        reference, stock = (run(x, cotangent) for run in dense)
        stock = None if backend.dtype == jnp.float32 else stock
        for part in ("out", "grad"):
            ours = jax.tree.leaves(got[part])
            wanted = jax.tree.leaves(reference[part])
            if shape[3] == 1:
                ours, wanted = ours[:3], wanted[:3]
            rounded = None if stock is None else jax.tree.leaves(stock[part])[: len(ours)]
            assert_matches(ours, wanted, rounded, rounding=2 * float(jnp.finfo(backend.dtype).eps))


@only("triton", "triton-bfloat16-h100", "blockwise", "stock")
@pytest.mark.parametrize("size", [12, 16], ids=["an inexact scale", "a power of two"])
def test_weights_sum_to_1_at_any_size_of_logit(backend, size):
    """Three keys tie for the largest logit, and the others are far below."""
    fused = with_cotangent(
        lambda *x: dot_product_attention(*x, backend=backend.name), backend.dtype
    )
    query, key, value = np.zeros((3, 1, 8, 1, size), np.float32)
    for exponent in (0, 4, 12, 24, 48):
        query[..., 0] = 7424 * 2.0**exponent
        key[0, :, 0, 0] = np.array([1, 0.5, 1, -1, 0, 1, 0.25, 0]) * 4096 * 2.0**exponent
        grads = fused([query, key, value + 1], np.ones_like(query))["grad"]
        assert all(np.isfinite(grad).all() for grad in grads)
        wanted = np.array([1, 0, 1, 0, 0, 1, 0, 0]) * 8 / 3
        np.testing.assert_allclose(grads[2][0, :, 0, 0], wanted, rtol=2**-7)


@each("bias")
@pytest.mark.parametrize("hidden", [-1e9, np.finfo(np.float32).min])
def test_a_query_whose_bias_hides_every_key(backend, hidden):
    x = plain.operands(1, LENGTH, 1, SIZE, bias=(1, 1, LENGTH, LENGTH))
    x[3][0, 0, 5] = hidden
    cotangent = np.zeros_like(x[0])
    cotangent[0, 5] = 1
    fused = with_cotangent(
        lambda *x: dot_product_attention(*x, backend=backend.name), backend.dtype
    )
    np.testing.assert_allclose(fused(x, cotangent)["grad"][2], 1 / LENGTH, rtol=2**-7)


@pytest.mark.long(but=["cudnn-bfloat16-h100", "blockwise-float32"])
@only("triton", "cudnn", "blockwise")
def test_a_z_loss_in_float16(backend):
    x = plain.operands(1, LENGTH, HEADS, SIZE, bias=(1, HEADS, LENGTH, LENGTH))
    query, key, value = (rows.astype(jnp.float16) for rows in x[:3])

    def fused(bias):
        options = {"backend": backend.name, "return_residual": True}
        return dot_product_attention(query, key, value, bias, **options)[1].sum()

    def dense(bias):
        return jax.nn.logsumexp(jnp.einsum("btnh,bsnh->bnts", x[0], x[1]) / 4 + bias, -1).sum()

    got, wanted = (jax.jit(jax.grad(lambda b, w, f=f: w * f(b))) for f in (fused, dense))
    for weight in (1e-7, 1.0, 1e5):
        assert max(errors(got(x[3], weight), wanted(x[3], weight)).values()) < 2**-9


@only("triton-bfloat16-h100")
def test_the_documented_remedy_for_keys_that_share_an_offset(backend):
    x = plain.operands(1, LENGTH, HEADS, SIZE)
    x[1] = np.float32((x[1] + 32 * np.sign(noise(5, SIZE))).astype(jnp.bfloat16))

    def centred(query, key, value):
        mean = key.astype(jnp.float32).mean(axis=1, keepdims=True).astype(key.dtype)
        return dot_product_attention(query, key - mean, value, backend=backend.name)

    cotangent = noise(7, *x[0].shape)
    got, wanted = with_cotangent(centred, backend.dtype), with_cotangent(by_hand, jnp.float32)
    assert (
        max(errors(got(x, cotangent)["grad"][0], wanted(x, cotangent)["grad"][0]).values()) < 0.01
    )


@pytest.mark.long(but=["cudnn-bfloat16-h100-True"])
@only("cudnn")
@pytest.mark.parametrize("masked", [False, True])
def test_very_negative_logits_where_the_keys_end_inside_a_tile(backend, masked):
    """The fault is inside cuDNN on Hopper, so only a run on a GPU can show it."""
    query, key, value = plain.operands(1, 192, 2, 64)
    key[..., 0], query[..., 0] = 8, 0
    query[:, 5] = 0
    query[:, 5, :, 0] = -100  # every logit of this row is -100
    mask = Mask(dense=noise(4, 1, 1, 192, 192) > -1) if masked else Mask()
    got = plain.check_backend(backend, [query, key, value], mask)
    assert np.isfinite(got["grad"][0]).all()
