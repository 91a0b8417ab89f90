"""Wherever `jax.nn`'s attention runs on a mesh, ours does, with its result and its sharding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from praxis_cudnn_attn import DistanceBias, dot_product_attention
from praxis_cudnn_attn.tools import hlo
from tests.support import features, meshes
from tests.support.backends import Backend, only
from tests.support.combined import TOLERANCES
from tests.support.parity import assert_matches, errors, noise
from tests.support.placed import SPECS, Program


def name_of(case):
    return "; ".join(f"{name}={value}" for name, value in case.items() if value)


def jax_s_shardings(program):
    """Returns the shardings of JAX's own results, or None where it fails on explicit axes."""
    try:
        results = program.on_the_mesh(jax.nn.dot_product_attention)
    except Exception:
        if program.has["mesh"].startswith("automatic"):
            raise
        return None
    return [array.sharding for array in jax.tree.leaves(results)]


def leaves_the_sharding_open(case):
    """Returns whether the compiler may shard our results otherwise than JAX's in this case."""
    if case["mesh"] == "explicit":
        return False
    is_stated = case["mesh"] == "automatic, stated"
    cannot_be_asked = case["examples"] == "shard_map over one axis" or case["run"] == "exported"
    if cannot_be_asked and not is_stated and case["backend"] != "stock":
        return True
    if case["sharded"] == "the sequence":  # JAX's own function keeps either side's, or neither
        return True
    queries, keys = SPECS[case["sharded"]]
    return is_stated and keys != queries  # `sharding=` places the keys' gradients too


def check(case):
    if jax.device_count() < 8:
        pytest.skip("it needs 8 devices")
    program = Program(case)
    name = case["backend"]
    dtype = jnp.dtype("bfloat16" if name == "cudnn" else "float32")
    ours = functools.partial(dot_product_attention, backend=name, attention_dtype=dtype)
    chip = "h100" if name in ("triton", "cudnn") and jax.default_backend() == "cpu" else None
    with jax.default_matmul_precision("highest"):
        with Backend(name, dtype, chip).in_force():
            got = program.on_the_mesh(ours)
        wanted = program.on_one_device(jax.nn.dot_product_attention)
    for which, error in errors(got, wanted).items():
        assert error <= TOLERANCES[dtype.name], f"{which} is off by {error:.1e}"
    if leaves_the_sharding_open(case):
        return
    for array, sharding in zip(jax.tree.leaves(got), jax_s_shardings(program) or (), strict=False):
        is_the_same = array.sharding.is_equivalent_to(sharding, array.ndim)
        assert is_the_same, f"it lies as {array.sharding.spec}, and JAX's as {sharding.spec}"


@pytest.mark.parametrize("case", features.cases_on_a_mesh(), ids=name_of)
def test_every_two_features(case):
    check(case)


@pytest.mark.long
@pytest.mark.parametrize("part", range(6))
def test_every_three_features(part, subtests, fresh_traces):
    for case in features.cases_on_a_mesh(3)[part::6]:
        with subtests.test(name_of(case)):
            check(case)


def test_an_exported_program_says_that_it_may_gather(log):
    has = {"mesh": "automatic", "sharded": "rows", "call": "causal", "run": "exported"}
    check(dict.fromkeys(features.ON_A_MESH) | has | {"backend": "blockwise"})
    assert any("exported program" in line and "Pass `sharding=`" in line for line in log())


def test_examples_along_an_axis_that_the_stated_sharding_leaves_out(log):
    grid = meshes.mesh(stage=2, model=2)
    stated = NamedSharding(grid, P(None, None, "model"))
    ours = functools.partial(dot_product_attention, backend="blockwise", sharding=stated)
    examples = noise(0, 2, 1, 16, 4, 8)
    placed = jax.device_put(examples, NamedSharding(grid, P("stage", None, None, "model")))

    def gradient(attention):
        return jax.jit(jax.vmap(jax.grad(lambda rows: (attention(rows, rows, rows) ** 2).sum())))

    with jax.default_matmul_precision("highest"):
        compiled = gradient(ours).lower(placed).compile()
        assert_matches(compiled(placed), gradient(jax.nn.dot_product_attention)(examples))
    assert not hlo.collectives(compiled)

    jax.export.export(gradient(ours))(placed)
    assert any("exported program" in line and "`spmd_axis_name`" in line for line in log())


@pytest.mark.parametrize("is_stated", [False, True], ids=["unstated", "stated"])
def test_arrays_that_nobody_has_placed_on_the_mesh_in_force(is_stated):
    grid = meshes.mesh(stage=2, model=2)
    stated = NamedSharding(grid, P(None, None, "model")) if is_stated else None
    ours = functools.partial(dot_product_attention, backend="blockwise", sharding=stated)
    examples = [np.asarray(noise(seed, 2, 1, 16, 4, 8)) for seed in range(3)]
    with jax.set_mesh(grid):
        got = jax.jit(jax.vmap(ours))(*examples)
    assert_matches(got, jax.vmap(jax.nn.dot_product_attention)(*examples))


def test_a_vmap_with_a_stated_sharding_is_exported_for_a_mesh_with_no_devices():
    grid = meshes.mesh(stage=2, model=2)
    stated = NamedSharding(grid.abstract_mesh, P(None, None, "model"))
    ours = functools.partial(dot_product_attention, backend="blockwise", sharding=stated)
    rows = noise(0, 2, 1, 16, 4, 8)
    shape = jax.ShapeDtypeStruct(rows.shape, rows.dtype, sharding=stated.update(spec=P()))
    exported = jax.export.export(jax.jit(jax.vmap(ours)), platforms=["cpu"])(shape, shape, shape)
    placed = jax.device_put(rows, NamedSharding(grid, P()))
    wanted = jax.vmap(jax.nn.dot_product_attention)(rows, rows, rows)
    assert_matches(exported.call(placed, placed, placed), wanted)


def test_examples_that_differ_only_in_their_bias_stay_where_they_lie():
    rows, biases = noise(0, 1, 16, 4, 8), noise(1, 2, 1, 4, 16, 16)
    placed = jax.device_put(biases, NamedSharding(meshes.mesh(stage=2), P("stage")))

    def for_each_bias(attention):
        return jax.jit(jax.vmap(lambda bias: attention(rows, rows, rows, bias)))

    ours = functools.partial(dot_product_attention, backend="blockwise")
    compiled = for_each_bias(ours).lower(placed).compile()
    assert_matches(compiled(placed), for_each_bias(jax.nn.dot_product_attention)(biases))
    assert not hlo.collectives(compiled)


@pytest.mark.long(but=["cudnn"])
@only("cudnn", "triton", "blockwise")
def test_a_projection_that_is_reshaped_into_fewer_key_heads_than_devices(backend, log):
    """The compiler then splits the mesh axis between the heads and the numbers of a head."""
    grid = meshes.mesh(data=2, model=4)
    projected = noise(0, 2, 16, 64), noise(1, 2, 16, 16), noise(2, 2, 16, 16)
    placed = jax.device_put(projected, NamedSharding(grid, P("data", None, "model")))
    ours = functools.partial(
        dot_product_attention, backend=backend.name, attention_dtype=backend.dtype
    )

    def run(attention, arrays):
        def attend(*arrays):
            return attention(*(array.reshape(2, 16, -1, 8) for array in arrays), is_causal=True)

        out, pull_back = jax.vjp(attend, *arrays)
        return out, pull_back(jnp.sin(out))

    with jax.default_matmul_precision("highest"):
        got = jax.jit(functools.partial(run, ours))(placed)
        wanted = run(jax.nn.dot_product_attention, projected)
    for which, error in errors(got, wanted).items():
        assert error <= TOLERANCES[jnp.dtype(backend.dtype).name], f"{which} is off by {error:.1e}"
    assert not any("repeated" in line for line in log())


@pytest.mark.parametrize("kind", ["slopes", "a function's weights"])
def test_parameters_whose_gradient_is_left_unreduced(kind):
    """A step that adds up several batches' gradients sums them over the devices only once."""
    grid = meshes.mesh(data=2).update(axis_types=(AxisType.Explicit,))
    rows = noise(0, 2, 16, 4, 8)
    slopes = abs(noise(1, 4))

    def loss(slopes, rows):
        def score_mod(score, b, h, q, kv):
            return score - slopes[h] * abs(q - kv)

        options = (
            {"bias": DistanceBias(slopes=slopes)} if kind == "slopes" else {"score_mod": score_mod}
        )
        return (dot_product_attention(rows, rows, rows, backend="blockwise", **options) ** 2).sum()

    def by_jax(slopes):
        bias = -slopes[:, None, None] * abs(np.arange(16)[:, None] - np.arange(16))
        return (jax.nn.dot_product_attention(rows, rows, rows, bias) ** 2).sum()

    def step(slopes, rows):
        gradient = jax.grad(loss)(jax.reshard(slopes, P(reduced={"data"})), rows)
        assert jax.typeof(gradient).sharding.spec.unreduced == {"data"}
        return jax.reshard(gradient, P())

    with jax.default_matmul_precision("highest"):
        wanted = jax.grad(by_jax)(slopes)
        with jax.set_mesh(grid):
            assert_matches(jax.jit(step)(slopes, jax.device_put(rows, P("data"))), wanted)


def test_jax_s_next_remat_and_custom_vjp(request, fresh_traces):
    for name in ("jax_remat3", "jax_custom_vjp3"):
        request.addfinalizer(functools.partial(jax.config.update, name, jax.config.values[name]))
        jax.config.update(name, True)
    has = {"mesh": "automatic", "sharded": "rows", "call": "causal", "around": "remat"}
    check(dict.fromkeys(features.ON_A_MESH) | has | {"backend": "blockwise", "gradient": "of all"})
