"""Each line reaches the log once, whatever a launcher or Praxis does to the root logger."""

import logging
import os
import subprocess
import sys

import pytest

from praxis_cudnn_attn.attention.common.log import NAME, log_once
from tests.support.manual import ROOT

# It sets up no logging, and traces a float32 layer twice, first as Paxml does for its variables.
LAUNCHER = """
import sys
import jax, numpy as np
from absl import app
from praxis import base_layer, pax_fiddle
from praxis_cudnn_attn import CudnnDotProductAttention
from praxis_cudnn_attn.attention.checks import self_check

self_check._is_wanted = lambda target: True  # as on an accelerator

def main(_):
    sizes = {"input_dim": 16, "hidden_dim": 16, "num_heads": 1}
    config = pax_fiddle.Config(CudnnDotProductAttention, name="a", backend="blockwise", **sizes)
    layer, x = base_layer.instantiate(config), np.ones((1, 32, 16), "f4")
    arguments = x, x, x, np.zeros((1, 1, 32, 32), "f4")
    layer.abstract_init_with_metadata(*arguments)
    print("Traced once.", file=sys.stderr)
    with base_layer.JaxContext.new_context():
        jax.eval_shape(layer.init, jax.random.key(0), *arguments)
"""


@pytest.mark.parametrize("start", ["app.run(main)", "main(None)"], ids=["absl", "bare"])
def test_the_lines_of_praxis_s_silent_trace_appear_at_once_and_only_once(start, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", LAUNCHER + start],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )
    first, second = done.stderr.split("Traced once.")
    for line in ("Attention backend: blockwise", "Memory is not linear", "Checking blockwise"):
        assert (first.count(line), second.count(line)) == (1, 0), done.stderr


def test_the_user_s_level_holds_and_a_dropped_line_is_tried_again(log):
    logging.getLogger(NAME).setLevel(logging.ERROR)
    log_once(logging.WARNING, "a line")
    assert log() == []

    logging.getLogger(NAME).setLevel(logging.INFO)
    log_once(logging.WARNING, "a line")
    log_once(logging.WARNING, "a line")
    assert log() == ["a line"]
