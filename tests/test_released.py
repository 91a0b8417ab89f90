"""What users wrote or stored against an earlier release still works."""

import inspect
import json
import pickle
import pkgutil

import numpy as np
import pytest

import praxis_cudnn_attn
from praxis_cudnn_attn.attention.tuning import file as tuning_file
from praxis_cudnn_attn.tools.bench.measure import Row
from praxis_cudnn_attn.tools.bench.report import Report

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


def test_the_benchmark_s_file_keeps_its_keys():
    sizes = {"fused": 12, "cudnn-causal": 10}
    rows = [Row("layer-web-32k", peer, 2**15, temporary_bytes=size) for peer, size in sizes.items()]
    results = Report("compiled", rows).as_json()
    keys = (
        "workload peer tokens problem backend launches logits_over_need temporary_bytes "
        "total_bytes workspace_bytes kernels collectives spilled_bytes shared_bytes "
        "compile_seconds error seconds"
    )
    assert {"versions", "method", "rows"} <= set(results)
    assert set(keys.split()) <= set(results["rows"][0])


def test_a_tuning_file_that_names_a_removed_backend_opens_without_it(tmp_path):
    order = {"when": {}, "backends": ["mosaic", "triton", "cudnn"], "source": "Timed."}
    stored = {"version": 1, "chip": "NVIDIA H100", "capabilities": ["9.0"], "orders": [order]}
    path = tmp_path / "tuning.json"
    path.write_text(json.dumps(stored))
    (entry,) = tuning_file.read(path).orders
    assert entry.value == ("triton", "cudnn")


def test_a_removed_backend_s_error_names_what_to_use():
    rows = np.zeros((1, 4, 1, 8), np.float32)
    with pytest.raises(ValueError, match=r"'mosaic' has been removed. Use backend='auto'.*triton"):
        praxis_cudnn_attn.dot_product_attention(rows, rows, rows, backend="mosaic")
