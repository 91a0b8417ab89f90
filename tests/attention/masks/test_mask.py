"""`Mask`, and the ways to make one mask from others, against dense masks in NumPy."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask
from tests.support import plain

LENGTH = 150
IDS = np.searchsorted([40, 41, 120], np.arange(LENGTH) + np.array([[0], [25]])).astype(np.int32)


def test_and_and_or_of_any_two_masks():
    random = np.random.default_rng(0)
    ids, flags = random.integers(2, size=(2, 2, 9)), random.random((3, 2, 9)) < 0.3
    choices = [
        {"causal": True},
        {"causal": True, "prefix": flags[0], "segment_ids": ids[0]},
        {"causal": True, "prefix": flags[1], "q_offset": np.array([2, -1]), "window": (4, None)},
        {"window": (2, 1), "segment_ids": ids[0], "kv_segment_ids": ids[1], "q_padding": flags[2]},
        {
            "kv_padding": flags[0],
            "kv_lengths": np.array([7, 4]),
            "dense": random.random((1, 3, 9, 9)) < 0.8,
        },
        {
            "q_offset": np.array([3, 3]),
            "kv_lengths": np.array([5, 8]),
            "mask_mod": lambda b, h, q, kv: (q + kv) % 3 > 0,
        },
    ]

    def allowed(fields):
        found = plain.allowed_by(Mask(**fields), 2, 9, 9)
        if "mask_mod" in fields:
            found &= fields["mask_mod"](0, 0, np.arange(9)[:, None] + 3, np.arange(9))
        return np.broadcast_to(found, (2, 3, 9, 9))

    dense = jax.jit(lambda mask: jnp.broadcast_to(mask.to_dense(9, 9), (2, 3, 9, 9)))
    for first, second in itertools.combinations(choices, 2):
        one, other = Mask(**first), Mask(**second)
        np.testing.assert_array_equal(dense(one & other), allowed(first) & allowed(second))
        np.testing.assert_array_equal(dense(other | one), allowed(first) | allowed(second))


def test_and_keeps_to_fields_that_every_backend_reads():
    joined = Mask(causal=True) & Mask(window=(5, None)) & Mask(segment_ids=IDS)
    assert (joined.causal, joined.window, joined.mask_mod) == (True, (5, None), None)


def test_to_dense_asks_for_the_sizes_that_a_function_needs():
    mask = Mask(mask_mod=lambda b, h, q, kv: kv < h)
    with pytest.raises(ValueError, match="Pass heads="):
        mask.to_dense(4, 4)
    assert mask.to_dense(4, 4, heads=3).sum(axis=(0, 2, 3)).tolist() == [0, 4, 8]


def test_and_and_or_refuse_a_field_that_they_do_not_know(monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class WithAStride(Mask):
        stride: int | None = None

    monkeypatch.setattr("praxis_cudnn_attn.attention.masks.mask.Mask", WithAStride)
    for join in (Mask.__and__, Mask.__or__):
        with pytest.raises(TypeError, match="its own stride"):
            join(WithAStride(stride=2), WithAStride())
