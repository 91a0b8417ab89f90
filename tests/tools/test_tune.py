"""`praxis-cudnn-attn tune`."""

import json

import jax.numpy as jnp
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.backends import blockwise
from praxis_cudnn_attn.tools.cli import main
from praxis_cudnn_attn.tools.tune import trials
from praxis_cudnn_attn.tools.tune.capture import Calls
from tests.support import plain, samples

pytestmark = pytest.mark.slow


def test_without_a_gpu_it_counts_on_one_device_s_share(capsys):
    flags = ["--fdl_config=tests.support.experiments.Dense", "--fdl.MAX_SEQ_LEN=512"]
    assert main(["tune", *flags, "--batches=2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    rows = {row["backend"]: row for row in report["rows"]}
    assert "nothing was timed" in report["method"]
    assert list(rows) == ["auto", "triton", "blockwise", "stock"]  # the model is float32
    assert rows["auto"]["reaches"] == ["triton", "triton"]
    assert 1 < rows["triton"]["logits_over_need"] < rows["stock"]["logits_over_need"] / 2
    assert (rows["auto"]["milliseconds"], report["config_line"]) == (None, None)


def timed_rows():
    mask = Mask(causal=True, segment_ids=samples.PACKED)
    with selection.recording() as choices:
        dot_product_attention(*plain.operands(2, 48, 4, 8, kv_heads=2), mask=mask, logit_cap=2.0)
    calls = Calls(["layer"], choices["dot_product_attention"], [mask])
    return {row.backend: row for row in trials.rows(calls, timed=True, say=lambda _: None)}


def test_a_backend_is_timed_only_if_it_is_right(monkeypatch, fresh_traces):
    assert all(row.milliseconds and not row.problem for row in timed_rows().values())
    monkeypatch.setattr(blockwise._Tiles, "_allowed", lambda *_: jnp.bool(True))
    rows = timed_rows()
    assert rows["blockwise"].milliseconds is None
    assert rows["blockwise"].problem.startswith("wrong result")
    assert trials.fastest(list(rows.values())) in ("auto", "stock")
