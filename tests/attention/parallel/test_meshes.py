"""On 4 and 8 CPU devices, outputs and gradients equal those of stock Praxis on one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from praxis import base_layer, pax_fiddle
from praxis.layers import multi_query_attention

from praxis_cudnn_attn import Mask, dot_product_attention, fuse_attention
from praxis_cudnn_attn.attention import backends, selection
from praxis_cudnn_attn.attention.kernels import Nothing
from praxis_cudnn_attn.attention.parallel.ring import Ring, Zigzag
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.attention.types import Operands, Problem
from tests.support import meshes, plain, samples
from tests.support.backends import each, only
from tests.support.parity import Pair, assert_matches, noise, with_gradients
from tests.support.samples import LENGTH, PACKED, SEGMENTS

CAUSAL_PACKED = Mask(causal=True, segment_ids=PACKED)
PREFIX = Mask(causal=True, prefix=samples.positions(SEGMENTS["one document"]) < 17)
WINDOW = Mask(window=(15, 0), kv_padding=SEGMENTS["left padded"] == 0)
ARBITRARY = Mask(dense=noise(5, 2, 1, LENGTH, LENGTH) > 0)


def check(backend, sharding, x, mask, **options):
    """Checks a sharded call against stock, and returns the route that the sequence took."""
    with selection.recording() as choices:
        run = plain.fused(backend.dtype, backend=backend.name, sharding=sharding, **options)
        got = run(x, mask)
    plain.check(got, x, mask, dtype=backend.dtype, **options)
    (choice,) = choices.values()
    return choice.across_devices


@only("cudnn", "splash")
def test_rows_and_heads_with_fewer_key_heads_than_shards(backend):
    x = plain.operands(2, LENGTH, 8, 8, kv_heads=2)
    assert check(backend, meshes.rows_on(data=2, model=4), x, CAUSAL_PACKED) == ""


@only("blockwise")
@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(3, 6, 3), (1, 1, 1)])
def test_sizes_that_the_mesh_does_not_divide(backend, batch, heads, kv_heads):
    x = plain.operands(batch, LENGTH, heads, 8, kv_heads=kv_heads, bias=(1, heads, LENGTH, LENGTH))
    check(backend, meshes.rows_on(data=2, model=4), x, Mask(causal=True))


@only("blockwise")
def test_a_layer_s_mask_by_head_when_the_mesh_does_not_divide_the_heads(backend):
    config = samples.attention(num_heads=3, ici_mesh_shape=[2], mesh_axis_names=["model"])
    config.activation_split_dims_mapping.blnh = [None, None, "model", None]
    layer = base_layer.instantiate(fuse_attention(config, backend.name))
    x = noise(0, 2, LENGTH, samples.WIDTH)
    allowed = noise(1, 2, 3, LENGTH, LENGTH) > 0

    def run():
        call = jax.jit(lambda *arguments: layer.init_with_output(*arguments)[0][0])
        with base_layer.JaxContext.new_context():
            return call(jax.random.key(0), x, x, x, Mask(dense=allowed))

    on_one_device = run()
    with meshes.mesh(model=2):
        assert_matches(run(), on_one_device)


@pytest.mark.long(but=["cudnn-bfloat16-h100-placed", "blockwise-float32-stated"])
@only("cudnn", "triton", "blockwise")
@pytest.mark.parametrize("stated", [False, True], ids=["placed by the compiler", "stated"])
def test_a_shared_bias_with_sharded_rows(backend, stated):
    sharding = meshes.rows_on(data=2, model=2)
    x = plain.operands(2, LENGTH, 4, 8, bias=(1, 1 if stated else 4, LENGTH, LENGTH))
    run = plain.fused(backend.dtype, backend=backend.name, sharding=sharding if stated else None)
    got = run([*jax.device_put(x[:3], sharding), x[3]], CAUSAL_PACKED)
    plain.check(got, x, CAUSAL_PACKED, dtype=backend.dtype)


@only("blockwise")
def test_an_unstated_sequence_sharding_is_divided_by_heads_or_reported(backend, log):
    sharding = meshes.rows_on(seq=4)
    for heads, reported in ((4, False), (3, True)):
        x = plain.operands(2, LENGTH, heads, 8)
        got = plain.fused(backend.dtype, backend=backend.name)(jax.device_put(x, sharding), PREFIX)
        plain.check(got, x, PREFIX, dtype=backend.dtype)
        assert any("repeated along mesh axis 'seq'" in line for line in log()) == reported


@each(fused=True)
@pytest.mark.long(but=["cudnn", "blockwise"])
def test_all_to_all_beside_data_and_tensor_parallelism(backend):
    x = plain.operands(2, LENGTH, 8, 8, kv_heads=2)
    sharding = meshes.rows_on(data=2, seq=2, model=2)
    cap = 2.0 if "logit_cap" in backends.get(backend.name).features else None
    assert check(backend, sharding, x, CAUSAL_PACKED, logit_cap=cap).startswith("all-to-all")


@each(fused=True)
@pytest.mark.long
def test_ring_where_the_heads_do_not_divide(backend):
    x = plain.operands(2, LENGTH, 2, 8, kv_heads=1)
    sharding = meshes.rows_on(data=2, seq=4)
    assert check(backend, sharding, x, CAUSAL_PACKED, extra_logit=0.0).startswith("ring")


@only("blockwise")
@pytest.mark.parametrize(("heads", "route"), [(4, "all-to-all"), (3, "ring")])
@pytest.mark.parametrize("mask", [PREFIX, WINDOW, ARBITRARY], ids=["prefix", "window", "arbitrary"])
@pytest.mark.long(but=["prefix-3", "window-3", "arbitrary-4"])
def test_masks_with_a_bias_on_each_route(backend, heads, route, mask):
    x = plain.operands(2, LENGTH, heads, 8, bias=(1, heads, LENGTH, LENGTH))
    assert check(backend, meshes.rows_on(seq=4), x, mask).startswith(route)


@only("blockwise")
def test_cross_attention_on_a_ring_of_two_axes(backend):
    sharding = NamedSharding(meshes.mesh(a=2, b=4), P(None, ("b", "a")))
    x = plain.operands(2, 16, 2, 8, kv_len=LENGTH)
    check(backend, sharding, x, Mask(causal=True, kv_padding=SEGMENTS["left padded"] == 0))


def test_a_mesh_that_cannot_work_is_named():
    x = plain.operands(2, 50, 4, 8)
    with pytest.raises(ValueError, match=r"'seq' of size 4, which does not divide 50 queries"):
        jax.eval_shape(lambda: dot_product_attention(*x, sharding=meshes.rows_on(seq=4)))


@pytest.mark.long(but=["cudnn-bfloat16-h100-inside", "blockwise-float32-outside"])
@each(fused=True)
@pytest.mark.parametrize("gradient", ["inside", "outside"])
def test_inside_a_callers_shard_map(backend, gradient):
    x = plain.operands(2, LENGTH, 4, 8)
    d_out = jnp.asarray(noise(99, *x[0].shape), backend.dtype)
    rows = P("data", None, "model")

    def attend(x, ids):
        mask = Mask(causal=True, segment_ids=ids)
        return dot_product_attention(*x, mask=mask, backend=backend.name)

    def both_passes(x, ids, d_out):
        out, pull_back = jax.vjp(lambda x: attend([a.astype(backend.dtype) for a in x], ids), x)
        return {"out": out, "grad": pull_back(d_out)[0]}

    on_mesh = {"mesh": meshes.mesh(data=2, model=2), "out_specs": rows}
    if gradient == "inside":
        run = jax.shard_map(both_passes, in_specs=(rows, P("data"), rows), **on_mesh)
        got = jax.jit(run)(x, PACKED, d_out)
    else:
        run = jax.shard_map(attend, in_specs=(rows, P("data")), **on_mesh)
        got = with_gradients(run, backend.dtype)(x, PACKED)
    plain.check(got, x, CAUSAL_PACKED, dtype=backend.dtype)


@only("blockwise")
def test_a_bias_that_a_callers_shard_map_shares(backend):
    x = plain.operands(2, LENGTH, 4, 8, bias=(1, 4, LENGTH, LENGTH))
    run = jax.shard_map(
        lambda x: dot_product_attention(*x, backend=backend.name),
        mesh=meshes.mesh(data=2, model=2),
        axis_names={"data"},
        in_specs=([P("data")] * 3 + [P()],),
        out_specs=P("data"),
    )
    plain.check(with_gradients(run, backend.dtype)(x), x, dtype=backend.dtype)


@only("blockwise")
def test_a_mesh_with_explicit_axes(backend):
    grid = jax.make_mesh((2, 2), ("data", "seq"), (AxisType.Explicit,) * 2)
    x = plain.operands(2, LENGTH, 4, 8)
    rows = NamedSharding(grid, P("data", "seq"))

    @jax.jit
    def run(x, d_out):
        out, pull_back = jax.vjp(
            lambda x: dot_product_attention(*x, mask=CAUSAL_PACKED, backend=backend.name), x
        )
        return {"out": out, "grad": pull_back(d_out)[0]}

    got = run(*jax.device_put((x, noise(99, *x[0].shape)), rows))
    assert got["out"].sharding.is_equivalent_to(rows, 4)
    plain.check(got, x, CAUSAL_PACKED, dtype=backend.dtype)


@only("auto")
@pytest.mark.parametrize(
    ("kind", "sizes", "atten", "route"),
    [
        ("repeated", {"stage": 1, "data": 2, "seq": 2, "mdl": 2}, None, "all-to-all"),
        ("pipelined", {"stage": 2, "data": 1, "seq": 2, "mdl": 2}, None, "all-to-all"),
        pytest.param(
            "repeated",
            {"stage": 1, "data": 1, "seq": 8, "mdl": 1},
            "multi-query",
            "ring",
            marks=pytest.mark.long,
        ),
    ],
    ids=["scan and remat", "pipeline", "multi-query"],
)
@pytest.mark.long
def test_a_model_with_praxis_s_own_seq_axis(backend, kind, sizes, atten, route):
    if atten:
        atten = pax_fiddle.Config(
            multi_query_attention.MultiQueryDotProductAttention, num_kv_heads=2
        )
    config = samples.sharded(samples.language_model(samples.stack(kind, atten=atten)), sizes)
    pair = Pair(config, samples.call_language_model)
    segment_ids = np.concatenate([PACKED, SEGMENTS["left padded"]])
    with meshes.mesh(**sizes), selection.recording() as choices:
        pair.check(backend, (), segment_ids)
    assert all(choice.across_devices.startswith(route) for choice in choices.values())
    assert choices


@only("blockwise")
@pytest.mark.parametrize("size", [3, 8])
@pytest.mark.long
def test_a_balanced_ring_keeps_the_order_of_the_tokens(backend, size):
    mask = Mask(causal=True, segment_ids=PACKED, kv_padding=PACKED == 0, q_padding=PACKED == 2)
    route = check(backend, meshes.rows_on(seq=size), plain.operands(2, LENGTH, 1, 8), mask)
    assert route.startswith("ring")


@dataclasses.dataclass
class Counting(Nothing):
    """A kernel that reports its number of logits as its launches, so that a ring adds them up."""

    logits: jax.Array

    def launches(self, backend):
        return {backend: self.logits}


@only("triton")
def test_the_busiest_device_of_a_causal_ring_does_little_more_than_the_mean(backend):
    length = 2**12
    mask = Mask(causal=True)
    problem = Problem(current_target(), 1, length, length, 1, 1, 128, jnp.dtype("bfloat16"), mask)
    route = selection.choose(problem, selection.Caller()).route
    (triton,) = backends.get("triton").branches(problem)

    def counting(mask, operands):
        return Counting(
            triton.kernel(route.make_share(mask, operands)).visited_logits(operands)["forward"]
        )

    def on_each_device(kind):
        def count():
            rows = Operands(*[jnp.zeros((1, length, 1, 1))] * 3)
            return kind(("seq",), mask, counting, rows).launches("triton")["triton"][None]

        on_mesh = {"mesh": meshes.mesh(seq=8), "in_specs": (), "out_specs": P("seq")}
        return np.asarray(jax.jit(jax.shard_map(count, check_vma=False, **on_mesh))())

    plain_ring, balanced = on_each_device(Ring), on_each_device(Zigzag)
    assert plain_ring.max() > 1.8 * plain_ring.mean()
    assert balanced.max() <= 1.15 * balanced.mean()
    assert balanced.sum() <= 1.01 * (8 * length) ** 2 / 2
