"""`attention_fn` in Linen's and NNX's multi-head attention, beside Flax's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

from praxis_cudnn_attn import DistanceBias, Mask, attention_fn
from praxis_cudnn_attn.attention import selection
from tests.support import plain
from tests.support.backends import only
from tests.support.parity import assert_matches, noise, with_gradients
from tests.support.samples import LENGTH, PACKED, WIDTH

DENSE = nn.combine_masks(
    nn.make_causal_mask(PACKED), nn.make_attention_mask(PACKED, PACKED, jnp.equal)
)
INPUTS = noise(0, 2, LENGTH, WIDTH)
BLOCKWISE = functools.partial(attention_fn, backend="blockwise")


def linen(function, dtype, mask, inputs=INPUTS):
    def layer(**fields):
        return nn.MultiHeadDotProductAttention(num_heads=4, dtype=dtype, **fields)

    variables = layer().init(jax.random.key(0), inputs)
    return with_gradients(lambda x: layer(attention_fn=function).apply(*x, mask=mask), dtype)(
        (variables, inputs)
    )


def in_nnx(function, dtype, mask):
    layer = nnx.MultiHeadAttention(
        4, WIDTH, dtype=dtype, decode=False, attention_fn=function, rngs=nnx.Rngs(0)
    )
    graph, state = nnx.split(layer)
    return with_gradients(lambda x: nnx.merge(graph, x[0])(x[1], mask=mask), dtype)((state, INPUTS))


@pytest.mark.long(but=["cudnn-bfloat16-h100-nnx"])
@only("cudnn")
@pytest.mark.parametrize(
    ("run", "stock", "mask"),
    [
        (linen, nn.dot_product_attention, DENSE),
        (linen, nn.dot_product_attention, Mask(causal=True, segment_ids=PACKED)),
        (in_nnx, nnx.dot_product_attention, Mask(causal=True, segment_ids=PACKED)),
    ],
    ids=["linen, array", "linen, Mask", "nnx"],
)
def test_same_results(backend, run, stock, mask):
    got = run(functools.partial(attention_fn, backend=backend.name), backend.dtype, mask)
    rounded = None if backend.dtype == jnp.float32 else run(stock, backend.dtype, DENSE)
    assert_matches(got, run(stock, jnp.float32, DENSE), rounded)


@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
def test_any_number_of_batch_axes(batch):
    inputs = noise(1, *batch, 8, WIDTH)
    mask = noise(2, *batch[1:], 1, 8, 8)[(None,) * len(batch[:1])] > -0.5
    got, wanted = (
        linen(f, jnp.float32, mask, inputs) for f in (BLOCKWISE, nn.dot_product_attention)
    )
    assert_matches(got, wanted)


def test_dropout_reaches_the_kernel():
    def run(inputs=INPUTS, **fields):
        layer = nn.MultiHeadDotProductAttention(
            num_heads=4, attention_fn=BLOCKWISE, dropout_rate=0.5, **fields
        )
        return layer.init_with_output(
            {"params": jax.random.key(0), "dropout": jax.random.key(1)}, inputs
        )[0]

    assert not np.allclose(
        run(deterministic=False, broadcast_dropout=False), run(deterministic=True)
    )
    # By default, Flax drops the same probabilities in every row.
    rows = np.broadcast_to(INPUTS[:1], INPUTS.shape)
    np.testing.assert_array_equal(*run(rows, deterministic=False))
    assert not np.allclose(*run(rows, deterministic=False, broadcast_dropout=False))


def test_sown_weights_come_from_flax_s_own_function(log):
    def sown(function, mask):
        layer = nn.MultiHeadDotProductAttention(num_heads=4, attention_fn=function)
        arguments = {"mask": mask, "sow_weights": True, "mutable": True}
        return layer.init_with_output(jax.random.key(0), INPUTS, **arguments)

    assert_matches(
        sown(attention_fn, Mask(causal=True, segment_ids=PACKED)),
        sown(nn.dot_product_attention, DENSE),
    )
    assert "since sow_weights asks for the weights" in log()[0]


def test_a_precision_reaches_the_kernel():
    layer = nn.MultiHeadDotProductAttention(4, attention_fn=BLOCKWISE, precision="highest")
    with selection.recording() as choices:
        jax.eval_shape(layer.init, jax.random.key(0), INPUTS)
    assert choices["dot_product_attention"].problem.precision == "highest"


@pytest.mark.parametrize(
    ("run", "stock"), [(linen, nn.dot_product_attention), (in_nnx, nnx.dot_product_attention)]
)
def test_flax_cannot_override_a_structure(run, stock):
    causal = functools.partial(BLOCKWISE, structure=Mask(causal=True))
    documents = nn.make_attention_mask(PACKED, PACKED, jnp.equal)
    assert_matches(run(causal, jnp.float32, documents), run(stock, jnp.float32, DENSE))


@pytest.mark.parametrize("given_as", ["structure", "mask"])
def test_decoding_equals_the_whole_sequence(given_as):
    x, ids = INPUTS[:, 5:13], PACKED[:, 5:13]
    mask = Mask(causal=True, window=(2, 0), segment_ids=ids)
    bound, passed = ({}, {"mask": mask}) if given_as == "mask" else ({"structure": mask}, {})
    function = functools.partial(attention_fn, **bound)
    layer = nnx.MultiHeadAttention(4, WIDTH, attention_fn=function, rngs=nnx.Rngs(0))
    whole = layer(x, decode=False, **passed)
    layer.init_cache(x.shape)
    steps = [layer(x[:, at : at + 1], decode=True, **passed) for at in range(8)]
    assert_matches(jnp.concatenate(steps, axis=1), whole)

    module = nn.MultiHeadDotProductAttention(4, attention_fn=function)
    whole, variables = module.init_with_output(jax.random.key(0), x, **passed)
    module = module.clone(decode=True)
    steps = []
    cache = {"cache": module.init(jax.random.key(0), x)["cache"]}
    for at in range(8):
        out, cache = module.apply(variables | cache, x[:, at : at + 1], mutable="cache", **passed)
        steps.append(out)
    assert_matches(jnp.concatenate(steps, axis=1), whole)


STEPS = 5
GATE = jnp.asarray(noise(4, 2, 4, STEPS))
FUNCTIONS = {
    "is_causal": True,
    "mask_mod": lambda b, h, q, kv: (kv == 0) | (q - kv <= h % 2),
    "score_mod": lambda score, b, h, q, kv: score + GATE[b, h, kv] * (q - kv),
}
SPREAD = np.arange(STEPS)[None] ** 2
BOUND = {
    "is_causal": {"is_causal": True},
    "functions": FUNCTIONS,
    "window": {"local_window_size": (1, 0)},
    "lengths": {"is_causal": True, "query_seq_lengths": np.array([3, 5])},
    "array bias": {"is_causal": True, "bias": noise(1, 4, STEPS, STEPS)},
    "ALiBi": {"is_causal": True, "bias": DistanceBias(slopes=abs(noise(2, 4)))},
    "positions": {
        "is_causal": True,
        "bias": DistanceBias(table=noise(3, 4, 9), q_positions=SPREAD, kv_positions=SPREAD),
    },
}


@pytest.mark.long
def test_functions_in_training_and_while_nnx_decodes():
    x = INPUTS[:, :STEPS]
    behind = np.subtract(*np.indices((STEPS, STEPS)))
    seen = (behind >= 0) & ((np.arange(STEPS) == 0) | (behind <= np.arange(4)[:, None, None] % 2))
    stock = functools.partial(nn.dot_product_attention, bias=GATE[:, :, None] * behind)
    ours = functools.partial(BLOCKWISE, **FUNCTIONS)
    assert_matches(linen(ours, jnp.float32, None, x), linen(stock, jnp.float32, seen[None], x))

    layer = nnx.MultiHeadAttention(4, WIDTH, attention_fn=ours, rngs=nnx.Rngs(0))
    whole = layer(x, decode=False, is_causal=True)
    layer.init_cache(x.shape)
    step = nnx.jit(lambda layer, token: layer(token, decode=True))
    steps = [step(layer, x[:, at : at + 1]) for at in range(STEPS)]
    assert_matches(jnp.concatenate(steps, axis=1), whole)


@pytest.mark.long(but=["is_causal", "functions", "lengths"])
@pytest.mark.parametrize("bound", BOUND.values(), ids=BOUND)
def test_what_is_bound_holds_while_linen_decodes(bound):
    """The caller's array hides one token, even from itself, so it does not say the position."""
    x = INPUTS[:, :STEPS]
    seen = np.tile(np.arange(STEPS) != 2, (2, 1, 1, 1))
    module = nn.MultiHeadDotProductAttention(
        4, attention_fn=functools.partial(attention_fn, **bound)
    )
    whole, variables = jax.jit(module.init_with_output)(jax.random.key(0), x, mask=seen)
    module = module.clone(decode=True)

    def step(cache, token):
        out, cache = module.apply(variables | cache, token[:, None], mask=seen, mutable="cache")
        return cache, out[:, 0]

    shapes = jax.eval_shape(module.init, jax.random.key(0), x)["cache"]
    with jax.checking_leaks():
        _, steps = jax.lax.scan(
            step, {"cache": jax.tree.map(jnp.zeros_like, shapes)}, x.swapaxes(0, 1)
        )
    assert_matches(steps.swapaxes(0, 1), whole)


@pytest.mark.parametrize("sow_weights", [False, True])
def test_a_window_and_a_distance_bias_while_nnx_decodes(sow_weights):
    def layer(function):
        return nnx.MultiHeadAttention(4, WIDTH, attention_fn=function, rngs=nnx.Rngs(0))

    x = INPUTS[:, :STEPS]
    slopes = abs(noise(2, 4))
    behind = np.subtract(*np.indices((STEPS, STEPS)))
    stock = layer(
        functools.partial(nnx.dot_product_attention, bias=-slopes[:, None, None] * behind)
    )
    whole = stock(x, mask=np.tile((behind >= 0) & (behind <= 1), (2, 4, 1, 1)), decode=False)
    ours = layer(
        functools.partial(attention_fn, local_window_size=1, bias=DistanceBias(slopes=slopes))
    )
    ours.init_cache(x.shape)
    flags = {"decode": True, "is_causal": True, "sow_weights": sow_weights}
    steps = [ours(x[:, at : at + 1], **flags) for at in range(STEPS)]
    assert_matches(jnp.concatenate(steps, axis=1), whole)


def test_causality_and_windows_follow_each_row_s_own_position():
    query, key, value = plain.operands(2, 1, 2, 8, kv_len=8)
    written = (np.arange(8) < np.array([[3], [8]]))[:, None, None]
    got = attention_fn(query, key, value, mask=written, local_window_size=(1, 0))
    last_two = written & (np.arange(8) >= np.array([[1], [6]]))[:, None, None]
    assert_matches(got, jax.nn.dot_product_attention(query, key, value, mask=last_two))

    got = attention_fn(query, key, value, mask=Mask(q_offset=6), structure=Mask(), is_causal=True)
    assert_matches(got, jax.nn.dot_product_attention(query, key[:, :7], value[:, :7]))
