"""Which kernels a workload's own data reaches, of those that its program holds."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from praxis_cudnn_attn.attention import backends, masks
from praxis_cudnn_attn.attention.backends.base import FusedBackend
from praxis_cudnn_attn.attention.kernels import Launches
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.attention.types import Operands
from praxis_cudnn_attn.tools.bench.workloads import Workload


def launches(choice: Choice, workload: Workload) -> dict[str, int]:
    """The calls of each kernel in one pass of one layer, on the busiest device.

    The backend's own analysis of the mask runs on the workload's ids. No attention runs.
    """
    backend = backends.get(choice.backend)
    if not isinstance(backend, FusedBackend):
        return {}
    problem = choice.problem

    @jax.jit
    def count(q_ids: Array, kv_ids: Array) -> Launches:
        mask = workload.mask(q_ids, kv_ids)
        if problem.mask.dense is not None:  # as a layer that is handed Praxis's array
            mask = masks.Mask(dense=mask.to_dense(problem.q_len, problem.kv_len))
        query, key = (
            jnp.zeros((problem.batch, size, heads, problem.head_dim), problem.dtype)
            for size, heads in ((problem.q_len, problem.heads), (problem.kv_len, problem.kv_heads))
        )
        bias = jnp.zeros((1, 1, problem.q_len, problem.kv_len)) if problem.has_bias else None
        operands = Operands(query, key, key, bias)
        return backend.prepare(problem, mask, operands).launches()

    ids = (workload.segment_ids(size) for size in (workload.q_len, workload.tokens))
    shares = zip(*(np.split(side, workload.row_shards) for side in ids), strict=True)
    counts = jax.tree.map(lambda *each: int(max(each)), *(count(*share) for share in shares))
    return {name: calls for name, calls in counts.items() if calls}
