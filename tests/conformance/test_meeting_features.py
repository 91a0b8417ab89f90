"""The right values for faults that were found where two features meet."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jax.sharding import AxisType

from praxis_cudnn_attn import Mask, dot_product_attention, testing
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.backends.triton import call
from praxis_cudnn_attn.attention.masks import analysis
from tests.support import meshes, plain
from tests.support.backends import each, only
from tests.support.dense import dense_attention
from tests.support.parity import assert_matches, errors, noise, precision, with_gradients


def beside_dense(backend, weights, make, *, reference=None, sizes=(20, 20), mask=None, heads=2):
    """The results for the score function `make(weights)`, and those of dense attention."""
    given = {"x": plain.operands(2, sizes[0], heads, 16, kv_len=sizes[1]), "weights": weights}

    def fused(given):
        score_mod = make(given["weights"])
        return dot_product_attention(
            *given["x"], mask=mask, score_mod=score_mod, backend=backend.name
        )

    def dense(given):
        score_mod = jnp.vectorize((reference or make)(given["weights"]))
        return dense_attention(*given["x"], mask, None, score_mod)

    return [with_gradients(one, jnp.float32)(given) for one in (fused, dense)]


@each("cache")
@pytest.mark.parametrize("queries", [16, 17])
@pytest.mark.parametrize("kind", ["mask_mod", "dense"])
def test_freed_pages_that_hold_nan(backend, queries, kind):
    query, key, value = plain.operands(1, queries, 2, 16, kv_len=256, kv_heads=1)
    fields = {"causal": True, "q_offset": np.int32([256 - queries])}

    def sinks_and_window(b, h, q, kv):
        return (kv < 4) | (q - kv < 40)

    given = sinks_and_window
    if kind == "dense":
        given = given(0, 0, *np.ogrid[256 - queries : 256, :256])[None, None]
    pages = [rows.reshape(32, 8, 1, 16).copy() for rows in (key, value)]
    for one in pages:
        one[1:24] = np.nan
    options = {"page_table": np.arange(32)[None], "backend": backend.name}
    with precision(jnp.float32):
        got = dot_product_attention(query, *pages, mask=Mask(**fields, **{kind: given}), **options)
        assert_matches(got, dense_attention(query, key, value, Mask(**fields), sinks_and_window))


@pytest.mark.parametrize("seed", range(4))
def test_the_unused_keys_of_any_fields(seed):
    random = np.random.default_rng(seed)
    for q_len in (5, 20, 31):
        for _ in range(8):
            fields = {
                "window": (int(random.integers(6)), 2),
                "q_padding": random.random((2, q_len)) < 0.6,
                "kv_padding": random.random((2, 20)) < 0.2,
                "prefix": random.random((2, 20)) < 0.2,
                "q_offset": random.integers(-3, 9, 2, np.int32),
                "segment_ids": random.integers(3, size=(2, q_len), dtype=np.int32),
            }
            fields = {name: one for name, one in fields.items() if random.random() < 0.6}
            if "segment_ids" in fields:
                fields["kv_segment_ids"] = random.integers(4, size=(2, 20), dtype=np.int32)
            mask = Mask(causal=bool(seed % 2), **fields)
            found = analysis.find_unused_keys(mask, 2, q_len, 20)
            wanted = ~plain.allowed_by(mask, 2, q_len, 20).any(axis=2)
            assert (wanted == (False if found is None else found)).all(), mask


@each("functions")
def test_the_logarithm_of_a_hidden_key_s_zero(backend):
    lengths = np.int32([13, 20])
    weights = (1 + abs(noise(4, 2, 20))) * (np.arange(20) < lengths[:, None])
    got, wanted = beside_dense(
        backend,
        weights,
        lambda w: lambda s, b, h, q, kv: s + jnp.log(w[b, kv]),
        reference=lambda w: lambda s, b, h, q, kv: s + jnp.log(jnp.maximum(w[b, kv], 0.5)),
        mask=Mask(kv_lengths=lengths),
    )
    assert_matches(got, wanted)
    assert not got["grad"]["weights"][0, 13:].any()


@each("functions")
@pytest.mark.parametrize("join", [lambda w, x: (w * x).sum(), lambda w, x: w @ jnp.stack([x] * 3)])
def test_a_vector_that_meets_a_hidden_nan(backend, join):
    results = beside_dense(
        backend,
        noise(4, 3),
        lambda w: lambda s, b, h, q, kv: s + join(w, jnp.log(1.0 + q - kv)),
        reference=lambda w: lambda s, b, h, q, kv: s + w.sum() * jnp.log(1.0 + abs(q - kv)),
        mask=Mask(causal=True),
    )
    assert_matches(*results)


@only("stock")
def test_stock_keeps_its_forward_mode_through_a_guarded_term(backend):
    x, weights = plain.operands(1, 8, 1, 8), 1 + abs(noise(4, 8))

    def loss(w):
        score_mod = lambda s, b, h, q, kv: s + jnp.log(w[kv])  # noqa: E731
        return dot_product_attention(*x, score_mod=score_mod, backend="stock").sum()

    assert_matches(jax.jacfwd(loss)(weights), jax.grad(loss)(weights))


@only("triton")
def test_a_table_with_over_two_billion_entries(backend):
    side, corner = 33_000, noise(4, 2, 16, 16) > 0
    table = np.zeros((2, side, side), bool)
    table[:, -16:, :16] = corner
    x = plain.operands(2, 16, 1, 16)

    @jax.jit
    def attend(table):
        mask = Mask(mask_mod=lambda b, h, q, kv: table[b, q + side - 16, kv])
        return dot_product_attention(*x, mask=mask, backend="triton")

    with precision(jnp.float32):
        assert_matches(attend(table), dense_attention(*x, Mask(dense=corner[:, None])))


@each("functions")
def test_a_16_bit_table_s_gradient_is_summed_in_float32(backend):
    def by_distance(dtype):
        return lambda w: lambda s, b, h, q, kv: s + w.astype(dtype)[h, abs(q - kv) // 512]

    def rounded_outside(w):
        table = w.astype(jnp.bfloat16)
        return lambda s, b, h, q, kv: s + table[h, abs(q - kv) // 512]

    options = {"reference": by_distance(jnp.float32), "sizes": (16, 1024), "heads": 1}
    for make in (rounded_outside, by_distance(jnp.bfloat16)):
        got, wanted = beside_dense(backend, noise(4, 1, 2), make, **options)
        assert errors(got["grad"]["weights"], wanted["grad"]["weights"])[""] < 0.02


@only("triton")
@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda q, kv: (q * 0.37).astype(jnp.bfloat16) * kv.astype(jnp.bfloat16) == 111,
        lambda q, kv: (q * kv) ** 0.5 % 1 == 0,
        lambda q, kv: (q * kv * 1e7).astype(jnp.int32) % 3 > 0,
        lambda q, kv: q // (kv - q) > -2,
        lambda q, kv: (
            lax.shift_right_arithmetic((q - kv).astype(jnp.uint32), jnp.uint32(4)) > 2**30
        ),
        lambda q, kv: jnp.sign((q ^ kv).astype(jnp.uint32)) > 0,
    ],
    ids=["bfloat16", "a root", "a cast", "a division by 0", "a shift", "a sign"],
)
def test_a_mask_has_the_cells_that_numpy_s_operations_give(backend, mask_mod):
    query, units = jnp.zeros((1, 32, 1, 32)), jnp.eye(32)[None, :, None]
    mask = Mask(mask_mod=lambda b, h, q, kv: mask_mod(q, kv))
    out = dot_product_attention(
        query, query, units, mask=mask, zero_fully_masked=True, backend="triton"
    )
    np.testing.assert_array_equal(out[0, :, 0] > 0, mask_mod(*jnp.indices((32, 32))))


@only("triton")
@pytest.mark.parametrize(
    "make",
    [
        lambda w: lambda s, b, h, q, kv: s + w[jnp.array([q - kv, kv - q + 1])].sum(),
        lambda w: lambda s, b, h, q, kv: s * jnp.arctan(2.0) + w[kv % 7],
        lambda w: lambda s, b, h, q, kv: s + jnp.stack([w, -w, 2 * w])[q % 3][kv % 7],
        lambda w: lambda s, b, h, q, kv: s + w[(q * kv) % 7],
    ],
    ids=["out of range", "a constant", "a row and then an entry", "no pattern along a diagonal"],
)
def test_functions_that_triton_once_mistook(backend, make):
    assert_matches(*beside_dense(backend, noise(4, 7), make))


@only("triton")
@pytest.mark.parametrize("shape", [(1023,), (1025,), (64, 64)], ids=str)
def test_the_gradient_of_a_table_of_each_size(backend, shape):
    make = lambda w: lambda s, b, h, q, kv: s + w[*(13 * (q - kv) % n for n in shape)]  # noqa: E731
    assert_matches(*beside_dense(backend, noise(4, *shape), make, sizes=(70, 70), heads=1))


@only("triton")
def test_the_gradients_of_a_cache_with_two_dtypes(backend):
    query, key, value = noise(0, 1, 16, 16, 16), noise(1, 1, 128, 1, 16), noise(2, 1, 128, 1, 16)

    def gradient(attend):
        return jax.grad(lambda value: jnp.square(attend(value)).sum())(value)

    narrow = key.astype(jnp.bfloat16)
    with precision(jnp.float32):
        got = gradient(lambda value: dot_product_attention(query, narrow, value, backend="triton"))
        assert_matches(got, gradient(lambda value: dense_attention(query, key, value)))


@only("triton")
def test_a_float64_step_in_a_function(backend):
    x = plain.operands(1, 16, 1, 16)
    score_mod = lambda s, b, h, q, kv: s - 0.1 * (q - kv).astype(jnp.int64)  # noqa: E731
    with precision(jnp.float32):
        wanted = dense_attention(*x, score_mod=lambda s, b, h, q, kv: s - 0.1 * (q - kv))
        with jax.enable_x64():
            assert_matches(dot_product_attention(*x, score_mod=score_mod, backend="triton"), wanted)


@only("triton")
def test_heads_that_share_their_tiles_kinds(backend, monkeypatch, fresh_traces):
    monkeypatch.setattr(call, "_FEW_KINDS", 0)
    monkeypatch.setattr(call, "_NUMBERS_A_KIND", 2**30)
    x, mask_mod = plain.operands(1, 150, 2, 16), lambda b, h, q, kv: abs(q - kv) < 20 + 90 * h
    with precision(jnp.float32):
        got = dot_product_attention(*x, mask=Mask(mask_mod=mask_mod), backend="triton")
        assert_matches(got, dense_attention(*x, mask_mod=mask_mod))


@each("max_logit")
def test_a_visible_nan_is_the_largest_logit(backend):
    query, key, value = plain.operands(1, 20, 2, 16)
    key[0, 3, 1] = np.nan
    _, largest = dot_product_attention(
        query, key, value, return_max_logit=True, backend=backend.name
    )
    assert np.isnan(largest).tolist() == [[False, True]]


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


def test_and_and_or_refuse_a_field_that_they_do_not_know(monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class WithAStride(Mask):
        stride: int | None = None

    monkeypatch.setattr("praxis_cudnn_attn.attention.masks.mask.Mask", WithAStride)
    for join in (Mask.__and__, Mask.__or__):
        with pytest.raises(TypeError, match="its own stride"):
            join(WithAStride(stride=2), WithAStride())


@each("cache")
@pytest.mark.parametrize("given", [np.uint32, jnp.uint32, np.int64])
def test_a_huge_page_number_is_clamped(backend, given):
    query, key, value = plain.operands(3, 1, 1, 16, kv_len=16)
    huge, last = (
        dot_product_attention(query[:1], key, value, page_table=table, backend=backend.name)
        for table in (given(np.array([[2**32 - 1]], np.uint32)), np.int32([[2]]))
    )
    np.testing.assert_array_equal(huge, last)


@only("blockwise")
def test_the_residual_when_an_explicit_mesh_divides_the_head_size(backend):
    meshes.mesh(model=2)
    x, grid = plain.operands(1, 8, 2, 8), jax.make_mesh((2,), ("model",), (AxisType.Explicit,))
    options = {"return_residual": True, "return_max_logit": True, "backend": backend.name}
    wanted = dot_product_attention(*x, **options)
    with jax.set_mesh(grid):
        placed = jax.device_put(x, jax.P(None, None, None, "model"))
        assert_matches(dot_product_attention(*placed, **options), wanted)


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


def test_auto_moves_on_from_a_custom_derivative_that_closes_over_an_array():
    factors = jnp.array([0.5, 1.5])
    doubled = jax.custom_vjp(lambda score: score)
    doubled.defvjp(lambda score: (score, None), lambda _, g: ((g * factors).sum(),))
    x = plain.operands(1, 16, 1, 16)
    with testing.emulated_cudnn(), selection.recording() as choices:
        options = {"score_mod": lambda s, *_: doubled(s)}
        got = with_gradients(lambda x: dot_product_attention(*x, **options), jnp.float32)(x)
    options = {"score_mod": lambda s, *_: 2 * s - lax.stop_gradient(s)}
    assert_matches(got, with_gradients(lambda x: dense_attention(*x, **options), jnp.float32)(x))
    assert "Not triton: its kernel cannot take" in str(choices["dot_product_attention"])
