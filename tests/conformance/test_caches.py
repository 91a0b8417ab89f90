"""A few tokens on a long cache, in rows or in pages, with NaN in every slot that is not in use."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from praxis_cudnn_attn import DistanceBias, Mask, dot_product_attention, testing
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.simulation import triton as interpreter
from tests.support import meshes, plain
from tests.support.backends import each, only
from tests.support.dense import dense_attention
from tests.support.parity import assert_matches, noise, precision

ROWS, ROOM, HEADS = 2, 1100, 4  # no tile divides the room, and several programs split it
LENGTHS = np.array([1030, 70], np.int32)
SLOTS = np.arange(ROOM)[None]


def cache(tokens, kv_heads=2):
    """Returns the queries of this many tokens, and the cache's keys and values."""
    return plain.operands(ROWS, tokens, HEADS, 16, kv_len=ROOM, kv_heads=kv_heads)


def causal(tokens, **parts):
    """Returns the causal mask of each row's last `tokens` tokens."""
    return Mask(causal=True, q_offset=LENGTHS - tokens, **parts)


def draft_tree():
    """Returns a mask in which four tokens see the prompt, but for slot 5, and their ancestors."""
    allowed = np.repeat((LENGTHS[:, None] - 4 > SLOTS)[:, None, None], 4, axis=2) & (SLOTS != 5)
    for row, end in enumerate(LENGTHS):
        allowed[row, 0, :, end - 4 : end] = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]
    return Mask(dense=allowed)


IDS = (SLOTS // np.array([[400], [30]]) % 2).astype(np.int32)
CASES = {
    "lengths": (1, Mask(kv_lengths=LENGTHS), {}),
    "causality alone": (3, causal(3), {}),
    "left padding, a cap and a sink": (
        1,
        causal(1, kv_padding=np.array([[300], [9]]) > SLOTS),
        {"logit_cap": 1.0, "extra_logit": 0.5},
    ),
    "a window": (2, causal(2, window=(200, None)), {}),
    "ids that recur": (
        1,
        causal(1, segment_ids=np.zeros((2, 1), np.int32), kv_segment_ids=IDS),
        {},
    ),
    "a tree of draft tokens": (4, draft_tree(), {}),
}


def with_nan_in_unused_slots(x, mask):
    used = plain.allowed_by(mask, ROWS, x[0].shape[1], ROOM).any(axis=(1, 2))
    return [x[0], *(np.where(used[..., None, None], rows, np.nan) for rows in x[1:])]


def in_pages(x, size):
    """Returns the operands with the cache in shuffled pages, and the page table.

    The table holds nonsense for the pages that are all NaN.
    """
    order = np.random.default_rng(0).permutation(ROWS * ROOM // size)
    pools = [rows.reshape(-1, size, *rows.shape[2:])[np.argsort(order)] for rows in x[1:]]
    is_unused = np.isnan(x[1]).reshape(ROWS, ROOM // size, -1).all(axis=2)
    return [x[0], *pools], np.where(is_unused, -7, order.reshape(ROWS, -1))


def attend(backend, x, mask, **options):
    def run(x, mask):
        x = [rows.astype(backend.dtype) for rows in x]
        return dot_product_attention(*x, mask=mask, backend=backend.name, **options)

    with precision(backend.dtype):
        return jax.jit(run)(x, mask)


def check(got, x, mask, **options):
    allowed = plain.allowed_by(mask, ROWS, x[0].shape[1], ROOM)
    stock = jax.jit(functools.partial(plain.attend, **options))
    rounded = None
    if got.dtype != jnp.float32:
        rounded = stock([rows.astype(got.dtype) for rows in x], allowed)
    assert_matches(got, stock(x, allowed), rounded)


@each("cache")
@pytest.mark.parametrize("case", CASES)
def test_a_step(backend, case):
    tokens, mask, options = CASES[case]
    x = cache(tokens)
    check(attend(backend, with_nan_in_unused_slots(x, mask), mask, **options), x, mask, **options)


@each("cache", also=["triton-bfloat16-h100"])
@pytest.mark.parametrize(("tokens", "page_size"), [(1, 20), (40, 275)], ids=["step", "chunk"])
def test_pages(backend, tokens, page_size):
    x = cache(tokens)
    mask = causal(tokens, window=(700, None))
    paged, table = in_pages(with_nan_in_unused_slots(x, mask), page_size)
    check(attend(backend, paged, mask, page_table=table), x, mask)


@pytest.mark.long(
    but=[
        "cudnn-bfloat16-h100-lengths",
        "triton-float32-h100-causality",
        "blockwise-float32-padding",
        "stock-float32-lengths",
    ]
)
@pytest.mark.parametrize("hidden_by", ["lengths", "padding", "causality"])
def test_unused_slots_reach_no_gradient(backend, hidden_by):
    """On every backend, and with as many queries as training has."""
    x = plain.operands(2, 24, 2, 16, kv_len=40)
    mask = {
        "lengths": Mask(kv_lengths=np.array([24, 9], np.int32)),
        "padding": Mask(kv_padding=np.arange(40)[None] >= np.array([[24], [9]])),
        "causality": Mask(causal=True),
    }[hidden_by]
    dirty = [x[0], *(np.where(np.arange(40)[:, None, None] < 24, rows, np.nan) for rows in x[1:])]
    got = plain.fused(backend.dtype, backend=backend.name)(dirty, mask)
    plain.check(got, x, mask, dtype=backend.dtype)


@pytest.mark.long(but=["triton-float32-h100"])
@each("cache", fused=True)
def test_gradients_of_a_few_queries_with_an_empty_row(backend):
    plain.check_backend(backend, cache(3, kv_heads=1), Mask(kv_lengths=np.array([0, 900])))


@each("cache")
def test_an_empty_row_of_a_cache_that_holds_nan_is_finite(backend):
    x = cache(1)
    mask = Mask(kv_lengths=np.array([0, 900]))
    got = attend(backend, with_nan_in_unused_slots(x, mask), mask)
    check(got, x, mask, zero_fully_masked=True)


@only("blockwise")
def test_a_bias_that_hides_every_key_gives_the_mean(backend):
    x = cache(1)
    bias = np.float32([0, -np.inf])[:, None, None, None] + np.zeros(ROOM, np.float32)
    got = attend(backend, x, Mask(kv_lengths=LENGTHS), bias=bias)
    assert_matches(got[1, 0], x[2][1].mean(axis=0).repeat(2, axis=0))


@pytest.mark.long
@each("cache", fused=True)
def test_an_empty_query_brings_no_nan_to_the_gradients(backend):
    x = cache(2)
    mask = Mask(kv_lengths=LENGTHS, q_padding=np.array([[False, True]] * ROWS))
    got = plain.fused(backend.dtype, backend=backend.name)(with_nan_in_unused_slots(x, mask), mask)
    plain.check(got, x, mask, dtype=backend.dtype, zero_fully_masked=True)


@each("cache", fused=True)
def test_a_bias_by_distance_and_a_cache_of_another_dtype(backend):
    x = cache(2)
    mask = causal(2)
    slopes = np.array([0.01, 0.1, 0.03, 0.5], np.float32)
    distance = (LENGTHS[:, None, None, None] - 2 + np.arange(2)[:, None]) - SLOTS
    with precision(jnp.float32):
        got = dot_product_attention(
            x[0],
            *(rows.astype(jnp.bfloat16) for rows in with_nan_in_unused_slots(x, mask)[1:]),
            bias=DistanceBias(slopes=slopes),
            mask=mask,
            backend=backend.name,
        )
    check(got, [*x, np.float32(-slopes[:, None, None] * abs(distance))], mask)


@only("triton", "blockwise")
@pytest.mark.parametrize("is_paged", [False, True], ids=["rows", "pages"])
def test_on_a_mesh_that_divides_rows_and_heads(backend, is_paged):
    x = cache(1)
    mask = causal(1)
    sharding = meshes.rows_on(data=2, model=2)
    arrays = with_nan_in_unused_slots(x, mask)
    options = {"sharding": sharding}
    if is_paged:  # the compiler then finds the sharding
        arrays, table = in_pages(arrays, 50)
        options = {"page_table": table}
    cache_sharding = NamedSharding(
        sharding.mesh, PartitionSpec(None if is_paged else "data", None, "model")
    )
    arrays = jax.device_put(arrays, [sharding, cache_sharding, cache_sharding])
    check(attend(backend, arrays, mask, **options), x, mask)


@only("blockwise")
@pytest.mark.parametrize("own_pages", [False, True])
def test_vmap_over_pages(backend, own_pages):
    x = cache(1)
    mask = causal(1)
    (query, *pools), table = in_pages(x, 50)
    factors = np.array([1, -2], np.float32)

    def scaled(factor):
        key, value = (pool * factor if own_pages else pool for pool in pools)
        return dot_product_attention(query * factor, key, value, mask=mask, page_table=table)

    for factor, got in zip(factors, jax.vmap(scaled)(factors), strict=True):
        check(got, [x[0] * factor, *(rows * factor if own_pages else rows for rows in x[1:])], mask)


@only("triton")
def test_the_kernel_loads_only_the_live_keys_and_values(backend, monkeypatch):
    loaded = []
    load = interpreter._AsOnAGpu.create_masked_load

    def counting(self, pointers, mask, *rest):
        if pointers.data.shape[1:] == (16,):  # rows of queries, keys or values
            loaded.append(int(mask.data.sum()))
        return load(self, pointers, mask, *rest)

    monkeypatch.setattr(interpreter._AsOnAGpu, "create_masked_load", counting)
    x = cache(1)
    mask = causal(1, window=(800, None))
    attend(backend, x, mask).block_until_ready()
    live = 2 * x[1][0, 0].size * plain.allowed_by(mask, ROWS, 1, ROOM).sum()
    assert live <= sum(loaded) <= 1.1 * live


@pytest.mark.parametrize(
    ("on_gpu", "rows", "room", "expected"),
    [
        (True, 8, 32768, "triton"),
        (True, 1, 32768, "stock"),
        (False, 1, 32768, "blockwise"),
        (False, 8, 128, "stock"),
    ],
)
def test_what_auto_chooses(on_gpu, rows, room, expected):
    query, key = (jax.ShapeDtypeStruct((rows, n, 1, 128), jnp.bfloat16) for n in (1, room))
    surroundings = testing.emulated_cudnn() if on_gpu else precision(None)
    with surroundings, selection.recording() as choices:
        jax.eval_shape(lambda *x: dot_product_attention(*x), query, key, key)
    (choice,) = choices.values()
    assert choice.backend == expected
    assert {refusal.about for _, refusal in choice.declined} <= {"decoding", "choice"}


def test_pages_have_no_gradient():
    (query, key, value), table = in_pages(cache(1), 50)
    with pytest.raises(NotImplementedError, match="page_table has no gradient"):
        jax.grad(lambda q: dot_product_attention(q, key, value, page_table=table).sum())(query)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": np.zeros((4, 8, 1, 16), np.int8)}, "Expected a key_scale for a key of 8 bits"),
        ({"value": np.zeros((4, 8, 1, 16), jnp.float8_e4m3fn)}, "Expected a value_scale"),
        ({"page_table": np.zeros((3, 2), np.int32)}, "pages a row. with B = 2"),
        ({"page_table": np.zeros((2, 2))}, "to hold integers"),
        ({"mask": Mask(kv_padding=np.zeros((2, 8), bool))}, r"\(2, 16\), got \(2, 8\)"),
    ],
)
def test_bad_pages(changes, message):
    pool = noise(0, 4, 8, 1, 16)
    arguments = {"key": pool, "value": pool, "page_table": np.zeros((2, 2), np.int32)} | changes
    with pytest.raises(ValueError, match=message):
        dot_product_attention(noise(1, 2, 1, 1, 16), **arguments)


@each("cache")
@pytest.mark.parametrize("queries", [16, 17])
@pytest.mark.parametrize("kind", ["mask_mod", "dense"])
def test_freed_pages_that_hold_nan(backend, queries, kind):
    query, key, value = plain.operands(1, queries, 2, 16, kv_len=256, kv_heads=1)
    fields = {"causal": True, "q_offset": np.int32([256 - queries])}

    def sinks_and_window(b, h, q, kv):
        return (kv < 4) | (q - kv < 40)

    if kind == "dense":
        dense = sinks_and_window(0, 0, *np.ogrid[256 - queries : 256, :256])
        mask = Mask(**fields, dense=dense[None, None])
    else:
        mask = Mask(**fields, mask_mod=sinks_and_window)
    pages = [rows.reshape(32, 8, 1, 16).copy() for rows in (key, value)]
    for pool in pages:
        pool[1:24] = np.nan
    options = {"page_table": np.arange(32)[None], "backend": backend.name}
    with precision(jnp.float32):
        got = dot_product_attention(query, *pages, mask=mask, **options)
        assert_matches(got, dense_attention(query, key, value, Mask(**fields), sinks_and_window))


@each("cache")
@pytest.mark.parametrize("as_table", [np.uint32, jnp.uint32, np.int64])
def test_a_huge_page_number_is_clamped(backend, as_table):
    query, key, value = plain.operands(3, 1, 1, 16, kv_len=16)
    huge, last = (
        dot_product_attention(query[:1], key, value, page_table=table, backend=backend.name)
        for table in (as_table(np.array([[2**32 - 1]], np.uint32)), np.int32([[2]]))
    )
    np.testing.assert_array_equal(huge, last)


@only("triton")
def test_the_gradients_of_a_cache_with_two_dtypes(backend):
    query, key, value = noise(0, 1, 16, 16, 16), noise(1, 1, 128, 1, 16), noise(2, 1, 128, 1, 16)

    def gradient(attend):
        return jax.grad(lambda value: jnp.square(attend(value)).sum())(value)

    narrow = key.astype(jnp.bfloat16)
    with precision(jnp.float32):
        got = gradient(lambda value: dot_product_attention(query, narrow, value, backend="triton"))
        assert_matches(got, gradient(lambda value: dense_attention(query, key, value)))
