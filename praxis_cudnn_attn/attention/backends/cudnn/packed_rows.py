"""cuDNN on rows of several documents. A call has a fixed number of *slots* for them.

The documents of the whole batch are one list, so a crowded row uses the slots that a sparse row
leaves.
"""

from praxis_cudnn_attn.attention.backends.cudnn import rows
from praxis_cudnn_attn.attention.backends.cudnn.graph_call import PackedCall, Sizes, packed_graph
from praxis_cudnn_attn.attention.backends.cudnn.slots import Slots
from praxis_cudnn_attn.attention.kernels import (
    Kernel,
    PadToTiles,
)
from praxis_cudnn_attn.attention.types import (
    Operands,
    Problem,
)


def packed(
    problem: Problem, operands: Operands, causal: bool, queries: Slots, keys: Slots
) -> Kernel:
    """It writes nothing for the positions that are in no slot."""
    q_len, kv_len, size = rows.aligned(*operands.lengths, operands.query.shape[3], packed=True)
    sizes = Sizes.of(operands)._replace(q_len=q_len, kv_len=kv_len, head_dim=size)
    graph = packed_graph(problem, causal, len(queries.row), sizes)
    return PadToTiles(PackedCall(graph, queries, keys), q_len, kv_len, size)
