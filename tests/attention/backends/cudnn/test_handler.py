"""The real handler: what it tells a stand-in for cuDNN, and what the real cuDNN makes of that.

Other processes import this module, so it must not import Praxis.
"""

import functools
import multiprocessing
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention, testing
from praxis_cudnn_attn.attention.backends.cudnn import handler, packed
from scripts.cudnn_forms import GraphCall, Sizes, collect
from tests.support.cudnn_stand_in import StandIn

stand_in = functools.cache(StandIn)


def new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module")
def beside_the_stand_in():
    """Gives a runner, which calls a function in the process that is kept for the stand-in."""
    with new_process() as process:
        yield lambda function, *args, **kwargs: process.submit(function, *args, **kwargs).result()


def both_passes(devices, *, length=48, cap=50.0, needs_workspace=0, fails=None):
    """Runs a step on each device at once. Returns the calls, the handles, and any error."""
    library = stand_in()
    library.calls.clear()
    library.needs_workspace = needs_workspace
    library.fails = fails
    mask = Mask(window=(9, 0), segment_ids=np.arange(length)[None] // 20)

    def loss(query, key):
        return dot_product_attention(
            query, key, key, mask=mask, logit_cap=cap, backend="cudnn"
        ).sum()

    def on_device(number):
        query = jnp.full((1, length, 4, 16), number, jnp.bfloat16)
        return jax.block_until_ready(step(query, query[:, :, :2]))

    with testing.emulated_cudnn():
        shapes = (jax.ShapeDtypeStruct((1, length, heads, 16), "bfloat16") for heads in (4, 2))
        step = jax.jit(jax.grad(loss, (0, 1))).lower(*shapes).compile()
    try:
        with ThreadPoolExecutor(len(devices)) as threads:
            list(threads.map(on_device, devices))
    except jax.errors.JaxRuntimeError as error:
        return library.calls, library.handles, str(error)
    return library.calls, library.handles, None


def test_each_pointer_stream_and_device_reaches_cudnn(beside_the_stand_in):
    calls, handles, error = beside_the_stand_in(both_passes, [0, 1, 0, 1])
    assert (len(calls), error, sorted(handles.values())) == (8, None, [200, 201])
    for call in calls:
        buffers, device = call["buffers"], call["device"]
        assert (call["stream"], call["context"]) == (100 + device, 200 + device)
        assert (call["handle's context"], call["contexts_left"]) == (200 + device, [])
        tensors = call["graph"]["tensors"]
        for number, tensor in enumerate(tensors, 1):
            assert call["pointers"][number] == buffers[tensor["buffer"]].address + tensor["byte"]
        assert {tensor["buffer"] for tensor in tensors} == set(range(len(buffers) - 1))
        assert 0 <= call["workspace"] - buffers[-1].address < buffers[-1].size
    # A plan for each pass and device, which is built before the program runs, and then kept.
    assert len({call["plan"] for call in calls}) == sum("told" in call for call in calls) == 4
    assert sorted(call["rehearsed"] for call in calls if "rehearsed" in call) == sorted(
        {call["plan"] for call in calls}
    )
    assert max(call["was_built_early"] for call in calls) == 4


def scanned_in_a_command_buffer():
    """Runs a loop over three packed batches. Returns the recordings, and the relative error."""
    library = stand_in()
    library.needs_workspace = 0
    library.fails = None
    ids = np.arange(48)[None, None] // np.array([20, 7, 31])[:, None, None]
    rows = -np.abs(np.random.default_rng(0).normal(size=(3, 1, 48, 2, 16)))  # negative is device 1
    rows = rows.astype(jnp.bfloat16)

    def gradient(turn, backend):
        def loss(rows):
            mask = Mask(causal=True, segment_ids=turn[1])
            out = dot_product_attention(rows, rows, rows, mask=mask, logit_cap=2, backend=backend)
            return (out.astype(jnp.float32) ** 2).sum()

        return jax.grad(loss)(turn[0])

    wanted = jax.lax.map(functools.partial(gradient, backend="stock"), (np.float32(rows), ids))
    recorded = library.recorded = {}
    with testing.emulated_cudnn():
        got = np.float32(jax.lax.map(functools.partial(gradient, backend="cudnn"), (rows, ids)))
    library.recorded = None
    return list(recorded.values()), np.abs(got - wanted).max() / np.abs(wanted).max()


def test_a_call_is_recorded_once_and_replayed_on_other_data(beside_the_stand_in):
    recordings, error = beside_the_stand_in(scanned_in_a_command_buffer)
    assert error < 0.02
    assert [(call["stream"], call["replays"]) for call in recordings] == [(301, 3)] * 2
    # CUDA forbids loading a kernel, making a stream or waiting while a stream records.
    forbidden = re.compile("cuStreamCreate|cudnnCreate|Capture|Synchronize")
    for recording in recordings:
        assert "cudnnBackendExecute" in recording["while recording"]
        assert not any(map(forbidden.search, recording["while recording"]))
        assert recording["rehearsed"] == recording["plan"]  # so its kernels were loaded before


def test_the_handler_tells_xla_that_it_may_be_recorded(beside_the_stand_in):
    assert beside_the_stand_in(declared_traits) == 1


def declared_traits():
    return stand_in().traits


@pytest.mark.parametrize("cap", [50.0, None])
def test_cudnn_is_told_the_graph_that_the_emulator_reads(beside_the_stand_in, cap):
    calls, _, error = beside_the_stand_in(both_passes, [0], length=50, cap=cap)
    assert (len(calls), error) == (2, None)
    for call in calls:
        graph, told = call["graph"], call["told"]
        numbers = {tensor["name"]: place for place, tensor in enumerate(graph["tensors"], 1)}
        for tensor in graph["tensors"]:
            if tensor["buffer"] and (cap or "d_out" in numbers or tensor["name"] != "lse"):
                axes = sorted(zip(tensor["dim"], tensor["stride"], strict=True))
                assert told["tensors"][numbers[tensor["name"]]] == (
                    axes,
                    numbers[tensor["offsets"]],
                )
        for name in ("score", "score_gradient"):
            steps = [step["mode"] for step in graph.get(name, ()) if step["mode"] != "BAND"]
            assert " ".join(steps) in " ".join(told["modes"])
        if cap:  # the frontend lists them apart: one for causality, and one for the window
            assert told["modes"].count("BAND") == 2
        assert ("TANH_FWD" in told["modes"]) == bool(cap)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"fails": "cuStreamGetCtx"}, "CUDA error 3000"),
        ({"fails": "cuCtxPushCurrent_v2"}, "CUDA error 3000"),
        ({"fails": "cudnnSetStream"}, "the stand-in was told to fail"),
        ({"fails": "cudnnBackendExecute"}, "the stand-in was told to fail"),
        ({"fails": "cudnnBackendFinalize", "length": 52}, "the stand-in was told to fail"),
        ({"needs_workspace": 2**30, "length": 54}, r"needs 1073741824 bytes of workspace, and was"),
    ],
    ids=["stream", "context", "cuDNN's stream", "execution", "plan", "workspace"],
)
def test_an_error_reaches_python_and_leaves_the_handler_usable(beside_the_stand_in, fault, message):
    (call,), _, error = beside_the_stand_in(both_passes, [1], **fault)
    assert re.search(f"(?s)cuDNN's attention graph failed: .*{message}.*backend='triton'", error)
    assert call["contexts_left"] == []
    assert not {"pointers", "capturing"} & call.keys()
    assert beside_the_stand_in(both_passes, [1])[2] is None


def test_a_handle_that_cannot_be_made_is_an_error():
    with new_process() as process:
        _, handles, error = process.submit(both_passes, [0], fails="cudnnCreate").result()
    assert handles == {}
    assert "the stand-in was told to fail" in error


def test_the_handler_knows_nothing_of_python():
    symbols = subprocess.check_output(
        ["nm", "--dynamic", "--undefined-only", handler.build_if_missing()]
    )
    assert b"dlsym" in symbols
    assert not re.search(rb"\b(_?Py|cudnn|cuda)", symbols)


def faults_on_an_h100(sizes):
    """Returns cuDNN's faults for both passes, for too small a workspace, and for an old engine."""
    from scripts import ask_cudnn  # it loads cuDNN

    calls = [call for call in collect("h100", sizes) if isinstance(call, GraphCall)]
    main_job = [call for call in calls if call.kind == "graph: capped packed"][:2]
    too_small = GraphCall(main_job[1].description, main_job[1].workspace * 9 // 10)
    gpu = ask_cudnn.GPUS["h100"]
    plan_for = ask_cudnn.absent_gpu.plan_for
    faults = [ask_cudnn.fault_in(gpu, call) for call in (*main_job, too_small)]

    def with_a_cap_on_ampere_s_engine(description, gpu):
        plan = plan_for(description, gpu)
        return plan._replace(engine="eng1") if '"score"' in description else plan

    ask_cudnn.absent_gpu.plan_for = with_a_cap_on_ampere_s_engine
    return *faults, ask_cudnn.fault_in(gpu, main_job[0])


def test_the_real_cudnn_builds_a_capped_packed_call_on_hopper_s_engine_within_our_workspace():
    with new_process() as process:
        forward, backward, too_small, too_old = process.submit(
            faults_on_an_h100, Sizes(1, 8192, 8192, 16, 4, 128)
        ).result()
    assert (forward, backward) == ("", "")
    assert too_small.startswith("needs 201,")
    assert too_old == "gets eng1, and the same mask as flags gets eng9"


def test_offsets_pass_32_bits():
    tokens = np.int32([0, 7, 2**20, 2**31 - 1])
    words = np.asarray(packed.as_int64_words(jnp.asarray(tokens), 128 * 256))
    np.testing.assert_array_equal(words.view(np.int64), tokens.astype(np.int64) * 128 * 256)
