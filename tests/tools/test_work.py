"""The count of a compiled program's FLOPs and bytes."""

import jax
import pytest

from praxis_cudnn_attn import compile_target
from praxis_cudnn_attn.simulation.chips import GPUS
from praxis_cudnn_attn.tools import work
from scripts.profile_triton.counts import placed


def test_a_loop_over_layers_counts_each_turn_and_reads_each_layer_once():
    def layers(x, weights):
        return jax.lax.scan(lambda x, weight: (x @ weight, None), x, weights)[0]

    # The product is large, so that XLA has no reason to split its sum.
    with compile_target("h100") as (device,):
        arrays = (placed(shape, "bfloat16", device) for shape in ((2048, 4096), (10, 4096, 4096)))
        compiled = jax.jit(layers).lower(*arrays).compile()
    counted = work.count(compiled.as_text(), GPUS["h100"]).rest
    one_turn = 2 * 2048 * 4096**2
    assert counted.flops == 10 * one_turn
    assert counted.product_seconds == pytest.approx(10 * one_turn / 989e12)
    least = 10 * 2 * (4096**2 + 2 * 2048 * 4096)
    assert least <= counted.bytes <= 3 * least  # XLA may copy a layer's slice, and the result
