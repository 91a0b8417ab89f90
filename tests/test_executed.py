"""Which cuDNN calls really run, counted in the emulator."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from praxis import layers
from praxis.layers import checkpoint_policy

from praxis_cudnn_attn import CudnnDotProductAttention, Mask, dot_product_attention, testing
from praxis_cudnn_attn.testing import cudnn_emulator
from tests import plain, samples
from tests.parity import Pair, noise, with_gradients
from tests.samples import LENGTH, PACKED, SEGMENTS, additive

Policy = layers.AutodiffCheckpointType


@pytest.fixture(scope="module")
def calls_of():
    """Runs a function, and returns the lengths of each forward call, by its form."""
    calls = collections.defaultdict(list)
    forward = cudnn_emulator._forward

    def recording(query, *rest, **settings):
        packed, biased = rest[5].ndim == 2, settings["variadic_args"][0]
        form = "bias" if biased else "packed " * packed + settings["mask_type"].name.lower()

        def record(query, lengths):
            calls[form].append(np.ravel(lengths).tolist())
            return query

        return forward(jax.pure_callback(record, query, query, rest[3]), *rest, **settings)

    def run(function, *args, gpu="h100"):
        calls.clear()
        with testing.emulated_cudnn(gpu):
            jax.block_until_ready(function(*args))
        return dict(calls)

    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cudnn_emulator, "_forward", recording)
        yield run
    cudnn_emulator.register()
    jax.clear_caches()


def test_a_lone_layer_recognises_its_mask(calls_of):
    pair = Pair(
        samples.attention(),
        samples.call_attention,
        fuse=lambda config, _: config.set(cls=CudnnDotProductAttention),
    )

    def forms(mask):
        return list(calls_of(pair.run, "auto", jnp.bfloat16, samples.sequences(), mask))

    assert forms(samples.packed_mask(SEGMENTS["one document"])) == ["causal"]
    for name in ("right padded", "left padded", "packed"):
        assert forms(samples.packed_mask(SEGMENTS[name])) == ["packed padding_causal"]
    assert forms(additive(PACKED[:, None, :, None] == PACKED[:, None, None])) == ["packed padding"]
    assert forms(additive(noise(0, 2, 1, LENGTH, LENGTH) > 0)) == ["bias"]


def test_documents_fill_the_first_slots_and_the_rest_have_length_0(calls_of):
    x = [rows.astype(jnp.bfloat16) for rows in plain.operands(2, LENGTH, 2, 8)]

    @jax.jit
    def attend(ids):
        return dot_product_attention(*x, mask=Mask(causal=True, segment_ids=ids), max_segments=4)

    assert calls_of(attend, PACKED) == {"packed padding_causal": [[9, 1, 26, 12, 30, 18, 0, 0]]}
    assert calls_of(attend, SEGMENTS["more documents than slots"]) == {}
    one_by_one = {"padding_causal": [[9, 30], [1, 18], [26, 1], [12, 1]]}
    assert calls_of(attend, PACKED, gpu="a100") == one_by_one


def forward_calls(calls_of, stack):
    pair = Pair(samples.language_model(stack), samples.call_language_model)
    calls = calls_of(pair.run, "cudnn", jnp.bfloat16, (), PACKED)
    return {form: len(lengths) for form, lengths in calls.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "count"), [(Policy.SAVE_CONTEXT, 2), (Policy.SAVE_NOTHING, 4)])
def test_forward_calls_of_two_scanned_layers(calls_of, policy, count):
    stack = samples.stack("repeated", policy=policy)
    assert forward_calls(calls_of, stack) == {"packed padding_causal": count}


@pytest.mark.slow
def test_a_pipeline_runs_one_form_in_each_of_its_three_steps(calls_of):
    stack = samples.stack("pipelined", policy=Policy.SAVE_CONTEXT)
    assert sum(forward_calls(calls_of, stack).values()) == 3


def saves_context(policy):
    from jax._src.ad_checkpoint import name_p

    try:
        decision = checkpoint_policy.custom_policy(policy)(name_p, name="context")
    except AssertionError:  # only a pipeline takes it
        return False
    return decision is True or isinstance(decision, jax.ad_checkpoint.Offloadable)


@pytest.mark.parametrize("policy", [policy for policy in Policy if saves_context(policy)], ids=str)
def test_every_policy_that_saves_the_context_saves_a_forward_call(policy):
    def attend(x):
        return dot_product_attention(*x, extra_logit=0.0, backend="cudnn") ** 2

    saving = jax.checkpoint(attend, policy=checkpoint_policy.custom_policy(policy))
    with testing.emulated_cudnn():
        program = jax.make_jaxpr(with_gradients(saving, jnp.bfloat16))(plain.operands(1, 128, 2, 8))
    assert str(program).count("dot_product_attention_fwd[") == 1
