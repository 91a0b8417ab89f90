"""What is particular to the Triton kernel. tests/conformance holds the rest."""

import contextlib
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention, testing
from praxis_cudnn_attn.attention import tuning
from praxis_cudnn_attn.attention.backends.triton import call
from praxis_cudnn_attn.attention.backends.triton.backend import TritonKernel
from praxis_cudnn_attn.attention.backends.triton.spec import Spec
from praxis_cudnn_attn.attention.masks.analysis import analyse
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.attention.tuning.file import Tiling, Tilings
from praxis_cudnn_attn.attention.types import Operands, Problem
from praxis_cudnn_attn.simulation import triton as interpreter
from praxis_cudnn_attn.simulation.chips import GPUS
from praxis_cudnn_attn.tools.bench.workloads import WORKLOADS
from tests.support import plain, samples
from tests.support.backends import Backend
from tests.support.parity import assert_matches, errors

FLOAT32 = Backend("triton", jnp.float32)
IDS = samples.ids([(1, 5), (2, 70), (3, 1), (4, 39), (0, 16)])
RECURRING = samples.ids([(1, 20), (2, 75), (1, 36)])
RANDOM = np.random.default_rng(0).random((1, 2, 131, 131))
MASKS = {
    "documents": Mask(causal=True, segment_ids=IDS),
    "ids that recur": Mask(causal=True, segment_ids=RECURRING),
    "prefix": Mask(causal=True, segment_ids=IDS, prefix=samples.positions(IDS) < 40),
    "scattered prefix and padding": Mask(
        causal=True,
        prefix=RANDOM[:, 0, 0] < 0.1,
        kv_padding=RANDOM[:, 0, 1] < 0.3,
        q_padding=RANDOM[:, 0, 2] < 0.3,
    ),
    "offset window": Mask(window=(50, 20), q_offset=np.array([-30])),
    "dense": Mask(dense=(RANDOM[:, :1] < 0.5) & (RECURRING[0] == 1)),
}


@pytest.fixture(autouse=True)
def _emulated():
    with testing.emulated_cudnn():
        yield


@pytest.fixture
def small_tiles(monkeypatch, fresh_traces):
    """Shrinks the tiles, so that short rows have some that are empty, full and partial."""
    small = Tiling(32, 32, 4, 2)
    tuned = tuning.Tuned(Tilings._make([small] * 3))
    monkeypatch.setattr(tuning, "for_problem", lambda _: tuned)
    return tuned.tilings


@pytest.fixture
def products(monkeypatch):
    """Gives a list that collects the size of each matrix product that the interpreter makes."""
    sizes = []
    stock = interpreter._AsOnAGpu.create_dot

    def record(self, left, right, *rest):
        sizes.append(left.data.shape[0] * right.data.shape[1])
        return stock(self, left, right, *rest)

    monkeypatch.setattr(interpreter._AsOnAGpu, "create_dot", record)
    return sizes


@pytest.mark.parametrize("name", MASKS)
def test_every_kind_of_tile(name, small_tiles):
    bias = (1, 1, 131, 131) if name in ("documents", "dense") else None
    x = plain.operands(1, 131, 2, 20, kv_heads=1, bias=bias)
    plain.check_backend(FLOAT32, x, MASKS[name], logit_cap=4.0)


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (40, 1)])
def test_a_tile_may_end_inside_a_group_of_heads(heads, kv_heads, small_tiles):
    length = 37 if kv_heads == 2 else 11
    x = plain.operands(1, length, heads, 16, kv_heads=kv_heads)
    mask = Mask(
        causal=True, dense=np.random.default_rng(1).random((1, heads, length, length)) < 0.8
    )
    got, wanted = (plain.fused(jnp.float32, backend=name)(x, mask) for name in ("triton", "stock"))
    assert_matches(got, wanted)


def test_a_sweep_of_more_than_32_tiles(small_tiles):
    """A program lists its edge tiles 32 at a time."""
    length = 34 * 32 + 5
    padding = np.arange(length)[None] % 50 == 7
    x = plain.operands(1, 3, 1, 16, kv_len=length)
    plain.check_backend(FLOAT32, x, Mask(kv_padding=padding))


def kernel_for(mask, length, tilings=None, heads=1, kv_heads=1):
    """Returns the Triton kernel for one row with heads of 128, and placeholder operands."""
    sizes = 1, length, length, heads, kv_heads, 128
    problem = Problem(current_target(), *sizes, jnp.dtype("bfloat16"), mask)
    query, keys = (np.zeros((1, length, count, 1)) for count in (heads, kv_heads))
    tilings = tilings or tuning.for_problem(problem).tilings
    attend = TritonKernel(problem, mask, analyse(mask, sizes[:3]), tilings)
    return attend, Operands(query, keys, keys)


def key_gradients(attend, operands):
    """Returns the specification of the program that computes the keys' gradients."""
    return attend.main_spec(attend.call(operands), "key_gradients")


def test_multi_query_gradients_have_programs_for_every_multiprocessor():
    attend, operands = kernel_for(Mask(causal=True), 4096, heads=16)
    assert key_gradients(attend, operands).programs >= GPUS["h100"].multiprocessors


def test_split_sweeps_add_up_to_the_keys_gradients(small_tiles):
    attend, operands = kernel_for(MASKS["documents"], 131, small_tiles, heads=4)
    assert key_gradients(attend, operands).splits == 2
    plain.check_backend(FLOAT32, plain.operands(1, 131, 4, 16, kv_heads=1), MASKS["documents"])


def test_the_count_of_logits_is_what_the_programs_visit(small_tiles, products):
    # With heads of 32, each product is as large as a tile of logits.
    run = plain.fused(jnp.float32, backend="triton")
    jax.block_until_ready(run(plain.operands(1, 131, 1, 32), MASKS["documents"]))
    attend, operands = kernel_for(MASKS["documents"], 131, small_tiles)
    visited = attend.visited_logits(operands)
    each_tile = {"forward": 2, "query_gradient": 3, "key_gradients": 4}
    assert sum(products) == sum(visited[name] * each_tile[name] for name in each_tile)
    assert visited["forward"] < 131**2 / 1.5


@pytest.mark.parametrize("form", ["ids", "dense"])
def test_tiles_between_the_pieces_of_a_document_are_skipped(form, small_tiles, products):
    ids = samples.ids([(1, 32), (2, 96), (1, 32)])
    masks = {"ids": Mask(segment_ids=ids), "dense": Mask(dense=ids[:, None, :, None] == ids[0])}
    x = plain.operands(1, 160, 1, 32)
    dot_product_attention(*x, mask=masks[form], backend="triton").block_until_ready()
    assert sum(products) == 2 * (64**2 + 96**2)


def test_grouped_heads_waste_fewer_logits():
    mask = Mask(causal=True, segment_ids=WORKLOADS["kernel-chat-8k"].segment_ids(8192))
    alone, grouped = (
        attend.visited_logits(operands)["forward"]
        for attend, operands in (kernel_for(mask, 8192, heads=heads) for heads in (1, 4))
    )
    assert grouped < 0.85 * alone


def test_float32_follows_jax_s_matmul_precision():
    x = plain.operands(1, 40, 1, 32)
    x = [array * np.float32(1.001) for array in x]  # now too fine for TF32

    def run(backend, precision):
        with jax.default_matmul_precision(precision):
            out, pull_back = jax.vjp(lambda x: dot_product_attention(*x, backend=backend), x)
            return out, pull_back(out)

    reference = run("stock", "highest")
    assert max(errors(run("triton", "highest"), reference).values()) < 2e-6
    assert all(
        5e-5 < error < 1.2e-3
        for error in errors(run("triton", "tensorfloat32"), reference).values()
    )


def test_offsets_past_32_bits():
    """The last head of the last queries, in arrays of 2³² elements that are barely touched."""
    length = 2**13
    heads = 2**15
    size = 16
    spec = Spec(
        batch=1,
        q_len=length,
        kv_len=length,
        heads=heads,
        kv_heads=heads,
        head_dim=size,
        value_dim=size,
        scale=1.0,
        logit_cap=0.0,
        dropout_rate=0.0,
        precision="ieee",
        bias_batch=1,
        bias_heads=1,
        dense_batch=0,
        dense_heads=0,
        kinds_batch=0,
        kinds_heads=0,
        has_labels=False,
        has_prefix=False,
        unused_from="ranges",
        unused_heads=1,
        by_keys=False,
        own=16,
        step=16,
        warps=4,
        stages=1,
        stacked=1,
        splits=1,
        stored_heads=heads,
    )

    def untouched(dtype, *shape):
        no_reserve = 0x4000
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve
        memory = mmap.mmap(-1, np.prod(shape) * np.dtype(dtype).itemsize, flags)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        return np.frombuffer(memory, dtype).reshape(shape)

    query, key, value, out = (untouched(np.float32, length, heads, size) for _ in range(4))
    bias, lse = untouched(np.float32, length, length), untouched(np.float32, heads, length)
    small = np.random.default_rng(0).normal(size=(4, 16, 16)).astype(np.float32)
    query[-16:, -1], key[-16:, -1], value[-16:, -1], bias[-16:, -16:] = small
    inputs = {"query": query, "key": key, "value": value, "bias": bias}
    inputs |= {
        "start": np.full(length, length - 16, np.int32),
        "end": np.full(length, length, np.int32),
        "exact": np.ones(length, bool),
    }
    buffers = [
        (array.ctypes.data, array.nbytes, array.dtype)
        for array in (*inputs.values(), out, lse, lse)
    ]
    # The last eight heads start together, each with its last tile.
    program = (heads - 8) * length // 16 + 7
    interpreter.interpret(call._entry_program("forward", inputs, 3), [program], spec, buffers)
    wanted = jax.nn.softmax(small[0] @ small[1].T + small[3]) @ small[2]
    np.testing.assert_allclose(out[-16:, -1], wanted, atol=1e-5)


def test_the_emulator_refuses_a_read_outside_the_arrays(monkeypatch, fresh_traces):
    monkeypatch.setattr(call.Call, "_for_tensor_cores", lambda _, array: array[:, :8])
    with pytest.raises(jax.errors.JaxRuntimeError, match="outside its arrays"):
        dot_product_attention(*plain.operands(1, 63, 1, 16), backend="triton").block_until_ready()
