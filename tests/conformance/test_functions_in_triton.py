"""Mask and score functions at the limits of the Triton kernel's integers, dtypes and tables."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from praxis_cudnn_attn import Mask, dot_product_attention, testing
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.backends.triton import call
from tests.support import plain
from tests.support.backends import only
from tests.support.dense import dense_attention
from tests.support.parity import assert_matches, noise, precision, with_gradients


@only("triton")
@pytest.mark.long
def test_a_table_with_over_two_billion_entries(backend):
    side = 33_000
    corner = noise(4, 2, 16, 16) > 0
    table = np.zeros((2, side, side), bool)
    table[:, -16:, :16] = corner
    x = plain.operands(2, 16, 1, 16)

    @jax.jit
    def attend(table):
        mask = Mask(mask_mod=lambda b, h, q, kv: table[b, q + side - 16, kv])
        return dot_product_attention(*x, mask=mask, backend="triton")

    with precision(jnp.float32):
        assert_matches(attend(table), dense_attention(*x, Mask(dense=corner[:, None])))


@only("triton")
@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda q, kv: (q * 0.37).astype(jnp.bfloat16) * kv.astype(jnp.bfloat16) == 111,
        lambda q, kv: (q * kv) ** 0.5 % 1 == 0,
        lambda q, kv: (q * kv * 1e7).astype(jnp.int32) % 3 > 0,
        lambda q, kv: q // (kv - q) > -2,
        lambda q, kv: (
            lax.shift_right_arithmetic((q - kv).astype(jnp.uint32), jnp.uint32(4)) > 2**30
        ),
        lambda q, kv: jnp.sign((q ^ kv).astype(jnp.uint32)) > 0,
    ],
    ids=["bfloat16", "a root", "a cast", "a division by 0", "a shift", "a sign"],
)
def test_a_mask_has_the_cells_that_numpy_s_operations_give(backend, mask_mod):
    query = jnp.zeros((1, 32, 1, 32))
    units = jnp.eye(32)[None, :, None]
    mask = Mask(mask_mod=lambda b, h, q, kv: mask_mod(q, kv))
    out = dot_product_attention(
        query, query, units, mask=mask, zero_fully_masked=True, backend="triton"
    )
    np.testing.assert_array_equal(out[0, :, 0] > 0, mask_mod(*jnp.indices((32, 32))))


@only("triton")
def test_a_float64_step_in_a_function(backend):
    x = plain.operands(1, 16, 1, 16)

    def score_mod(s, b, h, q, kv):
        return s - 0.1 * (q - kv).astype(jnp.int64)

    with precision(jnp.float32):
        wanted = dense_attention(*x, score_mod=lambda s, b, h, q, kv: s - 0.1 * (q - kv))
        with jax.enable_x64():
            assert_matches(dot_product_attention(*x, score_mod=score_mod, backend="triton"), wanted)


@only("triton")
def test_heads_that_share_their_tiles_kinds(backend, monkeypatch, fresh_traces):
    monkeypatch.setattr(call, "_FEW_KINDS", 0)
    monkeypatch.setattr(call, "_NUMBERS_A_KIND", 2**30)
    x = plain.operands(1, 150, 2, 16)

    def mask_mod(b, h, q, kv):
        return abs(q - kv) < 20 + 90 * h

    with precision(jnp.float32):
        got = dot_product_attention(*x, mask=Mask(mask_mod=mask_mod), backend="triton")
        assert_matches(got, dense_attention(*x, mask_mod=mask_mod))


def test_auto_moves_on_from_a_custom_derivative_that_closes_over_an_array():
    factors = jnp.array([0.5, 1.5])
    doubled = jax.custom_vjp(lambda score: score)
    doubled.defvjp(lambda score: (score, None), lambda _, g: ((g * factors).sum(),))
    x = plain.operands(1, 16, 1, 16)
    with testing.emulated_cudnn(), selection.recording() as choices:
        options = {"score_mod": lambda s, *_: doubled(s)}
        got = with_gradients(lambda x: dot_product_attention(*x, **options), jnp.float32)(x)
    options = {"score_mod": lambda s, *_: 2 * s - lax.stop_gradient(s)}
    assert_matches(got, with_gradients(lambda x: dense_attention(*x, **options), jnp.float32)(x))
    assert "Not triton: its kernel cannot take" in str(choices["dot_product_attention"])


@only("triton")
def test_an_index_narrower_than_its_table(backend):
    tokens = jnp.arange(0, 256, 16, dtype=jnp.uint8)
    table = jnp.asarray(noise(0, 300))
    x = plain.operands(1, 16, 1, 16)

    def score_mod(s, b, h, q, kv):
        return s + table[tokens[q] ^ tokens[kv]]

    with precision(jnp.float32):
        got = dot_product_attention(*x, score_mod=score_mod, backend=backend.name)
    assert_matches(got, dense_attention(*x, score_mod=score_mod))
