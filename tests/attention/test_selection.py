"""Which backend runs, and what the user is told."""

import importlib
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention, testing
from praxis_cudnn_attn.attention import backend_list, backends, selection
from praxis_cudnn_attn.attention.checks import hard_case, trial
from praxis_cudnn_attn.attention.tuning import Tuned
from praxis_cudnn_attn.simulation import chips
from praxis_cudnn_attn.tools import reached
from praxis_cudnn_attn.tools.bench.workloads import WORKLOADS
from tests.support.backends import needs_triton_on_b200
from tests.support.choices import call_layer, choose, packed

DROPOUT = {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)}


LONG_ROWS = {"mask": packed(2**18), "q_len": 2**18}  # web text would fill more than the most slots


def on_b200(*arguments):
    """Returns the parameters of a test whose route on a B200 has Triton in it."""
    return pytest.param("b200", *arguments, marks=needs_triton_on_b200)


@pytest.mark.parametrize(
    ("chip", "case", "chosen", "reason"),
    [
        ("h100", {}, "cudnn", None),
        ("h100", {"q_len": 333, "head_dim": 20}, "cudnn", None),
        ("h100", {"head_dim": 256}, "cudnn", None),
        ("a100", {"extra_logit": 0.0, "bias": True, "q_len": 2**14}, "cudnn", None),
        ("h100", {"batch": 4096, "q_len": 128}, "triton", "could need more memory than stock"),
        ("h100", {"batch": 4096, "q_len": 128, "backend": "cudnn"}, "cudnn", None),
        ("h100", {"batch": 4096, "q_len": 24}, "triton", "more memory than"),
        ("a100", {"head_dim": 256}, "triton", "at most 128 on a100, not 256"),
        ("h100", {"head_dim": 512}, "blockwise", "at most 256 on h100, not 512"),
        ("h100", {"head_dim": 512, "q_len": 512}, "stock", "not worth its loop"),
        ("h100", {"logit_cap": 50}, "cudnn", None),
        ("b200", {"logit_cap": 50}, "cudnn", None),
        on_b200({"mask": packed(4096)}, "triton", "cudnn if rows have up to 4 documents"),
        on_b200({"mask": packed(4096), "max_segments": 16}, "cudnn", None),
        on_b200({"mask": packed(4096), "backend": "cudnn"}, "cudnn", None),
        ("a100", {"logit_cap": 50}, "triton", "favour it only on Hopper and Blackwell"),
        ("a100", {"mask": packed(4096)}, "triton", "favour it only on Hopper and Blackwell"),
        ("h100", {"logit_cap": 50, "bias": True}, "triton", "cannot cap logits that have a T×S"),
        ("a100", {"mask": Mask(window=(4, 4))}, "triton", "window must be causal"),
        ("h100", {"dtype": jnp.float32, "q_len": 512}, "triton", "cast the inputs to bfloat16"),
        ("h100", DROPOUT, "triton", "dropout cannot follow"),
        ("h100", {"mask": packed(4096)}, "cudnn", None),
        ("h100", {"mask": packed(4096), "logit_cap": 50}, "cudnn", None),
        ("h100", {"mask": packed(2**15), "q_len": 2**15}, "cudnn", None),
        ("h100", LONG_ROWS, "triton", "cudnn if rows have up to 512 documents"),
        ("h100", LONG_ROWS | {"max_segments": 9}, "cudnn", None),
        ("h100", {"key_value_seq_lengths": np.array([9])}, "cudnn", "lengths"),
        ("h100", {"q_len": 1}, "stock", "not made for decoding"),
        ("v6e", {"logit_cap": 50}, "splash", None),
        ("v6e", {"bias": True}, "blockwise", "takes no bias"),
        ("cpu", {}, "blockwise", "needs an NVIDIA GPU"),
    ],
)
def test_auto(chip, case, chosen, reason):
    choice = choose(chip, **case)
    assert choice.expected_backend == chosen
    if reason:
        assert reason in str(choice)
    else:
        assert not choice.declined


@pytest.mark.parametrize(
    ("chip", "case", "message"),
    [
        ("cpu", {"backend": "cudnn"}, "needs an NVIDIA GPU.*use backend='auto'"),
        (
            "h100",
            {"backend": "cudnn", "logit_cap": 50, "bias": True},
            "logit_cap=None .this changes the model",
        ),
        ("h100", {"backend": "cudnn", **DROPOUT}, "pass dropout_rate=0"),
        ("h100", {"backend": "splash"}, "needs a TPU, and the device is h100"),
    ],
)
def test_a_named_backend_gives_the_reason_and_the_remedy(chip, case, message):
    with pytest.raises(selection.BackendError, match=message):
        choose(chip, **case)


@pytest.mark.parametrize(
    ("case", "said", "unsaid"),
    [
        ({"mask": Mask(window=(9, 0), q_offset=5)}, "by Mask.q_offset", "mesh"),
        ({"mask": Mask(window=(4, 4)), "logit_cap": 50}, "window must be causal", "cap"),
        (LONG_ROWS, "slots for 512 documents", "web text"),
        ({"attention_dtype": jnp.float32}, "set attention_dtype to bfloat16", "cast the inputs"),
        ({"q_len": 1, "dtype": jnp.float32}, "not made for decoding", "cast the inputs"),
    ],
)
def test_a_reason_fits_the_call_and_advises_nothing_that_is_done_already(case, said, unsaid):
    line = str(choose("h100", **case))
    assert said in line
    assert unsaid not in line
    assert "backend='auto'" not in line


def test_the_first_backend_stays_first_when_packed_rows_are_expected_to_leave_it():
    choice = choose("h100", **LONG_ROWS)
    assert [backend.name for backend in choice.route.backends] == ["cudnn", "triton"]
    assert (choice.backend, choice.expected_backend) == ("cudnn", "triton")


def test_each_backend_knows_its_name_in_the_table():
    assert tuple(backend.name for backend in backends.every().values()) == backend_list.NAMES


def packed_form(chip="h100", q_len=4096, **options):
    """Returns the log line for packed rows when cuDNN is asked for by name."""
    return str(choose(chip, q_len=q_len, mask=packed(q_len), backend="cudnn", **options))


def test_without_triton_blockwise_is_the_fallback_with_a_warning(monkeypatch, log, caplog):
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    x = jax.ShapeDtypeStruct((1, 2**18, 2, 128), jnp.bfloat16)
    with testing.emulated_cudnn():
        jax.eval_shape(lambda x: dot_product_attention(x, x, x, mask=LONG_ROWS["mask"]), x)
    (line,) = log()
    assert line.startswith("Attention backend: blockwise")
    assert "cudnn if rows have up to 512 documents" in line
    assert "Not triton: jax-triton does not load" in line
    assert caplog.records[-1].levelname == "WARNING"
    assert choose("h100", dtype=jnp.float32).backend == "blockwise"


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (owner, name)
        for owner, backend in backends.every().items()
        for name in backend.private_imports
    ],
    ids=str,
)
def test_a_private_name_that_moved_turns_off_its_backend(monkeypatch, owner, name):
    monkeypatch.delattr(str(name))
    chip = {"cuda": "h100", "tpu": "v6e"}[backends.get(owner).platform]
    with pytest.raises(selection.BackendError, match=f"{name} cannot be imported; install"):
        choose(chip, backend=owner)


def test_every_refusal_is_given_at_once_in_the_caller_s_terms():
    with pytest.raises(
        selection.BackendError, match=r"cast the inputs.*at most 256.*logit_cap=None"
    ):
        choose("h100", backend="cudnn", logit_cap=50, bias=True, dtype=jnp.float32, head_dim=512)
    with (
        testing.emulated_cudnn(),
        pytest.raises(selection.BackendError, match=r"set atten_dropout_prob.*set fprop_dtype"),
    ):
        call_layer(backend="cudnn", atten_dropout_prob=0.1)


@pytest.mark.parametrize("chip", ["a100", on_b200()])
def test_a_tuning_file_s_order_outranks_published_timings(chip):
    by_default = choose(chip, logit_cap=50, mask=packed(4096))
    assert by_default.expected_backend == "triton"
    tuned = Tuned(by_default.route.tuned.tilings, order=("cudnn",))
    with by_default.problem.target.in_force():
        choice = selection.choose(by_default.problem, selection.Caller(), tuned)
    assert choice.expected_backend == "cudnn"


@pytest.mark.parametrize(("rows", "length"), [(1, 2048), (4, 2048), (1, 8192), (1, 32768)])
def test_on_hopper_web_text_overflows_the_slots_in_under_one_step_of_a_hundred(rows, length):
    steps = replace(WORKLOADS["kernel-web-8k"], batch=400 * rows)
    documents = steps.segment_ids(length).max(axis=1).reshape(400, rows).sum(axis=1)
    mask = Mask(causal=True, segment_ids=np.ones((rows, length), np.int32))
    packs = choose("h100", batch=rows, q_len=length, mask=mask).route.branches[-2]
    assert np.mean(documents > rows * packs.most_documents) < 0.01


def test_blackwell_gets_no_kernel_that_is_known_to_fail_there(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    monkeypatch.setattr(importlib.import_module("triton"), "__version__", "3.6.0")
    assert "on Blackwell it has no deterministic bias gradient" in str(choose("b200", bias=True))
    assert "Triton 3.6.0 has a race on Blackwell" in str(choose("b200", dtype=jnp.float32))
    assert choose("h100", dtype=jnp.float32).backend == "triton"


def test_a_cudnn_with_known_faults_is_declined(monkeypatch):
    monkeypatch.setattr(chips, "CUDNN_VERSION", 91001)
    with pytest.raises(selection.BackendError, match="version 91001 has known faults"):
        choose("h100", backend="cudnn")


@pytest.mark.parametrize(
    ("capability", "too_old", "oldest"),
    [((9, 0), 91801, 19), ((10, 0), 92400, 25), ((12, 0), 92501, 26)],
)
def test_packing_needs_a_cudnn_that_takes_empty_sequences(monkeypatch, capability, too_old, oldest):
    monkeypatch.setitem(chips.GPUS, "h100", replace(chips.GPUS["h100"], capability=capability))
    monkeypatch.setattr(chips, "CUDNN_VERSION", too_old)
    assert f"packing needs cuDNN 9.{oldest} or newer" in packed_form()
    monkeypatch.setattr(chips, "CUDNN_VERSION", 90000 + 100 * oldest)
    assert "causal packed" in packed_form()


def test_a_named_cudnn_leaves_a_prefix_to_the_fallback_and_says_so():
    mask = Mask(causal=True, prefix=np.ones((1, 4096), bool))
    line = str(choose("h100", mask=mask, backend="cudnn"))
    assert line.startswith("Attention backend: triton")
    assert "Not cudnn: it has no flag for a prefix" in line


def test_slots_follow_the_tokens():
    assert "up to 16 documents" in packed_form(q_len=1024)
    assert "up to 64 documents" in packed_form(q_len=2**13)
    assert "up to 512 documents" in packed_form(q_len=2**23)
    assert "up to 4096 documents" in packed_form(max_segments=10**6)


def test_slots_are_few_where_each_takes_a_row_s_workspace(monkeypatch):
    assert "up to 7 documents" in packed_form("a100", q_len=2**18)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    assert "a workspace of over 4 GiB" in packed_form(q_len=2**15)
    assert "causal packed" in packed_form()
    assert "up to 256 documents" in packed_form("b200", q_len=2**15)
    assert "cannot pack on a100 under XLA's determinism flags" in packed_form("a100")


def test_the_self_check_s_short_rows_still_take_the_packed_call():
    (case,) = hard_case.cases_for_route(choose("h100", mask=packed(4096)).route)
    mask = dict(trial.masks_for(case.problem))["packed rows"]
    assert reached.count(case, mask).launches == {"cudnn packed": 1}


def test_a_fallback_is_logged_once(log, caplog):
    x = jnp.ones((1, 8, 2, 8))
    for _ in range(2):
        dot_product_attention(x, x, x)
    (line,) = log()
    assert line.startswith("Attention backend: stock on cpu")
    assert "Not cudnn: it needs an NVIDIA GPU" in line
    assert caplog.records[-1].levelname == "WARNING"


def test_a_jitted_function_is_traced_anew_for_each_target(log):
    attend = jax.jit(lambda x: dot_product_attention(x, x, x))
    x = jnp.ones((1, 8, 2, 8), jnp.bfloat16)
    attend.trace(x)
    with testing.emulated_cudnn():
        attend.trace(x)
    assert [line.split()[2] for line in log()] == ["stock", "cudnn"]
