"""A variant on FlexAttention, from the same functions of the page, given PyTorch's tensors.

This file has not been run: it needs PyTorch and a GPU.
"""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from praxis_cudnn_attn.tools import timing
from scripts.variants.cases import Case


def run(case: Case, rows: Sequence[Any]) -> tuple[list[Any], float]:
    """Returns the output and three gradients, and both passes' seconds without the block mask."""
    torch = importlib.import_module("torch")
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    torch.compiler.reset()

    def to_torch(array: Any) -> Any:
        return torch.tensor(np.asarray(array, np.float32), device="cuda").bfloat16().transpose(1, 2)

    *inputs, d_out = map(to_torch, rows)
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    arrays = [torch.tensor(np.array(array), device="cuda") for array in case.arrays]
    options = case.options(*arrays)
    mask = options["mask"]

    def sees(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        position = q_idx + (mask.q_offset or 0)
        if mask.mask_mod is None:
            return kv_idx <= position
        allowed = mask.mask_mod(b, h, position, kv_idx)
        return allowed & (kv_idx <= position) if mask.causal else allowed

    sizes = len(d_out), None, case.q_len, inputs[1].shape[2]
    block_mask = torch.compile(flex.create_block_mask)(sees, *sizes, device="cuda")
    attend = torch.compile(flex.flex_attention)

    def passes() -> list[Any]:
        out = attend(*inputs, score_mod=options.get("score_mod"), block_mask=block_mask)
        return [out, *torch.autograd.grad(out, inputs, d_out)]

    results = [tensor.detach().transpose(1, 2).float().cpu().numpy() for tensor in passes()]
    return results, timing.median_seconds(passes, lambda _: torch.cuda.synchronize())
