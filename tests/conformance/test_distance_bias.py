"""A bias by distance, against the same bias written out as an array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from praxis import layers, pax_fiddle
from praxis.layers import attentions

from praxis_cudnn_attn import DistanceBias, Mask, dot_product_attention
from praxis_cudnn_attn.attention import selection
from tests.support import meshes, plain, samples
from tests.support.backends import each, only
from tests.support.parity import assert_matches, noise, with_gradients
from tests.support.samples import LENGTH, PACKED

BUCKETS = np.array([0, 0, 1, 2, 3, 4, 4], np.int32)
PLACES = samples.positions(PACKED) * 2


def compare(backend, mask, q_places, kv_places, positions, *, heads=3, sharding=None, **options):
    """Checks a `DistanceBias` that has the fields in `positions`.

    The reference's bias is an array, made from the distances between `q_places` and `kv_places`.
    """
    q_len, kv_len = q_places.shape[1], kv_places.shape[1]
    x = [
        *plain.operands(2, q_len, heads, 8, kv_len=kv_len),
        noise(4, heads, 5),
        abs(noise(5, heads)) / 32,
    ]
    distance = kv_places[:, None, :] - q_places[:, :, None]
    allowed = plain.allowed_by(mask, 2, q_len, kv_len)

    def fused(x):
        bias = DistanceBias(table=x[3], buckets=BUCKETS, slopes=x[4], **positions)
        return dot_product_attention(
            *x[:3], bias, mask, backend=backend.name, sharding=sharding, **options
        )

    def by_hand(x):
        bias = x[3][:, BUCKETS[np.clip(distance, -3, 3) + 3]].astype(jnp.float32)
        bias -= x[4].astype(jnp.float32)[:, None, None, None] * np.abs(distance).astype(np.float32)
        return plain.attend([*x[:3], bias.swapaxes(0, 1)], allowed, **options)

    rounded = None if backend.dtype == jnp.float32 else with_gradients(by_hand, backend.dtype)(x)
    reference = with_gradients(by_hand, jnp.float32)(x)
    assert_matches(with_gradients(fused, backend.dtype)(x), reference, rounded)


@pytest.mark.long(but=["triton-float32-h100", "stock-float32"])
@only("triton", "blockwise", "stock")
def test_positions_of_the_callers_own(backend):
    positions = {"q_positions": PLACES, "kv_positions": PLACES}
    compare(backend, Mask(segment_ids=PACKED), PLACES, PLACES, positions, logit_cap=3.0)


@each("functions", fused=True, also=["triton-float32-a100"])
@pytest.mark.long(but=["h100", "blockwise"])
def test_default_positions_follow_the_offset_over_several_tiles(backend):
    offset = np.array([60, 13], np.int32)
    places = np.arange(70) + offset[:, None], np.arange(130)[None]
    compare(backend, Mask(causal=True, q_offset=offset), *places, {}, heads=2, extra_logit=0.0)


@pytest.mark.long(but=["blockwise-float32-all-to-all"])
@only("blockwise")
@pytest.mark.parametrize("heads", [3, 4], ids=["ring", "all-to-all"])
def test_on_a_mesh(backend, heads):
    places = np.arange(LENGTH)[None]
    mesh = meshes.rows_on(data=2, seq=4)
    mask = Mask(causal=True, segment_ids=PACKED)
    compare(backend, mask, places, places, {}, heads=heads, sharding=mesh)


@only("triton-bfloat16-h100", "blockwise-bfloat16")
@pytest.mark.parametrize("ring", [False, True], ids=["one device", "ring"])
@pytest.mark.long(but=["one device"])
def test_distant_keys_do_not_magnify_rounding_in_the_slopes_gradient(backend, ring):
    """Stock Praxis rounds the logits' gradient in bfloat16, so it sets no useful limit here."""
    rows = plain.operands(2, 64, 3, 16)
    slopes = np.float32([1 / 8, -1 / 8, 1 / 64])
    kv_places = np.arange(64)[None] + 1000
    distance = np.float32(kv_places - np.arange(64)[:, None])
    mask = Mask(causal=True)

    def fused(slopes):
        return dot_product_attention(
            *(array.astype(backend.dtype) for array in rows),
            DistanceBias(slopes=slopes, kv_positions=kv_places),
            mask,
            backend=backend.name,
            sharding=meshes.rows_on(seq=2) if ring else None,
        )

    def by_hand(slopes):
        bias = -slopes[None, :, None, None] * distance
        return plain.attend([*rows, bias], plain.allowed_by(mask, 2, 64, 64))

    with selection.recording() as choices:
        got = with_gradients(fused, jnp.float32)(slopes)
    assert choices["dot_product_attention"].problem.on_ring == ring

    reference = with_gradients(by_hand, jnp.float32)(slopes)
    assert_matches(got["grad"], reference["grad"], rounding=2**-8)


@only("blockwise")
def test_gradients_in_a_shard_map_over_some_axes(backend):
    x = [*plain.operands(2, 16, 2, 8), noise(4, 2, 5), abs(noise(5, 2))]

    def attend(x, name=backend.name):
        return dot_product_attention(*x[:3], DistanceBias(table=x[3], slopes=x[4]), backend=name)

    on_mesh = jax.shard_map(
        attend,
        mesh=meshes.mesh(data=2, model=2),
        axis_names={"data"},
        in_specs=([jax.P("data")] * 3 + [jax.P()] * 2,),
        out_specs=jax.P("data"),
    )
    wanted = with_gradients(lambda x: attend(x, "stock"), backend.dtype)(x)
    assert_matches(with_gradients(on_mesh, backend.dtype)(x), wanted)


@pytest.mark.long(but=["triton-float32-h100"])
@each("functions", fused=True)
@pytest.mark.parametrize("bidirectional", [False, True])
def test_praxis_s_buckets_up_to_and_past_the_maximum_distance(backend, bidirectional):
    sizes = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
    bias = pax_fiddle.Config(layers.RelativeBias, bidirectional=bidirectional, **sizes)
    pair = samples.attention_pair(relative_bias_tpl=bias, jit=True)
    pair.check(backend, samples.sequences(), np.zeros((1, 1, 1, LENGTH), np.float32))


@pytest.mark.long(but=["LocalSelfAttentionAlibi"])
@only("triton")
@pytest.mark.parametrize(
    "cls", [attentions.LocalSelfAttentionAlibi, attentions.LocalSelfAttentionRelativeBias]
)
def test_praxis_s_local_layers(backend, cls):
    fields = {"left_context": 6, "right_context": 2, "block_size": 7, "attention_extra_logit": 1.0}
    pair = samples.attention_pair(cls, jit=True, **fields)
    pair.check(backend, samples.sequences(), attentions.segment_mask(jnp.asarray(PACKED)))


@only("stock")
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "with slopes, a table"),
        ({"slopes": np.ones(3)}, r"slopes to be floating and of shape \[N\] with N=2"),
        ({"table": np.ones((2, 4))}, "odd number, got 4"),
        ({"slopes": np.ones(2), "q_positions": np.ones((1, 8))}, "q_positions to be integer"),
    ],
)
def test_a_bias_that_does_not_fit(backend, fields, message):
    with pytest.raises(ValueError, match=message):
        dot_product_attention(*plain.operands(1, 8, 2, 4), DistanceBias(**fields))
