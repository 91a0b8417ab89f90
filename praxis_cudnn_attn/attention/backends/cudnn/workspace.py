"""Predicts the size of cuDNN's workspace, which is its scratch memory.

XLA needs the size while tracing, and cuDNN can tell it only once it has compiled for a chip. The
formulas are those of cuDNN 9.29's engines and of its frontend. `make ask-cudnn` checks them.
"""

import os
import re

from praxis_cudnn_attn.attention.backends.cudnn.graph import Graph
from praxis_cudnn_attn.attention.kernels import round_up
from praxis_cudnn_attn.attention.target import BLACKWELL, HOPPER

# The major number of each generation's compute capability.
_AMPERE = 8

_TILE = 128  # queries or keys
_LARGEST_MARGIN = 2**26  # bytes

_DETERMINISM_FLAG = re.compile(
    r"--xla_gpu_(exclude_non)?deterministic_ops(?!=(false|0))", re.IGNORECASE
)


def is_deterministic() -> bool:
    """Whether XLA's flags ask for cuDNN's deterministic backward pass."""
    return bool(_DETERMINISM_FLAG.search(os.environ.get("XLA_FLAGS", "")))


def is_quadratic(capability: tuple[int, int]) -> bool:
    """Whether the backward pass's workspace holds a T×S array even without a bias."""
    return is_deterministic() and capability[0] != BLACKWELL


def bytes_for_each_sequence(
    capability: tuple[int, int],
    *,
    q_len: int,
    kv_len: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    bias_gradient: bool = False,
) -> int:
    """Returns the workspace that the backward pass takes for one row.

    On Ampere, each slot of a packed call takes as much as a whole row.
    """
    # The queries' gradient is summed in float32, unless it can be made from the logits' gradients.
    query_gradient = 0 if bias_gradient else 4 * q_len * head_dim
    statistics = 4 * q_len  # one float32 number for each query
    bytes_per_head = query_gradient + statistics

    if capability[0] not in (HOPPER, BLACKWELL):  # Ampere's engine keeps a copy of its own
        bytes_per_head += query_gradient
    if kv_heads != heads:  # the keys' and values' gradients, before each group is summed
        bytes_per_head += 4 * kv_len * head_dim
    if bias_gradient or is_quadratic(capability):
        bytes_per_head += 2 * q_len * kv_len  # the logits' gradients, even if the bias is shared
    return heads * bytes_per_head


def bytes_for_graph(graph: Graph, *, backward: bool) -> int:
    """Returns the workspace to reserve for one pass, with a margin for other versions of cuDNN.

    If that is too little, the handler refuses to run.
    """
    needed = 2**17 + 1024 * graph.sequences  # descriptors for each multiprocessor and each sequence
    if backward and graph.has_lse_by_token:
        needed += _backward_bytes_by_token(graph)
    elif backward:
        needed += _backward_bytes_by_sequence(graph)
    return needed + min(needed // 64, _LARGEST_MARGIN)


def _backward_bytes_by_sequence(graph: Graph) -> int:
    """Returns the backward pass's bytes where each sequence takes as many as a whole row."""
    capability = graph.capability
    # Blackwell leaves calls with few keys under many queries to Ampere's engine. Its rule is not
    # known, so that engine is assumed for all but square calls of more than one tile.
    is_large_square = graph.q_len == graph.kv_len and graph.q_len > _TILE
    if capability[0] == BLACKWELL and not is_large_square:
        capability = (_AMPERE, 0)

    return graph.sequences * bytes_for_each_sequence(
        capability,
        q_len=round_up(graph.q_len, _TILE),
        kv_len=round_up(graph.kv_len, _TILE),
        heads=graph.heads,
        kv_heads=graph.kv_heads,
        head_dim=round_up(graph.head_dim, 64),
    )


def _backward_bytes_by_token(graph: Graph) -> int:
    """Returns the backward pass's bytes in the layout "packed", which go by the token count."""
    query_count, key_count = graph.tokens
    # Each query has a float32 gradient, and one statistic.
    bytes_per_head = 4 * query_count * (graph.head_dim + 1)
    if graph.kv_heads != graph.heads:  # the keys' and values' gradients, before groups are summed
        bytes_per_head += 8 * key_count * graph.head_dim
    if is_quadratic(graph.capability):  # the logits' gradients, for a whole row in each slot
        logits_per_slot = round_up(graph.q_len, _TILE) * round_up(graph.kv_len, _TILE)
        bytes_per_head += 2 * graph.sequences * logits_per_slot
    return graph.heads * bytes_per_head
