"""What users wrote or stored against an earlier release still works."""

import inspect
import pickle
import pkgutil

import numpy as np
import pytest

import praxis_cudnn_attn

# The names under which saved Fiddle configs and pickles refer to this package.
STORED = {
    "attention": "dot_product_attention",
    "demo": "HelpTextData HelpTextLm TinyLm",
    "demo.help_text": "HelpText",
    "flax": "attention_fn",
    "layers.dot_product": "CudnnDotProductAttention CudnnDotProductAttentionWithContext "
    "CudnnDotProductAttentionWithLPB CudnnLocalSelfAttention",
    "layers.grouped_query": "CudnnGroupedQueryAttention",
    "layers.models": "FusedPipelinedTransformer FusedStackedTransformer "
    "FusedStackedTransformerRepeated FusedTransformerEncoderDecoder FusedTransformerLm",
    "layers.multi_query": "CudnnMultiQueryDotProductAttention "
    "CudnnMultiQueryDotProductAttentionLPB",
    "masks": "Mask",
    "pax": "CudnnAttentionMixin fuse_attention",
}


@pytest.mark.parametrize("module", STORED)
def test_stored_names_resolve(module):
    for name in STORED[module].split():
        assert pkgutil.resolve_name(f"praxis_cudnn_attn.{module}:{name}").__name__ == name


def test_a_mask_pickled_under_its_first_module():
    stored = b"cpraxis_cudnn_attn.masks\nMask\n)\x81}Vcausal\nI01\nsb."
    np.testing.assert_array_equal(pickle.loads(stored).to_dense(3, 3)[0, 0], np.tri(3))


@pytest.mark.parametrize("function", ["dot_product_attention", "fuse_attention"])
def test_options_are_listed_as_arguments(function):
    parameters = inspect.signature(getattr(praxis_cudnn_attn, function)).parameters
    assert {"backend", "attention_dtype", "max_segments"} <= set(parameters)
