"""A wheel holds all that the package needs outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

from tests.support.manual import PAGES, ROOT, blocks


def test_the_manual_s_file_runs_from_a_wheel(tmp_path):
    source, site, team = (tmp_path / name for name in ("source", "site", "team"))
    shutil.copytree(ROOT / "praxis_cudnn_attn", source / "praxis_cudnn_attn")
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(*source.glob("*.whl")).extractall(site)
    assert (site / "praxis_cudnn_attn/attention/backends/cudnn/handler.cc").exists()
    assert (site / "praxis_cudnn_attn/constraints.txt").exists()
    assert (site / "praxis_cudnn_attn.pth").exists()
    team.mkdir()
    (team / "test_attention.py").write_text(*blocks(PAGES[ROOT / "docs/testing.md"], "python"))

    def printed(**settings):
        command = [sys.executable, "-m", "pytest", "-q", "--tb=line"]
        environment = os.environ | {"PYTHONPATH": str(site)} | settings
        return subprocess.run(
            command, cwd=team, env=environment, capture_output=True, text=True
        ).stdout

    assert "2 passed" in printed()
    assert re.search("(?s)Expected a real NVIDIA GPU.*2 failed", printed(ATTENTION_TESTS="gpu"))
