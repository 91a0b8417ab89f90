"""Mask and score functions, against dense attention that evaluates them on index arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from praxis_cudnn_attn import DistanceBias, Mask, dot_product_attention, testing
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.backends.triton import translate
from praxis_cudnn_attn.attention.checks import self_check
from tests.support import meshes, plain
from tests.support.backends import each, only
from tests.support.dense import dense_attention
from tests.support.parity import assert_matches, noise, precision, with_gradients

ROWS, LENGTH, HEADS = 2, 150, 4
IDS = np.searchsorted([40, 41, 120], np.arange(LENGTH) + np.array([[0], [25]])).astype(np.int32)
PACKED = {"causal": True, "segment_ids": IDS}


def arrays(length=LENGTH, heads=HEADS):
    """Returns the operands, under "x", and the arrays that a score function may close over."""
    return {
        "x": plain.operands(ROWS, length, heads, 16, kv_heads=heads // 2),
        "gate": noise(4, ROWS, heads, length),
        "table": noise(5, heads, 21),
        "temperature": 1 + noise(6, heads) / 4,
    }


def gated(inputs):
    """Returns a score function that looks up the query, the key, the head and the distance."""

    def score_mod(score, b, h, q, kv):
        near = inputs["table"][h, jnp.clip(q - kv, -10, 10) + 10]
        return (
            score * inputs["temperature"][h]
            + jnp.tanh(inputs["gate"][b, h, q] - inputs["gate"][b, h, kv])
            + near
        )

    return score_mod


def banded(b, h, q, kv):
    """Some tiles are empty, some full, and the queries from 140 on see nothing in head 0."""
    return ((q - kv < 70 + 9 * b) | (kv < h)) & ((q < 140) | (h > 0))


def compare(backend, inputs, fields, score=gated, mask_mod=banded, **options):
    """Checks a backend against dense attention. `score` makes the score function from `inputs`."""

    def fused(inputs):
        mask = Mask(mask_mod=mask_mod, **fields)
        return dot_product_attention(
            *inputs["x"], mask=mask, score_mod=score(inputs), backend=backend.name, **options
        )

    def dense(inputs):
        cap = options.get("logit_cap")
        return dense_attention(*inputs["x"], Mask(**fields), mask_mod, score(inputs), cap)

    got = with_gradients(fused, jnp.float32)(inputs)
    assert_matches(got, with_gradients(dense, jnp.float32)(inputs))


@each("functions")
@pytest.mark.long(but=["blockwise", "stock"])
def test_both_functions_under_packing_and_a_cap(backend):
    compare(backend, arrays(heads=2), PACKED, logit_cap=2.0)


@each("functions")
@pytest.mark.long(but=["stock"])
def test_a_step_of_decoding_counts_from_the_offset(backend):
    inputs = arrays()
    inputs["x"][0] = inputs["x"][0][:, :2]
    compare(backend, inputs, {"causal": True, "q_offset": np.array([139, 60], np.int32)})


@pytest.mark.long(but=["triton-float32"])
@each("functions")
def test_a_score_that_is_nan_where_it_is_hidden(backend):
    def weight(inputs, h, q, kv):
        return inputs["temperature"][h] + inputs["table"][h, abs(q - kv) % 21]

    def score(inputs):
        return lambda s, b, h, q, kv: s - weight(inputs, h, q, kv) * jnp.log(1.0 + q - kv)

    def finite(inputs):
        return lambda s, b, h, q, kv: s - weight(inputs, h, q, kv) * jnp.log(1.0 + abs(q - kv))

    def attend(score):
        return with_gradients(
            lambda inputs: dot_product_attention(
                *inputs["x"], is_causal=True, score_mod=score(inputs), backend=backend.name
            ),
            jnp.float32,
        )(arrays(20, heads=2))

    assert_matches(attend(score), attend(finite))


@pytest.mark.long
@only("triton")
def test_a_table_too_large_for_a_program_to_sum(backend):
    inputs = arrays(40) | {"table": noise(5, HEADS, 40, 40)}
    compare(
        backend,
        inputs,
        {},
        lambda inputs: lambda s, b, h, q, kv: s + inputs["table"][h, q % 37, kv - q],
    )


@pytest.mark.long(but=["triton-float32", "stock"])
@each("functions")
def test_the_function_comes_after_the_bias(backend):
    x = plain.operands(1, 20, 2, 8)
    slopes = np.float32([0.1, 0.4])
    with precision(jnp.float32):
        got = dot_product_attention(
            *x,
            DistanceBias(slopes=slopes),
            score_mod=lambda s, *_: jnp.sin(s),
            backend=backend.name,
        )
        wanted = dense_attention(
            *x, score_mod=lambda s, b, h, q, kv: jnp.sin(s - jnp.asarray(slopes)[h] * abs(q - kv))
        )
    assert_matches(got, wanted)


@only("blockwise")
@pytest.mark.parametrize(
    ("mesh", "fields"),
    [
        ({"data": 2, "model": 2}, PACKED),
        ({"seq": 2}, PACKED),
        ({"seq": 3}, PACKED),
        ({"seq": 3}, {}),
    ],
    ids=["rows and heads", "all-to-all", "balanced ring", "ring"],
)
@pytest.mark.long(but=["blockwise-float32-ring"])
def test_indices_are_those_of_the_whole_call_on_a_mesh(backend, mesh, fields):
    compare(backend, arrays(), fields, sharding=meshes.rows_on(**mesh))


@only("blockwise")
def test_the_rows_that_a_mesh_adds_reach_no_gradient(backend):
    def score(inputs):
        return lambda s, b, h, q, kv: inputs["table"][0, 0] * s / (3 + inputs["gate"][b, 0, 0])

    compare(backend, arrays(16), {}, score, None, sharding=meshes.rows_on(data=3))


@pytest.mark.long
@only("blockwise")
def test_on_a_mesh_with_explicit_axes(backend):
    meshes.mesh(data=2, model=2)
    grid = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
    inputs = arrays(24)

    def attend(inputs):
        mask = Mask(mask_mod=banded)
        return dot_product_attention(
            *inputs["x"],
            mask=mask,
            score_mod=gated(inputs),
            backend=backend.name,
            return_max_logit=True,
        )

    with precision(jnp.float32):
        wanted = attend(jax.tree.map(jnp.asarray, inputs))
        specs = {
            "x": [P("data", None, "model")] * 3,
            "gate": P("data", "model"),
            "table": P("model"),
            "temperature": P(),
        }
        placed = jax.device_put(inputs, jax.tree.map(lambda spec: NamedSharding(grid, spec), specs))
        with jax.set_mesh(grid):
            assert_matches(jax.jit(attend)(placed), wanted)


@jax.custom_vjp
def with_twice_the_gradient(score, step):
    return score * step


with_twice_the_gradient.defvjp(
    lambda score, step: (score * step, step), lambda step, gradient: (2 * gradient * step, None)
)


@each("functions")
@pytest.mark.long(but=["triton-float32-h100-auto", "blockwise-float32-shard_map"])
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_operations_that_hold_functions_on_a_current_mesh(backend, kind):
    """A branch or a custom derivative remembers the mesh that it was traced on."""
    meshes.mesh(data=2, model=2)
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    grid = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    inputs = arrays(24)
    inputs = {"x": inputs["x"], "table": inputs["table"]}
    specs = {"x": [P("data", None, "model")] * 3, "table": P("model")}
    buckets = np.arange(21, dtype=np.int32)[::-1]

    def bent(score, b, h, q, kv):
        score = with_twice_the_gradient(jax.nn.softplus(score), 1 + q % 2)
        return jax.lax.cond(score > 1, lambda: jnp.sqrt(score), lambda: jax.nn.relu(score))

    def fused(inputs):
        bias = DistanceBias(table=inputs["table"], buckets=buckets)
        return dot_product_attention(*inputs["x"], bias, score_mod=bent, backend=backend.name)

    def dense(inputs):
        def score_mod(score, b, h, q, kv):
            score += inputs["table"][h, 10 - jnp.clip(kv - q, -10, 10)]
            score = jnp.log1p(jnp.exp(score)) * (1 + q % 2)
            score = 2 * score - jax.lax.stop_gradient(score)
            return jnp.where(score > 1, jnp.sqrt(score), score)

        return dense_attention(*inputs["x"], Mask(), None, score_mod, None)

    if kind == "shard_map":
        fused = jax.shard_map(fused, mesh=grid, in_specs=(specs,), out_specs=specs["x"][0])

    def loss(attend, inputs):
        out = attend(inputs)
        return jnp.sum(out * noise(99, *out.shape)), out

    with precision(jnp.float32):
        step = jax.jit(jax.grad(loss, argnums=1, has_aux=True), static_argnums=0)
        wanted = step(dense, inputs)
        placed = jax.device_put(inputs, jax.tree.map(lambda spec: NamedSharding(grid, spec), specs))
        with jax.set_mesh(grid):
            assert_matches(step(fused, placed), wanted)


@only("triton", "blockwise")
def test_new_values_compile_nothing_and_new_functions_share_nothing(backend, caplog):
    x = plain.operands(1, 16, 1, 16)

    def check(score_mod):
        with precision(jnp.float32):
            with jax.log_compiles():
                got = dot_product_attention(*x, score_mod=score_mod, backend=backend.name)
            assert_matches(got, dense_attention(*x, score_mod=score_mod))

    def adding(seed):
        extra = jnp.asarray(noise(seed, 16))
        return lambda s, b, h, q, kv: s + extra[kv]

    check(adding(0))
    assert "Compiling" in caplog.text
    caplog.clear()
    check(adding(1))
    assert "Compiling" not in caplog.text
    for factor in (2.0, 2.0001):
        check(lambda s, *_, factor=factor: s * factor)


def test_an_operation_that_the_kernel_lacks_is_named_with_its_line(log):
    def score_mod(score, b, h, q, kv):
        return jax.lax.lgamma(2 + abs(score))

    x = plain.operands(1, 40, 2, 16)
    line = score_mod.__code__.co_firstlineno + 1
    message = f"`lgamma`, at .*test_functions.py:{line}"
    with testing.emulated_cudnn(), precision(jnp.float32):
        with pytest.raises(selection.BackendError, match=message):
            dot_product_attention(*x, score_mod=score_mod, backend="triton")
        got = dot_product_attention(*x, score_mod=score_mod)
    assert_matches(got, dense_attention(*x, score_mod=score_mod))
    assert any("Not triton: its kernel cannot take `lgamma`" in line for line in log())


@pytest.mark.long
def test_the_self_check_finds_a_function_that_is_translated_wrongly(monkeypatch, fresh_traces):
    monkeypatch.setenv(self_check.SETTING, "1")

    def trace(factor):
        x = plain.operands(1, 16, 1, 16)
        options = {"score_mod": lambda s, *_: factor * jnp.sin(s), "backend": "triton"}
        with testing.emulated_cudnn():
            jax.eval_shape(lambda: dot_product_attention(*x, mask=Mask(mask_mod=banded), **options))

    trace(1.25)
    monkeypatch.setitem(translate._ON_FLOATS, "sin", "libdevice.cos({})")
    with pytest.raises(selection.BackendError, match="failed its self-check"):
        trace(1.375)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": lambda b, h, q, kv: q > kv}, TypeError, r"Pass Mask\(mask_mod=f\)"),
        ({"mask": Mask(mask_mod=lambda b, h, q, kv: q - kv)}, TypeError, "one boolean, got int32"),
        ({"mask": Mask(mask_mod=lambda b, h, q, kv: q > 0 and kv > 0)}, TypeError, "Use &, |, ~"),
        ({"mask": Mask(mask_mod=np.ones((8, 8), bool))}, TypeError, r"use Mask\(dense=\)"),
        (
            {"score_mod": lambda s, *_: s * jnp.ones(3)},
            TypeError,
            r"one number, got float32 \(3,\)",
        ),
        ({"score_mod": lambda s, b, h, q, kv: s + np.ones(8)[kv]}, TypeError, "a JAX array before"),
        ({"score_mod": lambda *_: {}["mine"]}, KeyError, "mine"),
        ({"mask": Mask() | Mask(kv_padding=np.ones((1, 5), bool))}, ValueError, r"got \(1, 5\)"),
    ],
)
def test_bad_functions(options, error, message):
    with pytest.raises(error, match=message):
        dot_product_attention(*plain.operands(1, 8, 1, 8), **options)


@only("cudnn", "splash")
def test_the_libraries_decline(backend):
    x = [array.astype(jnp.bfloat16) for array in plain.operands(1, 128, 1, 64)]
    for options in ({"score_mod": lambda s, *_: s}, {"mask": Mask(mask_mod=banded)}):
        with pytest.raises(selection.BackendError, match="takes no mask or score function"):
            dot_product_attention(*x, backend=backend.name, **options)


@each("functions")
def test_axis_index_in_a_mask_function(backend):
    x = plain.operands(2, 16, 1, 16)

    def attend(*x):
        mask = Mask(mask_mod=lambda b, h, q, kv: abs(q - kv) < 3 + 5 * lax.axis_index("data"))
        return dot_product_attention(*x, mask=mask, backend=backend.name)

    rows = jax.P("data")
    with precision(jnp.float32):
        got = jax.jit(
            jax.shard_map(attend, mesh=meshes.mesh(data=2), in_specs=rows, out_specs=rows)
        )(*x)
        assert_matches(
            got, dense_attention(*x, mask_mod=lambda b, h, q, kv: abs(q - kv) < 3 + 5 * b)
        )


def test_a_linen_module_that_is_first_called_inside_a_function():
    class Attention(nn.Module):
        calls_it_first: bool

        @nn.compact
        def __call__(self, x):
            dense = nn.Dense(1)
            if self.calls_it_first:
                dense(jnp.zeros(1))
            return dot_product_attention(x, x, x, score_mod=lambda s, *_: dense(s[None])[0])

    x = noise(0, 1, 8, 1, 8)
    with pytest.raises(TypeError, match="call it once there"):
        Attention(False).init(jax.random.key(0), x)
    assert np.isfinite(Attention(True).init(jax.random.key(0), x)["params"]["Dense_0"]["kernel"])
