"""What fusing can gain, counted from the two compiled steps. Nothing here is a timing.

It is a best case, so each doubt is settled in favour of the gain. Stock's attention takes the time
of its products and then that of its bytes. All else overlaps the two perfectly.
"""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from praxis_cudnn_attn.attention.types import Problem
from praxis_cudnn_attn.simulation.chips import Gpu
from praxis_cudnn_attn.tools import work
from praxis_cudnn_attn.tools.preflight.train_step import Memory
from praxis_cudnn_attn.tools.work import Work


@dataclasses.dataclass(frozen=True)
class Gain:
    """The work of a training step on one device, and the most that fusing could gain."""

    document_length: int | None  # None unless the rows are packed
    stock_attention: Work
    fused_attention: Work  # on the visible logits alone
    rest: Work
    attention_share: float  # of stock's step
    best_case_speedup: float


@dataclasses.dataclass(frozen=True)
class Room:
    """A batch size and a row length. From `room_to_grow`, each is the most that fits alone."""

    batch_size: int
    seq_len: int


def best_case(
    stock_text: str, fused_text: str, problems: list[Problem], gpu: Gpu, document_length: int
) -> Gain:
    """Counts the most that fusing could gain.

    Stock's attention is taken to be whatever its program does beyond the fused one's other work.

    Args:
      stock_text: The compiled stock step.
      fused_text: The compiled fused step.
      problems: The fused step's attention calls.
      gpu: The chip, whose peak rates turn work into time.
      document_length: The tokens in each document of a packed row.
    """
    kernels, rest = work.count(fused_text, gpu)
    stock_step = work.count(stock_text, gpu).rest
    difference = stock_step + rest * -1
    stock_attention = Work(*(max(figure, 0) for figure in dataclasses.astuple(difference)))

    flops = stock_attention.flops * _visible_share(problems, document_length)
    bits = min((8 * problem.dtype.itemsize for problem in problems), default=16)
    product_seconds = flops / gpu.flops_a_second(bits)
    fused_attention = Work(flops=flops, bytes=kernels.bytes, product_seconds=product_seconds)

    def memory_seconds(part: Work) -> float:
        return part.bytes / (gpu.bandwidth_gb * 1e9)

    stock_seconds = stock_attention.product_seconds + memory_seconds(stock_attention)
    fused_seconds = max(fused_attention.product_seconds, memory_seconds(fused_attention))
    rest_seconds = max(rest.product_seconds, memory_seconds(rest))
    stock_step_seconds = stock_seconds + rest_seconds
    fused_step_seconds = fused_seconds + rest_seconds

    is_packed = any(problem.mask.segment_ids is not None for problem in problems)
    return Gain(
        document_length=document_length if is_packed else None,
        stock_attention=stock_attention,
        fused_attention=fused_attention,
        rest=rest,
        attention_share=round(stock_seconds / stock_step_seconds, 3),
        best_case_speedup=round(stock_step_seconds / fused_step_seconds, 3),
    )


def _visible_share(problems: Iterable[Problem], document_length: int) -> float:
    """Returns the share of the logits that the masks allow, with each call weighted by its work."""
    visible = total = 0.0
    for problem in problems:
        weight = problem.batch * problem.heads * problem.q_len * problem.head_dim
        visible += weight * _mean_visible_keys(problem, document_length)
        total += weight * problem.kv_len
    return visible / total if total else 1.0


def _mean_visible_keys(problem: Problem, document_length: int) -> float:
    """Returns how many keys a query sees on average, given its document, window and causality."""
    mask = problem.mask
    is_packed = mask.segment_ids is not None
    length = min(document_length, problem.kv_len) if is_packed else problem.kv_len
    left, right = (length if side is None else side for side in mask.window or (None, None))
    if mask.causal:
        right = 0
    positions = np.arange(length)
    earlier_keys = np.minimum(positions, left)
    later_keys = np.minimum(positions[::-1], right)
    return float((1 + earlier_keys + later_keys).mean())


def holds_the_logits(stock: Memory, fused: Memory, problems: Iterable[Problem]) -> bool:
    """Returns whether stock's step takes more than the fused one by at least one layer's logits.

    On short rows it may not, since a step's memory then peaks elsewhere, as at the loss.
    """
    if stock.temporary_gib is None or fused.temporary_gib is None:
        return False
    logit_counts = [each.batch * each.heads * each.q_len * each.kv_len for each in problems]
    logits_gib = 2 * max(logit_counts, default=0) / 2**30  # in 16 bits
    return stock.temporary_gib - fused.temporary_gib > logits_gib


def room_to_grow(step: Memory, fused: Memory, capacity_gib: float, sizes: Room) -> Room | None:
    """Extrapolates how far a step's batch or rows could grow. Returns None if a figure is missing.

    The fused step's temporary memory is taken to be linear in length, and any more quadratic.

    Args:
      step: The memory of the step in question, which is the stock or the fused one.
      fused: The memory of the fused step.
      capacity_gib: The memory of one device.
      sizes: The sizes for which both were compiled.
    """
    if not (step.temporary_gib and step.state_gib and fused.temporary_gib):
        return None
    free = max(capacity_gib - step.state_gib, 0)
    linear = fused.temporary_gib
    quadratic = max(step.temporary_gib - fused.temporary_gib, 0)
    # This solves `quadratic * growth**2 + linear * growth == free`, even if `quadratic` is 0.
    growth = 2 * free / (linear + math.sqrt(linear**2 + 4 * quadratic * free))
    return Room(
        batch_size=int(sizes.batch_size * free / step.temporary_gib),
        seq_len=int(sizes.seq_len * growth),
    )
