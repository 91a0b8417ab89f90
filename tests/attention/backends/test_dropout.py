"""Dropout on each fused backend that has it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from praxis import base_layer

from praxis_cudnn_attn import DistanceBias, Mask, dot_product_attention, fuse_attention
from praxis_cudnn_attn.attention.backends import blockwise
from tests.support import meshes, plain, samples
from tests.support.backends import each
from tests.support.parity import assert_matches, noise, with_gradients

RATE, SIZE = 0.25, 64
with_dropout = each("dropout", fused=True)


def attend(backend, x, seed=0, **options):
    key = jax.random.key(seed)
    return dot_product_attention(
        *x, dropout_rate=RATE, dropout_key=key, backend=backend.name, **options
    )


def kept(backend, seed=0, *, heads=4, kv_heads=None, size=SIZE, **options):
    """Returns which probabilities survive. Equal logits and one-hot values reveal them."""
    query, key = (jnp.zeros((2, size, count, size)) for count in (heads, kv_heads or heads))
    out = attend(backend, [query, key, key + jnp.eye(size)[:, None]], seed, **options)
    factors = np.asarray(out).swapaxes(1, 2) * size
    np.testing.assert_allclose(factors[factors > 0], 1 / (1 - RATE), rtol=1e-5)
    return factors > 0


def assert_independent(a, b):
    assert np.mean(~a & ~b) == pytest.approx(RATE**2, abs=0.015)


@with_dropout
def test_each_key_row_head_and_position_draws_anew(backend):
    first = kept(backend)
    assert np.mean(~first) == pytest.approx(RATE, abs=0.01)
    np.testing.assert_array_equal(first, kept(backend))
    assert_independent(first, kept(backend, 1))
    for axis in range(4):
        assert_independent(first, np.roll(first, 1, axis))
    # A hash of a query's word and a key's could tie the four corners of a rectangle together.
    pairs = first ^ np.roll(first, 1, 2)
    odd_corners = (1 - (1 - 2 * RATE) ** 4) / 2
    assert np.mean(pairs ^ np.roll(pairs, 1, 3)) == pytest.approx(odd_corners, abs=0.015)


@pytest.mark.parametrize("remat", [False, True])
@with_dropout
def test_the_backward_pass_drops_what_the_forward_pass_did(backend, remat):
    x = plain.operands(2, SIZE, 4, 8)
    keep = kept(backend)
    causal = np.tri(SIZE, dtype=bool)

    def by_hand(x):
        logits = jnp.einsum("btnh,bsnh->bnts", x[0], x[1]) / 8**0.5
        probs = jax.nn.softmax(logits, where=causal) * keep / (1 - RATE)
        return jnp.einsum("bnts,bsnh->btnh", probs, x[2])

    def fused(x):
        return attend(backend, x, mask=Mask(causal=True))

    got = with_gradients(jax.checkpoint(fused) if remat else fused, jnp.float32)(x)
    assert_matches(got, with_gradients(by_hand, jnp.float32)(x))


@pytest.mark.long(but=["triton"])
@pytest.mark.parametrize("kind", ["array", "slopes"])
@each("dropout", "functions", fused=True)
def test_a_bias_s_gradient_drops_what_grouped_heads_did(backend, kind):
    query, key, value = plain.operands(1, SIZE, 2, 8)
    weights = noise(3, *query.shape)
    step = 1e-2
    start = noise(4, 1, 2, SIZE, SIZE) if kind == "array" else np.float32([0.05, 0.1])

    @jax.jit
    def loss(parameters):
        bias = parameters if kind == "array" else DistanceBias(slopes=parameters)
        return jnp.sum(attend(backend, [query, key[:, :, :1], value[:, :, :1], bias]) * weights)

    grad = jax.grad(loss)(start)
    for head in range(2):
        if kind == "array":
            direction = noise(5, *start.shape) * (np.arange(2) == head)[:, None, None]
        else:
            direction = np.float32(np.arange(2) == head) / 20
        difference = (loss(start + step * direction) - loss(start - step * direction)) / (2 * step)
        np.testing.assert_allclose(np.sum(grad * direction), difference, rtol=5e-3)


@with_dropout
def test_grouped_heads_drop_what_separate_ones_do(backend):
    np.testing.assert_array_equal(kept(backend, kv_heads=1), kept(backend))


@with_dropout
def test_tiles_do_not_repeat_each_other(backend, fresh_traces, monkeypatch):
    monkeypatch.setattr(blockwise, "_CPU_TILE", 1)
    keep = kept(backend, heads=1, size=256)
    assert_independent(keep[..., :128, :], keep[..., 128:, :])
    assert_independent(keep[..., :128], keep[..., 128:])


@pytest.mark.long(but=["triton-float32-h100"])
@with_dropout
def test_a_mesh_of_rows_and_heads_changes_nothing(backend):
    np.testing.assert_array_equal(
        kept(backend, sharding=meshes.rows_on(data=2, seq=2, model=2)), kept(backend)
    )


@pytest.mark.long(but=["triton-float32-h100"])
@with_dropout
def test_each_step_of_a_ring_draws_anew(backend):
    keep = kept(backend, heads=1, size=128, sharding=meshes.rows_on(seq=2))
    assert_independent(keep[..., :64, :], keep[..., 64:, :])
    assert_independent(keep[..., :64], keep[..., 64:])


@pytest.mark.long
@with_dropout
def test_layers_follow_pax_s_keys_and_stop_in_eval(backend):
    """Two calls get the same weights and input, so only dropout tells them apart."""
    config = samples.attention(atten_dropout_prob=RATE)
    layer = base_layer.instantiate(fuse_attention(config, backend.name))
    x = noise(0, 2, samples.LENGTH, samples.WIDTH)
    mask = samples.packed_mask()

    def twice(layer):
        return layer(x, x, x, mask)[0], layer(x, x, x, mask)[0]

    def run(seed, do_eval=False):
        with base_layer.JaxContext.new_context(
            hparams=base_layer.JaxContext.HParams(do_eval=do_eval)
        ):
            keys = {"params": jax.random.key(0), "random": jax.random.key(seed)}
            return np.array(layer.init_with_output(keys, method=twice)[0])

    first = run(1)
    np.testing.assert_array_equal(first, run(1))
    assert not np.allclose(first, run(2))
    assert not np.allclose(*first)
    np.testing.assert_array_equal(*run(1, do_eval=True))
