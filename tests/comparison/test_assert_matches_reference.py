"""`testing.assert_matches_reference`, and `require_gpu`."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import DistanceBias, Mask, testing
from praxis_cudnn_attn.attention.backends import blockwise
from praxis_cudnn_attn.attention.checks import self_check
from praxis_cudnn_attn.comparison import witness
from praxis_cudnn_attn.simulation import cudnn
from tests.support import plain, samples
from tests.support.parity import noise

X = plain.operands(2, 24, 4, 16, kv_len=32, kv_heads=2)
LENGTHS = np.int32([32, 0])
CALLS = {
    "jax.nn's arguments": {
        "bias": noise(3, 4, 24, 32),
        "mask": noise(4, 24, 32) > -1,
        "is_causal": True,
        "local_window_size": 9,
        "query_seq_lengths": np.int32([20, 24]),
        "key_value_seq_lengths": LENGTHS,
        "scale": 0.3,
    },
    "ours": {
        "bias": DistanceBias(
            table=noise(3, 4, 3), buckets=np.int32([0, 1, 1, 2, 0]), slopes=noise(4, 1) / 9
        ),
        "mask": Mask(
            causal=True, q_offset=5, kv_lengths=LENGTHS, mask_mod=lambda b, h, q, kv: kv != h
        ),
        "score_mod": lambda s, b, h, q, kv: s * (1 + q % 2),
        "logit_cap": 4,
        "extra_logit": noise(5, 4),
        "return_residual": True,
        "return_max_logit": True,
        "dropout_rate": 0.5,
        "dropout_key": jax.random.key(0),
    },
    "pages": {"page_table": [[1, -1], [0, 1]], "mask": Mask(kv_lengths=[30, 50])},
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.long(but=["ours"])
def test_a_right_call_passes_and_a_wrong_kernel_fails(call, monkeypatch, fresh_traces):
    arguments = CALLS[call] | {"backend": "blockwise"}
    assert testing.assert_matches_reference(*X, **arguments).backends == {"blockwise"}
    monkeypatch.setattr(blockwise, "scale_products", lambda products, scale: products * scale * 1.1)
    jax.clear_caches()
    with pytest.raises(
        AssertionError, match=r"blockwise on cpu \(.*jax \d.*\nThe output is off by"
    ):
        testing.assert_matches_reference(*X, **arguments)


@pytest.mark.long
@pytest.mark.parametrize("cap", [50, 1000])
def test_a_sound_kernel_with_a_rough_tanh_passes_on_the_larger_queries(cap):
    x = jax.random.normal(jax.random.key(1), (3, 1, 256, 2, 64), jnp.bfloat16)
    with testing.emulated_cudnn():
        checked = testing.assert_matches_reference(
            *x, is_causal=True, logit_cap=cap, backend="triton"
        )
    assert checked.backends == {"triton"}


def test_it_reports_the_kernel_that_the_data_reached():
    x = [array.astype(jnp.bfloat16) for array in plain.operands(1, 256, 1, 16)]
    with testing.emulated_cudnn():
        few, many = (
            testing.assert_matches_reference(
                *x, mask=Mask(segment_ids=np.arange(256)[None] // size)
            )
            for size in (100, 4)
        )
    assert (few.backends, many.backends) == ({"cudnn"}, {"triton"})


@pytest.mark.parametrize("device", [contextlib.nullcontext, testing.emulated_cudnn])
def test_require_gpu_fails_without_a_real_one(device):
    with device():
        with pytest.raises(AssertionError, match="Expected a real NVIDIA GPU"):
            testing.assert_matches_reference(*X, require_gpu=True)
        with pytest.raises(AssertionError, match="Expected a real NVIDIA GPU"):
            testing.assert_matches_stock(samples.attention(), require_gpu=True)


def test_require_gpu_fails_if_a_self_check_passed_over_the_kernel(
    monkeypatch, fresh_traces, request
):
    emulated = witness.current_target
    monkeypatch.setattr(
        witness, "current_target", lambda: dataclasses.replace(emulated(), surroundings=None)
    )
    x = [array.astype(jnp.bfloat16) for array in plain.operands(1, 256, 1, 16)]
    with testing.emulated_cudnn():
        assert testing.assert_matches_reference(*x, require_gpu=True).backends == {"cudnn"}
        with pytest.raises(AssertionError, match=r"GPU's own kernel.* got stock"):
            testing.assert_matches_reference(*x, require_gpu=True, backend="stock")
    monkeypatch.setenv(self_check.SETTING, "1")
    monkeypatch.setattr(cudnn, "_forward", None)

    def restore():
        monkeypatch.undo()
        cudnn.register()
        self_check.forget()

    request.addfinalizer(restore)
    jax.clear_caches()
    with (
        testing.emulated_cudnn(),
        pytest.raises(AssertionError, match=r"got triton.*failed its self-check"),
    ):
        testing.assert_matches_reference(*x, require_gpu=True)
