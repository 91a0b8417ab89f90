"""`testing.assert_matches_reference`, `require_gpu`, and the manual's pages on them."""

import contextlib
import dataclasses
import os
import re
import shutil
import subprocess
import sys
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import DistanceBias, Mask, dot_product_attention, testing
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.backends import blockwise
from praxis_cudnn_attn.attention.checks import self_check
from praxis_cudnn_attn.comparison import witness
from praxis_cudnn_attn.simulation import cudnn
from tests.support import plain, samples
from tests.support.manual import PAGES, ROOT, blocks
from tests.support.parity import noise

X = plain.operands(2, 24, 4, 16, kv_len=32, kv_heads=2)
LENGTHS = np.int32([32, 0])
CALLS = {
    "jax.nn's arguments": {
        "bias": noise(3, 4, 24, 32),
        "mask": noise(4, 24, 32) > -1,
        "is_causal": True,
        "local_window_size": 9,
        "query_seq_lengths": np.int32([20, 24]),
        "key_value_seq_lengths": LENGTHS,
        "scale": 0.3,
    },
    "ours": {
        "bias": DistanceBias(
            table=noise(3, 4, 3), buckets=np.int32([0, 1, 1, 2, 0]), slopes=noise(4, 1) / 9
        ),
        "mask": Mask(
            causal=True, q_offset=5, kv_lengths=LENGTHS, mask_mod=lambda b, h, q, kv: kv != h
        ),
        "score_mod": lambda s, b, h, q, kv: s * (1 + q % 2),
        "logit_cap": 4,
        "extra_logit": noise(5, 4),
        "return_residual": True,
        "return_max_logit": True,
        "dropout_rate": 0.5,
        "dropout_key": jax.random.key(0),
    },
    "pages": {"page_table": [[1, -1], [0, 1]], "mask": Mask(kv_lengths=[30, 50])},
}


@pytest.mark.parametrize("call", CALLS)
def test_a_right_call_passes_and_a_wrong_kernel_fails(call, monkeypatch, fresh_traces):
    arguments = CALLS[call] | {"backend": "blockwise"}
    assert testing.assert_matches_reference(*X, **arguments).backends == {"blockwise"}
    monkeypatch.setattr(blockwise, "scaled", lambda products, scale: products * scale * 1.1)
    jax.clear_caches()
    with pytest.raises(
        AssertionError, match=r"blockwise on cpu \(.*jax \d.*\nThe output is off by"
    ):
        testing.assert_matches_reference(*X, **arguments)


@pytest.mark.long
@pytest.mark.parametrize("cap", [50, 1000])
def test_a_sound_kernel_with_a_rough_tanh_passes_on_the_larger_queries(cap):
    x = jax.random.normal(jax.random.key(1), (3, 1, 256, 2, 64), jnp.bfloat16)
    with testing.emulated_cudnn():
        checked = testing.assert_matches_reference(
            *x, is_causal=True, logit_cap=cap, backend="triton"
        )
    assert checked.backends == {"triton"}


def test_it_reports_the_kernel_that_the_data_reached():
    x = [one.astype(jnp.bfloat16) for one in plain.operands(1, 256, 1, 16)]
    with testing.emulated_cudnn():
        few, many = (
            testing.assert_matches_reference(
                *x, mask=Mask(segment_ids=np.arange(256)[None] // size)
            )
            for size in (100, 4)
        )
    assert (few.backends, many.backends) == ({"cudnn"}, {"triton"})


@pytest.mark.parametrize("device", [contextlib.nullcontext, testing.emulated_cudnn])
def test_require_gpu_fails_without_a_real_one(device):
    with device():
        with pytest.raises(AssertionError, match="Expected a real NVIDIA GPU"):
            testing.assert_matches_reference(*X, require_gpu=True)
        with pytest.raises(AssertionError, match="Expected a real NVIDIA GPU"):
            testing.assert_matches_stock(samples.attention(), require_gpu=True)


def test_require_gpu_fails_if_a_self_check_passed_over_the_kernel(
    monkeypatch, fresh_traces, request
):
    emulated = witness.current_target
    monkeypatch.setattr(
        witness, "current_target", lambda: dataclasses.replace(emulated(), surroundings=None)
    )
    x = [one.astype(jnp.bfloat16) for one in plain.operands(1, 256, 1, 16)]
    with testing.emulated_cudnn():
        assert testing.assert_matches_reference(*x, require_gpu=True).backends == {"cudnn"}
        with pytest.raises(AssertionError, match=r"GPU's own kernel.* got stock"):
            testing.assert_matches_reference(*x, require_gpu=True, backend="stock")
    monkeypatch.setenv(self_check.SETTING, "1")
    monkeypatch.setattr(cudnn, "_forward", None)
    request.addfinalizer(lambda: (monkeypatch.undo(), cudnn.register(), self_check.forget()))
    jax.clear_caches()
    with (
        testing.emulated_cudnn(),
        pytest.raises(AssertionError, match=r"got triton.*failed its self-check"),
    ):
        testing.assert_matches_reference(*x, require_gpu=True)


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


MODELS = re.findall(
    r"^\| (.*?) \|.*\| `(.*=.*)` \| `(\w+)` \|$", PAGES[ROOT / "docs/models.md"], re.MULTILINE
)


@pytest.mark.parametrize(("model", "call", "kernel"), MODELS, ids=[row[0] for row in MODELS])
@pytest.mark.parametrize("chip", ["h100", "b200"])
def test_each_model_gets_the_kernel_in_its_row(chip, model, call, kernel):
    head_size = {"Gemma": 256, "gpt-o": 64, "DeepS": 192}.get(model[:5], 128)
    query, key, value = (
        jax.ShapeDtypeStruct((1, 8192, heads, size), "bfloat16")
        for heads, size in (
            (8, head_size),
            (4, head_size),
            (4, 128 if head_size == 192 else head_size),
        )
    )
    names = {"Mask": Mask, "DistanceBias": DistanceBias, "sinks": jnp.ones(8)}
    names |= {"table": jnp.ones((8, 32)), "buckets": np.arange(31)}
    with testing.emulated_cudnn(chip), selection.recording() as choices:
        options = eval(f"dict({call})", names)
        jax.eval_shape(lambda *x: dot_product_attention(*x, **options), query, key, value)
    assert choices["dot_product_attention"].expected_backend == (
        "triton" if chip == "b200" and head_size > 128 else kernel
    )
