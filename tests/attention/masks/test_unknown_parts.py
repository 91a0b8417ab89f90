"""A part of a mask that a backend does not read is never dropped."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask
from praxis_cudnn_attn.attention import selection
from tests.support import plain
from tests.support.backends import each
from tests.support.samples import LENGTH, PACKED

EVERY_THIRD = np.arange(LENGTH) % 3 == 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class WithMutedKeys(Mask):
    muted: jax.Array | None = None

    def to_dense(self, q_len, kv_len):
        return super().to_dense(q_len, kv_len) & ~self.muted


@each(fused=True)
def test_a_field_that_no_backend_knows(backend, log):
    x = plain.operands(2, LENGTH, 2, 16)
    mask = WithMutedKeys(causal=True, segment_ids=PACKED, muted=EVERY_THIRD)
    same = Mask(causal=True, segment_ids=PACKED, kv_padding=np.tile(EVERY_THIRD, (2, 1)))
    plain.check(plain.fused(backend.dtype)(x, mask), x, same, dtype=backend.dtype)
    (line,) = log()
    assert line.startswith("Attention backend: stock")
    for name in {backend.name, "blockwise"}:
        assert f"Not {name}: it does not read Mask.muted" in line
    with pytest.raises(selection.BackendError, match=r"does not read Mask.muted"):
        plain.fused(backend.dtype, backend=backend.name)(x, mask)


def test_a_subclass_that_only_redefines_the_mask():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Reversed(Mask):
        def to_dense(self, q_len, kv_len):
            return ~super().to_dense(q_len, kv_len)

    x = plain.operands(1, 300, 1, 8)  # long enough for `auto` to want a fused backend
    later = Mask(dense=~np.tri(300, dtype=bool)[None, None])
    plain.check(plain.fused(jnp.float32)(x, Reversed(causal=True)), x, later, dtype=jnp.float32)
