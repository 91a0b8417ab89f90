"""Each operation that the translator takes, on each dtype, against `jax.numpy`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from praxis_cudnn_attn import compile_target
from praxis_cudnn_attn.attention.backends.triton import launch, translate
from praxis_cudnn_attn.attention.tuning.file import Tiling
from praxis_cudnn_attn.simulation import targets
from praxis_cudnn_attn.tools import hlo
from tests.support import meshes

FLOATS = ["float32", "bfloat16", "float16", "float64"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint32"]
DTYPES = [*FLOATS, *INTEGERS, "bool"]
COUNT = 32


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def ignoring_y(operations):
    """Gives each operation of one argument a second, which it ignores."""
    return {name: lambda x, _, unary=unary: unary(x) for name, unary in operations.items()}


ON_ANY = named(lax, "eq ne lt le gt ge max min") | {
    "where": lambda x, y: jnp.where(x > y, y, x),
    **{f"as {dtype}": lambda x, _, dtype=dtype: x.astype(dtype) for dtype in DTYPES},
}
ON_NUMBERS = named(lax, "add sub mul div rem") | named(jnp, "floor_divide mod")
ON_NUMBERS |= ignoring_y(named(jnp, "negative abs sign square") | {"cube": lambda x: x**3})
ON_BITS = named(jnp, "bitwise_and bitwise_or bitwise_xor") | ignoring_y({"not": jnp.invert})
ON_INTEGERS = named(lax, "shift_left shift_right_arithmetic shift_right_logical")
ON_FLOATS = ignoring_y(named(lax, "floor ceil round is_finite sqrt") | named(jnp, "rint"))
# Two libraries may round these differently in the last places.
NEARLY = named(lax, "pow") | ignoring_y(
    named(lax, "exp expm1 log log1p rsqrt sin cos tan sinh cosh tanh erf erfc logistic")
    | named(jnp, "exp2 log2")
)


def operations(dtype):
    if dtype in FLOATS:
        return ON_ANY | ON_NUMBERS | ON_FLOATS | NEARLY
    return ON_ANY | ON_BITS | (ON_NUMBERS | ON_INTEGERS if dtype in INTEGERS else {})


def numbers(dtype):
    """Returns a strategy for a dtype's numbers. None is subnormal, since XLA flushes those."""
    if dtype == "bool":
        return st.booleans()
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        edges = [
            edge for edge in (limits.min, -1, 0, 1, 7, 8, 32, limits.max) if edge >= limits.min
        ]
        return st.sampled_from(edges) | st.integers(limits.min, limits.max)
    edges = [0.0, -0.0, 0.1, 0.5, 1.0, -1.0, 2.5, 256.0, 2.0**31, -3e9, np.inf, -np.inf, np.nan]
    return st.sampled_from(edges) | st.floats(0.01, 8) | st.floats(-8, -0.01)


def in_triton(dtype, capability=(9, 0)):
    """Returns a function that runs one Triton program, which gives each operation's result."""
    table = operations(dtype)
    scalar = jax.ShapeDtypeStruct((), dtype)
    with jax.disable_jit():
        traced = jax.make_jaxpr(lambda x, y: [apply(x, y) for apply in table.values()])(
            scalar, scalar
        )
    writer = translate._Writer("0")
    results = writer.write(traced, ["x", "y"])
    held = translate._type(jnp.dtype(dtype))
    lines = [f"at = tl.arange(0, {COUNT})[None, :]"]
    lines += [f"{name} = tl.load({name}s + at).to({held})" for name in "xy"] + writer.lines
    lines += [
        f"tl.store(out{n} + at, {result}.to(out{n}.dtype.element_ty))"
        for n, result in enumerate(results)
    ]
    outputs = ", ".join(f"out{n}" for n in range(len(results)))
    parameters = f"xs, ys, {outputs}, spec: tl.constexpr"
    launch.library()
    from praxis_cudnn_attn.attention.backends.triton import written

    program = written._function(f"on_{dtype}", parameters, "\n".join(lines))
    types = [jax.ShapeDtypeStruct((COUNT,), aval.dtype) for aval in traced.out_avals]
    options = {"count": 1, "spec": 0, "tiling": Tiling(16, 16, 1, 1), "capability": capability}
    return jax.jit(lambda *inputs: launch.launch(program, inputs, types, **options))


@pytest.mark.long(but=["bfloat16", "float32", "int32", "uint8", "bool"])
@pytest.mark.parametrize("dtype", DTYPES)
@jax.enable_x64()
def test_each_operation_gives_jax_s_result(dtype):
    run = in_triton(dtype)

    @settings(max_examples=12, derandomize=True, deadline=None, database=None, phases=["generate"])
    @given(st.lists(st.tuples(*[numbers(dtype)] * 2), min_size=COUNT, max_size=COUNT))
    def check(pairs):
        with np.errstate(over="ignore"):
            x, y = (
                jnp.asarray(np.array(side, jnp.dtype(dtype))) for side in zip(*pairs, strict=True)
            )
        with targets.simulated("h100", "emulated").in_force():
            results = run(x, y)
        for (name, operation), got in zip(operations(dtype).items(), results, strict=True):
            with jax.disable_jit():  # so that nothing is fused
                wanted = operation(x, y)
                if name == "exp2" and x.dtype.itemsize == 2:
                    # JAX 0.11 takes exp(x · log 2), and rounds that product to 16 bits.
                    wanted = jnp.exp2(x.astype(jnp.float32)).astype(x.dtype)
            assert_same = np.testing.assert_array_equal
            if name in NEARLY:
                limits = jnp.finfo(dtype)
                assert_same = functools.partial(
                    np.testing.assert_allclose,
                    rtol=32 * float(limits.eps) if limits.bits > 16 else float(limits.eps),
                    atol=float(limits.tiny),
                )
            wide = np.float64 if jnp.issubdtype(got.dtype, jnp.floating) else got.dtype
            assert_same(
                np.asarray(got, wide), np.asarray(wanted, wide), err_msg=f"{name} of {x}, {y}"
            )

    check()


@pytest.mark.parametrize("dtype", DTYPES)
@jax.enable_x64()
def test_each_operation_compiles(dtype):
    with compile_target("h100") as devices:
        whole = jax.NamedSharding(meshes.mesh(devices, all=1), jax.P())
        lowered = in_triton(dtype).lower(
            *[jax.ShapeDtypeStruct((COUNT,), dtype, sharding=whole)] * 2
        )
    (program,) = hlo.triton_programs(lowered)
    assert program.cubin
