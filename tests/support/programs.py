"""Lowers and compiles programs for absent chips, for the tests in tests/simulation."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from praxis_cudnn_attn import (
    Mask,
    compile_target,
    dot_product_attention,
)
from praxis_cudnn_attn.tools import hlo
from praxis_cudnn_attn.tools.bench import jobs
from praxis_cudnn_attn.tools.bench.workloads import WORKLOADS
from scripts.profile_triton import counts
from tests.support import meshes

ONE_CUDNN_CALL = {"fmhaSoftmax": 1, "fmhaSoftmaxBackward": 1}


# JAX's call for one document a row, the packed call, and Triton for any other batch.
FOR_PACKED_ROWS = ONE_CUDNN_CALL | {"cudnn_attention_graph": 2, "triton": 3}


@functools.cache
def benchmark(name, peer="fused", **changes):
    workload = dataclasses.replace(WORKLOADS[name], **changes)
    with compile_target("h100", workload.devices) as devices:
        return jobs.build(workload, peer, devices).lower().compile()


def program_for(
    chip,
    shape,
    *,
    compiled=True,
    packed=True,
    around=lambda f: f,
    stated=True,
    mesh=None,
    **options,
):
    """Both passes of causal attention. The loss is a plain sum, which once failed to compile."""
    mesh = mesh or {}
    with compile_target(chip, math.prod(mesh.values())) as devices:
        rows = meshes.rows_on(devices, **mesh)
        ids = NamedSharding(rows.mesh, PartitionSpec(*rows.spec[:2]))

        def attend(x, ids):
            mask = Mask(causal=True, segment_ids=ids if packed else None)
            return dot_product_attention(
                *x, mask=mask, sharding=rows if stated else None, **options
            )

        def both_passes(x, ids):
            out, pull_back = jax.vjp(lambda x: around(attend)(x, ids), x)
            return out, pull_back(jnp.ones_like(out))

        x = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=rows)] * 3
        ids = jax.ShapeDtypeStruct(shape[:2], jnp.int32, sharding=ids)
        lowered = jax.jit(both_passes).lower(x, ids)
        return lowered.compile() if compiled else lowered


def saving(policy):
    return functools.partial(jax.checkpoint, policy=policy)


def temporary(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def has_square(text, size):
    return re.search(rf"\b(\d+x)*{size}x{size}x|\w\[(\d+,)*{size},{size}[,\]]", text) is not None


MIB = 2**20


def lowered_on_one_gpu(function, *arrays, chip="h100"):
    """Each array is a shape, for bfloat16, or a dtype and then a shape."""
    with compile_target(chip) as (device,):
        typed = (one if isinstance(one[0], str) else ("bfloat16", *one) for one in arrays)
        return jax.jit(function).lower(*(counts.placed(one[1:], one[0], device) for one in typed))


def temporary_on_one_gpu(function, *arrays):
    return hlo.memory(lowered_on_one_gpu(function, *arrays).compile()).temporary


def compile_on_a_mesh(function, *shapes, chip="h100", **mesh):
    with compile_target(chip, devices=2 ** len(mesh)) as devices:
        sharding = meshes.rows_on(devices, **mesh)
        arguments = (
            jax.ShapeDtypeStruct(shape, dtype, sharding=sharding if len(shape) == 4 else None)
            for shape, dtype in shapes
        )
        lowering = jax.jit(function).lower(*arguments)
        return lowering, lowering.compile()
