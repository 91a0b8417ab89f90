"""Real Paxml jobs."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest
from etils import epath
from paxml import train

from praxis_cudnn_attn import demo, testing
from praxis_cudnn_attn.attention import selection, tuning
from praxis_cudnn_attn.tools.cli import main
from scripts import first_job
from tests.support import experiments, manual
from tests.support.experiments import losses

ROOT = Path(__file__).parents[2]


def start(*flags, devices=1, errors=subprocess.PIPE, folder=ROOT):
    """Starts `train` in a new process, and returns that process."""
    settings = {"JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.Popen(
        [sys.executable, "-m", "praxis_cudnn_attn", "train", *flags],
        cwd=folder,
        env=os.environ | settings,
        text=True,
        stdout=subprocess.PIPE,
        stderr=errors,
    )


def command(*flags, **settings):
    """Runs `train` to a successful end, and returns its output and its log."""
    with start(*flags, **settings) as job:
        output, errors = job.communicate()
    assert job.returncode == 0, errors[-4000:]
    return output, errors


@pytest.fixture
def run(capsys):
    """Gives a function that trains an experiment in this process, and returns its losses."""

    def run(experiment, folder, **settings):
        train.train_and_evaluate(
            type("Variant", (experiment,), settings)(),
            epath.Path(folder),
            maybe_use_persistence_checkpointing=False,
            eval_on_test=False,
            enable_summary_writer=False,
        )
        return losses(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    "experiment", [experiments.Dense, pytest.param(experiments.Glam, marks=pytest.mark.long)]
)
def test_checkpoints_pass_from_stock_to_fused_and_back(experiment, run, tmp_path):
    stock = run(experiment, tmp_path, USE_CUDNN_FLASH_ATTENTION=False, STEPS_PER_RUN=9)
    for later in sorted(tmp_path.glob("checkpoints/checkpoint_*"))[-2:]:
        shutil.rmtree(later)
    with selection.recording() as choices:
        fused = run(experiment, tmp_path)
    back = run(experiment, tmp_path, USE_CUDNN_FLASH_ATTENTION=False)

    assert {choice.backend for choice in choices.values()} == {"blockwise"}
    assert (list(fused), list(back)) == ([4, 5, 6], [7, 8, 9])
    assert fused | back == pytest.approx({step: stock[step] for step in range(4, 10)}, abs=3e-4)


def test_a_model_with_only_the_layer_trains_and_resumes_under_plain_paxml_main(tmp_path):
    programs = Path(sys.executable).parent
    assert first_job.train_under_paxml_main(programs, tmp_path) == ["blockwise", "blockwise"]


def test_the_main_job_trains_on_cudnn_follows_stock_and_resumes(tmp_path):
    settings = "NUM_LAYERS=1", "MAX_SEQ_LEN=384", "STEPS_PER_RUN=30", "CHECKPOINT_EVERY_N_STEPS=15"
    flags = ["--fdl_config=praxis_cudnn_attn.demo.TinyLm", f"--job_log_dir={tmp_path}"]
    flags += [f"--fdl.{setting}" for setting in (*settings, "EVAL_INTERVAL_STEPS=30")]
    assert demo.TinyLm.ATTEN_LOGIT_CAP == 50
    output, _ = command(*flags, "--emulate=h100")
    fused = losses(output)
    assert "cudnn on h100 (emulated) (causal packed, up to 64 documents" in output
    assert re.search(r"got these kernels:\n  \S+self_attention: cudnn ", output)
    assert "held-out eval loss" in output
    documents = re.findall(r"step +\d+ .* attention: 100% on cudnn, (\S+) documents a row", output)
    assert len(documents) == len(fused)
    assert min(map(float, documents)) > 1
    assert fused[30] < fused[1] / 2

    shutil.rmtree(tmp_path / "checkpoints" / "checkpoint_30")
    output, _ = command(*flags, "--fdl.USE_CUDNN_FLASH_ATTENTION=False")
    stock = losses(output)
    assert "Resuming from step 15" in output
    assert "No attention layer is fused" in output
    assert "Attention backend" not in output
    assert [fused[20], fused[30]] == pytest.approx([stock[20], stock[30]], rel=0.01)


def test_the_main_job_follows_stock_on_the_triton_kernel(run, tmp_path):
    settings = {"NUM_LAYERS": 1, "MAX_SEQ_LEN": 128, "MODEL_DIMS": 64, "PERCORE_BATCH_SIZE": 1}
    settings |= {"STEPS_PER_RUN": 8, "PRINT_EVERY_N_STEPS": 1}
    stock = run(demo.TinyLm, tmp_path / "stock", USE_CUDNN_FLASH_ATTENTION=False, **settings)
    with testing.emulated_cudnn(), selection.recording() as choices:
        fused = run(demo.TinyLm, tmp_path / "fused", CUDNN_ATTENTION_BACKEND="triton", **settings)
    assert {choice.expected_backend for choice in choices.values()} == {"triton"}
    assert fused[8] < fused[1]
    assert fused == pytest.approx(stock, rel=0.003)


@pytest.mark.long
def test_the_main_job_follows_stock_with_a_file_that_tune_wrote(tmp_path, monkeypatch, capsys):
    settings = ["NUM_LAYERS=1", "MAX_SEQ_LEN=256", "MODEL_DIMS=64", "PERCORE_BATCH_SIZE=1"]
    settings += ["STEPS_PER_RUN=8", "PRINT_EVERY_N_STEPS=1", "CUDNN_ATTENTION_BACKEND='triton'"]
    job = [
        "--fdl_config=praxis_cudnn_attn.demo.TinyLm",
        *(f"--fdl.{setting}" for setting in settings),
    ]
    output, _ = command(
        *job, "--fdl.USE_CUDNN_FLASH_ATTENTION=False", f"--job_log_dir={tmp_path}/a"
    )
    assert "Attention backend" not in output
    stock = losses(output)

    file = tmp_path / "tuning.json"
    assert not main(["tune", *job, "--emulate=h100", "--batches=1", "--seconds=1", f"--out={file}"])
    monkeypatch.setenv(tuning.SETTING, str(file))
    notice = f"The tuning file {file} sets the Triton kernel's tiles"
    capsys.readouterr()
    assert not main(["explain", *job, "--no-memory", "--json"])
    assert any(notice in note for note in json.loads(capsys.readouterr().out)["notes"])

    output, _ = command(*job, "--emulate=h100", f"--job_log_dir={tmp_path}/b")
    assert re.search(f"Attention backend: triton on h100 .*{re.escape(notice)}", output)
    fused = losses(output)
    assert fused[8] < fused[1]
    assert fused == pytest.approx(stock, rel=0.003)


@pytest.mark.long
def test_fp8_projections_train_beside_fused_attention(run, tmp_path):
    settings = {"NUM_LAYERS": 1, "FPROP_DTYPE": jnp.bfloat16, "STEPS_PER_RUN": 6}
    with selection.recording() as choices:
        fp8 = run(
            experiments.Packed,
            tmp_path / "fp8",
            USE_FP8=True,
            CUDNN_ATTENTION_BACKEND="blockwise",
            **settings,
        )
    assert {choice.backend for choice in choices.values()} == {"blockwise"}
    wide = run(experiments.Packed, tmp_path / "wide", **settings)
    assert fp8 != wide
    assert fp8[6] < 0.9 * fp8[1]
    assert fp8 == pytest.approx(wide, rel=0.05)


@pytest.mark.long
def test_fuse_converts_an_experiment_without_the_mixin(tmp_path):
    flags = "--exp=tests.support.experiments.WithoutMixin", f"--job_log_dir={tmp_path}"
    output, errors = command(*flags, "--fuse")
    assert "Attention backend: stock on cpu" in errors
    assert list(losses(output)) == [1, 2, 3]


@pytest.mark.long
def test_the_readme_s_example_launches(tmp_path):
    (flags,) = re.findall(r"^praxis-cudnn-attn train (.*)", manual.PAGES[manual.README], re.M)
    manual.write_the_readme_s_experiment(tmp_path)
    _, log = command(*shlex.split(flags, comments=True), devices=4, folder=tmp_path)
    assert "Attention backend: blockwise on cpu" in log
    assert list(tmp_path.glob("runs/*/checkpoints/checkpoint_*2"))


@pytest.mark.long
def test_a_job_in_two_processes_is_killed_and_resumes_with_the_same_losses(tmp_path):
    def until_step(last):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        flags = ["--exp=tests.support.experiments.LongContext", f"--job_log_dir={tmp_path}"]
        flags += ["--multiprocess_gpu", f"--server_addr={address}", "--num_hosts=2"]
        output = ""
        log = tmp_path / "log"
        with (
            log.open("a") as errors,
            start(*flags, "--host_idx=0", devices=2, errors=errors) as first,
            start(*flags, "--host_idx=1", devices=2, errors=errors) as second,
        ):
            try:
                while max(losses(output), default=0) < last:
                    line = first.stdout.readline()
                    output += line
                    assert line, log.read_text()[-4000:]
            finally:
                first.kill()
                second.kill()
        assert "all-to-all over 'seq' of size 2" in log.read_text()
        return losses(output)

    killed = until_step(26)
    assert until_step(26) == {step: killed[step] for step in range(21, 27)}


@pytest.mark.long
def test_a_damaged_checkpoint_and_an_impossible_folder_get_one_line(run, tmp_path):
    def last_line(folder):
        with start(
            "--exp=tests.support.experiments.WithoutMixin", f"--job_log_dir={folder}"
        ) as job:
            _, errors = job.communicate()
        assert job.returncode == 1
        assert "Traceback" not in errors
        return errors.splitlines()[-1]

    run(experiments.WithoutMixin, tmp_path)
    files = [path for path in tmp_path.glob("checkpoints/checkpoint_*3/**/*") if path.is_file()]
    damaged = max(files, key=lambda file: file.stat().st_size)
    damaged.write_bytes(damaged.read_bytes()[:100])
    assert re.search("does not open .* move it away", last_line(tmp_path))
    assert "Cannot make --job_log_dir" in last_line(damaged / "run")
