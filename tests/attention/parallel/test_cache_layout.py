"""On a mesh, a step of decoding is right and leaves its cache in place, or says that it cannot."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from praxis_cudnn_attn import Mask, dot_product_attention
from praxis_cudnn_attn.tools import hlo
from tests.support import meshes
from tests.support.parity import assert_matches, noise

HEADS = P(None, None, "model")
ROWS_AND_HEADS = P("data", None, "model")
AUTOMATIC = AxisType.Auto, AxisType.Auto
EXPLICIT = AxisType.Explicit, AxisType.Explicit

attend = functools.partial(dot_product_attention, backend="blockwise")


@pytest.fixture
def step():
    """Gives the query, the keys and the values of one step of decoding."""
    return noise(0, 2, 1, 8, 8), noise(1, 2, 256, 4, 8), noise(2, 2, 256, 4, 8)


def mesh_of(axis_types):
    return meshes.mesh(data=2, model=4).update(axis_types=axis_types)


def run(mesh, function, arrays, specs):
    """Runs a function on sharded arrays. Returns its result, and the collectives that it took."""
    placed = jax.device_put(list(arrays), [NamedSharding(mesh, spec) for spec in specs])
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*placed).compile()
        return np.asarray(compiled(*placed)), hlo.collectives(compiled)


def test_a_stated_sharding_on_a_mesh_with_both_kinds_of_axis(step):
    mesh = mesh_of((AxisType.Explicit, AxisType.Auto))
    stated = functools.partial(attend, sharding=NamedSharding(mesh, ROWS_AND_HEADS))
    out, collectives = run(mesh, stated, step, [ROWS_AND_HEADS] * 3)
    assert_matches(out, jax.nn.dot_product_attention(*step))
    assert not collectives


def test_examples_that_lie_along_an_axis_which_the_stated_sharding_leaves_out(step):
    mesh = mesh_of(AUTOMATIC)
    stated = functools.partial(attend, sharding=NamedSharding(mesh, HEADS))
    examples = [array[:, None] for array in step]
    out, collectives = run(mesh, jax.vmap(stated), examples, [P("data", *HEADS)] * 3)
    assert_matches(out[:, 0], jax.nn.dot_product_attention(*step))
    assert not collectives


def test_a_stated_sharding_of_arrays_with_no_batch_axis(step):
    mesh = mesh_of(AUTOMATIC)
    heads = P(None, "model")
    stated = functools.partial(attend, sharding=NamedSharding(mesh, heads))
    row = [array[0] for array in step]
    out, collectives = run(mesh, stated, row, [heads] * 3)
    assert_matches(out, jax.nn.dot_product_attention(*row))
    assert not collectives


def test_divided_offsets_do_not_divide_a_mixed_batch_s_cache(step):
    def update_and_attend(query, key, value, lengths):
        key = key.at[:, 3].set(1.0)
        mask = Mask(causal=True, q_offset=lengths)
        return attend(query, key, value, mask=mask, query_starts=np.int32([0, 1, 6]))

    _, key, value = step
    arrays = noise(3, 8, 8, 8), key, value, np.int32([9, 0])
    specs = P(None, "model"), HEADS, HEADS, P("data")
    out, _ = run(mesh_of(AUTOMATIC), update_and_attend, arrays, specs)
    assert_matches(out, jax.jit(update_and_attend)(*arrays))


@pytest.mark.parametrize("axis_types", [AUTOMATIC, EXPLICIT], ids=["automatic", "explicit"])
def test_values_that_lie_apart_from_their_keys_are_moved_aloud(step, axis_types, log):
    specs = ROWS_AND_HEADS, ROWS_AND_HEADS, P("data", None, None, "model")
    out, _ = run(mesh_of(axis_types), attend, step, specs)
    assert_matches(out, jax.nn.dot_product_attention(*step))
    assert any("moves the cache's values" in line for line in log())


def test_a_cache_for_which_the_compiler_splits_a_mesh_axis_is_moved_aloud(step, log):
    query, key, value = step[0], step[1][:, :, :2], step[2][:, :, :2]

    def from_flat_cache(query, *cache):
        return attend(query, *(array.reshape(key.shape) for array in cache))

    flat = [array.reshape(2, 256, 16) for array in (key, value)]
    out, _ = run(mesh_of(AUTOMATIC), from_flat_cache, [query, *flat], [ROWS_AND_HEADS] * 3)
    assert_matches(out, jax.nn.dot_product_attention(query, key, value))
    assert any("a reshape has split a mesh axis" in line for line in log())
