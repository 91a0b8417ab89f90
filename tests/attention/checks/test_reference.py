"""The reference by which the self-check, `doctor`, `bench` and `tune` judge a kernel."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask
from praxis_cudnn_attn.attention.checks import reference
from tests.support.parity import noise

IDS = np.array([[1, 1, 2, 2, 2, 3], [1, 1, 1, 1, 2, 2]])


@pytest.mark.parametrize(
    "mask",
    [
        Mask(causal=True, segment_ids=IDS, prefix=IDS == 1, q_padding=IDS == 3),
        Mask(window=(1, 2), q_offset=np.array([1, 3]), kv_padding=IDS == 3),
        Mask(segment_ids=IDS, kv_segment_ids=IDS[::-1], dense=np.asarray(noise(0, 1, 4, 6, 6) > 0)),
    ],
)
def test_it_agrees_with_jax_s_attention(mask):
    query, key, value = noise(1, 2, 6, 4, 8), noise(2, 2, 6, 2, 8), noise(3, 2, 6, 2, 8)
    bias = noise(4, 1, 4, 6, 6)
    allowed = mask.to_dense(6, 6)
    wanted = jax.nn.dot_product_attention(query, key, value, bias, allowed, scale=0.5)
    for heads in (slice(None), slice(2, 4)):
        got = reference.attend(query, key, value, mask, scale=0.5, bias=bias, heads=heads)
        np.testing.assert_allclose(got, wanted[:, :, heads], atol=1e-5)


def test_a_part_of_a_mask_that_it_does_not_know_is_an_error():
    @dataclasses.dataclass(frozen=True)
    class Muted(Mask):
        muted: int = 3

    with pytest.raises(NotImplementedError, match=r"Mask\.muted"):
        reference.attend(*[jnp.ones((1, 2, 1, 4))] * 3, Muted())


def test_a_row_of_128k_needs_no_square():
    length = 2**17
    x = jax.ShapeDtypeStruct((1, length, 1, 16), jnp.float32)
    mask = Mask(causal=True, segment_ids=jax.ShapeDtypeStruct((1, length), jnp.int32))
    gradient = jax.jit(jax.grad(lambda x, mask: reference.attend(x, x, x, mask).sum()))
    needed = gradient.lower(x, mask).compile().memory_analysis().temp_size_in_bytes
    assert needed < length**2 / 16  # half of what one bit for each logit would take


def test_the_error_sees_one_wrong_number_among_many():
    wanted = jnp.ones(10**6)
    assert reference.error(wanted * 1.01, wanted) < reference.TOLERANCE
    assert reference.error(wanted.at[7].set(0), wanted) == 1
    assert reference.error([wanted, wanted.at[7].set(jnp.nan)], [wanted, wanted]) == np.inf
