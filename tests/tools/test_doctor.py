"""`praxis-cudnn-attn doctor`."""

import json
import os
import subprocess
import sys

import jax.numpy as jnp
import pytest

from praxis_cudnn_attn import Mask
from praxis_cudnn_attn.tools.cli import main
from praxis_cudnn_attn.tools.doctor import checks as doctor


def checks(text):
    return {check["name"]: check for check in json.loads(text)["checks"]}


def test_a_sound_installation_passes(capsys):
    assert main(["doctor", "--json"]) == 0
    output = capsys.readouterr().out
    by_name = checks(output)
    listed = [name for change in json.loads(output)["changes"] for name in change["names"]]
    wrapper = "praxis.layers.transformers.compute_attention_masks_for_fprop"
    assert wrapper in listed
    assert wrapper in by_name["compatibility fixes"]["detail"]
    assert [by_name[name]["status"] for name in ("backend blockwise", "Praxis layer")] == ["ok"] * 2
    assert "needs an NVIDIA GPU" in by_name["backend cudnn"]["detail"]
    assert by_name["compatibility fixes"]["status"] == "ok"


def test_the_verdict_and_the_remedies_come_first(monkeypatch, capsys):
    broken = doctor.Check("a part", "failed", "it is broken", "replace it")
    absent = doctor.Check("an extra", "skipped", "it is absent", "install it")
    monkeypatch.setattr("praxis_cudnn_attn.tools.cli.doctor.examine", lambda _: [broken, absent])
    assert main(["doctor"]) == 1
    assert capsys.readouterr().out.startswith(
        "FAIL: a part.\nTo mend a part: replace it\nTo use an extra: install it\n"
    )


def test_a_wrong_backend_fails(monkeypatch, fresh_traces):
    """The fault is in code that all backends share, so a reference among them would share it."""
    monkeypatch.setattr(Mask, "to_dense", lambda _, *sizes: jnp.ones((1, 1, *sizes), bool))
    by_name = {check.name: check for check in doctor._backends()}
    for name in ("backend blockwise", "backend stock"):
        assert by_name[name].status == "failed"
        assert "wrong results" in by_name[name].detail


def test_a_gpu_with_no_cuda_plugin_fails(monkeypatch):
    monkeypatch.setattr(doctor, "installed_version", lambda name: "1" if name == "jaxlib" else None)
    (check,) = doctor._cuda_plugin(["NVIDIA H100"], [])
    assert check.status == "failed"
    assert "praxis-cudnn-attn[cuda12]" in check.remedy


@pytest.mark.parametrize(
    ("package", "name", "remedy"),
    [("jax", "JAX", "reinstall"), ("praxis", "Praxis", "install-pax")],
)
def test_a_broken_package_gets_its_remedy(tmp_path, package, name, remedy):
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").write_text("raise OSError('a file is damaged')")
    done = subprocess.run(
        [sys.executable, "-m", "praxis_cudnn_attn", "doctor", "--json"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    check = checks(done.stdout)[name]
    assert (done.returncode, check["detail"]) == (1, "OSError: a file is damaged")
    assert remedy in check["remedy"]
    assert "Traceback" not in done.stderr


def test_a_failed_import_names_the_package_that_differs_from_the_tested_set(monkeypatch):
    def fails():
        raise AttributeError("'builtin_function_or_method' object has no attribute '_tf_api_names'")

    versions = doctor.tested_versions()
    tested = versions["numpy"]
    monkeypatch.setattr(doctor, "installed_version", (versions | {"numpy": "2.6.0"}).get)
    monkeypatch.setattr(doctor, "_praxis", fails)
    monkeypatch.setattr(doctor, "_backends", tuple)  # only to save time
    (check,) = (result for result in doctor.examine() if result.status == "failed")
    assert check.remedy.startswith(
        f"These packages differ from the tested set: numpy 2.6.0 (tested: {tested})."
    )
    assert f"--constraint {doctor.CONSTRAINTS}" in check.remedy
