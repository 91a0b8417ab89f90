"""The experiments that ship in Paxml. Their data is never opened."""

import pytest

from praxis_cudnn_attn import devices, fuse_attention, programs
from praxis_cudnn_attn.layers import conversion
from praxis_cudnn_attn.preflight import input_specs, train_step
from scripts import stock_experiments, tables

pytestmark = pytest.mark.slow

SMALL = {"NUM_LAYERS": 2, "VOCAB_SIZE": 256}


@pytest.fixture(scope="module")
def classes():
    return stock_experiments.classes()


def test_all_convert_with_no_dense_mask_left(classes):
    page = (tables.DOCS / "experiments.md").read_text(encoding="utf-8")
    assert len(classes) == 56
    for name, experiment in classes.items():
        result = conversion.fuse(stock_experiments.read(experiment).task, {})
        assert (len(result.fused), result.left_stock, result.dense_masks) == (1, (), ()), name
        assert f"`{name}`" in page


@pytest.mark.parametrize(
    ("name", "changes", "chosen"),
    [
        ("lm_cloud.LmCloudTransformerAdamTest", {"NUM_LAYERS": 1}, "blockwise"),
        ("c4.C4SpmdPipelineGpt3SmallAdam8Replicas", {}, "cudnn"),
        ("nvidia.Llama2_7B", {}, "mosaic"),
        ("nvidia.GLaM64B64EProxy", {}, "cudnn"),
    ],
    ids=["float32 under pmap", "GPT-3 in a pipeline", "Llama", "GLaM"],
)
def test_one_of_each_family_keeps_its_variables_and_compiles(classes, name, changes, chosen):
    config = stock_experiments.read(classes[name], **SMALL | changes)
    found = stock_experiments.survey(config)
    assert found.same_variables
    assert {group.backend for group in found.layers} == {chosen}
    with devices.compile_target("h100", config.device_count) as chips:
        step = train_step.lower(config, fuse_attention(config.task), input_specs.of(config), chips)
        kernels = programs.kernels(step.compile())
    prefix = {"cudnn": ["fmha"], "mosaic": ["mosa"], "blockwise": []}[chosen]
    assert list({kernel[:4] for kernel in kernels}) == prefix
