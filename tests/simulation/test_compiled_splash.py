"""Splash, lowered and compiled for a TPU."""

import jax
import pytest
from jax.sharding import AxisType, PartitionSpec
from praxis import layers
from praxis.layers import checkpoint_policy

from praxis_cudnn_attn.tools import hlo
from tests.support.programs import causal_program, saving

Policy = layers.AutodiffCheckpointType


@pytest.mark.libtpu
def test_splash_lowers_inside_a_callers_shard_map():
    rows = PartitionSpec("data")

    def around(attend):
        mesh = jax.sharding.AbstractMesh((2, 1, 1), ("data", "seq", "model"), (AxisType.Auto,) * 3)
        return jax.shard_map(attend, mesh=mesh, in_specs=rows, out_specs=rows)

    shape = (2, 256, 2, 128)
    mesh = {"data": 2}
    options = {"logit_cap": 50, "backend": "splash"}
    program = causal_program(
        "v6e", shape, compiled=False, around=around, stated=False, mesh=mesh, **options
    )
    assert "@tpu_custom_call" in program.as_text()


@pytest.mark.libtpu
def test_splash_compiles_sharded_with_no_second_forward_kernel():
    around = saving(checkpoint_policy.custom_policy(Policy.SAVE_CONTEXT))
    mesh = {"data": 2, "model": 2}
    compiled = causal_program("v6e", (2, 512, 4, 128), logit_cap=50, around=around, mesh=mesh)
    assert hlo.kernels(compiled) == {"tpu_custom_call": 3}
    assert hlo.collectives(compiled) == {}
