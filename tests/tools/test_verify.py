"""`praxis-cudnn-attn verify`."""

import itertools
import json
import os

import numpy as np
import pytest
from etils import epath
from jax.experimental import io_callback
from paxml import train

from praxis_cudnn_attn import dot_product_attention
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.backends import blockwise
from praxis_cudnn_attn.layers.base import FusedAttention
from praxis_cudnn_attn.tools.cli import main
from praxis_cudnn_attn.tools.preflight import repeats
from tests.support import experiments, plain


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.long
def test_a_checkpoint_passes_on_cudnn_and_is_left_as_it_was(tmp_path, capsys):
    train.train_and_evaluate(
        experiments.WithoutMixin(),
        epath.Path(tmp_path),
        maybe_use_persistence_checkpointing=False,
        eval_on_test=False,
        enable_summary_writer=False,
    )
    before = contents(tmp_path)
    trained = experiments.losses(capsys.readouterr().out)
    relative = os.path.relpath(tmp_path)
    flags = "--exp=tests.support.experiments.Packed", f"--checkpoint={relative}", "--emulate=h100"
    assert main(["verify", "--json", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["weights"].endswith("checkpoint_3")
    assert report["losses"]["float32"] < trained[2]  # so these are the trained weights
    assert [group["backend"] for group in report["layers"]] == ["cudnn"]
    assert contents(tmp_path) == before


@pytest.mark.long
def test_a_layer_that_drops_the_mask_is_caught(capsys):
    assert (
        main(["verify", "--exp=tests.support.experiments.DropsTheMask", "--backend=blockwise"]) == 1
    )
    verdict = capsys.readouterr().out.splitlines()[-1]
    assert verdict.startswith("FAIL")
    assert "The worst variable is lm/" in verdict


@pytest.mark.long(but=["ignored"])
@pytest.mark.parametrize("cap", ["honoured", "ignored"])
def test_with_new_weights_a_kernel_that_ignores_the_cap_is_caught(cap, monkeypatch, capsys):
    if cap == "ignored":
        monkeypatch.setattr(FusedAttention, "_kernel_cap", lambda _: 0.0)
    flags = "--exp=tests.support.experiments.WithoutMixin", "--backend=blockwise", "--batches=1"
    status = main(["verify", *flags])
    verdict = capsys.readouterr().out.splitlines()[-1]
    assert (status, verdict[:4]) == ((1, "FAIL") if cap == "ignored" else (0, "PASS"))


@pytest.mark.long
def test_a_sound_model_passes_on_data_in_which_all_keys_are_equal():
    assert not main(["verify", "--exp=tests.support.experiments.EqualKeys", "--backend=blockwise"])


@pytest.mark.long
def test_the_last_line_says_so_if_every_layer_stayed_on_stock(capsys):
    assert main(["verify", "--exp=tests.support.experiments.WithoutMixin", "--batches=1"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("PASS, but no fused kernel ran")


def test_a_backward_pass_that_varies_is_reported(monkeypatch, fresh_traces):
    with selection.recording() as choices:
        dot_product_attention(*plain.operands(1, 8, 1, 8), backend="blockwise")
    (steady,) = repeats.run_repeatedly(choices.values())
    assert (steady.passed, steady.variation) == (True, 0)

    right = blockwise.Tiles.backward
    draws = itertools.count()

    def racing(*args):
        grads = right(*args)
        glitch = io_callback(lambda: np.float32(next(draws) == 3), np.float32(0))
        return grads._replace(key=grads.key.at[0, 5].add(glitch))

    monkeypatch.setattr(blockwise.Tiles, "backward", racing)
    assert [repeat.passed for repeat in repeats.run_repeatedly(choices.values())] == [False]
