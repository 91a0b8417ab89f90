"""What the libraries under the GPU backends do to a process, and where their limits lie."""

import dataclasses
import gc
import importlib
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
import triton
import triton.language as tl
from jax.interpreters import partial_eval

from praxis_cudnn_attn import Mask, compile_target, dot_product_attention
from praxis_cudnn_attn.attention import backends
from praxis_cudnn_attn.attention.backends.cudnn import public_call
from praxis_cudnn_attn.attention.backends.triton import launch
from praxis_cudnn_attn.attention.types import Problem
from praxis_cudnn_attn.compat import changes, private
from praxis_cudnn_attn.simulation import targets
from tests.support.choices import choose

needs_new_jax_triton = pytest.mark.skipif(
    not launch.takes_compiler_options(), reason="it concerns jax-triton 0.4"
)
ROWS = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.bfloat16)


def refusals(name, capability=(9, 0), length=128):
    target = dataclasses.replace(targets.simulated("h100", "emulated"), capability=capability)
    problem = Problem(target, 1, length, length, 1, 1, 64, ROWS.dtype, Mask())
    return " ".join(map(str, backends.get(name).refusals(problem)))


@pytest.mark.parametrize(
    "first_use",
    [
        "from praxis_cudnn_attn.attention.backends.triton import launch; launch.library()",
        pytest.param(
            "from praxis_cudnn_attn import testing; testing.emulated_cudnn().__enter__()",
            marks=pytest.mark.long,
        ),
    ],
    ids=["backend", "emulator"],
)
def test_triton_s_cache_stays_where_the_user_put_it(first_use, tmp_path):
    show = (
        "import os, sys; assert 'jax_triton' in sys.modules; print(os.environ['TRITON_CACHE_DIR'])"
    )
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", f"{first_use}; {show}"]
    assert subprocess.check_output(command, env=environment, text=True).strip() == str(tmp_path)


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Gives a function that lowers a call as a new process would.

    That function returns the call's PTX, and whether it had to be compiled.
    """
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    library = launch.library().triton_lib
    compiled = []
    compile_to_ptx = library.compile_ttir_to_ptx_inplace

    def counted(*arguments):
        compiled.append(arguments)
        return compile_to_ptx(*arguments)

    def start(chip="h100", **options):
        compiled.clear()
        jax.clear_caches()
        # jax-triton 0.3 keeps its programs in a table, and 0.4 on each function.
        vars(library).get("_COMPILED_KERNEL_CACHE", {}).clear()
        for function in gc.get_objects():
            if type(function) is triton.JITFunction:
                vars(function).get("_jT_kernel_cache", {}).clear()
        with compile_target(chip):
            attend = jax.jit(lambda x: dot_product_attention(x, x, x, backend="triton", **options))
            lowered = attend.trace(ROWS).lower(lowering_platforms=("cuda",))
        return launch.compiled_programs(lowered), bool(compiled)

    monkeypatch.setattr(library, "compile_ttir_to_ptx_inplace", counted)
    return start


def test_a_restart_finds_its_triton_programs_on_disk_and_no_other_call_s(start):
    program, was_compiled = start()
    assert was_compiled
    assert start() == (program, False)
    for other in ({"scale": 0.5}, {"logit_cap": 5}, {"chip": "a100"}):
        other_program, was_compiled = start(**other)
        assert was_compiled
        assert other_program != program


@pytest.mark.long
def test_a_bad_triton_cache_costs_only_the_compiling(start, tmp_path, monkeypatch):
    program, _ = start()
    (file,) = tmp_path.rglob("*.json")
    file.write_bytes(file.read_bytes()[:1000])
    assert [start(), start()] == [(program, True), (program, False)]
    monkeypatch.setenv("TRITON_CACHE_DIR", str(file))  # a file, so nothing can be written in it
    assert start() == (program, True)


@triton.jit
def someone_else_s(rows, out):
    tl.store(out, tl.load(rows))


@needs_new_jax_triton
def test_only_our_own_unused_calls_are_dropped():
    def unused(x):
        dot_product_attention(x, x, x, backend="triton")
        launch.library().triton_call(
            x, kernel=someone_else_s, out_type=x, grid=1, name="theirs", has_side_effect=True
        )

    with compile_target("h100"):
        whole = jax.make_jaxpr(unused)(ROWS).jaxpr
    pruned, _ = partial_eval.dce_jaxpr(whole, [])
    assert [str(jaxpr).count("triton_kernel_call") for jaxpr in (whole, pruned)] == [2, 1]
    assert "name=theirs" in str(pruned)


@needs_new_jax_triton
@pytest.mark.parametrize("chip", ["h100", "b200"])
def test_the_ptx_is_never_left_to_triton(chip):
    with compile_target(chip):
        jaxpr = jax.make_jaxpr(lambda x: dot_product_attention(x, x, x, backend="triton"))(ROWS)
    assert "'ptx_version': 88" in str(jaxpr)


def test_a_jax_triton_that_cannot_be_told_the_ptx_gets_no_newer_triton(monkeypatch):
    monkeypatch.setattr(launch.library(), "__version_info__", (0, 3, 1))
    assert not refusals("triton")
    assert "install jax-triton 0.4.1" in refusals("triton", (12, 0))
    monkeypatch.setattr(importlib.import_module("triton"), "__version__", "3.9.0")
    assert "install jax-triton 0.4.1" in refusals("triton")


@pytest.mark.parametrize("capability", [(7, 5), (10, 7), (11, 0), (13, 0)])
def test_triton_refuses_a_chip_that_it_does_not_know(capability):
    assert "one of the compute capabilities 8.0, " in refusals("triton", capability)


def test_triton_is_not_imported_for_a_chip_that_it_does_not_serve(monkeypatch):
    """That import would go unguarded, and so lose the user's Triton cache."""
    imported = []
    monkeypatch.setattr(private.Private, "get", lambda name: imported.append(name.module))
    assert "and the device is" in refusals("triton", (7, 5))
    assert not imported


def test_triton_runs_without_cudnn(monkeypatch, fresh_traces):
    def no_cudnn():
        raise SystemError("nanobind::detail::nb_func_error_except(): exception")

    answers = targets._AbsentGpu._answers
    without = {f"{changes.CUDNN}.check_cudnn_version": no_cudnn}
    monkeypatch.setattr(targets._AbsentGpu, "_answers", lambda gpu: answers(gpu) | without)
    public_call._probe.cache_clear()
    assert choose("h100", backend="triton").backend == "triton"
    assert "Not cudnn: JAX cannot load it (nanobind" in str(choose("h100"))


def test_under_the_determinism_flags_cudnn_runs_only_if_named(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_exclude_nondeterministic_ops")
    by_auto, named = choose("h100"), choose("h100", backend="cudnn")
    assert (by_auto.backend, named.backend) == ("triton", "cudnn")
    assert all("XLA fails on two like backward calls" in str(choice) for choice in (by_auto, named))
