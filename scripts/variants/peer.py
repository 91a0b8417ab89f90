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
    """The output and three gradients, and the seconds for both passes without the block mask."""
    torch = importlib.import_module("torch")
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    torch.compiler.reset()
    *x, d_out = (
        torch.tensor(np.asarray(one, np.float32), device="cuda").bfloat16().transpose(1, 2)
        for one in rows
    )
    x = [one.detach().requires_grad_() for one in x]
    options = case.options(*(torch.tensor(np.array(one), device="cuda") for one in case.arrays))
    mask = options["mask"]

    def sees(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        position = q_idx + (mask.q_offset or 0)
        if mask.mask_mod is None:
            return kv_idx <= position
        allowed = mask.mask_mod(b, h, position, kv_idx)
        return allowed & (kv_idx <= position) if mask.causal else allowed

    sizes = len(d_out), None, case.q_len, x[1].shape[2]
    blocks = torch.compile(flex.create_block_mask)(sees, *sizes, device="cuda")
    attend = torch.compile(flex.flex_attention)

    def passes() -> list[Any]:
        out = attend(*x, score_mod=options.get("score_mod"), block_mask=blocks)
        return [out, *torch.autograd.grad(out, x, d_out)]

    results = [one.detach().transpose(1, 2).float().cpu().numpy() for one in passes()]
    return results, timing.median_seconds(passes, lambda _: torch.cuda.synchronize())
