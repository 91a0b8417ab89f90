"""The calls of cuDNN that JAX's own function cannot make: with a cap, or on packed rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jaxtyping import Array

from praxis_cudnn_attn.attention.backends.cudnn import handler, workspace
from praxis_cudnn_attn.attention.backends.cudnn.graph import TABLE_ALIGNMENT, Graph, Layout
from praxis_cudnn_attn.attention.common.meshes import vary, varying_axes
from praxis_cudnn_attn.attention.kernels import pad_to, round_up
from praxis_cudnn_attn.attention.types import Grads, Operands, Problem, Saved


class Sizes(NamedTuple):
    rows: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int

    @classmethod
    def of(cls, operands: Operands) -> "Sizes":
        _, _, heads, head_dim = operands.query.shape
        return cls(*operands.extent, heads, operands.key.shape[2], head_dim)


def graph_for(
    problem: Problem, layout: Layout, causal: bool, sequences: int, sizes: Sizes
) -> Graph:
    return Graph(
        problem.target.capability, layout, problem.dtype.name, sequences, *sizes,
        scale=problem.formula.scale,
        logit_cap=problem.formula.logit_cap,
        causal=causal,
        left_window=problem.left_window,
        deterministic=workspace.is_deterministic(),
    )  # fmt: skip


class GraphCall:
    """Both passes of one graph, through the handler."""

    def __init__(self, graph: Graph, lists: dict[str, Array]) -> None:
        """The lists are in 32-bit words. One array holds them, so XLA makes all in one launch."""
        wanted = (lists[name] for name in graph.table)
        parts = [pad_to(one, {0: round_up(len(one), TABLE_ALIGNMENT)}) for one in wanted]
        self._graph = graph
        self._table = [jnp.concatenate(parts)] if parts else []

    def forward(self, operands: Operands, lse_shape: tuple[int, ...]) -> list[Array]:
        """The output and the log-sum-exp."""
        rows = [operands.query, operands.key, operands.value]
        results = [_like(operands.query), ShapeDtypeStruct(lse_shape, jnp.float32)]
        return _without_the_workspace(self._ffi_call(results, backward=False)(*rows), rows)

    def backward(self, operands: Operands, saved: Saved, lse: Array) -> Grads:
        rows = [operands.query, operands.key, operands.value]
        arguments = [*rows, saved.out, lse, saved.d_out]
        call = self._ffi_call([_like(one) for one in rows], backward=True)
        d_query, d_key, d_value = _without_the_workspace(call(*arguments), arguments)
        return Grads(d_query, d_key, d_value)

    def _ffi_call(self, results: list[ShapeDtypeStruct], *, backward: bool) -> Callable[..., Any]:
        """Its last result is the workspace."""
        size = workspace.of_graph(self._graph, backward=backward)
        call = jax.ffi.ffi_call(handler.TARGET, [*results, ShapeDtypeStruct((size,), "uint8")])
        return functools.partial(call, *self._table, graph=self._graph.as_json(backward=backward))


def _without_the_workspace(results: list[Array], arguments: list[Array]) -> list[Array]:
    """Inside a `shard_map`, the results also get the types that the arguments have."""
    return vary(list(results[:-1]), varying_axes(arguments))


def _like(array: Array) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(array.shape, array.dtype)
