"""The GPU run brings back what it learns, whatever its workers do."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from praxis_cudnn_attn import testing
from praxis_cudnn_attn.simulation import cudnn_graph
from praxis_cudnn_attn.tools.bench.measure import Row
from praxis_cudnn_attn.tools.bench.workloads import WORKLOADS
from praxis_cudnn_attn.tools.cli import arguments
from scripts import goals
from scripts.gpu_run import __main__ as gpu_run
from scripts.gpu_run import check_kernel, stages, summary, time_workload
from scripts.gpu_run.archive import Archive
from scripts.gpu_run.cases import CASES
from scripts.gpu_run.processes import Supervisor, Task

ROOT = Path(__file__).parent.parent
# Each part is named for what it does.
WORKER = """
import os, sys, time
from scripts.gpu_run import messages
if "slow-to-compile" in sys.argv:
    time.sleep(60)
messages.wait_for_card()
for part in sys.argv[1:]:
    if part == "crashes":
        sys.exit("illegal address")
    start = time.time()
    time.sleep({"hangs": 60, "timed": 0.3}.get(part, 0))
    messages.send_row(part, part + " is right", failed=False, facts=[start, time.time()])
"""


def worker(name, *parts, **settings):
    return Task(name, ("-c", WORKER), parts or (name,), **settings)


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (tmp_path / "scratch").mkdir()
    return Archive(tmp_path / "run.zip", tmp_path / "scratch")


def read(path, name="results.json"):
    with zipfile.ZipFile(path) as opened:
        text = opened.read(name).decode()
    return json.loads(text) if name.endswith(".json") else text


def supervise(archive, *tasks, jobs=4, patience=30, seconds=60):
    Supervisor("stage", archive, jobs, patience).run(tasks, time.monotonic() + seconds)
    return read(archive.path)["stage"]


def test_a_crash_or_a_hang_costs_only_its_own_row(archive):
    peers = worker("peers", "first", "crashes", "last", alone=True)
    command = Task("tune", ("-c", "import time; time.sleep(60)"), seconds=1)
    rows = supervise(archive, worker("hangs"), peers, command, patience=2)
    assert {row["part"]: (row["failed"], row["text"]) for row in rows} == {
        "hangs": (True, "hangs: no result in 2 s"),
        "": (True, "tune: ran past its 1 s"),
        "first": (False, "first is right"),
        "crashes": (True, "peers crashes: exit status 1: illegal address"),
        "last": (False, "last is right"),
    }
    assert "illegal address" in read(archive.path, "stage/peers.log")


def test_timed_workers_take_turns(archive):
    rows = supervise(archive, *(worker(name, "timed", alone=True) for name in "abc"))
    moments = [moment for row in rows for moment in row["facts"]]
    assert len(moments) == 6
    assert moments == sorted(moments)


def test_the_deadline_accounts_for_every_task_and_keeps_a_command_s_last_file(archive):
    keeps_its_best = (
        "import pathlib, sys, time\n"
        "try: time.sleep(60)\n"
        "finally: pathlib.Path(sys.argv[1]).write_text('best so far')"
    )
    command = Task("tune", ("-c", keeps_its_best, str(archive.scratch / "best.txt")))
    rows = supervise(archive, command, worker("slow-to-compile"), worker("late"), jobs=2, seconds=6)
    assert [row["text"] for row in rows] == [
        "tune: stopped before it was done",
        "slow-to-compile: stopped before it was done",
        "late: no time was left to start it",
    ]
    assert read(archive.path, "best.txt") == "best so far"


def test_the_deadline_includes_installing_the_bundle(tmp_path):
    settings = os.environ | {gpu_run.STARTED: str(time.time() - 600)}
    command = [sys.executable, "-X", "importtime", "-m", "scripts.gpu_run", f"--out={tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)
    assert done.returncode == 1
    assert "card: no time was left" in done.stdout
    assert " jax" not in done.stderr  # no kernel can end the supervisor


@pytest.mark.long
def test_a_killed_rehearsal_leaves_all_that_it_printed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # it cannot tidy up
    flags = "--emulate=h100", "--jobs=1", "--only=cudnn-bf16-*-ids", f"--out={tmp_path}"
    command = [sys.executable, "-m", "scripts.gpu_run", *flags]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        line = next(line for line in process.stdout if "cudnn-bf16" in line)
        process.send_signal(signal.SIGKILL)
    (path,) = tmp_path.glob("*.zip")
    results = read(path)
    assert results["card"][0]["facts"]["card"] == "h100 (emulated)"
    (row,) = results["kernels"]
    assert (row["text"], row["failed"]) == (line.strip(), False)
    assert row["facts"]["ran"]["packed rows"] == "cudnn packed"


@pytest.mark.long
def test_every_stage_can_be_rehearsed(tmp_path):
    only = "triton-bf16-64-dropout,kernel-causal-8k,conformance"
    flags = "--emulate=h100", "--seconds=900", f"--only={only}", f"--out={tmp_path}"
    subprocess.run([sys.executable, "-m", "scripts.gpu_run", *flags], cwd=ROOT, check=True)
    (path,) = tmp_path.iterdir()
    results = read(path)
    assert all(results[stage] for stage in stages.STAGES)
    calls = {row["part"]: row["facts"]["cudnn_call"] for row in results["timings"]}
    assert calls == {"fused": "whole rows", "cudnn-causal": "whole rows", "triton": None}
    assert read(path, "tuning/kernel-causal-8k.json")


def test_the_stages_name_workloads_and_flags_that_exist(tmp_path, monkeypatch):
    monkeypatch.setattr(time_workload, "WORKLOADS", dict(WORKLOADS))
    time_workload.add_the_goals_workloads()
    assert set(stages.timed_peers()) <= set(time_workload.WORKLOADS)
    setting = stages.Setting("h100", None, tmp_path, lambda _: True)
    tasks = stages.STAGES["tuning"].tasks(setting, 400)
    assert {arguments.parse(list(task.arguments[2:])).workload for task in tasks} <= set(WORKLOADS)


@pytest.mark.parametrize(
    ("emulated", "words"), [(False, ["met", "MISSED"]), (True, ["not measured"] * 2)]
)
def test_only_a_real_card_meets_or_misses_a_goal(emulated, words):
    seconds = {"fused": 1.02, "triton": 1.4, "cudnn-causal": 1.0}
    rows = [
        Row("kernel-causal-8k", peer, 8192, seconds=duration) for peer, duration in seconds.items()
    ]
    results = {"emulated": emulated, "timings": [{"facts": vars(row)} for row in rows]}
    assert [verdict.word for verdict in summary.verdicts(results)] == words


def test_a_goal_says_when_its_two_sides_ran_the_same_kernel():
    rows = [
        vars(Row("kernel-web-32k", peer, 2**15, launches={"triton": 1}, seconds=1.0))
        for peer in ("fused", "triton")
    ]
    lines = [str(verdict) for verdict in goals.verdicts(rows)]
    assert "met: kernel-web-32k, time ÷ triton's, though both ran triton: 1, at most 1" in lines


@pytest.mark.long
def test_the_check_of_a_kernel_finds_a_fault_at_the_end_of_the_buffer(monkeypatch, fresh_traces):
    write = cudnn_graph._Tensors.write

    def forgetting_a_last_token(tensors, name, sequence, length, rows):
        is_last = sequence == list(tensors.sequences())[-1]
        if not (name == "out" and length == 1 and is_last):
            write(tensors, name, sequence, length, rows)

    case = dataclasses.replace(CASES["auto-bf16-64-capped"].shrunk(), length=64)
    with testing.emulated_cudnn():
        sound = check_kernel.check(case)
        monkeypatch.setattr(cudnn_graph._Tensors, "write", forgetting_a_last_token)
        faulty = check_kernel.check(case)
    assert str(sound) == "right; ran cudnn, cudnn packed, triton"
    assert faulty.fault.startswith("with documents of one token, the output")
