"""The command line itself, and `install-pax`."""

import subprocess
import sys

import fiddle as fdl
import pytest
from fiddle.absl_flags import FiddleFlagSerializer

from praxis_cudnn_attn.tools.cli import install_pax, main
from tests.support import experiments

PACKED, MISSPELT = "tests.support.experiments.Packed", "USE_CUDNN_FLASH_ATENTION=False"
SERIALIZED = FiddleFlagSerializer().serialize(fdl.Config(experiments.Packed))


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "praxis_cudnn_attn", "explain", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--require" in done.stdout
    assert " jax" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["bench", "--workloads=huge"], "No workload or set matches 'huge'"),
        (["bench", "--peers=torch"], "Unknown peer 'torch'"),
        (["bench", f"--out={__file__}"], "Cannot write to --out"),
        (["bench", "--target=v100"], "invalid choice: 'v100'"),
        (["bench", "--fast"], "unknown flag --fast"),
        (["train", "--emulate=v100"], "invalid choice: 'v100'"),
        (
            ["explain", "--exp=tests.support.experiments.Paked"],
            "Did you mean tests.support.experiments.Packed?",
        ),
        (["explain", "--exp=nowhere.Lm"], "importing nowhere failed"),
        (["explain"], "Name an experiment"),
        (["explain", "--require=flash"], "unknown backend 'flash'"),
        (
            ["explain", "--fdl_config=tests.support.experiments.Packed", "--fdl.LAYERS=2"],
            "no setting",
        ),
        (["explain", f"--fdl={SERIALIZED}", f"--fdl=set:{MISSPELT}"], "FLASH_ATENTION"),
        (
            ["explain", f"--exp={PACKED}", "--fdl.NUM_LAYERS=2"],
            "Name the experiment with --fdl_config",
        ),
        (
            ["verify", "--exp=tests.support.experiments.Packed", "--checkpoint=missing"],
            "does not exist",
        ),
        (
            ["verify", "--exp=tests.support.experiments.Packed", "--checkpoint=docs"],
            "No checkpoint in",
        ),
    ],
)
def test_a_mistake_gets_one_line(flags, cause, capsys):
    with pytest.raises(SystemExit) as stopped:
        sys.exit(main(flags))
    assert stopped.value.code
    lines = capsys.readouterr().err.splitlines()
    (line,) = (line for line in lines if not line.startswith("["))  # the rest are progress
    assert cause in line


@pytest.mark.long
def test_train_refuses_a_misspelt_override(tmp_path):
    flags = f"--fdl_config={PACKED}", f"--fdl.{MISSPELT}"
    command = [sys.executable, "-m", "praxis_cudnn_attn", "train", f"--job_log_dir={tmp_path}"]
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert done.returncode == 1
    assert "Did you mean USE_CUDNN_FLASH_ATTENTION?" in done.stderr.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_install_pax_adds_only_what_is_missing(monkeypatch, capsys):
    commands = []

    def record(command):
        commands.append(command)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(install_pax.subprocess, "run", record)
    monkeypatch.setitem(install_pax.PAX_PACKAGES, "not_installed", "not-installed==1")
    assert main(["install-pax"]) == 0
    assert [command[-2:] for command in commands] == [["--no-deps", "not-installed==1"]]
    assert "left alone: praxis, paxml" in capsys.readouterr().out
