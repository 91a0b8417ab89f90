"""Makes the cuDNN calls that JAX's own function cannot: those with a cap, or on packed rows.

Each is a custom call of `handler.cc`, with a `Graph` as its attribute.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jaxtyping import Array

from praxis_cudnn_attn.attention.backends.cudnn import handler, workspace
from praxis_cudnn_attn.attention.backends.cudnn.graph import TABLE_ALIGNMENT, Graph, SequenceLayout
from praxis_cudnn_attn.attention.common.meshes import mark_varying, varying_axes
from praxis_cudnn_attn.attention.kernels import pad_to, round_up
from praxis_cudnn_attn.attention.types import Grads, Operands, Problem, Saved


class Sizes(NamedTuple):
    """The sizes of a call's arrays: B, T, S, N, K and H."""

    rows: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int

    @classmethod
    def from_operands(cls, operands: Operands) -> "Sizes":
        """Reads the sizes from the arrays' shapes."""
        rows, q_len, kv_len = operands.extent
        _, _, heads, head_dim = operands.query.shape
        kv_heads = operands.key.shape[2]
        return cls(rows, q_len, kv_len, heads, kv_heads, head_dim)


def make_graph(
    problem: Problem, sizes: Sizes, *, layout: SequenceLayout, causal: bool, sequences: int
) -> Graph:
    """Returns the graph for one call.

    Args:
      problem: Gives the chip, the dtype, the scale, the cap and the window.
      sizes: Those of the arrays that cuDNN will get, after any padding.
      layout: How the sequences lie in those arrays.
      causal: Whether each sequence is causal.
      sequences: How many rows the call has, or slots if it is packed.
    """
    return Graph(
        capability=problem.target.capability,
        layout=layout,
        dtype=problem.dtype.name,
        sequences=sequences,
        rows=sizes.rows,
        q_len=sizes.q_len,
        kv_len=sizes.kv_len,
        heads=sizes.heads,
        kv_heads=sizes.kv_heads,
        head_dim=sizes.head_dim,
        scale=problem.formula.scale,
        logit_cap=problem.formula.logit_cap,
        causal=causal,
        left_window=problem.left_window,
        deterministic=workspace.is_deterministic(),
    )


class GraphCall:
    """Both passes of one graph, through the handler."""

    def __init__(self, graph: Graph, lists: dict[str, Array]) -> None:
        """Joins the graph's lists of integers into one array, so that XLA makes all in one launch.

        Args:
          graph: What the handler is to run.
          lists: The lengths and offsets that `graph.table` names, each in 32-bit words. Any others
            are ignored.
        """
        aligned_lists = []
        for name in graph.table:
            words = lists[name]
            aligned_lists.append(pad_to(words, {0: round_up(len(words), TABLE_ALIGNMENT)}))
        self._graph = graph
        self._table = jnp.concatenate(aligned_lists) if aligned_lists else None

    def forward(self, operands: Operands, lse_shape: tuple[int, ...]) -> list[Array]:
        """Returns the output, and the log-sum-exp in `lse_shape`, which follows the layout."""
        arguments = [operands.query, operands.key, operands.value]
        result_types = [_type_of(operands.query), ShapeDtypeStruct(lse_shape, jnp.float32)]
        call = self._custom_call(result_types, backward=False)
        return _without_workspace(call(*arguments), arguments)

    def backward(self, operands: Operands, saved: Saved, lse: Array) -> Grads:
        """Returns the gradients. `lse` is the saved log-sum-exp, laid out as `forward` gives it."""
        inputs = [operands.query, operands.key, operands.value]
        arguments = [*inputs, saved.out, lse, saved.d_out]
        result_types = [_type_of(array) for array in inputs]
        call = self._custom_call(result_types, backward=True)
        d_query, d_key, d_value = _without_workspace(call(*arguments), arguments)
        return Grads(d_query, d_key, d_value)

    def _custom_call(
        self, result_types: list[ShapeDtypeStruct], *, backward: bool
    ) -> Callable[..., Sequence[Array]]:
        """Returns one pass as a function of its arrays, whose last result is the workspace.

        The table, if the graph has one, is already bound as the first argument.
        """
        workspace_bytes = workspace.bytes_for_graph(self._graph, backward=backward)
        workspace_type = ShapeDtypeStruct((workspace_bytes,), "uint8")
        # `handler.refusal` registered this name with XLA when the route was chosen.
        call = jax.ffi.ffi_call(handler.TARGET, [*result_types, workspace_type])

        graph_json = self._graph.as_json(backward=backward)
        if self._table is None:
            return functools.partial(call, graph=graph_json)
        return functools.partial(call, self._table, graph=graph_json)


def _without_workspace(results: Sequence[Array], arguments: list[Array]) -> list[Array]:
    """Returns a custom call's results, less the workspace at their end.

    Inside a `shard_map`, they are marked as varying along the same mesh axes as the arguments.
    """
    return mark_varying(list(results[:-1]), varying_axes(arguments))


def _type_of(array: Array) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(array.shape, array.dtype)
