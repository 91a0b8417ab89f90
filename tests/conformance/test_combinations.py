"""Every two features meet on Triton and on each form of cuDNN, and every three on Triton."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import pytest
from covertable.evaluate import evaluate

from praxis_cudnn_attn.attention import selection, tuning
from praxis_cudnn_attn.attention.backends.triton import call as triton_call
from praxis_cudnn_attn.attention.functions import guard
from praxis_cudnn_attn.attention.tuning import file
from praxis_cudnn_attn.attention.tuning.file import Tiling
from praxis_cudnn_attn.simulation import cudnn as cudnn_emulator
from praxis_cudnn_attn.simulation import cudnn_graph
from praxis_cudnn_attn.simulation import triton as triton_emulator
from tests.support import features
from tests.support.backends import Backend
from tests.support.combined import Call

FORMS = ["triton", "triton serving", "blockwise serving", *features.CUDNN_FORMS]


@pytest.fixture(scope="module")
def kernels_run():
    """Gives the set of emulated kernels that have really run, and not only been compiled."""
    names = set()
    run_graph, interpret = cudnn_graph.run, triton_emulator.interpret
    forward = cudnn_emulator._forward

    def noting_a_graph(graph, buffers):
        is_packed = any("offsets" in tensor for tensor in graph["tensors"])
        names.add("packed" if is_packed else "rows")
        run_graph(graph, buffers)

    def noting_triton(*arguments):
        names.add("triton")
        return interpret(*arguments)

    def noting_jax_s_call(query, *rest, **settings):
        def note(query):
            names.add("bias" if settings["variadic_args"][0] else "rows")
            return query

        return forward(jax.pure_callback(note, query, query), *rest, **settings)

    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cudnn_graph, "run", noting_a_graph)
        patch.setattr(triton_emulator, "interpret", noting_triton)
        patch.setattr(cudnn_emulator, "_forward", noting_jax_s_call)
        yield names
    cudnn_emulator.register()
    jax.clear_caches()


@pytest.fixture
def check(request, monkeypatch, tmp_path_factory, kernels_run):
    """Gives a function that checks one case of a form, and which of cuDNN's kernels it ran."""
    is_real = request.config.getoption("gpu")
    if not is_real:  # so that short rows have several tiles
        tilings = file.Tilings(Tiling(32, 16, 4, 1), *[Tiling(32, 32, 4, 1)] * 2)
        entry = file.Entry({"decoding": [False, True]}, tilings, "Small tiles.")
        path = tmp_path_factory.getbasetemp() / "small_tiles.json"
        path.write_text(file.as_text(file.TuningFile("any", (), tiles=(entry,))))
        monkeypatch.setenv(tuning.SETTING, str(path))

    def run(form, case):
        name = "cudnn" if form in features.CUDNN_FORMS else form.split()[0]
        backend = Backend(name, None, None if is_real else "h100")
        kernels_run.clear()
        with backend.in_force(), selection.recording():
            Call(case, backend=name).check()
        if name == "cudnn" and not is_real:  # only the emulators can be watched
            # A step of a ring may find a single document in its share of a row, or none at all.
            others = {"rows", "triton"} if case["mesh"] == "ring" else set()
            wanted = features.CUDNN_KERNELS[form]
            assert wanted in kernels_run
            assert kernels_run <= {wanted, *others}

    return run


def pairs_for(form):
    """Yields a form's cases. Those that `auto` never runs on a GPU are mostly in the long tier."""
    for case in features.cases(form, 2):
        needs_cudnn_by_name = form == "MaskAsBias"
        is_long = form.startswith("blockwise") or (needs_cudnn_by_name and case["mesh"])
        marks = [pytest.mark.long] if is_long else []
        yield pytest.param(form, case, id=f"{form}: {features.name_of(case)}", marks=marks)


@pytest.mark.parametrize(("form", "case"), [pair for form in FORMS for pair in pairs_for(form)])
def test_every_two_features(check, form, case):
    check(form, case)


@pytest.mark.long
@pytest.mark.parametrize("part", range(12))
@pytest.mark.parametrize("form", FORMS[:2])
def test_every_three_features(check, form, part, subtests, fresh_traces):
    """They are made here, since that would slow every collection of the tests."""
    for case in features.cases(form, 3)[part::12]:
        with subtests.test(features.name_of(case)):
            check(form, case)


@pytest.mark.parametrize("form", FORMS)
def test_no_pair_is_left_out(form):
    values, constraints = features.limits(form)
    met = set()
    for case in features.cases(form):
        met.update(itertools.combinations(case.items(), 2))
    fixed = {name: choices[0] for name, choices in values.items() if len(choices) == 1}

    for first, second in itertools.combinations(features.FEATURES, 2):
        for first_value, second_value in itertools.product(values[first], values[second]):
            pair = (first, first_value), (second, second_value)
            known = fixed | dict(pair)
            is_possible = all(evaluate(rule, known) is not False for rule in constraints)
            assert pair in met or not is_possible, pair


# Each of these plants a fault. It returns a form, and a test for the cases that may show the fault.
def a_bias_s_gradient_draws_its_own_noise(patch):
    run = triton_call.Call.run

    def reseeded(call, name, *arguments, **options):
        if name in ("bias_gradient", "term_gradient"):  # they do not stack the heads
            later_heads = jnp.arange(call.operands.seeds.shape[1], dtype=jnp.uint32) % 2
            seeds = call.operands.seeds + later_heads[:, None]
            call = dataclasses.replace(call, operands=call.operands._replace(seeds=seeds))
        return run(call, name, *arguments, **options)

    patch.setattr(triton_call.Call, "run", reseeded)
    return (
        "triton",
        lambda has: has["dropout"] and has["bias"] and has["group"] > 1,
    )


def only_a_step_of_decoding_asks_its_queries(patch):
    patch.setattr(triton_call.Call, "_unused_from", "ranges")
    return "triton", lambda has: has["unused slots"] == "NaN" and has["mask_mod"]


def terms_are_not_guarded(patch):
    patch.setattr(guard, "is_needed", lambda _: False)
    return "triton", lambda has: has["score_mod"] == "NaN if hidden"


def cudnn_is_sent_the_unused_slots(patch):
    patch.setattr("praxis_cudnn_attn.attention.types.Operands.without_keys", lambda x, _: x)
    return "Bias", lambda has: has["unused slots"] == "NaN"


def a_query_with_only_a_sink_gets_the_mean(patch):
    patch.setattr("praxis_cudnn_attn.attention.vjp.gives_nothing", lambda lse, _: lse.peak < -1e30)
    return "Packed", lambda has: has["sinks"] and has["q_padding"]


@pytest.mark.long(but=["unused_slots"])
@pytest.mark.parametrize(
    "plant",
    [
        a_bias_s_gradient_draws_its_own_noise,
        only_a_step_of_decoding_asks_its_queries,
        terms_are_not_guarded,
        cudnn_is_sent_the_unused_slots,
        a_query_with_only_a_sink_gets_the_mean,
    ],
)
def test_the_pairs_catch_a_planted_fault(plant, check, monkeypatch, fresh_traces):
    form, may_show = plant(monkeypatch)
    with pytest.raises(AssertionError, match="is off by"):  # noqa: PT012
        for case in filter(may_show, features.cases(form)):
            check(form, case)
