"""The experiments that ship in Paxml. Their data is never opened."""

import re

import jax
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from praxis import base_layer

from praxis_cudnn_attn import fuse_attention
from praxis_cudnn_attn.layers import conversion
from praxis_cudnn_attn.simulation.compile_only import compile_target
from praxis_cudnn_attn.tools import hlo
from praxis_cudnn_attn.tools.preflight import batches
from scripts import stock_experiments, tables
from tests.support import meshes

SMALL = {"NUM_LAYERS": 2, "VOCAB_SIZE": 256}

CIRCULAR = {"NUM_LAYERS": 4, "CIRCULAR_REPEAT": 2}

SMALL_GLAM = {
    "MAX_SEQ_LEN": 1024,
    "NUM_EXPERTS": 2,
    "NUM_GROUPS": 2,
    "ICI_MESH_SHAPE": [1, 2, 1],
    "DCN_MESH_SHAPE": None,
}


@pytest.fixture(scope="module")
def classes():
    return stock_experiments.classes()


@pytest.mark.long
def test_all_convert_with_no_dense_mask_left(classes):
    page = (tables.DOCS / "experiments.md").read_text(encoding="utf-8")
    assert len(classes) == 56
    for name, experiment in classes.items():
        result = conversion.fuse(stock_experiments.read(experiment).task, {})
        assert (len(result.fused), result.left_stock) == (1, {}), name
    assert "All 56 convert" in page


def forward_pass(config):
    """Compiles only the forward pass for the experiment's mesh: the whole step takes minutes."""
    model = base_layer.instantiate(fuse_attention(config.task)).model
    specs = batches.specs(config)
    with compile_target("h100", config.device_count) as devices:
        mesh = config.arrange(devices) if config.mesh else meshes.mesh(devices, only=1)
        with mesh, base_layer.JaxContext.new_context():
            weights = model.abstract_init_with_metadata(specs)
            shapes = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.full_shape, w.dtype), weights)

            def loss(variables, batch):
                batch.paddings = batch.paddings.astype(model.fprop_dtype)
                keys = {"random": jax.random.key(0)}
                return model.apply(
                    variables, batch, method="compute_predictions", rngs=keys
                ).avg_xent

            anywhere = NamedSharding(mesh, PartitionSpec())
            return jax.jit(loss, in_shardings=anywhere).lower(shapes, specs).compile()


@pytest.mark.parametrize(
    ("name", "changes", "kernels"),
    [
        ("lm_cloud.LmCloudTransformerAdamTest", {"NUM_LAYERS": 1}, {"triton"}),
        ("lm_cloud.LmCloudSpmdPipelineMultislice2BCircular", CIRCULAR, {"cudnn", "triton"}),
        ("c4.C4SpmdGpt3L16AdamOrgHP", {}, {"fmha", "cudnn", "triton"}),
        ("nvidia.Llama2_7B", {}, {"fmha", "cudnn", "triton"}),
        ("nvidia.GLaM64B64EProxy", SMALL_GLAM, {"triton"}),
    ],
    ids=["float32 under pmap", "capped, in a circular pipeline", "GPT-3", "Llama", "GLaM"],
)
@pytest.mark.long
def test_one_of_each_family_keeps_its_variables_and_compiles(classes, name, changes, kernels):
    config = stock_experiments.read(classes[name], **SMALL | changes)
    survey = stock_experiments.survey(config)
    assert survey.same_variables
    assert {group.backend for group in survey.layers} <= {"cudnn", "triton"}
    launched = hlo.kernels(forward_pass(config))
    assert {re.match("fmha|cudnn|triton", name)[0] for name in launched} == kernels
