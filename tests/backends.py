"""The backends that the conformance suite runs on."""

import contextlib
import dataclasses

import jax.numpy as jnp

from praxis_cudnn_attn import devices, testing


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    dtype: type
    chip: str | None = None  # emulated, if set

    def __str__(self):
        return f"{self.name}-{self.chip or jnp.dtype(self.dtype).name}"

    def absent(self):
        real_mosaic = self.name == "mosaic" and not self.chip
        if real_mosaic and devices.current_target().capability[0] not in (9, 10):
            return "Mosaic needs Hopper or Blackwell"
        return None

    def in_force(self):
        if self.chip == "v6e":
            return testing.emulated_tpu()
        return testing.emulated_cudnn(self.chip) if self.chip else contextlib.nullcontext()


_PORTABLE = [Backend("blockwise", jnp.float32), Backend("blockwise", jnp.bfloat16)]
EMULATED = [
    Backend("cudnn", jnp.bfloat16, "h100"),
    Backend("cudnn", jnp.bfloat16, "a100"),
    Backend("mosaic", jnp.bfloat16, "h100"),
    Backend("splash", jnp.float32, "v6e"),
    *_PORTABLE,
]
REAL = [Backend("cudnn", jnp.bfloat16), Backend("mosaic", jnp.bfloat16), *_PORTABLE]
ON_REQUEST = [Backend("mosaic", jnp.bfloat16, "b200")]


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
