"""Caches of 8 bits, mixed batches and latent heads. See also test_combinations.py."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from praxis import base_layer, decoder_utils, layers, pax_fiddle

from praxis_cudnn_attn import Mask, dot_product_attention, testing
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.backends.triton import call
from praxis_cudnn_attn.attention.checks import self_check
from tests.support import plain
from tests.support.backends import each, only
from tests.support.dense import dense_attention
from tests.support.manual import PAGES, ROOT, blocks
from tests.support.parity import assert_matches, noise, precision

QUERY, CACHE = noise(0, 9, 2, 16), noise(1, 3, 40, 1, 16)


@pytest.fixture(scope="module")
def manual():
    """Runs the code of docs/serving.md, and gives the names that it defines."""
    names = {"__name__": "serving"}
    exec("\n".join(blocks(PAGES[ROOT / "docs/serving.md"], "python")), names)
    return names


@only("triton", "blockwise")
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn, jnp.float8_e5m2, "by its bits"])
def test_every_value_of_8_bits_is_widened_exactly(backend, dtype, monkeypatch, fresh_traces):
    if dtype == "by its bits":  # as on an A100
        monkeypatch.setattr(
            call.Call, "_fp8_format", lambda _, x: "e4m3, by its bits" if x.itemsize == 1 else ""
        )
        dtype = jnp.float8_e4m3fn
    value = np.arange(256, dtype=np.uint8).view(dtype).reshape(1, 1, 1, 256)
    query = np.ones((1, 1, 1, 16), np.float32)
    with precision(jnp.float32):
        out = dot_product_attention(query, query, value, value_scale=2, backend=backend.name)
    np.testing.assert_array_equal(out, 2 * value.astype(np.float32))


@each("cache")
def test_a_latent_head_of_576_under_many_query_heads(backend):
    query, key = noise(0, 2, 1, 40, 576), noise(1, 2, 70, 1, 576)
    mask = Mask(kv_lengths=np.int32([70, 19]))
    with precision(jnp.float32):
        got = dot_product_attention(
            query, key, None, value_size=512, mask=mask, backend=backend.name
        )
        assert_matches(got, dense_attention(query, key, key[..., :512], mask))


@each("cache")
def test_the_largest_logits_of_a_mixed_batch_on_an_explicit_mesh(backend):
    mesh = jax.make_mesh((2,), ("heads",), axis_types=(jax.sharding.AxisType.Explicit,))
    cache = np.repeat(CACHE, 2, axis=2)

    def largest(query, cache, name):
        options = {
            "query_starts": np.int32([0, 4, 4, 8]),
            "return_max_logit": True,
            "backend": name,
        }
        return dot_product_attention(query, cache, cache, **options)[1][::2]

    with precision(jnp.float32):
        logits = np.einsum("tnh,bsnh->btns", QUERY, cache) / 4
        wanted = np.stack([logits[0, :4].max(axis=(0, 2)), logits[2, 4:8].max(axis=(0, 2))])
        with jax.set_mesh(mesh):
            query = jax.device_put(QUERY, jax.P(None, "heads"))
            sharded = jax.device_put(cache, jax.P(None, None, "heads"))
            assert_matches(largest(query, sharded, backend.name), wanted)


@each("cache")
@pytest.mark.long(but=["blockwise", "stock"])
def test_one_program_serves_any_mix_and_any_traced_starts(backend):
    query, key = noise(0, 150, 4, 16), noise(1, 4, 160, 2, 16)

    @jax.jit
    def attend(starts):
        mask = Mask(causal=True, q_offset=jnp.array([3, 0, 9, 10]))
        return dot_product_attention(
            query, key, -key, mask=mask, query_starts=starts, backend=backend.name
        )

    for starts in ([0, 1, 141, 141, 146], [0, 0, 0, 0, 0], [2, 19, 20, 53, 150]):
        wanted = np.zeros_like(query)
        with precision(jnp.float32):
            for row, offset in enumerate([3, 0, 9, 10]):
                tokens = slice(*starts[row : row + 2])
                keys = key[row : row + 1]
                mask = Mask(causal=True, q_offset=np.int32([offset]))
                wanted[tokens] = dense_attention(query[None, tokens], keys, -keys, mask)[0]
            np.testing.assert_allclose(attend(jnp.array(starts)), wanted, atol=1e-5)
    with precision(jnp.float32):  # the emulator raises at any load outside the arrays
        got = attend(jnp.array([-5, 90, 7, 2**30, 0]))
        clamped = attend(jnp.array([0, 90, 90, 150, 150]))
    np.testing.assert_array_equal(got, clamped)
    assert attend._cache_size() == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"query_starts": [0, 5, 3, 9]}, r"never decrease.*\[0, 5, 3, 9\]"),
        ({"query_starts": [0, 5, 6, 10]}, "at most 9 tokens"),
        ({"query_starts": [0, 9]}, r"with B\+1 starts"),
        ({"query_starts": [0.0, 1, 2, 3]}, r"B\+1 integers"),
        ({"query_seq_lengths": [1, 1, 1]}, "got both"),
        ({"dropout_rate": 0.1, "dropout_key": jax.random.key(0)}, "no dropout with query_starts"),
        ({"key": CACHE.astype(np.int8)}, "Expected a key_scale for a key of 8 bits"),
        ({"key": CACHE.astype(np.uint8), "key_scale": 1}, "may also be int8, float8_e4m3fn"),
        ({"key_scale": np.ones(16)}, r"broadcast to \(3, 40, 1, 1\), got \(16,\)"),
        ({"value": None}, "got neither"),
        ({"value_size": 8}, "got both"),
        ({"value": None, "value_size": 17}, "from 1 to 16"),
        ({"value": None, "value_size": 8, "value_scale": 1}, "key_scale serves both"),
    ],
)
def test_bad_input(arguments, message):
    valid = {"query": QUERY, "key": CACHE, "value": CACHE, "query_starts": [0, 1, 2, 9]}
    with pytest.raises(ValueError, match=message):
        dot_product_attention(**valid | arguments)


@each("cache")
@pytest.mark.parametrize("name", ["key_scale", "value_scale", "query_starts", "value_size"])
def test_there_is_no_gradient(backend, name):
    options = {name: {"query_starts": [0, 1, 2, 9], "value_size": 8}.get(name, 0.5)}
    query = QUERY if name == "query_starts" else QUERY.reshape(3, 3, 2, 16)
    attend = functools.partial(dot_product_attention, backend=backend.name, **options)
    with pytest.raises(NotImplementedError, match=f"{name} has no gradient"):
        jax.eval_shape(
            jax.grad(lambda q: attend(q, CACHE, None if name == "value_size" else CACHE).sum()),
            query,
        )


@pytest.mark.long
def test_the_self_check_covers_a_served_call(monkeypatch, fresh_traces, request):
    monkeypatch.setenv(self_check.SETTING, "1")
    request.addfinalizer(self_check.forget)

    def trace():
        pool = jnp.zeros((6, 16, 1, 24), jnp.int8)
        options = {
            "page_table": np.zeros((3, 2), np.int32),
            "key_scale": jnp.ones((6, 16, 1, 1)),
            "value_size": 16,
            "backend": "triton",
            "query_starts": [0, 1, 2, 9],
            "mask": Mask(causal=True, q_offset=np.int32([1, 2, 3])),
        }
        with testing.emulated_cudnn():
            jax.eval_shape(
                lambda: dot_product_attention(
                    jnp.zeros((9, 2, 24), "bfloat16"), pool, None, **options
                )
            )

    trace()
    monkeypatch.setattr(call, "_scale_strides", lambda _: call.Strides(0, 0, 0, 0))
    with pytest.raises(selection.BackendError, match="failed its self-check"):
        trace()


@only("triton", "blockwise")
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.int8])
@pytest.mark.long(but=["triton-float32-h100-int8", "blockwise-float32-float32"])
def test_the_manual_s_server_generates_what_plain_attention_does(backend, dtype, manual):
    prompts = [[5, 1, 9, 2, 6, 5, 3, 5, 8, 9, 7], [3], [2, 7, 1, 8]]
    weights = manual["weights"]

    def next_token(tokens):
        x = weights["embedding"][jnp.array(tokens)] + weights["position"][: len(tokens)]
        query, key, value = (jnp.einsum("td,dnh->tnh", x, weights[name])[None] for name in "qkv")
        if dtype == jnp.int8:
            key, value = (jnp.multiply(*manual["quantised"](rows, dtype)) for rows in (key, value))
        out = jax.nn.dot_product_attention(query, key, value, is_causal=True)[0, -1]
        return int(((x[-1] + out.ravel()) @ weights["output"]).argmax())

    with precision(jnp.float32):
        jax.clear_caches()
        got = manual["generate"](prompts, 4, dtype)
        wanted = [list(sequence) for sequence in prompts]
        for _ in range(4):
            wanted = [[*sequence, next_token(sequence)] for sequence in wanted]
    assert got == wanted
    assert len({token for sequence in got for token in sequence[-4:]}) > 4


@only("blockwise")
@pytest.mark.long
def test_the_manual_s_pax_layer_decodes_from_8_bits(backend, manual):
    tokens = np.random.default_rng(0).integers(32, size=(2, 12))

    def logits(cls):
        config = pax_fiddle.Config(layers.TransformerLm, name="lm", model_dims=32, vocab_size=32)
        stack = config.stacked_transformer_tpl.set(num_layers=1, num_heads=2, hidden_dims=32)
        stack.transformer_layer_params_tpl.tr_atten_tpl = pax_fiddle.Config(
            cls, atten_logit_cap=2.0
        )
        model = base_layer.instantiate(config)
        paddings = np.zeros((2, 11))
        variables = model.init(jax.random.key(0), tokens[:, :11], paddings)
        apply = functools.partial(model.apply, mutable=[base_layer.DECODE_CACHE])
        _, cache = apply(
            {"params": variables["params"]}, tokens[:, :11], paddings, start_time_step=11
        )
        variables = {"params": variables["params"]}
        _, cache = apply(
            variables | cache, decoder_utils.pad_state_fn(5), method=model.transform_decode_state
        )
        out, cache = apply(variables | cache, tokens[:, 11], method=model.extend_step)
        return out.logits, {
            leaf.dtype.name for leaf in jax.tree.leaves(cache) if np.size(leaf) > 500
        }

    with base_layer.JaxContext.new_context(), precision(jnp.float32):
        (got, kept), (wanted, _) = logits(manual["Int8Cache"]), logits(layers.DotProductAttention)
    assert kept == {"int8"}
    assert_matches(got, wanted, rounding=2**-7)  # of the cache's own 8 bits


@each("cache", fused=True)
def test_a_mixed_batch_skips_tiles_by_its_mask_function(backend):
    """A prompt of several tiles, an empty row and single tokens, each at an offset of its own."""
    counts = np.array([1, 150, 0, 1, 37])
    offsets = np.int32([290, 100, 5, 64, 200])
    query, key, value = plain.operands(5, 150, 2, 16, kv_len=300, kv_heads=1)
    mask = Mask(causal=True, q_offset=offsets, mask_mod=lambda b, h, q, kv: q // 128 == kv // 128)

    def end_to_end(rows):
        return np.concatenate([row[:count] for row, count in zip(rows, counts, strict=True)])

    position = offsets[:, None, None] + np.arange(150)[:, None]
    place = np.arange(300)
    allowed = (place <= position) & (place // 128 == position // 128)
    with precision(jnp.float32):
        wanted = jax.nn.dot_product_attention(query, key, value, mask=allowed[:, None])
        starts = np.cumsum([0, *counts])
        got = dot_product_attention(
            end_to_end(query), key, value, mask=mask, query_starts=starts, backend=backend.name
        )
    assert_matches(got, end_to_end(np.asarray(wanted)))
