"""`praxis-cudnn-attn bench`."""

import dataclasses
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask
from praxis_cudnn_attn.simulation.compile_only import may_have_gpu
from praxis_cudnn_attn.tools.bench import peers, workloads
from praxis_cudnn_attn.tools.cli import main


def bench(monkeypatch, folder, base, *flags, **changes):
    """Runs `bench` on a tiny form of a workload. Returns the exit status, and each peer's row."""
    tiny = dataclasses.replace(
        workloads.WORKLOADS[base], name="tiny", batch=1, tokens=512, heads=2, head_dim=16, **changes
    )
    monkeypatch.setitem(workloads.WORKLOADS, "tiny", tiny)
    status = main(["bench", "--workloads=tiny", f"--out={folder}", *flags])
    rows = json.loads((folder / "results.json").read_text())["rows"]
    return status, {row["peer"]: row for row in rows}


@pytest.mark.long
def test_bench_checks_and_times_and_survives_a_lack_of_memory(monkeypatch, tmp_path):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1 TiB")

    monkeypatch.setattr(peers._CudnnDense, "_attend", exhausted)
    status, rows = bench(
        monkeypatch, tmp_path, "layer-bias-1k", "--target=cpu", "--peers=cudnn-dense,stock,fused"
    )
    assert status == 0
    assert (rows["cudnn-dense"]["problem"], rows["cudnn-dense"]["seconds"]) == (
        "out of memory",
        None,
    )
    for peer in ("stock", "fused"):
        assert 0 < rows[peer]["error"] < 0.02
        assert rows[peer]["seconds"] > 0
    assert "Every figure was run on" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_bench_checks_each_peer_of_a_step_of_decoding(monkeypatch, tmp_path):
    changes = {"name": "tiny", "tokens": 256, "batch": 2, "heads": 4, "kv_heads": 2, "head_dim": 16}
    tiny = dataclasses.replace(workloads.WORKLOADS["decode-paged-1k"], **changes)
    monkeypatch.setitem(workloads.WORKLOADS, "tiny", tiny)
    assert main(["bench", "--workloads=tiny", "--target=cpu", f"--out={tmp_path}"]) == 0
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert all(row["seconds"] for row in rows)
    checked = [row["peer"] for row in rows if row["error"] and row["error"] < 0.02]
    assert checked == ["stock", "fused", "jax.nn"]


@pytest.mark.long
def test_bench_does_not_time_a_step_that_drops_its_mask(monkeypatch, tmp_path):
    def only_causal(layer, query, key, value, *_):
        return jax.nn.dot_product_attention(query, key, value, scale=1.0, is_causal=True)

    monkeypatch.setattr(peers._CudnnDense, "_attend", only_causal)
    flags = "--target=cpu", "--peers=cudnn-dense,stock"
    _, rows = bench(monkeypatch, tmp_path, "step-packed-1k", *flags, layers=2, vocab=64)
    assert (rows["cudnn-dense"]["problem"], rows["cudnn-dense"]["seconds"]) == (
        "wrong result",
        None,
    )
    assert rows["stock"]["problem"] is None


@pytest.mark.skipif(may_have_gpu(), reason="it would run on the GPU")
def test_bench_without_a_gpu_compiles_and_gives_no_time(tmp_path):
    """With JAX_PLATFORMS unset, as a user has it."""
    flags = "--workloads=kernel-causal-1k", "--peers=cudnn-causal", f"--out={tmp_path}", "--json"
    settings = os.environ | {"TPU_SKIP_MDS_QUERY": "1"}  # should libtpu start, it stays offline
    del settings["JAX_PLATFORMS"]
    done = subprocess.run(
        [sys.executable, "-m", "praxis_cudnn_attn", "bench", *flags],
        env=settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    (row,) = report["rows"]
    assert report["method"] == "compiled for h100, not run"
    assert row["kernels"] == {"fmhaSoftmax": 1, "fmhaSoftmaxBackward": 1}
    assert row["seconds"] is None


@pytest.mark.parametrize(("pattern", "mean"), [("web", 430), ("chat", 150)])
def test_real_rows_have_uneven_documents(pattern, mean):
    (ids,) = workloads.WORKLOADS[f"kernel-{pattern}-32k"].segment_ids(2**20)
    lengths = np.bincount(ids)[1:]
    assert lengths.mean() == pytest.approx(mean, rel=0.1)
    assert np.log(lengths).std() == pytest.approx(1.1, rel=0.1)


def logits_over_need(ids, queries, keys):
    """Returns the logits in the tiles where any query sees a key, over the visible logits."""
    sees = np.tril(ids[:, None] == ids)
    tiles = sees.reshape(-1, queries, len(ids) // keys, keys).any(axis=(1, 3))
    return tiles.sum() * queries * keys / sees.sum()


@pytest.mark.long
def test_bench_reports_what_each_workload_s_data_reaches(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(workloads._MEAN_DOCUMENT, "chat", 100)  # too many for the slots
    names = "kernel-causal-8k", "kernel-chat-8k", "kernel-bias-8k"
    assert not main(
        ["bench", f"--workloads={','.join(names)}", "--peers=fused", f"--out={tmp_path}", "--json"]
    )
    causal, chat, bias = json.loads(capsys.readouterr().out)["rows"]
    (ids,) = workloads.WORKLOADS["kernel-chat-8k"].segment_ids(8192)
    assert ids.max() > 64
    assert causal["launches"] == {"cudnn": 1}
    assert chat["launches"] == {"triton": 1}
    assert chat["logits_over_need"] == pytest.approx(
        {  # the tiles of built_in/h100.json
            "forward": logits_over_need(ids, queries=128, keys=64),
            "query_gradient": logits_over_need(ids, queries=128, keys=64),
            "key_gradients": logits_over_need(ids, queries=64, keys=128),
        }
    )
    assert chat["spilled_bytes"] == 0 < chat["shared_bytes"]
    assert bias["launches"] == {"cudnn with a dense bias": 1}
    assert chat["temporary_bytes"] > chat["workspace_bytes"]
    # The queries' gradient and a statistic in float32, descriptors for 64 slots, and a margin.
    needed = 16 * 8192 * 4 * (128 + 1) + 2**17 + 64 * 1024
    assert chat["workspace_bytes"] == needed + needed // 64
    assert bias["workspace_bytes"] > 2 * 16 * 8192**2


def test_bench_catches_a_fault_that_all_backends_share(monkeypatch, tmp_path, fresh_traces):
    monkeypatch.setattr(Mask, "to_dense", lambda _, *sizes: jnp.ones((1, 1, *sizes), bool))
    status, rows = bench(
        monkeypatch, tmp_path, "kernel-chat-1k", "--target=cpu", "--peers=stock,fused"
    )
    assert (status, rows["stock"]["problem"], rows["fused"]["problem"]) == (1, None, "wrong result")
