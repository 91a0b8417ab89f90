"""A script that uses the plain function in every way, and prints what that changed elsewhere."""

import importlib
import json
import logging
import os
import sys
import tempfile
import types
import warnings

import jax
import jax.numpy as jnp


def state(modules):
    """Returns the environment, the settings, and the functions and classes of these modules."""
    snapshot = {f"os.environ.{name}": value for name, value in os.environ.items()}
    snapshot |= {f"jax.config.{name}": value for name, value in jax.config.values.items()}
    for logger in (logging.getLogger(), logging.getLogger("jax")):
        snapshot[f"logging.{logger.name}"] = repr((logger.level, logger.handlers, logger.filters))
    snapshot["warnings.filters"] = repr(warnings.filters)
    for module in modules:
        for name, value in vars(module).items():
            if callable(value) and not isinstance(value, types.ModuleType):
                snapshot[f"{module.__name__}.{name}"] = id(value), value
    return snapshot


def use():
    """Uses the plain function in one way after another, and yields a name after each."""
    from praxis_cudnn_attn import Mask, dot_product_attention, testing

    def loss(x, backend):
        mask = Mask(causal=True, segment_ids=jnp.arange(128)[None] // 50)
        return dot_product_attention(x, x, x, mask=mask, backend=backend).sum()

    def trace(backend):
        jax.eval_shape(jax.grad(lambda x: loss(x, backend)), x)

    x = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.bfloat16)
    trace("blockwise")
    yield "on a CPU"
    with testing.emulated_cudnn():
        trace("auto")
    yield "on a GPU"
    with tempfile.TemporaryDirectory() as folder:
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.clear_caches()
        trace("blockwise")
        jax.config.update("jax_compilation_cache_dir", None)
    yield "with a compilation cache"


def differences(before, after):
    """Returns the names whose values differ between two results of `state`."""
    same = {name for name in before.keys() & after if before[name] == after[name]}
    # A library that has been imported since may define settings of its own.
    new_settings = {name for name in after.keys() - before if name.startswith("jax.config.")}
    return sorted((before.keys() | after) - same - new_settings)


if __name__ == "__main__":
    jax.devices()
    importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
    watched = [
        module for name, module in sys.modules.items() if name.split(".")[0] in ("jax", "numpy")
    ]
    changes = {}
    before = state(watched)
    for way in use():
        after = state(watched)
        changes[way] = differences(before, after)
        before = after
    changes["loaded"] = sorted({"praxis", "paxml", "tensorflow"} & sys.modules.keys())
    print(json.dumps(changes))
