"""`praxis-cudnn-attn explain`."""

import contextlib
import json

import pytest

from praxis_cudnn_attn.tools.cli import main

STOCK = "paxml.tasks.lm.params.lm_cloud.LmCloudSpmd2B"
OURS = "--fdl_config=tests.support.experiments.Packed"


def explain(capsys, *flags):
    status = main(["explain", "--json", *flags])
    return status, json.loads(capsys.readouterr().out)


def test_a_stock_experiment_gets_cudnn_with_its_cap_once_it_is_fused(capsys):
    assert main(["explain", f"--exp={STOCK}", "--fuse", "--require=cudnn", "--no-memory"]) == 0
    assert "PASS: every layer gets cudnn" in capsys.readouterr().out


@pytest.mark.long
def test_the_gate_fails_a_layer_that_auto_moves_by_choice(capsys):
    flags = f"--exp={STOCK}", "--fuse", "--require=cudnn", "--no-memory", "--target=a100"
    status, report = explain(capsys, *flags)
    (layers,) = report["layers"]
    assert (status, layers["backend"], report["converted"]) == (1, "triton", True)
    assert [(refusal["backend"], refusal["by_choice"]) for refusal in layers["declined"]] == [
        ("cudnn", True)
    ]
    assert report["mesh"] == {"replica": 1, "data": 4, "mdl": 1}
    assert "gets triton, not cudnn" in report["failures"][0]


@pytest.mark.parametrize(
    ("flags", "failure"),
    [
        (["--require=cudnn,triton"], "every layer gets stock, not cudnn or triton"),
        (["--require-linear"], "its memory is not linear"),
        (["--require=cudnn", "--require-linear", "--fuse"], None),
        ([], None),
    ],
)
def test_the_gate_judges_a_job_whose_flag_is_off_as_it_would_run(capsys, flags, failure):
    off = OURS, "--fdl.USE_CUDNN_FLASH_ATTENTION=False", "--no-memory"
    status, report = explain(capsys, *off, *flags)
    assert (status, report["converted"]) == (1 if failure else 0, True)
    if failure:
        (said,) = report["failures"]
        assert failure in said
        assert "--fuse" in said


@pytest.mark.parametrize("mesh", [None, [1, 2, 1]], ids=["pmap", "pjit"])
@pytest.mark.long(but=["pjit"])
def test_a_job_that_only_evaluates_gets_the_kernels_of_evaluation_and_decoding(capsys, mesh):
    flags = "--fdl_config=tests.support.experiments.OnlyEvaluates", f"--fdl.ICI_MESH_SHAPE={mesh}"
    status, report = explain(capsys, *flags, "--require=cudnn", "--no-memory")
    assert (status, report["trains"]) == (0, False)
    # In training, its dropout would send it to Triton.
    assert [group["backend"] for group in report["layers"]] == ["cudnn"]
    assert [group["backend"] for group in report["decoding"]] == ["cudnn", "stock"]


def test_praxis_s_own_cudnn_layer_is_said_to_drop_the_mask(capsys):
    _, report = explain(capsys, "--exp=tests.support.experiments.PraxisKernel", "--no-memory")
    assert not any("T×S logits" in reason for reason in report["not_linear"])
    note = report["notes"][0]
    assert "the documents of a packed or padded row see each other" in note
    assert "put DotProductAttention back, drop is_causal, and fuse the model" in note


@pytest.mark.long
def test_every_obstacle_is_named_at_once(capsys):
    flags = OURS, "--fdl.FPROP_DTYPE='float32'", "--fdl.DIMS_PER_HEAD=256", "--fdl.MODEL_DIMS=256"
    status, report = explain(capsys, *flags, "--target=a100", "--require=cudnn", "--no-memory")
    dtype, size = (
        refusal for refusal in report["layers"][0]["declined"] if refusal["backend"] == "cudnn"
    )
    assert "float32" in dtype["reason"]
    assert dtype["changes_maths"] is True
    assert "at most 128" in size["reason"]
    assert status == 1
    assert "gets triton, not cudnn" in report["failures"][0]


@pytest.mark.long
def test_memory_shows_a_step_that_fits_only_when_fused(capsys):
    status, report = explain(capsys, OURS, f"--seq-len={2**17}", "--batch-size=1")
    memory = report["memory"]
    stock, fused = memory["stock"], memory["fused"]
    assert (status, stock["fits"], fused["fits"]) == (0, False, True)
    assert 59 < memory["capacity_gib"] < 60  # JAX takes 75% of the GPU
    # It has 2 heads, which cuDNN widens to 64.
    needed = 2 * 2**17 * 4 * (64 + 1) + 2**17 + 1024  # with the descriptors of one row
    assert fused["workspace_gib"] == pytest.approx((needed + needed // 64) / 2**30, rel=1e-3)
    assert 0 < fused["total_gib"] - fused["workspace_gib"] < 2


@pytest.mark.long(but=["Packed", "TwoObstacles"])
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
    flags += ("--fuse",) if name in ("HandsOn", "Reads") else ()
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
    assert any("a cache this small" in refusal["reason"] for refusal in step["declined"])


@pytest.mark.long
def test_a_step_on_a_long_cache_has_its_kernel_and_memory(capsys):
    _, report = explain(capsys, "--exp=tests.support.experiments.DecodesAtLength")
    assert report["decoding"][-1]["backend"] == "triton"
    memory = report["decoding_memory"]
    assert memory, report["notes"]
    assert memory["fused"]["temporary_gib"] < memory["fused"]["state_gib"] / 8


@pytest.mark.long
def test_the_gain_agrees_with_the_arithmetic_for_gpt_3(capsys):
    layers, width, length, rows = 3, 768, 2048, 4
    flags = "--fdl_config=configs.gpt3.Gpt3Small", f"--fdl.NUM_LAYERS={layers}"
    _, report = explain(capsys, *flags, "--document-length=512")
    gain = report["gain"]
    tokens = rows * length
    # Two products forward, one again under remat, and four backward.
    assert gain["stock_attention"]["flops"] == pytest.approx(
        layers * 7 * 2 * tokens * length * width, 0.01
    )
    visible = gain["fused_attention"]["flops"] / gain["stock_attention"]["flops"]
    assert visible == pytest.approx(513 / 2 / length)
    # Three products for each weight, and under remat up to one more.
    weights = layers * 12 * width**2 + 32_000 * width
    assert 6 <= gain["rest"]["flops"] / (tokens * weights) <= 8
    logits = layers * rows * 12 * length**2
    assert 10 <= gain["stock_attention"]["bytes"] / logits <= 60
    assert 1 < report["best_case_speedup"] < 1 / (1 - gain["attention_share"])
    stock, fused = (report["room"][name] for name in ("stock", "fused"))
    assert length < stock["seq_len"] < fused["seq_len"]


@pytest.mark.long
def test_stock_s_longest_row_is_not_guessed_from_rows_too_short_to_show_its_logits(capsys):
    flags = "--fdl_config=configs.gpt3.Gpt3Small", "--fdl.NUM_LAYERS=1"
    _, report = explain(capsys, *flags, "--fdl.MAX_SEQ_LEN=128")
    assert report["room"]["stock"] is None
    assert report["room"]["fused"]["seq_len"] > report["seq_len"] == 128


def test_the_backends_are_printed_before_anything_is_compiled(capsys, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("praxis_cudnn_attn.tools.preflight.train_step.compile_step", stop)
    with contextlib.suppress(KeyboardInterrupt):
        main(["explain", OURS])
    assert "Mask form" in capsys.readouterr().out


@pytest.mark.long
def test_a_published_timing_does_not_beat_the_bound(capsys):
    """FlashAttention-2's paper has 196 TFLOPs a second against 142, for this model and chip."""
    _, report = explain(
        capsys, "--exp=configs.gpt3.Gpt3Xl", "--target=a100", "--document-length=2048"
    )
    assert 196 / 142 <= report["best_case_speedup"] < 1.6
