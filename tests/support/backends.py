"""The backends that the conformance suite runs on. They come from the package's registry.

A test that takes `backend` runs on every variant of every backend, unless it is marked with
`only` or `each`.
"""

import contextlib
import dataclasses
import functools
import importlib.metadata

import jax.numpy as jnp
import pytest

from praxis_cudnn_attn import Mask
from praxis_cudnn_attn.attention import backend_list
from praxis_cudnn_attn.attention import backends as registry
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.attention.types import Problem
from praxis_cudnn_attn.simulation import targets

needs_triton_on_b200 = pytest.mark.skipif(
    importlib.metadata.version("triton").startswith("3.6"), reason="it has a race on Blackwell"
)

_EMULATED_ON = {"cuda": "h100", "tpu": "v6e", None: None}


@dataclasses.dataclass(frozen=True)
class Backend:
    """A variant of a backend: its name, a dtype and a chip. Its string is part of a test's id."""

    name: str
    dtype: type
    chip: str | None = None  # emulated, if set
    cudnn_version: int | None = None  # if not the pinned one

    def __str__(self):
        dtype = jnp.dtype(self.dtype).name
        parts = self.name, dtype, self.chip, self.cudnn_version
        return "-".join(str(part) for part in parts if part)

    def skip_reason(self):
        """Returns why this backend's device is absent, or None. Any other refusal fails a test."""
        if self.chip or self.name == "auto":
            return None
        problem = Problem(current_target(), 1, 128, 128, 1, 1, 64, jnp.dtype(self.dtype), Mask())
        for refusal in registry.get(self.name).refusals(problem):
            if refusal.about == "device":
                return refusal.reason
        return None

    def in_force(self):
        """Returns a context in which the chip is emulated, if there is one."""
        if not self.chip:
            return contextlib.nullcontext()
        return targets.simulated(self.chip, "emulated", self.cudnn_version).in_force()


def _variants(name):
    """Returns a backend's variants. float32 comes first, since it shows the smallest faults."""
    backend = registry.get(name)
    chip = _EMULATED_ON[backend.platform]
    dtypes = backend.dtypes or ("float32", "bfloat16")
    return [
        Backend(name, getattr(jnp, dtype), chip)
        for dtype in ("float32", "bfloat16")
        if dtype in dtypes
    ]


@functools.cache
def variants():
    """Returns the variants that a test runs on if it does not choose."""
    named = (variant for name in backend_list.NAMES for variant in _variants(name))
    return [*named, Backend("auto", jnp.bfloat16, "h100")]


# A test runs on these only if it names them.
ON_REQUEST = [Backend("cudnn", jnp.bfloat16, "a100"), Backend("triton", jnp.float32, "a100")]


def select(names, *, real):
    """Returns the variants that have these names, or all of them if `names` is None.

    A backend's bare name stands for its first variant. With `real`, no chip is emulated, and the
    TPU's variants are left out.
    """
    by_name = {variant.name: variant for variant in reversed(variants())}
    by_name |= {str(variant): variant for variant in variants() + ON_REQUEST}
    unknown = set(names or ()) - set(by_name)
    if unknown:
        raise ValueError(f"No backend {min(unknown)!r}. Choose from: {', '.join(by_name)}.")
    chosen = variants() if names is None else [by_name[name] for name in names]
    if not real:
        return chosen
    on_this_gpu = (
        Backend(variant.name, variant.dtype) for variant in chosen if variant.chip != "v6e"
    )
    return list(dict.fromkeys(on_this_gpu))


def only(*names):
    """Limits a test to these backends or variants. A name that is neither is an error."""

    def mark(test):
        test.backends = names
        return test

    return mark


def each(*features, fused=False, also=()):
    """Runs a test on the first variant of each backend that declares these features.

    `fused` leaves out the backends that are not fused, and `also` names more variants.
    """
    names = (
        name
        for name, backend in registry.every().items()
        if backend.features >= set(features) and (backend.is_fused or not fused)
    )
    known = set().union(*(backend.features for backend in registry.every().values()))
    assert known >= set(features), f"No backend has all of {features}."
    return only(*names, *also)
