"""JAX's compilation cache never runs one attention in the place of another."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import praxis_cudnn_attn
from tests.attention.parallel import cached_job

IGNORES_ADDRESSES = {"JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "true"}
A_MISS = "compilation cache will miss"


@pytest.fixture
def job(tmp_path):
    """Gives a function that runs cases in a new process. A test's processes share one cache."""

    def run(*cases, **settings):
        settings |= {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": "4",
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        command = [sys.executable, cached_job.__file__, *cases]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    return run


def test_each_static_setting_has_a_program_of_its_own_when_addresses_are_ignored(job):
    job(*(f"{name}:0" for name in cached_job.PAIRS), **IGNORES_ADDRESSES)
    changed = [f"{name}:1" for name in cached_job.PAIRS]
    results, log = job(*changed, "causal:0", "score:0", **IGNORES_ADDRESSES)
    assert [case for case, result in results.items() if result["error"] > 0.01] == []
    assert [case for case, result in results.items() if result["hit"]] == ["causal:0", "score:0"]
    assert A_MISS not in log


def test_an_upgrade_of_the_package_runs_its_own_kernel(job, tmp_path):
    upgraded = tmp_path / "site" / "praxis_cudnn_attn"
    shutil.copytree(Path(praxis_cudnn_attn.__file__).parent, upgraded)
    with (upgraded / "attention/backends/blockwise.py").open("a") as source:
        source.write("\nscaled = lambda products, scale: products * scale * 2\n")
    job("causal:1", **IGNORES_ADDRESSES)
    results, _ = job("causal:1", PYTHONPATH=str(upgraded.parent), **IGNORES_ADDRESSES)
    assert results["causal:1"]["error"] < 0.01
    assert not results["causal:1"]["hit"]


def test_by_default_a_miss_is_reported_once_and_its_remedy_works(job):
    results, log = job("causal:0", "causal:1", "library:2", "library:3", "stated")
    assert results["causal:1"]["error"] < 0.01
    assert (results["library:2"], results["library:3"]) == (2, 3)
    assert log.count(A_MISS) == 1

    results, log = job("stated")
    assert results["stated"]["hit"]
    assert A_MISS not in log
