"""`praxis-cudnn-attn explain`."""

import json

import pytest

from praxis_cudnn_attn.tools.cli import main
from tests.support.backends import needs_mosaic

pytestmark = pytest.mark.slow

STOCK = "paxml.tasks.lm.params.lm_cloud.LmCloudSpmd2B"
OURS = "--fdl_config=tests.support.experiments.Packed"


def explain(capsys, *flags):
    status = main(["explain", "--json", *flags])
    return status, json.loads(capsys.readouterr().out)


@needs_mosaic
def test_a_stock_experiment_is_told_what_keeps_it_off_cudnn(capsys):
    status, report = explain(capsys, f"--exp={STOCK}", "--require=cudnn", "--no-memory")
    (layers,) = report["layers"]
    obstacle, preference = layers["declined"]
    assert (status, layers["backend"], report["converted"]) == (1, "triton", True)
    assert (preference["backend"], preference["by_choice"]) == ("mosaic", True)
    assert (obstacle["remedy"], obstacle["changes_maths"]) == ("set atten_logit_cap=0", True)
    assert report["mesh"] == {"replica": 1, "data": 4, "mdl": 1}
    assert "gets triton, not cudnn" in report["failures"][0]


@needs_mosaic
def test_the_gate_passes_a_layer_that_auto_moves_by_choice(capsys):
    status, report = explain(capsys, f"--exp={STOCK}", "--require=cudnn,mosaic", "--no-memory")
    assert (status, report["layers"][0]["backend"]) == (0, "triton")
    assert any("passes, since mosaic can run it" in note for note in report["notes"])


@pytest.mark.long
def test_the_remedy_opens_the_gate(capsys):
    flags = f"--fdl_config={STOCK}", "--fdl.ATTEN_LOGIT_CAP=0.0", "--require=cudnn", "--no-memory"
    assert main(["explain", *flags]) == 0
    assert "PASS: every layer gets cudnn" in capsys.readouterr().out


@pytest.mark.long
def test_every_obstacle_is_named_at_once(capsys):
    flags = OURS, "--fdl.ATTEN_LOGIT_CAP=50.0", "--fdl.DIMS_PER_HEAD=256", "--fdl.MODEL_DIMS=256"
    _, report = explain(capsys, *flags, "--target=a100", "--no-memory")
    reasons = [
        one["reason"] for one in report["layers"][0]["declined"] if one["backend"] == "cudnn"
    ]
    assert len(reasons) == 2
    assert "no logit cap" in reasons[0]
    assert "at most 128" in reasons[1]


@pytest.mark.long
def test_memory_shows_a_step_that_fits_only_when_fused(capsys):
    status, report = explain(capsys, OURS, f"--seq-len={2**17}", "--batch-size=1")
    memory = report["memory"]
    stock, fused = memory["stock"], memory["fused"]
    assert (status, stock["fits"], fused["fits"]) == (0, False, True)
    assert 59 < memory["capacity_gib"] < 60  # JAX takes 75% of the GPU
    # Only for rows of one document: 2 heads of 16.
    assert fused["workspace_gib"] == pytest.approx(2 * 2**17 * 4 * 17 / 2**30, abs=1e-3)
    assert 0 < fused["total_gib"] - fused["workspace_gib"] < 2


@pytest.mark.long_except("Packed", "TwoObstacles")
@pytest.mark.parametrize(
    ("name", "reasons"),
    [
        ("Packed", []),
        ("HandsOn", []),
        ("Reads", ["reads the attention probabilities"]),
        ("Lone", ["convert the whole config with fuse_attention"]),
        ("TwoObstacles", ["summaries at verbosity 4", "dropout_tpl is not plain dropout"]),
    ],
)
def test_it_says_whether_memory_is_linear_and_gives_every_reason(capsys, name, reasons):
    flags = f"--exp=tests.support.experiments.{name}", "--no-memory", "--require-linear"
    status, report = explain(capsys, *flags)
    assert (status, report["linear"]) == (int(bool(reasons)), not reasons)
    said = " ".join(report["not_linear"])
    assert [reason for reason in reasons if reason not in said] == []
    assert "backend='stock'" not in said


@pytest.mark.parametrize("name", [pytest.param("Decodes", marks=pytest.mark.long), "Samples"])
def test_prefill_and_decoding_are_covered(capsys, name):
    _, report = explain(capsys, f"--exp=tests.support.experiments.{name}", "--no-memory")
    assert report["decoding"], report["notes"]
    prefill, step = report["decoding"]
    assert (prefill["backend"], step["backend"]) == ("cudnn", "stock")
    assert "T=56" in prefill["shape"]
    assert "T=1 S=64" in step["shape"]
    assert any("a cache this small" in one["reason"] for one in step["declined"])


@pytest.mark.long
def test_a_step_on_a_long_cache_has_its_kernel_and_memory(capsys):
    _, report = explain(capsys, "--exp=tests.support.experiments.DecodesAtLength")
    assert report["decoding"][-1]["backend"] == "triton"
    memory = report["decoding_memory"]
    assert memory, report["notes"]
    assert memory["fused"]["temporary_gib"] < memory["fused"]["state_gib"] / 8
