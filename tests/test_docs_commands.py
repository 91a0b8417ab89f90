"""Each shell command in the manual is run as it is written, or is listed here with a reason."""

import fnmatch
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from praxis_cudnn_attn.tools.bench import workloads
from praxis_cudnn_attn.tools.cli import arguments
from tests.support import manual
from tests.support.manual import PAGES, ROOT

COMMANDS = sorted({command for text in PAGES.values() for command in manual.commands(text)})

NOT_RUN = {
    "pip install *": "needs the network",
    "praxis-cudnn-attn install-pax": "needs the network; the Makefile runs it before the tests",
    "make offline-bundle": "needs the network",
    "offline-bundle/run *": "needs that bundle; test_gpu_run.py rehearses every stage without it",
    "make docs": "installs its tools from the network; .ci/run runs it",
    "make test": "is what runs the tests",
    "make gpu-run *": "needs a GPU; test_gpu_run.py rehearses every stage",
    "* train --exp=configs.long_context.*": "needs eight GPUs; test_train.py trains a small copy",
    "*tuning.json*": "needs a GPU; test_train.py tunes and trains on an emulated one",
}

# Flags that are added so that a command ends within minutes on a CPU.
SHORTENED_BY = {
    "make train*": "ARGS+='--fdl_config=praxis_cudnn_attn.demo.TinyLm --fdl.STEPS_PER_RUN=2'",
    "praxis-cudnn-attn bench": "--workloads=kernel-web-1k --peers=stock,fused",
}

# What a page takes for granted that its reader has done.
PRECEDED_BY = {
    "* --checkpoint=runs/fused": "praxis-cudnn-attn train --exp=my_experiments.Fused2B "
    "--job_log_dir=runs/fused"
}


def entries(table, command):
    return [value for pattern, value in table.items() if fnmatch.fnmatchcase(command, pattern)]


@pytest.mark.long
@pytest.mark.parametrize("command", [line for line in COMMANDS if not entries(NOT_RUN, line)])
def test_a_command_succeeds(command, tmp_path):
    programs = Path(sys.executable).parent
    settings = {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "ARGS": "",  # make exports those that this run of the tests was given
        "MAKEFLAGS": f"BIN={programs} RUNTIME= COMPILERS=",  # use this environment as it is
        "JAX_NUM_CPU_DEVICES": "4" if "my_experiments" in command else "1",
    }
    (tmp_path / "Makefile").symlink_to(ROOT / "Makefile")
    manual.write_the_readme_s_experiment(tmp_path)
    shortened = " ".join([command, *entries(SHORTENED_BY, command)])
    for line in (*entries(PRECEDED_BY, command), shortened):
        done = subprocess.run(
            line, shell=True, cwd=tmp_path, env=os.environ | settings, text=True,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        assert done.returncode == 0, done.stdout[-4000:]


def test_each_entry_above_is_about_a_command_in_the_manual():
    patterns = (*NOT_RUN, *SHORTENED_BY, *PRECEDED_BY)
    assert [pattern for pattern in patterns if not fnmatch.filter(COMMANDS, pattern)] == []


def test_every_subcommand_is_shown_with_flags_and_workloads_that_exist():
    lines = re.findall(r"^(?:\S+=\S+ )?praxis-cudnn-attn (.*)", "\n".join(COMMANDS), re.MULTILINE)
    shown = {arguments.parse(shlex.split(line)).command for line in lines}
    assert shown == {
        "train",
        "install-pax",
        "build-handler",
        "explain",
        "verify",
        "tune",
        "doctor",
        "bench",
    }
    for names in re.findall(r"--workloads?=([\w,*-]+)", "\n".join(PAGES.values())):
        assert workloads.select(names)


def test_the_manual_names_exactly_the_makefile_s_targets():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = re.findall(r"(?:^|`)make ([\w-]+)", "\n".join(PAGES.values()), re.MULTILINE)
    assert set(named) == set(targets)
