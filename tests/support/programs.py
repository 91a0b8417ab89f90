"""Lowers and compiles programs for absent chips, for the tests in tests/simulation."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from praxis_cudnn_attn import Mask, compile_target, dot_product_attention
from praxis_cudnn_attn.tools import hlo
from praxis_cudnn_attn.tools.bench import jobs
from praxis_cudnn_attn.tools.bench.workloads import WORKLOADS
from scripts.profile_triton import counts
from tests.support import meshes

MIB = 2**20

ONE_CUDNN_CALL = {"fmhaSoftmax": 1, "fmhaSoftmaxBackward": 1}
# JAX's call for one document a row, the packed call, and Triton for any other batch.
FOR_PACKED_ROWS = ONE_CUDNN_CALL | {"cudnn_attention_graph": 2, "triton": 3}


@functools.cache
def benchmark(name, peer="fused", **changes):
    """Returns one of the benchmark's workloads, with these changes, compiled for H100."""
    workload = dataclasses.replace(WORKLOADS[name], **changes)
    with compile_target("h100", workload.devices) as devices:
        return jobs.build(workload, peer, devices).lower().compile()


def causal_program(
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
    """Returns both passes of causal attention, compiled or only lowered for a chip.

    `around` transforms the attention, `mesh` has the sizes for `meshes.rows_on`, and `stated`
    passes that sharding to the call. The cotangent is all ones, as from a plain sum.
    """
    mesh = mesh or {}
    with compile_target(chip, math.prod(mesh.values())) as devices:
        rows = meshes.rows_on(devices, **mesh)
        ids_sharding = NamedSharding(rows.mesh, PartitionSpec(*rows.spec[:2]))

        def attend(x, ids):
            mask = Mask(causal=True, segment_ids=ids if packed else None)
            return dot_product_attention(
                *x, mask=mask, sharding=rows if stated else None, **options
            )

        def both_passes(x, ids):
            out, pull_back = jax.vjp(lambda x: around(attend)(x, ids), x)
            return out, pull_back(jnp.ones_like(out))

        x = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=rows)] * 3
        ids = jax.ShapeDtypeStruct(shape[:2], jnp.int32, sharding=ids_sharding)
        lowered = jax.jit(both_passes).lower(x, ids)
        return lowered.compile() if compiled else lowered


def saving(policy):
    """Returns a remat with this policy, to pass as `around`."""
    return functools.partial(jax.checkpoint, policy=policy)


def temporary_bytes(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def has_square(text, size):
    """Returns whether StableHLO or HLO text has an array with two adjacent axes of this size."""
    return re.search(rf"\b(\d+x)*{size}x{size}x|\w\[(\d+,)*{size},{size}[,\]]", text) is not None


def lowered_on_one_gpu(function, *arrays, chip="h100"):
    """Lowers a function. Each array is given as a shape, for bfloat16, or as `(dtype, *shape)`."""
    with compile_target(chip) as (device,):
        arguments = []
        for array in arrays:
            if isinstance(array[0], str):
                arguments.append(counts.placed(array[1:], array[0], device))
            else:
                arguments.append(counts.placed(array, "bfloat16", device))
        return jax.jit(function).lower(*arguments)


def temporary_bytes_on_one_gpu(function, *arrays):
    return hlo.memory(lowered_on_one_gpu(function, *arrays).compile()).temporary


def compile_on_a_mesh(function, *shapes, chip="h100", **mesh):
    """Returns a function's lowering and its compiled program. Each axis of the mesh has size 2.

    Each of `shapes` is a shape and a dtype. Only the arrays that have four axes are sharded.
    """
    with compile_target(chip, devices=2 ** len(mesh)) as devices:
        sharding = meshes.rows_on(devices, **mesh)
        arguments = (
            jax.ShapeDtypeStruct(shape, dtype, sharding=sharding if len(shape) == 4 else None)
            for shape, dtype in shapes
        )
        lowering = jax.jit(function).lower(*arguments)
        return lowering, lowering.compile()
