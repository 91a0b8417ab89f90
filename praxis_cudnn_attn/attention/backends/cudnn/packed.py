"""Whether cuDNN can pack a problem's documents, and how many *slots* a call has for them.

An empty slot may cost time, since a kernel's grid can hold a whole row's programs for each slot.
So there are no more than ordinary text needs.
"""

from collections.abc import Iterator

from praxis_cudnn_attn.attention.backends import base
from praxis_cudnn_attn.attention.backends.cudnn import graph_call, handler, rows, workspace
from praxis_cudnn_attn.attention.types import Problem, Refusal

# Spare slots have length 0, which cuDNN supports from 9.25. That also clears the older limits:
# Ampere packs from 9.18.1, and before 9.18 Hopper's packed backward pass is reported to give NaN.
OLDEST_VERSION_THAT_PACKS = 92500

_TOKENS_A_SLOT, _FEWEST_A_ROW, _MOST_A_ROW = 256, 16, 64
GRID_LIMIT = 65_535  # CUDA's, on the axis that counts a call's sequences
# For the chips, and the deterministic pass, in which each slot takes a whole row's workspace.
_WORKSPACE_BUDGET = 4 * 2**30


def refusals(problem: Problem) -> Iterator[Refusal]:
    target = problem.target
    if (target.cudnn_version or 0) < OLDEST_VERSION_THAT_PACKS:
        yield base.not_installed("packing needs cuDNN 9.25 or newer", "install that")
    elif graph_call.packed_layout(problem) != "packed" and workspace.is_deterministic():
        yield Refusal(f"it cannot pack on {target.name} under XLA's determinism flags")
    elif for_each_row(problem) < 1:
        yield Refusal("a packed call would take a workspace of over 4 GiB")
    elif refusal := handler.refusal(target):
        yield refusal


def for_rows(problem: Problem, batch: int) -> int:
    return min(batch * for_each_row(problem), GRID_LIMIT)


def for_each_row(problem: Problem) -> int:
    if problem.options.max_segments is not None:
        return min(int(problem.options.max_segments), problem.q_len)
    wanted = min(max(problem.q_len // _TOKENS_A_SLOT, _FEWEST_A_ROW), _MOST_A_ROW, problem.q_len)
    none, one = (_workspace(problem, slots) for slots in (0, problem.batch))
    return min(wanted, _WORKSPACE_BUDGET // (one - none))


def _workspace(problem: Problem, slots: int) -> int:
    q_len, kv_len, size = rows.aligned(*problem.lengths, problem.head_dim, packed=True)
    sizes = graph_call.Sizes(problem.batch, q_len, kv_len, problem.heads, problem.kv_heads, size)
    graph = graph_call.packed_graph(problem, problem.mask.causal, slots, sizes)
    return workspace.of_graph(graph, backward=True)
