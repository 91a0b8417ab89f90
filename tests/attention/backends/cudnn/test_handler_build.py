"""How cuDNN's handler is built, and what runs without it."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import pytest

from praxis_cudnn_attn import Mask, testing
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.backends.cudnn import handler
from praxis_cudnn_attn.tools.cli import main
from praxis_cudnn_attn.tools.doctor import checks
from tests.support import plain
from tests.support.backends import Backend
from tests.support.choices import choose, packed
from tests.support.samples import PACKED


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Gives a function that installs a shell script as the compiler. It must write to `$out`."""
    monkeypatch.setenv(handler.SETTING, str(tmp_path / "handlers"))

    def install(lines):
        program = tmp_path / "compiler"
        program.write_text(f'#!/bin/bash\nout="${{@: -2:1}}"\n{lines}\n')
        program.chmod(0o755)
        monkeypatch.setenv("CXX", str(program))

    return install


def test_of_processes_that_start_together_one_compiles(compiler, tmp_path):
    compiler(f'echo >> {tmp_path}/runs; echo half > "$out"; sleep 3; echo whole > "$out"')
    command = [sys.executable, "-m", "praxis_cudnn_attn", "build-handler"]
    with ThreadPoolExecutor(3) as threads:
        paths = set(threads.map(lambda _: subprocess.check_output(command, text=True), range(3)))
    assert paths == {f"{handler.library_path()}\n"}
    assert (handler.library_path().read_text(), (tmp_path / "runs").read_text()) == (
        "whole\n",
        "\n",
    )


def test_a_failed_build_names_its_cause_and_leaves_no_library(compiler, capsys, monkeypatch):
    compiler('echo half > "$out"; echo "x.h:1: fatal error: cudnn.h: No such file" >&2; exit 1')
    assert main(["build-handler"]) == 1
    assert re.search("did not compile .*cudnn.h: No such file.*install", capsys.readouterr().err)
    assert not handler.library_path().exists()
    monkeypatch.setenv(handler.SETTING, os.devnull)
    assert main(["build-handler"]) == 1
    assert f"set {handler.SETTING} to a folder that can be written" in capsys.readouterr().err


def test_a_built_handler_needs_no_compiler(compiler, monkeypatch):
    compiler('touch "$out"')
    assert main(["build-handler"]) == 0
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert choose("h100", logit_cap=50).backend == "cudnn"


def test_a_library_that_was_cut_short_is_built_again(compiler, tmp_path):
    compiler(f'echo >> {tmp_path}/runs; echo whole > "$out"')
    assert main(["build-handler"]) == main(["build-handler"]) == 0
    handler.library_path().write_text("who")
    assert not handler.is_built()
    assert main(["build-handler"]) == 0
    assert handler.library_path().read_text() == "whole\n"
    assert (tmp_path / "runs").read_text() == "\n\n"


def test_it_is_never_loaded_beside_a_cudnn_of_another_version_than_its_headers(
    tmp_path, monkeypatch
):
    """With the real compiler and headers."""
    older = tmp_path / "older_cudnn.so"
    command = ["gcc", "-shared", "-fPIC", "-o", older, "-xc", "-"]
    subprocess.run(command, input=b"long cudnnGetVersion() { return 91900; }", check=True)
    monkeypatch.setenv(handler.SETTING, str(tmp_path))
    assert handler.library_path() != handler.library_path((9, 19))

    mismatch = r"headers are of 9\.\d\d, and the library that loads is 9\.19.*LD_LIBRARY_PATH"
    with pytest.raises(handler.UnavailableError, match=mismatch):
        handler.open_library(str(older))
    # Beside a GPU, that makes `auto` take Triton.
    monkeypatch.setattr(handler, "_CUDNN", str(older))
    monkeypatch.setattr(handler, "load_cudnn_handler", handler.load_cudnn_handler.__wrapped__)
    assert re.search(mismatch, str(handler._refusal_to_load.__wrapped__()))


@pytest.mark.parametrize(("setting", "place"), [(".", "work"), ("~/x", "home/x")])
def test_its_folder_may_be_relative_or_start_with_a_tilde(
    setting, place, compiler, tmp_path, monkeypatch
):
    compiler('echo "void use_cudnn() {}" | gcc -shared -fPIC -o "$out" -xc -')
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv(handler.SETTING, setting)
    assert handler.build_if_missing().parent == tmp_path / place
    assert handler.open_library("libcudnn.so.9").use_cudnn


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (None, r'CXX=g\+\+ "-O2 is not a command \(No closing quotation\); correct CXX'),
        (r"printf 'x.h: error: d\xe9fini\n' >&2; exit 1", "x.h: error: d.fini"),
        (
            "echo 'ld: final link failed: No space left on device' >&2\n"
            "echo 'collect2: error: ld returned 1 exit status' >&2; exit 1",
            r"No space left on device\); free some space",
        ),
    ],
    ids=["an unbalanced quote", "not UTF-8", "a full disk"],
)
def test_auto_takes_triton_and_gives_the_cause_of_a_failed_build(
    lines, cause, compiler, monkeypatch
):
    if lines is None:
        monkeypatch.setenv("CXX", 'g++ "-O2')
    else:
        compiler(lines)
    # As beside a GPU, where the handler is really built, but with no memory of the failure.
    monkeypatch.setattr(handler, "load_cudnn_handler", handler.build_if_missing)
    monkeypatch.setattr(
        handler, "why_unavailable", lambda _: handler._refusal_to_load.__wrapped__()
    )
    choice = choose("h100", logit_cap=50)
    assert choice.expected_backend == "triton"
    assert re.search(cause, str(choice))


def test_doctor_says_what_a_read_only_home_prevents(monkeypatch):
    monkeypatch.setenv("HOME", os.devnull)  # which even root cannot write in
    for name in ("XDG_CACHE_HOME", handler.SETTING):
        monkeypatch.delenv(name, raising=False)
    (of_the_handler,) = checks._cudnn_handler()
    (of_the_verdicts,) = checks._verdicts()
    assert (of_the_handler.status, of_the_verdicts.status) == ("warning", "warning")
    assert "cannot be built in /dev/null/.cache" in of_the_handler.detail
    assert handler.SETTING in of_the_handler.remedy
    assert "no verdict will be kept" in of_the_verdicts.detail


def test_a_host_that_has_it_follows_one_that_does_not(monkeypatch):
    monkeypatch.setattr(handler, "load_cudnn_handler", lambda: None)
    monkeypatch.setattr(
        handler.hosts, "agree_on_fault", lambda *_: "on process 1, it did not compile"
    )
    assert "on process 1" in str(handler._refusal_to_load.__wrapped__())


@pytest.mark.parametrize("absent", ["compiler", "frontend"])
def test_without_it_triton_takes_a_cap_and_packed_rows(absent, compiler, monkeypatch, log):
    if absent == "compiler":
        monkeypatch.setenv("CXX", "no-such-compiler")
    else:
        monkeypatch.setitem(sys.modules, "cudnn", None)
    remedy = {"compiler": "install g++, or run", "frontend": "install the cuda12"}[absent]
    for cap in (50, None):
        choice = choose("h100", mask=packed(4096), logit_cap=cap)
        assert choice.expected_backend == "triton"
        assert remedy in str(choice)
    with pytest.raises(selection.BackendError, match=re.escape(remedy)):
        choose("h100", logit_cap=50, backend="cudnn")
    (check,) = checks._cudnn_handler()
    assert check.status == "warning"
    assert remedy in check.remedy.lower()

    with testing.emulated_cudnn():
        x = plain.operands(*PACKED.shape, 2, 16)
        mask = Mask(causal=True, segment_ids=PACKED)
        plain.check_backend(Backend("cudnn", jnp.bfloat16), x, mask)
    assert log()[-1].startswith("Attention backend: triton")
    assert remedy in log()[-1]
