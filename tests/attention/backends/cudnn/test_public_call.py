"""cuDNN is reached through `jax.nn.dot_product_attention`, and survives changes behind it."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention, testing
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.backends import base
from tests.support import meshes, plain
from tests.support.parity import noise
from tests.support.samples import LENGTH, PACKED, SEGMENTS

PUBLIC = jax.nn.dot_product_attention
CAUSAL_PACKED = Mask(causal=True, segment_ids=PACKED)
PADDED = Mask(causal=True, kv_padding=SEGMENTS["right padded"] == 0)


@pytest.fixture(autouse=True)
def _emulated(fresh_traces):
    with testing.emulated_cudnn():
        yield


@pytest.mark.parametrize(
    ("mask", "bias"),
    [
        (Mask(), None),
        (Mask(causal=True), None),
        (PADDED, None),
        (Mask(window=(5, 0)), None),
        (CAUSAL_PACKED, (1, 2, LENGTH, LENGTH)),
    ],
    ids=["plain", "causal", "padded", "window", "bias"],
)
@pytest.mark.long(but=["plain", "causal", "window", "bias"])
def test_both_passes_are_the_public_function_s(monkeypatch, mask, bias):
    """A change to that function shows in the output, and in every gradient."""
    assert base.JAX_ATTENTION is jax.nn.dot_product_attention
    x = plain.operands(2, LENGTH, 2, 16, bias=bias)

    def sharper(query, *rest, scale=None, **options):
        return PUBLIC(query, *rest, scale=scale and 2 * scale, **options)

    wanted = plain.fused(jnp.bfloat16, backend="cudnn", extra_logit=0.0, scale=0.5)(x, mask)
    monkeypatch.setattr(base, "JAX_ATTENTION", sharper)
    got = plain.fused(jnp.bfloat16, backend="cudnn", extra_logit=0.0, scale=0.25)(x, mask)
    assert jax.tree.all(jax.tree.map(jnp.array_equal, got, wanted))


IN_JAX_S_PLACE = """
import jax
from praxis_cudnn_attn import dot_product_attention

jax.nn.dot_product_attention = dot_product_attention

from praxis_cudnn_attn import testing

x = jax.random.normal(jax.random.key(0), (1, 8, 2, 16), "bfloat16")
with testing.emulated_cudnn():
    out = jax.nn.dot_product_attention(x, x, x, is_causal=True, backend="cudnn")
assert (out[:, 0] == x[:, 0]).all()
"""


@pytest.mark.long
def test_a_user_may_put_our_function_in_jax_s_place():
    """In a new process, where no backend has loaded yet."""
    done = subprocess.run([sys.executable, "-c", IN_JAX_S_PLACE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.fixture
def opaque_pullback(monkeypatch):
    """Imitates a JAX whose pullback keeps only its inputs."""

    def public(*arrays, **options):
        return jax.checkpoint(lambda *arrays: PUBLIC(*arrays, **options))(*arrays)

    monkeypatch.setattr(base, "JAX_ATTENTION", public)


@pytest.mark.parametrize(
    "mask",
    [PADDED, Mask(dense=noise(0, 2, 1, LENGTH, LENGTH) > 1.8)],
    ids=["padded", "dense, with empty rows"],
)
@pytest.mark.long(but=["padded"])
def test_an_unexpected_pullback_leaves_cudnn_in_use(opaque_pullback, log, mask):
    x = plain.operands(2, LENGTH, 2, 16)
    plain.check(plain.fused(jnp.bfloat16)(x, mask), x, mask, dtype=jnp.bfloat16)
    (line,) = log()
    assert line.startswith("Attention backend: cudnn")
    assert "the backward pass repeats the forward kernel" in line


@pytest.mark.parametrize("feature", ["the extra logit", "a ring of devices"])
def test_only_what_needs_the_statistics_goes_elsewhere(opaque_pullback, feature):
    options = {
        "the extra logit": {"extra_logit": 0.0},
        "a ring of devices": {"sharding": meshes.rows_on(seq=4)},
    }[feature]
    x = [rows.astype(jnp.bfloat16) for rows in plain.operands(2, LENGTH, 2, 16)]
    with pytest.raises(selection.BackendError, match=f"statistics, which {feature} needs"):
        dot_product_attention(*x, backend="cudnn", **options)
