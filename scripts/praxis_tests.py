"""Runs the tests that ship in Praxis's wheel, with this package's classes swapped in.

Attention stays in float32, so it runs on the blockwise backend, at every length. A test that
fails is run again on stock Praxis, where some fail too on current JAX.
"""

import collections
import contextlib
import importlib
import random
import sys
import unittest
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import jax
from absl import flags, logging
from praxis import pax_fiddle

from praxis_cudnn_attn.attention import preferences, selection
from praxis_cudnn_attn.layers import conversion

MODULES = (
    "attentions_test",
    "conformers_test",
    "grouped_query_attention_test",
    "multi_query_attention_test",
    "transformers_test",
    "transformer_models_test",
    "transformer_models_encoder_decoder_test",
)
# One test, on all 512 settings of nine switches, which would take three hours.
SAMPLE_SIZES = {"transformer_models_encoder_decoder_test": 128}
REGRESSION = "FAIL ONLY WHEN FUSED"


@contextlib.contextmanager
def fusing(module: ModuleType) -> Iterator[None]:
    """Makes the test module fuse each config that it instantiates."""

    def instantiate(config: Any, **fields: Any) -> Any:
        return pax_fiddle.instantiate(conversion.fuse(config, {}).config, **fields)

    # Each module has one way to build its layers.
    if hasattr(module, "instantiate"):
        patch = mock.patch.object(module, "instantiate", instantiate)
    else:
        patch = mock.patch.object(pax_fiddle.Config, "Instantiate", instantiate)
    with patch, mock.patch.object(preferences, "_SHORT_ON_CPU", 0):
        yield


def failure(test: unittest.TestCase) -> str | None:
    """Runs a fresh copy of the test, and returns its traceback, or None if it passes."""
    result = unittest.TestResult()
    unittest.TestSuite([type(test)(test._testMethodName)]).run(result)
    return next((trace for _, trace in result.errors + result.failures), None)


def outcome(module: ModuleType, test: unittest.TestCase) -> str:
    """Runs a test fused and, if it fails, on stock Praxis too. Returns the outcome in words."""
    with fusing(module), selection.recording() as choices:
        trace = failure(test)
    if trace is None:
        fused = any(choice.is_fused for choice in choices.values())
        return "pass, fused" if fused else "pass, with no fused call"
    if failure(test) is not None:
        return "fail on stock too"
    if "UnavailableProbabilities" in trace or "probabilities are not available" in trace:
        return "read the probabilities"
    print(f"{test.id()}\n{trace}", flush=True)
    return REGRESSION


def cases(suite: Any) -> Iterator[unittest.TestCase]:
    """Yields the tests of a suite, and of the suites in it."""
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from cases(test)
        else:
            yield test


def main(names: list[str]) -> int:
    """Runs the test modules of these names, or all. Returns 1 if a test fails only when fused."""
    flags.FLAGS.mark_as_parsed()
    logging.set_verbosity(logging.ERROR)
    regressions = 0
    for name in names or MODULES:
        module = importlib.import_module(f"praxis.layers.{name}")
        counts: collections.Counter[str] = collections.Counter()
        tests = list(cases(unittest.defaultTestLoader.loadTestsFromModule(module)))
        if name in SAMPLE_SIZES:
            tests = random.Random(0).sample(tests, SAMPLE_SIZES[name])
        for number, test in enumerate(tests):
            counts[outcome(module, test)] += 1
            if number % 40 == 39:
                jax.clear_caches()  # thousands of programs would exhaust the process's mappings
        summary = "; ".join(f"{count} {words}" for words, count in counts.items())
        print(f"{name}: {summary}", flush=True)
        regressions += counts[REGRESSION]
    return int(regressions > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
