"""Which cuDNN calls really run, counted in the emulator."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from praxis import layers
from praxis.layers import checkpoint_policy

from praxis_cudnn_attn import CudnnDotProductAttention, Mask, dot_product_attention
from praxis_cudnn_attn.simulation import cudnn as cudnn_emulator
from praxis_cudnn_attn.simulation import cudnn_graph
from tests.support import plain, samples
from tests.support.backends import Backend
from tests.support.parity import Pair, noise, with_gradients
from tests.support.samples import LENGTH, PACKED, SEGMENTS, additive

Policy = layers.AutodiffCheckpointType


@pytest.fixture(scope="module")
def calls_of():
    """Gives a runner, which returns the lengths in each of a function's forward calls, by form."""
    calls = collections.defaultdict(list)
    forward, run_graph = cudnn_emulator._forward, cudnn_graph.run

    def recording_a_graph(graph, buffers):
        tensors = cudnn_graph._Tensors(graph, buffers)
        if "d_out" not in tensors.named:
            flags = {"capped": "score" in graph, "packed": "q_offsets" in tensors.named}
            flags["causal"] = "'causal': True" in str(graph)
            lengths = []
            if "q_lengths" in tensors.named:
                slots = range(tensors.named["query"]["dim"][0])
                lengths = [tensors.entry("q_lengths", slot) for slot in slots]
            calls[" ".join(name for name in flags if flags[name])].append(lengths)
        run_graph(graph, buffers)

    def recording(query, *rest, **settings):
        form = "bias" if settings["variadic_args"][0] else settings["mask_type"].name.lower()

        def record(query, lengths):
            calls[form].append(np.ravel(lengths).tolist())
            return query

        return forward(jax.pure_callback(record, query, query, rest[3]), *rest, **settings)

    def run(function, *args, gpu="h100", version=None):
        calls.clear()
        with Backend("cudnn", jnp.bfloat16, gpu, version).in_force():
            jax.block_until_ready(function(*args))
        return dict(calls)

    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cudnn_emulator, "_forward", recording)
        patch.setattr(cudnn_graph, "run", recording_a_graph)
        yield run
    cudnn_emulator.register()
    jax.clear_caches()


def test_a_lone_layer_recognises_its_mask(calls_of):
    pair = Pair(
        samples.attention(),
        samples.call_attention,
        fuse=lambda config, name: config.set(cls=CudnnDotProductAttention).set(backend=name),
    )

    def forms(mask, backend="auto"):
        return list(calls_of(pair.run, backend, jnp.bfloat16, samples.sequences(), mask))

    assert forms(samples.packed_mask(SEGMENTS["one document"])) == ["causal"]
    for name in ("right padded", "left padded", "packed"):
        assert forms(samples.packed_mask(SEGMENTS[name])) == ["packed causal"]
    assert forms(additive(PACKED[:, None, :, None] == PACKED[:, None, None])) == ["packed"]
    arbitrary = additive(noise(0, 2, 1, LENGTH, LENGTH) > 0)
    assert (forms(arbitrary), forms(arbitrary, "cudnn")) == ([], ["bias"])


def packed_attention(backend="cudnn", **options):
    x = [rows.astype(jnp.bfloat16) for rows in plain.operands(2, LENGTH, 2, 8)]
    return jax.jit(lambda mask: dot_product_attention(*x, mask=mask, backend=backend, **options))


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_slots_are_pooled_over_the_batch(calls_of, gpu):
    """The first row has 4 documents, and each row has 3 slots."""
    attend = packed_attention(max_segments=3)
    mask = Mask(causal=True, segment_ids=PACKED)
    assert calls_of(attend, mask, gpu=gpu) == {"packed causal": [[9, 1, 26, 12, 30, 18]]}


@pytest.mark.parametrize("asked_for", ["auto", "cudnn"])
def test_cudnn_runs_only_while_one_call_takes_the_batch(calls_of, asked_for):
    mask = Mask(causal=True, segment_ids=PACKED)
    assert list(calls_of(packed_attention(asked_for, max_segments=3), mask)) == ["packed causal"]
    attend = packed_attention(asked_for, max_segments=2)
    assert calls_of(attend, mask) == {}
    assert list(calls_of(attend, Mask(causal=True, segment_ids=PACKED * 0))) == ["causal"]


def test_only_a_cap_or_packed_rows_leave_jax_s_own_call(calls_of):
    attend = packed_attention("auto", logit_cap=5)
    one_a_row = PACKED * 0
    assert calls_of(attend, Mask(causal=True, segment_ids=one_a_row)) == {"capped causal": [[]]}
    assert calls_of(attend, Mask(kv_padding=PACKED == 0)) == {"capped": [[LENGTH, LENGTH]]}
    assert list(calls_of(attend, Mask(causal=True, segment_ids=PACKED))) == ["capped packed causal"]
    assert calls_of(packed_attention("auto"), Mask(kv_padding=PACKED == 0)) == {
        "padding": [[LENGTH, LENGTH]]
    }


def test_slots_are_pooled_over_many_rows(calls_of):
    """More rows than XLA is given one by one."""
    ids = np.arange(20)[None] // np.arange(3, 14)[:, None]
    x = plain.operands(*ids.shape, 2, 8)
    mask = Mask(causal=True, segment_ids=ids)
    attend = plain.fused(jnp.bfloat16, backend="cudnn", logit_cap=3, max_segments=4)
    ((lengths,),) = calls_of(attend, x, mask).values()
    wanted = np.concatenate([np.bincount(row) for row in ids])
    np.testing.assert_array_equal(np.trim_zeros(lengths), wanted)
    with Backend("cudnn", jnp.bfloat16, "h100").in_force():
        plain.check(attend(x, mask), x, mask, dtype=jnp.bfloat16, logit_cap=3)


def test_a_cudnn_too_old_to_pack_leaves_packed_rows_to_the_fallback(calls_of, log):
    mask = Mask(causal=True, segment_ids=PACKED)
    assert calls_of(packed_attention(), mask, version=91700) == {}
    (line,) = log()
    assert line.startswith("Attention backend: triton")
    assert "Not cudnn: packing needs cuDNN" in line


@pytest.mark.parametrize("ids", [None, PACKED], ids=["padded", "packed"])
def test_a_batch_with_no_document_makes_no_call(calls_of, ids):
    mask = Mask(segment_ids=ids, kv_padding=np.ones((2, LENGTH), bool))
    assert calls_of(packed_attention(), mask) == {}


def forward_calls(calls_of, stack):
    pair = Pair(samples.language_model(stack), samples.call_language_model)
    calls = calls_of(pair.run, "cudnn", jnp.bfloat16, (), PACKED)
    return {form: len(lengths) for form, lengths in calls.items()}


@pytest.mark.parametrize(("policy", "count"), [(Policy.SAVE_CONTEXT, 2), (Policy.SAVE_NOTHING, 4)])
@pytest.mark.long(but=["save_context"])
def test_forward_calls_of_two_scanned_layers(calls_of, policy, count):
    stack = samples.stack("repeated", policy=policy)
    assert forward_calls(calls_of, stack) == {"packed causal": count}


@pytest.mark.long
def test_a_pipeline_runs_one_form_in_each_of_its_three_steps(calls_of):
    stack = samples.stack("pipelined", policy=Policy.SAVE_CONTEXT)
    assert sum(forward_calls(calls_of, stack).values()) == 3


def saves_context(policy):
    """Returns whether a remat policy saves or offloads the values that are named 'context'."""
    from jax._src.ad_checkpoint import name_p

    try:
        decision = checkpoint_policy.custom_policy(policy)(name_p, name="context")
    except AssertionError:  # only a pipeline takes it
        return False
    return decision is True or isinstance(decision, jax.ad_checkpoint.Offloadable)


@pytest.mark.parametrize("policy", [policy for policy in Policy if saves_context(policy)], ids=str)
def test_every_policy_that_saves_the_context_saves_a_forward_call(calls_of, policy):
    def attend(x):
        return dot_product_attention(*x, extra_logit=0.0, backend="cudnn") ** 2

    saving = jax.checkpoint(attend, policy=checkpoint_policy.custom_policy(policy))
    calls = calls_of(with_gradients(saving, jnp.bfloat16), plain.operands(1, 128, 2, 8))
    assert calls == {"no_mask": [[]]}
