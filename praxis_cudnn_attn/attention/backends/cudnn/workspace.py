"""The scratch memory of cuDNN's backward pass, which XLA learns only beside a real GPU.

The terms are those of cuDNN 9.29's engines and of its frontend. The forward pass needs none.
"""

import os
import re

_DETERMINISTIC = re.compile(
    r"--xla_gpu_(exclude_non)?deterministic_ops(?!=(false|0))", re.IGNORECASE
)


def is_deterministic() -> bool:
    """Whether XLA will ask cuDNN for its deterministic backward pass."""
    return bool(_DETERMINISTIC.search(os.environ.get("XLA_FLAGS", "")))


def is_quadratic(capability: tuple[int, int]) -> bool:
    """Whether it holds a T×S array even without a bias."""
    return is_deterministic() and capability[0] != 10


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
    """For each row of a call, or for each slot of a packed one, however short its document is."""
    query_gradient = 4 * q_len * head_dim  # it is summed in float32
    each_head = query_gradient + 4 * q_len  # and each query has one statistic
    if capability[0] not in (9, 10):  # Ampere's engine keeps a copy of its own
        each_head += query_gradient
    if kv_heads != heads:  # the keys' and values' gradients, before each group is summed
        each_head += 4 * kv_len * head_dim
    if bias_gradient or is_quadratic(capability):
        each_head += 2 * q_len * kv_len  # the logits' gradients, even if the bias is shared
    return heads * each_head
