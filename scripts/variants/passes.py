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
    def options(self, *arrays: Any) -> dict[str, Any]:
        return {"mask": Mask(causal=True)}


def plain_causal(shape: Shape) -> Case:
    return PlainCausal("plain_causal", shape.length, lambda _, query: [slice(query + 1)])


def both(case: Case, backend: str) -> Callable[..., Any]:
    """From `(x, arrays, d_out)` to the output, and the gradients of `x` and of float `arrays`."""

    def attend(x: list[jax.Array], arrays: tuple[jax.Array, ...]) -> jax.Array:
        return dot_product_attention(*x, backend=backend, **case.options(*arrays))

    def run(x: list[jax.Array], arrays: tuple[jax.Array, ...], d_out: jax.Array) -> Any:
        out, pull_back = jax.vjp(attend, x, arrays)
        d_x, d_arrays = pull_back(d_out)
        return out, *d_x, *(one for one in d_arrays if one.dtype != jax.dtypes.float0)

    return run


def sizes(case: Case, shape: Shape, head_dim: int = HEAD_DIM) -> list[tuple[int, ...]]:
    """Of the queries, keys, values and the output's gradient."""
    lengths = case.q_len, shape.length, shape.length, case.q_len
    return [(shape.rows, length, shape.heads, head_dim) for length in lengths]


def random_rows(case: Case, shape: Shape, dtype: Any, head_dim: int = HEAD_DIM) -> list[jax.Array]:
    random = np.random.default_rng(0)
    return [jnp.asarray(random.normal(size=one), dtype) for one in sizes(case, shape, head_dim)]


def lowered_for_h100(case: Case, shape: Shape, backend: str = "triton") -> jax.stages.Lowered:
    with compile_target("h100") as devices:
        mesh = jax.sharding.Mesh(np.array(devices), ("device",))
        place = jax.NamedSharding(mesh, jax.P())
        *x, d_out = (
            jax.ShapeDtypeStruct(one, jnp.bfloat16, sharding=place) for one in sizes(case, shape)
        )
        arrays = tuple(jax.ShapeDtypeStruct(one.shape, one.dtype) for one in case.arrays)
        return jax.jit(both(case, backend)).lower(x, arrays, d_out)
