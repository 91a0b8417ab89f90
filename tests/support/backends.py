"""The backends that the conformance suite runs on."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import pytest

from praxis_cudnn_attn import testing
from praxis_cudnn_attn.simulation import compile_only as devices


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    dtype: type
    chip: str | None = None  # emulated, if set
    cudnn_version: int | None = None  # if not the pinned one

    def __str__(self):
        if self.cudnn_version:
            return f"{self.name}-{self.cudnn_version}"
        return f"{self.name}-{self.chip or jnp.dtype(self.dtype).name}"

    def absent(self):
        if self.name != "mosaic":
            return None
        if jax.__version_info__ < (0, 12):
            return "the tokamax that runs on this JAX has a race"
        capability = devices.current_target().capability
        if not self.chip and capability != (8, 0) and capability[0] not in (9, 10):
            return "Mosaic needs an A100, Hopper or Blackwell"
        return None

    @contextlib.contextmanager
    def in_force(self):
        with contextlib.ExitStack() as stack:
            if self.chip:
                on_tpu = self.chip == "v6e"
                stack.enter_context(
                    testing.emulated_tpu() if on_tpu else testing.emulated_cudnn(self.chip)
                )
            if self.cudnn_version:
                older = dataclasses.replace(
                    devices.current_target(), cudnn_version=self.cudnn_version
                )
                stack.enter_context(devices.acting_as(older))
            yield


needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Mosaic needs JAX 0.12")

_PORTABLE = [Backend("blockwise", jnp.float32), Backend("blockwise", jnp.bfloat16)]
EMULATED = [
    Backend("cudnn", jnp.bfloat16, "h100"),
    Backend("cudnn", jnp.bfloat16, "a100", cudnn_version=91900),  # too old to pack
    Backend("mosaic", jnp.bfloat16, "h100"),
    Backend("splash", jnp.float32, "v6e"),
    *_PORTABLE,
]
REAL = [Backend("cudnn", jnp.bfloat16), Backend("mosaic", jnp.bfloat16), *_PORTABLE]
ON_REQUEST = [Backend("mosaic", jnp.bfloat16, "b200"), Backend("cudnn", jnp.bfloat16, "a100")]


def select(names, *, real):
    """A bare name stands for that backend's first row in the table, and None for all rows."""
    rows = REAL if real else EMULATED
    if names is None:
        return rows
    by_name = {row.name: row for row in reversed(rows)}
    by_name |= {str(row): row for row in rows + ([] if real else ON_REQUEST)}
    return [by_name[name] for name in names if name in by_name]


def only(*names):
    """Limits a test to these backends."""

    def mark(test):
        test.backends = names
        return test

    return mark
