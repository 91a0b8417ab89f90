"""`praxis-cudnn-attn tune`."""

import json
import math
import os
import signal
import subprocess
import sys

import jax
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention, testing
from praxis_cudnn_attn.attention import selection, tuning
from praxis_cudnn_attn.attention.backends import blockwise
from praxis_cudnn_attn.attention.backends.triton import launch
from praxis_cudnn_attn.attention.masks.analysis import analyse
from praxis_cudnn_attn.attention.tuning import file
from praxis_cudnn_attn.attention.tuning.file import Tiling
from praxis_cudnn_attn.tools.bench.workloads import WORKLOADS
from praxis_cudnn_attn.tools.cli import main
from praxis_cudnn_attn.tools.tune import calls, findings, output, tuner
from praxis_cudnn_attn.tools.tune.trials import Trial
from tests.support import plain, samples

REHEARSAL = ["tune", "--emulate=h100", "--workload=kernel-web-8k"]


def small_calls(**options):
    mask = Mask(causal=True, segment_ids=samples.PACKED)
    x = plain.operands(2, 48, 2, 16, kv_heads=1)
    with selection.recording() as choices:
        jax.eval_shape(lambda: dot_product_attention(*x, mask=mask, logit_cap=2.0, **options))
    return calls.Calls(["layer"], choices["dot_product_attention"], [mask])


@pytest.fixture
def card(monkeypatch):
    """Replaces the trials with a card whose best tiles have half the built-in ones' step."""

    class Card:
        times = {"auto": 4, "cudnn": 4, "triton": 5, "blockwise": 20, "stock": 30}
        on_trial = staticmethod(lambda program, tiling: None)

        def __init__(self, traced_calls):
            self.calls = traced_calls
            self.built_in = traced_calls.choice.route.tuned.tilings

        def backend_seconds(self, route):
            name = route.problem.options.backend
            is_tuned = route.tuned.tilings != self.built_in
            return self.times[name] * (0.5 if is_tuned else 1) / 1000

        def program_seconds(self, route, program):
            tiling = getattr(route.tuned.tilings, program)
            self.on_trial(program, tiling)
            best = max(getattr(self.built_in, program).step // 2, 16)
            return 1 + abs(math.log2(tiling.step / best))

    monkeypatch.setattr(tuner, "Trial", Card)
    monkeypatch.setattr(tuner, "_add_counts", lambda *_: None)
    return Card


def choice_for(workload="kernel-web-8k"):
    with testing.emulated_cudnn("h100"):
        return calls.from_workload(WORKLOADS[workload]).choice


@pytest.mark.long
def test_without_a_gpu_it_counts_on_one_device_s_share(capsys):
    flags = ["--fdl_config=tests.support.experiments.Dense", "--fdl.MAX_SEQ_LEN=512"]
    assert main(["tune", *flags, "--batches=2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    rows = {row["backend"]: row for row in report["rows"]}
    assert "nothing was timed" in report["method"]
    assert list(rows) == ["auto", "triton", "blockwise", "stock"]  # the model is float32
    assert rows["auto"]["reaches"] == ["triton", "triton"]
    assert 1 < rows["triton"]["logits_over_need"] < rows["stock"]["logits_over_need"] / 2
    assert (rows["auto"]["milliseconds"], report["config_line"]) == (None, None)


@pytest.mark.long
def test_an_experiment_with_no_mesh_is_watched_although_its_trace_is_cached(capsys):
    assert main(["tune", "--exp=praxis_cudnn_attn.demo.TinyLm"]) == 0
    assert "reaches triton" in capsys.readouterr().out


@pytest.mark.long
def test_a_workload_needs_no_pax(tmp_path):
    out = tmp_path / "tuning.json"
    code = (
        "import sys;"
        "sys.modules.update(dict.fromkeys(['praxis', 'paxml', 'tensorflow', 'fiddle']));"
        "from praxis_cudnn_attn.tools.cli import main; sys.exit(main())"
    )
    flags = ["--emulate=h100", "--workload=cpu-web-4k", f"--out={out}", "--seconds=1"]
    run = subprocess.run(
        [sys.executable, "-c", code, "tune", *flags], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "are not speeds" in run.stdout
    assert "the time ran out" in run.stdout
    written = file.read(out)
    assert written.emulated
    assert written.orders == ()  # one backend's time ranks nothing
    assert f"jax {jax.__version__}" in written.tiles[0].source


def test_a_step_of_decoding_gets_an_entry_of_its_own(card, tmp_path):
    out = tmp_path / "tuning.json"
    assert main(["tune", "--emulate=h100", "--workload=decode-full-32k", f"--out={out}"]) == 0
    written = file.read(out)
    step = choice_for("decode-full-32k")
    tuned = tuning.set_by([written], step.problem).tilings
    built_in = step.route.tuned.tilings
    assert tuned.forward != built_in.forward
    assert tuned[1:] == built_in[1:]
    training = choice_for("kernel-causal-32k").problem
    assert tuning.set_by([written], training) == tuning.Tuned()


def test_a_backend_is_timed_only_if_it_is_right(monkeypatch, fresh_traces):
    def rows():
        groups = findings.group_calls([small_calls()])
        return {row.backend: row for row in tuner.Tuner(math.inf).run(groups)}

    assert all(row.milliseconds and not row.problem for row in rows().values())
    kernel = blockwise._kernel

    def without_ids(share):
        mask = Mask(causal=True)
        return kernel(share._replace(mask=mask, analysis=analyse(mask, share.operands.extent)))

    monkeypatch.setattr(blockwise, "_kernel", without_ids)
    jax.clear_caches()
    faulty = rows()
    assert faulty["blockwise"].milliseconds is None
    assert faulty["blockwise"].problem.startswith("wrong result")
    assert faulty["stock"].milliseconds


def test_a_tiling_is_timed_only_if_it_is_right(monkeypatch, fresh_traces):
    real = launch.launch

    def faulty(*args, tiling, **options):  # of the forward pass, only the log-sum-exp
        *others, last = real(*args, tiling=tiling, **options)
        return [*others, last * 1.1 if tiling.stages == 7 else last]

    monkeypatch.setattr(launch, "launch", faulty)
    with testing.emulated_cudnn("h100"):
        trial = Trial(small_calls(dropout_rate=0.25, dropout_key=jax.random.key(0)))
        right = trial.calls.choice.route.tuned.tilings
        assert trial.program_seconds(trial.calls.choice_for("triton").route, "forward") > 0
        for program, tiling in right._asdict().items():
            tuned = tuning.Tuned(right._replace(**{program: tiling._replace(stages=7)}))
            with pytest.raises(ValueError, match="wrong result"):
                trial.program_seconds(trial.calls.choice_for("triton", tuned).route, program)


def test_a_second_run_starts_from_the_first_one_s_best():
    built_in, earlier = Tiling(64, 64, 4, 2), Tiling(128, 64, 8, 2)
    first, second = (tuner.candidate_tilings(built_in, start) for start in (built_in, earlier))
    assert len(set(first)) == len(first) < 10
    assert earlier in first
    assert second[:2] == [built_in, earlier]
    assert Tiling(128, 32, 8, 2) in set(second) - set(first)


def test_a_job_uses_what_was_found(card, tmp_path, monkeypatch):
    out = tmp_path / "tuning.json"
    before = choice_for()
    monkeypatch.setenv(tuning.SETTING, str(out))  # it does not exist yet
    assert main([*REHEARSAL, f"--out={out}"]) == 0
    after, longer = choice_for(), choice_for("kernel-web-16k")
    assert (before.backend, after.backend) == ("cudnn", "triton")
    assert not {"blockwise", "stock"} & set(after.route.tuned.order)
    tuned, built_in = after.route.tuned.tilings, before.route.tuned.tilings
    assert [tiling.step for tiling in tuned] == [max(tiling.step // 2, 16) for tiling in built_in]
    assert longer.route.tuned.tilings == tuned
    assert "try triton" not in longer.route.tuned.notice


def test_a_tiling_that_does_not_fit_is_skipped(card, capsys):
    start = choice_for().route.tuned.tilings

    def launch_fails(program, tiling):
        if tiling.stages > getattr(start, program).stages:
            raise jax.errors.JaxRuntimeError(
                "INVALID_ARGUMENT: Shared memory requested (294912 b) exceeds device resources"
            )

    card.on_trial = staticmethod(launch_fails)
    assert main(REHEARSAL) == 0
    out = capsys.readouterr().out
    assert out.count("skipped: it needs more shared memory") == 3
    assert "with the best tiles" in out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_best_so_far_is_kept_if_it_is_stopped(card, tmp_path, capsys, number):
    out = tmp_path / "tuning.json"
    start = choice_for().route.tuned.tilings

    def stop(program, tiling):
        if program == "forward" and tiling.step < start.forward.step:
            signal.raise_signal(number)

    card.on_trial = staticmethod(stop)
    assert main([*REHEARSAL, f"--out={out}"]) == 128 + number
    assert f"Stopped by {number.name}" in capsys.readouterr().out
    assert file.read(out).tiles[0].value.forward.step == start.forward.step // 2
    assert os.listdir(tmp_path) == [out.name]


def test_a_later_run_adds_to_the_file_and_a_short_one_loses_nothing(card, tmp_path):
    out = tmp_path / "tuning.json"
    assert main([*REHEARSAL, f"--out={out}"]) == 0
    first = file.read(out)
    card.on_trial = staticmethod(lambda *_: signal.raise_signal(signal.SIGINT))
    assert main([*REHEARSAL, f"--out={out}"]) == 130
    assert file.read(out).tiles == first.tiles
    card.on_trial = staticmethod(lambda *_: None)
    assert main([*REHEARSAL, "--workload=kernel-cappedweb-8k", f"--out={out}"]) == 0
    assert [entry.when["cap"] for entry in file.read(out).tiles] == [True, False, False, True]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({}, f"Set {tuning.SETTING}=a.json. The attention that was timed then takes 2.5 ms, down"),
        ({"triton": 10}, "Change nothing"),
        ({"stock": 1}, "Put `CUDNN_ATTENTION_BACKEND = 'stock'` in the experiment, if it has"),
    ],
)
def test_the_recommendation(card, times, expected):
    card.times |= times
    with testing.emulated_cudnn("h100"):
        groups = findings.group_calls([calls.from_workload(WORKLOADS["kernel-web-8k"])])
        list(tuner.Tuner(math.inf).run(groups))
        assert output.advice_after_timing(groups, "a.json").startswith(expected)


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        (["tune"], "", "Name either an experiment"),
        (["tune", "--workload=kernel-web-8k"], "", "--out needs an NVIDIA GPU"),
        ([*REHEARSAL, "--workload=layer-web-32k-x2"], "", "a workload for one device"),
        (REHEARSAL, "my notes", "is not a tuning file"),
        (REHEARSAL, '{"version": 1, "chip": "H100", "capabilities": ["9.0"]}', "results for H100"),
    ],
)
def test_bad_input_leaves_the_file_alone(tmp_path, capsys, flags, text, message):
    out = tmp_path / "tuning.json"
    out.write_text(text)
    assert main([*flags, f"--out={out}"]) == 1
    assert message in capsys.readouterr().err
    assert out.read_text() == text
