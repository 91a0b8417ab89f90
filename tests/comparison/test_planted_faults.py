"""The manual's own parity tests fail on each kind of fault, and pass a sound kernel on any seed."""

import numpy as np
import pytest

from praxis_cudnn_attn import testing
from praxis_cudnn_attn.comparison import configs
from praxis_cudnn_attn.layers import steps
from praxis_cudnn_attn.simulation import cudnn_graph
from tests.support.manual import PAGES, ROOT, blocks

MODEL, FUNCTION = "test_the_pax_model", "test_the_plain_function"


def run_from_the_manual(test):
    names = {}
    exec(*blocks(PAGES[ROOT / "docs/testing.md"], "python"), names)
    with testing.emulated_cudnn("h100"):  # as its fixture does
        names[test]()


def in_the_graph(change):
    """Returns a function that plants a fault, by changing each graph that the emulator runs."""

    def plant(monkeypatch):
        right = cudnn_graph.run

        def wrong(graph, buffers):
            change(graph)
            right(graph, buffers)

        monkeypatch.setattr(cudnn_graph, "run", wrong)

    return plant


def ignore_the_cap(graph):
    graph["constants"] |= {"cap": 1e6, "one_over_cap": 1e-6}


def raise_the_scale_by_5_percent(graph):
    graph["scale"] *= 1.05


def widen_the_window_by_one_key(graph):
    band = graph["score"][-1]
    if "window" in band:
        band["window"] += 1


def forget_the_cap_s_derivative(graph):
    graph.pop("score_gradient", None)


def start_each_document_s_keys_one_early(monkeypatch):
    right = cudnn_graph._Tensors._places

    def wrong(tensors, name, sequence, length):
        places = right(tensors, name, sequence, length)
        tensor = tensors.named[name]
        if name in ("key", "value") and "offsets" in tensor:
            places[:, 0] = np.maximum(places[:, 0] - tensor["stride"][2], 0)
        return places

    monkeypatch.setattr(cudnn_graph._Tensors, "_places", wrong)


def lower_the_keys_gradient_by_a_tenth(monkeypatch):
    right = cudnn_graph._Tensors.write

    def wrong(tensors, name, sequence, length, rows):
        right(tensors, name, sequence, length, rows * (0.9 if name == "d_key" else 1))

    monkeypatch.setattr(cudnn_graph._Tensors, "write", wrong)


def ignore_the_cap_in_a_step(monkeypatch):
    right = steps.Formula.from_arguments

    class WithoutTheCap:
        @staticmethod
        def from_arguments(scale, _, *others, **flags):
            return right(scale, None, *others, **flags)

    monkeypatch.setattr(steps, "Formula", WithoutTheCap)


FAULTS = {
    "ignored cap": in_the_graph(ignore_the_cap),
    "scale": in_the_graph(raise_the_scale_by_5_percent),
    "window": in_the_graph(widen_the_window_by_one_key),
    "documents": start_each_document_s_keys_one_early,
    "cap's gradient": in_the_graph(forget_the_cap_s_derivative),
    "keys' gradient": lower_the_keys_gradient_by_a_tenth,
}


@pytest.mark.long(but=["ignored cap", FUNCTION])
@pytest.mark.parametrize("test", [MODEL, FUNCTION])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_kernel_fails(fault, test, monkeypatch):
    FAULTS[fault](monkeypatch)
    with pytest.raises(AssertionError, match=r"(?s)attention of cudnn.* differs from .* is off by"):
        run_from_the_manual(test)


@pytest.mark.long
def test_a_fault_in_a_step_fails(monkeypatch):
    ignore_the_cap_in_a_step(monkeypatch)
    with pytest.raises(AssertionError, match="In decoding, the output of extend_step is off by"):
        run_from_the_manual(MODEL)


@pytest.mark.long
@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_a_sound_kernel_passes_on_other_seeds(seed, monkeypatch):
    monkeypatch.setattr(configs, "_SEED", seed)
    run_from_the_manual(MODEL)
