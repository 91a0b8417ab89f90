"""The memory and machine code of mask and score functions, compiled for an H100."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

from praxis_cudnn_attn import DistanceBias, Mask, compile_target, dot_product_attention
from praxis_cudnn_attn.tools import hlo
from scripts.profile_triton import counts, tables
from tests.support import meshes
from tests.support.programs import MIB, lowered_on_one_gpu, temporary_bytes_on_one_gpu


def test_a_row_of_a_table_is_no_square():
    def attend(x, allowed, group):
        mask = Mask(mask_mod=lambda b, h, q, kv: allowed[group[q]][kv])
        return dot_product_attention(x, x, x, mask=mask)

    assert (
        temporary_bytes_on_one_gpu(attend, (1, 2**17, 2, 64), ("bool", 8, 2**17), ("int32", 2**17))
        < 32 * MIB
    )


@pytest.mark.parametrize("length", [2**17, 2**20])
@pytest.mark.long(but=["131072"])
def test_a_window_for_each_head_is_small_beside_the_inputs(length):
    def attend(query, key):
        mask = Mask(causal=True, mask_mod=lambda b, h, q, kv: q - kv < 256 * (h + 1))
        return dot_product_attention(query, key, key, mask=mask)

    inputs = 2 * length * (32 + 8 + 8) * 128
    assert (
        temporary_bytes_on_one_gpu(attend, (1, length, 32, 128), (1, length, 8, 128)) < inputs / 4
    )


@pytest.mark.long
@pytest.mark.parametrize("kind", ["bias", "table"])
def test_vmap_copies_nothing_that_is_shared(kind):
    def loss(x, shared):
        options = {"bias": shared, "backend": "triton"}
        if kind == "table":
            options = {"score_mod": lambda s, b, h, q, kv: s + shared[h, q, kv]}
        return jax.vmap(lambda x: dot_product_attention(x, x, x, **options))(x).sum()

    x = (32, 2048, 8, 16)
    one_copy = 16 * MIB
    assert temporary_bytes_on_one_gpu(jax.grad(loss), x, (8, 2048, 2048)) < 8 * one_copy


@pytest.mark.long
def test_a_product_of_two_vectors_takes_a_program_for_each():
    def loss(weights, x):
        def score_mod(s, b, h, q, kv):
            return s + (weights[q] * weights[kv]).sum()

        return dot_product_attention(x, x, x, score_mod=score_mod).sum()

    programs = hlo.triton_programs(
        lowered_on_one_gpu(jax.grad(loss), ("float32", 512, 16), (1, 512, 1, 64))
    )
    assert [program.name for program in programs].count("term_gradient") == 2


@pytest.mark.parametrize(
    ("field", "shape", "is_learned", "launches"),
    [("slopes", (2,), False, 3), ("slopes", (2,), True, 5), ("table", (2, 9), True, 4)],
    ids=["fixed slopes", "learned slopes", "learned table"],
)
@pytest.mark.long(but=["slopes"])
def test_fixed_slopes_and_a_lone_table_pay_for_no_exact_delta(field, shape, is_learned, launches):
    def loss(x, weights):
        return dot_product_attention(x, x, x, DistanceBias(**{field: weights})).sum()

    gradients = jax.grad(loss, (0, 1) if is_learned else 0)
    lowered = lowered_on_one_gpu(gradients, (1, 512, 2, 64), ("float32", *shape))
    assert hlo.kernels(lowered.compile()) == {"triton": launches}


def test_a_function_s_last_product_is_fused_with_nothing():
    attend = functools.partial(dot_product_attention, score_mod=lambda s, *_: s * 0.7)
    (program,) = hlo.triton_programs(lowered_on_one_gpu(attend, *[(1, 512, 1, 64)] * 3))
    holders = ["0f3F333333", *re.findall(r"mov\.\w+\s+(%\w+), 0[fx]3F333333", program.ptx)]
    uses = re.findall(rf"^\s*(\S+)\s.*, (?:{'|'.join(holders)})[,;]", program.ptx, re.MULTILINE)
    assert {use[:6] for use in uses if not use.startswith("mov")} == {"mul.rn"}


@pytest.mark.long
@pytest.mark.parametrize("table", tables.TABLES)
def test_a_table_s_machine_code(table):
    profiles = {
        profile.program: profile
        for profile in tables.of_a_table(counts.Case("h100", "bfloat16", 128), table)
    }
    ours, queries = profiles["term_gradient"], profiles["query_gradient"]
    assert ours.full <= 3 * queries.full
    assert ours.edge <= 3 * queries.edge
    assert ours.atomics <= 1 / 8
    assert profiles["forward"].full <= 25


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:zeroed_outputs is deprecated")  # since jax-triton 0.4
def test_the_gradient_of_a_large_table_compiles_to_atomics():
    def loss(table, x):
        def score_mod(score, b, h, q, kv):
            return score + table[h, q - kv + 4096]

        return dot_product_attention(x, x, x, score_mod=score_mod, backend="triton").sum()

    with compile_target("h100") as devices:
        x = jax.ShapeDtypeStruct((1, 4096, 4, 128), jnp.bfloat16, sharding=meshes.rows_on(devices))
        lowered = jax.jit(jax.grad(loss)).lower(jax.ShapeDtypeStruct((4, 8192), jnp.float32), x)
    (gradient,) = (
        program for program in hlo.triton_programs(lowered) if program.name == "term_gradient"
    )
    assert "atom.global" in gradient.ptx
    assert gradient.spilled_bytes == 0


@pytest.mark.long
def test_many_lookups_for_each_logit_fit_in_shared_memory():
    def attend(x, edges):
        def score_mod(score, b, h, q, kv):
            return score + edges[q, kv].sum()

        return dot_product_attention(x, x, x, score_mod=score_mod, backend="triton")

    with compile_target("h100") as devices:
        x = jax.ShapeDtypeStruct((1, 512, 4, 128), jnp.bfloat16, sharding=meshes.rows_on(devices))
        program = jax.jit(attend).lower(x, jax.ShapeDtypeStruct((512, 512, 8), jnp.float32))
    (forward,) = hlo.triton_programs(program)
    assert forward.shared_bytes <= 227 * 1024
