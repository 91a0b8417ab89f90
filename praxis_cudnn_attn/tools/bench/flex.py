"""PyTorch's FlexAttention as a peer, where it is installed. A CPU has only its forward pass."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn.tools.bench.workloads import Workload

NAME = "flex"


def can_run(workload: Workload) -> bool:
    """Returns whether PyTorch is installed, and the workload is causal attention with no bias."""
    is_attention_alone = workload.scope in ("forward", "kernel")
    is_plain = workload.pattern not in ("bias", "cross")
    return is_attention_alone and is_plain and importlib.util.find_spec("torch") is not None


def prepare(
    workload: Workload, rows: Sequence[Any], segment_ids: Any
) -> tuple[list[Any], Callable[[], Any], Callable[[Any], Any]]:
    """Compiles FlexAttention for a workload, and runs it once.

    The block mask is made here, outside the timing, as a model would make it once a step.

    Args:
      workload: What to run.
      rows: The queries, keys, values and the output's gradient, as JAX's `[B,T,N,H]` arrays.
      segment_ids: `[B,T]`.

    Returns:
      The output and any gradients, a function that computes them again, and one that waits for it.
    """
    if not can_run(workload):
        raise ValueError(
            "it needs PyTorch, and a causal `forward` or `kernel` workload with no bias"
        )
    torch = importlib.import_module("torch")
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    device = "cuda" if rows[0].device.platform == "gpu" else "cpu"
    dtype = getattr(torch, jnp.dtype(workload.dtype).name)
    with_backward = workload.scope == "kernel"
    cap = workload.logit_cap
    torch.set_float32_matmul_precision("high")  # TF32, as is JAX's default
    torch.compiler.reset()  # or a second shape would be compiled as a dynamic one

    def to_torch(array: Any) -> Any:
        return torch.tensor(np.asarray(array, np.float32), device=device).to(dtype).transpose(1, 2)

    def to_numpy(tensor: Any) -> Any:
        return tensor.detach().transpose(1, 2).float().cpu().numpy()

    *inputs, d_out = map(to_torch, rows)
    inputs = [tensor.detach().requires_grad_(with_backward) for tensor in inputs]
    ids = torch.tensor(np.asarray(segment_ids), device=device)

    def mask_mod(row: Any, head: Any, t: Any, s: Any) -> Any:
        return s <= t if workload.only_causal else (s <= t) & (ids[row, t] == ids[row, s])

    def cap_logit(logit: Any, row: Any, head: Any, t: Any, s: Any) -> Any:
        return cap * torch.tanh(logit / cap)

    mask_shape = (workload.batch, None, workload.tokens, workload.tokens)
    block_mask = torch.compile(flex.create_block_mask)(mask_mod, *mask_shape, device=device)
    attend = torch.compile(flex.flex_attention)

    def launch() -> list[Any]:
        out = attend(*inputs, score_mod=cap_logit if cap else None, block_mask=block_mask)
        return [out, *torch.autograd.grad(out, inputs, d_out)] if with_backward else [out]

    def wait(_: Any) -> None:
        getattr(torch, device).synchronize()

    return [to_numpy(tensor) for tensor in launch()], launch, wait
