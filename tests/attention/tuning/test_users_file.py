"""A job that is given a tuning file."""

import dataclasses
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention, testing
from praxis_cudnn_attn.attention import tuning
from praxis_cudnn_attn.attention.backends.triton import launch
from praxis_cudnn_attn.attention.target import Target
from praxis_cudnn_attn.attention.tuning import file
from praxis_cudnn_attn.attention.tuning.file import Tiling
from praxis_cudnn_attn.tools.cli import main
from tests.support import plain, samples

TILING = Tiling(16, 32, 4, 5)
OWN = file.TuningFile(
    "NVIDIA H100",
    ("9.0",),
    tiles=(file.Entry({"cap": False}, file.Tilings(TILING, TILING, TILING), "A test."),),
    orders=(file.Entry({"cap": False}, ("triton", "cudnn"), "A test."),),
)
TEXT = file.as_text(OWN)


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Gives a function that makes a text the job's tuning file, and returns the file's path."""

    def use(text):
        path = tmp_path / "tuning.json"
        path.write_text(text)
        monkeypatch.setenv(tuning.SETTING, str(path))
        return path

    return use


def trace(**options):
    rows = [jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.bfloat16)] * 3
    jax.eval_shape(lambda x: dot_product_attention(*x, **options), rows)


def test_its_tiles_and_order_are_used_and_logged(use, log, monkeypatch):
    path = use(TEXT)
    launched = []
    real = launch.launch

    def watched(*args, tiling, **options):
        launched.append(tiling)
        return real(*args, tiling=tiling, **options)

    monkeypatch.setattr(launch, "launch", watched)
    x = plain.operands(2, 48, 1, 16)
    mask = Mask(causal=True, segment_ids=samples.PACKED)
    with testing.emulated_cudnn("h100"):
        plain.check(plain.fused(jnp.bfloat16)(x, mask), x, mask, dtype=jnp.bfloat16)
        assert len(launched) >= 3
        assert set(launched) == {TILING}
        trace(logit_cap=50)
    used, unused = log()
    assert used.startswith("Attention backend: triton")
    assert used.endswith(
        f"{path} sets the Triton kernel's tiles and makes `auto` try triton, then cudnn first."
    )
    assert "has no entry for this attention" in unused


@pytest.mark.long
def test_explain_says_so(use, capsys):
    path = use(TEXT.replace('"cap": false', '"cap": true'))  # as the demo has
    assert main(["explain", "--exp=praxis_cudnn_attn.demo.TinyLm", "--no-memory", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {group["backend"] for group in report["layers"]} == {"triton"}
    assert any(f"{path} sets the Triton kernel's tiles" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT[:100], "it is damaged"),
        ("[]", "expected the file to be an object"),
        ('{"version": 2, "new": 1}', "its version is 2, and this release reads 1"),
        (TEXT.replace('"own": 16', '"own": 17'), r"tiles\[0\].forward.own to be one of 16, 32"),
        (TEXT.replace('"cudnn"', '"flash"'), r"orders\[0\].backends to be one of"),
        (TEXT.replace('"cap"', '"capped"'), r"each field of tiles\[0\].when"),
        (TEXT.replace("9.0", "8.0"), r"capability 8.0\), and the device is h100"),
    ],
    ids=["cut short", "a list", "later", "a size", "a backend", "a condition", "another chip"],
)
def test_a_file_that_cannot_be_used_is_an_error(use, text, message):
    path = use(text)
    with testing.emulated_cudnn("h100"), pytest.raises(ValueError, match=message) as raised:
        trace()
    assert str(path) in str(raised.value)


def test_a_real_gpu_refuses_emulated_results(use):
    use(file.as_text(dataclasses.replace(OWN, emulated=True)))
    with pytest.raises(ValueError, match="comes from an emulated run"):
        tuning.users_file(Target("cuda", "NVIDIA H100", (9, 0)))


def test_a_cpu_says_that_it_ignores_the_file(use, log):
    use(TEXT)
    trace()
    assert any("so it is not used on cpu" in line for line in log())


def test_no_built_in_file_is_emulated():
    assert {file.read(path).emulated for path in tuning.BUILT_IN.glob("*.json")} == {False}


def test_the_manual_s_example_is_read(use):
    manual = (Path(__file__).parents[3] / "docs" / "performance.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```json\n(.*?)```", manual, re.DOTALL)
    assert file.as_text(file.read(use(example))) == example
