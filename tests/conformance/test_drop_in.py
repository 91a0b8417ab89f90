"""What callers of `jax.nn.dot_product_attention`, and of other libraries, expect."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from praxis_cudnn_attn import Mask, dot_product_attention
from praxis_cudnn_attn.attention import selection
from tests.support import plain
from tests.support.backends import each, only
from tests.support.parity import assert_matches, noise, with_gradients
from tests.support.samples import LENGTH, PACKED

MASK = Mask(causal=True, segment_ids=PACKED, q_padding=PACKED == 0)


def compare(backend, ours, theirs, x):
    rounded = None if backend.dtype == jnp.float32 else with_gradients(theirs, backend.dtype)(x)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = with_gradients(ours, backend.dtype)(x)
    assert_matches(got, with_gradients(theirs, jnp.float32)(x), rounded)


@each()
@pytest.mark.long(but=["cudnn-bfloat16-h100", "blockwise-float32", "stock-float32"])
def test_sinks_a_traced_scale_a_value_size_and_the_residual(backend):
    x = [*plain.operands(2, LENGTH, 16, 24, kv_heads=1)[:2], noise(2, 2, LENGTH, 1, 16)]
    x += [noise(3, 16), np.float32(0.25)]
    allowed = plain.allowed_by(MASK, 2, LENGTH, LENGTH)

    def joined(out, lse):
        assert (lse.dtype, lse.shape) == (jnp.float32, (2, LENGTH, 16))
        return jnp.concatenate([out.astype(jnp.float32), lse[..., None]], axis=-1)

    def ours(x):
        options = {"extra_logit": x[3], "scale": x[4], "return_residual": True}
        return joined(*dot_product_attention(*x[:3], mask=MASK, backend=backend.name, **options))

    def by_hand(x):
        logits = jnp.einsum("btnh,bsh->bnts", x[0] * x[4], x[1][:, :, 0]).astype(jnp.float32)
        sinks = jnp.broadcast_to(x[3][:, None, None], (2, 16, LENGTH, 1))
        logits = jnp.concatenate([jnp.where(allowed, logits, -1e30), sinks], axis=-1)
        probs = jax.nn.softmax(logits)[..., :-1].astype(x[2].dtype)
        out = jnp.einsum("bnts,bsv->btnv", probs, x[2][:, :, 0])
        return joined(out, jax.nn.logsumexp(logits, axis=-1).swapaxes(1, 2))

    def with_a_fixed_scale(attend):
        return lambda x: attend([*x[:4], jnp.full((), 0.25, x[0].dtype)])

    if backend.dtype != jnp.float32:  # one number's rounding error is too often small by luck
        x[4] = None
        compare(backend, with_a_fixed_scale(ours), with_a_fixed_scale(by_hand), x)
    else:
        compare(backend, ours, by_hand, x)


@only("auto", "blockwise")
@pytest.mark.parametrize(
    "arguments",
    [
        {"is_causal": True, "local_window_size": (3, 2), "mask": np.arange(LENGTH) != 5},
        {"query_seq_lengths": np.int32([20, 48]), "key_value_seq_lengths": np.int32([48, 7])},
    ],
    ids=["window and array", "lengths"],
)
def test_jax_nn_s_own_arguments(backend, arguments):
    compare(
        backend,
        lambda x: dot_product_attention(*x, **arguments, backend=backend.name),
        lambda x: jax.nn.dot_product_attention(*x, **arguments),
        plain.operands(2, LENGTH, 4, 16, kv_heads=2),
    )


@only("blockwise")
def test_no_batch_axis_and_any_spelling_of_a_number_or_array(backend):
    x = [rows[0] for rows in plain.operands(1, 8, 2, 16, kv_len=48)]
    ids = {"segment_ids": [[1] * 4 + [2] * 4], "kv_segment_ids": [[1] * 44 + [2] * 4]}
    allowed = np.tri(8, 48, 40, bool) & (ids["kv_segment_ids"] == np.array(ids["segment_ids"]).T)

    def ours(x):
        mask = Mask(causal=True, window=[np.int64(99), None], q_offset=40, **ids)
        return dot_product_attention(*x, mask=mask, scale=1 / jnp.sqrt(16), backend=backend.name)

    compare(backend, ours, lambda x: jax.nn.dot_product_attention(*x, mask=allowed), x)


@only("cudnn", "auto")
@pytest.mark.parametrize(("offset", "kv_len"), [(40, 48), (9, 48), (0, 48)])
@pytest.mark.long(but=["cudnn-bfloat16-h100-40-48"])
def test_causal_with_a_known_offset_stays_on_cudnn(backend, offset, kv_len):
    x = plain.operands(2, 8, 2, 16, kv_len=kv_len)
    padding = np.arange(kv_len) < [[3], [0]]
    fields = {"kv_padding": padding} if backend.name == "cudnn" else {}
    mask = Mask(causal=True, q_offset=np.full(2, offset), **fields)
    with selection.recording() as choices:
        run = with_gradients(
            lambda x: dot_product_attention(*x, mask=mask, backend=backend.name), backend.dtype
        )
        plain.check(run(x), x, mask, dtype=backend.dtype)
    assert choices["dot_product_attention"].backend == "cudnn"


@each("bias")
@pytest.mark.long(but=["triton-float32-h100"])
def test_under_jax_enable_x64(backend):
    x = plain.operands(2, LENGTH, 2, 8, bias=(1, 2, LENGTH, LENGTH))
    with jax.enable_x64():
        got = plain.fused(backend.dtype, backend=backend.name)(x, MASK)
    plain.check(got, x, MASK, dtype=backend.dtype)


@only("auto")
def test_packed_rows_under_jax_enable_x64(backend):
    x = plain.operands(2, LENGTH, 2, 8)
    with jax.enable_x64():
        got = plain.fused(backend.dtype)(x, MASK)
    plain.check(got, x, MASK, dtype=backend.dtype)
