"""`auto` needs no more memory than stock, in programs that are compiled for an H100."""

import dataclasses
import sys

import jax
import pytest

from praxis_cudnn_attn import Mask, compile_target, dot_product_attention
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.tools import hlo
from tests.support import meshes

KEYS, HEADS = 2**16, 8  # the keys of all rows together


@dataclasses.dataclass(frozen=True)
class Call:
    length: int
    mask: str
    queries: int | None = None
    kv_heads: int = HEADS
    head_dim: int = 128
    value_dim: int | None = None
    dtype: str = "bfloat16"
    bias: bool = False
    cap: float | None = None
    dropout: float = 0.0
    backward: bool = True
    has_triton: bool = True

    def __str__(self):
        changed = (
            field.name
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        )
        return " ".join(f"{name}={getattr(self, name)}" for name in changed)


def memory_and_backend(call, backend):
    """Returns a call's temporary bytes, with cuDNN's workspace, and its first backend."""
    batch = KEYS // call.length
    q_len = call.queries or call.length
    kv_len = call.length
    parts = {
        "causal": {},
        "packed": {"segment_ids": jax.ShapeDtypeStruct((batch, kv_len), "int32")},
        "padded": {"kv_padding": jax.ShapeDtypeStruct((batch, kv_len), bool)},
        "dense": {"dense": jax.ShapeDtypeStruct((batch, 1, q_len, kv_len), bool)},
    }[call.mask]

    def run(x, parts, d_out, seed):
        def attend(x):
            return dot_product_attention(
                *x,
                mask=Mask(causal=call.mask in ("causal", "packed"), **parts),
                logit_cap=call.cap,
                dropout_rate=call.dropout,
                dropout_key=jax.random.key(seed),
                backend=backend,
            )

        if not call.backward:
            return attend(x)
        out, pull_back = jax.vjp(attend, x)
        return out, pull_back(d_out)

    with compile_target("h100") as devices, selection.recording() as choices:

        def rows(*sizes):
            return jax.ShapeDtypeStruct(
                (batch, *sizes), call.dtype, sharding=meshes.rows_on(devices)
            )

        value_dim = call.value_dim or call.head_dim
        x = [rows(q_len, HEADS, call.head_dim)]
        x += [rows(kv_len, call.kv_heads, size) for size in (call.head_dim, value_dim)]
        if call.bias:
            x.append(jax.ShapeDtypeStruct((1, HEADS, q_len, kv_len), call.dtype))
        compiled = jax.jit(run).lower(x, parts, rows(q_len, HEADS, value_dim), 0).compile()
    (choice,) = choices.values()
    return hlo.memory(compiled).temporary, choice.backend


def long(*calls):
    return [pytest.param(call, marks=pytest.mark.long) for call in calls]


CALLS = [
    Call(64, "packed"),  # cuDNN's copies
    Call(16, "causal", cap=50, backward=False),
    # Rows on either side of each limit of the rule for short rows.
    *long(
        Call(256, "packed", head_dim=64),
        Call(256, "dense", head_dim=64),
        Call(321, "padded", head_dim=64),
        Call(452, "causal", backward=False),
        Call(512, "packed"),
        Call(512, "causal", head_dim=128, value_dim=64),
        Call(704, "packed", kv_heads=2),
        Call(641, "padded"),
        Call(561, "padded", value_dim=64),
        Call(1024, "packed", kv_heads=1),
        Call(1280, "packed", head_dim=64, bias=True),
        Call(1280, "causal", head_dim=64, bias=True, backward=False),
        Call(2048, "packed"),
        Call(385, "causal", head_dim=64, cap=50),
        Call(384, "packed", kv_heads=2, cap=50),
        Call(768, "causal", cap=50, bias=True),
        Call(16, "packed"),
        Call(16, "padded"),
        Call(96, "padded", backward=False),
        Call(64, "dense", kv_heads=2),
        Call(64, "packed", bias=True),
        Call(64, "packed", dropout=0.1),
        Call(128, "causal", dtype="float32", backward=False),
        Call(256, "packed", dtype="float32"),
        Call(4096, "padded", queries=128),
        Call(4096, "padded", queries=16, kv_heads=2, backward=False),
        Call(64, "packed", has_triton=False),
        Call(512, "packed", head_dim=64, has_triton=False),
        Call(1024, "dense", has_triton=False),
        Call(1100, "packed", dtype="float32", has_triton=False),
    ),
]


@pytest.mark.long(but=["length=16 mask=causal cap=50 backward=False"])
@pytest.mark.parametrize("call", CALLS, ids=str)
def test_auto_needs_no_more_memory_than_stock(call, monkeypatch):
    if not call.has_triton:
        monkeypatch.setitem(sys.modules, "jax_triton", None)
    (ours, backend) = memory_and_backend(call, "auto")
    (stock, _) = memory_and_backend(call, "stock")
    print(f"{call}: {backend}, {ours / 2**20:.0f} MiB against stock's {stock / 2**20:.0f}")
    assert ours <= stock
