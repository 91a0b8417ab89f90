"""PyTorch's FlexAttention as a peer, where it is installed. A CPU has only its forward pass."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn.tools.bench.workloads import Workload

NAME = "flex"


def takes(workload: Workload) -> bool:
    is_alone = workload.scope in ("forward", "kernel")
    is_plain = workload.pattern not in ("bias", "cross")
    return is_alone and is_plain and importlib.util.find_spec("torch") is not None


def prepare(
    workload: Workload, rows: Sequence[Any], segment_ids: Any
) -> tuple[list[Any], Callable[[], Any], Callable[[Any], Any]]:
    """The output and any gradients, a call that computes them, and a call that waits for it.

    `rows` are the queries, keys, values and the output's gradient. The block mask is made once,
    outside the timing, as a model would make it once a step.
    """
    if not takes(workload):
        raise ValueError(
            "it needs PyTorch, and a causal `forward` or `kernel` workload with no bias"
        )
    torch = importlib.import_module("torch")
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    device = "cuda" if rows[0].device.platform == "gpu" else "cpu"
    backward = workload.scope == "kernel"
    dtype, cap = getattr(torch, jnp.dtype(workload.dtype).name), workload.logit_cap
    torch.set_float32_matmul_precision("high")  # TF32, as is JAX's default
    torch.compiler.reset()  # or a second shape would be compiled as a dynamic one
    *inputs, d_out = (
        torch.tensor(np.asarray(one, np.float32), device=device).to(dtype).transpose(1, 2)
        for one in rows
    )
    inputs = [one.detach().requires_grad_(backward) for one in inputs]
    ids = torch.tensor(np.asarray(segment_ids), device=device)

    def sees(row: Any, head: Any, t: Any, s: Any) -> Any:
        return s <= t if workload.only_causal else (s <= t) & (ids[row, t] == ids[row, s])

    def capped(logit: Any, row: Any, head: Any, t: Any, s: Any) -> Any:
        return cap * torch.tanh(logit / cap)

    sizes = workload.batch, None, workload.tokens, workload.tokens
    blocks = torch.compile(flex.create_block_mask)(sees, *sizes, device=device)
    attend = torch.compile(flex.flex_attention)

    def passes() -> list[Any]:
        out = attend(*inputs, score_mod=capped if cap else None, block_mask=blocks)
        return [out, *torch.autograd.grad(out, inputs, d_out)] if backward else [out]

    results = [one.detach().transpose(1, 2).float().cpu().numpy() for one in passes()]
    return results, passes, lambda _: getattr(torch, device).synchronize()
