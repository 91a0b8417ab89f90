"""Runs JAX's or Flax's own attention tests, with this package's function in the place of theirs.

    python -m scripts.upstream_tests JAX/tests/nn_test.py -k DotProductAttention
    python -m scripts.upstream_tests FLAX/tests/linen/linen_attention_test.py
    python -m scripts.upstream_tests FLAX/tests/nnx/nn/attention_test.py

The paths are in checkouts of those projects. JAX's tests run on an emulated H100, since a third of
them ask for cuDNN. Flax's run on `blockwise`, which `auto` would pass over at such short lengths.
BACKEND names another backend. At the end it says how many tests were fused.

Where JAX's tests compare two implementations, both are ours. A few tests fail, since they expect
Flax's wording of an error, its dropout draws, or cuDNN where `auto` prefers Triton.
"""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Iterator
from typing import Any

import jax
import pytest
from flax import linen, nnx

from praxis_cudnn_attn import attention_fn, dot_product_attention, testing
from praxis_cudnn_attn.attention import selection


def _with_backend(function: Any, usual: str) -> Any:
    """Wraps one of our functions, so that it runs on BACKEND if that is set, or else on `usual`.

    Queries of 64 bits are left to `auto`.
    """

    @functools.wraps(function)
    def call(query: Any, *args: Any, **kwargs: Any) -> Any:
        backend = "auto" if query.dtype.itemsize > 4 else os.environ.get("BACKEND", usual)
        result = function(query, *args, backend=backend, **kwargs)
        # Our residual is float32, and JAX's tests give it a gradient of the queries' dtype.
        if isinstance(result, tuple):
            return result[0], result[1].astype(query.dtype)
        return result

    return call


class Swap:
    """A pytest plugin that swaps our function in for each test, and counts the fused tests."""

    def __init__(self, in_flax: bool) -> None:
        self._in_flax = in_flax
        self._was_fused = False  # whether the current test has made a fused call
        self._passed = 0
        self._passed_fused = 0

    @pytest.fixture(autouse=True)
    def _swapped(
        self, monkeypatch: pytest.MonkeyPatch, request: pytest.FixtureRequest
    ) -> Iterator[None]:
        self._was_fused = False
        with contextlib.ExitStack() as stack:
            if self._in_flax:
                _swap_in_flax(monkeypatch)
            else:
                _swap_in_jax(monkeypatch, request.module)
                stack.enter_context(testing.emulated_cudnn())
            stack.enter_context(selection.watching(self._watch))
            yield

    def _watch(self, _: str, choice: selection.Choice, __: Any) -> None:
        self._was_fused |= choice.is_fused

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed:
            self._passed += 1
            if self._was_fused:
                self._passed_fused += 1

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(
            f"{self._passed_fused} of {self._passed} that passed were fused."
        )


def _swap_in_jax(patch: pytest.MonkeyPatch, tests: Any) -> None:
    """Replaces JAX's function, and makes the module `tests` believe that it runs on a GPU."""

    def calls_cudnn(function: Any, *args: Any, **kwargs: Any) -> bool:
        # Theirs reads the lowered program, in which the emulator has replaced cuDNN's name.
        program = str(jax.make_jaxpr(function)(*args, **kwargs))
        return any(f"dot_product_attention_{side}" in program for side in ("fwd", "bwd"))

    patch.setattr(jax.nn, "dot_product_attention", _with_backend(dot_product_attention, "auto"))
    patch.setattr(tests, "_check_cudnn_backend", calls_cudnn)
    patch.setattr(tests.jtu, "is_device_cuda", lambda: True)
    patch.setattr(tests.jtu, "is_cuda_compute_capability_at_least", lambda _: True)
    patch.setattr(tests.jtu, "is_cuda_version_at_least", lambda *_: False)  # they skip CUDA 13


def _swap_in_flax(patch: pytest.MonkeyPatch) -> None:
    """Replaces Flax's two functions, in their modules and as the defaults of its layers."""
    ours = _with_backend(attention_fn, "blockwise")
    theirs = linen.dot_product_attention, nnx.dot_product_attention
    for module in (linen, nnx):
        patch.setattr(module, "dot_product_attention", ours)
    for cls in (
        linen.MultiHeadDotProductAttention,
        linen.MultiHeadAttention,
        linen.SelfAttention,
        nnx.MultiHeadAttention,
    ):
        _replace_default(patch, cls, theirs, ours)


def _replace_default(
    patch: pytest.MonkeyPatch, cls: Any, theirs: tuple[Any, ...], ours: Any
) -> None:
    """Makes `ours` the default of each argument of `cls` whose default is one of `theirs`."""
    init = inspect.unwrap(cls.__init__)

    def swapped(value: Any) -> Any:
        return ours if any(value is function for function in theirs) else value

    if init.__defaults__:
        patch.setattr(init, "__defaults__", tuple(map(swapped, init.__defaults__)))
    keywords = {name: swapped(value) for name, value in (init.__kwdefaults__ or {}).items()}
    patch.setattr(init, "__kwdefaults__", keywords)


if __name__ == "__main__":
    arguments = sys.argv[1:]
    in_jax = any("nn_test" in argument for argument in arguments)
    sys.exit(pytest.main(arguments, plugins=[Swap(in_flax=not in_jax)]))
