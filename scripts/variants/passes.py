"""Both passes of a variant, to run or to compile for a chip that is absent."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn import Mask, compile_target, dot_product_attention
from scripts.variants.cases import Case, Shape

HEAD_DIM = 128


class PlainCausal(Case):
    """Causal attention, which is not on the page."""

    def options(self, *arrays: Any) -> dict[str, Any]:
        return {"mask": Mask(causal=True)}


def plain_causal(shape: Shape) -> Case:
    """Returns the case against which the variants' costs are compared."""
    return PlainCausal("plain_causal", shape.length, lambda _, query: [slice(query + 1)])


def both(case: Case, backend: str) -> Callable[..., Any]:
    """Returns a function that runs both passes of the case.

    It takes the queries, keys and values as a list, the case's arrays, and the output's gradient.
    It returns the output, their three gradients, and those of the case's floating-point arrays.
    """

    def attend(inputs: list[jax.Array], arrays: tuple[jax.Array, ...]) -> jax.Array:
        return dot_product_attention(*inputs, backend=backend, **case.options(*arrays))

    def run(inputs: list[jax.Array], arrays: tuple[jax.Array, ...], d_out: jax.Array) -> Any:
        out, pull_back = jax.vjp(attend, inputs, arrays)
        d_inputs, d_arrays = pull_back(d_out)
        float_gradients = [gradient for gradient in d_arrays if gradient.dtype != jax.dtypes.float0]
        return out, *d_inputs, *float_gradients

    return run


def sizes(case: Case, shape: Shape, head_dim: int = HEAD_DIM) -> list[tuple[int, ...]]:
    """Returns the shapes of the queries, keys, values and the output's gradient."""
    lengths = case.q_len, shape.length, shape.length, case.q_len
    return [(shape.rows, length, shape.heads, head_dim) for length in lengths]


def random_rows(case: Case, shape: Shape, dtype: Any, head_dim: int = HEAD_DIM) -> list[jax.Array]:
    """Draws the queries, keys, values and the output's gradient."""
    random = np.random.default_rng(0)
    return [jnp.asarray(random.normal(size=size), dtype) for size in sizes(case, shape, head_dim)]


def lowered_for_h100(case: Case, shape: Shape, backend: str = "triton") -> jax.stages.Lowered:
    """Lowers both passes in bfloat16, for an H100 that need not be here."""
    with compile_target("h100") as devices:
        mesh = jax.sharding.Mesh(np.array(devices), ("device",))
        sharding = jax.NamedSharding(mesh, jax.P())
        *inputs, d_out = (
            jax.ShapeDtypeStruct(size, jnp.bfloat16, sharding=sharding)
            for size in sizes(case, shape)
        )
        arrays = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in case.arrays)
        return jax.jit(both(case, backend)).lower(inputs, arrays, d_out)
