"""The check of each kernel before its first use, with faults planted in the emulators."""

import contextlib
import ctypes
import functools
import json
import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import DistanceBias, Mask, dot_product_attention, testing
from praxis_cudnn_attn.attention import selection, target
from praxis_cudnn_attn.attention.backends import blockwise, splash
from praxis_cudnn_attn.attention.backends.cudnn import rows as cudnn_rows
from praxis_cudnn_attn.attention.backends.triton import backend as triton_backend
from praxis_cudnn_attn.attention.checks import hard_case, self_check
from praxis_cudnn_attn.simulation import cudnn, cudnn_graph, triton
from tests.support import meshes

IDS = jnp.ones((2, 2048), jnp.int32)


@pytest.fixture(autouse=True)
def _checking(monkeypatch, tmp_path, fresh_traces):
    monkeypatch.setenv(self_check.SETTING, "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    self_check.forget()
    yield
    monkeypatch.undo()
    self_check.forget()
    cudnn.register()


def trace_a_step(mask=None, *, heads=1, **options):
    """Traces a step on a mesh, as Pax would, and returns the choice that it makes."""
    x = jax.ShapeDtypeStruct((2, 2048, heads, 16), jnp.bfloat16)

    def loss(x):
        return dot_product_attention(
            x, x[:, :, :1], x[:, :, :1], mask=mask or Mask(causal=True), **options
        ).sum()

    with meshes.mesh(data=2), selection.recording() as choices:
        jax.jit(jax.checkpoint(loss)).trace(x)
    return choices["dot_product_attention"]


def spoil(patch, owner, name, change):
    """Patches a function so that its result passes through `change`."""
    right = getattr(owner, name)

    def wrong(*args, **kwargs):
        return change(right(*args, **kwargs))

    patch.setattr(owner, name, wrong)


# Each of these plants a fault. It returns the emulation to run in, the call's options, the faulty
# backend, the backend that should take its place, and the symptom that the log should give.
def cudnn_leaves_a_key_unwritten(patch):
    spoil(patch, cudnn, "_backward", lambda g: [g[0], g[1].at[0, -1].set(jnp.nan), *g[2:]])
    return testing.emulated_cudnn(), {}, "cudnn", "triton", "gradient of the key is not finite"


def cudnn_ignores_the_cap_on_packed_rows(patch):
    evaluated = cudnn_graph._evaluated

    def without_tanh(steps, known, given):
        is_packed = known["q_lengths"] < 150
        straight = {"mode": "MUL", "inputs": ["given", "one_over_cap"]}
        steps = [s | straight if is_packed and s["mode"] == "TANH_FWD" else s for s in steps]
        return evaluated(steps, known, given)

    patch.setattr(cudnn_graph, "_evaluated", without_tanh)
    options = {"mask": Mask(causal=True, segment_ids=IDS), "logit_cap": 50}
    return testing.emulated_cudnn(), options, "cudnn", "triton", "with packed rows, the output"


def cudnn_mishandles_an_empty_slot(patch):
    run = cudnn_graph.run

    def spoiling_the_output(graph, buffers):
        run(graph, buffers)
        tensors = cudnn_graph._Tensors(graph, buffers)
        if len(list(tensors.sequences())) < tensors.named["query"]["dim"][0]:
            tensors._flat("out")[-1] = np.nan

    patch.setattr(cudnn_graph, "run", spoiling_the_output)
    options = {"mask": Mask(causal=True, segment_ids=IDS), "logit_cap": 50}
    return testing.emulated_cudnn(), options, "cudnn", "triton", "the output is not finite"


def cudnn_replays_the_lengths_that_it_recorded(patch):
    run = cudnn_graph.run
    recorded = {}

    def replaying(graph, buffers):
        """Each program's first turn records, and its second replays."""
        table = buffers[0]
        call = json.dumps(graph)
        if "q_offsets" in call and call in recorded:
            copy = ctypes.create_string_buffer(recorded.pop(call))
            run(graph, [table._replace(address=ctypes.addressof(copy)), *buffers[1:]])
        else:
            recorded[call] = ctypes.string_at(*table)
            run(graph, buffers)

    patch.setattr(cudnn_graph, "run", replaying)
    options = {"mask": Mask(causal=True, segment_ids=IDS), "logit_cap": 50}
    return testing.emulated_cudnn(), options, "cudnn", "triton", "with packed rows, the output"


def cudnn_is_given_nan_in_the_padding(patch):
    patch.setattr(cudnn_rows, "has_harmless_padding", lambda _: True)
    options = {"mask": Mask(segment_ids=IDS, kv_padding=IDS == 0), "logit_cap": 50}
    return testing.emulated_cudnn(), options, "cudnn", "triton", "and NaN in the padding, the"


def triton_cannot_launch(patch):
    patch.setattr(triton, "interpret", lambda *_: 1 / 0)
    options = {"attention_dtype": jnp.float32}
    return testing.emulated_cudnn(), options, "triton", "blockwise", "it raised JaxRuntimeError"


def triton_gives_a_wrong_exact_delta(patch):
    spoil(patch, triton_backend, "_exact_delta", jnp.zeros_like)
    options = {"bias": DistanceBias(slopes=jnp.ones(1))}
    symptom = "what the score function closes over is off by"
    return testing.emulated_cudnn(), options, "triton", "blockwise", symptom


def splash_drops_the_mask(patch):
    patch.setattr(splash, "_segment_ids", lambda _, x, sizes: (jnp.zeros((2, sizes[0]), int),) * 2)
    options = {"mask": Mask(causal=True, segment_ids=IDS)}
    return testing.emulated_tpu(), options, "splash", "blockwise", "with packed rows, the output"


def blockwise_skips_every_tile(patch):
    spoil(patch, blockwise.Tiles, "live", jnp.zeros_like)
    options = {"bias": DistanceBias(slopes=jnp.ones(1))}
    return testing.emulated_tpu(), options, "blockwise", "stock", "the output is off by 1e+00"


def blockwise_trusts_a_wrong_to_dense(patch):
    spoil(patch, Mask, "to_dense", jnp.ones_like)
    options = {"bias": DistanceBias(slopes=jnp.ones(1))}
    return testing.emulated_tpu(), options, "blockwise", "stock", "the output is off by"


@pytest.mark.parametrize(
    "plant",
    [
        cudnn_leaves_a_key_unwritten,
        cudnn_ignores_the_cap_on_packed_rows,
        cudnn_mishandles_an_empty_slot,
        cudnn_replays_the_lengths_that_it_recorded,
        cudnn_is_given_nan_in_the_padding,
        triton_cannot_launch,
        triton_gives_a_wrong_exact_delta,
        splash_drops_the_mask,
        blockwise_skips_every_tile,
        blockwise_trusts_a_wrong_to_dense,
    ],
)
@pytest.mark.long(but=["ignores_the_cap", "replays", "empty_slot"])
def test_a_faulty_kernel_is_passed_over_or_raises_if_named(plant, monkeypatch, log, tmp_path):
    emulation, options, faulty, next_best, symptom = plant(monkeypatch)
    with emulation:
        assert trace_a_step(**options).backend == next_best
        with pytest.raises(selection.BackendError, match="failed its self-check"):
            trace_a_step(backend=faulty, **options)
    line = next(line for line in log() if re.match(f"{faulty}.* is not used", line))
    assert symptom in line
    assert f"jax {jax.__version__}" in line
    assert not list(tmp_path.iterdir())  # an emulator's verdict says nothing about a real chip


@pytest.mark.long
def test_a_faulty_handler_costs_only_the_calls_that_need_it(monkeypatch):
    monkeypatch.setattr(cudnn_graph, "run", lambda *_: 1 / 0)
    with testing.emulated_cudnn():
        packed = trace_a_step(Mask(causal=True, segment_ids=IDS))
        causal = trace_a_step(Mask(causal=True))
    assert (packed.backend, causal.backend) == ("triton", "cudnn")
    assert "failed its self-check" in str(packed)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (
            {
                "mask": Mask(causal=True, segment_ids=IDS, kv_padding=IDS == 0),
                "heads": 2,
                "logit_cap": 50,
            },
            "cudnn",
        ),
        (
            {
                "bias": DistanceBias(table=jnp.ones((1, 5)), slopes=jnp.ones(1)),
                "mask": Mask(window=(300, 9), q_offset=IDS[:, 0]),
                "dropout_rate": 0.5,
                "dropout_key": jax.random.key(0),
                "logit_cap": 50,
            },
            "triton",
        ),
    ],
    ids=["packed", "every option"],
)
@pytest.mark.long(but=["packed"])
def test_sound_kernels_pass(options, name, log):
    with testing.emulated_cudnn():
        assert trace_a_step(**options).backend == name
    assert log() == []


@pytest.fixture
def checks_on_a_real_chip(monkeypatch):
    """Gives a function that traces as a new process would, and returns how many checks ran.

    The device has only the portable backends, and is not emulated.
    """
    runs = []
    run = hard_case.run
    monkeypatch.delenv(self_check.SETTING)
    monkeypatch.setattr(target, "_default_device", lambda: target.Target("other", "a new chip"))

    def counted(case):
        runs.append(case)
        return run(case)

    monkeypatch.setattr(hard_case, "run", counted)

    def in_a_new_process():
        self_check.forget()
        runs.clear()
        assert trace_a_step().backend == "blockwise"
        return len(runs)

    return in_a_new_process


def test_verdicts_are_kept_and_a_bad_cache_costs_only_a_check(
    checks_on_a_real_chip, tmp_path, monkeypatch
):
    assert [checks_on_a_real_chip(), checks_on_a_real_chip()] == [1, 0]
    (verdict,) = tmp_path.rglob("*.json")
    for damage in (b"\xff{", b"[]"):
        verdict.write_bytes(damage)
        assert checks_on_a_real_chip() == 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(verdict))  # a file, so nothing can be written in it
    assert checks_on_a_real_chip() == 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(self_check.store, "versions", lambda _: "a newer driver")
    assert checks_on_a_real_chip() == 1


def test_a_stored_failure_ends_with_a_new_assembler_or_new_flags(
    checks_on_a_real_chip, tmp_path, monkeypatch
):
    def install_ptxas(version):
        program = tmp_path / "ptxas"
        program.write_text(f"#!/bin/sh\necho {version}")
        program.chmod(0o755)

    def is_checked_again():
        self_check.forget()
        runs = []

        def failing(case):
            runs.append(case)
            return "it is off"

        monkeypatch.setattr(hard_case, "run", failing)
        assert "delete praxis-cudnn-attn/self-check" in str(trace_a_step())
        return bool(runs)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    install_ptxas("12.9")
    assert [is_checked_again(), is_checked_again()] == [True, False]
    install_ptxas("13.3")
    assert is_checked_again()
    monkeypatch.setenv("JAX_TRITON_PTXAS_EXTRA_FLAGS", "--regAllocOptLevel=2")
    assert [is_checked_again(), is_checked_again()] == [True, False]


def test_a_lack_of_memory_is_no_verdict(checks_on_a_real_chip, monkeypatch):
    failures = [jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")] * 3

    def run(case):
        if failures:
            raise failures.pop()
        return ""

    monkeypatch.setattr(hard_case, "run", run)
    monkeypatch.setattr(self_check, "_PAUSES_SECONDS", (0,))
    with pytest.raises(MemoryError, match="no memory left for the self-check of blockwise"):
        trace_a_step()
    assert trace_a_step().backend == "blockwise"  # at the second try of this call
    assert not failures


def test_a_kernel_that_kills_the_device_is_named_and_not_run_again(
    checks_on_a_real_chip, monkeypatch, log, caplog
):
    def lost(*_):
        raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS")

    with monkeypatch.context() as process:

        def run(case):
            assert log()[-1].startswith("Checking blockwise on a new chip")
            assert caplog.records[-1].levelname == "WARNING"
            process.setattr(jax, "device_put", lost)
            lost()

        process.setattr(hard_case, "run", run)
        with pytest.raises(RuntimeError, match=r"blockwise failed.*ILLEGAL_ADDRESS. Start it"):
            trace_a_step()
    assert trace_a_step().backend == "stock"


ENDS_DURING_THE_CHECK = """
import ctypes, os, signal, sys
import jax
from praxis_cudnn_attn import dot_product_attention
from praxis_cudnn_attn.attention import selection, target
from praxis_cudnn_attn.attention.checks import hard_case
target._default_device = lambda: target.Target("other", "a new chip")
hard_case.run = lambda _: eval(sys.argv[1])
with selection.recording() as choices:
    jax.eval_shape(dot_product_attention, *[jax.ShapeDtypeStruct((1, 2048, 1, 16), "float32")] * 3)
print(choices["dot_product_attention"])
"""


def test_a_kernel_that_crashes_the_process_is_passed_over_at_the_next_start(monkeypatch):
    def start(check):
        command = [sys.executable, "-c", ENDS_DURING_THE_CHECK, check]
        return subprocess.run(command, capture_output=True, text=True)

    monkeypatch.delenv(self_check.SETTING)
    assert start("os.kill(os.getpid(), signal.SIGKILL)").returncode == -9  # which is no verdict
    assert start("ctypes.string_at(0)").returncode == -11
    choice = start("''").stdout
    assert choice.startswith("Attention backend: stock")
    assert "crashed an earlier process (Fatal Python error: Segmentation fault" in choice


def test_a_narrow_window_and_strict_settings_raise_no_false_alarm(checks_on_a_real_chip, request):
    for name, value in (("jax_numpy_rank_promotion", "raise"), ("jax_transfer_guard", "disallow")):
        request.addfinalizer(
            functools.partial(jax.config.update, name, getattr(jax.config, name) or "allow")
        )
        jax.config.update(name, value)
    with jax.transfer_guard("allow"):
        bias = DistanceBias(table=jnp.ones((1, 5)))
        assert trace_a_step(Mask(window=(0, 0)), bias=bias).backend == "blockwise"


def test_it_can_be_turned_off(checks_on_a_real_chip, monkeypatch):
    monkeypatch.setenv(self_check.SETTING, "0")
    assert checks_on_a_real_chip() == 0


ONE_BAD_HOST = """
import sys
import jax, jax.numpy as jnp
from praxis_cudnn_attn import dot_product_attention, testing
from praxis_cudnn_attn.simulation import cudnn
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
if jax.process_index() == 1:
    cudnn._forward = None
with testing.emulated_cudnn():
    x = jax.ShapeDtypeStruct((1, 256, 1, 16), jnp.bfloat16)
    jax.eval_shape(dot_product_attention, x, x, x)
"""


ONE_HOST_ALONE = """
import sys
import jax
from praxis_cudnn_attn.attention.common import hosts
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
hosts._QUIET_SECONDS, hosts._PATIENCE_SECONDS = 0, 1
if jax.process_index() == 0:
    hosts.agree_on_fault("first", "")
    hosts._PATIENCE_SECONDS = 1000
    print("Agreed:", hosts.agree_on_fault("second", "it is off"), file=sys.stderr)
"""


def logs_of_two_hosts(script):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        hosts = []
        for index in "01":
            command = [sys.executable, "-c", script, address, index]
            host = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ)
            hosts.append(stack.enter_context(host))
            stack.callback(host.kill)
        return [host.communicate(timeout=200)[1] for host in hosts]


@pytest.mark.long
def test_all_hosts_leave_a_kernel_that_fails_on_one():
    for log in logs_of_two_hosts(ONE_BAD_HOST):
        assert "Attention backend: triton" in log
        assert "on process 1, it raised" in log


def test_a_host_that_traces_alone_waits_once_and_says_so():
    log, _ = logs_of_two_hosts(ONE_HOST_ALONE)
    assert "Waiting up to 1 s for the job's other processes" in log
    assert "Agreed: on process 0, it is off" in log
