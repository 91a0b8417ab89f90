"""Each error says what was expected and what came."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import (
    DistanceBias,
    Mask,
    compile_target,
    dot_product_attention,
    fuse_attention,
    testing,
)
from tests.support import samples
from tests.support.choices import call_layer

ROWS, IDS = np.zeros((2, 6, 4, 8), np.float32), np.zeros((2, 6), np.int32)
TABLE = np.zeros((4, 3), np.float32)
FAR = IDS + 2**30


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": ROWS[0]}, r"Expected query \[B,T,N,H\].*got query \(6, 4, 8\)"),
        ({"value": ROWS[:, :5]}, r"and value \(2, 5, 4, 8\)"),
        ({"key": ROWS[:, :, :3], "value": ROWS[:, :, :3]}, "K to divide the query heads N"),
        ({"key": ROWS.astype(np.int32)}, "floating-point key, got int32"),
        ({"bias": np.zeros((3, 6, 6), np.float32)}, r"\(2, 4, 6, 6\), got \(3, 6, 6\)"),
        ({"mask": Mask(segment_ids=IDS[:, :5])}, r"segment_ids of shape \[B,T\] = \(2, 6\)"),
        ({"mask": Mask(kv_padding=IDS)}, "kv_padding to hold booleans, got int32"),
        ({"mask": Mask(kv_segment_ids=IDS)}, "without segment_ids"),
        ({"mask": Mask(segment_ids=IDS[:, :5]), "query": ROWS[:, :5]}, "Set kv_segment_ids too"),
        ({"mask": Mask(window=(-1, 0))}, r"at least 0, got \(-1, 0\)"),
        ({"backend": "flash"}, "Unknown backend 'flash'. Choose one of: auto, cudnn"),
        ({"dropout_rate": 0.1}, "no dropout_key"),
        ({"logit_cap": -1}, "logit_cap that is positive"),
        ({"logit_cap": np.inf}, "logit_cap to be finite in float32, got inf"),
        ({"logit_cap": 1e39}, "logit_cap to be finite"),
        ({"extra_logit": np.zeros(3)}, "one for each of 4 heads"),
        ({"scale": np.nan}, "scale to be finite"),
        ({"extra_logit": np.inf}, "extra_logit to be finite"),
        (
            {"mask": Mask(segment_ids=IDS + np.int64(2**32))},
            "segment_ids to lie between.*4294967296",
        ),
        ({"mask": Mask(q_offset=np.array([-(2**32)]))}, "q_offset to lie between"),
        ({"key": ROWS[:, :, :0], "value": ROWS[:, :, :0]}, r"K to divide.*\(2, 6, 0, 8\).*Give"),
        ({"local_window_size": 2.5}, r"local_window_size to be \(left, right\).*2\.5"),
        ({"local_window_size": (1, 2, 3)}, r"local_window_size to be.*got \(1, 2, 3\)"),
        ({"mask": Mask(window=3), "local_window_size": 1}, r"Mask\.window to be.*got 3"),
        ({"scale": np.ones(4)}, r"one number, got an array of shape \(4,\).*multiply the queries"),
        ({"query": ROWS.astype(jnp.float8_e4m3fn)}, "16 bits or more, got float8_e4m3fn. Cast"),
        ({"bias": DistanceBias(table=TABLE, buckets=[0, 1, 3])}, "from 0 to 2.*got 0 to 3"),
        ({"bias": DistanceBias(table=TABLE, buckets=[-1, 1, 2])}, "got -1 to 2"),
        ({"bias": DistanceBias(table=TABLE, q_positions=IDS + np.int64(2**32))}, "fit in int32"),
        ({"bias": DistanceBias(table=TABLE, q_positions=FAR, kv_positions=-FAR)}, "fit in int32"),
        ({"max_segments": "2"}, "an integer"),
        ({"max_segments": 2.5}, "an integer"),
        ({"max_segments": 0}, "at least 1, or None, got 0"),
    ],
)
def test_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        dot_product_attention(**{"query": ROWS, "key": ROWS, "value": ROWS} | changes)


@pytest.mark.parametrize("dtype", [jnp.int8, bool, jnp.float8_e4m3fn])
def test_an_attention_dtype_that_cannot_hold_probabilities(dtype):
    message = "attention_dtype to be None or one of bfloat16"
    with pytest.raises(ValueError, match=message):
        fuse_attention(samples.attention(), attention_dtype=dtype)
    with pytest.raises(ValueError, match=message):
        call_layer(attention_dtype=dtype)


def test_an_array_for_a_mask():
    with pytest.raises(TypeError, match=r"a Mask, or booleans.*got float32"):
        dot_product_attention(ROWS, ROWS, ROWS, mask=np.ones((2, 1, 6, 6), np.float32))


def test_a_mask_for_a_bias():
    with pytest.raises(TypeError, match=r"got a Mask\. Pass mask="):
        dot_product_attention(ROWS, ROWS, ROWS, Mask(causal=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda _: {"sharding": jax.P("a")}, r"a NamedSharding, got P.*Pass `NamedSharding\(mesh"),
        (lambda _: {"causal": True}, "Unknown argument 'causal'"),
        (lambda traced: {"local_window_size": traced}, "local_window_size to be known when"),
        (lambda traced: {"mask": Mask(window=(traced, 0))}, "Mask.window to be known when"),
        (lambda traced: {"is_causal": traced > 0}, "is_causal to be known when"),
    ],
)
def test_an_argument_of_the_wrong_kind(arguments, message):
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(
            lambda traced: dot_product_attention(ROWS, ROWS, ROWS, **arguments(traced)), 2
        )


@pytest.mark.parametrize("transform", [lambda f: lambda x: jax.jvp(f, (x,), (x,)), jax.jacfwd])
def test_forward_mode(transform):
    derivative = transform(lambda x: dot_product_attention(ROWS, ROWS, x, backend="blockwise"))
    with pytest.raises(TypeError, match=r"got forward mode.*Use backend='stock'"):
        derivative(ROWS)


def at_a_million_tokens(**arguments):
    def attend(x, ids):
        return dot_product_attention(x, x, x, mask=Mask(causal=True, segment_ids=ids), **arguments)

    shapes = ((1, 2**20, 2, 64), jnp.bfloat16), ((1, 2**20), jnp.int32)
    with testing.emulated_cudnn():
        return str(jax.make_jaxpr(attend)(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)))


def test_more_slots_than_cudnn_can_count():
    program = at_a_million_tokens(backend="cudnn", max_segments=65536)
    assert "i32[65535]" in program
    assert "i32[65537]" not in program  # the documents' starts, and the end of the last


def test_a_table_with_a_bucket_for_every_distance():
    bias = DistanceBias(table=np.zeros((1, 2**21 - 1), np.float32))
    assert "1048576,1048576" not in at_a_million_tokens(bias=bias, backend="triton")


def test_two_threads_cannot_simulate_different_gpus():
    def enter(context):
        with context("h100"):
            pass

    with ThreadPoolExecutor(1) as other_thread:
        with testing.emulated_cudnn("h100"):
            other_thread.submit(enter, testing.emulated_cudnn).result()
            with pytest.raises(RuntimeError, match=r"another thread simulates .*\(emulated\)"):
                other_thread.submit(enter, compile_target).result()
        other_thread.submit(enter, compile_target).result()


def test_a_second_derivative():
    def loss(x):
        return jnp.sum(dot_product_attention(x, x, x, backend="blockwise") ** 2)

    with pytest.raises(NotImplementedError, match=r"no second derivative\. Use backend='stock'"):
        jax.grad(lambda x: jax.grad(loss)(x).sum())(ROWS)


@pytest.mark.parametrize("context", [compile_target, testing.emulated_cudnn])
def test_an_unknown_chip(context):
    with (
        pytest.raises(ValueError, match=r"'v100'. Choose one of: a100, h100, b200"),
        context("v100"),
    ):
        pass
