"""Pax's summaries say which kernels a step's own data reached."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from praxis import base_layer, layers, pax_fiddle
from praxis.layers import multi_query_attention

from praxis_cudnn_attn import fuse_attention, testing
from tests.support import meshes, samples
from tests.support.parity import Pair
from tests.support.samples import SEGMENTS

SPARSE, CROWDED = SEGMENTS["one document"], SEGMENTS["more documents than slots"]
GROUPED = pax_fiddle.Config(multi_query_attention.MultiQueryDotProductAttention, num_kv_heads=2)


def reporter(config):
    """Returns a function that runs the fused model on rows of ids, and gives its summaries."""
    shapes = Pair(config, samples.call_language_model).shapes(None, (), np.tile(SPARSE, (2, 1)))
    lm = base_layer.instantiate(fuse_attention(config.set(fprop_dtype=jnp.bfloat16)))

    @jax.jit
    def summaries(ids):
        variables = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), shapes)
        apply = functools.partial(lm.apply, variables, mutable=[base_layer.SUMMARIES])
        with base_layer.JaxContext.new_context():
            collections = samples.call_language_model(apply, (), ids)[1]
        by_name = {}
        for path, value in jax.tree.leaves_with_path(collections):
            name = re.search("share_on_[a-z]+|documents_a_row", jax.tree_util.keystr(path))
            if name:
                by_name.setdefault(name[0], []).append(jnp.mean(value))
        return {name: sum(values) / len(values) for name, values in by_name.items()}

    def report(*rows):
        with testing.emulated_cudnn():
            return jax.tree.map(float, summaries(np.concatenate(rows)))

    return report


def expected(on_triton, documents):
    shares = {"share_on_cudnn": 1 - on_triton, "share_on_triton": on_triton}
    return pytest.approx(shares | {"documents_a_row": documents})


@pytest.mark.parametrize(
    "stack",
    [
        samples.stack("repeated"),
        samples.stack(atten=GROUPED, policy=layers.AutodiffCheckpointType.SAVE_NOTHING),
    ],
    ids=["scan", "remat, with grouped heads"],
)
def test_each_step_reports_its_own_batch(stack):
    report = reporter(samples.language_model(stack))
    assert report(SPARSE, SPARSE) == expected(0, 1)
    assert report(CROWDED, CROWDED) == expected(1, 19)


def test_each_microbatch_of_a_pipeline_counts():
    report = reporter(samples.language_model(samples.stack("pipelined")))
    # Praxis deals the rows out to its two microbatches in turn.
    assert report(SPARSE[:1], CROWDED[:1], SPARSE[:1], CROWDED[:1]) == expected(0.5, 12.5)


def test_each_device_counts():
    sizes = {"stage": 1, "data": 2, "seq": 1, "mdl": 2}
    with meshes.mesh(**sizes):
        report = reporter(samples.sharded(samples.language_model(), sizes))
        assert report(SPARSE, CROWDED) == expected(0.5, 10)
