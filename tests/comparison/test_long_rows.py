"""A parity check sees a window in a layer's own mask function, though its rows are shorter."""

import jax
import pytest
from praxis import base_layer

from praxis_cudnn_attn import CudnnDotProductAttention, testing
from praxis_cudnn_attn.attention import as_functions
from tests.support import samples
from tests.support.backends import only

LENGTHS = {"seq_len": 40, "job_seq_len": 256}


class LooksBack(CudnnDotProductAttention):
    def setup(self):
        super().setup()
        reach = base_layer.WeightHParams([self.num_heads], base_layer.WeightInit.Constant(150))
        self.create_variable("reach", reach)

    def make_mask_mod(self, inputs, segment_pos):
        is_sink = self.for_all_keys("is_sink", segment_pos < 2)
        return lambda b, h, q, kv: is_sink[b, kv] | (q - kv < self.theta.reach[h])


class LooksAhead(CudnnDotProductAttention):
    def make_mask_mod(self, inputs, segment_pos):
        return lambda b, h, q, kv: kv - q < 100


def scanned(cls, *, causal):
    template = samples.attention(cls, num_heads=1).set(name=None)
    return samples.stack("repeated", atten=template, num_heads=1, mask_self_attention=causal)


@pytest.mark.long
@only("blockwise", "triton")
def test_a_sound_kernel_passes(backend):
    config = scanned(LooksBack, causal=True)
    checked = testing.assert_matches_stock(config, backend=backend.name, **LENGTHS)
    assert checked.backends == {backend.name}


@pytest.mark.long
@pytest.mark.parametrize(
    "config",
    [samples.attention(LooksBack, decode_cache=False), scanned(LooksAhead, causal=False)],
    ids=["back", "ahead"],
)
def test_a_kernel_that_drops_the_window_fails(config, monkeypatch):
    monkeypatch.setattr(as_functions, "for_mask", lambda *_: (None, ()))
    with pytest.raises(AssertionError, match="mask function on a row of 256 tokens: The output"):
        testing.assert_matches_stock(config, backend="blockwise", **LENGTHS)


class AlsoBeyondTriton(LooksAhead):
    def make_score_mod(self, inputs, segment_pos):
        return lambda score, b, h, q, kv: score + jax.lax.lgamma(2 + score**2) / 8


@pytest.mark.long
def test_only_the_model_s_own_kernel_counts_as_having_run():
    """The mask function alone would run on Triton."""
    config = samples.attention(AlsoBeyondTriton, num_heads=1, decode_cache=False)
    with testing.emulated_cudnn():
        checked = testing.assert_matches_stock(config, seq_len=32, job_seq_len=2048)
    assert checked.backends == {"blockwise"}
